"""Fake operators that allocate the memory of the real ones, and do none of their arithmetic."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.kernels.simulation import simulated


def _product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_zeros(*left.shape[:-1], right.shape[-1])  # zeros, since untouched pages are not resident


def _grouped_product(left: Tensor, right: Tensor, offs: Tensor, *rest: Any, **options: Any) -> Tensor:
    """A product for each expert. Two matrices give the gradient of all the experts' weights."""
    experts = [len(offs)] if right.dim() == 2 and left.dim() == 2 else []
    return left.new_zeros(*experts, left.shape[-2], right.shape[-1])


@contextmanager
def fake_matmuls() -> Iterator[None]:
    """Within the block, make matmuls on the CPU return zeros without computing anything."""
    kernels: dict[str, Callable[..., Tensor]] = {
        "mm": _product,
        "bmm": _product,
        "_grouped_mm": _grouped_product,
        "addmm": lambda bias, left, right, **scales: _product(left, right),
        "addmm_": lambda total, left, right, **scales: total,
    }
    simulated.fake_matmuls = True
    try:
        with _kernels("CPU", kernels):
            yield
    finally:
        simulated.fake_matmuls = False


@contextmanager
def fake_meta_values() -> Iterator[None]:
    """Within the block, make `.item()` of a tensor on the meta device return 0 instead of raising."""
    kernels: dict[str, Callable[..., Any]] = {
        "_local_scalar_dense": lambda tensor: tensor.new_zeros((), device="cpu").item(),
        # PyTorch's own take only what a GPU does: bf16 for the product, and floats to count.
        "_grouped_mm": _grouped_product,
        "histc": lambda values, bins, *rest, **options: values.new_empty(bins),
    }
    with _kernels("Meta", kernels):
        yield


@contextmanager
def _kernels(device: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    # Under a dispatch mode, autograd would stop adding gradients in place, and so need more memory.
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in kernels.items():
                library.impl(name, kernel, device, allow_override=True)
        yield


@contextmanager
def fake_fused_ops(device: str, dtype: torch.dtype = torch.bfloat16) -> Iterator[list[int]]:
    """Within the block, make attention and dropout save for the backward pass what they would on `device`.

    `device` is "cpu" or "cuda", wherever the tensors really are. The list that is yielded gains the number of
    attention scores of each call that is made with gradients enabled.
    """
    unfused, scores = F.scaled_dot_product_attention, []

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        *rest: Any,
        **options: Any,
    ) -> Tensor:
        if torch.is_grad_enabled():
            scores.append(math.prod(query.shape[:-1]) * key.shape[-2])
        if device == "cpu" and (dropout_p or (attn_mask is not None and attn_mask.requires_grad)):
            return unfused(query, key, value, attn_mask, dropout_p, *rest, **options)
        additive = attn_mask if attn_mask is None else attn_mask.to(query.dtype)
        return _FusedAttention.apply(query, key, value, additive)

    def drop(states: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        return _FusedDropout.apply(states) if training and p else states

    # Stock models call these two directly, also when a checkpointed layer runs again outside any mode.
    real = F.scaled_dot_product_attention, F.dropout, simulated.device
    fake = attend, F.dropout if device == "cpu" and dtype != torch.float32 else drop, device
    try:
        F.scaled_dot_product_attention, F.dropout, simulated.device = fake  # type: ignore[assignment]
        yield scores
    finally:
        F.scaled_dot_product_attention, F.dropout, simulated.device = real


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        rows, heads, tokens, _ = query.shape
        output = query.new_zeros(rows, tokens, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, mask, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        return tuple(torch.zeros_like(tensor) if wanted else None for tensor, wanted in inputs)


class _FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor) -> Tensor:
        ctx.save_for_backward(torch.ones_like(states, dtype=torch.bool))
        return states.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad.clone()
