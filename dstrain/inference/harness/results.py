"""What comes of the harness's results: the scores to print, the results file, and a run's record of them."""

import importlib.metadata
import json
import math
import re
import time
from collections.abc import Mapping
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import Any

import xxhash
from lm_eval.utils import handle_non_serializable

from dstrain.errors import explaining_os_error
from dstrain.inference.harness.settings import HarnessSettings
from dstrain.inference.kept_scores import home_of
from dstrain.inference.model import Model
from dstrain.inference.replicas import Replicas
from dstrain.models.hf.export_info import ExportInfo
from dstrain.runs.evaluations import Evaluation, write_evaluation
from dstrain.storage import atomic

_NOT_OPTIONS = {"tasks", "include_path", "confirm_run_unsafe_code", "output", "log_samples"}
_NOT_OPTIONS |= {"bootstrap_iters", "checkpoint", "batch_tokens", "keep_steps"}
"""The settings that change no score of a given task and given weights."""
_NOT_SCORED = ("dataset_kwargs", "metadata")


def scores_in(results: Mapping[str, Any]) -> dict[str, dict[str, float | None]]:
    """Return each task's and group's scores. A score without a filter loses the harness's `,none`.

    Example:
        >>> scores_in({"results": {"a": {"alias": "a", "acc,none": 0.5, "acc_stderr,none": "N/A"}, "b": {}}})
        {'a': {'acc': 0.5}}
    """
    scores = {
        task: {
            key.removesuffix(",none"): float(value) if math.isfinite(value) else None
            for key, value in own.items()
            if "," in key and isinstance(value, Real)
        }
        for task, own in results["results"].items()
    }
    return {task: own for task, own in scores.items() if own}


def task_digests(results: Mapping[str, Any], tasks: Mapping[str, Any]) -> dict[str, str]:
    """Hash each task's scored rows and its settings, but not where the rows lie. A group hashes its tasks."""

    def digest(name: str) -> str:
        if name in tasks:
            config = {key: own for key, own in results["configs"][name].items() if key not in _NOT_SCORED}
            parts = chain([config], islice(tasks[name].eval_docs, results["n-samples"][name]["effective"]))
        else:
            parts = chain(map(digest, results["group_subtasks"][name]))
        hashed = xxhash.xxh3_128()
        for part in parts:
            hashed.update(re.sub(r" at 0x[0-9a-f]+>", ">", ascii(part)).encode())  # a function's address
        return hashed.hexdigest()

    return {name: digest(name) for name in scores_in(results)}


def write_results(
    path: Path, results: Mapping[str, Any], replicas: Replicas, settings: HarnessSettings, are_bounds: bool
) -> None:
    """Write the harness's results as they are, with the settings that gave them."""
    loaded, info = replicas.loaded, _export_info(replicas)
    name = loaded.method.architecture.name if isinstance(loaded, Model) else str(loaded.library.path)
    config = settings.model_dump(mode="json") | replicas.inference.model_dump(mode="json")
    about = {
        "config": {"model": name, "step": info.step if info else None, **config},
        "likelihoods_are_bounds": are_bounds,
        "date": time.time(),
        **{
            f"{library}_version": importlib.metadata.version(library)
            for library in ("lm_eval", "transformers")
        },
    }
    text = json.dumps({**results, **about}, indent=2, default=handle_non_serializable)
    with explaining_os_error(f"Cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(path, text + "\n")


def keep_scores(
    replicas: Replicas, settings: HarnessSettings, scores: dict[str, Any], tasks: dict[str, str]
) -> None:
    """Keep the scores in the model's folder if that is a run or a library, for `report` and `compare`."""
    if not (home := home_of(replicas.model)):
        return
    options: dict[str, Any] = {}
    for part in (settings, replicas.inference):
        options |= part.model_dump(mode="json", exclude_defaults=True, exclude=_NOT_OPTIONS)
    info = _export_info(replicas)
    evaluation = Evaluation(
        step=info.step if info else None,
        data="lm-eval",
        options=options,
        scores=scores,
        tasks=tasks,
        asked={"tasks": sorted(scores)},
        weights=info.checkpoint if info else None,
    )
    write_evaluation(home, evaluation)


def _export_info(replicas: Replicas) -> ExportInfo | None:
    return replicas.loaded.export_info if isinstance(replicas.loaded, Model) else None
