"""Search for the best weights of a merge, in few trials, since each is a pass over the validation data."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

Weights = tuple[float, ...]

_FIRST_STEP = 0.5
_LAST_STEP = 1 / 32


class SearchResult(NamedTuple):
    """The best weights that a search found, their cost, and the number of sets of weights that it tried."""

    weights: Weights
    cost: float
    trials: int


def search(
    cost: Callable[[Weights], float],
    count: int,
    trials: int,
    as_shares: bool = False,
    first: Weights | None = None,
) -> SearchResult:
    """Find non-negative merge weights of low cost by compass search.

    The search starts from the best of the uniform mean, each expert alone and the plain sum. It then moves
    one weight at a time, and halves its step whenever no move helps.

    Args:
        cost: Evaluates a set of weights; lower is better.
        count: The number of experts.
        trials: The most calls of `cost`.
        as_shares: Whether the weights must add up to 1.
        first: Weights to try before all others.

    Example:
        >>> search(lambda w: abs(w[0] - 0.75) + abs(w[1] - 0.25), count=2, trials=40).weights
        (0.75, 0.25)
    """
    tried: dict[Weights, float] = {}

    def best_after(candidates: Iterator[Weights]) -> Weights:
        for candidate in filter(any, candidates):
            total = sum(candidate) if as_shares else 1
            weights = tuple(round(weight / total, 12) for weight in candidate)
            if weights not in tried and len(tried) < trials:
                value = cost(weights)
                tried[weights] = math.inf if math.isnan(value) else value  # a diverged model gives NaN
        return min(tried, key=tried.__getitem__)

    best, step = best_after(chain([first] if first else [], _usual_choices(count))), _FIRST_STEP
    while step >= _LAST_STEP and len(tried) < trials:
        start = best
        for place in range(count):
            best = best_after(_neighbours(best, place, step))
        step = step / 2 if best == start else step
    return SearchResult(best, tried[best], len(tried))


def _usual_choices(count: int) -> Iterator[Weights]:
    yield (1 / count,) * count
    yield from (tuple(float(place == alone) for place in range(count)) for alone in range(count))
    yield (1.0,) * count


def _neighbours(weights: Weights, place: int, step: float) -> Iterator[Weights]:
    for change in (step, -step):
        yield (*weights[:place], max(weights[place] + change, 0.0), *weights[place + 1 :])
