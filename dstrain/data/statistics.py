"""All that a run needs to know about a corpus as a whole, gathered in one pass over its index."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import xxhash
from pydantic import BaseModel

from dstrain.data.portion import Portion


class PortionStatistics(BaseModel):
    """Counts over the examples of one portion."""

    tokens: int = 0
    tasks: int = 0
    """The number of named tasks."""
    texts: int = 0
    """The number of examples that are plain text."""
    cut: int = 0
    """The number of truncated examples."""


class Statistics(BaseModel):
    """Counts over the examples of a corpus."""

    digest: str
    """A hash of the examples' tokens, in order, and of the mixture's shares."""
    portions: list[PortionStatistics]
    lengths: dict[int, int]
    """The number of examples of each length, from the shortest."""
    longest_index: int
    prompt_tokens: int
    response_tokens: int

    @property
    def longest(self) -> int:
        return max(self.lengths)


def gather_statistics(portions: Sequence[Portion], shares: str, lengths: np.ndarray | None) -> Statistics:
    """Count over all the portions' examples.

    `shares` is hashed after the tokens. `lengths`, if given, replaces the lengths in the index.
    """
    digest, own, histogram = xxhash.xxh3_128(), [], Counter[int]()
    start = longest = longest_index = prompt_tokens = response_tokens = 0
    for portion in portions:
        counts, names = PortionStatistics(), portion.entry.manifest.tasks
        has_task = np.zeros(len(names), dtype=bool)
        for _, rows in portion.blocks():
            sizes = rows["length"] if lengths is None else lengths[start : start + len(rows)]
            digest.update(rows["digest"].tobytes())
            histogram.update({size: n for size, n in enumerate(np.bincount(sizes).tolist()) if n})
            if sizes.max() > longest:
                longest, longest_index = sizes.max(), start + int(sizes.argmax())
            prompt_tokens += int(rows["prompt_tokens"].sum())
            response_tokens += int(rows["response_tokens"].sum())
            counts.tokens += int(sizes.sum())
            counts.texts += int(rows["is_text"].sum())
            counts.cut += int(rows["is_cut"].sum())
            has_task[rows["task"]] = True
            start += len(rows)
        counts.tasks = sum(names[task] is not None for task in np.flatnonzero(has_task))
        own.append(counts)
    digest.update(shares.encode())
    return Statistics(
        digest=digest.hexdigest(),
        portions=own,
        lengths=dict(sorted(histogram.items())),
        longest_index=longest_index,
        prompt_tokens=prompt_tokens,
        response_tokens=response_tokens,
    )
