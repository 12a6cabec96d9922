"""The keys of the `method` section for `sft`."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from dstrain.config.base import Settings
from dstrain.config.instructions import Instructions
from dstrain.config.schema import Seed
from dstrain.errors import did_you_mean
from dstrain.methods.base import MethodSettings
from dstrain.methods.sft.templates import NAMED


class Decoding(Settings):
    """The settings of autoregressive decoding: greedy search, beam search or sampling."""

    max_new_tokens: PositiveInt = 256
    """The most tokens to generate for a response."""
    beams: PositiveInt = 1
    """The beam width. More than 1 searches for the response with the best mean log-probability."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature. 0 always takes the likeliest token."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Sample among this many of the likeliest tokens; 0 is all of them."""
    seed: Seed = 0
    """The seed for sampling."""

    @model_validator(mode="after")
    def _search_or_sample(self) -> Self:
        if self.beams > 1 and self.temperature:
            raise ValueError("Beam search does not sample. Give either beams or a temperature.")
        return self


def _read_file(template: str) -> str:
    """Replace a template file's path by its text, so that the run and its export no longer need the file."""
    names = ("auto", *NAMED)
    if template in names or "{{" in template or "{%" in template:
        return template
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8")
    except (OSError, ValueError):
        raise ValueError(
            f"'{template}' is neither a template's name nor a text file. {did_you_mean(template, names)}"
        ) from None
    if "{{" not in text:
        raise ValueError(f"{template} is not a Jinja template: it has no {{{{ expression }}}}.")
    return text


ChatTemplate = Annotated[str, AfterValidator(_read_file)]


class SftSettings(MethodSettings):
    """The settings of `sft`: the prompt's format, the loss, its regularisers and decoding."""

    prompt_weight: NonNegativeFloat = 0.0
    """The loss weight of a prompt token, where a response token has 1. 1 is Instruction Modelling."""
    chat_template: ChatTemplate = "auto"
    """`plain`, `tulu`, `chatml`, a Jinja file or Jinja text. `auto` is the tokenizer's own, or `plain`."""
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    """Defaults for the template's variables, such as `enable_thinking`. The export keeps them."""
    source_language: str | None = None
    """For a seq2seq tokenizer with language tags, such as NLLB's: the prompts' tag. By default its own."""
    target_language: str | None = None
    """As `source_language`, for the responses."""
    neftune_alpha: NonNegativeFloat = 0.0
    """The scale of NEFTune's noise on the embeddings. The paper uses 5."""
    kl_weight: NonNegativeFloat = 0.0
    """The weight of the KL divergence to the starting model, at each scored token."""
    instructions: Instructions = Instructions()
    """What goes before each instance, for rows that have a task."""
    decoding: Decoding = Decoding()
