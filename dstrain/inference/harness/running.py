"""Run `dstrain.lm_eval` on one rank: the harness on rank 0, and its requests on all."""

import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate

from dstrain.errors import DstrainError, UserError
from dstrain.inference.experts import Experts
from dstrain.inference.harness.answering import HarnessReplicas, backend_for
from dstrain.inference.harness.backend import HarnessInference
from dstrain.inference.harness.lm import DstrainLM
from dstrain.inference.harness.queries import GENERATION, TaskDecoding
from dstrain.inference.harness.results import keep_scores, scores_in, task_digests, write_results
from dstrain.inference.harness.settings import HarnessSettings
from dstrain.inference.harness.tasks import described, load_tasks
from dstrain.inference.replicas import Replicas
from dstrain.methods.base import Method
from dstrain.storage.atomic import check_writable

log = logging.getLogger(__name__)


def run_harness(replicas: Replicas, values: dict[str, Any]) -> dict[str, Any]:
    """Run the tasks of `values`, which are `HarnessSettings`. Rank 0 gets the scores."""
    settings = HarnessSettings.parse(values)
    inference = HarnessInference(**dict(replicas.inference), max_length=settings.max_length)
    with replicas.resuming(settings.output, values, rows=math.inf) as resuming:
        check = partial(backend_for, inference=inference)
        own = HarnessReplicas(replicas.model, inference, replicas.ranks, check, resuming.saved)
        if own.is_main:
            with _for_the_harness(settings):
                return _run_on_main(own, settings)
        _load(own)
        own.serve()
        return {}


def _run_on_main(replicas: HarnessReplicas, settings: HarnessSettings) -> dict[str, Any]:
    if settings.output:
        check_writable(settings.output)
    tasks, inference = load_tasks(settings), replicas.inference
    check = _check_for(tasks["tasks"], settings, inference)
    replicas = replace(replicas, check=check)
    _load(replicas)
    method = _first_method(replicas)
    check(method)  # a model that came loaded, or an expert, has not been through it
    lm = DstrainLM(replicas, method)
    results = _evaluate(lm, tasks, settings)
    replicas.dismiss()
    are_bounds = backend_for(method, inference).gives_bounds and bool({*lm.kinds} - {GENERATION})
    if are_bounds:
        log.info(
            f"A diffusion model's likelihoods are lower bounds, here from {inference.draws} draws a text. "
            "So its perplexities are upper bounds."
        )
    scores = scores_in(results)
    keep_scores(replicas, settings, scores, task_digests(results, tasks["tasks"]))
    if settings.output:
        write_results(settings.output, results, replicas, settings, are_bounds)
    return scores


def _load(replicas: HarnessReplicas) -> None:
    """Load the model on all ranks together, once rank 0 has found nothing wrong with the tasks."""
    if replicas.ranks:
        replicas.ranks.barrier()
    _ = replicas.loaded


def _first_method(replicas: HarnessReplicas) -> Method:
    """Return the model's method. A library's first expert stands in until the prompts can be routed."""
    if not isinstance(loaded := replicas.loaded, Experts):
        return loaded.method
    if not loaded.names:
        raise UserError(f"{loaded.library.path} has no finished expert yet. Train or add one.")
    return loaded.model(replicas.inference.expert or loaded.names[0]).method


def _check_for(
    tasks: Mapping[str, Any], settings: HarnessSettings, inference: HarnessInference
) -> Callable[[Method], None]:
    """Return the check that refuses a model which cannot take the tasks or the options."""
    asked = {
        name: TaskDecoding.of(task.get_config("generation_kwargs") or {}) for name, task in tasks.items()
    }
    for name, own in asked.items():
        if own.unknown:
            log.warning(f"The task {name} has generation_kwargs that are ignored: {', '.join(own.unknown)}.")
    templates = []

    def check(method: Method) -> None:
        backend = backend_for(method, inference)
        for name, task in tasks.items():
            backend.check(name, task.OUTPUT_TYPE, asked[name])
        if not settings.apply_chat_template:
            return
        templates.append(backend.stock.chat_template)
        if not templates[-1]:
            raise UserError(
                f"{method.architecture.name} has no chat template. Leave --apply-chat-template out."
            )
        if templates[-1] != templates[0]:
            raise UserError("The library's experts have different chat templates. Choose one with --expert.")

    return check


def _evaluate(lm: DstrainLM, tasks: dict[str, Any], settings: HarnessSettings) -> dict[str, Any]:
    shared = {"limit", "apply_chat_template", "system_instruction", "fewshot_as_multiturn", "log_samples"}
    options = settings.model_dump(include={*shared, "bootstrap_iters", "confirm_run_unsafe_code"})
    try:
        return evaluate(lm=lm, task_dict=tasks, **options)
    except Exception as error:
        if lm.kinds or isinstance(error, DstrainError):
            raise
        raise UserError(f"The harness cannot build the tasks' prompts: {described(error)}") from None


@contextmanager
def _for_the_harness(settings: HarnessSettings) -> Iterator[None]:
    """Give the harness the process-wide state that it needs, and restore the caller's afterwards."""
    # Its pool of processes would inherit a rank's signal handlers, and could not be ended.
    variables = {"DISABLE_MULTIPROC": "1"}
    if settings.confirm_run_unsafe_code:
        variables["HF_ALLOW_CODE_EVAL"] = "1"
    added = {name: value for name, value in variables.items() if name not in os.environ}
    states, seed = (random.getstate(), np.random.get_state()), settings.task_seed
    os.environ.update(added)
    random.seed(DEFAULT_RANDOM_SEED if seed is None else seed)
    np.random.seed(DEFAULT_OTHER_SEED if seed is None else seed)
    try:
        with redirect_stdout(sys.stderr):  # standard output is for the scores
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for name in added:
            os.environ.pop(name, None)
