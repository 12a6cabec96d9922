"""Write an export: a standard transformers folder, with the extra files that dstrain needs to decode."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_info import EXPORT_INFO, ExportInfo
from dstrain.models.hf.model_card import SAMPLE_SCRIPT, export_kind, model_card
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage import atomic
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
        architecture.save(folder)
        _write_shards(folder, strip_prefix("model.", weights), dtype, shard_bytes)


def _write_shards(folder: Path, weights: TensorSource, dtype: torch.dtype, shard_bytes: int) -> None:
    sizes = {name: _spec(weights, name, dtype).nbytes for name in weights.shapes}
    shards: list[list[str]] = [[]]
    for name, size in sizes.items():
        if shards[-1] and sum(sizes[other] for other in shards[-1]) + size > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    if len(shards) == 1:
        write_tensors(folder / "model.safetensors", weights, shards[0], dtype)
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensors(folder / file_name, weights, names, dtype)
        weight_map.update(dict.fromkeys(names, file_name))
    index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
    atomic.write_json(folder / "model.safetensors.index.json", index)


def write_tensors(path: Path, weights: TensorSource, names: list[str], dtype: torch.dtype) -> None:
    """Write the named tensors to one safetensors file, converted to `dtype`."""
    specs = {name: _spec(weights, name, dtype) for name in names}
    write_safetensors(path, specs, lambda name: read_whole(weights, name))


def _spec(weights: TensorSource, name: str, dtype: torch.dtype) -> TensorSpec:
    """Rotary frequencies stay in fp32, since positions would multiply their rounding error."""
    return TensorSpec(weights.shapes[name], torch.float32 if name.endswith("inv_freq") else dtype)
