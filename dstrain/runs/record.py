"""Record a run's settings in each checkpoint, and detect the changes that would make a resume another run."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, Field, field_validator

from dstrain.config.schema import CheckpointConfig
from dstrain.errors import UserError
from dstrain.evaluation.direction import lower_is_better

if TYPE_CHECKING:  # `status` reads records, and starts without torch
    from torch import Tensor

_FREE_TO_CHANGE = (
    "output",
    "deepspeed",
    "checkpoint",
    "validation",
    "logging",
    "method.decoding",
    "train.compile",
    "train.gradient_checkpointing",
    "train.max_skipped_steps",
    "train.micro_batch_tokens",
    "train.reduce_in_fp32",
    "train.stop_after",
    "train.timeout_minutes",
)
"""Config keys and sections that may differ on a resume without `--accept-changes`."""
_JUDGED_BY_EFFECT = (
    "data",
    "experts",
    "model.name",
    "model.revision",
    "train.steps",
    "train.epochs",
    "train.batch_size",
)
"""Config keys that are compared by their effect (fingerprints, step count, batch size), not as written.

So a data file may move, and a number of epochs may be restated as the same number of steps.
"""

_POSSIBLE_FAULTS = (
    "it left out tools, reasoning and turns' weights, and scored some turns in another context than they are "
    "written in. That explains the other tokens, unless the data has changed"
)

_FIRST_RULES = {"truncation": "prompt_start", "order": "shuffled"}
"""The rules of a run that began before the `data` section had keys for them."""

VALID_LOSS = "valid_loss"
KEPT_IDS = "kept_ids"
"""The name, among a checkpoint's extras, of the token ids that `model.trim_vocab` kept. Empty without it."""
METHOD_STATE = "method/"
"""The prefix, among a checkpoint's extras, of the tensors that hold the method's own state."""


class RunRecord(BaseModel):
    """The description of a run that each checkpoint's manifest stores, to check a resume and to export."""

    config: dict[str, Any]
    """The run's config as JSON values, with the method's defaults written out."""
    steps: int
    batch_size: int | None
    max_length: int
    precision: str
    data: str
    """The fingerprint of the training tokens."""
    data_summary: str
    valid_data: str | None
    """The fingerprint of the validation tokens followed by `validation.max_examples`, if there are any."""
    base: str | None
    """The fingerprint of the base model's weights, unless it started at random."""
    needs_base: bool
    """Whether some weights, frozen or trimmed away, are only in the base model."""
    valid_loss: float | None = None
    """The validation loss at the checkpoint's step, if that step was validated."""
    score: float | None = None
    """The value of `checkpoint.best_metric` at the checkpoint's step, if that step was compared by it."""
    score_basis: dict[str, Any] = {}
    """All that this value depends on, besides the weights and `scoring`."""
    corrections: list[str] = Field([], exclude=True)
    """What release 0.1 may have got wrong in the training tokens. It is not stored."""

    @field_validator("config")
    @classmethod
    def _with_data_rules(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"data": config["data"] | data_rules(config["data"])} if "data" in config else config

    @property
    def keeping(self) -> CheckpointConfig:
        """The config's `checkpoint` section."""
        return CheckpointConfig.model_construct(**self.config["checkpoint"])

    @property
    def best_metric(self) -> str:
        """The name of the metric that picks the best checkpoint."""
        return self.keeping.best_metric or VALID_LOSS

    @property
    def best_metric_value(self) -> float | None:
        """The value of `best_metric` at the checkpoint's step, if it was measured and is finite."""
        return self.valid_loss if self.best_metric == VALID_LOSS else self.score

    @property
    def minimises(self) -> bool:
        """Whether the lowest `best_metric` is the best."""
        mode = self.keeping.best_mode
        return mode == "min" if mode else lower_is_better(self.best_metric)

    @property
    def scoring(self) -> dict[str, Any]:
        """The settings, besides the data, that every score depends on. The seed draws the noise."""
        method = {key: value for key, value in self.config["method"].items() if key != "decoding"}
        return dict(_flatten(method, "method.")) | {"train.seed": self.config["train"]["seed"]}

    def changes_since(self, saved: "RunRecord") -> list[str]:
        """Describe, a line each, the differences from `saved` that alter the run. More steps are allowed."""
        before, after = (dict(record._binding_settings()) for record in (saved, self))
        # A key that only one side has was added by a release whose default keeps the old behaviour.
        changed = [key for key in after if before.get(key, after[key]) != after[key]]
        changes = [f"{key}: {before[key]} -> {after[key]}" for key in changed]
        if self.steps < saved.steps:
            changes.append(f"train.steps: {saved.steps} -> {self.steps}")
        if self.data != saved.data:
            changes.append(
                f"the training data: {saved.data_summary} -> {self.data_summary}, with other tokens"
            )
            old, new = (dict(_flatten(record.config["data"], "data.")) for record in (saved, self))
            edits = [
                f"{key}: {old.get(key)} -> {value}" for key, value in new.items() if old.get(key) != value
            ]
            changes += [edit for edit in edits if edit not in changes] + self._corrections_since(saved)
        if self.base != saved.base:
            changes.append(
                f"the base model's weights: {saved.config['model']['name']} no longer has the same ones"
            )
        return changes

    def check_same_denoiser(self, saved: "RunRecord") -> None:
        """Refuse another shift or mask token than a diffusion run's weights were trained with."""
        before, after = saved.config["method"], self.config["method"]
        for key in ("shift", "mask_token"):
            if before.get(key) not in (None, after.get(key)):
                raise UserError(
                    f"This run was trained with method.{key}={before[key]}, and cannot go on with another. "
                    "Restore it, or choose another output."
                )

    def validates_like(self, saved: "RunRecord") -> bool:
        """Whether the two records' validation losses can be compared."""
        return _agree(self.scoring, saved.scoring) and self.valid_data == saved.valid_data

    def scores_like(self, saved: "RunRecord") -> bool:
        """Whether `saved` measures this record's `best_metric`, and in the same way."""
        if self.best_metric == VALID_LOSS:
            return self.validates_like(saved)
        ours, theirs = self.scoring | self.score_basis, saved.scoring | saved.score_basis
        return self.best_metric == saved.best_metric and _agree(ours, theirs)

    def cost_of(self, saved: "RunRecord") -> float:
        """Rank `saved` by this record's `best_metric`. The lowest is best, and no score is infinite."""
        value = saved.valid_loss if self.best_metric == VALID_LOSS else saved.score
        if value is None or not self.scores_like(saved):
            return math.inf
        return value if self.minimises else -value

    def _corrections_since(self, saved: "RunRecord") -> list[str]:
        """Say what was wrong with the tokens of a run from before conversations kept their meaning."""
        if "reasoning" in saved.config["data"]:
            return []
        faults = self.corrections or [_POSSIBLE_FAULTS]
        return [
            f"the dstrain that began this run had a fault, which is corrected now: {fault}"
            for fault in faults
        ]

    def _binding_settings(self) -> Iterator[tuple[str, Any]]:
        """Yield the dotted key and the value of each setting that must stay the same on a resume."""
        yield "train.batch_size", self.batch_size
        yield "data.max_length", self.max_length
        yield "data.order", self.config["data"]["order"]  # the tokens' fingerprint does not show it
        for key, value in _flatten(self.config):
            if not any(f"{key}.".startswith(f"{free}.") for free in (*_FREE_TO_CHANGE, *_JUDGED_BY_EFFECT)):
                yield key, value


def data_rules(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `truncation` and the `order` of a run, from what it stored about its data."""
    return {key: data.get(key) or first for key, first in _FIRST_RULES.items()}


def method_state(extras: Mapping[str, "Tensor"]) -> dict[str, "Tensor"]:
    """Pick the method's tensors out of a checkpoint's extras, under the names that the method gave them."""
    return {name.removeprefix(METHOD_STATE): extras[name] for name in extras if name.startswith(METHOD_STATE)}


def changes_error(changes: list[str], output: str) -> UserError:
    """Return, for the caller to raise, the error that refuses to resume `output` with `changes`."""
    listed = "".join(f"\n  {change}" for change in changes)
    return UserError(
        f"{output} holds a run that differs from this one:{listed}\n"
        "Choose another output for a new run, or pass --accept-changes to continue with the changes."
    )


def _agree(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
    """Compare the keys that both have. Another was added by a release whose default changes nothing."""
    return all(ours[key] == theirs[key] for key in ours.keys() & theirs.keys())


def _flatten(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
