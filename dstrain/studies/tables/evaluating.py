"""Evaluate each run of a comparison on the same rows. Scores that a run has kept are not computed again."""

import gc
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from dstrain.config.data import Source
from dstrain.distributed.identity import launched_identity
from dstrain.distributed.launch import run_job
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.evaluation.answers import BY_LIKELIHOOD
from dstrain.evaluation.metrics import METRICS
from dstrain.runs.evaluations import Evaluation, described
from dstrain.studies.runs import Run
from dstrain.studies.scores import OF_ALL_EXPERTS, Score, scores_of
from dstrain.studies.tables.escaping import visible

if TYPE_CHECKING:
    from dstrain.distributed.ranks import Ranks

log = logging.getLogger(__name__)

_IMPLIED = {
    **dict.fromkeys(("tasks", "task_mean"), "per_task"),
    **dict.fromkeys(("categories", "category_mean"), "per_category"),
    **dict.fromkeys((*OF_ALL_EXPERTS, "experts"), "all_experts"),
}
"""The option of `evaluate` that gives the scores whose names begin with each word."""
_ONLY_FOR = {"checkpoint": "run", **dict.fromkeys(("all_experts", "route", "queries", "expert"), "library")}
_IN_LABEL = ("checkpoint", "limit", "templates", "shots", "instructions", "decoding", "expert")


def metric_in(name: str) -> str:
    """Return the metric that a column's name is about, such as `accuracy` for `tasks.NAME.accuracy`."""
    parts = name.lower().removesuffix("_stderr").split(".")
    return next((part for part in reversed(parts) if part in METRICS or part in BY_LIKELIHOOD), parts[-1])


def with_implied_options(names: Sequence[str], options: Mapping[str, Any], runs: list[Run]) -> dict[str, Any]:
    """Add the options that dotted names need, and refuse one that fits none of `runs`."""
    implied = [_IMPLIED.get(name.split(".")[0]) for name in names]
    options = {**options, **dict.fromkeys(filter(None, implied), True)}
    for option in ("checkpoint", "all_experts", "expert"):
        if options.get(option) and all(run.kind != _ONLY_FOR[option] for run in runs):
            flag = option.replace("_", "-")
            raise UserError(f"--{flag} is for a {_ONLY_FOR[option]}, and no finished one is being compared.")
    return options


def overall_names(name: str, options: Mapping[str, Any]) -> list[str]:
    """Return the columns that `name` stands for under the options that the user gave."""
    if "." in name:
        return [name]
    means = ["task_mean."] * bool(options.get("per_task"))
    means += ["category_mean."] * bool(options.get("per_category"))
    experts = [f"{part}." for part in OF_ALL_EXPERTS if options.get("all_experts")]
    return [prefix + name for prefix in (*(means or [""]), *experts)]


def evaluate_each(
    runs: list[Run], evaluate: Callable[..., dict[str, Any]], data: Source, options: Mapping[str, Any]
) -> dict[str, list[Score]]:
    """Call `evaluate(model, **options)` on each run, with the options that fit it. Rank 0 gets the scores."""
    named = {key: value for key, value in options.items() if key in _IN_LABEL and value}
    source = described(data)
    label = Evaluation(step=None, data=source.pop("path"), options=_plain(named) | source, scores={}).label
    models = [[run.name, run.kind] for run in runs]
    if launched_identity():  # a run may have finished between two ranks' looks at it
        models = run_job(Job(f"{__name__}:_from_main", {"value": models}))
    scores = {}
    for number, (name, kind) in enumerate(models, 1):
        log.info(f"Evaluating {number} of {len(models)}: {visible(name)}")
        own = {key: value for key, value in options.items() if _ONLY_FOR.get(key, kind) == kind}
        scores[name] = scores_of(evaluate(name, **own), label, {})
        gc.collect()  # so that two models are never in memory together
    return scores


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(values, default=lambda settings: settings.model_dump(exclude_defaults=True)))


def _from_main(ranks: "Ranks", value: Any) -> Any:
    return json.loads(ranks.post_to_all(json.dumps(value if ranks.is_main else None))[0])
