"""Tell, without starting ranks, whether a config has anything left to train."""

from pathlib import Path

from dstrain.config.schema import Config
from dstrain.experts.library import library_at
from dstrain.experts.specs import ExpertSpecs
from dstrain.runs.folder import RunFolder
from dstrain.runs.retention import latest_record
from dstrain.runs.status import read_status
from dstrain.training.checks import check_output, checked_run


def is_finished(config: Config, accept_changes: bool) -> bool:
    """Whether a run or a library has nothing left to train. One that began as another run is refused."""
    if config.experts:
        return library_at(config.output).exists() and not ExpertSpecs(config).pending(accept_changes)
    folder = RunFolder(Path(config.output))
    if not folder.is_run():
        return False
    is_exported = read_status(folder).state == "finished"
    if not (saved := latest_record(folder)):  # a finished run's checkpoints may have been deleted
        return is_exported
    run = checked_run(config, saved.precision if config.train.precision == "auto" else config.train.precision)
    check_output(run, accept_changes)
    return is_exported and run.record.steps <= saved.steps
