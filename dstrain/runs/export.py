"""Export a sharded checkpoint as a Hugging Face model or an adapter, in one process, a tensor at a time."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from dstrain.checkpoint.manifest import Manifest
from dstrain.checkpoint.shards import Checkpoint, shard_range
from dstrain.config.adapter import AdapterConfig
from dstrain.config.schema import Config, ModelConfig
from dstrain.errors import UserError, explaining_os_error
from dstrain.methods.learned import write_learned
from dstrain.methods.registry import create_method
from dstrain.models.adapters.bottleneck import Bottlenecks
from dstrain.models.adapters.files import write_adapter
from dstrain.models.adapters.lora import FoldedWeights, Lora, without_lora
from dstrain.models.adapters.mask_offset import MASK_OFFSET_WEIGHT, FoldedMaskOffset
from dstrain.models.finite import RoundedWeights
from dstrain.models.hf.added_tokens import add_tokens
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_format import SHARD_BYTES, as_stored, write_export
from dstrain.models.hf.export_info import EXPORT_INFO, ExportInfo
from dstrain.models.hf.generation import add_stops, listed_ids
from dstrain.models.hf.hub import ADAPTER_CONFIG, GENERATION_FILE, ModelName, resolve_base_model
from dstrain.models.hf.model_card import short_name
from dstrain.models.hf.stock_model import kept_dtypes, stock_model
from dstrain.models.hf.weight_files import WeightFiles, open_weights
from dstrain.models.meta_model import MetaModel
from dstrain.models.stored_weights import Additions, StoredWeights, UnwrittenFiles
from dstrain.models.vocabulary import RestoredWeights
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.export_origin import checkpoint_fingerprint, export_is_current, warn_if_out_of_date
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import KEPT_IDS, RunRecord, data_rules, method_state
from dstrain.runs.recovery import intact_checkpoint
from dstrain.storage import atomic
from dstrain.storage.tensors import DTYPES, Overlay, Renamed, TensorSource

log = logging.getLogger(__name__)


def export_checkpoint(
    folder: RunFolder,
    checkpoint: Checkpoint,
    target: Path,
    *,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    base: ModelConfig | None = None,
    merge: bool = False,
) -> None:
    """Write a checkpoint's weights to the folder `target`, atomically, as a whole model or an adapter.

    An adapter is written alone, unless `merge` is set or its base model exists nowhere else, because it was
    initialised at random, had its positions stretched or lost its cross-attention layers.

    Args:
        folder: The run that the checkpoint belongs to, which holds the model's config and tokenizer.
        dtype: A key of `DTYPES`. By default the run's precision, or fp32 for an adapter written alone.
        shard_bytes: The size at which a whole model's weights are split into several files.
        base: Where the base model is now. By default, where the run's config says.
        merge: Whether to fold a LoRA adapter into the base model's weights.
    """
    export = Export.of(folder, checkpoint, dtype=dtype, base=base, merge=merge)
    with atomic.writing(target) as partial:
        export.write(partial, shard_bytes)


class LoneAdapter(NamedTuple):
    """An adapter that is exported without its base model."""

    config: AdapterConfig
    base: ModelName
    model: Any
    """The transformers model that it adapts, on the meta device."""


@dataclass(frozen=True)
class Export:
    """What a checkpoint's export holds. Its weights are read from the shards on demand."""

    architecture: Architecture
    info: ExportInfo
    weights: TensorSource
    """Under a network's names, and already rounded to `dtype`."""
    dtype: torch.dtype
    method_state: dict[str, torch.Tensor]
    adapter: LoneAdapter | None = None

    @classmethod
    def of(
        cls,
        folder: RunFolder,
        checkpoint: Checkpoint,
        *,
        dtype: str | None = None,
        base: ModelConfig | None = None,
        merge: bool = False,
    ) -> "Export":
        """Work out the export of a checkpoint. The arguments are those of `export_checkpoint`."""
        weights, extras = _opened(checkpoint), checkpoint.extras()
        record = RunRecord.model_validate(checkpoint.manifest.run)
        config, kept = Config.parse(record.config), extras[KEPT_IDS].numpy()
        base, adapter = base or config.model, config.model.adapter
        architecture = load_architecture(str(folder.architecture))
        if not (folder.architecture / GENERATION_FILE).is_file() and architecture.family != "masked":
            _recover_generation(architecture, base)
        add_tokens(architecture, config.model.add_tokens)
        info = _export_info(record, config, checkpoint.manifest, kept, architecture)
        files = _same_base(base, record) if record.needs_base else None
        if (
            record.needs_base
            or MASK_OFFSET_WEIGHT in weights.shapes
            or _has_other_blocks(config, architecture)
        ):
            method = create_method(config.method, architecture, record.max_length)
            if files:
                architecture.stored_sizes.update(_stored_sizes(base, architecture))
            meta_model = base_meta_model(config, method, files, weights.shapes)
            weights, model = _completed(weights, meta_model, kept), meta_model.network.model
        info.diffusion = architecture.diffusion
        # peft would put the adapter on the base model's own positions.
        is_stretched = (
            adapter and adapter.kind == "lora" and "max_position_embeddings" in architecture.stored_sizes
        )
        is_renumbered = files and files.multimodal and files.multimodal.renumbers_layers

        if adapter and record.base and not (merge or is_stretched or is_renumbered):
            alone = LoneAdapter(adapter, resolve_base_model(base.name, base.revision), model)
            info.resized = {key: getattr(architecture.config, key) for key in architecture.stored_sizes}
        else:
            alone, weights = None, _folded(weights, adapter, model) if adapter else weights
            if info.diffusion and MASK_OFFSET_WEIGHT in weights.shapes:
                weights = FoldedMaskOffset(weights, model, info.diffusion.mask_token_id)
                architecture.config.tie_word_embeddings = False
        stored = DTYPES[dtype or ("fp32" if alone else record.precision)]
        unrounded = {} if alone else kept_dtypes(stock_model(architecture, stored), stored)
        weights = RoundedWeights(weights, stored, str(folder.path), unrounded)
        return cls(architecture, info, weights, stored, method_state(extras), alone)

    def write(self, folder: Path, shard_bytes: int = SHARD_BYTES) -> None:
        """Write the whole export to the new `folder`."""
        if self.adapter:
            config, base, model = self.adapter
            write_adapter(folder, self.architecture, model, self.weights, config, base, self.info, self.dtype)
            self.architecture.save_generation(folder)
        else:
            write_export(folder, self.architecture, self.weights, self.info, self.dtype, shard_bytes)
        write_learned(folder, self.method_state)

    def write_description(self, folder: Path) -> None:
        """Write into `folder` all that loading reads besides the weights, which `stored` gives."""
        (folder / EXPORT_INFO).write_text(self.info.model_dump_json(), encoding="utf-8")
        if self.adapter:
            name, revision = self.adapter.base
            atomic.write_json(
                folder / ADAPTER_CONFIG, {"base_model_name_or_path": name, "revision": revision}
            )
            self.architecture.tokenizer.save(folder)
            self.architecture.save_generation(folder)
        else:
            self.architecture.config.dtype = self.dtype
            self.architecture.save(folder)
        write_learned(folder, self.method_state)

    def stored(self) -> StoredWeights:
        """Return the weights as the export's files would give them."""
        names = {name: name for name in self.weights.shapes if name.startswith("heads.")}
        heads = Renamed(self.weights, names) if names else None
        if not self.adapter:
            files = UnwrittenFiles(as_stored(self.architecture, self.weights, self.dtype))
            return StoredWeights(files, Additions(heads=heads))
        config, base, model = self.adapter
        adapter = (
            Lora.from_weights(self.weights, config)
            if config.kind == "lora"
            else Bottlenecks.from_weights(self.weights, model, config)
        )
        return StoredWeights(open_weights(*base), Additions(adapter, heads))


def _opened(checkpoint: Checkpoint) -> TensorSource:
    """Return the checkpoint's weights with every shard open, since an open file outlasts its deletion."""
    weights, ranks = checkpoint.source(), checkpoint.manifest.ranks
    size, name = max((math.prod(shape), name) for name, shape in weights.shapes.items())
    for start, stop in (shard_range(size, rank, ranks) for rank in range(ranks)):
        weights.read(name, start, min(start + 1, stop))
    return weights


def _recover_generation(architecture: Architecture, base: ModelConfig) -> None:
    """Find the generation settings of a run of version 0.1, whose config holds only its stop tokens."""
    stops = listed_ids(getattr(architecture.config, "eos_token_id", None))
    try:
        architecture.generation.update(load_architecture(base.name, base.revision).generation)
    except UserError:
        log.warning(
            f"The export lacks the generation settings of {base.name}. To add them, give it with --base."
        )
    add_stops(architecture.generation, stops)


def _export_info(
    record: RunRecord, config: Config, manifest: Manifest, kept: np.ndarray, architecture: Architecture
) -> ExportInfo:
    sources = [short_name(source.path) for source in config.data.train]
    # An expert's run may be deleted, and the library still has to know how its data was read.
    expert = {"expert": config.experts.only[0], **data_rules(record.config["data"])} if config.experts else {}
    training: dict[str, Any] = {
        "data": {"train": sources, **expert, "size": record.data_summary},
        "model": config.model.model_dump(mode="json", exclude={"name"}, exclude_defaults=True),
        "train": config.train.model_dump(mode="json", exclude_none=True) | {"precision": record.precision},
    }
    if architecture.layout.text_model_of:
        training["text_model_of"] = architecture.layout.text_model_of
    return ExportInfo(
        method=record.config["method"],
        max_length=record.max_length,
        step=manifest.step,
        checkpoint=checkpoint_fingerprint(manifest),
        base_model=record.config["model"]["name"],
        base_fingerprint=record.base,
        kept_ids=kept.tolist() or None,
        training=training,
    )


def _same_base(model: ModelConfig, record: RunRecord) -> WeightFiles | None:
    """Open the base model's weights, and refuse them unless they are the ones that the run started from."""
    advice = "This run needs it for the weights that it did not train. If it has moved, give it with --base."
    try:
        files = base_files(model)
    except UserError as error:
        raise UserError(f"{error} {advice}") from None
    if files and files.fingerprint != record.base:
        raise UserError(f"{model.name} does not have the weights of this run's base model. {advice}")
    return files


def _has_other_blocks(config: Config, architecture: Architecture) -> bool:
    """Whether a diffusion run has changed its blocks or canvas since it saved its architecture.

    Creating its method then brings the architecture's config up to date.
    """
    first, settings = architecture.diffusion, config.method.settings
    return first is not None and any(
        getattr(first, key) != settings.get(key) for key in ("block_size", "canvas")
    )


def _stored_sizes(base: ModelConfig, trained: Architecture) -> dict[str, int]:
    """Return the base model's numbers of tokens and of positions, where training changed them."""
    config = load_architecture(*resolve_base_model(base.name, base.revision)).config
    sizes = {key: getattr(config, key, 0) for key in ("vocab_size", "max_position_embeddings")}
    return {key: size for key, size in sizes.items() if size and size != getattr(trained.config, key)}


def _completed(trained: TensorSource, base: MetaModel, kept: np.ndarray) -> TensorSource:
    """Add to the trained weights those of the base model that were frozen or trimmed away."""
    if len(kept):
        trained = RestoredWeights(trained, base.weights, base.network.vocabulary_weights(), kept)
    return Overlay(trained, base.weights)


def _folded(weights: TensorSource, adapter: AdapterConfig, model: Any) -> TensorSource:
    if adapter.kind == "bottleneck":
        raise UserError("Bottlenecks are not linear, so they cannot be folded in. Leave --merge out.")
    return FoldedWeights(without_lora(weights), Lora.from_weights(weights, adapter), model)


@contextmanager
def loadable_model(model: str | Path) -> Iterator[str]:
    """Yield a name or path that has the files of `model`, exporting it first if it is a run folder.

    A run gives its `model` folder if that is current. Otherwise its latest intact checkpoint is
    exported to a temporary folder, which lasts only for the block. Anything else is yielded unchanged.
    """
    folder = RunFolder(Path(model).expanduser())
    if not folder.is_run():
        warn_if_out_of_date(folder.path)
        yield str(model)
    elif export_is_current(folder):
        yield str(folder.model)
    else:
        with tempfile.TemporaryDirectory(prefix="dstrain-") as scratch:
            checkpoint, target = intact_checkpoint(folder), Path(scratch, "model").resolve()
            log.info(f"Exporting step {checkpoint.manifest.step}.")
            with explaining_os_error(f"Cannot export to {target}"):
                export_checkpoint(folder, checkpoint, target)
            yield str(target)
