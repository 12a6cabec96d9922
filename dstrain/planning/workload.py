"""Work out the size and number of a job's micro-batches, from its data or from synthetic examples."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

from dstrain.config.schema import Config
from dstrain.data.batches import MicroBatch
from dstrain.data.bin_packing import balance
from dstrain.data.tokens import Tokens
from dstrain.planning.synthetic import SyntheticLengths, synthetic_spec
from dstrain.training.spec import RunSpec, build_run_spec

_SAMPLED_STEPS = 100
_SAMPLED_EXAMPLES = 20_000


@dataclass(frozen=True)
class Workload:
    """The work that a job's steps give a rank.

    Tokens are counted as for `train.micro_batch_tokens`, so an example that a method runs in two views counts
    twice.
    """

    spec: RunSpec
    fullest: list[Tokens]
    """The examples of the heaviest micro-batch."""
    longest: int
    """The tokens of the longest example."""
    step_tokens: float
    """The mean tokens of a step, over all ranks."""
    micro_batches: float
    """The mean number of micro-batches that a rank runs in a step."""
    steps: int | None
    """The run's steps, or None if the examples are synthetic and `train.steps` is not set."""
    synthetic: bool

    @property
    def batch(self) -> MicroBatch:
        """The heaviest micro-batch, ready for the method's loss."""
        return MicroBatch(self.fullest, list(range(len(self.fullest))), self.spec.config.train.seed, step=1)

    @property
    def tokens(self) -> int:
        """The tokens of the heaviest micro-batch."""
        return sum(map(self.spec.method.cost, self.fullest))


@contextmanager
def workload_of(config: Config, ranks: int, synthetic: SyntheticLengths | None) -> Iterator[Workload]:
    """Yield a config's workload on `ranks` ranks, from its data or from examples of `synthetic` lengths.

    A synthetic workload's files last only as long as the block.
    """
    if synthetic is None:
        yield sampled_workload(build_run_spec(config), ranks)
        return
    with synthetic_spec(config, synthetic, whole_steps=False) as spec:
        yield _uniform_workload(spec, ranks)


def sampled_workload(spec: RunSpec, ranks: int) -> Workload:
    """Measure the workload on the run's first steps and its longest example, which may fill a micro-batch."""
    corpus, cost, budget = spec.train, spec.method.cost, spec.config.train.micro_batch_tokens
    longest = corpus[corpus.statistics.longest_index]
    heaviest, fullest = cost(longest), [longest]
    totals, rounds, seen = [], [], 0
    for step in range(1, min(spec.schedule.steps, _SAMPLED_STEPS) + 1):
        examples = spec.step_source(step)
        costs = list(map(cost, examples))
        bins = balance(costs, ranks, budget)
        if (load := sum(costs[slot] for slot in bins[0][0])) > heaviest:
            heaviest, fullest = load, [examples[slot] for slot in bins[0][0]]
        totals.append(sum(costs))
        rounds.append(len(bins))
        if (seen := seen + len(examples)) >= _SAMPLED_EXAMPLES:
            break
    return Workload(spec, fullest, cost(longest), fmean(totals), fmean(rounds), spec.schedule.steps, False)


def _uniform_workload(spec: RunSpec, ranks: int) -> Workload:
    train, example = spec.config.train, spec.train[0]
    cost = spec.method.cost(example)
    in_step = train.examples_per_step or (train.batch_tokens or 0) // len(example)
    of_rank = math.ceil(in_step / ranks)
    at_once = max(1, min(of_rank, train.micro_batch_tokens // cost))
    return Workload(
        spec, [example] * at_once, cost, in_step * cost, math.ceil(of_rank / at_once), train.steps, True
    )
