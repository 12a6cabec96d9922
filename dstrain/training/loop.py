"""The training loop that every method uses: take a step, validate, report, save, and stop on a signal."""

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

_SIGNALS = (*STOP_SIGNALS, *TIME_LIMIT_SIGNALS)  # in order of priority: a stop signal prevents a requeue


class LoopResult(NamedTuple):
    """The last step that the loop took and saved, and the signal that arrived by then, if any."""

    step: int
    signal: signal.Signals | None


class AgreedFlags(NamedTuple):
    """The decisions that all ranks act on after a step.

    Signals and clocks are local to a rank, so the flags are all-reduced: one rank's flag counts for all.
    """

    signal: signal.Signals | None
    timer_due: bool
    """Whether `checkpoint.every_minutes` have passed since the last save."""


@dataclass
class Loop:
    """The training loop of one rank. All ranks run it in lockstep."""

    spec: RunSpec
    step_source: StepSource
    train_module: TrainModule
    saver: Saver
    reporter: Reporter
    skipped_in_a_row: int = 0
    """The number of consecutive steps, up to the latest, whose loss or gradient was not finite."""

    def run(self, first: int, last: int) -> LoopResult:
        """Train steps `first` to `last` inclusive, or until a signal arrives, and save the final step.

        On rank 0, that checkpoint is committed when this returns. Other ranks have only written their shards.
        """
        if first == 1 and self.spec.config.validation.at_start:
            self.validate(step=0)
        for step in range(first, last + 1):
            metrics, agreed = self.take_step(step)
            if self.validation_due(step, signalled=agreed.signal is not None):
                metrics |= self.validate(step)
            self.reporter.step(metrics)
            self.stop_if_diverged(metrics)
            final = step == last or agreed.signal is not None
            self.saver.after_step(metrics, timer_due=agreed.timer_due, final=final)
            if final:
                break
        return LoopResult(step, agreed.signal)

    def take_step(self, step: int) -> tuple[Metrics, AgreedFlags]:
        """Accumulate the gradient of `step`, update the weights, and return the step's metrics and flags.

        One all-reduce carries both the losses and the flags.
        """
        started = time.perf_counter()
        examples = self.step_source(step)
        own_metrics = self.spec.method.before_step(examples, step)
        shares = self.train_module.accumulate(examples, step)
        lr = self.spec.schedule.rate(step)
        grad_norm = self.train_module.engine.step(lr)

        ranks = self.train_module.ranks
        flags = [*(number in ranks.signals.received for number in _SIGNALS), self.saver.timer_due()]
        totals = ranks.sum([*shares.values(), *flags])
        *signalled, timer_due = totals[len(shares) :]
        received = next((number for number, count in zip(_SIGNALS, signalled, strict=True) if count), None)

        tokens = sum(map(len, examples))
        metrics: Metrics = {"step": step, **dict(zip(shares, totals, strict=False))}
        metrics |= {"lr": lr, "grad_norm": grad_norm, "tokens": tokens, **own_metrics}
        metrics["tokens_per_s"] = tokens / (time.perf_counter() - started)
        if grad_norm is None:
            metrics["skipped"] = True
        return metrics, AgreedFlags(received, timer_due > 0)

    def validation_due(self, step: int, signalled: bool) -> bool:
        """Whether to validate after `step`. If `signalled` by a signal, only after the run's last step."""
        every = self.spec.config.validation.every_steps
        return step == self.spec.schedule.steps or bool(every and step % every == 0 and not signalled)

    def validate(self, step: int) -> Metrics:
        """Run and report a validation, and return its scores: none without validation data or probes."""
        if self.spec.valid is None and not self.spec.config.validation.probes:
            return {}
        validation = validate(self.train_module, self.spec)
        self.reporter.validation(step, validation)
        return dict(validation.scores)

    def stop_if_diverged(self, metrics: Metrics) -> None:
        """Count skipped steps, and raise `DstrainError` after `train.max_skipped_steps` in a row."""
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if metrics.get("skipped") else 0
        if self.skipped_in_a_row >= self.spec.config.train.max_skipped_steps:
            self.saver.wait()
            raise DstrainError(
                f"The loss or its gradient was not finite for {self.skipped_in_a_row} steps in a row, up to "
                f"step {metrics['step']}. No checkpoint is spoilt: lower train.lr, and run again with "
                "--accept-changes."
            )
