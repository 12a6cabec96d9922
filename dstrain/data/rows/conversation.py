"""Read conversations in the `messages` and ShareGPT formats, and split off their last exchange."""

from typing import Any, Literal

from dstrain.data.example import Message
from dstrain.data.formats.record import BadRow
from dstrain.data.rows.cells import ABSENT, as_text, is_blank, lookup, structured

_ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}


def is_conversation(value: Any) -> bool:
    """Return whether a cell is a non-empty list that begins with an object, as a list of messages does."""
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def as_messages(value: Any, column: str) -> list[Message]:
    """Parse a cell's turns, which are objects with a role and a text, or [user, assistant] pairs."""
    value = structured(value)
    if is_blank(value):
        return []
    if not isinstance(value, list):
        raise BadRow(
            f"'{column}' must be a list of messages, each with a role and a content. "
            "If it is something else, rule it out in `columns`, as in history: none."
        )
    messages = []
    for number, turn in enumerate(value):
        place = f"{column}.{number}"
        if isinstance(turn, list) and len(turn) == 2:
            messages += [
                Message("user", as_text(turn[0], place)),
                Message("assistant", as_text(turn[1], place)),
            ]
        else:
            messages.append(_as_message(turn, place))
    return messages


def _as_message(turn: Any, place: str) -> Message:
    role, content = _first_of(turn, "role", "from"), _first_of(turn, "content", "value", "text")
    if not is_blank(lookup(turn, "tool_calls")):
        raise BadRow(
            f"'{place}' calls a tool, and only text can be trained on. Write the call as its content."
        )
    if role is None or content is None:
        raise BadRow(f"'{place}' must have a role and a content, or ShareGPT's from and value.")
    if (known := _ROLES.get(as_text(role, place).strip().lower())) is None:
        raise BadRow(f"'{place}' has the role '{role}', which is not system, user or assistant.")
    parts = content if isinstance(content, list) else [content]
    return Message(known, "".join(_part_text(part, place) for part in parts))


def _first_of(turn: Any, *names: str) -> Any:
    values = (lookup(turn, name) for name in names)
    return next((value for value in values if value is not None and value is not ABSENT), None)


def _part_text(part: Any, place: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, place)
    if part.get("text") is None:
        raise BadRow(f"'{place}' has a part of type '{part.get('type')}', and only text can be trained on.")
    return as_text(part["text"], place)


def last_exchange(
    messages: list[Message], need_response: bool
) -> tuple[tuple[Message, ...], str, str | None]:
    """Split a conversation into (history, prompt, response), where the prompt is the last user turn.

    With `need_response`, turns after the assistant's last are dropped. Without it, the response may be None.

    Example:
        >>> turns = [Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Bye")]
        >>> last_exchange(turns, need_response=True)
        ((), 'Hi', 'Hello')
    """
    turns = _alternating(messages)
    while need_response and turns and turns[-1].role != "assistant":
        turns.pop()
    response = turns.pop().content if turns and turns[-1].role == "assistant" else None
    if need_response and response is None:
        raise BadRow("the conversation has no assistant turn.")
    if not turns or turns[-1].role != "user":
        raise BadRow("the conversation has no user turn for the assistant's last one to answer.")
    return tuple(turns[:-1]), turns[-1].content, response


def _alternating(messages: list[Message]) -> list[Message]:
    """Join consecutive turns of the same role, which many chat templates refuse."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1].role == message.role:
            turns[-1] = Message(message.role, f"{turns[-1].content}\n\n{message.content}")
        elif message.role != "system" or message.content.strip():
            turns.append(message)
    return turns
