"""JSON Lines and JSON arrays, told apart by their content and read a row at a time."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, Self

from dstrain.data.formats.file import DataFile
from dstrain.data.formats.record import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    BadRow,
    Block,
    Record,
    as_blocks,
    is_too_deep,
)
from dstrain.errors import UserError

_WRAPPER = re.compile(r'\s*\{\s*"(?:data|rows|examples|items|records)"\s*:\s*(?=\[\s*\{)')
_SPREAD_OVER_LINES = re.compile(r'\s*(?:\[|\{(?:.*[,{])?[ \t]*\n\s*"|\{.*\[[ \t]*\n[ \t]+\{)')
_SPACE = re.compile(r"\s*")
_NOTES = ("```", "//", "#")
"""How a Markdown code fence or a comment begins. Between rows, such a line is passed over."""
_OPENING_NOTES = re.compile(rf"(?:\s*(?:{'|'.join(_NOTES)}).*)*+")


class Number(float):
    """A JSON number that remembers how it was typed, so that an answer of 1.50 does not become 1.5."""

    typed: str

    def __new__(cls, typed: str | float) -> Self:
        number = super().__new__(cls, typed)
        number.typed = str(typed)
        return number

    def __str__(self) -> str:
        return self.typed


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                return Repeated(key)
            seen.add(key)
    return members


class Repeated(dict[str, Any]):
    """A marker for a JSON object with a repeated key, whose last value `json` would silently keep."""

    def __init__(self, key: str) -> None:
        self.key = key


DECODER = json.JSONDecoder(
    parse_float=Number,
    parse_constant=lambda word: None if word == "NaN" else word,  # table libraries write NaN for null
    object_pairs_hook=_object,
    strict=False,
)


def read_json(file: DataFile) -> Iterator[Block]:
    """Yield the rows of JSON Lines, a JSON array, concatenated objects, or a `{"data": [...]}` wrapper."""
    head = file.head()
    start = notes.end() if (notes := _OPENING_NOTES.match(head)) else 0
    wrapper = _WRAPPER.match(head, start) if "\n{" not in head[start:].lstrip() else None
    if not wrapper and not _SPREAD_OVER_LINES.match(head, start):
        for number, chunk in file.chunks():
            yield Block(len(chunk), partial(_read_lines, file, number, chunk))
        return
    with file.text() as text:
        document = Document(file, text)
        yield from as_blocks(document.wrapped_rows(wrapper.end()) if wrapper else document.rows())


def _read_lines(file: DataFile, first: int, chunk: str) -> Iterator[Record]:
    name = str(file.path)
    for number, line in enumerate(chunk.split("\n"), first):
        if line.strip() and not line.lstrip().startswith(_NOTES):
            yield Record(f"{name}, line {number}", _parse_line(file, line))


def _parse_line(file: DataFile, line: str) -> dict[str, Any] | BadRow:
    try:
        file.check(line)
        return _as_row(DECODER.decode(line.rstrip()), line)
    except BadRow as problem:
        return problem
    except (ValueError, RecursionError) as error:
        return BadRow(_explain(error, line))


def _as_row(value: Any, text: str) -> dict[str, Any]:
    if isinstance(value, Repeated):
        raise BadRow(f"the row has the key '{value.key}' twice.")
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise BadRow('a row must be a JSON object, such as {"prompt": "...", "response": "..."}.')
    if text.count("{") + text.count("[") > MAX_NESTING and is_too_deep(value):
        raise BadRow(TOO_DEEP)
    return value


def _explain(error: Exception, text: str) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return TOO_DEEP if isinstance(error, RecursionError) else "a number has too many digits."
    found = text[error.pos : error.pos + 20].strip()
    if found.startswith(("//", "/*", "#")):
        return "a comment must stand between rows, on a line that begins with // or #. Take this one out."
    if re.fullmatch(r"(?s).*,\s*", text[: error.pos][-200:]) and found.startswith(("}", "]")):
        return "JSON allows no comma after the last item. Take it out."
    where = f"at {found!r}" if found else "where the text ends"
    return f"not valid JSON: {error.msg.removesuffix(' at').lower()} {where}."


class Document:
    """A streaming parser of arrays of objects, or of concatenated objects, however they are indented."""

    def __init__(self, file: DataFile, text: IO[str]) -> None:
        self._file, self._text = file, text
        self._buffer, self._at, self._line = "", 0, 1

    def rows(self) -> Iterator[Record]:
        while first := self._peek():
            if first == "[":
                yield from self._array()
            else:
                yield self._record()

    def wrapped_rows(self, start: int) -> Iterator[Record]:
        """Yield the rows of `{"data": [...]}`, whose array begins at character `start`."""
        self._read_more()
        self._advance(start)
        yield from self._array()
        if self._peek() == "}":
            self._advance(self._at + 1)
            if not self._peek():
                return
        raise self._error("the array of rows must be all that the outer object holds.")

    def members(self) -> Iterator[str]:
        """Yield the keys of the object that is the whole file. Take each one's `value` or `elements` next."""
        self._expect("{")
        while self._peek() == '"':
            key, _ = self.value()
            self._expect(":")
            yield key
            if self._peek() != "}":
                self._expect(",")
        self._expect("}")
        if self._peek():
            raise self._error("not valid JSON: this follows the end of the object.")

    def value(self) -> tuple[Any, str]:
        """Take the next value, and return it and its text."""
        self._peek()
        value, end = self._decode()
        if end == len(self._buffer) and isinstance(value, int | float) and self._read_more():
            return self.value()  # the number may go on
        text = self._buffer[self._at : end]
        self._advance(end)
        return value, text

    def elements(self) -> Iterator[tuple[Any, str]]:
        """Yield the `value` of each item of the next array, or of the next value if it is no array."""
        if self._peek() == "[":
            yield from (self.value() for _ in self._positions())
        elif (only := self.value())[0] is not None:
            yield only

    def _expect(self, character: str) -> None:
        if not (found := self._peek()):
            raise self._error("the file ends before its object does. It may have been cut short.")
        if found != character:
            raise self._error(f"not valid JSON: {character!r} is missing before this.")
        self._advance(self._at + 1)

    def _array(self) -> Iterator[Record]:
        return (self._record() for _ in self._positions())

    def _positions(self) -> Iterator[None]:
        """Go through the array that is next, and pause before each item, for the caller to take it."""
        self._advance(self._at + 1)
        while (following := self._peek()) not in ("]", ""):
            yield
            if (following := self._peek()) == ",":
                self._advance(self._at + 1)
            elif following not in ("]", ""):
                raise self._error("not valid JSON: a comma is missing before this.")
        if not following:
            raise self._error("the file ends before its array does. It may have been cut short.")
        self._advance(self._at + 1)

    def _record(self) -> Record:
        origin = f"{self._file.path}, line {self._line}"
        value, text = self.value()
        try:
            self._file.check(text)
            return Record(origin, _as_row(value, text))
        except BadRow as problem:
            return Record(origin, problem)

    def _decode(self) -> tuple[Any, int]:
        """Return the next value and its end. A syntax error is fatal: the next row's start is unknown."""
        while True:
            try:
                return DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if unfinished and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise self._error(TOO_LONG) from None
                if not (unfinished and self._read_more()):
                    self._advance(error.pos)
                    raise self._error(_explain(error, self._buffer)) from None
            except (ValueError, RecursionError) as error:
                raise self._error(_explain(error, self._buffer)) from None

    def _peek(self) -> str:
        """Skip whitespace and notes, and return the next character, or "" at the end of the file."""
        while True:
            if space := _SPACE.match(self._buffer, self._at):
                self._advance(space.end())
            if len(self._buffer) - self._at < len("```") and self._read_more():
                continue
            if not self._buffer.startswith(_NOTES, self._at):
                return self._buffer[self._at : self._at + 1]
            self._skip_line()

    def _skip_line(self) -> None:
        while (end := self._buffer.find("\n", self._at)) < 0:
            if len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                raise self._error(TOO_LONG)
            if not self._read_more():
                end = len(self._buffer)
                break
        self._advance(end)

    def _advance(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if more := self._text.read(max(1 << 18, len(self._buffer) - self._at)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _error(self, cause: str) -> UserError:
        return UserError(f"{self._file.path}, line {self._line}: {cause}")
