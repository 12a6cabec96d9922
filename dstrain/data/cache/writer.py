"""Write a cache entry from batches of examples, or from other entries, in bounded memory."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from dstrain.data.cache.arrays import ArrayWriter, json_with_checksum, writing_array
from dstrain.data.cache.batch import Batch
from dstrain.data.cache.entry import ARRAYS, INDEX, MANIFEST, Entry, Manifest
from dstrain.data.example import TaskCard
from dstrain.data.rows.interpreter import MOST_LAYOUTS


class EntryWriter:
    """Appends examples to a new entry, and numbers their tasks and cards in order of appearance."""

    def __init__(self, arrays: dict[str, ArrayWriter], manifest: Manifest) -> None:
        self._arrays, self.manifest = arrays, manifest
        self._tasks: dict[Any, int] = {}
        self._cards: dict[Any, int] = {}
        self._task_sizes: Counter[int] = Counter()

    def add_batch(self, batch: Batch) -> None:
        index = np.array(batch.index, INDEX)
        index["task"] = index["card"] = np.arange(len(index))
        self.add_index(index, batch.tasks, batch.cards)
        self.add_arrays({name: np.frombuffer(part, ARRAYS[name]) for name, part in batch.arrays.items()})
        self.manifest.rows += batch.rows
        self.manifest.tally.absorb(batch.tally)

    def add_entry(self, entry: Entry) -> None:
        other = entry.manifest
        for index in entry.arrays["index"].blocks():
            self.add_index(index.copy(), other.tasks, other.cards)
        for name in ARRAYS.keys() - {"index"}:
            for block in entry.arrays[name].blocks(1 << 20):
                self.add_arrays({name: block})
        self.manifest.rows += other.rows
        self.manifest.tally.absorb(other.tally)
        self.add_notes(other.layouts, other.warnings)

    def add_index(
        self, index: np.ndarray, tasks: Sequence[str | None], cards: Sequence[TaskCard | None]
    ) -> None:
        """Append rows of the index. They point into `tasks`, `cards` and the arrays that are added next."""
        index["task"] = _numbers(tasks, self._tasks)[index["task"]]
        index["card"] = _numbers(cards, self._cards)[index["card"]]
        index["start"] += self._arrays["ids"].count
        index["text_start"] += self._arrays["text"].count
        self._arrays["index"].append(index)
        numbers, sizes = np.unique(index["task"], return_counts=True)
        self._task_sizes.update(dict(zip(numbers.tolist(), sizes.tolist(), strict=True)))

    def add_arrays(self, arrays: Mapping[str, np.ndarray]) -> None:
        for name, items in arrays.items():
            self._arrays[name].append(items)

    def add_notes(self, layouts: Sequence[str], warnings: Sequence[str]) -> None:
        """Record how rows were read, unless that is known already."""
        self.manifest.layouts = list(dict.fromkeys([*self.manifest.layouts, *layouts]))[:MOST_LAYOUTS]
        self.manifest.warnings = list(dict.fromkeys([*self.manifest.warnings, *warnings]))

    def complete_manifest(self) -> None:
        manifest = self.manifest
        manifest.sizes = {name: array.count for name, array in self._arrays.items()}
        manifest.digest = self._arrays["index"].digest.hexdigest()
        manifest.tasks, manifest.cards = list(self._tasks), list(self._cards)
        manifest.task_sizes = [self._task_sizes[task] for task in range(len(self._tasks))]


def _numbers(values: Sequence[Hashable], known: dict[Any, int]) -> np.ndarray:
    return np.array([known.setdefault(value, len(known)) for value in values], dtype=np.int32)


@contextmanager
def writing_entry(folder: Path, parts: list[str]) -> Iterator[EntryWriter]:
    """Create the entry `folder`, for a source whose files are called `parts`."""
    folder.mkdir()
    with ExitStack() as stack:
        arrays = {
            name: stack.enter_context(writing_array(folder / f"{name}.bin", dtype))
            for name, dtype in ARRAYS.items()
        }
        yield (writer := EntryWriter(arrays, Manifest(parts=parts)))
    writer.complete_manifest()
    # Unlike pydantic's own writer, json copes with file names that are not valid Unicode.
    (folder / MANIFEST).write_text(json_with_checksum(writer.manifest.model_dump()), encoding="ascii")
