"""Read a file's bytes and text, whatever its compression, encoding and line ends."""

import codecs
import io
import json
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import IO, Any

from xopen import xopen

from dstrain.config.data import COMPRESSED_SUFFIXES, setting
from dstrain.data.formats.archive import AnyPath, check_member, stored_size
from dstrain.data.formats.expansion import check_expansion
from dstrain.data.formats.record import BLOCK_SIZE, MAX_ROW_CHARACTERS, TOO_LONG, BadRow
from dstrain.errors import UserError, explaining_os_error, first_line

# No decoder gives a lone surrogate, so one can stand for bytes that do not decode until their row is known.
UNDECODABLE = "\udfff"
codecs.register_error("dstrain.mark", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


def data_suffix(path: PurePath | zipfile.Path) -> str:
    """Return the extension that names the format, in lower case and ignoring compression.

    Example:
        >>> data_suffix(Path("Train.CSV.gz"))
        '.csv'
    """
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


@contextmanager
def _explaining(path: AnyPath) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # each decompressor has errors of its own, with no common base
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Copy it again.") from None


class _Reader(io.RawIOBase):
    """A stream whose failures raise `UserError`. It has no name, so xopen goes by content alone."""

    def __init__(self, path: AnyPath, stream: Any) -> None:
        self._path, self._stream = path, stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with _explaining(self._path):
            return self._stream.readinto(buffer)


class DataFile:
    """A data file that is decompressed and decoded as it is read. It can be read any number of times.

    `magic` holds the first bytes after decompression. Bytes that do not decode become `UNDECODABLE`, so that
    `check` can refuse just the row that holds them.
    """

    def __init__(self, path: AnyPath, encoding: str | None = None, skips_bad_rows: bool = False) -> None:
        self.path = path
        self._skips_bad_rows = skips_bad_rows
        self._is_packed = False
        with self.binary() as stream:
            self.magic = stream.read(64)
        # A byte-order mark, or the NULs of UTF-16, outrank a setting that may be meant for other files.
        detected = json.detect_encoding(self.magic)
        self.encoding = encoding if encoding and detected == "utf-8" else detected

    @property
    def stored_size(self) -> int:
        """The number of bytes before decompression."""
        return stored_size(self.path)

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes. A damaged or unreadable file raises `UserError`."""
        if isinstance(self.path, zipfile.Path):
            check_member(self.path)
        with ExitStack() as stack:
            with _explaining(self.path):
                packed = stack.enter_context(self.path.open("rb"))
                stored = io.BufferedReader(_Reader(self.path, packed))
                # pzstd begins with a skippable frame, which xopen does not know for Zstandard.
                is_framed = stored.peek(4)[:4] == b"P*M\x18"
                # Threads and subprocesses would not survive the fork of a worker.
                stream = stack.enter_context(
                    xopen(stored, "rb", threads=0, format="zst" if is_framed else None)
                )
            self._is_packed = stream is not stored or isinstance(self.path, zipfile.Path)
            yield stored if stream is stored else io.BufferedReader(_Reader(self.path, stream))

    @contextmanager
    def seekable(self) -> Iterator[IO[bytes]]:
        """Open the decompressed bytes for random access, by way of a temporary file if they are packed."""
        if not self._is_packed:
            with _explaining(self.path):
                stored = self.path.open("rb")
            with stored:
                yield stored
            return
        with ExitStack() as stack:
            failure = f"{self.path} cannot be unpacked into the temporary folder (TMPDIR)"
            with explaining_os_error(failure, UserError), self.binary() as stream:
                copy = stack.enter_context(tempfile.TemporaryFile())
                while piece := stream.read(1 << 20):
                    copy.write(piece)
                    check_expansion(str(self.path), copy.tell(), self.stored_size, "Unpack it.")
                copy.seek(0)
            yield copy

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Open the decoded text. `newline` is as for `open`: by default all line ends become line feeds."""
        with self.binary() as raw, io.TextIOWrapper(raw, self.encoding, "dstrain.mark", newline) as text:
            try:
                yield text
            except UnicodeError:
                raise UserError(f"{self.path}: {self._wrong_encoding()}") from None

    def head(self, newline: str | None = None) -> str:
        """Return the first 65,536 characters, without a byte-order mark."""
        with self.text(newline) as text:
            return text.read(1 << 16).lstrip("\ufeff")

    def chunks(self, newline: str | None = None, size: int = BLOCK_SIZE) -> Iterator[tuple[int, str]]:
        """Yield the text in runs of whole lines, of about `size` characters, with each first line's number.

        An over-long line is cut just past what `check` allows, and ends its chunk.
        """
        number = 1
        with self.text(newline) as text:
            while chunk := text.read(size):
                end = "" if chunk.endswith("\n") else text.readline(MAX_ROW_CHARACTERS + 2)
                chunk = (chunk + end).removeprefix("\ufeff")
                if "\ufeff" in chunk:  # files that were joined keep their byte-order marks
                    chunk = chunk.replace("\n\ufeff", "\n")
                yield number, chunk
                number += chunk.count("\n")
                if len(end) > MAX_ROW_CHARACTERS and not end.endswith("\n"):
                    self._skip_line(text, number)
                    number += 1

    def _skip_line(self, text: IO[str], number: int) -> None:
        # In a compressed file the line's end may be hours away, so look for it only to go on from there.
        if not self._skips_bad_rows:
            raise UserError(
                f"{self.path}, line {number}: {TOO_LONG} "
                f"To skip bad rows, set {setting('skip_bad_rows', 'true')}."
            )
        while (rest := text.readline(1 << 20)) and not rest.endswith("\n"):
            pass

    def lines(self) -> Iterator[str]:
        """Return an iterator over the lines of `chunks`, each with its line feed."""
        return chain.from_iterable(io.StringIO(chunk) for _, chunk in self.chunks())

    def check(self, row_text: str) -> None:
        """Raise `BadRow` if a row's text is too long, or holds bytes that did not decode."""
        if len(row_text) - row_text.endswith("\n") > MAX_ROW_CHARACTERS:
            raise BadRow(TOO_LONG)
        if UNDECODABLE in row_text:
            raise BadRow(self._wrong_encoding())

    def _wrong_encoding(self) -> str:
        return (
            f"the text is not valid {self.encoding.upper().removesuffix('-SIG')}, and its encoding cannot be "
            f"told. Save the file as UTF-8, or name its encoding, such as {setting('encoding', 'cp1252')}."
        )
