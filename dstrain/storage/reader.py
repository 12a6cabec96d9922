"""Read slices of a safetensors file that is opened once: a parallel file system pays for every open.

The library's own reader maps the file, and its pages then count as this process's memory until it is
closed. Its other back end reads a whole tensor for any slice of it.
"""

import json
import os
import weakref
from pathlib import Path
from typing import BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from dstrain.errors import UserError
from dstrain.storage.tensors import SAFETENSORS_CODES, Shape

_DTYPES = {code: dtype for dtype, code in SAFETENSORS_CODES.items()}
_MOST_KEPT_OPEN = 256
"""How many files stay open, of the 1,024 that a process is usually allowed. Others reopen for each read."""

_kept_open: weakref.WeakSet["SafetensorsFile"] = weakref.WeakSet()


class SafetensorsFile:
    """A `TensorSource` of one safetensors file, which reads only the bytes of the slice that is asked for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with safe_open(path, "pt"):  # refuses a header that does not fit the file
            file = path.open("rb")
        length = int.from_bytes(file.read(8), "little")
        self._entries, self._data_start = json.loads(file.read(length)), 8 + length
        self._entries.pop("__metadata__", None)
        self.shapes: dict[str, Shape] = {
            name: tuple(self._entries[name]["shape"]) for name in sorted(self._entries)
        }
        self._file: BinaryIO | None = None
        if len(_kept_open) < _MOST_KEPT_OPEN:
            self._file = file
            _kept_open.add(self)
            weakref.finalize(self, file.close)
        else:
            file.close()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        """Read the elements [start, stop) of the flattened tensor `name`."""
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise UserError(
                f"{self._path} holds {name} as {entry['dtype']}, which dstrain cannot read. "
                "Use the model's bf16 weights."
            )
        dtype, (first, end) = _DTYPES[entry["dtype"]], entry["data_offsets"]
        begin = first + start * dtype.itemsize
        content = torch.empty(max(0, min(first + stop * dtype.itemsize, end) - begin), dtype=torch.uint8)
        if self._file:
            self._fill(content, self._file, self._data_start + begin)
        else:
            with self._path.open("rb") as file:
                self._fill(content, file, self._data_start + begin)
        return content.view(dtype) if len(content) else torch.empty(0, dtype=dtype)

    def _fill(self, content: Tensor, file: BinaryIO, offset: int) -> None:
        unfilled = content.numpy().data
        while len(unfilled):  # one call reads 2 GiB at most
            if not (count := os.preadv(file.fileno(), [unfilled], offset)):
                raise OSError(f"{self._path} was cut short while it was being read.")
            unfilled, offset = unfilled[count:], offset + count
