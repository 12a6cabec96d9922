"""Inspect a saved model or adapter that is to be added to a library or merged, and its base model."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.config.schema import anchor
from dstrain.errors import UserError
from dstrain.experts.library import BaseRecord, Kind, Library
from dstrain.models.adapters.files import Adapter, saved_adapter
from dstrain.models.adapters.lora import Lora
from dstrain.models.hf.architecture import load_architecture
from dstrain.models.hf.export_info import ExportInfo, read_export_info
from dstrain.models.hf.hub import (
    ADAPTER_CONFIG,
    fetch_metadata,
    fetch_weights,
    is_adapter,
    read_adapter_config,
    resolve_base_model,
)
from dstrain.models.hf.weight_files import open_weights
from dstrain.models.meta_model import MetaModel, build_meta_model
from dstrain.storage import atomic
from dstrain.storage.tensors import TensorSource

# Not a trainer's checkpoints or optimiser, which may lie beside them.
_MODEL_FILES = (
    *("*.json", "*.jinja", "*.model", "*.txt", "README.md", "tokenizer*", "dstrain*"),
    *("adapter_model.*", "model*.safetensors", "pytorch_model*.bin"),
)


@dataclass(frozen=True)
class PretrainedBase:
    """A base model's identity, and its network on the meta device with its weights not yet read."""

    base: BaseRecord
    meta_model: MetaModel

    @classmethod
    def named(cls, name: str, revision: str | None = None, rows: int | None = None) -> "PretrainedBase":
        """Open the model at a folder or a Hub name, resized to `rows` tokens. An adapter is refused."""
        if is_adapter(fetch_metadata(name, revision)):
            raise UserError(f"{name} is an adapter, and a base must be a whole model.")
        files = open_weights(name, revision)
        base = BaseRecord(name=anchor(name), revision=revision, fingerprint=files.fingerprint)
        architecture = load_architecture(name, revision)
        if rows:
            architecture.resize("vocab_size", rows)
        return cls(base, build_meta_model(architecture, files, dict))

    def as_started_from(self, expert: "StoredModel") -> "PretrainedBase":
        """Return this base as the expert's training started from it: with rows for any added tokens."""
        rows = expert.token_rows()
        if rows in (None, self.model.config.vocab_size) or expert.base_fingerprint() != self.base.fingerprint:
            return self
        return self.named(self.base.name, self.base.revision, rows)

    @property
    def model(self) -> Any:
        """The transformers model, on the meta device."""
        return self.meta_model.network.model


@dataclass(frozen=True)
class StoredModel:
    """A full model or an adapter in a folder or on the Hub, with its weights not yet read."""

    name: str
    info: ExportInfo | None
    """The export's metadata, or None if dstrain did not export the model."""
    adapter: Adapter | None
    """The adapter, or None for a full model."""

    @classmethod
    def named(cls, name: str) -> "StoredModel":
        """Open the model or adapter at a folder or a Hub name."""
        folder = fetch_metadata(name)
        return cls(name, read_export_info(folder), saved_adapter(folder, name))

    @property
    def kind(self) -> Kind:
        return "full" if self.adapter is None else "lora" if isinstance(self.adapter, Lora) else "bottleneck"

    def own_base(self) -> PretrainedBase | None:
        """Open the base model that this model's metadata names, or return None if it names none."""
        if self.adapter:
            return PretrainedBase.named(*resolve_base_model(self.name))
        if not (self.info and self.info.base_fingerprint):
            return None
        try:
            return PretrainedBase.named(*resolve_base_model(self.info.base_model))
        except UserError as error:
            raise UserError(f"{self.name} needs its base model. {error} Give it with --base.") from None

    def base_fingerprint(self) -> str | None:
        """Return the fingerprint of the base's weights, or None for a full model that does not record it."""
        if self.info and self.info.base_fingerprint:
            return self.info.base_fingerprint
        return open_weights(self.name).fingerprint if self.adapter else None

    def token_rows(self) -> int | None:
        """Return the size of the model's vocabulary, or None for an adapter that leaves its base's alone."""
        if self.adapter:
            return self.info.resized.get("vocab_size") if self.info else None
        return load_architecture(self.name).config.vocab_size

    def whole_model(self) -> MetaModel:
        """Return the model with its weights unread and LoRA folded in, and without a method's heads."""
        return build_meta_model(load_architecture(self.name), open_weights(self.name), dict)

    def whole_weights(self) -> TensorSource:
        """Return the weights of `whole_model`, named as in a `Network`."""
        return self.whole_model().weights

    def check_base(self, pretrained: PretrainedBase) -> None:
        """Raise `UserError` if this model records another base than `pretrained`, or does not fit it."""
        if self.base_fingerprint() not in (None, pretrained.base.fingerprint):
            raise UserError(
                f"{self.name} was trained from another base model than {pretrained.base.name}: "
                f"from the weights that {self._base_name()} had."
            )
        pretrained = pretrained.as_started_from(self)
        if self.adapter:
            self.adapter.check_fit(pretrained.model, self.name)
        else:
            check_alike(self.name, self.whole_weights(), pretrained.base.name, pretrained.meta_model.weights)

    def copy_to(self, target: Path, base: BaseRecord) -> None:
        """Copy the model's files into a new folder. An adapter's copy names `base` as its base model."""
        source = fetch_metadata(self.name) if self.adapter else fetch_weights(self.name)
        target.mkdir()
        for path in source.iterdir():
            if path.is_file() and any(map(path.match, _MODEL_FILES)):
                shutil.copyfile(path, target / path.name)
        if self.adapter:  # it may name its base by a path that holds only here
            names = {"base_model_name_or_path": base.name, "revision": base.revision}
            atomic.write_json(target / ADAPTER_CONFIG, read_adapter_config(target) | names)

    def _base_name(self) -> str:
        if self.info:
            return self.info.base_model
        return read_adapter_config(fetch_metadata(self.name))["base_model_name_or_path"]


def check_alike(name: str, weights: TensorSource, other_name: str, other: TensorSource) -> None:
    """Raise `UserError` unless two models have tensors of the same names and shapes."""
    if unlike := sorted(weights.shapes.items() ^ other.shapes.items()):
        key = unlike[0][0]
        ours, theirs = (
            str(list(each.shapes[key])) if key in each.shapes else "absent" for each in (weights, other)
        )
        raise UserError(
            f"{name} and {other_name} are different models: {key.removeprefix('model.')} is {ours} in the "
            f"first, and {theirs} in the second."
        )


def base_for_library(library: Library, stored: StoredModel, base: str | None) -> PretrainedBase:
    """Open the base model of a new expert: `base` if given, else the library's, else the expert's own."""
    if base:
        return PretrainedBase.named(base)
    if library.exists():
        return PretrainedBase.named(library.manifest.base.name, library.manifest.base.revision)
    if own := stored.own_base():
        return own
    raise UserError(f"{stored.name} does not say which model it was tuned from. Give that with --base.")
