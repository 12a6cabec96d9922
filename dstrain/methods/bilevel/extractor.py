"""The instruction extractor: the learned instruction is an exemplar, chosen among the task's own rows.

The forward pass uses the argmax candidate. A straight-through estimator gives that choice a gradient.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.data.tokens import Tokens
from dstrain.distributed.devices import to_device
from dstrain.methods.bilevel.corpus import BLANK, MetaTrain, Prefixed
from dstrain.methods.bilevel.instruction import InstanceReader, Instruction, at_prefixes, task_numbers
from dstrain.models.autoregressive import AutoregressiveNetwork, Perturbation

_PROBES_PER_TASK = 16
_CHOICES_LOGGED = 8


class Extractor(Instruction):
    """An instruction whose outputs are logits over the task's candidates, [examples, slots].

    `slots` is the most candidates that any task has. With `attend_padding`, the chosen exemplar stays padded
    to the length of its task's longest candidate. Without it, that padding is removed.
    """

    def __init__(self, corpus: MetaTrain, attend_padding: bool) -> None:
        super().__init__()
        self._corpus, self._attend_padding = corpus, attend_padding
        self._slots = max(len(offer.shown) for offer in corpus.candidates)

    @abstractmethod
    def scores(self, examples: Sequence[Prefixed]) -> Tensor:
        """Return the raw logits, [examples, slots], including those of slots that may not be chosen."""

    def forward(self, examples: Sequence[Prefixed]) -> Tensor:
        """Return `scores`, with -inf for the slots that a task lacks and for each example's own row."""
        scores, slots = self.scores(examples), np.arange(self._slots)
        barred = [(slots >= len(self._corpus.candidates[e.task].shown)) | (slots == e.own) for e in examples]
        return scores.masked_fill(to_device(np.stack(barred), scores.device), -torch.inf)

    def fill(
        self, network: AutoregressiveNetwork, examples: Sequence[Prefixed], outputs: Tensor
    ) -> tuple[Sequence[Tokens], Perturbation | None]:
        """Write each example's argmax candidate into its prefix.

        If `outputs` requires a gradient, the perturbation adds the straight-through term. Else it is None.
        """
        filled = list(map(self._with_winner, examples, outputs.argmax(1).tolist()))
        if not outputs.requires_grad:
            return filled, None
        # Straight-through: the winner's ids give onehot·E. Adding (p - p.detach())·E = 0 gives a gradient.
        shares = outputs.softmax(1)
        lengths = [len(example.prefix) for example in filled]
        owner = to_device(np.arange(len(filled)).repeat(lengths), outputs.device)
        offers = [self._padded(example.task)[:, : len(example.prefix)].T.ravel() for example in filled]
        embeddings = network.embed(offers).unflatten(0, (sum(lengths), self._slots))
        nudges = (shares - shares.detach()).index_select(0, owner)
        return filled, at_prefixes(network, filled, torch.index_add, (nudges[..., None] * embeddings).sum(1))

    @torch.no_grad()
    def choices(self, examples: Sequence[Prefixed]) -> dict[str, Any]:
        confidences, winners = (part.tolist() for part in self(examples).softmax(1).max(1))
        chosen = [(example.task, winner) for example, winner in zip(examples, winners, strict=True)]
        metrics = {
            "chosen": [f"{self._corpus.tasks[task]}: {winner}" for task, winner in chosen[:_CHOICES_LOGGED]],
            "choice_confidence": fmean(confidences),
        }
        if BLANK in self._corpus.candidates[0].exemplars:
            blanks = [self._corpus.candidates[task].exemplars[winner] == BLANK for task, winner in chosen]
            metrics["blank_share"] = fmean(blanks)
        return metrics

    @torch.no_grad()
    def description(self) -> dict[str, Any]:
        """List each task's candidates, each with the share of the task's first rows that choose it."""
        listed = {}
        for task, offer, probes in zip(
            self._corpus.tasks, self._corpus.candidates, self._probes, strict=True
        ):
            shares = (self(probes).argmax(1).bincount(minlength=self._slots) / len(probes)).tolist()
            listed[task] = [
                {"input": row.input, "output": row.output, "share": round(share, 4)}
                for row, share in zip(offer.exemplars, shares, strict=False)
            ]
        return {"candidates": listed}

    @cached_property
    def _probes(self) -> list[list[Prefixed]]:
        """Each task's first examples, allowed to choose their own row so that only preference counts."""
        firsts = (members[:_PROBES_PER_TASK] for members in self._corpus.members)
        return [[replace(self._corpus[index], own=-1) for index in indices] for indices in firsts]

    def _with_winner(self, example: Prefixed, winner: int) -> Prefixed:
        shown, start = self._corpus.candidates[example.task].shown[winner], example.prefix.start
        end = example.prefix.stop if self._attend_padding else start + len(shown)
        unused = range(end, example.prefix.stop)
        ids = np.delete(example.ids, unused)
        ids[start : start + len(shown)] = shown
        return replace(example, ids=ids, roles=np.delete(example.roles, unused), prefix=range(start, end))

    def _padded(self, task: int) -> np.ndarray:
        """Return the ids of the task's candidates, padded to [slots, longest candidate]."""
        offer = self._corpus.candidates[task]
        ids = np.full((self._slots, offer.longest), self._corpus.padding)
        for row, shown in zip(ids, offer.shown, strict=False):
            row[: len(shown)] = shown
        return ids


class DirectExtractor(Extractor):
    """The `dp` (direct) extractor: the logit of each candidate of each task is a parameter."""

    def __init__(self, corpus: MetaTrain, attend_padding: bool) -> None:
        super().__init__(corpus, attend_padding)
        self.logits = nn.Parameter(torch.ones(len(corpus.tasks), self._slots))

    def scores(self, examples: Sequence[Prefixed]) -> Tensor:
        return self.logits.index_select(0, task_numbers(examples, self.logits.device))


class InstanceExtractor(Extractor):
    """The `ic` extractor: candidate j's logit is hⱼᵀWh, from its mean token embedding and the instance's."""

    def __init__(self, corpus: MetaTrain, attend_padding: bool, vocabulary: int, latent_width: int) -> None:
        super().__init__(corpus, attend_padding)
        self.reader = InstanceReader(vocabulary, latent_width)
        self.converter = nn.Linear(latent_width, latent_width, bias=False)

    def scores(self, examples: Sequence[Prefixed]) -> Tensor:
        tasks, place = np.unique([example.task for example in examples], return_inverse=True)
        offers = [self._corpus.candidates[task].instances for task in tasks]
        filled = [offer[min(slot, len(offer) - 1)] for offer in offers for slot in range(self._slots)]
        latent = self.reader.read([*filled, *(example.instance for example in examples)])
        candidates, instances = latent.split([len(filled), len(examples)])
        candidates = candidates.unflatten(0, (len(tasks), -1)).index_select(
            0, to_device(place, latent.device)
        )
        return (candidates @ self.converter(instances)[..., None]).squeeze(2)
