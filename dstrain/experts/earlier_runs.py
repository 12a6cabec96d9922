"""Clear an expert's run folder of checkpoints, but for those that the user asked to keep."""

import itertools
import logging
import shutil
from pathlib import Path

from dstrain.runs.folder import RunFolder
from dstrain.runs.retention import is_pinned, saved_records
from dstrain.storage import atomic

log = logging.getLogger(__name__)


def has_kept_checkpoints(folder: RunFolder) -> bool:
    """Whether a checkpoint is pinned, or was saved under `keep_every` or `keep_best`."""
    return any(
        saved.keeping.keep_every or saved.keeping.keep_best or is_pinned(folder, step)
        for step, saved in saved_records(folder).items()
    )


def start_over(folder: RunFolder) -> None:
    """Make a run begin at step 0. If it has kept checkpoints, it moves to `earlier/N` inside its folder.

    The caller holds the run's lock, which stays where it is. The checkpoints move last, by one rename, so a
    kill leaves them in one whole run or the other.
    """
    if has_kept_checkpoints(folder):
        places = (RunFolder(folder.path / "earlier" / str(number)) for number in itertools.count(1))
        earlier = next(place for place in places if not place.checkpoints.exists())
        earlier.path.parent.mkdir(exist_ok=True)
        with atomic.writing(earlier.path) as partial:
            _copy_description(folder, partial)
        folder.checkpoints.rename(earlier.checkpoints)
        log.info(f"Its earlier run, with the checkpoints that were to be kept, is now in {earlier.path}.")
    for stale in filter(Path.exists, (folder.damaged, folder.checkpoints)):
        atomic.discard(stale)
    folder.checkpoints.mkdir()


def _copy_description(folder: RunFolder, target: Path) -> None:
    shutil.copytree(folder.architecture, target / folder.architecture.name)
    files = folder.marker, folder.config, folder.metrics, folder.samples, folder.starts
    for file in filter(Path.exists, files):
        shutil.copy(file, target)
