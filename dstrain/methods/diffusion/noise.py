"""How much of each example is masked, and what its masked tokens weigh."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dstrain.data.batches import MicroBatch
from dstrain.distributed.devices import to_device
from dstrain.kernels.masking import Noise, mask_and_select
from dstrain.kernels.philox import RANGE, random_uniform
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing

LEAST_TIME = 0.001
"""Continuous time starts here, which bounds the 1/t weight."""


@dataclass(frozen=True)
class Views:
    """A micro-batch as the model sees it: every example, once for each view, still without masks."""

    ids: Tensor
    packing: Packing
    noise: Noise
    smoothing_weight: Tensor
    """Per span: the weight of a masked token's uniform target."""


@dataclass(frozen=True)
class NoisedBatch:
    """The views with their masks, on the device. All after `packing` has an entry for each scored token."""

    ids: Tensor
    packing: Packing
    scored: Tensor
    targets: Tensor
    weights: Tensor
    smoothing_weights: Tensor


def add_noise(
    batches: Sequence[MicroBatch], settings: DiffusionSettings, mask_id: int, device: torch.device
) -> list[NoisedBatch]:
    """The device draws the masks. The host waits once, to learn how many each batch has."""
    place = torch.device("cpu") if device.type == "meta" else device  # a plan needs the counts too
    drawn = []
    for batch in batches:
        views = draw_views(batch, settings, device)
        ids, *noise = (to_device(part, place) for part in (views.ids, *views.noise))
        masked = mask_and_select(ids, Noise(*noise), mask_id, batch.seed, batch.step)
        smoothing = to_device(views.smoothing_weight[views.noise.span], place) * (masked.weights != 0)
        drawn.append((views.packing, masked, (ids, masked.weights, smoothing)))
    counts = torch.stack([masked.scored_count for _, masked, _ in drawn]).tolist()
    noised = []
    for (packing, masked, labels), count in zip(drawn, counts, strict=True):
        scored = masked.scored[: max(count, 1)]  # the head must run on every rank, if only at zero weight
        chosen = (part.to(device) for part in (scored, *(label[scored] for label in labels)))
        noised.append(NoisedBatch(masked.noised.to(device), packing, *chosen))
    return noised


def draw_views(batch: MicroBatch, settings: DiffusionSettings, device: torch.device) -> Views:
    """Everything is on the host, where it costs no wait for the device."""
    examples = batch.examples * settings.views
    packing = Packing([len(example) for example in examples], device)
    slots = torch.tensor(batch.slots)

    draws = random_uniform(batch.seed, batch.step, slots, torch.arange(settings.views)[:, None], Stream.TIME)
    rate, weight, smoothing_weight = _levels(draws.sort(dim=0, descending=True).values, settings)
    if settings.weighting != "1/t":
        maskable_count = torch.tensor([int(example.answer.sum()) for example in batch.examples])
        weight, smoothing_weight = weight / maskable_count, smoothing_weight / maskable_count

    # On one stream the lighter view's masks are among the heavier one's. At equal rates that would repeat it.
    stream = torch.full_like(rate, Stream.MASKS, dtype=torch.int64)
    stream[1:][rate[1:] == rate[:1]] = Stream.FRESH_MASKS

    noise = Noise(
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


def _levels(draws: Tensor, settings: DiffusionSettings) -> tuple[Tensor, Tensor, Tensor]:
    """From uniform draws to masking rates, loss weights and label-smoothing weights."""
    if settings.weighting == "1/t":
        rate = LEAST_TIME + (1 - LEAST_TIME) * draws
        return rate, 1 / rate, 1 / rate
    timesteps = settings.timesteps
    time = (draws * timesteps).floor() + 1
    constant = torch.full_like(time, timesteps)
    return time / timesteps, timesteps - time + 1 if settings.weighting == "linear" else constant, constant
