"""Find this process's rank under an external launcher: torchrun, deepspeed, mpirun or srun."""

import os
from dataclasses import dataclass

from dstrain.distributed import mpi, slurm


@dataclass(frozen=True)
class Identity:
    """A process's rank, the number of ranks in its job (`size`), and its local rank."""

    rank: int
    size: int
    local_rank: int
    """The process's index among the ranks on its node."""


def launched_identity() -> Identity | None:
    """Return the identity that a launcher gave this process, or None if dstrain must start the ranks itself.

    Under mpirun and srun this also sets torchrun's variables, so MASTER_ADDR and MASTER_PORT are set whenever
    the result is not None. The innermost launcher counts: srun may have started torchrun, or mpirun's
    daemons.
    """
    if not all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        info = mpi.discover() or slurm.discover()
        if info is None:
            return None
        info.export()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return Identity(rank, size, int(os.environ.get("LOCAL_RANK", 0)))


def is_main_process() -> bool:
    """Whether this process should print a job's result. Under a launcher, only rank 0 should."""
    identity = launched_identity()
    return identity is None or identity.rank == 0


def without_launcher_arguments(arguments: list[str]) -> list[str]:
    """Drop the `--local_rank=N` that the deepspeed launcher puts first. LOCAL_RANK has the same value.

    Example:
        >>> without_launcher_arguments(["--local_rank=1", "train", "run.yaml"])
        ['train', 'run.yaml']
    """
    is_added = arguments and arguments[0].startswith(("--local_rank=", "--local-rank="))
    return arguments[1:] if is_added else arguments
