"""Split a conversation into examples that end with its earlier assistant turns."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dstrain.data.example import Example
from dstrain.data.message import Message


def turns(conversation: Example) -> Iterator[Example]:
    """Yield an example for each assistant turn that has a weight, in order, with the turns before it.

    One that follows no user turn has an empty prompt. Only the last has the row's choices and references.

    Example:
        >>> from dstrain.data.example import Message
        >>> chat = Example("Bye", "See you", (Message("user", "Hi"), Message("assistant", "Hello")))
        >>> [(turn.prompt, turn.response, len(turn.history)) for turn in turns(chat)]
        [('Hi', 'Hello', 0), ('Bye', 'See you', 2)]
    """
    messages = conversation.messages
    places = [place for place, message in enumerate(messages) if message.role == "assistant"]
    if len(places) < 2:
        yield conversation
    else:
        yield from (until_turn(conversation, place) for place in places if messages[place].weight)


def until_turn(conversation: Example, place: int) -> Example:
    """Return the conversation as far as the assistant turn `messages[place]`, which becomes the response."""
    messages = conversation.messages
    row = re.sub(r", turn \d+$", "", conversation.origin)
    origin = f"{row}, turn {sum(turn.role == 'assistant' for turn in messages[: place + 1])}"
    if place == len(messages) - 1:
        return replace(conversation, origin=origin)
    return replace(
        Example.from_messages(messages[: place + 1]),
        task=conversation.task,
        tools=conversation.tools,
        template_kwargs=conversation.template_kwargs,
        continues=True,
        row=conversation.row,
        origin=origin,
    )


def trained_places(conversation: Example) -> list[int]:
    """Return the indices in `messages` of the assistant turns that are to be learnt."""
    return [place for place, turn in enumerate(conversation.messages) if turn.is_trained]


def scoring_from(conversation: Example, first: int) -> Example:
    """Return the conversation with the assistant turns before `messages[first]` as context only."""
    messages = [
        turn.changed(weight=0.0) if turn.role == "assistant" and place < first else turn
        for place, turn in enumerate(conversation.context)
    ]
    return with_context(conversation, messages)


def with_context(conversation: Example, context: Sequence[Message]) -> Example:
    """Return the conversation with the turns around its prompt taken from a changed copy of `context`."""
    prompt = len(conversation.history)
    return replace(conversation, history=tuple(context[:prompt]), tool_turns=tuple(context[prompt + 1 :]))


def last_turn_only(conversation: Example) -> Example:
    """Return the conversation with its earlier assistant turns as context only."""
    if not (conversation.history or conversation.tool_turns):
        return conversation
    return scoring_from(conversation, len(conversation.context))
