"""Apply the length limits to a tokenised example, and drop one whose prompt or response is empty."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from dstrain.data.example import CutPart, Example
from dstrain.data.instructions import without_exemplars
from dstrain.data.keep_task import keep_task
from dstrain.data.tally import ADDED_PART, Tally
from dstrain.data.tokens import Layout, Role, Tokens
from dstrain.data.truncated import Truncated
from dstrain.data.turns import scoring_from, trained_places, until_turn
from dstrain.errors import UserError

_NO_PROMPT = "dropped: the prompt is empty"
_NO_ROOM = "dropped: the response leaves no room for the prompt within max_length"
_LOST: dict[CutPart, str] = {
    "turns": "truncated: the conversation lost its oldest turns, at max_length",
    "context": "truncated: the context was cut, at max_length",
    "prompt": "truncated: the prompt lost its middle, at max_length",
    "response": "truncated: the response lost its end, at max_response_length",
    "conversation": "truncated: the conversation lost its end, at max_length",
}
_LOST_WITH_PROMPT_START: dict[CutPart, str] = {
    **_LOST,
    "prompt": "truncated: the prompt lost its start, at max_length",
}

Outcome = Truncated | str
"""What is kept of an example, or the reason why it is dropped."""


@dataclass(frozen=True)
class Limits:
    """The length limits of the `data` section, in tokens, and what to do with an example beyond them."""

    max_length: int
    max_response_length: int | None = None
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    truncation: Literal["keep_task", "prompt_start"] = "keep_task"


def fit(
    example: Example, tokens: Tokens, layout: Layout, limits: Limits, tally: Tally
) -> list[tuple[Example, Tokens]]:
    """Return what is trained of an example within `limits`. `tally` records each cut and each drop.

    That is nothing, or the example with its `cuts`, or for a long conversation several examples. With
    `overlong="fail"`, an example that is too long raises `UserError`. Plain text has no limits: it is
    returned whole, to be cut into `text.chunks`.
    """
    if reason := _refusal(example, tokens, limits):
        tally.add(reason, example.origin)
        return []
    if example.is_text or len(tokens) <= min(limits.max_length, limits.max_response_length or len(tokens)):
        return [(example, tokens)]
    whole, lost = _with_short_responses(tokens, limits), _LOST
    outcomes: list[tuple[Example, Outcome]]
    if len(whole) <= limits.max_length:
        outcomes = [(example, whole)]
    elif limits.truncation == "prompt_start":
        outcomes, lost = [(example, _without_prompt_start(whole, limits.max_length))], _LOST_WITH_PROMPT_START
    else:
        outcomes = list(_keeping_the_task(example, whole, layout, limits))[::-1]
    fitted = []
    for own, outcome in outcomes:
        if isinstance(outcome, str):
            tally.add(outcome, own.origin)
            continue
        for reason in dict.fromkeys(lost[cut.part] for cut in outcome.cuts):
            tally.add(reason, own.origin)
        fitted.append((replace(own, cuts=outcome.cuts) if outcome.cuts else own, outcome.tokens))
    for own, _ in outcomes[:-1]:
        tally.add(ADDED_PART, own.origin)
    return fitted


def _refusal(example: Example, tokens: Tokens, limits: Limits) -> str | None:
    """Return the reason to drop an example before any truncation, if there is one."""
    if example.is_text:
        has_text = (example.response or "").strip() and tokens.count(Role.RESPONSE)
        return None if has_text else "dropped: the text is empty"
    if not example.prompt.strip():
        return _NO_PROMPT
    if not example.reply.is_trained or not (response_tokens := tokens.count(Role.RESPONSE)):
        return "dropped: the response is empty"
    if limits.overlong == "truncate":
        return None
    most = limits.max_response_length
    if most and response_tokens > most and (longest := int(_places_in_response(tokens).max())) > most:
        return _refuse(example, limits, "response", longest, "max_response_length")
    if len(tokens) > limits.max_length:
        return _refuse(example, limits, "example", len(tokens), "max_length")
    return None


def _refuse(example: Example, limits: Limits, what: str, length: int, key: str) -> str:
    if limits.overlong == "drop":
        return f"dropped: the {what} is longer than {key}"
    raise UserError(
        f"{example.origin}: the {what} has {length:,} tokens, but data.{key} is {getattr(limits, key):,}. "
        "Raise it, or set data.overlong to truncate or drop."
    )


def _with_short_responses(tokens: Tokens, limits: Limits) -> Truncated:
    most = limits.max_response_length
    if not most or tokens.count(Role.RESPONSE) <= most:
        return Truncated(tokens)
    return Truncated(tokens).without(_places_in_response(tokens) > most, "response")


def _places_in_response(tokens: Tokens) -> np.ndarray:
    """Return each response token's position in its own turn, from 1, and 0 for all other tokens."""
    is_response = tokens.roles == Role.RESPONSE
    so_far = is_response.cumsum()
    return so_far - np.maximum.accumulate(np.where(is_response, 0, so_far))


def _without_prompt_start(whole: Truncated, max_length: int) -> Outcome:
    """Cut the start of the prompt or, where several turns are scored, the end of the conversation."""
    tokens = whole.tokens
    first_response = int(np.argmax(tokens.roles == Role.RESPONSE))
    if tokens.turns > 1 or tokens[first_response:].count(Role.PROMPT):
        if first_response >= max_length:
            return "dropped: no response begins within max_length"
        last_answer = np.flatnonzero(tokens.answer[:max_length])[-1]
        return whole.without(np.arange(len(tokens)) > last_answer, "conversation")
    excess, cuttable = len(tokens) - max_length, whole.cuttable
    if excess >= np.count_nonzero(cuttable):
        return _NO_ROOM
    return whole.without(cuttable & (cuttable.cumsum() <= excess), "prompt")


def _keeping_the_task(
    example: Example, whole: Truncated, layout: Layout, limits: Limits
) -> Iterator[tuple[Example, Outcome]]:
    """Yield the example as it fits, and then further examples for the scored turns that it has lost."""
    asked, layout = without_exemplars(example, layout)

    def lay_out(shorter: Example) -> Truncated:
        return _with_short_responses(layout([shorter])[0], limits)

    fitted = keep_task(asked, whole, lay_out, limits.max_length)
    yield example, fitted or _NO_ROOM
    places = trained_places(asked)[-whole.tokens.turns :]
    # The turns before these are scored in other examples already.
    conversation = scoring_from(asked, places[0])
    while places := places[: -max(1, fitted.tokens.turns if fitted else 1)]:
        earlier = until_turn(conversation, places[-1])
        is_asked = bool(earlier.prompt.strip())
        fitted = keep_task(earlier, None, lay_out, limits.max_length) if is_asked else None
        yield until_turn(example, places[-1]), fitted or (_NO_ROOM if is_asked else _NO_PROMPT)
