"""Read a source, tokenise it in batches, and write a cache entry as the batches come back."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from dstrain.data.cache.entry import ARRAYS, INDEX, MANIFEST, Manifest
from dstrain.data.cache.example_text import encode_text
from dstrain.data.cache.progress import showing_progress
from dstrain.data.cache.rows import lay_out_rows, within_limits
from dstrain.data.cache.workers import mapper, usable_cores
from dstrain.data.example import Example, TaskCard
from dstrain.data.fitting import Limits
from dstrain.data.instructions import InstructedLayout
from dstrain.data.reading import Reader
from dstrain.data.tally import Tally
from dstrain.data.tokens import Layout, Role, Tokens, finished

BATCH_EXAMPLES = 1000
BATCH_CHARACTERS = 1 << 19
BYTES_PER_WORKER = 1 << 21
MOST_WORKERS = 8  # one reading process cannot keep more than these busy


@dataclass
class Batch:
    """Consecutive examples in the binary form of a cache entry, with offsets from the batch's own start."""

    rows: int
    """The number of rows that were read, including those that were then dropped."""
    arrays: dict[str, bytearray] = field(default_factory=lambda: {name: bytearray() for name in ARRAYS})
    tasks: list[str | None] = field(default_factory=list)
    cards: list[TaskCard | None] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    def add(self, example: Example, tokens: Tokens, row_digest: int, is_cut: bool) -> None:
        """Append an example. `build_entry` fills in the index's task and card numbers later."""
        ids = tokens.ids.astype(ARRAYS["ids"], copy=False).tobytes()
        roles = tokens.roles.astype(ARRAYS["roles"], copy=False).tobytes()
        text = encode_text(example)
        starts = len(self.arrays["roles"]), len(self.arrays["text"])
        weight = b"" if example.weight == 1 else repr(example.weight).encode()
        digests = xxh3_64_intdigest(ids + roles + weight), row_digest
        counts = len(roles), len(text), roles.count(Role.PROMPT), roles.count(Role.RESPONSE)
        entry = (*starts, *digests, *counts, example.is_text, is_cut, example.weight, 0, 0)
        self.arrays["index"] += np.array(entry, INDEX).tobytes()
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
            mapper(
                partial(_tokenise, layout, limits, bool(reader.source.skip_bad_rows)),
                workers or _workers(reader),
            )
        )
        show = stack.enter_context(showing_progress(Path(reader.source.path).name))
        files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in ARRAYS}
        for batch in tokenise(_batches(reader)):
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


def _batches(rows: Iterable[Example]) -> Iterator[list[Example]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        repeats = 1 + (len(row.history) + len(row.tool_turns)) // 2  # each turn may be an example
        characters += repeats * len(row.full_prompt) + len(row.response or "") + len(row.reasoning)
        if len(batch) == BATCH_EXAMPLES or characters > BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _tokenise(layout: Layout, limits: Limits, skips_bad_rows: bool, rows: list[Example]) -> Batch:
    batch = Batch(rows=len(rows))
    for row, laid_out in zip(rows, lay_out_rows(layout, rows, skips_bad_rows, batch.tally), strict=True):
        # By this hash, the hold-out keeps a row's turns or chunks together.
        digest = xxh3_64_intdigest(((row.response or "") if row.is_text else row.full_prompt).encode())
        for turn, whole in laid_out:
            for example, tokens in within_limits(turn, whole, layout, limits, batch.tally):
                is_cut = not example.is_text and len(tokens) < len(whole)
                batch.add(example, finished(layout, tokens, limits.max_length), digest, is_cut)
    return batch
