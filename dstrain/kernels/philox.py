"""Philox4x32-10 (Salmon et al., 2011), the counter-based generator that Triton's `tl.philox` implements.

It has no state: a number is a pure function of (seed, step, example, position, stream). Masks, mask rates,
NEFTune noise and sampled tokens all come from it, so they do not change with the number of ranks, the
micro-batches or a resume. Dropout does not: it uses PyTorch's generator.
"""

import torch
from torch import Tensor

RANGE = 1 << 32
"""Random words are integers below this."""

_WORD = RANGE - 1
_ROUNDS = 10
_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def random_words(
    seed: int, step: Tensor | int, example: Tensor | int, position: Tensor | int, stream: Tensor | int
) -> Tensor:
    """Return int64 random words in [0, RANGE), one for each element of the broadcast arguments.

    Args:
        seed: Philox's 64-bit key. The other four are its counter, and must fit 32 bits each.
        step: The training step, or the decoding step.
        example: The example's index in its step (`MicroBatch.slots`) or in the input (`Request.keys`).
        position: Usually the token's index in its example.
        stream: Separates independent draws for which the other arguments are the same.

    Example:
        >>> words = random_words(0, step=1, example=torch.arange(4), position=0, stream=0)
        >>> bool(words[2] == random_words(0, step=1, example=2, position=0, stream=0))
        True
    """
    counter = (torch.as_tensor(part, dtype=torch.int64) for part in (step, example, position, stream))
    c0, c1, c2, c3 = torch.broadcast_tensors(*counter)
    k0, k1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(_ROUNDS):
        # The products may wrap into the sign bit, which leaves all 64 bits right.
        p0, p1 = c0 * _MULTIPLIERS[0], c2 * _MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) & _WORD ^ c1 ^ k0, p1 & _WORD, (p0 >> 32) & _WORD ^ c3 ^ k1, p0 & _WORD
        k0, k1 = (k0 + _KEY_STEPS[0]) & _WORD, (k1 + _KEY_STEPS[1]) & _WORD
    return c0


def random_uniform(
    seed: int, step: Tensor | int, example: Tensor | int, position: Tensor | int, stream: Tensor | int
) -> Tensor:
    """Return `random_words` scaled to float64 numbers in [0, 1)."""
    return random_words(seed, step, example, position, stream).double() / RANGE
