"""Zip archives, whose members are read in place."""

import zipfile
from collections import Counter
from pathlib import Path

from dstrain.data.formats.expansion import check_expansion
from dstrain.errors import UserError, explaining_os_error

AnyPath = Path | zipfile.Path
"""A file or a folder, on disk or in a zip archive."""


def is_zip(path: AnyPath) -> bool:
    """Return whether a path on disk is named as a zip archive. One within an archive is not opened."""
    return isinstance(path, Path) and path.suffix.lower() == ".zip"


def open_zip(path: Path) -> zipfile.ZipFile:
    """Open an archive, or raise `UserError`."""
    try:
        with explaining_os_error(f"{path} cannot be read", UserError):
            archive = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise UserError(f"{path} is cut short or damaged, or no zip archive. Copy it again.") from None
    for name, count in Counter(archive.namelist()).most_common(1):
        if count > 1 and not name.endswith("/"):
            archive.close()
            raise UserError(f"{path} holds {count} files called {name}. Pack it again with one of them.")
    return archive


def stored_size(path: AnyPath) -> int:
    """Return the number of bytes that a file takes on disk, or in its archive."""
    return path.stat().st_size if isinstance(path, Path) else path.root.getinfo(path.at).compress_size


def check_member(member: zipfile.Path) -> None:
    """Refuse a member that cannot be unpacked, or not a little at a time."""
    info, advice = member.root.getinfo(member.at), "Unpack the archive."
    if info.flag_bits & 1:
        raise UserError(f"{member} is protected by a password. {advice}")
    if info.compress_type in (zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA):  # zipfile does not bound their output
        check_expansion(str(member), info.file_size, info.compress_size, advice)
    elif info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise UserError(f"{member} is packed by a method that is not read, such as Deflate64. {advice}")
