"""The estimate of a comparison's time, against the trials that it then trains."""

import re
from pathlib import Path

import pytest

import fracbp as api
from fracbp.config.builder import build_job_spec
from fracbp.engine.scheduler import estimate_total_seconds
from fracbp.jobs.time_estimate import estimate_job_seconds, format_duration, print_time_estimate
from fracbp.storage.directory import Job

SETTINGS = {"model.hidden": 4, "search.budget": 5, "search.repeats": 2, "repeats": 2, "twin": True}


def test_the_estimate_covers_the_trials_that_train(engine):
    settings = SETTINGS | {"train.epochs": 20, "train.dtype": "float64", "optimizer": "causal"}
    api.run(settings)
    trained = [trial for group in engine.trial_groups for trial in group]
    assert {trial.role for trial in trained} == {"probe", "final", "shadow", "twin_probe", "twin"}
    expected = estimate_total_seconds(trained)
    assert estimate_job_seconds(build_job_spec(settings)) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("epochs", "side", "is_printed"),
    [(10**7, "contender", True), (10**7, None, False), (100, "contender", False)],
)
def test_only_a_long_comparison_prints_it(capsys, epochs, side, is_printed):
    spec = build_job_spec(SETTINGS | {"train.epochs": epochs, "side": side})
    print_time_estimate([Job(Path("absent"), spec=spec)])
    line = capsys.readouterr().err
    assert re.fullmatch(r"Estimated training time: roughly \d+ min on one CPU core.*\n" * is_printed, line)


def test_a_duration_has_two_significant_digits():
    assert list(map(format_duration, [20, 754, 7000, 500_000])) == ["1 min", "13 min", "120 min", "140 h"]
