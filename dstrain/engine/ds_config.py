"""Complete a run's DeepSpeed config, and pick out the settings that dstrain's own collectives follow."""

import sys
from dataclasses import dataclass

from dstrain.config.schema import TrainConfig
from dstrain.engine.ds_file import HIERARCHY, DeepSpeedConfig, read_ds_config
from dstrain.errors import UserError

_REDUCED_IN = {"fp32": "fp32", "bf16": "bf16", "bfp16": "bf16", "fp16": "fp16"}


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
        group_size = int(zero.get(HIERARCHY, 1))
        is_hierarchical = 1 < group_size < ranks
        if is_hierarchical and ranks % group_size:
            raise UserError(
                f"{HIERARCHY} is {group_size}, which does not divide the {ranks} ranks. "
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

    dstrain issues the all-gathers and reduce-scatters, so DeepSpeed's gradient buffer and hierarchical
    sharding are turned off.
    """
    kept = {key: value for key, value in config["zero_optimization"].items() if key != HIERARCHY}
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
        **({"communication_data_type": "fp32"} if train.reduce_in_fp32 else {}),
        **config,
        "data_types": {"grad_accum_dtype": "fp32", **config.get("data_types", {})},
        "zero_optimization": {**sized, **config["zero_optimization"]},
        "bf16": {"enabled": precision == "bf16"},  # its other keys could turn off the check for NaN
        "fp16": {"enabled": False},
        "gradient_clipping": train.max_grad_norm,
        "managed_gradient_accumulation": False,  # the number of micro-batches varies from step to step
        "train_micro_batch_size_per_gpu": 1,  # required, but only DeepSpeed's statistics use it
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's CPU Adam would need a compiler
    }
