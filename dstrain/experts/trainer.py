"""One rank's part in `dstrain experts train`: each expert is an ordinary run, and all share one engine."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.schema import Config
from dstrain.distributed.ranks import Ranks
from dstrain.errors import UserError
from dstrain.experts.changes import record_changes, weight_changes
from dstrain.experts.earlier_runs import has_kept_checkpoints, start_over
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import Expert, ExpertExists
from dstrain.experts.outcome import LibraryOutcome
from dstrain.experts.specs import ExpertSpecs
from dstrain.runs.export import export_checkpoint
from dstrain.runs.lock import RunLocked
from dstrain.runs.retention import saved_records
from dstrain.scheduler.preemption import requeue, requeueing
from dstrain.storage import atomic
from dstrain.training.loading import load_train_module, reload_train_module
from dstrain.training.train_module import TrainModule
from dstrain.training.trainer import START_UP_MINUTES, Trainer

log = logging.getLogger(__name__)


def train_on_rank(
    ranks: Ranks,
    config: dict[str, Any],
    index: int | None = None,
    accept_changes: bool = False,
    stride: int | None = None,
) -> dict[str, Any]:
    """Train the config's missing experts as one rank, and return the `LibraryOutcome` as a dict.

    After the time-limit signal or a pre-emption, the Slurm job is requeued.

    Args:
        ranks: This process's view of the job's ranks.
        config: The config, as JSON values.
        index: Train only the expert at this position in `ExpertSpecs.names`, as a job array's task does.
        accept_changes: Make out-of-date experts again, and continue a run whose config or data has changed.
        stride: With `index`, also train every `stride`-th expert after that one.
    """
    with requeueing(ranks):
        settings = Config.parse(config)
        specs = ExpertSpecs(settings)
        names = specs.names
        if index is not None and index not in range(len(names)):
            raise UserError(
                f"--index is {index}, but the config's experts are numbered 0 to {len(names) - 1}."
            )
        own = names if index is None else names[index :: stride or len(names)]
        library_trainer = LibraryTrainer(specs, ranks)
        with ranks.watchdog.expecting_progress(settings.train.timeout_minutes + START_UP_MINUTES):
            outcome = library_trainer.fill(own, accept_changes)
    if outcome.signal:
        requeue(ranks)
    return asdict(outcome)


class LibraryTrainer:
    """Trains experts one after another, sharing the tokenised data, the embedder and the engine."""

    def __init__(self, specs: ExpertSpecs, ranks: Ranks) -> None:
        self.specs, self.library, self.ranks = specs, specs.library, ranks
        self.meta_model = specs.whole.meta_model()
        self.train_module: TrainModule | None = None
        self.embedder: Embedder | None = None
        """Loaded only on rank 0, and only if there is an expert to train."""

    def fill(self, names: Sequence[str], accept_changes: bool) -> LibraryOutcome:
        """Train the experts `names`, but for those that are finished or that another job is training."""
        outcome, ranks = LibraryOutcome(str(self.library.path)), self.ranks
        ranks.connect(self.specs.whole.config.train.timeout_minutes)
        pending = ranks.from_main(lambda: self._open(names, accept_changes))
        outcome.skipped = [name for name in names if name not in pending]
        for number, name in enumerate(pending, 1):
            if outcome.signal:
                outcome.unfinished.append(name)
                continue
            log.info(f"Expert {number} of {len(pending)}: {name!r}")
            ranks.watchdog.progress()
            try:
                run = ExpertTrainer(name, self, accept_changes).run(accept_changes)
            except ExpertExists:
                log.info("Another job has finished it in the meantime.")
                outcome.skipped.append(name)
            except RunLocked:
                log.info("Another job is training it.")
                outcome.unfinished.append(name)
            else:
                (outcome.trained if run.finished else outcome.unfinished).append(name)
                outcome.signal = run.signal
        if self.train_module:
            self.train_module.engine.close()
        return outcome

    def _open(self, names: Sequence[str], accept_changes: bool) -> list[str]:
        """Create the library or check it, and renew retrieval keys. Returns the names that need training."""
        specs, library = self.specs, self.library
        library.recover()
        pending, named = specs.pending(accept_changes, among=names), specs.settings.embedder
        if finished := len(names) - len(pending):
            log.info(f"The library already has {finished} of the {len(names)} experts.")
        if pending or named not in (None, library.manifest.embedder.name):
            self.embedder = Embedder.of(library, named)
            self.embedder.join(library, specs.base(), specs.whole.config.model.name)
        for name in list(filter(library.has, pending)):
            if not weight_changes(library, name, specs.spec(name)):
                log.info(f"The expert {name!r} keeps its weights, and gets new retrieval keys.")
                library.replace_keys(*self.with_keys(name))
                pending.remove(name)
        return pending

    def with_keys(self, name: str) -> tuple[Expert, np.ndarray]:
        """Return the description of the config's expert, and its retrieval keys. For rank 0."""
        assert self.embedder
        expert, texts = self.specs.described(name)
        return expert, self.embedder(texts)


class ExpertTrainer(Trainer):
    """The `Trainer` of one expert. It uses the `LibraryTrainer`'s engine, and exports into the library."""

    def __init__(self, name: str, library_trainer: LibraryTrainer, accept_changes: bool) -> None:
        spec = library_trainer.specs.spec(name)
        super().__init__(spec.config, library_trainer.ranks, spec, library_trainer.meta_model)
        self.name, self.library_trainer, self.library = name, library_trainer, library_trainer.library
        self._accept_changes, self._replaces = accept_changes, False

    @contextmanager
    def locked_folder(self) -> Iterator[None]:
        """Claim the run folder, and raise `ExpertExists` if another job has since finished the expert."""
        with super().locked_folder():
            if not self.ranks.from_main(self._claim):
                raise self.library.taken(self.name)
            yield

    def _claim(self) -> bool:
        """Return whether the expert is still to be made, and if so clear a run that cannot lead to it."""
        specs = self.library_trainer.specs
        if not specs.pending(self._accept_changes, among=[self.name], fetch=False):
            return False
        self._replaces = self.library.has(self.name)
        if self._replaces:
            log.info("Making it again:" + "".join(f"\n  {change}" for change in specs.changes(self.name)))
        if self._accept_changes and (records := saved_records(self.folder)):
            step = max(records)
            cannot_go_on = self._replaces or step >= self.record.steps
            if cannot_go_on and record_changes(records[step], self.record):
                start_over(self.folder)
        return True

    @contextmanager
    def loaded_module(self, checkpoint: Checkpoint | None) -> Iterator[TrainModule]:
        """Yield the shared `TrainModule`, which the first expert loads and each later one resets."""
        library_trainer = self.library_trainer
        if self.meta_model is not library_trainer.meta_model:  # it began with other layers than the rest get
            with super().loaded_module(checkpoint) as own:
                yield own
            return
        if library_trainer.train_module:
            reload_train_module(library_trainer.train_module, self.meta_model, checkpoint)
        else:
            library_trainer.train_module = load_train_module(
                self.spec, self.meta_model, self.ds_config, checkpoint, self.ranks
            )
        yield library_trainer.train_module

    def export(self, step: int) -> None:
        """Put the checkpoint of `step` into the library with its retrieval keys.

        The run's checkpoints are then deleted, unless `checkpoint.keep_every` or `keep_best` is set, or was
        when one of them was saved.
        """
        config, folder = self.config, self.folder
        expert, keys = self.library_trainer.with_keys(self.name)
        checkpoint = Checkpoint.open(folder.checkpoint(step))
        atomic.remove_partials(folder.path)
        try:
            with self.library.admitting(expert, keys, folder.path, replace=self._replaces) as target:
                export_checkpoint(folder, checkpoint, target, base=config.model)
        except ExpertExists:  # raised here, on rank 0 alone, it would break the ranks' lockstep
            log.warning(f"An expert {self.name!r} was added meanwhile, so this one stays in {folder.path}.")
            return
        if not (config.checkpoint.keep_every or config.checkpoint.keep_best or has_kept_checkpoints(folder)):
            atomic.discard(folder.checkpoints)  # three times the expert's size, for hundreds of experts
