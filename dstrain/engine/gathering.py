"""Decide when ZeRO-3's sharded weights are all-gathered, prefetched and released.

DeepSpeed's own hooks work a weight and a rank at a time, and wait for the device in order to bound its
memory. Here a unit of weights, such as a layer's (see `units`), is all-gathered in one call: when its module
runs, when one of its weights is read, or when the backward pass needs one. It stays gathered until another
unit is needed, so two passes that take turns in a layer share one all-gather.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dstrain.data.bin_packing import runs_within
from dstrain.distributed.ranks import Ranks
from dstrain.engine.arbiter import Arbiter
from dstrain.engine.collectives import AllGather, concat_shards
from dstrain.engine.ds_config import ZeroSettings
from dstrain.engine.internals import is_gathered, set_values, shard_of, whole_shape
from dstrain.engine.units import gather_units

_PERSISTENT_AT_ONCE = 1 << 26
"""The most elements of persistent weights in one all-gather, which briefly holds two copies of them."""


class Gatherer:
    """A set of hooks on a sharded network that all-gather its weights before use and release them after.

    Units are prefetched in the order in which the previous pass used them. Persistent weights, those within
    `ZeroSettings.persistent`, stay gathered from one optimiser step to the next. All ranks must use the
    units in the same order, except within `independent_passes`.
    """

    def __init__(self, network: nn.Module, buffers: ZeroSettings, ranks: Ranks) -> None:
        self._buffers, self._ranks = buffers, ranks
        self._group = None
        if buffers.group_size:  # the watchdog, not this timeout, ends a hang
            self._group, _ = dist.new_subgroups(buffers.group_size, timeout=timedelta(days=1))
        self._unit_of: dict[int, _Unit] = {}
        self._owner_of_storage: dict[int, Any] = {}
        self._live: dict[_Unit, None] = {}
        """The non-persistent units that are gathered or being gathered, with the most recently used last."""
        self._order: list[_Unit] = []
        """The units in the order in which this pass has used them."""
        self._expected: list[_Unit] = []
        """The previous pass's order, to prefetch by. It is emptied once this pass departs from it."""
        self._last_orders: dict[bool, list[_Unit]] = {}
        """The order of the last pass with gradients (under True), and of the last without (under False)."""
        self._in_forward = self._in_backward = False
        self._arbiter: Arbiter[_Unit] | None = None

        weights: list[Any] = list(network.parameters())
        is_alone = ranks.size == 1 and all(shard_of(weight).device == ranks.device for weight in weights)
        # On a single rank a shard is the whole weight, and a unit of one weight needs no copy.
        self._persistent = (
            [self._new_unit([weight], True) for weight in weights]
            if is_alone
            else self._persistent_units(weights)
        )
        self._hooks: list[Any] = []
        for module, own in gather_units(network).items():
            if new := [weight for weight in own if id(weight) not in self._unit_of]:
                self._new_unit(new, False)
            used = dict.fromkeys(self._unit_of[id(weight)] for weight in own)
            if units := [unit for unit in used if not unit.persistent]:
                enter = module.register_forward_pre_hook(partial(self._enter, units), prepend=True)
                self._hooks += [enter, module.register_forward_hook(partial(self._leave, units))]
        self._owners = [module for module in network.modules() if module._parameters and not is_alone]
        for module in self._owners:
            module._parameters = _GatheredOnRead(module._parameters, self)

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Gather weights on demand during a forward pass.

        Autograd saves a reference to each weight in place of its gathered values, so the values can be
        released, and gathered again for the backward pass.
        """
        self.end_pass()
        self.gather_persistent()
        training = torch.is_grad_enabled()
        self._expected = [] if self._arbiter else self._last_orders.get(training, [])
        saving = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        self._in_forward = True
        try:
            with saving if self._hooks and training else nullcontext():
                yield
        finally:
            self._in_forward = False
            for unit in self._live:
                unit.users = 0
        if not training:
            self._last_orders[False] = self._order
            self.end_pass()

    @contextmanager
    def backward(self) -> Iterator[None]:
        """Gather weights on demand during a backward pass, and release them when it ends."""
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False
        self._last_orders[True] = self._order
        self.end_pass()

    @contextmanager
    def independent_passes(self) -> Iterator[Callable[[], None]]:
        """Let each rank run other passes without gradients, or none, in the block. All leave it together.

        Nothing is prefetched. It yields a function to call after each pass, which keeps the watchdogs quiet.
        """
        if self._ranks.size == 1:
            yield self._ranks.watchdog.progress
            return
        units = [unit for unit in dict.fromkeys(self._unit_of.values()) if not unit.persistent]
        orders, self._last_orders = self._last_orders, {}  # which must stay the same on all ranks
        self._arbiter = Arbiter(units, self._gather_now, self._ranks)
        try:
            yield self._arbiter.check_in
            self._arbiter.finish()
        finally:
            self._arbiter, self._last_orders = None, orders

    def end_pass(self) -> None:
        """Release every unit that is not persistent, and reset this pass's order."""
        for unit in list(self._live):
            self._release(unit)
        self._order, self._expected = [], []

    def gather_persistent(self) -> None:
        """All-gather the persistent weights that are not gathered at the moment."""
        for unit in self._persistent:
            if not unit.is_whole:
                self._start(unit)
                unit.finish()

    def release_trainable(self) -> None:
        """Drop every gathered copy of the trainable weights, which an update is about to make stale."""
        self.end_pass()
        for unit in dict.fromkeys(self._unit_of.values()):
            if unit.is_trained:
                unit.group_shard = None
                if unit.persistent:
                    unit.empty()

    def on_read(self, weight: Any) -> None:
        """Gather `weight`'s unit, if necessary, when a module's attribute is read during a pass.

        The forward hooks miss a weight that is read outside its module, or by a layer that activation
        checkpointing runs again.
        """
        if not (self._in_forward or self._in_backward) or not (unit := self._unit_of.get(id(weight))):
            return
        is_missing = not is_gathered(weight)
        if unit.persistent:
            if is_missing:  # a plug-in has partitioned it through DeepSpeed
                self.gather_persistent()
        elif is_missing or (self._in_forward and not unit.users):
            unit.users += self._in_forward  # the reader may hold it until the forward pass ends
            self._use(unit)

    def close(self) -> None:
        """Remove the hooks from the network."""
        for hook in self._hooks:
            hook.remove()
        for module in self._owners:
            module._parameters = dict(module._parameters.items())

    def _persistent_units(self, weights: Sequence[Any]) -> list["_Unit"]:
        small, room = [], self._buffers.persistent_total
        for weight in weights:
            if whole_shape(weight).numel() <= min(self._buffers.persistent, room):
                small.append(weight)
                room -= whole_shape(weight).numel()
        kinds = [[weight for weight in small if weight.requires_grad == trained] for trained in (True, False)]
        return [
            self._new_unit(kind[run], True)
            for kind in kinds
            for run in runs_within([whole_shape(weight).numel() for weight in kind], _PERSISTENT_AT_ONCE)
        ]

    def _new_unit(self, weights: list[Any], persistent: bool) -> "_Unit":
        nothing = torch.full((), math.nan, dtype=weights[0].dtype, device=self._ranks.device)
        unit = _Unit(weights, [nothing.expand(whole_shape(weight)) for weight in weights], persistent)
        unit.empty()
        self._unit_of.update(dict.fromkeys(map(id, weights), unit))
        return unit

    def _enter(self, units: list["_Unit"], *_: Any) -> None:
        for unit in units:
            unit.users += 1
        for unit in units:
            self._use(unit)

    def _leave(self, units: list["_Unit"], *_: Any) -> None:
        for unit in units:
            unit.users -= 1

    def _use(self, unit: "_Unit") -> None:
        """Gather `unit` now, release idle units, and prefetch those that are expected next."""
        if self._order[-1:] != [unit]:
            self._order.append(unit)
            if self._expected[len(self._order) - 1 : len(self._order)] != [unit]:
                self._expected = []
        elif unit.is_whole:
            return
        ahead = self._ahead()
        self._release_idle(but=[unit, *ahead])
        self._begin(unit)
        if unit.gather:
            self._finish(unit)
        self._live[unit] = self._live.pop(unit)
        for next_unit in ahead:
            self._begin(next_unit)

    def _ahead(self) -> list["_Unit"]:
        """List the units that came next in the last pass: at least one, up to the prefetch size."""
        ahead: list[_Unit] = []
        room = min(self._buffers.prefetch, self._buffers.max_live)
        for index in range(len(self._order), len(self._expected) if room else 0):
            room -= (unit := self._expected[index]).size
            if ahead and room < 0:
                break
            ahead.append(unit)
        return ahead

    def _release_idle(self, but: list["_Unit"]) -> None:
        room = min(self._buffers.reuse_distance, self._buffers.max_live)
        for unit in reversed([unit for unit in self._live if not unit.users and unit not in but]):
            if (room := room - unit.size) < 0:
                self._release(unit)

    def _begin(self, unit: "_Unit") -> None:
        if unit.gather or unit.is_whole:
            return
        if self._arbiter:
            self._arbiter.request(unit)
        else:
            self._start(unit)
            self._live[unit] = None

    def _gather_now(self, unit: "_Unit", is_wanted: bool) -> None:
        """Take part in an all-gather that some rank needs. A unit that is not in use here is released."""
        if was_live := unit in self._live:
            self._release(unit)
        self._start(unit)
        self._live[unit] = None
        self._finish(unit)
        if not (is_wanted or was_live):
            self._release(unit)

    def _start(self, unit: "_Unit") -> None:
        shapes, ranks = [placeholder.shape for placeholder in unit.placeholders], self._ranks
        if unit.group_shard is not None:
            unit.gather = AllGather(unit.group_shard, shapes, ranks.size, self._group)
        else:
            own = concat_shards(list(map(shard_of, unit.weights)), ranks.device, unit.weights[0].dtype)
            unit.gather = AllGather(own, shapes, ranks.size)

    def _finish(self, unit: "_Unit") -> None:
        rows = unit.finish()
        if (size := self._buffers.group_size) and unit.group_shard is None:
            unit.group_shard = rows.view(size, -1)[self._ranks.rank % size].clone()
        unit.storages = [weight.untyped_storage()._cdata for weight in unit.weights]
        self._owner_of_storage.update(zip(unit.storages, unit.weights, strict=True))

    def _release(self, unit: "_Unit") -> None:
        if unit.gather:
            self._finish(unit)
        for storage in unit.storages:
            self._owner_of_storage.pop(storage, None)
        unit.empty()
        del self._live[unit]

    def _pack(self, saved: Tensor) -> "_SavedWeight | tuple[Tensor, int]":
        """Have autograd save a reference to a gathered weight, in place of a view of its values."""
        is_dense = saved.layout == torch.strided
        weight = self._owner_of_storage.get(saved.untyped_storage()._cdata) if is_dense else None
        if weight is None or weight.dtype != saved.dtype:
            return saved.detach(), saved._version
        return _SavedWeight(weight, saved.shape, saved.stride(), saved.storage_offset())

    def _unpack(self, saved: "_SavedWeight | tuple[Tensor, int]") -> Tensor:
        if isinstance(saved, _SavedWeight):
            self._use(self._unit_of[id(saved.weight)])
            return saved.weight.detach().as_strided(saved.shape, saved.stride, saved.offset)
        tensor, version = saved
        if tensor._version != version:  # autograd leaves this check to the hooks
            raise RuntimeError("A tensor that the backward pass needs was modified by an in-place operation.")
        return tensor


@dataclass(eq=False)
class _Unit:
    """A group of weights that are all-gathered and released together."""

    weights: list[Any]
    placeholders: list[Tensor]
    """The weights' data while released: no memory, but the shapes that autograd needs for gradients."""
    persistent: bool
    """Whether the unit is persistent, and so stays gathered from one update to the next."""
    users: int = 0
    """How many running modules and outside readers hold the unit. A unit that is held is not idle."""
    gather: AllGather | None = None
    group_shard: Tensor | None = None
    """With hierarchical sharding: this rank's part of the copy that its group holds until the next update."""
    storages: Sequence[int] = ()

    def __post_init__(self) -> None:
        self.size = sum(whole_shape(weight).numel() for weight in self.weights)
        self.is_trained = any(weight.requires_grad for weight in self.weights)

    @property
    def is_whole(self) -> bool:
        return all(map(is_gathered, self.weights))

    def finish(self) -> Tensor:
        gather, self.gather = self.gather, None
        assert gather is not None
        self._hold(gather.result(), gathered=True)
        return gather.rows

    def empty(self) -> None:
        self._hold(self.placeholders, gathered=False)

    def _hold(self, tensors: list[Tensor], gathered: bool) -> None:
        for weight, tensor in zip(self.weights, tensors, strict=True):
            set_values(weight, tensor, gathered)


class _SavedWeight(NamedTuple):
    """A view of a weight that autograd has saved, described without the weight's values."""

    weight: Any
    shape: torch.Size
    stride: tuple[int, ...]
    offset: Any


class _GatheredOnRead(dict):
    """A replacement for a module's `_parameters` dict, which calls `Gatherer.on_read` at each lookup."""

    def __init__(self, parameters: dict, gatherer: Gatherer) -> None:
        super().__init__(parameters)
        self._gatherer = gatherer

    def __getitem__(self, name: str) -> Any:
        weight = dict.__getitem__(self, name)
        if not is_dynamo_compiling():
            self._gatherer.on_read(weight)
        return weight
