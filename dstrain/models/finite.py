"""Refuse a model whose weights or logits are not finite, before an answer or a score comes of it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.errors import UserError
from dstrain.models.network import Network
from dstrain.storage.tensors import DTYPES, TensorSource, read_whole

ADVICE = "If training diverged, use an earlier checkpoint."

_CHECKED_LOGITS = 1 << 24


class BrokenModel(UserError):
    """A model's weights, or its outputs for some row, are not finite."""


class NotFinite(Exception):
    """An output for some row of a batch is not finite. The message names the output, such as `logits`."""


def checked_cast(values: Tensor, dtype: torch.dtype, name: str, model: str) -> Tensor:
    """Return `values`, of the tensor `name` of `model`, in `dtype`. Refuse any that are not finite then."""
    cast = _cast_within_range(values, dtype, name, model)
    if not math.isfinite(_largest(cast)):
        found = "NaN" if values.isnan().any() else "infinite values"
        raise BrokenModel(f"{model} is broken: its tensor {name} holds {found}. {ADVICE}")
    return cast


def check_tensors(tensors: TensorSource, dtype: torch.dtype, model: str) -> None:
    """Refuse `model` unless all of `tensors` are finite in `dtype`."""
    for name in tensors.shapes:
        checked_cast(read_whole(tensors, name), dtype, name, model)


class RoundedWeights:
    """A `TensorSource` of `weights` as an export in `dtype` stores them. It refuses values that overflow.

    `kept` gives the dtypes of the model's tensors that keep their own, by their names in transformers.
    """

    def __init__(
        self, weights: TensorSource, dtype: torch.dtype, model: str, kept: Mapping[str, torch.dtype]
    ) -> None:
        self._weights, self._dtype, self._model, self._kept = weights, dtype, model, kept
        self.shapes = weights.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values, own = self._weights.read(name, start, stop), name.removeprefix("model.")
        return _cast_within_range(values, self._kept.get(own, self._dtype), own, self._model)


@contextmanager
def checking_logits(network: Network) -> Iterator[None]:
    """Raise `NotFinite` in the block, before a token is chosen from logits that are not finite.

    The check is on the LM head's input, so it never sees the -inf with which decoding bans tokens.
    """
    head = network.model.get_output_embeddings()
    gain = head.weight.shape[1] * _largest(head.weight)
    offset = 0.0 if head.bias is None else _largest(head.bias)

    def before_head(module: Any, inputs: tuple[Any, ...]) -> None:
        # In a padded batch the last position alone decides the next token.
        features = inputs[0][:, -1] if inputs[0].dim() == 3 else inputs[0]
        if _largest(features) * gain + offset < torch.finfo(head.weight.dtype).max:
            return  # no logit can overflow, so none has to be computed
        for rows in features.split(max(1, _CHECKED_LOGITS // len(head.weight))):
            if not math.isfinite(_largest(F.linear(rows, head.weight, head.bias))):
                raise NotFinite("logits")

    def after_own_head(module: Any, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and not (output < math.inf).all():  # it may ban classes with -inf
            raise NotFinite("logits")

    with ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(before_head))
        for own in network.heads.values():
            hooks.enter_context(own.register_forward_hook(after_own_head))
        yield


def _cast_within_range(values: Tensor, dtype: torch.dtype, name: str, model: str) -> Tensor:
    cast = values.to(dtype)
    if cast is not values and math.isinf(_largest(cast)) and math.isfinite(largest := _largest(values)):
        precision = next((key for key, known in DTYPES.items() if known == dtype), dtype)
        raise BrokenModel(
            f"The tensor {name} of {model} holds {largest:.3g}, which overflows {precision}. Use fp32."
        )
    return cast


def _largest(values: Tensor) -> float:
    """Return the largest magnitude, or NaN if there is one, in one pass and without a copy."""
    return torch.stack(values.detach().aminmax()).abs().max().item() if values.numel() else 0.0
