"""LongRoPE on packed examples. Its frequencies depend on a sequence's length, so each example has its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packing import Packing


def short_context(config: Any) -> int | None:
    """Return the length beyond which the model switches to other rotary frequencies, if it does."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


@contextmanager
def rotating_by_example(backbone: Any, packing: Packing, positions: np.ndarray) -> Iterator[None]:
    """Within the block, a short example keeps its frequencies though it is packed with a long one."""
    limit = short_context(backbone.config)
    if not limit or positions.max() < limit:
        yield
        return
    is_short = np.maximum.reduceat(positions, packing.bounds[:-1])[packing.span] < limit
    own = to_device(positions * is_short, packing.device)[None]
    chosen = to_device(is_short, packing.device)[:, None]

    def choose(module: nn.Module, inputs: tuple[Any, ...], long: Any) -> Any:
        short = module.forward(inputs[0], own)
        if isinstance(long, Tensor):
            return torch.where(chosen, short, long)
        return tuple(torch.where(chosen, *pair) for pair in zip(short, long, strict=True))

    with backbone.rotary_emb.register_forward_hook(choose):
        yield
