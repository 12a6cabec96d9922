"""Where a run keeps what."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.errors import UserError, similar_path
from dstrain.runs.jsonl import truncate_after
from dstrain.storage import atomic

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def marker(self) -> Path:
        return self.path / "run.json"

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def starts(self) -> Path:
        """A line for the first start and for each resume."""
        return self.path / "starts.jsonl"

    @property
    def architecture(self) -> Path:
        """The base model's config and tokenizer, so that an export needs no network."""
        return self.path / "architecture"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def damaged(self) -> Path:
        return self.path / "damaged"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def locks(self) -> Path:
        return self.path / "locks"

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
        try:
            if not self.is_run():
                ours = (
                    self.config,
                    self.metrics,
                    self.samples,
                    self.architecture,
                    self.checkpoints,
                    self.model,
                )
                if taken := next((path for path in ours if path.exists()), None):
                    raise UserError(
                        f"{self.path} is not a dstrain run, but has a {taken.name}. Choose another output."
                    )
                self.path.mkdir(parents=True, exist_ok=True)
                atomic.write_json(self.marker, {"format_version": FORMAT_VERSION})
            for folder in (self.checkpoints, self.logs, self.locks):
                folder.mkdir(exist_ok=True)
        except OSError as error:
            raise UserError(
                f"Cannot write to the output folder {self.path}: {error.strerror}. Choose another `output`."
            ) from None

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
