"""The base class of the methods that write a response by filling in masks: generation and scoring."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dstrain.data.bin_packing import runs_within
from dstrain.data.example import Example
from dstrain.data.tokens import Role, Tokens
from dstrain.distributed.devices import to_device
from dstrain.errors import UserError
from dstrain.methods.base import Generation, Method, Request, Term
from dstrain.methods.fitting import fit_scored, fit_source, report_cut
from dstrain.methods.masked.decoding import MASK_SIGN as MASK_SIGN
from dstrain.methods.masked.decoding import Canvas, Draft, Rerank, denoise, show_masks
from dstrain.methods.masked.layout import MaskedLayout
from dstrain.methods.masked.settings import Decoding
from dstrain.models.choosing import TokenChooser, log_probabilities
from dstrain.models.hf.model_types import Family
from dstrain.models.masked import MaskedNetwork


class Beam(NamedTuple):
    """One candidate of the length beam: a prompt's index, and a response length to try for it."""

    prompt: int
    length: int


class Prompts(Protocol):
    """A batch of prompts, prepared by a method for predicting lengths and for decoding."""

    def length_logits(self) -> Tensor:
        """Return the length head's logits, [prompts, classes]. Class c is a response of c + 1 tokens."""

    def canvas(self, beams: Sequence[Beam]) -> Canvas:
        """Return a canvas with one response for each beam, conditioned on that beam's prompt."""


class MaskedMethod(Method):
    """A method for masked LMs, which decodes a response at a few lengths and keeps the most confident.

    A subclass supplies the layout, the loss and `read`. Its settings must have `length_weight`, and a
    `decoding` that is a masked-LM `Decoding`.
    """

    families: ClassVar[tuple[Family, ...]] = ("masked",)
    rescores: ClassVar[bool]
    """Whether every decoding step scores the written positions again: `rescore` in `denoise`."""
    shares_room: ClassVar[bool] = True
    """Whether a longer response leaves less room for the prompt at inference, as in one joint sequence."""

    @property
    @abstractmethod
    def layout(self) -> MaskedLayout: ...

    @property
    @abstractmethod
    def banned(self) -> list[int]:
        """The ids that decoding never writes."""

    @abstractmethod
    def read(self, network: MaskedNetwork, examples: Sequence[Tokens]) -> Prompts:
        """Prepare the examples' prompts for the length head, and for decoding responses of any length."""

    @property
    def room(self) -> int:
        """The most tokens that a response can have."""
        return self.max_length - self.layout.frame_length

    def generate(self, network: MaskedNetwork, request: Request) -> list[Generation]:
        self._check_length(network, request)
        drafts = self._drafts(network, self._sources(request.examples), request)
        return [self._generation(draft, request.keep_steps) for draft in drafts]

    def writes_responses(
        self, network: MaskedNetwork, examples: Sequence[Tokens], request: Request
    ) -> list[bool]:
        """Decode examples that fit `max_length`, and return whether each comes out as its own response."""
        pairs = zip(examples, self._drafts(network, list(examples), request), strict=True)
        return [draft.steps[-1] == own.ids[own.roles == Role.RESPONSE].tolist() for own, draft in pairs]

    def log_likelihoods(
        self, network: MaskedNetwork, examples: Sequence[Example], batch_tokens: int
    ) -> list[tuple[float, int]]:
        """Score each response in one pass with all of it masked, like the first step of decoding.

        Returns each response's summed log-probability, and its number of tokens.
        """
        is_joint = self.shares_room
        laid_out = fit_scored(examples, self.layout, self.max_length) if is_joint else self._sources(examples)
        for example, tokens in zip(examples, laid_out, strict=True):
            if tokens.count(Role.RESPONSE) <= self.room:
                continue
            if example.is_text:
                raise UserError(f"{example.origin}: the text is too long for `loss` in one pass. Use `elbo`.")
            report_cut(example, "response")
        costs = [self._size(example, example.count(Role.RESPONSE)) for example in laid_out]
        batches = (laid_out[run] for run in runs_within(costs, batch_tokens))
        return [likelihood for batch in batches for likelihood in self._likelihoods(network, batch)]

    def decoding(self, options: Mapping[str, Any]) -> Decoding:
        """Apply `options`. A `length` or `gold_length` among them replaces both of those settings."""
        asks_for_length = options.get("length") or options.get("gold_length")
        return super().decoding(
            {"length": None, "gold_length": False, **options} if asks_for_length else options
        )

    def sample_decoding(self) -> Decoding:
        """Return the default decoding, at the gold length if there is no length head and no set length."""
        has_length = self.settings.length_weight or self.settings.decoding.length
        return self.decoding({} if has_length else {"gold_length": True})

    def _sources(self, rows: Sequence[Example]) -> list[Tokens]:
        """Lay out rows with the longest prompts that a response of any length could follow."""
        laid_out = zip(rows, self.layout(rows), strict=True)
        return [fit_source(row, tokens, self.layout, self._source_limit(1)) for row, tokens in laid_out]

    def _source_limit(self, response_length: int) -> int:
        """Return the most tokens before a response of this length, which an end token follows."""
        return self.max_length - response_length - 1

    def _canvas(
        self,
        network: MaskedNetwork,
        prompts: Prompts,
        rows: Sequence[Example],
        examples: list[Tokens],
        beams: Sequence[Beam],
    ) -> Canvas:
        """Return the beams' canvas. Where a beam leaves too little room, its prompt is fitted to it anew."""
        limits = [self._source_limit(beam.length) for beam in beams]
        own = [examples[beam.prompt] for beam in beams]
        too_long = [place for place, limit in enumerate(limits) if (~own[place].answer).sum() > limit]
        if not (self.shares_room and too_long):
            return prompts.canvas(beams)
        for place in too_long:
            row = rows[beams[place].prompt]
            own[place] = fit_source(row, self.layout([row])[0], self.layout, limits[place])
        return self.read(network, own).canvas([Beam(place, beam.length) for place, beam in enumerate(beams)])

    def _length_term(self, examples: Sequence[Tokens]) -> dict[str, Term]:
        weight = self.settings.length_weight
        return {"length": Term(max(1, sum(map(self._trains_length, examples))), weight)} if weight else {}

    def _length_loss(self, logits: Tensor, examples: Sequence[Tokens], classes: Any) -> Tensor:
        """Sum the length head's cross-entropy over the examples for which `_trains_length` is true."""
        targets = np.where(list(map(self._trains_length, examples)), classes, -100)  # which the loss ignores
        return F.cross_entropy(logits, to_device(targets, logits.device), reduction="sum")

    def _trains_length(self, example: Tokens) -> bool:
        """Whether the example trains the length head. A prompt cut to fit reveals its response's length."""
        return len(example) < self.max_length

    def _likelihoods(self, network: MaskedNetwork, examples: list[Tokens]) -> Iterator[tuple[float, int]]:
        responses = [example.ids[example.roles == Role.RESPONSE][: self.room] for example in examples]
        lengths = [len(response) for response in responses]
        canvas = self.read(network, examples).canvas([Beam(*beam) for beam in enumerate(lengths)])
        targets = to_device(np.concatenate(responses, dtype=np.int64), network.device)
        scores = log_probabilities(network, canvas.states(canvas.blank()), targets)
        return ((response.sum().item(), len(response)) for response in scores.cpu().split(lengths))

    def _drafts(self, network: MaskedNetwork, examples: list[Tokens], request: Request) -> list[Draft]:
        runs = runs_within([self._size(example, 0) for example in examples], request.batch_tokens)
        return [one for run in runs for one in self._best_drafts(network, examples[run], run.start, request)]

    def _best_drafts(
        self, network: MaskedNetwork, examples: list[Tokens], first: int, request: Request
    ) -> list[Draft]:
        """Decode the request's examples from `first` on, each at its candidate lengths, and keep the best."""
        prompts = self.read(network, examples)
        lengths = self._lengths(network, prompts, examples, request.decoding)
        all_beams = [Beam(index, length) for index, tried in enumerate(lengths) for length in tried]
        costs = [self._size(examples[beam.prompt], beam.length) for beam in all_beams]
        prompt_ids = [example.ids[~example.answer] for example in examples]
        best: dict[int, Draft] = {}
        for beams in (all_beams[run] for run in runs_within(costs, request.batch_tokens)):
            drafts = denoise(
                self._canvas(network, prompts, request.examples[first:], examples, beams),
                TokenChooser(network, [prompt_ids[beam.prompt] for beam in beams], self.banned),
                [request.keys[first + beam.prompt] for beam in beams],
                request.decoding,
                rescore=self.rescores,
                keep_steps=request.keep_steps,
                rerank=self._rerank(request.decoding),
                on_step=partial(self._report, request.on_step, first, beams) if request.on_step else None,
            )
            for (index, _), draft in zip(beams, drafts, strict=True):
                best[index] = max(best.get(index, draft), draft, key=lambda draft: draft.score)
        return list(best.values())

    def _rerank(self, decoding: Decoding) -> Rerank | None:
        return None

    def _report(
        self, on_step: Callable[[int, str], None], first: int, beams: Sequence[Beam], ids: Tensor
    ) -> None:
        """Show each example's text so far, at the likeliest of its lengths."""
        responses = zip(beams, ids.cpu().split([beam.length for beam in beams]), strict=True)
        for index, response in {beam.prompt: own for beam, own in reversed(list(responses))}.items():
            on_step(first + index, self._show(response.tolist()))

    def _size(self, example: Tokens, response_length: int) -> int:
        return min(example.count(Role.PROMPT) + response_length + self.layout.frame_length, self.max_length)

    def _check_length(self, network: MaskedNetwork, request: Request) -> None:
        decoding = request.decoding
        if decoding.gold_length:
            for row in request.examples:
                if row.response is None:
                    origin = row.origin or "the prompt"
                    raise UserError(f"The gold length needs a response, and {origin} has none.")
        elif not decoding.length and "length" not in network.heads:
            raise UserError("This model has no length head, so give it --length N or --gold-length.")
        elif decoding.length and decoding.length > self.room:
            raise UserError(
                f"The length is {decoding.length}, but this model has room for {self.room} tokens."
            )

    def _lengths(
        self, network: MaskedNetwork, prompts: Prompts, examples: list[Tokens], decoding: Decoding
    ) -> list[list[int]]:
        """The response lengths to try for each example."""
        if decoding.gold_length:
            return [[min(max(1, example.count(Role.RESPONSE)), self.room)] for example in examples]
        if decoding.length:
            return [[decoding.length] for _ in examples]
        logits = prompts.length_logits()[:, : self.room]
        lengths = logits.topk(min(decoding.length_beams, self.room)).indices + 1
        if network.is_sharded:  # lengths set the number of passes, and ranks may break a tie differently
            dist.broadcast(lengths, 0)
        return lengths.tolist()

    def _generation(self, draft: Draft, keep_steps: bool) -> Generation:
        steps = tuple(map(self._show, draft.steps)) if keep_steps else ()
        return Generation(self.layout.tokenizer.decode(draft.steps[-1]), steps)

    def _show(self, ids: list[int]) -> str:
        return show_masks(self.layout.tokenizer, ids, self.layout.markers.mask)
