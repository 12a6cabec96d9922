"""The keys of the `method` section for `diffusion`."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from dstrain.config.schema import Fraction
from dstrain.methods.base import MethodSettings
from dstrain.methods.masked.settings import Decoding


class DiffusionSettings(MethodSettings):
    """The settings of `diffusion`: the noise levels, the loss, the token layout and decoding."""

    weighting: Literal["linear", "constant", "1/t"] = "linear"
    """How an example's loss is weighted by its noise level (its mask rate)."""
    timesteps: PositiveInt = 50
    """The number of noise levels for the linear and constant weightings. With 1/t, time is continuous."""
    views: Literal[1, 2] = 1
    """2 trains on each example at two noise levels, with nested masks."""
    label_smoothing: Fraction = 0.0
    """The share of the target's probability that is spread evenly over the vocabulary."""
    length_weight: NonNegativeFloat = 0.1
    """The weight of the length head's loss. With 0 there is no such head."""
    separator: bool = True
    """Put the end-of-sequence token between prompt and response."""
    decoding: Decoding = Decoding()
