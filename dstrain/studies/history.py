"""Read the metrics, validations and starts that a run folder has logged."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.errors import UserError
from dstrain.runs.folder import open_run
from dstrain.runs.jsonl import read_jsonl


@dataclass(frozen=True)
class History:
    """All that one run has logged."""

    name: str
    config: str
    """The run's config, as YAML text."""
    steps: list[dict[str, Any]]
    """The metrics of each training step."""
    validations: list[dict[str, Any]]
    """The scores and generated samples of each validation."""
    starts: list[dict[str, Any]]
    """A record of each time that the run was started or resumed."""

    @property
    def resumes(self) -> list[dict[str, Any]]:
        """The starts that continued from a checkpoint."""
        return [start for start in self.starts if start["step"]]

    @property
    def tokens(self) -> int:
        """The number of tokens trained on."""
        return sum(line["tokens"] for line in self.steps)

    @property
    def seconds(self) -> float:
        """The time spent in training steps, without start-up, validation or saving."""
        return sum(line["tokens"] / line["tokens_per_s"] for line in self.steps)

    @property
    def scores(self) -> list[str]:
        """The names of the validation metrics."""
        names = dict.fromkeys(name for line in self.validations for name in line)
        return [name for name in names if name not in ("step", "samples")]

    def curve(self, metric: str) -> list[tuple[int, float]]:
        """Return a training or validation metric as (step, value) pairs."""
        lines = self.validations if metric in self.scores else self.steps
        return [(line["step"], line[metric]) for line in lines if line.get(metric) is not None]


def read_histories(runs: Sequence[str | Path]) -> list[History]:
    """Read the run folders `runs`. Each history is named by its path below the folder that all share."""
    if not runs:
        raise UserError("Name the runs to report on.")
    folders = {folder.path.resolve(): folder for folder in map(open_run, runs)}
    shared = os.path.commonpath([path.parent for path in folders])
    histories = []
    for path, folder in folders.items():
        if not folder.config.exists():
            raise UserError(f"{folder.path} has not begun to train, so there is nothing to report yet.")
        journals = map(read_jsonl, (folder.metrics, folder.samples, folder.starts))
        histories.append(History(str(path.relative_to(shared)), folder.config.read_text("utf-8"), *journals))
    return histories
