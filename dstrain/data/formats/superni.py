"""Read the JSON task files of Super-NaturalInstructions."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

from dstrain.data.example import Exemplar, TaskCard
from dstrain.data.formats.file import DataFile, data_suffix
from dstrain.data.formats.json_rows import Document
from dstrain.data.formats.record import BadRow, Record, is_too_deep
from dstrain.errors import UserError, first_line

_TASK_KEYS = re.compile(r'(?<!\\)"(?:Positive Examples|Instances)"\s*:\s*\[')
_CARD_KEYS = ("Definition", "Categories", "Positive Examples", "Negative Examples")


def is_task_file(file: DataFile, head: str) -> bool:
    """Return whether a file, whose text begins with `head`, is a Super-NaturalInstructions task."""
    return (
        data_suffix(file.path) == ".json" and head.lstrip().startswith("{") and bool(_TASK_KEYS.search(head))
    )


def read_task(file: DataFile) -> Iterator[Record]:
    """Yield a row for each instance, with the task's name, category, definition and `TaskCard`."""
    card = _card(file)
    about = {
        "task": file.path.name.partition(".json")[0],
        "category": next(iter(card.categories), None),
        "definition": card.definition,
    }
    for number, instance in enumerate(_instances(file), 1):
        origin = f"{file.path}, instance {number}"
        try:
            if not isinstance(instance, dict) or is_too_deep(instance):
                raise BadRow("an instance must be an object with an input and an output.")
            file.check("".join(map(str, _values(instance))))
            yield Record(origin, about | instance, card)
        except BadRow as problem:
            yield Record(origin, problem)


def _instances(file: DataFile) -> Iterator[Any]:
    with file.text() as text:
        document = Document(file, text)
        for key in document.members():
            for instance, _ in document.elements():
                if key == "Instances":
                    yield instance


def _card(file: DataFile) -> TaskCard:
    try:
        task = _about(file)
        if missing := [key for key in ("Definition", "Instances") if key not in task]:
            raise KeyError(missing[0])
        card = TaskCard(
            "\n".join(_listed(task["Definition"])),
            tuple(_listed(task.get("Categories"))),
            _exemplars(task.get("Positive Examples")),
            _exemplars(task.get("Negative Examples")),
        )
        file.check(card.definition)
        return card
    except KeyError as error:
        cause = f"it lacks the key {error}."
    except (BadRow, TypeError) as error:
        cause = first_line(error)
    raise UserError(f"{file.path} cannot be read as a Super-NaturalInstructions task: {cause}")


def _about(file: DataFile) -> dict[str, Any]:
    """Return what a task says besides its instances. The benchmark's files have it all before them."""
    task: dict[str, Any] = {}
    with file.text() as text:
        document = Document(file, text)
        for key in document.members():
            if key in task:
                raise BadRow(f"it has the key '{key}' twice.")
            if key in _CARD_KEYS:
                task[key], _ = document.value()
                continue
            if key == "Instances":
                task[key] = None
                if len(task) > len(_CARD_KEYS):
                    break
            deque(document.elements(), maxlen=0)
    return task


def _exemplars(entries: Any) -> tuple[Exemplar, ...]:
    return tuple(
        Exemplar(str(entry["input"]), str(entry["output"]), str(entry.get("explanation") or ""))
        for entry in _listed(entries)
    )


def _values(instance: dict[str, Any]) -> list[Any]:
    return [item for value in instance.values() for item in _listed(value)]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
