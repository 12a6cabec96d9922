"""NEFTune (Jain et al., 2023): uniform noise on the embeddings, scaled by each example's own length."""

import numpy as np
import torch
from torch import Tensor

from dstrain.data.batches import MicroBatch
from dstrain.distributed.devices import to_device
from dstrain.kernels.philox import random_words
from dstrain.models.attention.packing import Packing

_HALF = 1 << 16


def add_noise(alpha: float, batch: MicroBatch, embeddings: Tensor, packing: Packing, side: int) -> Tensor:
    """Add U(-1, 1) * alpha / sqrt(length * width) to packed `embeddings`, which are [tokens, width].

    With `alpha` and `batch` bound, this is a `Perturbation`. The noise is drawn on the embeddings' device. It
    is keyed on the seed, the step, the example's index in its step, the token's position, the column and
    `side` (0 for the decoder's inputs, 1 for the encoder's), so ranks and micro-batches do not change it.
    """
    width, device = embeddings.shape[1], embeddings.device
    example = to_device(np.array(batch.slots)[packing.span], device)[:, None]
    position = to_device(packing.position, device)[:, None]
    stream = 2 * torch.arange(-(-width // 2), device=device) + side
    words = random_words(batch.seed, torch.full_like(example, batch.step), example, position, stream)
    halves = torch.cat([words // _HALF, words % _HALF], dim=1)[:, :width]  # a word serves two columns
    scale = to_device((alpha / np.sqrt(packing.lengths * width))[packing.span].astype(np.float32), device)
    return embeddings + (((halves + 0.5) * (2 / _HALF) - 1) * scale[:, None]).to(embeddings.dtype)
