"""Plain text: cut a long document into chunks, and refuse text where a layout has no form for it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dstrain.data.example import Example
from dstrain.data.tokens import Layout, Role, Tokens
from dstrain.errors import UserError

NOT_TAKEN = (
    "the row is plain text, but this method and model need a prompt and a response. "
    "Text is for diffusion, and for sft on a causal model."
)


def takes_text(layout: Layout) -> bool:
    """Return whether a layout says that it can lay out plain text."""
    return getattr(layout, "takes_text", False)


def check_text(layout: Layout, examples: Iterable[Example]) -> None:
    """Raise `UserError` at the first example that is plain text, unless the layout takes it."""
    for example in () if takes_text(layout) else examples:
        if example.is_text:
            raise UserError(f"{example.origin}: {NOT_TAKEN}" if example.origin else NOT_TAKEN)


def chunks(tokens: Tokens, max_length: int, closed: bool = False) -> list[Tokens]:
    """Cut a document into the fewest chunks of near-equal length that fit `max_length`.

    Each chunk begins with the document's start tokens, and each token of its answer is in exactly one chunk.

    Args:
        tokens: A document as a layout gives it: `FRAME` tokens, the text as `RESPONSE`, and then `END`.
        max_length: The most tokens in a chunk.
        closed: Whether the chunks before the last also close with the end token, unscored, as `FRAME`.
            A layout asks for that with `closes_chunks`.

    Example:
        >>> document = Tokens.join(([0], Role.FRAME), ([5, 6, 7, 8, 9], Role.RESPONSE), ([2], Role.END))
        >>> [chunk.ids.tolist() for chunk in chunks(document, 5)]
        [[0, 5, 6, 7], [0, 8, 9, 2]]
        >>> [chunk.ids.tolist() for chunk in chunks(document, 5, closed=True)]
        [[0, 5, 6, 7, 2], [0, 8, 9, 2]]
    """
    if len(tokens) <= max_length:
        return [tokens]
    start = int(tokens.answer.argmax())
    stop = len(tokens) - closed * tokens.count(Role.END)
    head, body, tail = np.split(np.arange(len(tokens)), [start, stop])
    if (room := max_length - len(head) - len(tail)) < 1:
        raise UserError(f"A max_length of {max_length} leaves no room for any text. Raise data.max_length.")
    parts = np.array_split(body, math.ceil(len(body) / room))
    cut = [tokens[np.concatenate([head, part, tail])] for part in parts]
    for chunk in cut[:-1]:
        chunk.roles[len(chunk) - len(tail) :] = Role.FRAME
    return cut


def chunk_examples(document: Example, cut: Sequence[Tokens], layout: Layout) -> list[Example]:
    """Return an example for each of a document's chunks, which holds only that chunk's part of the text."""
    if len(cut) == 1:
        return [document]
    text = document.response or ""
    ends = np.cumsum([chunk.count(Role.RESPONSE) for chunk in cut])
    starts = [*_token_starts(text, int(ends[-1]), layout), len(text)]
    edges = [0, *(starts[end] for end in ends)]
    return [
        replace(document, response=text[first:last], origin=f"{document.origin}, chunk {number}")
        for number, (first, last) in enumerate(pairwise(edges), 1)
    ]


def _token_starts(text: str, count: int, layout: Layout) -> list[int]:
    """Return where each of a text's `count` tokens begins. Without a tokenizer to ask, space them evenly."""
    if hasattr(layout, "tokenizer"):
        [spans] = layout.tokenizer.encode_with_offsets([text])
        if len(spans) == count:
            return [start for _, start, _ in spans]
    return [token * len(text) // count for token in range(count)]
