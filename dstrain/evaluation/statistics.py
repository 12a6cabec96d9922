"""A metric as a function of sums over rows, so that a resample of the rows needs no text again."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple


class Statistics(NamedTuple):
    """A metric's sufficient statistics."""

    rows: Sequence[Sequence[float]]
    """Some numbers for each row."""
    of_sums: Callable[[Sequence[float]], float]
    """Gives the score of any set of rows, from the sums of their numbers."""

    @property
    def score(self) -> float:
        return self.of_sums([math.fsum(column) for column in zip(*self.rows, strict=True)])


def percentage(shares: Iterable[float]) -> Statistics:
    """Return the statistics of a mean over rows, times 100.

    Example:
        >>> percentage([True, False, 0.25, 0.75]).score
        50.0
    """
    return Statistics([(share, 1) for share in shares], lambda sums: 100 * (sums[0] / sums[1]))
