"""Run a model on examples, to generate responses or to score their responses and choices."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

import torch

from dstrain.evaluation.answers import Answer
from dstrain.evaluation.truncation import warn_of_truncation
from dstrain.methods.base import Generation, Method, Request
from dstrain.models.finite import ADVICE, BrokenModel, NotFinite, checking_logits
from dstrain.models.network import Network

Result = TypeVar("Result")
Scored = TypeVar("Scored", bound=tuple[Any, ...])


@torch.no_grad()
def ask(method: Method, network: Network, request: Request, fields: Collection[str]) -> list[Answer]:
    """Return an `Answer` for each example of the request, with `fields` (from `required_fields`) filled.

    Likelihoods or logits that are not finite raise `BrokenModel`, which names the row.
    """
    request, lost = _noting_cuts(request)
    examples, answers = request.examples, [Answer() for _ in request.examples]
    if "response_likelihood" in fields:
        for answer, likelihood in zip(answers, _scored(method.score, method, network, request), strict=True):
            answer.response_likelihood = likelihood
    if "response_elbo" in fields:
        for answer, elbo in zip(answers, _scored(method.elbos, method, network, request), strict=True):
            answer.response_elbo = (elbo.total, elbo.tokens, elbo.variance)
    if "choice_likelihoods" in fields:
        options = [replace(example, response=choice) for example in examples for choice in example.choices]
        keys = [key for key, example in zip(request.keys, examples, strict=True) for _ in example.choices]
        in_order = iter(_scored(method.score, method, network, replace(request, examples=options, keys=keys)))
        for answer, example in zip(answers, examples, strict=True):
            answer.choice_likelihoods = tuple(islice(in_order, len(example.choices)))
            answer.prediction = example.choices[answer.best_choice()]  # unless the model writes one below
    if "prediction" in fields:
        for answer, generation in zip(answers, _generated(method, network, request), strict=True):
            answer.prediction, answer.steps = generation.text, generation.steps
    for answer, parts in zip(answers, lost, strict=True):
        answer.truncated = tuple(sorted(parts))
    return answers


def generated(method: Method, network: Network, request: Request) -> list[Generation]:
    """Run `Method.generate`, and warn of cut prompts. Logits that are not finite raise `BrokenModel`."""
    request, lost = _noting_cuts(request)
    generations = _generated(method, network, request)
    warn_of_truncation(lost, request.examples)
    return generations


def _noting_cuts(request: Request) -> tuple[Request, list[set[str]]]:
    """Return the request with a set for each row, to which the method adds the parts that it cuts."""
    lost: list[set[str]] = [set() for _ in request.examples]
    rows = [replace(row, on_cut=parts.add) for row, parts in zip(request.examples, lost, strict=True)]
    return replace(request, examples=rows), lost


def _generated(method: Method, network: Network, request: Request) -> list[Generation]:
    with checking_logits(network):
        return naming_the_row(
            lambda rows: method.generate(network, _part(request, rows)), _row_names(request), method
        )


def naming_the_row(run: Callable[[slice], Result], names: Sequence[str], method: Method) -> Result:
    """Return `run` of all the rows. If that raises `NotFinite`, find a row at fault, and refuse the model.

    The search runs halves of the batch again, since attention can spread one row's NaN to the others.
    """

    def culprit(start: int, stop: int) -> str:
        if stop - start == 1:
            return names[start]
        middle = (start + stop) // 2
        for half in ((start, middle), (middle, stop)):
            try:
                run(slice(*half))
            except NotFinite:
                return culprit(*half)
        return f"the batch that begins with {names[start]}"

    try:
        return run(slice(len(names)))
    except NotFinite as error:
        output = str(error)
    row = culprit(0, len(names))
    raise BrokenModel(
        f"{method.architecture.name} is broken: its {output} for {row} are not finite. {ADVICE}"
    )


def _scored(
    score: Callable[[Network, Request], list[Scored]], method: Method, network: Network, request: Request
) -> list[Scored]:
    def finite(rows: slice) -> list[Scored]:
        scores = score(network, _part(request, rows))
        if not all(math.isfinite(value) for own in scores for value in own if value is not None):
            raise NotFinite("likelihoods")
        return scores

    return naming_the_row(finite, _row_names(request), method)


def _part(request: Request, rows: slice) -> Request:
    return replace(request, examples=request.examples[rows], keys=request.keys[rows])


def _row_names(request: Request) -> list[str]:
    rows = zip(request.examples, request.keys, strict=True)
    return [example.origin or f"prompt {key + 1}" for example, key in rows]
