"""Append to, read and truncate a run's JSON Lines logs, tolerating a killed writer and a full disk."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Metrics = dict[str, Any]
"""One line of `metrics.jsonl`: `step`, and that step's values by name."""


class JsonlWriter:
    """An appender to a JSON Lines file that buffers lines while writes fail, as on a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size if path.exists() else 0
        self._unwritten = b""

    def append(self, record: dict[str, Any]) -> None:
        """Write a line, with NaN and infinite values as null. If that fails, warn once and retry later."""
        finite = {key: None if _is_not_finite(value) else value for key, value in record.items()}
        self._unwritten += json.dumps(finite, ensure_ascii=False).encode() + b"\n"
        try:
            self.flush()
        except OSError as error:
            if self._unwritten.count(b"\n") == 1:
                log.warning(f"Cannot write {self._path} for now: {error.strerror}.")

    def flush(self) -> None:
        """Write the buffered lines, over whatever a failed write left. Raises `OSError` if it cannot."""
        with self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Read a run's JSON Lines file, ignoring a last line that was cut short. A missing file has no lines."""
    return [record for record, _ in _records(path)] if path.exists() else []


def truncate_after(path: Path, step: int) -> None:
    """Drop the lines whose `step` is later than `step`. For step 0, drop every line."""
    size = sum(length for record, length in _records(path) if step and record["step"] <= step)
    with path.open("ab") as file:
        file.truncate(size)


def _records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Yield each complete line's record and length in bytes, up to the first line that is not JSON."""
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield record, len(line)
