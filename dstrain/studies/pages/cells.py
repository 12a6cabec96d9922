"""The tables of a report, as text and shades that its template lays out."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import median_high

from dstrain.evaluation.direction import lower_is_better
from dstrain.studies.statistics import estimate

_MEDIAN_GAPS = 3
"""A score has no shade once it is this many times as far from the best as the median is."""


@dataclass(frozen=True)
class Cell:
    text: str = ""
    note: str = ""
    """Smaller text after `text`, such as an interval."""
    value: float | None = None
    """The score, if the cell holds one."""
    shade: float = 0.0
    """From 0 for the worst score of its column to 1 for the best."""
    is_marked: bool = False


@dataclass(frozen=True)
class Table:
    caption: str
    rows: Sequence[Sequence[Cell]]
    """The first row and the first column are headings."""
    is_open: bool = True
    """Whether the table shows before its caption is clicked."""
    note: str = ""
    text_columns: int = 1
    """How many columns, from the left, hold text. The others hold numbers."""
    is_matrix: bool = False
    """Whether the columns' headings are turned, so that many fit."""


def column(heading: str, cells: Iterable[Cell | str]) -> list[Cell]:
    """Return a column of cells or texts below its heading."""
    return [cell if isinstance(cell, Cell) else Cell(cell) for cell in (heading, *cells)]


def side_by_side(columns: Iterable[Sequence[Cell]]) -> list[tuple[Cell, ...]]:
    """Return the rows of the columns that have more than a heading."""
    return list(zip(*(own for own in columns if any(cell.text for cell in own[1:])), strict=True))


def mean_cell(values: Iterable[float | None]) -> Cell:
    """Return the mean of one score for each seed that has it, with its 95% interval.

    Example:
        >>> cell = mean_cell([1.0, 2.0, 3.0, math.nan, None])
        >>> cell.text, cell.note
        ('2.000', '± 2.5 (1 not finite)')
    """
    known = [value for value in values if value is not None]
    if not (found := estimate(known)):
        return Cell("not finite" if known else "")
    margin = f"± {number(found.margin, 2)} " if found.margin else ""
    lost = f"({len(known) - found.n} not finite)" if found.n < len(known) else ""
    return Cell(number(found.mean), (margin + lost).strip(), found.mean)


def number(value: float, digits: int = 4) -> str:
    """Spell a number with so many significant digits, or with all that come before the point.

    Example:
        >>> number(1.5), number(0.012345, 2), number(12345.6)
        ('1.500', '0.012', '12,346')
    """
    return f"{value:,.0f}" if 10**digits - 1 <= abs(value) < 1e9 else f"{value:#.{digits}g}".rstrip(".")


def span(values: Iterable[int | None]) -> str:
    """Spell the counts of several seeds, such as their steps, as one number or a range."""
    known = sorted({value for value in values if value is not None})
    return " to ".join(f"{value:,}" for value in known[:1] + known[1:][-1:])


def shaded(cells: Sequence[Cell], metric: str) -> list[Cell]:
    """Shade a column's scores from the worst to the best. A run that diverged does not flatten the others."""
    sign = -1 if lower_is_better(metric) else 1
    scores = [sign * cell.value for cell in cells if cell.value is not None]
    if len(set(scores)) < 2:
        return list(cells)
    best, gap = max(scores), max(scores) - median_high(scores)
    reach = min(best - min(scores), _MEDIAN_GAPS * gap or math.inf)
    return [
        cell if cell.value is None else replace(cell, shade=max(1 - (best - sign * cell.value) / reach, 0))
        for cell in cells
    ]
