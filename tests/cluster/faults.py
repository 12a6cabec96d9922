"""Make something happen to one rank, at an exact moment.

Run as a module, this file is a job that only adds numbers up, and so starts much sooner than training.
"""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import DstrainError, Interrupted

COMMAND = [sys.executable, "-m", "tests.cluster.faults"]


def plan(moment, action, rank=1):
    """The environment for it. `moment` is a step, or "start", "loading" or "end"."""
    return {"TEST_FAULT": json.dumps([moment, action, rank])}


def schedule(*faults):
    """The environment for a `(moment, action, rank)` in each start of a Slurm job. Rank None is any rank."""
    return {"TEST_FAULTS": json.dumps(faults)}


def reach(moment, rank):
    scheduled = json.loads(os.environ.get("TEST_FAULTS", "[]"))[
        int(os.environ.get("SLURM_RESTART_COUNT", 0)) :
    ]
    when, action, victim = json.loads(os.environ.get("TEST_FAULT", "null")) or [*scheduled, [None] * 3][0]
    if when != moment or victim not in (rank, None):
        return
    if action == "raise":
        raise ValueError("a planted bug")
    if action == "hang":
        time.sleep(3600)
    elif action == "hold":
        _hold()
    elif action == "pause":
        _pause()
    else:
        os.kill(os.getpid(), signal.Signals[action])


def _hold():
    """Hold a Slurm job for longer than it could wait. Of the ranks that get here, only the first says so."""
    start = f"{os.environ['SLURM_JOB_ID']}.{os.environ.get('SLURM_RESTART_COUNT', 0)}"
    with suppress(FileExistsError):
        Path(f"held in {start}").touch(exist_ok=False)
        Path("paused").touch()
    time.sleep(3600)


def _pause():
    """Hold the job at this moment until the test has sent its signal."""
    signals = signal.getsignal(signal.SIGUSR2).__self__
    Path("paused").touch()
    while not signals.received:
        time.sleep(0.05)


def add_up(ranks):
    from dstrain.distributed import watchdog

    if "SIGSTOP" in os.environ.get("TEST_FAULT", ""):
        watchdog.SILENCE_SECONDS = watchdog._PARTING_SECONDS = 4
    ranks.connect()
    ranks.sum([0])  # or a rank could be struck while another is still connecting to it
    reach("start", ranks.rank)
    [total] = ranks.sum([ranks.rank + 1])
    signals = ranks.gather(sorted(ranks.signals.received))
    reach("end", ranks.rank)
    return {"total": total, "signals": signals}


if __name__ == "__main__":
    try:
        print(json.dumps(run_job(Job("tests.cluster.faults:add_up", {}), int(sys.argv[-1]))))
    except (DstrainError, Interrupted) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
