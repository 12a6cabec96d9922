"""Gather several weights, or reduce several gradients, in one collective.

Each costs the host the same few calls on any number of ranks. None makes it wait for a GPU: NCCL runs
on its own stream, and `wait` only orders the current stream after that one.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

WAITING = "dstrain::wait_for_ranks"
"""In a profile, the time until a collective has ended."""


@dataclass
class Traffic:
    gathers: int = 0
    gathered_bytes: int = 0


traffic = Traffic()
"""Of this process, so far."""


class Gather:
    """Begins to gather tensors of these shapes. `own` is this rank's part, from `joined`."""

    def __init__(self, own: Tensor, shapes: Sequence[torch.Size], ranks: int, group: Any = None) -> None:
        self._shapes, self._work = shapes, None
        if ranks > 1:
            whole = own.new_empty(len(own) * dist.get_world_size(group))
            self._work = _collective("all_gather_single", "all_gather_into_tensor")(whole, own, group, True)
            traffic.gathers += 1
            traffic.gathered_bytes += whole.nbytes
        self.rows = (whole if ranks > 1 else own).view(ranks, -1)
        """A row for each rank, with its shard of every tensor."""

    def result(self) -> list[Tensor]:
        _wait(self._work)
        ranks, wholes = len(self.rows), [self.rows]
        if len(self._shapes) > 1:
            shares = [math.ceil(shape.numel() / ranks) for shape in self._shapes]
            wholes = [self.rows.new_empty(ranks, share) for share in shares]
            torch.split_with_sizes_copy(self.rows, shares, dim=1, out=wholes)
        return [_unpadded(whole, shape) for whole, shape in zip(wholes, self._shapes, strict=True)]


def joined(shards: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    parts = [shard.detach().to(device, dtype, non_blocking=True) for shard in shards]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class Reducer:
    """Sums gradients over the ranks, a bucket at a time, while the backward pass goes on.

    `deliver` gets a bucket's keys, and this rank's shard of each sum.
    """

    def __init__(
        self, ranks: int, dtype: torch.dtype, bucket_size: int, deliver: Callable[[list, list[Tensor]], Any]
    ) -> None:
        self._ranks, self._dtype, self._bucket_size, self._deliver = ranks, dtype, bucket_size, deliver
        self._keys: list[Any] = []
        self._gradients: list[Tensor] = []
        self._size = 0
        self._in_flight: tuple[Any, list[Any], list[Tensor]] | None = None

    def add(self, key: Any, gradient: Tensor) -> None:
        flat, size = gradient.reshape(-1), gradient.numel()
        if self._ranks == 1:
            self._deliver([key], [flat])
            return
        if size >= self._bucket_size:  # alone, it needs no copy
            self._send()
        self._keys.append(key)
        self._gradients.append(flat)
        self._size += size
        if self._size >= self._bucket_size:
            self._send()

    def finish(self) -> None:
        self._send()
        self._receive()

    def _send(self) -> None:
        if not self._keys:
            return
        self._receive()
        keys, gradients = self._keys, self._gradients
        self._keys, self._gradients, self._size = [], [], 0
        shares = [math.ceil(gradient.numel() / self._ranks) for gradient in gradients]
        if len(gradients[0]) == self._ranks * sum(shares):
            rows = gradients[0].to(self._dtype)
        else:
            rows = gradients[0].new_empty(self._ranks, sum(shares), dtype=self._dtype)
            if len({gradient.dtype for gradient in gradients}) > 1:
                gradients = [gradient.to(self._dtype) for gradient in gradients]
            torch._chunk_cat(gradients, 0, self._ranks, out=rows)
        own = rows.new_zeros(sum(shares))  # zeros, since a rehearsal's collectives write nothing
        work = _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            own, rows.view(-1), async_op=True
        )
        self._in_flight = work, keys, list(own.split_with_sizes(shares))

    def _receive(self) -> None:
        if self._in_flight:
            (work, keys, shards), self._in_flight = self._in_flight, None
            _wait(work)
            self._deliver(keys, shards)


def _unpadded(whole: Tensor, shape: torch.Size) -> Tensor:
    return (whole if whole.numel() == shape.numel() else whole.view(-1)[: shape.numel()]).view(shape)


def _collective(name: str, before_torch_2_13: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)


def _wait(work: Any) -> None:
    if work is not None:
        with record_function(WAITING):
            work.wait()
