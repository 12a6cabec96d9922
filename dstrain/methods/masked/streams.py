"""The Philox streams of the masked-LM methods."""

from enum import IntEnum


class Stream(IntEnum):
    """The `stream` of `philox.random_words`: one for each use, so that the uses are independent."""

    MASKS = 0
    """Which tokens are masked in training."""
    FRESH_MASKS = 1
    """`diffusion`: the masks of a second view whose mask rate equals the first's."""
    TIME = 2
    """`diffusion`: a view's timestep, which sets its mask rate."""
    SAMPLING = 3
    """The tokens that decoding samples."""
    MASK_COUNT = 4
    """`cmlm`: how many of a response's tokens are masked."""
