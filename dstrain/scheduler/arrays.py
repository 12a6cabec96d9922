"""Fit a job array within a cluster's limits."""

import re
import sys

from dstrain.distributed import slurm
from dstrain.errors import DstrainError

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
