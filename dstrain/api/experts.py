"""Add an expert to a library, and retrieve the expert that suits some rows."""

import logging
from pathlib import Path
from typing import Any

from dstrain.config.arguments import checked
from dstrain.config.experts import KEYS, QUERIES
from dstrain.data.example import Example
from dstrain.data.locate import Purpose
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.prompts import prompt_row
from dstrain.data.memory.sources import Data, source_of
from dstrain.data.reading import read_examples
from dstrain.errors import UserError
from dstrain.experts.embedder import Embedder
from dstrain.experts.library import Expert, library_at, open_library
from dstrain.experts.retrieval import Router, key_text, sample

log = logging.getLogger(__name__)


@checked
def add_expert(
    library: str | Path,
    model: str | Path,
    data: Data,
    *,
    name: str | None = None,
    keys: int = KEYS,
    base: str | None = None,
    embedder: str | None = None,
    replace: bool = False,
) -> Expert:
    """Copy a trained model or adapter into a library of experts. The library is created if it is missing.

    Args:
        library: The library's folder.
        model: A peft LoRA adapter, an exported folder, a run folder or a Hub name. It must have been tuned
            from the library's base model.
        data: Prompts of the expert's task, whose embeddings become its retrieval keys: a file, a glob, a
            folder, a Hub name, a `Source`, or rows or prompts in memory.
        name: The expert's name. By default the rows' `task`, which must then be the same in all of them.
        keys: The most prompts to sample as retrieval keys.
        base: For a new library, its base model. By default the one that `model` was tuned from.
        embedder: For a new library, the sentence-transformers model that embeds keys and queries. By default
            all-MiniLM-L6-v2.
        replace: Take the place of an expert of that name, such as a copy from before the run was retrained.

    Returns:
        The library's `Expert` record of the new expert.

    Example:
        >>> expert = dstrain.add_expert("runs/library", "my-lora-adapter", "test.jsonl", name="phrases")
        >>> expert.name, expert.kind, expert.keys
        ('phrases', 'lora', 4)
    """
    from dstrain.experts.stored_model import StoredModel, base_for_library  # `route` needs no PyTorch
    from dstrain.inference.model import refuse_untrusted_method
    from dstrain.runs.export import loadable_model

    place = library_at(library)
    place.check_place()
    if keys < 1:
        raise UserError(f"--keys is {keys}, but an expert needs at least 1.")
    examples = _prompts(data, "train")
    name = _checked_name(name, {example.task for example in examples})
    place.recover()
    if place.has(name) and not replace:
        raise place.taken(name)
    with loadable_model(model) as folder:
        stored = StoredModel.named(folder)
        pretrained = base_for_library(place, stored, base)
        stored.check_base(pretrained)
        if stored.base_fingerprint() is None:
            log.warning(f"{model} does not say which model it was tuned from. It has the shape of the base.")
        if stored.info:  # once it is in the library, it would count as the user's own
            refuse_untrusted_method(stored.info.method["name"], folder)
        embed = Embedder.of(place, embedder)
        vectors = embed([key_text(examples[row]) for row in sample(len(examples), keys)])
        embed.join(place, pretrained.base, str(model))
        expert = Expert(name=name, kind=stored.kind, keys=len(vectors))
        with place.admitting(expert, vectors, replace=replace) as target:
            stored.copy_to(target, pretrained.base)
    return expert


def _prompts(data: Data, purpose: Purpose) -> list[Example]:
    with RowFiles() as files:
        source = source_of(data, "data", files, prompt_row)
        return list(read_examples(source, need_response=False, purpose=purpose))


def _checked_name(name: str | None, tasks: set[str | None]) -> str:
    if name is None and len(tasks) == 1:
        [name] = tasks
    if not (name and name.strip()):
        raise UserError("The rows of --data do not name one task, so give the expert a --name.")
    if name != name.encode(errors="replace").decode():
        raise UserError(f"The name {name!a} is not valid Unicode text.")
    return name


@checked
def route(library: str | Path, data: Data, *, queries: int = QUERIES) -> dict[str, Any]:
    """Retrieve the expert for some rows: each sampled row votes for the expert that has its nearest key.

    Args:
        library: The library's folder.
        data: Rows with a prompt, which need no response: a file, a glob, a folder, a Hub name, a `Source`,
            or rows or prompts in memory.
        queries: The most rows that vote. They are sampled with a fixed seed.

    Returns:
        A dict with the winning `expert` and the `votes` for each expert, over all the rows. If the rows have
        several tasks, `tasks` holds the same two keys for each task.

    Example:
        >>> dstrain.route("runs/library", "animals.jsonl")
        {'expert': 'animals', 'votes': {'animals': 6}}
    """
    if queries < 1:
        raise UserError(f"--queries is {queries}, but a vote needs at least 1.")
    found = open_library(library)
    examples = _prompts(data, "test")
    router = Router(found, Embedder.of(found))
    result: dict[str, Any] = router.route(examples, queries)._asdict()
    if len({example.task for example in examples}) > 1:
        routes = router.route_tasks(examples, queries)
        result["tasks"] = {task or "": own._asdict() for task, own in routes.items()}
    return result
