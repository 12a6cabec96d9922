"""Discover the ranks that mpirun started. MPI only sets up the rendezvous: training uses NCCL or gloo."""

import os
import socket
import sys
import time
from typing import Any

from dstrain.distributed import slurm
from dstrain.distributed.launch_info import LOOPBACK, LaunchInfo, own_cores, share_of_cores
from dstrain.errors import UserError, first_line

_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID")


def discover() -> LaunchInfo | None:
    """Return this rank's `LaunchInfo`, or None unless mpirun started several ranks. Call on every rank."""
    size = _launched_size()
    if size < 2:
        return None
    is_ours = "mpi4py.MPI" not in sys.modules
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise _refusal(f"mpi4py cannot load an MPI library ({first_line(error)})") from None
    try:
        if MPI.COMM_WORLD.Get_size() != size:
            raise _refusal("mpi4py has loaded the library of another MPI, in which each rank is alone")
        return _introduce(MPI.COMM_WORLD)
    finally:
        if is_ours:
            MPI.Finalize()  # a live MPI does not tolerate the fork of the tokenising workers


def _launched_size() -> int:
    """Return the number of ranks started by the mpirun of Open MPI, or of MPICH and its relatives, or 0."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return int(os.environ["OMPI_COMM_WORLD_SIZE"])
    if slurm.is_multi_task_step() and "MPI_LOCALRANKID" not in os.environ:
        return 0  # `srun --mpi=pmi2` sets PMI_SIZE too, and needs no library
    return int(os.environ.get("PMI_SIZE", 0))


def _introduce(world: Any) -> LaunchInfo:
    """Exchange host names and cores over the communicator `world`, and agree on a rendezvous address."""
    rank, host, cores = world.Get_rank(), socket.gethostname(), own_cores()
    everyone = world.allgather((host, cores))
    hosts = [their_host for their_host, _ in everyone]
    sharers = sum(their_host == host and bool(their_cores & cores) for their_host, their_cores in everyone)
    address = LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    port = world.bcast(_free_port() if rank == 0 else None)
    return LaunchInfo(rank, len(hosts), hosts[:rank].count(host), share_of_cores(sharers), address, port)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _refusal(cause: str) -> BaseException:
    """Return the exception for an unusable MPI: a `UserError` on local rank 0, a silent exit on the others.

    Without MPI the ranks cannot agree on which one prints, so the first on each node does.
    """
    if any(os.environ.get(name, "0") != "0" for name in _LOCAL_RANK_VARIABLES):
        time.sleep(2)  # mpirun may end all ranks as soon as one leaves
        return SystemExit(UserError.exit_code)
    return UserError(
        f"mpirun started this job, but {cause}. Load the MPI that mpirun belongs to (MPI4PY_LIBMPI names "
        "its library), or start the job with srun, torchrun or --ranks, which need no MPI."
    )
