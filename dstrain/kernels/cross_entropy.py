"""A vocabulary head and its cross-entropy in one operation, which holds only a chunk of the logits.

Each chunk's logits are overwritten by their own gradient, and multiplied into the gradients of the
hidden states and the head at once. So the forward pass does all three matmuls, and backward only scales.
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
"""The most that the logits of one chunk may take."""

_CACHED_LOGITS = 1 << 20
"""A CPU makes its several passes over this many logits at a time, while they are in its cache."""

RowLoss = Callable[..., Tensor]
"""(logits, the rows' part of each label) -> each row's loss. Leaves the gradient in `logits`."""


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
    """The float32 sum over tokens of (1 - smoothing) * w * CE + smoothing * s * (-mean log p).

    w is `token_weights`, and s is `smoothing_weights`, or w if there are none. With a `softcap` c, a
    logit x counts as c * tanh(x / c).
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
    """Each token's cross-entropy in float32, without a gradient."""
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
    """The sum of any `row_loss` over the head's logits. Each label has a row for each token."""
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
        weight, bias = aligned(weight), aligned(bias)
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

        grads = (grad_hidden, cut_to(vocabulary, grad_weight), cut_to(vocabulary, grad_bias))
        ctx.grads = [grad if grad is None else grad.to(weight.dtype) for grad in grads]
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # Letting go of the gradients allows autograd to add a tied embedding's to them in place.
        grads = ctx.grads
        del ctx.grads
        return *(grad if grad is None else grad.mul_(grad_loss) for grad in grads), None, None, None, None


def aligned(table: Any) -> Any:
    """A head's weight or bias, with rows of zeros up to the multiple of 8 that tensor cores need.

    Their logits are zeros too, which is also their gradient.
    """
    if table is None or not table.is_cuda or table.element_size() > 2 or not len(table) % 8:
        return table
    return F.pad(table, (0, 0) * (table.dim() - 1) + (0, -len(table) % 8))


def cut_to(vocabulary: int, table: Tensor | None) -> Tensor | None:
    """Undo `aligned`. A needless view would keep autograd from adding to a gradient in place."""
    return table if table is None or len(table) == vocabulary else table[:vocabulary]


def add_product(total: Tensor | None, left: Tensor, right: Tensor, exact: torch.dtype) -> Tensor:
    """total + left @ right, summed in `exact`. A lone product needs no copy in that precision."""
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
    total, left, right = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    left, right = left.bfloat16().T, right.bfloat16()
    expected = total + left.float() @ right.float()
    _accumulate(total, left, right)
    torch.testing.assert_close(total, expected, rtol=1e-3, atol=1e-3)


def cap_in_place(logits: Tensor, softcap: float) -> Tensor:
    """Soft-cap the logits, and return the cap's slope at each."""
    slope = 1 - logits.div_(softcap).tanh_().square()
    logits.mul_(softcap)
    return slope


def eager(
    logits: Tensor, targets: Tensor, on_target: Tensor, uniform: Tensor, softcap: float | None = None
) -> Tensor:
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
