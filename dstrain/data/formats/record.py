"""`Record`, which every format's parser yields, and the limits on a row's length and nesting."""

from typing import Any, NamedTuple

from dstrain.data.example import TaskCard

MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64

TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep, which is the limit."


class BadRow(Exception):
    """An error that makes one row unusable. The rows after it can still be read."""


class Struct(dict[str, Any]):
    """A row or an object from Arrow, where a null may stand for a key that only other rows have."""

    binary: tuple[str, ...] = ()
    """The keys whose values were bytes that are not text, and are now null."""


class Record(NamedTuple):
    """One parsed row with its location. `row` is a `BadRow` if the row could not be parsed."""

    origin: str
    """The file and the place in it, for messages: `train.jsonl, line 7`."""
    row: dict[str, Any] | BadRow
    card: TaskCard | None = None
    """The task's definition and exemplars, for a row of Super-NaturalInstructions."""


def is_too_deep(value: Any) -> bool:
    """Return whether a dict or a list is nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
