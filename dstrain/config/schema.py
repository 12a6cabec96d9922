"""`Config`, the root of the schema, and the sections that have no module of their own."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from dstrain.config.adapter import AdapterConfig
from dstrain.config.base import Names, Settings
from dstrain.config.data import DataConfig
from dstrain.config.experts import ExpertsConfig
from dstrain.config.scalars import Unquoted

Fraction = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]

ALTERNATIVES = (("steps", "epochs"), ("batch_size", "batch_tokens"), ("warmup_steps", "warmup_ratio"))
"""Pairs of keys in `train` that say the same thing in two ways."""
PROBES = ("train_output_loss", "valid_output_loss", "train_bleu")
"""The scores that `validation.probes` logs."""


class ModelConfig(Settings):
    """The `model` section: the model to start from, and which of its weights are trained."""

    name: str
    """A Hub name or a folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    init: Literal["pretrained", "random"] = "pretrained"
    """`random` takes only the architecture and the tokenizer."""
    dropout: Fraction | None = None
    """Replaces every dropout rate during training, and 0 also turns off LayerDrop and routers' jitter."""
    max_positions: PositiveInt | None = None
    """Interpolate a masked LM's learned positions to so many. It is then the default `data.max_length`."""
    trim_vocab: bool = False
    """Train only the vocabulary rows that the training data uses."""
    add_tokens: Names = ()
    """Tokens to add to the tokenizer. Each takes a spare row of the embedding, or else a new one."""
    adapter: AdapterConfig | None = None
    """Train an adapter, and leave the model's own weights as they are."""

    @field_validator("add_tokens")
    @classmethod
    def _tokens_are_distinct(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        if "" in tokens:
            raise ValueError("a token cannot be empty.")
        if repeated := [token for token, count in Counter(tokens).items() if count > 1]:
            raise ValueError(f"{repeated[0]!r} is listed twice.")
        return tokens

    @model_validator(mode="after")
    def _bottlenecks_need_a_base(self) -> Self:
        if self.init == "random" and self.adapter and self.adapter.kind == "bottleneck":
            raise ValueError("bottleneck adapters need a stored base model, so init cannot be random.")
        return self

    @model_validator(mode="after")
    def _token_rows_can_train(self) -> Self:
        if self.adapter and self.adapter.kind == "bottleneck" and self.add_tokens:
            raise ValueError("bottleneck adapters cannot train the rows of add_tokens. Use LoRA.")
        if self.adapter and self.trim_vocab and (self.adapter.tokens or self.add_tokens):
            raise ValueError("an adapter that trains tokens' rows needs the whole table. Remove trim_vocab.")
        return self


class MethodConfig(Settings):
    """The `method` section. Keys other than `name` belong to the method, which validates them."""

    model_config = ConfigDict(extra="allow")

    name: str = "diffusion"
    """A built-in method, or `package.module:Class`. For a causal model it must be given."""

    @model_serializer(mode="wrap")
    def _without_default_name(self, serialise: SerializerFunctionWrapHandler) -> Any:
        """Leave out a name that was not given, so that every rank and job can still tell."""
        values = serialise(self)
        return values if "name" in self.model_fields_set else {k: v for k, v in values.items() if k != "name"}

    @property
    def settings(self) -> dict[str, Any]:
        """The keys other than `name`, not yet validated."""
        return dict(self.model_extra or {})


class TrainConfig(Settings):
    """The `train` section: the run's length, batch sizes, optimiser, precision and limits."""

    steps: PositiveInt | None = None
    """Optimiser steps in the run."""
    epochs: PositiveFloat | None = None
    """Passes over the data, instead of `steps`. With neither, a run is one epoch."""
    batch_size: PositiveInt | None = None
    """Examples in a step, over all ranks. With no `batch_tokens`, the default is 64."""
    batch_tokens: PositiveInt | None = None
    """Tokens in a step, over all ranks, instead of `batch_size`."""
    micro_batch_tokens: PositiveInt = 4096
    """Most tokens that a rank takes at once. It bounds memory, and affects only dropout's masks."""
    lr: NonNegativeFloat = 5e-5
    """The peak learning rate."""
    schedule: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup_steps: NonNegativeInt | None = None
    """Steps over which the learning rate rises to its peak."""
    warmup_ratio: Fraction | None = None
    """The warm-up as a share of the run. With no `warmup_steps`, the default is 0.01."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """AdamW's decay rates."""
    eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay. It applies to matrices, not to biases or norms."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    router_loss_weight: NonNegativeFloat | None = None
    """The weight of a mixture of experts' load-balancing loss. By default its `router_aux_loss_coef`."""
    seed: Seed = 0
    """The seed of the data order, the noise, dropout and new weights."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """`auto` is bf16 where the GPU has it, and fp32 otherwise."""
    gradient_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""
    compile: bool = False
    """Fuse each layer's norms, activations and dropout with `torch.compile`. It needs a C++ compiler."""
    reduce_in_fp32: bool = False
    """Sum bf16 gradients over the ranks in fp32, which rounds less and doubles their traffic."""
    stop_after: PositiveInt | None = None
    """Save a checkpoint and exit after this step. The schedule still spans the whole run."""
    max_skipped_steps: PositiveInt = 5
    """A step whose gradient is not finite is skipped; this many in a row stop the run."""
    timeout_minutes: PositiveFloat = 30
    """A rank that makes no progress for this long ends the job."""

    @field_validator("precision", mode="before")
    @classmethod
    def _refuse_fp16(cls, precision: Any) -> Any:
        if precision in ("fp16", "float16"):
            raise ValueError("fp16 overflows in models such as T5, so it is not offered. Use bf16 or fp32.")
        return precision

    @model_validator(mode="after")
    def _refuse_both_alternatives(self) -> Self:
        for one, other in ALTERNATIVES:
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"set either {one} or {other}, not both.")
        return self

    @property
    def examples_per_step(self) -> int | None:
        """The batch size with its default applied, or None if steps are sized by `batch_tokens`."""
        return None if self.batch_tokens else self.batch_size or 64


class ValidationConfig(Settings):
    """The `validation` section: when to validate, and what to measure."""

    every_steps: PositiveInt | None = 500
    """How often to validate on `data.valid`. The last step is always validated."""
    at_start: bool = False
    """Also validate before the first step, as a baseline."""
    max_examples: PositiveInt = 2000
    """The validation rows are at most this many examples, from the start of each source."""
    samples: NonNegativeInt = 4
    """Responses to generate and log at each validation. By default, text metrics score these alone."""
    generations: PositiveInt | None = None
    """Score text metrics on this many of the validation rows. If one is `best_metric`, by default on all."""
    metrics: Names = ("bleu", "chrf")
    """Any metrics of `evaluate`. Those that go by likelihood, as `accuracy`, score all validation rows."""
    draws: PositiveInt = 128
    """For diffusion: the noised copies of a response from which its likelihood is estimated."""
    probes: NonNegativeInt = 0
    """For `sft`: track overfitting by the response-only loss of this many training and held-out examples."""


class CheckpointConfig(Settings):
    """The `checkpoint` section: when to save, and which checkpoints to keep."""

    every_steps: PositiveInt | None = None
    """Save every so many steps."""
    every_minutes: PositiveFloat | None = 30
    """Save when this much time has passed since the last save."""
    keep: PositiveInt = 2
    """How many of the latest checkpoints are kept."""
    keep_every: PositiveInt | None = None
    """Also save and keep every step that is a multiple of this."""
    best_metric: str | None = None
    """The name in `metrics.jsonl` that picks the best step, such as `valid_bleu`. It implies `keep_best`."""
    best_mode: Literal["min", "max"] | None = None
    """Whether the lowest or the highest `best_metric` is the best. By default its name decides."""
    keep_best: bool = Field(False, validate_default=True)
    """Also save and keep the best step: by `best_metric`, or else by the validation loss."""

    @field_validator("keep_best")
    @classmethod
    def _implied_by_metric(cls, keep_best: bool, info: ValidationInfo) -> bool:
        return keep_best or info.data.get("best_metric") is not None

    @model_validator(mode="after")
    def _mode_needs_metric(self) -> Self:
        if self.best_mode and self.best_metric is None:
            raise ValueError("best_mode is the direction of best_metric, which is not set.")
        return self


class LoggingConfig(Settings):
    """The `logging` section: progress lines, TensorBoard and Weights & Biases."""

    every_seconds: NonNegativeFloat = 10
    """Least time between two progress lines, when not on a terminal."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """Also send the metrics to this Weights & Biases `project`, or `team/project`."""

    @field_validator("wandb", mode="before")
    @classmethod
    def _refuse_switch(cls, project: Any) -> Any:
        """Or `wandb: off` would send the metrics to a project of that name."""
        if isinstance(project, Unquoted) and isinstance(project.value, bool):
            raise ValueError("it takes a project's name, or null for none.")
        return project


class Config(Settings):
    """All the settings of a run, validated. `load_config` makes one from YAML and overrides."""

    output: str
    """The run folder."""
    model: ModelConfig
    method: MethodConfig = MethodConfig()
    data: DataConfig
    train: TrainConfig = TrainConfig()
    deepspeed: str = "zero3"
    """`zero3`, `zero3_offload`, `zero3_resident`, or the path of a DeepSpeed JSON file."""
    validation: ValidationConfig = ValidationConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    experts: ExpertsConfig | None = None
    """The settings of `dstrain experts train`, for which `output` is the library's folder."""

    @model_validator(mode="after")
    def _best_needs_validation(self) -> Self:
        if self.checkpoint.keep_best and not self.data.validates:
            if (metric := self.checkpoint.best_metric) is None:
                raise ValueError("checkpoint.keep_best goes by the validation loss, so it needs data.valid.")
            if metric.startswith("valid_"):
                raise ValueError(f"checkpoint.best_metric is {metric}, so it needs data.valid.")
        return self

    @property
    def max_length(self) -> int | None:
        """The most tokens in an example, or None for the model's default."""
        return self.data.max_length or self.model.max_positions

    def anchored(self) -> Self:
        """Return a copy with absolute paths, which means the same from any working directory."""
        experts = self.experts
        if experts and experts.embedder:
            experts = experts.model_copy(update={"embedder": anchor(experts.embedder)})
        return self.model_copy(
            update={
                "output": str(Path(self.output).expanduser().absolute()),
                "model": self.model.model_copy(update={"name": anchor(self.model.name)}),
                "data": self.data.anchored(),
                "deepspeed": anchor(self.deepspeed),
                "experts": experts,
            }
        )


def anchor(name_or_path: str) -> str:
    """Return the absolute path of an existing file or folder, and anything else (a Hub name) unchanged."""
    path = Path(name_or_path).expanduser()
    return str(path.absolute()) if path.exists() else name_or_path
