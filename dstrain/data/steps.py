"""The interface through which the training loop gets each step's examples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from dstrain.data.corpus import Corpus
from dstrain.data.order import ExampleOrder
from dstrain.data.tokens import Tokens


class StepSource(Protocol):
    """A function from a step's number to its examples, from which the training loop takes its data.

    The result must be the same on every rank and at every call, since a resumed run may ask for any step
    again. `CorpusSteps`, in the same module, implements this for a `Corpus`.

    Example:
        >>> from dstrain.api.prepare import prepare
        >>> from dstrain.data.order import ExampleOrder
        >>> from dstrain.data.steps import CorpusSteps
        >>> corpus = prepare("my.yaml").spec.train
        >>> source = CorpusSteps(corpus, ExampleOrder(corpus, seed=0, batch_size=6, batch_tokens=None))
        >>> [len(source(step)) for step in (1, 2, 3, 4)]  # an epoch has 16 examples
        [6, 6, 4, 6]
    """

    def __call__(self, step: int) -> Sequence[Tokens]:
        """Return all the examples of `step`, which counts from 1, over all ranks."""


@dataclass(frozen=True)
class CorpusSteps:
    """The `StepSource` that takes examples from a tokenised corpus in an `ExampleOrder`."""

    corpus: Corpus
    order: ExampleOrder

    def __call__(self, step: int) -> list[Tokens]:
        return [self.corpus[index] for index in self.order.examples(step)]
