"""The `Network` for masked language models: the BERT family."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.models.attention.packed import Attention
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import FULL
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import model_type_of, types_in
from dstrain.models.network import Network


class EncoderPass(NamedTuple):
    """The inputs of one forward pass of a masked LM over a packed sequence."""

    ids: Tensor
    """[tokens]: the tokenizer's ids."""
    packing: Packing
    attention: Attention | None = None
    """A replacement for the usual attention within each span, such as mix attention."""
    requires_grad: bool = True
    """Whether the pass has gradients. False runs it under `torch.no_grad`."""
    wanted: Tensor | None = None
    """The positions whose hidden states to return, or None for all."""
    positions: np.ndarray | None = None
    """[tokens]: each token's position in its text, where that is not its index in its span."""


def pack(spans: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Packing]:
    """Pack sequences of ids end to end, and return the `ids` and `packing` for `MaskedNetwork.encode`."""
    ids = to_device(np.concatenate(spans, dtype=np.int64), device)
    return ids, Packing([len(span) for span in spans], device)


class MaskedNetwork(Network):
    """A bidirectional encoder, such as XLM-R or ModernBERT, which always runs on packed sequences."""

    auto_class = transformers.AutoModelForMaskedLM
    pattern = FULL

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if model_type_of(architecture.config).family != "masked":
            raise UserError(
                f"{architecture.name} is a {architecture.config.model_type} model. "
                f"The masked LMs that dstrain can train are: {', '.join(types_in('masked'))}."
            )

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        super().__init__(architecture, model, heads)
        self._narrows = self.model_type.residual_in_attention
        if self._narrows:
            self._layers[-1].attention.register_forward_hook(_only_wanted, with_kwargs=True)

    def encode(self, ids: Tensor, packing: Packing, attention: Attention | None = None) -> Tensor:
        """Map packed ids, [tokens], to last hidden states, [tokens, width].

        Each span is encoded as if it were alone, unless `attention` lets spans see each other.
        """
        return self.encode_together(EncoderPass(ids, packing, attention))[0]

    def encode_together(self, *passes: EncoderPass) -> list[Tensor]:
        """Run several passes, and return each one's last hidden states, [its wanted tokens, width].

        They advance in lockstep, a layer at a time, so that ZeRO-3 gathers each layer's weights only once.
        """
        walks = [(self._walk if one.requires_grad else torch.no_grad()(self._walk))(one) for one in passes]
        [last] = deque(zip(*walks, strict=True), maxlen=1)
        return list(last)

    @property
    def _layers(self) -> Any:
        return self.model.base_model.get_submodule(self.model_type.layers)

    def _walk(self, one: EncoderPass) -> Iterator[Tensor]:
        """Run transformers' encoder, yielding after the token lookup, the embedding block and each layer.

        The last value yielded is the pass's result.
        """
        if one.attention and self.pattern != FULL:
            raise UserError("This method has an attention of its own, so it cannot take an AttentionPattern.")
        base = self.model.base_model
        in_text = one.packing.position if one.positions is None else one.positions
        positions = to_device(in_text + self.architecture.first_position, self.device)[None]
        yield (hidden := self.model.get_input_embeddings()(self.vocabulary.rows(one.ids)[None]))
        rotary: Any = getattr(base, "rotary_emb", None)
        places = {} if rotary else {"position_ids": positions}
        yield (hidden := base.embeddings(input_ids=None, inputs_embeds=hidden, **places))
        kinds = set(self.architecture.config.layer_types) if rotary else ()
        rotations = {kind: rotary(hidden, positions, kind) for kind in kinds}
        layers = list(self._layers)
        shared: dict[str, Any] = {"packing": one.packing, "pattern": self.pattern, "attention": one.attention}
        for layer in layers:
            options = dict(shared)
            if rotary:
                options["position_embeddings"] = rotations[layer.attention_type]
            if layer is layers[-1] and self._narrows and one.wanted is not None:
                options["wanted"] = one.wanted
            yield (hidden := layer(hidden, **options))
        if one.wanted is not None and not self._narrows:
            hidden = hidden.index_select(1, one.wanted)
        final_norm = self.model_type.final_norm
        yield (base.get_submodule(final_norm)(hidden) if final_norm else hidden).squeeze(0)


def _only_wanted(attention: nn.Module, inputs: Any, options: dict[str, Any], output: Any) -> Any:
    """Keep only the wanted positions of the last attention's output: after it, no position reads another."""
    if (wanted := options.get("wanted")) is None:
        return output
    return output[0].index_select(1, wanted), *output[1:]
