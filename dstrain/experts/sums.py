"""Weighted sums of experts' weights, as `TensorSource`s that compute a tensor only when it is read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dstrain.models.adapters.lora import Lora
from dstrain.storage.tensors import Shape, TensorSource, read_whole

_PIECE = 1 << 22
"""The number of elements read at once, so that the sum is the only large tensor in memory."""


class WeightedSum:
    """A `TensorSource` that is the weighted sum, in fp32, of sources with the same shapes."""

    def __init__(self, sources: Sequence[TensorSource], weights: Sequence[float]) -> None:
        self._terms = [(source, weight) for source, weight in zip(sources, weights, strict=True) if weight]
        self.shapes = sources[0].shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Return the elements from `start` to `stop` of the flattened tensor `name`."""
        total = torch.zeros(stop - start)
        for source, weight in self._terms:
            for first, piece in zip(range(start, stop, _PIECE), total.split(_PIECE), strict=False):
                piece.add_(source.read(name, first, first + len(piece)), alpha=weight)
        return total


def mean(sources: Sequence[TensorSource], weights: Sequence[float]) -> TensorSource:
    """Return the weighted mean of the sources: their sum with the weights scaled to add up to 1."""
    return WeightedSum(sources, [weight / math.fsum(weights) for weight in weights])


def base_share(weights: Sequence[float]) -> float:
    """Return the base model's weight, 1 - Σλ, in a sum of task vectors with the weights λ.

    θ0 + Σλ(θ - θ0) is computed as Σλθ + (1 - Σλ)θ0, so that one expert at λ = 1 comes back exactly.
    """
    share = 1 - math.fsum(weights)
    return 0.0 if abs(share) < 1e-9 else share


def lora_sum(adapters: Sequence[Lora], weights: Sequence[float]) -> Lora:
    """Return a LoRA adapter whose update is the weighted sum of the adapters'. Their ranks add up."""
    factors = _SideBySide(adapters, weights)
    return Lora(factors, factors.rank, scale=1.0)


class _SideBySide:
    """A `TensorSource` of several LoRA adapters' factors, concatenated along the rank.

    [B1 B2] @ [A1; A2] is B1 A1 + B2 A2, where averaged factors would add the cross terms B1 A2 and B2 A1.
    """

    def __init__(self, adapters: Sequence[Lora], weights: Sequence[float]) -> None:
        self._terms = list(zip(adapters, weights, strict=True))
        self.rank = sum(adapter.rank for adapter in adapters)
        self.shapes: dict[str, Shape] = {
            name: (self.rank, columns) if _is_down(name) else (rows, self.rank)
            for adapter in adapters
            for name, (rows, columns) in adapter.factors.shapes.items()
        }

    def read(self, name: str, start: int, stop: int) -> Tensor:
        whole = torch.zeros(self.shapes[name])
        places = whole.split([adapter.rank for adapter, _ in self._terms], dim=0 if _is_down(name) else 1)
        for place, (adapter, weight) in zip(places, self._terms, strict=True):
            if name in adapter.factors.shapes:  # they need not adapt the same layers
                scale = 1 if _is_down(name) else weight * adapter.scale
                place.add_(read_whole(adapter.factors, name), alpha=scale)
        return whole.view(-1)[start:stop]


def _is_down(factor: str) -> bool:
    return factor.endswith(".lora_A.weight")
