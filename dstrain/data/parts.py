"""One interface to the parts that a source is read from: its local files, or its split on the Hub."""

import re
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any, Protocol

from xxhash import xxh3_64_hexdigest

from dstrain.config.data import WORKBOOK_SUFFIXES, Source
from dstrain.data.formats.archive import AnyPath, is_zip, open_zip
from dstrain.data.formats.detect import read_file
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.lines import read_aligned
from dstrain.data.formats.record import Block
from dstrain.data.locate import Purpose, choose_split, find_files, single_file
from dstrain.data.rows.interpreter import Interpreter
from dstrain.errors import UserError, first_line

_HUB_BATCH_ROWS = 8192
"""A batch is a view of a mapped file, so it costs the same whatever its size."""


class Part(Protocol):
    """A piece of a source that is read in one pass: a file, aligned files, a zip archive or a Hub split."""

    name: str
    files: list[Path]
    """Every file that the rows are read from. The token cache's key covers their content."""

    def blocks(self, interpreter: Interpreter) -> Iterator[Block]:
        """Yield the rows in blocks. Neither a block's size nor its rows depend on earlier rows' meaning."""


def find_parts(source: Source, purpose: Purpose) -> list[Part]:
    """Return the parts of a source, in reading order. A Hub data set is downloaded if it is not cached."""
    if source.on_hub:
        return [HubSplit(source, purpose)]
    if source.responses:
        return [LocalPart([single_file(source.path), single_file(source.responses)], source)]
    groups = groupby(find_files(source, purpose), lambda path: _address(path)[0])
    return [LocalPart(list(paths), source) for _, paths in groups]


def dropped_files(part_names: Iterable[str]) -> list[str]:
    """Say, for a run that release 0.1 began, which of the parts it would have left out of a folder."""
    dropped = [
        name
        for name in part_names
        if re.search(r"(?i)\.zstd?$|\.zip \(", name) or data_suffix(Path(name)) in WORKBOOK_SUFFIXES
    ]
    fault = "a folder's Zstandard files, zip archives and workbooks were left out, such as"
    return [f"{fault} {name}" for name in dropped[:1]]


def _address(path: AnyPath) -> tuple[Path, str]:
    """Return the file on disk that holds `path`, and the member's name if that is an archive."""
    return (path, "") if isinstance(path, Path) else (Path(str(path.root.filename)), path.at)


class LocalPart:
    """A file, a pair of line-aligned files, or the chosen members of a zip archive."""

    def __init__(self, paths: list[AnyPath], source: Source) -> None:
        self._addresses = list(map(_address, paths))
        self._source = source
        stored = [file for file, _ in self._addresses]
        self.files = stored if source.responses else stored[:1]
        self.name = stored[0].name
        if members := [member for _, member in self._addresses if member]:
            # The token cache tells the splits of one archive apart by this name.
            digest = xxh3_64_hexdigest(ascii(members).encode())[:8]
            self.name += f" ({members[0]})" if len(members) == 1 else f" ({len(members)} files, {digest})"

    def blocks(self, interpreter: Interpreter) -> Iterator[Block]:
        source = self._source
        with ExitStack() as stack:
            archives = {file: stack.enter_context(open_zip(file)) for file in set(self.files) if is_zip(file)}
            paths = [zipfile.Path(archives[file], at) if at else file for file, at in self._addresses]
            files = (DataFile(path, source.encoding, bool(source.skip_bad_rows)) for path in paths)
            for file in files:
                if source.responses:
                    yield from read_aligned(file, next(files))
                else:
                    yield from read_file(
                        file, source, interpreter.is_known, not interpreter.need_response, interpreter.warn
                    )


class HubSplit:
    """One split of a data set on the Hub. `datasets` keeps it on disk, and finds it there when offline."""

    def __init__(self, source: Source, purpose: Purpose) -> None:
        split = source.split
        if not split or re.fullmatch(r"\w+", split):  # anything else is a slice, such as train[:10%]
            split = choose_split(source, list(_load_dataset(source, None)), purpose)
        self._dataset = _load_dataset(source, split)
        self.name = f"{source.path} ({split})"
        self.files = [Path(entry["filename"]) for entry in self._dataset.cache_files]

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
