"""Choose the examples that a run takes from its sources: apply the caps, and hold some out."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain

import numpy as np

from dstrain.config.data import DataConfig
from dstrain.data.cache.derived import Derived
from dstrain.data.permutation import scrambled
from dstrain.data.portion import Portion
from dstrain.data.sampling import capped, capped_in_blocks, hold_out_bar, is_computed
from dstrain.errors import UserError


def within_caps(
    portions: Sequence[Portion], data: DataConfig, derived: Derived
) -> tuple[list[Portion], Derived]:
    """Apply each source's caps to all of its examples. Also returns the place for what follows from that."""
    over = {number: portion for number, portion in enumerate(portions) if _exceeds_caps(portion)}
    caps = [
        (number, p.source.max_per_task, p.source.max_examples, is_computed(data.order, len(p)), data.seed)
        for number, p in over.items()
    ]
    derived = derived.given([portion.entry.manifest.digest for portion in portions], caps)
    kept = list(portions)
    if over:
        selections = derived.arrays("the caps", lambda: (_sample(p, data) for p in over.values()))
        for (number, portion), chosen in zip(over.items(), selections, strict=True):
            counts = portion.counts | {"left out by a cap": len(portion) - len(chosen)}
            kept[number] = Portion(portion.source, portion.entry, chosen, counts)
    return kept, derived


def _exceeds_caps(portion: Portion) -> bool:
    source, size = portion.source, len(portion)
    largest_task = max(portion.entry.manifest.task_sizes)
    return size > (source.max_examples or size) or largest_task > (source.max_per_task or size)


def _sample(portion: Portion, data: DataConfig) -> Iterator[np.ndarray]:
    caps = portion.source.max_per_task, portion.source.max_examples, data.seed
    if is_computed(data.order, len(portion)):
        tasks = (rows["task"] for _, rows in portion.blocks())
        yield from capped_in_blocks(tasks, portion.entry.manifest.task_sizes, *caps)
    else:
        yield capped(portion.column("task"), *caps)


def hold_out(
    portions: Sequence[Portion], fraction: float, seed: int, derived: Derived
) -> tuple[list[Portion], list[Portion]]:
    """Split the portions into those to train on and those to validate on. `fraction` is a share of all."""

    def select() -> Iterator[Iterator[np.ndarray]]:
        bar = hold_out_bar(lambda: (draws for p in portions for _, draws in _draws(p, seed)), fraction)
        side = partial(_one_side, seed=seed, bar=bar)
        return chain.from_iterable((side(p, is_held=False), side(p, is_held=True)) for p in portions)

    selections = derived.arrays("the hold-out", select)
    train, valid = [], []
    for portion, rest, held in zip(portions, selections[::2], selections[1::2], strict=True):
        if not len(rest):
            raise UserError(
                f"data.valid_fraction holds out all of {portion.source.path}. "
                "Lower it, or try another data.seed."
            )
        counts = portion.counts | {"held out for validation": len(held)}
        train.append(Portion(portion.source, portion.entry, rest, counts))
        valid.append(Portion(portion.source, portion.entry, held, {}))
    return train, valid


def _draws(portion: Portion, seed: int) -> Iterator[tuple[slice, np.ndarray]]:
    return ((places, scrambled(rows["prompt_digest"], seed)) for places, rows in portion.blocks())


def _one_side(portion: Portion, seed: int, bar: np.uint64, is_held: bool) -> Iterator[np.ndarray]:
    return (portion.numbers(places)[(draws <= bar) == is_held] for places, draws in _draws(portion, seed))
