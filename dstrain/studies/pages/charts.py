"""Draw metrics against the step, as SVG charts for the report.

Titles and legends are in the page's HTML, so matplotlib never reads a user's text as maths or markup.
"""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dstrain.studies.pages.series import Series

TRAINING_TITLES = {
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens a second",
    "outer_loss": "Outer loss",
    "hypergrad_norm": "Hypergradient norm",
}

_COLOURS = [str(colour) for colour in matplotlib.colors.TABLEAU_COLORS.values()]
_MOST_MARKED_POINTS = 30
_WIDEST_LINEAR_RANGE = 100


class Line(NamedTuple):
    """A curve, with a band from `low` to `high`."""

    steps: np.ndarray
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    resumes: Sequence[int] = ()


class Chart(NamedTuple):
    """One metric's chart, with a line for each series of a panel."""

    title: str
    source: str
    """The SVG image as a data URL."""


class Panel(NamedTuple):
    """The charts of as many series as colours can tell apart."""

    legend: list[tuple[str, str]]
    """Each series' name and colour."""
    charts: list[Chart]


LineOf = Callable[[Series], Line | None]


def over_seeds(curves: Iterable[Sequence[tuple[float, float]]]) -> Line | None:
    """Return the mean of curves of (step, value), with their range. Each counts only as far as it goes.

    Example:
        >>> line = over_seeds([[(0, 4.0), (2, 2.0), (4, 1.0)], [(0, 6.0), (3, 3.0)]])
        >>> line.steps.tolist(), line.values.tolist(), line.high.tolist()
        ([0.0, 2.0, 3.0, 4.0], [5.0, 3.0, 2.25, 1.0], [6.0, 4.0, 3.0, 1.0])
    """
    if not (each := [np.array(curve).T for curve in curves if curve]):
        return None
    steps = np.unique(np.concatenate([own for own, _ in each]))
    if len(steps) > _MOST_MARKED_POINTS:  # curves of different lengths are averaged over different intervals
        longest = max((own for own, _ in each), key=len)
        steps = np.union1d(longest, steps[(steps < longest[0]) | (steps > longest[-1])])
    values = np.array([np.interp(steps, own, values, left=np.nan, right=np.nan) for own, values in each])
    return Line(steps, np.nanmean(values, 0), np.nanmin(values, 0), np.nanmax(values, 0))


def logged_lines(series: Sequence[Series], others: Mapping[str, str]) -> dict[str, LineOf]:
    """Return, by title, how to get a series' loss, its validation scores and the `others` of its metrics."""
    scores = {name: title_of(name) for own in series for history in own.histories for name in history.scores}

    def line_of(metric: str) -> LineOf:
        def line(own: Series) -> Line | None:
            found = over_seeds(history.curve(metric) for history in own.histories)
            if found and len(own.histories) == 1:
                return found._replace(resumes=[start["step"] for start in own.histories[0].resumes])
            return found

        return line

    return {title: line_of(metric) for metric, title in {"loss": "Loss", **scores, **others}.items()}


def title_of(score: str) -> str:
    """Return the heading of a validation metric."""
    return score.replace("valid_", "Validation ", 1)


def panels(series: Sequence[Series], lines_of: Mapping[str, LineOf]) -> list[Panel]:
    """Draw a chart for each title of `lines_of`. It has the same axes in every panel."""
    lines = {title: list(map(line_of, series)) for title, line_of in lines_of.items()}

    def panel(places: list[int]) -> Panel:
        colours = dict(zip(places, _COLOURS, strict=False))
        drawn = [place for place in places if any(each[place] for each in lines.values())]
        charts = [
            Chart(title, _draw([each[place] for place in places], list(filter(None, each)), title))
            for title, each in lines.items()
            if any(each[place] for place in places)
        ]
        return Panel([(series[place].name, colours[place]) for place in drawn], charts)

    # A series keeps its colour in every section, whichever others have lines there.
    parts = _divided({place: own for place, own in enumerate(series) if own.histories})
    return [own for own in map(panel, parts) if own.charts]


def _divided(series: Mapping[int, Series]) -> list[list[int]]:
    """Divide the series among panels: by their first setting if it has few values, so that colours agree."""
    by_setting = defaultdict(list)
    for place, own in series.items():
        by_setting[next(iter(own.labels.values()), None)].append(place)
    is_grid = len(series) > len(_COLOURS) and 3 * len(by_setting) <= len(series)
    parts = by_setting.values() if is_grid else filter(None, [list(series)])
    return [each.tolist() for part in parts for each in np.array_split(part, -(-len(part) // len(_COLOURS)))]


def _draw(lines: Sequence[Line | None], in_all_panels: Sequence[Line], title: str) -> str:
    figure = Figure(figsize=(4.6, 2.8), layout="constrained")
    axes = figure.subplots()
    steps = np.concatenate([line.steps for line in in_all_panels])
    values = np.concatenate([side for line in in_all_panels for side in (line.low, line.values, line.high)])
    if title != TRAINING_TITLES["lr"] and 0 < _WIDEST_LINEAR_RANGE * values.min() < values.max():
        axes.set_yscale("log")
    axes.update_datalim([(steps.min(), values.min()), (steps.max(), values.max())])
    for line, colour in zip(lines, _COLOURS, strict=False):
        if line:
            _plot(axes, line, colour)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()


def _plot(axes: Axes, line: Line, colour: str) -> None:
    marker = "o" if len(line.steps) <= _MOST_MARKED_POINTS else None
    axes.plot(line.steps, line.values, color=colour, linewidth=1.3, marker=marker, markersize=3)
    if (line.low < line.high).any():
        width = 0 if len(line.steps) > 1 else 5  # the band of a lone point has only its outline
        axes.fill_between(line.steps, line.low, line.high, color=colour, alpha=0.2, lw=width, gid="band")
    for step in line.resumes:
        axes.axvline(step, color=colour, linewidth=0.8, linestyle=":", gid="resume")
