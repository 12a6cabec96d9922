"""A run's JSON Lines files, which survive a kill and a full disk."""

import json
import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

log = logging.getLogger(__name__)

Metrics = dict[str, Any]


class JsonlWriter:
    """A JSON Lines file that holds lines back while the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = path.stat().st_size if path.exists() else 0
        self._unwritten = b""

    def append(self, record: dict[str, Any]) -> None:
        finite = {key: None if _is_not_finite(value) else value for key, value in record.items()}
        self._unwritten += json.dumps(finite, ensure_ascii=False).encode() + b"\n"
        try:
            self.flush()
        except OSError as error:
            if self._unwritten.count(b"\n") == 1:
                log.warning(f"Cannot write {self._path} for now: {error.strerror}.")

    def flush(self) -> None:
        with self._path.open("ab") as file:
            file.truncate(self._size)
            file.write(self._unwritten)
        self._size += len(self._unwritten)
        self._unwritten = b""


def _is_not_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """The lines of a run's JSON Lines file, without a last one that a kill cut short."""
    return [record for record, _ in _records(path)] if path.exists() else []


def truncate_after(path: Path, step: int) -> None:
    """Drop the lines of later steps. For step 0, drop them all."""
    size = sum(length for record, length in _records(path) if step and record["step"] <= step)
    with path.open("ab") as file:
        file.truncate(size)


def _records(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    with path.open("rb") as lines:
        for line in lines:
            try:
                record = json.loads(line)
            except ValueError:
                return
            if line.endswith(b"\n"):
                yield record, len(line)
