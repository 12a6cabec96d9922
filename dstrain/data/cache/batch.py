"""Tokenise rows, a batch at a time, into the binary form of a cache entry."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xxhash import xxh3_64_intdigest

from dstrain.data.cache.entry import ARRAYS
from dstrain.data.cache.example_text import encode_text
from dstrain.data.cache.rows import lay_out_rows, within_limits
from dstrain.data.example import Example, TaskCard
from dstrain.data.fitting import Limits
from dstrain.data.lost_text import count_lost_text
from dstrain.data.tally import Tally
from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Layout, Role, Tokens, finished

BATCH_EXAMPLES = 1000
BATCH_CHARACTERS = 1 << 19


@dataclass
class Batch:
    """Consecutive examples in the binary form of a cache entry, with offsets from the batch's own start."""

    rows: int
    """The number of rows that were read, including those that were then dropped."""
    index: list[tuple[Any, ...]] = field(default_factory=list)
    """The fields of `INDEX` for each example. The writer fills in the numbers of its task and card."""
    arrays: dict[str, bytearray] = field(
        default_factory=lambda: {name: bytearray() for name in ("ids", "roles", "text")}
    )
    tasks: list[str | None] = field(default_factory=list)
    cards: list[TaskCard | None] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)

    def add(self, example: Example, tokens: Tokens, row_digest: int) -> None:
        ids = tokens.ids.astype(ARRAYS["ids"], copy=False).tobytes()
        roles = tokens.roles.astype(ARRAYS["roles"], copy=False).tobytes()
        text = encode_text(example)
        starts = len(self.arrays["roles"]), len(self.arrays["text"])
        weight = b"" if example.weight == 1 else repr(example.weight).encode()
        digests = xxh3_64_intdigest(ids + roles + weight), row_digest
        counts = len(roles), len(text), roles.count(Role.PROMPT), roles.count(Role.RESPONSE)
        flags = example.is_text, bool(example.cuts)
        self.index.append((*starts, *digests, *counts, *flags, example.weight, 0, 0))
        self.arrays["ids"] += ids
        self.arrays["roles"] += roles
        self.arrays["text"] += text
        self.tasks.append(example.task)
        self.cards.append(example.card)


def in_batches(rows: Iterable[Example]) -> Iterator[list[Example]]:
    """Group rows for the tokenizer, with a bound on each group's memory."""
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


def tokenise(rows: list[Example], layout: Layout, limits: Limits, skips_bad_rows: bool) -> Batch:
    """Lay the rows out, and apply the length limits."""
    batch = Batch(rows=len(rows))
    laid_out = lay_out_rows(layout, rows, skips_bad_rows, batch.tally)
    if isinstance(tokenizer := getattr(layout, "tokenizer", None), Tokenizer):
        count_lost_text(tokenizer, rows, [[tokens for _, tokens in own] for own in laid_out], batch.tally)
    for row, own in zip(rows, laid_out, strict=True):
        # By this hash, the hold-out keeps a row's turns or chunks together.
        digest = xxh3_64_intdigest(((row.response or "") if row.is_text else row.full_prompt).encode())
        for turn, whole in own:
            for example, tokens in within_limits(turn, whole, layout, limits, batch.tally):
                batch.add(example, finished(layout, tokens, limits.max_length), digest)
    return batch
