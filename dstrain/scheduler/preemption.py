"""Bring a Slurm job back after its time limit or a pre-emption has stopped it.

Either is announced by a signal. The training loop then commits a checkpoint and returns, and `train_on_rank`
calls `requeue`. Anywhere else there is nothing to save, and `requeueing` ends the job. The requeued job runs
the same command, which resumes.

The script from `submit` requeues by the ranks' exit code instead, since a container has no scontrol.
"""

import logging
import math
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dstrain.distributed import slurm
from dstrain.distributed.identity import launched_identity
from dstrain.distributed.signals import STOP_SIGNALS, TIME_LIMIT_SIGNALS, handling
from dstrain.errors import DstrainError, Interrupted

if TYPE_CHECKING:
    from dstrain.distributed.ranks import Ranks
    from dstrain.distributed.watchdog import Failure

log = logging.getLogger(__name__)

MAX_REQUEUES = 20
MAX_REQUEUES_VARIABLE = "DSTRAIN_MAX_REQUEUES"
LEAD_VARIABLE = "DSTRAIN_SIGNAL_LEAD"
SCRIPT_REQUEUES_VARIABLE = "DSTRAIN_SCRIPT_REQUEUES"

_PATIENCE_SECONDS = 15.0
"""How long work outside the loop goes on after the warning. If it ends by then, a requeue may be spared."""
_POLL_SECONDS = 0.25


@contextmanager
def requeueing(ranks: "Ranks") -> Iterator[None]:
    """End and requeue the Slurm job if it is warned or pre-empted in the block, outside the training loop.

    Outside Slurm this does nothing.
    """
    if job_id() is None:
        yield
        return

    def requeue_if_interrupted(failure: "Failure") -> None:
        if failure.exit_code > 128:
            _requeue_after({*ranks.signals.received, signal.Signals(failure.exit_code - 128)})

    ranks.watchdog.before_exit = requeue_if_interrupted
    over = threading.Event()
    threading.Thread(target=_stop_if_warned, args=(ranks, over), name="time-limit", daemon=True).start()
    try:
        yield
    finally:
        over.set()


@contextmanager
def requeueing_alone() -> Iterator[None]:
    """As `requeueing`, for a command that may work without ranks. It raises `Interrupted` at the signal.

    Ranks that start in the block handle the signals themselves.
    """
    received = []

    def stop(number: int, frame: object) -> None:
        received.append(signal.Signals(number))
        if len(received) == 1:  # Slurm follows a requeue with SIGTERM
            raise Interrupted(number)

    is_needed = job_id() is not None and launched_identity() is None
    with handling((*TIME_LIMIT_SIGNALS, signal.SIGTERM) if is_needed else (), stop):
        try:
            yield
        finally:
            if received:
                _requeue_after(received)


def _stop_if_warned(ranks: "Ranks", over: threading.Event) -> None:
    """End the job once it has gone on for too long after a signal, with nothing left to save."""
    from dstrain.distributed.watchdog import Failure

    signals, patience = ranks.signals, min(_PATIENCE_SECONDS, _number(LEAD_VARIABLE, math.inf) / 2)
    while not over.wait(_POLL_SECONDS):
        heeded = (*STOP_SIGNALS, *TIME_LIMIT_SIGNALS) if signals.has_saved else TIME_LIMIT_SIGNALS
        warning = next((number for number in heeded if number in signals.received), None)
        if (
            warning
            and (signals.has_saved or not signals.deferring)
            and (patience := patience - _POLL_SECONDS) <= 0
        ):
            stop = Interrupted(warning)
            ranks.watchdog.fail(Failure(f"{stop} The same command continues the run.", stop.exit_code))


def requeue(ranks: "Ranks") -> None:
    """Have rank 0 requeue the Slurm job, if it should come back. Call on every rank, after a signal's save.

    Outside Slurm this does nothing. A failure to requeue only logs a warning.
    """
    if job_id() is None:
        return
    ranks.signals.defer_from_now()  # Slurm ends a requeued job with SIGTERM
    if os.environ.get(SCRIPT_REQUEUES_VARIABLE):
        # srun sends it too, once a rank has exited. A death by it would hide the exit code from the script.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    posts = ranks.post_to_main(" ".join(number.name for number in set(ranks.signals.received)))
    if ranks.is_main:
        _requeue_after({signal.Signals[name] for post in posts for name in post.split()})


def _requeue_after(signals: Collection[signal.Signals]) -> None:
    """Requeue the job that `signals` stopped, unless its user did that or its script will requeue it."""
    job = job_id()
    if job is None or os.environ.get(SCRIPT_REQUEUES_VARIABLE) or signal.SIGINT in signals:
        return
    is_warned, is_stopped = (
        any(number in signals for number in kind) for kind in (TIME_LIMIT_SIGNALS, STOP_SIGNALS)
    )
    try:
        state = slurm.job_state(job)
        if state.is_running and (state.is_preempted or not is_stopped):
            requeue_job(job)
        elif is_warned and state.has_timed_out:
            requeue_job(job, has_ended=True)
    except DstrainError as error:
        log.warning(f"Job {job} could not be requeued ({error}). Submit it again to continue the run.")


def requeue_job(job: str, has_ended: bool = False) -> None:
    """Run `scontrol requeue` on `job`, unless it has used up its requeues.

    Only a job that is still running is requeued, unless `has_ended` is set.
    """
    restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    most = _number(MAX_REQUEUES_VARIABLE, MAX_REQUEUES)
    if restarts >= most:
        log.warning(f"Job {job} has used its {most:g} requeues. Submit it again to continue the run.")
        return
    log.info(f"Requeueing job {job} ({restarts + 1} of at most {most:g}).")
    # Without Incomplete, scontrol would also revive a job that was cancelled a moment ago.
    slurm.run_command("scontrol", "requeue", *([] if has_ended else ["Incomplete"]), job)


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
