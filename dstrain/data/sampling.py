"""Caps, the validation hold-out and a mixture's quotas, which depend only on the data and its settings."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal

import numpy as np

from dstrain.data.cache.arrays import BLOCK
from dstrain.data.permutation import key_of, permuted
from dstrain.errors import UserError

OrderKind = Literal["auto", "shuffled", "computed"] | None
"""The values of `data.order`."""
MOST_SHUFFLED = 10_000_000

_BUCKET_BITS = 16


def is_computed(kind: OrderKind, examples: int) -> bool:
    """Return whether so many examples are sampled and ordered by computed permutations, not by arrays."""
    return kind == "computed" or (kind != "shuffled" and examples > MOST_SHUFFLED)


def shuffled_range(size: int, seed: int | Sequence[int]) -> np.ndarray:
    """Return `RandomState(seed).permutation(size)`, in half the memory."""
    numbers = np.arange(size, dtype=np.int32 if size < 2**31 else np.int64)
    np.random.RandomState(seed).shuffle(numbers)
    return numbers


def capped(tasks: np.ndarray, max_per_task: int | None, max_examples: int | None, seed: int) -> np.ndarray:
    """Return the sorted indices of a random sample of the examples that keeps within both caps.

    Args:
        tasks: Each example's task number.
        max_per_task: The most examples of one task, or None. It is applied first.
        max_examples: The most examples in all, or None.
        seed: The seed of the sample.
    """
    if not (max_per_task or max_examples):
        return np.arange(len(tasks))
    drawn, is_kept = shuffled_range(len(tasks), seed), np.zeros(len(tasks), dtype=bool)
    seen, room = np.zeros(tasks.max(initial=0) + 1, np.int64), max_examples or len(tasks)
    for start in range(0, len(tasks), BLOCK):
        block = drawn[start : start + BLOCK]
        if max_per_task:
            block = block[_places_in_task(tasks[block], seen) < max_per_task]
        is_kept[block[:room]] = True
        room -= len(block[:room])
    return np.flatnonzero(is_kept)


def capped_in_blocks(
    tasks: Iterable[np.ndarray],
    task_sizes: Sequence[int],
    max_per_task: int | None,
    max_examples: int | None,
    seed: int,
) -> Iterator[np.ndarray]:
    """Yield in blocks a sample like that of `capped`, from blocks of `tasks`, in bounded memory.

    An example is kept if a random permutation of its task puts it within the cap.
    """
    sizes, seen = np.array(task_sizes), np.zeros(len(task_sizes), np.int64)
    per_task, keys = max_per_task or sum(task_sizes), key_of(seed, 2, np.arange(len(sizes)))
    total, start, passed = int(sizes.clip(max=per_task).sum()), 0, 0
    for block in tasks:
        is_over = sizes[block] > per_task
        is_kept, over = ~is_over, block[is_over]
        is_kept[is_over] = permuted(_places_in_task(over, seen), sizes[over], keys[over]) < per_task
        kept = start + np.flatnonzero(is_kept)
        start, passed = start + len(block), passed + len(kept)
        if max_examples and max_examples < total:
            places = np.arange(passed - len(kept), passed)
            kept = kept[permuted(places, total, key_of(seed, 3)) < max_examples]
        yield kept


def _places_in_task(tasks: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Return how many examples of its task precede each one. `seen` counts earlier blocks, and is updated."""
    order = np.argsort(tasks, kind="stable")
    rising, places = tasks[order], np.empty(len(tasks), np.int64)
    places[order] = seen[rising] + np.arange(len(tasks)) - rising.searchsorted(rising)
    seen += np.bincount(tasks, minlength=len(seen))
    return places


def hold_out_bar(draws: Callable[[], Iterable[np.ndarray]], fraction: float) -> np.uint64:
    """Return the draw up to which examples are held out for validation, so that about `fraction` are.

    `draws` gives blocks of the examples' scrambled prompt hashes, so examples with the same prompt are held
    out together, and none leaks into training. One pass finds the bar's top bits, and a second the rest.
    """
    shift = np.uint64(64 - _BUCKET_BITS)
    buckets, highest = np.zeros(1 << _BUCKET_BITS, np.int64), np.uint64(0)
    for block in draws():
        np.add.at(buckets, (block >> shift).astype(np.intp), 1)
        highest = block.max(initial=highest)
    total = int(buckets.sum())
    wanted = max(round(fraction * total), 1)
    bucket = int(buckets.cumsum().searchsorted(wanted))
    within: Counter[int] = Counter()
    for block in draws():
        within.update(block[block >> shift == bucket].tolist())
    values = sorted(within)
    below = buckets[:bucket].sum() + np.cumsum([within[value] for value in values])
    if (bar := np.uint64(values[below.searchsorted(wanted)])) == highest:
        raise UserError(
            f"data.valid_fraction is {fraction}, which leaves none of the {total:,} examples to train "
            "on (those with the same prompt, conversation or document are held out together). "
            "Lower it, or name data.valid."
        )
    return bar


def quotas(sizes: Sequence[int], weights: Sequence[float | None]) -> list[int]:
    """Return how many examples an epoch draws from each source, given the sources' sizes and weights.

    The quotas add up to about the number of examples. Without any weights they are the sizes; otherwise a
    missing weight counts as 1.

    Example:
        >>> quotas([90, 10], [None, None])
        [90, 10]
        >>> quotas([90, 10], [3, None])
        [75, 25]
    """
    if not any(weights):
        return list(sizes)
    shares = [weight or 1.0 for weight in weights]
    examples, whole = sum(sizes), math.fsum(shares)
    return [max(round(examples * (share / whole)), 1) for share in shares]
