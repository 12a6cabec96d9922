"""A report's tables of what runs were trained with, and of what they logged."""

from collections.abc import Sequence
from datetime import timedelta

from dstrain.experts.library import Expert
from dstrain.studies.groups import section
from dstrain.studies.labels import short_values
from dstrain.studies.pages.cells import Cell, Table, column, mean_cell, shaded, side_by_side, span
from dstrain.studies.pages.charts import title_of
from dstrain.studies.pages.history import History
from dstrain.studies.pages.series import Series, Study

_MOST_OPEN_ROWS = 12
_DECIDING_THE_LOSS = ("kind", "method", "data", "model.name", "data version", "base version")


def has_one_loss(study: Study) -> bool:
    """Whether the losses of all the series mean the same, so that they may be ranked."""
    return not section(
        dict.fromkeys([*study.grouping.keys, *study.grouping.also_differing]), *_DECIDING_THE_LOSS
    )


def run_tables(study: Study) -> list[Table]:
    """Return the tables of the settings that differ, of the unfinished runs and of all the runs."""
    unfinished = [run for run in study.runs if run.problem]
    names, problems = [run.name for run in unfinished], [run.problem or "" for run in unfinished]
    states = side_by_side([column("Run", names), column("State", problems)])
    tables = [
        *([_settings(study), _other_settings(study)] if len(study.runs) > 1 else []),
        Table(f"Not finished: {len(names)}", states, len(names) <= _MOST_OPEN_ROWS, text_columns=2),
        _runs([history for series in study.series for history in series.histories]),
    ]
    return [table for table in tables if table.rows]


def experts_table(experts: Sequence[tuple[Series, Expert | None]]) -> Table:
    """Return the table of a library's experts, with means over its seeds."""
    histories = [series.histories for series, _ in experts]
    columns = [
        column("Expert", (series.name for series, _ in experts)),
        column("Kind", (about.kind if about else "unfinished" for _, about in experts)),
        column("Examples", (span([about.examples if about else None]) for _, about in experts)),
        *_logged(histories),
    ]
    return Table(
        f"Experts: {len(experts)}", side_by_side(columns), len(experts) <= 4 * _MOST_OPEN_ROWS, text_columns=2
    )


def _settings(study: Study) -> Table:
    keys, series = study.grouping.keys, study.series
    is_named = not keys or any(not own.labels or own.name == own.runs[0].name for own in series)
    texts = [column("Run", (own.name for own in series))] if is_named else []
    texts += [column(key, (own.labels.get(key, "") for own in series)) for key in keys]
    counted = [[h for h in own.histories if h.name in {run.name for run in own.counted}] for own in series]
    columns = [*texts, column("Seeds", map(_seeds, series)), *_logged(counted, study)]
    return Table(
        "Settings", side_by_side(columns), note=" ".join(study.grouping.notes), text_columns=len(texts)
    )


def _seeds(series: Series) -> Cell:
    if not series.counted[0].finished:
        return Cell(str(len(series.runs)), "(unfinished)")
    more = len(series.runs) - len(series.counted)
    return Cell(str(len(series.counted)), f"(+{more} unfinished)" if more else "")


def _other_settings(study: Study) -> Table:
    groups, columns = study.grouping.groups, []
    for key in study.grouping.also_differing:
        texts = iter(short_values(key, [group.settings[key] for group in groups if key in group.settings]))
        columns.append(column(key, (next(texts) if key in group.settings else "" for group in groups)))
    names = column("Run", (series.name for series in study.series[: len(groups)]))
    rows = side_by_side([names, *columns]) if columns else []
    return Table("Other settings that differ", rows, is_open=False, text_columns=1 + len(columns))


def _runs(histories: Sequence[History]) -> Table:
    columns = [
        column("Run", (history.name for history in histories)),
        *_logged([[history] for history in histories]),
        column("Tokens", (f"{history.tokens:,}" for history in histories)),
        column("Time in steps", (str(timedelta(seconds=round(history.seconds))) for history in histories)),
        column("Resumes", (str(len(history.resumes)) for history in histories)),
    ]
    return Table(f"Runs: {len(histories)}", side_by_side(columns), len(histories) <= 3)


def _logged(rows: Sequence[Sequence[History]], study: Study | None = None) -> list[list[Cell]]:
    """Return the columns of the steps, the last loss and the last validation, for rows of several seeds.

    With the rows' `study`, a score is averaged and ranked only where it was measured alike.
    """

    def last(metric: str) -> list[Cell]:
        return [mean_cell(history.last(metric) for history in row) for row in rows]

    def validated(metric: str) -> list[Cell]:
        if not study:
            return last(metric)
        if study.are_alike([history for row in rows for history in row], metric):
            return shaded(last(metric), metric) if has_one_loss(study) else last(metric)
        cells = zip(rows, last(metric), strict=True)
        return [
            cell if study.are_alike(row, metric) else Cell("", "(validated differently)")
            for row, cell in cells
        ]

    scores = dict.fromkeys(name for row in rows for history in row for name in history.scores)
    return [
        column("Steps", (span(history.steps for history in row) for row in rows)),
        column("Last loss", last("loss")),
        *(column(title_of(name), validated(name)) for name in scores),
    ]
