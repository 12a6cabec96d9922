"""What is known of a model before its weights load: its config, its family and its tokenizer."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from pydantic import ValidationError
from transformers.models.auto import modeling_auto

from dstrain.data.tokenizer import Tokenizer
from dstrain.errors import UserError, first_line
from dstrain.models.hf.export_info import DiffusionInfo, read_export_info
from dstrain.models.hf.hub import fetch_metadata, is_adapter, resolve_base_model
from dstrain.models.hf.model_types import Family, has_position_table, model_type_of
from dstrain.models.hf.released import released_config
from dstrain.models.hf.tokenizer_files import TokenizerFiles


@dataclass(frozen=True)
class Architecture:
    """A model's config and tokenizer, without its weights."""

    name: str
    """The model's Hub name or folder, as it was given."""
    folder: Path
    """The local folder with the model's files."""
    config: Any
    """The transformers config. For an adapter, that of its base model."""
    tokenizer_folder: Path | None = None
    """For an adapter that has no tokenizer of its own: its base model's folder."""
    stored_sizes: dict[str, int] = field(default_factory=dict)
    """For each size that `enlarge` raised in the config, the one that the weight files have."""

    def enlarge(self, key: str, size: int) -> None:
        """Raise the config's `vocab_size` or `max_position_embeddings`. The weights follow as they load."""
        if size > getattr(self.config, key):
            self.stored_sizes.setdefault(key, getattr(self.config, key))
            setattr(self.config, key, size)

    @property
    def diffusion(self) -> DiffusionInfo | None:
        """How the model was trained, if it is known to be a diffusion model."""
        values = getattr(self.config, "diffusion", None)
        try:
            return DiffusionInfo.model_validate(values) if values else None
        except ValidationError as error:
            mistake = error.errors()[0]
            key = ".".join(map(str, ["diffusion", *mistake["loc"]]))
            raise UserError(f"Correct {key} in the config.json of {self.name}: {mistake['msg']}.") from None

    @property
    def family(self) -> Family:
        """`masked`, `causal` or `seq2seq`. Any other kind of model raises `UserError`."""
        model_type = self.config.model_type
        if not hasattr(self.config, "vocab_size"):
            raise UserError(
                f"{self.name} is a {model_type} model, which is not a language model for text alone."
            )
        if self.config.is_encoder_decoder:
            return "seq2seq"
        is_decoder = getattr(self.config, "is_decoder", False)
        if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder:
            return "masked"
        if model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            return "causal"
        raise UserError(f"{self.name} is a {model_type} model, which is not a language model.")

    @property
    def first_position(self) -> int:
        """The position id of an example's first token."""
        return self.config.pad_token_id + 1 if model_type_of(self.config).positions_follow_pad else 0

    @property
    def max_length(self) -> int | None:
        """The most tokens that the model has positions for, or None if its config sets no limit."""
        positions = getattr(self.config, "max_position_embeddings", None)
        return positions and positions - self.first_position

    def checked_max_length(self, wanted: int | None) -> int:
        """Check `data.max_length` against the model's limit. None gives 512, or that limit if it is lower."""
        if wanted is None:
            return min(512, self.max_length or 512)
        if self.max_length and wanted > self.max_length:
            raise UserError(
                f"data.max_length is {wanted}, but {self.name} has positions for {self.max_length} tokens. "
                f"Set it to {self.max_length} or less"
                + (", or stretch them with model.max_positions." if has_position_table(self.config) else ".")
            )
        return wanted

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, loaded at first use. `tokenizer.stock` is the transformers tokenizer inside it."""
        try:
            stock = TokenizerFiles(self.tokenizer_folder or self.folder).load(self.config)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise UserError(f"Cannot load the tokenizer of {self.name}: {first_line(error)}") from None
        if not Tokenizer.supports(stock):
            raise UserError(f"The tokenizer of {self.name} has no `tokenizers` backend, which dstrain needs.")
        tokenizer = Tokenizer(stock)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if len(stock) <= len(tokenizer.special_ids) + 1:
            raise UserError(f"{self.name} has no tokenizer files. Copy its tokenizer.json into the folder.")
        if len(stock) > self.config.vocab_size:
            raise UserError(
                f"The tokenizer of {self.name} has {len(stock):,} tokens, but the model has embeddings for "
                f"{self.config.vocab_size:,}. Use the tokenizer that the model was trained with."
            )
        return tokenizer

    def save(self, folder: Path) -> None:
        """Write the config and the tokenizer to `folder`, from which `load_architecture` can read them."""
        self.config.save_pretrained(folder)
        self.tokenizer.save(folder)


def load_architecture(name: str, revision: str | None = None) -> Architecture:
    """Read a model's config, without fetching its weights. Remote code never runs.

    A released diffusion checkpoint, such as LLaDA, gets the config of the stock class that computes the same.

    Args:
        name: A Hub name or a local folder, of a model or an adapter.
        revision: A branch, tag or commit on the Hub.

    Returns:
        The model's `Architecture`.

    Example:
        >>> from dstrain.models.hf.architecture import load_architecture
        >>> load_architecture("FacebookAI/xlm-roberta-base").family
        'masked'
    """
    folder = fetch_metadata(name, revision)
    if is_adapter(folder):
        base = load_architecture(*resolve_base_model(name, revision))
        adapted = Architecture(
            name, folder, base.config, None if any(folder.glob("tokenizer*")) else base.folder
        )
        if info := read_export_info(folder):
            adapted.config.update(info.model_dump(include={"diffusion"}, exclude_defaults=True))
            for key, size in info.resized.items():
                adapted.enlarge(key, size)
        return adapted
    config = _read_config(name, folder)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantised. Use the model that it was made from.")
    return Architecture(name, folder, config)


def _read_config(name: str, folder: Path) -> Any:
    try:
        released = released_config(name, folder)
        return released or transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except UserError:
        raise
    except Exception as error:  # configs validate themselves with errors of many types
        raise UserError(f"Cannot use the config.json of {name}: {first_line(error)}") from None
