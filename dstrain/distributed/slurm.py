"""Discover the ranks that srun started, and run Slurm's command-line programs."""

import os
import re
import socket
import subprocess

from dstrain.distributed.launch_info import LOOPBACK, LaunchInfo, own_cores
from dstrain.errors import DstrainError

_PORTS = range(20_000, 32_000)  # below the ports that Linux hands out by itself
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the ids of the batch, extern and interactive steps


def is_multi_task_step() -> bool:
    """Whether this process is a task of an srun step that has several tasks.

    A batch script has SLURM_NTASKS and SLURM_PROCID too, but only srun's tasks are ranks.
    """
    step = os.environ.get("SLURM_STEP_ID", "")
    is_step = step.isdigit() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PROCID" in os.environ
    return is_step and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def discover() -> LaunchInfo | None:
    """Return this rank's `LaunchInfo` from Slurm's variables, or None unless srun started several tasks."""
    if not is_multi_task_step():
        return None
    rank, size, local_rank, job, step = (
        int(os.environ[f"SLURM_{name}"])
        for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    )
    # The port depends on the job and the step, since several of either may share a node.
    port = _PORTS[(job + 1009 * step) % len(_PORTS)]
    return LaunchInfo(
        rank, size, local_rank, _cores(), os.environ.get("MASTER_ADDR") or _first_address(), port
    )


def run_command(*command: str, environment: dict[str, str] | None = None, seconds: int = 120) -> str:
    """Run a Slurm program, and return its output. Raises `DstrainError` if it fails or exceeds `seconds`."""
    try:
        answer = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            env=environment,
        )
    except OSError as error:
        raise DstrainError(f"{command[0]} cannot be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise DstrainError(f"{command[0]} gave no answer in {seconds} s") from None
    if answer.returncode:
        raise DstrainError("; ".join(answer.stderr.strip().splitlines()) or f"{command[0]} failed")
    return answer.stdout.strip()


def first_node(node_list: str) -> str:
    """Return the first name in a Slurm node list, without scontrol, which containers often lack.

    Example:
        >>> first_node("gpu[07-09,12],fat1")
        'gpu07'
    """
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _first_address() -> str:
    nodes = os.environ["SLURM_STEP_NODELIST"]
    node = first_node(nodes)
    if node == nodes:
        return LOOPBACK
    try:
        socket.getaddrinfo(node, None)
    except OSError:  # Slurm's name for a node need not be a host name
        return _configured_address(node)
    return node


def _configured_address(node: str) -> str:
    try:
        return run_command("sinfo", "--all", "--noheader", f"--nodes={node}", "--format=%o").splitlines()[0]
    except (DstrainError, IndexError):
        raise DstrainError(
            f"The node {node} has no address that this one can find. Set MASTER_ADDR to its address."
        ) from None


def _cores() -> int:
    """Return the number of cores for this task, whether or not Slurm has bound the task to them."""
    tasks_here = os.environ.get("SLURM_GTIDS", "").count(",") + 1
    even_share = int(os.environ.get("SLURM_CPUS_ON_NODE", 1)) // tasks_here
    return max(1, min(int(os.environ.get("SLURM_CPUS_PER_TASK", even_share)), len(own_cores())))
