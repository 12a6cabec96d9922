"""The one training loop."""

import signal
import time
from dataclasses import dataclass
from typing import NamedTuple

from dstrain.data.steps import StepSource
from dstrain.distributed.signals import STOP_SIGNALS, TIME_LIMIT_SIGNALS
from dstrain.errors import DstrainError
from dstrain.runs.jsonl import Metrics
from dstrain.runs.saver import Saver
from dstrain.training.reporter import Reporter
from dstrain.training.spec import RunSpec
from dstrain.training.train_module import TrainModule
from dstrain.training.validation import validate

_SIGNALS = (*STOP_SIGNALS, *TIME_LIMIT_SIGNALS)  # a stop outranks a warning


class LoopResult(NamedTuple):
    step: int
    signal: signal.Signals | None


class AgreedFlags(NamedTuple):
    """Clocks and signals are local to a rank. This is what all ranks have agreed to act on."""

    signal: signal.Signals | None
    save_due: bool


@dataclass
class Loop:
    spec: RunSpec
    step_source: StepSource
    train_module: TrainModule
    saver: Saver
    reporter: Reporter
    skipped_in_a_row: int = 0

    def run(self, first: int, last: int) -> LoopResult:
        """Train steps `first` to `last`, or until a signal, and leave a checkpoint of the final one."""
        if first == 1 and self.spec.config.validation.at_start:
            self.validate(step=0)
        for step in range(first, last + 1):
            metrics, agreed = self.take_step(step)
            if self.validation_due(step, hurried=agreed.signal is not None):
                metrics |= self.validate(step)
            self.reporter.step(metrics)
            self.stop_if_diverged(metrics)
            leaving = step == last or agreed.signal is not None
            self.saver.after_step(metrics, clock_due=agreed.save_due, leaving=leaving)
            if leaving:
                break
        return LoopResult(step, agreed.signal)

    def take_step(self, step: int) -> tuple[Metrics, AgreedFlags]:
        started = time.perf_counter()
        examples = self.step_source(step)
        own_metrics = self.spec.method.before_step(examples, step)
        shares = self.train_module.accumulate(examples, step)
        lr = self.spec.schedule.rate(step)
        grad_norm = self.train_module.engine.step(lr)

        ranks = self.train_module.ranks
        flags = [*(number in ranks.signals.received for number in _SIGNALS), self.saver.clock_due()]
        totals = ranks.sum([*shares.values(), *flags])
        *signalled, save_due = totals[len(shares) :]
        received = next((number for number, count in zip(_SIGNALS, signalled, strict=True) if count), None)

        tokens = sum(map(len, examples))
        metrics: Metrics = {"step": step, **dict(zip(shares, totals, strict=False))}
        metrics |= {"lr": lr, "grad_norm": grad_norm, "tokens": tokens, **own_metrics}
        metrics["tokens_per_s"] = tokens / (time.perf_counter() - started)
        if grad_norm is None:
            metrics["skipped"] = True
        return metrics, AgreedFlags(received, save_due > 0)

    def validation_due(self, step: int, hurried: bool) -> bool:
        every = self.spec.config.validation.every_steps
        return step == self.spec.schedule.steps or bool(every and step % every == 0 and not hurried)

    def validate(self, step: int) -> Metrics:
        if self.spec.valid is None and not self.spec.config.validation.probes:
            return {}
        validation = validate(self.train_module, self.spec)
        self.reporter.validation(step, validation)
        return dict(validation.scores)

    def stop_if_diverged(self, metrics: Metrics) -> None:
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if metrics.get("skipped") else 0
        if self.skipped_in_a_row >= self.spec.config.train.max_skipped_steps:
            self.saver.wait()
            raise DstrainError(
                f"The loss or its gradient was not finite for {self.skipped_in_a_row} steps in a row, up to "
                f"step {metrics['step']}. No checkpoint is spoilt: lower train.lr, and run again with "
                "--accept-changes."
            )
