"""Time the training loop's own steps."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from dstrain.data.batches import MicroBatch
from dstrain.distributed.memory import peak_bytes
from dstrain.engine.collectives import traffic
from dstrain.planning.flops import FlopCounter
from dstrain.profiling.profiler import HostWork, profile_step
from dstrain.profiling.stopwatch import Stopwatch
from dstrain.training.loop import Loop


@dataclass(frozen=True)
class Trial:
    """The measurements of the timed steps at one micro-batch size. Times are measured on rank 0."""

    micro_batch_tokens: int
    """The value of `train.micro_batch_tokens` that was tried."""
    tokens_per_s: float
    """The real tokens trained on in a second, over all ranks and without padding."""
    flops_per_s: float
    """The useful FLOPs in a second, over all ranks and without padding or recomputation."""
    peak_bytes: int
    """The highest peak memory of any rank since its process began, so earlier trials count too."""
    padding_share: float
    """The share of the computed positions that are padding or filler, from 0 to 1."""
    tokens_per_step: float
    """The mean number of real tokens in a step, over all ranks."""
    micro_batches_per_step: float
    """The mean number of micro-batches that a rank runs in a step."""
    seconds_per_step: float
    """The mean duration of a step."""
    seconds: dict[str, float]
    """The mean seconds of a step by phase: "data", "forward", "backward", "optimiser", any "outer step"."""
    gathers_per_step: float
    """The mean number of all-gathers of weights that a rank makes in a step."""
    gathered_bytes_per_step: float
    """The full size of the weights that a rank all-gathers in a step, counted at each all-gather."""


class TrialRunner:
    """Times a training loop's steps by wrapping its engine's methods, so that any method can be measured."""

    def __init__(self, loop: Loop) -> None:
        self._loop, train_module = loop, loop.train_module
        self._stopwatch = Stopwatch(train_module.ranks.device)
        self._flops = FlopCounter(train_module.method, train_module.network)
        if train_module.config.compile:  # the hooks would be compiled into the layers
            self._flops.stop_watching()
        for name, phase in (("forward", "forward"), ("backward", "backward"), ("step", "optimiser")):
            setattr(
                train_module.engine, name, self._stopwatch.watching(phase, getattr(train_module.engine, name))
            )
        if (method := train_module.method).period > 1:
            own_work = self._stopwatch.watching("outer step", method.before_step, then="data")
            setattr(method, "before_step", own_work)  # noqa: B010

    def run(self, micro_batch_tokens: int, warm_up: int, steps: int) -> Trial:
        """Take `warm_up` untimed and `steps` timed steps. Every trial trains on the same examples."""
        self._resize(micro_batch_tokens)
        ranks = self._loop.train_module.ranks
        timed = [self._step(step) for step in range(1, warm_up + steps + 1)][warm_up:]
        seconds = {phase: sum(step.seconds.get(phase, 0) for step in timed) for phase in timed[0].seconds}
        counts = [sum(column) for column in zip(*(step.counts for step in timed), strict=True)]
        tokens, positions, operations, rounds, gathers, gathered = ranks.sum(counts)
        elapsed = sum(seconds.values())
        return Trial(
            micro_batch_tokens=micro_batch_tokens,
            tokens_per_s=tokens / elapsed,
            flops_per_s=operations / elapsed,
            peak_bytes=max(ranks.gather(peak_bytes(ranks.device))),
            padding_share=1 - tokens / positions,
            tokens_per_step=tokens / steps,
            micro_batches_per_step=rounds / ranks.size / steps,
            seconds_per_step=elapsed / steps,
            seconds={phase: spent / steps for phase, spent in seconds.items()},
            gathers_per_step=gathers / ranks.size / steps,
            gathered_bytes_per_step=gathered / ranks.size / steps,
        )

    def profile(self, micro_batch_tokens: int, trace: Path | None) -> HostWork:
        """Profile one extra step, since the profiler would slow a timed one."""
        self._resize(micro_batch_tokens)
        return profile_step(partial(self._loop.take_step, 1), self._loop.train_module.ranks.device, trace)

    def close(self) -> None:
        self._loop.train_module.engine.close()

    def _resize(self, micro_batch_tokens: int) -> None:
        config = self._loop.train_module.config.model_copy(update={"micro_batch_tokens": micro_batch_tokens})
        self._loop.train_module = replace(self._loop.train_module, config=config)

    def _step(self, step: int) -> "_Step":
        loop = self._loop
        examples = loop.step_source(step)
        batches = loop.train_module.micro_batches(examples, step)
        loop.train_module.ranks.sum([0])  # so that the ranks start together
        before = replace(traffic)
        self._stopwatch.begin("data")
        loop.take_step(step)
        seconds = self._stopwatch.collect()
        moved = traffic.gathers - before.gathers, traffic.gathered_bytes - before.gathered_bytes
        operations = self._operations(batches)
        real = [example for batch in batches if not batch.filler for example in batch.examples]
        tokens, positions = sum(map(len, real)), sum(self._flops.positions(b.examples) for b in batches)
        return _Step(seconds, (tokens, positions, operations, len(batches), *moved))

    def _operations(self, batches: list[MicroBatch]) -> float:
        train_module = self._loop.train_module
        if not train_module.config.compile:
            return self._flops.collect(batches)
        flops = FlopCounter(train_module.method, train_module.network)
        with torch.compiler.set_stance("force_eager"):  # forward passes of its own, which are not timed
            for batch in batches:
                train_module.engine.forward(partial(train_module.method.loss, train_module.network, batch))
        flops.stop_watching()
        self._stopwatch.collect()
        return flops.collect(batches)


@dataclass(frozen=True)
class _Step:
    seconds: dict[str, float]
    counts: tuple[float, ...]
    """This rank's tokens, positions, operations, micro-batches, gathers and gathered bytes."""
