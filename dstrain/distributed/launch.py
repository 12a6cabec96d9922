"""Run a job on the ranks of a launcher, or on local ranks that are started for it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from dstrain.distributed.identity import launched_identity
from dstrain.distributed.launch_info import share_of_cores
from dstrain.distributed.local import run_local_ranks
from dstrain.distributed.worker import Job, gc_paused, run_rank
from dstrain.errors import UserError

if TYPE_CHECKING:
    from dstrain.distributed.watchdog import Failure


def run_job(job: Job, ranks: int | None = None) -> Any:
    """Run `job` on every rank, and return its result.

    Under a launcher, this process is one of the ranks and returns its own result. If any rank fails, the
    process exits. Otherwise the ranks are started as child processes, and this returns rank 0's result or
    raises their failure.

    Args:
        ranks: The number of local ranks to start: by default one for each GPU, or 1 without any. Under a
            launcher it must be None or the launcher's number.
    """
    identity = launched_identity()
    if identity is None:
        return run_local_ranks(job, _local_rank_count(ranks))
    if ranks not in (None, identity.size):
        job = _refusal(f"--ranks is {ranks}, but the launcher started {identity.size}. Leave --ranks out.")
    _limit_threads()
    return run_rank(job, identity, partial(_print_failure, os.dup(2)), rendezvous=None)


@contextmanager
def reporting_errors_once() -> Iterator[None]:
    """Print a `UserError` from the block once for the whole job, for checks that come before `run_job`.

    Under a launcher every rank makes the same checks, so the ranks rendezvous to choose the one that prints.
    """
    try:
        yield
    except UserError as error:
        if launched_identity():
            run_job(_refusal(str(error)))
        raise


def _refusal(message: str) -> Job:
    """Return a job that fails on every rank with `message`."""
    return Job(f"{__name__}:_refuse", {"message": message})


def _refuse(ranks: object, message: str) -> NoReturn:
    raise UserError(message)


def _limit_threads() -> None:
    """Limit this rank's threads to its share of the cores. By default it would use the whole node's."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(share_of_cores(sharers)))
    if "torch" in sys.modules and threads.isdigit():  # too late for the variable
        sys.modules["torch"].set_num_threads(max(1, int(threads)))


def _print_failure(descriptor: int, failure: "Failure") -> None:
    """Print a failure to `descriptor`, a copy of standard error from before any redirection to a log file."""
    label = "" if failure.exit_code > 128 else "Error: "  # a signal is no error
    os.write(descriptor, f"{label}{failure.message}\n".encode())


def _local_rank_count(wanted: int | None) -> int:
    if wanted is not None and wanted < 1:
        raise UserError(f"--ranks is {wanted}, but it must be at least 1.")
    if wanted == 1:
        return 1
    with gc_paused():
        import torch

    gpus = torch.cuda.device_count()
    if wanted and 0 < gpus < wanted:
        raise UserError(
            f"--ranks is {wanted}, but this machine shows {gpus} GPUs. Use at most one rank a GPU."
        )
    return wanted or gpus or 1
