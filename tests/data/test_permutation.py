import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.permutation import key_of, permuted


@given(st.integers(1, 5000), st.integers(0, 2**32 - 1))
def test_every_item_comes_once(size, seed):
    assert np.array_equal(np.sort(permuted(np.arange(size), size, key_of(seed))), np.arange(size))


@given(st.integers(10**6, 2**40), st.integers(0, 2**32 - 1), st.floats(0, 1))
def test_a_huge_permutation_can_be_entered_anywhere(size, seed, place):
    positions = int(place * (size - 2000)) + np.arange(2000)
    items = permuted(positions, size, key_of(seed))
    assert len(set(items.tolist())) == 2000
    assert 0 <= items.min() < 0.02 * size < 0.98 * size < items.max() < size
    assert permuted(positions[7:8], size, key_of(seed)).tolist() == [items[7]]


def test_each_position_may_have_its_own_size_and_key():
    sizes, seeds = np.array([3, 700, 2**33, 1]), np.arange(4)
    alone = [
        permuted(np.array([0]), size, key_of(9, seed))[0] for size, seed in zip(sizes, seeds, strict=True)
    ]
    assert permuted(np.zeros(4, int), sizes, key_of(9, seeds)).tolist() == alone


def test_every_order_of_four_is_about_equally_likely():
    draws = 24_000
    items = permuted(np.tile(np.arange(4), draws), 4, key_of(np.arange(draws).repeat(4)))
    _, counts = np.unique(items.reshape(draws, 4), axis=0, return_counts=True)
    assert len(counts) == 24
    assert ((counts - 1000) ** 2 / 1000).sum() < 50  # chi-squared with 23 degrees of freedom, at p = 0.001


def test_neighbours_land_far_apart():
    items = permuted(np.arange(50_000), 400_000_000, key_of(0, 0, 0))
    assert abs(np.corrcoef(items[:-1], items[1:])[0, 1]) < 0.02
    assert np.ptp(np.bincount(items // 40_000_000)) < 400


def test_the_order_never_changes():
    """A resumed run relies on it."""
    assert permuted(np.arange(4), 400_000_000, key_of(42, 0, 1)).tolist() == [
        273345407,
        377116694,
        127347686,
        80460434,
    ]
