"""Divide a config's data among the experts. It is read and tokenised once for all of them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import xxhash

from dstrain.config.experts import ExpertsConfig
from dstrain.config.schema import Config
from dstrain.data.corpus import Corpus, Portion
from dstrain.data.sampling import capped
from dstrain.errors import UserError, did_you_mean
from dstrain.experts.changes import stale_error, weight_changes
from dstrain.experts.library import BaseRecord, Expert, Library, library_at
from dstrain.experts.retrieval import key_text, sample
from dstrain.methods.base import Method
from dstrain.models.hf.hub import resolve_base_model
from dstrain.runs.base_model import base_files
from dstrain.training.best_metric import check_best_metric
from dstrain.training.schedule import Schedule
from dstrain.training.spec import RunSpec, build_run_spec, example_order
from dstrain.training.validation_rows import check_rows


class ExpertSpecs:
    """The `RunSpec` of each expert in a config, built from only the model's config and tokenizer.

    `whole` is the spec over all the data, and `names` lists the experts to train.
    """

    def __init__(self, config: Config) -> None:
        self.settings = config.experts or ExpertsConfig()
        self.library: Library = library_at(config.output)
        self.library.check_place()
        _check_model(config)
        self.whole = build_run_spec(_grouped(config, self.settings.group_by))
        _check_method(self.whole.method)
        self._train = _by_task(self.whole.train, self.settings.group_by)
        self._valid = _by_task(self.whole.valid, self.settings.group_by) if self.whole.valid else {}
        self.names = list(dict.fromkeys(self.settings.only)) or sorted(self._train)
        if unknown := [name for name in self.names if name not in self._train]:
            hint = did_you_mean(unknown[0], self._train)
            raise UserError(f"experts.only: the data has no rows for {unknown[0]!r}. {hint}")
        check_best_metric(self.whole)
        for name in filter(self._valid.__contains__, self.names):  # now, and not when the expert's turn comes
            check_rows(config, self.whole.method, Corpus(self._valid[name], weighted=False))

    def pending(
        self, accept_changes: bool, *, among: Sequence[str] | None = None, fetch: bool = True
    ) -> list[str]:
        """Return the names of the experts still to make: those that the library lacks or has out of date.

        Args:
            accept_changes: Without it, an expert that is out of date raises `UserError`.
            among: The names to consider. By default all of `names`.
            fetch: Also refuse another base model than the library's, which needs its weight files.
        """
        names = self.names if among is None else among
        if fetch and self.library.exists():
            self.library.check_base(self.base().fingerprint, self.whole.config.model.name)
        changes = {name: self.changes(name) for name in filter(self.library.has, names)}
        stale = {name: own for name, own in changes.items() if own}
        if stale and not accept_changes:
            raise stale_error(self.library, stale)
        return [name for name in names if name in stale or name not in changes]

    def changes(self, name: str) -> list[str]:
        """Describe how the library's expert differs from the config's. One that was added never does."""
        made = self.library.expert(name)
        if made.data is None:
            return []
        if changes := weight_changes(self.library, name, self.spec(name)):
            return changes
        wanted, _ = self.described(name)
        if made.keys != wanted.keys:
            return [f"experts.keys: {made.keys} -> {wanted.keys}"]
        return [] if made.key_texts in (None, wanted.key_texts) else ["the prompts of its retrieval keys"]

    def described(self, name: str) -> tuple[Expert, list[str]]:
        """Return the library's description of the config's expert, and the texts that its keys embed."""
        spec = self.spec(name)
        train, adapter = spec.train, spec.config.model.adapter
        places = sample(len(train), self.settings.keys, spec.config.data.seed)
        texts = [key_text(train.example(place)) for place in places]
        expert = Expert(
            name=name,
            kind=adapter.kind if adapter else "full",
            keys=len(texts),
            examples=len(train),
            data=train.fingerprint,
            key_texts=xxhash.xxh3_128_hexdigest(ascii(texts).encode()),
        )
        return expert, texts

    def base(self) -> BaseRecord:
        """Return the identity of the base model. This fetches its weight files, for their fingerprint."""
        model = self.whole.config.model
        files = base_files(model)
        assert files
        name, revision = resolve_base_model(model.name, model.revision)
        return BaseRecord(name=name, revision=revision, fingerprint=files.fingerprint)

    def spec(self, name: str) -> RunSpec:
        """Return the spec of one expert's run, which does not depend on what other experts there are."""
        own = {
            "output": str(self.library.run(name).path),
            "experts": self.settings.model_copy(update={"only": (name,)}),
        }
        config = self.whole.config.model_copy(update=own)
        train = Corpus(_within_cap(self._train[name], self.settings.max_examples, config.data.seed))
        valid = Corpus(self._valid[name], weighted=False) if name in self._valid else None
        order = example_order(train, config)
        schedule = Schedule.of(config.train, order.steps_per_epoch)
        return replace(self.whole, config=config, train=train, valid=valid, order=order, schedule=schedule)


def _check_model(config: Config) -> None:
    if config.model.init == "random":
        raise UserError("Experts share a stored base model, so model.init cannot be random.")
    if config.model.trim_vocab:
        raise UserError("Experts share one vocabulary, so model.trim_vocab must be false.")


def _check_method(method: Method) -> None:
    architecture = method.architecture
    if architecture.family == "masked" or architecture.diffusion or method.heads() or _has_state(method):
        raise UserError("Experts are trained with method.name=sft, on a causal or a seq2seq model.")


def _has_state(method: Method) -> bool:
    try:
        return bool(method.state())
    except (AttributeError, AssertionError):  # state that only `start` creates, as bilevel's
        return True


def _grouped(config: Config, column: str | None) -> Config:
    """Return a copy of the config in which `column` names each row's task."""
    if column is None:
        return config
    values = config.data.model_dump(mode="json")
    for which in ("train", "valid"):
        sources = [source.model_dump(exclude_defaults=True) for source in getattr(config.data, which)]
        values[which] = [each | {"columns": each.get("columns", {}) | {"task": column}} for each in sources]
    return config.model_copy(update={"data": config.data.parse(values, "data")})


def _by_task(corpus: Corpus, column: str | None) -> dict[str, list[Portion]]:
    groups = defaultdict(list)
    for portion in corpus.portions:
        if portion.column("is_text").any():
            raise UserError(
                f"{portion.source.path} holds plain text. Experts are retrieved by their prompts."
            )
        tasks = portion.column("task")
        order = np.argsort(tasks, kind="stable")
        numbers, starts = np.unique(tasks[order], return_index=True)
        for number, chosen in zip(numbers, np.split(portion.chosen[order], starts[1:]), strict=True):
            name = portion.entry.manifest.tasks[number]
            if not (name and name.strip()):
                raise UserError(
                    f"{portion.entry.example(chosen[0]).origin} has no `{column or 'task'}`, which names its "
                    "expert. Choose another column with experts.group_by, or name a whole file's task, as in "
                    "data.train={path: FILE, task: NAME}."
                )
            groups[name].append(replace(portion, chosen=chosen, counts={}))
    return dict(groups)


def _within_cap(portions: list[Portion], cap: int | None, seed: int) -> list[Portion]:
    sizes = list(map(len, portions))
    is_kept = np.zeros(sum(sizes), dtype=bool)
    is_kept[capped(is_kept, None, cap, seed)] = True
    return [
        replace(portion, chosen=portion.chosen[kept], counts={"left out by a cap": int((~kept).sum())})
        if not kept.all()
        else portion
        for portion, kept in zip(portions, np.split(is_kept, np.cumsum(sizes)[:-1]), strict=True)
    ]
