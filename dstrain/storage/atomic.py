"""Write files and folders atomically, so that a killed process never leaves one half written.

Content is written under a hidden name that ends in `.partial`, synced to disk, and then renamed. What a
killed writer leaves is cleared by the next one that writes to the same folder.
"""

import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dstrain.errors import UserError
from dstrain.storage import liveness

_HIDDEN = re.compile(
    rf"\.(?P<name>.+)\.(?:(?P<tag>{liveness.TAG_PATTERN})-)?[0-9a-f]{{8,12}}\.(?P<kind>partial|previous)",
    re.S,
)
_LONGEST_NAME = 50  # characters of up to four bytes, so that the tag fits in a file name's 255 bytes


def sync(path: Path) -> None:
    """Call `fsync` on a file or a folder, so that its bytes or its entries are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Return a hidden, unique name beside `path`. It names no writer, so prefer `drafting`."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a hidden path beside `path`, at which to create a file or a folder and from which to rename it.

    Whatever is still there after the block is deleted. If this process is killed, a later one deletes it.
    """
    remove_abandoned(path.parent, [path.name])
    partial = _tagged(path, "partial")
    try:
        with liveness.heartbeat(partial):
            yield partial
    finally:
        remove(partial)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to create a file or a folder, and publish it as `path` on success."""
    with drafting(path) as partial:
        yield partial
        publish(partial, path)


def publish(partial: Path, path: Path) -> None:
    """Commit the finished file or folder `partial`: sync it, and rename it over `path`.

    A folder with content has to be renamed aside first, so `path` is missing for a moment. After a kill in
    that moment, `remove_abandoned` and `remove_partials` put it back.
    """
    for written in [*partial.rglob("*"), partial]:
        sync(written)
    previous = None
    if partial.is_dir() and path.is_dir() and (path.is_symlink() or any(path.iterdir())):
        with suppress(OSError):
            os.utime(path)  # or it would look abandoned from another node
        previous = path.rename(_tagged(path, "previous"))
    try:
        partial.replace(path)
        sync(path.parent)
    finally:
        if previous:
            _clear(previous, path)


def discard(path: Path) -> None:
    """Delete a folder after renaming it to a hidden name, so that it is never seen half deleted."""
    remove(path.rename(_tagged(path, "partial")))


def remove_abandoned(folder: Path, names: Collection[str] | None = None) -> None:
    """Clear what killed writers left in `folder`, and leave alone what a live one, on any node, is writing.

    Args:
        names: For a folder that is not dstrain's own, the names that dstrain writes there. An entry that has
            no writer's tag and is for another name may be another program's, and stays.
    """
    for entry, name, tag in _hidden_entries(folder):
        with suppress(OSError):  # another writer is clearing it too, or it is another user's
            if (tag or names is None or name in names) and liveness.is_abandoned(entry, tag):
                _clear(entry, folder / name)


def remove_partials(folder: Path, names: Collection[str] | None = None) -> None:
    """Clear what killed writers of `names`, or of any name, left in `folder`. None may be at work."""
    for entry, name, _ in _hidden_entries(folder):
        if names is None or name in names:
            with suppress(OSError):
                _clear(entry, folder / name)


def _tagged(path: Path, kind: str) -> Path:
    name = path.name if kind == "previous" else path.name[:_LONGEST_NAME]
    return path.with_name(f".{name}.{liveness.own_tag()}-{uuid.uuid4().hex[:8]}.{kind}")


def _hidden_entries(folder: Path) -> Iterator[tuple[Path, str, str | None]]:
    """Yield each temporary entry in `folder`, with the name that it is for and its writer's tag."""
    with suppress(OSError):
        for entry in folder.iterdir():
            if match := _HIDDEN.fullmatch(entry.name):
                yield entry, match["name"], match["tag"]


def _clear(entry: Path, path: Path) -> None:
    """Delete a temporary entry, unless it is what `path` held before a replacement that never came."""
    if entry.suffix == ".previous" and not path.exists():
        entry.rename(path)
    else:  # renamed first, so that no half of it is ever published or put back
        remove(entry.rename(_tagged(path, "partial")))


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
    write_text(path, _json_text(value))


def remove(path: Path) -> None:
    """Delete a file or a folder tree, if it exists. Errors in deleting a tree are ignored."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise `UserError` if `path` cannot be written, so that this shows before the slow work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write the file {path}. Choose another place for it.")


def require_new_folder(output: str | Path) -> Path:
    """Return the absolute path of `output`, refusing a file or a non-empty folder. Nothing is created."""
    target = Path(output).expanduser().resolve()
    if target.exists() and (target.is_file() or any(target.iterdir())):
        raise UserError(f"{output} already exists. Choose a new folder, or remove that one.")
    return target


def create_json(path: Path, value: Any) -> bool:
    """Create a JSON file unless it exists, and return whether this call did. Of racing writers, one wins."""
    with drafting(path) as draft:
        draft.write_text(_json_text(value), encoding="utf-8")
        sync(draft)
        try:
            os.link(draft, path)  # unlike a rename this fails if the name exists, on NFS too
        except FileExistsError:
            return False
    sync(path.parent)
    return True


def _json_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False) + "\n"
