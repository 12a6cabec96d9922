"""All the weights that a model's folder stands for, whether or not they are in its files."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dstrain.models.adapters.files import Adapter, saved_adapter
from dstrain.models.hf.export_format import saved_heads
from dstrain.models.hf.weight_files import WeightFiles
from dstrain.storage.tensors import TensorSource


class Additions(NamedTuple):
    """The weights that a model has besides those of its transformers class."""

    adapter: Adapter | None = None
    heads: TensorSource | None = None
    """The weights of the method's own modules, named `heads.*`."""

    @classmethod
    def in_folder(cls, folder: Path, name: str) -> "Additions":
        """Open those in a model's folder. `name` is for messages."""
        return cls(saved_adapter(folder, name), saved_heads(folder))


class StoredWeights(NamedTuple):
    """A model's weights, not yet read. For an adapter, `files` are its base model's."""

    files: WeightFiles
    additions: Additions


class UnwrittenFiles(WeightFiles):
    """The weight files that `weights` would be written to, read from `weights` instead."""

    def __init__(self, weights: TensorSource) -> None:
        self._weights, self.shapes = weights, dict(weights.shapes)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._weights.read(name, start, stop)
