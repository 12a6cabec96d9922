"""Sparse attention over a packed sequence, in which each query sees two ranges of keys.

That is enough for block diffusion, where a noisy token sees the clean tokens before its block, and its own
block. The attention matrix is cut into square tiles, and the kernels skip those with no visible pair.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from dstrain.kernels.self_check import device_of

TILE = 64
"""The side of a tile, in tokens."""
_WIDEST_HEAD = 256


class TileRuns(NamedTuple):
    """The tiles to visit in each row of tiles. Neighbours are joined into runs, which a GPU can prefetch."""

    offsets: Tensor
    """[rows + 1]: the runs of row i are `runs[offsets[i] : offsets[i + 1]]`."""
    runs: Tensor
    """[runs, 2]: each run's start and end, in tokens."""


class KeyRanges:
    """Which keys each query of a packed sequence sees: two disjoint half-open ranges of token indices.

    Build it once for a micro-batch, and share it among the layers. It does not synchronise with the device.

    Args:
        bounds: [tokens, 2, 2], integers on the host: for each query and range, the start and the end. A range
            may be empty (start >= end), but every query must see a key. Queries and keys are the same tokens.
        device: The device that will attend.
    """

    def __init__(self, bounds: Tensor, device: torch.device) -> None:
        is_empty = bounds[..., 0] >= bounds[..., 1]
        bounds = bounds.long().masked_fill(is_empty[..., None], 0)
        if is_empty.all(1).any() or ((bounds < 0) | (bounds > len(bounds))).any():
            raise ValueError("Every query must see a key, and every range must lie within the sequence.")
        tiles = _visible_tiles(bounds)
        self.bounds = _send(bounds, device)
        self.by_query = _runs(tiles, len(bounds), device)
        self.by_key = _runs(tiles.T, len(bounds), device)


def _visible_tiles(bounds: Tensor) -> Tensor:
    """Return whether each [query tile, key tile] holds a visible pair. Empty ranges must be (0, 0)."""
    count = -(-len(bounds) // TILE)
    query_tile = (torch.arange(len(bounds)) // TILE)[:, None]
    # A range adds 1 at its first tile and takes it away after its last, so a running sum counts ranges.
    changes, one = torch.zeros(count, count + 1, dtype=torch.int32), torch.ones((), dtype=torch.int32)
    changes.index_put_((query_tile, bounds[..., 0] // TILE), one, accumulate=True)
    changes.index_put_((query_tile, -(-bounds[..., 1] // TILE)), -one, accumulate=True)
    return changes.cumsum_(1)[:, :count] > 0


def _runs(tiles: Tensor, tokens: int, device: torch.device) -> TileRuns:
    edges = F.pad(tiles, (1, 1)).diff(dim=1)  # in each row, a run's start and its end by turns
    offsets = F.pad(edges.sum(1).cumsum(0) // 2, (1, 0))
    runs = (edges.nonzero()[:, 1] * TILE).clamp(max=tokens).view(-1, 2)
    return TileRuns(_send(offsets, device), _send(runs, device))


def _send(indices: Tensor, device: torch.device) -> Tensor:
    indices = indices.int().contiguous()
    return indices.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else indices


def fits(query: Tensor) -> bool:
    """Return whether the kernels support this query's device, dtype and head width."""
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float32)
        and query.shape[-1] <= _WIDEST_HEAD
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
    )


def range_attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, scale: float | None
) -> Tensor:
    """Attend within `ranges` with the Triton kernels, on [tokens, heads, head width].

    `key` and `value` may have fewer heads, each shared by a group of neighbouring query heads. The scores are
    multiplied by `scale`, or if it is None by 1 / √(head width). The result is differentiable once.
    """
    tokens, heads, width = query.shape
    agree = key.shape == value.shape == (tokens, key.shape[1], width) and heads % key.shape[1] == 0
    if not agree or tokens != len(ranges.bounds):  # the kernels would read beyond their tensors
        shapes = ", ".join(str(list(states.shape)) for states in (query, key, value))
        raise ValueError(f"Cannot attend over {len(ranges.bounds)} tokens with the shapes {shapes}.")
    inputs = (states.to(query.dtype).contiguous() for states in (query, key, value))
    return _RangeAttention.apply(*inputs, ranges, width**-0.5 if scale is None else float(scale))


class _RangeAttention(torch.autograd.Function):
    """Saves one log-sum-exp for each query and head, from which the backward pass recomputes the weights."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, ranges: KeyRanges, scale: float
    ) -> Tensor:
        from dstrain.kernels.range_attention_triton import range_forward_kernel  # needs triton

        tokens, heads, _ = query.shape
        output, log_sums = torch.empty_like(query), query.new_empty(heads, tokens, dtype=torch.float32)
        tensors = query, key, value, output, log_sums, ranges.bounds, *ranges.by_query
        _launch(range_forward_kernel, tensors, heads, scale)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.ranges, ctx.scale = ranges, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        from dstrain.kernels.range_attention_triton import (
            range_key_gradient_kernel,
            range_query_gradient_kernel,
        )

        query, key, value, output, log_sums = (saved.contiguous() for saved in ctx.saved_tensors)
        query_grad, key_grad, value_grad, deltas = map(torch.empty_like, (query, key, value, log_sums))
        shared = query, key, value, output_grad.contiguous(), log_sums, deltas
        # Two kernels, so that each gradient has one writer and needs no atomics. The first fills `deltas`.
        tensors = *shared, output, query_grad, ctx.ranges.bounds, *ctx.ranges.by_query
        _launch(range_query_gradient_kernel, tensors, query.shape[1], ctx.scale)
        tensors = *shared, key_grad, value_grad, ctx.ranges.bounds, *ctx.ranges.by_key
        _launch(range_key_gradient_kernel, tensors, key.shape[1], ctx.scale)
        return query_grad, key_grad, value_grad, None, None


def _launch(kernel: Any, tensors: tuple[Tensor, ...], grid_heads: int, scale: float) -> None:
    """Run a program for each block of tokens and each of `grid_heads`. `tensors` start with query and key."""
    from dstrain.kernels.range_attention_triton import launch_options

    query, key, *_ = tensors
    tokens, heads, width = query.shape
    options = launch_options(width, query.dtype.itemsize)
    grid = -(-tokens // options["BLOCK"]), grid_heads
    with device_of(query):
        kernel[grid](*tensors, tokens, heads, key.shape[1], scale, TILE=TILE, **options)


def visible(bounds: Tensor) -> Tensor:
    """Return the dense mask [queries, keys] that the `bounds` of a `KeyRanges` stand for.

    Example:
        >>> visible(torch.tensor([[[0, 1], [2, 3]], [[0, 0], [1, 2]], [[0, 3], [0, 0]]])).int().tolist()
        [[1, 0, 1], [0, 1, 0], [1, 1, 1]]
    """
    keys = torch.arange(len(bounds), device=bounds.device)
    return ((bounds[..., :1] <= keys) & (keys < bounds[..., 1:])).any(1)


def eager(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None) -> Tensor:
    """Do what `range_attention` describes in plain PyTorch, with every score, in at least fp32."""
    _, heads, width = query.shape
    wide = torch.promote_types(query.dtype, torch.float32)
    key, value = (states.to(wide).repeat_interleave(heads // states.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.to(wide), key) * (width**-0.5 if scale is None else scale)
    weights = scores.masked_fill(~visible(bounds.to(query.device)), -torch.inf).softmax(2)
    return torch.einsum("hqk,khd->qhd", weights, value).to(query.dtype)


def block_diffusion_bounds(length: int, block_size: int) -> Tensor:
    """Return the bounds of one example's clean copy and then its noisy copy, for checks and benchmarks."""
    start = torch.arange(length) // block_size * block_size
    end, zero = (start + block_size).clamp(max=length), torch.zeros_like(start)
    clean = torch.stack([zero, end, zero, zero], 1)
    noisy = torch.stack([zero, start, length + start, length + end], 1)
    return torch.cat([clean, noisy]).view(-1, 2, 2)


def self_check(device: torch.device) -> None:
    """Raise unless the output and all three gradients on this device match `eager`'s on the CPU."""
    bounds = block_diffusion_bounds(length=68, block_size=4)  # its last tile is partial, and has two runs
    ranges, generator = KeyRanges(bounds, device), torch.Generator().manual_seed(0)
    for dtype, width, tolerance in (torch.bfloat16, 128, 5e-2), (torch.float32, 12, 1e-4):
        *inputs, upstream = (
            torch.randn(len(bounds), heads, width, generator=generator).to(dtype) for heads in (2, 1, 1, 2)
        )
        ours = [states.to(device, copy=True).requires_grad_() for states in inputs]
        plain = [states.requires_grad_() for states in inputs]
        output = range_attention(ours[0], ours[1], ours[2], ranges, None)
        expected = eager(plain[0], plain[1], plain[2], bounds, None)
        torch.testing.assert_close(
            (output, *torch.autograd.grad(output, ours, upstream.to(device))),
            (expected, *torch.autograd.grad(expected, plain, upstream)),
            rtol=tolerance,
            atol=tolerance,
            check_device=False,
        )
