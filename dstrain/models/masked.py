"""The `Network` for masked language models: the BERT family."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.models.attention.packed import Attention
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import FULL, AttentionPattern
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
        if getattr(architecture.config, "is_folding_model", False):
            raise UserError(
                f"{architecture.name} predicts protein structures, and has no language-model head. "
                "Use an ESM-2 model, such as facebook/esm2_t33_650M_UR50D."
            )

    @classmethod
    def attention_for(cls, architecture: Architecture) -> str | None:
        return cls.packed_attention if model_type_of(architecture.config).replaceable_attention else None

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        if weights := model_type_of(architecture.config).output_weights(model):
            _add_output_projection(model, *weights)
        super().__init__(architecture, model, heads)
        for name in self.model_type.unused_modules:
            model.base_model.get_submodule(name).requires_grad_(False)  # or weight decay would wear it down
        self._narrows = self.model_type.residual_in_attention
        if self._narrows:
            self._layers[-1].attention.register_forward_hook(_only_wanted, with_kwargs=True)

    def require_replaceable_attention(self) -> None:
        """Raise `UserError` unless a method can change what this model attends to, or its positions."""
        if not self.model_type.replaceable_attention:
            raise UserError(
                f"{self.architecture.name} is a {self.architecture.config.model_type} model, whose attention "
                "cannot be changed, as cmlm, blocks, KV caches and attention patterns need. "
                "Use diffusion with full attention, or another encoder."
            )

    def use_pattern(self, pattern: AttentionPattern) -> None:
        if pattern != FULL:
            self.require_replaceable_attention()
        super().use_pattern(pattern)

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
        if one.attention or one.positions is not None:
            self.require_replaceable_attention()
        if one.attention and self.pattern != FULL:
            raise UserError("This method has an attention of its own, so it cannot take an AttentionPattern.")
        base = self.model.base_model
        in_text = one.packing.position if one.positions is None else one.positions
        positions = to_device(in_text + self.architecture.first_position, self.device)[None]
        steps = self.model_type.steps(base, one.ids, one.packing, positions)
        yield (hidden := self.model.get_input_embeddings()(self.vocabulary.rows(one.ids)[None]))
        yield (hidden := steps.embed(hidden))
        layers = list(self._layers)
        options = {"packing": one.packing, "pattern": self.pattern, "attention": one.attention}
        for layer in layers:
            if layer is layers[-1] and self._narrows and one.wanted is not None:
                options["wanted"] = one.wanted
            yield (hidden := steps.run_layer(layer, hidden, **options))
        if one.wanted is not None and not self._narrows:
            hidden = hidden.index_select(1, one.wanted)
        final_norm = self.model_type.final_norm
        yield (base.get_submodule(final_norm)(hidden) if final_norm else hidden).squeeze(0)


def _add_output_projection(model: Any, weight: Tensor, bias: Tensor) -> None:
    """Tie a new module to `weight` and `bias`, and make it what `model.get_output_embeddings` returns.

    It comes last in the model, so the two keep their stock names. The stock forward pass does not use it.
    """
    model.output_projection = nn.ParameterDict({"weight": weight, "bias": bias})
    model.get_output_embeddings = partial(model.get_submodule, "output_projection")


def _only_wanted(attention: nn.Module, inputs: Any, options: dict[str, Any], output: Any) -> Any:
    """Keep only the wanted positions of the last attention's output: after it, no position reads another."""
    if (wanted := options.get("wanted")) is None:
        return output
    if isinstance(output, Tensor):
        return output.index_select(1, wanted)
    return output[0].index_select(1, wanted), *output[1:]
