"""Read a checkpoint's shards as whole tensors, or as the shards of any other number of ranks."""

import math
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from dstrain.checkpoint.manifest import Manifest, read_manifest
from dstrain.storage.reader import SafetensorsFile
from dstrain.storage.tensors import Shape

WEIGHT = "weight"
MOMENTS = ("exp_avg", "exp_avg_sq")
EXTRAS_FILE = "extras.safetensors"


def shard_file(rank: int) -> str:
    return f"rank-{rank:05d}.safetensors"


def shard_range(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """The flat elements that ZeRO-3 gives to `rank`. It pads the last shards with zeros."""
    share = math.ceil(size / ranks)
    return min(rank * share, size), min((rank + 1) * share, size)


@dataclass(frozen=True)
class Snapshot:
    """One rank's part of the engine's state."""

    tensors: dict[str, Tensor]
    """Flat fp32 shards, named `<weight or moment>/<parameter>`."""
    shapes: dict[str, Shape]
    updates: int


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        return cls(folder, read_manifest(folder))

    def source(self, kind: str = WEIGHT) -> "ShardedTensors":
        return ShardedTensors(self, kind)

    def extras(self) -> dict[str, Tensor]:
        """The tensors that are the same on every rank, and so are saved once."""
        return safetensors.torch.load((self.folder / EXTRAS_FILE).read_bytes())


class ShardedTensors:
    """A `TensorSource` over the weights, or one of Adam's moments."""

    def __init__(self, checkpoint: Checkpoint, kind: str) -> None:
        self._folder, self._ranks, self._kind = checkpoint.folder, checkpoint.manifest.ranks, kind
        self.shapes = checkpoint.manifest.shapes
        self._files: dict[int, SafetensorsFile] = {}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        pieces = []
        for rank in range(self._ranks):
            first, end = shard_range(math.prod(self.shapes[name]), rank, self._ranks)
            low, high = max(start, first), min(stop, end)
            if low < high:
                if rank not in self._files:
                    self._files[rank] = SafetensorsFile(self._folder / shard_file(rank))
                pieces.append(self._files[rank].read(f"{self._kind}/{name}", low - first, high - first))
        return pieces[0] if len(pieces) == 1 else torch.cat([torch.empty(0), *pieces])
