"""The fused cross-entropy with a double backward, which also holds only a chunk of the logits.

With logits z = hWᵀ + b, probabilities p, one-hot targets y and token weights w, the gradient in z is G = w(p
- y). A direction in (h, W, b) changes the logits by some u (`moves` in the code), and the second backward
pass needs G and the Hessian-vector product R = w(diag(p) - ppᵀ)u. One kernel writes G over z, and R over u.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dstrain.kernels.cross_entropy import (
    CHUNK_BYTES,
    add_product,
    cap_in_place,
    linear_cross_entropy,
    pad_vocabulary,
    unpad_vocabulary,
)
from dstrain.kernels.self_check import device_of, usable

RowProduct = Callable[[Tensor, Tensor, Tensor, Tensor, float | None], Tensor]
"""(z, u, targets, token weights, softcap) -> each row's ⟨G, u⟩. It overwrites z with G, and u with R."""

_CACHED_LOGITS = 1 << 19


def twice_differentiable_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_weights: Tensor,
    *,
    softcap: float | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    row_product: RowProduct | None = None,
) -> Tensor:
    """Return `linear_cross_entropy` without label smoothing, in a form that can be differentiated twice.

    That costs one more matmul, since the backward pass computes the logits again. `row_product` forces
    `eager` or `launch`; by default it is the fastest that works on the device.
    """
    if row_product is None:
        row_product = launch if usable("cross-entropy Hessian", self_check, hidden.device) else eager
    labels: dict[str, Any] = {"targets": targets, "token_weights": token_weights, "softcap": softcap}
    loss = partial(linear_cross_entropy, **labels, chunk_bytes=chunk_bytes)
    chunk_rows = max(1, chunk_bytes // (2 * len(weight) * weight.element_size()))  # z and u share the chunk

    def products(logits: Tensor, moves: Tensor, rows: slice) -> Tensor:
        return row_product(logits, moves, targets[rows], token_weights[rows], softcap)

    return _Loss.apply(hidden, weight, bias, loss, products, chunk_rows)


class _Loss(torch.autograd.Function):
    """The loss. Its backward pass is `_Gradient`, which autograd can differentiate again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, loss: Any, *rest: Any
    ) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.arguments = loss, *rest
        return loss(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *_Gradient.apply(*ctx.saved_tensors, scale, ctx.needs_input_grad[:3], *ctx.arguments), *[
            None
        ] * 3


class _Gradient(torch.autograd.Function):
    """`scale` times the loss's gradients in the hidden states, the weight and the bias."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        *inputs, scale, ctx.wanted, loss, ctx.products, ctx.chunk_rows = arguments
        ctx.save_for_backward(*inputs, scale)
        ctx.set_materialize_grads(False)
        leaves = [
            x.detach().requires_grad_() if want else x for x, want in zip(inputs, ctx.wanted, strict=True)
        ]
        with torch.enable_grad():
            chosen = [leaf for leaf, want in zip(leaves, ctx.wanted, strict=True) if want]
            grads = iter(torch.autograd.grad(loss(*leaves), chosen, scale))
        return tuple(next(grads) if want else None for want in ctx.wanted)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, scale = ctx.saved_tensors
        along_hidden, along_weight, along_bias = direction
        want_hidden, want_weight, want_bias = ctx.wanted
        exact, vocabulary = torch.promote_types(weight.dtype, torch.float32), len(weight)
        weight, bias, along_weight, along_bias = map(pad_vocabulary, (weight, bias, along_weight, along_bias))
        along_hidden = torch.zeros_like(hidden) if along_hidden is None else along_hidden
        grad_hidden, grad_weight, grad_scale = torch.empty_like(hidden), None, torch.zeros_like(scale)
        grad_bias = weight.new_zeros(len(weight), dtype=exact)

        for start in range(0, max(len(hidden), 1), ctx.chunk_rows):
            rows = slice(start, start + ctx.chunk_rows)
            logits = torch.nn.functional.linear(hidden[rows], weight, bias)
            moves = torch.nn.functional.linear(along_hidden[rows], weight, along_bias)
            if along_weight is not None:
                moves.addmm_(hidden[rows], along_weight.T)
            grad_scale += ctx.products(logits[:, :vocabulary], moves[:, :vocabulary], rows).sum()
            grad_hidden[rows] = moves @ weight
            if along_weight is not None:
                grad_hidden[rows].addmm_(logits, along_weight)
            if want_weight:
                grad_weight = add_product(grad_weight, moves.T, hidden[rows], exact)
                grad_weight = add_product(grad_weight, logits.T, along_hidden[rows], exact)
            if want_bias:
                grad_bias += moves.sum(0, dtype=exact)
            del logits, moves  # or two chunks would be alive during the next matmul

        of_head = unpad_vocabulary(vocabulary, grad_weight), unpad_vocabulary(vocabulary, grad_bias)
        grads = zip((grad_hidden, *of_head), (want_hidden, want_weight, want_bias), strict=True)
        scaled = [
            grad.mul_(scale).to(weight.dtype) if grad is not None and want else None for grad, want in grads
        ]
        return *scaled, grad_scale, *[None] * 4


def eager(logits: Tensor, moves: Tensor, targets: Tensor, weights: Tensor, softcap: float | None) -> Tensor:
    """Return each row's ⟨G, u⟩, and overwrite `logits` with G and `moves` with R, in plain PyTorch.

    `logits` (z) and `moves` (u) are [rows, vocabulary]. `targets` and `weights` are [rows].
    """
    block = max(1, _CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    blocks = zip(*(part.split(block) for part in (logits, moves, targets, weights)), strict=True)
    return torch.cat([_block_products(z, u, y[:, None], w[:, None], softcap) for z, u, y, w in blocks])


def _block_products(
    logits: Tensor, moves: Tensor, targets: Tensor, weights: Tensor, cap: float | None
) -> Tensor:
    exact = torch.promote_types(logits.dtype, torch.float32)
    capped, move = logits.to(exact), moves.to(exact)
    if cap:
        slope = cap_in_place(capped, cap)
        move *= slope
    p = capped.softmax(1)
    mean_move = (p * move).sum(1, keepdim=True)
    alignment = weights * (mean_move - move.gather(1, targets))
    product = (move - mean_move).mul_(p.mul_(weights))
    grad = p.scatter_add_(1, targets, -weights.to(exact))
    if cap:  # the chain rule, with the cap's own second derivative
        product = product * slope - 2 / cap**2 * capped * grad * move
        grad *= slope
    logits.copy_(grad)
    moves.copy_(product)
    return alignment.squeeze(1)


def launch(logits: Tensor, moves: Tensor, targets: Tensor, weights: Tensor, softcap: float | None) -> Tensor:
    """Do what `eager` does, with the Triton kernel."""
    from dstrain.kernels.cross_entropy_hessian_triton import (
        launch_options,
        row_product_kernel,
    )  # needs triton

    rows, vocabulary = logits.shape
    alignments = logits.new_empty(rows, dtype=torch.float32)
    if rows:
        labels = targets.contiguous(), weights.float().contiguous()
        strides, options = (logits.stride(0), moves.stride(0)), launch_options(vocabulary, softcap)
        with device_of(logits):
            row_product_kernel[(rows,)](logits, moves, *labels, alignments, *strides, **options)
    return alignments


def self_check(device: torch.device) -> None:
    """Raise unless `launch` matches `eager` on this device, in fp32, in bf16 and with a soft cap."""
    generator = torch.Generator().manual_seed(0)
    rows, vocabulary = 7, 20_011
    inputs = 3 * torch.randn(2, rows, vocabulary, generator=generator)
    targets = torch.randint(vocabulary, (rows,), generator=generator).to(device)
    weights = torch.rand(rows, generator=generator).to(device)
    for dtype, tolerance, cap in (
        (torch.float32, 1e-3, None),
        (torch.bfloat16, 2e-2, None),
        (torch.bfloat16, 2e-2, 10.0),
    ):
        ours, expected = ([part.to(device, dtype, copy=True) for part in inputs] for _ in range(2))
        alignments = launch(ours[0], ours[1], targets, weights, cap)
        right = eager(expected[0], expected[1], targets, weights, cap)
        torch.testing.assert_close(alignments, right, rtol=1e-3, atol=1e-3)
        torch.testing.assert_close(ours, expected, rtol=tolerance, atol=1e-5)
