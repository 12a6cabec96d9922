"""Read a run's DeepSpeed JSON config, check it against the run's YAML config, and fill in the rest."""

import json
import logging
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.config.schema import TrainConfig
from dstrain.config.shipped import shipped_folder
from dstrain.config.yaml_text import plain_copy, read_limited
from dstrain.errors import UserError, did_you_mean, first_line

log = logging.getLogger(__name__)

DeepSpeedConfig = dict[str, Any]

_HIERARCHY = "zero_hpz_partition_size"
_QUANTISING = ("zero_quantized_weights", "zero_quantized_nontrainable_weights", "zero_quantized_gradients")
_REDUCED_IN = {"fp32": "fp32", "bf16": "bf16", "bfp16": "bf16", "fp16": "fp16"}

_SET_IN_YAML = {
    "optimizer": "train.lr, train.betas, train.eps and train.weight_decay",
    "scheduler": "train.schedule and train.warmup_steps",
    "gradient_accumulation_steps": "train.batch_size and train.micro_batch_tokens",
    "train_micro_batch_size_per_gpu": "train.micro_batch_tokens",
}


@dataclass(frozen=True)
class ZeroSettings:
    """The settings of a DeepSpeed config that govern dstrain's all-gathers and reduce-scatters.

    Sizes count elements, not bytes.
    """

    prefetch: int
    """How much may be all-gathered ahead of its use."""
    max_live: int
    """An upper bound on both `prefetch` and `reuse_distance`."""
    reuse_distance: int
    """How much of the most recently used weights may stay gathered while idle, in case of reuse."""
    persistent: int
    """A weight up to this size stays gathered, as long as all such weights fit in `persistent_total`."""
    persistent_total: int
    reduce_bucket: int
    """The size at which a bucket of gradients is reduce-scattered."""
    reduced_in: str
    """The precision in which gradients are summed over the ranks."""
    group_size: int
    """The number of ranks that share a second copy of the weights, or 0 without hierarchical sharding."""

    @classmethod
    def of(cls, config: DeepSpeedConfig, ranks: int) -> "ZeroSettings":
        """Read the settings from a config that `ds_config_for` has completed, for a job of `ranks` ranks."""
        zero, precision = config["zero_optimization"], "bf16" if config["bf16"]["enabled"] else "fp32"
        group_size = int(zero.get(_HIERARCHY, 1))
        is_hierarchical = 1 < group_size < ranks
        if is_hierarchical and ranks % group_size:
            raise UserError(
                f"{_HIERARCHY} is {group_size}, which does not divide the {ranks} ranks. "
                "Set it to the ranks of one node."
            )
        return cls(
            prefetch=int(zero["stage3_prefetch_bucket_size"]),
            max_live=int(zero["stage3_max_live_parameters"]),
            reuse_distance=int(zero.get("stage3_max_reuse_distance", 1e9)),
            persistent=int(zero["stage3_param_persistence_threshold"]),
            persistent_total=int(zero.get("stage3_model_persistence_threshold", sys.maxsize)),
            reduce_bucket=int(zero["reduce_bucket_size"]),
            reduced_in=_REDUCED_IN[config.get("communication_data_type") or precision],
            group_size=group_size * is_hierarchical,
        )


def config_for_deepspeed(config: DeepSpeedConfig) -> DeepSpeedConfig:
    """Return the config to give to DeepSpeed itself, which only holds the shards and updates them.

    dstrain issues the all-gathers and reduce-scatters, so DeepSpeed's gradient buffer, hierarchical sharding
    and quantisation are turned off.
    """
    zero = config["zero_optimization"]
    if asked := [key for key in _QUANTISING if zero.get(key)]:
        log.warning(f"dstrain sends weights and gradients unquantised, so {asked[0]} has no effect.")
    kept = {key: value for key, value in zero.items() if key not in (_HIERARCHY, *_QUANTISING)}
    return config | {
        "zero_optimization": kept | {"contiguous_gradients": False},
        "timers": {"throughput": {"enabled": False}},  # this timer waits for the device in every micro-batch
    }


def ds_config_for(name: str, train: TrainConfig, precision: str, width: int) -> DeepSpeedConfig:
    """Read a DeepSpeed config, and add what the YAML decides and the buffer sizes that the file leaves out.

    Args:
        name: The name of a shipped config, or the path of a JSON file.
        precision: `bf16` or `fp32`.
        width: The model's hidden size. The default buffers are sized in layers of this width.
    """
    config = read_ds_config(name, train, precision)
    layer = max(12 * width**2, 1 << 20)
    sized = {
        "reduce_bucket_size": layer,
        "stage3_prefetch_bucket_size": layer,
        "stage3_max_live_parameters": 3 * layer,  # or DeepSpeed fetches ahead until it holds a billion
        "sub_group_size": layer,
        "stage3_param_persistence_threshold": 10 * width,  # biases and norms
    }
    return {
        "data_types": {"grad_accum_dtype": "fp32"},
        **({"communication_data_type": "fp32"} if train.reduce_in_fp32 else {}),
        **{key: value for key, value in config.items() if key not in (*_SET_IN_YAML, "train_batch_size")},
        "zero_optimization": {**sized, **config["zero_optimization"]},
        "bf16": {**config.get("bf16", {}), "enabled": precision == "bf16"},
        "fp16": {"enabled": False},
        "gradient_clipping": train.max_grad_norm,
        "managed_gradient_accumulation": False,  # the number of micro-batches varies from step to step
        "train_micro_batch_size_per_gpu": 1,  # required, but only DeepSpeed's statistics use it
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam would need a compiler
    }


def read_ds_config(name: str, train: TrainConfig, precision: str) -> DeepSpeedConfig:
    """Read the shipped config or JSON file `name`, without its "auto" values.

    Raises `UserError` if it asks for what dstrain does not support, or contradicts `train` or `precision`.
    """
    shipped = {path.stem: path for path in shipped_folder("ds_configs").glob("*.json")}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise UserError(
            f"deepspeed: '{name}' is neither a file nor a shipped config. {did_you_mean(name, shipped)}"
        )
    try:
        config = _without_auto(plain_copy(json.loads(read_limited(path)), name))
        _check(config, name, train, precision)
    except (ValueError, AttributeError, RecursionError) as error:
        raise UserError(f"{name} is not a DeepSpeed JSON config: {first_line(error)}.") from None
    return config


def _without_auto(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_auto(inner) for key, inner in value.items() if inner != "auto"}


def _check(config: DeepSpeedConfig, name: str, train: TrainConfig, precision: str) -> None:
    zero = config.get("zero_optimization", {})
    if zero.get("stage") != 3:
        raise UserError(
            f"{name} asks for ZeRO stage {zero.get('stage', 0)}, but dstrain runs stage 3 only. "
            "For a model that fits on each device, deepspeed=zero3_resident keeps the weights gathered."
        )
    if any((zero.get(key) or {}).get("device") == "nvme" for key in ("offload_param", "offload_optimizer")):
        raise UserError(f"{name} offloads to NVMe, which dstrain cannot checkpoint. Offload to the CPU.")
    reduced_in = config.get("communication_data_type")
    if reduced_in not in (None, *(["fp32"] if train.reduce_in_fp32 else _REDUCED_IN)):
        raise UserError(
            f"{name} sets communication_data_type to {json.dumps(reduced_in)}. "
            f"It must be {'fp32, as train.reduce_in_fp32 says' if train.reduce_in_fp32 else 'fp32 or bf16'}."
        )
    for key, settings in _SET_IN_YAML.items():
        value = config.get(key)
        # A section that only names a type leaves every value to the trainer.
        if value.get("params") if isinstance(value, dict) else value:
            raise UserError(f"{name} sets {key} to {json.dumps(value)}. Remove it: {settings} decide that.")
    norm, batch = train.max_grad_norm, train.examples_per_step
    stated = [
        ("gradient_clipping", config.get("gradient_clipping"), norm, "max_grad_norm", norm),
        ("train_batch_size", config.get("train_batch_size"), batch, "batch_size", batch),
        ("bf16.enabled", config.get("bf16", {}).get("enabled"), precision == "bf16", "precision", precision),
        ("fp16.enabled", config.get("fp16", {}).get("enabled"), False, "precision", precision),
        ("optimizer.type", config.get("optimizer", {}).get("type"), "AdamW", "optimiser", "AdamW"),
    ]
    for key, value, agreeing, setting, ours in stated:
        if value is not None and value != agreeing:
            raise UserError(
                f"{name} sets {key} to {json.dumps(value)}, but the run's {setting} is {ours}. "
                "Make them agree, or remove the key from the JSON."
            )
