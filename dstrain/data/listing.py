"""List the files below a folder or in a zip archive, and name those that may hold data but are not read."""

import logging
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dstrain.data.formats.archive import AnyPath, is_zip, open_zip
from dstrain.data.formats.file import data_suffix
from dstrain.errors import UserError, explaining_os_error

_PAPER = re.compile(
    r"(?i)([._]|~\$).*|(readme|licen[cs]e|notice|citation|requirements)\b.*|(dataset_(infos?|dict)|state)\.json"
)
_HIDDEN = re.compile(r"(\.|~\$).*|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata|Thumbs\.db|desktop\.ini")
_PLAIN_PAPER = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation|requirements)(\b.*\.(md|rst|cff|bib|pdf|html)|\.txt|[^.]*)"
    r"|dataset_(infos?|dict)\.json"
)
_NEVER_DATA = (".py", ".pyc", ".sh", ".ipynb", ".lock", ".md5", ".sha1", ".sha256", ".crc")
_MOST_NAMED = 10

log = logging.getLogger(__name__)


class File(NamedTuple):
    """A file with its path from the folder that was listed."""

    name: str
    path: AnyPath


class Listing(NamedTuple):
    """What is below a folder, in name order."""

    files: list[File]
    """The files, of any extension, that are neither papers nor code."""
    doubtful: list[str]
    """What is passed over although it may hold data: a linked folder, or a name such as `_old.csv`."""


def is_hidden(name: str) -> bool:
    """Return whether a file or folder is one that a system or a program keeps for itself."""
    return bool(_HIDDEN.fullmatch(name))


def is_paper(name: str) -> bool:
    """Return whether a name is that of a README, a licence or the like, or is marked as not to be read."""
    return bool(_PAPER.fullmatch(name))


def is_doubtful(name: str) -> bool:
    """Return whether a file that is passed over as a paper may hold data all the same."""
    is_harmless = is_hidden(name) or _PLAIN_PAPER.fullmatch(name) or name.lower().endswith(_NEVER_DATA)
    return is_paper(name) and not is_harmless


def list_folder(folder: AnyPath) -> Listing:
    """List a folder with all below it. A zip archive in a folder on disk counts as a subfolder."""
    listing = Listing([], [])
    for parts, path in _walk(folder, ()):
        name = "/".join(parts)
        if any(map(is_hidden, parts)) or data_suffix(path) in _NEVER_DATA:
            continue
        if path.is_dir() or any(map(is_paper, parts[:-1])) or is_doubtful(parts[-1]):
            listing.doubtful.append(name)
        elif not is_paper(parts[-1]):
            listing.files.append(File(name, path))
    return listing


def _walk(folder: AnyPath, above: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], AnyPath]]:
    """Yield each file, and each link to a folder, with the parts of its path."""
    if isinstance(folder, zipfile.Path):
        members = [name for name in folder.root.namelist() if name.startswith(folder.at) and name[-1:] != "/"]
        for parts, name in sorted((PurePosixPath(name[len(folder.at) :]).parts, name) for name in members):
            yield (*above, *parts), zipfile.Path(folder.root, name)
        return
    with explaining_os_error(f"{folder} cannot be read", UserError):
        paths = sorted(folder.iterdir())
    for path in paths:
        parts = (*above, path.name)
        if is_hidden(path.name):
            continue
        if path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path, parts)
        elif is_zip(path) and path.is_file() and not any(map(is_paper, parts)):
            with open_zip(path) as archive:
                yield from _walk(zipfile.Path(archive), parts)
        else:
            yield parts, path


def warn_of_unread(place: AnyPath, names: Sequence[str]) -> None:
    """Name the files of a folder, an archive or a glob that are not read."""
    if names:
        more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
        log.warning(
            "%s: not read: %s. If one holds data, name it as a source of its own, or convert it.",
            place,
            ", ".join(sorted(names)[:_MOST_NAMED]) + more,
        )


def warn_of_copies(folder: AnyPath, files: Sequence[AnyPath]) -> None:
    """Warn if one name is read in two forms, as when an archive lies beside what was unpacked from it."""
    seen: dict[str, AnyPath] = {}
    for path in files:
        stem = path.name[: path.name.lower().rindex(data_suffix(path))]
        other, seen[stem] = seen.get(stem), path
        if other and (
            str(other.parent) == str(path.parent) or isinstance(other, Path) != isinstance(path, Path)
        ):
            log.warning(
                "%s: both %s and %s are read. If they hold the same rows, move one away.", folder, other, path
            )
            return
