"""Split a step's examples into each rank's micro-batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dstrain.data.bin_packing import balance
from dstrain.data.tokens import Tokens


@dataclass(frozen=True)
class MicroBatch:
    """The examples that one rank runs in one forward and backward pass."""

    examples: list[Tokens]
    """The tokenised examples, without padding. There is at least one."""
    slots: list[int]
    """Each example's index in its step. Key noise on the seed, the step and this, never on the rank."""
    seed: int
    """The run's `train.seed`."""
    step: int
    """The step's number, from 1. It is 0 in validation."""
    filler: bool = False
    """True if the rank has no data for this pass, and runs one example at zero weight to join collectives."""
    step_size: int = 1
    """The number of examples in the step, over all ranks."""


def micro_batches(
    examples: Sequence[Tokens],
    cost: Callable[[Tokens], int],
    *,
    seed: int,
    step: int,
    rank: int,
    ranks: int,
    budget: int,
) -> list[MicroBatch]:
    """Balance a step's examples over ranks and micro-batches by their cost, and return one rank's part.

    Args:
        examples: All the examples of the step, the same on every rank.
        cost: Gives an example's number of tokens, as `Method.cost` does.
        seed: The run's seed, to record in each micro-batch.
        step: The step's number, to record in each micro-batch.
        rank: The rank whose micro-batches to return.
        ranks: The number of ranks.
        budget: The most tokens in a micro-batch. An example above the budget gets a micro-batch to itself.

    Returns:
        The rank's micro-batches. Every rank gets the same number, with filler where examples run out.

    Example:
        >>> from dstrain.data.batches import micro_batches
        >>> from dstrain.data.tokens import Role, Tokens
        >>> examples = [Tokens.join(([5, 6, 7], Role.RESPONSE))] * 3
        >>> batches = micro_batches(examples, len, seed=0, step=1, rank=1, ranks=2, budget=4)
        >>> [batch.filler for batch in batches]
        [False, True]
    """
    costs = [cost(example) for example in examples]
    cheapest = costs.index(min(costs))
    batches = []
    for bins in balance(costs, ranks, budget):
        slots = bins[rank] or [cheapest]
        own = [examples[slot] for slot in slots]
        batches.append(MicroBatch(own, slots, seed, step, not bins[rank], len(examples)))
    return batches
