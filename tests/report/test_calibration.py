"""Small, seeded versions of the calibration benchmark. Each limit allows for the binomial error."""

from dataclasses import replace

import pytest
from scipy import stats

from scripts.benchmarks import calibration

STUDIES = 40
MAX_RATE = stats.binom.ppf(0.99, STUDIES, 0.05) / STUDIES


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("no difference", "auto"),
        ("no difference, exponential noise", "10"),
        ("at the margin", "auto"),
        ("1 point of accuracy, 178 re-split rows", "10"),
        ("0.01 of R², 178 re-split rows", "10"),
        ("gains 0.02, diverges in 5% of seeds", "60"),
    ],
)
def test_false_verdicts_are_rare(name, policy):
    case = replace(calibration.CASES[name], policies=(policy,))
    assert sum(calibration.measure_error_rates(case, STUDIES)[policy].values()) <= MAX_RATE


def test_auto_has_more_power_than_ten_seeds_at_95_percent():
    plain, _, sequential, _ = calibration.measure_power(0.5, 20)
    assert plain < 0.6 and sequential >= 0.9


def test_the_overall_interval_covers():
    assert calibration.measure_overall_coverage("normal, mean 1, sd 3", STUDIES) >= 1 - MAX_RATE


def test_the_interval_covers_on_one_resplit_sample_where_students_does_not():
    results = calibration.measure_resplit_coverage("ridge and kNN", 15, truth_batches=15)
    assert results["Student's, 95%"][0] <= 0.7 and results["fracbp, 95%"][0] >= 0.85
