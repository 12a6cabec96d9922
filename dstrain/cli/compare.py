"""The `dstrain compare` command."""

import logging
from typing import Annotated, Any

from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.exiting import resumable
from dstrain.cli.inference_options import with_inference_options, without_defaults
from dstrain.errors import UserError

log = logging.getLogger(__name__)

_RUNS_HELP = "Folders of runs, sweeps and libraries. With --data, also exported models and Hub names."
_METRICS_HELP = (
    "The columns, with commas between them: bleu, valid_loss, task_mean.accuracy, 'tasks.*.accuracy'.  "
    "[default: what the runs have kept; with --data, bleu,chrf]"
)
_BASELINE_HELP = "The row to test against: KEY=VALUE, or one of the arguments.  [default: the first]"
_FORMAT_HELP = "text, json, csv, markdown or latex.  [default: by the suffix of --output, else text]"


@with_inference_options()
@resumable()
def compare(
    runs: Annotated[list[str], Argument(metavar="RUN...", help=_RUNS_HELP)],
    metrics: Annotated[str, Option(help=_METRICS_HELP, show_default=False)] = "",
    baseline: Annotated[str | None, Option(help=_BASELINE_HELP)] = None,
    format: Annotated[str | None, Option(help=_FORMAT_HELP)] = None,
    as_json: options.AsJson = False,
    output: Annotated[str | None, Option(help="Write the table to this file.")] = None,
    data: Annotated[str | None, Option(help="Evaluate each run on these rows.")] = None,
    data_options: options.DataOptions = None,
    limit: options.Limit = None,
    draws: options.Draws = None,
    per_task: Annotated[bool, Option("--per-task", help="Show the mean over tasks.")] = False,
    per_category: Annotated[bool, Option("--per-category", help="Show the mean over categories.")] = False,
    bootstrap: Annotated[
        bool, Option("--bootstrap", help="Add each run's 95% interval over the rows.")
    ] = False,
    resamples: options.Resamples = None,
    instructions: options.Instructions = None,
    templates: options.Templates = None,
    shots: options.Shots = 0,
    shots_from: options.ShotsFrom = None,
    shot_seed: options.ShotSeed = 0,
    all_experts: options.AllExperts = False,
    ranks: options.Ranks = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Print a table of runs, grouped by their settings, with means, intervals and tests over the seeds."""
    from dstrain.api.compare import compare
    from dstrain.config.loading import parse_assignments
    from dstrain.studies.tables.escaping import visible
    from dstrain.studies.tables.formats import choose_format

    if as_json and format not in (None, "json"):
        raise UserError(f"Give either --json or --format {format}.")
    if data_options and not data:
        raise UserError("--data-option says how to read --data, which is not given.")
    format = "json" if as_json else format
    asked: dict[str, Any] = {
        "limit": limit,
        "draws": draws,
        "per_task": per_task,
        "per_category": per_category,
        "bootstrap": resamples or bootstrap,
        "instructions": parse_assignments(instructions or ()),
        "templates": templates,
        "shots": shots,
        "shots_from": shots_from,
        "shot_seed": shot_seed,
        "all_experts": all_experts,
    }
    comparison = compare(
        *runs,
        data=options.source(data, data_options) if data else None,
        metrics=[name.strip() for name in metrics.split(",") if name.strip()],
        baseline=baseline,
        output=output,
        format=format,
        ranks=ranks,
        **{key: value for key, value in (asked | without_defaults(inference)).items() if value},
    )
    if not comparison.rows:  # under a launcher, the other ranks have none
        return
    shown = "text" if output and not as_json else choose_format(format)
    print(comparison.render(shown), end="")
    for note in comparison.notes if shown == "csv" else ():  # it has no place for them
        log.info(visible(note))
