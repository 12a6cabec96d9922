"""Run a model on a test set, on one rank or several, and score its answers."""

import gc
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from dstrain.data.example import Example
from dstrain.errors import DstrainError
from dstrain.evaluation.answers import Row
from dstrain.evaluation.functions import MetricFunction
from dstrain.evaluation.saved_answers import digest
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import by_task
from dstrain.evaluation.truncation import count_truncated, warn_of_truncation
from dstrain.experts.oracle import compare
from dstrain.inference.checkpoints import DamagedCheckpoint, MissingCheckpoint, kept_steps, run_of
from dstrain.inference.function_scores import texts_for_functions, with_function_scores
from dstrain.inference.kept_scores import ScoreKeeper, keep
from dstrain.inference.model import as_diffusion
from dstrain.inference.predictions import write_rows
from dstrain.inference.replicas import Inference, Loaded, Replicas
from dstrain.inference.run_loading import from_main
from dstrain.methods.base import Method
from dstrain.runs.evaluations import Evaluation
from dstrain.storage.atomic import check_writable

log = logging.getLogger(__name__)

ByTemplate = Mapping[str | None, list[Example]]


def evaluate_rows(replicas: Replicas, values: dict[str, Any]) -> dict[str, Any]:
    """Run `dstrain.evaluate` on this rank, with `values` as `EvaluationSettings`.

    Rank 0 gets the `evaluations`, one for each checkpoint, and by step why any others were `skipped`.
    """
    settings, inference = EvaluationSettings.parse(values), replicas.inference
    by_template = settings.examples_by_template()
    keeper = ScoreKeeper(replicas.model, settings, inference, _all_of(by_template))
    settings.check(keeper.examples)
    if settings.output and replicas.is_main:
        check_writable(settings.output)
    replicas = replace(replicas, check=partial(_check_method, settings.metrics, inference.decoding))
    is_many = settings.all_experts or inference.checkpoint == "all"
    with replicas.resuming(
        settings.output, values, math.inf if is_many else len(keeper.examples)
    ) as resuming:
        if inference.checkpoint == "all":
            evaluations, skipped = _evaluate_checkpoints(resuming, keeper, by_template)
        else:
            kept = from_main(replicas.ranks, lambda: _as_json(keeper.reusable(inference.checkpoint)))
            evaluations, skipped = [kept or _evaluate_and_keep(resuming, keeper, settings, by_template)], {}
    return {"evaluations": evaluations, "skipped": skipped} if replicas.is_main else {}


def reused_result(model: str, inference: Inference, settings: EvaluationSettings) -> dict[str, Any] | None:
    """Return what `evaluate_rows` would, if kept scores give all of it, so that no rank need start."""
    keeper = ScoreKeeper(model, settings, inference, _all_of(settings.examples_by_template()))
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

    def key_of(evaluation: Evaluation) -> str:
        return digest(evaluation.file_name, keeper.settings.has_functions)

    @cache
    def finished() -> Any:
        if kept := keeper.reusable(step):
            return _as_json(kept)
        return saved.get_scores(key_of(keeper.on_disk(step))) if not output or output.exists() else None

    if from_main(replicas.ranks, lambda: bool(finished())):  # the scores may be too large for the store
        return finished() if replicas.is_main else None
    own = replace(replicas, inference=replicas.inference.model_copy(update={"checkpoint": step}))
    settings = keeper.settings.model_copy(update={"output": output})
    if evaluation := _evaluate_and_keep(own, keeper, settings, by_template):
        saved.add_scores(key_of(Evaluation.model_validate(evaluation)), evaluation)
    return evaluation


def _evaluate_and_keep(
    replicas: Replicas, keeper: ScoreKeeper, settings: EvaluationSettings, by_template: ByTemplate
) -> dict[str, Any] | None:
    loaded = replicas.loaded
    evaluation = keeper.as_loaded(loaded) if replicas.is_main else None
    scores = _evaluate(replicas, settings, by_template)
    if evaluation:
        evaluation.scores = scores
        if not settings.has_functions:  # or the caller keeps them, with the functions' scores
            keep(replicas.model, evaluation)
    return _as_json(evaluation)


def _as_json(evaluation: Evaluation | None) -> dict[str, Any] | None:
    return evaluation.model_dump(mode="json") if evaluation else None


def _all_of(by_template: ByTemplate) -> list[Example]:
    return [example for own in by_template.values() for example in own]


def _evaluate(replicas: Replicas, settings: EvaluationSettings, by_template: ByTemplate) -> dict[str, Any]:
    examples = _all_of(by_template)

    def answered_by(experts: Sequence[str | None]) -> list[Row]:
        answers = replicas.answer(examples, settings.answer_fields, experts)
        forms = (template for template, own in by_template.items() for _ in own)
        for answer, template in zip(answers, forms, strict=True):
            answer.prompt_template = template
        return list(zip(answers, examples, strict=True))

    chosen = [expert for own in by_template.values() for expert in replicas.choose_experts(own)]
    if settings.all_experts:
        rows, comparison = _score_all_experts(replicas, settings, chosen, answered_by)
    else:
        rows = answered_by(chosen)
        comparison = texts_for_functions(settings, rows, {})
    if not replicas.is_main:
        return {}
    if settings.output:
        write_rows(settings.output, [answer.to_row(example) for answer, example in rows])
    scores = settings.summary(settings.metrics, rows) | comparison
    lost = [answer.truncated for answer, _ in rows]
    warn_of_truncation(lost, examples)
    return scores | ({"truncated": counts} if (counts := count_truncated(lost)) else {})


def _check_method(metrics: Sequence[str], decoding: dict[str, Any], method: Method) -> None:
    method.decoding(decoding)
    if "elbo" in metrics and type(method).elbos is Method.elbos:
        as_diffusion(method, "The metric elbo")


def _score_all_experts(
    replicas: Replicas,
    settings: EvaluationSettings,
    chosen: Sequence[str | None],
    answered_by: Callable[[Sequence[str]], list[Row]],
) -> tuple[list[Row], dict[str, Any]]:
    """Run every expert on every row. Return the retrieved experts' rows, and the comparison of experts."""
    names = replicas.expert_names()
    retrieved: dict[int, Row] = {}
    scores, predictions = {}, {}
    for number, name in enumerate(names, 1):
        log.info(f"Scoring expert {number} of {len(names)}: {name!r}")
        rows = answered_by([name] * len(chosen))
        retrieved.update((place, row) for place, row in enumerate(rows) if chosen[place] == name)
        scores[name] = by_task(settings.metrics, rows) if replicas.is_main else {}
        predictions[name] = [answer.prediction for answer, _ in rows] if settings.has_functions else []
    rows = [retrieved[place] for place in range(len(chosen))]
    if not replicas.is_main:
        return rows, {}
    routes: dict[str, Counter[str | None]] = defaultdict(Counter)
    for answer, example in rows:
        routes[example.task or ""][answer.expert] += 1
    texts = texts_for_functions(settings, rows, predictions)
    return rows, compare(by_task(settings.metrics, rows), scores) | {"routes": dict(routes)} | texts
