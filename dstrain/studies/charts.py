"""Draw the runs' metrics against the step, as SVG charts for the report."""

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dstrain.studies.history import History

_MOST_MARKED_POINTS = 30
_WIDEST_LINEAR_RANGE = 100
_TITLES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm",
    "tokens_per_s": "Tokens a second",
    "outer_loss": "Outer loss",
    "hypergrad_norm": "Hypergradient norm",
}


class Chart(NamedTuple):
    """One metric's chart, with a curve for each run."""

    title: str
    source: str
    """The SVG image as a data URL."""


def colour(number: int) -> str:
    """Return the colour of the run at position `number`, which is the same in every chart."""
    palette = [*matplotlib.colors.TABLEAU_COLORS.values()]
    return str(palette[number % len(palette)])


def charts(histories: Sequence[History]) -> list[Chart]:
    """Draw a chart for each metric that any run logged: the loss, the validation scores, and the others."""
    loss, *others = _TITLES
    metrics = dict.fromkeys([loss, *(name for history in histories for name in history.scores), *others])
    return [
        Chart(_TITLES.get(metric) or metric.replace("valid_", "Validation "), _draw(metric, histories))
        for metric in metrics
        if any(history.curve(metric) for history in histories)
    ]


def _draw(metric: str, histories: Sequence[History]) -> str:
    figure = Figure(figsize=(4.6, 2.8), layout="constrained")
    axes, shown = figure.subplots(), []
    for number, history in enumerate(histories):
        if curve := history.curve(metric):
            steps, values = np.array(curve).T
            marker = "o" if len(steps) <= _MOST_MARKED_POINTS else None
            axes.plot(steps, values, color=colour(number), linewidth=1.3, marker=marker, markersize=3)
            shown += values.tolist()
            for start in history.resumes:
                axes.axvline(start["step"], color=colour(number), linewidth=0.8, linestyle=":", gid="resume")
    if metric != "lr" and 0 < _WIDEST_LINEAR_RANGE * min(shown) < max(shown):
        axes.set_yscale("log")
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
