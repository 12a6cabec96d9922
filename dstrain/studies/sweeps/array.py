"""Queue the runs of a sweep on Slurm, each as one task of a job array."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dstrain.errors import UserError
from dstrain.scheduler.arrays import is_too_large, largest_array, submit_within_limits
from dstrain.scheduler.sbatch import BatchJob
from dstrain.scheduler.site import Site
from dstrain.studies.sweeps.folder import Attempt, SweepFolder
from dstrain.studies.sweeps.grid import PlannedRun
from dstrain.studies.sweeps.status import run_state
from dstrain.studies.sweeps.training import pending_runs, task_line, unclaimed_runs

log = logging.getLogger(__name__)


def runs_to_queue(
    sweep: SweepFolder,
    planned: Sequence[PlannedRun],
    site: Site,
    accept_changes: bool,
    check: bool,
    dry_run: bool,
) -> tuple[list[PlannedRun], int | None]:
    """Return the runs that need a job, and with `check` the most host memory that a node needs for any."""
    if not check:
        unclaimed = unclaimed_runs(sweep, planned)
        pending = [each for each in unclaimed if run_state(sweep, each.run, {}).state != "finished"]
        if finished := len(unclaimed) - len(pending):
            log.warning(f"--no-check leaves the {finished} finished runs as they are, even if out of date.")
        return pending, None

    from dstrain.preflight.submission import check_library, check_run  # it imports PyTorch

    pending, needs = pending_runs(sweep, planned, accept_changes), []
    for run, config in {Path(each.run.name).parent: each for each in reversed(pending)}.values():
        log.info(f"Checking {run.name}")  # its other seeds need the same
        if config.experts:
            needs.append(check_library(config, site, accept_changes, fetch=not dry_run)[1])
        else:
            needs.append(check_run(config, site, accept_changes, fetch=not dry_run))
    return pending, max(needs, default=None)


def array_for(job: BatchJob, path: Path, pending: Sequence[PlannedRun], accept_changes: bool) -> BatchJob:
    """Return `job` with a task for each of the first runs, as many as Slurm allows in one array."""
    tasks = min(len(pending), largest_array())
    lines = [task_line(path, each, accept_changes) for each in pending[: tasks or 1]]
    return replace(job, config="\n".join(lines), array=tasks)


def queue_arrays(
    job: BatchJob, sweep: SweepFolder, pending: Sequence[PlannedRun], accept_changes: bool
) -> list[tuple[BatchJob, str]]:
    """Submit arrays until every run has a task, or the user may queue no more. Returns each, with its id."""
    arrays: list[tuple[BatchJob, str]] = []
    while pending:
        try:
            queued, job_id = submit_within_limits(array_for(job, sweep.path, pending, accept_changes))
        except UserError as refusal:
            if not (arrays and is_too_large(str(refusal))):
                raise
            log.warning(f"Slurm takes no more jobs now, so {len(pending)} runs are left. Submit again later.")
            break
        arrays.append((queued, job_id))
        for task, (run, _) in enumerate(pending[: queued.array or 1]):
            sweep.record(run, Attempt(job=f"{job_id}_{task}" if queued.array else job_id))
        pending, job = pending[queued.array or 1 :], queued
        if job.max_parallel:  # the limit is on one array, so each waits for the one before
            own = [option for option in job.site.sbatch if not option.startswith("--dependency=afterany:")]
            site = job.site.model_copy(update={"sbatch": (*own, f"--dependency=afterany:{job_id}")})
            job = replace(job, site=site)
    return arrays
