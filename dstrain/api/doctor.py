"""Check that a machine, or the nodes of a job, can train."""

from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.preflight.diagnosis import Diagnosis, Finding


@checked
def doctor(output: str | Path = ".", *, ranks: int | None = None) -> Diagnosis:
    """Check the library versions, devices, DeepSpeed, all-reduce, shared storage and kernels on every rank.

    Args:
        output: The folder in which runs will go, which all ranks must see. It need not exist yet.
        ranks: The number of local processes to start. By default one for each GPU, or one without a GPU.
            Under a launcher, leave it out.

    Returns:
        A `Diagnosis`, with a `Finding` for each check.

    Example:
        >>> from dstrain.api.doctor import doctor
        >>> doctor("runs").healthy
        True
    """
    job = Job("dstrain.preflight.machine:run_checks", {"output": str(Path(output).expanduser().absolute())})
    return Diagnosis([Finding(*finding) for finding in run_job(job, ranks)])
