"""Lock a run folder, so that only one job at a time writes to it.

`flock` can be node-local on cluster file systems, so a job locks the folder by creating a numbered claim file
in `locks/`. Only one job can create a given number, and the highest number holds the lock. The holder updates
the file's modification time as a heartbeat, and empties the file to release the lock.
"""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from dstrain.distributed import slurm
from dstrain.errors import DstrainError, UserError, explaining_os_error
from dstrain.storage import atomic

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 90.0
"""A holder with no heartbeat for this long counts as dead. NFS may cache a file's time for 60 s."""


class RunLocked(UserError):
    """Another live job holds the run folder's lock."""


class Holder(NamedTuple):
    """The process that holds a lock, as its claim file describes it."""

    host: str
    pid: int
    started: float
    """The process's start time in seconds since boot, which tells it from a later one with the same id."""
    job: str | None
    """The Slurm job's id, or None outside Slurm."""
    restart: int
    """How many times that job had been requeued."""
    launch_id: str

    @classmethod
    def this_process(cls, launch_id: str) -> "Holder":
        job, restart = os.environ.get("SLURM_JOB_ID"), int(os.environ.get("SLURM_RESTART_COUNT", 0))
        return cls(socket.gethostname(), os.getpid(), _start_time(psutil.Process()), job, restart, launch_id)

    def __str__(self) -> str:
        return f"Slurm job {self.job} on {self.host}" if self.job else f"process {self.pid} on {self.host}"

    def known_alive(self) -> bool | None:
        """Whether the holder is alive, by the process table or Slurm. None if only its heartbeat can tell."""
        me = Holder.this_process("")
        if self.host == me.host:
            try:
                process = psutil.Process(self.pid)
                return (
                    process.status() != psutil.STATUS_ZOMBIE and abs(_start_time(process) - self.started) < 2
                )
            except psutil.Error:
                return False
        if self.job and self.job == me.job and self.restart < me.restart:
            return False
        return False if self.job and _job_has_ended(self.job) else None


def live_holder(locks: Path) -> Holder | None:
    """Return the process that seems to hold the lock in the folder `locks`, or None.

    This is for reporting status. It compares the heartbeat with this node's clock instead of waiting for a
    beat, so clock skew can mislead it.
    """
    path, holder = _latest_claim(locks) or (None, None)
    if not (path and holder):
        return None
    alive = holder.known_alive()
    return (
        holder if alive or (alive is None and time.time() - path.stat().st_mtime < SILENCE_SECONDS) else None
    )


def _latest_claim(locks: Path) -> tuple[Path, Holder | None] | None:
    """Find the highest-numbered claim file, and its holder: None if the claim is released or unreadable."""
    path = max(locks.glob("[0-9]*.json"), default=None)
    if path is None:
        return None
    try:
        return path, Holder(**json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return path, None


@contextmanager
def run_lock(locks: Path, launch_id: str, on_loss: Callable[[str], None]) -> Iterator[None]:
    """Hold a run folder's lock for the block, with a heartbeat. Raises `RunLocked` if a live job has it.

    Telling whether an earlier holder on another node is dead can take `SILENCE_SECONDS`.

    Args:
        locks: The run's `locks` folder.
        launch_id: `Ranks.launch_id`, to record in the claim file.
        on_loss: Called with a message, on the heartbeat thread, if another job has judged this one dead and
            taken the lock. It must stop this job.
    """
    claim = _claim(locks, Holder.this_process(launch_id))
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):  # a file system's hiccup is no reason to stop training
                os.utime(claim)
            if (latest := _latest_claim(locks)) and latest[0] > claim:
                on_loss(f"Another job has taken {locks.parent} over, so this one stops.")

    threading.Thread(target=beat, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        released.set()
        with suppress(OSError):
            os.truncate(claim, 0)  # the number stays taken


def _claim(locks: Path, me: Holder) -> Path:
    """Create the next claim file unless the latest one's holder is alive. Retry if another job was faster."""
    while True:
        path, holder = _latest_claim(locks) or (None, None)
        if path and holder and _is_alive(path, holder):
            raise RunLocked(f"{locks.parent} is in use by {holder}. Let it end, or choose another output.")
        claim = locks / f"{int(path.stem) + 1 if path else 1:06d}.json"
        with explaining_os_error(f"Cannot write to the output folder {locks.parent}", UserError):
            if atomic.create_json(claim, me._asdict()):
                return claim


def _is_alive(claim: Path, holder: Holder) -> bool:
    if (alive := holder.known_alive()) is not None:
        return alive
    # Watch for a beat rather than compare clocks, which differ between nodes.
    log.info(f"Waiting up to {SILENCE_SECONDS:.0f} s to see whether {holder} still uses the run folder.")
    last_beat, deadline = claim.stat().st_mtime_ns, time.monotonic() + SILENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 10)
        if (status := claim.stat()).st_mtime_ns != last_beat:
            return status.st_size > 0
    return False


def _start_time(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # since boot, so that setting the clock changes nothing


def _job_has_ended(job: str) -> bool:
    """Whether Slurm says that the job no longer runs. A requeued job that is pending counts as ended."""
    try:
        states = slurm.run_command("squeue", "--noheader", "--format=%T", f"--jobs={job}", seconds=20).split()
    except DstrainError as error:
        return "Invalid job id" in str(error)
    return set(states) <= {"PENDING", "CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "TIMEOUT"}
