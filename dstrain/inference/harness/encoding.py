"""Tokenise queries, and fit them into what the model reads. What is to be scored has the role `RESPONSE`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError
from dstrain.inference.harness.queries import Query
from dstrain.methods.fitting import report_cut
from dstrain.methods.masked.layout import MaskedLayout


@dataclass(frozen=True)
class PlainEncoding:
    """The tokens of the harness's own `hf` model. As there, text that spells a special token becomes one."""

    tokenizer: Tokenizer
    length: int
    """The most tokens before the last one of a continuation or, for seq2seq, on each side."""
    is_seq2seq: bool = False
    closes: bool = True
    """Whether a text gets the tokens that the tokenizer puts after it, such as an encoder's [SEP]."""

    def pairs(self, query: Query) -> list[Tokens]:
        """Return the context with each of its continuations."""
        context = query.prompt.rstrip()  # its last spaces belong to the next word
        continuations = [query.prompt[len(context) :] + choice for choice in query.choices]
        if not context:
            start, endings = [self._prefix], self._encode(continuations)
            endings = [ids[1:] if ids[:1] == start else ids for ids in endings]
        elif self.is_seq2seq:
            [start], endings = self._framed([context]), self._encode(continuations)
        else:
            start, *wholes = self._framed([context, *(context + own for own in continuations)])
            endings = [ids[len(start) :] for ids in wholes]
        return [self._pair(query, start or [self._prefix], ids) for ids in endings]

    def windows(self, query: Query, length: int) -> list[Tokens]:
        """Cut a text into windows that score each token once, and at most `length` of them at a time."""
        windows = get_rolling_token_windows(self._framed([query.prompt])[0], self._prefix, length, 1)
        return [self._pair(query, *make_disjoint_window(window)) for window in windows]

    def prompt(self, query: Query, new_tokens: int) -> np.ndarray:
        """Return the ids of a context that `new_tokens` are to follow."""
        room = self.length if self.is_seq2seq else self.length - new_tokens
        ids = self._framed([query.prompt], always=self.is_seq2seq)[0] or [self._prefix]
        return np.array(_end_of(ids, _checked_room(room, new_tokens, query), query))

    @cached_property
    def _prefix(self) -> int:
        """The token that stands for an empty context."""
        stock = self.tokenizer.stock
        for token in (stock.bos_token_id, stock.cls_token_id, stock.eos_token_id):
            if token is not None:
                return token
        raise UserError(
            "The model's tokenizer has neither a BOS nor an EOS token, with which to begin a text."
        )

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.stock(list(texts), add_special_tokens=False, verbose=False)["input_ids"]

    def _framed(self, texts: Sequence[str], always: bool = False) -> list[list[int]]:
        """Encode texts with the tokenizer's own BOS and EOS. One that begins with BOS usually has its own."""
        (before, after), prefix = self.tokenizer.frame, self.tokenizer.stock.decode(self._prefix)
        return [
            ids if text.startswith(prefix) and not always else before + ids + after * self.closes
            for text, ids in zip(texts, self._encode(texts), strict=True)
        ]

    def _pair(self, query: Query, context: list[int], continuation: list[int]) -> Tokens:
        _check_continuation(continuation, self.length, query)
        room = self.length if self.is_seq2seq else self.length + 1 - len(continuation)
        return Tokens.join((_end_of(context, room, query), Role.PROMPT), (continuation, Role.RESPONSE))


@dataclass(frozen=True)
class MarkedEncoding:
    """An encoder's tokens, with the markers that its training put around a prompt and a response."""

    layout: MaskedLayout
    length: int
    """The most tokens in all."""
    closes: bool = True
    """Whether the end marker follows a continuation. It is given, and not scored."""
    shares_room: bool = True
    """Whether the context and the continuation are one sequence."""

    def pairs(self, query: Query) -> list[Tokens]:
        context = query.prompt.rstrip()
        texts = [query.prompt[len(context) :] + choice for choice in query.choices]
        if self.layout.between or not context:  # a marker stands in place of the space
            texts = [text.lstrip() for text in texts]
        start, *endings = self.layout.tokenizer.encode([context, *texts])
        return [self._pair(query, start, ids) for ids in endings]

    def windows(self, query: Query, length: int) -> list[Tokens]:
        """Cut a text into chunks without a context, as training does."""
        [ids], size = self.layout.tokenizer.encode([query.prompt]), min(length, self._room)
        return [self._pair(query, [], ids[start : start + size]) for start in range(0, len(ids), size)]

    def prompt(self, query: Query, new_tokens: int) -> np.ndarray:
        [ids] = self.layout.tokenizer.encode([query.prompt.rstrip()])
        room = _checked_room(self._room + 1 - new_tokens, new_tokens, query)
        return self.layout.join(_end_of(ids, room, query), []).ids[:-1]

    @property
    def _room(self) -> int:
        return self.length - self.layout.frame_length

    def _pair(self, query: Query, context: list[int], continuation: list[int]) -> Tokens:
        _check_continuation(continuation, self._room, query)
        room = self._room - (len(continuation) if self.shares_room else 1)
        tokens = self.layout.join(_end_of(context, room, query), continuation)
        tokens.roles[-1] = Role.FRAME
        return tokens if self.closes else tokens[:-1]


def _end_of(ids: list[int], room: int, query: Query) -> list[int]:
    if len(ids) > room:
        report_cut(query, "prompt")
    return ids[max(len(ids) - room, 0) :]


def _checked_room(room: int, new_tokens: int, query: Query) -> int:
    if room < 1:
        raise UserError(
            f"The task {query.task} asks for {new_tokens} new tokens, which leave the model no room for a "
            "prompt. Give a lower --max-new-tokens."
        )
    return room


def _check_continuation(ids: list[int], most: int, query: Query) -> None:
    if not ids:
        raise UserError(f"{query.origin}: a continuation has no token of its own, so it cannot be scored.")
    if len(ids) > most:
        raise UserError(
            f"{query.origin}: a continuation has {len(ids):,} tokens, and the model can score {most:,}."
        )
