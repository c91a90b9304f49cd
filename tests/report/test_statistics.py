"""The intervals against scipy.stats, and the verdicts against simulated studies."""

import math

import numpy as np
import pytest
from scipy import stats

from fracbp.report.comparison import compare_runs
from fracbp.report.sections.comparison import compare_pairs
from fracbp.report.statistics import (
    ClaimStatus,
    Scores,
    combine_statuses,
    estimate_jackknife,
    estimate_mean,
    estimate_proportion,
    select_metric,
)
from tests.report.simulated import create_run

STUDIES, SEEDS, NOISE = 100, 10, 0.01
BASELINES = ({"name": "sgd"}, {"name": "sgd", "momentum": 0.9}, {"name": "adam"}, {"name": "other"})
FRACTIONAL = tuple({"name": f"fractional {index}", "alpha": 0.5} for index in range(7))


@pytest.mark.parametrize("comparisons", [1, 28])
@pytest.mark.parametrize("n", [2, 5, 30])
def test_a_paired_interval_is_scipys(n, comparisons):
    first, second = np.random.default_rng(n).normal(size=(2, n))
    shuffled = dict(reversed(list(enumerate(second)))) | {n: 99.0}
    metric = select_metric([create_run(first)])
    estimate = metric.estimate_gain(Scores(dict(enumerate(first))), Scores(shuffled), comparisons)
    expected = stats.ttest_rel(first, second).confidence_interval(1 - 0.05 / comparisons)
    assert (estimate.low, estimate.high, estimate.n) == pytest.approx((*expected, n))


@pytest.mark.parametrize("hits", [0, 1, 11, 20])
def test_a_proportion_has_the_exact_binomial_interval(hits):
    estimate = estimate_proportion([True] * hits + [False] * (20 - hits))
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(hits, 20).proportion_ci())


def test_the_jackknife_of_a_linear_statistic_is_students_interval():
    rows = np.random.default_rng(0).normal(size=(9, 3))
    estimate = estimate_jackknife(rows, lambda mean: mean[0] - mean[2])
    assert (estimate.low, estimate.high) == pytest.approx(
        stats.ttest_rel(rows[:, 0], rows[:, 2]).confidence_interval()
    )


def test_one_seed_gives_no_verdict():
    for estimate in (
        estimate_mean([5.0]),
        estimate_mean([-5.0]),
        estimate_mean([0.0]),
        estimate_mean([]),
        estimate_proportion([True]),
        estimate_proportion([False]),
    ):
        assert estimate.check_exceeds(0.5) == ClaimStatus.UNDECIDED


def test_a_difference_that_repeats_exactly_needs_the_sign_tests_six_seeds():
    assert estimate_mean([1 / 36] * 5).check_exceeds() == ClaimStatus.UNDECIDED
    assert [estimate_mean([0.0] * n).check_exceeds() for n in (5, 6)] == [
        ClaimStatus.UNDECIDED,
        ClaimStatus.FAILS,
    ]
    assert estimate_mean([1 / 36] * 6).check_exceeds() == ClaimStatus.HOLDS


def test_a_claim_holds_only_if_all_its_parts_do():
    holds, fails, undecided = ClaimStatus
    assert [
        combine_statuses(parts) for parts in ([holds, holds], [holds, undecided], [undecided, fails], [])
    ] == [
        holds,
        undecided,
        fails,
        undecided,
    ]


def measure_win_rates(true_gains):
    """Return the fractions of studies whose headline declares a win, and whose table declares any.

    `true_gains` are those of the fractional methods, in standard deviations of one network's score.
    """
    methods = (*BASELINES, *FRACTIONAL)
    truth = np.array([0] * len(BASELINES) + list(true_gains))[:, None]
    headlines = tables = 0
    for study in range(STUDIES):
        random = np.random.default_rng(study)
        splits = 0.05 * random.normal(size=(2, 1, SEEDS))  # shared by the methods, and far larger
        test, validation = (
            0.7 + splits + NOISE * (truth + random.normal(size=(2, len(methods), SEEDS)))
        ).tolist()
        runs = [
            create_run(*scores, **options) for *scores, options in zip(test, validation, methods, strict=True)
        ]
        metric, baseline_runs, contenders = (
            select_metric(runs),
            runs[: len(BASELINES)],
            runs[len(BASELINES) :],
        )
        headlines += compare_runs(contenders, baseline_runs, metric)[1] == "better"
        tables += any(outcome == "better" for _, outcome in compare_pairs(runs, metric).values())
    return headlines / STUDIES, tables / STUDIES


def test_with_no_true_difference_a_win_is_declared_in_under_5_percent():
    assert max(measure_win_rates([0] * 7)) <= 0.05


def test_two_standard_deviations_of_a_difference_are_found_in_one_method_of_eleven():
    assert min(measure_win_rates([2 * math.sqrt(2)] + [0] * 6)) >= 0.9
