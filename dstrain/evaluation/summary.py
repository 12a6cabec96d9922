"""The object that `evaluate` prints: scores over all rows, by prompt template, by task and by category."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from statistics import fmean, pstdev
from typing import Any

from dstrain.config.arguments import shown
from dstrain.data.example import Example
from dstrain.data.rows.cells import is_blank, lookup
from dstrain.errors import UserError
from dstrain.evaluation import bootstrap
from dstrain.evaluation.answers import ELBO_ERROR, Answer, Metric, Row, score
from dstrain.evaluation.functions import merged

Scores = dict[str, float]

RESAMPLES = 1000
_FEWEST_RESAMPLES = 40  # one for each tail of 2.5%


def summarise(
    names: Sequence[Metric],
    rows: Sequence[Row],
    per_task: bool,
    per_category: bool = False,
    resamples: int = 0,
) -> dict[str, Any]:
    """Compute the metrics `names` over `rows`, and return the scores by metric.

    With several prompt templates, each score is the mean over templates, and the keys `templates` and
    `spread` are added. `per_task` adds `tasks` and `task_mean`, and `per_category` adds `categories` and
    `category_mean`. `resamples` adds `intervals`, in the shape of the scores.
    """
    templates = _by_template(names, rows)
    summary: dict[str, Any] = _mean(templates.values())
    if len(templates) > 1:
        scored = [name for name in summary if name != ELBO_ERROR]
        spread = {name: _spread([scores[name] for scores in templates.values()]) for name in scored}
        summary = merged(summary, {"templates": templates, "spread": spread})
    if per_task:
        tasks = _by_group(names, rows, task_of)
        summary = merged(summary, {"tasks": tasks, "task_mean": _mean(tasks.values())})
    if per_category:
        categories = _by_group(names, rows, category_of)
        summary = merged(summary, {"categories": categories, "category_mean": _mean(categories.values())})
    if resamples:
        summary = merged(summary, {"intervals": _intervals(names, rows, per_task, per_category, resamples)})
    return summary


def resample_count(value: Any) -> int:
    """Return the number of resamples that a `bootstrap` option asks for, which is 0 for no intervals."""
    if value is None or isinstance(value, bool):
        return RESAMPLES if value else 0
    if not isinstance(value, int) or (value and value < _FEWEST_RESAMPLES):
        raise UserError(
            f"The bootstrap's number of resamples is {shown(value)}, but it must be a whole number, and at "
            f"least {_FEWEST_RESAMPLES} for a 95% interval."
        )
    return value


def by_task(names: Sequence[Metric], rows: Sequence[Row]) -> dict[str, Scores]:
    """Return each task's scores. Rows without a task are grouped under ""."""
    return _by_group(names, rows, lambda example: example.task or "")


def task_of(example: Example) -> str:
    """Return the example's task, or raise `UserError` if it has none."""
    if example.task is None:
        raise UserError(
            f"{example.origin} has no `task`, which --per-task needs. "
            "If another column names it, add --data-option columns.task=NAME."
        )
    return example.task


def category_of(example: Example) -> str:
    """Return the `category` column of the example's row, or raise `UserError` if it is blank."""
    category = lookup(example.row, "category")
    if is_blank(category):
        raise UserError(f"{example.origin} has no `category`, which --per-category needs.")
    return str(category)


def _intervals(
    names: Sequence[Metric], rows: Sequence[Row], per_task: bool, per_category: bool, resamples: int
) -> dict[str, Any]:
    """Bootstrap the scores. Each group is resampled on its own, so a mean over groups is stratified."""

    def resampled(own: Sequence[Row], stream: str) -> dict[str, bootstrap.Resampled]:
        return bootstrap.resample(names, _grouped(own, _template_of), resamples, stream)

    def each(scores: dict[str, bootstrap.Resampled]) -> dict[str, Any]:
        return {name: bootstrap.intervals(own) for name, own in scores.items()}

    templates = resampled(rows, "")
    means = [bootstrap.mean(templates.values())]
    intervals: dict[str, Any] = bootstrap.intervals(means[0])
    if len(templates) > 1:
        intervals["templates"] = each(templates)
    groupings = [("tasks", "task_mean", task_of)] * per_task
    groupings += [("categories", "category_mean", category_of)] * per_category
    for plural, mean, key in groupings:
        groups = {
            name: bootstrap.mean(resampled(group, f"{plural} {name}").values())
            for name, group in _grouped_by_example(rows, key).items()
        }
        means.append(bootstrap.mean(groups.values()))
        intervals |= {plural: each(groups), mean: bootstrap.intervals(means[-1])}
    bootstrap.warn_of_undefined(means)
    return intervals


def _by_group(
    names: Sequence[Metric], rows: Sequence[Row], key: Callable[[Example], str]
) -> dict[str, Scores]:
    groups = _grouped_by_example(rows, key)
    return {name: _mean(_by_template(names, group).values()) for name, group in groups.items()}


def _by_template(names: Sequence[Metric], rows: Sequence[Row]) -> dict[str, Scores]:
    groups = _grouped(rows, _template_of)
    return {
        template: score(names, [answer for answer, _ in group], [example for _, example in group])
        for template, group in groups.items()
    }


def _template_of(answer: Answer, example: Example) -> str:
    return answer.prompt_template or ""


def _grouped_by_example(rows: Sequence[Row], key: Callable[[Example], str]) -> dict[str, list[Row]]:
    return _grouped(rows, lambda answer, example: key(example))


def _grouped(rows: Sequence[Row], key: Callable[[Answer, Example], str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(*row)].append(row)
    return groups


def _mean(each: Collection[Scores]) -> Scores:
    means = {name: fmean(scores[name] for scores in each) for name in next(iter(each))}
    if ELBO_ERROR in means:  # independent errors add in squares
        means[ELBO_ERROR] = math.hypot(*(scores[ELBO_ERROR] for scores in each)) / len(each)
    return means


def _spread(values: list[float]) -> Scores:
    return {"min": min(values), "max": max(values), "std": pstdev(values)}
