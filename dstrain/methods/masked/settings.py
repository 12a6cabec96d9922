"""The keys of `method.decoding` for masked LMs."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from dstrain.config.base import Settings
from dstrain.config.schema import Seed


class Decoding(Settings):
    """The settings of iterative decoding: its steps, the response's length, and sampling."""

    steps: PositiveInt = 10
    """The number of decoding steps, each of which is one pass through the model."""
    schedule: Literal["cosine", "linear"] = "cosine"
    """How the number of masked positions falls over the decoding steps."""
    length_beams: PositiveInt = 3
    """Decode this many of the likeliest lengths, and keep the most confident text."""
    length: PositiveInt | None = None
    """Write exactly this many tokens."""
    gold_length: bool = False
    """Write as many tokens as the row's own response has."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 always takes the likeliest token."""
    seed: Seed = 0
    """The seed for sampling."""

    @model_validator(mode="after")
    def _one_source_of_length(self) -> Self:
        if self.length and self.gold_length:
            raise ValueError("Give either a length or the gold length, not both.")
        return self
