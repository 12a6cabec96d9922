"""Read conversations in the `messages` and ShareGPT formats, and put their turns in order."""

from typing import Any

from dstrain.data.formats.record import BadRow
from dstrain.data.message import Message
from dstrain.data.rows.cells import as_text, is_blank, structured
from dstrain.data.rows.message import read_turn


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
            messages += read_turn(turn, place)
    return messages


def until_response(messages: list[Message], need_response: bool) -> list[Message]:
    """Return the turns of a conversation that can be answered, or that ends with its answer.

    With `need_response`, turns after the assistant's last are dropped.

    Example:
        >>> turns = [Message("user", "Hi"), Message("assistant", "Hello"), Message("user", "Bye")]
        >>> [turn.content for turn in until_response(turns, need_response=True)]
        ['Hi', 'Hello']
    """
    turns = _alternating(messages)
    while need_response and turns and turns[-1].role != "assistant":
        turns.pop()
    if need_response and not turns:
        raise BadRow("the conversation has no assistant turn.")
    if next((role for role, _ in reversed(turns) if role in ("system", "user")), None) != "user":
        raise BadRow("the conversation has no user turn for the assistant's last one to answer.")
    return turns


def _alternating(messages: list[Message]) -> list[Message]:
    """Join consecutive turns of the same role, which many chat templates refuse."""
    turns: list[Message] = []
    for message in messages:
        if turns and _can_join(turns[-1], message):
            turns[-1] = _joined(turns[-1], message)
        elif message.role != "system" or message.content.strip():
            turns.append(message)
    return turns


def _can_join(first: Message, second: Message) -> bool:
    """Each result is a turn, each weight has its own turn, and no text follows a call."""
    is_in_order = not (first.tool_calls and second.content.strip())
    return first.role == second.role != "tool" and first.weight == second.weight and is_in_order


def _joined(first: Message, second: Message) -> Message:
    calls, texts = first.tool_calls + second.tool_calls, [first.content, second.content]
    thoughts = "\n\n".join(filter(None, [first.reasoning, second.reasoning]))
    content = "\n\n".join(filter(None, texts) if calls or thoughts else texts)
    return first.changed(content=content, reasoning=thoughts, tool_calls=calls)
