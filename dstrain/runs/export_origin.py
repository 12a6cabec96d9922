"""Tell which checkpoint an export was made from. Importing this does not import torch."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError

from dstrain.checkpoint.manifest import Damage, Manifest, find_damage, read_manifest
from dstrain.errors import UserError
from dstrain.models.hf.export_info import ExportInfo, read_export_info
from dstrain.runs.folder import RunFolder

log = logging.getLogger(__name__)

_COMPARED_ELEMENTS = 1024


def checkpoint_fingerprint(manifest: Manifest) -> str:
    """Hash what a checkpoint gives its export: its files' contents, and its method's settings."""
    checksums = {name: file.xxh3_128 for name, file in manifest.files.items()}
    return _fingerprint(checksums, manifest.run["config"]["method"])


def export_is_current(folder: RunFolder) -> bool:
    """Whether the run's `model` folder holds the weights of its latest checkpoint, or no checkpoint is left.

    This reads only a manifest, unless that is damaged or the export does not record its checkpoint.
    """
    if (info := read_export_info(folder.model)) is None:
        return False
    steps = folder.checkpoint_steps()
    for step in reversed(steps):
        try:
            return is_export_of(folder, read_manifest(folder.checkpoint(step)))
        except Damage:
            if step == info.step and _has_exported_files(folder.checkpoint(step), info):
                return True
    return not steps


def is_export_of(folder: RunFolder, manifest: Manifest) -> bool:
    """Whether the run's `model` folder stands for the checkpoint that has this manifest."""
    if (info := read_export_info(folder.model)) is None:
        return False
    if info.checkpoint:
        return info.checkpoint == checkpoint_fingerprint(manifest)
    # The versions that recorded only a step had no `train.compile`: a checkpoint that has it came later.
    if "compile" in manifest.run["config"]["train"] or info.step < manifest.step:
        return False
    return info.step > manifest.step or not _weights_differ(folder.model, folder.checkpoint(manifest.step))


def warn_if_out_of_date(export: Path) -> None:
    """Warn if `export` is the `model` folder of a run whose latest checkpoint has other weights."""
    run = RunFolder(export.resolve().parent)
    with suppress(UserError):  # the export loads, whatever state its run is in
        if export.resolve() == run.model and export.exists() and run.is_run() and not export_is_current(run):
            log.warning(f"{export} is not from its run's latest checkpoint. For that one, give {run.path}.")


def _fingerprint(checksums: Mapping[str, str], method: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([checksums, method], sort_keys=True).encode())


def _has_exported_files(checkpoint: Path, info: ExportInfo) -> bool:
    """Whether a checkpoint that has lost its manifest is the one that was exported."""
    if not info.checkpoint:
        return True
    checksums = {}
    for path in checkpoint.glob("*.safetensors"):
        with path.open("rb") as file:
            checksums[path.name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return info.checkpoint == _fingerprint(checksums, info.method)


def _weights_differ(export: Path, checkpoint: Path) -> bool:
    """Whether an intact checkpoint and an export disagree on the first values of a tensor that both hold."""
    from dstrain.checkpoint.shards import Checkpoint
    from dstrain.models.hf.weight_files import WeightFiles

    if find_damage(checkpoint, checksums=False):
        return False
    stored, trained = WeightFiles(sorted(export.glob("*.safetensors"))), Checkpoint.open(checkpoint).source()
    keys = {key.removeprefix("base_model.model."): key for key in stored.shapes}  # peft's names, too

    def differs(name: str) -> bool:
        key, shape = keys.get(name.removeprefix("model.").replace(".default.", ".")), trained.shapes[name]
        if key is None or stored.shapes[key] != shape:
            return False
        values = stored.read(key, 0, count := min(math.prod(shape), _COMPARED_ELEMENTS))
        return not values.equal(trained.read(name, 0, count).to(values.dtype))

    try:
        return any(map(differs, trained.shapes)) and find_damage(checkpoint) is None
    except (SafetensorError, KeyError):  # a shard's header is damaged
        return False
