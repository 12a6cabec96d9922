"""The implicit hypergradient, with the inverse Hessian as a truncated Neumann series."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from dstrain.kernels.neumann import advance

_MOST_GROWTH = 2
"""How many times the first term's norm a later term may have before the series counts as diverged.

A convergent series' terms shrink. Negative curvature lets them grow a little, which does no harm.
"""


class Diverged(Exception):
    """Raised when a term of the Neumann series is not finite, or is much larger than the first."""

    def __init__(self, term: int, growth: float) -> None:
        super().__init__(f"its term {term} is {growth:.3g} times as large as its first")


def hypergradient(
    outer_gradient: Tensor,
    multiply: Callable[[Tensor, Tensor | None], Tensor],
    steps: int,
    gamma: float,
    add_up: Callable[[Tensor], float] = float,
) -> Tensor:
    """Return this rank's share of -∂⟨∇L_in, u⟩/∂φ, where u = Σ (I - γH)^m v for m from 0 to `steps`.

    L_in is the inner loss, and ∇L_in and H are its gradient and Hessian in the model's weights. The paper's
    leading γ is left out: it would only push the result below Adam's epsilon.

    Args:
        outer_gradient: v, this rank's shard of the meta-test loss's gradient. It is overwritten.
        multiply: From `ShardedHvp.curvature`. `multiply(x, out)` returns ∂⟨∇L_in, x⟩/∂φ, and adds Hx to `out`
            unless that is None.
        steps: The number of Hessian-vector products.
        gamma: The series' step size γ.
        add_up: Sums a scalar over the ranks.

    Raises:
        Diverged: If the terms grow.
    """
    term = outer_gradient
    if not steps:
        return -multiply(term, None)
    # u is (steps + 1) v plus a small correction, which is kept separate so that bf16 cannot round it away.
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
