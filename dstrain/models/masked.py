"""The BERT family."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.models.attention.packed import Attention
from dstrain.models.attention.packing import Packing
from dstrain.models.hf.architecture import Architecture
from dstrain.models.network import Network


def _roberta_features(model: Any, hidden: Tensor) -> Tensor:
    return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(hidden)))


class _Parts(NamedTuple):
    features: Callable[[Any, Tensor], Tensor]
    layers: str = "encoder.layer"
    final_norm: str | None = None


_PARTS = {
    "bert": _Parts(lambda model, hidden: model.cls.predictions.transform(hidden)),
    "modernbert": _Parts(lambda model, hidden: model.head(hidden), "layers", "final_norm"),
    "roberta": _Parts(_roberta_features),
    "xlm-roberta": _Parts(_roberta_features),
    "xlm-roberta-xl": _Parts(_roberta_features, final_norm="encoder.LayerNorm"),
}


class EncoderPass(NamedTuple):
    ids: Tensor
    packing: Packing
    attention: Attention | None = None
    learns: bool = True
    """False keeps it out of the backward pass."""
    wanted: Tensor | None = None
    """The positions whose states to return, if not all."""


def pack(spans: Sequence[np.ndarray], device: torch.device) -> tuple[Tensor, Packing]:
    """The arguments of `MaskedNetwork.encode` for these runs of ids."""
    ids = to_device(np.concatenate(spans, dtype=np.int64), device)
    return ids, Packing([len(span) for span in spans], device)


class MaskedNetwork(Network):
    auto_class = transformers.AutoModelForMaskedLM

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        if architecture.config.model_type not in _PARTS:
            raise UserError(
                f"{architecture.name} is a {architecture.config.model_type} model. "
                f"The masked LMs that dstrain can train are: {', '.join(_PARTS)}."
            )

    def __init__(self, architecture: Architecture, model: Any, heads: Mapping[str, nn.Module]) -> None:
        super().__init__(architecture, model, heads)
        self._parts = _PARTS[architecture.config.model_type]
        last_attention = getattr(self._layers[-1], "attention", None)
        self._narrows = last_attention is not None
        if last_attention is not None:
            last_attention.register_forward_hook(_only_wanted, with_kwargs=True)

    def encode(self, ids: Tensor, packing: Packing, attention: Attention | None = None) -> Tensor:
        """[tokens] -> [tokens, width], each span as if it were alone unless `attention` says otherwise."""
        return self.encode_together(EncoderPass(ids, packing, attention))[0]

    def encode_together(self, *passes: EncoderPass) -> list[Tensor]:
        """`encode` for each. They take turns in every module, so its weights are gathered once for all."""
        walks = [(self._walk if one.learns else torch.no_grad()(self._walk))(one) for one in passes]
        [last] = deque(zip(*walks, strict=True), maxlen=1)
        return list(last)

    def features(self, hidden: Tensor) -> Tensor:
        return self._parts.features(self.model, hidden)

    @property
    def _layers(self) -> Any:
        return self.model.base_model.get_submodule(self._parts.layers)

    def _walk(self, one: EncoderPass) -> Iterator[Tensor]:
        """What the stock encoder does, with a pause after its table, its embeddings and each layer."""
        base = self.model.base_model
        positions = to_device(one.packing.position + self.architecture.first_position, self.device)[None]
        yield (hidden := self.model.get_input_embeddings()(self.vocabulary.rows(one.ids)[None]))
        rotary: Any = getattr(base, "rotary_emb", None)
        places = {} if rotary else {"position_ids": positions}
        yield (hidden := base.embeddings(inputs_embeds=hidden, **places))
        kinds = set(self.architecture.config.layer_types) if rotary else ()
        rotations = {kind: rotary(hidden, positions, kind) for kind in kinds}
        layers = list(self._layers)
        for layer in layers:
            options: dict[str, Any] = {"packing": one.packing, "attention": one.attention}
            if rotary:
                options["position_embeddings"] = rotations[layer.attention_type]
            if layer is layers[-1] and self._narrows and one.wanted is not None:
                options["wanted"] = one.wanted
            yield (hidden := layer(hidden, **options))
        if one.wanted is not None and not self._narrows:
            hidden = hidden.index_select(1, one.wanted)
        final_norm = self._parts.final_norm
        yield (base.get_submodule(final_norm)(hidden) if final_norm else hidden).squeeze(0)


def _only_wanted(attention: nn.Module, inputs: Any, options: dict[str, Any], output: Any) -> Any:
    """After the last attention no position reads another, so the rest of the layer skips those unscored."""
    if (wanted := options.get("wanted")) is None:
        return output
    return output[0].index_select(1, wanted), *output[1:]
