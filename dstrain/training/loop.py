"""The training loop that every method uses: take a step, report, save, validate, and stop on a signal."""

import math
import signal
import time
from collections.abc import Sequence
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
from dstrain.training.validation import is_validation_due, validate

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

    def run(self, first: int, last: int, *, owes_validation: bool = False) -> LoopResult:
        """Train steps `first` to `last` inclusive, or until a signal arrives, and save the final step.

        On rank 0, that checkpoint is committed when this returns. Other ranks have only written their shards.

        Args:
            owes_validation: Whether the step before `first` is still to be validated.
        """
        step, stopped_by = first - 1, None
        if owes_validation:
            stopped_by = self.validate(step, is_last=step >= last)
        # A run has no checkpoint to stop at before its first step.
        while step < last and not (stopped_by and step):
            step += 1
            metrics, (stopped_by, timer_due) = self.take_step(step)
            self.reporter.step(metrics)
            self.stop_if_diverged(metrics)
            final = step == last or stopped_by is not None
            self.saver.after_step(metrics, timer_due=timer_due, final=final)
            # After a signal the resume validates instead, unless the run needs none.
            if is_validation_due(self.spec, step) and (not stopped_by or step == self.spec.schedule.steps):
                stopped_by = self.validate(step, is_last=step == last)
        return LoopResult(step, stopped_by)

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

        flags = [*self._own_signals(), self.saver.timer_due()]
        totals = self.train_module.ranks.sum([*shares.values(), *flags])
        *signalled, timer_due = totals[len(shares) :]

        tokens = sum(map(len, examples))
        metrics: Metrics = {"step": step, **dict(zip(shares, totals, strict=False))}
        metrics |= {"lr": lr, "grad_norm": grad_norm, "tokens": tokens, **own_metrics}
        metrics["tokens_per_s"] = tokens / (time.perf_counter() - started)
        if grad_norm is None:
            metrics["skipped"] = True
        return metrics, AgreedFlags(_first_signal(signalled), timer_due > 0)

    def validate(self, step: int, is_last: bool) -> signal.Signals | None:
        """Run and report a validation, and return the signal that has arrived by its end, if any."""
        with self.saver.validating(step):
            validation = validate(self.train_module, self.spec, step)
        stopped_by = _first_signal(self.train_module.ranks.sum(self._own_signals()))
        self.reporter.validation(step, validation)
        valid_loss = validation.scores.get("valid_loss", math.nan)
        final = is_last or stopped_by is not None or validation.refusal is not None
        self.saver.after_validation(step, valid_loss, validation.best_metric_value, final=final)
        if validation.refusal:
            self.train_module.ranks.barrier()  # no rank may leave before rank 0 has committed the checkpoint
            raise validation.refusal
        return stopped_by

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

    def _own_signals(self) -> list[bool]:
        return [number in self.train_module.ranks.signals.received for number in _SIGNALS]


def _first_signal(counts: Sequence[float]) -> signal.Signals | None:
    """Pick the signal to act on, given how many ranks have received each of `_SIGNALS`."""
    return next((number for number, count in zip(_SIGNALS, counts, strict=True) if count), None)
