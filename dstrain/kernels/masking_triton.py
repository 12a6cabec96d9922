"""The Triton kernel that `masking.launch` runs."""

import triton
import triton.language as tl

BLOCK = 2048
WARPS = 16


# Triton would otherwise compile anew for values that are 1 or divide by 16.
@triton.jit(do_not_specialize=["count", "mask_id", "seed", "step"])
def mask_kernel(  # type: ignore[no-untyped-def]
    ids_ptr,
    maskable_ptr,
    position_ptr,
    span_ptr,
    example_ptr,
    stream_ptr,
    threshold_ptr,
    weight_ptr,
    noised_ptr,
    loss_weight_ptr,
    scored_ptr,
    scored_count_ptr,
    count,
    mask_id,
    seed,
    step,
    BLOCK: tl.constexpr,
):
    """Mask `count` tokens. The pointers are the ids, the fields of `MaskSpec`, then those of `Masked`."""
    # One program walks all blocks, which keeps the scored positions in order.
    start = tl.zeros((), tl.int32)
    found = tl.zeros((), tl.int32)
    while start < count:
        token = start + tl.arange(0, BLOCK)
        inside = token < count
        span = tl.load(span_ptr + token, mask=inside, other=0)
        word, _, _, _ = tl.philox(
            seed,
            (tl.zeros_like(span) + step).to(tl.uint32),
            tl.load(example_ptr + span).to(tl.uint32),
            tl.load(position_ptr + token, mask=inside, other=0).to(tl.uint32),
            tl.load(stream_ptr + span).to(tl.uint32),
        )
        maskable = tl.load(maskable_ptr + token, mask=inside, other=0) != 0
        masked = maskable & (word.to(tl.int64) < tl.load(threshold_ptr + span))
        ids = tl.load(ids_ptr + token, mask=inside, other=0)
        weight = tl.where(masked, tl.load(weight_ptr + span), 0.0)
        tl.store(noised_ptr + token, tl.where(masked, mask_id, ids), mask=inside)
        tl.store(loss_weight_ptr + token, weight, mask=inside)
        scored = (weight != 0).to(tl.int32)
        tl.store(scored_ptr + found + tl.cumsum(scored, 0) - scored, token, mask=weight != 0)
        found += tl.sum(scored)
        start += BLOCK
    tl.store(scored_count_ptr, found)
