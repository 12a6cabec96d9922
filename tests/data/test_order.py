from collections import Counter
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrain.data.order import ExampleOrder
from dstrain.errors import UserError
from tests.data.samples import corpora, numbered, write

prompt_lengths = st.lists(st.integers(1, 20), min_size=1, max_size=15)
batches = st.tuples(st.integers(1, 20), st.none()) | st.tuples(st.none(), st.integers(24, 90))


def mixture(sources):
    entries = [
        {
            "path": write(f"{n}.jsonl", [{"prompt": "p" * size, "response": "r"} for size in sizes]),
            "weight": weight,
        }
        for n, (sizes, weight) in enumerate(sources)
    ]
    return corpora(entries)[0]


def epoch(order, number):
    first = number * order.steps_per_epoch + 1
    return [order.examples(step).tolist() for step in range(first, first + order.steps_per_epoch)]


@settings(max_examples=40)
@given(prompt_lengths, batches, st.integers(0, 10**6))
def test_an_epoch_holds_each_example_once(sizes, batch, number):
    corpus = mixture([(sizes, None)])
    steps = epoch(ExampleOrder(corpus, 0, *batch), number)
    assert sorted(index for step in steps for index in step) == list(range(len(corpus)))
    assert all(steps)
    batch_size, batch_tokens = batch
    if batch_size:
        *whole, last = map(len, steps)
        assert set(whole) <= {batch_size} and last <= batch_size
    else:
        *whole, last = (corpus.lengths[step].sum() - batch_tokens for step in steps)
        assert max([*map(abs, whole), last]) < corpus.lengths.max()


@settings(max_examples=60)
@given(st.lists(st.tuples(prompt_lengths, st.floats(0.01, 10)), min_size=2, max_size=3), batches)
def test_a_mixture_keeps_its_shares_and_can_be_entered_at_any_step(sources, batch):
    corpus = mixture(sources)
    new_order = partial(ExampleOrder, corpus, 3, *batch)
    order = new_order()
    steps = [step for number in range(4) for step in epoch(order, number)]
    assert all(steps)
    for step in (len(steps), 1, len(steps) // 2):
        assert new_order().examples(step).tolist() == steps[step - 1]
    drawn = np.bincount([index for step in steps for index in step], minlength=len(corpus))
    for (_, weight), counts in zip(sources, np.split(drawn, corpus.starts[1:]), strict=True):
        share = weight / sum(weight for _, weight in sources)
        assert abs(counts.sum() / 4 - share * len(corpus)) <= 1
        assert counts.max() - counts.min() <= 1


def test_weights_count_examples_not_sizes():
    big, small = write("big.jsonl", numbered(90)), write("small.jsonl", numbered(10))
    corpus, _ = corpora([big, {"path": small, "weight": 3}])
    (step,) = epoch(ExampleOrder(corpus, 0, 100, None), 0)
    assert Counter(index >= 90 for index in step) == {False: 25, True: 75}


def test_epochs_and_seeds_differ():
    corpus, _ = corpora(write("rows.jsonl", numbered(30)))
    orders = [epoch(ExampleOrder(corpus, seed, 4, None), number) for seed in (0, 1) for number in (0, 1)]
    assert len(set(map(str, orders))) == 4


def test_a_step_must_have_room_for_the_longest_example():
    with pytest.raises(UserError, match="the longest example has 24 tokens"):
        ExampleOrder(mixture([([20], None)]), 0, None, 10)
