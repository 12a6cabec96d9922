"""Render the report's HTML template, with everything that goes into it escaped."""

from collections.abc import Sequence
from datetime import timedelta

import jinja2

from dstrain.studies.charts import charts, colour
from dstrain.studies.history import History


def page(histories: Sequence[History]) -> str:
    """Return one self-contained HTML page with the runs' charts, samples and settings."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstrain.studies", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "last_value": _last_value,
        "duration": lambda seconds: timedelta(seconds=round(seconds)),
    }
    return templates.get_template("page.html").render(runs=histories, charts=charts(histories), colour=colour)


def _last_value(history: History, metric: str) -> str:
    value = history.last(metric)
    return "" if value is None else f"{value:.4g}"
