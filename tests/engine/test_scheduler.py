"""Trial groups against the same networks trained alone."""

import math
from dataclasses import replace
from itertools import pairwise, product

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, r2_score, root_mean_squared_error

from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import SCHEDULES, TrainSpec, Trial, compute_evaluation_steps
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.engine import partitioning, scheduler, trainer
from fracbp.prediction import predict
from tests.engine.reference_loop import assert_same_network, train_alone
from tests.synthetic import create_synthetic_data

CPU = [torch.device("cpu")]
RULES = [
    {"name": "causal", "direction": "causal", "alpha": 8 / 9},
    {"name": "anticausal", "direction": "anticausal", "alpha": 0.4},
    {"alpha": 2 / 9},
    {"alpha": 0.6, "blend": "mean"},
    {"alpha": 0.6, "eps": 0.1},
    {"alpha": 1, "blend": "sum"},
    {"name": "sgd", "alpha": 1},
    {"name": "sgd", "alpha": 1, "momentum": 0.9},
    {"alpha": 0.5, "momentum": 0.5, "weight_decay": 0.01},
    {"alpha": 0.5, "weight_decay": 0.1},
    {"name": "adam", "rule": "adam", "alpha": 1},
    {"name": "caputo_adam", "rule": "adam", "alpha": 0.5, "weight_decay": 0.01},
    {"name": "sgd", "alpha": 1, "momentum": 0.7, "nesterov": True},
    {"name": "adamw", "rule": "adamw", "alpha": 1, "weight_decay": 0.1, "beta2": 0.9},
    {"name": "rmsprop", "rule": "rmsprop", "alpha": 1, "momentum": 0.5},
    {"alpha": 1.4, "terminal": "zero"},
    {"alpha": 0.7, "terminal": "previous"},
    {"alpha": 1.2, "terminal": "previous", "momentum": 0.5},
]


def create_trial(data=DataSpec(), seed=0, hidden=5, validation=0.0, train=TrainSpec(30), **rule):  # noqa: B008
    return Trial(
        data,
        Split(seed, validation),
        ModelSpec(hidden),
        BuiltInOptimizerSpec(**{"lr": 0.05, **rule}),
        train,
        "final",
        True,
    )


@pytest.mark.parametrize(
    ("data", "loss", "batch", "depth", "activation"),
    [
        (lambda: DataSpec("boston"), "squared", "full", 1, "sigmoid"),
        (lambda: DataSpec("wine"), "squared", 50, 1, "tanh"),
        (lambda: DataSpec("wine"), "cross_entropy", 64, 3, "relu"),
        (lambda: create_synthetic_data(30, 1, 2), "squared", 23, 2, "sigmoid"),
        (
            lambda: create_synthetic_data(40, 1500, 3),
            "squared",
            20,
            1,
            "tanh",
        ),  # a first layer large enough for its own block
    ],
)
def test_each_model_equals_the_network_trained_alone(data, loss, batch, depth, activation, device):
    trials = [
        Trial(
            data(),
            Split(seed),
            ModelSpec(1 + (index + 3 * seed) % 7, depth, activation),
            BuiltInOptimizerSpec(lr=0.01 + 0.002 * index, **rule),
            TrainSpec(3, batch, loss, warmup=2 * (index % 3), dtype="float64", schedule=SCHEDULES[depth]),
            keep_model=True,
        )
        for (index, rule), seed in product(enumerate(RULES), (0, 1))
    ]
    for trial, result in zip(trials, scheduler.train_trials(trials, [device]), strict=True):
        assert_same_network(result, train_alone(trial))


def test_padding_does_not_affect_the_terminals():
    """A narrow model whose weights have one sign must not take the padding's zeros as its extreme."""
    data = create_synthetic_data(30, 1, 1)
    train = TrainSpec(2, dtype="float64")
    signs = {
        seed: torch.cat(
            [p.flatten() for p in train_alone(create_trial(data, seed, 1, train=train)).parameters()]
        ).sign()
        for seed in range(20)
    }
    seed = next(seed for seed, sign in signs.items() if sign.sum().abs() == 4)
    narrow, wide = create_trial(data, seed, 1, train=train), create_trial(data, seed, 3, train=train)
    assert len(scheduler.partition_trials([narrow, wide], CPU)) == 1
    model = scheduler.train_trials([narrow, wide], CPU)[0].model
    torch.testing.assert_close(
        model["layers"][0]["weight"], train_alone(narrow)[1].weight.detach(), rtol=1e-10, atol=0
    )


def test_float32_follows_float64_on_wide_inputs(device):
    exact = create_trial(
        create_synthetic_data(300, 500, 4), hidden=40, train=TrainSpec(3, 100, dtype="float64")
    )
    rounded = replace(exact, train=TrainSpec(3, 100))
    first, second = (
        result.model["layers"][0]["weight"] for result in scheduler.train_trials([exact, rounded], [device])
    )
    torch.testing.assert_close(first.float(), second, rtol=0, atol=1e-6)


def test_failed_networks_are_reported_and_affect_no_other(device):
    healthy = create_trial()
    trials = [
        create_trial(lr=1e6, hidden=7),
        healthy,
        create_trial(lr=1e-12),
        create_trial(lr=1e30, hidden=3),
    ]
    results = scheduler.train_trials(trials, [device])
    assert [result.status for result in results] == ["diverged", "ok", "underfit", "diverged"]
    assert math.isnan(results[0].metrics["test_r2"])
    assert results[0].model is None
    assert results[1].metrics == pytest.approx(
        scheduler.train_trials([healthy], [device])[0].metrics, rel=1e-4
    )


@pytest.mark.parametrize(
    "data", [lambda: DataSpec("boston"), lambda: create_synthetic_data(50, 3, 2), lambda: DataSpec("wine")]
)
def test_metrics_match_scikit_learn_on_the_saved_model(data, device):
    trial = create_trial(data(), validation=0.25)
    [result] = scheduler.train_trials([trial], [device])
    dataset = load_dataset(trial.data)
    for part, rows in get_split_indices(trial.data, trial.split)._asdict().items():
        actual, predicted = dataset.targets[rows], predict(result.model, dataset.inputs[rows]).mean
        if dataset.classes:
            assert result.metrics[f"{part}_accuracy"] == pytest.approx(
                accuracy_score(actual, predicted.argmax(1))
            )
        else:
            assert result.metrics[f"{part}_r2"] == pytest.approx(r2_score(actual, predicted), abs=1e-5)
            rmse = root_mean_squared_error(actual.ravel(), predicted.ravel())
            assert result.metrics[f"{part}_rmse"] == pytest.approx(rmse, rel=1e-5)


def test_curves_end_at_the_final_weights():
    [result, _] = scheduler.train_trials(
        [create_trial(name="causal", direction="causal", alpha=0.5), create_trial(hidden=9)], CPU
    )
    weights = torch.cat([part.flatten() for layer in result.model["layers"] for part in layer.values()])
    last = {tag: values[-1] for tag, values in result.curves.items()}
    assert result.steps[-1] == 30
    assert (last["terminals/lower"], last["terminals/upper"]) == (weights.min(), weights.max())
    assert last["step/mean_multiplier"] == pytest.approx(
        (weights - weights.min()).sqrt().mean().item() / math.gamma(1.5), rel=1e-5
    )
    assert last["train/loss"] == pytest.approx((1 - result.metrics["train_r2"]) / 2, rel=1e-5)
    assert last["test/r2"] == result.metrics["test_r2"]


@pytest.mark.parametrize("terminal", ["range", "previous"])
def test_averaging_does_not_change_the_logged_multiplier_and_terminals(terminal):
    plain, averaged = (
        scheduler.train_trials(
            [create_trial(train=TrainSpec(60, averaging=fraction), terminal=terminal)], CPU
        )[0].curves
        for fraction in (0.0, 0.9)
    )
    assert averaged["train/loss"] != plain["train/loss"]
    for tag in ("step/mean_multiplier", "terminals/lower", "terminals/upper"):
        assert averaged[tag] == plain[tag]


@pytest.mark.parametrize(("revision", "is_equal"), [(3, True), (2, False)])
def test_evaluation_frequency_does_not_change_the_averaging_window(revision, is_equal):
    """Under train.patience=4 each step is measured, and under 400 every fourth."""
    curves = []
    for patience in (4, 400):
        train = TrainSpec(100, patience=patience, averaging=0.5, revision=revision)
        [result] = scheduler.train_trials([create_trial(validation=0.2, train=train, lr=0.003)], CPU)
        curves.append(dict(zip(result.steps, result.curves["train/loss"], strict=True)))
    assert (curves[0][100] == curves[1][100]) == is_equal


def test_a_state_without_a_layout_restarts():
    interrupted, resumed = (
        trainer.start_training([create_trial()], CPU[0]),
        trainer.start_training([create_trial()], CPU[0]),
    )
    interrupted.advance()
    state = interrupted.state_dict()
    del state["layout"]
    resumed.load_state_dict(state)
    assert resumed.progress == 0


def test_a_tuning_trial_never_evaluates_the_test_set():
    [result] = scheduler.train_trials([replace(create_trial(validation=0.2), role="probe")], CPU)
    assert result.score == result.metrics["validation_rmse"]
    assert not [name for name in result.metrics if "test" in name]


def test_early_stopping_keeps_the_best_weights_in_any_group(device):
    options = {
        "validation": 0.3,
        "train": TrainSpec(400, patience=4),
        "name": "adam",
        "rule": "adam",
        "alpha": 1,
    }
    fast, slow = (create_trial(create_synthetic_data(30, 20, 1), lr=lr, **options) for lr in (0.05, 1e-4))
    [alone], [grouped, _] = (
        scheduler.train_trials([fast], [device]),
        scheduler.train_trials([fast, slow], [device]),
    )
    assert alone.metrics["best_epoch"] == grouped.metrics["best_epoch"] < 100
    assert alone.score == pytest.approx(grouped.score, rel=1e-4)
    assert alone.score == min(alone.curves["validation/error"])


@pytest.mark.parametrize("rule", [{}, {"rule": "adam", "terminal": "previous"}])
def test_training_resumes_bit_for_bit(rule, device):
    train = TrainSpec(4, 100, warmup=10, patience=2)
    trials = [create_trial(hidden=hidden, validation=0.2, train=train, lr=0.01, **rule) for hidden in (3, 6)]
    expected, resumed = trainer.start_training(trials, device), trainer.start_training(trials, device)
    for _ in range(6):
        expected.advance()
    resumed.load_state_dict(expected.state_dict())
    for training in (expected, resumed):
        while training.progress < 1:
            training.advance()
    for first, second in zip(expected.get_results(), resumed.get_results(), strict=True):
        assert first.metrics == second.metrics
        np.testing.assert_equal(first.curves, second.curves)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_splitting_an_oversized_group_preserves_its_results(monkeypatch, dtype):
    train = TrainSpec(30, dtype=dtype)
    trials = [
        create_trial(seed=seed, hidden=hidden, train=train) for seed in range(3) for hidden in (2, 4, 5)
    ]
    expected = scheduler.train_trials(trials, CPU)
    monkeypatch.setattr(partitioning, "CPU_GROUP_VALUES", 5000)
    monkeypatch.setattr("fracbp.engine.partitioning.MAX_GROUP_WEIGHTS", 100)
    assert max(map(len, scheduler.partition_trials(trials, CPU))) <= 2
    for first, second in zip(expected, scheduler.train_trials(trials, CPU), strict=True):
        assert first.metrics == pytest.approx(second.metrics, rel=1e-4)


@pytest.mark.parametrize(
    ("epochs", "per_epoch", "patience"),
    [(1, 1, 0), (5, 600, 0), (5, 7, 3), (24, 1, 0), (49, 7, 0), (1000, 1, 3)],
)
def test_curve_steps_rise_to_the_last_step(epochs, per_epoch, patience):
    steps = compute_evaluation_steps(epochs, per_epoch, patience)
    assert all(a < b for a, b in pairwise([0, *steps]))
    assert steps[-1] == epochs * per_epoch


@pytest.mark.gpu
@pytest.mark.parametrize("rule", [{}, {"rule": "adam", "terminal": "previous"}])
def test_a_gpu_step_does_not_wait_for_the_host(rule):
    training = trainer.start_training(
        [create_trial(train=TrainSpec(1, 7, warmup=5), **rule)], torch.device("cuda")
    )
    training.backend.run(0, 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        training.backend.run(2, 40)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(training.backend.graph_runner.graphs) == 1
