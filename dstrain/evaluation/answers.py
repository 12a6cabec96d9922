"""`Answer`, a model's output for one row, and the scoring of answers by text or by likelihood."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, ValidationError

from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation import metrics
from dstrain.evaluation.functions import MetricFunction, merged
from dstrain.evaluation.statistics import Statistics, percentage

Likelihood = tuple[FiniteFloat, NonNegativeInt]
"""A text's summed log-probability, and the number of tokens in that sum."""
Variance = Annotated[FiniteFloat, Field(ge=0)]
Metric = str | MetricFunction
ELBO_ERROR = "elbo_stderr"


class Answer(BaseModel):
    """A model's output for one row. Only the fields that the metrics need are filled.

    A predictions file holds these fields beside the row's own.
    """

    prediction: str | None = None
    """The generated text or, if only the choices were scored, the likeliest choice."""
    steps: tuple[str, ...] = ()
    """The text after each decoding step."""
    response_likelihood: Likelihood | None = None
    """The likelihood of the row's own response, for `loss`."""
    response_elbo: tuple[FiniteFloat, NonNegativeInt, Variance | None] | None = None
    """For `elbo`: the bound on that likelihood, its number of tokens, and its variance if known."""
    choice_likelihoods: tuple[Likelihood, ...] = ()
    """The likelihood of each of the row's choices, for `accuracy` and `accuracy_norm`."""
    prompt_template: str | None = None
    """The template that the prompt was built from, where templates were given."""
    expert: str | None = None
    """Which of a library's experts answered."""
    truncated: tuple[str, ...] = ()
    """Which of the row's `prompt`, `response` and `shots` were cut to fit into what the model reads."""

    @classmethod
    def from_row(cls, example: Example, names: Sequence[Metric]) -> "Answer":
        """Read the answer from a row of a predictions file, which must hold what the metrics `names` need."""
        fields = required_fields(names)
        for field in fields:
            if example.row.get(field) is None:
                writer = "generate" if field == "prediction" else "evaluate --output with the same metrics"
                raise UserError(f"{example.origin} has no `{field}`. Give a file from `dstrain {writer}`.")
        try:
            return cls.model_validate(
                {field: example.row.get(field) for field in [*fields, "prompt_template"]}
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"{example.origin}: `{problem['loc'][0]}` is damaged. {problem['msg']}."
            ) from None

    def to_row(self, example: Example) -> dict[str, Any]:
        """Return the example's raw row with this answer's fields added, as a line of a predictions file."""
        return {**example.row, **self.model_dump(mode="json", exclude_defaults=True)}

    def best_choice(self, per_token: bool = False) -> int:
        """Return the index of the likeliest choice, the first in a tie. `per_token` divides by length."""
        scores = [total / max(count, 1) if per_token else total for total, count in self.choice_likelihoods]
        return scores.index(max(scores))


Row = tuple[Answer, Example]


def right_choices(example: Example) -> list[int]:
    """Return the indices of the example's choices that are right. Raises `UserError` if there is none."""
    if not example.choices:
        raise UserError(
            f"{example.origin} has no `choices`, which accuracy needs. Add them, or use exact_match."
        )
    right = {text.strip() for text in metrics.right_answers(example) if text}
    if indices := [index for index, choice in enumerate(example.choices) if choice.strip() in right]:
        return indices
    raise UserError(
        f"{example.origin}: the response '{example.response}' is none of the choices. "
        "For accuracy, it must be the text of the right one."
    )


def _accuracy(answers: Sequence[Answer], examples: Sequence[Example], per_token: bool = False) -> Statistics:
    rows = zip(answers, examples, strict=True)
    return percentage(answer.best_choice(per_token) in right_choices(example) for answer, example in rows)


def _loss(answers: Sequence[Answer], examples: Sequence[Example]) -> Statistics:
    return _per_token([answer.response_likelihood or (0, 0) for answer in answers], examples)


def _elbo(answers: Sequence[Answer], examples: Sequence[Example]) -> Statistics:
    return _per_token([(answer.response_elbo or (0, 0))[:2] for answer in answers], examples)


def _elbo_error(answers: Sequence[Answer]) -> dict[str, float]:
    """Return the standard error that the random draws leave in `elbo`, unless a row had only one."""
    elbos = [answer.response_elbo for answer in answers if answer.response_elbo]
    variances = [variance for _, _, variance in elbos if variance is not None]
    tokens = sum(count for _, count, _ in elbos)
    return {ELBO_ERROR: math.sqrt(sum(variances)) / tokens} if len(variances) == len(elbos) else {}


def _per_token(likelihoods: Sequence[Likelihood], examples: Sequence[Example]) -> Statistics:
    if not any(count for _, count in likelihoods):
        raise UserError(f"The responses from {examples[0].origin} on are all empty, so they have no loss.")
    return Statistics(likelihoods, lambda sums: -sums[0] / sums[1] if sums[1] else math.nan)


BY_LIKELIHOOD: dict[str, tuple[str, Callable[[Sequence[Answer], Sequence[Example]], Statistics]]] = {
    "accuracy": ("choice_likelihoods", _accuracy),
    "accuracy_norm": ("choice_likelihoods", partial(_accuracy, per_token=True)),
    "elbo": ("response_elbo", _elbo),
    "loss": ("response_likelihood", _loss),
}
"""The metrics that need likelihoods, not text: the `Answer` field that each reads, and its function."""


def required_fields(names: Sequence[Metric]) -> list[str]:
    """Return the fields of `Answer` that the metrics `names` read. An unknown name raises `UserError`.

    Example:
        >>> required_fields(["bleu", "chrf", "loss"])
        ['prediction', 'response_likelihood']
    """
    metrics.check_metrics([name for name in names if isinstance(name, str)], BY_LIKELIHOOD)
    fields: dict[Metric, str] = {name: field for name, (field, _) in BY_LIKELIHOOD.items()}
    return sorted({fields.get(name, "prediction") for name in names})


def statistics(name: str, answers: Sequence[Answer], examples: Sequence[Example]) -> Statistics:
    """Return the sufficient statistics of a built-in metric, for one answer to each example."""
    if name in BY_LIKELIHOOD:
        return BY_LIKELIHOOD[name][1](answers, examples)
    predictions = [answer.prediction or "" for answer in answers]
    return metrics.METRICS[name](*metrics.texts_to_compare(predictions, examples))


def score(
    names: Iterable[Metric], answers: Sequence[Answer], examples: Sequence[Example]
) -> dict[str, float]:
    """Compute the metrics `names` over one answer for each example.

    `loss` is the mean negative log-likelihood of a token, in nats, and `elbo` is a bound on it, which comes
    with its standard error. All the other built-in ones run from 0 to 100.
    """
    predictions = [answer.prediction or "" for answer in answers]
    names = list(names)
    scores = {name: statistics(name, answers, examples).score for name in names if isinstance(name, str)}
    if "elbo" in scores:
        scores |= _elbo_error(answers)
    for function in names:
        if isinstance(function, MetricFunction):
            scores = merged(scores, function.score(predictions, examples))
    return scores
