"""Compare retrieval with the best single expert, and with an oracle that picks each task's best expert."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from dstrain.evaluation.direction import lower_is_better

TaskScores = Mapping[str, Mapping[str, float]]
"""Scores by task, then by metric."""


def cost_of(metric: str, score: float) -> float:
    """Turn a metric's score into a cost, for which lower is better: a loss as it is, any other negated."""
    return score if lower_is_better(metric) else -score


def compare(retrieved: TaskScores, experts: Mapping[str, TaskScores]) -> dict[str, Any]:
    """Compare retrieval with the best single expert and the oracle. Each metric chooses its own best.

    Args:
        retrieved: The scores of the experts that retrieval chose.
        experts: Every expert's scores on the same tasks, by the expert's name.

    Returns:
        `retrieved`, `best_single` and `oracle`, each a mean over tasks by metric; `best_expert`, the name
            behind `best_single`; and `experts` as given.

    Example:
        >>> a = {"x": {"bleu": 30}, "y": {"bleu": 10}}
        >>> b = {"x": {"bleu": 0}, "y": {"bleu": 20}}
        >>> report = compare(retrieved=b, experts={"a": a, "b": b})
        >>> [report[key]["bleu"] for key in ("retrieved", "best_single", "best_expert", "oracle")]
        [10.0, 20.0, 'a', 25.0]
    """
    report: dict[str, Any] = {"retrieved": {}, "best_single": {}, "best_expert": {}, "oracle": {}}
    for metric in next(iter(retrieved.values())):
        table = {name: [scores[task][metric] for task in retrieved] for name, scores in experts.items()}
        best = _best(metric, {name: fmean(row) for name, row in table.items()})
        columns = [dict(zip(table, column, strict=True)) for column in zip(*table.values(), strict=True)]
        report["retrieved"][metric] = fmean(scores[metric] for scores in retrieved.values())
        report["best_single"][metric], report["best_expert"][metric] = fmean(table[best]), best
        report["oracle"][metric] = fmean(column[_best(metric, column)] for column in columns)
    return report | {"experts": experts}


def _best(metric: str, scores: Mapping[str, float]) -> str:
    return min(scores, key=lambda name: cost_of(metric, scores[name]))
