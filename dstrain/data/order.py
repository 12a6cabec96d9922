"""The assignment of examples to steps, as a function of the seed and the step's number alone."""

import math

import numpy as np

from dstrain.data.corpus import Corpus
from dstrain.data.permutation import key_of, permuted
from dstrain.data.sampling import OrderKind, is_computed, shuffled_range
from dstrain.errors import UserError

WINDOW_EXAMPLES = 4096
"""About how many examples a computed order reads the lengths of, to cut them into steps of equal tokens."""


class ExampleOrder:
    """Shuffles a corpus for each epoch, and cuts the epoch into steps.

    A step holds `batch_size` examples or, if `batch_tokens` is given, about that many tokens.

    In a weighted mixture, an epoch takes its quota from each source and continues where the last epoch
    stopped, so that no example of a source repeats before all the others have been used.

    `kind` is the setting `data.order`. A shuffled order holds an epoch as an array, and a computed one works
    out only the positions that a step needs.
    """

    def __init__(
        self,
        corpus: Corpus,
        seed: int,
        batch_size: int | None,
        batch_tokens: int | None,
        kind: OrderKind = None,
    ) -> None:
        self._corpus, self._seed = corpus, seed
        self._by_tokens, self._step_size = bool(batch_tokens), batch_tokens or batch_size or 1
        self._is_computed = is_computed(kind, len(corpus))
        totals = corpus.sizes
        if batch_tokens:
            if (longest := corpus.statistics.longest) > batch_tokens:
                raise UserError(
                    f"train.batch_tokens is {batch_tokens}, but the longest example has {longest} "
                    "tokens. Raise it, or lower data.max_length."
                )
            totals = [portion.tokens for portion in corpus.statistics.portions]
        shares = zip(totals, corpus.quotas, corpus.sizes, strict=True)
        self._usual_total = sum(total * quota // size for total, quota, size in shares)
        self.steps_per_epoch = math.ceil(self._usual_total / self._step_size)
        self._quota_starts = np.cumsum([0, *corpus.quotas])
        self._epoch_size = int(self._quota_starts[-1])
        # The steps that are worked out together. With batch_tokens, they are evened out among themselves.
        steps_at_once = max(WINDOW_EXAMPLES * self.steps_per_epoch // self._epoch_size, 1)
        self._window_steps = steps_at_once if self._is_computed else self.steps_per_epoch
        self._window = (-1, -1)

    def examples(self, step: int) -> np.ndarray:
        """Return the corpus indices of `step`, which counts from 1. Any step costs at most one shuffle."""
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        place = index % self._window_steps
        if (epoch, index - place) != self._window:
            self._window, self._indices = (-1, -1), np.empty(0)  # not to hold two epochs at once
            work_out = self._computed_window if self._is_computed else self._shuffled_epoch
            self._indices, self._cuts = work_out(epoch, index - place)
            self._window = epoch, index - place
        return self._indices[self._cuts[place] : self._cuts[place + 1]].astype(np.int64)

    def _shuffled_epoch(self, epoch: int, first_step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return an epoch's corpus indices in order, and the boundaries of its steps among them."""
        indices = shuffled_range(self._epoch_size, [self._seed, epoch])
        if self._corpus.quotas != self._corpus.sizes:
            indices = self._members(epoch, indices.dtype)[indices]
        steps = np.arange(self.steps_per_epoch + 1)
        if not self._by_tokens:
            return indices, (steps * self._step_size).clip(max=len(indices))
        ends = self._corpus.lengths[indices].cumsum(dtype=np.int64)
        # A mixture's epochs differ a little in their total tokens, so their steps are scaled to match.
        return indices, _cuts(ends, steps * self._step_size * (ends[-1] / self._usual_total))

    def _members(self, epoch: int, dtype: np.dtype) -> np.ndarray:
        """Return the corpus indices that make up a weighted epoch, before shuffling."""
        corpus, members = self._corpus, np.empty(self._epoch_size, dtype)
        for number, (size, quota) in enumerate(zip(corpus.sizes, corpus.quotas, strict=True)):
            cycle = np.roll(shuffled_range(size, [self._seed, number, 1]), -(epoch * quota % size))
            own = members[self._quota_starts[number] :][:quota]
            own[:] = np.resize(cycle, quota)
            own += corpus.starts[number]
        return members

    def _computed_window(self, epoch: int, first_step: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the corpus indices of the window that begins at a step, and its steps' boundaries."""
        steps = range(first_step, min(first_step + self._window_steps, self.steps_per_epoch) + 1)
        if self._by_tokens:
            positions = np.array([step * self._epoch_size // self.steps_per_epoch for step in steps])
        else:
            positions = (np.array(steps) * self._step_size).clip(max=self._epoch_size)
        indices = self._computed_at(epoch, np.arange(positions[0], positions[-1]))
        if not self._by_tokens:
            return indices, positions - positions[0]
        ends = self._corpus.lengths_at(indices).cumsum(dtype=np.int64)
        return indices, _cuts(ends, np.linspace(0, ends[-1], len(steps)))

    def _computed_at(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the corpus indices at some positions of an epoch."""
        corpus = self._corpus
        members = permuted(positions, self._epoch_size, key_of(self._seed, 0, epoch))
        if corpus.quotas == corpus.sizes:
            return members
        numbers = self._quota_starts.searchsorted(members, side="right") - 1
        drawn_before = [epoch * quota % size for quota, size in zip(corpus.quotas, corpus.sizes, strict=True)]
        sizes = np.array(corpus.sizes)[numbers]
        in_cycle = (np.array(drawn_before)[numbers] + members - self._quota_starts[numbers]) % sizes
        return corpus.starts[numbers] + permuted(in_cycle, sizes, key_of(self._seed, 1, numbers))


def _cuts(ends: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return the boundaries of steps among examples, given both as cumulative numbers of tokens."""
    steps = np.arange(len(wanted))
    cuts = ends.searchsorted(wanted.astype(np.int64), side="right")
    cuts[-1] = len(ends)
    spare = np.maximum.accumulate(cuts - steps).clip(max=len(ends) - steps[-1])
    return steps + spare  # no step is empty
