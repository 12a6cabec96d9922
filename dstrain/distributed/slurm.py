"""Discover the ranks that srun started, and run Slurm's command-line programs."""

import logging
import os
import re
import socket
import subprocess
from typing import NamedTuple

from dstrain.distributed.launch_info import LOOPBACK, LaunchInfo, own_cores
from dstrain.errors import DstrainError

log = logging.getLogger(__name__)

_PORTS = range(20_000, 32_000)  # below the ports that Linux hands out by itself
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the ids of the batch, extern and interactive steps
_QUERY_OPTIONS = ("SQUEUE_", "SINFO_", "SCONTROL_", "SLURM_JSON", "SLURM_YAML", "SLURM_TIME_FORMAT")
"""The variables, by prefix, with which a user filters or reformats the answers of Slurm's programs."""


def is_multi_task_step() -> bool:
    """Whether this process is a task of an srun step that has several tasks.

    A batch script has SLURM_NTASKS and SLURM_PROCID too, but only srun's tasks are ranks.
    """
    return _is_step() and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1


def _is_step() -> bool:
    step = os.environ.get("SLURM_STEP_ID", "")
    return step.isdigit() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PROCID" in os.environ


def discover() -> LaunchInfo | None:
    """Return this rank's `LaunchInfo` from Slurm's variables, or None unless srun started several tasks."""
    if not is_multi_task_step():
        return None
    size, local_rank, job, step = (
        int(os.environ[f"SLURM_{name}"]) for name in ("STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
    )
    # The port depends on the job and the step, since several of either may share a node.
    port = _PORTS[(job + 1009 * step) % len(_PORTS)]
    return LaunchInfo(
        _rank(), size, local_rank, _cores(), os.environ.get("MASTER_ADDR") or _first_address(), port
    )


def _rank() -> int:
    """Number the tasks node by node. Rank 0 is then on the first node, wherever srun has put task 0."""
    if "SLURM_STEP_TASKS_PER_NODE" not in os.environ or "SLURM_NODEID" not in os.environ:
        return int(os.environ["SLURM_PROCID"])
    counts = tasks_per_node(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return sum(counts[: int(os.environ["SLURM_NODEID"])]) + int(os.environ["SLURM_LOCALID"])


def tasks_per_node(counts: str) -> list[int]:
    """Expand Slurm's list of each node's number of tasks.

    Example:
        >>> tasks_per_node("2(x3),1")
        [2, 2, 2, 1]
    """
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]


def warn_if_idle(ranks: int) -> None:
    """Log a warning if Slurm has given this step, or this batch script, more nodes or GPUs than `ranks`."""
    nodes = int(os.environ.get("SLURM_STEP_NUM_NODES" if _is_step() else "SLURM_JOB_NUM_NODES") or 1)
    gpus = nodes * int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)
    count, kind = (gpus, "GPU") if gpus else (nodes, "node")
    if ranks < count:
        log.warning(
            f"Slurm gave this job {count} {kind}s, but it has ranks for only {ranks}, so the others are "
            f"idle. Start it with srun, and a task for each {kind}."
        )


class JobState(NamedTuple):
    """What squeue says of a job."""

    state: str
    is_preempted: bool
    """Whether the job has been chosen for pre-emption. During a `GraceTime` it is still running."""
    has_timed_out: bool

    @property
    def is_running(self) -> bool:
        # A SIGCONT precedes a warning or a pre-emption, and shows as SIGNALING until every node has answered.
        return self.state in ("RUNNING", "SIGNALING")


def job_state(job: str) -> JobState:
    """Ask squeue about one job, or one task of an array. Raises `DstrainError` if it gives no answer."""
    fields = "--Format=State:30,PreemptTime:30,Reason:30"
    answer = run_command("squeue", "--noheader", "--states=all", fields, f"--jobs={job}")
    state, preempted_at, reason = [*answer.split(), "", "", ""][:3]
    return JobState(state, preempted_at[:1].isdigit(), reason == "TimeLimit")


def queued_jobs() -> set[str]:
    """Return the ids of the jobs that wait or run, with an array's tasks as `ARRAY_TASK`."""
    return set(run_command("squeue", "--noheader", "--all", "--array", "--format=%i", seconds=30).split())


def run_command(*command: str, environment: dict[str, str] | None = None, seconds: int = 120) -> str:
    """Run a Slurm program, and return its output. Raises `DstrainError` if it fails or exceeds `seconds`."""
    if environment is None:
        hidden = (*_QUERY_OPTIONS, "SLURM_CLUSTERS") if "SLURM_JOB_ID" in os.environ else _QUERY_OPTIONS
        environment = {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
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
    """Return a node's `NodeAddr`. The script from `submit` looks its own up, as a container has no sinfo."""
    name, _, address = os.environ.get("DSTRAIN_BATCH_NODE", "").partition("=")
    if name == node and address:
        return address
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
