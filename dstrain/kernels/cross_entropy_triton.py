"""The Triton kernel that `cross_entropy.launch` runs."""

import triton
import triton.language as tl


def launch_options(vocabulary: int, softcap: float | None = None) -> dict[str, float]:
    """Return the kernel's compile-time constants and its number of warps. A SOFTCAP of 0 means no cap."""
    block = min(8192, triton.next_power_of_2(vocabulary))
    warps = max(1, block // 512)
    return {"VOCABULARY": vocabulary, "BLOCK": block, "SOFTCAP": float(softcap or 0), "num_warps": warps}


@triton.jit
def row_loss_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,
    targets_ptr,
    target_weights_ptr,
    uniform_weights_ptr,
    losses_ptr,
    row_stride,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """Store a row's cross-entropy, and overwrite its logits with their gradient. One program per row."""
    row = tl.program_id(0).to(tl.int64)  # rows x vocabulary can pass 2**31
    logits_ptr += row * row_stride
    target = tl.load(targets_ptr + row)
    on_target = tl.load(target_weights_ptr + row)
    uniform = tl.load(uniform_weights_ptr + row)

    # The first pass finds the normaliser with a running maximum.
    peak = tl.full((), float("-inf"), tl.float32)
    partition = tl.zeros((), tl.float32)
    expected_logit = tl.zeros((), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < VOCABULARY
        logit = tl.load(logits_ptr + column, mask=inside, other=0.0).to(tl.float32)
        if SOFTCAP > 0:
            logit = SOFTCAP * (2 / (1 + tl.exp(-2 * logit / SOFTCAP)) - 1)  # tanh, which tl lacks
        label = tl.where(column == target, on_target, 0.0) + uniform / VOCABULARY
        expected_logit += tl.sum(label * logit)
        logit = tl.where(inside, logit, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logit))
        partition = partition * tl.exp(peak - new_peak) + tl.sum(tl.exp(logit - new_peak))
        peak = new_peak
    normaliser = peak + tl.log(partition)
    tl.store(losses_ptr + row, (on_target + uniform) * normaliser - expected_logit)

    # The second pass overwrites the logits with their gradient, once every warp has read them.
    tl.debug_barrier()
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < VOCABULARY
        logit = tl.load(logits_ptr + column, mask=inside, other=float("-inf")).to(tl.float32)
        if SOFTCAP > 0:
            logit = SOFTCAP * (2 / (1 + tl.exp(-2 * logit / SOFTCAP)) - 1)
        label = tl.where(column == target, on_target, 0.0) + uniform / VOCABULARY
        grad = (on_target + uniform) * tl.exp(logit - normaliser) - label
        if SOFTCAP > 0:
            grad *= 1 - (logit / SOFTCAP) * (logit / SOFTCAP)
        tl.store(logits_ptr + column, grad.to(logits_ptr.dtype.element_ty), mask=inside)
