"""An example's text as the token cache stores it, beside its tokens."""

import json
from typing import Any

from dstrain.data.example import Cut, Example, TaskCard
from dstrain.data.message import Message, ToolCall
from dstrain.data.tally import short_origin


def encode_text(example: Example) -> bytes:
    """Serialise an example's text as JSON.

    The task and the card are left out because many examples share them, and the raw row because training does
    not need it.
    """
    turns = [[*turn, turn.details] for turn in example.messages]
    fields = [turns, example.choices, example.references, example.instance, short_origin(example.origin)]
    chat = [example.tools, example.template_kwargs, example.continues]
    return json.dumps([*fields, *chat, example.passages, example.cuts]).encode()


def decode_text(text: bytes, task: str | None, card: TaskCard | None, is_text: bool) -> Example:
    """Rebuild an example from what `encode_text` gave, and from the fields that the index holds."""
    turns, choices, references, instance, origin, tools, kwargs, continues, passages, cuts = json.loads(text)
    return Example.from_messages(
        [_decode_turn(*turn) for turn in turns],
        task=task,
        choices=tuple(choices),
        references=tuple(references),
        card=card,
        instance=instance,
        tools=tuple(tools),
        template_kwargs=kwargs,
        continues=continues,
        passages=tuple(map(tuple, passages)),
        cuts=tuple(Cut(*cut) for cut in cuts),
        origin=origin,
        is_text=is_text,
    )


def _decode_turn(role: Any, content: str, details: dict[str, Any]) -> Message:
    calls = tuple(ToolCall(*call) for call in details.pop("tool_calls", ()))
    return Message(role, content, tool_calls=calls, **details)
