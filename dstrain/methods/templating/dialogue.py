"""A conversation in the form that transformers passes to a chat template, and small ones to probe with."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dstrain.data.message import Message, ToolCall

Turn = dict[str, Any]

# Words that no template holds, to find in what it writes.
SYSTEM, QUESTION, ANSWER, THOUGHT, RESULT, AGAIN = (f"Zq{word}qz" for word in "SQATRN")
TOOL, CALL, OTHER_CALL = (f"zq{word}qz" for word in ("tool", "call", "other"))


@dataclass(frozen=True)
class Dialogue:
    """The `messages`, the `tools` and the further variables of one call of a chat template."""

    turns: list[Turn]
    tools: list[Any] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, messages: Sequence[Message], tools: Sequence[str] = (), variables: str = "") -> "Dialogue":
        """Convert the fields of an `Example`, whose tools and variables are JSON text."""
        parsed = json.loads(variables) if variables else {}
        return cls(list(map(as_turn, messages)), list(map(json.loads, tools)), parsed)

    def then(self, *turns: Turn) -> "Dialogue":
        """Return the dialogue with more turns."""
        return replace(self, turns=[*self.turns, *turns])

    def with_content(self, index: int, content: str) -> "Dialogue":
        """Return the dialogue with another content in one turn."""
        turns = list(self.turns)
        turns[index] = turns[index] | {"content": content}
        return replace(self, turns=turns)

    @property
    def has_calls(self) -> bool:
        return any("tool_calls" in turn for turn in self.turns)

    @property
    def has_results(self) -> bool:
        return any(turn["role"] == "tool" for turn in self.turns)


def as_turn(message: Message) -> Turn:
    """Return a message in OpenAI's form, with only the keys that it has a value for."""
    turn: Turn = {"role": message.role, "content": message.content}
    if message.name:
        turn["name"] = message.name
    if message.call_id:
        turn["tool_call_id"] = message.call_id
    if message.tool_calls:
        turn["tool_calls"] = list(map(_as_call, message.tool_calls))
    return with_reasoning(turn, message.reasoning)


def with_reasoning(turn: Turn, reasoning: str) -> Turn:
    """Return a turn with its reasoning under each key that templates read, or with none if that is empty."""
    keys = ("reasoning_content", "thinking", "reasoning")
    rest = {key: value for key, value in turn.items() if key not in keys}
    return rest | dict.fromkeys(keys, reasoning) if reasoning.strip() else rest


def _as_call(call: ToolCall) -> Turn:
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def calling(*names: str) -> Turn:
    """Return an assistant's turn that calls these functions, for a probe."""
    calls = tuple(ToolCall(name, '{"place": "here"}') for name in names)
    return as_turn(Message("assistant", "", tool_calls=calls))


_PARAMETERS = {
    "type": "object",
    "properties": {"place": {"type": "string", "description": "A place."}},
    "required": ["place"],
}
ASKED = Dialogue.of([Message("user", QUESTION)])
ASKED_WITH_TOOLS = replace(
    ASKED,
    tools=[
        {"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": _PARAMETERS}}
    ],
)
ANSWERING: Turn = {"role": "assistant", "content": ANSWER}
ASKING_AGAIN: Turn = {"role": "user", "content": AGAIN}
RETURNING: Turn = {"role": "tool", "content": RESULT}
