"""Route linear layers through `kernels.matmul`, on CPUs where PyTorch's own matrix product is slow."""

from typing import Any

import torch
from torch import Tensor, nn

from dstrain.kernels.matmul import has_faster_route, linear


class FasterLinear(nn.Linear):
    """An `nn.Linear` whose forward and backward products go through `kernels.matmul.linear`."""

    def forward(self, states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1])
        return _linear(rows, self.weight, self.bias).view(*states.shape[:-1], self.out_features)


def use_faster_matmuls(network: nn.Module, dtype: torch.dtype) -> None:
    """Turn each plain `nn.Linear` into a `FasterLinear`, if this CPU has a faster route for `dtype`."""
    for module in network.modules():
        if type(module) is nn.Linear and has_faster_route(dtype):
            module.__class__ = FasterLinear


# A custom operator, so that a compiled layer does not depend on which route a shape takes.
@torch.library.custom_op("dstrain::linear", mutates_args=())
def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linear(rows, weight, bias)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weight, bias = inputs
    ctx.wanted = rows.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    ctx.save_for_backward(rows if weight.requires_grad else None, weight)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (rows, weight), (want_rows, want_weight, want_bias) = ctx.saved_tensors, ctx.wanted
    return (
        _linear(grad, weight.T, None) if want_rows else None,
        _linear(grad.T, rows.T, None) if want_weight else None,
        grad.sum(0) if want_bias else None,
    )


_linear.register_autograd(_backward, setup_context=_save)
_linear.register_fake(lambda rows, weight, bias: rows.new_empty(rows.shape[0], weight.shape[0]))
