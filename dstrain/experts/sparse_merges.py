"""TIES (Yadav et al., 2023) and DARE (Yu et al., 2024), which merge only some entries of each task vector.

Given a threshold or a seed for each expert, both work entry by entry, so they are computed a piece at a time.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import xxhash
from torch import Tensor

from dstrain.storage.tensors import TensorSource

_PIECE = 1 << 20
_DIGIT_BITS = 16


class SparseMerge(ABC):
    """Merges `experts` with any weights, keeping the share `density` of each one's difference from `base`."""

    def __init__(self, base: TensorSource, experts: Sequence[TensorSource], density: float) -> None:
        self.base, self.experts, self.density = base, experts, density

    @abstractmethod
    def sparsified(self, delta: Tensor, expert: int, name: str, start: int) -> Tensor:
        """Return what is kept of `delta`: an expert's task vector from the entry `start` of a tensor on."""

    @abstractmethod
    def combined(self, deltas: Iterable[Tensor], size: int) -> Tensor:
        """Merge the experts' sparse and weighted task vectors, which come one at a time."""

    def merged(self, weights: Sequence[float]) -> TensorSource:
        """Return the merged model's tensors, in fp32, which are computed only when they are read."""
        return _Merged(self, weights)


class Ties(SparseMerge):
    """Trims each task vector to its largest entries, elects signs, and averages the entries that agree."""

    @cached_property
    def _thresholds(self) -> list[float]:
        return [trim_threshold(expert, self.base, self.density) for expert in self.experts]

    def sparsified(self, delta: Tensor, expert: int, name: str, start: int) -> Tensor:
        return delta.masked_fill(delta.abs() < self._thresholds[expert], 0)

    def combined(self, deltas: Iterable[Tensor], size: int) -> Tensor:
        # Both signs are summed, so that the election needs no second pass over the experts.
        positive, negative, positives, negatives = torch.zeros(4, size)
        for delta in deltas:
            positive += delta.clamp(min=0)
            negative += delta.clamp(max=0)
            positives += delta > 0
            negatives += delta < 0
        means = positive / positives.clamp(min=1), negative / negatives.clamp(min=1)
        return torch.where(positive + negative >= 0, *means)


class Dare(SparseMerge):
    """Drops entries of each task vector at random, rescales the rest to keep the expectation, and sums."""

    def __init__(
        self, base: TensorSource, experts: Sequence[TensorSource], density: float, seed: int
    ) -> None:
        super().__init__(base, experts, density)
        self.seed = seed

    def sparsified(self, delta: Tensor, expert: int, name: str, start: int) -> Tensor:
        bits = np.random.PCG64(xxhash.xxh3_128_intdigest(f"{self.seed} {expert} {name}".encode()))
        bits.advance(start)  # an entry takes one draw, so its fate does not depend on the slice that is read
        is_kept = np.random.Generator(bits).random(len(delta)) < self.density
        return delta * torch.from_numpy(is_kept) / self.density

    def combined(self, deltas: Iterable[Tensor], size: int) -> Tensor:
        return sum(deltas, torch.zeros(size))


class _Merged:
    def __init__(self, merge: SparseMerge, weights: Sequence[float]) -> None:
        self._merge, self._weights, self.shapes = merge, weights, merge.base.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        total = torch.empty(stop - start)
        for first, end in _spans(start, stop):
            base = self._merge.base.read(name, first, end)
            if not base.is_floating_point():  # a table of indices, which no expert has trained
                return self._merge.base.read(name, start, stop)
            deltas = self._deltas(name, first, base.float())
            total[first - start : end - start] = base + self._merge.combined(deltas, end - first)
        return total

    def _deltas(self, name: str, start: int, base: Tensor) -> Iterator[Tensor]:
        for number, (expert, weight) in enumerate(zip(self._merge.experts, self._weights, strict=True)):
            if weight:
                delta = expert.read(name, start, start + len(base)).float() - base
                yield weight * self._merge.sparsified(delta, number, name, start)


def trim_threshold(expert: TensorSource, base: TensorSource, density: float) -> float:
    """Return the least magnitude among the largest `density` of a task vector's entries, over all tensors.

    Tensors that the expert left unchanged do not count, as LoRA leaves most. Magnitudes are in the order of
    their bits, so two passes of radix selection find the exact value without holding the vector.
    """
    changed, counts = [], torch.zeros(1 << _DIGIT_BITS, dtype=torch.int64)
    for name in base.shapes:
        own, is_changed = torch.zeros_like(counts), False
        for bits in _magnitude_bits(expert, base, name):
            own += torch.bincount(bits >> _DIGIT_BITS, minlength=len(own))
            is_changed |= bool(bits.any())
        if is_changed:
            changed.append(name)
            counts += own
    if not (rank := int(density * int(counts.sum()))):
        return math.inf
    high, rank = _bin_of_rank(counts, rank)
    counts.zero_()
    for name in changed:
        for bits in _magnitude_bits(expert, base, name):
            counts += torch.bincount(bits[bits >> _DIGIT_BITS == high] % len(counts), minlength=len(counts))
    low, _ = _bin_of_rank(counts, rank)
    return float(np.int32(high << _DIGIT_BITS | low).view(np.float32))


def _magnitude_bits(expert: TensorSource, base: TensorSource, name: str) -> Iterator[Tensor]:
    for span in _spans(0, math.prod(base.shapes[name])):
        yield (expert.read(name, *span).float() - base.read(name, *span).float()).abs().view(torch.int32)


def _bin_of_rank(counts: Tensor, rank: int) -> tuple[int, int]:
    """Return the bin of a histogram that holds its `rank`-th largest value, and that value's rank there."""
    at_least = counts.flip(0).cumsum(0).flip(0)
    found = int((at_least >= rank).sum()) - 1
    return found, rank - int(at_least[found] - counts[found])


def _spans(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return ((first, min(first + _PIECE, stop)) for first in range(start, stop, _PIECE))
