"""Retrieval-of-Experts: each query votes for the expert that has its nearest key."""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from dstrain.config.experts import QUERIES
from dstrain.data.example import Example
from dstrain.errors import UserError
from dstrain.experts.library import Library

Embed = Callable[[Sequence[str]], np.ndarray]

_QUERIES_AT_ONCE = 256


class Route(NamedTuple):
    """The expert that retrieval chose for some examples, and the votes behind the choice."""

    expert: str
    votes: dict[str, int]
    """The number of queries that voted for each expert, highest first."""


def key_text(example: Example) -> str:
    """Return the text that is embedded for an example, as a key or as a query.

    Earlier turns other than the system message are left out, so that few-shot examples cannot change the
    route.

    Example:
        >>> key_text(Example("Is ice cold?", choices=("yes", "no")))
        'Answer Choices: yes ||| no, Instance: Is ice cold?'
    """
    system = [turn.content for turn in example.history if turn.role == "system"]
    instance = "\n".join([*system, example.prompt])
    return f"Answer Choices: {' ||| '.join(example.choices) or None}, Instance: {instance}"


def sample(size: int, count: int, seed: int = 0) -> list[int]:
    """Return `count` random indices below `size`, sorted, or all of them if there are no more."""
    return sorted(random.Random(seed).sample(range(size), min(count, size)))


def tally(ballots: Iterable[str]) -> Route:
    """Count votes, given as experts' names. A tie goes to the expert that was voted for first.

    Example:
        >>> tally(["qa", "nli", "nli"])
        Route(expert='nli', votes={'nli': 2, 'qa': 1})
    """
    votes = dict(Counter(ballots).most_common())
    return Route(next(iter(votes)), votes)


def by_task(examples: Sequence[Example]) -> dict[str | None, list[int]]:
    """Return the indices of each task's examples. Those without a task are grouped under None."""
    places: dict[str | None, list[int]] = {}
    for place, example in enumerate(examples):
        places.setdefault(example.task, []).append(place)
    return places


class Router:
    """Chooses a library's expert for examples, by comparing their embeddings with the experts' keys."""

    def __init__(self, library: Library, embed: Embed, names: Sequence[str] = ()) -> None:
        """Load the keys of the experts `names`, by default all. `embed` must be the library's embedder."""
        self._names = names or [expert.name for expert in library.experts()]
        if not self._names:
            raise UserError(f"{library.path} has no finished expert yet. Train or add one.")
        keys = list(map(library.keys, self._names))
        self._keys = np.concatenate(keys)
        self._owners = np.repeat(np.arange(len(keys)), list(map(len, keys)))
        self._embed = embed

    def nearest(self, examples: Sequence[Example]) -> list[str]:
        """Return, for each example, the expert whose key has the largest inner product with its embedding."""
        owners: list[int] = []
        for start in range(0, len(examples), _QUERIES_AT_ONCE):
            queries = self._embed(list(map(key_text, examples[start : start + _QUERIES_AT_ONCE])))
            owners += self._owners[(queries @ self._keys.T).argmax(1)].tolist()
        return [self._names[owner] for owner in owners]

    def route(self, examples: Sequence[Example], queries: int = QUERIES) -> Route:
        """Choose one expert for all the examples, by the votes of a random sample of `queries` of them."""
        return tally(self.nearest([examples[place] for place in sample(len(examples), queries)]))

    def route_tasks(self, examples: Sequence[Example], queries: int = QUERIES) -> dict[str | None, Route]:
        """Choose an expert for each task among the examples, as `route` does."""
        return {
            task: self.route([examples[place] for place in places], queries)
            for task, places in by_task(examples).items()
        }
