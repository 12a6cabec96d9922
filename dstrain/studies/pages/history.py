"""Read the metrics, validations and starts that a run folder has logged."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import last_record, read_jsonl, records

MOST_POINTS = 500


@dataclass
class Curve:
    """One metric's values, summed over equal intervals of steps, so that a long run takes no more memory."""

    last: float = 0.0
    sums: dict[int, list[float]] = field(default_factory=dict)
    """For each interval: the number of values, the sum of their steps, and their sum."""

    def add(self, interval: int, step: int, value: float) -> None:
        sums = self.sums.get(interval) or self.sums.setdefault(interval, [0, 0, 0])
        sums[0] += 1
        sums[1] += step
        sums[2] += value
        self.last = value

    @property
    def count(self) -> int:
        return int(sum(count for count, _, _ in self.sums.values()))

    @property
    def total(self) -> float:
        return sum(total for _, _, total in self.sums.values())


@dataclass(frozen=True)
class History:
    """What one run has logged."""

    name: str
    config: str
    """The run's config, as YAML text."""
    curves: dict[str, Curve]
    """Each training metric and validation score, by name."""
    steps: int
    """The number of steps logged."""
    tokens: int
    """The number of tokens trained on."""
    seconds: float
    """The time spent in training steps, without start-up, validation or saving."""
    validations: list[dict[str, Any]]
    """The scores and generated samples of each validation."""
    starts: list[dict[str, Any]]
    """A record of each time that the run was started or resumed."""

    @property
    def resumes(self) -> list[dict[str, Any]]:
        """The starts that continued from a checkpoint."""
        return [start for start in self.starts if start["step"]]

    @property
    def scores(self) -> list[str]:
        """The names of the validation metrics."""
        names = dict.fromkeys(name for line in self.validations for name in line)
        return [name for name in names if name not in ("step", "samples")]

    def curve(self, metric: str) -> list[tuple[float, float]]:
        """Return a training or validation metric as (step, value) pairs, each the mean of an interval."""
        sums = self.curves.get(metric, Curve()).sums
        return [(steps / count, total / count) for count, steps, total in sums.values()]

    def last(self, metric: str) -> float | None:
        """Return a metric's latest value, or None if it was never logged."""
        return self.curves[metric].last if metric in self.curves else None


def read_history(name: str, folder: RunFolder, points: int = MOST_POINTS) -> History:
    """Read the logs of a run that has begun, with at most `points` points in a curve."""
    validations, last_step = read_jsonl(folder.samples), last_record(folder.metrics).get("step", 1)
    lines = map(_with_seconds, records(folder.metrics))
    curves = _curves(lines, last_step, points) | _curves(validations, last_step, points)
    tokens, seconds = curves.get("tokens", Curve()), curves.pop("seconds in step", Curve())
    config, starts = folder.config.read_text("utf-8"), read_jsonl(folder.starts)
    return History(name, config, curves, tokens.count, int(tokens.total), seconds.total, validations, starts)


def _with_seconds(line: dict[str, Any]) -> dict[str, Any]:
    if line.get("tokens") and line.get("tokens_per_s"):
        line["seconds in step"] = line["tokens"] / line["tokens_per_s"]
    return line


def _curves(lines: Iterable[dict[str, Any]], last_step: int, points: int) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(Curve)
    for line in lines:
        step = line["step"]
        interval = (step - 1) * points // max(last_step, 1)
        for name, value in line.items():
            if name != "step" and isinstance(value, (float, int)):
                curves[name].add(interval, step, value)
            elif value is None:  # as a log spells what is not finite
                curves[name].last = math.nan
    return dict(curves)
