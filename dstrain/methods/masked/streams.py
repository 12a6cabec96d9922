"""The Philox streams of the masked-LM methods."""

from enum import IntEnum
from typing import Any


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
    """`cmlm` and the ELBO: how many of a response's tokens are masked."""
    STRATUM = 5
    """`diffusion`: the order in which a step's examples get the strata of time."""
    ROTATION = 6
    """`diffusion`: how far that order is turned for each block and view."""
    ANNEALING = 7
    """`diffusion`: which later tokens a token may see while the causal mask opens."""
    RANKING = 8
    """The order in which the sampler's `random` ranking reveals tokens."""

    def of_copy(self, copy: Any) -> Any:
        """Return this stream's number for one of several independent copies of an example, from 0."""
        return self.value + (copy << 8)
