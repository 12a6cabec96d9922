"""Write predictions as JSON Lines: each input row, with the model's answer added."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dstrain.config.data import Source
from dstrain.data.reading import read_examples
from dstrain.errors import UserError, explaining_os_error
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.inference.replicas import Replicas
from dstrain.storage import atomic


def check_writable(path: Path) -> None:
    """Raise `UserError` if `path` cannot be written, so that this shows before the slow work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"Cannot write the file {path}. Choose another place for it.")


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` to `path` as JSON Lines, atomically."""
    with explaining_os_error(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def answer_rows(replicas: Replicas, source: dict[str, Any], output: str | None) -> list[dict[str, Any]]:
    """Run `dstrain.generate` on this rank. Only rank 0 writes and returns the rows."""
    examples = list(read_examples(Source.parse(source), need_response=False))
    path = Path(output) if output else None
    if path and replicas.is_main:
        check_writable(path)
    with replicas.resuming(path, source, len(examples)) as resuming:
        answers = resuming.answer(examples, ["prediction"])
        if not replicas.is_main:
            return []
        warn_of_truncation([answer.truncated for answer in answers], examples)
        rows = [answer.to_row(example) for answer, example in zip(answers, examples, strict=True)]
        if path:
            write_rows(path, rows)
        return rows
