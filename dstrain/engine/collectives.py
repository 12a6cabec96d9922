"""All-gather several weights, or reduce-scatter several gradients, in one asynchronous collective.

Each costs the host the same few calls on any number of ranks. None makes the host wait for a GPU: NCCL runs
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
"""The profiler's label for the time spent waiting for a collective to end."""


@dataclass
class Traffic:
    """A count of all-gathers, and of the bytes in their results."""

    gathers: int = 0
    gathered_bytes: int = 0


traffic = Traffic()
"""The running totals of this process."""


class AllGather:
    """An asynchronous all-gather of several sharded tensors, which starts on construction.

    Args:
        own: This rank's shards of the tensors, concatenated by `concat_shards`. With `group`, this rank's
            part of the copy that the group holds.
        shapes: The unsharded shape of each tensor.
        ranks: The number of ranks in the whole job. With 1, no collective is issued.
        group: The process group to gather within, for hierarchical sharding. By default, all ranks.
    """

    def __init__(self, own: Tensor, shapes: Sequence[torch.Size], ranks: int, group: Any = None) -> None:
        self._shapes, self._work = shapes, None
        if ranks > 1:
            whole = own.new_empty(len(own) * dist.get_world_size(group))
            self._work = _collective("all_gather_single", "all_gather_into_tensor")(whole, own, group, True)
            traffic.gathers += 1
            traffic.gathered_bytes += whole.nbytes
        self.rows = (whole if ranks > 1 else own).view(ranks, -1)
        """The output buffer: a row for each rank, holding that rank's shard of every tensor."""

    def result(self) -> list[Tensor]:
        """Wait for the all-gather, and return the unsharded tensors without their padding."""
        _wait(self._work)
        ranks, wholes = len(self.rows), [self.rows]
        if len(self._shapes) > 1:
            shares = [math.ceil(shape.numel() / ranks) for shape in self._shapes]
            wholes = [self.rows.new_empty(ranks, share) for share in shares]
            torch.split_with_sizes_copy(self.rows, shares, dim=1, out=wholes)
        return [_unpadded(whole, shape) for whole, shape in zip(wholes, self._shapes, strict=True)]


def concat_shards(shards: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    """Concatenate flat shards on `device` and in `dtype`, as the input of a `AllGather`."""
    parts = [shard.detach().to(device, dtype, non_blocking=True) for shard in shards]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


class Reducer:
    """A bucketed reduce-scatter that sums gradients over the ranks while the backward pass goes on.

    One bucket is in flight at a time. All ranks must add the same gradients in the same order.

    Args:
        ranks: The number of ranks. With 1, each gradient is delivered at once, as it is.
        dtype: The dtype in which gradients are sent and summed.
        bucket_size: The number of elements at which a bucket is sent.
        store: Called with a finished bucket's keys, and this rank's shard of each summed gradient.
    """

    def __init__(
        self, ranks: int, dtype: torch.dtype, bucket_size: int, store: Callable[[list, list[Tensor]], Any]
    ) -> None:
        self._ranks, self._dtype, self._bucket_size, self._store = ranks, dtype, bucket_size, store
        self._keys: list[Any] = []
        self._gradients: list[Tensor] = []
        self._size = 0
        self._in_flight: tuple[Any, list[Any], list[Tensor]] | None = None

    def add(self, key: Any, gradient: Tensor) -> None:
        """Put this rank's unsharded gradient in the bucket, under `key`, and send the bucket if full."""
        flat, size = gradient.reshape(-1), gradient.numel()
        if self._ranks == 1:
            self._store([key], [flat])
            return
        if size >= self._bucket_size:  # in a bucket of its own, a gradient needs no copy
            self._send()
        self._keys.append(key)
        self._gradients.append(flat)
        self._size += size
        if self._size >= self._bucket_size:
            self._send()

    def finish(self) -> None:
        """Send the last bucket, and wait until every gradient has been delivered."""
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
        own = rows.new_zeros(sum(shares))  # zeros, since the planner's fake collectives write nothing
        work = _collective("reduce_scatter_single", "reduce_scatter_tensor")(
            own, rows.view(-1), async_op=True
        )
        self._in_flight = work, keys, list(own.split_with_sizes(shares))

    def _receive(self) -> None:
        if self._in_flight:
            (work, keys, shards), self._in_flight = self._in_flight, None
            _wait(work)
            self._store(keys, shards)


def _unpadded(whole: Tensor, shape: torch.Size) -> Tensor:
    return (whole if whole.numel() == shape.numel() else whole.view(-1)[: shape.numel()]).view(shape)


def _collective(name: str, before_torch_2_13: str) -> Any:
    """Look up a `torch.distributed` function by its name, or by the name that it had before PyTorch 2.13."""
    return getattr(dist, name, None) or getattr(dist, before_torch_2_13)


def _wait(work: Any) -> None:
    if work is not None:
        with record_function(WAITING):
            work.wait()
