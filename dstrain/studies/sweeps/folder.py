"""The folder of a sweep: the list of its runs, each of which is an ordinary run folder or library in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.errors import UserError, explaining_os_error
from dstrain.runs.folder import SWEEP_MARKER, RunFolder
from dstrain.storage import atomic

FORMAT_VERSION = 1


class SweepRun(BaseModel):
    """One combination of a sweep's settings, with one seed."""

    name: str
    """The run's folder, below the sweep's."""
    settings: dict[str, Any]
    """The value of each varied key."""
    seed: int


class Attempt(BaseModel):
    """How the latest try at a run went. A run that fails early has no folder of its own to tell."""

    job: str | None = None
    """The Slurm job, as `ARRAY_TASK`."""
    error: str | None = None
    finished: bool = False


class _Marker(BaseModel):
    format_version: int
    runs: list[SweepRun] = []


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's runs, including those that have not begun."""

    path: Path
    runs: list[SweepRun]

    def folder(self, run: SweepRun) -> Path:
        return self.path / run.name

    def attempt(self, run: SweepRun) -> Attempt:
        try:
            return Attempt.model_validate_json(self._attempt_file(run).read_bytes())
        except (OSError, ValidationError):
            return Attempt()

    def record(self, run: SweepRun, attempt: Attempt) -> None:
        _write(self._attempt_file(run), attempt)

    def _attempt_file(self, run: SweepRun) -> Path:
        return self.path / "attempts" / f"{run.name}.json"


def find_sweep(path: str | Path) -> SweepFolder | None:
    """Return the sweep at `path`, or None if `path` is not a sweep's folder."""
    file = Path(path).expanduser() / SWEEP_MARKER
    if not file.is_file():
        return None
    try:
        marker = _Marker.model_validate_json(file.read_bytes())
    except ValidationError:
        raise UserError(f"{file} is damaged. Delete it, and run the same `dstrain sweep` again.") from None
    if marker.format_version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dstrain. Upgrade dstrain to use it.")
    return SweepFolder(file.parent, marker.runs)


def sweep_at(path: Path) -> SweepFolder:
    """Return the sweep at `path`, or one without runs if a sweep may begin there. This writes nothing."""
    if RunFolder(path).is_run() or (path / LIBRARY_MARKER).exists():
        raise UserError(f"{path} holds a single run or library. Give the sweep another: output=FOLDER.")
    return find_sweep(path) or SweepFolder(path, [])


def add_runs(path: Path, runs: Sequence[SweepRun]) -> SweepFolder:
    """List `runs` in the sweep at `path`. Its earlier runs stay, if they have begun or may be in a queue."""
    sweep, names = sweep_at(path), {run.name for run in runs}

    def stays(run: SweepRun) -> bool:
        attempt = sweep.attempt(run)
        return run.name in names or sweep.folder(run).exists() or bool(attempt.job and not attempt.error)

    listed = list({run.name: run for run in (*filter(stays, sweep.runs), *runs)}.values())
    if listed != sweep.runs:
        _write(path / SWEEP_MARKER, _Marker(format_version=FORMAT_VERSION, runs=listed))
    return SweepFolder(path, listed)


def _write(file: Path, content: BaseModel) -> None:
    with explaining_os_error(f"Cannot write {file}", UserError):
        file.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_json(file, content.model_dump())
