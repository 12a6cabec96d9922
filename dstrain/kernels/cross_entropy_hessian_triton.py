"""The Triton kernel that `cross_entropy_hessian.launch` runs. That module explains the notation."""

import triton
import triton.language as tl


def launch_options(vocabulary: int, softcap: float | None = None) -> dict[str, float]:
    """Return the kernel's compile-time constants and its number of warps. A SOFTCAP of 0 means no cap."""
    block = min(4096, triton.next_power_of_2(vocabulary))
    warps = max(1, block // 256)
    return {"VOCABULARY": vocabulary, "BLOCK": block, "SOFTCAP": float(softcap or 0), "num_warps": warps}


@triton.jit
def _load(logits_ptr, moves_ptr, column, inside, SOFTCAP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Load a block of a row's logits z and their change u, in fp32 and with the soft cap applied to both."""
    logit = tl.load(logits_ptr + column, mask=inside, other=0.0).to(tl.float32)
    move = tl.load(moves_ptr + column, mask=inside, other=0.0).to(tl.float32)
    if SOFTCAP > 0:
        tanh = 2 / (1 + tl.exp(-2 * logit / SOFTCAP)) - 1
        logit = SOFTCAP * tanh
        move *= 1 - tanh * tanh
    return logit, move


@triton.jit
def row_product_kernel(  # type: ignore[no-untyped-def]
    logits_ptr,
    moves_ptr,
    targets_ptr,
    weights_ptr,
    alignments_ptr,
    logits_stride,
    moves_stride,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """Store a row's ⟨G, u⟩, and overwrite its z with G and its u with R. One program handles one row."""
    row = tl.program_id(0).to(tl.int64)  # rows x vocabulary can pass 2**31
    logits_ptr += row * logits_stride
    moves_ptr += row * moves_stride
    target = tl.load(targets_ptr + row)
    weight = tl.load(weights_ptr + row)

    # The first pass finds the normaliser and p·u, with a running maximum.
    peak = tl.full((), float("-inf"), tl.float32)
    partition = tl.zeros((), tl.float32)
    weighted_moves = tl.zeros((), tl.float32)
    target_move = tl.zeros((), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < VOCABULARY
        logit, move = _load(logits_ptr, moves_ptr, column, inside, SOFTCAP)
        logit = tl.where(inside, logit, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(logit))
        mass = tl.exp(logit - new_peak)
        rescale = tl.exp(peak - new_peak)
        partition = partition * rescale + tl.sum(mass)
        weighted_moves = weighted_moves * rescale + tl.sum(mass * move)
        target_move += tl.sum(tl.where(column == target, move, 0.0))
        peak = new_peak
    normaliser = peak + tl.log(partition)
    mean_move = weighted_moves / partition
    tl.store(alignments_ptr + row, weight * (mean_move - target_move))

    # The second pass overwrites both inputs, once every warp has read them.
    tl.debug_barrier()
    for start in range(0, VOCABULARY, BLOCK):
        column = start + tl.arange(0, BLOCK)
        inside = column < VOCABULARY
        logit, move = _load(logits_ptr, moves_ptr, column, inside, SOFTCAP)
        weighted_p = weight * tl.exp(tl.where(inside, logit - normaliser, float("-inf")))
        grad = weighted_p - tl.where(column == target, weight, 0.0)
        product = weighted_p * (move - mean_move)
        if SOFTCAP > 0:
            slope = 1 - (logit / SOFTCAP) * (logit / SOFTCAP)
            product = product * slope - 2 / (SOFTCAP * SOFTCAP) * logit * grad * move
            grad *= slope
        tl.store(logits_ptr + column, grad.to(logits_ptr.dtype.element_ty), mask=inside)
        tl.store(moves_ptr + column, product.to(moves_ptr.dtype.element_ty), mask=inside)
