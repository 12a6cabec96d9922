"""Read what a report shows: the runs that its arguments name, with the seeds of each setting together."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from dstrain.errors import UserError
from dstrain.experts.library import Expert, Library
from dstrain.runs.folder import RunFolder
from dstrain.studies.groups import Group, Grouping, group_runs
from dstrain.studies.labels import canonical
from dstrain.studies.pages.history import MOST_POINTS, History, read_history
from dstrain.studies.runs import Run, find_runs
from dstrain.studies.scores import KeptScores
from dstrain.studies.sweeps.folder import find_sweep

_POINTS_IN_ALL = 800
_FEWEST_POINTS = 100


@dataclass(frozen=True)
class Series:
    """What a report gives one line and one row: the seeds of a run, of a library or of an expert."""

    name: str
    runs: list[Run] = field(default_factory=list)
    """An expert has none."""
    histories: list[History] = field(default_factory=list)
    """One for each seed, under the name of its run. A library has none."""
    labels: dict[str, str] = field(default_factory=dict)
    """The value of each setting that tells the series from the others."""

    @property
    def counted(self) -> list[Run]:
        """The runs that a table averages: the finished ones, if there are any."""
        return [run for run in self.runs if run.finished] or self.runs


@dataclass(frozen=True)
class Study:
    """All the runs of a report."""

    title: str
    runs: list[Run]
    """Those that have not begun too. Each is named by its path below the folder that all share."""
    series: list[Series]
    grouping: Grouping
    logs: KeptScores

    def are_alike(self, histories: Sequence[History], metric: str) -> bool:
        """Whether the runs measured a logged score in the same way, so that it may be averaged or ranked."""
        runs = {run.name: run for run in self.runs}
        having = [runs[history.name] for history in histories if metric in history.scores]
        return len({canonical(self.logs.conditions(run, metric)) for run in having}) < 2


def read_study(arguments: Sequence[str | Path]) -> Study:
    """Read runs, sweeps and libraries. Unlike a comparison, this groups runs that are still going too."""
    runs = find_runs(arguments)
    if early := next((run for run in runs if not (run.sweep or _has_begun(run))), None):
        raise UserError(f"{early.name} has not begun to train, so there is nothing to report yet.")
    shared = os.path.commonpath([run.folder.parent for run in runs] or [Path()])
    runs = [replace(run, name=str(run.folder.relative_to(shared)), problem=_problem(run)) for run in runs]
    begun = {run.name: run for run in runs if _has_begun(run)}
    # An unfinished library lacks experts, so it is not yet like the other seeds.
    grouping = group_runs(
        [replace(run, problem=None) if run.kind == "run" else run for run in begun.values()]
    )
    groups = [*grouping.groups, *(Group([begun[name]], {}, {}) for name in grouping.left_out)]
    series = []
    for group in groups:
        own = [begun[run.name] for run in group.runs]
        logged = [run for run in own if run.kind == "run"]
        histories = [read_history(run.name, RunFolder(run.folder), _points(len(groups))) for run in logged]
        series.append(Series(_name(group), own, histories, group.labels))
    title = ", ".join(dict.fromkeys(Path(argument).expanduser().resolve().name for argument in arguments))
    return Study(title, runs, series, grouping, KeptScores(groups))


def read_experts(libraries: Series) -> list[tuple[Series, Expert | None]]:
    """Return each expert of libraries that differ only in their seeds, described unless it is unfinished."""
    described: dict[str, Expert] = {}
    folders = defaultdict(list)
    for run in libraries.runs:
        library = Library(run.folder)
        experts = {expert.name: expert for expert in library.experts()}
        described |= experts
        for name in [*experts, *library.unfinished()]:
            folders[name].append((run.name, library.run(name)))

    def series(name: str) -> Series:
        trained = [(run, folder) for run, folder in folders[name] if folder.config.exists()]
        return Series(name, histories=[read_history(*each, _points(len(folders))) for each in trained])

    return [(series(name), described.get(name)) for name in sorted(folders)]


def _problem(run: Run) -> str | None:
    """Return why a run is unfinished, with the error that its sweep has recorded."""
    for sweep in filter(None, map(find_sweep, run.folder.parents[:2] if run.problem and run.sweep else ())):
        for listed in sweep.runs:
            if sweep.folder(listed) == run.folder and (error := sweep.attempt(listed).error):
                return f"{run.problem}: {error}"
    return run.problem


def _has_begun(run: Run) -> bool:
    return bool(run.settings) or run.kind == "library"


def _name(group: Group) -> str:
    first, *others = group.runs
    if not (others or (first.sweep and group.labels)):
        return first.name
    return group.label if group.labels else Path(group.name).name


def _points(lines: int) -> int:
    """Many curves get fewer points each, which keeps them apart and the page small."""
    return max(_FEWEST_POINTS, min(MOST_POINTS, _POINTS_IN_ALL // lines))
