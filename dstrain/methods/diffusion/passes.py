"""Arrange noised examples for the network: as they are under full attention, and doubled for blocks."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dstrain.distributed.devices import to_device
from dstrain.models.attention.blocks import BlockAttention
from dstrain.models.attention.packing import Packing
from dstrain.models.causal import CausalNetwork
from dstrain.models.masked import EncoderPass, MaskedNetwork

Denoiser = MaskedNetwork | CausalNetwork
"""The networks that `diffusion` runs."""


@dataclass(frozen=True)
class NoisedTokens:
    """Examples laid end to end, before and after the noise, and the positions whose tokens to predict."""

    clean: Tensor
    noised: Tensor
    packing: Packing
    maskable: np.ndarray
    """[tokens], bool, on the host: true at least at the scored positions."""
    scored: Tensor
    """Indices into `clean` and `noised`."""


def denoising_pass(tokens: NoisedTokens, shift: bool, block_size: int | None) -> EncoderPass:
    """Return the pass whose wanted states predict the scored tokens, in order."""
    if not block_size:
        # Position 0 is scored only at zero weight, so it may read itself.
        wanted = (tokens.scored - 1).clamp(min=0) if shift else tokens.scored
        return EncoderPass(tokens.noised, tokens.packing, wanted=wanted)
    doubled, device = Doubled(tokens.packing, tokens.maskable, block_size), tokens.packing.device
    ids = torch.cat([tokens.clean, tokens.noised])[to_device(doubled.sources, device)]
    wanted = to_device(doubled.readers(shift), device)[tokens.scored]
    return EncoderPass(ids, doubled.packing, doubled.attention, wanted=wanted, positions=doubled.positions)


class Doubled:
    """The sequence of block diffusion: for each example, its clean copy and then its noisy one.

    No scored token reads the clean copy of the last block, or the noisy copy of a block that has no maskable
    token, so both are left out.

    Example:
        >>> Doubled(Packing([6], torch.device("cpu")), np.arange(6) >= 3, block_size=2).positions.tolist()
        [0, 1, 2, 3, 2, 3, 4, 5]
    """

    def __init__(self, examples: Packing, maskable: np.ndarray, block_size: int) -> None:
        self._opens_block = examples.position % block_size == 0
        block, count = self._opens_block.cumsum(), len(maskable)
        clean_lengths = (examples.lengths - 1) // block_size * block_size
        has_clean = examples.position < clean_lengths[examples.span]
        has_noisy = np.bincount(block, maskable | ~has_clean)[block] > 0
        sources = np.flatnonzero(np.concatenate([has_clean, has_noisy]))
        self.sources = sources[examples.span[sources % count].argsort(kind="stable")]
        """For each token, its index among all the clean tokens followed by all the noised ones."""
        self.positions = examples.position[self.sources % count]
        self.packing = Packing(np.bincount(examples.span[sources % count]).tolist(), examples.device)
        self.attention = BlockAttention(self.packing, self.positions, clean_lengths, block_size)

    def readers(self, shift: bool) -> np.ndarray:
        """For each token of the examples, the index of the state that predicts it, if it has a noisy copy."""
        places = np.zeros(2 * len(self._opens_block), dtype=np.int64)
        places[self.sources] = np.arange(len(self.sources))
        clean, noisy = places.reshape(2, -1)
        # When a block is written, the one before it is finished. So its first token reads a clean state.
        return np.where(self._opens_block, np.roll(clean, 1), np.roll(noisy, 1)) if shift else noisy


def doubled_length(maskable: np.ndarray, block_size: int) -> int:
    """Return the length of one example in `Doubled`, if its maskable tokens are one run, and else a bound."""
    first, last = (
        position // block_size * block_size for position in (int(maskable.argmax()), len(maskable) - 1)
    )
    return last + len(maskable) - first
