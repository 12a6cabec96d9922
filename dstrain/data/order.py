"""The assignment of examples to steps, as a function of the seed and the step's number alone."""

import math

import numpy as np

from dstrain.data.corpus import Corpus
from dstrain.errors import UserError


class ExampleOrder:
    """Shuffles a corpus for each epoch, and cuts the epoch into steps.

    A step holds `batch_size` examples or, if `batch_tokens` is given, about that many tokens.

    In a weighted mixture, an epoch takes its quota from each source and continues where the last epoch
    stopped, so that no example of a source repeats before all the others have been used.
    """

    def __init__(self, corpus: Corpus, seed: int, batch_size: int | None, batch_tokens: int | None) -> None:
        self._corpus = corpus
        self._seed = seed
        self._sizes = corpus.lengths if batch_tokens else np.ones(len(corpus), dtype=np.int8)
        self._step_size = batch_tokens or batch_size or 1
        if self._sizes.max() > self._step_size:
            raise UserError(
                f"train.batch_tokens is {batch_tokens}, but the longest example has {self._sizes.max()} "
                "tokens. Raise it, or lower data.max_length."
            )
        totals = np.add.reduceat(self._sizes, corpus.starts, dtype=np.int64).tolist()
        shares = zip(totals, corpus.quotas, corpus.sizes, strict=True)
        self._usual_total = sum(total * quota // size for total, quota, size in shares)
        self.steps_per_epoch = math.ceil(self._usual_total / self._step_size)
        self._epoch = -1

    def examples(self, step: int) -> np.ndarray:
        """Return the corpus indices of `step`, which counts from 1. Any step costs at most one shuffle."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._shuffled = np.random.RandomState([self._seed, epoch]).permutation(self._members(epoch))
            self._cuts = self._cut(self._sizes[self._shuffled].cumsum(dtype=np.int64))
        return self._shuffled[self._cuts[index] : self._cuts[index + 1]]

    def _members(self, epoch: int) -> np.ndarray:
        """Return the corpus indices that make up an epoch, before shuffling."""
        corpus = self._corpus
        if corpus.quotas == corpus.sizes:
            return np.arange(len(corpus))
        members = []
        for number, (size, quota) in enumerate(zip(corpus.sizes, corpus.quotas, strict=True)):
            cycle = np.random.RandomState([self._seed, number, 1]).permutation(size)
            members.append(corpus.starts[number] + cycle[(epoch * quota % size + np.arange(quota)) % size])
        return np.concatenate(members)

    def _cut(self, ends: np.ndarray) -> np.ndarray:
        """Return the steps' boundaries in an epoch, given the cumulative sizes of its shuffled examples.

        A mixture's epochs differ a little in their total tokens, so their steps are scaled to match.
        """
        steps = np.arange(self.steps_per_epoch + 1)
        cuts = ends.searchsorted(steps * self._step_size * (ends[-1] / self._usual_total), side="right")
        cuts[-1] = len(ends)
        spare = np.maximum.accumulate(cuts - steps).clip(max=len(ends) - self.steps_per_epoch)
        return steps + spare  # no step is empty
