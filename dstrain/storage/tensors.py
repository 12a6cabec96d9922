"""Sources of tensors that give any slice, and a writer that holds one tensor at a time."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
import xxhash
from torch import Tensor

from dstrain.errors import UserError, did_you_mean

Shape = tuple[int, ...]

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

SAFETENSORS_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
}


class TensorSource(Protocol):
    """Named tensors that can be read in part, so that no rank needs the whole of any."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """The elements [start, stop) of the flattened tensor. The caller must not change them."""


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_whole(source: TensorSource, name: str) -> Tensor:
    shape = source.shapes[name]
    return source.read(name, 0, math.prod(shape)).view(shape)


def read_by_rows(shape: Shape, start: int, stop: int, rows: Callable[[int, int], Tensor]) -> Tensor:
    """The flat elements [start, stop) of a tensor of which `rows(first, end)` gives whole rows."""
    width = math.prod(shape[1:])
    first = start // width
    return rows(first, -(-stop // width)).reshape(-1)[start - first * width : stop - first * width]


def write_safetensors(path: Path, specs: Mapping[str, TensorSpec], produce: Callable[[str], Tensor]) -> str:
    """Write a safetensors file, asking for one tensor at a time, and return the file's checksum.

    The library's own writer needs every tensor in memory at once.
    """
    names = sorted(specs, key=lambda name: -specs[name].dtype.itemsize)  # keeps each tensor aligned
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        spec = specs[name]
        span = [offset, offset := offset + spec.nbytes]
        entries[name] = {"dtype": SAFETENSORS_CODES[spec.dtype], "shape": spec.shape, "data_offsets": span}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)

    digest = xxhash.xxh3_128()
    with path.open("wb") as file:

        def write(content: bytes | memoryview) -> None:
            file.write(content)
            digest.update(content)

        write(len(header).to_bytes(8, "little") + header)
        for name in names:
            write(_bytes_of(produce(name), specs[name]))
    return digest.hexdigest()


def _bytes_of(tensor: Tensor, spec: TensorSpec) -> memoryview:
    flat = tensor.detach().to("cpu", spec.dtype).contiguous().view(math.prod(spec.shape))
    return flat.view(torch.uint8).numpy().data


def specs_of(tensors: Mapping[str, Tensor]) -> dict[str, TensorSpec]:
    return {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


class Overlay:
    """Several sources as one. The first that has a name gives it."""

    def __init__(self, *sources: TensorSource) -> None:
        self._sources = {name: source for source in reversed(sources) for name in source.shapes}
        self.shapes = {name: source.shapes[name] for name, source in self._sources.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._sources[name].read(name, start, stop)


class Renamed:
    """Some of a source's tensors, under the keys of `names`."""

    def __init__(self, source: TensorSource, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.shapes = {new: source.shapes[old] for new, old in names.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._source.read(self._names[name], start, stop)


def under(prefix: str, source: TensorSource) -> TensorSource:
    """The tensors whose names start with `prefix`, without it."""
    return Renamed(
        source, {name.removeprefix(prefix): name for name in source.shapes if name.startswith(prefix)}
    )


def check_dtype(dtype: str | None) -> None:
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. {did_you_mean(dtype, DTYPES)}")
