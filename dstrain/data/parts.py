"""One interface to the parts that a source is read from: its local files, or its split on the Hub."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from dstrain.config.data import Source
from dstrain.data.formats.detect import read_file
from dstrain.data.formats.file import DataFile
from dstrain.data.formats.lines import read_aligned
from dstrain.data.formats.record import Block
from dstrain.data.locate import Purpose, choose_split, existing_file, find_files
from dstrain.data.rows.interpreter import Interpreter
from dstrain.errors import UserError, first_line

_HUB_BATCH_ROWS = 8192
"""A batch is a view of a mapped file, so it costs the same whatever its size."""


class Part(Protocol):
    """A piece of a source that is read in one pass: a file, a pair of aligned files, or a Hub split."""

    name: str
    files: list[Path]
    """Every file that the rows are read from. The token cache's key covers their content."""

    @property
    def share_read(self) -> float:
        """The progress of the current pass, from 0 to 1."""

    def blocks(self, interpreter: Interpreter) -> Iterator[Block]:
        """Yield the rows in blocks. Neither a block's size nor its rows depend on earlier rows' meaning."""


def find_parts(source: Source, purpose: Purpose) -> list[Part]:
    """Return the parts of a source, in reading order. A Hub data set is downloaded if it is not cached."""
    if source.on_hub:
        return [HubSplit(source, purpose)]
    if source.responses:
        return [LocalPart([existing_file(source.path), existing_file(source.responses)], source)]
    return [LocalPart([path], source) for path in find_files(source, purpose)]


class LocalPart:
    """A file, or a pair of line-aligned files."""

    def __init__(self, files: list[Path], source: Source) -> None:
        self.name = files[0].name
        self.files = files
        self._source = source
        self._file: DataFile | None = None

    @property
    def share_read(self) -> float:
        return self._file.share_read if self._file else 0

    def blocks(self, interpreter: Interpreter) -> Iterator[Block]:
        source = self._source
        files = [DataFile(path, source.encoding, bool(source.skip_bad_rows)) for path in self.files]
        self._file = files[0]
        if source.responses:
            return read_aligned(*files)
        return read_file(self._file, source, interpreter.is_known, not interpreter.need_response)


class HubSplit:
    """One split of a data set on the Hub. `datasets` keeps it on disk, and finds it there when offline."""

    def __init__(self, source: Source, purpose: Purpose) -> None:
        split = source.split
        if not split or re.fullmatch(r"\w+", split):  # anything else is a slice, such as train[:10%]
            split = choose_split(source, list(_load_dataset(source, None)), purpose)
        self._dataset = _load_dataset(source, split)
        self.name = f"{source.path} ({split})"
        self.files = [Path(entry["filename"]) for entry in self._dataset.cache_files]
        self.share_read = 0.0

    def blocks(self, interpreter: Interpreter) -> Iterator[Block]:
        from dstrain.data.formats.arrow import read_batches

        return read_batches(self.name, self._dataset.with_format("arrow").iter(_HUB_BATCH_ROWS))


def _load_dataset(source: Source, split: str | None) -> Any:
    import datasets  # slow to import

    try:
        return datasets.load_dataset(source.path, source.subset, split=split, revision=source.revision)
    except Exception as error:  # it has no common base for a missing name, a bad split and a lost network
        raise UserError(
            f"{source.path} is not a local file or folder, and cannot be loaded from the Hub: "
            f"{first_line(error).rstrip('.')}. Check its name, subset, split and revision. "
            "For a machine without a network, first run `dstrain prepare` on one that has."
        ) from None
