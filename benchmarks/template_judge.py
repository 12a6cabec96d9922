"""Judge training tokens against what plain transformers does with the same chat template.

This module imports nothing from dstrain. A conversation is laid out right if, for each assistant turn that
has a weight, exactly one run of scored tokens

- follows the very token ids that `apply_chat_template` gives a model before that turn,
- spells what the template writes for the turn, with all of its thought, text and calls, and
- ends with a token that stops generation, holds no other such token, and leaves nothing of the turn after it.

Nothing else may be scored.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from unittest import mock

FORGED = "<|forged|>"
"""A special token that the rows spell out, and that must stay text."""


class DocumentedDate(datetime):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return datetime(2024, 7, 26)


@dataclass
class Judge:
    """Judges with a tokenizer, whose template is the one that an export would have, and its stop tokens."""

    tokenizer: Any
    stop_ids: Sequence[int]

    def fault(self, row: dict[str, Any], examples: list[tuple[list[int], list[bool]]]) -> str | None:
        """Describe what is wrong with a row's examples, each its ids and whether each is scored."""
        runs = [(ids[:start], ids[start:end]) for ids, scored in examples for start, end in _runs(scored)]
        messages = row["messages"]
        places = [
            i for i, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)
        ]
        if len(runs) != len(places):
            return f"{len(runs)} runs of tokens are scored, for {len(places)} turns"
        if any(self.tokenizer.convert_tokens_to_ids(FORGED) in ids for ids, _ in examples):
            return "a special token was read from a message"
        for place, (before, scored) in zip(places, runs, strict=True):
            faults = [self._turn_fault(form, place, before, scored) for form in _forms(row)]
            if all(faults):
                return f"message {place + 1}: {min(faults, key=lambda fault: 'context' in str(fault))}"
        return None

    def _turn_fault(
        self, row: dict[str, Any], place: int, before: list[int], scored: list[int]
    ) -> str | None:
        prompt, whole = self._render(row, place, True), self._render(row, place + 1, False)
        turn, earlier = row["messages"][place], row["messages"][:place]
        given = [_text(other) for other in earlier if other["role"] != "assistant"]
        given += [tool["function"]["name"] for tool in row.get("tools") or ()]
        given += [word for other in earlier for word in _call_words(other)]
        if lost := [text for text in given if _squeezed(text) not in _squeezed(prompt)]:
            return f"the context lacks {lost[0]!r}"
        expected = self.tokenizer.encode(prompt, add_special_tokens=False)
        if before != expected and not (FORGED in prompt and self._decode(before) == prompt):
            return f"the context ends {self._decode(before)[-60:]!r}, and the real one {prompt[-60:]!r}"
        body, stop = self._decode(scored[:-1]), self._decode(scored[-1:])
        if scored[-1] not in self.stop_ids or set(scored[:-1]) & set(self.stop_ids):
            return f"generation would not stop at the end of {body + stop!r}"
        parts = [
            "",
            turn.get("reasoning_content", ""),
            *re.split("</?think>", _text(turn)),
            *_call_words(turn),
        ]
        if lost := [part for part in parts if _squeezed(part) not in _squeezed(body)]:
            return f"{lost[0]!r} is not scored"
        if whole.startswith(prompt) and all(
            _squeezed(part) in _squeezed(whole[len(prompt) :]) for part in parts
        ):
            written = whole[len(prompt) :]
        else:  # the template cannot write this turn after its own prompt: judge the thought and the ending
            if (prompt + body).rfind("<think>") > (prompt + body).rfind("</think>"):
                return f"the thought is never closed in {body!r}"
            if not (
                last := max(
                    (part for part in parts if part in whole), key=lambda p: (bool(p), whole.rfind(p))
                )
            ):
                return "the template does not write the turn in this context"
            if any(body.count(part) > max(1, whole.count(part)) for part in parts if part):
                return f"a part of the turn is repeated in {body!r}"
            written, body = whole[whole.rfind(last) :], body[body.rfind(last) :]
        return self._ending_fault(row, place, written, body, stop)

    def _ending_fault(
        self, row: dict[str, Any], place: int, written: str, body: str, stop: str
    ) -> str | None:
        """Compare the scored text with what the template writes from the same point on."""
        eos = self.tokenizer.eos_token
        if written.startswith(body + stop):
            rest = written[len(body + stop) :].strip().removeprefix(eos)
            # A few templates write their generation prompt after every conversation.
            return None if self._render(row, 1, False).rstrip().endswith(rest) else f"{rest!r} is not scored"
        rest = written.removeprefix(body.rstrip())
        if not written.startswith(body.rstrip()) or any(t in rest for t in self.tokenizer.get_added_vocab()):
            return f"{body + stop!r} is scored, and the template writes {written!r}"
        if place + 1 == len(row["messages"]):
            return None
        following = self._render(row, place + 2, True).rpartition(body.rstrip()[-12:])[2].lstrip()
        has_token = any(map(following.startswith, self.tokenizer.get_added_vocab()))
        return None if following.startswith(stop) or not has_token else f"{following[:30]!r} ends the turn"

    def _render(self, row: dict[str, Any], count: int, generation: bool) -> str:
        messages = [{k: v for k, v in turn.items() if k != "weight"} for turn in row["messages"][:count]]
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", DocumentedDate):
                return self.tokenizer.apply_chat_template(
                    messages, tools=row.get("tools"), add_generation_prompt=generation, tokenize=False
                )
        except Exception:
            return ""

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def _forms(row: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the row in each form that some template demands of its callers."""
    for in_parts, as_json, listed in itertools.product((False, True), repeat=3):
        form = json.loads(json.dumps(row))
        for turn in form["messages"]:
            if in_parts:
                turn["content"] = [{"type": "text", "text": turn["content"]}]
            for call in turn.get("tool_calls", ()) if as_json else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        yield {"tools": []} | form if listed else form


def _squeezed(text: str) -> str:
    """Some templates put a space into a tag that a message spells out."""
    return text.replace(" ", "")


def _text(turn: dict[str, Any]) -> str:
    return turn["content"] if isinstance(turn["content"], str) else turn["content"][0]["text"]


def _call_words(turn: dict[str, Any]) -> list[str]:
    words = []
    for function in (call["function"] for call in turn.get("tool_calls", ())):
        given = function["arguments"]
        words += [function["name"], *(json.loads(given) if isinstance(given, str) else given).values()]
    return words


def _runs(scored: list[bool]) -> Iterator[tuple[int, int]]:
    for is_scored, run in itertools.groupby(range(len(scored)), scored.__getitem__):
        if is_scored:
            places = list(run)
            yield places[0], places[-1] + 1
