"""Read a model folder's weight files (safetensors or PyTorch's, whole or sharded) a slice at a time."""

import json
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError
from torch import Tensor

from dstrain.errors import UserError, first_line
from dstrain.models.hf.hub import fetch_weights, read_json
from dstrain.models.hf.llada import llama_weight_name
from dstrain.storage.reader import SafetensorsFile
from dstrain.storage.tensors import Overlay, Renamed, TensorSource, read_by_rows

_SAMPLED_ELEMENTS = 1024


class WeightFiles:
    """A `TensorSource` over weight files, under the files' own names or what `rename` makes of them."""

    def __init__(self, paths: list[Path], rename: Callable[[str], str] | None = None) -> None:
        files = Overlay(*map(_open, reversed(paths)))
        self._files = Renamed(files, {rename(name): name for name in files.shapes}) if rename else files
        self.shapes = self._files.shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._files.read(name, start, stop)

    def sample(self, name: str) -> Tensor:
        """Read a little from a tensor's start, middle and end: enough to tell two trained ones apart."""
        size = math.prod(self.shapes[name])
        length = min(size, _SAMPLED_ELEMENTS)
        starts = (0, (size - length) // 2, size - length)
        return torch.cat([self.read(name, start, start + length) for start in starts]).float()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of every tensor's name, shape and `sample`. It ignores how they are split into files."""
        digest = xxhash.xxh3_128()
        for name, shape in sorted(self.shapes.items()):
            digest.update(f"{name}{shape}".encode() + self.sample(name).numpy().tobytes())
        return digest.hexdigest()


def open_weights(model: str | Path, revision: str | None = None) -> WeightFiles:
    """Open the weights of a local or Hub model, without reading them. An adapter gives its base model's."""
    folder = fetch_weights(str(model), revision)
    is_llada = read_json(folder / "config.json").get("model_type") == "llada"
    return WeightFiles(_weight_paths(folder), llama_weight_name if is_llada else None)


def _weight_paths(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / shard for shard in _listed_shards(index)]
    raise UserError(f"{folder} has shards of weights, but not the index.json file that lists them.")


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
