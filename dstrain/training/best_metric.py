"""Check `checkpoint.best_metric`, say what its value depends on, and average a training metric."""

import logging
import math
from collections.abc import Collection
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from statistics import fmean
from typing import Any

import xxhash

from dstrain.config.schema import PROBES
from dstrain.data.cache.example_text import encode_text
from dstrain.errors import UserError, did_you_mean
from dstrain.evaluation.metrics import METRICS
from dstrain.methods.base import Method
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import records, records_after
from dstrain.runs.record import VALID_LOSS
from dstrain.training.spec import RunSpec
from dstrain.training.validation_rows import METRIC_BEHIND, row_metrics

log = logging.getLogger(__name__)

_OF_EVERY_STEP = ("step", "loss", "lr", "grad_norm", "tokens", "tokens_per_s")


def check_best_metric(spec: RunSpec) -> None:
    """Refuse a name that the run will not log. What a plug-in's `before_step` logs is known only later."""
    name, own = spec.config.checkpoint.best_metric, spec.config.validation
    if name is None:
        return
    if name in PROBES and not (own.probes and (own.samples or name != "train_bleu")):
        needed = "validation.samples" if own.probes else "validation.probes"
        raise UserError(f"checkpoint.best_metric is {name}, a probe, so {needed} must be above 0.")
    method = type(spec.method)
    # A subclass may log more than its parent, so only the class's own `step_metrics` count.
    declared = () if method.before_step is Method.before_step else vars(method).get("step_metrics")
    known = {*_validation_names(spec), *_OF_EVERY_STEP, "router_loss", *_term_names(spec), *(declared or ())}
    if name in known:
        return
    if declared is not None:
        raise UserError(
            f"checkpoint.best_metric is '{name}', which this run does not log. {_hint(name, known)}"
        )
    if f"valid_{name}" in known or get_close_matches(name, known, cutoff=0.85):
        log.warning(
            f"Unless the method logs '{name}', the run stops at its first validation. {_hint(name, known)}"
        )


def is_training_metric(spec: RunSpec) -> bool:
    """Whether the best metric is one that training steps log, and not one that a validation measures."""
    name = spec.config.checkpoint.best_metric
    return name is not None and name not in _validation_names(spec)


def recent_mean(spec: RunSpec, step: int) -> float | UserError:
    """Average the best metric's finite values over the last `validation.every_steps` steps. For rank 0.

    One batch says little about the weights. The values come from `metrics.jsonl`, which a resume keeps.

    Returns:
        The mean, or NaN if there is no value. For a name that was never logged, the error to raise.
    """
    name, path = str(spec.config.checkpoint.best_metric), RunFolder(Path(spec.config.output)).metrics
    recent = records_after(path, step - (spec.config.validation.every_steps or step))
    if values := [line[name] for line in recent if type(line.get(name)) in (int, float)]:
        return fmean(values)
    numbers = (int, float, type(None))  # a value that is not finite is logged as null
    logged = {key for line in records(path) for key, value in line.items() if type(value) in numbers}
    if name in logged or step < spec.method.period:
        return math.nan
    return UserError(
        f"checkpoint.best_metric is '{name}', but no step up to {step} has logged such a number. "
        f"{_hint(name, {*logged, *_validation_names(spec)})} Step {step} is saved, for a resume."
    )


def score_basis(spec: RunSpec) -> dict[str, Any]:
    """Return what the best metric's value depends on, besides the weights and `RunRecord.scoring`."""
    name, own, method = spec.config.checkpoint.best_metric, spec.config.validation, spec.method
    if name in (None, VALID_LOSS):
        return {}
    if is_training_metric(spec):
        return {"data": spec.train.fingerprint, "every_steps": own.every_steps}
    decoding = {
        f"decoding.{key}": value for key, value in method.settings.decoding.model_dump(mode="json").items()
    }
    if name == "train_bleu":
        return {"data": spec.train.fingerprint, "examples": min(own.samples, own.probes), **decoding}
    if not (corpus := spec.train if name == "train_output_loss" else spec.valid):
        return {}  # an expert that has no validation rows
    if (metric := METRIC_BEHIND.get(str(name))) is None:
        return {"data": corpus.fingerprint, "examples": own.probes if name in PROBES else own.max_examples}
    [rows] = [group.rows for group in row_metrics(spec.config, corpus) if metric in group.names]
    # The tokens' fingerprint leaves out choices and references.
    texts = b"".join(encode_text(replace(row, origin="", cuts=())) for row in rows)
    basis = {"data": xxhash.xxh3_128_hexdigest(texts), "max_length": method.max_length}
    if metric in METRICS:
        return basis | decoding
    is_random = metric == "elbo" or type(method).score is not Method.score
    return basis | (decoding | {"draws": own.draws} if is_random else {})


def _validation_names(spec: RunSpec) -> set[str]:
    return {VALID_LOSS, *(f"valid_{term}" for term in _term_names(spec)), *METRIC_BEHIND, *PROBES}


def _term_names(spec: RunSpec) -> list[str]:
    terms = spec.method.terms_at([spec.train[0]], spec.config.train.seed, 0)
    return [f"{name}_loss" for name in terms if len(terms) > 1]


def _hint(name: str, known: Collection[str]) -> str:
    return did_you_mean(f"valid_{name}" if f"valid_{name}" in known else name, known)
