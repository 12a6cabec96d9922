"""Express a rank's place under srun or mpirun as torchrun's environment variables, and share out cores."""

import os
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class LaunchInfo(NamedTuple):
    """A rank's place in its job and the rendezvous address, as discovered from srun or mpirun."""

    rank: int
    size: int
    local_rank: int
    cores: int
    """The number of its node's cores that this rank should use."""
    address: str
    """The host on which rank 0 listens for the rendezvous."""
    port: int

    def export(self) -> None:
        """Set torchrun's environment variables. The user's own address, port or thread count is kept."""
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size), LOCAL_RANK=str(self.local_rank))
        os.environ.setdefault("MASTER_ADDR", self.address)
        os.environ.setdefault("MASTER_PORT", str(self.port))
        os.environ.setdefault("OMP_NUM_THREADS", str(self.cores))


def own_cores() -> set[int]:
    """Return the ids of the CPU cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_of_cores(sharers: int) -> int:
    """Return how many of this process's cores each of `sharers` ranks gets, which is at least 1."""
    return max(1, len(own_cores()) // sharers)
