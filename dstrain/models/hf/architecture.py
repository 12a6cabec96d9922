"""What is known of a model before its weights load: its config, its family and its tokenizer."""

import re
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from transformers.models.auto import modeling_auto

from dstrain.data.tokenizer import Tokenizer
from dstrain.errors import UserError, first_line
from dstrain.models.hf.config_file import read_config, set_size
from dstrain.models.hf.export_info import DiffusionInfo, read_export_info
from dstrain.models.hf.generation import read_generation
from dstrain.models.hf.hub import (
    ADAPTER_WEIGHTS,
    GENERATION_FILE,
    fetch_metadata,
    is_adapter,
    read_adapter_config,
    read_json,
    resolve_base_model,
)
from dstrain.models.hf.model_types import Family, has_position_table, model_type_of
from dstrain.models.hf.multimodal import Multimodal
from dstrain.models.hf.tokenizer_files import TokenizerFiles
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage import atomic

LAYOUT_FILE = "weight_layout.json"
_SAVED_TABLE = re.compile(
    r"\.(embed_tokens|embed_in|embed_out|wte|word_embeddings|embeddings|shared|lm_head)"
    r"(\.token_adapter)?(\.base_layer)?\.weight$"
)
_SURPLUS_SHARE = 0.01
"""With more ordinary tokens than this beyond the embedding, a tokenizer is another model's."""


@dataclass
class WeightLayout:
    """How a model's files name and fuse its weights, so that an export can do the same."""

    conversions: list[str] | None = None
    """Those of transformers' conversions that the files need. None, for the Hub's, until they are opened."""
    text_model_of: str | None = None
    """The type of the multimodal model that the weights were taken from."""


@dataclass(frozen=True)
class Architecture:
    """A model's config and tokenizer, without its weights."""

    name: str
    """The model's Hub name or folder, as it was given."""
    folder: Path
    """The local folder with the model's files."""
    config: Any
    """The transformers config. For an adapter, its base model's. For a multimodal model, its text model's."""
    tokenizer_folder: Path | None = None
    """For an adapter that has no tokenizer of its own: its base model's folder."""
    stored_sizes: dict[str, int] = field(default_factory=dict)
    """For each size that `resize` changed in the config, the one that the weight files have."""
    layout: WeightLayout = field(default_factory=WeightLayout)
    """How the weight files name and fuse their tensors."""
    generation: dict[str, Any] = field(default_factory=dict)
    """The settings in `generation_config.json`, which an export keeps."""
    multimodal: Multimodal | None = None
    """The whole model, if `config` describes only its text model."""
    added_ids: list[int] = field(default_factory=list)
    """The ids of the tokens in `model.add_tokens`."""

    def enlarge(self, key: str, size: int) -> None:
        """Raise the config's `vocab_size` or `max_position_embeddings`. The weights follow as they load."""
        self.resize(key, max(size, getattr(self.config, key)))

    def resize(self, key: str, size: int) -> None:
        """As `enlarge`, but a vocabulary may also lose its last rows."""
        if size != getattr(self.config, key):
            self.stored_sizes.setdefault(key, getattr(self.config, key))
            set_size(self.config, key, size)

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
        if model_type == "encoder-decoder":
            raise UserError(
                f"{self.name} joins two models in an EncoderDecoderModel, which dstrain cannot train. "
                "Choose a seq2seq model such as T5 or BART."
            )
        if not hasattr(self.config, "vocab_size"):
            raise UserError(
                f"{self.name} is a {model_type} model, which is not a language model for text alone, and "
                "transformers has no causal language model that is its text part. Choose another model."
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
        parts = (self.config, getattr(self.config, "decoder", None))
        positions = next(filter(None, (getattr(part, "max_position_embeddings", None) for part in parts)), 0)
        return positions - self.first_position if positions > 0 else None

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
        files = TokenizerFiles(self.tokenizer_folder or self.folder)
        missing = UserError(
            f"{self.name} has no tokenizer files. Copy tokenizer.json, tokenizer_config.json and any "
            "chat_template.jinja into the folder, from the model that it was made from."
        )
        try:
            stock = files.load(self.multimodal.config if self.multimodal else self.config)
        except Exception as error:  # the tokenizers library raises plain Exception
            if not files.has_vocabulary:
                raise missing from None
            raise UserError(f"Cannot load the tokenizer of {self.name}: {first_line(error)}") from None
        if not Tokenizer.supports(stock):
            raise UserError(f"The tokenizer of {self.name} has no `tokenizers` backend, which dstrain needs.")
        tokenizer = Tokenizer(stock)
        # Without its files, transformers builds a tokenizer that knows only the special tokens.
        if not files.has_vocabulary or len(stock) <= len(tokenizer.special_ids) + 1:
            raise missing
        # Some models lack rows for a few tokens that text never has, such as Gemma 3 for a picture's.
        rows = self.config.vocab_size
        added = sum(token >= rows for token in stock.added_tokens_decoder)
        if len(stock) - added > rows * (1 + _SURPLUS_SHARE):
            raise UserError(
                f"The tokenizer of {self.name} has {len(stock):,} tokens, but the model has embeddings for "
                f"{self.config.vocab_size:,}. Use the tokenizer that the model was trained with."
            )
        return tokenizer

    def save(self, folder: Path) -> None:
        """Write all of this to `folder`, from which `load_architecture` can read it."""
        self.save_for_transformers(folder)
        atomic.write_json(folder / LAYOUT_FILE, asdict(self.layout))

    def save_for_transformers(self, folder: Path) -> None:
        """Write the config, the tokenizer and the generation settings to `folder`."""
        self.config.save_pretrained(folder)
        self.tokenizer.save(folder)
        self.save_generation(folder)

    def save_generation(self, folder: Path) -> None:
        """Write `generation_config.json` to `folder`, unless the model is a masked LM."""
        if self.family != "masked":
            atomic.write_json(folder / GENERATION_FILE, self.generation)


def load_architecture(name: str, revision: str | None = None) -> Architecture:
    """Read a model's config, without fetching its weights. Remote code never runs.

    A released diffusion checkpoint, such as LLaDA, gets the config of the stock class that computes the same.
    A multimodal model gets that of its text model.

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
        if base.multimodal and base.multimodal.renumbers_layers:
            raise UserError(
                f"The adapter {name} counts layers of {base.name} that its text model lacks. "
                "Merge it into that model with peft first."
            )
        adapted = replace(
            base,
            name=name,
            folder=folder,
            tokenizer_folder=None if any(folder.glob("tokenizer*")) else base.folder,
            generation=read_generation(folder) if (folder / GENERATION_FILE).is_file() else base.generation,
        )
        if info := read_export_info(folder):
            adapted.config.update(info.model_dump(include={"diffusion"}, exclude_defaults=True))
            for key, size in info.resized.items():
                adapted.resize(key, size)
        else:
            _resize_as_peft_did(adapted)
        return adapted
    config = read_config(name, folder)
    multimodal = Multimodal.of(config)
    stored = read_json(folder / LAYOUT_FILE) if (folder / LAYOUT_FILE).is_file() else {}
    return Architecture(
        name,
        folder,
        multimodal.text_config() if multimodal else config,
        layout=WeightLayout(
            stored.get("conversions"), config.model_type if multimodal else stored.get("text_model_of")
        ),
        generation=read_generation(folder),
        multimodal=multimodal,
    )


def _resize_as_peft_did(adapted: Architecture) -> None:
    """Give the base model the vocabulary that a foreign adapter was trained with, if that was resized."""
    paths = [path for name in ADAPTER_WEIGHTS if (path := adapted.folder / name).is_file()]
    shapes = WeightFiles(paths[:1]).shapes
    indices = read_adapter_config(adapted.folder).get("trainable_token_indices") or []
    lists = indices.values() if isinstance(indices, dict) else [indices]
    last = max((token for tokens in lists for token in tokens), default=0)
    if rows := {shape[0] for name, shape in shapes.items() if _SAVED_TABLE.search(name) and len(shape) == 2}:
        adapted.resize("vocab_size", max(rows))
    elif last and last >= adapted.config.vocab_size:
        adapted.enlarge("vocab_size", max(last + 1, len(adapted.tokenizer.stock)))
