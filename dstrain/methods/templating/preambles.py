"""Jinja text that goes before a chat template, to change what it is given. Alone, it writes nothing."""

import string
from collections.abc import Mapping
from datetime import datetime
from typing import Any

FIXED_DATE = datetime(2024, 7, 26)
"""What a template takes for today. Llama 3's falls back on the same day."""

_TEXT_OF_TURN = (
    "(turn.content if turn.content is string else (turn.content or []) | map(attribute='text') | join)"
)
_WITHOUT_CALLS = "turn.items() | rejectattr('0', 'equalto', 'tool_calls') | list"

CONTENT_AS_PARTS = """\
{% set in_parts = namespace(turns=[]) %}
{% for turn in messages %}
    {% set parts = [{'type': 'text', 'text': turn.content}] if turn.content is string else turn.content %}
    {% set in_parts.turns = in_parts.turns + [dict(turn, content=parts)] %}
{% endfor %}
{% set messages = in_parts.turns %}
"""
"""For the templates of multimodal models that take a message's text only as a list of parts."""

CALLS_AS_TEXT = f"""\
{{% set with_calls = namespace(turns=[], text='') %}}
{{% for turn in messages %}}
    {{% set with_calls.text = {_TEXT_OF_TURN} %}}
    {{% for call in turn.tool_calls or [] %}}
        {{% set function = call.function or call %}}
        {{% set given = function.arguments %}}
        {{% set with_calls.text = with_calls.text ~ ('\\n' if with_calls.text else '')
            ~ '<tool_call>\\n{{"name": ' ~ function.name | tojson
            ~ ', "arguments": ' ~ (given if given is string else given | tojson) ~ '}}\\n</tool_call>' %}}
    {{% endfor %}}
    {{% set with_calls.turns = with_calls.turns
        + [dict({_WITHOUT_CALLS}, content=with_calls.text) if turn.tool_calls else turn] %}}
{{% endfor %}}
{{% set messages = with_calls.turns %}}
"""
"""Writes each call as JSON between <tool_call> tags, after the text of its turn."""

RESULTS_AS_USER = f"""\
{{% set with_results = namespace(turns=[]) %}}
{{% for turn in messages %}}
    {{% set text = '<tool_response>\\n' ~ {_TEXT_OF_TURN} ~ '\\n</tool_response>' if turn.role == 'tool' %}}
    {{% if turn.role != 'tool' %}}
        {{% set with_results.turns = with_results.turns + [turn] %}}
    {{% elif not loop.first and loop.previtem.role == 'tool' %}}
        {{% set joined = {{'role': 'user', 'content': with_results.turns[-1].content ~ '\\n' ~ text}} %}}
        {{% set with_results.turns = with_results.turns[:-1] + [joined] %}}
    {{% else %}}
        {{% set with_results.turns = with_results.turns + [{{'role': 'user', 'content': text}}] %}}
    {{% endif %}}
{{% endfor %}}
{{% set messages = with_results.turns %}}
"""
"""Writes tools' results between <tool_response> tags, in a user's turn."""


def tools_as_text(has_system: bool) -> str:
    """Return a preamble that lists the tools in the system message or, without one, in the first turn."""
    return f"""\
{{% if tools %}}
    {{% set listing = 'You can call these tools:\\n<tools>\\n'
        ~ tools | map('tojson') | join('\\n') ~ '\\n</tools>' %}}
    {{% set turn = messages[0] %}}
    {{% if turn.role == 'system' %}}
        {{% set messages = [dict(turn, content={_TEXT_OF_TURN} ~ '\\n\\n' ~ listing)] + messages[1:] %}}
    {{% else %}}
        {{% set messages = {_TOOLS_IN_NEW_SYSTEM if has_system else _TOOLS_IN_FIRST_TURN} %}}
    {{% endif %}}
{{% endif %}}
"""


_TOOLS_IN_NEW_SYSTEM = "[{'role': 'system', 'content': listing}] + messages"
_TOOLS_IN_FIRST_TURN = f"[dict(turn, content=listing ~ '\\n\\n' ~ {_TEXT_OF_TURN})] + messages[1:]"


def defaults(variables: Mapping[str, Any]) -> str:
    """Return a preamble that gives each variable a value, unless the caller passes one.

    Example:
        >>> print(defaults({"enable_thinking": False}), end="")
        {% set enable_thinking = enable_thinking if enable_thinking is defined else False %}
    """
    lines = (
        f"{{% set {name} = {name} if {name} is defined else {value!r} %}}\n"
        for name, value in variables.items()
    )
    return "".join(lines)


def fixed_date() -> str:
    """Return a preamble whose `strftime_now` formats `FIXED_DATE`. transformers passes on no function."""
    codes = [
        f"%{flag}{letter}" for flag in ("-", "") for letter in string.ascii_letters if letter not in "sEO"
    ]
    known = [(code, text) for code in ("%%", *codes) if (text := FIXED_DATE.strftime(code)) != code]
    steps = "".join(f" | replace({code!r}, {text!r})" for code, text in known)
    return f"{{% macro strftime_now(format) %}}{{{{ format{steps} }}}}{{% endmacro %}}\n"
