"""The course of `evaluate`: take a model or each checkpoint of a run, and reuse or keep its scores."""

import gc
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from dstrain.errors import DstrainError
from dstrain.evaluation.functions import MetricFunction
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.inference.function_scores import with_function_scores
from dstrain.inference.kept_scores import ScoreKeeper, keep
from dstrain.inference.replicas import Inference, Loaded, Replicas
from dstrain.inference.run_loading import from_main
from dstrain.inference.scoring import ByTemplate, all_examples, check_method, score_model
from dstrain.runs.checkpoint_choice import DamagedCheckpoint, MissingCheckpoint, kept_steps, run_of
from dstrain.runs.evaluations import Evaluation
from dstrain.storage.atomic import check_writable

log = logging.getLogger(__name__)


def evaluate_rows(replicas: Replicas, values: dict[str, Any]) -> dict[str, Any]:
    """Run `dstrain.evaluate` on this rank, with `values` as `EvaluationSettings`.

    Rank 0 gets the `evaluations`, one for each checkpoint, and by step why any others were `skipped`.
    """
    settings, inference = EvaluationSettings.parse(values), replicas.inference
    by_template = settings.examples_by_template()
    keeper = ScoreKeeper(replicas.model, settings, inference, all_examples(by_template))
    settings.check(keeper.examples)
    if settings.output and replicas.is_main:
        check_writable(settings.output)
    replicas = replace(replicas, check=partial(check_method, settings.metrics, inference.decoding))
    is_many = settings.all_experts or inference.checkpoint == "all"
    answers = math.inf if is_many else len(keeper.examples)
    with replicas.resuming(settings.output, values, answers) as resuming:
        if inference.checkpoint == "all":
            evaluations, skipped = _evaluate_checkpoints(resuming, keeper, by_template)
        else:
            kept = from_main(replicas.ranks, lambda: _as_json(keeper.reusable(inference.checkpoint)))
            evaluations, skipped = [kept or _evaluate_and_keep(resuming, keeper, settings, by_template)], {}
    return {"evaluations": evaluations, "skipped": skipped} if replicas.is_main else {}


def reused_result(model: str, inference: Inference, settings: EvaluationSettings) -> dict[str, Any] | None:
    """Return what `evaluate_rows` would, if kept scores give all of it, so that no rank need start."""
    keeper = ScoreKeeper(model, settings, inference, all_examples(settings.examples_by_template()))
    try:
        choices = kept_steps(run_of(model)) if inference.checkpoint == "all" else [inference.checkpoint]
        evaluations = [_as_json(keeper.reusable(choice)) for choice in choices]
    except MissingCheckpoint:  # the ranks know whether that is an error
        return None
    return {"evaluations": evaluations, "skipped": {}} if all(evaluations) else None


def final_scores(
    result: dict[str, Any],
    model: str | Loaded,
    inference: Inference,
    settings: EvaluationSettings,
    functions: Sequence[MetricFunction],
) -> dict[str, Any]:
    """Make rank 0's result into that of `dstrain.evaluate`, in the process that has the functions."""
    by_step = {}
    for evaluation in map(Evaluation.model_validate, result["evaluations"]):
        if functions:
            evaluation.scores = with_function_scores(evaluation.scores, functions, settings)
            evaluation.asked["functions"] = [function.name for function in functions]
            keep(model, evaluation)
        by_step[str(evaluation.step)] = evaluation.scores
    if inference.checkpoint != "all":
        return by_step.popitem()[1]
    return {"checkpoints": by_step} | ({"skipped": result["skipped"]} if result["skipped"] else {})


def _evaluate_checkpoints(
    replicas: Replicas, keeper: ScoreKeeper, by_template: ByTemplate
) -> tuple[list[Any], dict[str, str]]:
    """Evaluate the checkpoints that a run has now, from the oldest, which a running job prunes first."""
    folder = run_of(replicas.model)
    steps = from_main(replicas.ranks, lambda: kept_steps(folder))
    evaluations, skipped = [], {}
    for number, step in enumerate(steps, 1):
        log.info(f"Checkpoint {number} of {len(steps)}: step {step}")
        try:
            evaluations.append(_evaluate_checkpoint(replicas, keeper, by_template, step))
        except (MissingCheckpoint, DamagedCheckpoint) as error:
            is_gone = isinstance(error, MissingCheckpoint)
            skipped[str(step)] = "The run has deleted it meanwhile." if is_gone else str(error)
            log.warning(f"Step {step} is left out. {skipped[str(step)]}")
        gc.collect()  # so that two models are never in memory together
    if not evaluations:
        raise DstrainError(f"No checkpoint of {folder.path} could be read. {skipped[str(steps[-1])]}")
    return evaluations, skipped


def _evaluate_checkpoint(replicas: Replicas, keeper: ScoreKeeper, by_template: ByTemplate, step: int) -> Any:
    """Evaluate one checkpoint among several, unless its scores were kept or a killed command has them."""
    saved, output = replicas.saved, keeper.settings.output
    assert saved
    output = output and output.with_stem(f"{output.stem}.step-{step}")

    @cache
    def finished() -> Any:
        if kept := keeper.reusable(step):
            return _as_json(kept)
        return saved.get_scores(keeper.on_disk(step).file_name) if not output or output.exists() else None

    if from_main(replicas.ranks, lambda: bool(finished())):  # the scores may be too large for the store
        return finished() if replicas.is_main else None
    own = replace(replicas, inference=replicas.inference.model_copy(update={"checkpoint": step}))
    settings = keeper.settings.model_copy(update={"output": output})
    if evaluation := _evaluate_and_keep(own, keeper, settings, by_template):
        saved.add_scores(Evaluation.model_validate(evaluation).file_name, evaluation)
    return evaluation


def _evaluate_and_keep(
    replicas: Replicas, keeper: ScoreKeeper, settings: EvaluationSettings, by_template: ByTemplate
) -> dict[str, Any] | None:
    loaded = replicas.loaded
    evaluation = keeper.as_loaded(loaded) if replicas.is_main else None
    scores = score_model(replicas, settings, by_template)
    if evaluation:
        evaluation.scores = scores
        if not settings.has_functions:  # or the caller keeps them, with the functions' scores
            keep(replicas.model, evaluation)
    return _as_json(evaluation)


def _as_json(evaluation: Evaluation | None) -> dict[str, Any] | None:
    return dict(evaluation) if evaluation else None
