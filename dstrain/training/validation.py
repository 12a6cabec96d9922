"""Validate during training, on the sharded network: held-out loss, sample generations, overfitting probes."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from dstrain.config.schema import ValidationConfig
from dstrain.data.corpus import Corpus
from dstrain.evaluation.metrics import score
from dstrain.training.spec import RunSpec
from dstrain.training.train_module import TrainModule


@dataclass(frozen=True)
class Validation:
    """The scores and sample generations of one validation."""

    scores: dict[str, float]
    """`valid_loss` and its terms, `valid_<metric>` for the samples, and the overfitting probes' scores."""
    samples: list[dict[str, Any]]
    """One dict for each generation, with the `prompt`, the reference `response` and the `prediction`."""


def is_validation_due(spec: RunSpec, step: int) -> bool:
    """Whether the config asks for a validation after `step`. Step 0 stands for the start."""
    config = spec.config.validation
    if spec.valid is None and not config.probes:
        return False
    if step == 0:
        return config.at_start
    return step == spec.schedule.steps or bool(config.every_steps and step % config.every_steps == 0)


def validate(train_module: TrainModule, spec: RunSpec) -> Validation:
    """Score the current weights as the config's `validation` section asks. Call on every rank."""
    config = spec.config.validation
    held_out = _held_out(train_module, spec.valid, config) if spec.valid else Validation({}, [])
    probes = _probes(train_module, spec, config) if config.probes else {}
    return Validation(held_out.scores | probes, held_out.samples)


def _held_out(train_module: TrainModule, corpus: Corpus, config: ValidationConfig) -> Validation:
    scores = _measure(train_module, corpus, config.max_examples)
    samples = []
    if examples := corpus.first_examples(config.samples):
        predictions = train_module.generate(examples, train_module.method.sample_decoding())
        scores |= score(config.metrics, predictions, examples)
        samples = [
            {"prompt": example.prompt, "response": example.response, "prediction": prediction}
            for example, prediction in zip(examples, predictions, strict=True)
        ]
    return Validation({f"valid_{name}": value for name, value in scores.items()}, samples)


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
