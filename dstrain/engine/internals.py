"""Work that DeepSpeed's update does and does not need. Each shortcut replaces a method of one optimiser."""

from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_NORM_PIECE = 1 << 21


def take_one_norm(zero: Any) -> None:
    """DeepSpeed copies each gradient to float64, and waits for the device in each sub-group."""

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


def clip_within_the_update(zero: Any) -> None:
    """Fused AdamW divides by `grad_scale` as it reads a gradient, which saves a pass over them all."""

    def set_scale(sub_group: int, norm: Tensor) -> None:
        if zero.clip_grad:
            zero.optimizer.grad_scale = zero._combined_grad_scale(norm)

    zero.unscale_and_clip_grads = set_scale


def add_gradients_by_bucket(zero: Any) -> None:
    """DeepSpeed launches a kernel for each shard of a bucket, and asks for its rank each time."""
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


def update_from_gradients_in_place(zero: Any) -> None:
    """A sub-group's gradients already lie side by side, where DeepSpeed would copy them together."""

    def as_one(sub_group: int) -> None:
        flat, first = zero.fp32_partitioned_groups_flat[sub_group], zero.averaged_gradients[sub_group][0]
        flat.grad = first.as_strided(flat.shape, (1,)).to(flat.dtype)

    zero._prepare_fp32_grad_for_sub_group = as_one
