"""Read the columns that are about a row's conversation: its tools, verdict, media and template variables."""

from collections.abc import Sequence
from typing import Any

from dstrain.config.data import setting
from dstrain.data.formats.record import BadRow, is_too_deep
from dstrain.data.message import Message, with_thought
from dstrain.data.rows.cells import as_flag, first_of, is_blank, lookup, normal, structured
from dstrain.data.rows.columns import Fields
from dstrain.data.rows.message import TOOLS
from dstrain.data.rows.tools import as_json, as_tools, without_undeclared_nulls

DOUBTFUL_LABEL = (
    "rows whose label is 0 are trained like the others. If 0 rejects a response, set columns.label=label. "
    "If not, columns.label=none ends this warning."
)
_VERDICTS = {"chosen": True, "desirable": True, "rejected": False, "undesirable": False}


def check_no_media(row: dict[str, Any], fields: Fields) -> None:
    """Raise `BadRow` if the row has a picture or a sound, without which its text would teach guessing."""
    for column in fields.media:
        if not is_blank(structured(lookup(row, column))) or column in getattr(row, "binary", ()):
            raise BadRow(
                f"the row has '{column}', and only text can be trained on. "
                f"If its text stands alone, set {setting('columns.media', 'none')}."
            )


def tools_of(row: dict[str, Any], fields: Fields) -> tuple[str, ...]:
    """Return the definitions in the row's column of tools or, failing that, in its turns."""
    if (column := fields.optional.get("tools")) and (tools := as_tools(lookup(row, column), column)):
        return tools
    turns = structured(lookup(row, fields.messages)) if fields.messages else None
    holders = [turn for turn in turns if len(turn) > 2] if isinstance(turns, list) else []
    found = (as_tools(first_of(turn, *TOOLS), f"{fields.messages}.tools") for turn in holders)
    return tuple(dict.fromkeys(tool for tools in found for tool in tools))


def lists_other_tools(row: dict[str, Any], fields: Fields) -> bool:
    """Return whether a row with a prompt and a response has `tools` that are plain words, as in a manual."""
    if fields.messages or "tools" not in fields.optional:
        return False
    value = structured(lookup(row, fields.optional["tools"]))
    return not is_blank(value) and "{" not in str(value)


def with_clean_calls(turns: list[Message], tools: Sequence[str]) -> list[Message]:
    """Return the turns without the null arguments that their tools do not declare."""
    return [
        turn.changed(tool_calls=tuple(without_undeclared_nulls(call, tools) for call in turn.tool_calls))
        if turn.tool_calls
        else turn
        for turn in turns
    ]


def with_inline_reasoning(turn: Message) -> Message:
    """Move a turn's reasoning into its content, between think tags."""
    return (
        turn.changed(content=with_thought(turn.reasoning, turn.content), reasoning="")
        if turn.reasoning
        else turn
    )


def as_template_kwargs(value: Any, column: str) -> str:
    """Return a cell's variables for the chat template as JSON text, without the null ones."""
    if is_blank(value := structured(value)):
        return ""
    if not isinstance(value, dict) or is_too_deep(value):
        raise BadRow(f"'{column}' must be an object, such as {{\"enable_thinking\": false}}.")
    variables = {key: item for key, item in value.items() if item is not None}
    return as_json(variables, column) if variables else ""


def is_rejected(row: dict[str, Any], fields: Fields, reply: Message, named: bool) -> bool | None:
    """Return whether the row's label rejects its response, or None if it may as well be a class.

    `named` says that the user's settings name the label's column.
    """
    if row.get("rejected") is True:
        return True
    if not (column := fields.optional.get("label")):
        return False
    word = str(label := lookup(row, column)).strip().lower()
    verdict = _VERDICTS.get(word, as_flag(label))
    if named and verdict is None:
        raise BadRow(f"'{column}' must be true or false, since columns.label names it.")
    if named:
        return not verdict
    is_the_answer = normal(column) == "label" and reply.content.strip(" .").lower() in ("no", "false", word)
    if verdict is not False or is_the_answer:
        return False
    return True if fields.is_kto or not word.startswith("0") else None
