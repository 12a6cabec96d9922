"""The scores that a run or a library of experts keeps, in `evaluations/`. This does not import torch.

Each command writes a file of its own, so that jobs which score other metrics at the same time lose nothing.
A reader joins the files that are about the same weights, rows and options.
"""

import json
import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import xxhash
from pydantic import BaseModel, Field

from dstrain.checkpoint.manifest import Damage, read_manifest
from dstrain.config.data import Source
from dstrain.config.experts import LIBRARY_MARKER
from dstrain.data.cache.key import file_digest
from dstrain.data.cache.store import cache_folder
from dstrain.data.locate import is_glob
from dstrain.data.memory.files import without_temporary_folders
from dstrain.errors import UserError, first_line
from dstrain.models.hf.export_info import read_export_info
from dstrain.runs.export_origin import checkpoint_fingerprint
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import records
from dstrain.storage import atomic

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOLDER = "evaluations"

_LONGEST_VALUE = 40


class Evaluation(BaseModel):
    """The scores of one set of weights on one data set."""

    format_version: int = FORMAT_VERSION
    step: int | None
    """The checkpoint's step, or None for a model that is not a run."""
    data: str
    """The source's path or name."""
    options: dict[str, Any] = {}
    """Each option that affects the scores and is not at its default."""
    scores: dict[str, Any]
    """The object that the command printed."""
    asked: dict[str, Any] = {}
    """What chose the keys of `scores` but not their values, such as the metrics and `per_task`."""
    rows: str | None = None
    """A hash of the rows as the model was given them. Without it, `data` stands for them."""
    tasks: dict[str, str] = {}
    """From lm-eval, which has no one set of rows: a hash of each task's rows and settings."""
    weights: str | None = None
    """The `weights_fingerprint` of what was scored. `write_evaluation` fills in a missing one."""
    start: str | None = None
    """A hash of the start of the run that trained `step`, which tells a pruned step from a rewound one."""
    time: float = Field(default_factory=time.time)

    @property
    def label(self) -> str:
        """A short name: the data's file name, and the options.

        Example:
            >>> Evaluation(step=5, data="/d/test.jsonl", options={"decoding": {"steps": 4}}, scores={}).label
            'test.jsonl (steps=4)'
            >>> Evaluation(step=5, data="/d/tasks/*.json", scores={}).label
            'tasks/*.json'
        """
        name, path = self.data, Path(self.data)
        if path.is_absolute():
            while is_glob(path.name):  # a pattern alone does not say which data it is
                path = path.parent
            name = str(Path(self.data).relative_to(path.parent))
        return f"{name} ({', '.join(_spelled(self.options))})" if self.options else name

    @property
    def subject(self) -> str:
        """A hash of all that decides the value of a score."""
        return _digest(self.step, self.weights, self.rows or self.data, self.options)

    @property
    def file_name(self) -> str:
        return f"{_digest(self.subject, self.asked)}.json"


def described(source: Source) -> dict[str, Any]:
    """Return a source's path, and those of its options that are not at their defaults."""
    return without_temporary_folders(source.anchored().model_dump(mode="json", exclude_defaults=True))


def write_evaluation(folder: Path | None, evaluation: Evaluation) -> None:
    """Keep an evaluation in a run or a library. Without one that can be written, it goes to the cache."""
    if folder:
        weights = evaluation.weights or weights_fingerprint(folder, evaluation.step)
        start = evaluation.start or start_fingerprint(folder, evaluation.step)
        evaluation = evaluation.model_copy(update={"weights": weights, "start": start})
    for path in _places(folder, evaluation):
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(path, json.dumps(evaluation.model_dump(mode="json"), indent=2) + "\n")
            return


def kept_scores(folder: Path | None, wanted: Evaluation) -> dict[str, Any] | None:
    """Return the scores that were written for the same weights, rows and options, and the same `asked`."""
    return next((kept.scores for kept in _read(filter(Path.is_file, _places(folder, wanted)))), None)


def read_evaluations(folder: Path) -> list[Evaluation]:
    """Return the evaluations of a run or a library, oldest first, without those of weights since replaced.

    Those that differ only in their metrics come as one. The scores of a pruned checkpoint stay valid.
    """
    fingerprint = cache(partial(weights_fingerprint, folder))
    joined: dict[str, Evaluation] = {}
    for one in sorted(_read(sorted((folder / FOLDER).glob("[!.]*.json"))), key=lambda one: one.time):
        weights = fingerprint(one.step)
        if weights == one.weights if weights else _was_pruned(RunFolder(folder), one):
            if earlier := joined.pop(one.subject, None):
                replaced = {task for task, digest in one.tasks.items() if earlier.tasks.get(task) != digest}
                kept = {key: own for key, own in earlier.scores.items() if key not in replaced}
                one.scores, one.tasks = _updated(kept, one.scores), earlier.tasks | one.tasks
            joined[one.subject] = one
    return list(joined.values())


def weights_fingerprint(folder: Path, step: int | None) -> str | None:
    """Hash a run's weights at `step`, or without one a library's experts. None means that they are gone."""
    if step is None:
        files = [*folder.glob(LIBRARY_MARKER), *folder.glob("experts/[!.]*/*")]
        return files_fingerprint(files) if files else None
    run = RunFolder(folder)
    with suppress(Damage):
        return checkpoint_fingerprint(read_manifest(run.checkpoint(step)))
    info = read_export_info(run.model)
    if info is None or info.step != step or any(later > step for later in run.checkpoint_steps()):
        return None
    return info.checkpoint or files_fingerprint(run.model.iterdir())


def files_fingerprint(paths: Iterable[Path]) -> str | None:
    """Hash the names and the content of the files among `paths`. None means that one cannot be read."""
    files = sorted(path for path in paths if path.is_file() and not path.name.startswith("."))
    try:
        return _digest([(path.name, file_digest(path, cache_folder(None))) for path in files])
    except UserError:
        return None


def start_fingerprint(folder: Path, step: int | None) -> str | None:
    """Hash the lines of `starts.jsonl` before `step`. Training that step again adds or changes one."""
    if step is None:
        return None
    return _digest([start for start in records(RunFolder(folder).starts) if start["step"] < step])


def _was_pruned(run: RunFolder, evaluation: Evaluation) -> bool:
    """Whether the run went on from weights that are gone, as opposed to going back to before them."""
    info = read_export_info(run.model)
    latest = max(run.checkpoint_steps(), default=info.step if info else 0)
    step = evaluation.step
    return step is not None and step <= latest and evaluation.start == start_fingerprint(run.path, step)


def _places(folder: Path | None, evaluation: Evaluation) -> list[Path]:
    return [parent / FOLDER / evaluation.file_name for parent in (folder, cache_folder(None)) if parent]


def _read(paths: Iterable[Path]) -> Iterator[Evaluation]:
    for path in paths:
        try:
            values = json.loads(path.read_bytes())
            if values["format_version"] > FORMAT_VERSION:
                log.warning(f"{path} was written by a newer dstrain, and is left out.")
            else:
                yield Evaluation.model_validate(values)
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning(f"{path} cannot be read ({first_line(error)}), and is left out.")


def _updated(earlier: Any, later: Any) -> Any:
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _updated(earlier.get(key), value) for key, value in later.items()}


def _spelled(options: Mapping[str, Any]) -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, dict) and value:
            yield from _spelled(value)
            continue
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if len(text) > _LONGEST_VALUE:  # the hash keeps two long values apart
            text = f"{text[: _LONGEST_VALUE - 5]}…{_digest(text)[:4]}"
        yield f"{key}={' '.join(text.split())}"


def _digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True).encode())
