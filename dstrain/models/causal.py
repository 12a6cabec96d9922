"""The `Network` for decoder-only (causal) language models."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.adapters.mask_offset import MASK_OFFSET
from dstrain.models.attention import packed
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import CAUSAL, FULL
from dstrain.models.attention.prefixes import SharedPrefixes
from dstrain.models.autoregressive import AutoregressiveNetwork, Padded, Perturbation, Predictions, perturbing
from dstrain.models.hf.architecture import Architecture
from dstrain.models.masked import EncoderPass
from dstrain.models.rotary import rotating_by_example, short_context


class CausalNetwork(AutoregressiveNetwork):
    """A decoder-only model, such as Llama or GPT-2. As a diffusion model, it attends in both directions."""

    auto_class = transformers.AutoModelForCausalLM

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        super().__init__(architecture, model, heads)
        if architecture.diffusion:
            self.use_pattern(FULL)

    def encode_together(self, *passes: EncoderPass) -> list[Tensor]:
        """Run each pass as a masked LM would, and return its last hidden states, [wanted tokens, width]."""
        return [self._encode(one) for one in passes]

    def decode(
        self,
        embeddings: Tensor,
        packing: Packing,
        positions: np.ndarray | None = None,
        attention: packed.Attention | None = None,
    ) -> Tensor:
        """Map packed embeddings to last hidden states, both [tokens, width], each example as if alone.

        `positions` and `attention` are as in `EncoderPass`.
        """
        backbone, positions = self.model.base_model, packing.position if positions is None else positions
        with rotating_by_example(backbone, packing, positions):
            output = backbone(
                inputs_embeds=embeddings[None],
                position_ids=to_device(positions, self.device)[None],
                use_cache=False,
                attention=attention,
                **packed.packed_arguments(packing, self.pattern),
                **self.routing.options,
            )
        self.routing.record(output.get("router_logits"), packing)
        return output.last_hidden_state.squeeze(0)

    def packed_states(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        packing = Packing([len(ids) for ids in batch.inputs], self.device)
        embeddings = self.embed(batch.inputs)
        return self.decode(perturb(embeddings, packing, 0) if perturb else embeddings, packing)

    @property
    def shares_prefixes(self) -> bool:
        """Whether a token's state depends only on the tokens before it. With LongRoPE the length matters."""
        return self.packs and self.pattern == CAUSAL and not short_context(self.architecture.config)

    def shared_states(self, batch: Predictions) -> Tensor:
        if not self.shares_prefixes:
            return self._states(batch)
        shared = SharedPrefixes(batch.inputs, self.device)
        states = self.decode(self.embed(shared.spans), shared.packing, shared.positions, shared)
        return states.index_select(0, to_device(shared.places[batch.places], self.device))

    def padded_logits(self, batch: Predictions, perturb: Perturbation | None) -> Tensor:
        rows = Padded(batch.inputs, self.device)
        with perturbing([self.model.get_input_embeddings()], [(0, rows)], perturb):
            options = {"use_cache": False, **self.routing.options}
            output = self.model(input_ids=rows.ids, attention_mask=rows.mask, **options)
        self.routing.record(output.get("router_logits"), rows.packing, rows.slots)
        return output.logits

    def _encode(self, one: EncoderPass) -> Tensor:
        table = self.model.get_input_embeddings()
        embeddings = table(self.vocabulary.rows(one.ids))
        if MASK_OFFSET in self.heads:
            embeddings = embeddings + self.heads[MASK_OFFSET](one.ids) * getattr(table, "embed_scale", 1)
        states = self.decode(embeddings, one.packing, one.positions, one.attention)
        return states if one.wanted is None else states.index_select(0, one.wanted)
