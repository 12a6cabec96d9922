"""The token layout of canvas and block models, whose responses are padded with scored end tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from dstrain.data.example import Example
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.data.turns import last_turn_only
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.sft.chat import Chat
from dstrain.methods.sft.layout import CausalLayout
from dstrain.methods.templating.endings import Endings


@dataclass(frozen=True)
class DiffusionChat(Chat):
    """A `Chat` for the ways in which existing diffusion models were trained."""

    end_text: str | None = None
    """Plain text with which the template ends a turn. It is scored as the turn's end, with EOS after it."""
    prefills: bool = False
    """Whether a prompt includes what the template writes before a plain answer, as Qwen3's empty thought.

    A model that was trained so has never seen masks in that place.
    """

    @cached_property
    def endings(self) -> Endings:
        return Endings(self._render, self.end_text)

    @property
    def _header(self) -> str:
        return self._before_answer if self.prefills else self._missing_header


@dataclass(frozen=True)
class CanvasLayout:
    """Lays an example out as `inner` does, scores only its last response, and pads that response.

    Each assistant turn is an example of its own. Left in one, a turn could see the turns after it.
    """

    inner: CausalLayout | DiffusionLayout
    canvas: int | None
    block_size: int | None
    splits_turns: ClassVar[bool] = True
    takes_text: ClassVar[bool] = True

    @property
    def tokenizer(self) -> Tokenizer:
        return self.inner.tokenizer

    @property
    def closes_chunks(self) -> bool:
        return isinstance(self.inner, DiffusionLayout)

    @property
    def takes_tools_and_reasoning(self) -> bool:
        return self.chat is not None

    @property
    def chat(self) -> Chat | None:
        """What renders the chat template, if there is one."""
        return self.inner.chat if isinstance(self.inner, CausalLayout) else None

    @property
    def corrections(self) -> list[str]:
        return self.chat.corrections if self.chat else []

    @property
    def fingerprint(self) -> str:
        framing = self.end_text, getattr(self.chat, "prefills", False)
        return f"canvas {self.canvas} {self.block_size} {framing} {self.inner.fingerprint}"

    @property
    def end_text(self) -> str | None:
        """Plain text with which the template ends a turn, if it does."""
        return getattr(self.chat, "end_text", None)

    @cached_property
    def end_ids(self) -> list[int]:
        """The tokens that end the assistant's turn, the usual one first."""
        if isinstance(self.inner, DiffusionLayout):
            return [self.inner.markers.end]
        return list(dict.fromkeys([*self.inner.chat.stop_ids, self._padding_id]))

    @property
    def _padding_id(self) -> int:
        if isinstance(self.inner, DiffusionLayout):
            return self.inner.markers.end
        eos = self.tokenizer.stock.eos_token_id
        return self.inner.stop_id if eos is None else eos

    @property
    def frame_ids(self) -> set[int]:
        """The tokens that the layout itself puts into an example."""
        if isinstance(self.inner, DiffusionLayout):
            return {self.inner.markers.start, *self.end_ids}
        [probe] = self.inner([Example("a", "a")])
        return {*probe.ids[probe.roles == Role.FRAME].tolist(), *self.end_ids}

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        return list(map(_scoring_last_turn, self.inner(list(map(last_turn_only, examples)))))

    def notes(self, example: Example) -> dict[str, str]:
        """Return what a user should know about a row's tokens."""
        return self.inner.notes(example)

    def prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise each example up to where its response begins, for generation."""
        if isinstance(self.inner, CausalLayout):
            return [_as_prompt(tokens) for tokens in self.inner.prompts(examples)]
        return [tokens[~tokens.answer] for tokens in self([replace(row, response=None) for row in examples])]

    def finish(self, tokens: Tokens, max_length: int) -> Tokens:
        """Pad the response to a multiple of `canvas`, and then fill its last block, within `max_length`."""
        if tokens.roles[-1] != Role.END:  # a chunk of a document that goes on
            return tokens
        length = len(tokens) + -int(tokens.answer.sum()) % (self.canvas or 1)
        count = min(length + -length % (self.block_size or 1), max_length) - len(tokens)
        padding = Tokens.join(([self._padding_id] * count, Role.PADDING))
        return Tokens(np.append(tokens.ids, padding.ids), np.append(tokens.roles, padding.roles))


def _as_prompt(tokens: Tokens) -> Tokens:
    roles = tokens.roles.copy()
    roles[tokens.roles == Role.RESPONSE], roles[tokens.roles == Role.END] = Role.PROMPT, Role.FRAME
    roles[tokens.roles == Role.CONTEXT] = Role.PROMPT
    return Tokens(tokens.ids, roles)


def _scoring_last_turn(tokens: Tokens) -> Tokens:
    [starts] = np.nonzero(np.diff(tokens.answer.astype(np.int8), prepend=0) == 1)
    start = starts[-1] if len(starts) else 0
    return Tokens(tokens.ids, np.append(_as_prompt(tokens[:start]).roles, tokens.roles[start:]))
