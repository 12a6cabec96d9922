"""Start ranks as child processes on this machine, forward signals to them, and report how they ended.

Run as a module, this file is one of those ranks. The parent and the ranks exchange the job, its result and
any failure as JSON files in a temporary folder.
"""

import json
import math
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dstrain.distributed.identity import Identity
from dstrain.distributed.launch_info import share_of_cores
from dstrain.distributed.signals import STOP_SIGNALS, TIME_LIMIT_SIGNALS, handling
from dstrain.distributed.worker import Job, run_rank
from dstrain.errors import DstrainError, Interrupted, RankLost, UserError
from dstrain.storage.atomic import write_json

Process = subprocess.Popen[bytes]

_SIGNALS = (*TIME_LIMIT_SIGNALS, *STOP_SIGNALS)
_STRAGGLER_SECONDS = 30


def run_local_ranks(job: Job, count: int) -> Any:
    """Run `job` on `count` new processes, and return rank 0's result.

    If a rank fails or is killed, all are ended and the failure is raised here.
    """
    processes: list[Process] = []
    with tempfile.TemporaryDirectory(prefix="dstrain-") as name:
        folder = Path(name)
        write_json(folder / "job.json", job)
        # The ranks inherit the mask, so a signal that comes early waits until they have their handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        try:
            processes.extend(_start(folder, rank, count) for rank in range(count))
            with handling(_SIGNALS, _forwarder(processes)):
                _wait(processes, folder)
        finally:
            for process in processes:
                process.kill()
                process.communicate()
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return json.loads((folder / "result.json").read_bytes())


def _start(folder: Path, rank: int, count: int) -> Process:
    command = [sys.executable, "-P", "-m", __name__, str(folder), str(rank), str(count)]
    return subprocess.Popen(command, env=rank_environment(count), stdin=subprocess.PIPE)


def rank_environment(count: int) -> dict[str, str]:
    """Return the environment for each of `count` local ranks, which communicate over loopback only."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        **({"OMP_NUM_THREADS": str(share_of_cores(count))} if count > 1 else {}),
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),  # a user's own method must import
    }


def _wait(processes: list[Process], folder: Path) -> None:
    deadline = math.inf
    while time.monotonic() < deadline:
        codes = [process.poll() for process in processes]
        _raise_any_failure(codes, folder / "failure.json")
        if None not in codes:
            return
        if codes[0] == 0:  # the job is done, so a rank that hangs on its way out can be ended
            deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
        time.sleep(0.02)


def _raise_any_failure(codes: list[int | None], failure: Path) -> None:
    for rank, code in enumerate(codes):
        if code is not None and code < 0:  # the cause, whatever the other ranks made of it
            raise _killed(rank, signal.Signals(-code))
    if failure.exists():
        raise _as_error(*json.loads(failure.read_bytes()))
    for rank, code in enumerate(codes):
        if code:
            raise DstrainError(f"Rank {rank} ended with exit code {code}.")


def _killed(rank: int, cause: signal.Signals) -> BaseException:
    if cause in STOP_SIGNALS:
        return Interrupted(cause)
    hint = " The usual cause is a machine out of memory." if cause == signal.SIGKILL else ""
    return RankLost(f"Rank {rank} was killed by {cause.name}.{hint}")


def _as_error(message: str, exit_code: int) -> BaseException:
    if exit_code > 128:
        return Interrupted(exit_code - 128)
    return {1: DstrainError, UserError.exit_code: UserError}.get(exit_code, RankLost)(message)


def _forwarder(processes: list[Process]) -> Callable[[int, object], None]:
    """Return a signal handler that passes each signal on to the ranks."""
    interrupts = 0

    def forward(number: int, frame: object) -> None:
        nonlocal interrupts
        interrupts += number == signal.SIGINT
        if interrupts > 1:  # a second Ctrl-C does not wait for the save
            raise Interrupted(number)
        for process in processes:
            process.send_signal(number)

    return forward


def _end_with_parent() -> None:
    """Block until the parent dies, then exit. However it dies, its end of standard input closes."""
    os.read(0, 1)
    os._exit(1)


def rank_main(folder: Path, rank: int, count: int) -> None:
    """Run the job in `folder` as one local rank, write the result or the failure there, and exit."""
    threading.Thread(target=_end_with_parent, daemon=True).start()

    def report(failure: tuple[str, int]) -> None:
        write_json(folder / "failure.json", failure)

    job = Job(*json.loads((folder / "job.json").read_bytes()))
    try:
        result = run_rank(job, Identity(rank, count, rank), report, rendezvous=folder / "rendezvous")
        if rank == 0:
            write_json(folder / "result.json", result)
    except Interrupted as interruption:
        report((str(interruption), interruption.exit_code))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # tearing PyTorch down takes a second, during which a late signal would look like a crash


if __name__ == "__main__":
    rank_main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
