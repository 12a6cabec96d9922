"""`manifest.json`: what a checkpoint holds, and the checksums that prove it whole."""

import hashlib
import json
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel

from dstrain.errors import UserError

FORMAT_VERSION = 1
FILE_NAME = "manifest.json"


class Damage(Exception):
    """A checkpoint is not what was written. The message says which file, and how."""


class FileRecord(BaseModel):
    size: int
    xxh3_128: str

    def verify(self, path: Path, checksum: bool) -> None:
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
    format_version: int = FORMAT_VERSION
    step: int
    updates: int
    """Adam's step count, which leaves out skipped steps."""
    ranks: int
    shapes: dict[str, tuple[int, ...]]
    files: dict[str, FileRecord]
    run: dict[str, Any]
    """The training layer's own record."""

    def write(self, folder: Path) -> None:
        values = self.model_dump(mode="json")
        (folder / FILE_NAME).write_text(json.dumps({**values, "checksum": _checksum(values)}) + "\n")


def read_manifest(folder: Path) -> Manifest:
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
    """What is wrong with a checkpoint, if anything. Ranks can each take a part of its files."""
    try:
        for name, record in sorted(read_manifest(folder).files.items())[part::parts]:
            record.verify(folder / name, checksums)
    except Damage as damage:
        return str(damage)
    return None


def _checksum(values: dict[str, Any]) -> str:
    """Every format version must keep this rule: it is how a newer manifest is told from a damaged one."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
