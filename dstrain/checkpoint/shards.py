"""Define how a checkpoint's tensors are sharded, and read them back whole or for any number of ranks."""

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
    """Return the name of the file that holds `rank`'s shards, such as `rank-00003.safetensors`."""
    return f"rank-{rank:05d}.safetensors"


def shard_range(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """Return the range [start, stop) of a flattened tensor of `size` elements that ZeRO-3 gives to `rank`.

    The last ranks' ranges may be short or empty. ZeRO-3 pads their shards with zeros.

    Example:
        >>> [shard_range(5, rank, 4) for rank in range(4)]
        [(0, 2), (2, 4), (4, 5), (5, 5)]
    """
    share = math.ceil(size / ranks)
    return min(rank * share, size), min((rank + 1) * share, size)


@dataclass(frozen=True)
class Snapshot:
    """One rank's shards of the trained weights and of Adam's moments, ready to be saved."""

    tensors: dict[str, Tensor]
    """Flat fp32 shards, named `<weight or moment>/<parameter>`."""
    shapes: dict[str, Shape]
    """The unsharded shape of each trained weight."""
    updates: int
    """Adam's step count, which leaves out skipped steps."""


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint on disk, whose tensors are read on demand."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        """Read the manifest in `folder`. The other files are not verified: `find_damage` does that."""
        return cls(folder, read_manifest(folder))

    def source(self, kind: str = WEIGHT) -> "ShardedTensors":
        """Return a `TensorSource` of the weights, or of the Adam moment that `kind` names in `MOMENTS`."""
        return ShardedTensors(self, kind)

    def extras(self) -> dict[str, Tensor]:
        """Read the tensors that are the same on every rank, and so are saved once and not sharded."""
        return safetensors.torch.load((self.folder / EXTRAS_FILE).read_bytes())


class ShardedTensors:
    """A `TensorSource` of a checkpoint's weights or of one Adam moment, which joins the shards of a slice."""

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
