"""Describe what `evaluate` scores, to keep its scores and to find them again without loading the model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from dstrain.config.data import as_source
from dstrain.data.example import Example
from dstrain.evaluation.saved_answers import digest
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.experts.library import library_at
from dstrain.inference.model import Model
from dstrain.inference.replicas import Inference, Loaded
from dstrain.models.hf.hub import fetch_metadata, fetch_weights
from dstrain.runs.checkpoint_choice import Choice, chosen_step, run_of
from dstrain.runs.evaluations import (
    Evaluation,
    described,
    files_fingerprint,
    kept_scores,
    start_fingerprint,
    weights_fingerprint,
    write_evaluation,
)
from dstrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_ASKED = {"per_task", "per_category", "all_experts", "bootstrap", "has_functions"}
"""Beside the metrics, the settings that add keys to the scores and change no value."""
_NOT_OPTIONS = {*_ASKED, "data", "metrics", "output", "reuse"}
_NOT_OPTIONS |= {"checkpoint", "batch_tokens", "keep_steps"}


@dataclass(frozen=True)
class ScoreKeeper:
    """Keeps and finds the scores of one command. A loaded model has none, as its weights may have changed."""

    model: str | Loaded
    settings: EvaluationSettings
    inference: Inference
    examples: Sequence[Example]

    def reusable(self, checkpoint: Choice) -> Evaluation | None:
        """Return the kept evaluation of a checkpoint, if there is one and it gives all that is asked for."""
        settings = self.settings
        if not settings.reuse or settings.output or settings.has_functions or isinstance(self.model, Loaded):
            return None
        wanted = self.on_disk(checkpoint)
        if (scores := kept_scores(home_of(self.model), wanted)) is None:
            return None
        log.info("Reusing the kept scores" + (f" of step {wanted.step}." if wanted.step else "."))
        return wanted.model_copy(update={"scores": dict.fromkeys(settings.metrics) | scores})

    def on_disk(self, checkpoint: Choice) -> Evaluation:
        """Return the evaluation, as yet without scores, of the weights that `checkpoint` names now."""
        model = str(self.model)
        if (home := home_of(model)) is None and checkpoint is None:
            folders = {fetch_metadata(model), fetch_weights(model)}
            return self._of(None, files_fingerprint(path for folder in folders for path in folder.glob("*")))
        if home and checkpoint is None and library_at(home).exists():
            return self._of(None, weights_fingerprint(home, None))
        step = chosen_step(run := run_of(model), checkpoint)
        return self._of(step, weights_fingerprint(run.path, step))

    def as_loaded(self, loaded: Loaded) -> Evaluation:
        """The same for the weights that were loaded, from which a run may have moved on."""
        if isinstance(self.model, Loaded):
            return Evaluation(step=None, data="", scores={})
        if (home := home_of(self.model)) and isinstance(loaded, Model) and (info := loaded.export_info):
            return self._of(info.step, info.checkpoint or weights_fingerprint(home, info.step))
        return self.on_disk(None)

    def _of(self, step: int | None, weights: str | None) -> Evaluation:
        settings, home = self.settings, home_of(self.model)
        data = described(settings.data)
        options = settings.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_OPTIONS)
        options |= self.inference.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_OPTIONS)
        if shots := settings.shots_from:
            source = described(as_source(shots))
            options["shots_from"] = source if len(source) > 1 else source["path"]
        path = data.pop("path")
        return Evaluation(
            step=step,
            data=path,
            options=options | ({"data_options": data} if data else {}),
            scores={},
            asked={"metrics": sorted({*settings.metrics})}
            | settings.model_dump(include=_ASKED, exclude_defaults=True),
            rows=self._rows,
            weights=weights,
            start=home and start_fingerprint(home, step),
        )

    @cached_property
    def _rows(self) -> str:
        return digest([digest(replace(example, origin="")) for example in self.examples])


def keep(model: str | Loaded, evaluation: Evaluation) -> None:
    """Write an evaluation of `model`, unless it has no scores or its weights are not known."""
    if evaluation.weights and evaluation.scores:
        write_evaluation(home_of(model), evaluation)


def home_of(model: str | Loaded) -> Path | None:
    """Return the model's folder if it is a run or a library, which keep their own scores."""
    if isinstance(model, Loaded):
        return None
    path = Path(model).expanduser()
    return path if library_at(path).exists() or RunFolder(path).is_run() else None
