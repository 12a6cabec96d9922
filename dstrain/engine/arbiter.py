"""Keep ZeRO-3's all-gathers in lockstep while each rank runs forward passes of its own.

Before each all-gather, one small all-reduce decides whose it is. Every rank then contributes its shard, and
those that asked for the weights keep them. So ranks may differ in their number of passes, and in the modules.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
import torch.distributed as dist

from dstrain.distributed.ranks import Ranks

Unit = TypeVar("Unit")


class Arbiter(Generic[Unit]):
    """One rank's side of the agreement on which unit of weights is all-gathered next.

    Of the units that are asked for, the next in the network's order goes first, and after the last comes the
    first again. A rank that is out of step therefore joins the others' pass when that reaches its layer.

    Args:
        units: All that may be asked for, in the same order on every rank.
        gather: Takes part in a unit's all-gather, and is told whether this rank has asked for it.
    """

    def __init__(self, units: Sequence[Unit], gather: Callable[[Unit, bool], None], ranks: Ranks) -> None:
        self._units, self._gather, self._ranks = units, gather, ranks
        self._next = 0
        # A rank's bid is how far ahead its unit is, or one of these two. The lowest bid wins.
        self._working, self._finished = len(units), len(units) + 1

    def request(self, unit: Unit) -> None:
        """Take part in all-gathers until `unit` has had its turn."""
        index = self._units.index(unit)
        while self._round(bid := (index - self._next) % len(self._units)) != bid:
            pass

    def check_in(self) -> None:
        """Show the ranks that have finished, and their watchdogs, that this one is still at work."""
        self._round(self._working)

    def finish(self) -> None:
        """Take part in the other ranks' all-gathers, until all of them have finished too."""
        while self._round(self._finished) != self._finished:
            pass

    def _round(self, bid: int) -> int:
        bids = torch.full((), bid, device=self._ranks.device)
        dist.all_reduce(bids, dist.ReduceOp.MIN)
        if (lowest := int(bids)) < len(self._units):
            index = (self._next + lowest) % len(self._units)
            self._gather(self._units[index], lowest == bid)
            self._next = index + 1
        self._ranks.watchdog.progress()
        return lowest
