"""The Triton kernels that `range_attention.range_attention` runs: FlashAttention-2, over runs of tiles.

A program owns BLOCK tokens of one head, and walks the runs of their tile STEP tokens at a time. Both sizes
divide TILE. States are contiguous [tokens, heads, WIDTH], and are padded with zeros to PADDED as they load.
Log-sums and deltas are fp32 [heads, tokens]. Scores and log-sums are in base 2.
"""

import math
from collections.abc import Iterator

import triton
import triton.language as tl

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Triton would otherwise compile anew for values that are 1 or divide by 16.
_kernel = triton.jit(do_not_specialize=["tokens", "heads", "key_heads"])
_SIZES = {
    (2, 64): (64, 64, 4, 2),
    (2, 128): (64, 32, 4, 2),
    (2, 256): (32, 32, 8, 2),
    (4, 16): (64, 64, 4, 2),
    (4, 64): (32, 32, 4, 2),
    (4, 128): (32, 16, 4, 2),
    (4, 256): (16, 16, 4, 1),
}
"""BLOCK, STEP, warps and pipeline stages, by an element's bytes and the widest head that they are for.

They are chosen to fit the 99 KiB of shared memory of cards such as the L40, and to spill few registers.
"""


def launch_options(width: int, itemsize: int) -> dict[str, int]:
    """Return the kernels' constants other than TILE, and their options, for heads of this width."""
    fitting = min((size, widest) for size, widest in _SIZES if size == itemsize and width <= widest)
    sizes = dict(zip(("BLOCK", "STEP", "num_warps", "num_stages"), _SIZES[fitting], strict=True))
    padded = max(16, triton.next_power_of_2(width))  # `tl.dot` sums over at least 16 elements
    return {"WIDTH": width, "PADDED": padded, **sizes}


def _interpreted_range(start: tl.tensor, end: tl.tensor, step: int = 1) -> Iterator[tl.tensor]:
    while start < end:
        yield start
        start += step


# A GPU prefetches only in `for` loops, but Triton 3.6's interpreter fails on a range between tensors.
_range = _interpreted_range if _INTERPRETED else tl.range


@triton.jit
def _dot(left, right, total=None):  # type: ignore[no-untyped-def]
    """Return `total` + `left` @ `right` in fp32, with `left` rounded to the dtype of `right`."""
    left = left.to(right.dtype)
    if _INTERPRETED:  # the interpreter would multiply the bits of bf16 as integers
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, total, input_precision="tf32x3")  # the default keeps 11 bits of an fp32 input


@triton.jit
def _layout(start, head, tokens, heads, ROWS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return the offsets [ROWS, PADDED] of one head's states from the token `start` on, and which exist."""
    row, column = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    first = (start.to(tl.int64) * heads + head) * WIDTH  # states can pass 2**31 elements
    return first + (row * heads * WIDTH + column), (start + row < tokens) & (column < WIDTH)


@triton.jit
def _load_bounds(bounds_ptr, queries, tokens):  # type: ignore[no-untyped-def]
    """Return the start and end of each query's two ranges. Queries beyond the last token see nothing."""
    own, inside = bounds_ptr + 4 * queries, queries < tokens
    return (
        tl.load(own, mask=inside, other=0),
        tl.load(own + 1, mask=inside, other=0),
        tl.load(own + 2, mask=inside, other=0),
        tl.load(own + 3, mask=inside, other=0),
    )


@triton.jit
def _scores(left, right, scale, bounds, keys):  # type: ignore[no-untyped-def]
    """Return the scaled products of two sets of states, with -inf where `keys` are outside `bounds`."""
    seen = ((bounds[0] <= keys) & (keys < bounds[1])) | ((bounds[2] <= keys) & (keys < bounds[3]))
    return tl.where(seen, _dot(left, tl.trans(right)) * (scale * _LOG2_E), -float("inf"))


@_kernel
def range_forward_kernel(  # type: ignore[no-untyped-def]
    query_ptr, key_ptr, value_ptr, output_ptr, log_sum_ptr,
    bounds_ptr, offsets_ptr, runs_ptr, tokens, heads, key_heads, scale,
    TILE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Store the output and the log-sums of a block of queries, by an online softmax."""
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    queries, key_head = first + tl.arange(0, BLOCK), head // (heads // key_heads)
    own, is_own = _layout(first, head, tokens, heads, BLOCK, WIDTH, PADDED)
    query = tl.load(query_ptr + own, mask=is_own, other=0.0)
    bounds = _load_bounds(bounds_ptr, queries[:, None], tokens)

    # Finite, since a query may see nothing in its first tiles, and -inf less -inf is NaN.
    peak = tl.full((BLOCK,), -1e30, tl.float32)
    total = tl.full((BLOCK,), 0.0, tl.float32)
    output = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    offsets_ptr += first // TILE
    for run in _range(tl.load(offsets_ptr), tl.load(offsets_ptr + 1)):
        for start in _range(tl.load(runs_ptr + 2 * run), tl.load(runs_ptr + 2 * run + 1), STEP):
            place, inside = _layout(start, key_head, tokens, key_heads, STEP, WIDTH, PADDED)
            key = tl.load(key_ptr + place, mask=inside, other=0.0)
            value = tl.load(value_ptr + place, mask=inside, other=0.0)
            scores = _scores(query, key, scale, bounds, start + tl.arange(0, STEP)[None, :])
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            output = _dot(weights, value, output * decay[:, None])
            peak = new_peak

    total = tl.where(queries < tokens, total, 1.0)
    tl.store(output_ptr + own, output / total[:, None], mask=is_own)
    tl.store(log_sum_ptr + head.to(tl.int64) * tokens + queries, peak + tl.log2(total), mask=queries < tokens)


@_kernel
def range_query_gradient_kernel(  # type: ignore[no-untyped-def]
    query_ptr, key_ptr, value_ptr, output_grad_ptr, log_sum_ptr, delta_ptr, output_ptr, query_grad_ptr,
    bounds_ptr, offsets_ptr, runs_ptr, tokens, heads, key_heads, scale,
    TILE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Store the gradient of a block of queries, and their deltas: each output's product with its gradient."""
    first, head = tl.program_id(0) * BLOCK, tl.program_id(1)
    queries, key_head = first + tl.arange(0, BLOCK), head // (heads // key_heads)
    own, is_own = _layout(first, head, tokens, heads, BLOCK, WIDTH, PADDED)
    query = tl.load(query_ptr + own, mask=is_own, other=0.0)
    output = tl.load(output_ptr + own, mask=is_own, other=0.0)
    output_grad = tl.load(output_grad_ptr + own, mask=is_own, other=0.0)
    bounds = _load_bounds(bounds_ptr, queries[:, None], tokens)
    rows = head.to(tl.int64) * tokens + queries
    log_sum = tl.load(log_sum_ptr + rows, mask=queries < tokens, other=0.0)
    delta = tl.sum(output.to(tl.float32) * output_grad.to(tl.float32), 1)
    tl.store(delta_ptr + rows, delta, mask=queries < tokens)

    query_grad = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    offsets_ptr += first // TILE
    for run in _range(tl.load(offsets_ptr), tl.load(offsets_ptr + 1)):
        for start in _range(tl.load(runs_ptr + 2 * run), tl.load(runs_ptr + 2 * run + 1), STEP):
            place, inside = _layout(start, key_head, tokens, key_heads, STEP, WIDTH, PADDED)
            key = tl.load(key_ptr + place, mask=inside, other=0.0)
            value = tl.load(value_ptr + place, mask=inside, other=0.0)
            scores = _scores(query, key, scale, bounds, start + tl.arange(0, STEP)[None, :])
            weights = tl.exp2(scores - log_sum[:, None])
            score_grad = weights * (_dot(output_grad, tl.trans(value)) - delta[:, None])
            query_grad = _dot(score_grad, key, query_grad)

    tl.store(query_grad_ptr + own, query_grad * scale, mask=is_own)


@_kernel
def range_key_gradient_kernel(  # type: ignore[no-untyped-def]
    query_ptr, key_ptr, value_ptr, output_grad_ptr, log_sum_ptr, delta_ptr, key_grad_ptr, value_grad_ptr,
    bounds_ptr, offsets_ptr, runs_ptr, tokens, heads, key_heads, scale,
    TILE: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Store the gradients of a block of keys and values, summed over the query heads that share them.

    Here the scores are [keys, queries], so that no intermediate result has to be transposed.
    """
    first, key_head = tl.program_id(0) * BLOCK, tl.program_id(1)
    keys, group = first + tl.arange(0, BLOCK), heads // key_heads
    own, is_own = _layout(first, key_head, tokens, key_heads, BLOCK, WIDTH, PADDED)
    key = tl.load(key_ptr + own, mask=is_own, other=0.0)
    value = tl.load(value_ptr + own, mask=is_own, other=0.0)

    key_grad = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    value_grad = tl.full((BLOCK, PADDED), 0.0, tl.float32)
    offsets_ptr += first // TILE
    for head in _range(key_head * group, (key_head + 1) * group):
        for run in _range(tl.load(offsets_ptr), tl.load(offsets_ptr + 1)):
            for start in _range(tl.load(runs_ptr + 2 * run), tl.load(runs_ptr + 2 * run + 1), STEP):
                queries = start + tl.arange(0, STEP)
                place, inside = _layout(start, head, tokens, heads, STEP, WIDTH, PADDED)
                query = tl.load(query_ptr + place, mask=inside, other=0.0)
                output_grad = tl.load(output_grad_ptr + place, mask=inside, other=0.0)
                bounds = _load_bounds(bounds_ptr, queries[None, :], tokens)
                rows = head.to(tl.int64) * tokens + queries
                log_sum = tl.load(log_sum_ptr + rows, mask=queries < tokens, other=0.0)
                delta = tl.load(delta_ptr + rows, mask=queries < tokens, other=0.0)
                weights = tl.exp2(_scores(key, query, scale, bounds, keys[:, None]) - log_sum[None, :])
                value_grad = _dot(weights, output_grad, value_grad)
                score_grad = weights * (_dot(value, tl.trans(output_grad)) - delta[None, :])
                key_grad = _dot(score_grad, query, key_grad)

    tl.store(key_grad_ptr + own, key_grad * scale, mask=is_own)
    tl.store(value_grad_ptr + own, value_grad, mask=is_own)
