"""Count the rows whose text a tokenizer cannot spell, as T5's cannot spell code or Chinese."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from dstrain.data.example import Example
from dstrain.data.tally import SAMPLES, Tally
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens

UNKNOWN = "with text that the tokenizer cannot spell"
LINE_BREAKS = "with line breaks in the response, which the tokenizer cannot spell"
LOST_TEXT = (UNKNOWN, LINE_BREAKS)

_AROUND = 20
_INNER_BREAK = re.compile(r"(?<=\S)[ \t\r]*\n(?=\s*\S)")


def count_lost_text(
    tokenizer: Tokenizer, rows: Sequence[Example], laid_out: Sequence[Sequence[Tokens]], tally: Tally
) -> None:
    """Count in `tally` the rows that lose text. `laid_out` has the tokens of each row's examples.

    Text is lost if it becomes the unknown token or no token at all. A prompt's line break that becomes a
    space does little harm, but a response's is something that the model can never write.
    """
    texts = [f"{row.full_prompt}\n{row.response or ''}" for row in rows]
    characters, known = set("".join(texts)), _known_characters(tokenizer.fingerprint)
    known |= {character: _is_left_out(tokenizer, character) for character in characters - known.keys()}
    left_out = "".join(filter(known.get, characters))
    find_left_out = re.compile(f"[{re.escape(left_out)}]" if left_out else "(?!)").search
    unknown, has_breaks = _unknown_id(tokenizer), _has_line_breaks(tokenizer)
    for row, text, own in zip(rows, texts, laid_out, strict=True):
        if not own:
            continue
        if left_out and (found := find_left_out(text)):
            tally.add(UNKNOWN, row.origin, _shown(text, *found.span()))
        elif unknown is not None and any(_has_unknown(tokens, unknown) for tokens in own):
            is_sample = tally.counts.get(UNKNOWN, 0) < SAMPLES  # finding the place means tokenising again
            tally.add(UNKNOWN, row.origin, _first_unknown(tokenizer, text, unknown) if is_sample else "")
        response = row.response or ""
        if not has_breaks and "\n" in response and (found := _INNER_BREAK.search(response)):
            tally.add(LINE_BREAKS, row.origin, _shown(response, found.end() - 1, found.end()))


def _unknown_id(tokenizer: Tokenizer) -> int | None:
    """Return the unknown token, unless it has another job too, as GPT-2's has."""
    unknown = tokenizer.stock.unk_token_id
    return None if unknown in tokenizer.control_ids else unknown


def _has_unknown(tokens: Tokens, unknown: int) -> bool:
    return unknown in tokens.ids.tolist() and bool(np.any(tokens.roles[tokens.ids == unknown] != Role.FRAME))


@lru_cache(maxsize=4)
def _known_characters(fingerprint: str) -> dict[str, bool]:
    """Return the answers that `_is_left_out` has given for a tokenizer, for the caller to add to."""
    return {}


def _is_left_out(tokenizer: Tokenizer, character: str) -> bool:
    """Whether a visible character gets no token, as in a vocabulary that has no unknown token."""
    if unicodedata.category(character)[0] not in "LNPS" or character in "\ufffd\u2581":
        return False
    ids = tokenizer.encode([character])[0]
    return tokenizer.stock.unk_token_id not in ids and not tokenizer.decode(ids)


def _has_line_breaks(tokenizer: Tokenizer) -> bool:
    broken, *unbroken = tokenizer.encode(["a\nb", "a b", "ab"])
    return broken not in unbroken


def _first_unknown(tokenizer: Tokenizer, text: str, unknown: int) -> str:
    [spans] = tokenizer.encode_with_offsets([text])
    return next((_shown(text, start, end) for token, start, end in spans if token == unknown), "")


def _shown(text: str, start: int, end: int) -> str:
    lost = text[start:end][:_AROUND]
    return f"{lost!r} in {text[max(start - _AROUND, 0) : start + len(lost) + _AROUND]!r}"
