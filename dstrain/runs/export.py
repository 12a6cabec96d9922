"""Export a sharded checkpoint as a Hugging Face model or an adapter, in one process, a tensor at a time."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from dstrain.checkpoint.manifest import Manifest
from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.adapter import AdapterConfig
from dstrain.config.schema import Config, ModelConfig
from dstrain.errors import UserError, explaining_os_error
from dstrain.methods.learned import write_learned
from dstrain.methods.registry import create_method
from dstrain.models.adapters.files import write_adapter
from dstrain.models.adapters.lora import FoldedWeights, Lora, without_lora
from dstrain.models.adapters.mask_offset import MASK_OFFSET_WEIGHT, FoldedMaskOffset
from dstrain.models.hf.architecture import Architecture, load_architecture
from dstrain.models.hf.export_format import SHARD_BYTES, write_export
from dstrain.models.hf.export_info import ExportInfo
from dstrain.models.hf.hub import resolve_base_model
from dstrain.models.hf.model_card import short_name
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.models.meta_model import MetaModel
from dstrain.models.vocabulary import RestoredWeights
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.export_origin import checkpoint_fingerprint, export_is_current
from dstrain.runs.folder import RunFolder
from dstrain.runs.record import KEPT_IDS, RunRecord, method_state
from dstrain.runs.recovery import intact_checkpoint
from dstrain.storage import atomic
from dstrain.storage.tensors import DTYPES, Overlay, TensorSource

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
    initialised at random or had its positions stretched.

    Args:
        folder: The run that the checkpoint belongs to, which holds the model's config and tokenizer.
        dtype: A key of `DTYPES`. By default the run's precision, or fp32 for an adapter written alone.
        shard_bytes: The size at which a whole model's weights are split into several files.
        base: Where the base model is now. By default, where the run's config says.
        merge: Whether to fold a LoRA adapter into the base model's weights.
    """
    record, extras = RunRecord.model_validate(checkpoint.manifest.run), checkpoint.extras()
    config, kept = Config.parse(record.config), extras[KEPT_IDS].numpy()
    base, adapter = base or config.model, config.model.adapter
    architecture = load_architecture(str(folder.architecture))
    info = _export_info(record, config, checkpoint.manifest, kept)
    weights: TensorSource = checkpoint.source()
    if record.needs_base or MASK_OFFSET_WEIGHT in weights.shapes or _has_other_blocks(config, architecture):
        method = create_method(config.method, architecture, record.max_length)
        if files := _same_base(base, record) if record.needs_base else None:
            architecture.stored_sizes.update(_smaller_sizes(base, architecture))
        meta_model = base_meta_model(config, method, files)
        weights, model = _completed(weights, meta_model, kept), meta_model.network.model
    info.diffusion = architecture.diffusion
    # peft would put the adapter on the base model's own positions.
    is_stretched = (
        adapter and adapter.kind == "lora" and "max_position_embeddings" in architecture.stored_sizes
    )

    with atomic.writing(target) as partial:
        if adapter and record.base and not (merge or is_stretched):
            name, stored = resolve_base_model(base.name, base.revision), DTYPES[dtype or "fp32"]
            info.resized = {key: getattr(architecture.config, key) for key in architecture.stored_sizes}
            write_adapter(partial, architecture, model, weights, adapter, name, info, stored)
        else:
            whole = _folded(weights, adapter, model) if adapter else weights
            if info.diffusion and MASK_OFFSET_WEIGHT in whole.shapes:
                whole = FoldedMaskOffset(whole, model, info.diffusion.mask_token_id)
                architecture.config.tie_word_embeddings = False
            write_export(partial, architecture, whole, info, DTYPES[dtype or record.precision], shard_bytes)
        write_learned(partial, method_state(extras))


def _export_info(record: RunRecord, config: Config, manifest: Manifest, kept: np.ndarray) -> ExportInfo:
    sources = [short_name(source.path) for source in config.data.train]
    expert = {"expert": config.experts.only[0]} if config.experts else {}
    training = {
        "data": {"train": sources, **expert, "size": record.data_summary},
        "model": config.model.model_dump(mode="json", exclude={"name"}, exclude_defaults=True),
        "train": config.train.model_dump(mode="json", exclude_none=True) | {"precision": record.precision},
    }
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


def _smaller_sizes(base: ModelConfig, trained: Architecture) -> dict[str, int]:
    """Return the base model's numbers of tokens and of positions, where training raised them."""
    config = load_architecture(*resolve_base_model(base.name, base.revision)).config
    sizes = {key: getattr(config, key, 0) for key in ("vocab_size", "max_position_embeddings")}
    return {key: size for key, size in sizes.items() if size and size < getattr(trained.config, key)}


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
    """Yield a name or path from which `model` can be loaded, exporting it first if it is a run folder.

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


def warn_if_out_of_date(export: Path) -> None:
    """Warn if `export` is the `model` folder of a run whose latest checkpoint has other weights."""
    run = RunFolder(export.resolve().parent)
    with suppress(UserError):  # the export loads, whatever state its run is in
        if export.resolve() == run.model and export.exists() and run.is_run() and not export_is_current(run):
            log.warning(f"{export} is not from its run's latest checkpoint. For that one, give {run.path}.")
