"""Every use of a DeepSpeed name that is not in its public API. After an upgrade, check this file.

It also monkey-patches one optimiser instance, in `replace_hooks`: dstrain does the all-gathers and
reduce-scatters itself, and DeepSpeed keeps the shards and the update.

`zero` is DeepSpeed's ZeRO-3 optimiser. A partitioned weight is a parameter that ZeRO-3 has sharded.
"""

import importlib
import inspect
import os
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dstrain.errors import DstrainError

PRIVATE_NAMES = {
    "deepspeed.ops": "__compatible_ops__",
    "deepspeed.runtime.zero.parameter_offload": "_remove_module_hooks",
    "deepspeed.runtime.zero.partition_parameters": "_convert_to_deepspeed_param local_device partition "
    "ds_id ds_shape ds_status ds_tensor AVAILABLE NOT_AVAILABLE",
    "deepspeed.runtime.zero.stage3": "__param_id_to_grad_partition _combined_grad_scale _grad_acc_hooks "
    "_fill_missing_grad_partitions _get_fp32_opt_state_partition _get_norm_groups averaged_gradients "
    "_prepare_fp32_grad_for_sub_group clip_grad fp32_partitioned_groups_flat grad_partitions_flat_buffer "
    "offload_optimizer parameter_offload partition_grads persistent_parameters unscale_and_clip_grads",
}
"""By the module that defines them. To replace a method that DeepSpeed has renamed would fail in silence."""

_NORM_PIECE = 1 << 21

shard_of: Callable[[Any], Tensor] = attrgetter("ds_tensor")
"""This rank's part of a partitioned weight."""


def import_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed, and check that it has `PRIVATE_NAMES`. Call this late: it prints as it loads."""
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cpu":
        os.environ.setdefault("LOCAL_SIZE", "1")  # or DeepSpeed runs numactl for every bucket of gradients
    import deepspeed

    for module, names in PRIVATE_NAMES.items():
        if missing := sorted(set(names.split()) - _names_in(module)):
            raise DstrainError(
                f"DeepSpeed {deepspeed.__version__} has no {missing[0]} in {module}, which dstrain uses. "
                "Install dstrain again, to get the DeepSpeed that it requires."
            )
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or DeepSpeed would compile it
    return deepspeed


@cache
def _names_in(module: str) -> set[str]:
    """From its source, since most are attributes that exist only once an engine runs."""
    try:
        return set(re.findall(r"\w+", inspect.getsource(importlib.import_module(module))))
    except ImportError:
        return set()


def partition(partitioner: Any, weight: Any, dtype: torch.dtype) -> None:
    """Turn a meta parameter into a partitioned one with an unfilled shard.

    `zero.Init` would broadcast each whole tensor first. Here the whole tensor is never touched.
    """
    unfilled = torch.empty(weight.shape, dtype=dtype, device=partitioner.local_device)
    torch.utils.swap_tensors(weight, nn.Parameter(unfilled, weight.requires_grad))
    partitioner._convert_to_deepspeed_param(weight)
    weight.partition()


def is_partitioned(weight: Tensor) -> bool:
    """Whether ZeRO-3 has sharded this weight."""
    return hasattr(weight, "ds_tensor")


def whole_shape(weight: Tensor) -> torch.Size:
    """A weight's shape, whether or not it is partitioned."""
    return getattr(weight, "ds_shape", weight.shape)


def is_gathered(weight: Any) -> bool:
    """Whether a partitioned weight is whole on this rank just now."""
    return weight.ds_status is type(weight.ds_status).AVAILABLE


def set_values(weight: Any, values: Tensor, gathered: bool) -> None:
    """Give a partitioned weight its gathered values or a placeholder, and tell DeepSpeed which."""
    statuses = type(weight.ds_status)
    weight.data, weight.ds_status = values, statuses.AVAILABLE if gathered else statuses.NOT_AVAILABLE


def offloads_optimiser(zero: Any) -> bool:
    """Whether the optimiser's state and update are on the CPU."""
    return zero.offload_optimizer


def master_weights(zero: Any) -> list[Tensor]:
    """The flat fp32 tensors that AdamW updates."""
    return zero.fp32_partitioned_groups_flat


def optimiser_shard(zero: Any, weight: Any, moment: str | None) -> Tensor:
    """This rank's fp32 part of a weight or of its moment. Unlike `safe_get_local_*`, it makes no copy."""
    return zero._get_fp32_opt_state_partition(weight, False, moment)[0].detach()


def replace_hooks(zero: Any) -> Callable[[list[Any], list[Tensor]], Any]:
    """Remove DeepSpeed's gathers and reductions, and the needless work in its update.

    Returns the function that takes some weights, and this rank's shards of their reduced gradients.
    """
    zero.parameter_offload._remove_module_hooks()
    zero.persistent_parameters.clear()
    for hook in zero._grad_acc_hooks:
        hook.remove()
    if not zero.offload_optimizer:
        _add_gradients_by_bucket(zero)
        _take_one_norm(zero)
        _clip_within_the_update(zero)
        _update_from_gradients_in_place(zero)
    return zero.partition_grads


def _take_one_norm(zero: Any) -> None:
    """Replace DeepSpeed's gradient norm with one over the flat buffer.

    Its own copies each gradient to float64, and synchronises with the device for each sub-group.
    """

    def norms() -> list[Tensor]:
        flat = zero.grad_partitions_flat_buffer
        if flat.is_cpu:  # its sums are not trees, so a long one loses digits
            squares = torch.stack([(piece := part.float()) @ piece for part in flat.split(_NORM_PIECE)])
        else:
            squares = torch.linalg.vector_norm(flat, dtype=torch.float32)[None].square()
        total = squares.sum(dtype=torch.float64)
        dist.all_reduce(total)
        return [total.sqrt().float()]

    zero._get_norm_groups = norms


def _clip_within_the_update(zero: Any) -> None:
    """Replace DeepSpeed's clipping pass with fused AdamW's `grad_scale`, applied as it reads a gradient."""

    def set_scale(sub_group: int, norm: Tensor) -> None:
        if zero.clip_grad:
            zero.optimizer.grad_scale = zero._combined_grad_scale(norm)

    zero.unscale_and_clip_grads = set_scale


def _add_gradients_by_bucket(zero: Any) -> None:
    """Replace DeepSpeed's gradient accumulation, a kernel for each shard, with one for each bucket."""
    sums, begun = zero._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition, set()

    def add(parameters: list[Any], shards: list[Tensor]) -> None:
        into: dict[Any, tuple[list[Tensor], list[Tensor]]] = defaultdict(lambda: ([], []))
        for parameter, shard in zip(parameters, shards, strict=True):
            targets, sources = into[torch._foreach_add_ if parameter.ds_id in begun else torch._foreach_copy_]
            targets.append(sums[parameter.ds_id])
            sources.append(shard)
            begun.add(parameter.ds_id)
        for operation, tensors in into.items():
            operation(*tensors)

    def end_step() -> None:
        for unused in sums.keys() - begun:
            sums[unused].zero_()
        begun.clear()

    zero.partition_grads, zero._fill_missing_grad_partitions = add, end_step


def _update_from_gradients_in_place(zero: Any) -> None:
    """Replace DeepSpeed's copy of a sub-group's gradients with a view, since they are contiguous."""

    def as_one(sub_group: int) -> None:
        flat, first = zero.fp32_partitioned_groups_flat[sub_group], zero.averaged_gradients[sub_group][0]
        flat.grad = first.as_strided(flat.shape, (1,)).to(flat.dtype)

    zero._prepare_fp32_grad_for_sub_group = as_one
