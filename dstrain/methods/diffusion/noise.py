"""Draw the noise of `diffusion`: each example's mask rate, its masks, and their weights in the loss.

A view is one noised copy of an example. There are two draws. Both are keyed on the seed, the step and the
example's index in its step (its slot), so neither depends on the ranks or the micro-batches.

- The mask rate: `draw_views` draws one Philox number for each view or, in block diffusion, for each of a
  view's blocks. It does so on the host, on `Stream.TIME`. The higher rate goes to the first view.
- The masks: `add_noise` draws one word for each token, on the device, also keyed on its position in the
  example. It uses `Stream.MASKS`, or `Stream.FRESH_MASKS` for a second view at the same rate as the first.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Tokens
from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.kernels.masking import MaskSpec, mask_and_select
from dstrain.kernels.philox import RANGE, random_uniform, random_words
from dstrain.methods.diffusion.passes import NoisedTokens
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing

LEAST_TIME = 0.001
"""The lowest mask rate t in continuous time, which bounds the 1/t weight."""

Maskable = Callable[[Tokens], np.ndarray]
"""Marks the tokens of an example that may be masked."""
_ANSWER: Maskable = attrgetter("answer")


class Noise(NamedTuple):
    """The noise of one micro-batch, on the host: its examples end to end, once for each of `method.views`."""

    ids: np.ndarray
    """[tokens]: the ids that the model reads, such as the mask token in place of some."""
    weights: np.ndarray
    """[tokens]: the weight with which each original token is scored, such as 1/t where masked, or 0."""


@dataclass(frozen=True)
class Views:
    """A micro-batch before masking: all its examples packed once for each view, and their mask rates."""

    ids: Tensor
    packing: Packing
    noise: MaskSpec
    smoothing_weight: Tensor
    """For each span of `noise`: the weight of a masked token's label-smoothing term."""


@dataclass(frozen=True)
class NoisedBatch:
    """A micro-batch after masking, on the device. The weights are [scored tokens]."""

    tokens: NoisedTokens
    """Every view's ids. If none is masked, position 0 is scored at zero weight."""
    weights: Tensor
    smoothing_weights: Tensor


def add_noise(
    batches: Sequence[MicroBatch],
    settings: DiffusionSettings,
    mask_id: int,
    device: torch.device,
    maskable: Maskable = _ANSWER,
) -> list[NoisedBatch]:
    """Draw each batch's mask rates on the host, and its masks on the device.

    The host synchronises once for all the batches, to learn how many tokens each one scores.
    """
    place = torch.device("cpu") if device.type == "meta" else device  # a plan needs the counts too
    drawn = []
    for batch in batches:
        views = draw_views(batch, settings, device, maskable)
        ids, *noise = (to_device(part, place) for part in (views.ids, *views.noise))
        masked = mask_and_select(ids, MaskSpec(*noise), mask_id, batch.seed, batch.step)
        smoothing = to_device(views.smoothing_weight[views.noise.span], place) * (masked.weights != 0)
        drawn.append((views, masked, ids, smoothing))
    counts = torch.stack([masked.scored_count for _, masked, _, _ in drawn]).tolist()
    noised = []
    for (views, masked, ids, smoothing), count in zip(drawn, counts, strict=True):
        scored = masked.scored[: max(count, 1)]  # the head must run on every rank, if only at zero weight
        parts = ids, masked.noised, scored, masked.weights[scored], smoothing[scored]
        clean, noisy, scored, *weights = (part.to(device) for part in parts)
        tokens = NoisedTokens(clean, noisy, views.packing, views.noise.maskable.numpy(), scored)
        noised.append(NoisedBatch(tokens, *weights))
    return noised


def apply_noise(noise: Noise, examples: Sequence[Tokens], device: torch.device) -> NoisedBatch:
    """Move a plug-in's `noise` for `examples`, which has them once for each view, to the device."""
    ids = np.concatenate([example.ids for example in examples], dtype=np.int64)
    if noise.ids.shape != ids.shape or noise.weights.shape != ids.shape:
        raise UserError(f"draw_noise must give an id and a weight for each of the views' {len(ids)} tokens.")
    is_scored = noise.weights != 0
    places = np.flatnonzero(is_scored) if is_scored.any() else np.zeros(1, dtype=np.int64)
    parts = ids, noise.ids.astype(np.int64), places, noise.weights[places].astype(np.float32)
    clean, noisy, scored, weights = (to_device(part, device) for part in parts)
    packing = Packing([len(example) for example in examples], device)
    return NoisedBatch(NoisedTokens(clean, noisy, packing, is_scored, scored), weights, weights)


def draw_views(
    batch: MicroBatch, settings: DiffusionSettings, device: torch.device, maskable: Maskable = _ANSWER
) -> Views:
    """Draw the mask rate of each view of each example, and derive its loss weights. No mask is drawn yet.

    The tensors are on the host, so this never waits for the device. `device` is only for the `Packing`.
    """
    examples = batch.examples * settings.views
    packing = Packing([len(example) for example in examples], device)
    flags = list(map(maskable, batch.examples))
    token_blocks = [_noise_blocks(own, settings.block_size) for own in flags]
    blocks = Packing([own[-1] + 1 for own in token_blocks], torch.device("cpu"))
    slots = torch.tensor(batch.slots)[blocks.span]

    # A view's index is 0 or 1, so these are distinct for every view and block.
    positions = torch.arange(settings.views)[:, None] + 2 * torch.from_numpy(blocks.position)
    draws = random_uniform(batch.seed, batch.step, slots, positions, Stream.TIME)
    if settings.stratified:
        draws = _stratified(draws, batch, slots, positions)
    rate, weight, smoothing_weight = _rates_and_weights(draws.sort(dim=0, descending=True).values, settings)
    if settings.weighting != "1/t":
        maskable_count = torch.tensor([int(own.sum()) for own in flags])[blocks.span]
        weight, smoothing_weight = weight / maskable_count, smoothing_weight / maskable_count

    # A shared stream nests the two views' masks. At equal rates they would be the same, so use another.
    stream = torch.full_like(rate, Stream.MASKS, dtype=torch.int64)
    stream[1:][rate[1:] == rate[:1]] = Stream.FRESH_MASKS

    in_view = np.concatenate([own + first for own, first in zip(token_blocks, blocks.bounds, strict=False)])
    noise = MaskSpec(
        maskable=torch.from_numpy(np.concatenate(flags * settings.views)),
        position=torch.from_numpy(packing.position),
        span=torch.from_numpy(in_view + len(slots) * np.arange(settings.views)[:, None]).flatten(),
        example=slots.repeat(settings.views),
        stream=stream.flatten(),
        threshold=(rate * RANGE).long().flatten(),
        weight=weight.float().flatten(),
    )
    ids = torch.from_numpy(np.concatenate([example.ids for example in examples], dtype=np.int64))
    return Views(ids, packing, noise, smoothing_weight.float().flatten())


def _noise_blocks(maskable: np.ndarray, block_size: int | None) -> np.ndarray:
    """Return each token's block, counting from the first that can be masked. Without blocks all are in 0."""
    block = np.arange(len(maskable)) // (block_size or len(maskable))
    return (block - block[maskable.argmax()]).clip(min=0)


def _stratified(draws: Tensor, batch: MicroBatch, slots: Tensor, positions: Tensor) -> Tensor:
    """Move uniform draws so that, of a step's n examples, exactly one falls in each nth of [0, 1)."""
    size = max(batch.step_size, max(batch.slots) + 1)
    strata = random_words(batch.seed, batch.step, torch.arange(size), 0, Stream.STRATUM).argsort(stable=True)
    turns = random_words(batch.seed, batch.step, 0, positions, Stream.ROTATION)
    return ((strata[slots] + turns) % size + draws) / size


def _rates_and_weights(draws: Tensor, settings: DiffusionSettings) -> tuple[Tensor, Tensor, Tensor]:
    """Turn uniform draws, [views, blocks], into mask rates, loss weights and label-smoothing weights."""
    if settings.weighting == "1/t":
        rate = LEAST_TIME + (1 - LEAST_TIME) * draws
        return rate, 1 / rate, 1 / rate
    timesteps = settings.timesteps
    time = (draws * timesteps).floor() + 1
    constant = torch.full_like(time, timesteps)
    return time / timesteps, timesteps - time + 1 if settings.weighting == "linear" else constant, constant
