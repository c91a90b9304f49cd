import math
from itertools import accumulate, count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fracbp.search import trisection, width_bounds

seeded = settings(derandomize=True, deadline=None, database=None)


def test_bounds_for_the_paper_example_and_mnist():
    assert width_bounds(inputs=8, outputs=2, samples=12) == (3, 13)
    assert width_bounds(784, 10, 60_000) == (9, 38)


@seeded
@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 300))
def test_bounds_match_a_literal_implementation_of_the_heuristics(n, m, k):
    regions = next(h for h in count() if sum(math.comb(h, i) for i in range(n + 1)) > k)
    widths = [regions, *(math.sqrt(n + m) + a for a in range(1, 11)), math.log2(n)]
    assert width_bounds(n, m, k) == (max(1, math.floor(min(widths))), math.floor(max(widths)))


def test_paper_rule_reproduces_the_published_seven_evaluations():
    calls = []
    result = trisection(lambda h: calls.append(h) or (h - 10.2) ** 2, 1, 20, rule="paper")
    assert sorted(calls) == [1, 7, 9, 10, 11, 13, 20]
    assert [(r.a, r.c, r.d, r.b, r.signs) for r in result.rounds] == [
        (1, 7, 13, 20, "--+"),
        (7, 9, 11, 13, "--+"),
    ]
    assert result.best == 10


@pytest.mark.parametrize(("high", "lost"), [(20, 9), (200, 149)])
def test_the_published_rule_loses_the_minimum_of_many_parabolas(high, lost):
    result = {
        m: trisection(lambda h, m=m: (h - m - 0.2) ** 2, 1, high, "paper").best for m in range(1, high + 1)
    }
    assert sum(best != m for m, best in result.items()) == lost


def test_the_adjustment_factors_widen_the_last_interval():
    result = trisection(lambda h: (h - 10.2) ** 2, 1, 20, "paper", widen=(1, 3))
    assert sorted(result.evaluated) == [1, 7, 8, 9, 10, 11, 12, 13, 14, 20]


steps = st.lists(st.integers(1, 1000), max_size=120)


@seeded
@given(steps, steps, st.integers(1, 50))
def test_bracket_is_exact_on_strictly_unimodal_curves(falls, rises, low):
    curve = [*reversed(list(accumulate(falls))), 0, *accumulate(rises)]
    calls = []
    result = trisection(lambda h: calls.append(h) or curve[h - low], low, low + len(curve) - 1)
    assert result.best == low + len(falls)
    assert len(calls) == len(set(calls)) <= 4 + 2 * math.log(len(curve), 1.5)
    assert low <= min(calls) <= max(calls) < low + len(curve)


@pytest.mark.parametrize("rule", ["bracket", "paper"])
def test_failed_widths_rank_last_and_ties_go_to_the_smallest(rule):
    assert trisection(lambda h: math.nan if h < 7 else 1.0, 1, 20, rule).best == 7


@pytest.mark.parametrize("arguments", [(5, 4), (0, 4), (1, 4, "golden")])
def test_invalid_arguments_raise(arguments):
    with pytest.raises(ValueError, match="use"):
        trisection(abs, *arguments)
