"""Check that a machine, or the nodes of a job, can train."""

from pathlib import Path

from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.preflight.diagnosis import Diagnosis, Finding


def doctor(output: str | Path = ".", *, ranks: int | None = None) -> Diagnosis:
    """`output` is a folder in which runs will go. It need not exist yet."""
    job = Job("dstrain.preflight.machine:examine", {"output": str(Path(output).expanduser().absolute())})
    return Diagnosis([Finding(*finding) for finding in run_job(job, ranks)])
