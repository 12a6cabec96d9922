"""Read a row's response, and its other right answers."""

import re
from collections.abc import Callable
from typing import Any

from dstrain.config.data import Reading, setting
from dstrain.data.formats.record import BadRow
from dstrain.data.rows.cells import ABSENT, as_text, as_texts, structured

_LIST_OF_TEXTS = re.compile(r"""(?s)\s*\[\s*['"‘“].*['"’”][\s,]*+\]\s*""")
_LONGEST_SUSPECT = 100_000
"""A longer response is not parsed merely to warn about it."""


def as_references(value: Any, column: str) -> tuple[str, ...]:
    """Return the right answers that a cell lists, without the blanks that pad a list.

    A list of nothing but blanks keeps one, so that its row is counted as one with an empty response.

    Example:
        >>> as_references("['Rome' '' 'Roma']", "answer")
        ('Rome', 'Roma')
    """
    texts = as_texts(value, column)
    return tuple(filter(str.strip, texts)) or texts[:1]


def read_response(
    value: Any, column: str, references: tuple[str, ...], reading: Reading, warn: Callable[[str], None]
) -> tuple[str | None, tuple[str, ...]]:
    """Return the response that a cell holds, or None, and all the answers if it lists several."""
    if isinstance(value, str) and reading.answer_lists is not False:
        value = _spelt_answers(value, column, bool(reading.answer_lists), warn)
    listed = as_references(value, column) if isinstance(value, list | dict) else ()
    if value is None or value is ABSENT or isinstance(value, list | dict):
        value = next(iter(listed or references), None)
    return None if value is None else as_text(value, column), listed


def _spelt_answers(text: str, column: str, is_wanted: bool, warn: Callable[[str], None]) -> Any:
    """Return the list of answers that a text spells if that is wanted, and else the text.

    Unasked it stays text, with a warning: a model may well be meant to write `["a", "b"]`.
    """
    value = structured(text) if is_wanted or len(text) <= _LONGEST_SUSPECT else text
    answers = value.get("text") if isinstance(value, dict) else value  # as SQuAD's are
    is_list = isinstance(answers, list) and not any(isinstance(item, dict | list) for item in answers)
    if not (is_list or (value is text and _LIST_OF_TEXTS.fullmatch(text))):
        return text
    if not is_wanted:
        warn(
            f"'{column}' holds lists, which are taken as text, brackets and all. If they list several right "
            f"answers, set {setting('answer_lists', 'true')}. If not, false ends this warning."
        )
        return text
    if not is_list:
        raise BadRow(f"""'{column}' looks like a list, but cannot be read as one. Write it as ["a", "b"].""")
    return answers
