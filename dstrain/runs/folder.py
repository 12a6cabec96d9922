"""Where a run keeps what."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.errors import UserError, explaining_os_error, similar_path
from dstrain.runs.jsonl import truncate_after
from dstrain.storage import atomic

FORMAT_VERSION = 1


def _entry(name: str) -> Any:
    return property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    marker = _entry("run.json")
    config = _entry("config.yaml")
    metrics = _entry("metrics.jsonl")
    samples = _entry("samples.jsonl")
    starts = _entry("starts.jsonl")
    """A line for the first start and for each resume."""
    architecture = _entry("architecture")
    """The base model's config and tokenizer, so that an export needs no network."""
    checkpoints = _entry("checkpoints")
    damaged = _entry("damaged")
    model = _entry("model")
    logs = _entry("logs")
    locks = _entry("locks")

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """In rising order. By name, since file times lie."""
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def is_run(self) -> bool:
        if not self.marker.is_file():
            return False
        try:
            version = json.loads(self.marker.read_bytes())["format_version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f'{self.marker} is damaged. It should hold {{"format_version": 1}}.') from None
        if version > FORMAT_VERSION:
            raise UserError(f"{self.path} was written by a newer dstrain. Upgrade dstrain to use it.")
        return True

    def create(self) -> None:
        """Make the folder a run's, unless that would overwrite somebody's files."""
        ours = self.config, self.metrics, self.samples, self.architecture, self.checkpoints, self.model
        failure = f"Cannot write to the output folder {self.path}"
        with explaining_os_error(failure, UserError, "Choose another `output`."):
            if not self.is_run():
                if taken := next((path for path in ours if path.exists()), None):
                    raise UserError(
                        f"{self.path} is not a dstrain run, but has a {taken.name}. Choose another output."
                    )
                self.path.mkdir(parents=True, exist_ok=True)
                atomic.write_json(self.marker, {"format_version": FORMAT_VERSION})
            for folder in (self.checkpoints, self.logs, self.locks):
                folder.mkdir(exist_ok=True)

    def rewind(self, step: int) -> None:
        """Forget what was logged after the checkpoint of `step`. From 0, forget the baseline too."""
        for path in filter(Path.exists, (self.metrics, self.samples, self.starts)):
            truncate_after(path, step)
        for folder in (self.path, self.checkpoints):
            atomic.remove_partials(folder)


def open_run(path: str | Path) -> RunFolder:
    folder = RunFolder(Path(path).expanduser())
    if folder.is_run():
        return folder
    if (folder.path / LIBRARY_MARKER).is_file():
        raise UserError(
            f"{path} is a library of experts. Their run folders are in its runs/, and their finished models "
            "in its experts/."
        )
    raise UserError(
        f"{path} is not a run folder. Give the `output` of a training config.{similar_path(path)}"
    )
