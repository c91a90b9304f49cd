"""Comparisons with real training: which methods take part, which are comparable, and how failures count."""

import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import fracbp as api
from fracbp.cli.output import format_number, format_run_summary
from fracbp.errors import UserError
from fracbp.jobs.sweep import add_user_contender
from fracbp.report.comparison import compute_verdict
from fracbp.report.records import SeedResult
from fracbp.report.sections.comparison import compute_running_best
from fracbp.rules import Rule
from tests.report.simulated import Page, create_run, read_table

SMALL = {
    "dataset": "wine",
    "model.hidden": 4,
    "train.epochs": 12,
    "train.dtype": "float64",  # nothing is compiled for it
    "search.repeats": 1,
    "search.budget": 6,
    "repeats": 2,
    "device": "cpu",
    "report": False,
}
ADAM = {"Adam": "adam"}


@dataclass(frozen=True)
class Broken(Rule):
    def update(self, gradient, weights, state, step):
        return gradient * float("nan"), {}


def read_results(directory):
    return [json.loads(path.read_text()) for path in sorted(Path(directory).glob("*/result.json"))]


def test_the_command_adds_a_contender_in_one_line_and_leaves_the_baselines_alone(fracbp, own_code):
    common = ["experiment=compare", *(f"{key}={value}" for key, value in SMALL.items())]
    mine = ["optimizer=custom", "optimizer._target_=own_code.Sign", "+optimizer.momentum=0.5,0.7"]
    outcome = fracbp(*common, *mine, "hydra.sweep.dir=mine")
    head, *rows = (line.split() for line in outcome.out.splitlines()[:6])
    assert outcome.code == 0 and head[:3] == ["job", "method", "role"] and "label" not in head
    assert [row[1:3] for row in rows[2:]] == [["AdamW", "baseline"], *[["Sign", "contender"]] * 2]
    assert "A contender is an optimizer under test." in outcome.out
    built_in = ["optimizer=causal", "optimizer.alpha=0.5", "label=half", "report=true"]
    finding = fracbp(*common, *built_in, "hydra.sweep.dir=half").out.partition("On Wine, half")[2]
    assert "the best tuned baseline" in finding and "its step-size-matched control" in finding

    def describe_jobs(directory):
        keys = "optimizer.name", "side", "optimizer.alpha"
        return [tuple(result["settings"].get(key) for key in keys) for result in read_results(directory)]

    baselines = [(name, "baseline", 1) for name in ("sgd", "sgd", "adamw")]
    assert describe_jobs("mine") == baselines + [("Sign", "contender", None)] * 2
    assert describe_jobs("half") == [*baselines, ("causal", "contender", 0.5)]
    assert [row["method"] for row in read_table(Path("half"), "twins")] == ["half"]


def test_only_a_comparison_gives_the_optimizer_a_separate_job():
    def create_jobs(experiment, **more):
        return [{"experiment": experiment, "method": method, **more} for method in ("sgd", "causal")]

    added = add_user_contender(create_jobs("fair_comparison", optimizer="adam", seed="3"))
    assert [(job["method"], job.get("optimizer"), job["seed"]) for job in added] == [
        ("sgd", None, "3"),
        ("causal", None, "3"),
        ("own", "adam", "3"),
    ]
    for same in (
        create_jobs("wine_bounds", optimizer="adam"),
        create_jobs("fair_comparison", **{"optimizer.lr": "0.1"}),
    ):
        assert add_user_contender(same) == same


def test_several_data_sets_get_a_verdict_each_and_one_table(tmp_path):
    x = np.random.default_rng(0).normal(size=(60, 2))
    data = ["wine", {"dataset": "boston", "train.epochs": 5}, (x, x.sum(1))]
    study = api.compare({"mine": "rmsprop"}, SMALL | {"dataset": data}, ADAM, tmp_path)
    assert len(study.verdicts) == 3 and study.verdict.outcome is None
    assert list(study.verdict_table["score"]) == ["test accuracy", "test R²", "test R²"]
    assert [result["settings"]["train.epochs"] for result in read_results(tmp_path)] == [12, 12, 5, 5, 12, 12]
    alone = api.compare({"mine": "rmsprop"}, SMALL, ADAM)
    assert study.verdicts["Wine"] == alone.verdict
    with pytest.raises(UserError, match=r"dataset=\[\] lists nothing"):
        api.compare({"mine": "rmsprop"}, {"dataset": []})


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pair")
    settings = SMALL | {"dataset": "boston", "repeats": 3, "train.epochs": 50}
    api.compare({"mine": "rmsprop"}, settings | {"report": True}, ADAM, directory)
    return directory, settings


def load_with_contender(pair, tmp_path, **changes):
    """Load `pair` together with one more contender in a separate directory."""
    directory, settings = pair
    shutil.copytree(directory, tmp_path / "first")
    contender = {"experiment": "compare", "method": "sgd", "side": "contender", "label": "more"}
    api.run(settings | contender | changes, tmp_path / "second")
    return api.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"train.epochs": 5}, "train.epochs (50 and 5)"),
        ({"model.hidden": 5}, "model.hidden (4 and 5)"),
        ({"search.budget": 7}, "search.budget (6 and 7)"),
        ({"model.activation": "tanh"}, "model.activation (relu and tanh)"),
    ],
)
def test_runs_with_mismatched_settings_get_no_verdict(pair, tmp_path, changes, expected_text):
    study = load_with_contender(pair, tmp_path, **changes)
    assert study.verdict.outcome is None and expected_text in study.verdict.message
    assert expected_text in repr(study)


def test_default_budgets_that_differ_by_the_tuned_hyperparameters_get_no_verdict():
    plain = create_run([0.1, 0.2, 0.3])
    fixed, tuned = (create_run([0.5, 0.7, 0.6], name="causal", alpha=alpha) for alpha in (0.5, "auto"))
    assert compute_verdict([plain, fixed]).outcome == "better"
    assert (
        compute_verdict([plain, tuned]).outcome is None
        and "search.budget" in compute_verdict([plain, tuned]).message
    )


def test_too_small_a_budget_is_refused_with_its_remedy():
    with pytest.raises(UserError, match="too small to tune lr, momentum: give 6"):
        api.compare({"mine": "rmsprop"}, SMALL | {"search.budget": 4})


def test_extra_seeds_of_one_method_change_no_verdict(pair, tmp_path):
    same, more = (
        load_with_contender(pair, tmp_path / "same"),
        load_with_contender(pair, tmp_path / "more", repeats=8),
    )
    assert more.verdict == same.verdict and more.verdict.seeds == 3


def test_the_steps_to_reach_the_baseline_follow_from_the_curves(pair):
    directory, _ = pair
    curves = []
    for path in sorted(directory.glob("*/details.npz")):
        with np.load(path) as arrays:
            steps = arrays["steps"]
            curves.append(arrays["curves"][list(arrays["tags"]).index("test/error")])
    rows = {row["method"]: row for row in read_table(directory, "speed")}
    for name, seeds in zip(("mine", "Adam"), curves, strict=True):
        hits = [steps[curve <= last] for curve, last in zip(seeds, curves[1][:, -1], strict=True)]
        reached = sorted(hit[0] for hit in hits if len(hit))
        assert int(rows[name]["seeds that reach it"]) == len(reached)
        assert rows[name]["median steps"] == (str(reached[1]) if len(reached) > 1 else "")  # of three
    assert rows["Adam"]["seeds that reach it"] == "3"
    assert (rows["mine"]["buffers"], rows["Adam"]["buffers"]) == ("1", "2")


def test_a_failure_to_time_a_step_keeps_the_result(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("fracbp.jobs.step_cost._time_steps", lambda *arguments: 1 / 0)
    settings = {"optimizer.lr": 0.1, "side": "contender", "model.hidden": 4, "train.epochs": 100}
    api.run(settings | {"device": "cpu", "report": False}, tmp_path)
    assert (tmp_path / "result.json").exists() and "omits the cost of a step" in caplog.text


def test_the_cost_of_a_step_is_measured_for_rules_and_classes(pair, tmp_path):
    sizes = {row["method"]: float(row["Boston"]) for row in read_table(pair[0], "state_size")}
    assert sizes == {"Adam": 2, "mine": 1}
    assert all(float(row["Boston"]) > 0 for row in read_table(pair[0], "step_time"))
    settings = {
        "optimizer": partial(torch.optim.Adam, amsgrad=True),
        "optimizer.lr": 0.01,
        "side": "contender",
    }
    api.run(settings | {"model.hidden": 2, "train.epochs": 30, "device": "cpu", "report": False}, tmp_path)
    with np.load(tmp_path / "details.npz") as arrays:
        parameter_bytes = 4 * (14 * 2 + 3)
        assert arrays["state_and_parameter_bytes"].tolist() == [3 * parameter_bytes, parameter_bytes]


def test_the_budget_table_follows_from_the_order_of_tuning_trials(pair):
    tuning_trials = api.load(pair[0]).trials.query("role == 'probe' and label == 'Adam'")
    errors = tuning_trials.assign(
        error=tuning_trials["validation_error"].where(tuning_trials["status"] == "ok", np.inf)
    )
    [row] = (row for row in read_table(pair[0], "budget") if row["method"] == "Adam")
    for count in (2, 3, 6):
        expected = errors[errors["candidate"] <= count].groupby("seed")["error"].min().median()
        assert float(row[f"after {count}"]) == pytest.approx(expected)


def test_the_best_so_far_is_the_median_of_running_minima():
    errors = [(np.inf, 5.0, 7.0, 1.0), (4.0, 6.0, 2.0, 3.0), (np.inf, 3.0)]
    seeds = [SeedResult("ok", 1, 0.1, {}, candidates=each) for each in errors]
    assert compute_running_best(seeds) == [np.inf, 4.0, 3.0, 2.0]


def test_a_method_whose_candidates_all_fail_loses_and_counts_alike_everywhere(tmp_path):
    study = api.compare({"broken": Broken()}, SMALL | {"report": True}, ADAM, tmp_path)
    assert study.verdict.outcome == "worse" and "every network of broken failed" in study.verdict.message
    assert "Every network of broken failed" in Page(tmp_path).text

    majority = 71 / 178  # Wine has 59, 71 and 48 rows of its three classes
    [directory] = tmp_path.glob("*broken")
    [shown] = (row for row in read_table(tmp_path, "methods") if row["method"] == "broken")
    assert float(shown["test accuracy (%)"]) == pytest.approx(100 * majority)
    [logged] = EventAccumulator(str(directory / "tensorboard")).Reload().Scalars("final/test_accuracy")
    assert logged.value == pytest.approx(majority)
    assert format_number(100 * majority) in format_run_summary(
        json.loads((directory / "result.json").read_text()), directory
    )


def test_one_seed_gives_a_message_and_no_verdict():
    verdict = api.compare({"mine": "rmsprop"}, SMALL | {"repeats": 1}, ADAM).verdict
    assert verdict.outcome is None and "a verdict needs repeats=2 or more" in verdict.message
