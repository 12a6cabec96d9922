"""Which rank this process is, if a launcher started it."""

import os
from dataclasses import dataclass

from dstrain.distributed import mpi, slurm


@dataclass(frozen=True)
class Identity:
    rank: int
    size: int
    local_rank: int
    """Its place among the ranks on its node."""


def launched_identity() -> Identity | None:
    """None if dstrain must start the ranks itself. Otherwise MASTER_ADDR and MASTER_PORT are then set.

    The innermost launcher counts: srun may have started torchrun, or mpirun's helpers.
    """
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        info = mpi.discover() or slurm.discover()
        if info is None:
            return None
        info.export()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Identity(rank, size, int(os.environ.get("LOCAL_RANK", 0)))


def is_main_process() -> bool:
    """Whether this process prints a job's result: under a launcher, every rank has it."""
    identity = launched_identity()
    return identity is None or identity.rank == 0


def without_launcher_arguments(arguments: list[str]) -> list[str]:
    """The deepspeed launcher puts `--local_rank=N` first. The environment says the same."""
    is_added = arguments and arguments[0].startswith(("--local_rank=", "--local-rank="))
    return arguments[1:] if is_added else arguments
