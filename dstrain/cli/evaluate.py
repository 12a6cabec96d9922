import json
from typing import Annotated, Any

from typer import Argument, Option

from dstrain.cli import options
from dstrain.cli.decoding import with_decoding_options
from dstrain.config.experts import QUERIES
from dstrain.errors import UserError

_METRICS_HELP = (
    "With commas between them: bleu, bleu_uncased, bleu_2, bleu_2_uncased, chrf, rouge_1, rouge_2, rouge_l, "
    "exact_match, number_match, distinct_2, accuracy, accuracy_norm, loss."
)
_INSTRUCTIONS_HELP = "What goes before a task's instance, such as positives=1 or definition=false."
_TEMPLATE_HELP = (
    "Build the prompt from the row's fields: 'Translate: {prompt}'. Repeat it to compare several."
)


@with_decoding_options
def evaluate(
    model: Annotated[str | None, Argument(help=options.MODEL_HELP)] = None,
    data: Annotated[str | None, Option(help="Rows with a prompt and a response.")] = None,
    predictions: Annotated[
        str | None, Option(help="Score this file from `generate`, without a model.")
    ] = None,
    data_options: options.DataOptions = None,
    metrics: Annotated[str, Option(help=_METRICS_HELP)] = "bleu,chrf",
    limit: Annotated[int | None, Option(min=1, help="Score only the first rows.")] = None,
    per_task: Annotated[bool, Option("--per-task", help="Add each task's scores, and their mean.")] = False,
    per_category: Annotated[bool, Option("--per-category", help="The same for each `category`.")] = False,
    instructions: Annotated[
        list[str] | None, Option("--instructions", metavar="KEY=VALUE", help=_INSTRUCTIONS_HELP)
    ] = None,
    templates: Annotated[list[str] | None, Option("--template", help=_TEMPLATE_HELP)] = None,
    shots: Annotated[int, Option(min=0, help="Solved rows to put before each prompt.")] = 0,
    shots_from: Annotated[
        str | None, Option(help="Their source.  [default: the other rows of --data]")
    ] = None,
    shot_seed: Annotated[int, Option(help="Decides which rows they are.")] = 0,
    output: Annotated[str | None, Option(help="Also save the predictions, as JSON Lines.")] = None,
    route: options.Route = "task",
    queries: options.Queries = QUERIES,
    expert: options.Expert = None,
    all_experts: Annotated[
        bool, Option("--all-experts", help="A library: also score every expert on every task.")
    ] = False,
    ranks: options.Ranks = None,
    precision: options.Precision = "auto",
    batch_tokens: options.BatchTokens = 4096,
    *,
    decoding: dict[str, Any],
) -> None:
    """Score a model's answers, and print one JSON object keyed by metric."""
    from dstrain.api.evaluate import evaluate, evaluate_predictions
    from dstrain.config.loading import parse_assignments

    names = [name.strip().lower() for name in metrics.split(",")]
    for_a_model = (
        model,
        data,
        templates,
        instructions,
        shots,
        shots_from,
        output,
        decoding,
        expert,
        all_experts,
    )
    if model and data and not predictions:
        scores = evaluate(
            model,
            options.source(data, data_options),
            names,
            limit=limit,
            per_task=per_task,
            per_category=per_category,
            instructions=parse_assignments(instructions) if instructions else None,
            templates=templates or (),
            shots=shots,
            shots_from=shots_from,
            shot_seed=shot_seed,
            output=output,
            route=route,
            queries=queries,
            expert=expert,
            all_experts=all_experts,
            ranks=ranks,
            precision=precision,
            batch_tokens=batch_tokens,
            decoding=decoding,
        )
    elif predictions and not any(for_a_model):
        source = options.source(predictions, data_options)
        scores = evaluate_predictions(
            source, names, limit=limit, per_task=per_task, per_category=per_category
        )
    else:
        raise UserError(
            "Give either MODEL with --data FILE, or --predictions FILE without options for a model."
        )
    if scores:  # under a launcher, the other ranks have none
        print(json.dumps(scores, ensure_ascii=False))
