"""`repeats=auto` against fixed numbers of seeds, from Python and under each kind of launcher."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest

import fracbp as api
from fracbp.errors import UserError
from fracbp.jobs import looks
from fracbp.report import sequential
from fracbp.storage.result import flatten_metrics
from tests.sweep_helpers import QUICK, read_results, take_snapshot

SETTINGS = {
    **{"model.hidden": 3, "train.epochs": 6, "train.dtype": "float64", "optimizer.lr": 0.2},
    **{"twin": False, "report": False, "device": "cpu", "repeats": "auto"},
}
CONTENDERS, BASELINES = {"mine": {"optimizer": "causal"}}, {"SGD": {"optimizer": "sgd"}}
COMMAND = ("-m", *QUICK, "train.epochs=6", "train.dtype=float64", "repeats=auto", "hydra.sweep.dir=sweep")


@pytest.fixture
def final_seed_counts(monkeypatch):
    """Look at 2, 3 and 5 seeds, and make each data set's verdict final from the given number of seeds."""
    seed_counts, compute_verdict = {"boston": 3, "wine": 2}, looks.compute_verdict
    for module in (looks, sequential):
        monkeypatch.setattr(module, "SEED_COUNTS", (2, 3, 5))

    def compute_scripted_verdict(runs):
        verdict = compute_verdict(runs)
        is_final = verdict.seeds >= seed_counts[runs[0].settings["dataset.name"]]
        return replace(verdict, outcome="better" if is_final else "undecided", is_final=is_final)

    monkeypatch.setattr(looks, "compute_verdict", compute_scripted_verdict)
    return seed_counts


def count_seeds(root):
    return [len(result["replicates"]) for result in read_results(root)]


def test_it_stops_at_the_first_final_verdict_and_equals_fixed_repeats(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(looks, "SEED_COUNTS", (2,))  # a first look that is too small to decide anything
    contenders = {"mine": {"optimizer": "causal", "optimizer.lr": 0.18}}
    settings = SETTINGS | {"train.epochs": 20}
    study = api.compare(contenders, settings, BASELINES, tmp_path / "auto")
    assert "Boston, 2 seeds: undecided, continuing to 20" in capsys.readouterr().err
    assert study.verdict.is_final and study.verdict.seeds == 20
    fixed = api.compare(contenders, settings | {"repeats": 20}, BASELINES, tmp_path / "fixed")
    assert study.verdict.interval == pytest.approx(fixed.verdict.interval)
    for actual, expected in zip(read_results(study.folder), read_results(fixed.folder), strict=True):
        assert actual["settings"] == expected["settings"]
        assert flatten_metrics(actual["metrics"]) == pytest.approx(flatten_metrics(expected["metrics"]))


def test_only_open_tasks_grow_across_an_interruption_and_a_new_contender(
    tmp_path, engine, capsys, final_seed_counts
):
    settings = SETTINGS | {"dataset": ["boston", "wine"], "dataset.validation": 0.2}  # selects a contender

    def interrupt(trials):
        if trials[0].split.seed >= 2:
            os.kill(os.getpid(), signal.SIGINT)

    engine.on_start = interrupt
    with pytest.raises(KeyboardInterrupt):
        api.compare(CONTENDERS, settings, BASELINES, tmp_path)
    engine.on_start, engine.trial_groups = lambda trials: None, []
    api.compare(CONTENDERS, settings, BASELINES, tmp_path)
    assert count_seeds(tmp_path) == [3, 3, 2, 2]
    assert all(trial.split.seed >= 2 for group in engine.trial_groups for trial in group)
    assert [line for line in capsys.readouterr().err.splitlines() if "repeats=auto" in line] == [
        "repeats=auto: Boston, 2 seeds: undecided, continuing to 3; Wine, 2 seeds: better.",
        "repeats=auto: Boston, 3 seeds: better; Wine, 2 seeds: better.",
    ]

    before, engine.trial_groups = {path: take_snapshot(path) for path in tmp_path.glob("*_*")}, []
    api.compare(CONTENDERS, settings, BASELINES, tmp_path)
    assert not engine.trial_groups
    api.compare(CONTENDERS | {"new": {"optimizer": "adam"}}, settings, BASELINES, tmp_path)
    assert count_seeds(tmp_path) == [3, 3, 2, 2, 3, 2]
    assert len(before) == 4 and before == {path: take_snapshot(path) for path in before}


def test_fewer_seeds_than_the_first_look_count_as_that_look(tmp_path, final_seed_counts, monkeypatch, capsys):
    for module in (looks, sequential):
        monkeypatch.setattr(module, "SEED_COUNTS", (3, 5))
    api.compare(CONTENDERS, SETTINGS | {"repeats": 2}, BASELINES, tmp_path)
    api.compare(CONTENDERS, SETTINGS, BASELINES, tmp_path)
    assert "2 seeds: undecided, continuing to 5" in capsys.readouterr().err


def test_it_stops_at_the_last_look(tmp_path, final_seed_counts):
    final_seed_counts["boston"] = 1000
    api.compare(CONTENDERS, SETTINGS, BASELINES, tmp_path)
    assert count_seeds(tmp_path) == [5, 5]


@pytest.mark.parametrize("launcher", ["packing", "basic"])
def test_the_command_grows_its_sweep(fracbp, final_seed_counts, launcher):
    done = fracbp(*COMMAND, "optimizer=sgd,causal", f"hydra/launcher={launcher}")
    assert (done.code, done.out.count("2 jobs finished"), count_seeds("sweep")) == (0, 1, [3, 3])
    assert len(Path("sweep/trials.csv").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optimizer=sgd,adam"], "needs a contender and a baseline"),
        (["optimizer=sgd,causal", "seed=0,100"], "do not vary seed or repeats"),
        (["optimizer=sgd,causal", "hydra/sweeper=basic"], "this sweeper sends batches"),
    ],
)
def test_a_sweep_that_cannot_stop_by_its_verdict_is_rejected(fracbp, arguments, message):
    assert message in fracbp(*COMMAND, *arguments).line
    assert not read_results(".")


def test_a_single_run_is_rejected():
    with pytest.raises(UserError, match="needs a contender and a baseline"):
        api.run({"repeats": "auto"})
