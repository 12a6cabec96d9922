"""Attention patterns: which tokens of its own example each token attends to."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class AttentionPattern:
    """Full, causal, windowed or block-causal attention. A method sets one with `Network.use_pattern`.

    `allows` defines the pattern as a dense mask, with which any pattern can run. Full, causal and windowed
    attention also have fused kernels. For another pattern, subclass this class and override `allows`.
    """

    causal: bool = False
    """Whether to hide later tokens."""
    window: int | None = None
    """Hide tokens that are this many positions away, or further."""
    block_size: int = 1
    """With `causal`: cut each example into blocks of this many tokens, and hide only later blocks."""

    def allows(self, query: Tensor, key: Tensor) -> Tensor:
        """Compute the attention mask for positions within one example.

        Args:
            query: The positions of the attending tokens, counted from the example's start.
            key: The positions of the attended tokens, which broadcast against `query`.

        Returns:
            A boolean tensor that broadcasts against both, and is true where the query may attend to the key.

        Example:
            >>> import torch
            >>> from dstrain.models.attention.patterns import AttentionPattern
            >>> position = torch.arange(3)
            >>> AttentionPattern(causal=True, block_size=2).allows(position[:, None], position).int().tolist()
            [[1, 1, 0], [1, 1, 0], [1, 1, 1]]
        """
        allowed = torch.ones((), dtype=torch.bool, device=query.device)
        if self.causal:
            allowed = key // self.block_size <= query // self.block_size
        if self.window:
            allowed = allowed & (key > query - self.window) & (key < query + self.window)
        return allowed

    @property
    def has_fused_kernel(self) -> bool:
        """Whether `causal` and `window`, which are all that the fused kernels take, define the pattern."""
        return self.block_size == 1 and type(self).allows is AttentionPattern.allows

    def within(self, window: int | None) -> Self:
        """Return this pattern, narrowed to a layer's own sliding `window` if it has one."""
        return replace(self, window=min(window, self.window or window)) if window else self


FULL = AttentionPattern()
CAUSAL = AttentionPattern(causal=True)
