"""Convert a row in memory to JSON's types, as if it had been saved to a file and read back."""

import datetime
import math
import sys
from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np

from dstrain.data.formats.record import MAX_NESTING, TOO_DEEP, BadRow
from dstrain.data.message import Message

_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, Decimal, Fraction, PurePath, UUID)
"""Written as `str` gives them, which is also how a Parquet file's dates and decimals are read."""


def is_instance(value: Any, module: str, *names: str) -> bool:
    """Return whether `value` is of one of a library's classes, without importing that library.

    Example:
        >>> is_instance(Decimal(1), "decimal", "Decimal"), is_instance([], "pandas", "DataFrame")
        (True, False)
    """
    library = sys.modules.get(module)
    return isinstance(value, tuple(getattr(library, name) for name in names if hasattr(library, name)))


def plain_row(row: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy of a row in JSON's types. A value that has no such form raises `BadRow`.

    Example:
        >>> plain_row({0: np.float32(0.1), "choices": ("a", "b"), "input": math.nan})
        {'0': 0.1, 'choices': ['a', 'b'], 'input': None}
    """
    return _object(row, None, 1)


def check_names(names: list[str]) -> None:
    """Raise `BadRow` if two columns or keys have the same name, since one would hide the other."""
    if len(set(names)) < len(names):
        raise BadRow(f"the name '{Counter(names).most_common(1)[0][0]}' is used twice. Rename one.")


def _object(value: Mapping[Any, Any], column: str | None, depth: int) -> dict[str, Any]:
    members = {str(key): _plain(item, column or str(key), depth) for key, item in value.items()}
    if len(members) < len(value):
        check_names(list(map(str, value)))
    return members


def _plain(value: Any, column: str, depth: int) -> Any:
    if value is None or type(value) in (str, int, bool):
        return value
    if depth > MAX_NESTING:  # or it contains itself
        raise BadRow(TOO_DEEP)
    match value:
        case Enum():
            return _plain(value.value, column, depth)
        case str():
            return str.__str__(value)
        case np.datetime64() | np.timedelta64():
            unit = f"{value.dtype.kind}8[us]"  # Python's dates hold nothing finer
            return _plain((value.astype(unit) if "ns" in value.dtype.name else value).item(), column, depth)
        case bool() | np.bool_():
            return bool(value)
        case int() | np.integer():
            return int(value)
        case float() | np.floating():
            # By way of its digits, so that a float32's 0.1 does not become 0.10000000149.
            return None if math.isnan(value) else float(str(value))
        case Mapping():
            return _object(value, column, depth + 1)
        case Message():  # as a pair, it would be read as a question and its answer
            turn = {"tool_call_id" if key == "call_id" else key: item for key, item in value.details.items()}
            return _object(value._asdict() | turn, column, depth + 1)
        case tuple() if hasattr(value, "_asdict"):
            return _object(value._asdict(), column, depth + 1)
        case np.ndarray() if not value.ndim:
            return _plain(value[()], column, depth + 1)
        case list() | tuple() | np.ndarray():
            return [_plain(item, column, depth + 1) for item in value]
        case bytes():
            try:
                return value.decode()
            except UnicodeDecodeError:
                raise BadRow(f"'{column}' holds bytes that are not text. Leave that column out.") from None
    return _from_library(value, column, depth)


def _from_library(value: Any, column: str, depth: int) -> Any:
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, _AS_TEXT) or is_instance(value, "pandas", "Period", "Interval"):
        return str(value)
    if is_instance(value, "torch", "Tensor"):
        return _plain(value.tolist(), column, depth)
    raise BadRow(
        f"'{column}' holds a value of the type {type(value).__name__}. Turn it into text, a number, a list "
        "or a dict, or leave that column out."
    )
