"""Write workbooks and zip archives for the readers' tests."""

import json
import zipfile
from pathlib import Path

import openpyxl


def workbook(name="book.xlsx", merged=(), **sheets):
    """Write each sheet's rows, with the ranges `merged` on the first, and return the name."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    for cells in merged:
        book.worksheets[0].merge_cells(cells)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    book.save(name)
    return name


def zipped(name, members, method=zipfile.ZIP_DEFLATED):
    """Write an archive whose members are bytes, texts, or rows as JSON Lines, and return the name."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(name, "w", method) as archive:
        for member, content in members.items():
            is_rows = isinstance(content, list)
            archive.writestr(member, "\n".join(map(json.dumps, content)) if is_rows else content)
    return name
