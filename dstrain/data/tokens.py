"""A tokenised example: token ids, each with a role that decides whether the loss scores it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Protocol, Self

import numpy as np

from dstrain.data.example import Example


class Role(IntEnum):
    """The part of an example that a token belongs to."""

    FRAME = 0
    """BOS, separators, role headers and template text, which are never scored."""
    PROMPT = 1
    """The prompt's text, which is scored only if the method asks, as `method.prompt_weight` does."""
    RESPONSE = 2
    """The response's text, which is scored."""
    END = 3
    """The token that ends a response, which is scored with the response."""
    PADDING = 4
    """A further end token that fills a diffusion model's canvas or block, and is scored too."""
    CONTEXT = 5
    """Text that is never scored: a tool's result, or a turn that has no weight or is scored elsewhere."""


@dataclass(frozen=True)
class Tokens:
    """One tokenised example. `len` counts its tokens, and a slice or a boolean mask selects some of them."""

    ids: np.ndarray
    """The tokenizer's ids, as a one-dimensional int32 array."""
    roles: np.ndarray
    """The `Role` of each token, as a uint8 array."""
    weight: float = field(default=1.0, kw_only=True)
    """The weight that the data gives to the scored turns."""

    @classmethod
    def join(cls, *spans: tuple[Sequence[int], Role]) -> Self:
        """Concatenate spans of token ids into one example.

        Args:
            *spans: Pairs of a sequence of ids and the `Role` that all of those ids have.

        Returns:
            The example.

        Example:
            >>> from dstrain.data.tokens import Role, Tokens
            >>> tokens = Tokens.join(([7, 8], Role.PROMPT), ([9], Role.RESPONSE), ([2], Role.END))
            >>> tokens.ids[tokens.answer].tolist(), tokens.count(Role.PROMPT)
            ([9, 2], 2)
        """
        ids = np.array([token for span, _ in spans for token in span], dtype=np.int32)
        roles = np.array([role for _, role in spans], dtype=np.uint8)
        return cls(ids, roles.repeat([len(span) for span, _ in spans]))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, selection: slice | np.ndarray) -> Self:
        return type(self)(self.ids[selection], self.roles[selection], weight=self.weight)

    def count(self, role: Role) -> int:
        """Return the number of tokens that have `role`."""
        return int(np.count_nonzero(self.roles == int(role)))  # NumPy is slow to convert an enum

    @property
    def answer(self) -> np.ndarray:
        """A boolean mask that is true for the `RESPONSE`, `END` and `PADDING` tokens."""
        return (self.roles >= Role.RESPONSE) & (self.roles <= Role.PADDING)

    @property
    def turns(self) -> int:
        """The number of scored turns, which are the unbroken runs of `answer`."""
        answer = self.answer
        return int(np.count_nonzero(answer[1:] > answer[:-1]) + answer[:1].sum())

    def without_first(self, count: int, role: Role, *more: Role) -> Self:
        """Return a copy without the first `count` tokens that have `role`, or one of `more`."""
        matches = np.isin(self.roles, [role, *more]) if more else self.roles == role
        return self[~matches | (matches.cumsum() > count)]


class Layout(Protocol):
    """A method's way to turn examples into `Tokens`. It must pickle, so that worker processes can run it.

    A layout may also define any of these:

    - `finish(tokens, max_length)` returns an example's final `Tokens` once the length limits have been
      applied. That is the place to pad.
    - `splits_turns = True` asks for one example for each assistant turn of a conversation, with the turns
      before it as its history. It is for layouts that score only the last response.
    - `joins_turns = True` says that the layout scores as many of the last assistant turns as can share one
      sequence. The conversation before those is then laid out again, as another example.
    - `takes_tools_and_reasoning = True` says that it writes those. Other layouts get no row that has them.
    - `notes(example)` returns what a user should know about a row's tokens, as a detail for each reason.
      The reasons are counted.
    - `takes_text = True` says that an example with `is_text` is laid out as `FRAME` tokens, the text as
      `RESPONSE`, and `END`. A long document is then cut into chunks. Other layouts get no text to train on.
    - `closes_chunks = True` ends every chunk with the end token, which is scored only in the last.
    - `tokenizer` is the `Tokenizer` whose offsets tell which part of a document each chunk holds.
    """

    @property
    def fingerprint(self) -> str:
        """A key for the token cache, which must change whenever the same examples would give other tokens."""

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise the examples, and return one `Tokens` for each, in order."""


LAYOUT_FLAGS = ("splits_turns", "joins_turns", "takes_tools_and_reasoning", "takes_text", "closes_chunks")
"""A `Layout`'s optional flags. One that it lacks is false."""


def finished(layout: Layout, tokens: Tokens, max_length: int) -> Tokens:
    """Apply the layout's `finish` to tokens that are within the length limits, if it has one."""
    return layout.finish(tokens, max_length) if hasattr(layout, "finish") else tokens
