"""The `sft` method: instruction tuning, and Instruction Modelling (Shi et al., 2024)."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.config.data import DataConfig
from dstrain.config.instructions import Instructions
from dstrain.data.batches import MicroBatch
from dstrain.data.bin_packing import runs_within
from dstrain.data.corpus import Corpus, load_corpora
from dstrain.data.example import Example
from dstrain.data.instructions import InstructedLayout, Prompter
from dstrain.data.text import chunks
from dstrain.data.tokens import Role, Tokens
from dstrain.data.turns import last_turn_only
from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.methods.base import Generation, Method, Request, Sizes, Term
from dstrain.methods.fitting import fit_prompt, fit_scored, fit_source
from dstrain.methods.sft.chat import Chat
from dstrain.methods.sft.decoding import complete
from dstrain.methods.sft.layout import CausalLayout, Seq2SeqLayout
from dstrain.methods.sft.neftune import add_noise
from dstrain.methods.sft.settings import Decoding, SftSettings
from dstrain.methods.sft.templates import adopt, adopt_tool_format, choose_template, with_variables
from dstrain.models.autoregressive import AutoregressiveNetwork, Predictions
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.generation import listed_ids
from dstrain.models.seq2seq import first_decoder_input

log = logging.getLogger(__name__)


class Sft(Method):
    """Trains a causal or seq2seq model on next-token cross-entropy, averaged over the step's scored tokens.

    Responses are scored, and with `prompt_weight` prompts are too. `kl_weight` adds the KL divergence to the
    starting model. The only noise besides dropout is NEFTune's, which `neftune.add_noise` draws during the
    forward pass of `loss`, in training only.
    """

    Settings = SftSettings
    families = ("causal", "seq2seq")
    settings: SftSettings

    def __init__(self, settings: SftSettings, architecture: Architecture, max_length: int) -> None:
        super().__init__(settings, architecture, max_length)
        self._causal = architecture.family == "causal"
        self._packs = not AutoregressiveNetwork.obstacle(architecture)
        self._adopt_languages()
        if self._causal:
            self._adopt_template()
        else:
            self._refuse_causal_settings()

    @cached_property
    def layout(self) -> CausalLayout | Seq2SeqLayout:
        tokenizer = self.architecture.tokenizer
        if not self._causal:
            return Seq2SeqLayout(tokenizer)
        template = choose_template(self.settings.chat_template, tokenizer)
        return CausalLayout(
            Chat(tokenizer, with_variables(template, self.settings.chat_template_kwargs, tokenizer))
        )

    def load_data(self, data: DataConfig) -> tuple[Corpus, Corpus | None]:
        return self.load_instructed(data, self.settings.instructions)

    def load_instructed(self, data: DataConfig, instructions: Instructions) -> tuple[Corpus, Corpus | None]:
        """Load the training and validation corpora, with `instructions` before each task's instances."""
        if instructions == Instructions():  # as the rows are read
            corpora = super().load_data(data)
        else:
            layout = InstructedLayout(self.layout, Prompter(instructions), self.max_length)
            corpora = load_corpora(data, layout, self.max_length)
        if isinstance(self.layout, CausalLayout):
            adopt_tool_format(self.layout.chat, self.settings.chat_template, corpora)
        return corpora

    @property
    def stop_ids(self) -> list[int]:
        others = self.layout.chat.stop_ids[1:] if isinstance(self.layout, CausalLayout) else []
        return [self.layout.stop_id, *others]

    @property
    def needs_reference(self) -> bool:
        return self.settings.kl_weight > 0

    def extra_memory(self, sizes: Sizes) -> dict[str, int]:
        if not self.needs_reference:
            return {}
        gathered_head = sizes.largest * (sizes.ranks > 1)
        return {"reference model": (sizes.parameters // sizes.ranks + gathered_head) * sizes.element_bytes}

    def output_loss(self) -> Method:
        settings = self.settings.model_copy(update={"prompt_weight": 0.0, "kl_weight": 0.0})
        return OutputLoss(settings, self.architecture, self.max_length)

    def cost(self, example: Tokens) -> int:
        # The plain path pads, so the budget bounds memory only if each example may be the longest.
        return len(example) if self._packs else max(len(example), self.max_length)

    def attended_pairs(self, example: Tokens) -> int:
        source = 0 if self._causal else int((~example.answer).sum())
        return super().attended_pairs(example) + source * (source - 1) // 2

    def token_weights(self, example: Tokens) -> np.ndarray:
        weights = example.answer * example.weight + self.settings.prompt_weight * (
            example.roles == Role.PROMPT
        )
        weights[0] = 0  # nothing comes before it to predict it from
        return weights

    def terms(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        divisor = sum(float(self.token_weights(example).sum()) for example in examples)
        kl = {"kl": Term(divisor, self.settings.kl_weight)} if self.needs_reference else {}
        return {"tokens": Term(divisor), **kl}

    def loss(self, network: AutoregressiveNetwork, batch: MicroBatch) -> dict[str, Tensor]:
        predictions, weights = self.scored(batch.examples, network.device)
        alpha, kl_weight = self.settings.neftune_alpha, self.settings.kl_weight
        noise = partial(add_noise, alpha, batch) if alpha and network.training else None
        if not kl_weight:
            return {"tokens": network.loss(predictions, weights, noise)}
        # One pass over the logits gives both terms' gradient. `tokens` carries it, and `kl` is detached.
        total, divergence = network.loss_with_divergence(predictions, weights, kl_weight, noise)
        return {"tokens": total - kl_weight * divergence, "kl": divergence}

    def scored(self, examples: Sequence[Tokens], device: torch.device) -> tuple[Predictions, Tensor]:
        """Return the predictions that training scores, and their loss weights [targets] on `device`."""
        each = [self.token_weights(example) for example in examples]
        predictions = self.predictions(examples, [weights > 0 for weights in each])
        flat = np.concatenate(each, dtype=np.float32)
        return predictions, to_device(flat[np.concatenate(each) > 0], device)

    def predictions(self, examples: Sequence[Tokens], scored: Sequence[np.ndarray]) -> Predictions:
        """Build teacher-forced inputs and targets. `scored` marks each example's tokens to predict."""
        targets = np.concatenate([e.ids[wanted] for e, wanted in zip(examples, scored, strict=True)])
        if self._causal:
            follows = np.concatenate([np.append(wanted[1:], False) for wanted in scored])
            return Predictions([], [example.ids for example in examples], np.flatnonzero(follows), targets)
        sources = [example.ids[~example.answer] for example in examples]
        inputs = [np.append(self._decoder_start, example.ids[example.answer][:-1]) for example in examples]
        places = np.concatenate([wanted[e.answer] for e, wanted in zip(examples, scored, strict=True)])
        return Predictions(sources, inputs, np.flatnonzero(places), targets)

    def log_likelihoods(
        self, network: AutoregressiveNetwork, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        """Score each response. Plain text beyond the model's context is scored in chunks, which add up."""
        examples = list(map(last_turn_only, examples))
        cut = [
            chunks(tokens, self._context) if example.is_text else [self._fit_for_scoring(example, tokens)]
            for example, tokens in zip(examples, self._with_fitted_prompts(examples), strict=True)
        ]
        scores = self._log_probabilities(network, list(chain(*cut)), batch_tokens)
        joined = (torch.cat(list(islice(scores, len(own)))) for own in cut)
        return [(float(log_p.sum()), len(log_p)) for log_p in joined]

    def _log_probabilities(
        self, network: AutoregressiveNetwork, fitted: list[Tokens], batch_tokens: int
    ) -> Iterator[Tensor]:
        """Yield, for each example, the log-probabilities of its last response's tokens."""
        for run in runs_within(list(map(self.cost, fitted)), batch_tokens):
            scored = list(map(_last_response, fitted[run]))
            counts = [int(wanted.sum()) for wanted in scored]
            log_p = network.log_probabilities(self.predictions(fitted[run], scored)).cpu().double()
            yield from log_p.split(counts)

    def generate(self, network: AutoregressiveNetwork, request: Request) -> list[Generation]:
        decoding: Decoding = request.decoding
        limit = self._prompt_limit(decoding)
        lay_out = self.layout.prompts
        laid_out = zip(request.examples, lay_out(request.examples), strict=True)
        prompts = [_prompt_ids(fit_prompt(row, tokens, lay_out, limit), limit) for row, tokens in laid_out]
        start = None if self._causal else self._decoder_start
        replies: dict[int, Generation] = {}
        budget = request.batch_tokens if network.batches else 1
        for indices, room in self._batches(prompts, decoding, budget):
            batch, keys = [prompts[index] for index in indices], [request.keys[index] for index in indices]
            settings = decoding.model_copy(update={"max_new_tokens": room})
            written = complete(network, batch, keys, settings, self._stop_ids, start)
            replies.update(zip(indices, map(self._read, written), strict=True))
        return [replies[index] for index in range(len(prompts))]

    def decoding(self, options: Mapping[str, Any]) -> Any:
        decoding = super().decoding(options)
        if not decoding.temperature and (decoding.top_p < 1 or decoding.top_k):
            log.warning(
                "top_p and top_k have no effect at the temperature 0, which is greedy. Give a temperature."
            )
        return decoding

    def _read(self, ids: list[int]) -> Generation:
        if not isinstance(self.layout, CausalLayout):
            return Generation(self.layout.tokenizer.decode(ids))
        reader = self.layout.chat.reader
        return reader.read(self.layout.tokenizer.decode_with_spaces(ids, keep=reader.token_ids))

    def _batches(
        self, prompts: list[np.ndarray], decoding: Decoding, budget: int
    ) -> Iterator[tuple[list[int], int]]:
        """Yield batches of prompts of similar length: their indices, and their shared `_room`."""
        waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
        while waiting:
            longest = len(prompts[waiting[0]])
            room = self._room(longest, decoding)
            size = max(1, budget // (longest * decoding.beams))
            batch = [index for index in waiting[:size] if self._room(len(prompts[index]), decoding) == room]
            yield batch, room
            waiting = waiting[len(batch) :]

    def _room(self, prompt_length: int, decoding: Decoding) -> int:
        """Return how many new tokens may follow a prompt, within the model's positions."""
        if not (positions := self.architecture.max_length):
            return decoding.max_new_tokens
        return min(decoding.max_new_tokens, positions - (prompt_length if self._causal else 1))

    def _prompt_limit(self, decoding: Decoding) -> int:
        """Return the most tokens of a prompt. A causal model keeps at least half its positions for it."""
        if self._causal and self.architecture.max_length:
            return max(self._context - decoding.max_new_tokens, self._context // 2)
        return self._context

    def _with_fitted_prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        if self._causal:
            return fit_scored(examples, self.layout, self._context)
        laid_out = zip(examples, self.layout(examples), strict=True)
        return [fit_source(example, tokens, self.layout, self._context) for example, tokens in laid_out]

    def _fit_for_scoring(self, example: Example, tokens: Tokens) -> Tokens:
        """Refuse a response that does not fit alone. One that leaves no room for a prompt keeps the end."""
        limit = self.architecture.max_length
        if limit and _last_response(tokens).sum() >= limit:
            raise UserError(
                f"{example.origin or 'A row'}: the response is longer than the {limit} tokens that "
                f"{self.architecture.name} has positions for. Shorten it, or leave the row out."
            )
        return tokens[-self._context :] if self._causal else tokens

    @property
    def _context(self) -> int:
        """The most tokens to read outside training: as many as the model has positions for."""
        return self.architecture.max_length or self.max_length

    @property
    def _decoder_start(self) -> int:
        return first_decoder_input(self.architecture)

    @cached_property
    def _stop_ids(self) -> list[int]:
        ids = [*self.stop_ids, self.layout.tokenizer.stock.eos_token_id]
        listed = [*self._configured_stops, *listed_ids(self.architecture.generation.get("eos_token_id"))]
        ids += [token for token in listed if token in self.layout.tokenizer.special_ids]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @property
    def _configured_stops(self) -> list[int | None]:
        own = getattr(self.architecture.config, "eos_token_id", None)
        return own if isinstance(own, list) else [own]

    def _adopt_template(self) -> None:
        """Write the template and its stop token into the files that the run saves and exports."""
        assert isinstance(self.layout, CausalLayout)
        adopt(self.layout.chat, self.settings.chat_template)
        if not set(self.stop_ids) <= set(self._configured_stops):
            self.architecture.config.eos_token_id = self._stop_ids

    def _adopt_languages(self) -> None:
        """Give the tokenizer the languages whose tags frame a source and a target."""
        stock, name = self.architecture.tokenizer.stock, self.architecture.name
        for key, attribute in (("source_language", "src_lang"), ("target_language", "tgt_lang")):
            if (language := getattr(self.settings, key)) is None:
                continue
            if self._causal or not hasattr(stock, attribute) or language not in stock.get_vocab():
                raise UserError(
                    f"method.{key} is '{language}', but {name} has no such language tag. Remove or change it."
                )
            setattr(stock, attribute, language)
            stock.init_kwargs[attribute] = language  # which is what gets saved

    def _refuse_causal_settings(self) -> None:
        name = self.architecture.name
        if self.settings.prompt_weight:
            raise UserError(
                f"method.prompt_weight must be 0 for {name}: a seq2seq model's encoder reads the "
                "instruction and never predicts it, so there is no loss over it. Use a causal model for that."
            )
        if self.settings.chat_template != "auto" or self.settings.chat_template_kwargs:
            raise UserError(
                f"method.chat_template is for causal models. {name} is a seq2seq model, and takes the prompt "
                "as it is. Remove the setting."
            )


class OutputLoss(Sft):
    """The Instruction Modelling paper's overfitting probe: the mean of each example's mean response loss."""

    def token_weights(self, example: Tokens) -> np.ndarray:
        return example.answer / example.answer.sum()


def _prompt_ids(prompt: Tokens, limit: int) -> np.ndarray:
    if not len(prompt):
        raise UserError("A prompt is empty, and this model has no token to begin with.")
    return prompt.ids[-limit:]  # if even the template's own text is too long


def _last_response(tokens: Tokens) -> np.ndarray:
    """Mark the tokens of the answer that ends the example, and not those of earlier turns' answers."""
    return np.logical_and.accumulate(tokens.answer[::-1])[::-1]
