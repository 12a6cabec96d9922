"""Queue a run, or any other command, on Slurm."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dstrain.config.experts import ExpertsConfig
from dstrain.config.loading import ConfigSource, dump_config, load_config
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.scheduler.sbatch import BatchJob, queue, require_sbatch
from dstrain.scheduler.site import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    script: str
    """Empty if there is nothing to do."""
    job_id: str | None = None
    """None after a dry run, as is the log."""
    log: Path | None = None


def submit(
    config: ConfigSource,
    overrides: Iterable[str] = (),
    *,
    site: Site,
    accept_changes: bool = False,
    check: bool = True,
    dry_run: bool = False,
    experts: bool = False,
    max_parallel: int | None = None,
) -> Submission:
    """Queue `dstrain train`. The job keeps the config as it is now, whatever becomes of the file.

    With `experts`, or an `experts` section, it is a job array: a task for each expert that is not finished.
    """
    frozen = load_config(config, overrides).anchored()
    output = Path(frozen.output)
    arguments = ("train", "--accept-changes") if accept_changes else ("train",)
    job = BatchJob(site, output.name, _log_folder(site, output / "slurm"), arguments, dump_config(frozen))
    if not dry_run:
        require_sbatch()
    if experts or frozen.experts:
        names, host_bytes = _pending_experts(frozen, site, accept_changes, check, fetch=not dry_run)
        if not names:
            return Submission(script="")
        only = (frozen.experts or ExpertsConfig()).model_copy(update={"only": tuple(names)})
        text = dump_config(frozen.model_copy(update={"experts": only}))
        job = replace(job, arguments=("experts", *arguments), config=text)
        job = replace(job, array=len(names), max_parallel=max_parallel, planned_host_bytes=host_bytes)
    elif max_parallel:
        raise UserError("--max-parallel is for the job array of a config with an `experts` section.")
    elif check:
        from dstrain.preflight.submission import check_run  # it imports PyTorch

        job = replace(job, planned_host_bytes=check_run(frozen, site, accept_changes, fetch=not dry_run))
    return _hand_over(job, dry_run)


def submit_command(
    arguments: Sequence[str], *, site: Site, on_ranks: bool, dry_run: bool = False
) -> Submission:
    """Queue the command whose words follow `dstrain`. Unless it runs `on_ranks`, it gets one task."""
    if not on_ranks:
        if site.nodes > 1 or site.tasks > 1:
            log.info(f"`dstrain {arguments[0]}` is one process, so the job asks for one task on one node.")
        site = site.for_one_process()
    job = BatchJob(site, f"dstrain-{arguments[0]}", _log_folder(site, Path("slurm-logs")), tuple(arguments))
    if not dry_run:
        require_sbatch()
    return _hand_over(job, dry_run)


def _log_folder(site: Site, usual: Path) -> Path:
    return Path(site.log_dir or usual).expanduser().absolute()


def _hand_over(job: BatchJob, dry_run: bool) -> Submission:
    if dry_run:
        log.info(f"Nothing was queued. To pass this script to sbatch yourself, first create {job.folder}.")
        return Submission(job.script())
    try:
        job_id = queue(job)
    except UserError as refusal:
        # Some clusters do not count memory, or give it out by the GPU, and refuse any request for it.
        if not (job.planned_mem and re.search(r"(?i)\bmem|node configuration", str(refusal))):
            raise
        asked, job = job.planned_mem, replace(job, planned_host_bytes=None)
        job_id = queue(job)
        log.warning(
            f"Slurm refused --mem={asked}, which the plan asks for, so the job has the cluster's default. "
            "If that is less, the job may be killed: use more nodes, or pass --mem."
        )
    return Submission(job.script(), job_id, job.log(job_id))


def _pending_experts(
    config: Config, site: Site, accept_changes: bool, check: bool, fetch: bool
) -> tuple[list[str], int | None]:
    """And the host memory that a node needs, if it was planned."""
    if check:
        from dstrain.preflight.submission import check_library

        return check_library(config, site, accept_changes, fetch)
    if not (config.experts and config.experts.only):
        raise UserError("--no-check reads no data, so name the array's experts in experts.only.")
    from dstrain.experts.library import library_at

    library = library_at(config.output)
    return [name for name in dict.fromkeys(config.experts.only) if not library.has(name)], None
