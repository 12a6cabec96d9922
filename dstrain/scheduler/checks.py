"""Refuse Slurm options that cannot work, and warn about those that waste a job or prevent its requeue."""

import logging
import os
import re

from dstrain.errors import UserError
from dstrain.scheduler.environment import export_setting
from dstrain.scheduler.options import option_values
from dstrain.scheduler.sbatch import BatchJob
from dstrain.scheduler.site import Site

log = logging.getLogger(__name__)


def check_request(job: BatchJob, is_library: bool = False) -> None:
    """Check the user's own sbatch and srun options against what `job` needs."""
    own = option_values(job.site.sbatch)
    if is_library and "--array" in own:
        raise UserError("submit sizes a library's array itself. Use experts.only, or --max-parallel.")
    if job.is_sweep and "--array" in own:
        raise UserError("submit sizes a sweep's array itself. To limit it, use --max-parallel.")
    _check_gpus(job.site)
    _check_export(job.site)
    if job.resumes and "--no-requeue" in own:
        log.warning("With --no-requeue, the job ends at its time limit. Submit it again to continue.")
    if job.resumes and not re.search("(?i)USR[12]|(^|:)1[02](@|$)", own.get("--signal", "USR2")):
        log.warning("Only USR1 and USR2 make the job requeue. Use submit's own --signal and --signal-lead.")


def _check_gpus(site: Site) -> None:
    own, request = option_values(site.sbatch), site.gpu_request
    if 0 < site.gpus < site.tasks or own.get("--ntasks-per-gpu", "1") != "1":
        raise UserError(
            f"The job would have more tasks than its {site.gpus} GPUs a node, but each GPU takes one rank. "
            "Ask only for the GPUs, or pass --gpus-per-node 0 for a job on CPUs."
        )
    if request and site.tasks < site.gpus:
        log.warning(
            f"{request} gives each node {site.gpus} GPUs, but it has tasks for only {site.tasks}. Each rank "
            "uses one GPU, so ask for as many of both."
        )
    is_exclusive = own.get("--exclusive", os.environ.get("SBATCH_EXCLUSIVE")) not in (None, "user", "mcs")
    if is_exclusive and not request and site.gpus_per_node is None:
        log.warning("--exclusive takes all of a node's GPUs, but the job uses one. Pass --gpus-per-node.")


def _check_export(site: Site) -> None:
    if "ALL" not in option_values(site.srun).get("--export", "ALL").upper().split(","):
        raise UserError(
            "With that --export, srun would hide the script's variables from the ranks. To keep your shell's "
            "variables out of the job, pass --sbatch=--export=NONE."
        )
    if "ALL" not in (setting := export_setting(site)).upper().split(","):
        log.info(
            f"With --export={setting}, the job gets only the variables that its script sets. Set any others "
            "that it needs, such as HF_TOKEN or LD_LIBRARY_PATH, with --setup."
        )
