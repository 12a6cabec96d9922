"""Decide by a setting's type whether an unquoted word such as `010`, `1.10` or `no` is text or a value."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, get_args, get_origin

import yaml

_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {
    spelling: word in ("true", "yes", "on")
    for word in ("true", "yes", "on", "false", "no", "off")
    for spelling in (word, word.title(), word.upper())
}
_NUMBERS = {
    r"[-+]?[0-9]+": int,
    r"[-+]?0(x[0-9a-fA-F]+|o[0-7]+|b[01]+)": lambda text: int(text, 0),
    r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?": float,
    r"[-+]?\.(inf|Inf|INF|nan|NaN|NAN)": lambda text: float(text.replace(".", "")),
}
_UNTYPED = {Any, object, dict, list, tuple, set}
_JSON_KEY = "<unquoted>"


class Unquoted(str):
    """A word that YAML could take for a number or a switch, which would not give the same text back."""

    @property
    def value(self) -> Any:
        """The number or the switch."""
        return _value_of(self)


def read_word(text: str) -> Any:
    """Return what an unquoted YAML scalar stands for, without losing how it was typed.

    Example:
        >>> [read_word(text) for text in ("10", "010", "null", "12:30")], read_word("010").value
        ([10, '010', None, '12:30'], 10)
    """
    if text in _NULLS:
        return None
    if isinstance(value := _value_of(text), str):
        return text
    return value if text == str(value).lower() == _dumped(value) else Unquoted(text)


def for_setting(value: Any, annotation: Any) -> Any:
    """Make each `Unquoted` in `value` a number or a switch if the type takes one, and else leave it text."""
    types = set(_types(annotation))

    def takes(scalar: Any) -> bool:
        return bool(types & (_UNTYPED | ({bool} if isinstance(scalar, bool) else {int, float})))

    def settle(word: Any) -> Any:
        if isinstance(word, bool) and str in types and not takes(word):
            return Unquoted(_dumped(word))
        return word.value if isinstance(word, Unquoted) and takes(word.value) else word

    return _each_word(value, settle)


def for_later(value: Any) -> Any:
    """Give `Unquoted` words a form that survives JSON, for settings whose types only a method knows."""

    def keep(word: Any) -> Any:
        if not isinstance(word, Unquoted):
            return word
        is_exact = word == _dumped(word.value) and math.isfinite(word.value)
        return word.value if is_exact else {_JSON_KEY: str(word)}

    return _each_word(value, keep)


def as_typed(value: Any) -> Any:
    """Undo `for_later`."""
    return _each_word(value, lambda word: word)


def _value_of(text: str) -> Any:
    digits = text if text.startswith("_") else text.replace("_", "")
    for pattern, convert in _NUMBERS.items():
        if re.fullmatch(pattern, digits):
            with suppress(ValueError):  # Python converts no more than some thousand digits
                return convert(digits) if len(digits) < 1000 else text
    return _SWITCHES.get(text, text)


def _dumped(value: bool | float) -> str:
    return yaml.representer.SafeRepresenter().represent_data(value).value


def _types(annotation: Any) -> Iterator[Any]:
    """Yield the types of the scalars that an annotation allows. A nested section is a type of its own."""
    arguments = get_args(annotation)
    if get_origin(annotation) is Literal:
        yield from map(type, arguments)
    elif arguments:
        for argument in arguments:
            yield from _types(argument)
    elif isinstance(annotation, type):
        yield annotation


def _each_word(value: Any, change: Any) -> Any:
    if type(value) is dict and value.keys() == {_JSON_KEY}:
        return change(Unquoted(value[_JSON_KEY]))
    if type(value) is dict:
        return {key: _each_word(inner, change) for key, inner in value.items()}
    if type(value) is list:
        return [_each_word(inner, change) for inner in value]
    return change(value)
