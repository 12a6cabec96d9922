"""Mask the tokens of a packed sequence: noised ids, loss weights and scored positions in one kernel launch.

A token's random word is `philox.random_words(seed, step, example, position, stream)`, so its mask depends
neither on the device nor on what else is in the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dstrain.kernels.philox import RANGE, random_words
from dstrain.kernels.self_check import device_of, usable


class MaskSpec(NamedTuple):
    """The inputs that decide the masks: a maskable token is masked if its random word is below a threshold.

    A span is one example, or one view of an example, in the packed sequence. Two spans with the same
    `example` and `stream` draw the same words, so their masks are nested.
    """

    maskable: Tensor
    """[tokens], bool: whether the token may be masked."""
    position: Tensor
    """[tokens]: the token's index in its example."""
    span: Tensor
    """[tokens]: the token's span, which indexes the four tensors below."""
    example: Tensor
    """[spans]: the example's index in its step."""
    stream: Tensor
    """[spans]: the Philox stream to draw from."""
    threshold: Tensor
    """[spans]: the mask rate times `philox.RANGE`."""
    weight: Tensor
    """[spans], float32: the loss weight of each masked token."""


class Masked(NamedTuple):
    """A packed sequence after masking, and the positions that its loss scores."""

    noised: Tensor
    """[tokens]: the ids, with the mask token at the masked positions."""
    weights: Tensor
    """[tokens]: each token's weight in the loss, which is zero where it is not masked."""
    scored: Tensor
    """[tokens]: the positions whose weight is not zero, in order, and then zeros as padding."""
    scored_count: Tensor
    """A scalar: how many entries of `scored` come before the padding."""


def mask_and_select(ids: Tensor, noise: MaskSpec, mask_id: int, seed: int, step: int) -> Masked:
    """Draw the masks for `ids` [tokens], and list the positions to score.

    On a GPU it does not synchronise with the host, so the caller can fetch several calls' counts together.
    """
    if usable("masking", self_check, ids.device):
        return launch(ids, noise, mask_id, seed, step)
    return select(*eager(ids, noise, mask_id, seed, step))


def mask_tokens(ids: Tensor, noise: MaskSpec, mask_id: int, seed: int, step: int) -> tuple[Tensor, Tensor]:
    """Return only the noised ids and the loss weights of `mask_and_select`."""
    return mask_and_select(ids, noise, mask_id, seed, step)[:2]


def select(noised: Tensor, weights: Tensor) -> Masked:
    """Complete a `Masked` by listing the positions whose weight is not zero.

    Example:
        >>> masked = select(torch.tensor([7, 3, 9, 3]), torch.tensor([0.0, 2.0, 0.0, 2.0]))
        >>> masked.scored.tolist(), int(masked.scored_count)
        ([1, 3, 0, 0], 2)
    """
    is_scored = weights != 0
    scored = (~is_scored).byte().argsort(stable=True)
    return Masked(noised, weights, scored * is_scored[scored], is_scored.sum())


def eager(ids: Tensor, noise: MaskSpec, mask_id: int, seed: int, step: int) -> tuple[Tensor, Tensor]:
    """Draw the masks in plain PyTorch, and return the noised ids and the loss weights, both [tokens]."""
    steps = torch.full_like(ids, step)
    words = random_words(seed, steps, noise.example[noise.span], noise.position, noise.stream[noise.span])
    masked = noise.maskable & (words < noise.threshold[noise.span])
    return ids.masked_fill(masked, mask_id), noise.weight[noise.span].masked_fill(~masked, 0.0)


def launch(ids: Tensor, noise: MaskSpec, mask_id: int, seed: int, step: int) -> Masked:
    """Do what `eager` and then `select` do, with the Triton kernel."""
    from dstrain.kernels.masking_triton import BLOCK, WARPS, mask_kernel  # triton is absent from CPU installs

    inputs = [tensor.contiguous() for tensor in (ids, *noise)]
    weights = torch.empty_like(inputs[0], dtype=torch.float32)
    masked = Masked(torch.empty_like(inputs[0]), weights, torch.zeros_like(inputs[0]), ids.new_empty(()))
    with device_of(ids):
        mask_kernel[(1,)](*inputs, *masked, len(ids), mask_id, seed, step, BLOCK=BLOCK, num_warps=WARPS)
    return masked


def self_check(device: torch.device) -> None:
    """Raise unless `launch` on this device gives exactly what `eager` and `select` give on the CPU."""
    tokens, spans = torch.arange(2500), torch.arange(5)
    noise = MaskSpec(
        maskable=tokens % 7 > 0,
        position=tokens % 500,
        span=tokens // 500,
        example=spans // 2,
        stream=spans % 2,
        threshold=spans * RANGE // 4,
        weight=spans + 0.5,
    )
    on_device = MaskSpec(*(part.to(device) for part in noise))
    results = launch(tokens.to(device), on_device, mask_id=3, seed=11, step=12)
    expected = select(*eager(tokens, noise, mask_id=3, seed=11, step=12))
    torch.testing.assert_close(results, expected, rtol=0, atol=0, check_device=False)
