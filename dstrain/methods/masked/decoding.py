"""Denoise a canvas of masks: predict its positions, then mask the least sure again."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_uniform
from dstrain.methods.masked.settings import Decoding
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import TokenChooser


@dataclass(frozen=True)
class Canvas:
    """Responses of known lengths, end to end, each in the sight of its prompt."""

    responses: Packing
    states: Callable[[Tensor], Tensor]
    """From the responses' ids to the network's last states at the same positions."""
    mask_id: int

    def blank(self) -> Tensor:
        return torch.full((len(self.responses.span),), self.mask_id, device=self.responses.device)


@dataclass(frozen=True)
class Draft:
    """One response, denoised."""

    steps: list[list[int]]
    """Its ids after each step that was kept. The last has no masks."""
    score: float
    """The mean log-probability of its tokens, each as it was when the token was written."""


def masks_left(length: int, step: int, steps: int, schedule: str) -> int:
    """How many of `length` positions are masked after `step`, which counts from 1."""
    if schedule == "linear":
        return length * (steps - step) // steps
    # The nudge keeps an exact product, such as 2 cos(pi / 3), from rounding down.
    return math.floor(length * math.cos(math.pi * step / (2 * steps)) + 1e-9)


def lowest(scores: Tensor, lengths: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Cut `scores` into runs of `lengths`, and mark exactly the `counts` lowest of each."""
    table = pad_sequence(list(scores.split(list(lengths))), batch_first=True, padding_value=math.inf)
    place = table.argsort(dim=1, stable=True).argsort(dim=1)
    sizes, wanted = torch.tensor([lengths, counts], device=scores.device)[..., None]
    return (place < wanted)[torch.arange(table.shape[1], device=scores.device) < sizes]


def denoise(
    canvas: Canvas,
    chooser: TokenChooser,
    keys: Sequence[int],
    decoding: Decoding,
    *,
    rescore: bool,
    keep_steps: bool,
) -> list[Draft]:
    """With `rescore`, every step judges the written tokens anew. Otherwise each keeps its first score."""
    lengths = counts = canvas.responses.lengths.tolist()
    ids = canvas.blank()
    owner = to_device(canvas.responses.span, ids.device)
    scores = torch.zeros(len(ids), device=ids.device)
    history = []
    for step, draws in enumerate(_draws(decoding, keys, canvas.responses), 1):
        if mask_count := sum(counts):
            places = torch.arange(len(ids), device=ids.device)
            judges_all = rescore and step < decoding.steps
            if not judges_all:  # only the masks need the vocabulary head
                places = (ids != canvas.mask_id).byte().argsort(stable=True)[:mask_count]
            hidden, draws = canvas.states(ids)[places], None if draws is None else draws[places]
            new_ids, new_scores = chooser.choose(hidden, owner[places], decoding.temperature, draws)
            was_masked = ids[places] == canvas.mask_id
            ids[places] = torch.where(was_masked, new_ids, ids[places])
            scores[places] = torch.where(was_masked, new_scores, scores[places])
            counts = [masks_left(length, step, decoding.steps, decoding.schedule) for length in lengths]
            ids.masked_fill_(lowest(new_scores if judges_all else scores, lengths, counts), canvas.mask_id)
        if keep_steps or step == decoding.steps:
            history.append(ids.clone())

    histories = torch.stack(history).cpu().split(lengths, dim=1)
    return [
        Draft(steps.tolist(), score.mean().item())
        for steps, score in zip(histories, scores.cpu().split(lengths), strict=True)
    ]


def _draws(decoding: Decoding, keys: Sequence[int], responses: Packing) -> Iterator[Tensor | None]:
    """For each step, a uniform number for each response position, or None if nothing is sampled."""
    key, position = torch.tensor(keys)[responses.span], torch.from_numpy(responses.position)
    for step in range(decoding.steps):
        if decoding.temperature:
            yield random_uniform(decoding.seed, step, key, position, Stream.SAMPLING).to(responses.device)
        else:
            yield None
