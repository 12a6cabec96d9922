import math

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from dstrain.studies.statistics import Difference, Estimate, difference, estimate

SCORES = st.integers(-10_000, 10_000).map(lambda number: number / 100)


def test_an_interval_and_a_test_by_hand():
    """With two degrees of freedom, the 97.5% point is 4.3027, and p is 1 - t / sqrt(2 + t^2)."""
    assert estimate([10, 12, 14]) == Estimate(3, 12, pytest.approx(4.302653 * 2 / math.sqrt(3)))
    found = difference({0: 11, 1: 14, 2: 17, 9: 1000}, {2: 14, 1: 12, 0: 10, 5: -1000})
    margin, p = pytest.approx(4.302653 / math.sqrt(3)), pytest.approx(1 - math.sqrt(12 / 14))
    assert found == Difference(3, 2, margin, p, "paired")


@given(st.lists(st.tuples(SCORES, SCORES), min_size=2, max_size=12))
def test_the_paired_test_is_scipys(pairs):
    assume(len({round(one - other, 6) for one, other in pairs}) > 1)
    ours, theirs = zip(*pairs, strict=True)
    found, expected = (
        difference(dict(enumerate(ours)), dict(enumerate(theirs))),
        stats.ttest_rel(ours, theirs),
    )
    assert found.p == pytest.approx(expected.pvalue)
    bounds = [found.mean - found.margin, found.mean + found.margin]
    assert bounds == pytest.approx(list(expected.confidence_interval()), abs=1e-9)


@given(st.lists(SCORES, min_size=2, max_size=12, unique=True), SCORES)
def test_a_side_without_seeds_is_a_constant(scores, constant):
    found, mirrored = (difference(*[dict(enumerate(scores)), {None: constant}][::way]) for way in (1, -1))
    assert (found.test, found.n) == ("one-sample", len(scores))
    assert found.p == pytest.approx(stats.ttest_1samp(scores, constant).pvalue) == mirrored.p
    assert mirrored.mean == -found.mean


def test_values_that_do_not_spread_give_no_interval_and_no_p():
    assert estimate([3.0]) == Estimate(1, 3.0, None)
    assert estimate([0.0, 0.0]) == Estimate(2, 0.0, None)
    assert difference({0: 1, 1: 2}, {0: 1, 1: 2}) == Difference(2, 0, None, None, "paired")
    equal_but_for_rounding = difference({0: 50.3, 1: 70.2, 2: 0.4}, {0: 50.2, 1: 70.1, 2: 0.3})
    assert equal_but_for_rounding == Difference(3, pytest.approx(0.1), None, None, "paired")
    assert difference({None: 3}, {None: 1}) == Difference(1, 2, None, None, "one-sample")


def test_what_is_not_finite_is_not_counted():
    assert estimate([1, math.nan, 3, math.inf]).n == 2
    assert estimate([math.nan]) is None
    assert difference({0: 1, 1: math.nan, 2: 5, 3: math.inf}, {0: 0, 1: 0, 2: math.nan, 3: math.inf}).n == 1
    assert difference({0: 1}, {1: 1}) is None
