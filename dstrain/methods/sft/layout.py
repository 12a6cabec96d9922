"""The token layouts of `sft`: examples as tokens with roles, for training and for generation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from dstrain.data.example import Example, Message
from dstrain.data.text import check_text
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role, Tokens
from dstrain.errors import UserError
from dstrain.methods.sft.chat import Chat, Script

Span = tuple[int, int, int]
"""A token's id, first character and end character."""


@dataclass(frozen=True)
class CausalLayout:
    """Tokenises a whole conversation as its chat template writes it. It adds no token, so no second BOS.

    Plain text gets no template: only a start token, from which its first token is predicted, and EOS.
    """

    chat: Chat

    takes_text: ClassVar[bool] = True

    @property
    def tokenizer(self) -> Tokenizer:
        return self.chat.tokenizer

    @property
    def stop_id(self) -> int:
        return self.chat.stop_id

    @property
    def fingerprint(self) -> str:
        special = sorted(self.tokenizer.stock.special_tokens_map.items())
        return f"sft {self.tokenizer.fingerprint} {special} {self.tokenizer.frame} {self.chat.template}"

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        check_text(self, examples)
        texts = iter(self._texts([example for example in examples if example.is_text]))
        chats = iter(self._chats([example for example in examples if not example.is_text]))
        return [next(texts if example.is_text else chats) for example in examples]

    def prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise each example up to where its response begins, for generation."""
        scripts = [self._script(example, answered=False) for example in examples if not example.is_text]
        asked = map(_with_roles, self._encode(scripts), scripts)
        return [
            Tokens.join((self._text_start, Role.FRAME)) if example.is_text else next(asked)
            for example in examples
        ]

    @property
    def _text_start(self) -> list[int]:
        bos = self.tokenizer.stock.bos_token_id
        return self.tokenizer.frame[0] or [self._text_end if bos is None else bos]

    @property
    def _text_end(self) -> int:
        eos = self.tokenizer.stock.eos_token_id
        return self.stop_id if eos is None else eos

    def _texts(self, examples: Sequence[Example]) -> list[Tokens]:
        return [
            Tokens.join((self._text_start, Role.FRAME), (text, Role.RESPONSE), ([self._text_end], Role.END))
            for text in self.tokenizer.encode([example.response or "" for example in examples])
        ]

    def _chats(self, examples: Sequence[Example]) -> list[Tokens]:
        scripts = [self._script(example, answered=True) for example in examples]
        # The part before the last response is encoded alone, as it will be in generation.
        starts = [(script.runs(Role.RESPONSE, Role.END) or [(0, 0)])[-1][0] for script in scripts]
        heads = self._encode([script.until(start) for script, start in zip(scripts, starts, strict=True)])
        return [
            _with_roles(head + self._spans_from(start, whole, script), script)
            for script, start, head, whole in zip(scripts, starts, heads, self._encode(scripts), strict=True)
        ]

    def _script(self, example: Example, answered: bool) -> Script:
        asked = [*example.history, Message("user", example.prompt)]
        try:
            if not answered:
                return self.chat.prompt(asked)
            if (example.response or "").strip():
                return self.chat.script([*asked, Message("assistant", example.response or "")])
            # An empty response is the token that ends it, and no more.
            prompt, stop = self.chat.prompt(asked), self.tokenizer.stock.convert_ids_to_tokens(self.stop_id)
            return Script(prompt.text + stop, np.append(prompt.roles, [Role.END] * len(stop)))
        except UserError as error:
            raise UserError(f"{example.origin}: {error}" if example.origin else str(error)) from None

    def _encode(self, scripts: Sequence[Script]) -> list[list[Span]]:
        """Tokenise scripts. The template's control tokens get their ids; in a message they stay text."""
        encoded = self.tokenizer.encode_template([script.text for script in scripts])
        for script, spans in zip(scripts, encoded, strict=True):
            for start, end in script.runs(Role.PROMPT, Role.RESPONSE):
                inside = [index for index, span in enumerate(spans) if span[1] < end and span[2] > start]
                if any(self._is_forged(spans[index], script) for index in inside):
                    own = [index for index in inside if not self._is_control(spans[index], script)]
                    spans[own[0] : own[-1] + 1] = self._as_text(script, spans[own[0]][1], spans[own[-1]][2])
        return encoded

    def _is_forged(self, span: Span, script: Script) -> bool:
        """Return whether this control token was read from a message's text, not from the template's."""
        return span[0] in self.tokenizer.control_ids and not self._is_control(span, script)

    def _is_control(self, span: Span, script: Script) -> bool:
        """Return whether this is a control token that the template wrote, with any spaces it absorbed."""
        token, start, end = span
        if token not in self.tokenizer.control_ids:
            return False
        roles = {script.roles[place] for place in range(start, end) if not script.text[place].isspace()}
        return roles <= {Role.FRAME, Role.END}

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


def _with_roles(spans: list[Span], script: Script) -> Tokens:
    """Turn spans into `Tokens`, giving each token the highest role among its characters."""
    ids, starts, ends = np.array(spans, dtype=np.int32).reshape(-1, 3).T
    roles = np.zeros(len(ids), dtype=np.uint8)
    for role in (Role.PROMPT, Role.RESPONSE, Role.END):
        so_far = np.concatenate([[0], np.cumsum(script.roles == role)])
        roles[so_far[ends] > so_far[starts]] = role
    return Tokens(np.ascontiguousarray(ids), roles)


@dataclass(frozen=True)
class Seq2SeqLayout:
    """Lays out the source with the tokenizer's usual special tokens, then the response and EOS."""

    tokenizer: Tokenizer

    @property
    def stop_id(self) -> int:
        return self.tokenizer.stock.eos_token_id

    @property
    def fingerprint(self) -> str:
        return f"sft seq2seq {self.tokenizer.fingerprint} {self.tokenizer.frame} {self.stop_id}"

    def __call__(self, examples: Sequence[Example]) -> list[Tokens]:
        check_text(self, examples)
        before, after = self.tokenizer.frame
        prompts = self.tokenizer.encode([example.full_prompt for example in examples])
        responses = self.tokenizer.encode([example.response or "" for example in examples])
        return [
            Tokens.join(
                (before, Role.FRAME),
                (prompt, Role.PROMPT),
                (after or [self.stop_id], Role.FRAME),
                (response, Role.RESPONSE),
                ([self.stop_id], Role.END),
            )
            for prompt, response in zip(prompts, responses, strict=True)
        ]

    def prompts(self, examples: Sequence[Example]) -> list[Tokens]:
        """Tokenise each example's source alone, for generation."""
        return [tokens[~tokens.answer] for tokens in self(examples)]
