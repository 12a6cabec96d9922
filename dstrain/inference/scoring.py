"""Run a model on a test set, on one rank or several, and score its answers."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dstrain.data.example import Example
from dstrain.evaluation.answers import Row
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.evaluation.summary import by_task
from dstrain.evaluation.truncation import count_truncated, warn_of_truncation
from dstrain.experts.oracle import compare
from dstrain.inference.function_scores import texts_for_functions
from dstrain.inference.model import as_diffusion
from dstrain.inference.predictions import write_rows
from dstrain.inference.replicas import Replicas
from dstrain.methods.base import Method

log = logging.getLogger(__name__)

ByTemplate = Mapping[str | None, list[Example]]


def all_examples(by_template: ByTemplate) -> list[Example]:
    return [example for own in by_template.values() for example in own]


def score_model(replicas: Replicas, settings: EvaluationSettings, by_template: ByTemplate) -> dict[str, Any]:
    """Answer the examples, and write any `output`. Rank 0 gets the scores, and the others an empty dict."""
    examples = all_examples(by_template)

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


def check_method(metrics: Sequence[str], decoding: dict[str, Any], method: Method) -> None:
    """Refuse a model that cannot take the decoding options, or give the metrics."""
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
