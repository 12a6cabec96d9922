"""Propose a token for each mask, and rank the proposals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_uniform
from dstrain.methods.diffusion.settings import DiffusionDecoding
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import TokenChooser, draw_columns, sampling_probabilities


@dataclass(frozen=True)
class Proposals:
    """The tokens that one decoding step proposes for some masks, which may belong to several responses."""

    ids: Tensor
    """[masks]: the proposed tokens."""
    confidence: Tensor
    """[masks]: each proposal's probability, at temperature 1."""
    probabilities: Tensor
    """[masks, vocabulary]: the model's distribution over the tokens that may be written, at temperature 1."""
    positions: Tensor
    """[masks]: each mask's position, which rises from left to right within a response."""
    draws: Tensor
    """[masks]: uniform random numbers in [0, 1), which depend on neither the batch nor the ranks."""


Ranking = Callable[[Proposals], Tensor]
"""Gives each proposal a score. The highest of a response are revealed first."""


def _margin(proposals: Proposals) -> Tensor:
    best, second = proposals.probabilities.topk(2).values.unbind(1)
    return best - second


RANKINGS: dict[str, Ranking] = {
    "confidence": lambda proposals: proposals.confidence,
    "margin": _margin,
    "entropy": lambda proposals: -torch.special.entr(proposals.probabilities).sum(1),
    "random": lambda proposals: proposals.draws,
}


class Masks(NamedTuple):
    """The masks of one decoding step. Every field is [masks], on the device."""

    prompt: Tensor
    """The index of each one's prompt in the `TokenChooser`."""
    positions: Tensor
    token_draws: Tensor
    ranking_draws: Tensor


def draw_masks(
    seed: int,
    prompt: Tensor,
    positions: Tensor,
    step: Tensor | int,
    key: Tensor,
    copy: Tensor | int,
    device: torch.device,
) -> Masks:
    """Draw the masks' random numbers on the host, from their sample's `step`, `key` and `copy`."""
    streams = (Stream.SAMPLING.of_copy(copy), Stream.RANKING.of_copy(copy))
    draws = (random_uniform(seed, step, key, positions, stream) for stream in streams)
    return Masks(*(to_device(part, device) for part in (prompt, positions, *draws)))


def propose(
    chooser: TokenChooser, hidden: Tensor, masks: Masks, decoding: DiffusionDecoding, ranking: Ranking
) -> list[Tensor]:
    """Return each mask's proposal, that token's probability and its rank, from the states that predict it."""

    def choose(rows: slice, logits: Tensor) -> tuple[Tensor, ...]:
        if decoding.temperature:
            tempered = sampling_probabilities(logits, decoding.temperature, decoding.top_k, decoding.top_p)
            columns = draw_columns(tempered, masks.token_draws[rows])
        else:
            columns = logits.argmax(1, keepdim=True)
        probabilities = logits.softmax(1)
        ids, confidence = chooser.ids_of(columns.squeeze(1)), probabilities.gather(1, columns).squeeze(1)
        proposals = Proposals(
            ids, confidence, probabilities, masks.positions[rows], masks.ranking_draws[rows]
        )
        return ids, confidence, ranking(proposals).double()

    return chooser.map_logits(choose, hidden, masks.prompt, decoding.guidance)


def rerank(
    decoding: DiffusionDecoding,
    ranking: Ranking,
    chooser: TokenChooser,
    hidden: Tensor,
    responses: Packing,
    keys: Sequence[int],
    step: int,
) -> Tensor:
    """Rank every position of `responses`, for the decoder of length-head models: a `Rerank`."""
    owners, positions = torch.from_numpy(responses.span), torch.from_numpy(responses.position)
    masks = draw_masks(decoding.seed, owners, positions, step, torch.tensor(keys)[owners], 0, hidden.device)
    return propose(chooser, hidden, masks, decoding, ranking)[2]
