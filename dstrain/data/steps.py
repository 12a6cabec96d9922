"""Where the training loop gets each step's examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dstrain.data.corpus import Corpus
from dstrain.data.order import ExampleOrder
from dstrain.data.tokens import Tokens


class StepSource(Protocol):
    """A function from a step's number, counted from 1, to its examples.

    The answer must be the same on every rank and at every call, since a resume asks again for any step.
    """

    def __call__(self, step: int) -> Sequence[Tokens]: ...


@dataclass(frozen=True)
class CorpusSteps:
    """The `StepSource` of a tokenised corpus."""

    corpus: Corpus
    order: ExampleOrder

    def __call__(self, step: int) -> list[Tokens]:
        return [self.corpus[index] for index in self.order.examples(step)]
