"""One process's handle on a distributed job: its rank, its device, and communication with other ranks."""

import itertools
import math
import os
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dstrain.distributed.devices import usable_gpus
from dstrain.distributed.identity import Identity
from dstrain.distributed.signals import Signals
from dstrain.distributed.watchdog import Watchdog
from dstrain.errors import UserError

Value = TypeVar("Value")

_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
_FAREWELL_SECONDS = 30


class Ranks:
    """This process's rank and device, and its communication with the other ranks.

    `rank` counts from 0 to `size - 1`, and `local_rank` does so within the node. Every rank must call the
    same communication methods in the same order. `sum`, `gather` and `from_main` are collectives: they need
    `connect`, which the trainer has called before a method starts, and the main thread. `barrier` and the
    `post_to` methods use the rendezvous key-value store, which works from the start and on any thread.
    """

    def __init__(self, identity: Identity, store: dist.Store, signals: Signals, watchdog: Watchdog) -> None:
        self.rank, self.size, self.local_rank = identity.rank, identity.size, identity.local_rank
        self.is_main = identity.rank == 0
        """Whether this is rank 0."""
        self.signals = signals
        self.watchdog = watchdog
        self.launch_id = bytes(store.compare_set("launch", "", uuid.uuid4().hex[:12])).decode()
        """An id that is the same on all ranks, and new each time that the job starts."""
        self._store = store
        self._barriers, self._posts = itertools.count(), itertools.count()

    @cached_property
    def device(self) -> torch.device:
        """This rank's GPU, or the CPU. The index is among the visible GPUs, as Slurm may show only one."""
        if not (count := usable_gpus()):
            return torch.device("cpu")
        if count > 1 and self.local_rank >= count:
            raise UserError(f"This node has more ranks than its {count} GPUs. Start one rank for each GPU.")
        return torch.device("cuda", self.local_rank % count)

    def connect(self, timeout_minutes: float = 30) -> None:
        """Initialise the process group, with NCCL on GPUs and gloo otherwise, unless it exists already."""
        self.barrier()  # where the watchdog, not a collective's timeout, waits for a rank that is late
        on_gpu = self.device.type == "cuda"
        # DeepSpeed reads these, and takes the local rank for the device's index.
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size))
        os.environ["LOCAL_RANK"] = str(self.device.index if on_gpu else self.local_rank)
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
        if dist.is_initialized():
            return
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # the collectives that a hang's report lists
        if on_gpu:
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=dist.PrefixStore("training", self._store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(minutes=timeout_minutes + 2),  # the watchdog speaks first, and more clearly
            device_id=self.device if on_gpu else None,
        )

    def disconnect(self) -> None:
        """Wait for all ranks, then stop the watchdog and destroy the process group."""
        self.barrier()
        self.watchdog.stop()
        self._store.set(f"left/{self.rank}", "")
        if self.is_main:  # it may host the store, so it stays until no other rank needs it
            self._wait_for([f"left/{rank}" for rank in range(self.size)], _FAREWELL_SECONDS)
        if dist.is_initialized():
            dist.destroy_process_group()

    def barrier(self) -> None:
        """Wait for all ranks, for as long as it takes: unlike a collective, this has no timeout."""
        key = f"barrier/{next(self._barriers)}"
        if self._store.add(key, 1) == self.size:
            self._store.set(f"{key}/open", "")
        self._wait_for([f"{key}/open"])

    def sum(self, values: Sequence[float | torch.Tensor]) -> list[float]:
        """All-reduce several scalars in float64, with one collective and one device synchronisation.

        Args:
            values: This rank's numbers or scalar tensors.

        Returns:
            Each value's sum over all ranks.

        Example:
            >>> loss, count = ranks.sum([0.5, 1])
            >>> loss / count
            0.5
        """
        totals = torch.stack([self._on_device(value) for value in values])
        dist.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: Value) -> list[Value]:
        """All-gather a Python object.

        Args:
            value: This rank's object, which must pickle.

        Returns:
            Every rank's object, in rank order.

        Example:
            >>> ranks.gather(ranks.rank) == list(range(ranks.size))
            True
        """
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_main(self, compute: Callable[[], Value]) -> Value:
        """Call a function on rank 0 alone, and broadcast its result.

        Args:
            compute: A function without arguments, whose result must pickle.

        Returns:
            Rank 0's result, on every rank.

        Example:
            >>> ranks.from_main(lambda: ranks.rank)
            0
        """
        values: list[Any] = [compute() if self.is_main else None]
        dist.broadcast_object_list(values)
        return values[0]

    def post_to_main(self, text: str) -> list[str]:
        """Gather a text from each rank on rank 0, through the key-value store. Safe on any thread.

        Rank 0 waits for all the texts. The other ranks do not wait, and get an empty list.
        """
        keys = self._post(text)
        return self._read_posts(keys) if self.is_main else []

    def post_to_all(self, text: str) -> list[str]:
        """All-gather a text from each rank through the store, which needs no working device."""
        return self._read_posts(self._post(text))

    def _post(self, text: str) -> list[str]:
        topic = next(self._posts)
        keys = [f"post/{topic}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], text)
        return keys

    def _read_posts(self, keys: list[str]) -> list[str]:
        self._wait_for(keys)
        return [bytes(self._store.get(key)).decode() for key in keys]

    def _on_device(self, value: float | torch.Tensor) -> torch.Tensor:
        if isinstance(value, torch.Tensor):
            return value.to(self.device, torch.float64)
        return torch.full((), value, dtype=torch.float64, device=self.device)  # a copy would wait

    def _wait_for(self, keys: list[str], seconds: float = math.inf) -> None:
        """Poll until the store has all the keys, since the store's own wait would lock other threads out."""
        started = time.monotonic()
        while not self._store.check(keys) and (waited := time.monotonic() - started) < seconds:
            time.sleep(min(_POLL_SECONDS + waited / 20, _LONGEST_POLL_SECONDS))
