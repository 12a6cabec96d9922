"""The on-disk layout of a library of experts, and the operations that read and change it.

A library holds `library.json`, a model folder for each expert under `experts/`, and the experts' run folders
under `runs/`. It has no index for concurrent writers to race for: an expert's folder appears whole, by a
rename, and so does one that replaces it.
"""

import errno
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
import xxhash
from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from dstrain.config.experts import LIBRARY_MARKER
from dstrain.config.loading import read_yaml
from dstrain.errors import DstrainError, UserError, did_you_mean, explaining_os_error, first_line
from dstrain.runs.folder import SWEEP_MARKER, RunFolder
from dstrain.runs.lock import live_holder
from dstrain.storage import atomic

FORMAT_VERSION = 2

Kind = Literal["bottleneck", "lora", "full"]
Stored = TypeVar("Stored", bound=BaseModel)

_ABOUT = "expert.json"
_KEYS = "keys.safetensors"


class BaseRecord(BaseModel):
    """The identity of a base model: its Hub name or path, its revision and a fingerprint of its weights."""

    name: str
    revision: str | None = None
    fingerprint: str


class EmbedderRecord(BaseModel):
    """The identity of the embedder that made a library's retrieval keys."""

    name: str
    signature: list[float]
    """The start of its embedding of a fixed text. Unlike a checksum, this covers pooling and scaling."""


class Manifest(BaseModel):
    """The content of library.json: the base model and the embedder that all the experts share."""

    format_version: int = FORMAT_VERSION
    base: BaseRecord
    embedder: EmbedderRecord


class Expert(BaseModel):
    """The description of one expert in a library, as stored in its expert.json."""

    format_version: int = FORMAT_VERSION
    """The version of the file's format. A newer one than this dstrain writes is refused."""
    name: str
    """The expert's name, usually that of its task. It can be any text."""
    kind: Kind
    """Whether the expert is a bottleneck adapter, a LoRA adapter or a fully tuned model."""
    keys: int
    """The number of retrieval keys stored with the expert."""
    examples: int | None = None
    """The number of training examples, or None for an expert that `experts add` copied in."""
    data: str | None = None
    """The fingerprint of the training examples, or None for an expert that `experts add` copied in."""
    key_texts: str | None = None
    """The fingerprint of the texts that the keys embed, for a trained expert. Version 1 lacks it."""


class ExpertExists(UserError):
    """The library already has an expert of that name."""


@dataclass(frozen=True)
class Library:
    """A folder of experts that share a base model and an embedder. The folder need not exist yet."""

    path: Path

    def exists(self) -> bool:
        return (self.path / LIBRARY_MARKER).is_file()

    @cached_property
    def manifest(self) -> Manifest:
        return _read(self.path / LIBRARY_MARKER, Manifest)

    def folder(self, name: str) -> Path:
        """Return the path of an expert's weights, which is an ordinary model or adapter folder."""
        return self.path / "experts" / _folder_name(name)

    def run(self, name: str) -> RunFolder:
        """Return the run folder in which an expert is trained."""
        return RunFolder(self.path / "runs" / _folder_name(name))

    def has(self, name: str) -> bool:
        """Return whether the library holds a finished expert of this name."""
        return self.folder(name).is_dir()

    def experts(self) -> list[Expert]:
        """Return the finished experts sorted by name, so that nothing depends on when each was added."""
        found = [_read(path / _ABOUT, Expert) for path in self.path.glob("experts/[!.]*") if path.is_dir()]
        if moved := next((expert.name for expert in found if not self.has(expert.name)), None):
            raise UserError(
                f"The folder of the expert {moved!r} was renamed. It must be {self.folder(moved)}."
            )
        return sorted({expert.name: expert for expert in found}.values(), key=lambda expert: expert.name)

    def expert(self, name: str) -> Expert:
        """Return a finished expert's description, or raise `UserError` if there is none of this name."""
        if not self.has(name):
            raise self._no_such(name)
        return _read(self.folder(name) / _ABOUT, Expert)

    def unfinished(self) -> list[str]:
        """Return the names of the experts whose training has begun but not finished."""
        configs = map(read_yaml, self.path.glob("runs/[!.]*/config.yaml"))
        return sorted(name for config in configs for name in config["experts"]["only"] if not self.has(name))

    def keys(self, name: str) -> np.ndarray:
        """Return an expert's retrieval keys, with the shape [keys, embedding width]."""
        path = self.folder(name) / _KEYS
        try:
            return load_file(path)["keys"]
        except (OSError, SafetensorError, KeyError) as error:
            raise _damaged(path, error) from None

    def create(self, manifest: Manifest) -> None:
        """Create the library unless it exists. The first writer wins, so check `self.manifest` afterwards."""
        self.check_place()
        if self.exists():
            return
        with explaining_os_error(f"Cannot write to the library {self.path}", UserError):
            self.path.mkdir(parents=True, exist_ok=True)
            atomic.create_json(self.path / LIBRARY_MARKER, manifest.model_dump())

    def recover(self) -> None:
        """Clear what killed writers left, and put back an expert whose replacement never arrived."""
        atomic.remove_abandoned(self.path / "experts")

    def check_place(self) -> None:
        """Refuse to make a library of a folder that holds something else."""
        names = ("run.json", SWEEP_MARKER, "config.json", "adapter_config.json", "experts", "runs")
        taken = next((name for name in names if (self.path / name).exists()), None)
        if taken and not self.exists():  # in this order, since another writer may be creating it
            raise UserError(f"{self.path} is not a library, but has a {taken}. Choose another folder.")

    def check_base(self, fingerprint: str, owner: str) -> None:
        """Raise `UserError` unless `fingerprint`, that of the model `owner`'s base, is the library's."""
        if fingerprint != self.manifest.base.fingerprint:
            raise UserError(
                f"{owner} has another base model than the library {self.path}, whose experts belong to the "
                f"weights that {self.manifest.base.name} had. Use that model, or another library."
            )

    @contextmanager
    def admitting(
        self, expert: Expert, keys: np.ndarray, scratch: Path | None = None, replace: bool = False
    ) -> Iterator[Path]:
        """Add an expert atomically: yield a path at which the caller must create the model's folder.

        If the block succeeds, the keys and the description are written there and the folder is renamed into
        the library. If the name has been taken by then, `ExpertExists` is raised, unless `replace` is set.
        `scratch` is where the folder is built, by default beside the other experts; it must be on the same
        file system.
        """
        folder = self.folder(expert.name)
        try:
            folder.parent.mkdir(exist_ok=True)
            self.recover()
            with atomic.drafting((scratch or folder.parent) / folder.name) as partial:
                yield partial
                _describe(partial, expert, keys)
                (atomic.publish if replace else _publish_new)(partial, folder)
        except OSError as error:
            if error.errno in (errno.EEXIST, errno.ENOTEMPTY):
                raise self.taken(expert.name) from None
            raise DstrainError(f"Cannot write to the library {self.path}: {error.strerror}.") from None

    def replace_keys(self, expert: Expert, keys: np.ndarray) -> None:
        """Give an expert new retrieval keys and a new description, and leave its weights alone."""
        with explaining_os_error(f"Cannot write to the library {self.path}"):
            _describe(self.folder(expert.name), expert, keys)

    def taken(self, name: str) -> ExpertExists:
        """Return, without raising it, the error that says the library already has the expert `name`."""
        return ExpertExists(
            f"{self.path} already has an expert {name!r}. Pass --replace, or choose another name."
        )

    def remove(self, *names: str) -> None:
        """Delete experts and their runs. If one is unknown or still in training, none is deleted.

        The runs go too, so that training such an expert again begins anew.
        """
        for name in names:
            if not (self.has(name) or self.run(name).path.exists()):
                raise self._no_such(name)
            if holder := live_holder(self.run(name).locks):
                raise UserError(f"The expert {name!r} is being trained by {holder}. End that job first.")
        for name in names:
            for folder in filter(Path.exists, (self.run(name).path, self.folder(name))):
                with explaining_os_error(f"Cannot remove {folder}", UserError):
                    atomic.discard(folder)

    def _no_such(self, name: str) -> UserError:
        names = [expert.name for expert in self.experts()]
        hint = did_you_mean(name, names) if names else "It has none yet."
        hint = hint if len(hint) < 200 else "`dstrain experts list` names those that it has."
        return UserError(f"{self.path} has no expert {name!r}. {hint}")


def library_at(path: str | Path) -> Library:
    """Return the `Library` at `path`, without checking that one exists there."""
    return Library(Path(path).expanduser().absolute())


def open_library(path: str | Path) -> Library:
    """Return the existing library at `path`. Raises `UserError` if it is missing, damaged or too new."""
    library = library_at(path)
    if not library.exists():
        raise UserError(f"{path} is not a library of experts. Give the `output` of `dstrain experts train`.")
    _ = library.manifest  # refuses a newer format
    return library


def _folder_name(name: str) -> str:
    """Make a safe folder name of any text. A digest separates names that would otherwise collide."""
    readable = re.sub(r"[^A-Za-z0-9]+", "_", name)[:48].strip("_") or "expert"
    return f"{readable}-{xxhash.xxh3_64_hexdigest(name.encode(errors='surrogatepass'))[:12]}"


def _describe(folder: Path, expert: Expert, keys: np.ndarray) -> None:
    """Write the keys and then the description, so that no description vouches for keys that are not there."""
    with atomic.writing(folder / _KEYS) as partial:
        partial.write_bytes(save({"keys": keys}))
    atomic.write_json(folder / _ABOUT, expert.model_dump())


def _publish_new(partial: Path, folder: Path) -> None:
    for written in [*partial.iterdir(), partial]:
        atomic.sync(written)
    partial.rename(folder)  # which never replaces a folder that has files
    atomic.sync(folder.parent)


def _read(path: Path, form: type[Stored]) -> Stored:
    try:
        values = json.loads(path.read_bytes())
        if values["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer dstrain. Upgrade dstrain to use it.")
        return form.model_validate(values)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(path, error) from None


def _damaged(path: Path, error: Exception) -> UserError:
    advice = "Restore it from a backup" + ("." if path.name == LIBRARY_MARKER else ", or delete its folder.")
    return UserError(f"{path} is damaged ({first_line(error)}). {advice}")
