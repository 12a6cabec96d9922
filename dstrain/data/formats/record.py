"""`Record`, which every format's parser yields, and the limits on a row's length and nesting."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dstrain.data.example import TaskCard
from dstrain.errors import UserError

BLOCK_SIZE = 1 << 17
MAX_ROW_CHARACTERS = 10_000_000
MAX_NESTING = 64

TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters, which is the limit."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep, which is the limit."

T = TypeVar("T")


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


class Block(NamedTuple):
    """Consecutive rows that are not parsed yet, so that a reader who wants later ones can skip them cheaply.

    The same file and settings always give the same blocks, which hold about `BLOCK_SIZE` characters each.
    """

    size: int
    """About how many characters the rows have."""
    records: Callable[[], Iterable[Record]]
    """Parses the rows. Call it before the next block is taken."""


def as_blocks(records: Iterable[Record]) -> Iterator[Block]:
    """Group rows that are parsed already, for a format in which a row's end is found only by parsing it."""
    return grouped(((size_of(record.row), record) for record in records), list)


def grouped(pieces: Iterable[tuple[int, T]], parse: Callable[[list[T]], Iterable[Record]]) -> Iterator[Block]:
    """Gather pieces of a file, each given with its size, into blocks. `parse` turns some into their rows."""
    group, total = [], 0
    try:
        for size, piece in pieces:
            group.append(piece)
            total += size
            if total >= BLOCK_SIZE:
                yield Block(total, partial(parse, group))
                group, total = [], 0
    except UserError:
        if group:
            yield Block(total, partial(parse, group))  # an earlier bad row is reported first
        raise
    if group:
        yield Block(total, partial(parse, group))


def size_of(value: Any) -> int:
    """Return about how many characters a value has: those of its texts, and one for anything else.

    Example:
        >>> size_of({"prompt": "Hi", "references": ["Hello", 7]})
        10
    """
    size, values = 0, [value]
    for item in values:
        if isinstance(item, str):
            size += len(item) or 1
        else:
            size += 1
            if isinstance(item, dict):
                values += item.values()
            elif isinstance(item, list):
                values += item
    return size


def is_too_deep(value: Any) -> bool:
    """Return whether a dict or a list is nested more than `MAX_NESTING` levels deep."""
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True
