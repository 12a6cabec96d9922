"""Write a comparison, given as its JSON values, as a table in one of several formats."""

import csv
import io
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rich.cells import cell_len

from dstrain.errors import UserError, did_you_mean
from dstrain.studies.labels import spelled
from dstrain.studies.tables.escaping import for_csv, for_latex, for_markdown, visible

Values = dict[str, Any]

_BY_SUFFIX = {".json": "json", ".csv": "csv", ".md": "markdown", ".tex": "latex"}
_SIGNIFICANT_DIGITS = 4
_SMALLEST_P = 0.001


class _Table(NamedTuple):
    """A comparison as texts for people to read, not yet escaped."""

    lines: list[list[str]]
    """The header, and then the rows."""
    labels: int
    """How many columns hold labels. The others hold numbers."""
    notes: list[str]


def choose_format(format: str | None, output: Path | None = None) -> str:
    """Check the name of a format. Without one, the suffix of `output` decides."""
    format = format or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    if format not in _WRITERS:
        raise UserError(f"There is no format '{format}'. {did_you_mean(format, _WRITERS)}")
    return format


def render(comparison: Values, format: str) -> str:
    """Return the comparison in the format that is named."""
    return _WRITERS[choose_format(format)](comparison)


def _json(comparison: Values) -> str:
    return json.dumps(comparison) + "\n"


def _csv(comparison: Values) -> str:
    """Give each number a cell of its own, in full, and each setting its whole value."""
    keys, rows, text = comparison["keys"], comparison["rows"], io.StringIO()
    parts = ["", " low", " high", " n", " diff", " diff low", " diff high", " diff n", " p", " test"]
    lines = [["runs", *keys, "n", *(name + part for name in comparison["columns"] for part in parts)]]
    for row in rows:
        line = [row["name"], *(spelled(row["settings"].get(key, "")) for key in keys), row["n"]]
        for name in comparison["columns"]:
            cell = row["scores"].get(name, {})
            tested = cell.get("difference") or {}
            for one in (cell, tested):
                line += [one.get("mean"), *(one.get("interval") or (None, None)), one.get("n")]
            line += [tested.get("p"), tested.get("test")]
        lines.append(line)
    safe = ([for_csv(cell) if isinstance(cell, str) else cell for cell in line] for line in lines)
    csv.writer(text, lineterminator="\n").writerows(safe)
    return text.getvalue()


def _text(comparison: Values) -> str:
    table = _table(comparison)
    lines = ["  ".join(cells).rstrip() for cells in _aligned(table, visible)]
    return "\n".join([*lines, "", *map(visible, table.notes)]).rstrip("\n") + "\n"


def _markdown(comparison: Values) -> str:
    table = _table(comparison)
    header, *rows = _aligned(table, for_markdown)
    rule = [
        "-" * max(cell_len(cell) - 1, 1) + "-:"[place >= table.labels] for place, cell in enumerate(header)
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, rule, *rows)]
    return "\n".join([*lines, "", *(f"- {for_markdown(note)}" for note in table.notes)]).rstrip("\n") + "\n"


def _latex(comparison: Values) -> str:
    table = _table(comparison)
    header, *rows = (" & ".join(cells) + r" \\" for cells in _aligned(table, for_latex))
    alignment = "l" * table.labels + "r" * (len(table.lines[0]) - table.labels)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    notes = [f"% {visible(note)}" for note in (r"Needs \usepackage{booktabs}.", *table.notes)]
    return "\n".join([*notes, *lines, r"\end{tabular}"]) + "\n"


_WRITERS = {"text": _text, "json": _json, "csv": _csv, "markdown": _markdown, "latex": _latex}


def _aligned(table: _Table, escape: Callable[[str], str]) -> Iterator[list[str]]:
    lines = [list(map(escape, line)) for line in table.lines]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, line, strict=True)]
        yield [cell + gaps[i] if i < table.labels else gaps[i] + cell for i, cell in enumerate(line)]


def _table(comparison: Values) -> _Table:
    rows, keys = comparison["rows"], comparison["keys"]
    columns = [[key, *(row["labels"].get(key, "") for row in rows)] for key in keys]
    if not keys or len({row["name"] for row in rows}) > 1:
        columns.insert(0, ["runs", *(row["name"] for row in rows)])
    labels = len(columns)
    columns.append(["n", *(str(row["n"]) for row in rows)])
    for name in comparison["columns"]:
        columns += _score_columns(name, rows)
    if any(_differences(row) for row in rows):
        columns.append(["test", *map(_test, rows)])
    lines = [list(line) for line in zip(*columns, strict=True)]
    return _Table(lines, labels, [*_legend(comparison), *comparison["notes"]])


def _score_columns(name: str, rows: list[Values]) -> list[list[str]]:
    """Return a score's column, and those of its differences and their p if it has any."""
    cells = [row["scores"].get(name) for row in rows]
    largest = max((abs(cell["mean"] or 0) for cell in cells if cell), default=0) or 1
    decimals = max(0, _SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(largest)))
    means = [_estimate(cell, row["n"], decimals, "") for cell, row in zip(cells, rows, strict=True)]
    tests = [cell and cell["difference"] for cell in cells]
    if not any(tests):
        return [[name, *means]]
    changes = [_estimate(test, _pairs(row), decimals, "+") for test, row in zip(tests, rows, strict=True)]
    return [[name, *means], ["Δ", *changes], ["p", *(_p(test and test["p"]) for test in tests)]]


def _estimate(found: Values | None, usual_n: int, decimals: int, sign: str) -> str:
    if not found:
        return ""
    if not found["n"]:
        return "not finite"
    text = f"{found['mean']:{sign}.{decimals}f}"
    if found["interval"]:
        margin = found["interval"][1] - found["mean"]
        rounded = f"{margin:.{decimals}f}"
        text += f" ± {rounded if float(rounded) else format(margin, '.1g')}"
    if found["n"] == 1 and (bounds := next(filter(None, found.get("bootstrap") or ()), None)):
        text += f" [{bounds[0]:.{decimals}f}, {bounds[1]:.{decimals}f}]"
    return text + (f" (n={found['n']})" if found["n"] != usual_n else "")


def _p(p: float | None) -> str:
    return "" if p is None else f"<{_SMALLEST_P}" if p < _SMALLEST_P else f"{p:.3f}"


def _differences(row: Values) -> list[Values]:
    return [cell["difference"] for cell in row["scores"].values() if cell["difference"]]


def _pairs(row: Values) -> int:
    return max((test["n"] for test in _differences(row)), default=0)


def _test(row: Values) -> str:
    if not (tests := _differences(row)):
        return "baseline" if row["is_baseline"] else "no pairs"
    return f"{tests[0]['test']}, n={_pairs(row)}" if _pairs(row) > 1 else "none, n=1"


def _legend(comparison: Values) -> Iterator[str]:
    cells = [cell for row in comparison["rows"] for cell in row["scores"].values()]
    tests = [cell["difference"] for cell in cells if cell["difference"]]
    if any(one["interval"] for one in cells + tests):
        yield "Means over n seeds, ± their 95% intervals (Student's t)."
    if any(one["n"] > 1 and not one["interval"] for one in cells + tests):
        yield "Where all seeds gave the same value, there is no interval and no p."
    if any(cell["n"] == 1 and cell["bootstrap"] for cell in cells):
        yield "Brackets hold a single run's 95% bootstrap interval over the rows."
    if tests:
        corrected = " p is from a two-sided t-test, and is not corrected for multiple comparisons."
        yield f"Δ is the difference from {comparison['baseline']}." + corrected * any(
            test["p"] is not None for test in tests
        )
