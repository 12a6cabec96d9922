"""The `cmlm` method: the objective of Instruct-XMLR ("Are Bert Family Good Instruction Followers?")."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.data.batches import MicroBatch
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.distributed.devices import to_device
from dstrain.methods.base import Term
from dstrain.methods.cmlm.layout import CmlmLayout, source_length
from dstrain.methods.cmlm.noise import draw_masks, target_counts
from dstrain.methods.cmlm.prompts import CachedPrompts, target_length_logits
from dstrain.methods.cmlm.settings import CmlmSettings
from dstrain.methods.fitting import report_cut, without_a_shot
from dstrain.methods.masked.layout import Markers
from dstrain.methods.masked.method import MaskedMethod
from dstrain.models.attention.mixing import Mixing
from dstrain.models.attention.packing import Packing
from dstrain.models.masked import MaskedNetwork


class Cmlm(MaskedMethod):
    """Trains a masked LM to fill in the masked tokens of a target (the response), given a source.

    The source (the prompt) never attends to the target, so decoding can cache its keys and values. The loss
    is the mean cross-entropy over the step's masked response tokens, plus the length head's loss. `loss`
    draws the masks on the host with `noise.draw_masks`; that module says what they are keyed on.
    """

    Settings = CmlmSettings
    rescores = False
    shares_room = False
    settings: CmlmSettings

    @cached_property
    def layout(self) -> CmlmLayout:
        tokenizer, settings = self.architecture.tokenizer, self.settings
        markers = Markers.of(tokenizer)
        return CmlmLayout(tokenizer, markers, settings.max_source_length, names_roles=settings.names_roles)

    @property
    def banned(self) -> list[int]:
        padding = self.layout.tokenizer.stock.pad_token_id
        return [self.layout.markers.mask, *([] if padding is None else [padding])]

    def heads(self) -> Mapping[str, nn.Module]:
        if not self.settings.length_weight:
            return {}
        return {"length": nn.Linear(self.architecture.config.hidden_size, self.max_length, bias=False)}

    def prepare_network(self, network: Any) -> None:
        network.require_replaceable_attention()

    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        """Divide the token loss by the expected number of masks. `terms_at` uses the exact number."""
        masks = sum(example.count(Role.RESPONSE) + 1 for example in examples) / 2
        return {"tokens": Term(masks), **self._length_term(examples)}

    def terms_at(self, examples: Sequence[Tokens], seed: int, step: int) -> dict[str, Term]:
        """Divide the token loss by the step's exact number of masks, by repeating `draw_masks`'s draw."""
        masks = target_counts(examples, range(len(examples)), seed, step).sum()
        return {**self.terms(examples), "tokens": Term(int(masks))}

    def masked(self, batch: MicroBatch) -> np.ndarray:
        return draw_masks(batch, self.settings.source_masking)

    def attended_pairs(self, example: Tokens) -> int:
        source = source_length(example)
        return source**2 + (len(example) - source) * len(example)

    def token_weights(self, example: Tokens) -> np.ndarray:
        """Weigh each token's loss where it is masked. The divisor does not depend on the weights."""
        return (example.roles == Role.RESPONSE) * example.weight

    def loss(self, network: MaskedNetwork, batch: MicroBatch) -> dict[str, Tensor]:
        device = network.device
        mixing, order = _sources_first(batch.examples, device)
        ids = np.concatenate([example.ids for example in batch.examples], dtype=np.int64)[order]
        masked = self.masked(batch)[order]
        noised = to_device(np.where(masked, self.layout.markers.mask, ids), device)
        states = network.encode(noised, mixing.both, mixing.attend)

        sums = {}
        if self.settings.length_weight:
            logits = target_length_logits(network, states[: mixing.source_tokens], mixing.sources)
            sums["length"] = self._length_loss(logits, batch.examples, mixing.targets.lengths)
        weights = np.concatenate(list(map(self.token_weights, batch.examples)), dtype=np.float32)[order]
        # A target's masks are kept even at zero weight, so that the head runs on every rank.
        is_target = np.arange(len(ids)) >= mixing.source_tokens
        scored = np.flatnonzero(masked & (is_target | (weights > 0)))
        sums["tokens"] = network.cross_entropy(
            states.index_select(0, to_device(scored, device)),
            to_device(ids[scored], device),
            to_device(weights[scored], device),
            self.settings.label_smoothing,
        )
        return sums

    def read(self, network: MaskedNetwork, examples: Sequence[Tokens]) -> CachedPrompts:
        return CachedPrompts(network, self.layout.markers, examples, limit=self.room - 1)

    def _sources(self, rows: Sequence[Example]) -> list[Tokens]:
        """Also drop shots for `max_source_length`, and report what the layout then cuts for it."""
        if not (most := self.settings.max_source_length):
            return super()._sources(rows)
        uncut, fitted = replace(self.layout, max_source_length=None), []
        for row, tokens in zip(rows, uncut(rows), strict=True):
            while tokens.count(Role.PROMPT) > most and (row.shots or row.shorter_prompts):
                report_cut(row, "shots")
                row = without_a_shot(row)
                [tokens] = uncut([row])
            if tokens.count(Role.PROMPT) > most:
                report_cut(row, "prompt")
            fitted.append(row)
        return super()._sources(fitted)


def _sources_first(examples: Sequence[Tokens], device: torch.device) -> tuple[Mixing, np.ndarray]:
    """Return the examples' mix attention, and the token order that puts all sources before all targets."""
    lengths = np.array([len(example) for example in examples])
    sources = np.array([source_length(example) for example in examples])
    sides = np.stack([sources, lengths - sources], axis=1)
    is_target = np.tile([False, True], len(examples)).repeat(sides.flatten())
    mixing = Mixing(
        Packing(sides[:, 0].tolist(), device), Packing(sides[:, 1].tolist(), device), range(len(examples))
    )
    return mixing, is_target.argsort(kind="stable")
