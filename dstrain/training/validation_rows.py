"""Choose the rows on which validation computes the metrics of `evaluate`, and refuse those that it cannot."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

from dstrain.config.schema import Config
from dstrain.data.corpus import Corpus
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.evaluation.answers import BY_LIKELIHOOD, ELBO_ERROR, required_fields, right_choices
from dstrain.evaluation.metrics import METRICS
from dstrain.methods.base import Method, Request
from dstrain.models.meta_device import on_meta_device

LOGGED_AS = {name: f"valid_{name}" for name in (*METRICS, *BY_LIKELIHOOD, ELBO_ERROR)} | {"loss": "valid_nll"}
"""The name in `metrics.jsonl` of each score of `evaluate`. `valid_loss` is the method's own objective."""
METRIC_BEHIND = {logged: "elbo" if name == ELBO_ERROR else name for name, logged in LOGGED_AS.items()}
"""The metric of `evaluate` that gives each of those names."""


class RowMetrics(NamedTuple):
    """Metrics that are computed from the same answers, and the rows to ask."""

    names: tuple[str, ...]
    rows: Sequence[Example]

    @property
    def field(self) -> str:
        """The field of `Answer` that the metrics read."""
        return _field(self.names[0])

    def request(self, config: Config, method: Method) -> Request:
        """Ask for all the rows as `evaluate` would, with the run's own decoding."""
        keys, tokens = range(len(self.rows)), config.train.micro_batch_tokens
        return Request(self.rows, keys, method.settings.decoding, tokens, draws=config.validation.draws)


def row_metrics(config: Config, corpus: Corpus) -> list[RowMetrics]:
    """Return the metrics that go on the validation rows. Any other is a text metric on the samples."""
    own, best = config.validation, METRIC_BEHIND.get(config.checkpoint.best_metric or "")
    names = dict.fromkeys([*own.metrics, *filter(None, [best])])
    if not (own.generations or best in METRICS):
        names = {name: None for name in names if name not in METRICS}
    examples = map(corpus.example, corpus.first_indices(own.max_examples if names else 0))
    rows = [row for row in examples if not row.continues]  # `evaluate` asks a conversation's last turn alone
    prompted = [row for row in rows if not row.is_text][: own.generations]
    return [
        RowMetrics(
            tuple(name for name in names if _field(name) == field),
            prompted if field == "prediction" else rows,
        )
        for field in required_fields(list(names))
    ]


def check_rows(config: Config, method: Method, corpus: Corpus) -> None:
    """Raise `UserError` for a metric that the method or the validation rows cannot give."""
    for metrics in row_metrics(config, corpus):
        try:
            _check(metrics, config, method)
        except UserError as error:
            raise UserError(f"Validation cannot compute {', '.join(metrics.names)}. {error}") from None


def _check(metrics: RowMetrics, config: Config, method: Method) -> None:
    if not metrics.rows:
        raise UserError(
            f"Among the first {config.validation.max_examples:,} examples (validation.max_examples), no row "
            "has a prompt and its last response."
        )
    request = metrics.request(config, method)
    ask: Callable[[Any, Request], object] = method.score
    match metrics.field:
        case "choice_likelihoods":
            for row in metrics.rows:
                right_choices(row)
            choices = [replace(row, response=choice) for row in metrics.rows for choice in row.choices]
            request = replace(request, examples=choices, keys=range(len(choices)))
        case "response_elbo":
            if type(method).elbos is Method.elbos:
                raise UserError(f"It is for diffusion models, and the method is {config.method.name}.")
            ask = method.elbos
        case "prediction":
            if getattr(method.sample_decoding(), "gold_length", False) and not request.decoding.gold_length:
                raise UserError("With no length head, it needs method.decoding.length or gold_length.")
            ask = method.generate
    with on_meta_device():
        no_weights = SimpleNamespace(heads=method.heads())
    # A method lays out its rows, and refuses those that do not fit, before it fails for want of a network.
    try:
        ask(no_weights, request)
    except UserError:
        raise
    except Exception:
        return


def _field(name: str) -> str:
    return required_fields([name])[0]
