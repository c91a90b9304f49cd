"""The tuning of comparisons: short schedules, finalists, the baselines' hyperparameters, stored protocols."""

import json
import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from sklearn.datasets import load_iris

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.config.trial import TrialResult
from fracbp.engine.cost_model import count_steps
from fracbp.engine.partitioning import get_group_key
from fracbp.errors import UserError
from fracbp.jobs.job import create_job_generator
from fracbp.kernels.tracing import trace_rule
from fracbp.report.html import write_report
from fracbp.rules import Adam, Caputo, Momentum, Rule, WeightDecay, chain, tunable
from fracbp.rules.factory import get_rule
from fracbp.rules.fields import list_unset_hyperparameters
from fracbp.search.ask_tell import run_search
from tests.report.simulated import Page

# float64 compiles no kernels.
SMALL = {"model.hidden": 4, "train.dtype": "float64", "device": "cpu", "report": False, "twin": False}
MINI_BATCH = SMALL | {"dataset": "boston", "train.batch_size": 8, "train.epochs": 3, "search.repeats": 1}


@dataclass(frozen=True)
class Pulled(Rule):
    pull: float = tunable(0.01, 0.001, 1.0)

    def update(self, gradient, weights, state, step):
        return gradient + self.pull * weights, {}


def simulate_job(settings, compute_error=lambda trial: 2 + math.sin(math.log(trial.optimizer.lr))):
    """Return the replicates of a comparison's job and the trials of each round, without training."""
    rounds = []

    def evaluate_trials(trials):
        rounds.append(trials)
        return [TrialResult("ok", compute_error(trial), {}) for trial in trials]

    spec = build_job_spec({"experiment": "compare", "repeats": 1, "twin": False} | settings)
    return run_search(create_job_generator(spec), evaluate_trials), rounds


def list_tuning_trials(settings):
    [replicate], _ = simulate_job(settings)
    return [trial for trial, _ in replicate.trained[:-1]]


@pytest.mark.parametrize(
    ("grid", "epochs", "fold_count", "expected_fold_count"),
    [(100, 1, 2, 1), (100, 7, 1, 1), (50, 25, 3, 3)],
)
def test_every_method_takes_the_same_fifth_of_the_steps(grid, epochs, fold_count, expected_fold_count):
    settings = {"dataset": "surface", "dataset.grid": grid, "train.epochs": epochs, "train.batch_size": 32}
    settings["search.repeats"] = fold_count
    full_step_count = epochs * math.ceil(0.8 * grid**2 / 32)
    step_counts = set()
    for method in ("sgd", "adamw", "tuned_causal"):
        trials = list_tuning_trials(settings | {"method": method})
        assert len(trials) == 24 * expected_fold_count
        step_counts.add(sum(map(count_steps, trials)))
    [step_count] = step_counts
    assert 0.19 < step_count / (24 * fold_count * full_step_count) <= 0.2


@pytest.mark.parametrize(
    "changes",
    [
        {"train.batch_size": "full"},
        {"train.batch_size": 16},
        {"train.patience": 5},
        {"search.step_fraction": 1},
        {"train.revision": 3},
        {"experiment": None},
    ],
    ids=str,
)
def test_these_jobs_train_every_candidate_in_full(changes):
    settings = {"method": "sgd", "model.hidden": 4, "train.batch_size": 4, "train.epochs": 10}
    assert any(trial.train.max_steps for trial in list_tuning_trials(settings))
    spec = build_job_spec({"experiment": "compare"} | settings | changes)
    assert {trial.train.max_steps for trial in next(create_job_generator(spec))} == {None}


@pytest.mark.parametrize("warmup", [0.1, 81])
def test_a_short_trial_scales_the_warmup(warmup):
    settings = {"method": "sgd", "train.batch_size": 4, "train.epochs": 10, "train.warmup": warmup}
    trials = list_tuning_trials(settings)
    assert {(count_steps(trial), trial.train.warmup) for trial in trials} == {(128, 13), (810, 81)}


def test_max_steps_equals_fewer_epochs_at_an_epoch_boundary_and_may_end_within_one():
    def train(epochs, max_steps):
        settings = {"optimizer.lr": 0.01, "train.epochs": epochs, "train.max_steps": max_steps}
        return fracbp.run(MINI_BATCH | {"train.batch_size": 101} | settings).trials.test_rmse.item()

    assert train(9, 8) == train(2, None) == train(2, 100)  # an epoch has four steps
    assert train(2, 6) == train(30, 6) != train(2, None)


def test_all_seeds_train_their_finalists_in_the_same_rounds():
    def compute_error(trial):  # the seeds need different numbers of rounds to bracket their optimum
        return 1 + math.log(trial.optimizer.lr * 30**trial.split.seed) ** 2

    settings = {"method": "sgd", "train.batch_size": 4, "train.epochs": 10, "search.repeats": 1, "repeats": 3}
    _, rounds = simulate_job(settings, compute_error)
    full_counts = [sum(trial.train.max_steps is None for trial in trials) for trials in rounds]
    assert full_counts == [0] * (len(rounds) - 3) + [6, 3, 3]


def test_adamw_tunes_each_hyperparameter_from_its_defaults_in_one_batch():
    def compute_error(trial):
        optimizer = trial.optimizer
        return 1 + 0.01 * math.log(optimizer.lr / 0.005) ** 2 + abs(optimizer.beta2 - 0.95)

    [replicate], _ = simulate_job({"method": "adamw", "search.repeats": 1}, compute_error)
    trials = [trial for trial, _ in replicate.trained[:-1]]
    rules = [get_rule(trial.optimizer) for trial in trials]
    assert rules[0] == chain(Adam(0.9, 0.999, 1e-8), WeightDecay(0.01))
    for index, name in ((0, "beta1"), (0, "beta2"), (0, "eps"), (1, "weight_decay")):
        assert len({getattr(rule.links[index], name) for rule in rules}) >= 3
    assert replicate.tuned["beta2"] == pytest.approx(0.95, abs=0.015)
    assert len({get_group_key(trial, torch.device("cpu")) for trial in trials}) == 1
    assert len({trace_rule(rule).program for rule in rules}) == 1


def test_only_hyperparameters_without_a_passed_value_are_unset():
    assert list_unset_hyperparameters(Pulled()) == ["pull"]
    assert list_unset_hyperparameters(Pulled(0.01)) == list_unset_hyperparameters(Pulled(pull=0.01)) == []
    rule = chain(Caputo(), Momentum(0.9), replace(Adam(), beta1=0.9))
    assert list_unset_hyperparameters(rule) == ["alpha", "beta2"]
    assert list_unset_hyperparameters(Caputo(2 / 9)) == []


def read_results(directory):
    results = [json.loads(path.read_text()) for path in directory.glob("*/result.json")]
    return {result["settings"]["label"]: result for result in results}


def list_auto_keys(result):
    return {key.removeprefix("optimizer.") for key, value in result["settings"].items() if value == "auto"}


def test_records_separate_short_from_full_length_errors(tmp_path):
    settings = MINI_BATCH | {"search.budget": 8, "repeats": 2}
    study = fracbp.compare({"mine": Pulled(0.01)}, settings, {"AdamW": "adamw"}, tmp_path)
    results = read_results(tmp_path)
    assert {"momentum", "beta2", "adam_eps", "weight_decay"} <= list_auto_keys(results["AdamW"])
    assert "pull" not in list_auto_keys(results["mine"])
    for label, result in results.items():
        record = result["replicates"][0]
        trials = study.trials.query(f"label == '{label}' and role == 'probe' and seed == 0")
        assert list(trials.fidelity) == pytest.approx([32 / 123] * 5 + [1] * 3)
        errors = trials.validation_error.where(trials.status == "ok")
        recorded = np.array([*record["screening"]["errors"], *record["candidates"]], dtype=float)
        np.testing.assert_allclose(recorded, errors)
        assert record["validation_error"] == pytest.approx(errors[5:].min())
    write_report(tmp_path)
    assert "trained for 26% of the steps" in Page(tmp_path).text


def test_a_directory_of_revision_3_keeps_its_tuning(tmp_path):
    settings = MINI_BATCH | {"search.budget": 6, "repeats": 1, "train.epochs": 1}
    baselines = {"default": {"method": "adamw"}, "named": "adamw"}
    fracbp.compare({"mine": Pulled(0.01)}, settings | {"train.revision": 3}, baselines, tmp_path)
    study = fracbp.compare({"mine": Pulled(0.01), "more": "rmsprop"}, settings, baselines, tmp_path)
    tuned = {label: list_auto_keys(result) for label, result in read_results(tmp_path).items()}
    assert len(list(tmp_path.glob("*/result.json"))) == 4
    assert tuned["default"] - tuned["named"] == {"weight_decay"} and "pull" in tuned["mine"]
    assert set(study.trials.fidelity.dropna()) == {1}


@pytest.mark.parametrize(("revision", "is_stopped"), [(3, False), (4, True)])
def test_on_separable_data_the_tuner_does_not_follow_a_vanishing_error(revision, is_stopped):
    def compute_error(trial):  # larger weights only saturate the probabilities, until training diverges
        return math.exp(-50 * min(trial.optimizer.lr, 10)) if trial.optimizer.lr < 50 else math.inf

    inputs, labels = load_iris(return_X_y=True)
    settings = {"dataset": (inputs, labels == 0), "method": "sgd_nesterov", "train.revision": revision}
    [replicate], _ = simulate_job(settings | {"search.budget": 8, "search.repeats": 1}, compute_error)
    assert compute_error(replicate.trial) < 0.005
    assert (replicate.trial.optimizer.lr < 0.5) == is_stopped


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search.step_fraction": 0}, "search.step_fraction=0.0 is out of range"),
        ({"search.tuner": "grid"}, "coordinate"),
        ({"train.max_steps": 0}, "train.max_steps=0"),
        ({"optimizer": "sgd", "optimizer.adam_eps": 1e-6}, "optimizer=sgd has no adam_eps"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        build_job_spec(settings)
