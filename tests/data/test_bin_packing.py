import itertools
import math

from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.batches import micro_batches
from dstrain.data.bin_packing import balance, fill_rows, runs_within
from dstrain.data.tokens import Role, Tokens

costs = st.lists(st.integers(1, 60), min_size=1, max_size=80)
ranks = st.integers(1, 9)
budgets = st.integers(1, 400)


@given(costs, ranks, budgets)
def test_each_item_is_in_one_bin_and_each_bin_within_budget(costs, ranks, budget):
    rounds = balance(costs, ranks, budget)
    assert sorted(item for bins in rounds for items in bins for item in items) == list(range(len(costs)))
    for bins in rounds:
        assert len(bins) == ranks
        assert any(bins)
        assert all(len(items) <= 1 or sum(costs[item] for item in items) <= budget for items in bins)


@given(costs, ranks, st.integers(120, 400))
def test_bins_are_few_and_even(costs, ranks, budget):
    rounds = balance(costs, ranks, budget)
    loads = [sum(costs[item] for item in items) for bins in rounds for items in bins]
    assert max(loads) - min(loads) <= max(costs)
    assert len(rounds) <= math.ceil(sum(costs) / (ranks * (budget - max(costs))))


@given(costs, ranks, budgets)
def test_ranks_run_as_many_micro_batches_and_count_each_example_once(costs, ranks, budget):
    examples = [Tokens.join(([7] * cost, Role.RESPONSE)) for cost in costs]
    shares = [
        micro_batches(examples, len, seed=0, step=1, rank=rank, ranks=ranks, budget=budget)
        for rank in range(ranks)
    ]
    assert len({len(share) for share in shares}) == 1
    assert all(batch.examples for share in shares for batch in share)
    counted = [slot for share in shares for batch in share if not batch.filler for slot in batch.slots]
    assert sorted(counted) == list(range(len(costs)))


@given(costs, st.integers(60, 128))
def test_rows_hold_their_items_apart_and_are_mostly_full(lengths, width):
    spans = [
        range(start, start + length) for start, length in zip(fill_rows(lengths, width), lengths, strict=True)
    ]
    slots = [slot for span in spans for slot in span]
    assert len(set(slots)) == len(slots)
    assert all(span[0] // width == span[-1] // width for span in spans)
    assert max(slots) // width <= 2 * sum(lengths) / width


@given(costs, budgets)
def test_runs_keep_the_order_and_fill_the_budget(costs, budget):
    runs = [costs[run] for run in runs_within(costs, budget)]
    assert [cost for run in runs for cost in run] == costs
    assert all(len(run) == 1 or 0 < sum(run) <= budget for run in runs)
    assert all(sum(run) + following[0] > budget for run, following in itertools.pairwise(runs))
