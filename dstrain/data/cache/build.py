"""Read a source, tokenise it in batches, and write a cache entry as the batches come back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from dstrain.data.cache.entry import ARRAYS, INDEX, MANIFEST, Manifest, encode_text
from dstrain.data.cache.progress import showing_progress
from dstrain.data.cache.workers import mapper, usable_cores
from dstrain.data.example import Example, TaskCard
from dstrain.data.fitting import Limits, fit
from dstrain.data.instructions import InstructedLayout
from dstrain.data.reading import Reader
from dstrain.data.tally import ADDED_CHUNK, ADDED_TURN, Tally
from dstrain.data.text import chunk_examples, chunks
from dstrain.data.tokens import Layout, Role, Tokens, finished
from dstrain.data.turns import turns

BATCH_EXAMPLES = 1000
BATCH_CHARACTERS = 1 << 19
BYTES_PER_WORKER = 1 << 21
MOST_WORKERS = 8  # one reading process cannot keep more than these busy


class Item(NamedTuple):
    """An example to tokenise: a whole row, or one turn of its conversation."""

    example: Example
    row_digest: int
    """A hash of the row's prompt, or of its document, by which the hold-out keeps a row together."""
    ends_row: bool


@dataclass
class Batch:
    """Consecutive examples in the binary form of a cache entry, with offsets from the batch's own start."""

    rows: int
    """The number of rows that were read, including those that were then dropped."""
    arrays: dict[str, bytearray] = field(default_factory=lambda: {name: bytearray() for name in ARRAYS})
    tasks: list[str | None] = field(default_factory=list)
    cards: list[TaskCard | None] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    def add(self, example: Example, tokens: Tokens, row_digest: int) -> None:
        """Append an example. `build_entry` fills in the index's task and card numbers later."""
        ids = tokens.ids.astype(ARRAYS["ids"], copy=False).tobytes()
        roles = tokens.roles.astype(ARRAYS["roles"], copy=False).tobytes()
        text = encode_text(example)
        starts = len(self.arrays["roles"]), len(self.arrays["text"])
        digests = xxh3_64_intdigest(ids + roles), row_digest
        counts = len(roles), len(text), roles.count(Role.PROMPT), roles.count(Role.RESPONSE)
        self.arrays["index"] += np.array((*starts, *digests, *counts, example.is_text, 0, 0), INDEX).tobytes()
        self.arrays["ids"] += ids
        self.arrays["roles"] += roles
        self.arrays["text"] += text
        self.tasks.append(example.task)
        self.cards.append(example.card)


def build_entry(folder: Path, reader: Reader, layout: Layout, limits: Limits, workers: int | None) -> None:
    """Tokenise all that `reader` yields, and write the arrays and the manifest into the empty `folder`.

    `workers` is the number of tokenising processes. None chooses it from the size of the files.
    """
    if isinstance(layout, InstructedLayout):
        layout = layout.informed_by(reader)
    manifest, rows = Manifest(parts=[part.name for part in reader.parts]), 0
    tasks: dict[str | None, int] = {}
    cards: dict[TaskCard | None, int] = {}
    with ExitStack() as stack:
        tokenise = stack.enter_context(
            mapper(partial(_tokenise, layout, limits), workers or _workers(reader))
        )
        show = stack.enter_context(showing_progress(Path(reader.source.path).name))
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in ARRAYS}
        for batch in tokenise(_batches(_items(reader, layout))):
            index = np.frombuffer(batch.arrays["index"], INDEX)
            index["start"] += manifest.sizes["ids"]
            index["text_start"] += manifest.sizes["text"]
            index["task"] = [tasks.setdefault(task, len(tasks)) for task in batch.tasks]
            index["card"] = [cards.setdefault(card, len(cards)) for card in batch.cards]
            for name, content in batch.arrays.items():
                manifest.sizes[name] += files[name].write(content) // ARRAYS[name].itemsize
            manifest.tally.absorb(batch.tally)
            rows += batch.rows
            show(reader.share_read, rows)
    manifest.tasks, manifest.cards = list(tasks), list(cards)
    manifest.layouts, manifest.warnings = list(reader.interpreter.layouts), reader.interpreter.warnings
    manifest.tally.absorb(reader.tally)
    (folder / MANIFEST).write_text(manifest.as_json(), encoding="ascii")


def _workers(reader: Reader) -> int:
    size = sum(path.stat().st_size for part in reader.parts for path in part.files)
    return min(size // BYTES_PER_WORKER, usable_cores(), MOST_WORKERS)


def _items(rows: Iterable[Example], layout: Layout) -> Iterator[Item]:
    splits_turns = getattr(layout, "splits_turns", False)
    for row in rows:
        digest = xxh3_64_intdigest(((row.response or "") if row.is_text else row.full_prompt).encode())
        for example in turns(row) if splits_turns else [row]:
            yield Item(example, digest, ends_row=len(example.history) == len(row.history))


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch, characters = [], 0
    for item in items:
        batch.append(item)
        characters += len(item.example.full_prompt) + len(item.example.response or "")
        if len(batch) == BATCH_EXAMPLES or characters > BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _tokenise(layout: Layout, limits: Limits, items: list[Item]) -> Batch:
    batch = Batch(rows=sum(item.ends_row for item in items))
    for item, whole in zip(items, layout([item.example for item in items]), strict=True):
        if not item.ends_row:
            batch.tally.add(ADDED_TURN, item.example.origin)
        for example, tokens in _within_limits(item.example, whole, layout, limits, batch.tally):
            batch.add(example, finished(layout, tokens, limits.max_length), item.row_digest)
    return batch


def _within_limits(
    example: Example, whole: Tokens, layout: Layout, limits: Limits, tally: Tally
) -> list[tuple[Example, Tokens]]:
    """Return what is trained of an example: nothing, the example as it fits, or a document's chunks."""
    if (tokens := fit(example, whole, limits, tally)) is None:
        return []
    if not example.is_text:
        return [(example, tokens)]
    cut = chunks(tokens, limits.max_length, getattr(layout, "closes_chunks", False))
    parts = chunk_examples(example, cut, layout)
    for part in parts[1:]:
        tally.add(ADDED_CHUNK, part.origin)
    return list(zip(parts, cut, strict=True))
