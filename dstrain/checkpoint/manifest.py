"""Write, read and verify a checkpoint's `manifest.json`, which lists its tensors and its files' checksums."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from dstrain.errors import UserError
from dstrain.storage import atomic

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"


class Damage(Exception):
    """A checkpoint's file is missing or corrupt. The message says which file, and how."""


class FileRecord(BaseModel):
    """The size in bytes and the checksum that a checkpoint's file had when it was written."""

    size: int
    xxh3_128: str

    def verify(self, path: Path, checksum: bool) -> None:
        """Raise `Damage` if the file is missing, has another size or, with `checksum`, other content."""
        if not path.is_file():
            raise Damage(f"{path.name} is missing")
        if (size := path.stat().st_size) != self.size:
            raise Damage(f"{path.name} has {size:,} bytes instead of {self.size:,}")
        if not checksum:
            return
        with path.open("rb") as file:
            if hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() != self.xxh3_128:
                raise Damage(f"{path.name} does not match its checksum")


class Manifest(BaseModel):
    """The index of a checkpoint: its step, the shapes of its weights, and the files that hold them."""

    format_version: int = FORMAT_VERSION
    step: int
    updates: int
    """Adam's step count, which leaves out skipped steps."""
    ranks: int
    """The number of ranks that wrote the checkpoint, and so of its shard files."""
    shapes: dict[str, tuple[int, ...]]
    """The unsharded shape of each trained weight."""
    files: dict[str, FileRecord]
    run: dict[str, Any]
    """The run's `RunRecord` as JSON values, which this package does not interpret."""

    def write(self, folder: Path) -> None:
        """Write or replace `manifest.json` in `folder`, with a checksum of its own content."""
        values = self.model_dump(mode="json")
        atomic.write_text(folder / FILE_NAME, json.dumps({**values, "checksum": _checksum(values)}) + "\n")


def read_manifest(folder: Path) -> Manifest:
    """Read the manifest of the checkpoint in `folder`, without checking the files that it lists.

    Raises:
        Damage: The manifest is missing, cannot be parsed or fails its checksum.
        UserError: A newer dstrain wrote the checkpoint.
    """
    try:
        values = json.loads((folder / FILE_NAME).read_bytes())
        stated = values.pop("checksum")
    except FileNotFoundError:
        raise Damage(f"{FILE_NAME} is missing") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damage(f"{FILE_NAME} cannot be parsed") from None
    if stated != _checksum(values):
        raise Damage(f"{FILE_NAME} does not match its checksum")
    if values["format_version"] > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer dstrain. Upgrade dstrain to read it.")
    return Manifest.model_validate(values)


def find_damage(folder: Path, part: int = 0, parts: int = 1, *, checksums: bool = True) -> str | None:
    """Verify a checkpoint's files, and describe the first fault, or return None if there is none.

    Args:
        part: Which of `parts` disjoint sets of files to verify, counted from 0.
        parts: The number of callers, such as ranks, that share the work.
        checksums: Whether to read and hash each file, or only to check its size.
    """
    try:
        for name, record in sorted(read_manifest(folder).files.items())[part::parts]:
            record.verify(folder / name, checksums)
    except Damage as damage:
        return str(damage)
    return None


def _checksum(values: dict[str, Any]) -> str:
    """Hash a manifest. Every format version must do it this way, or a newer manifest would look damaged."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
