"""Mask a packed batch: noised ids, loss weights and scored positions in one launch."""

from typing import NamedTuple

import torch
from torch import Tensor

from dstrain.kernels.philox import RANGE, random_words
from dstrain.kernels.self_check import device_of, usable


class Noise(NamedTuple):
    """Decides which tokens are masked: those whose random word is below their span's threshold.

    Two spans with the same example and stream draw the same words, so their masks are nested.
    """

    maskable: Tensor
    """Per token: bool."""
    position: Tensor
    """Per token: its index in its example."""
    span: Tensor
    """Per token: its index in the four tensors below."""
    example: Tensor
    stream: Tensor
    threshold: Tensor
    """Per span: the masking rate times `philox.RANGE`."""
    weight: Tensor
    """Per span: float32, the loss weight of each masked token."""


class Masked(NamedTuple):
    noised: Tensor
    """The ids, with some replaced by the mask."""
    weights: Tensor
    """Each token's weight in the loss: zero where it is kept."""
    scored: Tensor
    """The positions that have a weight, in order, and then zeros."""
    scored_count: Tensor


def mask_and_select(ids: Tensor, noise: Noise, mask_id: int, seed: int, step: int) -> Masked:
    """On a GPU it makes no wait, so the caller can fetch the counts of several calls together."""
    if usable("masking", self_check, ids.device):
        return launch(ids, noise, mask_id, seed, step)
    return select(*eager(ids, noise, mask_id, seed, step))


def mask_tokens(ids: Tensor, noise: Noise, mask_id: int, seed: int, step: int) -> tuple[Tensor, Tensor]:
    """The noised ids and the weights alone."""
    return mask_and_select(ids, noise, mask_id, seed, step)[:2]


def select(noised: Tensor, weights: Tensor) -> Masked:
    is_scored = weights != 0
    scored = (~is_scored).byte().argsort(stable=True)
    return Masked(noised, weights, scored * is_scored[scored], is_scored.sum())


def eager(ids: Tensor, noise: Noise, mask_id: int, seed: int, step: int) -> tuple[Tensor, Tensor]:
    steps = torch.full_like(ids, step)
    words = random_words(seed, steps, noise.example[noise.span], noise.position, noise.stream[noise.span])
    masked = noise.maskable & (words < noise.threshold[noise.span])
    return ids.masked_fill(masked, mask_id), noise.weight[noise.span].masked_fill(~masked, 0.0)


def launch(ids: Tensor, noise: Noise, mask_id: int, seed: int, step: int) -> Masked:
    from dstrain.kernels.masking_triton import BLOCK, WARPS, mask_kernel  # triton is absent from CPU installs

    inputs = [tensor.contiguous() for tensor in (ids, *noise)]
    weights = torch.empty_like(inputs[0], dtype=torch.float32)
    masked = Masked(torch.empty_like(inputs[0]), weights, torch.zeros_like(inputs[0]), ids.new_empty(()))
    with device_of(ids):
        mask_kernel[(1,)](*inputs, *masked, len(ids), mask_id, seed, step, BLOCK=BLOCK, num_warps=WARPS)
    return masked


def self_check(device: torch.device) -> None:
    tokens, spans = torch.arange(2500), torch.arange(5)
    noise = Noise(
        maskable=tokens % 7 > 0,
        position=tokens % 500,
        span=tokens // 500,
        example=spans // 2,
        stream=spans % 2,
        threshold=spans * RANGE // 4,
        weight=spans + 0.5,
    )
    on_device = Noise(*(part.to(device) for part in noise))
    results = launch(tokens.to(device), on_device, mask_id=3, seed=11, step=12)
    expected = select(*eager(tokens, noise, mask_id=3, seed=11, step=12))
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)
