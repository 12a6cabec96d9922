"""CSV and TSV as people and spreadsheets write them. Every cell is text, and stays as typed."""

import csv
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from dstrain.config.data import Reading, setting
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.header import LINES_SEARCHED, Header, check_names, choose_header, column_names
from dstrain.data.formats.record import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Block, Record, grouped
from dstrain.errors import UserError

_CODE_FENCE = "```"
_NEEDLESS_QUOTES = re.compile(r'(?:^|\t)"[^",;\t\n]+"(?=\t|$)')
_DOUBLED_QUOTES = re.compile(r'(?:^|\t)"[^"]*""(?!\t|$)|[^\t]"""(?=\t|$)')

_SplitRow = tuple[int, str, list[str] | csv.Error]
"""A row's first line number, its text, and its cells or the error in parsing them."""


def find_header(file: DataFile, reading: Reading, is_known: Callable[[str], bool]) -> Header | None:
    """Find a table's header and delimiter among its first lines. Returns None for an empty file."""
    usual = ",;\t|" if data_suffix(file.path) == ".csv" else "\t,;|"
    lines = [(number, line) for number, line in enumerate(file.head().split("\n"), 1) if line.strip()]
    candidates = [
        Header(_names(line, delimiter), delimiter, number, line)
        for number, line in lines[:LINES_SEARCHED]
        for delimiter in reading.delimiter or usual
    ]
    return choose_header(candidates, reading, is_known, partial(has_even_rows, file))


def has_even_rows(file: DataFile, header: Header) -> bool:
    """Return whether `header` has several cells, and nearly all the first lines below it have as many."""
    below = [line for line in file.head().split("\n")[header.lines_above_rows :] if line.strip()]
    widths = [len(_names(line, header.delimiter)) for line in below[:LINES_SEARCHED]]
    return len(header.names) > 1 and widths.count(len(header.names)) > 0.7 * len(widths)


def _names(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    return column_names(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)))


def read_table(file: DataFile, header: Header, reading: Reading) -> Iterator[Block]:
    """Yield the rows below `header`, skipping blank rows, repeated headers and Markdown code fences."""
    _check_header(file, header)
    quoted = reading.quoted
    if quoted is None:
        quoted = header.delimiter != "\t" or _tabs_are_quoted(file, header)
    name = str(file.path)

    def records(rows: list[_SplitRow]) -> Iterator[Record]:
        for number, text, cells in rows:
            origin = f"{name}, line {number}"
            if isinstance(cells, csv.Error):
                yield Record(origin, _misquoted(origin, text, cells))
            elif any(map(str.strip, cells)) and text.rstrip("\n") not in (header.text, _CODE_FENCE):
                yield Record(origin, _as_row(file, header, text, cells))

    return grouped(((len(row[1]), row) for row in _split(file, header, quoted)), records)


def _check_header(file: DataFile, header: Header) -> None:
    origin = f"{file.path}, line {header.lines_above_rows}"
    try:
        file.check(header.text)
    except BadRow as problem:
        raise UserError(f"{origin}: {problem}") from None
    check_names(header, origin)


def _split(file: DataFile, header: Header, quoted: bool) -> Iterator[_SplitRow]:
    taken: list[str] = []

    def feed() -> Iterator[str]:
        size = 0
        for line in islice(file.lines(), header.lines_above_rows, None):
            size = size + len(line) if taken else len(line)
            if taken and size > MAX_ROW_CHARACTERS:
                return
            taken.append(line)
            yield line

    reader = csv.reader(
        feed(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )
    number = header.lines_above_rows + 1
    while True:
        cells: list[str] | csv.Error
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = error
        yield number, "".join(taken), cells
        number += len(taken)
        taken.clear()


def _tabs_are_quoted(file: DataFile, header: Header) -> bool:
    """Return whether quotes in a tab-separated file are CSV syntax, and not part of the text.

    Spreadsheets quote the cells that need it, and scripts often quote none. The first row that shows which of
    them wrote the file decides.
    """
    if '"' in header.text:
        return True
    doubtful_line = None
    for number, text, cells in _split(file, header, quoted=True):
        if '"' in text:
            if (verdict := _shows_quoting(text.removesuffix("\n"), cells, len(header.names))) is not None:
                return verdict
            if "\n" in text.removesuffix("\n"):
                doubtful_line = doubtful_line or number
    if doubtful_line:
        raise UserError(
            f"{file.path}, line {doubtful_line}: this is either a quoted cell of several lines, or several "
            f"rows with quotes in their text. For the first, set {setting('quoted', 'true')}; else false."
        )
    return True


def _shows_quoting(text: str, cells: list[str] | csv.Error, width: int) -> bool | None:
    """Return True if only a spreadsheet would write this row, False if only a script would, else None."""
    if isinstance(cells, csv.Error) or len(cells) < width:
        return False
    if "\n" in text:
        rows = [line.split("\t") for line in text.split("\n")]
        return None if all(len(row) == width and row[0] for row in rows) else True
    if _DOUBLED_QUOTES.search(text) or any("\t" in cell for cell in cells):
        return True
    return False if _NEEDLESS_QUOTES.search(text) or any('"' in cell for cell in cells) else None


def _misquoted(origin: str, text: str, error: csv.Error) -> BadRow:
    cause = (
        "a cell opens with a quote that does not close at its end. Double the quotes within a quoted cell, "
        f"or, if quotes in this file are plain text, set {setting('quoted', 'false')}."
    )
    if "field limit" in str(error):
        cause = TOO_LONG
    if "\n" in text.rstrip("\n"):
        # Skipping is no option here: the quote may have swallowed any number of good rows.
        raise UserError(f"{origin}: {cause} (A row may have {MAX_ROW_CHARACTERS:,} characters.)")
    return BadRow(cause)


def _as_row(file: DataFile, header: Header, text: str, cells: list[str]) -> dict[str, Any] | BadRow:
    try:
        file.check(text)
    except BadRow as problem:
        return problem
    width = len(header.names)
    if len(cells) > width and any(map(str.strip, cells[width:])):
        return BadRow(
            f"the row has {len(cells)} cells, but there are {width} columns ({', '.join(header.names)}). "
            f"Put quotes around a cell that holds {header.delimiter!r}."
        )
    row: dict[str, Any] = dict.fromkeys(header.names)
    row.update(zip(header.names, cells, strict=False))
    return row
