import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from fracbp.config.data import DataSpec, Split
from fracbp.config.job import JobSpec, SearchSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.jobs.recording import build_result, build_trial_rows, get_sweep_objective
from fracbp.jobs.runner import run_jobs
from tests.synthetic import create_loaded_spec

QUICK = JobSpec(train=TrainSpec(30), search=SearchSpec(repeats=2, max_hidden=16), device="cpu")


def compute_result(spec):
    [replicates], device = run_jobs([spec])
    return build_result(spec, replicates, device)


def test_corrupting_a_repeats_test_targets_changes_none_of_its_choices():
    boston = load_dataset(DataSpec())
    targets = boston.targets.copy()
    targets[get_split_indices(DataSpec(), Split(1)).test] *= -50
    corrupted = create_loaded_spec("corrupted_boston", replace(boston, targets=targets))
    clean, dirty = (
        compute_result(replace(QUICK, dataset=data, repeats=2))["replicates"][1]
        for data in (DataSpec(), corrupted)
    )
    assert (dirty["hidden"], dirty["lr"], dirty["search"]["rounds"]) == (
        clean["hidden"],
        clean["lr"],
        clean["search"]["rounds"],
    )
    assert dirty["validation_error"] == pytest.approx(clean["validation_error"], rel=1e-4)
    assert dirty["metrics"]["test"]["rmse"] > 100 * clean["metrics"]["test"]["rmse"]


def test_the_search_record_matches_the_trial_rows():
    [replicates], device = run_jobs([QUICK])
    result, rows = build_result(QUICK, replicates, device), build_trial_rows(replicates)
    assert list(result["search"]["rounds"][0].values())[:4] == [3, 6, 9, 13]
    for width in result["search"]["widths"]:
        folds = [
            r for r in rows if (r["role"], r["hidden"], r["lr"]) == ("probe", width["hidden"], width["lr"])
        ]
        assert len(folds) == 2
        for name in ("train_error", "validation_error", "steps_to_converge"):
            assert width[name] == pytest.approx(np.mean([row[name] for row in folds]))
    [final] = [row for row in rows if row["role"] == "final"]
    assert (final["hidden"], final["lr"], final["fold"]) == (result["hidden"], result["lr"], None)
    assert get_sweep_objective(result) == next(
        w["score"] for w in result["search"]["widths"] if w["hidden"] == result["hidden"]
    )


def test_a_fixed_lr_and_width_get_a_validation_set_only_on_request():
    fixed = replace(QUICK, model=ModelSpec(4), optimizer=BuiltInOptimizerSpec(lr=0.05))
    assert get_sweep_objective(compute_result(fixed)) is None
    validated = compute_result(replace(fixed, dataset=DataSpec(validation=0.1)))
    assert get_sweep_objective(validated) == validated["metrics"]["validation"]["rmse"]


def test_a_diverged_job_is_strict_json_and_worst_for_a_sweeper():
    result = compute_result(
        replace(
            QUICK,
            dataset=DataSpec(validation=0.1),
            model=ModelSpec(4),
            optimizer=BuiltInOptimizerSpec(lr=1e9),
        )
    )
    stored = json.loads(json.dumps(result, allow_nan=False))
    assert stored["replicates"][0]["metrics"]["test"]["r2"] is None
    assert stored["metrics"]["test"]["r2"] == 0  # in a mean it counts as a constant prediction
    assert (result["status"], get_sweep_objective(result)) == ("diverged", math.inf)


@cache
def compute_boston_r2(**rule):
    spec = JobSpec(
        model=ModelSpec(10), optimizer=BuiltInOptimizerSpec(lr=0.08, **rule), repeats=10, device="cpu"
    )
    return compute_result(spec)["metrics"]["test"]["r2"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"name": "causal", "direction": "causal", "alpha": 2 / 9}, 0.732),
        ({"name": "anticausal", "direction": "anticausal", "alpha": 8 / 9}, 0.758),
        ({"alpha": 2 / 9}, 0.835),
        ({"alpha": 1, "blend": "sum"}, 0.813),
    ],
)
def test_boston_matches_a_separate_implementation(rule, expected):
    """The reference used other splits, so compare the improvement over SGD on the same splits."""
    plain, expected_plain = compute_boston_r2(name="sgd", alpha=1), 0.773
    assert plain == pytest.approx(expected_plain, abs=0.05)
    assert compute_boston_r2(**rule) - plain == pytest.approx(expected - expected_plain, rel=0.25)


@pytest.mark.parametrize(
    ("rule", "hidden", "low", "high"),
    [
        ({"alpha": 2 / 9, "lr": 3}, 150, 0.969, 1),
        ({"name": "causal", "direction": "causal", "alpha": 8 / 9, "lr": 2}, 100, 0.940, 0.948),
    ],
)
def test_mnist_matches_a_separate_implementation(rule, hidden, low, high, mnist_root):
    data = DataSpec("mnist", root=str(mnist_root))
    spec = JobSpec(
        data, ModelSpec(hidden), BuiltInOptimizerSpec(**rule), TrainSpec(5, 100, "squared"), device="cpu"
    )
    assert low <= compute_result(spec)["metrics"]["test"]["accuracy"] <= high
