"""Means over seeds with Student's t intervals, and t-tests against a baseline."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import mean, stdev
from typing import Literal

from scipy.special import stdtr, stdtrit

CONFIDENCE = 0.95

BySeed = Mapping[int | None, float]
"""A score for each seed. A model without a seed has one score, under None."""

_ROUNDING = 1e-12
"""Values that are closer than this share of the scores' size count as equal."""


@dataclass(frozen=True)
class Estimate:
    """The mean of `n` values."""

    n: int
    mean: float
    margin: float | None
    """Half the width of the 95% interval. None unless the values differ, since only then do they give one."""


@dataclass(frozen=True)
class Difference(Estimate):
    """The mean of `n` differences from a baseline."""

    p: float | None
    """The two-sided p of the t-test, or None if there is no `margin`."""
    test: Literal["paired", "one-sample"]


def estimate(values: Iterable[float], scale: float = 0.0) -> Estimate | None:
    """Return the mean of the finite values with its interval, or None if there are none.

    `scale` is the size of the numbers that the values were computed from, which sets their rounding.

    Example:
        >>> found = estimate([1.0, 2.0, 3.0])
        >>> found.mean, round(found.margin, 3)
        (2.0, 2.484)
    """
    finite = [float(value) for value in values if math.isfinite(value)]
    if not (n := len(finite)):
        return None
    if max(finite) - min(finite) <= _ROUNDING * max(scale, *map(abs, finite)):
        return Estimate(n, mean(finite), None)
    return Estimate(n, mean(finite), _quantile(n) * stdev(finite) / math.sqrt(n))


def difference(scores: BySeed, baseline: BySeed) -> Difference | None:
    """Test `scores` minus `baseline`, paired by seed. A side without seeds is taken for a constant.

    Returns None if the two have no seed with a finite score in common.
    """
    is_paired = None not in scores and None not in baseline
    pairs = [
        (score, other)
        for seed, score in scores.items()
        for other_seed, other in baseline.items()
        if (seed == other_seed or not is_paired) and math.isfinite(score - other)
    ]
    scale = max((abs(value) for pair in pairs for value in pair), default=0.0)
    if not (found := estimate((score - other for score, other in pairs), scale)):
        return None
    p = None
    if found.margin:
        t = abs(found.mean) / (found.margin / _quantile(found.n))
        p = 2 * float(stdtr(found.n - 1, -t))
    return Difference(found.n, found.mean, found.margin, p, "paired" if is_paired else "one-sample")


def _quantile(n: int) -> float:
    return float(stdtrit(n - 1, (1 + CONFIDENCE) / 2))
