"""Drive a run on one rank: check the input, lock the run folder, resume or begin, train, and export.

When a stop signal or the time-limit signal arrives, `Loop.run` finishes its step and saves. Rank 0 commits
the checkpoint in `CheckpointWriter._write_and_commit`, and `Trainer.train` holds all ranks at a barrier until
it has. `train_on_rank` then requeues the Slurm job, unless its user stopped it.
"""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.loading import dump_config
from dstrain.config.schema import Config
from dstrain.distributed.console import redirected_output, show_messages
from dstrain.distributed.devices import choose_precision
from dstrain.distributed.memory import keeping_freed_memory
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.watchdog import Failure
from dstrain.errors import UserError
from dstrain.models.adapters.lora import adapted_layers
from dstrain.models.adapters.stop_token import warn_of_frozen_stop_tokens
from dstrain.models.meta_model import MetaModel
from dstrain.runs import retention
from dstrain.runs.base_model import base_files, base_meta_model
from dstrain.runs.export import export_checkpoint
from dstrain.runs.export_origin import is_export_of
from dstrain.runs.folder import RunFolder
from dstrain.runs.jsonl import last_record
from dstrain.runs.lock import RunLocked, run_lock
from dstrain.runs.loggers import external_loggers
from dstrain.runs.record import VALID_LOSS, RunRecord
from dstrain.runs.recovery import recover
from dstrain.runs.saver import Saver
from dstrain.scheduler.preemption import requeue, requeueing
from dstrain.storage import atomic
from dstrain.training.checks import CheckedRun, checked_run, resumed
from dstrain.training.loading import load_train_module
from dstrain.training.loop import Loop
from dstrain.training.outcome import Outcome
from dstrain.training.progress import showing_progress
from dstrain.training.reporter import MainReporter, Reporter
from dstrain.training.spec import RunSpec
from dstrain.training.train_module import TrainModule
from dstrain.training.validation import is_validation_due

log = logging.getLogger(__name__)

START_UP_MINUTES = 1.0
"""The minutes that the watchdog adds to `train.timeout_minutes` while the model loads or is exported."""


def train_on_rank(ranks: Ranks, config: dict[str, Any], accept_changes: bool) -> dict[str, Any]:
    """Train as one rank of `dstrain train`, and return the `Outcome` as a dict.

    If the time limit or a pre-emption stopped the run, the Slurm job is requeued here, after the checkpoint
    has been committed and the run folder's lock released.

    Args:
        config: The run's `Config`, as JSON values.
        accept_changes: Resume even if the settings, data or base model differ from the checkpoint's.
    """
    with requeueing(ranks):
        trainer = Trainer(Config.parse(config), ranks)  # tokenising may take hours, so it has no limit
        with ranks.watchdog.expecting_progress(trainer.config.train.timeout_minutes + START_UP_MINUTES):
            outcome = trainer.run(accept_changes)
    if outcome.signal:
        requeue(ranks)
    return asdict(outcome)


class Trainer:
    """One rank's driver for a run, from the start or resume until the run ends or is stopped.

    The constructor checks the input, before any weight is read or anything is written to the run folder. A
    subclass may override `locked_folder`, `loaded_module` and `export`, as the trainer of experts does.

    Args:
        spec: A `RunSpec` already built from `config`. By default one is built, which tokenises the data.
        meta_model: A `MetaModel` to share with other runs. By default one is built from the base model.
    """

    def __init__(
        self, config: Config, ranks: Ranks, spec: RunSpec | None = None, meta_model: MetaModel | None = None
    ) -> None:
        self.ranks, self.folder = ranks, RunFolder(Path(config.output))
        self._has_changed = False
        precision = choose_precision(config.train.precision, ranks.device)
        run = checked_run(config, precision, spec, meta_model)
        self.config, self.spec, self.record = run.spec.config, run.spec, run.record
        self.ds_config, self.meta_model = run.ds_config, run.meta_model

    def run(self, accept_changes: bool) -> Outcome:
        """Resume from the latest intact checkpoint or begin, train, and export if the last step is reached.

        A signal or `train.stop_after` ends training early, with a checkpoint and no export.
        """
        steps = self.spec.schedule.steps
        last = min(steps, self.config.train.stop_after or steps)
        self.ranks.connect(self.config.train.timeout_minutes)
        with self.locked_folder():
            checkpoint = recover(self.folder, self.ranks)
            step, stopped_by = checkpoint.manifest.step if checkpoint else 0, None
            if checkpoint:
                self.check_resume(checkpoint, accept_changes)
            if step < last or (step == steps and self.ranks.from_main(lambda: self.ended_early(checkpoint))):
                self.ranks.from_main(lambda: self.prepare_folder(step))
                step, stopped_by = self.train(checkpoint, step, last)
            elif step >= steps:
                log.info(f"This run has already finished, at step {step}. Raise train.steps to continue it.")
            if step < steps:
                log.info(_stopped_message(step, steps, stopped_by))
                return Outcome(self.config.output, step, steps, signal=stopped_by)
            if self.ranks.is_main:
                self.export(step)
                self.name_the_best(step)
            self.ranks.barrier()
        return Outcome(self.config.output, step, steps, model=str(self.folder.model))

    @contextmanager
    def locked_folder(self) -> Iterator[None]:
        """Create the run folder and hold its lock, on rank 0, and check that every rank sees the folder.

        Raises `RunLocked` on all ranks if another job holds the lock. If another job takes the lock over
        during the block, the watchdog ends this job.
        """
        ranks, folder = self.ranks, self.folder
        marker = folder.locks / f"seen-{ranks.launch_id}"

        def on_loss(message: str) -> None:
            ranks.watchdog.fail(Failure(message))

        with ExitStack() as stack:

            def claim() -> RunLocked | None:
                folder.create()
                try:
                    stack.enter_context(run_lock(folder.locks, ranks.launch_id, on_loss))
                except RunLocked as refusal:
                    return refusal  # for all ranks to raise, since a caller may go on to another run
                marker.touch()
                stack.callback(marker.unlink, missing_ok=True)
                return None

            if refusal := ranks.from_main(claim):
                raise refusal
            ranks.watchdog.report_folder = folder.logs
            if not atomic.wait_for_path(marker):
                raise UserError(
                    f"Rank {ranks.rank} does not see the folder {folder.path} that rank 0 sees. "
                    "Put `output` on a file system that all nodes share."
                )
            yield

    def check_resume(self, checkpoint: Checkpoint, accept_changes: bool) -> None:
        """Refuse to resume a run that has changed since `checkpoint`, unless `accept_changes` is set."""
        saved = RunRecord.model_validate(checkpoint.manifest.run)
        run = CheckedRun(self.spec, self.ds_config, self.meta_model, self.record)
        run, changes = resumed(run, saved, accept_changes)
        self.config, self.spec, self.record = run.spec.config, run.spec, run.record
        if changes:
            self._has_changed = True
            log.warning("Continuing with changes:" + "".join(f"\n  {change}" for change in changes))
        if self.record.steps > saved.steps:
            log.info(
                f"The run grows from {saved.steps} to {self.record.steps} steps, on the longer schedule."
            )

    def ended_early(self, last: Checkpoint | None) -> bool:
        """Whether a run that has saved its last step was stopped in that step's validation. For rank 0."""
        assert last
        return self.owes_validation(last) and not is_export_of(self.folder, last.manifest)

    def owes_validation(self, checkpoint: Checkpoint | None) -> bool:
        """Whether the step that the run goes on from is still to be validated. For rank 0."""
        if checkpoint is None:
            return is_validation_due(self.spec, 0)
        step, saved = checkpoint.manifest.step, RunRecord.model_validate(checkpoint.manifest.run)
        if not is_validation_due(self.spec, step):
            return False
        if self.record.best_metric != VALID_LOSS and saved.score is None:  # unless that would replace a loss
            return saved.valid_loss is None or self.record.validates_like(saved)
        is_owed = bool(self.spec.valid) or last_record(self.folder.samples).get("step") != step
        return saved.valid_loss is None and saved.score is None and is_owed

    def prepare_folder(self, step: int) -> None:
        """Drop what was logged after `step`, and write the config and the architecture. For rank 0 only."""
        self.folder.rewind(step)
        retention.pin_if_no_longer_asked_for(self.folder, self.record)
        atomic.write_text(self.folder.config, dump_config(self.spec.resolved_config))
        if step == 0 or self._has_changed or not self.folder.architecture.exists():
            with atomic.writing(self.folder.architecture) as partial:
                self.spec.method.architecture.save(partial)

    def train(self, checkpoint: Checkpoint | None, done: int, last: int) -> tuple[int, signal.Signals | None]:
        """Load the model, and train steps `done + 1` to `last`, or until a signal.

        Returns:
            The step reached, whose checkpoint is committed by then, and the signal that arrived, if any.
        """
        config, ranks, steps = self.config, self.ranks, self.spec.schedule.steps
        log.info(f"Data: {self.spec.train.summary}")
        if self.spec.valid:
            log.info(f"Validation data: {self.spec.valid.summary}")
        log.info(
            f"{f'Continuing from step {done} of' if done else 'Training for'} {steps} steps: {ranks.size} x "
            f"{ranks.device.type}, {self.record.precision}. DeepSpeed's messages go to {self.folder.logs}."
        )
        owes_validation = ranks.from_main(lambda: self.owes_validation(checkpoint))
        best = ranks.from_main(lambda: retention.best_cost(self.folder, self.record))
        self.prepare_adapter(checkpoint)
        with self.reporting(done) as reporter, self.loaded_module(checkpoint) as train_module:
            saver = Saver(config.checkpoint, self.folder, self.record, ranks, train_module.state, done, best)
            loop = Loop(self.spec, self.spec.step_source, train_module, saver, reporter)
            with (
                ranks.signals.deferred(),
                ranks.watchdog.expecting_progress(config.train.timeout_minutes),
                keeping_freed_memory(ranks.device.type),
            ):
                result = loop.run(done + 1, last, owes_validation=owes_validation)
                ranks.barrier()  # no rank may leave before rank 0 has committed the checkpoint
            return result

    def prepare_adapter(self, checkpoint: Checkpoint | None) -> None:
        """Warn if a new adapter cannot learn to stop. A resumed one keeps the layers that it began with."""
        config, (network, weights) = self.config, (self.meta_model.network, self.meta_model.weights)
        if not config.model.adapter:
            return
        if not checkpoint:
            self.ranks.from_main(
                lambda: warn_of_frozen_stop_tokens(network, weights, self.spec.method.stop_ids)
            )
        elif adapted_layers(trained := checkpoint.manifest.shapes) != adapted_layers(weights.shapes):
            began_with = RunRecord.model_validate(checkpoint.manifest.run).config["model"]["adapter"] or {}
            if began_with.get("targets") == list(config.model.adapter.targets):
                self.meta_model = base_meta_model(config, self.spec.method, base_files(config.model), trained)

    @contextmanager
    def loaded_module(self, checkpoint: Checkpoint | None) -> Iterator[TrainModule]:
        """Load and yield the `TrainModule`, and close its engine once the block has succeeded."""
        train_module = load_train_module(self.spec, self.meta_model, self.ds_config, checkpoint, self.ranks)
        yield train_module
        train_module.engine.close()

    @contextmanager
    def reporting(self, done: int) -> Iterator[Reporter]:
        """Send this rank's standard output and error to its log file, and yield the rank's `Reporter`."""
        with redirected_output(self.folder.logs / f"rank-{self.ranks.rank}.log") as terminal:
            if not self.ranks.is_main:
                show_messages(logging.WARNING)
                yield Reporter()
                show_messages(logging.CRITICAL)
                return
            steps, seconds = self.spec.schedule.steps, self.config.logging.every_seconds
            with (
                showing_progress(terminal, done, steps, seconds) as progress,
                external_loggers(self.spec.resolved_config, self.folder, done) as loggers,
            ):
                reporter = MainReporter(self.folder, progress, loggers)
                reporter.start(done, self.ranks)
                yield reporter

    def export(self, step: int) -> None:
        """Export the checkpoint of `step` to the run's `model` folder, unless done already. For rank 0."""
        checkpoint = Checkpoint.open(self.folder.checkpoint(step))
        atomic.remove_partials(self.folder.path)
        if not is_export_of(self.folder, checkpoint.manifest):
            log.info("Exporting the model.")
            export_checkpoint(self.folder, checkpoint, self.folder.model, base=self.config.model)

    def name_the_best(self, last: int) -> None:
        """Say which checkpoint is the best, if one was asked for and the export has another. For rank 0."""
        best = retention.best_step(self.folder) if self.config.checkpoint.keep_best else None
        if best not in (None, last):
            log.info(f"The best checkpoint is step {best}: `dstrain export --step best` exports it.")


def _stopped_message(step: int, steps: int, stopped_by: signal.Signals | None) -> str:
    """Return the message for a run that was saved before its last step."""
    if stopped_by:
        return f"Saved step {step} of {steps} on {stopped_by.name}. The same command continues the run."
    return f"Saved step {step} of {steps}. Raise or unset train.stop_after to continue the run."
