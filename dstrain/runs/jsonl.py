"""Append to, read and truncate a run's JSON Lines logs, whose lines are in the order of their `step`.

A line that is damaged or cut short is passed over. Logs grow long, so their end is read without the rest.
"""

import itertools
import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic_core import from_json

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
"""One line of `metrics.jsonl`: `step`, and that step's values by name."""

_BLOCK_BYTES = 1 << 16


class JsonlWriter:
    """An appender to a JSON Lines file that buffers lines while writes fail, as on a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size if path.exists() else 0
        self._unwritten: list[bytes] = []
        self._is_failing = False

    def append(self, record: dict[str, Any]) -> None:
        """Write a line, with NaN and infinite values as null. If that fails, warn once and retry later."""
        finite = {key: None if _is_not_finite(value) else value for key, value in record.items()}
        self._unwritten.append(json.dumps(finite, ensure_ascii=False).encode() + b"\n")
        try:
            self._flush()
        except OSError as error:
            if not self._is_failing:
                log.warning(f"Cannot write {self._path} for now: {error.strerror}.")
        self._is_failing = bool(self._unwritten)

    def amend(self, record: dict[str, Any]) -> None:
        """Add the record's values to the last line if that has the same step, and otherwise append it."""
        if self._unwritten:
            if (last := from_json(self._unwritten[-1]))["step"] == record["step"]:
                record = last | record
                self._unwritten.pop()
        else:
            last, place = next(_records_backwards(self._path), ({}, range(0)))
            if last.get("step") == record["step"]:
                record, self._size = last | record, place.start
        self.append(record)

    def _flush(self) -> None:
        """Write the buffered lines in one call, over whatever a failed write left."""
        with os.fdopen(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(min(self._size, file.seek(0, os.SEEK_END)))
            file.write(b"".join(self._unwritten))
            size = file.truncate()
        self._size, self._unwritten = size, []


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def records(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the record of each intact line, one at a time. A missing file has no lines."""
    if path.exists():
        with path.open("rb") as lines:
            yield from filter(None, map(_parse, lines))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Read all of `records` into a list."""
    return list(records(path))


def last_record(path: Path) -> dict[str, Any]:
    """Return the record of the last intact line, or an empty dict."""
    return next((record for record, _ in _records_backwards(path)), {})


def records_after(path: Path, step: int) -> list[dict[str, Any]]:
    """Return the records of the steps after `step`, the latest first."""
    latest_first = (record for record, _ in _records_backwards(path))
    return list(itertools.takewhile(lambda record: record["step"] > step, latest_first))


def truncate_after(path: Path, step: int) -> None:
    """Drop the lines whose `step` is later than `step`. For step 0, drop every line."""
    # Two lines must agree, since damage may have changed a digit of one's step.
    pairs = itertools.pairwise(itertools.chain(_records_backwards(path), [({"step": 0}, range(0))]))
    ends = (place.stop for (one, place), (before, _) in pairs if max(one["step"], before["step"]) <= step)
    if path.exists():
        os.truncate(path, next(ends, 0) if step else 0)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = from_json(line)
    except ValueError:
        return None
    is_whole = line.endswith(b"\n") and isinstance(record, dict) and isinstance(record.get("step"), int)
    return record if is_whole else None


def _records_backwards(path: Path) -> Iterator[tuple[dict[str, Any], range]]:
    """Yield the record of each intact line, from the last, with the range of the line's bytes."""
    if not path.exists():
        return
    with path.open("rb") as file:
        start, text = file.seek(0, os.SEEK_END), b""
        while start:
            count = min(start, max(_BLOCK_BYTES, len(text)))
            start = file.seek(start - count)
            text = file.read(count) + text
            stop = len(text)
            # The block's first line may begin in the block before.
            while stop and ((first := text.rfind(b"\n", 0, stop - 1) + 1) or not start):
                if record := _parse(text[first:stop]):
                    yield record, range(start + first, start + stop)
                stop = first
            text = text[:stop]
