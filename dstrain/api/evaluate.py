"""Score a model, or its saved predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.config.data import Source, as_source
from dstrain.data.reading import read_examples
from dstrain.distributed.launch import reporting_errors_once
from dstrain.errors import UserError
from dstrain.evaluation.answers import Answer, required_fields
from dstrain.evaluation.saved_answers import SavedAnswers
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import summarise

if TYPE_CHECKING:  # scoring a file needs no PyTorch
    from dstrain.inference.replicas import Loaded


DEFAULT_METRICS = ("bleu", "chrf")


def evaluate(
    model: "str | Path | Loaded",
    data: str | Path | Source,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    ranks: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Run a model on a test set, and score its predictions or likelihoods.

    Args:
        model: An exported folder, an adapter, a run folder, a library of experts, a Hub name, or a model from
            `dstrain.load`.
        data: The rows to score, each with a prompt and a response: a file, a glob, a folder, a Hub name or a
            `Source`.
        metrics: Any of `bleu`, `bleu_uncased`, `bleu_2`, `bleu_2_uncased`, `chrf`, `rouge_1`, `rouge_2`,
            `rouge_l`, `exact_match`, `number_match`, `distinct_2`, `accuracy`, `accuracy_norm`, `loss` and
            `elbo`.
        ranks: The number of local processes, each with a full copy of the model. By default one for each GPU.
            A single rank, or a loaded model, runs in this process. Under a launcher, leave it out.
        **options: The fields of `EvaluationSettings` (`limit`, `templates`, `shots`, `shots_from`,
            `shot_seed`, `instructions`, `per_task`, `per_category`, `all_experts`, `output`) and of
            `Inference` (`decoding`, `precision`, `batch_tokens`, `keep_steps`, `draws`, `route`, `queries`,
            `expert`).

    Returns:
        The scores, keyed by metric. `elbo` adds `elbo_stderr`. `per_task` adds `tasks` and `task_mean`, and
        `per_category` adds `categories` and `category_mean`. Several `templates` add `templates` and
        `spread`. `all_experts` adds `experts`, `routes`, `retrieved`, `best_single`, `best_expert` and
        `oracle`. Under a launcher, ranks other than 0 get an empty dict.

    Example:
        >>> dstrain.evaluate("runs/de-en", "test.jsonl", ["exact_match"], decoding={"steps": 4}, limit=200)
        {'exact_match': 100.0}
    """
    with reporting_errors_once():
        required_fields(metrics)
        from dstrain.inference.evaluation import evaluate_rows
        from dstrain.inference.replicas import Inference, run_on_replicas

        given = Inference.model_fields.keys() & options.keys()
        inference = Inference.parse({key: options.pop(key) for key in given})
        settings = EvaluationSettings.parse({"data": as_source(data), "metrics": metrics, **options})
    arguments = {"values": settings.model_dump(mode="json")}
    return run_on_replicas(evaluate_rows, arguments, model, inference, ranks)


def evaluate_predictions(
    predictions: str | Path | Source,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    limit: int | None = None,
    per_task: bool = False,
    per_category: bool = False,
) -> dict[str, Any]:
    """Score a file of saved predictions, without loading a model.

    Args:
        predictions: A file that `dstrain.generate` or `dstrain.evaluate` wrote, or a `Source` for it.
        metrics: Metric names, as for `dstrain.evaluate`. `loss`, `elbo` and the accuracies need a file
            that `dstrain.evaluate` wrote with those metrics, since they read saved likelihoods.
        limit: Score only this many rows, from the start.
        per_task: Add each task's scores as `tasks`, and their mean as `task_mean`.
        per_category: Add each category's scores as `categories`, and their mean as `category_mean`.

    Returns:
        The scores, keyed by metric.

    Example:
        >>> from dstrain.api.evaluate import evaluate_predictions
        >>> rows = dstrain.generate("runs/de-en", "test.jsonl", "predictions.jsonl")
        >>> evaluate_predictions("predictions.jsonl", ["exact_match", "rouge_l"])
        {'exact_match': 100.0, 'rouge_l': 100.0}
    """
    required_fields(metrics)
    source = as_source(predictions)
    if (newer := SavedAnswers.beside(Path(source.path).expanduser())).exist():
        raise UserError(
            f"The command that writes {source.path} has not finished, so the file is missing or out of date. "
            f"Run that command again, or delete {newer.folder} to give it up."
        )
    examples = list(read_examples(source))[:limit]
    rows = [(Answer.from_row(example, metrics), example) for example in examples]
    return summarise(metrics, rows, per_task, per_category)
