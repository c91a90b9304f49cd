import io
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats

from fracbp.bayes import evidence, hmc
from fracbp.config.data import DataSpec, Split
from fracbp.config.job import COMMITTEES, EvidenceSpec, HMCSpec
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.errors import UserError
from fracbp.prediction import predict
from tests.bayes.helpers import (
    QUICK_EVIDENCE,
    QUICK_HMC,
    create_trial,
    finish_training,
    register_table,
    run_trial,
    start_training,
)
from tests.synthetic import create_synthetic_data

each_optimizer = pytest.mark.parametrize("optimizer", [QUICK_EVIDENCE, QUICK_HMC], ids=["evidence", "hmc"])
X = np.random.default_rng(0).normal(size=(150, 3))
NOISE = np.random.default_rng(1).normal(size=(150, 2))
Y = np.sin(X[:, 0]) + 0.1 * NOISE[:, 0]
TWO_TARGETS = register_table("two", X, np.c_[100 + 20 * Y, X[:, 1] + 0.5 * NOISE[:, 1]])
WINE = DataSpec("wine")


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def get_test_set(data):
    dataset, rows = load_dataset(data), get_split_indices(data, Split()).test
    return dataset.inputs[rows], dataset.targets[rows]


@each_optimizer
@pytest.mark.parametrize("data", [TWO_TARGETS, WINE], ids=["regression", "classes"])
@pytest.mark.parametrize("stop", [7, 22])
def test_resuming_is_bit_identical(optimizer, data, stop, device):
    trial = create_trial(data, optimizer, epochs=30)
    first, second = start_training(trial, device), start_training(trial, device)
    for _ in range(stop):
        first.advance()
    state = first.state_dict()
    expected = finish_training(first)
    second.load_state_dict(save_and_load(state))
    actual = finish_training(second)
    assert (actual.metrics, actual.curves) == (expected.metrics, expected.curves)
    assert torch.equal(actual.model["weights"], expected.model["weights"])


@pytest.mark.gpu
@each_optimizer
@pytest.mark.parametrize(
    ("data", "hidden"), [(TWO_TARGETS, 3), (WINE, 3), (create_synthetic_data(30, 8, 1), 9)]
)
def test_a_gpu_agrees_with_the_cpu(optimizer, data, hidden):
    settings = {"epochs": 20, "dtype": "float64"}
    on_cpu = run_trial(data, optimizer, hidden, **settings).metrics
    on_gpu = run_trial(data, optimizer, hidden, device=torch.device("cuda"), **settings).metrics
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3, abs=1e-6)


@each_optimizer
def test_the_saved_model_gives_the_reported_error_and_coverage(optimizer):
    result, (x, y) = (
        run_trial(TWO_TARGETS, optimizer, 5, epochs=120 if optimizer is QUICK_EVIDENCE else 600),
        get_test_set(TWO_TARGETS),
    )
    mean, std = predict(save_and_load(result.model), x)
    assert np.sqrt(np.mean((mean - y) ** 2)) == pytest.approx(result.metrics["test_rmse"], rel=1e-4)
    assert np.mean(np.abs(mean - y) <= 1.96 * std) == pytest.approx(result.metrics["test_coverage"])
    assert [result.metrics["noise/y0"], result.metrics["noise/y1"]] == pytest.approx([2, 0.5], rel=0.3)
    assert (predict(result.model, 10 * x).std.mean(0) > std.mean(0)).all()
    assert result.curves["test/rmse"][-1] == result.metrics["test_rmse"]
    assert {len(values) for values in result.curves.values()} == {len(result.steps)}


@each_optimizer
def test_the_saved_model_gives_class_probabilities(optimizer):
    result, (x, y) = run_trial(WINE, optimizer, epochs=60), get_test_set(WINE)
    probabilities, std = predict(save_and_load(result.model), x)
    assert std is None
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert np.mean(probabilities.argmax(1) == y) == result.metrics["test_accuracy"] > 0.9
    expected = np.log(probabilities[np.arange(len(y)), y]).mean()
    assert result.metrics["test_log_likelihood"] == pytest.approx(expected, rel=1e-4)


def test_log_likelihood_and_evidence_are_in_the_targets_units():
    spec = replace(QUICK_EVIDENCE, committee="best")
    data, scaled = register_table("plain", X, Y), register_table("scaled", X, 1000 * Y)
    result, (x, y) = run_trial(data, spec, epochs=30), get_test_set(data)
    metrics, other = result.metrics, run_trial(scaled, spec, epochs=30).metrics
    assert metrics["test_log_likelihood"] == pytest.approx(
        stats.norm.logpdf(y, *predict(result.model, x)).mean()
    )
    assert other["log_evidence"] == pytest.approx(metrics["log_evidence"] - 120 * math.log(1000))
    assert -result.score == metrics["best_fit_log_likelihood"] + metrics["log_occam_factor"]


def test_committee_setting_selects_mixture_weights():
    data, x = register_table("plain", X, Y), X[:9] * 3
    trainings = {
        c: start_training(create_trial(data, replace(QUICK_EVIDENCE, committee=c), epochs=20))
        for c in COMMITTEES
    }
    models = {committee: finish_training(training).model for committee, training in trainings.items()}
    model_keys = ("weights", "noise_precision", "covariance_factor")
    predictions = [
        predict(models["equal"] | {key: models["equal"][key][[i]] for key in model_keys}, x) for i in range(3)
    ]
    means, stds = np.array(predictions).swapaxes(0, 1)
    evidences = trainings["equal"].fit.gaussian.log_evidence.numpy()[:, None, None] + 0 * means
    proportions = {
        "equal": 1 + 0 * means,
        "precision": stds**-2,
        "evidence": np.exp(evidences),
        "best": evidences == evidences.max(),
    }
    for committee in COMMITTEES:
        np.testing.assert_allclose(
            predict(models[committee], x).mean, np.average(means, 0, proportions[committee])
        )


@each_optimizer
def test_tuning_trial_does_not_read_the_test_set(optimizer):
    corrupted = np.where(np.arange(150) < 120, Y, np.nan)
    one, other = (
        run_trial(
            register_table(name, X, y, test_rows=30), optimizer, role="probe", split=Split(0, 0.2), epochs=20
        )
        for name, y in {"fixed": Y, "corrupted": corrupted}.items()
    )
    assert one.metrics == other.metrics
    assert not any(name.startswith("test") for name in one.metrics)
    assert one.score == (
        -one.metrics["log_evidence"] if "log_evidence" in one.metrics else one.metrics["validation_error"]
    )


@each_optimizer
def test_relevance_identifies_the_informative_feature(optimizer):
    data = register_table("relevance", np.c_[X, np.ones(150)], Y)
    metrics = run_trial(data, replace(optimizer, relevance=True), epochs=150).metrics
    assert metrics["relevance/x0"] > 3 * max(metrics["relevance/x1"], metrics["relevance/x2"])
    assert metrics["relevance/x3"] == 0


DEGENERATE_DATA = {
    "more_weights_than_rows": (X[:6], Y[:6], 20),
    "two_rows": (X[:3], Y[:3], 2),
    "noise_free": (X, X[:, 0] - X[:, 1], 4),
    "constant_and_duplicated_columns": (np.c_[X, X, np.full(150, 7.0)], Y, 4),
    "only_constant_columns": (np.ones((150, 2)), Y, 4),
    "constant_target": (X, np.full(150, 3.0), 4),
    "pure_noise": (X, NOISE[:, 0], 4),
    "huge_outlier": (X, np.append(Y[:-5], [1e9] * 5), 4),
}


@each_optimizer
@pytest.mark.parametrize("name", DEGENERATE_DATA)
@pytest.mark.parametrize(("activation", "relevance"), [("tanh", False), ("relu", True)])
def test_degenerate_data_gives_finite_results(optimizer, name, activation, relevance):
    x, y, hidden = DEGENERATE_DATA[name]
    trial = create_trial(
        register_table(name, x, y), replace(optimizer, relevance=relevance), hidden, epochs=60
    )
    result = finish_training(
        start_training(replace(trial, model=replace(trial.model, activation=activation)))
    )
    mean, std = predict(result.model, x)
    assert result.status == "ok" and not any("failed" in note for note in result.notes)
    assert np.isfinite(mean).all() and np.isfinite(std).all() and (std > 0).all()
    assert all(math.isfinite(v) for key, v in result.metrics.items() if not key.endswith(("r2", "r_hat")))


def test_dead_units_stay_finite_and_add_no_effective_parameters():
    trial = create_trial(register_table("plain", X, Y), QUICK_EVIDENCE, 8, epochs=40)
    training = start_training(replace(trial, model=replace(trial.model, activation="relu")))
    state = training.state_dict()
    training.network.get_layers(state["tensors"]["weights"])[0].bias.fill_(-100)
    state["tensors"]["misfit"] = training.posterior.compute_misfit(state["tensors"]["weights"])
    training.load_state_dict(state)
    assert training.compute_diagnostics()["effective_parameters"] == pytest.approx(1, abs=0.01)
    assert math.isfinite(finish_training(training).metrics["log_evidence"])


def test_hmc_reports_unmixed_chains():
    data = register_table("noisy", X[:40, :1], NOISE[:40, 0])
    short, long = (
        run_trial(data, HMCSpec(leapfrog_steps=8, target_acceptance=0.95), 2, epochs=n) for n in (12, 900)
    )
    assert "have not mixed" in short.notes[0]
    assert not any("mixed" in note for note in long.notes)
    assert long.metrics["r_hat"] < 1.05 and long.metrics["effective_samples"] > 100


def test_hmc_reports_divergences_and_rejects_them():
    training = start_training(
        create_trial(register_table("plain", X, Y), replace(QUICK_HMC, burn_in=0.01), epochs=10)
    )
    training.chains.log_step.fill_(10)
    result = finish_training(training)
    assert (result.metrics["divergences"], result.metrics["acceptance"]) == (18, 0)
    assert "18 of 18 trajectories diverged" in result.notes[-1]
    assert math.isfinite(result.metrics["test_rmse"])


@pytest.mark.parametrize(("trainer", "optimizer"), [(evidence, EvidenceSpec()), (hmc, HMCSpec())])
def test_max_width_is_the_largest_accepted(trainer, optimizer):
    max_width = trainer.get_width_limit(create_trial(WINE, optimizer))
    trainer.check_trial(create_trial(WINE, optimizer, max_width))
    with pytest.raises(UserError, match=r"would need 4\.0 GiB.*or use optimizer="):
        trainer.check_trial(create_trial(WINE, optimizer, max_width + 1))


def test_a_step_that_would_take_minutes_is_refused():
    data = create_synthetic_data(50_000, 20, 10, classes=True)
    max_width = evidence.get_width_limit(create_trial(data, EvidenceSpec()))
    evidence.check_trial(create_trial(data, EvidenceSpec(), max_width))
    with pytest.raises(UserError, match="multiply-adds per step for 40,000 samples"):
        evidence.check_trial(create_trial(data, EvidenceSpec(), max_width + 1))


@pytest.mark.parametrize(
    ("data", "optimizer", "setting", "message"),
    [
        (TWO_TARGETS, QUICK_EVIDENCE, {"dtype": "float32"}, "train.dtype=float64"),
        (TWO_TARGETS, QUICK_EVIDENCE, {"batch_size": 10}, "train.batch_size=full"),
        (TWO_TARGETS, QUICK_EVIDENCE, {"patience": 3}, "train.patience=0"),
        (TWO_TARGETS, QUICK_HMC, {"warmup": 3}, "train.warmup=0"),
        (TWO_TARGETS, QUICK_HMC, {"averaging": 0.1}, "train.averaging=0"),
        (TWO_TARGETS, QUICK_HMC, {"precision": "high"}, "train.precision=highest"),
        (TWO_TARGETS, QUICK_HMC, {"epochs": 4}, "under 4 draws"),
        (TWO_TARGETS, QUICK_HMC, {"loss": "cross_entropy"}, "needs classes"),
        (WINE, QUICK_EVIDENCE, {"loss": "squared"}, "train.loss=auto"),
        (WINE, HMCSpec(noise="student"), {}, "no noise level"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(data, optimizer, setting, message):
    with pytest.raises(UserError, match=message):
        start_training(create_trial(data, optimizer, **setting))


@pytest.mark.parametrize(
    ("spec", "setting"),
    [
        (EvidenceSpec, {"restarts": 0}),
        (EvidenceSpec, {"committee": "vote"}),
        (EvidenceSpec, {"relevance": "yes"}),
        (HMCSpec, {"chains": 1}),
        (HMCSpec, {"burn_in": 1}),
        (HMCSpec, {"draws": 3}),
        (HMCSpec, {"noise": "laplace"}),
        (HMCSpec, {"persistence": 1}),
    ],
)
def test_error_names_the_invalid_setting(spec, setting):
    with pytest.raises(UserError, match=f"optimizer.{next(iter(setting))}"):
        spec(**setting)
