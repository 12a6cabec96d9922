"""Queue a run, or any other command, on Slurm."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dstrain.config.arguments import check_at_least, checked
from dstrain.config.experts import ExpertsConfig
from dstrain.config.loading import ConfigSource, Overrides, dump_config
from dstrain.config.schema import Config
from dstrain.errors import UserError
from dstrain.preflight.inputs import open_config
from dstrain.scheduler.arrays import largest_array, submit_within_limits
from dstrain.scheduler.checks import check_request
from dstrain.scheduler.sbatch import BatchJob, require_sbatch
from dstrain.scheduler.site import Site
from dstrain.studies.sweeps.folder import add_runs, sweep_at
from dstrain.studies.sweeps.grid import PlannedRun, Vary, plan_runs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Submission:
    """A Slurm job that was queued, or after a dry run only its script."""

    script: str
    """The sbatch script. It is empty if a library or a sweep has nothing left to queue."""
    job_id: str | None = None
    """Slurm's job id, or None if nothing was queued."""
    log: Path | None = None
    """The job's log file, or None if nothing was queued."""
    further_job_ids: tuple[str, ...] = ()
    """The ids of a sweep's other job arrays, if it has more runs than Slurm allows in one."""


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
    vary: Vary = (),
    seeds: int | None = None,
) -> Submission:
    """Queue a training run on Slurm. The job saves before each time limit, and requeues itself.

    The job gets a copy of the config, so later edits to the file do not affect it. A config with an `experts`
    section becomes a job array, with a task for each unfinished expert, or as many as Slurm allows. With
    `vary` or `seeds` it is a sweep, with a task for each run that is not finished, running or queued.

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
        max_parallel: The most experts of a library, or runs of a sweep, that train at once.
        vary: The values of each key of a sweep, as for `dstrain.sweep`.
        seeds: The number of runs of each combination.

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
        if vary or seeds is not None:
            check_at_least(1, seeds=seeds)
            base = (
                loaded.model_copy(update={"experts": loaded.experts or ExpertsConfig()})
                if experts
                else loaded
            )
            planned, path = plan_runs(base, vary, seeds or 1), Path(base.anchored().output)
            job = BatchJob(site, path.name, _log_folder(site, path / "slurm"), ("sweep-task",), config="")
            job = replace(job, max_parallel=max_parallel, is_sweep=True)
            return _submit_sweep(path, planned, job, accept_changes, check, dry_run)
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
        raise UserError("--max-parallel is for the job array of a sweep, or of a config with `experts`.")
    elif check:
        from dstrain.preflight.submission import check_run  # it imports PyTorch

        job = replace(job, planned_host_bytes=check_run(frozen, site, accept_changes, fetch=not dry_run))
    return _hand_over(job, dry_run)


def _submit_sweep(
    path: Path, planned: list[PlannedRun], job: BatchJob, accept_changes: bool, check: bool, dry_run: bool
) -> Submission:
    from dstrain.studies.sweeps.array import array_for, queue_arrays, runs_to_queue

    check_request(job)
    if not dry_run:
        require_sbatch()
    pending, host_bytes = runs_to_queue(sweep_at(path), planned, job.site, accept_changes, check, dry_run)
    if not pending:
        return Submission(script="")
    job = replace(job, planned_host_bytes=host_bytes)
    if dry_run:
        return _hand_over(array_for(job, path, pending, accept_changes), dry_run)
    sweep = add_runs(path, [run for run, _ in planned])
    (first, job_id), *others = queue_arrays(job, sweep, pending, accept_changes)
    return Submission(first.script(), job_id, first.log(job_id), tuple(other for _, other in others))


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
    queued, job_id = submit_within_limits(job)
    if (tasks := queued.array or 1) < queued.experts:
        log.info(f"Slurm takes no larger array, so the {queued.experts} experts share {tasks} of its tasks.")
    return Submission(queued.script(), job_id, queued.log(job_id))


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
