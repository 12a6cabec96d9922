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
    """Returns this rank's result under a launcher, and rank 0's otherwise."""
    identity = launched_identity()
    if identity is None:
        return run_local_ranks(job, _local_rank_count(ranks))
    if ranks not in (None, identity.size):
        job = _refusal(f"--ranks is {ranks}, but the launcher started {identity.size}. Leave --ranks out.")
    _limit_threads()
    return run_rank(job, identity, partial(_print_failure, os.dup(2)), rendezvous=None)


@contextmanager
def reporting_errors_once() -> Iterator[None]:
    """For checks that come before `run_job`. Under a launcher every rank makes them, but only one speaks."""
    try:
        yield
    except UserError as error:
        if launched_identity():
            run_job(_refusal(str(error)))
        raise


def _refusal(message: str) -> Job:
    return Job(f"{__name__}:_refuse", {"message": message})


def _refuse(ranks: object, message: str) -> NoReturn:
    raise UserError(message)


def _limit_threads() -> None:
    """Left alone, each rank would start a thread for every core of its node."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(share_of_cores(sharers)))
    if "torch" in sys.modules and threads.isdigit():  # too late for the variable
        sys.modules["torch"].set_num_threads(max(1, int(threads)))


def _print_failure(descriptor: int, failure: "Failure") -> None:
    """By a copy of the descriptor, since standard error may point at a log file by then."""
    os.write(descriptor, f"Error: {failure.message}\n".encode())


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
