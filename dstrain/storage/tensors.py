"""Read named tensors by slices (`TensorSource`), and write safetensors files one tensor at a time."""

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

_SAMPLED_ELEMENTS = 1024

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
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.bool: "BOOL",
}


class TensorSource(Protocol):
    """A set of named tensors that can be read by slices, so that no rank has to load a whole tensor."""

    @property
    def shapes(self) -> Mapping[str, Shape]: ...

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Read the elements [start, stop) of the flattened tensor `name`. The caller must not modify them."""


class TensorSpec(NamedTuple):
    """The shape and dtype of a tensor, without its values."""

    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_whole(source: TensorSource, name: str) -> Tensor:
    """Read all of the tensor `name` from `source`, in its own shape."""
    shape = source.shapes[name]
    return source.read(name, 0, math.prod(shape)).view(shape)


def sample_of(source: TensorSource, name: str) -> Tensor:
    """Read a little from a tensor's start, middle and end: enough to tell two trained ones apart."""
    size = math.prod(source.shapes[name])
    length = min(size, _SAMPLED_ELEMENTS)
    starts = (0, (size - length) // 2, size - length)
    return torch.cat([source.read(name, start, start + length) for start in starts]).float()


def read_by_rows(shape: Shape, start: int, stop: int, rows: Callable[[int, int], Tensor]) -> Tensor:
    """Return the flat elements [start, stop) of a tensor that can only be produced in whole rows.

    `rows(first, end)` must return the rows [first, end) of the tensor, whose full shape is `shape`.

    Example:
        >>> table = torch.arange(12).view(4, 3)
        >>> read_by_rows((4, 3), 4, 8, lambda first, end: table[first:end]).tolist()
        [4, 5, 6, 7]
    """
    width = math.prod(shape[1:])
    first = start // width
    return rows(first, -(-stop // width)).reshape(-1)[start - first * width : stop - first * width]


def write_safetensors(path: Path, specs: Mapping[str, TensorSpec], produce: Callable[[str], Tensor]) -> str:
    """Write a safetensors file one tensor at a time, and return the file's XXH3-128 checksum.

    The library's own writer needs every tensor in memory at once.

    Args:
        specs: The shape and dtype to store for each name.
        produce: Returns the tensor of a name. It is called once for each, and the result is cast to the
            spec's dtype.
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
    """Return the shape and dtype of each tensor, as `write_safetensors` takes them."""
    return {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


class Overlay:
    """A `TensorSource` that combines several. Each name is read from the first source that has it."""

    def __init__(self, *sources: TensorSource) -> None:
        self._sources = {name: source for source in reversed(sources) for name in source.shapes}
        self.shapes = {name: source.shapes[name] for name, source in self._sources.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._sources[name].read(name, start, stop)


class Renamed:
    """A `TensorSource` of some of `source`'s tensors. `names` maps each new name to the name in `source`."""

    def __init__(self, source: TensorSource, names: Mapping[str, str]) -> None:
        self._source, self._names = source, names
        self.shapes = {new: source.shapes[old] for new, old in names.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._source.read(self._names[name], start, stop)


def strip_prefix(prefix: str, source: TensorSource) -> TensorSource:
    """Return a source of the tensors whose names start with `prefix`, with the prefix removed."""
    return Renamed(
        source, {name.removeprefix(prefix): name for name in source.shapes if name.startswith(prefix)}
    )


def check_dtype(dtype: str | None) -> None:
    """Raise `UserError` unless `dtype` is None or a key of `DTYPES`."""
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. {did_you_mean(dtype, DTYPES)}")
