"""One turn of a conversation, with the reasoning, tool calls and weight that it may have."""

import re
from typing import Any, Literal, NamedTuple, Self

Speaker = Literal["system", "user", "assistant", "tool"]

THINK, END_THINK = "<think>", "</think>"
_INLINE_THOUGHT = re.compile(rf"\s*(?:{THINK})?(.*?){END_THINK}(.*)", re.DOTALL)


class ToolCall(NamedTuple):
    """An assistant's call of a function."""

    name: str
    """The function's name."""
    arguments: str = "{}"
    """A JSON object, as text."""
    id: str = ""
    """The call's identifier, if the data gives one."""


class _Pair(NamedTuple):
    role: Speaker
    content: str


class Message(_Pair):
    """One turn of a conversation. It unpacks as the pair of its role and its content.

    Example:
        >>> from dstrain.data.example import Message
        >>> role, content = turn = Message("assistant", "Four.", reasoning="Double two.")
        >>> role, content, turn.reasoning
        ('assistant', 'Four.', 'Double two.')
    """

    reasoning: str = ""
    """What the assistant thinks before it answers."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The calls with which the assistant ends its turn."""
    weight: float = 1.0
    """The weight of an assistant turn in the loss. With 0, the turn is context only."""
    name: str = ""
    """The speaker's name or, for a result, the tool's."""
    call_id: str = ""
    """For a tool's result: the `id` of the call that it answers."""

    def __new__(_cls, role: Speaker, content: str, **details: Any) -> Self:
        message = super().__new__(_cls, role, content)
        for key, value in details.items():
            if key not in _DEFAULTS:
                raise TypeError(f"A Message has no '{key}'.")
            if value != _DEFAULTS[key]:
                vars(message)[key] = value
        return message

    @property
    def details(self) -> dict[str, Any]:
        """The fields beside the role and the content that do not have their default."""
        return dict(vars(self))

    @property
    def is_empty(self) -> bool:
        """Whether the turn has no text, no reasoning and no call."""
        return not (self.content.strip() or self.reasoning.strip() or self.tool_calls)

    @property
    def is_trained(self) -> bool:
        """Whether this is an assistant turn with a weight, and with something to learn."""
        return self.role == "assistant" and self.weight > 0 and not self.is_empty

    def changed(self, **fields: Any) -> Self:
        """Return a copy with other values for some fields."""
        return type(self)(**{**self._asdict(), **vars(self), **fields})

    _replace = changed

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and vars(self) == getattr(other, "__dict__", {})

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __repr__(self) -> str:
        fields = {**self._asdict(), **dict(sorted(vars(self).items()))}
        return f"Message({', '.join(f'{key}={value!r}' for key, value in fields.items())})"


_DEFAULTS = {key: getattr(Message, key) for key in Message.__annotations__}


def split_thought(text: str) -> tuple[str, str]:
    """Split a text into the thought that opens it, between think tags, and the rest.

    Example:
        >>> split_thought("<think>Count.</think> Two."), split_thought("Two.")
        (('Count.', 'Two.'), ('', 'Two.'))
    """
    found = _INLINE_THOUGHT.match(text) if END_THINK in text else None
    return (found[1].strip(), found[2].lstrip()) if found else ("", text)


def with_thought(thought: str, answer: str) -> str:
    """Write a thought between think tags, before the answer."""
    return f"{THINK}\n{thought.strip()}\n{END_THINK}\n\n{answer}"
