"""Find a value in a row, and take it as text."""

import ast
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from dstrain.data.formats.json_rows import DECODER
from dstrain.data.formats.record import BadRow

ABSENT: Any = object()
"""What `lookup` returns for a missing column, as distinct from a null value."""
_FLAGS = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}
_OPENING = re.compile(r"\s*(?:[\[{]|array\(\[)")
_TOKEN = re.compile(
    r"""(?P<space>\s*+)(?:
        (?P<dtype>,\s*(?:dtype=[\w'<>|]+|shape=\([\d, ]*\)))
        | (?P<call>(?:array|list|np\.\w+)\()
        | (?P<value>[bu]?'(?:[^'\\\n]|\\.)*+' | [bu]?"(?:[^"\\\n]|\\.)*+" | [\w.+-]++)
        | (?P<mark>\S)
    )""",
    re.VERBOSE,
)


@lru_cache(maxsize=4096)
def normal(name: str) -> str:
    """Normalise a column's name, so that letter case, spaces, hyphens and underscores do not matter.

    Example:
        >>> normal(" Answer-Choices")
        'answer_choices'
    """
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def lookup(value: Any, path: str) -> Any:
    """Return what a row holds under a column name or a dotted path, or `ABSENT`.

    Example:
        >>> lookup({"Answers": {"text": ["Paris"]}}, "answers.text.0")
        'Paris'
        >>> lookup({"prompt": "Hi"}, "response") is ABSENT
        True
    """
    if (found := _member(value, path)) is not ABSENT:
        return found
    first, _, rest = path.partition(".")
    found = _member(value, first) if rest else ABSENT
    return found if found is ABSENT or found is None else lookup(structured(found), rest)


def first_of(value: Any, *names: str) -> Any:
    """Return what an object holds under the first of `names` that is neither missing nor null, or None."""
    found = (lookup(value, name) for name in names)
    return next((item for item in found if item is not None and item is not ABSENT), None)


def _member(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        if name in value:
            return value[name]
        return next((item for key, item in value.items() if normal(str(key)) == normal(name)), ABSENT)
    if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
        return value[int(name)]
    return ABSENT


def structured(value: Any) -> Any:
    """Parse a cell that spells a list or an object in JSON, Python or NumPy. Any other is returned as it is.

    Example:
        >>> structured("['yes', 'no']"), structured("[citation needed]")
        (['yes', 'no'], '[citation needed]')
        >>> structured("['yes' 'no']"), structured("{'text': array(['yes'], dtype=object)}")
        (['yes', 'no'], {'text': ['yes']})
    """
    if not isinstance(value, str) or not _OPENING.match(value):
        return value
    for parse in (DECODER.decode, _python_literal):
        try:
            return parse(value.strip())
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return value


def _python_literal(source: str) -> Any:
    """Parse Python's literals, and NumPy's: it prints ['a' 'b'], which Python would take for ['ab']."""
    pieces, follows_item = [], False
    for token in _TOKEN.finditer(source):
        kind = token.lastgroup or ""
        text = {"dtype": "", "call": "("}.get(kind, token[kind])
        if text in ("'", '"'):
            raise ValueError("a quote does not close")
        if follows_item and (kind == "value" or text in ("(", "[", "{")):
            if not token["space"]:
                raise ValueError("two items touch")
            pieces.append(",")
        pieces.append("None" if text == "nan" else text)
        follows_item = kind == "value" or text in (")", "]", "}")
    value = ast.literal_eval("".join(pieces))
    if not isinstance(value, list | dict):
        raise ValueError("neither a list nor an object")
    return value


def is_blank(value: Any) -> bool:
    """Return whether a cell is absent, null, an empty list or only whitespace."""
    return not value.strip() if isinstance(value, str) else value is None or value is ABSENT or value == []


def as_flag(value: Any) -> bool | None:
    """Return a cell that is true, false, 1 or 0, also as text, as a bool. Any other gives None."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def is_empty_row(row: Mapping[str, Any]) -> bool:
    """Return whether every cell of a row is blank."""
    return all(map(is_blank, row.values()))


def as_text(value: Any, column: str) -> str:
    """Return a cell as text: a string as it is, a number as it was typed, and "" for null.

    A list, an object or a lone surrogate raises a `BadRow` that names `column`.
    """
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError as error:
            half = ascii(value[error.start])
            raise BadRow(f"'{column}' holds {half}, half of a character. The text was cut badly.") from None
        return value
    if value is None or value is ABSENT:
        return ""
    if isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    kind, inner = ("an object", next(iter(value), "key")) if isinstance(value, dict) else ("a list", 0)
    raise BadRow(f"'{column}' is {kind}, not text. In `columns`, name a part of it as '{column}.{inner}'.")


def as_texts(value: Any, column: str) -> tuple[str, ...]:
    """Return a cell as a tuple of texts. A single text gives one, and a blank cell none."""
    value = structured(value)
    if isinstance(value, dict) and "text" in value:  # as ARC's choices and SQuAD's answers are
        value = value["text"]
    if is_blank(value):
        return ()
    items = value if isinstance(value, list) else [value]
    if ... in items:
        raise BadRow(
            f"'{column}' is a list that was shortened with '...' when it was saved. Save it as JSON."
        )
    return tuple(as_text(item, column) for item in items if item is not None)
