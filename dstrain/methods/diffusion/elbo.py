"""Estimate the evidence lower bound (ELBO) of given responses, as LLaDA does (Nie et al., 2025).

A draw masks exactly k of a response's n tokens, with k uniform in 1..n, and scores n/k times their summed
log-probability. A block model sums that over its blocks, and one doubled pass draws them all. Draws are keyed
on the row, so that its choices share them, and neither the batch nor the ranks change them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from dstrain.data.bin_packing import runs_within
from dstrain.data.tokens import Tokens
from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_uniform, random_words
from dstrain.methods.base import Elbo
from dstrain.methods.diffusion.passes import Denoiser, NoisedTokens, denoising_pass, doubled_length
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import log_probabilities
from dstrain.models.hf.export_info import DiffusionInfo

_SET = 16
"""So many draws space their k evenly. The sets are independent, and their spread gives the error."""


def draw_weights(blocks: np.ndarray, draws: int, seed: int, key: int, chunk: int = 0) -> np.ndarray:
    """Return each token's weight in each draw, [draws, tokens]: n/k where it is masked, and else 0.

    Args:
        blocks: The block of each of a response's tokens, counting up from 0.
        draws: The number of draws.
        seed: With `key` and `chunk`, keys them.
        key: The row's index in the input.
        chunk: Which part of a long document this is.

    Example:
        >>> draw_weights(np.array([0, 0, 0, 1]), draws=2, seed=0, key=0).sum(1).tolist()
        [4.0, 4.0]
    """
    sizes, sets = np.bincount(blocks), _sets(draws)
    set_of_draw, block = torch.from_numpy(sets.span)[:, None], torch.arange(len(sizes))
    starts = random_uniform(seed, set_of_draw, key, block, Stream.MASK_COUNT.of_copy(chunk)).numpy()
    counts = 1 + ((starts + (sets.position / sets.lengths[sets.span])[:, None]) % 1 * sizes).astype(np.int64)
    draw, position = torch.arange(draws)[:, None], torch.arange(len(blocks))
    words = random_words(seed, draw, key, position, Stream.MASKS.of_copy(chunk)).numpy()
    place_in_block = (blocks << 32 | words).argsort(1, kind="stable").argsort(1) - blocks.searchsorted(blocks)
    return (place_in_block < counts[:, blocks]) * (sizes / counts)[:, blocks]


def _sets(draws: int) -> Packing:
    count = min(draws, max(2, draws // _SET))
    return Packing([len(part) for part in np.array_split(range(draws), count)], torch.device("cpu"))


class _Copy(NamedTuple):
    """One noised copy of an example. The arrays are [tokens]."""

    ids: np.ndarray
    answer: np.ndarray
    weights: np.ndarray


@dataclass(frozen=True)
class ElboEstimator:
    """Scores responses with `network`, which was trained as `model` says."""

    network: Denoiser
    model: DiffusionInfo
    draws: int
    seed: int
    batch_tokens: int
    guidance: float = 0.0
    """With guidance the result is a score for ranking choices, and no longer a bound."""

    def __call__(self, documents: Sequence[Sequence[Tokens]], keys: Sequence[int]) -> list[Elbo]:
        """Return the ELBO of each document: one example, or the chunks of a long text."""
        values = np.zeros((len(documents), self.draws))
        waiting: list[tuple[int, np.ndarray, _Copy]] = []
        for index, (chunks, key) in enumerate(zip(documents, keys, strict=True)):
            for number, tokens in enumerate(chunks):
                waiting += [(index, draws, copy) for draws, copy in self._copies(tokens, key, number)]
                runs = runs_within([self._cost(copy) for *_, copy in waiting], self.batch_tokens)
                is_last = index == len(documents) - 1 and number == len(chunks) - 1
                for run in runs if is_last else runs[:-1]:  # the last batch may have room for more
                    sums = self._sums([copy for *_, copy in waiting[run]])
                    for (owner, draws, _), total in zip(waiting[run], sums, strict=True):
                        values[owner, draws] += total
                waiting = waiting[runs[-1]]
        counts = [sum(int(tokens.answer.sum()) for tokens in chunks) for chunks in documents]
        return [
            Elbo(float(own.mean()), count, _variance(own)) for own, count in zip(values, counts, strict=True)
        ]

    def _copies(self, tokens: Tokens, key: int, chunk: int) -> list[tuple[np.ndarray, _Copy]]:
        """Return each distinct noised copy, with the draws that gave it. A short response has only a few."""
        size, length = self.model.block_size, len(tokens)
        blocks = np.flatnonzero(tokens.answer) // (size or length)
        drawn = draw_weights(blocks - blocks[0], self.draws, self.seed, key, chunk)
        distinct, which = np.unique(drawn, axis=0, return_inverse=True)
        # A last block is whole in training. Its filler stays masked here, so that it tells nothing.
        whole = length + -length % (size or 1)
        filler = (0, min(whole, self.network.architecture.max_length or whole) - length)
        ids = np.pad(tokens.ids.astype(np.int64), filler, constant_values=self.model.mask_token_id)
        answer, weights = np.pad(tokens.answer, filler), np.zeros((len(distinct), len(ids)))
        weights[:, answer] = distinct
        return [(which == index, _Copy(ids, answer, own)) for index, own in enumerate(weights)]

    def _cost(self, copy: _Copy) -> int:
        size = self.model.block_size
        return (doubled_length(copy.answer, size) if size else len(copy.ids)) * (2 if self.guidance else 1)

    def _sums(self, copies: list[_Copy]) -> np.ndarray:
        """Return each copy's weighted sum of log-probabilities."""
        device, mask_id, count = self.network.device, self.model.mask_token_id, len(copies)
        if self.guidance:
            copies = copies + [copy._replace(ids=np.where(copy.answer, copy.ids, mask_id)) for copy in copies]
        packing = Packing([len(copy.ids) for copy in copies], device)
        ids, answer, weights = map(np.concatenate, zip(*copies, strict=True))
        scored = np.flatnonzero(weights)
        clean, noised = (to_device(own, device) for own in (ids, np.where(weights, mask_id, ids)))
        tokens = NoisedTokens(clean, noised, packing, answer, to_device(scored, device))
        [hidden] = self.network.encode_together(
            denoising_pass(tokens, self.model.shift, self.model.block_size)
        )
        scored = scored[packing.span[scored] < count]
        log_p = log_probabilities(self.network, hidden, to_device(ids[scored], device), self.guidance)
        return np.bincount(packing.span[scored], weights[scored] * log_p.cpu().numpy())


def _variance(values: np.ndarray) -> float | None:
    """Estimate the variance of the mean of these draws, which one draw cannot tell."""
    sets = _sets(len(values))
    means = np.bincount(sets.span, values) / sets.lengths
    return float(means.var(ddof=1) / len(means)) if len(means) > 1 else None
