"""What a launcher tells a rank, in the form that torchrun gives it."""

import os
from typing import NamedTuple

LOOPBACK = "127.0.0.1"


class LaunchInfo(NamedTuple):
    rank: int
    size: int
    local_rank: int
    cores: int
    """This rank's share of its node's cores."""
    address: str
    """Where rank 0 waits for the others."""
    port: int

    def export(self) -> None:
        """The user's own choice of address, port and threads stands."""
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size), LOCAL_RANK=str(self.local_rank))
        os.environ.setdefault("MASTER_ADDR", self.address)
        os.environ.setdefault("MASTER_PORT", str(self.port))
        os.environ.setdefault("OMP_NUM_THREADS", str(self.cores))


def own_cores() -> set[int]:
    """The cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def share_of_cores(sharers: int) -> int:
    return max(1, len(own_cores()) // sharers)
