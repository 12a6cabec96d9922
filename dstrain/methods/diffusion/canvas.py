"""The token layout of canvas and block models, whose responses are padded with scored end tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from dstrain.data.example import Example, Message
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.methods.diffusion.layout import DiffusionLayout
from dstrain.methods.sft.chat import Chat, Script
from dstrain.methods.sft.layout import CausalLayout


@dataclass(frozen=True)
class DiffusionChat(Chat):
    """A `Chat` whose prompts end exactly where a trained response begins.

    A template such as Qwen3's writes an empty thinking section before a response, but not in its generation
    prompt. Masks in that section's place would never have been trained.
    """

    end_text: str | None = None
    """Plain text with which the template ends a turn. It is scored as the turn's end, with EOS after it."""

    @cached_property
    def stop_id(self) -> int:
        return self._eos_id if self.end_text else super().stop_id

    @cached_property
    def _closer(self) -> str:
        if not self.end_text:
            return super()._closer
        space, text, _ = self._after_response.partition(self.end_text)
        return space + text + self.tokenizer.stock.convert_ids_to_tokens(self.stop_id)

    def prompt(self, messages: Sequence[Message]) -> Script:
        return self._before_response(messages)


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
    def fingerprint(self) -> str:
        return f"canvas {self.canvas} {self.block_size} {self.end_text} {self.inner.fingerprint}"

    @property
    def end_text(self) -> str | None:
        """Plain text with which the template ends a turn, if it does."""
        return getattr(self.inner.chat, "end_text", None) if isinstance(self.inner, CausalLayout) else None

    @cached_property
    def end_ids(self) -> list[int]:
        """The token that ends the assistant's turn and, if that is another, the one that pads after it."""
        if isinstance(self.inner, DiffusionLayout):
            return [self.inner.markers.end]
        ids = (self.inner.stop_id, self.tokenizer.stock.eos_token_id)
        return [token for token in dict.fromkeys(ids) if token is not None]

    @property
    def frame_ids(self) -> set[int]:
        """The tokens that the layout itself puts into an example."""
        if isinstance(self.inner, DiffusionLayout):
            return {self.inner.markers.start, *self.end_ids}
        [probe] = self.inner([Example("a", "a")])
        return {*probe.ids[probe.roles == Role.FRAME].tolist(), *self.end_ids}

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        return list(map(_scoring_last_turn, self.inner(examples)))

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
        padding = Tokens.join((self.end_ids[-1:] * count, Role.PADDING))
        return Tokens(np.append(tokens.ids, padding.ids), np.append(tokens.roles, padding.roles))


def _as_prompt(tokens: Tokens) -> Tokens:
    roles = tokens.roles.copy()
    roles[tokens.roles == Role.RESPONSE], roles[tokens.roles == Role.END] = Role.PROMPT, Role.FRAME
    return Tokens(tokens.ids, roles)


def _scoring_last_turn(tokens: Tokens) -> Tokens:
    [starts] = np.nonzero(np.diff(tokens.answer.astype(np.int8), prepend=0) == 1)
    start = starts[-1] if len(starts) else 0
    return Tokens(tokens.ids, np.append(_as_prompt(tokens[:start]).roles, tokens.roles[start:]))
