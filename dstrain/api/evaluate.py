"""Score a model, or its saved predictions."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.config.data import Source, as_source
from dstrain.data.reading import read_examples
from dstrain.distributed.launch import reporting_errors_once
from dstrain.evaluation.answers import Answer, needs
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
    """Answer the rows of `data`, and score the answers.

    The other keywords are those of `EvaluationSettings` and `Inference`.
    Under a launcher, only rank 0 gets the scores.
    """
    with reporting_errors_once():
        needs(metrics)
        from dstrain.inference.evaluation import evaluate_rows
        from dstrain.inference.replicas import Inference, run_on_replicas

        given = Inference.model_fields.keys() & options.keys()
        inference = Inference.parse({key: options.pop(key) for key in given})
        settings = EvaluationSettings.parse({"data": as_source(data), "metrics": metrics, **options})
    return run_on_replicas(
        evaluate_rows, {"values": settings.model_dump(mode="json")}, model, inference, ranks
    )


def evaluate_predictions(
    predictions: str | Path | Source,
    metrics: Sequence[str] = DEFAULT_METRICS,
    *,
    limit: int | None = None,
    per_task: bool = False,
    per_category: bool = False,
) -> dict[str, Any]:
    """Score a file that `generate` or `evaluate` wrote."""
    needs(metrics)
    examples = list(read_examples(as_source(predictions)))[:limit]
    rows = [(Answer.saved_in(example, metrics), example) for example in examples]
    return summarise(metrics, rows, per_task, per_category)
