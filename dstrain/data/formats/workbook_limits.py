"""Measure a workbook before calamine loads it, which holds a sheet whole and with all its empty cells."""

import re
import zipfile
from typing import IO

from dstrain.data.formats.expansion import check_expansion
from dstrain.errors import UserError

MAX_SPARSE_CELLS = 5_000_000
"""The most cells that a sheet may span if fewer than one in `_SPARSE` are filled."""
_SPARSE = 20

_FILLED_CELL = re.compile(rb'<(?:\w+:)?c (?:[^<>]*? )?r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>(?!</)')
_SHARED_CELL = re.compile(rb' t="s"[^<>]*>\s*<(?:\w+:)?v>(\d{1,9})<')
_SHARED_END = re.compile(rb"</(?:\w+:)?si>|<(?:\w+:)?si/>")
_ADVICE = "Save the sheet as CSV (UTF-8)."


def check_workbook(name: str, stream: IO[bytes], stored_size: int) -> None:
    """Refuse a zipped workbook (any but .xls) that would take far more memory than its size suggests."""
    with zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
        if not any(member.lower().startswith(("xl/", "content.xml")) for member in members):
            raise UserError(f"{name} is a zip archive, and no workbook. Unpack it, or end its name in .zip.")
        expanded = sum(info.file_size for info in archive.infolist())
        check_expansion(name, expanded, stored_size, _ADVICE)
        shared = b"".join(archive.read(m) for m in members if m.lower() == "xl/sharedstrings.xml")
        lengths = dict(enumerate(map(len, _SHARED_END.split(shared))))
        for member in filter(re.compile(r"(?i)xl/worksheets/[^/]*\.xml").fullmatch, members):
            sheet = archive.read(member)
            _check_span(name, sheet)
            # A text is stored once, and copied into each cell that shows it.
            copied = sum(lengths.get(int(cell[1]), 0) for cell in _SHARED_CELL.finditer(sheet))
            check_expansion(name, copied, stored_size, _ADVICE)


def _check_span(name: str, sheet: bytes) -> None:
    columns, last_row, filled = {b"A"}, 0, 0
    for cell in _FILLED_CELL.finditer(sheet):
        columns.add(cell[1])
        last_row, filled = max(last_row, int(cell[2])), filled + 1
    last_column = max(columns, key=column_number)
    if column_number(last_column) * last_row > max(MAX_SPARSE_CELLS, _SPARSE * filled):
        raise UserError(
            f"{name} has a nearly empty sheet that reaches to column {last_column.decode()} and row "
            f"{last_row:,}, over the limit of {MAX_SPARSE_CELLS:,} cells. Delete the stray cells there."
        )


def column_number(letters: bytes) -> int:
    """Return a column's number, from 1 for A."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
