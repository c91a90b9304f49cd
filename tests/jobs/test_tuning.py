import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.config.trial import TrialResult
from fracbp.errors import UserError
from fracbp.jobs.job import check_job, create_job_generator
from fracbp.jobs.model_selection import Tuning
from fracbp.rules import Caputo, Grunwald, Momentum, Rule, chain, tunable
from fracbp.rules.factory import get_rule
from fracbp.search.ask_tell import run_search

SMALL = {"model.hidden": 4, "train.epochs": 30, "search.repeats": 1, "device": "cpu"}


@dataclass(frozen=True)
class Scaled(Rule):
    factor: float = 1.0
    pull: float = tunable(0.01, 0.001, 1.0)

    def update(self, gradient, weights, state, step):
        return self.factor * (gradient + self.pull * weights), {}


@dataclass(frozen=True)
class Halved(Rule):
    times: int = 2

    def update(self, gradient, weights, state, step):
        for _ in range(self.times):
            gradient = gradient / 2
        return gradient, {}


class ScaledSGD(torch.optim.SGD):
    def __init__(self, params, lr, factor):
        super().__init__(params, lr * factor)


@pytest.mark.parametrize(
    ("settings", "hyperparameter", "bounds"),
    [
        ({"optimizer.alpha": "auto"}, "alpha", (1 / 9, 1)),
        ({"optimizer.alpha": "auto:1:1.5", "optimizer.terminal": "zero"}, "alpha", (1, 1.5)),
        ({"optimizer": "grunwald", "optimizer.order": "auto", "optimizer.lr": 0.01}, "order", (-0.9, 0.9)),
        ({"optimizer": Scaled(), "optimizer.pull": "auto"}, "pull", (0.001, 1)),
        ({"optimizer": torch.optim.SGD, "optimizer.momentum": "auto"}, "momentum", (0.5, 0.99)),
    ],
)
def test_any_hyperparameter_is_tuned_within_the_budget(settings, hyperparameter, bounds):
    study = fracbp.run(SMALL | settings | {"search.budget": 9, "report": False})
    tuning_trials, final = (study.trials[study.trials.role == role] for role in ("probe", "final"))
    assert list(tuning_trials.candidate) == list(range(1, 10))
    assert tuning_trials[hyperparameter].between(*bounds).all()
    assert tuning_trials[hyperparameter].nunique() > 2
    [chosen] = tuning_trials.merge(final, on=["lr", hyperparameter]).status_x
    assert chosen == "ok"


@pytest.mark.parametrize("factor", [1e-3, 1e3])
@pytest.mark.parametrize("create_optimizer", [Scaled, lambda factor: partial(ScaledSGD, factor=factor)])
def test_scaling_a_direction_scales_the_initial_lr(create_optimizer, factor):
    def get_initial_lr(factor):
        spec = build_job_spec({"optimizer": create_optimizer(factor)})
        return Tuning(spec.optimizer, spec.search).start.lr

    assert 0.5 < factor * get_initial_lr(factor) / get_initial_lr(1.0) < 2


def test_later_widths_keep_the_hyperparameters_and_the_final_model_is_a_candidate():
    def simulate_trial(trial):
        optimizer = trial.optimizer
        error = 1 + (optimizer.alpha - 0.6) ** 2 + 0.01 * math.log(optimizer.lr * trial.model.hidden) ** 2
        return TrialResult("ok", error + 0.1 * math.log(trial.model.hidden / 20) ** 2, {"train_error": 1})

    spec = build_job_spec({"optimizer.alpha": "auto", "search.repeats": 1})
    [replicate] = run_search(create_job_generator(spec), lambda trials: list(map(simulate_trial, trials)))
    assert {each.tuned["alpha"] for each in replicate.tried[24:]} == {replicate.tuned["alpha"]}
    assert replicate.tuned["alpha"] == pytest.approx(0.6, abs=0.1)
    assert replicate.trial.optimizer == replicate.candidates[replicate.trial.model.hidden].optimizer
    assert 15 <= replicate.trial.model.hidden <= 26


def simulate_search(compute_errors, **settings):
    """Run a job whose `compute_errors(width, lr)` gives (training error, validation error), or None."""

    def simulate_trial(trial):
        errors = compute_errors(trial.model.hidden, trial.optimizer.lr)
        return (
            TrialResult("ok", errors[1], {"train_error": errors[0]})
            if errors
            else TrialResult("diverged", None, {})
        )

    spec = build_job_spec({"search.repeats": 1} | settings)
    [replicate] = run_search(create_job_generator(spec), lambda trials: list(map(simulate_trial, trials)))
    return replicate


def test_a_pruned_width_gets_one_candidate_and_the_best_gets_a_tuned_lr():
    def compute_errors(width, lr):
        best_lr = 1.0 if width == 52 else 0.25
        return 1, 1 + 0.1 * math.log(lr / best_lr) ** 2 + 0.6 * math.log(width / 52) ** 2

    replicate = simulate_search(compute_errors, **{"search.tolerance": 0})
    counts = Counter(each.width for each in replicate.tried)
    assert counts[3] == counts[13] == counts[104] == 1
    assert replicate.trial.model.hidden == 52
    assert replicate.trial.optimizer.lr == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("unstable_errors", [None, (5, 5)], ids=["fails", "trains badly"])
def test_a_wider_model_is_not_pruned_for_a_too_high_lr(unstable_errors):
    def compute_errors(width, lr):
        return unstable_errors if lr > 9 / width else (1, 1.1 + 10 / width - 0.05 * math.log(lr * width))

    replicate = simulate_search(compute_errors, **{"search.max_hidden": 104, "search.tolerance": 0})
    assert replicate.trial.model.hidden > 52
    assert replicate.outcome.score < 1.3


def test_a_search_in_which_every_candidate_fails_keeps_to_its_budget():
    replicate = simulate_search(lambda width, lr: None, **{"search.budget": 4})
    assert set(Counter(each.width for each in replicate.tried).values()) == {4}


@pytest.mark.parametrize("seed", range(20))
def test_the_selected_width_gets_a_stable_lr(seed):
    rng = random.Random(seed)
    max_stable_lrs = {width: rng.uniform(0.2, 0.6) for width in range(513)}
    noise = {width: rng.uniform(1, 1.1) for width in range(513)}

    def compute_errors(width, lr):
        return None if lr > max_stable_lrs[width] else (1, noise[width] - 0.05 * math.log(lr))

    replicate = simulate_search(compute_errors, **{"search.tolerance": 0})
    final = replicate.trial
    assert 1.2 * final.optimizer.lr <= max_stable_lrs[final.model.hidden]
    assert replicate.outcome.score == min(each.error for each in replicate.candidates.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.alpha": "auto", "search.budget": 5}, "too small to tune lr, alpha: give 6"),
        ({"optimizer.alpha": "auto:0.5:1.5"}, "alpha=1.5 is out of range"),
        ({"optimizer.alpha": "auto:0.9:0.1"}, "is not a range"),
        ({"optimizer": "sgd", "optimizer.alpha": "auto"}, "has no order"),
        ({"optimizer": Scaled(), "optimizer.factor": "auto"}, "factor has no tuning range"),
        ({"optimizer": Scaled(), "optimizer.push": "auto"}, "its hyperparameters are factor, pull"),
        ({"optimizer": Halved(), "optimizer.times": "auto:1:4"}, "Halved raised TypeError"),
        ({"optimizer": torch.optim.SGD, "optimizer.momentum": "auto:-1:1"}, "Invalid momentum"),
        ({"optimizer": torch.optim.SparseAdam}, "SparseAdam raised RuntimeError"),
        ({"optimizer.order": 0.5}, "need each other"),
        ({"optimizer.lag": 2}, "terminal=previous"),
    ],
)
def test_what_cannot_be_tuned_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        check_job(build_job_spec(settings))


@pytest.mark.parametrize(
    ("settings", "rule"),
    [
        ({"optimizer": "grunwald", "optimizer.momentum": 0.5}, chain(Grunwald(-0.5, 10), Momentum(0.5))),
        ({"optimizer": "grunwald", "optimizer.memory": "full"}, chain(Grunwald(-0.5, "full"))),
        ({"optimizer.terminal": "previous", "optimizer.lag": 3}, chain(Caputo(terminal="previous", lag=3))),
        ({"optimizer.alpha": 1, "optimizer.final_alpha": 0.5}, chain(Caputo(1.0, final_alpha=0.5))),
    ],
)
def test_settings_name_the_other_fractional_rules(settings, rule):
    assert get_rule(build_job_spec(settings).optimizer) == rule


def test_a_warmup_below_one_is_a_fraction_of_the_steps():
    settings = {"model.hidden": 4, "optimizer.lr": 0.1, "train.epochs": 40, "train.batch_size": 101}
    [trial] = next(create_job_generator(build_job_spec(settings)))
    assert (trial.train.warmup, trial.train.schedule, trial.model.activation) == (8, "cosine", "relu")
    [trial] = next(create_job_generator(build_job_spec(settings | {"protocol": "paper"})))
    assert (trial.train.warmup, trial.train.schedule, trial.model.activation) == (0, "constant", "sigmoid")


def test_compare_tunes_hyperparameters_left_at_their_defaults():
    methods = {"open": Scaled(), "pinned": Scaled(pull=0.002)}
    settings = SMALL | {"repeats": 1, "search.budget": 8}
    trials = fracbp.compare(methods, settings, baselines={"SGD": "sgd"}).trials
    assert trials[trials.label == "open"].pull.nunique() > 1
    assert set(trials[trials.label == "pinned"].pull) == {0.002}


def test_a_nan_validation_error_ranks_last():
    def simulate_trial(trial):
        return TrialResult("ok", math.nan if trial.model.hidden < 4 else trial.model.hidden, {})

    spec = build_job_spec({"optimizer.lr": 0.1, "search": "exhaustive", "search.low": 1, "search.high": 6})
    [replicate] = run_search(create_job_generator(spec), lambda trials: list(map(simulate_trial, trials)))
    assert replicate.trial.model.hidden == 4


@pytest.mark.parametrize("bias", [False, True])
def test_muon_is_tuned_on_a_model_with_or_without_biases(bias):
    def create_linear_model(shape, outputs, hidden):
        return torch.nn.Linear(shape[0], outputs, bias=bias)

    settings = {
        "model": create_linear_model,
        "optimizer": torch.optim.Muon,
        "search.budget": 5,  # four candidates beside the class's default lr
        "report": False,
    }
    trials = fracbp.run(SMALL | settings).trials
    assert trials[trials.role == "final"].train_r2.item() > 0.5
