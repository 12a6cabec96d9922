"""Choose the columns of a comparison, and keep apart the scores that were measured differently."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrain.errors import UserError, did_you_mean
from dstrain.studies.labels import canonical, listed
from dstrain.studies.scores import DETAILS, LOGS, OF_ALL_EXPERTS, TRAIN_LOSS, Score


@dataclass
class Column:
    """The scores of one metric that can be compared with each other."""

    name: str
    metric: str
    source: str
    conditions: Mapping[str, Any]
    scores: dict[str, Score] = field(default_factory=dict)
    """By the run's name."""


def choose_columns(
    scores: Mapping[str, Sequence[Score]], patterns: Sequence[str], *, exact: bool = False
) -> tuple[list[Column], list[str]]:
    """Return the columns that `patterns` name, or the usual ones, and notes on them.

    Args:
        scores: Each run's scores, by its name.
        patterns: Dotted names, which may have `*`, and plain ones, for the overall scores with that part.
        exact: A plain name stands only for the score of just that name.
    """
    found: dict[str, Column] = {}
    for run, own in scores.items():
        for score in own:
            kind = score.metric, score.source, score.conditions
            found.setdefault(canonical(kind), Column(score.metric, *kind)).scores[run] = score
    if not (columns := list(found.values())):
        raise UserError("These runs have kept no scores. To evaluate them, pass --data.")
    if patterns:
        chosen = (column for pattern in patterns for column in _matching(columns, pattern, exact))
        columns = list({id(column): column for column in chosen}.values())
    else:
        all_validated = all(any(s.metric.startswith("valid_") for s in own) for own in scores.values())
        columns = [c for c in columns if _is_overall(c) and not (all_validated and c.metric == TRAIN_LOSS)]
        kinds = [(column.source, column.metric) for column in columns]
        columns.sort(key=lambda column: (column.source != LOGS, kinds.index((column.source, column.metric))))
    notes = _name_apart(columns)
    if cut := [run for run, own in scores.items() if any(s.metric.startswith("truncated.") for s in own)]:
        notes.append(f"Some rows were too long, and were cut, in evaluations of {listed(cut)}.")
    return columns, notes


def scores_to_test_against(column: Column, columns: list[Column]) -> dict[str, Score]:
    """Return the column's scores. Beside a library's oracle, a single model's is its mean over tasks."""
    part, _, metric = column.metric.partition(".")
    if part not in OF_ALL_EXPERTS:
        return column.scores
    wanted = f"task_mean.{metric}", column.source, column.conditions
    means = (other.scores for other in columns if (other.metric, other.source, other.conditions) == wanted)
    return next(means, {}) | column.scores


def _is_overall(column: Column) -> bool:
    return column.metric.split(".")[0] not in DETAILS and "stderr" not in column.metric


def _matching(columns: list[Column], pattern: str, exact: bool) -> list[Column]:
    whole = re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
    plain = set() if exact else {pattern.lower(), f"valid_{pattern.lower()}"}
    matches = [
        column
        for column in columns
        if whole.fullmatch(column.metric)
        or (_is_overall(column) and plain & {*re.split("[.,]", column.metric.lower())})
    ]
    if not matches:
        names = {column.metric for column in columns}
        hint = did_you_mean(pattern, names)
        hint = hint if len(hint) < 200 else f"There are {listed(sorted(names), 12)}."
        advice = "" if exact else " To evaluate the runs, pass --data."
        raise UserError(f"No run has the score '{pattern}'. {hint}{advice}")
    return matches


def _name_apart(columns: list[Column]) -> list[str]:
    """Add to the columns' names what tells them apart, and return notes that explain the names."""
    sources, notes = {column.source for column in columns} - {LOGS}, []
    if len(sources) == 1:
        notes.append(f"Evaluated on {min(sources)}.")
    namesakes = defaultdict(list)
    for column in columns:
        if column.source != LOGS and len(sources) > 1:
            column.name += f" on {column.source}"
        namesakes[column.name].append(column)
    causes = defaultdict(list)
    for name, same in namesakes.items():
        if len(same) > 1:
            causes[_differences(same)].append(name)
            for number, column in enumerate(same, 1):
                column.name += f" #{number}"
    return notes + [
        f"The numbered columns of {listed(names)} are not comparable. They differ in: {cause}."
        for cause, names in causes.items()
    ]


def _differences(columns: list[Column]) -> str:
    each = [{"source": column.source, **column.conditions} for column in columns]
    keys = dict.fromkeys(key for conditions in each for key in conditions)
    return listed([key for key in keys if len({canonical(own[key]) for own in each if key in own}) > 1])
