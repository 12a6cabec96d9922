"""Turn the `checkpoint` option, a step or `best` or `all`, into steps of a run."""

from pathlib import Path
from typing import Any, Literal

from dstrain.checkpoint.manifest import find_damage
from dstrain.config.arguments import shown
from dstrain.errors import DstrainError, UserError
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.folder import RunFolder
from dstrain.runs.retention import best_step

Choice = int | Literal["best", "all"] | None


class MissingCheckpoint(UserError):
    """The run does not have, or no longer has, the checkpoint that was asked for."""


class DamagedCheckpoint(DstrainError):
    """The checkpoint that was asked for fails its checksums."""


def as_choice(value: Any) -> Choice:
    """Check a `checkpoint` option, whose step may come as text."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    if value in (None, "best", "all") or (type(value) is int and value >= 0):
        return value
    raise UserError(f"--checkpoint is {shown(value)}, but it must be a step, best, or for evaluate all.")


def run_of(model: object) -> RunFolder:
    """Return the run folder that `model` names, or raise `UserError` since only a run has checkpoints."""
    if not isinstance(model, str | Path):
        raise UserError("A loaded model has its weights. Give `checkpoint` to dstrain.load.")
    if not (folder := RunFolder(Path(model).expanduser())).is_run():
        raise UserError(f"--checkpoint is for a run folder, and {model} is not one.")
    return folder


def kept_steps(folder: RunFolder) -> list[int]:
    """List the steps of the run's checkpoints or, if they were deleted, that of its export."""
    if steps := folder.checkpoint_steps():
        return steps
    if info := read_export_info(folder.model):
        return [info.step]
    raise UserError(f"{folder.path} has no checkpoint yet.")


def chosen_step(folder: RunFolder, choice: Choice) -> int:
    """Return the step that `choice` names, by default the latest, or raise if the run lacks it."""
    steps = kept_steps(folder)
    listed = f"It has: {', '.join(map(str, steps))}."
    if choice == "all":
        raise UserError(f"--checkpoint all is for evaluate. Give best, or a step of the run. {listed}")
    if choice != "best":
        if choice is not None and choice not in steps:
            raise MissingCheckpoint(f"{folder.path} has no checkpoint of step {choice}. {listed}")
        return steps[-1] if choice is None else choice
    for path in map(folder.checkpoint, steps):  # `best_step` passes over these
        if (damage := find_damage(path, checksums=False)) and path.exists():
            raise DamagedCheckpoint(
                f"The checkpoint {path} is damaged: {damage}. It may have been the best, so name a step."
            )
    if (best := best_step(folder)) is None:
        raise UserError(
            f"No checkpoint of {folder.path} has a validation score, so none is the best. "
            f"Name a step. {listed}"
        )
    return best
