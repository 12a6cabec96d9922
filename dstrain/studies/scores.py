"""Read a run's scores, each with the conditions under which it can be compared with another run's."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from dstrain.config.schema import PROBES
from dstrain.evaluation.metrics import METRICS
from dstrain.experts.library import Library
from dstrain.runs.evaluations import read_evaluations
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import last_record, records
from dstrain.studies.groups import FOLLOWS, Group, section
from dstrain.studies.labels import canonical
from dstrain.studies.runs import Run

TRAIN_LOSS = "train_loss"
LOGS = ""
"""The `source` of what a run logged while it trained."""
DETAILS = ("tasks", "categories", "templates", "spread", "experts", "routes", "truncated")
"""The parts of an evaluation's scores that are not overall scores."""
OF_ALL_EXPERTS = ("retrieved", "best_single", "oracle")
"""The means over tasks that only a library has."""

_OBJECTIVE = (
    *("method.name", "method.prompt_weight", "method.kl_weight", "method.weighting", "method.timesteps"),
    *("method.block_size", "method.canvas", "method.label_smoothing", "method.length_weight"),
    "method.source_masking",
)
"""The keys of the built-in methods that define their losses."""
_BY_GENERATION = {f"valid_{name}" for name in METRICS}


class Score(NamedTuple):
    """One number of one run."""

    metric: str
    """The dotted path of a nested score, such as `task_mean.accuracy`."""
    value: float
    source: str = LOGS
    """The label of an evaluation."""
    conditions: Mapping[str, Any] = {}
    """What two scores of the same metric and source must agree in, to be compared."""
    bootstrap: list[float] | None = None
    """The 95% interval over the rows, if the evaluation has one."""


def scores_of(printed: Mapping[str, Any], source: str, conditions: Mapping[str, Any]) -> list[Score]:
    """Return each number in what `evaluate` or `lm-eval` printed."""
    intervals = {name: own for name, own in _leaves(printed.get("intervals", {})) if own and None not in own}
    numbers = _numbers({key: value for key, value in printed.items() if key != "intervals"})
    return [Score(name, value, source, conditions, intervals.get(name)) for name, value in numbers.items()]


class KeptScores:
    """Reads what the runs of `groups` have logged and kept, without loading a model."""

    def __init__(self, groups: list[Group]) -> None:
        self._settings = {run.name: group.settings for group in groups for run in group.runs}
        self._first_paths: dict[str, Any] = {}
        self._fingerprints: dict[str, list[Any]] = {}
        self._runs = [run for group in groups for run in group.runs]
        for run in self._runs:
            for key in ("data.train", "data.valid"):
                seen = self._fingerprints.setdefault(self._cause(run, key), [])
                if key in run.effects and run.effects[key] not in seen:
                    seen.append(run.effects[key])
            if fingerprint := run.effects.get("data.valid"):
                self._first_paths.setdefault(fingerprint, run.settings["data.valid"])

    def read(self) -> dict[str, list[Score]]:
        """Return each run's scores at its `step`, by its name. A library's logs give its experts' means."""
        return {run.name: self._of(run) for run in self._runs}

    def _of(self, run: Run) -> list[Score]:
        folders = [RunFolder(run.folder)]
        if run.kind == "library":
            folders = [Library(run.folder).run(name) for name in sorted(run.experts)]
        scores = [
            Score(metric, value, LOGS, self.conditions(run, metric))
            for metric, value in _means([_logged(folder, run.step) for folder in folders]).items()
        ]
        for kept in read_evaluations(run.folder):
            if kept.step == run.step:
                conditions = {"rows": kept.rows or kept.data, "options": kept.options}
                for score in scores_of(kept.scores, kept.label, conditions):
                    digest = kept.tasks.get(score.metric.rpartition(".")[0])
                    own = {"the task's rows or settings": digest} if digest else {}
                    scores.append(score._replace(conditions=conditions | own))
        return scores

    def conditions(self, run: Run, metric: str) -> dict[str, Any]:
        """Return what a logged score depends on besides the weights."""
        settings = self._settings[run.name]
        key = "data.valid" if metric.startswith("valid_") else "data.train"
        seen = self._fingerprints[self._cause(run, key)] or [""]
        fingerprint = run.effects.get(key, seen[0])  # its checkpoints may have been deleted
        conditions = _validation_settings(run.settings, metric)
        conditions |= {"kind": run.kind, "data version": seen.index(fingerprint)}
        if key == "data.valid":
            conditions[key] = self._first_paths.get(fingerprint, run.settings.get(key))
        if from_train := key == "data.train" or settings.get("data.valid_fraction"):
            conditions |= section(settings, "data.train", "data.valid_fraction", "data.seed")
        if any(word in metric for word in ("loss", "nll", "elbo")):
            has_own_rows = from_train and settings.get("data.seed") == FOLLOWS
            conditions["tokens"] = section(settings, "data", "model.name") if has_own_rows else fingerprint
        if "loss" in metric and metric not in PROBES:
            is_plug_in = ":" in settings.get("method.name", "")
            conditions |= section(settings, *(["method"] if is_plug_in else _OBJECTIVE))
        return conditions

    def _cause(self, run: Run, key: str) -> str:
        """Name all that decides the fingerprint of the run's training or validation data."""
        settings = section(self._settings[run.name], "kind", "data", "method", "model", "experts")
        seed = run.seed if settings.get("data.seed") == FOLLOWS else None
        return canonical([key, settings, seed, section(run.settings, key, "validation.max_examples")])


def _validation_settings(settings: dict[str, Any], metric: str) -> dict[str, Any]:
    """Return the settings that decide on how many rows, and how exactly, a logged score is measured."""
    if metric in PROBES:
        return section(settings, "validation.probes", *["validation.samples"] * (metric == "train_bleu"))
    if not metric.startswith("valid_"):
        return {}
    conditions = section(settings, "validation.max_examples")
    if metric in _BY_GENERATION:
        unset = "all" if settings.get("checkpoint.best_metric") in _BY_GENERATION else None
        count = settings.get("validation.generations") or unset or settings["validation.samples"]
        conditions["the number of generations"] = count
    elif "loss" not in metric:
        conditions |= section(settings, "validation.draws")
    return conditions


def _logged(folder: RunFolder, step: int | None) -> dict[str, float]:
    """Return the validation scores and the training loss of `step`, or of the last one."""
    validation, line = _numbers(_line(folder.samples, step)), _numbers(_line(folder.metrics, step))
    validation.pop("step", None)
    return validation | ({TRAIN_LOSS: line["loss"]} if "loss" in line else {})


def _line(path: Path, step: int | None) -> dict[str, Any]:
    last = last_record(path)
    if step in (None, last.get("step")):
        return last
    return next((line for line in records(path) if line["step"] == step), {})


def _means(each: list[dict[str, float]]) -> dict[str, float]:
    """Average the scores that all of a library's experts have."""
    shared = {name: [scores[name] for scores in each] for name in each[0] if all(name in s for s in each)}
    return {name: fmean(values) for name, values in shared.items()}


def _numbers(scores: Mapping[str, Any]) -> dict[str, float]:
    """Pick the numbers, by their dotted paths. JSON has null for one that was not finite."""
    return {
        name: math.nan if value is None else value
        for name, value in _leaves(scores)
        if value is None or (isinstance(value, int | float) and not isinstance(value, bool))
    }


def _leaves(scores: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in scores.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
