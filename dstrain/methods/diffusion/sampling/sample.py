"""One sequence in the sampler: its masks, its blocks, and which proposals each step reveals."""

from collections import deque
from typing import NamedTuple

import numpy as np


class Block(NamedTuple):
    """The positions from `start` to `end`, whose masks get this many `steps`."""

    start: int
    end: int
    steps: int


def plan_blocks(masked: np.ndarray, size: int | None, steps: int | None, on_grid: bool) -> list[Block]:
    """Cut a sequence's masks into blocks, and share the steps out among them.

    Args:
        masked: True at each position to write.
        size: The block size, or None for a single block.
        steps: The steps in all, or None for one for each mask. Every block gets at least one.
        on_grid: Count blocks from position 0, as a block model's training does, not from the first mask.

    Example:
        >>> plan_blocks(np.arange(8) >= 3, size=4, steps=3, on_grid=True)
        [Block(start=0, end=4, steps=1), Block(start=4, end=8, steps=2)]
    """
    places, size = np.flatnonzero(masked), size or len(masked)
    index = (places if on_grid else np.arange(len(places))) // size
    groups = np.split(places, np.flatnonzero(np.diff(index)) + 1)
    further = np.cumsum([0, *(len(group) - 1 for group in groups)])
    spare = np.clip((steps or len(places)) - len(groups), 0, further[-1])
    shares = 1 + np.diff(further * spare // max(further[-1], 1))
    blocks = []
    for group, share in zip(groups, shares.tolist(), strict=True):
        first, last = int(group[0]), int(group[-1])
        start = first // size * size if on_grid else first
        blocks.append(Block(start, min(start + size, len(masked)) if on_grid else last + 1, share))
    return blocks


class Sample:
    """A sequence whose masks are being filled in, a block at a time. A revealed token stays for good.

    Args:
        ids: The given tokens, with the mask token at each position to write.
        masked: True at those positions. The data may hold the mask token's id too.
        blocks: From `plan_blocks`.
        key: With `copy`, keys the random draws.
        copy: Which of a prompt's several samples this is.
    """

    def __init__(self, ids: np.ndarray, masked: np.ndarray, blocks: list[Block], key: int, copy: int) -> None:
        self.ids, self.masked, self.key, self.copy = ids.astype(np.int64), masked.copy(), key, copy
        self.written = masked.copy()
        """True at the positions that are, or will be, the model's own."""
        self.blocks = deque(blocks)
        """The unfinished blocks. The first is the current one."""
        self.step = self.step_in_block = 0
        self.previous_start = 0
        """Where the block before the current one starts."""

    @property
    def masks(self) -> np.ndarray:
        """The positions that are still masked in the current block."""
        start, end, _ = self.blocks[0]
        return start + np.flatnonzero(self.masked[start:end])

    @property
    def settled(self) -> list[int]:
        """The written tokens that have no mask before them."""
        return self.ids[self.written & ~np.logical_or.accumulate(self.masked)].tolist()

    @property
    def so_far(self) -> list[int]:
        """The written tokens and the masks among them, as far as the current block."""
        if not self.blocks:
            return self.settled
        end = self.blocks[0].end
        return self.ids[:end][self.written[:end]].tolist()

    def reveal(self, proposals: np.ndarray, ranks: np.ndarray, sure: np.ndarray) -> None:
        """Take a step: reveal the best-ranked quota of the `proposals` for `masks`, and any `sure` ones."""
        masks, chosen = self.masks, sure.copy()
        quota = -(-len(masks) // (self.blocks[0].steps - self.step_in_block))
        chosen[np.argsort(-ranks, kind="stable")[:quota]] = True
        self.ids[masks[chosen]], self.masked[masks[chosen]] = proposals[chosen], False
        self.step, self.step_in_block = self.step + 1, self.step_in_block + 1
        if chosen.all():
            self.previous_start, self.step_in_block = self.blocks.popleft().start, 0

    def stop(self) -> None:
        """Leave the remaining masks unwritten."""
        self.blocks.clear()
