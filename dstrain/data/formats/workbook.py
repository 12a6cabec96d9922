"""A sheet of an Excel or OpenDocument workbook, read as a table of text."""

import datetime
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from typing import Any
from xml.etree.ElementTree import ParseError

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    SheetTypeEnum,
)

from dstrain.config.data import Reading, setting
from dstrain.data.formats.file import DataFile
from dstrain.data.formats.formulas import uncalculated_cells
from dstrain.data.formats.header import LINES_SEARCHED, Header, check_names, choose_header, column_names
from dstrain.data.formats.number_formats import cell_formats, formatted
from dstrain.data.formats.record import MAX_ROW_CHARACTERS, TOO_LONG, BadRow, Record
from dstrain.data.formats.workbook_limits import check_workbook
from dstrain.errors import UserError, first_line

_Merges = list[tuple[tuple[int, int], tuple[int, int]]]
_Formats = dict[tuple[int, int], str]

_DAMAGE = (
    *(CalamineError, zipfile.BadZipFile, zlib.error, ParseError),
    *(EOFError, OSError, OverflowError, RuntimeError, ValueError),
)


def read_workbook(
    file: DataFile, reading: Reading, is_known: Callable[[str], bool], warn: Callable[[str], None]
) -> Iterator[Record]:
    """Yield the rows of the sheet that `reading` names, or else of the only one that looks like data."""
    try:
        with file.seekable() as stream:
            if is_zipped := file.magic.startswith(b"PK"):
                check_workbook(str(file.path), stream, file.stored_size)
            stream.seek(0)
            with CalamineWorkbook.from_filelike(stream) as book:
                if not (chosen := _choose_sheet(file, book, reading, is_known, warn)):
                    return
            sheet, merges, header = chosen
            formats = cell_formats(stream, sheet.name) if is_zipped else {}
            if is_zipped and (cells := uncalculated_cells(stream, sheet.name)):
                warn(
                    f"{file.path.name} has formulas without a saved result ({len(cells):,}, the first in "
                    f"{cells[0]}), which are read as empty. Open it in a spreadsheet program, and save it."
                )
        yield from _records(file, sheet, merges, formats, header)
    except _DAMAGE as error:
        raise UserError(
            f"{file.path} cannot be read as a workbook ({first_line(error)}). It may be damaged, or "
            "protected by a password. Copy it again, or save the sheet as CSV (UTF-8)."
        ) from None


def _choose_sheet(
    file: DataFile,
    book: CalamineWorkbook,
    reading: Reading,
    is_known: Callable[[str], bool],
    warn: Callable[[str], None],
) -> tuple[CalamineSheet, _Merges, Header] | None:
    """Return the sheet to read, with its merged cells and its header, or None if there is no data."""
    names = [sheet.name for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    if reading.sheet and reading.sheet not in names:
        raise UserError(f"{file.path} has no sheet '{reading.sheet}'. Its sheets are {_listed(names)}.")
    filled, recognised, chosen = [], [], None
    for name in [reading.sheet] if reading.sheet else names:
        sheet, merges = _load(book, name)
        if header := _find_header(sheet, reading, is_known):
            filled.append(name)
            if reading.header is not False and any(map(is_known, header.names)):
                recognised.append(name)
            if not chosen or recognised == [name]:
                chosen = sheet, merges, header
    if len(filled) > 1 and len(recognised) != 1:
        raise UserError(
            f"{file.path} has data on the sheets {_listed(filled)}. Choose one, as with "
            f"{setting('sheet', (recognised or filled)[0])}. To read several, give each a source of its own."
        )
    if len(filled) > 1:
        others = [name for name in filled if name not in recognised]
        warn(
            f"the sheet {_listed(recognised)} of {file.path.name} is read, without {_listed(others)}, where "
            f"no column is recognised. {setting('sheet', recognised[0])} ends this warning."
        )
    return chosen


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _load(book: CalamineWorkbook, name: str) -> tuple[CalamineSheet, _Merges]:
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        return sheet, sheet.merged_cell_ranges
    except MergedCellsNotSupported:  # in OpenDocument
        return book.get_sheet_by_name(name, load_merged_cells=False), []


def _rows(sheet: CalamineSheet, formats: _Formats) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each row that is not blank, from the first column in use."""
    first = sheet.start[1] + 1 if sheet.start else 1
    rows: Iterable[Any] = sheet.iter_rows(preserve_errors=True)
    for number, values in enumerate(rows, 1):
        if values.count("") < len(values):
            cells = [as_shown(value, formats.get((number, at))) for at, value in enumerate(values, first)]
            if any(map(str.strip, cells)):
                yield number, cells


def _find_header(sheet: CalamineSheet, reading: Reading, is_known: Callable[[str], bool]) -> Header | None:
    top = islice(_rows(sheet, {}), LINES_SEARCHED)
    candidates = [Header(column_names(cells), "", number, "\t".join(cells)) for number, cells in top]

    def has_even_rows(header: Header) -> bool:
        return len(header.names) > 1

    return choose_header(candidates, reading, is_known, has_even_rows)


def _records(
    file: DataFile, sheet: CalamineSheet, merges: _Merges, formats: _Formats, header: Header
) -> Iterator[Record]:
    place = f"{file.path}, sheet {sheet.name}, row"
    check_names(header, f"{place} {header.lines_above_rows}")
    width = len(header.names)
    below = (row for row in _rows(sheet, formats) if row[0] > header.lines_above_rows)
    for number, cells in _with_merges(below, merges, sheet.start[1] if sheet.start else 0):
        if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            yield Record(f"{place} {number}", BadRow(TOO_LONG))
        elif "\t".join(cells) != header.text:
            unnamed = {
                str(column): cell for column, cell in enumerate(cells[width:], width + 1) if cell.strip()
            }
            yield Record(f"{place} {number}", unnamed | dict(zip(header.names, cells, strict=False)))


def _with_merges(
    rows: Iterator[tuple[int, list[str]]], merges: _Merges, first_column: int
) -> Iterator[tuple[int, list[str]]]:
    """Give a cell that is merged over several rows to each of them. Only the first stores it."""
    starting = defaultdict(list)
    for (top, left), (bottom, _) in merges:
        starting[top + 1].append((left - first_column, bottom + 1))
    merged: dict[int, tuple[int, str]] = {}
    for number, cells in rows:
        for column, (last, text) in merged.items():
            if number <= last:
                cells[column] = text
        for column, last in starting.get(number, ()):
            if 0 <= column < len(cells):
                merged[column] = last, cells[column]
        yield number, cells


def as_shown(value: Any, number_format: str | None = None) -> str:
    """Return a cell's value as a spreadsheet shows it, but with dates as in ISO 8601.

    Example:
        >>> [as_shown(value) for value in (3.0, 0.1 + 0.2, 1e-5, True, datetime.time(9, 30))]
        ['3', '0.3', '0.00001', 'TRUE', '09:30']
    """
    match value:
        case str():
            return value.replace("\r\n", "\n").replace("\r", "\n")
        case bool():
            return str(value).upper()
        case int() | float() if number_format and (shown := formatted(value, number_format)):
            return shown
        case float():
            digits = f"{value:.15G}"  # all that a spreadsheet shows
            return f"{Decimal(digits):f}" if 1e-20 < abs(value) < 1e20 else digits
        case datetime.datetime() | datetime.time():
            text = str(value)
            return text.removesuffix("000") if value.microsecond else text.removesuffix(":00")
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case CellError():
            return value.value
    return str(value)
