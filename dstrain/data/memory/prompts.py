"""Read what a caller asks a model: texts, conversations or rows, one or a batch."""

import logging
from collections.abc import Mapping
from typing import Any

from dstrain.config.arguments import shown
from dstrain.config.data import Source
from dstrain.data.example import Example
from dstrain.data.formats.record import BadRow
from dstrain.data.memory.tables import each_item, is_collection, refuse_other_tables
from dstrain.data.memory.values import plain_row
from dstrain.data.message import Message
from dstrain.data.rows.interpreter import Interpreter
from dstrain.errors import UserError

Conversation = list[dict[str, Any]] | list[Message]
"""Turns such as `{"role": "user", "content": "Hi"}`, as in a file's `messages`."""
Prompt = str | Conversation | Mapping[str, Any] | Example
"""One thing to answer: a text, a conversation, a row with a file's columns, or an `Example`."""

log = logging.getLogger(__name__)


def read_prompts(prompts: Any) -> tuple[list[Example], bool]:
    """Return the examples to answer, and whether `prompts` is a single one, and no batch.

    Example:
        >>> turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
        >>> [example], is_single = read_prompts(turns)
        >>> example.prompt, len(example.history), is_single
        ('Hi', 1, True)
    """
    if not (isinstance(prompts, Mapping) and any(map(_is_conversation, prompts.values()))):
        refuse_other_tables(prompts, "prompts")
    items = list(each_item(prompts, "prompts")) if is_collection(prompts) else [prompts]
    if is_conversation := _is_conversation(items):
        items = [items]
    interpreter = Interpreter(Source(path="prompts"), need_response=False)
    examples = [_example(item, f"prompt {number}", interpreter) for number, item in enumerate(items, 1)]
    for warning in interpreter.warnings:
        log.warning("prompts: %s", warning)
    return examples, is_conversation or not is_collection(prompts)


def prompt_row(prompt: Any) -> Mapping[str, Any]:
    """Return the row that holds a text or a conversation. A row stays, and all else raises `BadRow`."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if _is_conversation(prompt):
        return {"messages": list(prompt)}
    if isinstance(prompt, Mapping):
        return prompt
    raise BadRow(f"{shown(prompt)} is not a text, a list of messages or a row as a dict.")


def _example(item: Any, origin: str, interpreter: Interpreter) -> Example:
    if isinstance(item, str | Example):
        return Example(item) if isinstance(item, str) else item
    try:
        example = interpreter.example(plain_row(prompt_row(item)), origin, None)
    except BadRow as problem:
        raise UserError(f"{origin}: {problem}") from None
    assert example  # only a row whose response is needed can be left out
    return example


def _is_conversation(value: Any) -> bool:
    return is_collection(value) and hasattr(value, "__len__") and any(map(_is_turn, value))


def _is_turn(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return isinstance(value, Message)
    return ("role" in value and ("content" in value or "parts" in value)) or {"from", "value"} <= value.keys()
