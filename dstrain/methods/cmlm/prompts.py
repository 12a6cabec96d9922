"""Prompts for `cmlm` decoding: encoded once into a KV cache, to which every pass over a response attends."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from dstrain.data.tokens import Role, Tokens
from dstrain.distributed.devices import to_device
from dstrain.methods.cmlm.layout import MARKERS_A_SIDE, source_length
from dstrain.methods.masked.decoding import Canvas
from dstrain.methods.masked.layout import Markers
from dstrain.methods.masked.method import Beam
from dstrain.models.attention.mixing import Mixing, SourceCache
from dstrain.models.attention.packing import Packing
from dstrain.models.length_head import span_means
from dstrain.models.masked import MaskedNetwork, pack


def target_length_logits(network: MaskedNetwork, source_states: Tensor, sources: Packing) -> Tensor:
    """Apply the length head to the mean of each source's hidden states, which are [source tokens, width].

    Returns [sources, classes], where class c stands for a target of c tokens, its markers included.
    """
    return network.heads["length"](span_means(source_states, sources)).float()


class CachedPrompts:
    """The `Prompts` of `cmlm`: the sources' last hidden states, and their keys and values in every layer."""

    def __init__(
        self, network: MaskedNetwork, markers: Markers, examples: Sequence[Tokens], limit: int
    ) -> None:
        """Encode the examples' sources, keeping the last `limit` tokens of each prompt."""
        self._network, self._markers = network, markers
        cut = [example.without_first(example.count(Role.PROMPT) - limit, Role.PROMPT) for example in examples]
        ids, self._sources = pack([example.ids[: source_length(example)] for example in cut], network.device)
        self._cache = SourceCache()
        self._states = network.encode(ids, self._sources, self._cache.fill)

    def length_logits(self) -> Tensor:
        return target_length_logits(self._network, self._states, self._sources)[:, MARKERS_A_SIDE + 1 :]

    def canvas(self, beams: Sequence[Beam]) -> Canvas:
        markers, device = self._markers, self._network.device
        blanks = [np.array([markers.start, *[markers.mask] * beam.length, markers.end]) for beam in beams]
        ids, targets = pack(blanks, device)
        places = to_device(np.flatnonzero(np.concatenate(blanks) == markers.mask), device)
        attention = partial(self._cache.read, Mixing(self._sources, targets, [beam.prompt for beam in beams]))

        def states(response_ids: Tensor) -> Tensor:
            return self._network.encode(ids.index_copy(0, places, response_ids), targets, attention)[places]

        return Canvas(Packing([beam.length for beam in beams], device), states, markers.mask)
