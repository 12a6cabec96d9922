"""Write files and folders so that a kill at any moment leaves the old content or the new."""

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
    """Wait until a file's bytes, or a folder's entries, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """A hidden, unique name beside `path`, for content that is not whole."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def remove_partials(folder: Path) -> None:
    """Clear what killed writers left. Only for a caller that owns `folder`."""
    for path in folder.glob(".*.partial"):
        remove(path)


def discard(path: Path) -> None:
    """Remove a folder in such a way that it is never seen half empty."""
    remove(path.rename(partial_path(path)))


def publish(partial: Path, path: Path) -> None:
    """Give finished content its name, in place of what had that name."""
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    previous = path.rename(partial_path(path)) if path.is_dir() and partial.is_dir() else None
    partial.replace(path)
    sync(path.parent)
    if previous:
        remove(previous)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a name at which to make a file or a folder. It becomes `path` if the block succeeds."""
    partial = partial_path(path)
    try:
        yield partial
        publish(partial, path)
    finally:
        remove(partial)


def appears(path: Path, seconds: float = 20) -> bool:
    """Whether a file that another node has made shows here. A network file system may lag."""
    deadline = time.monotonic() + seconds
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def write_text(path: Path, text: str) -> None:
    with writing(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def new_folder(output: str | Path) -> Path:
    target = Path(output).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{output} already exists. Choose a new folder, or remove that one.")
    return target


def create_json(path: Path, value: Any) -> bool:
    """Write the file unless it exists, and say whether this call did. Of several writers, one succeeds."""
    draft = partial_path(path)
    try:
        write_json(draft, value)
        os.link(draft, path)  # unlike a rename this fails if the name exists, on NFS too
    except FileExistsError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    return True
