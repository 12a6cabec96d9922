"""The token layout of `diffusion`: `<s> prompt </s> response </s>`, where the first `</s>` is optional."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dstrain.data.tokens import Role, Tokens
from dstrain.methods.masked.layout import MaskedLayout


@dataclass(frozen=True)
class DiffusionLayout(MaskedLayout):
    """Lays out the prompt and the response as one sequence, with `</s>` between them if `separator`.

    Without a prompt, as for plain text, there is nothing to separate: `<s> text </s>`.
    """

    separator: bool

    takes_text: ClassVar[bool] = True
    closes_chunks: ClassVar[bool] = True
    """An encoder never sees a sequence without its `</s>`, in pretraining or on a decoding canvas."""

    @property
    def fingerprint(self) -> str:
        return f"diffusion {self.tokenizer.fingerprint} {self.markers} {self.separator} {self.names_roles}"

    @property
    def between(self) -> list[int]:
        return [self.markers.end] * self.separator

    def join(self, prompt: Sequence[int], response: Sequence[int]) -> Tokens:
        tokens = super().join(prompt, response)
        if len(prompt):
            return tokens
        return tokens[np.delete(np.arange(len(tokens)), slice(1, 1 + len(self.between)))]

    def canvas(self, example: Tokens, length: int, max_length: int) -> Tokens:
        """Return the example with `length` mask tokens as its response.

        A prompt that has not been fitted to `max_length` loses its first tokens.
        """
        tokens = self.join(example.ids[example.roles == Role.PROMPT].tolist(), [self.markers.mask] * length)
        return tokens.without_first(len(tokens) - max_length, Role.PROMPT)

    @staticmethod
    def prompt_alone(example: Tokens, limit: int) -> np.ndarray:
        """Return the ids before the response, keeping at most the last `limit` tokens of the prompt."""
        before = example[~np.logical_or.accumulate(example.answer)]
        return before.without_first(before.count(Role.PROMPT) - limit, Role.PROMPT).ids
