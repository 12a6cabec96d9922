from collections import Counter
from functools import partial
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrain.data import order as order_module
from dstrain.data import sampling
from dstrain.data.order import ExampleOrder
from dstrain.errors import UserError
from tests.data.samples import corpora, numbered, write

prompt_lengths = st.lists(st.integers(1, 20), min_size=1, max_size=15)
batches = st.tuples(st.integers(1, 20), st.none()) | st.tuples(st.none(), st.integers(24, 90))
kinds = st.sampled_from(["shuffled", "computed"])


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(order_module, "WINDOW_EXAMPLES", 12)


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


@pytest.mark.usefixtures("small_windows")
@settings(max_examples=60)
@given(st.lists(st.tuples(prompt_lengths, st.floats(0.01, 10)), min_size=2, max_size=3), batches, kinds)
def test_a_mixture_keeps_its_shares_and_can_be_entered_at_any_step(sources, batch, kind):
    corpus = mixture(sources)
    new_order = partial(ExampleOrder, corpus, 3, *batch, kind)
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


@pytest.mark.parametrize("kind", ["shuffled", "computed"])
def test_epochs_and_seeds_differ(kind):
    corpus, _ = corpora(write("rows.jsonl", numbered(30)))
    orders = [
        epoch(ExampleOrder(corpus, seed, 4, None, kind), number) for seed in (0, 1) for number in (0, 1)
    ]
    assert len(set(map(str, orders))) == 4


def test_a_step_must_have_room_for_the_longest_example():
    with pytest.raises(UserError, match="the longest example has 24 tokens"):
        ExampleOrder(mixture([([20], None)]), 0, None, 10)


@settings(max_examples=60)
@given(st.lists(prompt_lengths, min_size=1, max_size=3), batches, st.integers(0, 10**9), st.integers(1, 50))
def test_a_computed_epoch_holds_each_example_once(sources, batch, number, window):
    corpus = mixture([(sizes, None) for sizes in sources])
    with mock.patch.object(order_module, "WINDOW_EXAMPLES", window):
        steps = epoch(ExampleOrder(corpus, 0, *batch, "computed"), number)
    assert sorted(index for step in steps for index in step) == list(range(len(corpus)))
    assert all(steps)
    assert len(steps) == ExampleOrder(corpus, 0, *batch, "shuffled").steps_per_epoch
    if batch[0]:
        assert {len(step) for step in steps[:-1]} <= {batch[0]}


def test_computed_steps_have_about_the_tokens_asked_for_and_mix_the_sources():
    lengths = np.random.default_rng(0).lognormal(3, 1, 9000).clip(1, 300).astype(int)
    corpus = mixture([(np.sort(own).tolist(), None) for own in np.split(lengths, 3)])
    steps = epoch(ExampleOrder(corpus, 0, None, 8000, "computed"), 0)
    assert "lengths" not in vars(corpus)
    assert all(0.9 < corpus.lengths[step].sum() / 8000 < 1.1 for step in steps)
    assert all(np.bincount(np.array(step) // 3000).min() > len(step) / 5 for step in steps)


def released_epoch(corpus, seed, number, batch_size, batch_tokens):
    """An epoch by the rule of the first release, with whole arrays."""
    members = []
    for source, (start, size, quota) in enumerate(
        zip(corpus.starts, corpus.sizes, corpus.quotas, strict=True)
    ):
        cycle = np.random.RandomState([seed, source, 1]).permutation(size)
        drawn = cycle[np.arange(number * quota, (number + 1) * quota) % size]
        members += (start + (np.arange(size) if corpus.quotas == corpus.sizes else drawn)).tolist()
    shuffled = np.random.RandomState([seed, number]).permutation(members)
    sizes, step_size = (
        corpus.lengths if batch_tokens else np.ones(len(corpus), int),
        batch_tokens or batch_size,
    )
    parts = zip(np.split(sizes, corpus.starts[1:]), corpus.quotas, strict=True)
    usual = sum(int(own.sum()) * quota // len(own) for own, quota in parts)
    ends, steps = sizes[shuffled].cumsum(), np.arange(-(-usual // step_size) + 1)
    cuts = ends.searchsorted(steps * step_size * (ends[-1] / usual), side="right")
    cuts[-1] = len(ends)
    cuts = steps + np.maximum.accumulate(cuts - steps).clip(max=len(ends) - steps[-1])
    return [shuffled[first:stop].tolist() for first, stop in pairwise(cuts)]


@settings(max_examples=60)
@given(
    st.lists(st.tuples(prompt_lengths, st.none() | st.floats(0.01, 10)), min_size=1, max_size=3),
    batches,
    st.integers(0, 50),
)
def test_a_small_corpus_keeps_the_order_of_the_release(sources, batch, number):
    corpus = mixture(sources)
    assert epoch(ExampleOrder(corpus, 5, *batch), number) == released_epoch(corpus, 5, number, *batch)


def test_only_a_large_corpus_gets_the_computed_order_and_only_if_the_run_is_new(monkeypatch):
    corpus, _ = corpora(write("rows.jsonl", numbered(30)))
    shuffled, computed = (
        epoch(ExampleOrder(corpus, 0, 4, None, kind), 0) for kind in ("shuffled", "computed")
    )
    assert shuffled != computed
    for most, kind, expected in [(30, "auto", shuffled), (29, "auto", computed), (29, "shuffled", shuffled)]:
        monkeypatch.setattr(sampling, "MOST_SHUFFLED", most)
        assert epoch(ExampleOrder(corpus, 0, 4, None, kind), 0) == expected
