"""The Triton kernel that `neumann.launch` runs."""

import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def advance_kernel(  # type: ignore[no-untyped-def]
    term_ptr, correction_ptr, product_ptr, squares_ptr, size, gamma, repeated_gamma, BLOCK: tl.constexpr
):
    """Update one block of the three vectors as `neumann.advance` does, and store its sum of squares."""
    block = tl.program_id(0).to(tl.int64)  # a shard can pass 2**31 elements
    place = block * BLOCK + tl.arange(0, BLOCK)
    inside = place < size
    product = tl.load(product_ptr + place, mask=inside, other=0.0)
    term = tl.load(term_ptr + place, mask=inside, other=0.0) - gamma * product
    correction = tl.load(correction_ptr + place, mask=inside, other=0.0) - repeated_gamma * product
    tl.store(term_ptr + place, term, mask=inside)
    tl.store(correction_ptr + place, correction, mask=inside)
    tl.store(product_ptr + place, tl.zeros_like(product), mask=inside)
    tl.store(squares_ptr + block, tl.sum(term * term))
