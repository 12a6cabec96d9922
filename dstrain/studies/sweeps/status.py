"""Tell how far each run of a sweep has come, from its folder, its latest attempt and Slurm's queue."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dstrain.distributed import slurm
from dstrain.errors import DstrainError, UserError
from dstrain.runs.folder import RunFolder
from dstrain.runs.lock import live_holder
from dstrain.runs.status import read_status
from dstrain.studies.sweeps.folder import Attempt, SweepFolder, SweepRun

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunState:
    """The progress of one run of a sweep."""

    name: str
    """The run's folder, below the sweep's."""
    settings: dict[str, Any]
    """The value of each varied key."""
    seed: int
    """The run's `train.seed`."""
    state: str
    """`not begun`, `queued`, `running`, `stopped`, `failed` or `finished`."""
    step: int | None
    """The last step that was logged. None for a library, and before the run has a folder."""
    steps: int | None
    """The run's total number of steps, or None before the first checkpoint."""
    job: str | None
    """The Slurm job that was last given the run."""
    error: str | None
    """Why the run failed, if that is its state."""
    damaged: list[int]
    """The steps of its damaged checkpoints."""


@dataclass(frozen=True)
class SweepStatus:
    """The progress of a sweep."""

    output: str
    """The sweep's folder."""
    runs: list[RunState]
    """The state of each run."""
    signal: int | None = None
    """From `dstrain.sweep`: the number of the signal that stopped it early, if one did."""

    @property
    def finished(self) -> bool:
        """Whether every run has finished."""
        return all(run.state == "finished" for run in self.runs)


def sweep_status(sweep: SweepFolder, verify: bool = False) -> SweepStatus:
    queue = slurm_queue(sweep)
    return SweepStatus(str(sweep.path), [run_state(sweep, run, queue, verify) for run in sweep.runs])


def slurm_queue(sweep: SweepFolder) -> dict[str, str]:
    """Return the states of Slurm's jobs. Slurm is asked only if it has been given an unfinished run."""
    if not any(attempt.job and not attempt.finished for attempt in map(sweep.attempt, sweep.runs)):
        return {}
    try:
        return slurm.queued_jobs()
    except DstrainError as error:
        log.warning(f"Slurm does not say which runs are queued ({error}), so they count as stopped.")
        return {}


def run_state(sweep: SweepFolder, run: SweepRun, queue: Mapping[str, str], verify: bool = False) -> RunState:
    folder, attempt = RunFolder(sweep.folder(run)), sweep.attempt(run)
    try:
        status = read_status(folder, verify) if folder.is_run() else None
    except UserError as error:  # one damaged run must not hide the others
        status, attempt = None, Attempt(job=attempt.job, error=str(error))
    if any(map(live_holder, [folder.locks, *folder.path.glob("runs/*/locks")])):  # a library's are below
        state = "running"
    elif attempt.job and attempt.job in queue and not attempt.finished:
        state = "running" if queue[attempt.job] == "RUNNING" else "queued"
    elif attempt.error:
        state = "failed"
    elif status.state == "finished" if status else attempt.finished and folder.path.exists():
        state = "finished"
    else:
        state = "stopped" if folder.path.exists() else "not begun"
    return RunState(
        **run.model_dump(),
        state=state,
        step=status.step if status else None,
        steps=status.steps if status else None,
        job=attempt.job,
        error=attempt.error if state == "failed" else None,
        damaged=[each.step for each in status.checkpoints if each.damage] if status else [],
    )
