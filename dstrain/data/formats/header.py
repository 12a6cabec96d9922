"""Choose a table's header among its first rows, in a text file or a workbook."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from dstrain.config.data import TEXT, Reading
from dstrain.errors import UserError

LINES_SEARCHED = 50


@dataclass(frozen=True)
class Header:
    """A table's column names and delimiter, and where its rows begin."""

    names: list[str]
    delimiter: str
    lines_above_rows: int
    """The number of lines before the first row, the header's included. It is 0 without a header."""
    text: str
    """The header line as written."""

    @property
    def spaced(self) -> bool:
        """Whether the file puts a space after each delimiter."""
        first, *rest = self.text.rstrip().split(self.delimiter)
        return bool(rest) and not first.startswith(" ") and all(name.startswith(" ") for name in rest)


def column_names(cells: list[str]) -> list[str]:
    """Return the names that a row's cells would give the columns. One without a name has its number."""
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return [name or str(position) for position, name in enumerate(names, 1)]


def choose_header(
    candidates: list[Header],
    reading: Reading,
    is_known: Callable[[str], bool],
    has_even_rows: Callable[[Header], bool],
) -> Header | None:
    """Return the header among a table's first rows, or None if all are empty.

    It is the first row with two column names that `is_known` accepts, or else with one, or else the first
    with the commonest number of cells. With `header: false`, the columns are numbered from 1.
    """
    if not (candidates := [header for header in candidates if header.names]):
        return None
    if reading.header is False:
        return _numbered(_first_full(candidates))
    return _best_known(candidates, is_known, has_even_rows) or _first_full(candidates)


def check_names(header: Header, origin: str) -> None:
    """Refuse a header, which is at `origin`, that has a name twice."""
    for name, count in Counter(header.names).most_common(1):
        if count > 1:
            raise UserError(f"{origin}: {count} columns are called '{name}'. Give each a name of its own.")


def _best_known(
    candidates: list[Header], is_known: Callable[[str], bool], has_even_rows: Callable[[Header], bool]
) -> Header | None:
    """Return the first candidate with two known names, or else with one."""
    tops = {(header.delimiter, len(header.names)): header for header in reversed(candidates)}

    def known(header: Header) -> set[str]:
        # Below a line of the same shape, "text" is more likely a value, as in a column of types.
        is_top = len(header.names) == 1 or tops[header.delimiter, len(header.names)] is header
        return {name for name in header.names if is_known(name) and (is_top or name.casefold() != TEXT)}

    best = max(candidates, key=lambda header: min(len(known(header)), 2))
    first_line = [header for header in candidates if header.text == candidates[0].text]
    if best not in first_line and not has_even_rows(best):
        # A document can hold anything, even a line that looks like a header.
        best = next((header for header in first_line if TEXT in map(str.casefold, known(header))), best)
    return best if known(best) else None


def _first_full(candidates: list[Header]) -> Header:
    """Return the first candidate with the commonest delimiter and cell count, preferring several cells."""
    shapes = Counter((header.delimiter, len(header.names)) for header in candidates if len(header.names) > 1)
    for shape, _ in shapes.most_common(1):
        return next(header for header in candidates if (header.delimiter, len(header.names)) == shape)
    return candidates[0]


def _numbered(first_row: Header) -> Header:
    return Header([str(number + 1) for number in range(len(first_row.names))], first_row.delimiter, 0, "")
