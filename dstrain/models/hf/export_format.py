"""Write an export: a standard transformers folder, with the extra files that dstrain needs to decode."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch

from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.conversion import to_stored_layout
from dstrain.models.hf.export_info import EXPORT_INFO, ExportInfo
from dstrain.models.hf.model_card import SAMPLE_SCRIPT, export_kind, model_card
from dstrain.models.hf.stock_model import kept_dtypes, stock_model
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.models.hf.weight_names import computed_weights
from dstrain.storage import atomic
from dstrain.storage.lazy import LazySource, lazy_tensor
from dstrain.storage.tensors import TensorSource, TensorSpec, read_whole, strip_prefix, write_safetensors

SHARD_BYTES = 5 * 10**9

HEADS_FILE = "dstrain_heads.safetensors"
_SAMPLE_SCRIPT = Path(__file__).with_name("sample_script.py")


def saved_heads(folder: Path) -> TensorSource | None:
    """Open the weights of the method's own heads in an export, or return None if it has none."""
    return WeightFiles([folder / HEADS_FILE]) if (folder / HEADS_FILE).is_file() else None


@contextmanager
def exporting(
    folder: Path, family: str, weights: TensorSource, info: ExportInfo, dtype: torch.dtype
) -> Iterator[None]:
    """Create `folder` and write dstrain's own files, around a block that writes the model or the adapter.

    The heads and `dstrain.json` come first. A diffusion model's sampler and the model card come last, since
    they depend on the block's files.
    """
    folder.mkdir(parents=True)
    if heads := [name for name in weights.shapes if name.startswith("heads.")]:
        write_tensors(folder / HEADS_FILE, weights, heads, dtype)
    (folder / EXPORT_INFO).write_text(info.model_dump_json() + "\n", encoding="utf-8")
    yield
    if info.diffusion and export_kind(folder) != "bottleneck":
        shutil.copyfile(_SAMPLE_SCRIPT, folder / SAMPLE_SCRIPT)
    (folder / "README.md").write_text(model_card(folder, family, info), encoding="utf-8")


def write_export(
    folder: Path,
    architecture: Architecture,
    weights: TensorSource,
    info: ExportInfo,
    dtype: torch.dtype,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Export a whole model to the new `folder`, holding one tensor in memory at a time.

    `weights` has a network's names (`model.*` and `heads.*`). The model's are split into safetensors files of
    at most `shard_bytes`, unless a single tensor is larger.
    """
    with exporting(folder, architecture.family, weights, info, dtype):
        architecture.config.dtype = dtype
        architecture.save_for_transformers(folder)
        _write_shards(folder, as_stored(architecture, weights, dtype), shard_bytes)


def as_stored(architecture: Architecture, weights: TensorSource, dtype: torch.dtype) -> LazySource:
    """Return the model's part of a network's `weights` as its files hold them, with the dtype for each."""
    model, own = stock_model(architecture, dtype), strip_prefix("model.", weights)
    kept, computed = kept_dtypes(model, dtype), computed_weights(model)
    tensors = {
        name: lazy_tensor(own, name, kept.get(name, dtype)) for name in own.shapes if name not in computed
    }
    return to_stored_layout(model, tensors, architecture.layout.conversions)


def _write_shards(folder: Path, weights: LazySource, shard_bytes: int) -> None:
    specs = {name: TensorSpec(shape, weights.dtypes[name]) for name, shape in weights.shapes.items()}
    shards: list[dict[str, TensorSpec]] = [{}]
    filled = 0
    for name, spec in specs.items():
        if shards[-1] and filled + spec.nbytes > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = spec
        filled += spec.nbytes
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", specs, partial(read_whole, weights))
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file_name, shard, partial(read_whole, weights))
        weight_map.update(dict.fromkeys(shard, file_name))
    index = {
        "metadata": {"total_size": sum(spec.nbytes for spec in specs.values())},
        "weight_map": weight_map,
    }
    atomic.write_json(folder / "model.safetensors.index.json", index)


def write_tensors(path: Path, weights: TensorSource, names: list[str], dtype: torch.dtype) -> None:
    """Write the named tensors to one safetensors file, converted to `dtype`."""
    specs = {name: TensorSpec(weights.shapes[name], dtype) for name in names}
    write_safetensors(path, specs, partial(read_whole, weights))
