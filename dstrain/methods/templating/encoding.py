"""Tokenise scripts, such that the template's control tokens get their ids and users' text stays text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.methods.templating.script import Script, stretches

Span = tuple[int, int, int]
"""A token's id, first character and end character."""


@dataclass(frozen=True)
class ScriptEncoder:
    """Turns scripts into the spans of their tokens."""

    tokenizer: Tokenizer

    def prompts(self, scripts: Sequence[Script]) -> list[list[Span]]:
        """Tokenise each script as one text."""
        encoded, controls = (
            self.tokenizer.encode_template([s.text for s in scripts]),
            self.tokenizer.control_ids,
        )
        for script, spans in zip(scripts, encoded, strict=True):
            forged = [span for span in spans if span[0] in controls and not self.is_control(span, script)]
            for start, end in stretches(script.literal) if forged else ():
                if any(first < end and last > start for _, first, last in forged):
                    inside = [index for index, span in enumerate(spans) if span[1] < end and span[2] > start]
                    own = [index for index in inside if not self.is_control(spans[index], script)]
                    spans[own[0] : own[-1] + 1] = self._as_text(script, spans[own[0]][1], spans[own[-1]][2])
        return encoded

    def answered(self, scripts: Sequence[Script], starts: Sequence[int]) -> list[list[Span]]:
        """Tokenise scripts whose responses begin at `starts`. A prompt is encoded alone, as in generation."""
        heads = self.prompts([script[:start] for script, start in zip(scripts, starts, strict=True)])
        parts = zip(scripts, starts, heads, self.prompts(scripts), strict=True)
        return [head + self._spans_from(start, whole, script) for script, start, head, whole in parts]

    def is_control(self, span: Span, script: Script) -> bool:
        """Return whether this is a control token that the template wrote, with any spaces it absorbed."""
        token, start, end = span
        if token not in self.tokenizer.control_ids:
            return False
        return not any(
            script.literal[place] for place in range(start, end) if not script.text[place].isspace()
        )

    def _spans_from(self, start: int, spans: list[Span], script: Script) -> list[Span]:
        """Return the tokens from character `start` on. One that straddles it keeps only its later part."""
        across = [span for span in spans if span[1] < start < span[2]]
        rest = [span for span in spans if span[1] >= start]
        if across and across[-1][0] not in self.tokenizer.control_ids:
            return self._as_text(script, start, across[-1][2]) + rest
        return rest

    def _as_text(self, script: Script, start: int, end: int) -> list[Span]:
        """Tokenise the characters from `start` to `end` as plain text, with offsets into the script."""
        [spans] = self.tokenizer.encode_with_offsets([script.text[start:end]])
        return [(token, start + first, start + last) for token, first, last in spans]


def with_roles(spans: list[Span], roles: np.ndarray) -> Tokens:
    """Turn spans into `Tokens`, given each character's role. A token has the most scored of its roles."""
    ids, starts, ends = np.array(spans, dtype=np.int32).reshape(-1, 3).T
    own = np.zeros(len(ids), dtype=np.uint8)
    for role in (Role.CONTEXT, Role.PROMPT, Role.RESPONSE, Role.END):
        if (matches := roles == role).any():
            so_far = np.concatenate([[0], np.cumsum(matches)])
            own[so_far[ends] > so_far[starts]] = role
    return Tokens(np.ascontiguousarray(ids), own)
