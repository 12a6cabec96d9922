"""Draw the noise of `diffusion`: each example's mask rate, its masks, and their weights in the loss.

A view is one noised copy of an example. There are two draws. Both are keyed on the seed, the step and the
example's index in its step (its slot), so neither depends on the ranks or the micro-batches.

- The mask rate: `draw_views` draws one Philox number for each view, on the host, on `Stream.TIME` and with
  the view's index as the position. The higher rate goes to the first view.
- The masks: `add_noise` draws one word for each token, on the device, also keyed on its position in the
  example. It uses `Stream.MASKS`, or `Stream.FRESH_MASKS` for a second view at the same rate as the first.

Only the response and the token that ends it can be masked.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dstrain.data.batches import MicroBatch
from dstrain.distributed.devices import to_device
from dstrain.kernels.masking import MaskSpec, mask_and_select
from dstrain.kernels.philox import RANGE, random_uniform
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing

LEAST_TIME = 0.001
"""The lowest mask rate t in continuous time, which bounds the 1/t weight."""


@dataclass(frozen=True)
class Views:
    """A micro-batch before masking: all its examples packed once for each view, and their mask rates."""

    ids: Tensor
    packing: Packing
    noise: MaskSpec
    smoothing_weight: Tensor
    """[spans]: the weight of a masked token's label-smoothing term."""


@dataclass(frozen=True)
class NoisedBatch:
    """A micro-batch after masking, on the device. The fields after `packing` are all [scored tokens]."""

    ids: Tensor
    """[tokens]: every view's ids, with the mask token at the masked positions."""
    packing: Packing
    scored: Tensor
    """The masked positions, as indices into `ids`. If there are none, position 0 at zero weight."""
    targets: Tensor
    """The original ids at those positions."""
    weights: Tensor
    smoothing_weights: Tensor


def add_noise(
    batches: Sequence[MicroBatch], settings: DiffusionSettings, mask_id: int, device: torch.device
) -> list[NoisedBatch]:
    """Draw each batch's mask rates on the host, and its masks on the device.

    The host synchronises once for all the batches, to learn how many tokens each one scores.
    """
    place = torch.device("cpu") if device.type == "meta" else device  # a plan needs the counts too
    drawn = []
    for batch in batches:
        views = draw_views(batch, settings, device)
        ids, *noise = (to_device(part, place) for part in (views.ids, *views.noise))
        masked = mask_and_select(ids, MaskSpec(*noise), mask_id, batch.seed, batch.step)
        smoothing = to_device(views.smoothing_weight[views.noise.span], place) * (masked.weights != 0)
        drawn.append((views.packing, masked, ids, smoothing))
    counts = torch.stack([masked.scored_count for _, masked, _, _ in drawn]).tolist()
    noised = []
    for (packing, masked, targets, smoothing), count in zip(drawn, counts, strict=True):
        scored = masked.scored[: max(count, 1)]  # the head must run on every rank, if only at zero weight
        per_token = scored, targets[scored], masked.weights[scored], smoothing[scored]
        noised.append(NoisedBatch(masked.noised.to(device), packing, *(x.to(device) for x in per_token)))
    return noised


def draw_views(batch: MicroBatch, settings: DiffusionSettings, device: torch.device) -> Views:
    """Draw the mask rate of each view of each example, and derive its loss weights. No mask is drawn yet.

    The tensors are on the host, so this never waits for the device. `device` is only for the `Packing`.
    """
    examples = batch.examples * settings.views
    packing = Packing([len(example) for example in examples], device)
    slots = torch.tensor(batch.slots)

    draws = random_uniform(batch.seed, batch.step, slots, torch.arange(settings.views)[:, None], Stream.TIME)
    rate, weight, smoothing_weight = _rates_and_weights(draws.sort(dim=0, descending=True).values, settings)
    if settings.weighting != "1/t":
        maskable_count = torch.tensor([int(example.answer.sum()) for example in batch.examples])
        weight, smoothing_weight = weight / maskable_count, smoothing_weight / maskable_count

    # A shared stream nests the two views' masks. At equal rates they would be the same, so use another.
    stream = torch.full_like(rate, Stream.MASKS, dtype=torch.int64)
    stream[1:][rate[1:] == rate[:1]] = Stream.FRESH_MASKS

    noise = MaskSpec(
        maskable=torch.from_numpy(np.concatenate([example.answer for example in examples])),
        position=torch.from_numpy(packing.position),
        span=torch.from_numpy(packing.span),
        example=slots.repeat(settings.views),
        stream=stream.flatten(),
        threshold=(rate * RANGE).long().flatten(),
        weight=weight.float().flatten(),
    )
    ids = torch.from_numpy(np.concatenate([example.ids for example in examples], dtype=np.int64))
    return Views(ids, packing, noise, smoothing_weight.float().flatten())


def _rates_and_weights(draws: Tensor, settings: DiffusionSettings) -> tuple[Tensor, Tensor, Tensor]:
    """Turn uniform draws, [views, examples], into mask rates, loss weights and label-smoothing weights."""
    if settings.weighting == "1/t":
        rate = LEAST_TIME + (1 - LEAST_TIME) * draws
        return rate, 1 / rate, 1 / rate
    timesteps = settings.timesteps
    time = (draws * timesteps).floor() + 1
    constant = torch.full_like(time, timesteps)
    return time / timesteps, timesteps - time + 1 if settings.weighting == "linear" else constant, constant
