"""Apply the length limits to a tokenised example, and drop one whose prompt or response is empty."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from dstrain.data.example import Example
from dstrain.data.tally import Tally
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError


@dataclass(frozen=True)
class Limits:
    """The length limits of the `data` section, in tokens, and what to do with an example beyond them."""

    max_length: int
    max_response_length: int | None = None
    overlong: Literal["truncate", "drop", "fail"] = "truncate"
    truncation: Literal["keep_task", "prompt_start"] = "keep_task"


def fit(example: Example, tokens: Tokens, limits: Limits, tally: Tally) -> Tokens | None:
    """Return the example's tokens within `limits`, or None if it is dropped. `tally` records the reason.

    Truncation cuts the end of a response at `max_response_length`. At `max_length` it cuts the start of the
    prompt or, in a conversation of several exchanges, the end. With `overlong="fail"`, an example that is too
    long raises `UserError`. Plain text has no limits: it is returned whole, to be cut into `text.chunks`.
    """
    fitted, reasons = _fit(example, tokens, limits)
    for reason in reasons:
        tally.add(reason, example.origin)
    return fitted


def _fit(example: Example, tokens: Tokens, limits: Limits) -> tuple[Tokens | None, list[str]]:
    if example.is_text:
        has_text = (example.response or "").strip() and tokens.count(Role.RESPONSE)
        return (tokens, []) if has_text else (None, ["dropped: the text is empty"])
    if not example.prompt.strip():
        return None, ["dropped: the prompt is empty"]
    if not example.reply.is_trained or not (response_tokens := tokens.count(Role.RESPONSE)):
        return None, ["dropped: the response is empty"]
    reasons = []
    if limits.max_response_length and response_tokens > limits.max_response_length:
        places = _places_in_response(tokens)
        if places.max() > limits.max_response_length:
            if limits.overlong != "truncate":
                return _refuse(example, limits, "response", int(places.max()), "max_response_length")
            tokens = tokens[places <= limits.max_response_length]
            reasons.append("truncated: the response lost its end, at max_response_length")
    if len(tokens) <= limits.max_length:
        return tokens, reasons
    if limits.overlong != "truncate":
        return _refuse(example, limits, "example", len(tokens), "max_length")
    fitted, reason = _truncate(tokens, limits.max_length)
    return fitted, [reason] if fitted is None else [*reasons, reason]


def _places_in_response(tokens: Tokens) -> np.ndarray:
    """Return each response token's position in its own turn, from 1, and 0 for all other tokens."""
    is_response = tokens.roles == Role.RESPONSE
    so_far = is_response.cumsum()
    return so_far - np.maximum.accumulate(np.where(is_response, 0, so_far))


def _refuse(example: Example, limits: Limits, what: str, length: int, key: str) -> tuple[None, list[str]]:
    if limits.overlong == "drop":
        return None, [f"dropped: the {what} is longer than {key}"]
    raise UserError(
        f"{example.origin}: the {what} has {length:,} tokens, but data.{key} is {getattr(limits, key):,}. "
        "Raise it, or set data.overlong to truncate or drop."
    )


def _truncate(tokens: Tokens, max_length: int) -> tuple[Tokens | None, str]:
    first_response = int(np.argmax(tokens.roles == Role.RESPONSE))
    if tokens.turns > 1 or tokens[first_response:].count(Role.PROMPT):
        if first_response >= max_length:
            return None, "dropped: no response begins within max_length"
        last_answer = np.flatnonzero(tokens.answer[:max_length])[-1]
        return tokens[: last_answer + 1], "truncated: the conversation lost its end, at max_length"
    excess = len(tokens) - max_length
    if excess >= tokens.count(Role.PROMPT) + tokens.count(Role.CONTEXT):
        return None, "dropped: the response leaves no room for the prompt within max_length"
    cut = tokens.without_first(excess, Role.PROMPT, Role.CONTEXT)
    return cut, "truncated: the prompt lost its start, at max_length"
