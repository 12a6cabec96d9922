"""Put a report's tables and charts in its HTML template, with everything that goes into it escaped."""

from collections.abc import Mapping
from typing import NamedTuple

import jinja2

from dstrain.studies.pages.cells import Table
from dstrain.studies.pages.charts import TRAINING_TITLES, Panel, logged_lines, panels
from dstrain.studies.pages.history import History
from dstrain.studies.pages.run_tables import experts_table, has_one_loss, run_tables
from dstrain.studies.pages.score_tables import Scored, read_scores
from dstrain.studies.pages.series import Series, Study, read_experts


class _Section(NamedTuple):
    title: str
    tables: list[Table]
    panels: list[Panel]
    histories: Mapping[str, History] = {}
    """By their headings: the runs whose starts, samples and configs the section shows."""


def page(study: Study) -> str:
    """Return one self-contained HTML page with the runs' settings, charts, scores, experts and samples."""
    series, scores = study.series, read_scores(study.runs)
    histories = {history.name: history for own in series for history in own.histories}
    sections = [
        _Section("", run_tables(study), []),
        _Section("Training", [], panels(series, logged_lines(series, TRAINING_TITLES))),
        *(
            _Section(
                f"Evaluation: {own.title}",
                own.tables(series, has_one_loss(study)),
                panels(series, own.lines()),
            )
            for own in scores
        ),
        *(_library(own, scores) for own in series if own.runs[0].kind == "library"),
        _Section("Samples and configs", [], [], histories),
    ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstrain.studies.pages", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    text = templates.get_template("page.html").render(
        title=study.title, sections=[own for own in sections if own.tables or own.panels or own.histories]
    )
    return text.encode(errors="backslashreplace").decode()  # a name may hold bytes that were no UTF-8


def _library(libraries: Series, scores: list[Scored]) -> _Section:
    described = read_experts(libraries)
    experts = [series for series, _ in described]
    tables = [experts_table(described), *(table for own in scores for table in own.expert_tables(libraries))]
    histories = {
        expert.name + (f", in {history.name}" if len(libraries.runs) > 1 else ""): history
        for expert in experts
        for history in expert.histories
    }
    charts = panels(experts, logged_lines(experts, {}))
    return _Section(
        f"Library: {libraries.name}", [table for table in tables if table.rows], charts, histories
    )
