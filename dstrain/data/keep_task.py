"""The truncation rule `keep_task`: cut the oldest turns and then the context, and keep what is asked.

A layout does not say which tokens came from which text. So a part is found by laying the example out again
without it, and comparing the tokens. That holds for any chat template, and for a plug-in's layout.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np

from dstrain.data.checks import UnfitRow
from dstrain.data.example import Cut, Example
from dstrain.data.truncated import Truncated
from dstrain.data.turns import with_context

LayOut = Callable[[Example], Truncated]

_FIRST_WORD = re.compile(r"\W{0,4}\w{0,12}")
_STAND_IN = "Z"
_SYSTEM_SHARE = 3
"""Where both are too long, the system text keeps this many tokens for each one of the prompt."""


def keep_task(example: Example, whole: Truncated | None, lay_out: LayOut, limit: int) -> Truncated | None:
    """Return the example within `limit` tokens, or None if its response leaves no room for any prompt.

    Args:
        example: The example as text.
        whole: Its tokens, if they are at hand. A long conversation need not be laid out whole.
        lay_out: Tokenises a shorter form of the example.
        limit: The most tokens.
    """
    example, fitted = _without_oldest_turns(example, whole, lay_out, limit)
    if fitted is None or len(fitted) <= limit:
        return fitted
    ranks = _context_ranks(example, fitted, lay_out)
    if np.count_nonzero(ranks) >= len(fitted) - limit:
        return fitted.without(_highest(ranks, len(fitted) - limit), "context")
    if example.passages and not example.card:  # a card's context is the very instance to solve
        example, fitted = _without_passages(example, fitted, lay_out)
        ranks = _context_ranks(example, fitted, lay_out)
    elif example.card:
        ranks[:] = 0
    if len(fitted) <= limit:
        return fitted
    if len(fitted) - limit >= np.count_nonzero(fitted.cuttable):
        return None
    context = _highest(ranks, min(len(fitted) - limit, int(np.count_nonzero(ranks))))
    ranks = _prompt_ranks(example, fitted, lay_out, fitted.cuttable & ~context)[~context]
    fitted = fitted.without(context, "context")
    return fitted.without(_highest(ranks, len(fitted) - limit), "prompt")


def _without_oldest_turns(
    example: Example, whole: Truncated | None, lay_out: LayOut, limit: int
) -> tuple[Example, Truncated | None]:
    """Keep as many of the latest exchanges as fit, which may be none."""
    exchanges = _exchanges(example)

    def lost(kept: int) -> set[int]:
        return {place for exchange in exchanges[: len(exchanges) - kept] for place in exchange}

    @cache
    def keeping(kept: int) -> Truncated | None:
        if whole is not None and kept == len(exchanges):
            return whole
        return _attempt(lay_out, _without_turns(example, lost(kept)))

    def is_too_long(kept: int) -> bool:
        return kept > len(exchanges) or (tokens := keeping(kept)) is None or len(tokens) > limit

    too_many = 1
    while not is_too_long(too_many):  # from the short side, since a conversation may be many times too long
        too_many *= 2
    kept = bisect_left(range(too_many), True, lo=too_many // 2 + 1, key=is_too_long) - 1
    if (fitted := keeping(kept)) is None:  # the template refuses the conversation without its start
        return example, keeping(len(exchanges))
    if kept < len(exchanges):
        longer = keeping(kept + 1)
        place = 0 if longer is None else _seam(longer, fitted)
        fitted = fitted.noting(Cut(place, "turns", len(lost(kept))))
    return _without_turns(example, lost(kept)), fitted


def _exchanges(example: Example) -> list[list[int]]:
    """Group the places in `Example.context` of the turns that may go, the oldest first.

    A group is a whole shot, a user's turn with all that answers it, or a call with its results. The system
    text, the prompt and the last call are in none.
    """
    turns, prompt = example.context, len(example.history)
    places = [place for place in range(prompt) if turns[place].role != "system"]
    groups = []
    for size in example.shots:
        groups.append(places[:size])
        del places[:size]
    starts = [number for number, place in enumerate(places) if not number or turns[place].role == "user"]
    groups += [places[start:end] for start, end in pairwise([*starts, len(places)])]
    calls = [place for place in range(prompt, len(turns)) if turns[place].role == "assistant"]
    return [group for group in groups if group] + [list(range(*pair)) for pair in pairwise(calls)]


def _without_turns(example: Example, lost: set[int]) -> Example:
    if not lost:
        return example
    history, tool_turns = (
        tuple(turn for place, turn in enumerate(turns, first) if place not in lost)
        for turns, first in ((example.history, 0), (example.tool_turns, len(example.history) + 1))
    )
    return replace(example, history=history, tool_turns=tool_turns, shots=())


def _without_passages(example: Example, fitted: Truncated, lay_out: LayOut) -> tuple[Example, Truncated]:
    prompt = example.prompt
    for start, end in reversed(example.passage_spans):
        prompt = prompt[:start] + prompt[end:] if prompt[end:] else prompt[:start].removesuffix("\n\n")
    bare = replace(example, prompt=prompt, passages=())
    if (shorter := _attempt(lay_out, bare)) is None or len(shorter) >= len(fitted):
        return replace(example, passages=()), fitted
    turns = [cut for cut in fitted.cuts if cut.part == "turns"]
    return bare, shorter.noting(*turns, Cut(_seam(fitted, shorter), "context", len(fitted) - len(shorter)))


def _context_ranks(example: Example, fitted: Truncated, lay_out: LayOut) -> np.ndarray:
    """Rank the tokens of the passages and of tools' results from 1, and all others 0. The highest go first.

    Each part is ranked on its own, so the longest is cut first. A passage says most at its start. A card's
    instance may end with its question, and a result with its outcome.
    """
    ranks, prompt = np.zeros(len(fitted)), example.prompt
    for start, end in example.passage_spans:
        stub = replace(example, prompt=prompt[:start] + _first_word(prompt[start:end]) + prompt[end:])
        places = _places(fitted, _attempt(lay_out, stub))
        ranks[places] = _from_the_ends(len(places)) if example.card else np.arange(len(places)) + 1
    for stub in _stubs(example, "tool", _first_word):
        places = _places(fitted, _attempt(lay_out, stub))
        ranks[places] = _from_the_ends(len(places))
    return ranks


def _prompt_ranks(example: Example, fitted: Truncated, lay_out: LayOut, cuttable: np.ndarray) -> np.ndarray:
    """Rank the `cuttable` tokens. A text loses its middle, as either end may hold the task."""
    ranks = np.zeros(len(fitted))
    for stub in _stubs(example, "system", lambda _: _STAND_IN):
        places = _places(fitted, _attempt(lay_out, stub), spares_last=False)
        ranks[places] = 1 + _from_the_ends(len(places)) / _SYSTEM_SHARE
    rest = np.flatnonzero(cuttable & (ranks == 0))
    ranks[rest] = _from_the_ends(len(rest))
    return ranks


def _stubs(example: Example, role: str, stand_in: Callable[[str], str]) -> Iterator[Example]:
    """For each turn of `role`, yield the example with a stand-in for that turn's text."""
    for place, turn in enumerate(example.context):
        if turn.role == role:
            turns = example.context
            turns[place] = turn.changed(content=stand_in(turn.content))
            yield with_context(example, turns)


def _first_word(text: str) -> str:
    """Return a stand-in for a text. Without any, a template might trim or leave out what is around it."""
    return found[0] if (found := _FIRST_WORD.match(text)) else ""


def _attempt(lay_out: LayOut, example: Example) -> Truncated | None:
    try:
        return lay_out(example)
    except UnfitRow:
        return None


def _places(fitted: Truncated, stub: Truncated | None, spares_last: bool = True) -> np.ndarray:
    """Return the indices of the tokens of text that `fitted` has and `stub` lacks."""
    if stub is None:
        return np.arange(0)
    after = _common_length(fitted.tokens.ids[::-1], stub.tokens.ids[::-1])
    before = _common_length(fitted.tokens.ids[: len(fitted) - after], stub.tokens.ids[: len(stub) - after])
    # If the stub has tokens of its own, the last token here may hold what follows too, as ".\n" does.
    after += spares_last and before + after < len(stub)
    return before + np.flatnonzero(fitted.cuttable[before : len(fitted) - after])


def _seam(longer: Truncated, shorter: Truncated) -> int:
    """Return where `shorter` lacks some of `longer`. Among equal places, the start of a turn's text."""
    last = _common_length(longer.tokens.ids, shorter.tokens.ids)
    first = len(shorter) - _common_length(longer.tokens.ids[::-1], shorter.tokens.ids[::-1])
    cuttable = shorter.cuttable
    return next((place for place in range(last, max(first, 1) - 1, -1) if not cuttable[place - 1]), last)


def _common_length(one: np.ndarray, other: np.ndarray) -> int:
    size = min(len(one), len(other))
    return int(np.append(one[:size] != other[:size], True).argmax())


def _from_the_ends(count: int) -> np.ndarray:
    """Rank a text's tokens from 1: its first, its last, its second, and so on."""
    places = np.arange(count)
    return np.minimum(2 * places + 1, 2 * (count - places))


def _highest(ranks: np.ndarray, count: int) -> np.ndarray:
    """Return a boolean mask of the `count` highest ranks."""
    mask = np.zeros(len(ranks), dtype=bool)
    mask[np.argsort(ranks, kind="stable")[len(ranks) - count :]] = True
    return mask
