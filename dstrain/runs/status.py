"""Read a run's progress and the state of its checkpoints."""

from dataclasses import dataclass
from typing import Any

from dstrain.checkpoint.manifest import Damage, find_damage, read_manifest
from dstrain.config.loading import load_config
from dstrain.errors import UserError
from dstrain.runs.export_origin import export_is_current
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import last_record
from dstrain.runs.lock import live_holder
from dstrain.runs.record import RunRecord
from dstrain.runs.retention import best_step, latest_record


@dataclass(frozen=True)
class CheckpointStatus:
    """The state of one checkpoint. If its manifest is unreadable, only `step` and `damage` are set."""

    step: int
    """The step after which the checkpoint was saved."""
    ranks: int | None = None
    """The number of ranks that wrote the checkpoint. A run can resume on any other number."""
    bytes: int | None = None
    """The total size of the checkpoint's files."""
    valid_loss: float | None = None
    """The validation loss at that step, if it was measured."""
    damage: str | None = None
    """What is wrong with the checkpoint, or None if no damage was found."""
    score: float | None = None
    """The value of `checkpoint.best_metric` at that step, if the run's present one was measured."""


@dataclass(frozen=True)
class Status:
    """A run's progress and checkpoints."""

    state: str
    """`running`, `finished` or `stopped`."""
    held_by: str | None
    """A description of the process that holds the run's lock, while the run is `running`."""
    step: int
    """The last step that was logged. A resume starts from the last checkpoint, which may be earlier."""
    steps: int | None
    """The run's total number of steps, or None before the first checkpoint."""
    last_metrics: dict[str, Any]
    """The last line of `metrics.jsonl`."""
    checkpoints: list[CheckpointStatus]
    """The run's checkpoints, oldest first."""
    set_aside: list[str]
    """The names of damaged checkpoints that a resume moved out of the way."""
    model: str | None
    """The folder of the final export, if there is one and it has the latest checkpoint's weights."""
    best_metric: str | None = None
    """The run's `checkpoint.best_metric`, if it has one."""
    best_step: int | None = None
    """The step of the best checkpoint, by that metric or else by the validation loss."""


def read_status(folder: RunFolder, verify: bool = False) -> Status:
    """Read the status of a run in which a job may be training. `verify` compares the checksums too."""
    checkpoints, steps, latest = [], None, latest_record(folder)
    for step in folder.checkpoint_steps():
        try:
            manifest = read_manifest(folder.checkpoint(step))
        except Damage as damage:
            checkpoints.append(CheckpointStatus(step, damage=str(damage)))
            continue
        record = RunRecord.model_validate(manifest.run)
        steps, size = record.steps, sum(file.size for file in manifest.files.values())
        score = record.score if latest and latest.scores_like(record) else None
        found = find_damage(folder.checkpoint(step), checksums=verify)
        checkpoints.append(CheckpointStatus(step, manifest.ranks, size, record.valid_loss, found, score))
    # A running job may have pruned one in the meantime.
    checkpoints = [checkpoint for checkpoint in checkpoints if folder.checkpoint(checkpoint.step).exists()]
    holder = live_holder(folder.locks)
    last, is_exported = last_record(folder.metrics), export_is_current(folder)
    has_finished = is_exported and max(folder.checkpoint_steps(), default=0) >= (steps or 0)
    has_finished = has_finished and not (latest and _has_another_length(folder, latest))
    return Status(
        state="running" if holder else "finished" if has_finished else "stopped",
        held_by=str(holder) if holder else None,
        step=last.get("step", 0),
        steps=steps,
        last_metrics=last,
        checkpoints=checkpoints,
        set_aside=sorted(path.name for path in folder.damaged.glob("step-*")),
        model=str(folder.model) if is_exported else None,
        best_metric=latest.keeping.best_metric if latest else None,
        best_step=best_step(folder),
    )


def _has_another_length(folder: RunFolder, latest: RunRecord) -> bool:
    """Whether the run began to go on for more steps, and stopped before its next checkpoint."""
    try:
        begun = load_config(folder.config).train
    except UserError:
        return False
    return (begun.steps, begun.epochs) != (latest.config["train"]["steps"], latest.config["train"]["epochs"])
