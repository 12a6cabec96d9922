"""Queue a run, or any other command, on Slurm."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dstrain.config.arguments import checked
from dstrain.config.experts import ExpertsConfig
from dstrain.config.loading import ConfigSource, Overrides, dump_config
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.preflight.inputs import open_config
from dstrain.scheduler.arrays import is_too_large, largest_array
from dstrain.scheduler.checks import check_request
from dstrain.scheduler.sbatch import BatchJob, require_sbatch, submit_job
from dstrain.scheduler.site import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """A Slurm job that was queued, or after a dry run only its script."""

    script: str
    """The sbatch script. It is empty if a library already has all its experts, so that nothing was queued."""
    job_id: str | None = None
    """Slurm's job id, or None if nothing was queued."""
    log: Path | None = None
    """The job's log file, or None if nothing was queued."""


@checked
def submit(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    site: Site,
    accept_changes: bool = False,
    check: bool = True,
    dry_run: bool = False,
    experts: bool = False,
    max_parallel: int | None = None,
) -> Submission:
    """Queue a training run on Slurm. The job saves before each time limit, and requeues itself.

    The job gets a copy of the config, so later edits to the file do not affect it. A config with an `experts`
    section becomes a job array, with a task for each unfinished expert, or as many as Slurm allows.

    Args:
        config: A YAML file, a bundled recipe's name, or a dict of the same settings.
        overrides: Settings to change, each as `"section.key=value"` with a YAML value, or a dict such as
            `{"data.train": rows}`.
        site: What to ask Slurm for, as a `dstrain.scheduler.site.Site`, whose fields are the flags of
            `dstrain submit`. `load_site` in that module reads a site file.
        accept_changes: Resume although the config or the data has changed since the last checkpoint.
        check: Before queueing, tokenise the data, plan the memory and, except in a dry run, fetch the model.
            Turn it off if the model or the data does not exist yet.
        dry_run: Return the script, and queue nothing. This needs no Slurm.
        experts: Train a library of experts even though the config has no `experts` section.
        max_parallel: For a library, the most experts that train at once.

    Returns:
        A `Submission`, with the script, the job's id and its log file.

    Example:
        >>> from dstrain.api.submit import submit
        >>> from dstrain.scheduler.site import Site
        >>> site = Site(nodes=2, gpus_per_node=8, time="24:00:00")
        >>> "#SBATCH --nodes=2" in submit("my.yaml", site=site, dry_run=True).script
        True
    """
    with open_config(config, overrides, keep=True) as loaded:
        return _submit_run(loaded.anchored(), site, accept_changes, check, dry_run, experts, max_parallel)


def _submit_run(
    frozen: Config,
    site: Site,
    accept_changes: bool,
    check: bool,
    dry_run: bool,
    experts: bool,
    max_parallel: int | None,
) -> Submission:
    output = Path(frozen.output)
    arguments = ("train", "--accept-changes") if accept_changes else ("train",)
    job = BatchJob(site, output.name, _log_folder(site, output / "slurm"), arguments, dump_config(frozen))
    check_request(job, is_library=bool(experts or frozen.experts))
    if not dry_run:
        require_sbatch()
    if experts or frozen.experts:
        names, host_bytes = _pending_experts(frozen, site, accept_changes, check, fetch=not dry_run)
        if not names:
            return Submission(script="")
        only = (frozen.experts or ExpertsConfig()).model_copy(update={"only": tuple(names)})
        text = dump_config(frozen.model_copy(update={"experts": only}))
        job = replace(job, arguments=("experts", *arguments), config=text)
        job = replace(job, experts=len(names), max_parallel=max_parallel, planned_host_bytes=host_bytes)
        job = replace(job, array=min(len(names), largest_array()))
    elif max_parallel:
        raise UserError("--max-parallel is for the job array of a config with an `experts` section.")
    elif check:
        from dstrain.preflight.submission import check_run  # it imports PyTorch

        job = replace(job, planned_host_bytes=check_run(frozen, site, accept_changes, fetch=not dry_run))
    return _hand_over(job, dry_run)


@checked
def submit_command(
    arguments: Sequence[str], *, site: Site, on_ranks: bool, dry_run: bool = False
) -> Submission:
    """Queue any other `dstrain` command on Slurm.

    Args:
        arguments: The words of the command line that follow `dstrain`.
        site: What to ask Slurm for, as a `dstrain.scheduler.site.Site`.
        on_ranks: Whether the command runs on several ranks, as those with a `--ranks` option do. If not, the
            job asks for one task on one node.
        dry_run: Return the script, and queue nothing. This needs no Slurm.

    Returns:
        A `Submission`, with the script, the job's id and its log file.

    Example:
        >>> from dstrain.api.submit import submit_command
        >>> from dstrain.scheduler.site import Site
        >>> words = ["evaluate", "runs/de-en", "--data", "test.jsonl"]
        >>> job = submit_command(words, site=Site(gpus_per_node=4), on_ranks=True, dry_run=True)
        >>> "evaluate runs/de-en --data test.jsonl" in job.script, job.job_id
        (True, None)
    """
    if not arguments:
        raise UserError("arguments is empty. Give the words that follow `dstrain`, such as evaluate.")
    if not on_ranks:
        if site.nodes > 1 or site.tasks > 1:
            log.info(f"`dstrain {arguments[0]}` is one process, so the job asks for one task on one node.")
        site = site.for_one_process()
    job = BatchJob(site, f"dstrain-{arguments[0]}", _log_folder(site, Path("slurm-logs")), tuple(arguments))
    check_request(job)
    if not dry_run:
        require_sbatch()
    return _hand_over(job, dry_run)


def _log_folder(site: Site, usual: Path) -> Path:
    return Path(site.log_dir or usual).expanduser().absolute()


def _hand_over(job: BatchJob, dry_run: bool) -> Submission:
    if dry_run:
        log.info(f"Nothing was queued. To pass this script to sbatch yourself, first create {job.folder}.")
        return Submission(job.script())
    queued, job_id = _submit_within_limits(job)
    if job.planned_mem and not queued.planned_mem:
        log.warning(
            f"Slurm refused --mem={job.planned_mem}, which the plan asks for, so the job has the cluster's "
            "default. If that is less, the job may be killed: use more nodes, or pass --mem."
        )
    if (tasks := queued.array or 1) < queued.experts:
        log.info(f"Slurm takes no larger array, so the {queued.experts} experts share {tasks} of its tasks.")
    return Submission(queued.script(), job_id, queued.log(job_id))


def _submit_within_limits(job: BatchJob) -> tuple[BatchJob, str]:
    """Submit `job`, with less while Slurm refuses what dstrain chose. Returns it as queued, and its id."""
    try:
        return job, submit_job(job)
    except UserError as refusal:
        # Some clusters do not count memory, or give it out by the GPU, and refuse any request for it.
        if job.planned_mem and re.search(r"(?i)\bmem|node configuration", str(refusal)):
            return _submit_within_limits(replace(job, planned_host_bytes=None))
        if job.array and is_too_large(str(refusal)):
            return _submit_within_limits(replace(job, array=job.array // 2))
        raise


def _pending_experts(
    config: Config, site: Site, accept_changes: bool, check: bool, fetch: bool
) -> tuple[list[str], int | None]:
    """Return the experts still to make, and with `check` the host memory that a node needs."""
    if check:
        from dstrain.preflight.submission import check_library

        return check_library(config, site, accept_changes, fetch)
    if not (config.experts and config.experts.only):
        raise UserError("--no-check reads no data, so name the array's experts in experts.only.")
    from dstrain.experts.library import library_at

    library, names = library_at(config.output), list(dict.fromkeys(config.experts.only))
    if accept_changes or not (made := list(filter(library.has, names))):
        return names, None  # each task finds out whether its experts are up to date
    log.warning(f"--no-check leaves the {len(made)} finished experts as they are, even if out of date.")
    return [name for name in names if name not in made], None
