"""Render what a model reads before it writes a turn, and find each message's text in it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from dstrain.data.checks import UnfitRow
from dstrain.data.tokens import Role
from dstrain.methods.templating.dialogue import AGAIN, Dialogue, Turn
from dstrain.methods.templating.renderer import OTHER_TEMPLATE, Renderer
from dstrain.methods.templating.script import Script

# Unicode reserves these for a program's own use. They go around each message, to find it in the result.
_OPEN, _BODY, _CLOSE = "\ufdd0", "\ufdd1", "\ufdd2"
_MARK = re.compile(rf"{_OPEN}(\d+){_BODY}|{_CLOSE}")
_ROLES = {"system": Role.PROMPT, "user": Role.PROMPT, "assistant": Role.RESPONSE, "tool": Role.CONTEXT}

Place = tuple[int, int, int]
"""A message's index, and the start and end of its text."""


def context_script(render: Renderer, dialogue: Dialogue) -> Script:
    """Render a dialogue with its generation prompt. Raises `UnfitRow` if the template loses a part of it."""
    text = render(dialogue, generation=True)
    marked = replace(dialogue, turns=[_marked(index, turn) for index, turn in enumerate(dialogue.turns)])
    unmarked, places = _unmark(render.attempt(marked, generation=True))
    if unmarked != text:  # the template looks at the content, and the marks changed what it saw
        places = list(_searched(text, dialogue))
    script = Script.of(text)
    for index, start, end in places:
        turn = dialogue.turns[index]
        start, end = _with_own_whitespace(text, start, end, turn["content"])
        script.roles[start:end], script.owners[start:end] = _ROLES[turn["role"]], index
        script.literal[start:end] = True
    _check_whole(render, dialogue, text, found={index for index, _, _ in places})
    return script


def _marked(index: int, turn: Turn) -> Turn:
    """Put marks around a turn's text, inside its whitespace, which the template may trim."""
    if not (core := turn["content"].strip()):
        return turn
    before, _, after = turn["content"].partition(core)
    return turn | {"content": f"{before}{_OPEN}{index}{_BODY}{core}{_CLOSE}{after}"}


def _unmark(marked: str) -> tuple[str, list[Place]]:
    """Remove the marks, and return the text with the place of each message that kept both of its own."""
    places, removed, opened = [], 0, None
    for mark in _MARK.finditer(marked):
        here = mark.start() - removed
        if opened and not mark[1]:
            places.append((*opened, here))
        opened = (int(mark[1]), here) if mark[1] else None
        removed += len(mark[0])
    return _MARK.sub("", marked), places


def _searched(text: str, dialogue: Dialogue) -> Iterator[Place]:
    """Find the messages by their text, from the last to the first."""
    limit = len(text)
    for index, turn in reversed(list(enumerate(dialogue.turns))):
        core = turn["content"].strip()
        if core and (found := list(re.finditer(rf"(?<![\w|]){re.escape(core)}(?![\w|])", text[:limit]))):
            limit = found[-1].start()
            yield index, *found[-1].span()


def _with_own_whitespace(text: str, start: int, end: int, content: str) -> tuple[int, int]:
    first = start - (len(content) - len(content.lstrip()))
    return (first, first + len(content)) if first >= 0 and text.startswith(content, first) else (start, end)


def _check_whole(render: Renderer, dialogue: Dialogue, text: str, found: set[int]) -> None:
    """Refuse a dialogue of which the template leaves out a tool, or a message that is not the assistant's."""
    for index, turn in enumerate(dialogue.turns):
        is_missing = index not in found and turn["role"] != "assistant" and turn["content"].strip()
        if is_missing and render.attempt(dialogue.with_content(index, AGAIN), generation=True) == text:
            raise UnfitRow(
                f"The chat template leaves out message {index + 1}, which has the role {turn['role']}. "
                f"{OTHER_TEMPLATE}"
            )
    for name in (tool.get("function", tool).get("name", "") for tool in dialogue.tools):
        if name not in text:
            raise UnfitRow(f"The chat template leaves out the tool '{name}'. {OTHER_TEMPLATE}")
