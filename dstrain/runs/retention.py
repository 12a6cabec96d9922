"""Decide which of a run's checkpoints stay, and delete the others. For rank 0, with the run's lock held.

Every decision is made from the checkpoints on the disk, so that none outlives what it rests on.
"""

import logging
import math
from collections.abc import Collection, Mapping
from contextlib import suppress

from dstrain.checkpoint.manifest import Damage, find_damage, read_manifest
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import RunRecord
from dstrain.storage import atomic

log = logging.getLogger(__name__)

PIN = "keep"
"""The name of an empty file that exempts the checkpoint which holds it from pruning."""

Records = Mapping[int, RunRecord]


def saved_records(folder: RunFolder) -> dict[int, RunRecord]:
    """Return the record of each checkpoint whose manifest can be read, by ascending step."""
    records = {}
    for step in folder.checkpoint_steps():
        with suppress(Damage):
            records[step] = RunRecord.model_validate(read_manifest(folder.checkpoint(step)).run)
    return records


def latest_record(folder: RunFolder) -> RunRecord | None:
    """Return the record of the latest checkpoint whose manifest can be read, if there is one."""
    for step in reversed(folder.checkpoint_steps()):
        with suppress(Damage):
            return RunRecord.model_validate(read_manifest(folder.checkpoint(step)).run)
    return None


def best_step(folder: RunFolder) -> int | None:
    """Return the step of the best checkpoint on the disk, or None if none has a score. This needs no lock.

    It goes by `checkpoint.best_metric`, or else by the validation loss. If the run changed how it scores, the
    latest settings that have scored a checkpoint decide.
    """
    records = saved_records(folder)
    steps = (_best(folder, records, asker) for asker in reversed(records.values()))
    return next(filter(None, steps), None)


def best_cost(folder: RunFolder, current: RunRecord) -> float:
    """Return the `RunRecord.cost_of` that a step must beat to be the best: that of a checkpoint on disk."""
    records = saved_records(folder)
    step = _best(folder, records, current)
    return math.inf if step is None else current.cost_of(records[step])


def is_pinned(folder: RunFolder, step: int) -> bool:
    return (folder.checkpoint(step) / PIN).exists()


def pin_if_no_longer_asked_for(folder: RunFolder, current: RunRecord) -> None:
    """Pin what earlier settings asked to keep, unless the `current` ones ask for it in the same way."""
    records = saved_records(folder)
    latest_by_settings = {_settings_of(saved): step for step, saved in records.items()}
    for latest in latest_by_settings.values():
        earlier = records[latest]
        seen = {step: saved for step, saved in records.items() if step <= latest}
        steps = _multiples(seen, earlier) - _multiples(seen, current)
        if not (current.keeping.keep_best and _ranks_alike(current, earlier)):
            for step in _kept_best(folder, seen, earlier):
                steps.add(step)
                if not is_pinned(folder, step):
                    log.info(
                        f"Step {step} stays, as the best by {earlier.best_metric} under the earlier settings."
                    )
        for step in steps:
            (folder.checkpoint(step) / PIN).touch()


def prune(folder: RunFolder, current: RunRecord) -> None:
    """Delete every checkpoint but the latest, the pinned and those that the `current` settings keep.

    One whose manifest cannot be read stays, since nothing tells whether it was to be kept.
    """
    records = saved_records(folder)
    kept = {*list(records)[-current.keeping.keep :], *_multiples(records, current)}
    for step in records.keys() - kept - _kept_best(folder, records, current):
        if not is_pinned(folder, step):
            atomic.discard(folder.checkpoint(step))


def _settings_of(record: RunRecord) -> str:
    """Name all that decides which checkpoints last."""
    keeping = record.keeping.keep_every, record.keeping.keep_best, record.best_metric, record.minimises
    return repr((*keeping, record.valid_data, record.scoring, record.score_basis))


def _ranks_alike(one: RunRecord, other: RunRecord) -> bool:
    return (
        one.best_metric == other.best_metric and one.minimises == other.minimises and one.scores_like(other)
    )


def _multiples(steps: Collection[int], asker: RunRecord) -> set[int]:
    every = asker.keeping.keep_every
    return {step for step in steps if every and step % every == 0}


def _kept_best(folder: RunFolder, records: Records, asker: RunRecord) -> set[int]:
    """Return the step that the `keep_best` of `asker` keeps, if there is one."""
    step = _best(folder, records, asker) if asker.keeping.keep_best else None
    return set() if step is None else {step}


def _best(folder: RunFolder, records: Records, asker: RunRecord) -> int | None:
    """Return the best whole checkpoint by the metric of `asker`, the earliest in a tie."""
    ranked = sorted((asker.cost_of(saved), step) for step, saved in records.items())
    scored = (step for cost, step in ranked if cost < math.inf)
    return next((step for step in scored if not find_damage(folder.checkpoint(step), checksums=False)), None)
