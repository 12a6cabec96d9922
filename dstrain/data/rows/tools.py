"""Read tool definitions and tool calls, in the forms of OpenAI, Anthropic and ShareGPT."""

import json
from collections.abc import Sequence
from typing import Any

from dstrain.data.formats.json_rows import Repeated
from dstrain.data.formats.record import TOO_DEEP, BadRow, Struct, is_too_deep
from dstrain.data.message import ToolCall
from dstrain.data.rows.cells import as_text, first_of, is_blank, structured

_NULLABLE = ("default", "const")


def as_json(value: Any, column: str) -> str:
    """Return a value as JSON text, or raise a `BadRow` that names `column`."""
    try:
        return as_text(json.dumps(value, ensure_ascii=False), column)
    except (TypeError, ValueError):
        raise BadRow(f"'{column}' holds a value that JSON has no form for.") from None


def as_tools(value: Any, column: str) -> tuple[str, ...]:
    """Return each definition in a cell as JSON text, in OpenAI's form, which chat templates expect.

    Example:
        >>> as_tools('[{"name": "tide", "description": null}]', "tools")
        ('{"type": "function", "function": {"name": "tide"}}',)
    """
    return tuple(as_json(_definition(tool, column), column) for tool in _listed(value))


def as_calls(value: Any, place: str) -> tuple[ToolCall, ...]:
    """Return the calls in a cell that holds one or a list of them.

    Example:
        >>> as_calls([{"function": {"name": "tide", "arguments": '{"port": "Kiel"}'}}], "messages.1")
        (ToolCall(name='tide', arguments='{"port": "Kiel"}', id=''),)
    """
    return tuple(_call(call, place) for call in _listed(value))


def without_undeclared_nulls(call: ToolCall, tools: Sequence[str]) -> ToolCall:
    """Drop null arguments that the tool does not have. A table library fills them in from other rows."""
    if "null" not in call.arguments:
        return call
    for function in (json.loads(tool)["function"] for tool in tools):
        declared = first_of(function, "parameters.properties")
        if function["name"] == call.name and isinstance(declared, dict):
            given = json.loads(call.arguments)
            kept = {key: value for key, value in given.items() if value is not None or key in declared}
            return call._replace(arguments=as_json(kept, call.name))
    return call


def without_filled_nulls(value: Any) -> Any:
    """Drop the null fields of Arrow's structs, each of which has all the keys that any row uses."""
    if isinstance(value, Repeated):
        raise BadRow(f"a tool's definition, call or result has the key '{value.key}' twice.")
    if isinstance(value, dict):
        members = (
            (key, item) for key, item in value.items() if item is not None or type(value) is not Struct
        )
        return {key: without_filled_nulls(item) for key, item in members}
    return list(map(without_filled_nulls, value)) if isinstance(value, list) else value


def _parsed(value: Any) -> Any:
    """Parse JSON text, and refuse what a row itself may not hold."""
    if isinstance(value := structured(value), dict | list) and is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return without_filled_nulls(value)


def _listed(value: Any) -> list[Any]:
    value = _parsed(value)
    items = value if isinstance(value, list) else [value]
    items = [_parsed(item) for item in items if not is_blank(item)]
    return [item for item in items if not isinstance(item, dict) or not all(map(is_blank, item.values()))]


def _definition(tool: Any, column: str) -> dict[str, Any]:
    tool = _without_nulls(tool)
    function = _parsed(tool.get("function", tool)) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(
            f"'{column}' must list tools, each a JSON schema with a name. "
            "If it is something else, rule it out in `columns`, as in tools: none."
        )
    function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
    if "parameters" in function:
        function["parameters"] = _parsed(function["parameters"])
    if "function" in tool:
        return {**({} if "type" in tool else {"type": "function"}), **tool, "function": function}
    return {"type": "function", "function": {key: item for key, item in function.items() if key != "type"}}


def _without_nulls(schema: Any) -> Any:
    if isinstance(schema, dict):
        members = ((key, item) for key, item in schema.items() if item is not None or key in _NULLABLE)
        return {key: _without_nulls(item) for key, item in members}
    return list(map(_without_nulls, schema)) if isinstance(schema, list) else schema


def _call(call: Any, place: str) -> ToolCall:
    function = _parsed(first_of(call, "function")) or call
    if is_blank(name := first_of(function, "name")):
        raise BadRow(f"'{place}' has a tool call without a name. A call is JSON with a name and arguments.")
    arguments = _parsed(first_of(function, "arguments", "parameters", "args", "input"))
    if not (is_blank(arguments) or isinstance(arguments, dict)):
        raise BadRow(f"'{place}' calls '{name}' with arguments that are not a JSON object.")
    arguments = as_json({} if is_blank(arguments) else arguments, place)
    return ToolCall(as_text(name, place), arguments, as_text(first_of(call, "call_id", "id"), place))
