"""Bin packing: a step's examples into micro-batches, and a micro-batch's examples into rows."""

import bisect
import heapq
import math
from collections.abc import Sequence


def balance(costs: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """Split a step's examples into micro-batches of near-equal cost, the same number for every rank.

    A round is one micro-batch on each rank. An example above the budget has a micro-batch to itself.

    Args:
        costs: The tokens that each example adds to a micro-batch.
        ranks: The number of ranks.
        budget: The most tokens in a micro-batch.

    Returns:
        Indices into `costs`, as `result[round][rank]`, with the heaviest micro-batch first. A list is empty
            where there are too few examples.

    Example:
        >>> balance([5, 3, 4, 2], ranks=2, budget=8)
        [[[0, 3], [2, 1]]]
        >>> balance([5, 5, 5], ranks=2, budget=8)
        [[[0], [1]], [[2], []]]
    """
    costs = [min(cost, budget) for cost in costs]
    rounds = max(1, math.ceil(sum(costs) / (budget * ranks)))
    while (bins := _spread(costs, rounds * ranks, budget)) is None:
        rounds += 1 + rounds // 32
    # A round lasts as long as its heaviest bin, so bins of similar load go together.
    bins.sort(key=lambda items: -sum(costs[item] for item in items))
    starts = range(0, len(bins), ranks)
    return [bins[start : start + ranks] for start in starts if bins[start] or start == 0]


def _spread(costs: Sequence[int], count: int, budget: int) -> list[list[int]] | None:
    """Give each item, the largest first, to the lightest of `count` bins. None if one overflows."""
    bins: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for item in _largest_first(costs):
        load, index = loads[0]
        if load + costs[item] > budget:
            return None
        bins[index].append(item)
        heapq.heapreplace(loads, (load + costs[item], index))
    return bins


def fill_rows(lengths: Sequence[int], width: int) -> list[int]:
    """Pack sequences into few rows of `width` by best fit, and return each start as `row * width + column`.

    Example:
        >>> fill_rows([2, 5, 3], width=5)
        [8, 0, 5]
    """
    starts = [0] * len(lengths)
    gaps: list[tuple[int, int]] = []  # (free columns, row), sorted
    for item in _largest_first(lengths):
        tightest = bisect.bisect_left(gaps, (lengths[item], 0))
        free, row = gaps.pop(tightest) if tightest < len(gaps) else (width, len(gaps))
        starts[item] = (row + 1) * width - free
        bisect.insort(gaps, (free - lengths[item], row))
    return starts


def _largest_first(sizes: Sequence[int]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda item: -sizes[item])


def runs_within(costs: Sequence[int], budget: int) -> list[slice]:
    """Cut items, in order, into slices that cost at most `budget`. A costlier item is a slice of its own.

    Example:
        >>> runs_within([2, 2, 9, 1], budget=5)
        [slice(0, 2, None), slice(2, 3, None), slice(3, 4, None)]
    """
    runs, start, load = [], 0, 0
    for item, cost in enumerate(costs):
        if load + cost > budget and item > start:
            runs.append(slice(start, item))
            start, load = item, 0
        load += cost
    return [*runs, slice(start, len(costs))] if costs else []
