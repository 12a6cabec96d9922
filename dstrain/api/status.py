"""Report the progress of a run or a sweep."""

from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.runs.folder import open_run
from dstrain.runs.status import CheckpointStatus as CheckpointStatus
from dstrain.runs.status import Status, read_status
from dstrain.studies.sweeps.folder import find_sweep
from dstrain.studies.sweeps.status import SweepStatus, sweep_status


@checked
def status(run: str | Path, *, verify: bool = False) -> Status | SweepStatus:
    """Read a run's progress and check its checkpoints. A job may be training in the folder meanwhile.

    Args:
        run: A run folder, or a sweep's.
        verify: Read every checkpoint in full, and compare it with its checksums. Otherwise only the presence
            and the sizes of its files are checked.

    Returns:
        A `Status`, or for a sweep a `SweepStatus` with the state of each of its runs.

    Example:
        >>> status = dstrain.status("runs/de-en", verify=True)
        >>> status.state, status.step, status.checkpoints[-1].damage
        ('finished', 100, None)
    """
    if sweep := find_sweep(run):
        return sweep_status(sweep, verify=verify)
    return read_status(open_run(run), verify)
