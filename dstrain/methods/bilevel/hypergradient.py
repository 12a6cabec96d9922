"""The implicit hypergradient, with the inverse Hessian as a truncated Neumann series."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dstrain.kernels.neumann import advance

_MOST_GROWTH = 2
"""A convergent series' terms shrink. Negative curvature lets them grow a little, which does no harm."""


class Diverged(Exception):
    def __init__(self, term: int, growth: float) -> None:
        super().__init__(f"its term {term} is {growth:.3g} times as large as its first")


def hypergradient(
    outer_gradient: Tensor,
    multiply: Callable[[Tensor, Tensor | None], Tensor],
    steps: int,
    gamma: float,
    add_up: Callable[[Tensor], float] = float,
) -> Tensor:
    """-∂⟨∇L_in, u⟩/∂φ for u = Σ (I - γH)^m v over m from 0 to `steps`. It uses up `outer_gradient`, v.

    The paper's leading γ is left out: it would only push the result below Adam's epsilon. `multiply` is
    that of `ShardedHvp.curvature`, and `add_up` sums a number over the ranks.
    """
    term = outer_gradient
    if not steps:
        return -multiply(term, None)
    # u is (steps + 1) v plus a small correction. Apart, bf16 passes cannot round the correction away.
    product, correction = torch.zeros_like(term), torch.zeros_like(term)
    first_squares = add_up(torch.linalg.vector_norm(term).square())
    leading = (steps + 1) * multiply(term, product)
    for done in range(steps):
        if done:
            multiply(term, product)
        squares = add_up(advance(term, correction, product, gamma, repeats=steps - done))
        if math.isfinite(first_squares) and not squares <= _MOST_GROWTH**2 * first_squares:
            raise Diverged(done + 1, math.sqrt(squares / first_squares))
    return -(leading + multiply(correction, None))
