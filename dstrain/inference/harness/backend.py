"""The base class of what answers the harness's three types of request with one kind of model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from typing import Any, ClassVar

from lm_eval.models.utils import postprocess_generated_text, resolve_max_length

from dstrain.data.tokenizer import Tokenizer
from dstrain.data.tokens import Tokens
from dstrain.errors import UserError
from dstrain.inference.harness.encoding import MarkedEncoding, PlainEncoding
from dstrain.inference.harness.queries import GENERATION, Query, TaskDecoding
from dstrain.inference.replicas import Inference
from dstrain.methods.base import Method, Request

Score = tuple[float, bool]
"""A continuation's log-probability, and whether greedy decoding writes it."""


class HarnessInference(Inference):
    """All the options that decide a query's answer."""

    max_length: int | None = None


@dataclass(frozen=True)
class Stops:
    """The strings at which a task's generated text ends."""

    tokenizer: Tokenizer
    strings: tuple[str, ...]

    def found_in(self, ids: Sequence[int]) -> bool:
        """Whether the text of `ids` has one. Only a string that spells a special token sees those."""
        text = cache(partial(self.tokenizer.stock.decode, ids))
        return any(
            string in text(skip_special_tokens=not self.tokenizer.find_control_token(string))
            for string in self.strings
        )

    def found_at_end(self, ids: Sequence[int]) -> bool:
        """As `found_in`, for ids that have grown by one token. Each token has at least one byte."""
        return self.found_in(ids[-2 - max((len(string.encode()) for string in self.strings), default=0) :])

    def cut(self, text: str) -> str:
        return postprocess_generated_text(text, list(self.strings), think_end_token=None)

    def text_of(self, ids: Sequence[int]) -> str:
        return self.cut(self.tokenizer.stock.decode(ids, skip_special_tokens=True))


class Backend(ABC):
    """Answers queries with a network of `method`. It can refuse a task before any weights load."""

    gives_bounds: ClassVar[bool] = True
    """Whether the likelihoods are estimates of a lower bound."""
    encoding: PlainEncoding | MarkedEncoding
    window: int
    """The most tokens of a long text to score at a time."""

    def __init__(self, method: Method, inference: HarnessInference) -> None:
        self.method, self.inference = method, inference
        architecture, self.stock = method.architecture, method.architecture.tokenizer.stock
        max_length, positions = inference.max_length, architecture.max_length
        if max_length and positions and max_length > positions:
            raise UserError(
                f"--max-length is {max_length:,}, but {architecture.name} has positions for {positions:,}."
            )
        self.max_length = max_length or positions or resolve_max_length(architecture.config, self.stock)

    def check(self, task: str, kind: str, asked: TaskDecoding) -> None:
        """Raise `UserError` if the model cannot answer this task's type of request."""
        if kind == GENERATION:
            self.decoding(asked)

    @abstractmethod
    def decoding(self, asked: TaskDecoding) -> Any:
        """Return the settings with which to generate: what the task asks for, under the user's options."""

    @abstractmethod
    def score(self, network: Any, pairs: Sequence[Tokens], queries: Sequence[Query]) -> list[Score]:
        """Score the `RESPONSE` tokens of each of `pairs`, given the query that each is from."""

    @abstractmethod
    def score_texts(
        self, network: Any, texts: Sequence[list[Tokens]], queries: Sequence[Query]
    ) -> list[float]:
        """Return the log-probability of each text, which is the sum over its windows."""

    @abstractmethod
    def write(self, network: Any, queries: Sequence[Query], decoding: Any, stops: Stops) -> list[str]:
        """Continue each query's context, as far as the first of `stops`."""

    def loglikelihood(self, network: Any, queries: Sequence[Query]) -> list[list[Score]]:
        pairs = list(chain.from_iterable(map(self.encoding.pairs, queries)))
        scores = iter(self.score(network, pairs, [query for query in queries for _ in query.choices]))
        return [list(islice(scores, len(query.choices))) for query in queries]

    def loglikelihood_rolling(self, network: Any, queries: Sequence[Query]) -> list[float]:
        texts = {
            row: own
            for row, query in enumerate(queries)
            if (own := self.encoding.windows(query, self.window))
        }
        sums = (
            self.score_texts(network, list(texts.values()), [queries[row] for row in texts]) if texts else []
        )
        by_row = dict(zip(texts, sums, strict=True))
        return [by_row.get(row, 0.0) for row in range(len(queries))]  # an empty text has no windows

    def generate_until(self, network: Any, queries: Sequence[Query]) -> list[str]:
        alike = defaultdict(list)
        texts: dict[int, str] = {}
        for row, query in enumerate(queries):
            alike[query.decoding].append(row)
        for asked, rows in alike.items():
            own, stops = (
                [queries[row] for row in rows],
                Stops(self.method.architecture.tokenizer, asked.until),
            )
            texts.update(zip(rows, self.write(network, own, self.decoding(asked), stops), strict=True))
        return [texts[row] for row in range(len(queries))]

    def request(self, queries: Sequence[Query], decoding: Any) -> Request:
        keys, inference = [query.key for query in queries], self.inference
        return Request(queries, keys, decoding, inference.batch_tokens, draws=inference.draws)
