"""Define the layout of a run folder (a config's `output`), and create, open and rewind such folders."""

import errno
import json
import os
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.errors import UserError, explaining_os_error, similar_path
from dstrain.runs.jsonl import truncate_after
from dstrain.storage import atomic

FORMAT_VERSION = 1
SWEEP_MARKER = "sweep.json"
"""The list of runs, whose presence makes a folder a sweep."""


def _entry(name: str) -> Any:
    """Return a property that gives the path of `name` inside the run folder."""
    return property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    """The paths of a run's files and subfolders. Constructing it touches nothing on disk."""

    path: Path

    marker = _entry("run.json")
    """Marks the folder as a dstrain run, and holds the version of its layout."""
    config = _entry("config.yaml")
    metrics = _entry("metrics.jsonl")
    """A line for each training step."""
    samples = _entry("samples.jsonl")
    """A line for each validation, with its scores and sample generations."""
    starts = _entry("starts.jsonl")
    """A line for the first start and for each resume."""
    architecture = _entry("architecture")
    """The base model's config and tokenizer, so that an export needs no network."""
    checkpoints = _entry("checkpoints")
    damaged = _entry("damaged")
    """Checkpoints that failed verification at a resume, and were moved aside."""
    model = _entry("model")
    """The exported model, once the run has finished."""
    logs = _entry("logs")
    locks = _entry("locks")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """List the steps of the committed checkpoints, ascending. File times are unreliable: names decide."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def is_run(self) -> bool:
        """Whether the folder has a run's marker. Raises `UserError` for a damaged or too new marker."""
        if not self.marker.is_file():
            return False
        try:
            version = json.loads(self.marker.read_bytes())["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f'{self.marker} is damaged. It should hold {{"format_version": 1}}.') from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer dstrain. Upgrade dstrain to use it.")
        return True

    def check_place(self) -> None:
        """Refuse a folder that cannot be written, or another folder whose files a run would overwrite."""
        ours = self.config, self.metrics, self.samples, self.architecture, self.checkpoints, self.model
        with self._explaining():
            if (self.path / SWEEP_MARKER).exists():
                raise UserError(f"{self.path} holds a sweep. Use `dstrain sweep`, or choose another output.")
            if not self.is_run() and (taken := next((path for path in ours if path.exists()), None)):
                raise UserError(
                    f"{self.path} is not a dstrain run, but has a {taken.name}. Choose another output."
                )
            nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
            if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
                code = errno.EACCES if nearest.is_dir() else errno.ENOTDIR
                raise OSError(code, os.strerror(code))

    def create(self) -> None:
        """Create the run folder unless it exists, once `check_place` has passed."""
        self.check_place()
        with self._explaining():
            if not self.is_run():
                self.path.mkdir(parents=True, exist_ok=True)
                atomic.write_json(self.marker, {"format_version": FORMAT_VERSION})
            for folder in (self.checkpoints, self.logs, self.locks):
                folder.mkdir(exist_ok=True)

    def rewind(self, step: int) -> None:
        """Drop the log lines of steps after `step`, and delete what killed writers left half written.

        For step 0 every line goes, including the validation from before training.
        """
        for path in (self.metrics, self.samples, self.starts):
            truncate_after(path, step)
        for folder in (self.path, self.checkpoints):
            atomic.remove_partials(folder)

    def _explaining(self) -> AbstractContextManager[None]:
        failure = f"Cannot write to the output folder {self.path}"
        return explaining_os_error(failure, UserError, "Choose another `output`.")


def open_run(path: str | Path) -> RunFolder:
    """Return the existing run folder at `path`, or raise `UserError` if `path` is not one."""
    folder = RunFolder(Path(path).expanduser())
    if folder.is_run():
        return folder
    if (folder.path / LIBRARY_MARKER).is_file():
        raise UserError(
            f"{path} is a library of experts. Their run folders are in its runs/, and their finished models "
            "in its experts/."
        )
    if (folder.path / SWEEP_MARKER).is_file():
        raise UserError(f"{path} is a sweep. Name one of the runs in it, which `dstrain status` lists.")
    raise UserError(
        f"{path} is not a run folder. Give the `output` of a training config.{similar_path(path)}"
    )
