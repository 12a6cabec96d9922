"""The `dstrain evaluate` command."""

import json
from typing import Annotated, Any

from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.exiting import resumable
from dstrain.cli.inference_options import with_inference_options
from dstrain.errors import UserError

_METRICS_HELP = (
    "With commas between them: bleu, bleu_uncased, bleu_2, bleu_2_uncased, chrf, rouge_1, rouge_2, rouge_l, "
    "exact_match, number_match, distinct_2, accuracy, accuracy_norm, loss, elbo."
)


@with_inference_options()
@resumable()
def evaluate(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    data: Annotated[str | None, Option(help="Rows with a prompt and a response.")] = None,
    predictions: Annotated[
        str | None, Option(help="Score this file from `generate`, without a model.")
    ] = None,
    data_options: options.DataOptions = None,
    metrics: Annotated[str, Option(help=_METRICS_HELP)] = "bleu,chrf",
    limit: options.Limit = None,
    draws: options.Draws = None,
    per_task: Annotated[bool, Option("--per-task", help="Add each task's scores, and their mean.")] = False,
    per_category: Annotated[bool, Option("--per-category", help="Add each category's scores.")] = False,
    bootstrap: Annotated[bool, Option("--bootstrap", help="Add a 95% interval for each score.")] = False,
    resamples: options.Resamples = None,
    instructions: options.Instructions = None,
    templates: options.Templates = None,
    shots: options.Shots = 0,
    shots_from: options.ShotsFrom = None,
    shot_seed: options.ShotSeed = 0,
    output: Annotated[str | None, Option(help="Also save the predictions, as JSON Lines.")] = None,
    all_experts: options.AllExperts = False,
    reuse: Annotated[
        bool, Option("--reuse", help="Print the kept scores, if this evaluation has been run before.")
    ] = False,
    ranks: options.Ranks = None,
    *,
    inference: dict[str, Any],
) -> None:
    """Score a model's answers, and print one JSON object keyed by metric."""
    from dstrain.api.evaluate import evaluate, evaluate_predictions
    from dstrain.config.loading import parse_assignments

    names = [name.strip().lower() for name in metrics.split(",")]
    for_a_model = [model, data, templates, instructions, shots, shots_from, output, all_experts, draws]
    for_a_model += [inference["decoding"], inference["expert"], inference["checkpoint"], reuse]
    scoring: dict[str, Any] = {"limit": limit, "per_task": per_task, "per_category": per_category}
    scoring["bootstrap"] = resamples or bootstrap
    inference |= {"draws": draws} if draws else {}
    if model and data and not predictions:
        scores = evaluate(
            model,
            options.source(data, data_options),
            names,
            instructions=parse_assignments(instructions) if instructions else None,
            templates=templates or (),
            shots=shots,
            shots_from=shots_from,
            shot_seed=shot_seed,
            output=output,
            all_experts=all_experts,
            reuse=reuse,
            ranks=ranks,
            **scoring,
            **inference,
        )
    elif predictions and not any(for_a_model):
        scores = evaluate_predictions(options.source(predictions, data_options), names, **scoring)
    else:
        raise UserError(
            "Give either MODEL with --data FILE, or --predictions FILE without options for a model."
        )
    if scores:  # under a launcher, the other ranks have none
        print(json.dumps(scores, ensure_ascii=False))
