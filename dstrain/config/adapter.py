"""The `model.adapter` section."""

from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StrictStr,
    model_validator,
)

from dstrain.config.base import Names, Settings, as_list

OWN_KEYS = {
    "lora": {"rank", "alpha", "dropout", "targets", "tokens"},
    "bottleneck": {"reduction", "train_norms"},
}


class AdapterConfig(Settings):
    """The settings of the LoRA or bottleneck adapter that is trained in place of the model's weights."""

    kind: Literal["lora", "bottleneck"] = "lora"
    """The kind of adapter. `reduction` and `train_norms` are for bottlenecks, the other keys for LoRA."""
    rank: PositiveInt = 16
    """The rank of LoRA's update."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / rank. By default alpha is the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The dropout rate on LoRA's input."""
    targets: Names = ()
    """Name suffixes of the layers to adapt, or `all-linear`. By default, the model type's usual ones."""
    tokens: Annotated[tuple[StrictStr | NonNegativeInt, ...], BeforeValidator(as_list)] = ()
    """Tokens, as text or ids, whose rows of the embedding and the head learn too. Added tokens always do."""
    reduction: PositiveInt = 32
    """A bottleneck is this many times narrower than the model."""
    train_norms: bool = True
    """Whether the model's layer norms learn along with the bottlenecks."""

    @model_validator(mode="after")
    def _has_only_own_keys(self) -> Self:
        own = OWN_KEYS[self.kind]
        if foreign := sorted(self.model_dump(exclude_defaults=True).keys() - {"kind", *own}):
            raise ValueError(
                f"a {self.kind} adapter has no {foreign[0]}. It takes: {', '.join(sorted(own))}."
            )
        return self

    @property
    def scale(self) -> float:
        """The factor on LoRA's update: alpha / rank."""
        return (self.alpha or self.rank) / self.rank
