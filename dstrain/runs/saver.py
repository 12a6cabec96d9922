"""Decide when a run saves a checkpoint."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from dstrain.checkpoint.manifest import Damage, read_manifest
from dstrain.checkpoint.shards import Snapshot
from dstrain.checkpoint.writer import CheckpointWriter
from dstrain.config.schema import CheckpointConfig
from dstrain.distributed.ranks import Ranks
from dstrain.errors import DstrainError
from dstrain.runs import retention
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import Metrics
from dstrain.runs.record import RunRecord
from dstrain.scheduler.preemption import SignalLeadTime
from dstrain.storage import atomic

log = logging.getLogger(__name__)

_MOST_FAILURES_IN_A_ROW = 3
_POLL_SECONDS = 0.1

TrainState = tuple[Snapshot, Mapping[str, Tensor]]
"""What to save: this rank's shards, and the extras that are the same on every rank."""


class Saver:
    """One rank's checkpoint policy: it starts saves, handles failed ones, and prunes old checkpoints.

    `CheckpointWriter` writes and commits each checkpoint in the background. Old ones are deleted only after a
    new one is committed.

    Args:
        record: Stored in each manifest. The saver updates its validation loss and its score in place.
        state: Called at each save, for the tensors to write.
        done: The step that the run resumes from, which needs no save.
        best_cost: What a step must beat to be the best, from `retention.best_cost`.
    """

    def __init__(
        self,
        config: CheckpointConfig,
        folder: RunFolder,
        record: RunRecord,
        ranks: Ranks,
        state: Callable[[], TrainState],
        done: int = 0,
        best_cost: float = math.inf,
    ) -> None:
        self._config, self._folder, self._record = config, folder, record
        self._is_main, self._signals, self._state = ranks.is_main, ranks.signals, state
        self._writer = CheckpointWriter(ranks)
        self._last_step, self._last_save = done, time.monotonic()
        self._is_saving, self._best_cost = False, best_cost
        self._failures: list[str] = []
        self._lead, self._save_seconds = SignalLeadTime(), 0.0
        self._watcher = ThreadPoolExecutor(1, thread_name_prefix="save-on-signal")
        self._watching: Future[None] | None = None

    def timer_due(self) -> bool:
        """Whether `checkpoint.every_minutes` have passed since the last save began, by this rank's clock."""
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def after_step(self, metrics: Metrics, *, timer_due: bool, final: bool) -> None:
        """Start a save if one is due: by step count, by the timer or at the final step.

        Args:
            metrics: The metrics of the step that has just ended.
            timer_due: Whether `timer_due` was true on any rank. All ranks must pass the same value.
            final: Whether the loop ends after this step. The call then waits for the save: on rank 0 it
                returns once the checkpoint is committed, and raises if the save failed.
        """
        step, self._record.valid_loss, self._record.score = metrics["step"], None, None
        on_step = any(
            every and step % every == 0 for every in (self._config.every_steps, self._config.keep_every)
        )
        if final or timer_due or on_step:
            self._save(step, self._state(), copy=not final)
        if final or self._writer.finished:
            self.wait(must_succeed=final)
        self._lead.warn_if_too_short(metrics["tokens"] / metrics["tokens_per_s"], self._save_seconds)

    @contextmanager
    def validating(self, step: int) -> Iterator[None]:
        """Save `step` as soon as a signal arrives in the block, which must leave the weights alone.

        A validation may outlast the job, so another thread saves meanwhile. After the block, the ranks must
        agree on whether a signal came, and then call `after_validation`.
        """
        state, over = self._state(), threading.Event()

        def watch() -> None:
            while not (self._signals.received or over.wait(_POLL_SECONDS)):
                pass
            if not over.is_set():  # so the signal came before the ranks agree, and all of them will save
                self._save(step, state, copy=False)
                self.wait(must_succeed=True)
                self._signals.has_saved = self._is_main  # only rank 0 knows of the commit

        self._watching = self._watcher.submit(watch)
        try:
            yield
        finally:
            over.set()

    def after_validation(self, step: int, valid_loss: float, score: float, *, final: bool) -> None:
        """Save `step` if it is the best or the final one, and store its scores in its checkpoint.

        Args:
            valid_loss: NaN if there is none.
            score: The value of `checkpoint.best_metric`, or NaN. All ranks must pass the same.
            final: As for `after_step`.
        """
        if self._watching:
            self._watching.result()
        self._signals.has_saved = False
        record = self._record
        record.valid_loss, record.score = (own if math.isfinite(own) else None for own in (valid_loss, score))
        if is_best := step > 0 and self._config.keep_best and record.cost_of(record) < self._best_cost:
            self._best_cost = record.cost_of(record)
        if step != self._last_step and (is_best or final):
            self._save(step, self._state(), copy=not final)
        elif (
            0 < step == self._last_step
            and self._is_main
            and (record.valid_loss, record.score) != (None, None)
        ):
            self._writer.after_save(partial(self._store_scores, step, record.model_copy()))
        if final:
            self.wait(must_succeed=True)

    def wait(self, must_succeed: bool = False) -> None:
        """Wait for the save in progress, if there is one.

        A failed save only logs a warning, since disk space may free up. It raises `DstrainError`, on rank 0,
        with `must_succeed` or after `_MOST_FAILURES_IN_A_ROW` failures.
        """
        failure, was_saving, self._is_saving = self._writer.collect(), self._is_saving, False
        if was_saving:
            self._failures = [*self._failures, failure] if failure else []
        if not self._failures:
            return
        message = (
            f"Step {self._last_step} could not be saved in {self._folder.checkpoints} ({self._failures[-1]})."
        )
        if must_succeed or len(self._failures) >= _MOST_FAILURES_IN_A_ROW:
            raise DstrainError(f"{message} Earlier checkpoints are whole: mend the cause, and run again.")
        if was_saving:
            log.warning(f"{message} Earlier checkpoints are whole, and training goes on.")

    def _save(self, step: int, state: TrainState, copy: bool) -> None:
        """Start to save `step`, unless that has been done."""
        if step == self._last_step:
            return
        self.wait()
        on_commit = partial(self._committed, time.monotonic())
        if self._is_main:  # no checkpoint may be ahead of the metrics on the disk
            atomic.sync(self._folder.metrics)
        folder, run = self._folder.checkpoint(step), self._record.model_dump(mode="json")
        self._writer.start(folder, step, *state, run, copy=copy, on_commit=on_commit)
        self._is_saving, self._last_step, self._last_save = True, step, time.monotonic()

    def _committed(self, started: float) -> None:
        """Prune old checkpoints and time the save. Runs on rank 0's writer thread, just after the commit."""
        retention.prune(self._folder, self._record)
        self._save_seconds = time.monotonic() - started

    def _store_scores(self, step: int, validated: RunRecord) -> None:
        """Add the scores to a checkpoint that was saved before its validation. Runs on the writer thread."""
        path = self._folder.checkpoint(step)
        if not path.exists():  # its save failed, which `wait` reports
            return
        try:
            manifest = read_manifest(path)
            manifest.run |= validated.model_dump(include={"valid_data", "valid_loss", "score", "score_basis"})
            # A resume may have named another metric. What the earlier settings kept is pinned by now.
            manifest.run["config"]["checkpoint"] = validated.config["checkpoint"]
            if validated.validates_like(RunRecord.model_validate(manifest.run)):
                manifest.write(path)
                retention.prune(self._folder, validated)
        except (Damage, OSError) as error:
            log.warning(f"The scores of step {step} could not be stored in {path} ({error}).")
