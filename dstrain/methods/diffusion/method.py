"""The `diffusion` method: the reparameterised absorbing objective (Zheng et al., 2023; Ye et al., 2023)."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.data.batches import MicroBatch
from dstrain.data.tokens import Role, Tokens
from dstrain.kernels import masking
from dstrain.methods.base import Term
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.diffusion.noise import NoisedBatch, add_noise, draw_views
from dstrain.methods.diffusion.prompts import JointPrompts, length_head_view
from dstrain.methods.diffusion.settings import DiffusionSettings
from dstrain.methods.masked.layout import Markers
from dstrain.methods.masked.method import MaskedMethod
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.length_head import LengthHead
from dstrain.models.masked import EncoderPass, MaskedNetwork


class Diffusion(MaskedMethod):
    """Trains a masked LM to recover a response that is masked at a random rate, given the clean prompt.

    The loss is a weighted cross-entropy over the masked tokens, plus the length head's loss.
    `prepare_batches` draws the mask rates and the masks of all this rank's micro-batches with
    `noise.add_noise`; that module says what they are keyed on. For a batch that was not prepared, `loss`
    draws the same ones itself.
    """

    Settings = DiffusionSettings
    rescores = True
    settings: DiffusionSettings

    @cached_property
    def layout(self) -> DiffusionLayout:
        tokenizer = self.architecture.tokenizer
        return DiffusionLayout(tokenizer, Markers.of(tokenizer), self.settings.separator)

    @cached_property
    def _prepared(self) -> dict[int, tuple[MicroBatch, NoisedBatch]]:
        """Noised batches that await `loss`, by `id(batch)`. Holding the batch keeps its id from reuse."""
        return {}

    @property
    def banned(self) -> list[int]:
        return [self.layout.markers.mask]

    def heads(self) -> Mapping[str, nn.Module]:
        if not self.settings.length_weight:
            return {}
        config = self.architecture.config
        inner_width = getattr(config, model_type_of(config).feed_forward_width)
        return {
            "length": LengthHead(config.hidden_size, config.num_attention_heads, inner_width, self.max_length)
        }

    def cost(self, example: Tokens) -> int:
        return len(example) * self.settings.views

    def attended_pairs(self, example: Tokens) -> int:
        return len(example) * self.cost(example)

    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        """Average the token loss over views and examples, or with `1/t` over views and maskable tokens."""
        per_token = self.settings.weighting == "1/t"
        count = sum(int(example.answer.sum()) for example in examples) if per_token else len(examples)
        return {"tokens": Term(count * self.settings.views), **self._length_term(examples)}

    def prepare_batches(self, batches: Sequence[MicroBatch], device: torch.device) -> None:
        """Draw all these batches' noise now, so that the host synchronises with the device only once."""
        noised = add_noise(batches, self.settings, self.layout.markers.mask, device)
        self._prepared = {id(batch): (batch, own) for batch, own in zip(batches, noised, strict=True)}

    def loss(self, network: MaskedNetwork, batch: MicroBatch) -> dict[str, Tensor]:
        noised, sums = self._noised(batch, network.device), {}
        denoising = EncoderPass(noised.ids, noised.packing, wanted=noised.scored)
        if self.settings.length_weight:
            states, logits = self._states_and_length_logits(network, denoising, batch.examples)
            classes = [example.count(Role.RESPONSE) - 1 for example in batch.examples]
            sums["length"] = self._length_loss(logits, batch.examples, classes)
        else:
            [states] = network.encode_together(denoising)
        sums["tokens"] = network.cross_entropy(
            states,
            noised.targets,
            noised.weights,
            self.settings.label_smoothing,
            noised.smoothing_weights,
        )
        return sums

    def read(self, network: MaskedNetwork, examples: Sequence[Tokens]) -> JointPrompts:
        return JointPrompts(network, self.layout, examples, self.max_length)

    def masked(self, batch: MicroBatch) -> np.ndarray:
        """Draw the batch's masks again on the CPU: bool [views * tokens], one view after the other."""
        views = draw_views(batch, self.settings, torch.device("cpu"))
        noised, _ = masking.eager(views.ids, views.noise, self.layout.markers.mask, batch.seed, batch.step)
        return (noised != views.ids).numpy()

    def _noised(self, batch: MicroBatch, device: torch.device) -> NoisedBatch:
        if prepared := self._prepared.pop(id(batch), None):
            return prepared[1]
        return add_noise([batch], self.settings, self.layout.markers.mask, device)[0]

    def _states_and_length_logits(
        self, network: MaskedNetwork, denoising: EncoderPass, examples: Sequence[Tokens]
    ) -> tuple[Tensor, Tensor]:
        """Return the scored positions' hidden states, and the length head's logits for each prompt."""
        prompts = self.read(network, examples)
        if type(prompts).length_logits is not JointPrompts.length_logits:  # a subclass's own pass
            return network.encode_together(denoising)[0], prompts.length_logits()
        alone = prompts.alone()
        prompt_states, states = network.encode_together(alone, denoising)
        return states, network.heads["length"](prompt_states, packing=alone.packing)

    def _trains_length(self, example: Tokens) -> bool:
        """A cut prompt also trains the length head, if it is still longer than what that head reads."""
        view = length_head_view(self.max_length)
        return super()._trains_length(example) or example.count(Role.PROMPT) >= view
