from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data import corpus, portion, sampling
from dstrain.data.cache import derived
from dstrain.data.cache.arrays import Damaged, StoredArray
from dstrain.data.order import ExampleOrder
from dstrain.data.portion import Portion
from dstrain.data.sampling import capped, capped_in_blocks, hold_out_bar
from dstrain.errors import UserError
from tests.data.samples import corpora, numbered, spelt, write, zero

caps = given(
    st.lists(st.integers(0, 3), min_size=1, max_size=60),
    st.none() | st.integers(1, 9),
    st.none() | st.integers(1, 20),
    st.integers(0, 9),
)


@caps
def test_a_small_source_keeps_the_sample_of_the_release(tasks, per_task, overall, seed):
    seen, kept = Counter(), []
    for number in np.random.RandomState(seed).permutation(len(tasks)):
        seen[tasks[number]] += 1
        kept += [number] * (seen[tasks[number]] <= (per_task or len(tasks)))
    with mock.patch.object(sampling, "BLOCK", 7):
        assert capped(np.array(tasks), per_task, overall, seed).tolist() == sorted(kept[:overall])


@caps
def test_computed_caps_keep_as_many_as_they_allow_whatever_the_blocks(tasks, per_task, overall, seed):
    def sample(blocks):
        own = np.array_split(np.array(tasks), blocks)
        return np.concatenate([*capped_in_blocks(own, np.bincount(tasks), per_task, overall, seed)]).tolist()

    kept = sample(1)
    allowed = sum(min(count, per_task or count) for count in Counter(tasks).values())
    assert len(kept) == min(allowed, overall or allowed)
    assert kept == sorted(set(kept)) == sample(5)
    assert max(Counter(tasks[number] for number in kept).values()) <= (per_task or len(tasks))


def test_computed_caps_favour_no_example():
    tasks = np.arange(40) % 2
    draws = [next(capped_in_blocks([tasks], [20, 20], 10, 10, seed)) for seed in range(400)]
    assert 65 < np.bincount(np.concatenate(draws)).min() <= np.bincount(np.concatenate(draws)).max() < 135


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 5), min_size=1), st.floats(0.001, 0.999))
def test_the_hold_out_takes_the_lowest_draws(draws, fraction):
    expected = sorted(draws)[max(round(fraction * len(draws)), 1) - 1]
    blocks = np.array_split(np.array(draws, np.uint64), 3)
    if expected == max(draws):
        with pytest.raises(UserError, match="leaves none"):
            hold_out_bar(lambda: blocks, fraction)
    else:
        assert hold_out_bar(lambda: blocks, fraction) == expected


def mixture(**data):
    sources = [
        {"path": "a.jsonl", "weight": 1, "max_per_task": 150},
        {"path": "b.jsonl", "weight": 3, "max_examples": 90},
        {"path": "c.jsonl", "weight": 1},
    ]
    return corpora(sources, **{"valid_fraction": 0.1, **data})


def all_about(train, valid, kind):
    order = ExampleOrder(train, 0, None, 200, kind)
    steps = [order.examples(step).tolist() for step in (1, 999)]
    return [
        steps,
        *((spelt(own), own.summary, own.statistics, own.used_ids().tolist()) for own in (train, valid)),
    ]


@pytest.fixture
def large(monkeypatch):
    """Three sources, and a function from which on they count as a large corpus."""
    write("a.jsonl", numbered(700, task="big") + numbered(20, "s", task="small"))
    write("b.jsonl", numbered(200, "b"))
    write("c.jsonl", numbered(60, "c"))

    def switch():
        monkeypatch.setattr(corpus, "MOST_IN_MEMORY", 10)
        monkeypatch.setattr(portion, "BLOCK", 64)

    return switch


@pytest.mark.parametrize("kind", ["shuffled", "computed"])
def test_a_corpus_on_disk_equals_one_in_memory(large, kind):
    expected = all_about(*mixture(order=kind), kind)
    assert not Path("cache/indexes").exists()
    large()
    train, valid = mixture(order=kind)
    assert all(isinstance(own.selection, StoredArray) for own in train.portions)
    assert all_about(train, valid, kind) == expected
    assert (len(train), len(valid)) == (288, 32)
    first = train.portions[0]
    assert np.array_equal(first.entry.index["length"][first.chosen], train.lengths[: len(first)])


@pytest.mark.parametrize("kind", ["shuffled", "computed"])
def test_a_second_start_makes_no_pass_over_the_examples(large, kind, monkeypatch):
    large()
    expected = all_about(*mixture(order=kind), kind)
    monkeypatch.setattr(Portion, "blocks", None)
    monkeypatch.setattr(corpus, "reduce", None)
    assert all_about(*mixture(order=kind), kind) == expected


def test_other_settings_do_not_get_what_was_stored(large):
    changes = [{}, {"seed": 1}, {"valid_fraction": 0.2}, {"max_per_task": 50}, {"order": "computed"}]
    expected = [mixture(**change)[0].fingerprint for change in changes]
    large()
    assert [mixture(**change)[0].fingerprint for change in changes] == expected
    assert len(set(expected)) == len(changes)
    weighted = [corpora([{"path": "a.jsonl", "weight": w}, "b.jsonl"])[0].fingerprint for w in (1, 2)]
    assert len(set(weighted)) == 2


@pytest.mark.parametrize("name", ["numbers.bin", "manifest.json"])
def test_a_damaged_selection_is_made_again(large, name):
    large()
    expected = all_about(*mixture(), None)
    for path in Path("cache/indexes").glob(f"*/{name}"):
        zero(path, 40, 16)
    assert all_about(*mixture(), None) == expected


def test_a_large_damaged_selection_is_named_when_it_is_read(large, monkeypatch):
    large()
    monkeypatch.setattr(derived, "VERIFIED_BYTES", 0)
    expected = spelt(train := mixture()[0])
    zero(train.portions[0].selection.path, 40, 16)
    with pytest.raises(Damaged, match=r"numbers\.bin fails its checksum"):
        spelt(mixture()[0])
    assert spelt(mixture()[0]) == expected


def test_a_read_only_cache_takes_other_caps(large, monkeypatch, caplog):
    expected = spelt(mixture()[0])
    large()
    monkeypatch.setattr(derived.os, "access", lambda *_: False)  # root may write anywhere
    assert spelt(mixture()[0]) == expected
    assert "is read-only, so each start works out the caps again" in caplog.text
