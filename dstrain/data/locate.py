"""Resolve a source's path, which is a file, a glob, or a folder or zip archive with splits, to its files."""

import glob
import json
import logging
import re
import textwrap
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Literal

from dstrain.config.data import DATA_SUFFIXES, Source
from dstrain.data.formats.archive import AnyPath, is_zip, open_zip
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.record import MAX_ROW_CHARACTERS
from dstrain.data.listing import is_doubtful, is_hidden, is_paper, list_folder, warn_of_copies, warn_of_unread
from dstrain.errors import UserError, did_you_mean, similar_path

Purpose = Literal["train", "valid", "test"]
"""What the data is read for. It chooses the split where a source has several and names none."""

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval"), "valid"),
    **dict.fromkeys(("test", "testing"), "test"),
}

log = logging.getLogger(__name__)


def find_files(source: Source, purpose: Purpose) -> list[AnyPath]:
    """Return a local source's files, in an order that does not depend on the file system.

    A folder or a zip archive may hold plain data files, the output of `datasets`' save_to_disk, or
    Super-NaturalInstructions. The archive of a file that is returned is closed.
    """
    path = Path(source.path).expanduser()
    if source.revision:
        raise UserError(f"{source.path} is not on the Hub, so it has no revision. Take that setting out.")
    if path.is_dir():
        return _folder_files(path, source, purpose)
    files = [existing_file(source.path)] if path.exists() or not is_glob(source.path) else _matches(path)
    if (source.split or source.subset) and not all(map(is_zip, files)):
        raise UserError(f"{source.path} is not a folder or a Hub name, so it has no splits or subsets.")
    if path.name.endswith("_tasks.txt") and (tasks := path.absolute().parents[2] / "tasks").is_dir():
        return _listed_tasks(path, tasks)
    found: list[AnyPath] = []
    for file in files:
        found += _zip_files(file, source, purpose) if is_zip(file) else [file]
    return found


def single_file(name: str) -> AnyPath:
    """Return one of two aligned files: a regular file, or all that a zip archive holds."""
    if not is_zip(path := existing_file(name)):
        return path
    with open_zip(path) as archive:
        files = list_folder(zipfile.Path(archive)).files
    if len(files) != 1:
        raise UserError(
            f"{name} holds {len(files)} files, so it cannot be one of two aligned files. Unpack it."
        )
    return files[0].path


def existing_file(name: str) -> Path:
    """Return the path of a regular file, or raise a `UserError` that suggests a similar name."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.exists():
        raise UserError(f"{name} is not a regular file. Data is read more than once, so save it to one.")
    raise UserError(f"The data file {name} does not exist.{similar_path(name)}")


def choose_split(source: Source, available: Collection[str], purpose: Purpose) -> str:
    """Return the split that the source names, or else the one of `available` that suits `purpose`.

    Synonyms such as "dev" and "validation" match, and "test" falls back to the validation split. Training
    never takes a validation or test split unless the source names it.

    Example:
        >>> choose_split(Source(path="corpus"), ["train", "dev"], "test")
        'dev'
    """
    if source.split in available:
        return str(source.split)
    if not source.split and len(available) == 1:
        (only,) = available
        if purpose != "train" or _kind(only) not in ("valid", "test"):
            return only
    wanted = [_SPLITS.get(source.split)] if source.split else [purpose] + ["valid"] * (purpose == "test")
    for kind in filter(None, wanted):
        if len(matches := [split for split in available if _kind(split) == kind]) == 1:
            return matches[0]
    raise UserError(
        f"{source.path} has no split '{source.split or purpose}'; it has {', '.join(sorted(available))}. "
        f"Name one, as in {{path: {source.path}, split: {max(available)}}} "
        f"(with --input or --data: --data-option split={max(available)})."
    )


def _kind(name: str) -> str | None:
    """Return "train", "valid" or "test" if a word in `name` says so, and else None."""
    return next((_SPLITS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLITS), None)


def is_glob(name: str) -> bool:
    return glob.escape(name) != name


def _matches(pattern: Path) -> list[Path]:
    found = map(Path, glob.glob(str(pattern), recursive=True))  # noqa: PTH207 (the pattern may be absolute)
    files = sorted(path for path in found if not path.is_dir())
    warn_of_unread(pattern, [path.name for path in files if is_doubtful(path.name)])
    if files := [existing_file(str(path)) for path in files if not is_paper(path.name)]:
        return files
    raise UserError(f"No data file matches {pattern}.")


def _zip_files(path: Path, source: Source, purpose: Purpose) -> list[AnyPath]:
    with open_zip(path) as archive:
        folder = zipfile.Path(archive)
        listing = list_folder(folder)
        if len(listing.files) == 1 and not (source.split or source.subset):
            warn_of_unread(path, listing.doubtful)
            return [listing.files[0].path]  # as if the file itself were named
        # Zipping a folder puts it, and not its content, at the top.
        names = [name for name in archive.namelist() if not any(map(is_hidden, PurePosixPath(name).parts))]
        top, *others = {name.partition("/")[0] for name in names if not name.endswith("/")} or [""]
        if not others and top not in (source.subset, source.split) and (folder / top).is_dir():
            folder /= top
        return _folder_files(folder, source, purpose)


def _folder_files(folder: AnyPath, source: Source, purpose: Purpose) -> list[AnyPath]:
    if (folder / "tasks").is_dir() and (folder / "splits").is_dir():
        lists = _subfolder(folder / "splits", source.subset or "default").iterdir()
        if splits := {p.name.removesuffix("_tasks.txt"): p for p in lists if p.name.endswith("_tasks.txt")}:
            return _listed_tasks(splits[choose_split(source, splits, purpose)], folder / "tasks")
    if source.subset:
        folder = _subfolder(folder, source.subset)
    if (folder / "dataset_dict.json").is_file():
        folder /= choose_split(source, _saved(folder / "dataset_dict.json", "splits"), purpose)
    if (folder / "state.json").is_file() and any(path.suffix == ".arrow" for path in folder.iterdir()):
        shards = [folder / shard["filename"] for shard in _saved(folder / "state.json", "_data_files")]
        return [shard if shard.is_file() else existing_file(str(shard)) for shard in shards]
    by_split = _files_by_split(folder)
    files = by_split.pop(split := choose_split(source, by_split, purpose))
    if others := [path.name for paths in by_split.values() for path in paths]:
        log.info(
            "%s: taking the %s split, without %s", folder, split, textwrap.shorten(", ".join(others), 99)
        )
    warn_of_copies(folder, files)
    return files


def _subfolder(folder: AnyPath, name: str) -> AnyPath:
    if not (folder / name).is_dir():
        others = [path.name for path in folder.iterdir() if path.is_dir()]
        raise UserError(f"{folder} has no subset '{name}'. {did_you_mean(name, others) if others else ''}")
    return folder / name


def _saved(path: AnyPath, key: str) -> list:
    """Return the list under `key` in a JSON file that `datasets`' save_to_disk wrote."""
    try:
        with DataFile(path).text() as text:
            return list(json.loads(text.read(MAX_ROW_CHARACTERS))[key])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged. Save the data set again.") from None


def _files_by_split(folder: AnyPath) -> dict[str, list[AnyPath]]:
    """Group a folder's data files by the split that their paths name, by default "train"."""
    by_split: dict[str, list[AnyPath]] = {}
    listing = list_folder(folder)
    unread = listing.doubtful
    for name, path in listing.files:
        if data_suffix(path) in DATA_SUFFIXES:
            # In a folder of Super-NaturalInstructions tasks, "test" may be a word of a task's name.
            split = None if re.match(r"task\d+_", path.name) else _split_of(name)
            by_split.setdefault(split or "train", []).append(path)
        else:
            unread.append(name)
    if not by_split:
        found = f", only {textwrap.shorten(', '.join(unread), 99)}" * bool(unread)
        advice = "Name the file itself" if isinstance(folder, Path) else "Unpack it, and name the file itself"
        raise UserError(
            f"The folder {folder} has no data file ({', '.join(DATA_SUFFIXES)}){found}. "
            f"{advice} if it has another extension."
        )
    warn_of_unread(folder, unread)
    return by_split


def _split_of(name: str) -> str | None:
    """Return the split that a path names. Within an archive such as train_test.zip, its own paths decide."""
    return _kind(name.lower().rpartition(".zip/")[2]) or _kind(name)


def _listed_tasks(listing: AnyPath, tasks: AnyPath) -> list[AnyPath]:
    names = dict.fromkeys(line.strip() for line in DataFile(listing).lines() if line.strip())
    files = [tasks / f"{name}.json" for name in names]
    if missing := [file.stem for file in files if not file.is_file()]:
        raise UserError(
            f"{listing} lists {len(missing)} tasks that {tasks} lacks, the first being {missing[0]}. "
            "Add their files, or take them off the list."
        )
    return files
