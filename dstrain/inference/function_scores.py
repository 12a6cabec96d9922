"""Score with the caller's functions in the calling process, on the texts that the ranks send back."""

from collections.abc import Mapping, Sequence
from typing import Any

from dstrain.data.example import Example
from dstrain.evaluation.answers import Answer, Row
from dstrain.evaluation.functions import MetricFunction, merged
from dstrain.evaluation.metrics import right_answers
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import by_task
from dstrain.experts.oracle import compare

_KEY = "texts for functions"


def texts_for_functions(
    settings: EvaluationSettings, rows: Sequence[Row], experts: Mapping[str, Sequence[str | None]]
) -> dict[str, Any]:
    """Return what the caller's functions need, if it has any, as JSON values to add to rank 0's scores.

    `experts` has each expert's predictions for all the rows, if every expert was run.
    """
    if not settings.has_functions:
        return {}
    listed = [
        [answer.prediction, answer.prompt_template, right_answers(example), example.task, example.row]
        for answer, example in rows
    ]
    return {_KEY: {"rows": listed, "experts": experts}}


def with_function_scores(
    scores: dict[str, Any], functions: Sequence[MetricFunction], settings: EvaluationSettings
) -> dict[str, Any]:
    """Replace the texts in rank 0's result with the functions' scores. Other ranks have no texts."""
    if not (texts := scores.pop(_KEY, None)):
        return scores
    rows = [
        (
            Answer(prediction=prediction, prompt_template=template),
            Example("", references=tuple(references), task=task, row=row),
        )
        for prediction, template, references, task, row in texts["rows"]
    ]
    own = settings.summary(functions, rows)
    if settings.all_experts:
        experts = {name: by_task(functions, _answered(rows, said)) for name, said in texts["experts"].items()}
        own = merged(own, compare(by_task(functions, rows), experts))
    return merged(scores, own)


def _answered(rows: Sequence[Row], predictions: Sequence[str]) -> list[Row]:
    pairs = zip(rows, predictions, strict=True)
    return [(answer.model_copy(update={"prediction": text}), example) for (answer, example), text in pairs]
