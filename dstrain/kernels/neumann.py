"""Advance the Neumann series Σ (I - γH)^m v by one term, in a single pass over a shard of each vector."""

import torch
from torch import Tensor

from dstrain.kernels.self_check import device_of, usable

_CACHED = 1 << 16
"""A CPU makes its several passes over this many elements at a time, while they are in its cache."""


def advance(term: Tensor, correction: Tensor, product: Tensor, gamma: float, repeats: int) -> Tensor:
    """Update three vectors in place for the next term, and return that term's squared norm on this shard.

    All three are flat, contiguous and fp32.

    Args:
        term: The current term. γ * `product` is subtracted from it.
        correction: The series' sum less its multiple of v. `repeats` * γ * `product` is subtracted from it.
        product: The Hessian times `term`. It is zeroed, ready to accumulate the next product.
        gamma: The step size γ.
        repeats: How many of the series' terms include this update: the new one, and all after it.

    Example:
        >>> term, correction, product = torch.tensor([4.0]), torch.zeros(1), torch.tensor([2.0])
        >>> advance(term, correction, product, gamma=0.5, repeats=2).item()
        9.0
        >>> term.item(), correction.item(), product.item()
        (3.0, -2.0, 0.0)
    """
    path = launch if usable("Neumann", self_check, term.device) else eager
    return path(term, correction, product, gamma, repeats)


def eager(term: Tensor, correction: Tensor, product: Tensor, gamma: float, repeats: int) -> Tensor:
    """Do what `advance` describes, in plain PyTorch."""
    block, squares = _CACHED if term.is_cpu else 1 << 30, []
    for own, corrected, part in zip(*(x.split(block) for x in (term, correction, product)), strict=True):
        own.sub_(part, alpha=gamma)
        corrected.sub_(part, alpha=gamma * repeats)
        part.zero_()
        squares.append(own @ own)
    return torch.stack(squares).sum()


def launch(term: Tensor, correction: Tensor, product: Tensor, gamma: float, repeats: int) -> Tensor:
    """Do what `advance` describes, with the Triton kernel."""
    from dstrain.kernels.neumann_triton import BLOCK, advance_kernel  # needs triton

    # A sum for each block, since atomic additions would round differently from run to run.
    squares = term.new_empty(-(-len(term) // BLOCK))
    if len(term):
        scales = float(gamma), float(gamma * repeats)
        with device_of(term):
            advance_kernel[(len(squares),)](
                term, correction, product, squares, len(term), *scales, BLOCK=BLOCK
            )
    return squares.sum()


def self_check(device: torch.device) -> None:
    """Raise unless `launch` matches `eager` on this device."""
    vectors = torch.randn(3, 20_011, generator=torch.Generator().manual_seed(0))
    ours, expected = ([vector.to(device, copy=True) for vector in vectors] for _ in range(2))
    ours.append(launch(ours[0], ours[1], ours[2], 0.25, 3))
    expected.append(eager(expected[0], expected[1], expected[2], 0.25, 3))
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-5)
