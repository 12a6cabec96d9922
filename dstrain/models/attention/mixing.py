"""The mix attention of `cmlm`, and a KV cache for decoding with it.

A source (a prompt) attends only to itself. A target (a response) attends to itself, and to its source's
states in the same layer.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.distributed.devices import to_device
from dstrain.kernels.sdpa import sdpa
from dstrain.kernels.self_check import usable
from dstrain.models.attention import flash
from dstrain.models.attention.packed import attend
from dstrain.models.attention.packing import Packing, Rows


class Mixing:
    """Runs mix attention over packed sources and targets.

    `source_of_target` is the index of each target's source. Several targets, such as the beams of one prompt,
    may share one. Tensors are [tokens, heads, head width]. Keys and values hold all sources, then all
    targets.
    """

    def __init__(self, sources: Packing, targets: Packing, source_of_target: Sequence[int]) -> None:
        self.sources, self.targets = sources, targets
        self.source_tokens = len(sources.span)
        self._device = targets.device
        chosen = np.asarray(source_of_target)
        source_lengths = sources.lengths[chosen]
        self._contexts = Packing((source_lengths + targets.lengths).tolist(), self._device)
        """A span for each target, of the keys that it attends to: its source's, then its own."""
        span, position = self._contexts.span, self._contexts.position
        in_target = position - source_lengths[span]
        as_source = sources.bounds[chosen[span]] + position
        as_target = self.source_tokens + targets.bounds[span] + in_target
        self._context_places = to_device(np.where(in_target < 0, as_source, as_target), self._device)
        self._masks: dict[int | None, Tensor] = {}

    @cached_property
    def both(self) -> Packing:
        """The packing of all sources, then all targets. Positions restart in each."""
        return Packing([*self.sources.lengths, *self.targets.lengths], self._device)

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, packing: Packing, **options: Any
    ) -> Tensor:
        """Attend from sources and targets alike: the `Attention` for a pass over `both`."""
        cut = self.source_tokens
        of_sources = attend(query[:cut], key[:cut], value[:cut], self.sources, **options)
        return torch.cat([of_sources, self.attend_from_targets(query[cut:], key, value, options)])

    def attend_from_targets(
        self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Attend from the targets' queries alone, by the fastest kernel that works.

        `options` has `scale`, `window` and `dropout`. A window measures distance as if each target followed
        its source.
        """
        used = {name: options[name] for name in ("scale", "window", "dropout")}
        key, value = (states.index_select(0, self._context_places) for states in (key, value))
        fits = flash.fits(query, used["dropout"])
        if fits and usable("variable-length mix attention", self_check, query.device):
            return self.variable_length(query, key, value, **used)
        return self.padded(query, key, value, **used)

    def variable_length(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attend with flash attention. `key` and `value` hold each target's source and then that target."""
        # The kernel aligns the last query with the last key, which is right: a target's own keys come last.
        return flash.flash_attention(query, key, value, self.targets, self._contexts, **options)

    def padded(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None, dropout: float = 0
    ) -> Tensor:
        """Do what `variable_length` does, with padded rows and a dense mask.

        Several targets' keys may share a row, whose queries are then those of just these targets.
        """
        query_rows, key_rows = self._query_rows, self._contexts.rows
        states = (query_rows.scatter(query), key_rows.scatter(key), key_rows.scatter(value))
        query, key, value = (part.transpose(1, 2) for part in states)
        output = sdpa(query, key, value, self._mask(window), dropout, scale=scale)
        return query_rows.gather(output.transpose(1, 2))

    @cached_property
    def _query_rows(self) -> Rows:
        return self.targets.rows_beside(self._contexts)

    def _mask(self, window: int | None) -> Tensor:
        """Return [rows, 1, queries, keys], true where attention is allowed. Padding sees all: no NaNs."""
        if window not in self._masks:
            query_rows, key_rows = self._query_rows, self._contexts.rows
            allowed = query_rows.spans[..., None] == key_rows.spans[:, None]
            if window:
                asking = query_rows.scatter(_tokens_to_end(self.targets))
                asked = key_rows.scatter(_tokens_to_end(self._contexts))
                allowed &= (asking[..., None] - asked[:, None]).abs() < window
            self._masks[window] = (allowed | (query_rows.spans[..., None] < 0))[:, None]
        return self._masks[window]


def _tokens_to_end(packing: Packing) -> Tensor:
    return to_device((packing.lengths[packing.span] - packing.position).astype(np.int32), packing.device)


class SourceCache:
    """The KV cache of some sources, for every layer. It stays valid since no source attends to a target."""

    def __init__(self) -> None:
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def fill(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, packing: Packing, **options: Any
    ) -> Tensor:
        """Store the layer's keys and values, and attend: the `Attention` for a pass over the sources."""
        self._layers[layer] = key, value
        return attend(query, key, value, packing, **options)

    def read(
        self,
        mixing: Mixing,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        packing: Packing,
        **options: Any,
    ) -> Tensor:
        """Attend with the stored keys and values. With `mixing` bound, the `Attention` for the targets."""
        key, value = map(torch.cat, zip(self._layers[layer], (key, value), strict=True))
        return mixing.attend_from_targets(query, key, value, options)


def self_check(device: torch.device) -> None:
    """Raise unless `variable_length` matches `padded` on this device, in outputs and in gradients."""
    mixing = Mixing(Packing([5, 150, 2], device), Packing([3, 40, 140], device), [0, 1, 2])
    noise = torch.randn(3, 340, 2, 64, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    query, key, value = states = [part.requires_grad_() for part in (noise[0, :183], noise[1], noise[2])]
    upstream = noise[0, -183:]
    for window in (None, 9):
        fused = mixing.variable_length(query, key, value, scale=0.1, window=window)
        outputs = fused, mixing.padded(query, key, value, 0.1, window)
        fast, plain = ((output, *torch.autograd.grad(output, states, upstream)) for output in outputs)
        torch.testing.assert_close(fast, plain, rtol=5e-2, atol=5e-2)
