"""Split a conversation into one example for each assistant turn."""

from collections.abc import Iterator
from dataclasses import replace

from dstrain.data.example import Example


def turns(conversation: Example) -> Iterator[Example]:
    """Yield an example for each assistant turn, in order, with the turns before it as its history.

    One that follows no user turn has an empty prompt. Only the last has the row's choices and references.

    Example:
        >>> from dstrain.data.example import Message
        >>> chat = Example("Bye", "See you", (Message("user", "Hi"), Message("assistant", "Hello")))
        >>> [(turn.prompt, turn.response, len(turn.history)) for turn in turns(chat)]
        [('Hi', 'Hello', 0), ('Bye', 'See you', 2)]
    """
    history, origin = conversation.history, conversation.origin
    places = [place for place, message in enumerate(history) if message.role == "assistant"]
    for number, place in enumerate(places, 1):
        before, prompt = history[:place], ""
        if before and before[-1].role == "user":
            before, prompt = before[:-1], before[-1].content
        response = history[place].content
        yield Example(prompt, response, before, conversation.task, origin=f"{origin}, turn {number}")
    yield replace(conversation, origin=f"{origin}, turn {len(places) + 1}") if places else conversation
