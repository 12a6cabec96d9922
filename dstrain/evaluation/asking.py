"""Run a model on examples, to generate responses or to score their responses and choices."""

from collections.abc import Collection
from dataclasses import replace
from itertools import islice

import torch

from dstrain.evaluation.answers import Answer
from dstrain.methods.base import Method, Request
from dstrain.models.network import Network


@torch.no_grad()
def ask(method: Method, network: Network, request: Request, fields: Collection[str]) -> list[Answer]:
    """Return an `Answer` for each example of the request, with `fields` (from `required_fields`) filled."""
    examples, answers = request.examples, [Answer() for _ in request.examples]
    if "response_likelihood" in fields:
        likelihoods = method.score(network, request)
        for answer, likelihood in zip(answers, likelihoods, strict=True):
            answer.response_likelihood = likelihood
    if "response_elbo" in fields:
        for answer, elbo in zip(answers, method.elbos(network, request), strict=True):
            answer.response_elbo = (elbo.total, elbo.tokens, elbo.variance)
    if "choice_likelihoods" in fields:
        options = [replace(example, response=choice) for example in examples for choice in example.choices]
        keys = [key for key, example in zip(request.keys, examples, strict=True) for _ in example.choices]
        in_order = iter(method.score(network, replace(request, examples=options, keys=keys)))
        for answer, example in zip(answers, examples, strict=True):
            answer.choice_likelihoods = tuple(islice(in_order, len(example.choices)))
            answer.prediction = example.choices[answer.best_choice()]  # unless the model writes one below
    if "prediction" in fields:
        for answer, generation in zip(answers, method.generate(network, request), strict=True):
            answer.prediction, answer.steps = generation.text, generation.steps
    return answers
