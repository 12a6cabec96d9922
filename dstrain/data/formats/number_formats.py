"""Show a workbook's number in its cell's format, such as 50% or 007. calamine gives only the value."""

import re
import zipfile
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import PurePosixPath
from typing import IO
from xml.etree import ElementTree

from dstrain.data.formats.workbook_limits import column_number

_BUILT_IN = {
    **{"1": "0", "2": "0.00", "3": "#,##0", "4": "#,##0.00", "9": "0%", "10": "0.00%"},
    **dict.fromkeys(("37", "38"), "#,##0;(#,##0)"),
    **dict.fromkeys(("39", "40"), "#,##0.00;(#,##0.00)"),
}
_DECORATION = r'"[^"]*"|\\.|[_*].|\[\$[^\]]*\]|\[[A-Za-z]{3,}\d*\]|[-+$€£¥()% ]'
_SECTION = re.compile(
    rf"(?P<before>(?:{_DECORATION})*+)(?P<whole>[#0,]*[#0])(?:\.(?P<fraction>0*#*))?(?P<after>(?:{_DECORATION})*+)"
)
_STYLED_CELL = re.compile(
    rb'<(?:\w+:)?c(?=[^<>]*? s="(\d{1,9})")[^<>]*? r="([A-Z]{1,3})(\d{1,9})"[^<>]*(?<!/)>'
)
_LONGEST_FORMAT = 255  # Excel's own limit
_ROUNDING = Context(prec=1000, rounding=ROUND_HALF_UP)


def cell_formats(stream: IO[bytes], sheet: str) -> dict[tuple[int, int], str]:
    """Return the number formats of a zipped workbook's sheet, by row and column from 1, if it is .xlsx."""
    with zipfile.ZipFile(stream) as archive:
        members = set(archive.namelist())
        if not members >= {"xl/styles.xml", "xl/workbook.xml", "xl/_rels/workbook.xml.rels"}:
            return {}
        styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
        codes = _BUILT_IN | {
            entry.get("numFmtId", ""): entry.get("formatCode", "")[:_LONGEST_FORMAT]
            for entry in styles.iterfind("{*}numFmts/{*}numFmt")
        }
        used = [codes.get(style.get("numFmtId", ""), "") for style in styles.iterfind("{*}cellXfs/{*}xf")]
        by_style = {style: code for style, code in enumerate(used) if _SECTION.fullmatch(code.split(";")[0])}
        if not by_style or (member := member_of(archive, sheet)) not in members:
            return {}
        cells = (cell.groups() for cell in _STYLED_CELL.finditer(archive.read(member)))
        return {
            (int(row), column_number(column)): by_style[int(style)]
            for style, column, row in cells
            if int(style) in by_style
        }


def member_of(archive: zipfile.ZipFile, name: str) -> str:
    """Return the path, within the workbook, of the sheet called `name`."""
    sheets = ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    ids = [id_ for sheet in sheets if sheet.get("name") == name for key, id_ in sheet.items() if "}id" in key]
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next((link.get("Target", "") for link in links if link.get("Id") in ids), "")
    return str(PurePosixPath("/xl", target)).removeprefix("/")


def formatted(value: float, code: str) -> str | None:
    """Return a number as the format `code` shows it, or None if that is more than digits with text around.

    Example:
        >>> formatted(0.125, "0%"), formatted(7, "000"), formatted(-1234.5, '"$"#,##0.00')
        ('13%', '007', '-$1,234.50')
    """
    positive, *others = code.split(";")
    has_own_sign = value < 0 and bool(others)
    if not (section := _SECTION.fullmatch(others[0] if has_own_sign else positive)):
        return None
    before, after = (re.findall(_DECORATION, section[side]) for side in ("before", "after"))
    fraction = section["fraction"] or ""
    number = Decimal(f"{abs(value):.15g}") * 100 ** (before + after).count("%")
    if not number.is_finite():
        return None
    number = number.quantize(Decimal(10) ** -len(fraction), context=_ROUNDING)
    whole, _, decimals = f"{number:{',' * (',' in section['whole'])}f}".partition(".")
    decimals = decimals.rstrip("0").ljust(fraction.count("0"), "0")
    digits = whole.zfill(section["whole"].count("0")) + f".{decimals}" * bool(decimals)
    sign = "-" * (value < 0 and not has_own_sign and bool(number))
    return sign + "".join([*map(_literal, before), digits, *map(_literal, after)]).strip()


def _literal(decoration: str) -> str:
    """Return the text that a piece of a format shows. Padding and colours show none."""
    if decoration.startswith("[$"):  # a currency and its locale, as in [$€-407]
        return decoration[2:-1].partition("-")[0]
    return "" if decoration[0] in "_*[" else decoration.removeprefix("\\").strip('"')
