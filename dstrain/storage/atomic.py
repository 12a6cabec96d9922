"""Write files and folders atomically, so that a killed process never leaves one half written.

Content is written under a hidden name that ends in `.partial`, synced to disk, and then renamed.
"""

import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dstrain.errors import UserError


def sync(path: Path) -> None:
    """Call `fsync` on a file or a folder, so that its bytes or its entries are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Return a hidden, unique name beside `path`, for content that is still being written or deleted."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_partials(folder: Path) -> None:
    """Delete the `.partial` entries that killed writers left. Nothing else may be writing to `folder`."""
    for path in folder.glob(".*.partial"):
        remove(path)


def discard(path: Path) -> None:
    """Delete a folder after renaming it to a hidden name, so that it is never seen half deleted."""
    remove(path.rename(partial_path(path)))


def publish(partial: Path, path: Path) -> None:
    """Commit the finished file or folder `partial`: sync it, and rename it over `path`.

    An existing folder has to be renamed aside first, so `path` is missing for a moment.
    """
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    previous = path.rename(partial_path(path)) if path.is_dir() and partial.is_dir() else None
    partial.replace(path)
    sync(path.parent)
    if previous:
        remove(previous)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a folder, and publish it as `path` on success."""
    partial = partial_path(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def wait_for_path(path: Path, seconds: float = 20) -> bool:
    """Wait up to `seconds` for a file that another node has created, since a network file system may lag.

    Returns whether the file exists.
    """
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 text file atomically."""
    with writing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    """Write `value` as an indented JSON file, atomically."""
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def remove(path: Path) -> None:
    """Delete a file or a folder tree, if it exists. Errors in deleting a tree are ignored."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def require_new_folder(output: str | Path) -> Path:
    """Return the absolute path of `output`, refusing a file or a non-empty folder. Nothing is created."""
    target = Path(output).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{output} already exists. Choose a new folder, or remove that one.")
    return target


def create_json(path: Path, value: Any) -> bool:
    """Create a JSON file unless it exists, and return whether this call did. Of racing writers, one wins."""
    draft = partial_path(path)
    try:
        write_json(draft, value)
        os.link(draft, path)  # unlike a rename this fails if the name exists, on NFS too
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
