"""Which tokens of its own example a token attends to."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionPattern:
    """Full, causal, windowed or block-causal attention. A method sets one with `Network.use_pattern`.

    `allows` is the dense reference, which can run any pattern. Full, causal and windowed attention also
    have fused kernels. For another pattern, subclass this and override `allows`.

    Example:
        >>> position = torch.arange(3)
        >>> AttentionPattern(causal=True, block_size=2).allows(position[:, None], position).int().tolist()
        [[1, 1, 0], [1, 1, 0], [1, 1, 1]]
    """

    causal: bool = False
    """Hide later tokens."""
    window: int | None = None
    """Hide tokens that are this far away, or further."""
    block_size: int = 1
    """With `causal`: cut each example into blocks of this many tokens, and hide only later blocks."""

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """True where a token may see another. Both are positions in one example, and they broadcast."""
        allowed = torch.ones((), dtype=torch.bool, device=query.device)
        if self.causal:
            allowed = key // self.block_size <= query // self.block_size
        if self.window:
            allowed = allowed & (key > query - self.window) & (key < query + self.window)
        return allowed

    @property
    def has_fused_kernel(self) -> bool:
        """Whether `causal` and `window`, which the fused kernels take, say all about it."""
        return self.block_size == 1 and type(self).allows is AttentionPattern.allows

    def within(self, window: int | None) -> Self:
        """This pattern, narrowed to a layer's own sliding window."""
        return replace(self, window=min(window, self.window or window)) if window else self


FULL = AttentionPattern()
CAUSAL = AttentionPattern(causal=True)
