"""Write predictions as JSON Lines: each input row, with the model's answer added."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dstrain.config.data import Source
from dstrain.data.reading import read_examples
from dstrain.errors import explaining_os_error
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.inference.replicas import Replicas
from dstrain.storage.atomic import check_writable, write_text


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write `rows` to `path` as JSON Lines, atomically."""
    with explaining_os_error(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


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
