"""The sequential design, the intervals' parts, the positive control and the overall verdict."""

import math
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from fracbp.report.comparison import build_verdict_rows, compute_verdict
from fracbp.report.formatting import format_level
from fracbp.report.overall import compute_overall_verdict, compute_task_scores, list_task_differences
from fracbp.report.records import Holdout
from fracbp.report.sequential import SEED_COUNTS, get_error_rate, get_next_seed_count
from fracbp.report.statistics import select_best_runs
from fracbp.report.uncertainty import Uncertainty, estimate_row_covariance, estimate_skewness
from fracbp.storage.metrics import MetricSet
from scripts.benchmarks import calibration
from scripts.benchmarks.calibration import create_run

NOISE = stats.norm.ppf(np.arange(1, 11) / 11)  # symmetric, so that the skewness is 0


def create_pair(differences, **options):
    baseline = np.full(len(differences), 0.8)
    return [
        create_run("contender", baseline + differences, **options),
        create_run("baseline", baseline, **options),
    ]


def replace_positive_control(runs, deficit):
    """Make the baseline's positive control lose by `deficit`, or remove it."""
    for number, seed in runs[1].seeds.items():
        control = {} if deficit is None else {"test_r2": seed.metrics["test_r2"] - deficit}
        runs[1].seeds[number] = replace(seed, positive_control=control)
    return runs


def test_every_path_through_the_looks_spends_at_most_5_percent():
    for start in range(1, 200):
        counts = [start]
        while count := get_next_seed_count(counts[-1]):
            counts.append(count)
        assert set(counts[1:]) <= set(SEED_COUNTS) and counts[-1] == max(start, 160)
        assert sum(get_error_rate(count) for count in counts if count > 1) <= 0.05


@pytest.mark.parametrize(("repeats", "level", "text"), [(1, 0.975, "97.5% CI"), (2, 0.995, "99.5% CI")])
def test_a_verdict_states_the_level_of_its_interval(repeats, level, text):
    differences = 0.05 * np.tile(NOISE, repeats)
    verdict = compute_verdict(create_pair(differences))
    assert verdict.interval == pytest.approx(stats.ttest_1samp(differences, 0).confidence_interval(level))
    assert verdict.level == level and text in verdict.message
    assert (format_level(0.95), format_level(1 - 0.005 / 36)) == ("95%", "99.9861%")


def test_the_advised_seed_count_is_the_first_look_with_enough_power():
    differences = 0.025 + 0.05 * NOISE
    verdict = compute_verdict(create_pair(differences))

    def compute_power(n):
        noncentrality = differences.mean() / differences.std(ddof=1) * math.sqrt(n)
        return stats.nct.sf(stats.t.ppf(0.9975, n - 1), n - 1, noncentrality)

    expected = next(n for n in SEED_COUNTS[1:] if compute_power(n) >= 0.8)
    assert (verdict.outcome, verdict.seeds_needed, verdict.is_final) == ("undecided", expected, False)
    assert f"{expected} seeds would probably decide it" in verdict.message

    few = compute_verdict(create_pair(np.array([0.02, 0.03])))
    assert (few.outcome, few.seeds_needed, few.is_final) == ("undecided", None, False)
    assert "2 seeds are too few to estimate" in few.message and "probably" not in few.message

    noisy = compute_verdict(create_pair(0.1 * NOISE))
    assert (noisy.seeds_needed, noisy.is_final) == (None, False)
    assert compute_verdict(create_pair(0.1 * np.tile(NOISE, 16))).is_final


@pytest.mark.parametrize(("metric", "scale"), [("accuracy", 100), ("r2", 1)])
def test_equal_scores_on_few_rows_have_the_exact_binomial_interval(metric, scale):
    verdict = compute_verdict(create_pair(np.zeros(10), metric=metric, holdout=Holdout(36, 36)))
    bound = scale * stats.binomtest(0, 36).proportion_ci(0.975).high
    assert verdict.interval == pytest.approx((-bound, bound))
    assert (verdict.outcome, verdict.is_final, verdict.seeds_needed) == ("undecided", True, None)
    assert "36 distinct test samples" in verdict.message and "more seeds would not help" in verdict.message
    many_rows = create_pair(np.zeros(10), metric=metric, holdout=Holdout(10_000, 10_000))
    assert compute_verdict(many_rows).outcome == "equivalent"


def test_the_distinct_row_count_matches_random_splits():
    random = np.random.default_rng(0)
    counts = [len(np.unique(random.random((10, 178)).argsort(1)[:, :36])) for _ in range(100)]
    assert Holdout(36, 178).count_rows(10) == pytest.approx(np.mean(counts), abs=1.5)
    assert (Holdout(36, 36).count_rows(10), Holdout(36, None).count_rows(10)) == (36, 360)


def test_the_row_covariance_of_equal_blocks_matches_a_loop_over_seed_pairs():
    random = np.random.default_rng(0)
    differences = random.normal(size=20) + random.normal(size=(6, 20))
    centered = differences - differences.mean()
    expected = np.mean([first @ second for first, second in permutations(centered, 2)]) / (20 * 19)
    assert estimate_row_covariance(differences, np.full((6, 20), 5)) == pytest.approx(expected)


def test_skewness_widens_only_the_side_of_the_longer_tail():
    values = -np.random.default_rng(0).exponential(size=30)
    assert estimate_skewness(values) == pytest.approx(stats.skew(values, bias=False))
    uncertainty = Uncertainty(values.var(ddof=1), estimate_skewness(values))
    lower, upper = (uncertainty.compute_half_width(30, 0.025, side) for side in (-1, 1))
    assert lower > 1.1 * upper and upper == pytest.approx(stats.t.ppf(0.975, 29) * stats.sem(values))


def test_a_verdict_states_failures_and_a_win_bounds_their_rate():
    differences = 0.02 + 0.001 * NOISE
    win = compute_verdict(create_pair(differences))
    bound = stats.binomtest(0, 10, alternative="less").proportion_ci().high
    assert win.outcome == "better" and f"failure rate is at most {bound:.0%}" in win.message
    assert "0 of 10 runs for the former and 0 of 10" in win.message and "below the margin" not in win.message
    differences[:3] = math.nan
    failing = compute_verdict(create_pair(differences))
    assert failing.failures == (3, 0) and "3 of 10 runs for the former and 0 of 10" in failing.message
    assert failing.gain < -0.2 and failing.median_gain == pytest.approx(0.02, abs=0.001)


@pytest.mark.parametrize(("sign", "outcome"), [(1, "better"), (-1, "worse")])
def test_a_verdict_says_when_the_difference_may_be_below_the_margin(sign, outcome):
    verdict = compute_verdict(create_pair(sign * 0.012 + 0.005 * NOISE))
    assert verdict.outcome == outcome and "may be below the margin of 0.01" in verdict.message


@pytest.mark.parametrize(
    ("deficit", "outcome", "is_final", "reason"),
    [
        (0.3, "equivalent", True, "is equivalent to"),
        (0.001, "undecided", True, "twentieth of its steps, does not lose"),
        (None, "undecided", False, "no positive control"),
    ],
)
def test_equivalence_needs_a_positive_control_that_loses(deficit, outcome, is_final, reason):
    verdict = compute_verdict(replace_positive_control(create_pair(0.001 * NOISE), deficit))
    assert (verdict.outcome, verdict.is_final) == (outcome, is_final) and reason in verdict.message


def test_a_row_names_the_per_seed_best_baseline_and_not_the_most_selected():
    runs = calibration.simulate_selection(np.random.default_rng(0))
    [several], [single] = (build_verdict_rows({"": compute_verdict(each)}) for each in (runs, runs[:2]))
    assert (several["contender"], several["baseline"]) == ("contender", "best of 3 baselines per seed")
    assert single["baseline"] == "first"


@pytest.mark.parametrize(("status", "is_selected"), [("collapsed", True), ("diverged", False)])
def test_a_status_that_a_tasks_test_metric_may_decide_selects_nothing(status, is_selected):
    metric_set = MetricSet.from_record(
        {"name": "t", "metrics": [{"name": "r2", "maximize": True, "margin": 1}]}
    )
    best, other = (replace(create_run("baseline", np.array([0.8])), metric_set=metric_set) for _ in range(2))
    best.seeds[0] = replace(best.seeds[0], status=status, validation_error=0.1)
    other.seeds[0] = replace(other.seeds[0], validation_error=0.2)
    assert (select_best_runs([other, best])[0] is best) == is_selected


def judge_tasks(gains, std=0.001, insensitive_count=0):
    pairs = [create_pair(gain + std * NOISE) for gain in gains]
    for pair in pairs[:insensitive_count]:
        replace_positive_control(pair, 0.0)
    return {f"task {index}": compute_verdict(pair) for index, pair in enumerate(pairs)}


def test_the_overall_interval_is_students_over_clipped_margins():
    verdicts = judge_tasks([0.15, 0.04, 0.05, 0.03, 0.06, 0.02])
    overall, margins = compute_overall_verdict(verdicts), [10, 4, 5, 3, 6, 2]
    assert [each.mean for each in list_task_differences(verdicts)] == pytest.approx(margins)
    assert overall.interval == pytest.approx(stats.ttest_1samp(margins, 0).confidence_interval(overall.level))
    assert overall.outcome == "better" and "97.5% CI" in overall.message and "0 of 60" in overall.message


def test_an_overall_verdict_needs_six_tasks_with_the_same_methods():
    verdicts = judge_tasks([0.05] * 6)
    assert compute_overall_verdict(verdicts).outcome == "better"
    other = verdicts | {"task 0": replace(verdicts["task 0"], methods=("other", "baseline"))}
    assert "same methods" in compute_overall_verdict(other).message
    del verdicts["task 0"]
    few = compute_overall_verdict(verdicts)
    assert few.outcome is None and "needs more tasks" in few.message


def test_an_undecided_overall_verdict_says_whether_seeds_would_help():
    gains = np.array([-1, 1, -2, 2, -3, 3]) * 0.01
    precise, noisy = (compute_overall_verdict(judge_tasks(gains, std)) for std in (0.001, 0.1))
    assert precise.is_final and "more tasks would help, but more seeds would not" in precise.message
    assert not noisy.is_final and "repeats=20 would help" in noisy.message


def test_seeds_are_rarely_called_useless_where_all_tasks_share_one_gain():
    samples = np.random.default_rng(0).normal(0.01, 0.06, (40, 6, 10))
    studies = [
        {str(index): compute_verdict(create_pair(row)) for index, row in enumerate(each)} for each in samples
    ]
    assert sum("seeds would not" in compute_overall_verdict(each).message for each in studies) <= 2


def test_ties_on_few_test_rows_give_no_overall_equivalence():
    tie = compute_verdict([replace(run, holdout=Holdout(36, 178)) for run in create_pair(np.zeros(10))])
    overall = compute_overall_verdict(dict.fromkeys("abcdef", tie))
    assert overall.outcome == "undecided"
    assert overall.interval[1] == pytest.approx(tie.interval[1] / tie.margin / math.sqrt(6))


def test_a_task_whose_positive_control_does_not_lose_gives_no_overall_equivalence():
    gains = 0.001 * NOISE[2:8]
    assert compute_overall_verdict(judge_tasks(gains)).outcome == "equivalent"
    blocked = compute_overall_verdict(judge_tasks(gains, insensitive_count=1))
    assert blocked.outcome == "undecided" and "undertrained baseline loses on task 0" in blocked.message
    diluted = judge_tasks([0] * 12 + [-0.02, 0.02] * 3, insensitive_count=12)
    assert compute_overall_verdict(diluted).outcome == "undecided"


def test_scores_and_ranks_match_numpy_and_scipy():
    scores = np.array([[0.5, 0.6, 1.0], [0.9, math.nan, 0.9], [1.0, 0.6, 0.5], [0.8, 0.8, 0.8]])
    [task] = compute_task_scores([create_run(f"m{index}", row) for index, row in enumerate(scores)]).values()
    methods, imputed = task.methods.values(), np.nan_to_num(scores)
    assert [each.mean for each in methods] == pytest.approx(imputed.mean(1))
    assert [each.median for each in methods] == pytest.approx(np.median(imputed, axis=1))
    assert [each.rank for each in methods] == list(stats.rankdata(-imputed.mean(1).round(9)))
    assert [each.failure_count for each in methods] == [0, 1, 0, 0]
