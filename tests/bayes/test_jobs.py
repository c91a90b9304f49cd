"""Whole jobs, from the config files' defaults."""

import math
from dataclasses import replace

import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from fracbp.config.data import SurfaceSpec
from fracbp.config.job import EvidenceSpec, HMCSpec
from fracbp.data.builtin import evaluate_surface
from fracbp.data.loading import load_dataset
from fracbp.errors import UserError
from fracbp.jobs.recording import build_result
from fracbp.jobs.runner import run_jobs
from scripts.benchmarks.regression import compose_job, create_standard_splits
from tests.bayes.helpers import register_table


def run_job(job):
    [replicates], device = run_jobs([job])
    return build_result(job, replicates, device)


def test_the_surface_has_the_papers_grid_and_values():
    dataset = load_dataset(SurfaceSpec())
    assert (len(dataset.inputs), dataset.test_rows) == (25 + 41**2, 41**2)
    assert sorted(set(dataset.inputs[:25].flat)) == [0, 0.25, 0.5, 0.75, 1]
    expected = (0.8 + 0.35 * math.sin(1.2 * math.pi)) * 1.5 * math.sin(1.3 * math.atan(4 / 3))
    assert evaluate_surface(np.array(0.6), np.array(0.8), 1.2) == pytest.approx(expected)
    with pytest.raises(UserError, match="grid=1"):
        SurfaceSpec(grid=1)


@pytest.mark.parametrize("spec", [EvidenceSpec, HMCSpec])
@pytest.mark.parametrize("dataset", ["boston", "mnist"])
def test_config_files_match_spec_defaults(spec, dataset):
    job = compose_job(f"optimizer={spec.name} dataset={dataset}")
    assert job.search == spec.search or dataset == "mnist"  # which has search settings of its own
    assert (job.optimizer, job.train, replace(job.model, hidden=job.width)) == (
        spec(),
        spec.train,
        spec.model,
    )


def test_bayesian_training_beats_back_propagation_on_the_surface():
    plain, evidence, hmc = (
        run_job(compose_job(f"dataset=surface model.hidden=12 {overrides}"))["metrics"]["test"]["rmse"]
        for overrides in (
            "optimizer=sgd optimizer.lr=0.1",
            "optimizer=evidence",
            "optimizer=hmc train.epochs=500",
        )
    )
    print(f"BP {plain:.4f}, evidence {evidence:.4f}, HMC {hmc:.4f}")
    assert evidence <= min(0.025, plain / 3)
    assert hmc < plain


@pytest.mark.parametrize("inputs", [2, 5])
def test_evidence_finds_the_width_and_noise_of_a_four_unit_network(inputs):
    optimizer = "optimizer=evidence optimizer.restarts=2 train.epochs=45"
    job, measurements = compose_job(f"{optimizer} search=exhaustive search.low=1 search.high=12"), []
    for seed in range(10):
        rng = np.random.default_rng([inputs, seed])
        x = rng.normal(size=(1200, inputs))
        y = np.tanh(x @ rng.normal(size=(inputs, 4)) + rng.normal(size=4)) @ rng.normal(size=4)
        data = register_table(f"teacher_{inputs}_{seed}", x, y + 0.1 * rng.normal(size=1200), test_rows=1000)
        result = run_job(replace(job, dataset=data, seed=seed))
        measurements.append(
            (result["hidden"], result["metrics"]["noise"], result["metrics"]["test"]["coverage"])
        )
        assert sum(width["probability"] for width in result["search"]["widths"]) == pytest.approx(1)
        assert "validation" not in result["metrics"]
    widths, noise, coverage = np.array(measurements).T
    print(f"widths {widths}, noise {noise.mean():.4f}, coverage {coverage.mean():.4f}")
    assert ((widths >= 2) & (widths <= 6)).sum() >= 8
    assert np.abs(noise / 0.1 - 1).mean() < 0.15
    assert 0.92 <= coverage.mean() <= 0.98


@pytest.mark.parametrize("overrides", ["optimizer=evidence", "optimizer=hmc model.hidden=8 train.epochs=60"])
def test_a_curved_boundary_is_found_with_calibrated_probabilities(overrides):
    x, y = make_moons(1150, noise=0.25, random_state=0)
    job = replace(
        compose_job(overrides), dataset=register_table("moons", x, y, classes=[0, 1], test_rows=1000)
    )
    result = run_job(job)
    linear = LogisticRegression().fit(x[:150], y[:150])
    assert result["metrics"]["test"]["accuracy"] > linear.score(x[150:], y[150:]) + 0.04
    assert result["metrics"]["test"]["log_likelihood"] > -0.8 * log_loss(
        y[150:], linear.predict_proba(x[150:])
    )


def test_standard_splits_are_nine_to_one():
    (train, test), (_, other) = create_standard_splits(506, 2)
    assert (len(train), sorted([*train, *test])) == (455, list(range(506)))
    assert set(test) != set(other)
