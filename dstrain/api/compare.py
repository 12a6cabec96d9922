"""Compare runs in a table, with means and intervals over seeds."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dstrain.api.evaluate import DEFAULT_METRICS, evaluate
from dstrain.config.arguments import checked
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.sources import Data, source_of
from dstrain.distributed.identity import is_main_process
from dstrain.distributed.launch import reporting_errors_once
from dstrain.errors import UserError, explaining_os_error
from dstrain.evaluation.functions import Metrics
from dstrain.models.hf.hub import fetch_metadata
from dstrain.preflight.inputs import check_ranks_agree
from dstrain.runs.checkpoint_choice import as_choice, chosen_step
from dstrain.runs.folder import RunFolder
from dstrain.storage import atomic
from dstrain.studies.groups import group_runs
from dstrain.studies.runs import Run, find_runs, not_a_run
from dstrain.studies.scores import KeptScores, Score
from dstrain.studies.tables.baseline import find_baseline
from dstrain.studies.tables.columns import choose_columns
from dstrain.studies.tables.comparison import Comparison, compared, left_out_notes
from dstrain.studies.tables.evaluating import evaluate_each, metric_in, overall_names, with_implied_options
from dstrain.studies.tables.formats import choose_format


@checked
def compare(
    *runs: str | Path,
    data: Data | None = None,
    metrics: Metrics = (),
    baseline: str | None = None,
    checkpoint: int | str | None = None,
    output: str | Path | None = None,
    format: str | None = None,
    ranks: int | None = None,
    **options: Any,
) -> Comparison:
    """Group runs by the settings that differ, and give each score's mean, interval and test over the seeds.

    Args:
        *runs: Folders of runs, sweeps and libraries of experts. With `data`, also exports and Hub names.
        data: Rows to evaluate each run on, as for `dstrain.evaluate`. Without them, the table has the scores
            that the runs have logged and kept.
        metrics: The columns, by plain or [dotted names](compare.md#columns). With `data`, also functions.
        baseline: The row to test the others against: one of `runs`, or `key=value`. By default the first.
        checkpoint: A step, or `best`. By default each run's last step.
        output: A file to write the table to.
        format: That file's format: `text`, `json`, `csv`, `markdown` or `latex`. By default its suffix tells.
        ranks: With `data`, the number of local processes, as for `dstrain.evaluate`.
        **options: With `data`, the other options of `dstrain.evaluate`, such as `limit` and `per_task`.

    Returns:
        A `Comparison`. Under a launcher, it has no rows on ranks other than 0.

    Example:
        >>> table = dstrain.compare("runs/de-en", data="test.jsonl", metrics=["exact_match"])
        >>> print(table)
        runs        n  exact_match
        runs/de-en  1        100.0
        <BLANKLINE>
        Evaluated on test.jsonl.
        >>> table.rows[0]["scores"]["exact_match"]["mean"]
        100.0
    """
    names = [name for name in ([] if isinstance(metrics, Mapping) else metrics) if isinstance(name, str)]
    with reporting_errors_once():
        target = Path(output).expanduser() if output else None
        format = choose_format(format, target)
        if target:
            atomic.check_writable(target)
        given = [key for key in options if options[key]] + ["a metric function"] * (len(names) < len(metrics))
        if data is None and given:
            raise UserError(f"Without --data no model is run, so {given[0]} has no effect. Leave it out.")
        grouping = group_runs(_found(runs, as_choice(checkpoint), evaluates=data is not None))
        if not grouping.groups:
            raise UserError("\n".join(["No run can be compared.", *left_out_notes(grouping.left_out)]))
        reference = find_baseline(grouping.groups, baseline)
    kept = [run for group in grouping.groups for run in group.runs]
    if data is None:
        scores = KeptScores(grouping.groups).read()
    else:
        options |= {"ranks": ranks, "checkpoint": checkpoint}
        scores, names = _evaluated(kept, data, metrics or DEFAULT_METRICS, options)
    if not is_main_process():
        return Comparison([], [], [], "", {}, [])
    columns, notes = choose_columns(scores, names, exact=data is not None)
    if checkpoint is not None and data is None:
        notes.insert(0, f"The runs' scores are those of --checkpoint {checkpoint}.")
    comparison = compared(grouping, columns, reference, notes)
    if target:
        with explaining_os_error(f"Cannot write {target}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(target, comparison.render(format))
    return comparison


def _found(arguments: tuple[str | Path, ...], checkpoint: int | str | None, evaluates: bool) -> list[Run]:
    """Find the runs, each with the step to compare. A name that is no model is refused before any loads."""
    if not arguments:
        raise UserError("Name at least one run, sweep or library to compare.")
    if checkpoint == "all":
        raise UserError("A comparison takes one checkpoint of each run. Give a step, or best.")
    runs = find_runs(arguments, models=True)
    for model in (run for run in runs if run.kind == "model"):
        if not evaluates:
            raise not_a_run(model.name, "To compare a model that has no run, pass --data.")
        fetch_metadata(model.name)
    if checkpoint is None:
        return runs
    return [_at(run, checkpoint, evaluates) if run.kind == "run" and run.finished else run for run in runs]


def _at(run: Run, checkpoint: Any, needs_weights: bool) -> Run:
    """Return the run at another step. Runs that choose their best step differently are not averaged."""
    with suppress(UserError):
        if checkpoint == "best" or needs_weights:
            choosing = ("checkpoint.best_metric", "checkpoint.best_mode") if checkpoint == "best" else ()
            step = chosen_step(RunFolder(run.folder), checkpoint)
            return replace(run, step=step, varied=(*run.varied, *choosing))
        if checkpoint <= (run.step or 0):  # the logs outlast the weights
            return replace(run, step=checkpoint)
    return replace(run, problem=f"has no checkpoint {checkpoint}")


def _evaluated(
    runs: list[Run], data: Data, metrics: Metrics, options: dict[str, Any]
) -> tuple[dict[str, list[Score]], list[str]]:
    """Evaluate the runs, and return their scores and the names of the columns."""
    entries = [metrics] if isinstance(metrics, Mapping) else metrics
    names = [entry if "." in entry else entry.lower() for entry in entries if isinstance(entry, str)]
    functions = [entry for entry in entries if not isinstance(entry, str)]
    with RowFiles() as files:  # rows in memory may come from an iterator, so they are read only once
        with reporting_errors_once():
            asked = {"reuse": True} | with_implied_options(names, options, runs)
            source = source_of(data, "data", files)
            if not isinstance(shots := options.get("shots_from"), str | Path | None):
                asked["shots_from"] = source_of(shots, "shots_from", files)
        check_ranks_agree(files)
        wanted = [*dict.fromkeys(map(metric_in, names)), *functions]
        scores = evaluate_each(runs, partial(evaluate, data=source, metrics=wanted), source, asked)
    if functions:  # only their results tell what their scores are called
        plain = (score.metric for own in scores.values() for score in own if "." not in score.metric)
        names += [name for name in dict.fromkeys(plain) if metric_in(name) not in wanted]
    return scores, [column for name in names for column in overall_names(name, options)]
