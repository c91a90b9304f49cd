"""The digits that an estimate and its uncertainty get in a table."""

import math

import pytest

from fracbp.report.blocks import ResultTable, Statistic
from fracbp.report.exports import format_rows


@pytest.mark.parametrize(
    ("statistic", "expected"),
    [
        (Statistic(0.005228, "#.4g", std=0.004824), "0.0052 ±0.0048"),
        (Statistic(25713.4, "#.4g", std=1234.5), "25,713 ±1,234"),
        (Statistic(4.21143, "#.4g", std=1e-6), "4.211 ±0.000"),
        (Statistic(4.21143, "#.4g", std=0.0), "4.211 ±0.000"),
        (Statistic(0.000293, "+#.4g", (-0.005571, 0.006198)), "+0.0003 (−0.0056 to +0.0062)"),
        (Statistic(0.000293, "+#.4g", (math.nan, math.nan)), "+0.0002930"),
        (Statistic(0.8751, ".3f", std=0.25), "0.875 ±0.250"),
        (Statistic(math.nan, "#.4g", std=math.nan), "–"),
    ],
)
def test_an_estimate_has_no_more_decimals_than_two_digits_of_its_uncertainty(statistic, expected):
    assert format_rows(ResultTable("table", "", {"score": "s"}, [[statistic]])) == [[expected]]
