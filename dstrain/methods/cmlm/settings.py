"""The keys of the `method` section for `cmlm`."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveInt

from dstrain.config.schema import Fraction
from dstrain.methods.base import MethodSettings
from dstrain.methods.masked.settings import Decoding


class MaskPredict(Decoding):
    """The decoding settings of `cmlm`: those of any masked LM, with a linear schedule by default."""

    schedule: Literal["cosine", "linear"] = "linear"
    """How the number of masked positions falls over the decoding steps."""


class CmlmSettings(MethodSettings):
    """The settings of `cmlm`: how prompts are masked and cut, the loss, and decoding."""

    source_masking: Fraction = 0.15
    """The share of the prompt's tokens that are masked in training. By default they are not scored."""
    max_source_length: PositiveInt | None = None
    """Keep only this many tokens from the end of a prompt, in training and in generation."""
    names_roles: bool = True
    """Write `User:`, `Assistant:` and `System:` before the turns of a prompt that holds an assistant turn."""
    label_smoothing: Fraction = 0.1
    """The share of the target's probability that is spread evenly over the vocabulary."""
    length_weight: NonNegativeFloat = 0.1
    """The weight of the length head's loss. With 0 there is no such head."""
    decoding: MaskPredict = MaskPredict()
