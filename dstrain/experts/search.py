"""Search the weights of a merge. A trial is a pass over the validation data, so there are few."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

Weights = tuple[float, ...]

_FIRST_STEP = 0.5
_LAST_STEP = 1 / 32


class SearchResult(NamedTuple):
    weights: Weights
    cost: float
    trials: int


def search(
    cost: Callable[[Weights], float], count: int, trials: int, as_shares: bool = False
) -> SearchResult:
    """The non-negative weights of the lowest cost that a compass search meets, from the best usual choice.

    With `as_shares` they add up to 1.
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

    best, step = best_after(_usual_choices(count)), _FIRST_STEP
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
