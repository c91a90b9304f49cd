"""The choice of bins and depth by cross-validation."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from fracbp.config.builder import build_job_spec
from fracbp.config.trial import TrialResult
from fracbp.engine.cost_model import count_weights
from fracbp.errors import UserError
from fracbp.jobs.architecture import build_architecture_record
from fracbp.jobs.job import create_job_generator
from fracbp.monitoring.event_file import build_hparams_columns
from fracbp.report.html import write_report
from fracbp.report.protocol import _describe_models, _describe_tuning
from fracbp.report.reading import read_records
from fracbp.search.ask_tell import run_search

X = np.random.default_rng(0).uniform(-1, 1, (300, 4))
Y = np.sin(2 * X[:, :2].sum(1)) * np.cos(2 * X[:, 2:].sum(1))


def run_with_mock_errors(settings, deep_errors, wide_errors=None, data=(X, Y)):
    """Return the replicate of a job whose initial architecture has a validation error of 1 on each fold.

    `deep_errors` and `wide_errors` are numbers, or lists by fold. `wide_errors` defaults to `deep_errors`.
    """
    spec = build_job_spec({"dataset": data} | settings)

    def evaluate_trial(trial):
        errors = deep_errors if trial.model.depth > spec.model.depth else wide_errors or deep_errors
        is_initial = (trial.model.bins, trial.model.depth) == (spec.model.bins, spec.model.depth)
        error = 1.0 if is_initial else float(np.broadcast_to(errors, 3)[trial.split.fold])
        return TrialResult("ok", error, {"train_error": error})

    [replicate] = run_search(create_job_generator(spec), lambda trials: list(map(evaluate_trial, trials)))
    return replicate


@pytest.mark.parametrize(
    ("settings", "alternative_error", "expected"),
    [
        ({}, 0.5, (None, 2)),
        ({}, np.nan, (16, 1)),
        ({"model.depth": 1}, 0.5, (None, 1)),
        ({"model.bins": 16}, 0.5, (16, 2)),
        ({"model.bins": 4, "model.depth": 3}, 0.5, (4, 3)),
        ({"model.hidden": 8}, 0.5, (16, 1)),
        ({"search": "none"}, 0.5, (16, 1)),
        ({"side": "contender", "label": "mine"}, 0.5, (16, 1)),
        ({"optimizer": "adamw"}, 0.5, (16, 1)),
        ({"train.revision": 3}, 0.5, (16, 1)),
    ],
)
def test_only_unset_values_change(settings, alternative_error, expected):
    replicate = run_with_mock_errors(settings, alternative_error)
    models = [replicate.trial.model, *(each.trials[0].model for each in replicate.tried)]
    assert {(model.bins, model.depth) for model in models} == {expected}


@pytest.mark.parametrize(
    ("row_count", "errors", "expected_margin"),
    [
        (300, [0.84] * 3, 2 / 180**0.5),  # three folds validate on a fifth of the rows each
        (300, [0.86] * 3, 2 / 180**0.5),
        (300, [0.6, 0.8, 1.0], 2 * stats.sem([0.4, 0.2, 0.0])),
        (300, [0.4, 0.6, 0.8], 2 * stats.sem([0.6, 0.4, 0.2])),
        (25_000, [0.975], 0.03),
        (25_000, [0.965], 0.03),
    ],
)
def test_an_improvement_must_exceed_two_standard_errors_and_three_percent(row_count, errors, expected_margin):
    features = np.random.default_rng(0).normal(size=(row_count, 2))
    data = features, features.sum(1)
    replicate = run_with_mock_errors({"dataset.test": 0.0}, errors, 2.0, data)
    assert build_architecture_record(replicate)["margin"] == pytest.approx(expected_margin)
    assert replicate.trial.model.depth == (2 if 1 - np.mean(errors) > expected_margin else 1)


def test_the_wide_alternative_gets_more_units_and_a_tenth_of_the_weight_decay():
    replicate = run_with_mock_errors({}, 0.6, 0.5)
    initial, _, wide = replicate.architectures
    assert (replicate.trial.model.bins, replicate.trial.model.depth) == (None, 1)
    assert wide.optimizer.weight_decay == pytest.approx(initial.optimizer.weight_decay / 10, rel=1e-3)
    assert max(each.optimizer.weight_decay for each in replicate.tried) <= wide.optimizer.weight_decay
    widest = replicate.candidates[max(replicate.candidates)]
    assert 256 < widest.width <= 512
    assert widest.width / min(replicate.candidates) == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    "settings", [{"search.high": 100}, {"search.max_hidden": 100}, {"optimizer.weight_decay": "auto:0.2:9"}]
)
def test_the_wide_alternative_keeps_a_given_width_limit_and_decay_range(settings):
    replicate = run_with_mock_errors(settings, 0.6, 0.5)
    assert (replicate.trial.model.bins, replicate.trial.model.depth) == (None, 1)
    assert max(replicate.candidates) <= 128
    assert min(each.optimizer.weight_decay for each in replicate.tried) >= 0.2


def test_keeping_the_first_architecture_adds_two_candidates_to_the_same_search():
    actual, expected = (run_with_mock_errors(each, 2.0) for each in ({}, {"search.architecture": []}))
    assert [each.trials for each in actual.tried] == [each.trials for each in expected.tried]
    assert len(actual.trained) == len(expected.trained) + 2 * 3


def test_the_search_without_bins_tries_only_lower_weight_decays_within_the_given_range():
    replicate = run_with_mock_errors({"optimizer.weight_decay": "auto:0.02:9"}, 0.5)
    decays = {each.optimizer.weight_decay for each in replicate.tried}
    assert len(decays) == 6 and min(decays) >= 0.02
    assert max(decays) <= replicate.architectures[0].optimizer.weight_decay < 9


def test_two_layers_get_no_more_weights_than_the_time_limit_allows():
    replicate = run_with_mock_errors({}, 0.5, data=(X[:, :1], Y))
    widest_initial = (1 + 16 + 1) * 128 + 129
    assert (
        widest_initial < max(count_weights(each.trials[0]) for each in replicate.tried) < 2 * widest_initial
    )


@pytest.mark.parametrize("settings", [{"model.hidden": 4}, {"optimizer": "evidence"}, {"side": "baseline"}])
def test_an_inapplicable_search_is_refused(settings):
    with pytest.raises(UserError, match=r"search\.architecture needs"):
        build_job_spec({"dataset": (X, Y), "search.architecture": ["depth"]} | settings)


def test_the_record_the_model_and_the_report_state_the_choice(command):
    pd.DataFrame(X, columns=list("abcd")).assign(y=Y).to_csv("t.csv", index=False)
    settings = (
        "search.low=24 search.high=24 optimizer.weight_decay=0.1 train.epochs=60 report=false device=cpu"
    )
    ran = command(f"fracbp dataset=table dataset.path=t.csv dataset.target=y {settings} hydra.run.dir=run")
    result = json.loads(Path("run/result.json").read_bytes())
    [seed] = result["replicates"]
    model, trials = torch.load("run/model.pt", weights_only=True), pd.read_csv("run/trials.csv")
    assert (seed["architecture"]["bins"], seed["architecture"]["depth"]) == (None, 2)
    assert (model["bins"], model["depth"], len(model["layers"]), "features" in model) == (None, 2, 3, False)
    assert len(trials) == seed["trainings"]
    compared = trials[trials.role == "architecture"].groupby(["bins", "depth"], dropna=False, sort=False)
    expected = compared.validation_rmse.mean().tolist()
    page = write_report(Path("run")).path.read_text(encoding="utf-8")
    for text in (ran.out, page):
        assert "chose 2 hidden layers without bins" in text
        initial, deep, shallow = map(float, re.findall(r"([\d.]+) for \d hidden layer", text))
        [margin] = map(float, re.findall(r"lower by more than ([\d.]+),", text))
        assert [initial, deep, shallow] == pytest.approx(expected, rel=1e-3)
        assert deep < min(shallow, initial - margin) and margin >= 0.03 * initial
    assert "model.depth=2" in page and "model.bins=null" in page
    columns = build_hparams_columns(result)
    assert columns["model.depth"] == 2 and "model.bins" not in columns
    [run] = read_records(Path("run")).runs
    assert "depth 2" in _describe_models([run])[0]
    tuned = replace(run, seeds={0: replace(run.first_seed, tuned={"weight_decay": 0.1})})
    assert "weight decay was tuned again" in " ".join(_describe_tuning({"method": [tuned]}))
    assert "tuned again" not in " ".join(_describe_tuning({"method": [run]}))
    assert np.corrcoef(command("fracbp-predict run t.csv").table().y, Y)[0, 1] > 0.8
