"""Find a run's latest intact checkpoint, to resume from or to export."""

import itertools
import logging
from pathlib import Path

from dstrain.checkpoint.manifest import find_damage
from dstrain.checkpoint.shards import Checkpoint
from dstrain.distributed.ranks import Ranks
from dstrain.errors import DstrainError, UserError
from dstrain.runs.folder import RunFolder

log = logging.getLogger(__name__)


def recover(folder: RunFolder, ranks: Ranks) -> Checkpoint | None:
    """Return the latest intact checkpoint, or None for a new run. Call on every rank, with the lock held.

    The ranks share the work of verifying checksums, and rank 0 moves damaged checkpoints to `damaged/`. If
    none is intact, and the folder has damaged ones or a finished model, this raises instead of starting over.
    """
    for step in reversed(ranks.from_main(folder.checkpoint_steps)):
        path = folder.checkpoint(step)
        damage = next(filter(None, ranks.gather(find_damage(path, ranks.rank, ranks.size))), None)
        if damage is None:
            return Checkpoint.open(path)
        if ranks.is_main:
            log.warning(
                f"The checkpoint {path.name} is damaged: {damage}. It is now in {_set_aside(folder, path)}."
            )
    ranks.from_main(lambda: refuse_to_start_over(folder))
    return None


def intact_checkpoint(folder: RunFolder, step: int | None = None) -> Checkpoint:
    """Return the verified checkpoint of `step`, or by default the latest intact one.

    Unlike `recover`, this runs in one process and changes nothing on disk, so the run may be in progress.
    """
    steps = folder.checkpoint_steps()
    if not steps:
        raise UserError(f"{folder.path} has no checkpoint yet.")
    if step is not None and step not in steps:
        raise UserError(
            f"{folder.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps))}."
        )
    for candidate in reversed(steps) if step is None else [step]:
        path = folder.checkpoint(candidate)
        if (damage := find_damage(path)) is None:
            return Checkpoint.open(path)
        if step is not None:
            raise DstrainError(f"The checkpoint {path} is damaged: {damage}.")
        log.warning(f"The checkpoint {path.name} is damaged: {damage}.")
    raise DstrainError(f"No checkpoint in {folder.path} is whole.")


def _set_aside(folder: RunFolder, checkpoint: Path) -> Path:
    folder.damaged.mkdir(exist_ok=True)
    names = itertools.chain([checkpoint.name], (f"{checkpoint.name}.{copy}" for copy in itertools.count(2)))
    return checkpoint.rename(
        next(folder.damaged / name for name in names if not (folder.damaged / name).exists())
    )


def refuse_to_start_over(folder: RunFolder) -> None:
    """Raise if a folder without an intact checkpoint has damaged ones, or a finished model."""
    if any(folder.damaged.glob("step-*")):
        raise DstrainError(
            f"No checkpoint in {folder.path} is whole, and dstrain will not start the run over by itself. "
            f"Restore one from a backup into {folder.checkpoints}, or remove {folder.damaged} to start again."
        )
    if folder.model.exists():
        raise UserError(
            f"{folder.path} has a finished model, but no checkpoint to continue from. "
            "To train anew, choose another output."
        )
