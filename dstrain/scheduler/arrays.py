"""Fit a job, and above all a job array, within a cluster's limits."""

import logging
import re
import sys
from dataclasses import replace

from dstrain.distributed import slurm
from dstrain.errors import DstrainError, UserError
from dstrain.scheduler.sbatch import BatchJob, submit_job

log = logging.getLogger(__name__)

_TOO_MANY_JOBS = re.compile(r"(?i)MaxSubmit|GrpSubmit|job submit limit|array spec|too many (array )?jobs")


def largest_array() -> int:
    """Return the most tasks of an array: 0 if arrays are off, or no limit if Slurm does not say."""
    try:
        config = slurm.run_command("scontrol", "show", "config", seconds=30)
    except DstrainError:
        return sys.maxsize
    return min(
        map(int, re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", config)), default=sys.maxsize
    )


def is_too_large(refusal: str) -> bool:
    """Whether sbatch's message means that an array has too many tasks, as for a user's limit on jobs."""
    return bool(_TOO_MANY_JOBS.search(refusal))


def submit_within_limits(job: BatchJob) -> tuple[BatchJob, str]:
    """Submit `job`, with less while Slurm refuses what dstrain chose. Returns it as queued, and its id."""
    try:
        return job, submit_job(job)
    except UserError as refusal:
        # Some clusters do not count memory, or give it out by the GPU, and refuse any request for it.
        if job.planned_mem and re.search(r"(?i)\bmem|node configuration", str(refusal)):
            queued = submit_within_limits(replace(job, planned_host_bytes=None))
            log.warning(
                f"Slurm refused --mem={job.planned_mem}, which the plan asks for, so the job has the "
                "cluster's default. If that is less, the job may be killed: use more nodes, or pass --mem."
            )
            return queued
        if job.array and is_too_large(str(refusal)):
            return submit_within_limits(replace(job, array=job.array // 2))
        raise
