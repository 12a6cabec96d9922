"""Validate during training, on the sharded network: held-out loss, metrics, samples, overfitting probes."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from dstrain.config.schema import Config, ValidationConfig
from dstrain.data.corpus import Corpus
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation.answers import Answer, score
from dstrain.evaluation.metrics import METRICS
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.training.best_metric import is_training_metric, recent_mean
from dstrain.training.spec import RunSpec
from dstrain.training.train_module import TrainModule
from dstrain.training.validation_rows import LOGGED_AS, RowMetrics, row_metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Validation:
    """The scores and sample generations of one validation."""

    scores: dict[str, float]
    """`valid_loss` and its terms, `valid_<metric>`, the probes' scores, and a training metric's mean."""
    samples: list[dict[str, Any]]
    """One dict for each generation, with the `prompt`, the reference `response` and the `prediction`."""
    best_metric_value: float = math.nan
    """The value of `checkpoint.best_metric`, or NaN if there is none."""
    refusal: UserError | None = None
    """The error to raise once the step is saved, if `checkpoint.best_metric` names nothing."""


def is_validation_due(spec: RunSpec, step: int) -> bool:
    """Whether the config asks for a validation after `step`. Step 0 stands for the start."""
    config = spec.config.validation
    measures = spec.valid is not None or config.probes > 0
    if step == 0:
        return measures and config.at_start
    is_due = step == spec.schedule.steps or bool(config.every_steps and step % config.every_steps == 0)
    return is_due and (measures or is_training_metric(spec))


def validate(train_module: TrainModule, spec: RunSpec, step: int) -> Validation:
    """Score the weights after `step` as the config's `validation` section asks. Call on every rank."""
    config, best = spec.config.validation, spec.config.checkpoint.best_metric
    held_out = _held_out(train_module, spec.valid, spec.config) if spec.valid else Validation({}, [])
    scores = held_out.scores | (_probes(train_module, spec, config) if config.probes else {})
    if step and is_training_metric(spec):
        mean = train_module.ranks.from_main(lambda: recent_mean(spec, step))
        if isinstance(mean, UserError):
            return Validation(scores, held_out.samples, refusal=mean)
        return Validation(scores | {f"mean_{best}": mean}, held_out.samples, mean)
    if best is None:
        return Validation(scores, held_out.samples)
    # The value decides whether all ranks save, and unlike devices may round it differently.
    value = train_module.ranks.from_main(lambda: scores.get(best, math.nan))
    return Validation(scores, held_out.samples, value)


def _held_out(train_module: TrainModule, corpus: Corpus, config: Config) -> Validation:
    own = config.validation
    losses = _measure(train_module, corpus, own.max_examples)
    scores: dict[str, float] = {}
    samples = None
    for metrics in row_metrics(config, corpus):
        answers = train_module.answer(metrics.request(config, train_module.method), metrics.field)
        scores |= _scores(metrics, answers, warns=train_module.ranks.is_main)
        if metrics.field == "prediction":
            samples = _samples(metrics.rows, answers or [])[: own.samples]
    if samples is None and (examples := corpus.first_examples(own.samples)):
        predictions = train_module.generate(examples, train_module.method.sample_decoding())
        answers = [Answer(prediction=prediction) for prediction in predictions]
        scores |= score([name for name in own.metrics if name in METRICS], answers, examples)
        samples = _samples(examples, answers)
    logged = {f"valid_{name}": loss for name, loss in losses.items()}
    return Validation(logged | {LOGGED_AS[name]: value for name, value in scores.items()}, samples or [])


def _scores(metrics: RowMetrics, answers: Sequence[Answer] | None, warns: bool) -> dict[str, float]:
    if answers is None:
        if warns:
            log.warning(f"The model's output is not finite, so it has no {', '.join(metrics.names)}.")
        return dict.fromkeys(metrics.names, math.nan)
    if warns:
        warn_of_truncation([answer.truncated for answer in answers], metrics.rows)
    return score(metrics.names, answers, metrics.rows)


def _samples(examples: Sequence[Example], answers: Sequence[Answer]) -> list[dict[str, Any]]:
    return [
        {"prompt": example.prompt, "response": example.response, "prediction": answer.prediction}
        for example, answer in zip(examples, answers, strict=False)
    ]


def _probes(train_module: TrainModule, spec: RunSpec, config: ValidationConfig) -> dict[str, float]:
    """Measure overfitting after Shi et al. (2024): loss on outputs alone, and BLEU on training outputs."""
    probe = replace(train_module, method=train_module.method.output_loss() or train_module.method)
    scores = {
        f"{name}_output_loss": _measure(probe, corpus, config.probes)["loss"]
        for name, corpus in (("train", spec.train), ("valid", spec.valid))
        if corpus
    }
    if examples := spec.train.first_examples(min(config.samples, config.probes)):
        from sacrebleu import sentence_bleu

        recited = train_module.generate(
            examples, train_module.method.decoding({"beams": 1, "temperature": 0})
        )
        pairs = zip(recited, examples, strict=True)
        scores["train_bleu"] = fmean(sentence_bleu(text, [row.response or ""]).score for text, row in pairs)
    return scores


def _measure(train_module: TrainModule, corpus: Corpus, count: int) -> dict[str, float]:
    return train_module.eval_losses([corpus[index] for index in corpus.first_indices(count)])
