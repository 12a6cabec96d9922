"""Clear an expert's run folder of checkpoints, but for those that the user asked to keep."""

import itertools
import logging
import shutil
from contextlib import suppress
from pathlib import Path

from dstrain.checkpoint.manifest import Damage, read_manifest
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import RunRecord
from dstrain.storage import atomic

log = logging.getLogger(__name__)


def saved_records(folder: RunFolder) -> dict[int, RunRecord]:
    """Return the record of each checkpoint whose manifest can be read, by ascending step."""
    records = {}
    for step in folder.checkpoint_steps():
        with suppress(Damage):
            records[step] = RunRecord.model_validate(read_manifest(folder.checkpoint(step)).run)
    return records


def has_kept_checkpoints(folder: RunFolder) -> bool:
    """Whether any checkpoint was saved under `keep_every` or `keep_best`, whatever the config says now."""
    sections = [record.config["checkpoint"] for record in saved_records(folder).values()]
    return any(section["keep_every"] or section["keep_best"] for section in sections)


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
