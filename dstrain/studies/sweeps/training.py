"""Train the runs of a sweep, here or as the tasks of a job array, and record how each ended."""

import json
import logging
import pkgutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.distributed.console import without_messages
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import DstrainError, UserError, first_line
from dstrain.experts.library import library_at
from dstrain.extras import require
from dstrain.runs.lock import RunLocked
from dstrain.scheduler.preemption import job_id
from dstrain.studies.sweeps.folder import Attempt, SweepFolder, SweepRun, add_runs, sweep_at
from dstrain.studies.sweeps.grid import PlannedRun
from dstrain.studies.sweeps.status import SweepStatus, run_state, slurm_queue, sweep_status

if TYPE_CHECKING:
    from dstrain.distributed.ranks import Ranks

log = logging.getLogger(__name__)

_TRAIN_ON_RANK = f"{__name__}:train_on_rank"


def unclaimed_runs(sweep: SweepFolder, planned: Sequence[PlannedRun]) -> list[PlannedRun]:
    """Return the runs that no other job is training or waiting to train."""
    queue = slurm_queue(sweep)
    states = [run_state(sweep, run, queue).state for run, _ in planned]
    for (run, _), state in zip(planned, states, strict=True):
        if state in ("running", "queued"):
            log.info(f"{run.name} is already {state}.")
    return [each for each, state in zip(planned, states, strict=True) if state not in ("running", "queued")]


def pending_runs(sweep: SweepFolder, planned: Sequence[PlannedRun], accept_changes: bool) -> list[PlannedRun]:
    """Return the runs to train. Refuses a method's wrong settings, and a run that began with other ones."""
    from dstrain.methods.registry import method_class  # they import PyTorch
    from dstrain.studies.sweeps.finished import is_finished

    for _, config in planned:
        method_class(config.method.name).Settings.parse(config.method.settings, "method")
        if config.experts:
            require("retrieval", "A library of experts")
    pending = []
    for each in unclaimed_runs(sweep, planned):
        with without_messages():  # or each run would repeat its notes on the data
            has_finished = is_finished(each.config, accept_changes)
        if not has_finished:
            pending.append(each)
        elif not sweep.attempt(each.run).finished:  # it was killed at its very end, or finished by hand
            sweep.record(each.run, Attempt(finished=True))
    return pending


def train_in_turn(
    path: Path, planned: Sequence[PlannedRun], ranks: int | None, accept_changes: bool
) -> SweepStatus:
    """Train each pending run on local ranks, and return the state of the planned runs."""
    pending, runs = pending_runs(sweep_at(path), planned, accept_changes), [run for run, _ in planned]
    sweep, signal = add_runs(path, runs), None
    before = {run.name: sweep.attempt(run) for run in runs}
    for number, each in enumerate(pending, 1):
        # Another command may be working through the same sweep.
        sweep, name = add_runs(path, runs), each.run.name
        if sweep.attempt(each.run).finished > before[name].finished or not unclaimed_runs(sweep, [each]):
            continue
        log.info(f"Run {number} of {len(pending)}: {name}")
        try:
            signal = run_job(Job(_TRAIN_ON_RANK, _arguments(path, each, accept_changes)), ranks)
        except DstrainError as error:
            sweep.record(each.run, Attempt(error=str(error)))  # a rank that was killed could not
            log.warning(f"{name} failed: {error}")
        if signal:
            break
    return replace(sweep_status(replace(sweep, runs=runs)), signal=signal)


def task_line(path: Path, planned: PlannedRun, accept_changes: bool) -> str:
    """Describe a run in one line, from which a task of a job array trains it with `train_task`."""
    return json.dumps(_arguments(path, planned, accept_changes))


def train_task(line: str) -> int | None:
    """Train one run on the ranks of this Slurm job, and return the signal that stopped it, if any."""
    return run_job(Job(_TRAIN_ON_RANK, json.loads(line) | {"job": job_id()}))


def _arguments(path: Path, planned: PlannedRun, accept_changes: bool) -> dict[str, Any]:
    run, config = planned.run.model_dump(), planned.config.model_dump(mode="json")
    return {"path": str(path), "run": run, "config": config, "accept_changes": accept_changes}


def train_on_rank(
    ranks: "Ranks",
    path: str,
    run: dict[str, Any],
    config: dict[str, Any],
    accept_changes: bool,
    job: str | None = None,
) -> int | None:
    """Train a run or a library as one rank, and return the signal that stopped it, if any."""
    sweep, own, is_library = SweepFolder(Path(path), []), SweepRun(**run), bool(config["experts"])
    train = pkgutil.resolve_name(f"dstrain.{'experts' if is_library else 'training'}.trainer:train_on_rank")
    if ranks.is_main:
        sweep.record(own, Attempt(job=job))
    try:
        outcome = train(ranks, config, accept_changes=accept_changes)
    except RunLocked:
        log.info("Another job is training it.")
        return None
    except Exception as error:
        with suppress(UserError):  # as on a full disk, which the error itself tells
            message = str(error) if isinstance(error, DstrainError) else first_line(error)
            sweep.record(own, Attempt(job=job, error=message))
        raise
    if is_library:  # other jobs may have finished the rest
        finished = not outcome["signal"] and all(map(library_at(config["output"]).has, outcome["unfinished"]))
    else:
        finished = bool(outcome["model"])
    if ranks.is_main and finished:
        sweep.record(own, Attempt(job=job, finished=True))
    return outcome["signal"]
