"""Render a conversation with a chat template, and find the role of each character of the result."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jinja2 import TemplateError

from dstrain.data.example import Message
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Role
from dstrain.errors import UserError, first_line

# Unicode reserves these for a program's own use. They go around each message, to find it in the result.
_PROMPT, _RESPONSE, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKED = re.compile(f"([{_PROMPT}{_RESPONSE}])([^{_PROMPT}{_RESPONSE}{_CLOSE}]*){_CLOSE}")
_NO_MARKS = str.maketrans("", "", _PROMPT + _RESPONSE + _CLOSE)

_PROBE = (Message("user", "Question"), Message("assistant", "Answer"))


@dataclass(frozen=True)
class Script:
    """A rendered conversation, in which each character is template text, prompt, response or end of turn."""

    text: str
    roles: np.ndarray
    """The `Role` of each character of `text`."""

    def runs(self, *roles: Role) -> list[tuple[int, int]]:
        """Return the start and end of each stretch of characters that have one of `roles`.

        Example:
            >>> roles = np.array([Role.PROMPT, Role.FRAME, Role.RESPONSE, Role.RESPONSE])
            >>> Script("Q:ab", roles).runs(Role.PROMPT, Role.RESPONSE)
            [(0, 1), (2, 4)]
        """
        edges = np.flatnonzero(np.diff(np.isin(self.roles, roles), prepend=False, append=False))
        return [(start, end) for start, end in edges.reshape(-1, 2).tolist()]

    def until(self, end: int) -> "Script":
        """Return the first `end` characters, with their roles."""
        return Script(self.text[:end], self.roles[:end])


@dataclass(frozen=True)
class Chat:
    """Renders conversations as `Script`s with a Jinja chat template, which needs no markup for the roles."""

    tokenizer: Tokenizer
    template: str

    @cached_property
    def stop_id(self) -> int:
        """The token that ends the assistant's turn."""
        stock = self.tokenizer.stock
        return stock.convert_tokens_to_ids(self._closer.strip()) if self._closer else self._eos_id

    def script(self, messages: Sequence[Message]) -> Script:
        """Render a conversation that ends with the assistant's turn, up to and including its stop token."""
        closer = self._closer or self.tokenizer.stock.convert_ids_to_tokens(self.stop_id)
        marked = self._render_marked(messages)
        if marked.rfind(_RESPONSE) < marked.rfind(_PROMPT):
            # Templates for reasoning models rebuild the turn around its thoughts, and lose the first mark.
            opening = self._render_marked(messages[:-1], generation=True)
            if marked.startswith(opening):
                marked = opening + _RESPONSE + marked[len(opening) :]
        script = _unmark(marked)
        if not (responses := script.runs(Role.RESPONSE)):
            return script
        last = responses[-1][1]
        text = script.text[:last] + closer
        roles = np.append(script.roles[:last], np.zeros(len(closer), dtype=np.uint8))
        for start, end in responses:
            # A token takes the space before its word, so spaces that end a header belong to the response.
            while start and text[start - 1] == " " and roles[start - 1] == Role.FRAME:
                start -= 1
            roles[start:end] = Role.RESPONSE
            if text.startswith(closer, end):
                roles[end : end + len(closer)] = Role.END
        return Script(text, roles)

    def prompt(self, messages: Sequence[Message]) -> Script:
        """Render a conversation that ends with the user's turn, up to where the answer will begin."""
        if not self._has_generation_prompt:
            return self._before_response(messages)
        script = _unmark(self._render_marked(messages, generation=True))
        return script.until(len(script.text.rstrip(" ")))

    def _before_response(self, messages: Sequence[Message]) -> Script:
        """Render what training puts before the response to these messages."""
        script = self.script([*messages, _PROBE[1]])
        return script.until(script.runs(Role.RESPONSE)[-1][0])

    @cached_property
    def _closer(self) -> str:
        """The template's text after a response, to the end of its stop token. Empty if it writes none.

        The stop token is an added token that follows the response, with at most whitespace before it.
        """
        after = self._after_response
        added = [token for token in self.tokenizer.stock.get_added_vocab() if token.strip()]
        token = max((token for token in added if after.lstrip().startswith(token)), key=len, default="")
        return after[: after.index(token) + len(token)]

    @property
    def _after_response(self) -> str:
        """All that the template writes after a conversation's last response."""
        marked = self._render_marked(_PROBE)
        if [mark for mark, _ in _MARKED.findall(marked)][-2:] != [_PROMPT, _RESPONSE]:
            raise UserError(
                "The chat template does not write out the `content` of each of its `messages`. "
                "Set method.chat_template to another, such as tulu."
            )
        return marked.rpartition(_CLOSE)[2]

    @property
    def _eos_id(self) -> int:
        if self.tokenizer.stock.eos_token_id is None:
            raise UserError("The model's tokenizer has no eos_token, so a response could never end.")
        return self.tokenizer.stock.eos_token_id

    @cached_property
    def _has_generation_prompt(self) -> bool:
        return self._render(_PROBE[:1], generation=True) != self._render(_PROBE[:1], generation=False)

    def _render_marked(self, messages: Sequence[Message], generation: bool = False) -> str:
        """Render the messages with a mark before and after each one's content, for `_unmark` to find."""
        messages = [Message(role, content.translate(_NO_MARKS)) for role, content in messages]
        if any(content != content.strip() for _, content in messages):
            # The marks would stop a template from trimming, so see what it does without them.
            text = self._render(messages, generation)
            messages = [Message(role, kept if kept in text else kept.strip()) for role, kept in messages]
        marked = [
            Message(role, (_RESPONSE if role == "assistant" else _PROMPT) + content + _CLOSE)
            for role, content in messages
        ]
        return self._render(marked, generation)

    def _render(self, messages: Sequence[Message], generation: bool) -> str:
        try:
            return self.tokenizer.stock.apply_chat_template(
                [message._asdict() for message in messages],
                chat_template=self.template,
                add_generation_prompt=generation,
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise UserError(
                f"The chat template failed: {first_line(error).rstrip('.')}. "
                "Change the data, or set method.chat_template to another."
            ) from None


def _unmark(marked: str) -> Script:
    """Remove the marks from a rendered conversation, and give each character the role that they show."""
    first, *rest = _MARKED.split(marked)
    parts = [(first, Role.FRAME)]
    for mark, content, frame in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        parts += [(content, Role.RESPONSE if mark == _RESPONSE else Role.PROMPT), (frame, Role.FRAME)]
    texts = [text.translate(_NO_MARKS) for text, _ in parts]
    roles = np.array([role for _, role in parts], dtype=np.uint8).repeat([len(text) for text in texts])
    return Script("".join(texts), roles)
