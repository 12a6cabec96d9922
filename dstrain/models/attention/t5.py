"""Packed attention for T5, which has a learned relative position bias, and cross-attention.

T5 hands its `position_bias` to the attention function untouched, so dstrain passes a `BiasedAttention` as
that argument. It keeps the examples apart, and holds a bias only as large as the longest of them needs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from dstrain.kernels.sdpa import sdpa, without_cudnn_attention
from dstrain.kernels.simulation import simulated
from dstrain.models.attention.packed import join_examples, split_examples
from dstrain.models.attention.packing import Packing, Rows

IMPLEMENTATION = "dstrain_packed_biased"

LONG_EXAMPLE = 32
"""From this length on, a CPU is faster with a call for each example than with masked rows."""


@dataclass(frozen=True)
class PerExample:
    """T5 attention with one kernel call for each example, which a CPU prefers for long examples."""

    queries: Packing
    keys: Packing
    biases: list[Tensor] | list[None]
    """Each example's [1, heads, queries, keys] position bias, or None in cross-attention."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """Attend on packed [tokens, heads, head width]."""
        states = map(split_examples, (query, key, value), (self.queries, self.keys, self.keys))
        outputs = [
            sdpa(q, k, v, bias, dropout, scale=scale)
            for q, k, v, bias in zip(*states, self.biases, strict=True)
        ]
        return join_examples(outputs)


@dataclass(frozen=True)
class InPaddedRows:
    """T5 attention in one kernel call, with the examples in padded rows under a dense mask."""

    queries: Rows
    keys: Rows
    mask: Tensor
    """The position bias, with -inf where attention is not allowed. In cross-attention, a boolean mask."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """Attend on packed [tokens, heads, head width]."""
        query = self.queries.scatter(query).transpose(1, 2)
        key, value = (self.keys.scatter(states).transpose(1, 2) for states in (key, value))
        output = sdpa(query, key, value, self.mask, dropout, scale=scale)
        return self.queries.gather(output.transpose(1, 2))


BiasedAttention = PerExample | InPaddedRows
"""Which keys each query sees, and with what bias. One serves all the layers of a pass."""


def self_attention(
    packing: Packing, compute_bias: Callable[[int, int], Tensor], causal: bool
) -> BiasedAttention:
    """Prepare self-attention within each example.

    `compute_bias(queries, keys)` is T5's own, and gives [1, heads, queries, keys]. The bias depends on
    distances alone, so the examples in a row can share it.
    """
    if _prefers_rows(packing):
        rows = packing.rows
        bias = compute_bias(rows.spans.shape[1], rows.spans.shape[1])
        return InPaddedRows(rows, rows, torch.where(rows.mask(causal, None), bias, -torch.inf).contiguous())
    bias = compute_bias(packing.longest, packing.longest).contiguous()
    if causal:
        bias = bias.masked_fill(torch.ones_like(bias[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    return PerExample(packing, packing, [bias[..., :length, :length] for length in packing.lengths.tolist()])


def cross_attention(targets: Packing, sources: Packing) -> BiasedAttention:
    """Prepare cross-attention from each target to its own source."""
    if not _prefers_rows(sources):
        return PerExample(targets, sources, [None] * len(targets.lengths))
    queries, keys = targets.rows_beside(sources, alignment=8), sources.rows
    spans = queries.spans[:, None, :, None]
    # Padding sees everything, to stay finite.
    return InPaddedRows(queries, keys, (spans == keys.spans[:, None, None, :]) | (spans < 0))


def _prefers_rows(packing: Packing) -> bool:
    return (simulated.device or packing.device.type) != "cpu" or packing.longest < LONG_EXAMPLE


@torch.compiler.disable
def _for_transformers(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Run the `BiasedAttention` given as `position_bias`, or for a padded batch transformers' own SDPA."""
    attention = options.get("position_bias")
    if not isinstance(attention, BiasedAttention):
        with without_cudnn_attention():
            return sdpa_attention_forward(module, query, key, value, mask, **options)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attention.attend(query, key, value, options["scaling"], options["dropout"]).unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _for_transformers)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
