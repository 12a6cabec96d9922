"""Warn when an adapter cannot teach a model to stop.

A base model has often never seen its chat tokens. Their rows of the head are then all but equal, so no
hidden state can favour one of them, and an adapter changes only the hidden states.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dstrain.models.adapters.token_rows import read_rows
from dstrain.storage.tensors import TensorSource

log = logging.getLogger(__name__)

_ALIKE = 0.2
"""A row is alike to the stop token's within this share of the median distance of all rows from that one."""
_ELEMENTS_AT_ONCE = 1 << 23


def warn_of_frozen_stop_tokens(network: Any, weights: TensorSource, stop_ids: Sequence[int]) -> None:
    """Warn of each stop token whose row of the head is frozen, and alike to another or to their mean."""
    head = network.model.get_output_embeddings().weight
    trained = {token for rows in read_rows(weights).values() for token in rows}
    if head.requires_grad or not (frozen := [token for token in stop_ids if token not in trained]):
        return
    name = next(name for name, weight in network.weights().items() if weight is head)
    size, width = weights.shapes[name]
    rows = torch.stack([weights.read(name, token * width, (token + 1) * width) for token in frozen]).float()
    parts = [(torch.cdist(rows, block), block.sum(0)) for block in _blocks(weights, name)]
    mean = torch.stack([total for _, total in parts]).sum(0) / size
    distances = torch.cat([part for part, _ in parts], dim=1)
    for token, row, own in zip(frozen, rows, distances, strict=True):
        limit = _ALIKE * own.median()
        others = int((own <= limit).sum()) - 1
        if others > 0 or torch.dist(row, mean) <= limit:
            text = network.architecture.tokenizer.stock.convert_ids_to_tokens(token)
            likeness = f"{others:,} other tokens'" if others > 0 else "the mean of all"
            log.warning(
                f"The adapter is unlikely to learn the stop token {text}: its row of the head is frozen, and "
                f"looks untrained, being almost the same as {likeness}. Set "
                f"model.adapter.tokens=[{json.dumps(text, ensure_ascii=False)}] with LoRA to train that row."
            )


def _blocks(weights: TensorSource, name: str) -> Iterator[Tensor]:
    size, width = weights.shapes[name]
    step = max(1, _ELEMENTS_AT_ONCE // width)
    for first in range(0, size, step):
        yield weights.read(name, first * width, min(first + step, size) * width).float().view(-1, width)
