"""The result of `dstrain.compare`: a row for each group of runs, and the statistics of each score."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from dstrain.studies.groups import Group, Grouping
from dstrain.studies.labels import listed
from dstrain.studies.scores import Score
from dstrain.studies.statistics import Estimate, difference, estimate
from dstrain.studies.tables.columns import Column, scores_to_test_against
from dstrain.studies.tables.formats import render


@dataclass(frozen=True)
class Comparison:
    """A table of runs. `print` shows it as text, and a notebook as a table."""

    keys: list[str]
    """The settings that tell the rows apart."""
    columns: list[str]
    """The names of the scores."""
    rows: list[dict[str, Any]]
    """Each group's settings, runs, seeds and scores, as in [the JSON](compare.md#json)."""
    baseline: str
    """The `label` of the row that the others are tested against."""
    left_out: dict[str, str]
    """The reason for each run, by name, that is in no row."""
    notes: list[str]
    """What a reader must know about the table, as sentences."""

    def render(self, format: str = "text") -> str:
        """Write the table out.

        Args:
            format: `text`, `json`, `csv`, `markdown` or `latex`.

        Returns:
            The text, which ends with a line break.

        Example:
            >>> dstrain.compare("runs/de-en", metrics=["train_loss"]).render("csv")[:18]
            'runs,n,train_loss,'
        """
        return render(asdict(self), format)

    def __str__(self) -> str:
        return self.render().rstrip("\n")

    def _repr_markdown_(self) -> str:
        return self.render("markdown")


def compared(grouping: Grouping, columns: list[Column], baseline: Group, notes: list[str]) -> Comparison:
    """Compute each group's means, and its differences from `baseline`. `notes` are those on the columns."""
    shown = [*grouping.keys, *grouping.also_differing]
    rows = [
        {
            "label": group.label,
            "name": group.name,
            "labels": group.labels,
            "settings": {key: group.settings[key] for key in shown if key in group.settings},
            "n": len(group.runs),
            "runs": [run.name for run in group.runs],
            "seeds": [run.seed for run in group.runs],
            "is_baseline": group is baseline,
            "scores": {c.name: cell for c in columns if (cell := _cell(c, columns, group, baseline))},
        }
        for group in grouping.groups
    ]
    if grouping.also_differing:
        notes = [*notes, f"These settings differ between the rows too: {listed(grouping.also_differing, 8)}."]
    notes = [*notes, *grouping.notes, *_not_finite(columns), *left_out_notes(grouping.left_out)]
    names = [column.name for column in columns]
    return Comparison(grouping.keys, names, rows, baseline.label, grouping.left_out, notes)


def left_out_notes(left_out: Mapping[str, str]) -> list[str]:
    """Say which runs were left out, in a sentence for each reason."""
    by_reason = defaultdict(list)
    for name, reason in left_out.items():
        by_reason[reason].append(name)
    return [f"Left out ({reason}): {listed(names)}." for reason, names in by_reason.items()]


def _cell(column: Column, columns: list[Column], group: Group, baseline: Group) -> dict[str, Any] | None:
    scores = column.scores
    if not (own := _by_seed(scores, group)):
        return None
    others = _by_seed(scores_to_test_against(column, columns), baseline)
    each = [own.get(run.seed, math.nan) for run in group.runs]
    tested = None if group is baseline else difference(own, others)
    bootstraps = [scores[run.name].bootstrap if run.name in scores else None for run in group.runs]
    return _as_json(estimate(each)) | {
        "values": [value if math.isfinite(value) else None for value in each],
        "bootstrap": bootstraps if any(bootstraps) else None,
        "difference": tested and _as_json(tested) | {"p": tested.p, "test": tested.test},
    }


def _by_seed(scores: Mapping[str, Score], group: Group) -> dict[int | None, float]:
    return {run.seed: scores[run.name].value for run in group.runs if run.name in scores}


def _as_json(found: Estimate | None) -> dict[str, Any]:
    if found is None:
        return {"n": 0, "mean": None, "interval": None}
    interval = [found.mean - found.margin, found.mean + found.margin] if found.margin else None
    return {"n": found.n, "mean": found.mean, "interval": interval}


def _not_finite(columns: list[Column]) -> list[str]:
    runs = dict.fromkeys(run for c in columns for run, s in c.scores.items() if not math.isfinite(s.value))
    return [f"Scores that are not finite are in no mean. They are in {listed([*runs])}."] if runs else []
