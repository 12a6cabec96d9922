"""Keep control tokens in users' text apart from the template's own, wherever the template puts that text."""

import re
from typing import Any

import numpy as np

from dstrain.data.message import END_THINK, THINK
from dstrain.methods.templating.dialogue import Dialogue, Turn
from dstrain.methods.templating.script import Script

_MARK = "90715384620"
"""Digits pass through JSON and changes of case. The 9 occurs once, so the mark cannot overlap itself."""
_LEADING_THINK = re.compile(rf"\s*{THINK}")


class Escaper:
    """Puts a mark into each control token of one dialogue, and takes it out of the rendered text again."""

    def __init__(self, controls: re.Pattern[str], template: str) -> None:
        self._controls = controls
        self._has_thoughts = THINK in template or END_THINK in template
        self._has_marked = False
        self.first_token = ""
        """The first control token that was escaped, if any."""

    def escape(self, dialogue: Dialogue) -> Dialogue:
        """Return the dialogue with a mark before the last character of each control token in its strings."""
        turns = list(map(self._turn, dialogue.turns))
        return Dialogue(turns, self._value(dialogue.tools), self._value(dialogue.variables))

    def restore(self, script: Script) -> Script:
        """Remove the marks. The character after each is `literal`, which keeps its token from forming."""
        # The think tags of an assistant's turn are all that `escape` leaves.
        for found in self._controls.finditer(script.text) if self._has_thoughts else ():
            if found[0] in (THINK, END_THINK):
                script.literal[found.start() : found.end()] = False
        if not self._has_marked:
            return script
        kept = np.ones(len(script.text), dtype=bool)
        for found in re.finditer(_MARK, script.text):
            kept[found.start() : found.end()] = False
            script.literal[found.end() : found.end() + 1] = True
        return Script(script.text.replace(_MARK, ""), *(array[kept] for array in script.arrays))

    def _turn(self, turn: Turn) -> Turn:
        """Escape a turn, but for the tags around an assistant's thought, where the template knows them."""
        if not (self._has_thoughts and turn["role"] == "assistant" and END_THINK in turn["content"]):
            return self._value(turn)
        thought, _, answer = turn["content"].partition(END_THINK)
        opening = found[0] if (found := _LEADING_THINK.match(thought)) else ""
        content = opening + self._value(thought[len(opening) :]) + END_THINK + self._value(answer)
        return self._value(turn | {"content": ""}) | {"content": content}

    def _value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._controls.sub(
                self._token, value.replace(_MARK, self._marked(_MARK)) if _MARK in value else value
            )
        if isinstance(value, dict):
            return {self._value(key): self._value(item) for key, item in value.items()}
        return list(map(self._value, value)) if isinstance(value, list) else value

    def _token(self, found: re.Match[str]) -> str:
        self.first_token = self.first_token or found[0]
        return self._marked(found[0])

    def _marked(self, text: str) -> str:
        self._has_marked = True
        return text[:-1] + _MARK + text[-1]
