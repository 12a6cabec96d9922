"""Inference with a library of experts: the base model is loaded once, and adapters are swapped in."""

import copy
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, overload

import torch
import xxhash
from pydantic import PositiveInt

from dstrain.config.arguments import checked
from dstrain.config.base import Settings
from dstrain.config.experts import QUERIES
from dstrain.data.cache.key import file_digest
from dstrain.data.cache.store import cache_folder
from dstrain.data.example import Example
from dstrain.data.memory.prompts import Prompt, read_prompts
from dstrain.data.memory.tables import Rows
from dstrain.errors import UserError
from dstrain.evaluation.saved_answers import digest
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import Library
from dstrain.experts.retrieval import Router
from dstrain.experts.stored_model import PretrainedBase, StoredModel
from dstrain.inference.model import Model, check_adapter, load_folder, method_of
from dstrain.methods.base import Method, Request
from dstrain.methods.registry import method_class
from dstrain.models.adapters.swapping import AdapterSlot
from dstrain.models.hf.architecture import Architecture
from dstrain.models.hf.export_format import saved_heads
from dstrain.models.network import Network


class Routing(Settings):
    """The options that decide which of a library's experts answers a row."""

    route: Literal["task", "row"] = "task"
    """For a library: `task` retrieves one expert for each task by a vote, and `row` one for each row."""
    queries: PositiveInt = QUERIES
    """For a library: the most rows of a task that vote."""
    expert: str | None = None
    """For a library: the name of an expert that answers every row, without retrieval."""


class Experts:
    """A library of experts, loaded for inference. `dstrain.load` returns one for a library's folder.

    Weights load at first use. Adapters share one copy of the base model, and at most one full expert is in
    memory at a time.
    """

    def __init__(self, library: Library, device: torch.device, dtype: torch.dtype) -> None:
        self.library, self._device, self.dtype = library, device, dtype
        self.names = [expert.name for expert in library.experts()]
        """The names of the experts that the library had when it was loaded."""
        self._methods: dict[str, Method] = {}
        self._current: tuple[str, Model] | None = None

    @overload
    def generate(self, prompts: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[str | Example], **options: Any) -> list[str]: ...
    @overload
    def generate(self, prompts: Prompt | Rows, **options: Any) -> str | list[str]: ...
    def generate(self, prompts: Prompt | Rows, **options: Any) -> str | list[str]:
        """Retrieve an expert for each prompt, and generate its response.

        Args:
            prompts: One prompt or several, as for `Model.generate`. For retrieval, all prompts without
                a `task` count as one task, so by default plain texts all go to one expert.
            **options: The routing fields of `Inference` (`route`, `queries`, `expert`), and decoding settings
                as for `Model.generate`.

        Returns:
            One response for one prompt, and otherwise a list of responses in the prompts' order.

        Example:
            >>> experts = dstrain.load("runs/library")
            >>> sorted(experts.names)
            ['animals', 'colours', 'numbers']
            >>> answers = experts.generate(["Hund Katze", "rot blau"], route="row", max_new_tokens=8)
            >>> answer = experts.generate("eins zwei drei", expert="numbers")
        """
        examples, is_single = read_prompts(prompts)
        routing = Routing.parse(
            {key: options.pop(key) for key in Routing.model_fields.keys() & options.keys()}
        )
        chosen, texts = self.choose(examples, routing), [""] * len(examples)
        for name in dict.fromkeys(chosen):
            model, places = self.model(name), [place for place, own in enumerate(chosen) if own == name]
            request = Request([examples[place] for place in places], places, model.method.decoding(options))
            for place, generation in zip(places, model.answer(request), strict=True):
                texts[place] = generation.text
        return texts[0] if is_single else texts

    def choose(self, examples: Sequence[Example], routing: Routing) -> list[str]:
        """Return the name of the expert that is to answer each example."""
        if routing.expert is not None:
            return [self.library.expert(routing.expert).name] * len(examples)
        if routing.route == "row":
            return self.router.nearest(examples)
        routes = self.router.route_tasks(examples, routing.queries)
        return [routes[example.task].expert for example in examples]

    @cached_property
    def router(self) -> Router:
        """The retriever over the experts' keys. Its first use loads the embedder."""
        return Router(self.library, Embedder.of(self.library, device=str(self._device)), self.names)

    @checked
    def model(self, name: str) -> Model:
        """Load one expert by name.

        Args:
            name: One of `names`.

        Returns:
            The expert as a `Model`, which is valid only until another expert is loaded, because adapters
            share one network.
        """
        if not (self._current and self._current[0] == name):
            self._current = None  # so that two full experts are never in memory together
            self._current = name, self._load(self.library.folder(self.library.expert(name).name))
        return self._current[1]

    def _load(self, folder: Path) -> Model:
        expert = StoredModel.named(str(folder))
        has_other_rows = expert.info and (expert.info.kept_ids or "vocab_size" in expert.info.resized)
        if not expert.adapter or has_other_rows or saved_heads(folder) or _changes_network(expert):
            return load_folder(expert.name, self._device, self.dtype)
        network, slot = self._base
        expert.adapter.check_fit(network.model, expert.name)
        check_adapter(expert.adapter, self.dtype, expert.name)
        slot.put(expert.adapter)
        return Model(self._method(expert, folder, network.architecture), network)

    @cached_property
    def _base(self) -> tuple[Network, AdapterSlot]:
        base = self.library.manifest.base
        advice = f"If it has moved, change its name in {self.library.path / 'library.json'}."
        try:
            pretrained = PretrainedBase.named(base.name, base.revision)
        except UserError as error:
            raise UserError(f"The library needs its base model. {error} {advice}") from None
        if pretrained.base.fingerprint != base.fingerprint:
            raise UserError(
                f"{base.name} no longer has the weights that the experts were trained on. {advice}"
            )
        network = pretrained.meta_model.replica(self._device, self.dtype)
        return network, AdapterSlot(network.model)

    def _method(self, expert: StoredModel, folder: Path, base: Architecture) -> Method:
        """Return the expert's method, cached: most experts share one, and a tokenizer is slow to load."""
        settings = expert.info and expert.info.model_dump(include={"method", "max_length"})
        digest = xxhash.xxh3_128(ascii(settings).encode())
        tokenizer = sorted(folder.glob("tokenizer*"))
        for path in [*tokenizer, *sorted(folder.glob("*.jinja"))]:
            digest.update(path.read_bytes())
        if (key := digest.hexdigest()) not in self._methods:
            own = Architecture(
                expert.name, folder, copy.deepcopy(base.config), None if tokenizer else base.folder
            )
            own.generation.update(base.generation)
            self._methods[key] = method_of(own)
        return self._methods[key]


def expert_fingerprint(experts: Experts, name: str) -> str:
    """Hash all that an expert's answers depend on, without loading it."""
    files = sorted(path for path in experts.library.folder(name).rglob("*") if path.is_file())
    contents = [file_digest(path, cache_folder(None)) for path in files]
    return digest(experts.library.manifest.base.fingerprint, experts.dtype, contents)


def _changes_network(expert: StoredModel) -> bool:
    """Whether the expert's method overrides `prepare_network`, which must not touch the shared base."""
    if expert.info is None:
        return False
    return method_class(expert.info.method["name"]).prepare_network is not Method.prepare_network
