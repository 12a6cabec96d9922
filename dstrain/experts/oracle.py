"""How retrieval compares with the best single expert, and with the best expert for each task."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

TaskScores = Mapping[str, Mapping[str, float]]
"""By task, then by metric."""


def cost_of(metric: str, score: float) -> float:
    """Lower is better."""
    return score if metric == "loss" else -score


def compare(retrieved: TaskScores, experts: Mapping[str, TaskScores]) -> dict[str, Any]:
    """Each figure is a mean over tasks, and each metric chooses its own best experts."""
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
