"""Merge experts, with given weights or with weights searched on validation data."""

import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from dstrain.config.arguments import checked
from dstrain.config.experts import TRIALS
from dstrain.config.schema import anchor
from dstrain.data.example import Example
from dstrain.data.memory.files import RowFiles
from dstrain.data.memory.sources import Data, source_of
from dstrain.errors import UserError, explaining_os_error
from dstrain.evaluation.answers import required_fields
from dstrain.evaluation.settings import EvaluationSettings
from dstrain.experts.library import library_at, open_library
from dstrain.experts.merging import Merger, default_weights, merge_settings
from dstrain.experts.sums import base_share
from dstrain.inference.merge_search import search_weights
from dstrain.inference.model import refuse_untrusted_method
from dstrain.inference.replicas import Inference
from dstrain.runs.export import loadable_model
from dstrain.storage import atomic
from dstrain.storage.atomic import require_new_folder
from dstrain.storage.tensors import check_dtype

log = logging.getLogger(__name__)


@checked
def merge(
    models: Sequence[str | Path],
    output: str | Path,
    *,
    weights: Sequence[float] | None = None,
    algorithm: str = "linear",
    density: float | None = None,
    seed: int = 0,
    base: str | None = None,
    library: str | Path | None = None,
    dtype: str | None = None,
    search: Data | None = None,
    metric: str = "loss",
    trials: int = TRIALS,
    limit: int | None = None,
    **inference: Any,
) -> dict[str, Any]:
    """Merge models or adapters that share a base model, by a sum of their task vectors, TIES or DARE.

    TIES and DARE make a full model of LoRA adapters. Bottleneck adapters have no task vector, so they merge
    only linearly, by the weighted mean of their tensors.

    Args:
        models: Folders or Hub names of one kind: full models, LoRA adapters or bottleneck adapters. With
            `library`, the names of its experts.
        output: The folder to write, which must be new or empty.
        weights: One for each model, which scales its task vector. By default they are equal and add up to 1,
            except for `ties`, which takes a mean itself: there each is 1.
        algorithm: `linear` sums the task vectors. `ties` keeps the largest entries of each, and averages
            those whose sign wins. `dare` keeps random entries, divides them by `density`, and sums.
        density: The share of each task vector's entries that is kept. By default 0.2 for `ties`, and 0.5
            for `dare`.
        seed: Decides which entries `dare` keeps.
        base: The model that they were all tuned from. By default the one that they record.
        library: The folder of the library that holds `models`.
        dtype: `fp32`, `bf16` or `fp16`. By default the first model's, or `fp32` for adapters.
        search: Validation rows on which to search for the best weights, in place of `weights`: a file, a
            glob, a folder, a Hub name, a `Source` or rows in memory.
        metric: The metric that the search optimises: any one of `dstrain.evaluate`.
        trials: The most sets of weights that the search tries.
        limit: Search on only this many rows, from the start.
        **inference: How the search runs the model: `decoding`, `precision` and `batch_tokens` of `Inference`.

    Returns:
        A dict with the `output` folder and the `weights` that were used. A search adds the best score, under
        the metric's name, and the number of `trials` that it made.

    Example:
        >>> dstrain.merge(["animals", "colours"], "both", library="runs/library")["weights"]
        [0.5, 0.5]
        >>> found = dstrain.merge(
        ...     ["animals", "colours"], "best", library="runs/library", search="test.jsonl", trials=4
        ... )
        >>> sorted(found)
        ['loss', 'output', 'trials', 'weights']
    """
    check_dtype(dtype)
    target = require_new_folder(output)
    settings = merge_settings(algorithm, density, seed)
    _check_weights(weights, len(models), is_searched=search is not None)
    weights = weights or default_weights(settings, len(models))
    options = Inference.parse(inference)
    examples = _validation_rows(search, metric, limit, trials) if search is not None else []
    with ExitStack() as stack:
        folders = [stack.enter_context(loadable_model(_located(model, library))) for model in models]
        needs_base = bool(examples or base_share(weights))
        merger = Merger(list(map(anchor, folders)), base, settings, needs_base)
        if first := merger.experts[0].info:  # in the merge, its method would count as the user's own
            refuse_untrusted_method(first.method["name"], folders[0])
        result: dict[str, Any] = {"output": str(target), "weights": merger.effective(weights)}
        if merger.kind == "bottleneck" and base_share(weights):
            log.warning("Bottleneck adapters merge by their mean, so the weights are scaled to add up to 1.")
        if merger.kind == "lora" and merger.is_whole:
            log.warning(f"{algorithm.upper()} leaves no low-rank update, so the merge is a full model.")
        if examples:
            result |= search_weights(merger, examples, metric, trials, options)
        with explaining_os_error(f"Cannot write {output}"), atomic.writing(target) as partial:
            merger.write(partial, result["weights"], dtype)
    return result


def _check_weights(weights: Sequence[float] | None, count: int, is_searched: bool) -> None:
    if not count:
        raise UserError("Name the experts to merge.")
    if weights is None:
        return
    if is_searched:
        raise UserError("Give either --weights, or --search to find them.")
    if len(weights) != count or not all(map(math.isfinite, weights)):
        raise UserError(f"--weights must be {count} finite numbers, one for each expert.")


def _validation_rows(data: Data, metric: str, limit: int | None, trials: int) -> list[Example]:
    if trials < 1:
        raise UserError(f"--trials is {trials}, but a search needs at least 1.")
    required_fields([metric])
    with RowFiles() as files:
        source = source_of(data, "search", files)
        settings = EvaluationSettings.parse({"data": source, "metrics": [metric], "limit": limit})
        examples = settings.examples_for(template=None, purpose="valid")
        settings.check(examples)
    return examples


def _located(model: str | Path, library: str | Path | None) -> str | Path:
    if library is not None:
        found = open_library(library)
        return found.folder(found.expert(str(model)).name)
    if library_at(model).exists():
        raise UserError(f"{model} is a library. Give it as --library, and name its experts to merge.")
    return model
