"""Read a DeepSpeed file as DeepSpeed does, give each key one name, and check it against the run's YAML."""

import json
import logging
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import hjson
from pydantic import TypeAdapter, ValidationError

from dstrain.config.schema import TrainConfig
from dstrain.config.shipped import shipped_folder
from dstrain.config.yaml_text import plain_copy, read_limited
from dstrain.errors import UserError, did_you_mean, first_line

log = logging.getLogger(__name__)

DeepSpeedConfig = dict[str, Any]

ZERO = "zero_optimization"
HIERARCHY = "zero_hpz_partition_size"

_SIZES = (
    "prefetch_bucket_size",
    "param_persistence_threshold",
    "model_persistence_threshold",
    "max_live_parameters",
    "max_reuse_distance",
)
_USUAL_NAMES = {
    **{name: f"stage3_{name}" for name in (*_SIZES, "gather_16bit_weights_on_model_save")},
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
}
"""The other names that DeepSpeed takes for keys of `zero_optimization`."""
_NUMBERS = (
    "stage",
    "reduce_bucket_size",
    "sub_group_size",
    HIERARCHY,
    *(f"stage3_{name}" for name in _SIZES),
)

_NO_EFFECT = {
    "weights and gradients are sent unquantised": [
        f"{ZERO}.zero_quantized_{what}" for what in ("weights", "nontrainable_weights", "gradients")
    ],
    "the update is PyTorch's fused AdamW, wholly on the device or wholly on the CPU": [
        *(f"{ZERO}.{key}" for key in ("zenflow", "reflow", "offload_optimizer.super_offload")),
        f"{ZERO}.offload_optimizer.ratio",
    ],
    "train.precision sets the precision, and the master weights and moments are fp32": [
        *("bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states", "torch_autocast"),
        *("data_types.param_dtype", "data_types.buffer_dtype"),
    ],
    "train.micro_batch_tokens sizes the micro-batches, and a step takes as many as it needs": [
        *("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
    ],
    "a step's gradient is that of its loss": ["prescale_gradients", "gradient_predivide_factor"],
    "the ranks are data-parallel": [
        "tensor_parallel",
        "expert_parallel",
        "sequence_parallel_size",
        "pipeline",
    ],
    "train.gradient_checkpointing recomputes layers": ["activation_checkpointing"],
    "train.compile compiles layers": ["compile"],
    "dstrain orders the examples": ["data_efficiency"],
    "`dstrain bench` measures speed": ["flops_profiler", "autotuning"],
    "the logging section chooses the loggers": ["tensorboard", "wandb", "comet", "csv_monitor"],
    "dstrain generates by itself": ["hybrid_engine"],
}
"""By the reason: what DeepSpeed would do, or fail at, in a job that dstrain otherwise runs alike."""


def read_ds_config(name: str, train: TrainConfig, precision: str) -> DeepSpeedConfig:
    """Read the shipped config or the file `name`, without its "auto" values and what has no effect here.

    Raises `UserError` if it asks for what dstrain does not support, or contradicts `train` or `precision`.
    """
    shipped = {path.stem: path for path in shipped_folder("ds_configs").glob("*.json")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise UserError(
            f"deepspeed: '{name}' is neither a file nor a shipped config. {did_you_mean(name, shipped)}"
        )
    try:
        content = read_limited(path)
        values = hjson.loads(content.decode(json.detect_encoding(content)))  # JSON with comments and more
        config = _with_usual_names(_without_auto(plain_copy(values, name)), name)
        _check(config, name, train, precision)
        _drop_what_has_no_effect(config, name)
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise UserError(f"{name} is not a DeepSpeed JSON config: {first_line(error)}.") from None
    return {
        key: value
        for key, value in config.items()
        if key not in ("optimizer", "scheduler", "train_batch_size")
    }


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(inner) for key, inner in value.items() if inner not in ("auto", None)}


def _with_usual_names(config: DeepSpeedConfig, name: str) -> DeepSpeedConfig:
    zero: dict[str, Any] = {}
    for key, value in config.get(ZERO, {}).items():
        if (usual := _USUAL_NAMES.get(key, key)) in zero:
            raise UserError(f"{name} sets {usual} twice, under two of its names. Remove one.")
        if key in ("cpu_offload", "cpu_offload_param"):
            value = {"device": "cpu" if _as(bool, value, key) else "none"}
        zero[usual] = _as(int, value, key) if usual in _NUMBERS else value
    config.setdefault("bf16", config.pop("bfloat16", {}))
    for section in (config["bf16"], config.get("fp16", {})):
        if "enabled" in section:
            section["enabled"] = _as(bool, section["enabled"], "enabled")
    if "communication_data_type" in config:
        config["communication_data_type"] = config["communication_data_type"].lower()
    return config | {ZERO: zero}


def _as(kind: type, value: Any, key: str) -> Any:
    """Convert a value as DeepSpeed's own pydantic models do, which take `"true"` and `1e9`."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError:
        raise ValueError(f"{key} cannot be {json.dumps(value)}") from None


def _check(config: DeepSpeedConfig, name: str, train: TrainConfig, precision: str) -> None:
    zero = config[ZERO]
    if zero.get("stage") != 3:
        raise UserError(
            f"{name} asks for ZeRO stage {zero.get('stage', 0)}, but dstrain runs stage 3 only. "
            "For a model that fits on each device, deepspeed=zero3_resident keeps the weights gathered."
        )
    if _as(bool, zero.get("legacy_stage1", False), "legacy_stage1"):
        raise UserError(f"{name} sets legacy_stage1, which DeepSpeed no longer has. Remove the key.")
    if any(zero.get(key, {}).get("device") == "nvme" for key in ("offload_param", "offload_optimizer")):
        raise UserError(f"{name} offloads to NVMe, which dstrain cannot checkpoint. Offload to the CPU.")
    reduced_in = config.get("communication_data_type")
    if reduced_in not in (None, "fp32", *([] if train.reduce_in_fp32 else ["bf16", "bfp16", "fp16"])):
        raise UserError(
            f"{name} sets communication_data_type to {json.dumps(reduced_in)}. "
            f"It must be {'fp32, as train.reduce_in_fp32 says' if train.reduce_in_fp32 else 'fp32 or bf16'}."
        )
    if schedule := {
        k: v for k, v in config.get("scheduler", {}).get("params", {}).items() if v not in (0, "linear")
    }:
        raise UserError(
            f"{name} sets scheduler to {json.dumps(schedule)}. Remove it: train.schedule and "
            "train.warmup_steps decide that."
        )
    for key, value, agreeing, setting, ours in _statements(config, train, precision):
        if value is not None and value != agreeing:
            raise UserError(
                f"{name} sets {key} to {json.dumps(value)}, but the run's {setting} is {ours}. "
                "Make them agree, or remove the key from the JSON."
            )


def _statements(config: DeepSpeedConfig, train: TrainConfig, precision: str) -> Iterator[tuple[Any, ...]]:
    """Yield a key that the YAML decides, its value, the value that agrees, and the setting with its value."""
    norm, batch = train.max_grad_norm, train.examples_per_step
    yield "gradient_clipping", config.get("gradient_clipping"), norm, "train.max_grad_norm", norm
    yield "train_batch_size", config.get("train_batch_size"), batch, "train.batch_size", batch
    yield "bf16.enabled", config["bf16"].get("enabled"), precision == "bf16", "train.precision", precision
    yield "fp16.enabled", config.get("fp16", {}).get("enabled"), False, "train.precision", precision
    optimizer = config.get("optimizer", {})
    kind, params = optimizer.get("type"), optimizer.get("params", {})
    is_adamw = str(kind).lower() == "adamw" or (
        str(kind).lower() == "adam" and params.get("adam_w_mode", True)
    )
    yield "optimizer.type", kind, kind if is_adamw else "AdamW", "optimiser", "AdamW"
    yield "optimizer.params.bias_correction", params.get("bias_correction"), True, "optimiser", "AdamW"
    yield "optimizer.params.amsgrad", params.get("amsgrad"), False, "optimiser", "AdamW"
    for key, ours in train.model_dump(mode="json", include={"lr", "betas", "eps", "weight_decay"}).items():
        yield f"optimizer.params.{key}", params.get(key), ours, f"train.{key}", ours


def _drop_what_has_no_effect(config: DeepSpeedConfig, name: str) -> None:
    for reason, keys in _NO_EFFECT.items():
        for key in keys:
            *sections, last = key.split(".")
            section = config
            for part in sections:
                section = section.get(part, {})
            if _is_on(section.pop(last, None)):
                _warn_once(f"{key} in {name} has no effect: {reason}.")


def _is_on(value: Any) -> bool:
    """Return whether a value asks for anything. A number that is a size or a factor does not if it is 1."""
    if isinstance(value, dict):
        return bool(value.get("enabled", any(map(_is_on, value.values()))))
    return value is True or (bool(value) and value != 1)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)  # a run reads its file more than once
