"""Read and write the YAML of settings, within limits, and with each word as it was typed."""

import copy
import re
from collections.abc import Mapping, Set
from dataclasses import dataclass
from datetime import date
from enum import Enum
from numbers import Number
from pathlib import Path
from types import NoneType
from typing import Any

import yaml
from pydantic import BaseModel

from dstrain.config.arguments import plain_numbers, shown
from dstrain.config.scalars import Unquoted, as_typed, read_word
from dstrain.errors import UserError, explaining_os_error

MAX_BYTES = 2 << 20
"""The most bytes in a file of settings, and the most characters in its values with aliases written out."""
MAX_VALUES = 100_000
MAX_DEPTH = 32

_VALUE_TYPES = (str, bytes, Number, NoneType, Path, Set, range, Enum, date, BaseModel)
_TAG = "tag:yaml.org,2002:"
_PLAIN = "plain"
_SCALAR_TAGS = {"int": (int,), "float": (float, int), "bool": (bool,), "null": (type(None),)}


@dataclass
class _Limits:
    """Counts values as they are reached, so that work stops at a limit however much lies beyond it."""

    name: str
    values: int = 0
    characters: int = 0

    def count(self, depth: int, value: Any = None) -> None:
        self.values += 1
        self.characters += len(value) if isinstance(value, str | bytes) else 0
        if depth > MAX_DEPTH:
            raise UserError(f"{self.name} contains itself, or is nested more than {MAX_DEPTH} levels deep.")
        if self.values > MAX_VALUES or self.characters > MAX_BYTES:
            raise UserError(
                f"{self.name} is too large. With every alias written out, the limit is {MAX_VALUES:,} keys "
                f"and values, and {MAX_BYTES >> 20} MiB of text."
            )


def read_limited(path: Path) -> bytes:
    """Return the content of a file of settings, unless it has more than `MAX_BYTES`."""
    with explaining_os_error(f"Cannot read {path}", UserError), path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise UserError(f"{path} is too large: a file of settings may have at most {MAX_BYTES >> 20} MiB.")
    return content


def plain_copy(values: Any, name: str) -> Any:
    """Return a deep copy in dicts and lists, with keys and paths as text, or refuse one beyond the limits."""
    limits = _Limits(name)

    def copied(value: Any, depth: int) -> Any:
        limits.count(depth, value)
        if isinstance(value, Mapping):
            return {copied(str(key), depth + 1): copied(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [copied(inner, depth + 1) for inner in value]
        if not isinstance(value := plain_numbers(value), _VALUE_TYPES):
            raise UserError(
                f"{name} holds {shown(value)}, but a setting is text, a number, a list or a dict."
            )
        return str(value) if isinstance(value, Path) else copy.copy(value)

    return copied(values, 0)


def parse_yaml(content: str | bytes, name: str) -> Any:
    """Parse YAML into dicts, lists and scalars. Any problem is a `UserError` that begins with `name`."""
    try:
        root = _Composer(content, _Limits(name)).get_single_node()
        return root and _built(root, 0, _Limits(name))
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = " Indent with spaces, not tabs." * (r"'\t'" in str(error.problem))
        raise UserError(f"{name} is not valid YAML{line}: {error.problem}.{advice}") from None
    except yaml.YAMLError:
        raise UserError(f"{name} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, OverflowError) as error:  # as for the escape \U99999999
        raise UserError(f"{name} is not valid YAML: {error}.") from None


def parse_argument(text: str, name: str) -> Any:
    """Parse a value from a command line. Outside quotes, lists and mappings, `*` and `#` are just text."""
    is_yaml = re.search(r"""^ *(["'[{]|!!|- )|: |\n""", text)
    return parse_yaml(text, name) if is_yaml else read_word(text.strip(" "))


def dump_yaml(values: Any) -> str:
    """Return YAML that `parse_yaml` reads back as the same values."""
    return yaml.dump(as_typed(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Composer(yaml.SafeLoader):
    """Builds PyYAML's graph of nodes within the limits, and guesses no scalar's type."""

    def __init__(self, content: str | bytes, limits: _Limits) -> None:
        super().__init__(content)
        self._limits, self._depth = limits, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._limits.count(self._depth)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _PLAIN if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


def _built(node: yaml.Node, depth: int, limits: _Limits) -> Any:
    """Return a node's value. An alias gives a copy, so that an override changes only one place."""
    limits.count(depth, node.value)
    tag = node.tag.removeprefix(_TAG)
    match node, tag:
        case yaml.MappingNode(), "map":
            return _mapping(node, depth, limits)
        case yaml.SequenceNode(), "seq":
            return [_built(inner, depth + 1, limits) for inner in node.value]
        case yaml.ScalarNode(), "str":
            return node.value
        case yaml.ScalarNode(), _ if tag == _PLAIN:
            return read_word(node.value)
        case yaml.ScalarNode(), _ if tag in _SCALAR_TAGS:
            value = word.value if isinstance(word := read_word(node.value), Unquoted) else word
            if type(value) in _SCALAR_TAGS[tag]:
                return value
    raise _problem(node, f"the tag {node.tag.replace(_TAG, '!!')} is of no use here. Take it out")


def _mapping(node: yaml.MappingNode, depth: int, limits: _Limits) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, inner in node.value:
        if not isinstance(key, yaml.ScalarNode):
            raise _problem(key, "a key must be a name. Put text that begins with a brace in quotes")
        if key.value in values:
            raise _problem(key, f"'{key.value}' is set twice")
        limits.count(depth + 1, key.value)
        values[key.value] = _built(inner, depth + 1, limits)
    if not any((key.tag, key.value) == (_PLAIN, "<<") for key, _ in node.value):
        return values
    merged = values.pop("<<")
    for defaults in merged if isinstance(merged, list) else [merged]:
        if not isinstance(defaults, dict):
            raise _problem(node, "`<<` takes a mapping, or a list of mappings")
        values |= {key: value for key, value in defaults.items() if key not in values}
    return values


def _problem(node: yaml.Node, text: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=node.start_mark)


class _Dumper(yaml.SafeDumper):
    """Quotes all text that could be read as something else, and leaves an `Unquoted` as it was typed."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        if isinstance(text, Unquoted):
            return self.represent_scalar(self.resolve(yaml.ScalarNode, text, (True, False)), str(text))
        # PyYAML writes U+0085 as a line break, and reads that back as a space.
        style = '"' if "\x85" in text else None if type(read_word(text)) is str else "'"
        return self.represent_scalar(f"{_TAG}str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(Unquoted, _Dumper.represent_text)
