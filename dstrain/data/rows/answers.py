"""Read a row's response, and its other right answers."""

from collections.abc import Callable
from typing import Any

from dstrain.config.data import Reading
from dstrain.data.rows.cells import ABSENT, as_text, as_texts


def as_references(value: Any, column: str) -> tuple[str, ...]:
    """Return the right answers that a cell lists."""
    return as_texts(value, column)


def read_response(
    value: Any, column: str, references: tuple[str, ...], reading: Reading, warn: Callable[[str], None]
) -> tuple[str | None, tuple[str, ...]]:
    """Return the response that a cell holds, or None, and all the answers if it lists several."""
    listed = as_references(value, column) if isinstance(value, list | dict) else ()
    if value is None or value is ABSENT or isinstance(value, list | dict):
        value = next(iter(listed or references), None)
    return None if value is None else as_text(value, column), listed
