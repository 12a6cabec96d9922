"""Attention-mask annealing (Gong et al., 2025): a causal model's mask opens a little more at each step."""

import torch
from torch import Tensor, nn

from dstrain.data.batches import MicroBatch
from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import RANGE, random_words
from dstrain.methods.masked.streams import Stream
from dstrain.models.attention.packed import Attention, attend_in_masked_rows
from dstrain.models.attention.packing import Packing
from dstrain.models.attention.patterns import AttentionPattern


def annealed_attention(batch: MicroBatch, packing: Packing, share: float) -> Attention:
    """Return an attention in which a token sees each later one with the probability `share`.

    The draw is keyed on the seed, the step, the example's slot and the two positions. All layers share it.
    """
    rows = packing.rows
    slots = torch.tensor(batch.slots)[packing.span % len(batch.slots)]  # each view repeats the examples
    slot, position = (rows.scatter(to_device(part, packing.device)) for part in (slots, packing.position))
    query, key = position[:, None, :, None], position[:, None, None]
    step, stream = (slot.new_full((), value) for value in (batch.step, Stream.ANNEALING.value))
    words = random_words(batch.seed, step, slot[:, None, :, None], query << 16 | key, stream)
    is_open = (key <= query) | (words < int(share * RANGE))

    def attend(
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        *,
        causal: bool,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        dropout: float,
        sinks: Tensor | None = None,
    ) -> Tensor:
        allowed = rows.allowed(AttentionPattern(causal, window)) & is_open
        return attend_in_masked_rows(query, key, value, rows, allowed, scale, dropout, softcap, sinks)

    return attend
