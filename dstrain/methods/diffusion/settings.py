"""The keys of the `method` section for `diffusion`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from dstrain.config.schema import Fraction
from dstrain.methods.base import MethodSettings
from dstrain.methods.masked.settings import Decoding
from dstrain.methods.sft.settings import ChatTemplate


class DiffusionDecoding(Decoding):
    """How `diffusion` decodes. The keys from `max_new_tokens` on are for canvas and block models."""

    steps: PositiveInt | None = 10  # type: ignore[assignment]
    """The passes through the model, in all. A canvas or block model's default is null: one for each token."""
    max_new_tokens: PositiveInt | None = None
    """The most tokens to write. By default 128, or 256 for a block model."""
    block_size: PositiveInt | None = None
    """Write blocks of this many tokens, from left to right. By default the model's own, or a single block."""
    remasking: Literal["confidence", "margin", "entropy", "random"] = "confidence"
    """How proposals are ranked. The best are revealed, and the others stay masked."""
    threshold: NonNegativeFloat | None = None
    """Also reveal every proposal that has at least this probability, which saves passes."""
    guidance: NonNegativeFloat = 0.0
    """The scale of classifier-free guidance, which doubles the cost. 0 is none."""
    kv_cache: Literal["none", "prefix", "dual", "block"] | None = None
    """`block` is exact, and a block model's default. `prefix` and `dual` approximate full attention."""
    end_tokens: Literal["ranked", "last", "banned"] = "ranked"
    """Against responses that end early: reveal end tokens `last` in their block, or have them `banned`."""
    mbr: PositiveInt = 1
    """Draw this many samples, and keep the one with the best mean BLEU against the others."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample among the likeliest tokens that together have this probability."""
    top_k: NonNegativeInt = 0
    """Sample among this many of the likeliest tokens; 0 is all of them."""

    @model_validator(mode="after")
    def _samples_differ(self) -> Self:
        if self.mbr > 1 and not self.temperature and self.remasking != "random":
            raise ValueError("MBR chooses among samples, and greedy ones are all alike. Give a temperature.")
        return self

    @property
    def may_end(self) -> bool:
        """Whether a response may hold end tokens."""
        return not (self.length or self.gold_length or self.end_tokens == "banned")


class DiffusionSettings(MethodSettings):
    """The settings of `diffusion`: attention, the noise levels, the loss, the token layout and decoding.

    A model that is a diffusion model already keeps its own shift, blocks, canvas and mask token by default.
    """

    shift: bool | None = None
    """Predict token i from the state at position i - 1. By default true for a causal model."""
    anneal_steps: NonNegativeInt = 0
    """Open a causal model's attention mask gradually, over this many steps."""
    block_size: PositiveInt | None = None
    """The block size of block diffusion. Null attends in full."""
    canvas: PositiveInt | None = None
    """Pad each response with scored end tokens, to a multiple of this. 1 adds none.

    By default 64 for a causal model without blocks, while an encoder keeps its length head.
    """
    mask_token: NonNegativeInt | str | None = None
    """A token, or its id. By default the tokenizer's mask, else a spare embedding row, else a new one."""
    weighting: Literal["linear", "constant", "1/t"] = "linear"
    """How a loss is weighted by its noise level (its mask rate). With a canvas or blocks, by default 1/t."""
    timesteps: PositiveInt = 50
    """The number of noise levels for the linear and constant weightings. With 1/t, time is continuous."""
    stratified: bool | None = None
    """Spread each step's noise levels evenly over their range. By default true with a canvas or blocks."""
    views: Literal[1, 2] = 1
    """2 trains on each example at two noise levels, with nested masks."""
    label_smoothing: Fraction = 0.0
    """The share of the target's probability that is spread evenly over the vocabulary."""
    length_weight: NonNegativeFloat = 0.1
    """The weight of the length head's loss. With 0, a canvas or blocks, there is no such head."""
    chat_template: ChatTemplate = "auto"
    """With a canvas or blocks: as for `sft`. With `auto`, an encoder that has no template gets none."""
    chat_template_kwargs: dict[str, JsonValue] = Field({})
    """Defaults for the template's variables, as for `sft`."""
    separator: bool = True
    """Without a template: put the end-of-sequence token between prompt and response."""
    names_roles: bool = True
    """Without a template: write each speaker's role before the turns of a longer conversation."""
    decoding: DiffusionDecoding = DiffusionDecoding()

    @field_validator("decoding", mode="before")
    @classmethod
    def _takes_any_masked_decoding(cls, decoding: Any) -> Any:
        return decoding.model_dump(exclude_unset=True) if type(decoding) is Decoding else decoding

    @property
    def writes_end_tokens(self) -> bool:
        """Whether this is a canvas or block model, which ends a response itself and needs no length."""
        return bool(self.canvas or self.block_size)
