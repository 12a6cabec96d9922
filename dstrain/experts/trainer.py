"""One rank's part in `dstrain experts train`: each expert is an ordinary run, and all share one engine."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from dstrain.checkpoint.shards import Checkpoint
from dstrain.config.schema import Config
from dstrain.distributed.ranks import Ranks
from dstrain.errors import UserError
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import Expert, ExpertExists
from dstrain.experts.outcome import LibraryOutcome
from dstrain.experts.retrieval import key_text, sample
from dstrain.experts.specs import ExpertSpecs
from dstrain.runs.export import export_checkpoint
from dstrain.runs.lock import RunLocked
from dstrain.scheduler.preemption import requeue, requeueing
from dstrain.storage import atomic
from dstrain.training.loading import load_train_module, reload_train_module
from dstrain.training.train_module import TrainModule
from dstrain.training.trainer import START_UP_MINUTES, Trainer

log = logging.getLogger(__name__)


def train_on_rank(
    ranks: Ranks, config: dict[str, Any], index: int | None = None, accept_changes: bool = False
) -> dict[str, Any]:
    """Train the config's missing experts as one rank, and return the `LibraryOutcome` as a dict.

    After the time-limit signal or a pre-emption, the Slurm job is requeued.

    Args:
        ranks: This process's view of the job's ranks.
        config: The config, as JSON values.
        index: Train only the expert at this position in `ExpertSpecs.names`, as a job array's task does.
        accept_changes: Continue an expert's run although its config or data has changed.
    """
    with requeueing(ranks):
        settings = Config.parse(config)
        specs = ExpertSpecs(settings)
        names = specs.names
        if index is not None and index not in range(len(names)):
            raise UserError(
                f"--index is {index}, but the config's experts are numbered 0 to {len(names) - 1}."
            )
        library_trainer = LibraryTrainer(specs, ranks)
        with ranks.watchdog.expecting_progress(settings.train.timeout_minutes + START_UP_MINUTES):
            outcome = library_trainer.fill(names if index is None else [names[index]], accept_changes)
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
        outcome.skipped = ranks.from_main(lambda: self._open(names))
        pending = [name for name in names if name not in outcome.skipped]
        for number, name in enumerate(pending, 1):
            if outcome.signal:
                outcome.unfinished.append(name)
                continue
            log.info(f"Expert {number} of {len(pending)}: {name!r}")
            ranks.watchdog.progress()
            try:
                run = ExpertTrainer(name, self).run(accept_changes)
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

    def _open(self, names: Sequence[str]) -> list[str]:
        """Create the library or check it. Returns the names that it already has."""
        base, model = self.specs.base(), self.specs.whole.config.model.name
        if self.library.exists():
            self.library.check_base(base.fingerprint, model)
        if finished := list(filter(self.library.has, names)):
            log.info(f"The library already has {len(finished)} of the {len(names)} experts.")
            self._mention_other_data(finished)
        if len(finished) < len(names):
            self.embedder = Embedder.of(self.library, self.specs.settings.embedder)
            self.embedder.join(self.library, base, model)
        return finished

    def _mention_other_data(self, finished: list[str]) -> None:
        def differs(name: str) -> bool:
            return self.library.expert(name).data not in (None, self.specs.spec(name).train.fingerprint)

        if stale := list(filter(differs, finished)):
            log.warning(
                f"{len(stale)} of them, such as {stale[0]!r}, learnt from other examples than this config "
                "gives. To train one anew, first take it out with `dstrain experts remove`."
            )


class ExpertTrainer(Trainer):
    """The `Trainer` of one expert. It uses the `LibraryTrainer`'s engine, and exports into the library."""

    def __init__(self, name: str, library_trainer: LibraryTrainer) -> None:
        spec = library_trainer.specs.spec(name)
        super().__init__(spec.config, library_trainer.ranks, spec, library_trainer.meta_model)
        self.name, self.library_trainer, self.library = name, library_trainer, library_trainer.library

    @contextmanager
    def locked_folder(self) -> Iterator[None]:
        """Claim the run folder, and raise `ExpertExists` if another job has since finished the expert."""
        with super().locked_folder():
            if self.ranks.from_main(lambda: self.library.has(self.name)):
                raise self.library.taken(self.name)
            yield

    @contextmanager
    def loaded_module(self, checkpoint: Checkpoint | None) -> Iterator[TrainModule]:
        """Yield the shared `TrainModule`, which the first expert loads and each later one resets."""
        library_trainer = self.library_trainer
        if library_trainer.train_module:
            reload_train_module(library_trainer.train_module, self.meta_model, checkpoint)
        else:
            library_trainer.train_module = load_train_module(
                self.spec, self.meta_model, self.ds_config, checkpoint, self.ranks
            )
        yield library_trainer.train_module

    def export(self, step: int) -> None:
        """Add the checkpoint of `step` to the library with its retrieval keys.

        The run's checkpoints are then deleted, unless `checkpoint.keep_every` or `keep_best` is set.
        """
        config, train, folder = self.config, self.spec.train, self.folder
        places = sample(len(train), self.library_trainer.specs.settings.keys, config.data.seed)
        assert self.library_trainer.embedder
        keys = self.library_trainer.embedder([key_text(train.example(place)) for place in places])
        kind = config.model.adapter.kind if config.model.adapter else "full"
        expert = Expert(
            name=self.name, kind=kind, keys=len(keys), examples=len(train), data=train.fingerprint
        )
        checkpoint = Checkpoint.open(folder.checkpoint(step))
        atomic.remove_partials(folder.path)
        try:
            with self.library.admitting(expert, keys, scratch=folder.path) as target:
                export_checkpoint(folder, checkpoint, target, base=config.model)
        except ExpertExists:  # raised here, on rank 0 alone, it would break the ranks' lockstep
            log.warning(f"An expert {self.name!r} was added meanwhile, so this one stays in {folder.path}.")
            return
        if not (config.checkpoint.keep_every or config.checkpoint.keep_best):
            atomic.discard(folder.checkpoints)  # three times the expert's size, for hundreds of experts
