"""Read a model folder's weight files (safetensors or PyTorch's, whole or sharded) a slice at a time."""

import json
import logging
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from dstrain.errors import UserError, first_line
from dstrain.models.hf.config_file import read_config
from dstrain.models.hf.hub import fetch_weights, read_json
from dstrain.models.hf.llada import llama_weight_name
from dstrain.models.hf.multimodal import Multimodal
from dstrain.models.hf.quantised import Dequantised, quantisation_of
from dstrain.models.hf.warning import warn_once
from dstrain.storage.reader import SafetensorsFile
from dstrain.storage.tensors import Overlay, Renamed, TensorSource, read_by_rows, sample_of

log = logging.getLogger(__name__)

_WHOLE_FILES = ("model.safetensors", "pytorch_model.bin")


class WeightFiles:
    """A `TensorSource` over weight files, under the files' own names or what `rename` makes of them."""

    multimodal: Multimodal | None = None
    """The model that the files hold, if they hold more than a text model."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str] | None = None) -> None:
        files = Overlay(*map(_open, reversed(paths)))
        self._files = Renamed(files, {rename(name): name for name in files.shapes}) if rename else files
        self._readable: TensorSource = self._files
        self.shapes = self._files.shapes

    def dequantise(self, settings: Mapping[str, Any], model_name: str) -> None:
        """From now on, give quantised weights as plain ones. `settings` is the `quantization_config`."""
        dequantised = Dequantised(self._files, settings, model_name)
        self._readable, self.shapes = dequantised, dequantised.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._readable.read(name, start, stop)

    def sample(self, name: str) -> Tensor:
        """Read a little from a tensor's start, middle and end: enough to tell two trained ones apart."""
        return sample_of(self, name)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every stored tensor's name, shape and sample. It ignores which file holds which."""
        digest = xxhash.xxh3_128()
        for name, shape in sorted(self._files.shapes.items()):
            digest.update(f"{name}{shape}".encode() + sample_of(self._files, name).numpy().tobytes())
        return digest.hexdigest()


def open_weights(model: str | Path, revision: str | None = None) -> WeightFiles:
    """Open the weights of a local or Hub model, without reading them. An adapter gives its base model's.

    Weights in FP8 or MXFP4 are dequantised as they are read.
    """
    folder = fetch_weights(str(model), revision)
    config = read_json(folder / "config.json")
    paths = _weight_paths(folder)
    files = WeightFiles(paths, llama_weight_name if config.get("model_type") == "llada" else None)
    _warn_of_other_weights(folder, paths, str(model))
    files.dequantise(quantisation_of(config, str(model)), str(model))
    if "text_config" in config or "vision_config" in config:
        files.multimodal = Multimodal.of(read_config(str(model), folder))
    return files


def _weight_paths(folder: Path) -> list[Path]:
    """Choose among a folder's weight files as transformers does."""
    for name in _WHOLE_FILES:
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in _listed_shards(index)]
    raise UserError(f"{folder} has shards of weights, but not the index.json file that lists them.")


def _warn_of_other_weights(folder: Path, used: list[Path], model_name: str) -> None:
    """Warn of weights beside the `used` ones, as a second save leaves them, unless they are the same."""
    for pattern in (*_WHOLE_FILES, "model?*.safetensors", "pytorch_model-*.bin", "adapter_model.*"):
        others = sorted(set(folder.glob(pattern)) - set(used))
        if others and (pattern.startswith("adapter") or _differ(used, others)):
            warn_once(
                log,
                f"{model_name} holds two different sets of weights: {_named(used)}, which is used, and "
                f"{_named(others)}, which is not. Move the set that you do not want out of the folder.",
            )


def _differ(used: list[Path], others: list[Path]) -> bool:
    """Whether two sets of files disagree, by more than rounding, on the tensors that both hold."""
    if any(path.suffix == ".bin" and not zipfile.is_zipfile(path) for path in others):
        return False  # a stub of Git LFS, or so old that it would have to be read whole
    try:
        ours, theirs = WeightFiles(used), WeightFiles(others)
    except UserError:  # they are no weights
        return False
    return any(
        ours.shapes[name] != shape
        or not torch.allclose(ours.sample(name), theirs.sample(name), rtol=2**-7, atol=1e-7, equal_nan=True)
        for name, shape in theirs.shapes.items()
        if name in ours.shapes
    )


def _named(paths: list[Path]) -> str:
    return paths[0].name + (f" with {len(paths) - 1} more" if len(paths) > 1 else "")


def _listed_shards(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{index} is damaged: it does not list the model's shards.") from None


def _open(path: Path) -> TensorSource:
    if not path.is_file():
        raise UserError(f"The weight file {path} is missing. Download or copy the model again.")
    try:
        return SafetensorsFile(path) if path.suffix == ".safetensors" else _BinFile(path)
    except pickle.UnpicklingError:
        raise UserError(f"{path} holds more than tensors, and loading it could run code.") from None
    except (SafetensorError, RuntimeError, OSError, EOFError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Download or copy it again.") from None


class _BinFile:
    """A `TensorSource` over a file that `torch.save` wrote."""

    def __init__(self, path: Path) -> None:
        self._key = path, path.stat().st_mtime_ns
        self.shapes = {name: tuple(tensor.shape) for name, tensor in _map_bin(*self._key).items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        tensor = torch.atleast_1d(_map_bin(*self._key)[name])
        return read_by_rows(tuple(tensor.shape), start, stop, lambda first, end: tensor[first:end])


@lru_cache(maxsize=1)
def _map_bin(path: Path, modified: int) -> Mapping[str, Tensor]:
    """Memory-map a `.bin` file, or read it if it is from before PyTorch 1.6. `modified` keys the cache."""
    return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
