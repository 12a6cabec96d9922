"""The token layout of masked-LM methods: `<s> prompt`, a method's own markers, then `response </s>`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from dstrain.data.checks import check_no_tools, plain_notes
from dstrain.data.example import Example
from dstrain.data.text import check_text
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError


@dataclass(frozen=True)
class Markers:
    """The ids of a masked LM's special tokens: `<s>` or [CLS], `</s>` or [SEP], and the mask."""

    start: int
    end: int
    mask: int

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Markers":
        return cls(
            _special_id(tokenizer, "cls_token", "bos_token"),
            _special_id(tokenizer, "sep_token", "eos_token"),
            _special_id(tokenizer, "mask_token"),
        )


def _special_id(tokenizer: Tokenizer, *names: str) -> int:
    """Return the id of the first of these special tokens that the tokenizer has."""
    for name in names:
        if (token := getattr(tokenizer.stock, f"{name}_id")) is not None:
            return token
    raise UserError(f"The model's tokenizer must have a {' or '.join(names)}.")


@dataclass(frozen=True)
class MaskedLayout(ABC):
    """The base of the masked-LM methods' `Layout`s. A subclass says what separates prompt and response."""

    tokenizer: Tokenizer
    markers: Markers
    names_roles: bool = field(default=True, kw_only=True)
    """Whether a prompt that holds an assistant turn says who speaks: an encoder has no chat template."""

    splits_turns: ClassVar[bool] = True

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A text that changes whenever the same examples would give other tokens."""

    @property
    @abstractmethod
    def between(self) -> list[int]:
        """The ids that stand between prompt and response."""

    @property
    def frame_length(self) -> int:
        """The number of an example's tokens that are neither prompt nor response."""
        return 2 + len(self.between)

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        check_text(self, examples)
        check_no_tools(examples)
        # Encoded separately, so that no token spans both, and a prompt has the same tokens in generation.
        prompts = self.tokenizer.encode([self.prompt_text(example) for example in examples])
        responses = self.tokenizer.encode([example.response or "" for example in examples])
        return [self.join(prompt, response) for prompt, response in zip(prompts, responses, strict=True)]

    def notes(self, example: Example) -> dict[str, str]:
        """Return what a user should know about a row's tokens."""
        return plain_notes(self.tokenizer, example)

    def prompt_text(self, example: Example) -> str:
        """Return all that comes before the response, a turn on each line."""
        turns = example.context
        if not (self.names_roles and any(role == "assistant" for role, _ in turns)):
            return example.full_prompt
        return "\n".join(f"{role.title()}: {content}" for role, content in turns)

    def join(self, prompt: Sequence[int], response: Sequence[int]) -> Tokens:
        """Put the markers around a prompt's ids and a response's ids, and give each token its role."""
        return Tokens.join(
            ([self.markers.start], Role.FRAME),
            (prompt, Role.PROMPT),
            (self.between, Role.FRAME),
            (response, Role.RESPONSE),
            ([self.markers.end], Role.END),
        )
