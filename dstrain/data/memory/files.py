"""Write rows in memory to a JSON Lines file that is named by its content."""

import codecs
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import xxhash

from dstrain.config.arguments import shown
from dstrain.data.formats.record import BadRow
from dstrain.data.memory.tables import each_item
from dstrain.data.memory.values import plain_row
from dstrain.errors import DstrainError, UserError, explaining_os_error
from dstrain.storage import atomic

AsRow = Callable[[Any], Mapping[str, Any]]
"""Gives the row that an item stands for, or raises `BadRow`."""

_MARK = "-in-memory-"
_FILE = re.compile(rf"[\w.]+{_MARK}[0-9a-f]{{16}}\.jsonl")


def dict_row(item: Any) -> Mapping[str, Any]:
    """Return an item that is a dict. Any other raises `BadRow`."""
    if not isinstance(item, Mapping):
        raise BadRow(f'{shown(item)} is not a dict, such as {{"prompt": "...", "response": "..."}}.')
    return item


class RowFiles(ExitStack):
    """The files of one call's rows. An error from its block names the rows in memory, not their file.

    Args:
        folder: Where the files go. By default the system's folder for temporary files.
        keep: Whether the files outlive the block.
        writes: False only works out the files' names, for a rank that reads those of rank 0.
    """

    def __init__(self, folder: Path | None = None, *, keep: bool = False, writes: bool = True) -> None:
        super().__init__()
        self._parent = (folder or Path(gettempdir())).expanduser().absolute()
        self._keep, self._writes = keep, writes
        self.paths: list[Path] = []

    def add(self, rows: Any, name: str, as_row: AsRow = dict_row) -> str:
        """Write `rows`, a row at a time, and return the file's path. `name` is their argument or setting."""
        lines = _lines(each_item(rows, name), name, as_row)
        if (first := next(lines, None)) is None:
            raise UserError(f"{name} is empty: it has no rows.")
        # The mark outranks a `data.encoding` that is meant for the other sources.
        content = chain([codecs.BOM_UTF8, first], lines)
        if self._writes:
            with explaining_os_error(f"Cannot write the rows of {name} to {self._parent}", UserError):
                path = _write(content, self._folder(), name, durable=self._keep)
        else:
            path = self._parent / _file_name(name, content)
        self.paths.append(path)
        self.enter_context(_naming_rows(path, name))
        return str(path)

    def _folder(self) -> Path:
        self._parent.mkdir(parents=True, exist_ok=True)
        if self._keep:
            return self._parent
        # Unlike a TemporaryDirectory, a draft that a kill leaves behind is deleted by the next call.
        folder = self.enter_context(atomic.drafting(self._parent / "dstrain-rows"))
        folder.mkdir(mode=0o700)
        return folder


def without_temporary_folders(value: Any) -> Any:
    """Return settings in which files of rows in memory have only their names, which hold for every call."""
    if isinstance(value, dict):
        return {key: without_temporary_folders(item) for key, item in value.items()}
    name = value.rpartition("/")[2] if isinstance(value, str) else ""
    return name if _FILE.fullmatch(name) else value


def _lines(items: Iterable[Any], name: str, as_row: AsRow) -> Iterator[bytes]:
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for number, item in enumerate(items, 1):
        try:
            row = plain_row(as_row(item))
        except BadRow as problem:
            raise UserError(f"{name} in memory, row {number}: {problem}") from None
        # Half a character becomes JSON's escape for it, so that the reader judges it as in any file.
        yield f"{encode(row)}\n".encode(errors="backslashreplace")


def _file_name(name: str, content: Iterable[bytes], write: Callable[[bytes], object] = len) -> str:
    digest = xxhash.xxh3_64()
    for line in content:
        digest.update(line)
        write(line)
    return f"{name}{_MARK}{digest.hexdigest()}.jsonl"


def _write(content: Iterable[bytes], folder: Path, name: str, durable: bool) -> Path:
    with atomic.drafting(folder / name) as draft:
        with draft.open("wb") as file:
            path = folder / _file_name(name, content, file.write)
        if not durable:
            draft.rename(path)
        elif not _is_intact(path):  # an intact one stays, since a job may be reading it
            atomic.publish(draft, path)
    return path


def _is_intact(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.stem.endswith(hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())


@contextmanager
def _naming_rows(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except DstrainError as error:
        pattern = rf"(?:{re.escape(str(path.parent))}/)?{re.escape(path.name)}(, line )?"
        message = re.sub(pattern, lambda found: f"{name} in memory{', row ' * bool(found[1])}", str(error))
        error.args = (message,)
        raise
