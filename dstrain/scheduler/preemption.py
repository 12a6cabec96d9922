"""Requeue a Slurm job that has saved its run because the time limit is near.

The job script asks Slurm for a signal shortly before the limit. The training loop then commits a checkpoint
and returns, and `train_on_rank` calls `requeue`. The requeued job runs the same command, which resumes.
"""

import logging
import math
import os
from typing import TYPE_CHECKING

from dstrain.distributed import slurm
from dstrain.distributed.signals import STOP_SIGNALS
from dstrain.errors import DstrainError

if TYPE_CHECKING:
    from dstrain.distributed.ranks import Ranks

log = logging.getLogger(__name__)

MAX_REQUEUES = 20
MAX_REQUEUES_VARIABLE = "DSTRAIN_MAX_REQUEUES"
LEAD_VARIABLE = "DSTRAIN_SIGNAL_LEAD"


def requeue(ranks: "Ranks") -> None:
    """Have rank 0 requeue the Slurm job. Call on every rank, once the checkpoint is committed.

    Nothing is requeued outside Slurm, or if any rank has received a stop signal, as from `scancel`. A failure
    to requeue only logs a warning.
    """
    job = job_id()
    if job is None:
        return
    ranks.signals.defer_from_now()  # Slurm ends a requeued job with SIGTERM
    stops = ranks.post_to_main("stop" if ranks.signals.received.intersection(STOP_SIGNALS) else "")
    if ranks.is_main and not any(stops):
        try:
            requeue_job(job)
        except DstrainError as error:
            log.warning(f"Job {job} could not be requeued ({error}). Submit it again to continue the run.")


def requeue_job(job: str) -> None:
    """Run `scontrol requeue` on `job`, unless it is no longer running or has used up its requeues."""
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    most = _number(MAX_REQUEUES_VARIABLE, MAX_REQUEUES)
    if restarts >= most:
        log.warning(f"Job {job} has used its {most:g} requeues. Submit it again to continue the run.")
    # scontrol would also revive a job that was cancelled a moment ago, whose SIGTERM is still on its way.
    elif slurm.run_command("squeue", "--noheader", "--format=%T", f"--jobs={job}") == "RUNNING":
        log.info(f"Requeueing job {job} ({restarts + 1} of at most {most:g}).")
        slurm.run_command("scontrol", "requeue", job)


class SignalLeadTime:
    """A check that the time-limit signal comes early enough for a step to finish and be saved.

    The job script gives the lead time, in seconds, in `LEAD_VARIABLE`. Without it, nothing is checked.
    """

    def __init__(self) -> None:
        self._seconds = _number(LEAD_VARIABLE, math.inf)

    def warn_if_too_short(self, step_seconds: float, save_seconds: float) -> None:
        """Log a warning, at most once, if a step and a save together take longer than the lead time."""
        needed = step_seconds + save_seconds
        if needed > self._seconds:
            log.warning(
                f"A step and a save take at least {needed:.1f} s, but the signal comes only "
                f"{self._seconds:g} s before the time limit, so the job may be killed before it has saved "
                f"and requeued. Submit it with --signal-lead {math.ceil(2 * needed)} or more."
            )
            self._seconds = math.inf


def _number(variable: str, default: float) -> float:
    """Read a number from the environment. A malformed one gives `default`, so a typo cannot end a run."""
    try:
        return float(os.environ.get(variable, default))
    except ValueError:
        log.warning(f"{variable} is '{os.environ[variable]}', which is not a number, so it is ignored.")
        return default


def job_id() -> str | None:
    """Return the id by which to requeue this Slurm job or array task, or None outside Slurm.

    An array task is named `<array>_<task>`: the last task's SLURM_JOB_ID is the array's own, and would name
    the other tasks too.
    """
    if "SLURM_ARRAY_TASK_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")
