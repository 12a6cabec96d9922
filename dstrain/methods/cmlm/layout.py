"""The token layout of `cmlm`: the source `<s> prompt </s>`, then the target `<s> response </s>`."""

from collections.abc import Sequence
from dataclasses import dataclass

from dstrain.data.tokens import Role, Tokens
from dstrain.methods.masked.layout import MaskedLayout

MARKERS_A_SIDE = 2


@dataclass(frozen=True)
class CmlmLayout(MaskedLayout):
    """Frames the prompt and the response separately, keeping the prompt's last `max_source_length` tokens."""

    max_source_length: int | None

    @property
    def fingerprint(self) -> str:
        return f"cmlm {self.tokenizer.fingerprint} {self.markers} {self.max_source_length} {self.names_roles}"

    @property
    def between(self) -> list[int]:
        return [self.markers.end, self.markers.start]

    def join(self, prompt: Sequence[int], response: Sequence[int]) -> Tokens:
        return super().join(prompt[-self.max_source_length :] if self.max_source_length else prompt, response)


def source_length(example: Tokens) -> int:
    """Return the number of tokens in the example's source: its prompt and the two markers around it."""
    return example.count(Role.PROMPT) + MARKERS_A_SIDE
