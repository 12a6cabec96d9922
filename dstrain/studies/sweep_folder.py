"""The folder of a sweep: the list of its runs, each of which is an ordinary run folder or library in it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dstrain.errors import UserError

SWEEP_MARKER = "sweep.json"
FORMAT_VERSION = 1


class SweepRun(BaseModel):
    """One combination of a sweep's settings, with one seed."""

    name: str
    """The run's folder, below the sweep's."""
    settings: dict[str, Any]
    """The value of each varied key."""
    seed: int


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
