"""Caps, the validation hold-out and a mixture's quotas, which depend only on the data and its settings."""

import math
from collections.abc import Sequence

import numpy as np

from dstrain.errors import UserError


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
    drawn = np.random.RandomState(seed).permutation(len(tasks))
    if max_per_task:
        by_task = np.argsort(tasks[drawn], kind="stable")
        sorted_tasks = tasks[drawn[by_task]]
        place_in_task = np.arange(len(tasks)) - sorted_tasks.searchsorted(sorted_tasks)
        drawn = drawn[np.sort(by_task[place_in_task < max_per_task])]
    return np.sort(drawn[:max_examples])


def held_out(prompt_digests: Sequence[np.ndarray], fraction: float, seed: int) -> list[np.ndarray]:
    """Return, for each source, a boolean mask of the examples to hold out for validation.

    `prompt_digests` has each source's prompt hashes, and `fraction` is a share of all sources together.
    Examples with the same hash are held out together, so that none leaks into training.
    """
    draws = [_scrambled(digests, seed) for digests in prompt_digests]
    pooled = np.concatenate(draws)
    last = max(round(fraction * len(pooled)), 1) - 1
    bar = np.partition(pooled, last)[last]
    if bar == pooled.max():
        raise UserError(
            f"data.valid_fraction is {fraction}, which leaves none of the {len(pooled):,} examples to train "
            "on (those with the same prompt, conversation or document are held out together). "
            "Lower it, or name data.valid."
        )
    return [draw <= bar for draw in draws]


def _scrambled(digests: np.ndarray, seed: int) -> np.ndarray:
    """Mix the digests with the seed by SplitMix64's finaliser, so that each seed ranks them afresh."""
    mixed = digests + np.uint64(seed * 0x9E3779B97F4A7C15 % 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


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
    return [max(round(sum(sizes) * (share / math.fsum(shares))), 1) for share in shares]
