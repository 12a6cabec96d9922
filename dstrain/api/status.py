"""How far a run has come, and the state of its checkpoints."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.checkpoint.manifest import Damage, find_damage, read_manifest
from dstrain.runs.folder import RunFolder, open_run
from dstrain.runs.jsonl import read_jsonl
from dstrain.runs.lock import live_holder


@dataclass(frozen=True)
class CheckpointStatus:
    step: int
    ranks: int | None = None
    bytes: int | None = None
    valid_loss: float | None = None
    damage: str | None = None


@dataclass(frozen=True)
class Status:
    state: str
    """`running`, `finished` or `stopped`."""
    held_by: str | None
    step: int
    """The last step that was logged. A resume starts from the last checkpoint."""
    steps: int | None
    """Known from the first checkpoint on."""
    last_metrics: dict[str, Any]
    checkpoints: list[CheckpointStatus]
    set_aside: list[str]
    """Damaged checkpoints that a resume moved out of the way."""
    model: str | None


def status(run: str | Path, *, verify: bool = False) -> Status:
    """With `verify`, read every checkpoint through and compare it with its checksums."""
    folder = open_run(run)
    checkpoints, steps = [], None
    for step in folder.checkpoint_steps():
        try:
            manifest = read_manifest(folder.checkpoint(step))
        except Damage as damage:
            checkpoints.append(CheckpointStatus(step, damage=str(damage)))
            continue
        steps, size = manifest.run["steps"], sum(file.size for file in manifest.files.values())
        found = find_damage(folder.checkpoint(step), checksums=verify)
        checkpoints.append(CheckpointStatus(step, manifest.ranks, size, manifest.run["valid_loss"], found))
    # A running job may have pruned one in the meantime.
    checkpoints = [checkpoint for checkpoint in checkpoints if folder.checkpoint(checkpoint.step).exists()]
    holder = live_holder(folder.locks)
    last = (read_jsonl(folder.metrics) or [{}])[-1]
    return Status(
        state="running" if holder else "finished" if _has_finished(folder, steps) else "stopped",
        held_by=str(holder) if holder else None,
        step=last.get("step", 0),
        steps=steps,
        last_metrics=last,
        checkpoints=checkpoints,
        set_aside=sorted(path.name for path in folder.damaged.glob("step-*")),
        model=str(folder.model) if folder.model.exists() else None,
    )


def _has_finished(folder: RunFolder, steps: int | None) -> bool:
    return folder.model.exists() and max(folder.checkpoint_steps(), default=0) >= (steps or 0)
