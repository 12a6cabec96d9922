"""One start of a run, on one rank: check, claim the folder, continue or begin, train, export."""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from dstrain.cluster.memory import keeping_freed_memory
from dstrain.cluster.output import diverted_to, show_messages
from dstrain.cluster.ranks import Ranks
from dstrain.cluster.watchdog import Failure
from dstrain.config.loading import dump_config
from dstrain.config.schema import Config
from dstrain.engine.ds_config import ds_config_for, read_ds_config
from dstrain.engine.manifest import read_manifest
from dstrain.engine.shards import Checkpoint
from dstrain.errors import UserError
from dstrain.models.building import Blueprint
from dstrain.models.export_format import read_description
from dstrain.storage import atomic
from dstrain.training.assembly import assemble
from dstrain.training.exporting import export_checkpoint
from dstrain.training.learner import Learner
from dstrain.training.lock import InUse, holding
from dstrain.training.loggers import logging_elsewhere
from dstrain.training.loop import Loop
from dstrain.training.outcome import Outcome
from dstrain.training.progress import showing_progress
from dstrain.training.record import RunRecord, refuse_changes, resolved_config
from dstrain.training.recovery import recover
from dstrain.training.reporter import MainReporter, Reporter
from dstrain.training.run_folder import RunFolder
from dstrain.training.saver import Saver
from dstrain.training.setup import Course, base_blueprint, base_files, choose_precision, plan_course

log = logging.getLogger(__name__)


class Attempt:
    def __init__(
        self, config: Config, ranks: Ranks, course: Course | None = None, blueprint: Blueprint | None = None
    ) -> None:
        """Everything that bad input can break happens here, before a weight is read or a file written."""
        self.config, self.ranks = config, ranks
        self.folder = RunFolder(Path(config.output))
        precision = choose_precision(config.train.precision, ranks.device)
        read_ds_config(config.deepspeed, config.train, precision)  # refused before the data is tokenised
        self.course = course or plan_course(config)
        width = self.course.method.architecture.config.hidden_size
        self.ds_config = ds_config_for(config.deepspeed, config.train, precision, width)
        files = base_files(config.model)
        self.blueprint = blueprint or base_blueprint(config, self.course.method, files)
        trained = {name for name, weight in self.blueprint.network.weights().items() if weight.requires_grad}
        needs_base = config.model.trim_vocab or trained != set(self.blueprint.weights.shapes)
        self.record = RunRecord.of(self.course, precision, files.fingerprint if files else None, needs_base)

    def run(self, accept_changes: bool) -> Outcome:
        steps = self.course.schedule.steps
        last = min(steps, self.config.train.stop_after or steps)
        self.ranks.connect(self.config.train.timeout_minutes)
        with self.claimed_folder():
            checkpoint = recover(self.folder, self.ranks)
            step, stopped_by = checkpoint.manifest.step if checkpoint else 0, None
            if checkpoint:
                self.compare_with(checkpoint, accept_changes)
            if step < last:
                self.ranks.from_main(lambda: self.prepare_folder(step))
                step, stopped_by = self.train(checkpoint, step, last)
            elif step >= steps:
                log.info(f"This run has already finished, at step {step}. Raise train.steps to continue it.")
            if step < steps:
                log.info(_farewell(step, steps, stopped_by))
                return Outcome(self.config.output, step, steps, signal=stopped_by)
            if self.ranks.is_main:
                self.export(step)
            self.ranks.barrier()
        return Outcome(self.config.output, step, steps, model=str(self.folder.model))

    @contextmanager
    def claimed_folder(self) -> Iterator[None]:
        ranks, folder = self.ranks, self.folder
        witness = folder.locks / f"seen-{ranks.launch_id}"
        with ExitStack() as stack:

            def claim() -> InUse | None:
                folder.create()
                try:
                    stack.enter_context(holding(folder.locks, ranks.launch_id, give_way))
                except InUse as refusal:
                    return refusal  # for all ranks to raise, since a caller may go on to another run
                witness.touch()
                stack.callback(witness.unlink, missing_ok=True)
                return None

            def give_way(message: str) -> None:
                ranks.watchdog.fail(Failure(message, 1))

            if refusal := ranks.from_main(claim):
                raise refusal
            ranks.watchdog.report_folder = folder.logs
            if not atomic.appears(witness):
                raise UserError(
                    f"Rank {ranks.rank} does not see the folder {folder.path} that rank 0 sees. "
                    "Put `output` on a file system that all nodes share."
                )
            yield

    def compare_with(self, checkpoint: Checkpoint, accept_changes: bool) -> None:
        saved = RunRecord.model_validate(checkpoint.manifest.run)
        self.record.best_valid_loss = saved.best_valid_loss if self.record.validates_like(saved) else None
        if changes := self.record.changes_since(saved):
            if not accept_changes:
                raise refuse_changes(changes, self.config.output)
            log.warning("Continuing with changes:" + "".join(f"\n  {change}" for change in changes))
        if self.record.steps > saved.steps:
            log.info(
                f"The run grows from {saved.steps} to {self.record.steps} steps, on the longer schedule."
            )

    def prepare_folder(self, step: int) -> None:
        self.folder.rewind(step)
        atomic.write_text(self.folder.config, dump_config(resolved_config(self.course)))
        if step == 0 or not self.folder.architecture.exists():
            with atomic.writing(self.folder.architecture) as partial:
                self.course.method.architecture.save(partial)

    def train(self, checkpoint: Checkpoint | None, done: int, last: int) -> tuple[int, signal.Signals | None]:
        config, ranks, steps = self.config, self.ranks, self.course.schedule.steps
        log.info(f"Data: {self.course.train.summary}")
        if self.course.valid:
            log.info(f"Validation data: {self.course.valid.summary}")
        log.info(
            f"{f'Continuing from step {done} of' if done else 'Training for'} {steps} steps: {ranks.size} x "
            f"{ranks.device.type}, {self.record.precision}. DeepSpeed's messages go to {self.folder.logs}."
        )
        with self.reporting(done) as reporter, self.learning(checkpoint) as learner:
            saver = Saver(config.checkpoint, self.folder, self.record, learner, reporter)
            with (
                ranks.signals.deferred(),
                ranks.watchdog.expecting_progress(config.train.timeout_minutes),
                keeping_freed_memory(ranks.device.type),
            ):
                ending = Loop(self.course, learner, saver, reporter).run(done + 1, last)
                ranks.barrier()  # no rank may leave before rank 0 has committed the checkpoint
            return ending

    @contextmanager
    def learning(self, checkpoint: Checkpoint | None) -> Iterator[Learner]:
        learner = assemble(self.course, self.blueprint, self.ds_config, checkpoint, self.ranks)
        yield learner
        learner.engine.close()

    @contextmanager
    def reporting(self, done: int) -> Iterator[Reporter]:
        with diverted_to(self.folder.logs / f"rank-{self.ranks.rank}.log") as terminal:
            if not self.ranks.is_main:
                show_messages(logging.WARNING)
                yield Reporter()
                show_messages(logging.CRITICAL)
                return
            steps, seconds = self.course.schedule.steps, self.config.logging.every_seconds
            with (
                showing_progress(terminal, done, steps, seconds) as progress,
                logging_elsewhere(resolved_config(self.course), self.folder, done) as loggers,
            ):
                reporter = MainReporter(self.folder, progress, loggers)
                reporter.start(done, self.ranks)
                yield reporter

    def export(self, step: int) -> None:
        exported = read_description(self.folder.model)
        if exported is None or exported.step != step:
            log.info("Exporting the model.")
            path = self.folder.checkpoint(step)
            atomic.remove_partials(self.folder.path)
            checkpoint = Checkpoint(path, read_manifest(path))
            export_checkpoint(self.folder, checkpoint, self.folder.model, base=self.config.model)


def _farewell(step: int, steps: int, stopped_by: signal.Signals | None) -> str:
    if stopped_by:
        return f"Saved step {step} of {steps} on {stopped_by.name}. The same command continues the run."
    return f"Saved step {step} of {steps}. Raise or unset train.stop_after to continue the run."
