"""Weighted sums of experts' weights, as `TensorSource`s that compute a tensor only when it is read."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dstrain.storage.tensors import TensorSource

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
                values = source.read(name, first, first + len(piece))
                if not values.is_floating_point():  # a table of indices, which no expert has trained
                    return source.read(name, start, stop)
                piece.add_(values, alpha=weight)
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
