"""Run causal sequences that begin alike, such as the choices of one question, on each shared token once.

Only attention sees the whole sequences, by the usual kernels. The other layers, which do most of the
arithmetic, see the tokens in which a sequence differs from the one before it.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing


def shared_lengths(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """Count the first tokens that each sequence shares with the one before. Each keeps its last as its own.

    Example:
        >>> shared_lengths([np.array(ids) for ids in ([1, 2], [1, 2, 3], [1, 4, 3], [1, 4])]).tolist()
        [0, 2, 1, 1]
    """
    lengths = [0]
    for before, ids in pairwise(sequences):
        most = min(len(before), len(ids) - 1)
        lengths.append(int(np.append(before[:most] != ids[:most], True).argmax()))
    return np.array(lengths)


class SharedPrefixes:
    """An `Attention` for a pass over `spans`, as if it ran all of `sequences`. Sorted ones share the most."""

    def __init__(self, sequences: Sequence[np.ndarray], device: torch.device) -> None:
        shared, whole = shared_lengths(sequences), Packing(list(map(len, sequences)), device)
        is_own = whole.position >= shared[whole.span]
        self.spans = [ids[count:] for ids, count in zip(sequences, shared, strict=True)]
        """What each sequence does not share with the one before."""
        self.packing, self.positions = Packing(list(map(len, self.spans)), device), whole.position[is_own]
        self.places = is_own.cumsum() - 1
        """For each token of the sequences, laid end to end, its index in the pass."""
        for (before, start), count in zip(pairwise(whole.bounds[:-1]), shared[1:], strict=True):
            self.places[start : start + count] = self.places[before : before + count]
        self._whole = whole
        self._places, self._own = to_device(self.places, device), to_device(np.flatnonzero(is_own), device)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, packing: Packing, **options: Any
    ) -> Tensor:
        query, key, value = (states.index_select(0, self._places) for states in (query, key, value))
        return attend(query, key, value, self._whole, **options).index_select(0, self._own)
