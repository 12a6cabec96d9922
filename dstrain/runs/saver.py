"""Decide when a run saves a checkpoint, and which old checkpoints it deletes."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

from torch import Tensor

from dstrain.checkpoint.manifest import Damage, read_manifest
from dstrain.checkpoint.shards import Snapshot
from dstrain.checkpoint.writer import CheckpointWriter
from dstrain.config.schema import CheckpointConfig
from dstrain.distributed.ranks import Ranks
from dstrain.errors import DstrainError
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import Metrics
from dstrain.runs.record import RunRecord
from dstrain.scheduler.preemption import SignalLeadTime
from dstrain.storage import atomic

log = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 3

TrainState = Callable[[], tuple[Snapshot, Mapping[str, Tensor]]]
"""Returns what to save: this rank's shards, and the extras that are the same on every rank."""


class Saver:
    """One rank's checkpoint policy: it starts saves, handles failed ones, and prunes old checkpoints.

    `CheckpointWriter` writes and commits each checkpoint in the background. Old ones are deleted only after a
    new one is committed.

    Args:
        record: Stored in each manifest. The saver updates its validation losses in place.
        state: Called at each save, for the tensors to write.
    """

    def __init__(
        self, config: CheckpointConfig, folder: RunFolder, record: RunRecord, ranks: Ranks, state: TrainState
    ) -> None:
        self._config, self._folder, self._record = config, folder, record
        self._is_main, self._state = ranks.is_main, state
        self._writer = CheckpointWriter(ranks)
        self._last_save = time.monotonic()
        self._step_in_flight: int | None = None
        self._failures = 0
        self._lead, self._save_seconds = SignalLeadTime(), 0.0

    def timer_due(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed since the last save began, by this rank's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def after_step(self, metrics: Metrics, *, timer_due: bool, final: bool) -> None:
        """Start a save if one is due: by step count, by the timer, for a best loss or at the final step.

        Args:
            metrics: The metrics of the step that has just ended.
            timer_due: Whether `timer_due` was true on any rank. All ranks must pass the same value.
            final: Whether the loop ends after this step. The call then waits for the save: on rank 0 it
                returns once the checkpoint is committed, and raises if the save failed.
        """
        step, valid_loss = metrics["step"], metrics.get("valid_loss", math.nan)
        best = self._record.best_valid_loss
        is_best = self._config.keep_best and valid_loss < (math.inf if best is None else best)
        self._record.valid_loss = valid_loss if math.isfinite(valid_loss) else None
        if is_best:
            self._record.best_valid_loss = valid_loss
        on_step = any(
            every and step % every == 0 for every in (self._config.every_steps, self._config.keep_every)
        )
        if final or timer_due or is_best or on_step:
            self.wait()
            self._start(step, copy=not final)
        if final or self._writer.finished:
            self.wait(must_succeed=final)
        self._lead.warn_if_too_short(metrics["tokens"] / metrics["tokens_per_s"], self._save_seconds)

    def wait(self, must_succeed: bool = False) -> None:
        """Wait for the save in progress, if there is one.

        A failed save only logs a warning, since disk space may free up. It raises `DstrainError`, on rank 0,
        with `must_succeed` or after `_MOST_FAILURES_IN_A_ROW` failures.
        """
        failure, step = self._writer.collect(), self._step_in_flight
        self._step_in_flight = None
        if step is None:
            return
        self._failures = self._failures + 1 if failure else 0
        if failure:
            message = f"Step {step} could not be saved in {self._folder.checkpoints} ({failure})."
            if must_succeed or self._failures >= _MOST_FAILURES_IN_A_ROW:
                raise DstrainError(f"{message} Earlier checkpoints are whole: mend the cause, and run again.")
            log.warning(f"{message} Earlier checkpoints are whole, and training goes on.")

    def _start(self, step: int, copy: bool) -> None:
        on_commit = partial(self._committed, time.monotonic())
        snapshot, extras = self._state()
        if self._is_main:  # no checkpoint may be ahead of the metrics on the disk
            atomic.sync(self._folder.metrics)
        folder, run = self._folder.checkpoint(step), self._record.model_dump(mode="json")
        self._writer.start(folder, step, snapshot, extras, run, copy=copy, on_commit=on_commit)
        self._step_in_flight, self._last_save = step, time.monotonic()

    def _committed(self, started: float) -> None:
        """Prune old checkpoints and time the save. Runs on rank 0's writer thread, just after the commit."""
        self._prune()
        self._save_seconds = time.monotonic() - started

    def _prune(self) -> None:
        steps = self._folder.checkpoint_steps()
        valid_losses = {}
        for step in steps:
            with suppress(Damage):
                saved = RunRecord.model_validate(read_manifest(self._folder.checkpoint(step)).run)
                valid_losses[step] = saved.valid_loss if self._record.validates_like(saved) else None
        for step in set(steps) - steps_to_keep(steps, valid_losses, self._config):
            atomic.discard(self._folder.checkpoint(step))


def steps_to_keep(
    steps: list[int], valid_losses: Mapping[int, float | None], config: CheckpointConfig
) -> set[int]:
    """Choose the checkpoints to keep: the latest `keep`, multiples of `keep_every`, and the best if asked.

    Args:
        steps: The steps that have a checkpoint.
        valid_losses: The validation loss at each step, or None where there is none to compare.

    Example:
        >>> config = CheckpointConfig(keep=1, keep_every=20, keep_best=True)
        >>> sorted(steps_to_keep([10, 20, 30, 50], {10: 0.5, 30: 0.7}, config))
        [10, 20, 50]
    """
    keep = set(sorted(steps)[-config.keep :])
    if config.keep_every:
        keep |= {step for step in steps if step % config.keep_every == 0}
    scored = [(loss, step) for step, loss in valid_losses.items() if loss is not None]
    if config.keep_best and scored:
        keep.add(min(scored)[1])
    return keep
