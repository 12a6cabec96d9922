"""Run a model on a test set, on one rank or several, and score its answers."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dstrain.data.example import Example
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import Row, by_task, summarise
from dstrain.evaluation.truncation import count_truncated, warn_of_truncation
from dstrain.experts.oracle import compare
from dstrain.inference.function_scores import texts_for_functions
from dstrain.inference.model import as_diffusion
from dstrain.inference.predictions import check_writable, write_rows
from dstrain.inference.replicas import Replicas
from dstrain.methods.base import Method

log = logging.getLogger(__name__)


def evaluate_rows(replicas: Replicas, values: dict[str, Any]) -> dict[str, Any]:
    """Run `dstrain.evaluate` on this rank, with `values` as `EvaluationSettings`. Rank 0 gets the scores."""
    settings = EvaluationSettings.parse(values)
    templates: list[str | None] = [*dict.fromkeys(settings.templates)] or [None]
    by_template = {template: settings.examples_for(template) for template in templates}
    examples = [example for own in by_template.values() for example in own]
    settings.check(examples)
    if settings.output and replicas.is_main:
        check_writable(settings.output)
    replicas = replace(replicas, check=partial(_check_method, settings.metrics, replicas.inference.decoding))
    answers = math.inf if settings.all_experts else len(examples)
    with replicas.resuming(settings.output, values, answers) as resuming:
        return _evaluate(resuming, settings, by_template)


def _evaluate(
    replicas: Replicas, settings: EvaluationSettings, by_template: Mapping[str | None, list[Example]]
) -> dict[str, Any]:
    examples = [example for own in by_template.values() for example in own]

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
    scores = summarise(settings.metrics, rows, settings.per_task, settings.per_category) | comparison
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
