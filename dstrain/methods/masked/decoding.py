"""Iterative decoding for masked LMs: predict the masked positions, then mask the least confident again."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dstrain.data.tokenizer import Tokenizer
from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_uniform
from dstrain.methods.masked.settings import Decoding
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packing import Packing
from dstrain.models.choosing import TokenChooser

MASK_SIGN = "▒"

Rerank = Callable[[TokenChooser, Tensor, Packing, Sequence[int], int], Tensor]
"""(chooser, the responses' hidden states, the responses, their keys, the step) -> each position's score."""


@dataclass(frozen=True)
class Canvas:
    """Responses of fixed lengths to fill in, laid end to end, each conditioned on its own prompt."""

    responses: Packing
    states: Callable[[Tensor], Tensor]
    """Runs the network: the responses' ids [tokens] -> their last hidden states [tokens, width]."""
    mask_id: int

    def blank(self) -> Tensor:
        """Return the ids that decoding starts from: the mask token at every response position."""
        return torch.full((len(self.responses.span),), self.mask_id, device=self.responses.device)


@dataclass(frozen=True)
class Draft:
    """One decoded response, and the score by which it is compared with those of other lengths."""

    steps: list[list[int]]
    """Its ids after each step that was kept. The last has no masks."""
    score: float
    """The mean log-probability of its tokens, each as it was when the token was written."""


def show_masks(tokenizer: Tokenizer, ids: Sequence[int], mask_id: int) -> str:
    """Decode a partly masked response to text, with `MASK_SIGN` for each mask."""
    runs = itertools.groupby(ids, key=lambda token: token == mask_id)
    return " ".join(
        MASK_SIGN * len(list(run)) if masked else tokenizer.decode(list(run)) for masked, run in runs
    )


def masks_left(length: int, step: int, steps: int, schedule: str) -> int:
    """Return how many of `length` positions stay masked after `step` of `steps`, counting from 1.

    Example:
        >>> [masks_left(10, step, 4, "linear") for step in (1, 2, 3, 4)]
        [7, 5, 2, 0]
        >>> [masks_left(10, step, 4, "cosine") for step in (1, 2, 3, 4)]
        [9, 7, 3, 0]
    """
    if schedule == "linear":
        return length * (steps - step) // steps
    # The nudge keeps an exact product, such as 2 cos(pi / 3), from rounding down.
    return math.floor(length * math.cos(math.pi * step / (2 * steps)) + 1e-9)


def lowest(scores: Tensor, lengths: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Split `scores` into runs of `lengths`, and mark exactly the `counts[i]` lowest scores of run i.

    Example:
        >>> lowest(torch.tensor([0.3, 0.1, 0.2, 0.9, 0.8]), lengths=[3, 2], counts=[2, 1]).tolist()
        [False, True, True, False, True]
    """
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
    rerank: Rerank | None = None,
    on_step: Callable[[Tensor], None] | None = None,
) -> list[Draft]:
    """Decode every response of the canvas in `decoding.steps` passes, starting from masks alone.

    With a temperature, a token's draw is keyed on `decoding.seed`, the decoding step, its response's key and
    its position in the response, on `Stream.SAMPLING`.

    Args:
        canvas: The responses to fill in.
        chooser: Picks the tokens. It must have one prompt for each response.
        keys: Each response's sampling key, from `Request.keys`.
        decoding: The number of steps, the schedule and the temperature.
        rescore: Choose what to mask again by the current pass's confidence at every position. Otherwise a
            token keeps the score that it had when it was written.
        keep_steps: Keep the ids after every step, and not only after the last.
        rerank: With `rescore`: scores the positions, in place of that confidence.
        on_step: Gets all the responses' ids after each step.
    """
    lengths = counts = canvas.responses.lengths.tolist()
    ids = canvas.blank()
    owner = to_device(canvas.responses.span, ids.device)
    scores = torch.zeros(len(ids), device=ids.device)
    history = []
    for step, draws in enumerate(_draws(decoding, keys, canvas.responses), 1):
        if mask_count := sum(counts):
            places = torch.arange(len(ids), device=ids.device)
            rescores_all = rescore and step < decoding.steps
            if not rescores_all:  # only the masked positions need the LM head
                places = (ids != canvas.mask_id).byte().argsort(stable=True)[:mask_count]
            hidden, draws = canvas.states(ids)[places], None if draws is None else draws[places]
            new_ids, new_scores = chooser.choose(hidden, owner[places], decoding.temperature, draws)
            was_masked = ids[places] == canvas.mask_id
            ids[places] = torch.where(was_masked, new_ids, ids[places])
            scores[places] = torch.where(was_masked, new_scores, scores[places])
            counts = [masks_left(length, step, decoding.steps, decoding.schedule) for length in lengths]
            if rerank and rescores_all:
                new_scores = rerank(chooser, hidden, canvas.responses, keys, step - 1)
            ids.masked_fill_(lowest(new_scores if rescores_all else scores, lengths, counts), canvas.mask_id)
        if keep_steps or step == decoding.steps:
            history.append(ids.clone())
        if on_step:
            on_step(ids)

    histories = torch.stack(history).cpu().split(lengths, dim=1)
    return [
        Draft(steps.tolist(), score.mean().item())
        for steps, score in zip(histories, scores.cpu().split(lengths), strict=True)
    ]


def _draws(decoding: Decoding, keys: Sequence[int], responses: Packing) -> Iterator[Tensor | None]:
    """Yield each step's uniform draws, one for each response position, or None if decoding is greedy."""
    key, position = torch.tensor(keys)[responses.span], torch.from_numpy(responses.position)
    for step in range(decoding.steps):
        if decoding.temperature:
            yield random_uniform(decoding.seed, step, key, position, Stream.SAMPLING).to(responses.device)
        else:
            yield None
