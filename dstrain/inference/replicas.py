"""Data-parallel inference: each rank holds an unsharded replica of the model, and answers some rows."""

import logging
import pkgutil
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, PositiveInt
from rich.console import Console
from rich.progress import track

from dstrain.data.example import Example
from dstrain.data.memory.files import without_temporary_folders
from dstrain.distributed.identity import launched_identity
from dstrain.distributed.launch import run_job
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.worker import Job
from dstrain.errors import UserError
from dstrain.evaluation.answers import Answer
from dstrain.evaluation.asking import ask
from dstrain.evaluation.saved_answers import SavedAnswers, digest
from dstrain.experts.library import library_at
from dstrain.inference.experts import Experts, Routing, expert_fingerprint
from dstrain.inference.model import Check, Model, load_folder, model_fingerprint, placement
from dstrain.inference.run_loading import RunLoader
from dstrain.methods.base import Request
from dstrain.runs.checkpoint_choice import Choice, as_choice, run_of
from dstrain.runs.export_origin import warn_if_out_of_date
from dstrain.runs.folder import RunFolder
from dstrain.scheduler.preemption import requeueing

log = logging.getLogger(__name__)

Loaded = Model | Experts

ROWS_AT_ONCE = 256
"""The rows that a rank answers between two saves of its answers."""


def load_model(
    model: str | Path,
    device: torch.device,
    dtype: torch.dtype,
    check: Check | None = None,
    ranks: Ranks | None = None,
    checkpoint: Choice = None,
) -> Loaded:
    """Load a library, a run's weights, an exported folder or a Hub model. All `ranks` must call it."""
    if checkpoint is not None:
        return RunLoader(run_of(model), device, dtype, check, ranks, checkpoint).load()
    if (library := library_at(model)).exists():
        return Experts(library, device, dtype)
    if (folder := RunFolder(Path(model).expanduser())).is_run():
        return RunLoader(folder, device, dtype, check, ranks).load()
    warn_if_out_of_date(folder.path)
    return load_folder(str(model), device, dtype, check)


class Inference(Routing):
    """The options of `dstrain.generate` and `dstrain.evaluate` that say how to run the model."""

    checkpoint: Annotated[Choice, BeforeValidator(as_choice)] = None
    """For a run folder: a step, `best`, or for `evaluate` also `all`. By default the latest checkpoint."""
    decoding: dict[str, Any] = {}  # noqa: RUF012
    """Decoding settings that replace the model's own, such as `{"steps": 4}`. See `Model.generate`."""
    precision: str = "auto"
    """`bf16`, `fp32` or `auto`, as for `dstrain.load`. A model that is already loaded keeps its own."""
    batch_tokens: PositiveInt = 4096
    """The most tokens in one forward pass, which bounds memory."""
    keep_steps: bool = False
    """For masked models: also return the text after each denoising step, as `steps`."""
    draws: PositiveInt = 128
    """The number of noised copies of each response from which its ELBO is estimated."""


@dataclass(frozen=True)
class Replicas:
    """This rank's replica of a model. Every rank must call the same methods, with the same arguments."""

    model: str | Loaded
    """A loaded model, or the name of one to load at first use."""
    inference: Inference
    ranks: Ranks | None = None
    """The job's ranks, or None if this process works alone."""
    check: Check | None = None
    """Refuses a model before its weights load. By default, one that cannot take the decoding options."""
    saved: SavedAnswers | None = None
    """Where answers are kept until the work is done, if anywhere."""

    @contextmanager
    def resuming(self, output: Path | None, command: Any, rows: float) -> Iterator["Replicas"]:
        """Yield replicas that keep their answers until the block succeeds, and go on from earlier ones.

        Args:
            output: The file that the block writes, if any.
            command: What tells this work from other work on the same model.
            rows: The number of answers to come. A single batch has nothing to resume from.
        """
        if output:
            saved = SavedAnswers.beside(output)
        else:
            name = Path(self.model).resolve() if isinstance(self.model, str) else None
            saved = SavedAnswers.in_cache(name, self.inference, without_temporary_folders(command))
        yield replace(self, saved=saved if rows > ROWS_AT_ONCE else None)
        if self.is_main:
            saved.clear()

    @property
    def is_main(self) -> bool:
        return self.ranks is None or self.ranks.is_main

    @cached_property
    def loaded(self) -> Loaded:
        inference = self.inference
        if isinstance(self.model, Loaded):
            if inference.checkpoint is not None:
                run_of(self.model)  # refuses it
            return self.model
        device = self.ranks.device if self.ranks else None
        check = self.check or (lambda method: method.decoding(inference.decoding))
        place = placement(device, inference.precision)
        return load_model(self.model, *place, check, self.ranks, inference.checkpoint)

    def expert_names(self) -> list[str]:
        """Return the library's experts as rank 0 found them, since a job may be adding more meanwhile."""
        if not isinstance(self.loaded, Experts):
            raise UserError("--all-experts is for a library of experts, and this model is not one.")
        names = self.loaded.names
        return self.ranks.from_main(lambda: names) if self.ranks else names

    def choose_experts(self, examples: Sequence[Example]) -> Sequence[str | None]:
        """Return the expert that is to answer each example, or None for each if the model is no library."""
        if not isinstance(library := self.loaded, Experts):
            if given := self.inference.model_dump(include=set(Routing.model_fields), exclude_defaults=True):
                raise UserError(f"--{min(given)} is for a library of experts, and this model is not one.")
            return [None] * len(examples)
        chosen = library.choose(examples, self.inference) if self.is_main else []
        if self.ranks:  # rank 0 decides, since devices may round differently
            self.ranks.connect()
            chosen = self.ranks.from_main(lambda: chosen)
        for name, count in Counter(chosen).most_common():
            log.info(f"The expert {name!r} answers {count:,} row{'s' * (count != 1)}.")
        return chosen

    def answer(
        self, examples: Sequence[Example], fields: Collection[str], experts: Sequence[str | None] = ()
    ) -> list[Answer]:
        """Answer this rank's share of the examples, and all-gather the answers in the examples' order.

        Every rank passes all the examples. `fields` names the fields of `Answer` to fill, and `experts` has
        the expert for each example, by default from `choose_experts`.
        """
        experts = experts or self.choose_experts(examples)
        if self.ranks is None:
            return self._answer_share(examples, experts, range(len(examples)), fields)
        rank, size = self.ranks.rank, self.ranks.size
        self.ranks.connect()
        own = self._answer_share(examples, experts, range(rank, len(examples), size), fields)
        self.ranks.barrier()  # unlike the collective, it waits for a slow rank without a timeout
        shares = self.ranks.gather(own)
        return [shares[index % size][index // size] for index in range(len(examples))]

    def _answer_share(
        self,
        examples: Sequence[Example],
        experts: Sequence[str | None],
        share: range,
        fields: Collection[str],
    ) -> list[Answer]:
        console = Console(stderr=True)
        quiet = not (self.is_main and console.is_interactive)
        groups = defaultdict(list)
        for key in share:
            groups[experts[key]].append(key)
        names = self._saved_names(examples, groups, fields) if self.saved else {}
        found = {key: self.saved.get(name) for key, name in names.items()} if self.saved else {}
        answers = {key: answer for key, answer in found.items() if answer}
        if answers:
            log.info(f"Continuing: {len(answers) / len(share):.0%} of the rows have their answers already.")
        # The batches are those of an unbroken job, since a row's batch affects its rounding.
        batches = [
            (expert, missing)
            for expert, keys in groups.items()
            for start in range(0, len(keys), ROWS_AT_ONCE)
            if (missing := [key for key in keys[start : start + ROWS_AT_ONCE] if key not in answers])
        ]
        for expert, keys in track(batches, "answering", console=console, transient=True, disable=quiet):
            given = self._ask(expert, [examples[key] for key in keys], keys, fields)
            answers.update(zip(keys, given, strict=True))
            if self.saved:
                self.saved.add({names[key]: answers[key] for key in keys})
        return [answers[key] for key in share]

    def _saved_names(
        self, examples: Sequence[Example], groups: Mapping[str | None, list[int]], fields: Collection[str]
    ) -> dict[int, str]:
        """Name each row's answer by a hash of all that it depends on."""
        names: dict[int, str] = {}
        loaded = self.loaded
        elsewhere = {"batch_tokens", "checkpoint", "precision", *Routing.model_fields}
        options = self.inference.model_dump(exclude=elsewhere)
        for expert, keys in groups.items():
            model = (
                expert_fingerprint(loaded, str(expert))
                if isinstance(loaded, Experts)
                else model_fingerprint(loaded)
            )
            asking = digest(model, expert, options, sorted(fields))
            names |= {key: digest(asking, key, replace(examples[key], origin="")) for key in keys}
        return names

    def _ask(
        self, expert: str | None, rows: list[Example], keys: list[int], fields: Collection[str]
    ) -> list[Answer]:
        model = self.loaded.model(str(expert)) if isinstance(self.loaded, Experts) else self.loaded
        if self.check:  # a model that came loaded, or an expert, has not been through it
            self.check(model.method)
        inference, decoding = self.inference, model.method.decoding(self.inference.decoding)
        request = Request(
            rows, keys, decoding, inference.batch_tokens, inference.keep_steps, draws=inference.draws
        )
        answers = ask(model.method, model.network, request, fields)
        for answer in answers:
            answer.expert = expert
        return answers


def run_on_replicas(
    work: Callable[..., Any],
    arguments: dict[str, Any],
    model: object,
    inference: Inference,
    ranks: int | None,
) -> Any:
    """Call `work(replicas, **arguments)` on every rank, or in this process if there is only one rank.

    The arguments and the result must be JSON values, since they may pass between processes.
    """
    if isinstance(model, Loaded):
        if ranks not in (None, 1):
            raise UserError("A loaded model lives in one process. For several ranks, give its folder.")
        return work(Replicas(model, inference), **arguments)
    if not (launched_identity() or starts_ranks(ranks)):
        return work(Replicas(str(model), inference), **arguments)
    job = {"work": f"{work.__module__}:{work.__name__}", "arguments": arguments}
    job |= {"model": str(model), "inference": inference.model_dump(mode="json")}
    return run_job(Job(f"{__name__}:on_rank", job), ranks)


def starts_ranks(ranks: int | None) -> bool:
    """Return whether `run_on_replicas` would start processes to load a model."""
    is_alone = ranks == 1 or (ranks is None and torch.cuda.device_count() <= 1)
    return not (is_alone or launched_identity())


def on_rank(ranks: Ranks, work: str, arguments: dict[str, Any], model: str, inference: dict[str, Any]) -> Any:
    """Call the function named `work` with this rank's `Replicas`, for `run_on_replicas`."""
    with requeueing(ranks):
        return pkgutil.resolve_name(work)(Replicas(model, Inference.parse(inference), ranks), **arguments)
