"""Keep the answers of an unfinished `generate` or `evaluate`, so that the same command goes on from them.

Each answer is stored under a hash of all that made it, so one from other weights, options or rows is never
found. Each batch is a file, named by its checksum. Ranks read and write on their own, and need not agree.
"""

import json
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import xxhash

from dstrain.data.cache.store import cache_folder
from dstrain.evaluation.answers import Answer
from dstrain.storage import atomic

log = logging.getLogger(__name__)

_DAYS_IN_CACHE = 30


def digest(*values: Any) -> str:
    """Hash values by their `repr`."""
    return xxhash.xxh3_128_hexdigest(ascii(values).encode())


class SavedAnswers:
    """A folder of answers by key. A failure to read or write it costs only the time to answer again."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._has_warned = folder, False

    @classmethod
    def beside(cls, output: Path) -> Self:
        """Return the answers that are on their way to the file `output`."""
        return cls(output.parent / f".{output.name}.progress")

    @classmethod
    def in_cache(cls, *command: Any) -> Self:
        """Return the answers of a command that writes no file, and delete those that nobody came back for."""
        root = cache_folder(None) / "answers"
        for folder in root.glob("*"):
            with suppress(OSError):
                if time.time() - folder.stat().st_mtime > _DAYS_IN_CACHE * 86_400:
                    atomic.remove(folder)
        return cls(root / digest(*command))

    def exist(self) -> bool:
        return any(self.folder.glob("[!.]*.json"))

    def get(self, key: str) -> Answer | None:
        return Answer.model_validate(self._stored[key]) if key in self._stored else None

    def add(self, answers: Mapping[str, Answer]) -> None:
        self._write({key: answer.model_dump(exclude_defaults=True) for key, answer in answers.items()})

    def get_scores(self, key: str) -> dict[str, Any] | None:
        return self._stored.get(key)

    def add_scores(self, key: str, scores: dict[str, Any]) -> None:
        """Keep the scores of a finished part of the work, so that its model need not be loaded again."""
        self._write({key: scores})

    def clear(self) -> None:
        with suppress(OSError):
            atomic.remove(self.folder)

    def _write(self, values: Mapping[str, Any]) -> None:
        text = json.dumps(values)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            atomic.write_text(self.folder / f"{xxhash.xxh3_128_hexdigest(text.encode())}.json", text)
        except OSError as error:
            if not self._has_warned:
                log.warning(f"Cannot write to {self.folder} ({error.strerror}), so a kill would lose work.")
            self._has_warned = True

    @cached_property
    def _stored(self) -> dict[str, Any]:
        stored = {}
        for file in self.folder.glob("[!.]*.json"):
            with suppress(OSError):
                if xxhash.xxh3_128_hexdigest(content := file.read_bytes()) == file.stem:
                    stored.update(json.loads(content))
        return stored
