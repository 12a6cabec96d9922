"""The `diffusion` method: masked diffusion for masked and causal LMs, with full attention or in blocks."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.config.data import DataConfig
from dstrain.data.batches import MicroBatch
from dstrain.data.corpus import Corpus
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.kernels import masking
from dstrain.methods.base import Elbo, Generation, Request, Term
from dstrain.methods.diffusion import requests
from dstrain.methods.diffusion.annealing import annealed_attention
from dstrain.methods.diffusion.canvas import CanvasLayout
from dstrain.methods.diffusion.conversion import convert
from dstrain.methods.diffusion.defaults import check_decoding
from dstrain.methods.diffusion.elbo import ElboEstimator
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.diffusion.noise import Noise, NoisedBatch, add_noise, apply_noise, draw_views
from dstrain.methods.diffusion.passes import Denoiser, Doubled, NoisedTokens, denoising_pass, doubled_length
from dstrain.methods.diffusion.prompts import JointPrompts, length_head_view
from dstrain.methods.diffusion.sampling.proposals import RANKINGS, Proposals, rerank
from dstrain.methods.diffusion.sampling.sampler import Sampler
from dstrain.methods.diffusion.sampling.writing import Gapped, Writer
from dstrain.methods.diffusion.settings import DiffusionDecoding, DiffusionSettings
from dstrain.methods.masked.decoding import Rerank
from dstrain.methods.masked.method import MaskedMethod
from dstrain.methods.sft.chat import Chat
from dstrain.methods.sft.templates import adopt_tool_format
from dstrain.methods.templating.replies import ReplyReader
from dstrain.models.attention.packing import Packing
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.model_types import model_type_of
from dstrain.models.length_head import LengthHead
from dstrain.models.masked import EncoderPass, MaskedNetwork


class Diffusion(MaskedMethod):
    """Trains a model to recover a response that is masked at a random rate, given the clean prompt.

    The loss is a weighted cross-entropy over the masked tokens. An encoder learns a response's length with a
    length head by default, and decodes as `MaskedMethod` does. A canvas or block model learns it by writing
    end tokens, and decodes with the `Sampler`.

    A plug-in can override `token_weights`, `draw_noise` or `rank_proposals`.
    """

    Settings = DiffusionSettings
    families = ("masked", "causal")
    rescores = True
    settings: DiffusionSettings

    def __init__(self, settings: DiffusionSettings, architecture: Architecture, max_length: int) -> None:
        self._was_diffusion = architecture.diffusion is not None
        settings, self._layout, self._model = convert(settings, architecture)
        super().__init__(settings, architecture, max_length)

    @cached_property
    def layout(self) -> DiffusionLayout | CanvasLayout:  # type: ignore[override]
        return self._layout

    @cached_property
    def _prepared(self) -> dict[int, tuple[MicroBatch, NoisedBatch]]:
        """Noised batches that await `loss`, by `id(batch)`. Holding the batch keeps its id from reuse."""
        return {}

    @property
    def stop_ids(self) -> list[int]:
        return self._layout.end_ids if isinstance(self._layout, CanvasLayout) else []

    @property
    def banned(self) -> list[int]:
        return [self._mask_id]

    def load_data(self, data: DataConfig) -> tuple[Corpus, Corpus | None]:
        # Only training comes here: an export keeps the setting, and is a diffusion model by then.
        if self.settings.anneal_steps and self._was_diffusion:
            raise UserError(
                f"method.anneal_steps opens a causal mask, and {self.architecture.name} is a diffusion model "
                "already. Remove the setting."
            )
        corpora = super().load_data(data)
        if self._chat:
            adopt_tool_format(self._chat, self.settings.chat_template, corpora)
        return corpora

    def heads(self) -> Mapping[str, nn.Module]:
        if not self.settings.length_weight:
            return {}
        config = self.architecture.config
        inner_width = getattr(config, model_type_of(config).feed_forward_width)
        return {
            "length": LengthHead(config.hidden_size, config.num_attention_heads, inner_width, self.max_length)
        }

    def cost(self, example: Tokens) -> int:
        size = self.settings.block_size
        return (doubled_length(self._maskable(example), size) if size else len(example)) * self.settings.views

    def attended_pairs(self, example: Tokens) -> int:
        if not (size := self.settings.block_size):
            return len(example) * self.cost(example)
        doubled = Doubled(Packing([len(example)], torch.device("cpu")), self._maskable(example), size)
        return int(np.diff(doubled.attention.key_ranges(window=None)).sum()) * self.settings.views

    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        """Average the token loss over views and examples, or with `1/t` over views and maskable tokens."""
        maskable = (int(self._maskable(example).sum()) for example in examples)
        count = sum(maskable) if self.settings.weighting == "1/t" else len(examples)
        return {"tokens": Term(count * self.settings.views), **self._length_term(examples)}

    def draw_noise(self, batch: MicroBatch) -> Noise:
        """Draw a micro-batch's noise on the host. Override this to train with another noise process.

        Key random numbers on the batch's `seed`, `step` and `slots`, so that the ranks change nothing. The
        built-in noise is the same as this function's, but training draws its masks on the device.

        Args:
            batch: The micro-batch.

        Returns:
            The ids that the model reads, and each token's weight in the loss. With the shift, an example's
            first token must have none.

        Example:
            >>> import numpy as np
            >>> from dstrain.methods.diffusion.method import Diffusion
            >>> from dstrain.methods.diffusion.noise import Noise
            >>> class AllMasked(Diffusion):
            ...     def draw_noise(self, batch):
            ...         ids = np.concatenate([example.ids for example in batch.examples])
            ...         answer = np.concatenate([example.answer for example in batch.examples])
            ...         mask = self.architecture.diffusion.mask_token_id
            ...         return Noise(np.where(answer, mask, ids), answer.astype(float))
        """
        views = draw_views(batch, self.settings, torch.device("cpu"), self._maskable)
        drawn = masking.eager(views.ids, views.noise, self._mask_id, batch.seed, batch.step)
        return Noise(*(part.numpy() for part in drawn))

    def masked(self, batch: MicroBatch) -> np.ndarray:
        """Draw the batch's masks again on the CPU: bool [views * tokens], one view after the other."""
        return self.draw_noise(batch).weights != 0

    def prepare_batches(self, batches: Sequence[MicroBatch], device: torch.device) -> None:
        """Draw all these batches' noise now, so that the host synchronises with the device only once."""
        noised = self._add_noise(batches, device)
        self._prepared = {id(batch): (batch, own) for batch, own in zip(batches, noised, strict=True)}

    def loss(self, network: Denoiser, batch: MicroBatch) -> dict[str, Tensor]:
        device, sums = network.device, {}
        prepared = self._prepared.pop(id(batch), None)
        noised = prepared[1] if prepared else self._add_noise([batch], device)[0]
        tokens, denoising = noised.tokens, self._denoising_pass(batch, noised.tokens)
        if self.settings.length_weight:
            states, logits = self._states_and_length_logits(
                cast(MaskedNetwork, network), denoising, batch.examples
            )
            classes = [example.count(Role.RESPONSE) - 1 for example in batch.examples]
            sums["length"] = self._length_loss(logits, batch.examples, classes)
        else:
            [states] = network.encode_together(denoising)
        weights = self._own_weights(batch, tokens)
        sums["tokens"] = network.cross_entropy(
            states,
            tokens.clean[tokens.scored],
            noised.weights * weights,
            self.settings.label_smoothing,
            noised.smoothing_weights * weights,
        )
        return sums

    def read(self, network: MaskedNetwork, examples: Sequence[Tokens]) -> JointPrompts:
        return JointPrompts(network, cast(DiffusionLayout, self.layout), examples, self.max_length)

    def decoding(self, options: Mapping[str, Any]) -> Any:
        """Apply `options`, and refuse those that this model has no use for."""
        applied = requests.with_one_length(options) if self.settings.writes_end_tokens else options
        decoding = cast(DiffusionDecoding, super().decoding(applied))
        check_decoding(decoding, options.keys(), self.settings, self.architecture)
        return decoding

    def sample_decoding(self) -> Any:
        return self.settings.decoding if self.settings.writes_end_tokens else super().sample_decoding()

    def rank_proposals(self, proposals: Proposals, decoding: DiffusionDecoding) -> Tensor:
        """Score a decoding step's proposals. Override this to reveal tokens in another order.

        Args:
            proposals: The proposed tokens, with the model's distribution at each mask.
            decoding: The decoding settings, whose `remasking` names the built-in ranking.

        Returns:
            A score for each proposal. A response's highest are revealed first.

        Example:
            >>> from dstrain.methods.diffusion.method import Diffusion
            >>> class LeftToRight(Diffusion):
            ...     def rank_proposals(self, proposals, decoding):
            ...         return -proposals.positions
        """
        return RANKINGS[decoding.remasking](proposals)

    def generate(self, network: Denoiser, request: Request) -> list[Generation]:
        if not self.settings.writes_end_tokens:
            return super().generate(cast(MaskedNetwork, network), request)
        decoding, layout = request.decoding, cast(CanvasLayout, self.layout)
        prompts, lengths = requests.fitted_prompts(layout, request, self._model, self._context)
        reader = self._chat.reader if self._chat else None
        return self.writer(network, decoding, decoding.may_end, reader).respond(prompts, lengths, request)

    def infill_decoding(self, texts: Sequence[Gapped], options: Mapping[str, Any]) -> DiffusionDecoding:
        """Return the decoding settings for `infill`, and refuse texts or `options` that it cannot take."""
        return requests.infill_decoding(texts, options, self.settings, self.architecture, self._frame)

    def infill(
        self, network: Denoiser, texts: Sequence[Gapped], decoding: DiffusionDecoding, batch_tokens: int
    ) -> list[str]:
        """Fill in the gaps of each text, with settings from `infill_decoding`, and return the whole texts."""
        return self.writer(network, decoding, may_end=False).infill(texts, self._frame, batch_tokens)

    def elbos(self, network: Denoiser, request: Request) -> list[Elbo]:
        return self._estimate(network, request, guidance=0.0)

    def score(self, network: Denoiser, request: Request) -> list[tuple[float, int]]:
        """Score by the ELBO, with any guidance. A model with a length head scores by `log_likelihoods`."""
        if self.settings.writes_end_tokens and type(self).log_likelihoods is Diffusion.log_likelihoods:
            return [elbo[:2] for elbo in self._estimate(network, request, request.decoding.guidance)]
        return super().score(network, request)

    def log_likelihoods(
        self, network: Denoiser, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        if not self.settings.writes_end_tokens:
            return super().log_likelihoods(cast(MaskedNetwork, network), examples, batch_tokens)
        request = Request(examples, range(len(examples)), self.settings.decoding, batch_tokens)
        return [elbo[:2] for elbo in self.elbos(network, request)]

    def writer(
        self, network: Denoiser, decoding: DiffusionDecoding, may_end: bool, reader: ReplyReader | None = None
    ) -> Writer:
        """Return what runs the sampler on token ids. `may_end` lets it write end tokens."""
        ranking = partial(self.rank_proposals, decoding=decoding)
        tokenizer = self.architecture.tokenizer
        writable = tokenizer.parsed_ids | (reader.token_ids if reader else frozenset())
        return Writer(Sampler(network, self._model, decoding, ranking, may_end, writable), tokenizer, reader)

    def estimator(self, network: Denoiser, request: Request, guidance: float) -> ElboEstimator:
        """Return what estimates the ELBO of tokens, with the request's draws, seed and block size."""
        model, decoding = self._model, request.decoding
        if model.block_size and decoding.block_size:
            model = model.model_copy(update={"block_size": decoding.block_size})
        return ElboEstimator(network, model, request.draws, decoding.seed, request.batch_tokens, guidance)

    @property
    def _chat(self) -> Chat | None:
        return self._layout.chat if isinstance(self._layout, CanvasLayout) else None

    @property
    def _mask_id(self) -> int:
        """A plug-in's own layout may have other markers."""
        return self.layout.markers.mask if hasattr(self.layout, "markers") else self._model.mask_token_id

    @property
    def _context(self) -> int:
        """The most tokens to read outside training: as many as the model has positions for."""
        return self.architecture.max_length or self.max_length

    @property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids before and after a text that has gaps. A causal model's need not end where it stops."""
        [text] = self._layout([Example("", "a", is_text=True)])
        end = text.ids[text.roles == Role.END].tolist() if self.architecture.family == "masked" else []
        return text.ids[text.roles == Role.FRAME].tolist(), end

    def _maskable(self, example: Tokens) -> np.ndarray:
        """Mark the response and any other token with a weight. With a shift, the first must stay clean."""
        maskable = example.answer | (self.token_weights(example) != 0)
        maskable[0] &= not self.settings.shift
        return maskable

    def _add_noise(self, batches: Sequence[MicroBatch], device: torch.device) -> list[NoisedBatch]:
        if type(self).draw_noise is Diffusion.draw_noise:
            return add_noise(batches, self.settings, self._mask_id, device, self._maskable)
        views = self.settings.views
        return [apply_noise(self.draw_noise(batch), batch.examples * views, device) for batch in batches]

    def _own_weights(self, batch: MicroBatch, tokens: NoisedTokens) -> Tensor | float:
        """Return the scored tokens' weights from a plug-in or the data. By default only the noise counts."""
        if type(self).token_weights is Diffusion.token_weights and all(e.weight == 1 for e in batch.examples):
            return 1.0
        each = list(map(self.token_weights, batch.examples)) * self.settings.views
        return to_device(np.concatenate(each, dtype=np.float32), tokens.packing.device)[tokens.scored]

    def _denoising_pass(self, batch: MicroBatch, tokens: NoisedTokens) -> EncoderPass:
        denoising = denoising_pass(tokens, self._model.shift, self.settings.block_size)
        if 0 < batch.step < self.settings.anneal_steps:  # validation, at step 0, sees the mask open
            share = batch.step / self.settings.anneal_steps
            return denoising._replace(attention=annealed_attention(batch, tokens.packing, share))
        return denoising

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

    def _rerank(self, decoding: Any) -> Rerank | None:
        if type(self).rank_proposals is Diffusion.rank_proposals:
            return None
        return partial(rerank, decoding, partial(self.rank_proposals, decoding=decoding))

    def _estimate(self, network: Denoiser, request: Request, guidance: float) -> list[Elbo]:
        # Blocks score a long text in the chunks of a causal model's `loss`, and full attention in training's.
        chunk_length = self._context if self.settings.block_size else self.max_length
        documents = requests.fitted_responses(self.layout, request.examples, chunk_length, self._context)
        return self.estimator(network, request, guidance)(documents, request.keys)
