"""A report's tables and curves of the scores that runs and libraries keep."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dstrain.evaluation.direction import lower_is_better
from dstrain.runs.evaluations import Evaluation, read_evaluations
from dstrain.studies.labels import canonical
from dstrain.studies.pages.cells import Cell, Table, column, mean_cell, number, shaded, side_by_side, span
from dstrain.studies.pages.charts import Line, LineOf, over_seeds
from dstrain.studies.pages.series import Series
from dstrain.studies.runs import Run
from dstrain.studies.scores import DETAILS

Key = tuple[str, ...]
"""The keys that lead to a number in what `evaluate` printed."""

_PARTS = {"tasks": "task", "categories": "category", "templates": "template"}
_MOST_COLUMNS = 8
"""A table of more scores than this, and than it has rows, is turned so that it is long and not wide."""


class _Score(NamedTuple):
    step: int | None
    value: float
    interval: Sequence[float] | None
    error: float | None


@dataclass
class Scored:
    """All the scores on one data set with one set of options."""

    title: str
    scores: dict[Key, dict[str, list[_Score]]] = field(default_factory=dict)
    """By the run's name, in the order of the steps."""
    versions: dict[str, list[str]] = field(default_factory=dict)
    """The digests that each task of lm-eval has had. All but the first get a number after their name."""

    def add(self, run: Run, evaluation: Evaluation) -> None:
        names = {}
        for task, digest in evaluation.tasks.items():
            self.versions[task] = seen = list(dict.fromkeys([*self.versions.get(task, ()), digest]))
            names[task] = task if digest == seen[0] else f"{task} #{seen.index(digest) + 1}"
        for key, score in _numbers(evaluation.scores, evaluation.scores.get("intervals"), evaluation.step):
            named = names.get(key[0], key[0]), *key[1:]
            self.scores.setdefault(named, {}).setdefault(run.name, []).append(score)

    def tables(self, series: Sequence[Series], has_one_loss: bool) -> list[Table]:
        """Return the tables of each series' latest scores: overall, by seed, and by task and the like."""
        overall = {".".join(key): key for key in self._overall()}
        ranked = {key[-1] for key in self.scores if has_one_loss or not lower_is_better(key[-1])}
        tables = [Table("Scores", self._rows(series, overall, ranked))]
        if any(len(own.runs) > 1 for own in series):
            seeds = [Series(run.name, [run]) for own in series for run in own.runs]
            tables.append(Table("Each seed", self._rows(seeds, overall, set()), is_open=False))
        for (part, metric), keys in self._parts().items():
            tables.append(
                Table(f"{metric} by {_PARTS[part]}", self._rows(series, keys, ranked), is_open=False)
            )
        return [table for table in tables if table.rows]

    def lines(self) -> dict[str, LineOf]:
        """Return, by title, how to get a series' curve of each score that a run has at several steps."""
        return {
            ".".join(key): partial(self._line, key)
            for key in self._overall()
            if any(len(scores) > 1 for scores in self.scores[key].values())
        }

    def expert_tables(self, libraries: Series) -> list[Table]:
        """Return each metric's table of every expert on every task, which `--all-experts` keeps."""
        names = {run.name for run in libraries.counted}
        keys = [key[1:] for key, own in self.scores.items() if key[0] == "experts" and names & own.keys()]
        if not (keys := [key for key in keys if len(key) == 3]):
            return []
        experts, tasks, metrics = (list(dict.fromkeys(each)) for each in zip(*keys, strict=True))

        def scores(task: str, metric: str) -> list[Cell]:
            cells = [
                replace(
                    _cell(self._latest(libraries, ("experts", expert, task, metric))),
                    is_marked=bool(self._latest(libraries, ("routes", task, expert))),
                )
                for expert in experts
            ]
            return column(task or "(no task)", shaded(cells, metric))

        return [
            Table(
                f"Each expert's {metric} on each task of {self.title}",
                side_by_side([column("Expert", experts), *(scores(task, metric) for task in tasks)]),
                is_open=metric == metrics[0],
                note="A frame marks an expert that retrieval chose for the task.",
                is_matrix=True,
            )
            for metric in metrics
        ]

    def _overall(self) -> list[Key]:
        return [key for key in self.scores if key[0] not in DETAILS]

    def _parts(self) -> dict[tuple[str, str], dict[str, Key]]:
        parts: dict[tuple[str, str], dict[str, Key]] = defaultdict(dict)
        for key in self.scores:
            if key[0] in _PARTS and len(key) == 3:
                parts[key[0], key[2]][key[1]] = key
        return parts

    def _latest(self, series: Series, key: Key) -> list[_Score]:
        by_run = self.scores.get(key, {})
        return [by_run[run.name][-1] for run in series.counted if run.name in by_run]

    def _rows(
        self, series: Sequence[Series], keys: Mapping[str, Key], ranked: set[str]
    ) -> list[tuple[Cell, ...]]:
        """Give a series a row for each set of steps and seeds that its latest scores come from."""
        rows: dict[tuple[int, str, int], dict[Key, Cell]] = defaultdict(dict)
        for place, own in enumerate(series):
            for key in keys.values():
                if scores := self._latest(own, key):
                    rows[place, span(score.step for score in scores), len(scores)][key] = _cell(scores)
        has_seeds = any(len(own.runs) > 1 for own in series)
        columns = [
            column("Run", (series[place].name for place, _, _ in rows)),
            column("Step", (steps for _, steps, _ in rows)),
            column("Seeds", (str(count) if has_seeds else "" for _, _, count in rows)),
        ]
        for heading, key in keys.items():
            cells = [row.get(key, Cell()) for row in rows.values()]
            columns.append(column(heading, shaded(cells, key[-1]) if key[-1] in ranked else cells))
        table = side_by_side(columns)
        return list(zip(*table, strict=True)) if len(keys) > max(len(rows), _MOST_COLUMNS) else table

    def _line(self, key: Key, series: Series) -> Line | None:
        each = [
            [score for score in self.scores[key][run.name] if math.isfinite(score.value)]
            for run in series.runs
            if run.name in self.scores[key] and run.kind == "run"
        ]
        if len(each) != 1 or not each[0]:
            return over_seeds([(score.step or 0, score.value) for score in own] for own in each)
        points = [(score.step, score.value, *(score.interval or [score.value] * 2)) for score in each[0]]
        return Line(*np.array(points, dtype=float).T)


def read_scores(runs: Sequence[Run]) -> list[Scored]:
    """Read the runs' evaluations. Those on other rows stay apart, even where their files have one name."""
    found: dict[str, Scored] = {}
    namesakes: Counter[str] = Counter()
    for run in runs:
        for kept in sorted(read_evaluations(run.folder), key=lambda kept: kept.step or 0):
            if (subject := canonical([kept.rows or kept.data, kept.options])) not in found:
                namesakes[kept.label] += 1
                count = namesakes[kept.label]
                found[subject] = Scored(kept.label if count == 1 else f"{kept.label} #{count}")
            found[subject].add(run, kept)
    return list(found.values())


def _numbers(scores: Mapping[str, Any], intervals: Any, step: int | None) -> Iterator[tuple[Key, _Score]]:
    """Yield each number of nested `scores`, with its interval from `intervals`, which has their shape."""
    # lm-eval puts a filter after a comma, as in `exact_match_stderr,strict-match`.
    errors = {name: "{}_stderr{}{}".format(*name.partition(",")) for name in scores}
    for name, value in scores.items():
        interval = intervals.get(name) if isinstance(intervals, dict) else None
        if isinstance(value, dict):
            if value is not intervals:
                yield from (((name, *key), score) for key, score in _numbers(value, interval, step))
        elif (value is None or type(value) in (int, float)) and name not in errors.values():
            error = scores.get(errors[name])
            error = error if isinstance(error, float) else None
            yield (name,), _Score(step, math.nan if value is None else value, interval, error)


def _cell(scores: Sequence[_Score]) -> Cell:
    """Return the mean over seeds, or one run's score with the uncertainty that was kept for it."""
    cell = mean_cell(score.value for score in scores)
    if len(scores) != 1:
        return cell
    if interval := scores[0].interval:
        return replace(cell, note=f"[{', '.join(map(number, interval))}]")
    return replace(cell, note=f"(s.e. {number(scores[0].error, 2)})") if scores[0].error else cell
