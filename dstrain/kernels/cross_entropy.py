"""The LM head and its cross-entropy fused into one operation, which holds only a chunk of the logits.

Each chunk's logits are overwritten by their own gradient, which is at once multiplied into the gradients of
the hidden states and of the head. So the forward pass does all three matmuls, and the backward pass only
scales their results.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dstrain.kernels.matmul import stock_linear
from dstrain.kernels.self_check import device_of, usable

CHUNK_BYTES = 1 << 29
"""The default limit on the size of one chunk of logits."""

_CACHED_LOGITS = 1 << 20
"""A CPU makes its several passes over this many logits at a time, while they are in its cache."""

RowLoss = Callable[..., Tensor]
"""A loss on one chunk: (logits [rows, vocabulary], those rows of each label) -> losses [rows].

It must overwrite the logits with the gradient of the losses' sum.
"""


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    token_weights: Tensor,
    smoothing: float = 0.0,
    smoothing_weights: Tensor | None = None,
    *,
    softcap: float | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    row_loss: RowLoss | None = None,
) -> Tensor:
    """Return the weighted sum of cross-entropies of `F.linear(hidden, weight, bias)`, in float32.

    A token adds (1 - smoothing) * w * CE + smoothing * s * (-mean log p), with the mean over the vocabulary.

    Args:
        hidden: [tokens, width], the LM head's input.
        weight: [vocabulary, width].
        bias: [vocabulary], or None.
        targets: [tokens], each token's row of `weight`.
        token_weights: [tokens], w above.
        smoothing: The label-smoothing rate.
        smoothing_weights: [tokens], s above. By default, w.
        softcap: If given as c, each logit x becomes c * tanh(x / c).
        chunk_bytes: The limit on the size of the logits that exist at once.
        row_loss: `eager` or `launch`, to force one. By default, the fastest that works on the device.

    Example:
        >>> hidden, weight, targets = torch.randn(5, 4), torch.randn(9, 4), torch.arange(5)
        >>> fused = linear_cross_entropy(hidden, weight, None, targets, torch.ones(5))
        >>> torch.allclose(fused, F.cross_entropy(hidden @ weight.T, targets, reduction="sum"))
        True
    """
    row_loss = partial(row_loss or _fastest(hidden.device), softcap=softcap)
    if smoothing_weights is None:
        smoothing_weights = token_weights
    labels = (targets, token_weights * (1 - smoothing), smoothing_weights * smoothing)
    return linear_loss(hidden, weight, bias, labels, row_loss, chunk_bytes)


@torch.no_grad()
def token_cross_entropies(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, softcap: float | None = None
) -> Tensor:
    """Return each token's cross-entropy as float32 [tokens], without a gradient.

    The arguments are those of `linear_cross_entropy`.
    """
    fastest = _fastest(hidden.device)
    losses = hidden.new_zeros(len(hidden), dtype=torch.float32)

    def keep(logits: Tensor, targets: Tensor, losses: Tensor) -> Tensor:
        ones = torch.ones_like(losses)
        return losses.copy_(fastest(logits, targets, ones, torch.zeros_like(ones), softcap))

    linear_loss(hidden, weight, bias, (targets, losses), keep)
    return losses


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: tuple[Tensor, ...],
    row_loss: RowLoss,
    chunk_bytes: int = CHUNK_BYTES,
) -> Tensor:
    """Sum any `row_loss` over the logits `F.linear(hidden, weight, bias)`, a chunk of tokens at a time.

    Each tensor in `labels` has a row for each token, and `row_loss` gets the chunk's rows of each. The sum
    can be differentiated once, with respect to `hidden`, `weight` and `bias`.
    """
    chunk_rows = max(1, chunk_bytes // (len(weight) * weight.element_size()))
    return _LinearCrossEntropy.apply(
        hidden, weight, bias, labels, chunk_rows, row_loss, torch.is_grad_enabled()
    )


def _fastest(device: torch.device) -> RowLoss:
    return launch if usable("cross-entropy", self_check, device) else eager


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: tuple[Tensor, ...],
        chunk_rows: int,
        row_loss: RowLoss,
        training: bool,
    ) -> Tensor:
        want_hidden, want_weight, want_bias = (training and want for want in ctx.needs_input_grad[:3])
        exact, vocabulary = torch.promote_types(weight.dtype, torch.float32), len(weight)
        weight, bias = pad_vocabulary(weight), pad_vocabulary(bias)
        loss = hidden.new_zeros((), dtype=exact)
        grad_hidden = torch.empty_like(hidden) if want_hidden else None
        grad_bias = weight.new_zeros(len(weight), dtype=exact) if want_bias else None
        grad_weight = None

        for start in range(0, max(len(hidden), 1), chunk_rows):
            rows = slice(start, start + chunk_rows)
            logits = stock_linear(hidden[rows], weight, bias)
            loss += row_loss(logits[:, :vocabulary], *(label[rows] for label in labels)).sum()
            if grad_hidden is not None:
                grad_hidden[rows] = stock_linear(logits, weight.T)
            if grad_bias is not None:
                grad_bias += logits.sum(0, dtype=exact)
            if want_weight:
                grad_weight = add_product(grad_weight, logits.T, hidden[rows], exact)
            del logits  # or two chunks would be alive during the next matmul

        grads = grad_hidden, *(unpad_vocabulary(vocabulary, grad) for grad in (grad_weight, grad_bias))
        ctx.grads = [grad if grad is None else grad.to(weight.dtype) for grad in grads]
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # With no other reference to them, autograd can add a tied embedding's gradient to these in place.
        grads = ctx.grads
        del ctx.grads
        return *(grad if grad is None else grad.mul_(grad_loss) for grad in grads), None, None, None, None


def pad_vocabulary(table: Any) -> Any:
    """Pad an LM head's weight or bias with rows of zeros, to the multiple of 8 that tensor cores need.

    Only 16-bit CUDA tensors are padded. The new rows' logits are zero, which is also their gradient.
    """
    if table is None or not table.is_cuda or table.element_size() > 2 or not len(table) % 8:
        return table
    return F.pad(table, (0, 0) * (table.dim() - 1) + (0, -len(table) % 8))


def unpad_vocabulary(vocabulary: int, table: Tensor | None) -> Tensor | None:
    """Remove the rows that `pad_vocabulary` added.

    An unpadded table is returned itself, since a view would keep autograd from adding to a gradient in place.
    """
    return table if table is None or len(table) == vocabulary else table[:vocabulary]


def add_product(total: Tensor | None, left: Tensor, right: Tensor, exact: torch.dtype) -> Tensor:
    """Return `total + left @ right`, accumulated in the dtype `exact`, in place where `total` has it.

    If `total` is None the product keeps its own dtype, so a loss of one chunk makes no copy in `exact`.
    """
    if total is None:
        return stock_linear(left, right.T)
    total = total.to(exact)
    if left.dtype == exact:
        return total.addmm_(left, right)
    if usable("fp32 accumulation", accumulation_self_check, left.device):
        return _accumulate(total, left, right)
    pieces = 8  # keeps the low-precision product small
    for total_piece, left_piece in zip(total.chunk(pieces), left.chunk(pieces), strict=True):
        total_piece += stock_linear(left_piece, right.T)
    return total


def _accumulate(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def accumulation_self_check(device: torch.device) -> None:
    """Raise unless `torch.addmm` can add a bf16 product into an fp32 tensor on this device."""
    total, left, right = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    left, right = left.bfloat16().T, right.bfloat16()
    expected = total + left.float() @ right.float()
    _accumulate(total, left, right)
    torch.testing.assert_close(total, expected, rtol=1e-3, atol=1e-3)


def cap_in_place(logits: Tensor, softcap: float) -> Tensor:
    """Replace each logit x by softcap * tanh(x / softcap), and return that function's derivative at each."""
    slope = 1 - logits.div_(softcap).tanh_().square()
    logits.mul_(softcap)
    return slope


def eager(
    logits: Tensor, targets: Tensor, on_target: Tensor, uniform: Tensor, softcap: float | None = None
) -> Tensor:
    """Return each row's cross-entropy, and overwrite `logits` with its gradient, in plain PyTorch.

    Args:
        logits: [rows, vocabulary].
        targets: [rows], each row's target column.
        on_target: [rows], the weight of the cross-entropy with the target.
        uniform: [rows], the weight of the cross-entropy with the uniform distribution (label smoothing).
        softcap: As in `linear_cross_entropy`.
    """
    block = max(1, _CACHED_LOGITS // logits.shape[1] if logits.is_cpu else len(logits))
    blocks = zip(*(part.split(block) for part in (logits, targets, on_target, uniform)), strict=True)
    return torch.cat([_block_loss(x, y, target, even, softcap) for x, y, target, even in blocks])


def _block_loss(
    logits: Tensor, targets: Tensor, on_target: Tensor, uniform: Tensor, softcap: float | None
) -> Tensor:
    work = logits.to(torch.promote_types(logits.dtype, torch.float32))
    slope = cap_in_place(work, softcap) if softcap else None
    targets, on_target, uniform = targets[:, None], on_target[:, None], uniform[:, None]
    work -= work.amax(1, keepdim=True)
    expected_logit = on_target * work.gather(1, targets) + uniform * work.mean(1, keepdim=True)
    partition = work.exp_().sum(1, keepdim=True)
    work.mul_((on_target + uniform) / partition).sub_(uniform / work.shape[1])
    work.scatter_add_(1, targets, -on_target.to(work.dtype))
    logits.copy_(work if slope is None else work.mul_(slope))
    return ((on_target + uniform) * partition.log() - expected_logit).squeeze(1)


def launch(
    logits: Tensor, targets: Tensor, on_target: Tensor, uniform: Tensor, softcap: float | None = None
) -> Tensor:
    """Do what `eager` does, with the Triton kernel."""
    from dstrain.kernels.cross_entropy_triton import launch_options, row_loss_kernel  # needs triton

    rows, vocabulary = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    labels = (targets.contiguous(), on_target.float().contiguous(), uniform.float().contiguous())
    if rows:
        options = launch_options(vocabulary, softcap)
        with device_of(logits):
            row_loss_kernel[(rows,)](logits, *labels, losses, logits.stride(0), **options)
    return losses


def self_check(device: torch.device) -> None:
    """Raise unless `launch` matches `eager` on this device, in fp32, in bf16 and with a soft cap."""
    generator = torch.Generator().manual_seed(0)
    rows, vocabulary = 7, 20_011
    logits = 3 * torch.randn(rows, vocabulary, generator=generator)
    targets = torch.randint(vocabulary, (rows,), generator=generator).to(device)
    on_target, uniform = torch.rand(2, rows, generator=generator).to(device)
    for dtype, tolerance, cap in (
        (torch.float32, 1e-4, None),
        (torch.bfloat16, 2e-2, None),
        (torch.bfloat16, 2e-2, 10.0),
    ):
        grad, expected_grad = (logits.to(device, dtype, copy=True) for _ in range(2))
        losses = launch(grad, targets, on_target, uniform, cap)
        expected = eager(expected_grad, targets, on_target, uniform, cap)
        torch.testing.assert_close(losses, expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(grad, expected_grad, rtol=tolerance, atol=1e-7)
