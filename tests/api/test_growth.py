"""Sweeps that are extended with values and repeats, and settings that apply to only some jobs of a sweep."""

import json
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest

from fracbp import load, sweep
from fracbp.config.builder import build_job_spec
from fracbp.jobs.execution import redistribute_checkpoints
from fracbp.jobs.sweep import Sweep
from fracbp.storage.directory import Job
from fracbp.storage.result import read_result
from fracbp.storage.signals import SignalHandler, StopRequested
from tests.storage.test_formats import COMMANDS, FORMAT_1
from tests.sweep_helpers import QUICK, read_results, take_snapshot

SWEEP = ("-m", *QUICK, "hydra.sweep.dir=sweep")


def list_trained_trials(engine):
    return [trial for group in engine.trial_groups for trial in group]


def list_job_directories(root="sweep"):
    return [job["folder"] for job in json.loads(Path(root, "sweep.json").read_text())["jobs"]]


def test_more_values_train_only_what_is_new(fracbp, engine):
    assert not fracbp(*SWEEP, "model.hidden=3,5").line
    before = take_snapshot(Path("sweep/1_hidden=5"))
    engine.trial_groups = []
    grown = fracbp(*SWEEP, "model.hidden=5,4,3", "seed=0,1")
    assert "6 jobs finished" in grown.out
    new = {(trial.model.hidden, trial.split.seed) for trial in list_trained_trials(engine)}
    assert new == {(5, 1), (4, 0), (4, 1), (3, 1)}
    assert list_job_directories()[:3] == ["0_hidden=3", "1_hidden=5", "2_hidden=5,seed=1"]
    assert take_snapshot(Path("sweep/1_hidden=5")) == before
    assert "num: 2" in Path("sweep/2_hidden=5,seed=1/.hydra/hydra.yaml").read_text()
    assert len(Path("sweep/trials.csv").read_text().splitlines()) == 1 + 6


@pytest.mark.parametrize("begun_by", ["command", "python"])
def test_values_and_repeats_grow_together_through_either_front_end(fracbp, engine, begun_by):
    settings = dict(line.split("=") for line in QUICK) | {"report": False}

    def run_command(widths, repeats):
        assert not fracbp(*SWEEP, f"model.hidden={','.join(map(str, widths))}", f"repeats={repeats}").line

    def run_api(widths, repeats):
        sweep({"model.hidden": widths}, settings | {"repeats": repeats}, "sweep")

    begin, grow = (run_command, run_api) if begun_by == "command" else (run_api, run_command)
    begin([3, 5], 1)
    engine.trial_groups = []
    grow([3, 4, 5], 2)
    new = sorted((trial.model.hidden, trial.split.seed) for trial in list_trained_trials(engine))
    assert new == [(3, 1), (4, 0), (4, 1), (5, 1)]

    fresh = sweep({"model.hidden": [3, 5, 4]}, settings | {"repeats": 2})
    pd.testing.assert_frame_equal(load("sweep").trials, fresh.trials, rtol=1e-4)
    pd.testing.assert_frame_equal(pd.read_csv("sweep/trials.csv"), fresh.trials, rtol=1e-4)


def test_a_sweep_of_format_1_grows(fracbp, engine):
    shutil.copytree(FORMAT_1 / "sweep", "sweep")
    old = read_result(Path("sweep/0_optimizer=sgd"))["replicates"]
    arguments = [word for word in COMMANDS["sweep"] if not word.startswith("optimizer=")]
    assert not fracbp(*arguments, "optimizer=causal,sgd,noncausal", "repeats=2").line
    new = sorted((trial.optimizer.name, trial.split.seed) for trial in list_trained_trials(engine))
    assert new == [("causal", 0), ("causal", 1), ("noncausal", 1), ("sgd", 1)]
    assert list_job_directories() == ["0_optimizer=sgd", "1_optimizer=noncausal", "2_optimizer=causal"]
    assert read_result(Path("sweep/0_optimizer=sgd"))["replicates"][:1] == old
    assert list(pd.read_csv("sweep/trials.csv")["seed"]) == [0, 1] * 3


@pytest.mark.parametrize("shards", [[[0, 1, 2, 3]], [[0], [1, 2], [3]]])
def test_checkpoints_are_reused_after_resharding(tmp_path, engine, shards):
    settings = {"search": "none", "train.epochs": 50, "search.repeats": 1, "device": "cpu"}
    jobs = [Job(tmp_path / str(n), n, spec=build_job_spec(settings | {"seed": n})) for n in range(4)]
    full_sweep = Sweep(tmp_path, [], False)

    def stop_at_the_final_networks(trials):
        if trials[0].role == "final":
            os.kill(os.getpid(), signal.SIGINT)

    engine.on_start = stop_at_the_final_networks
    for shard in (jobs[:2], jobs[2:]):
        with pytest.raises(StopRequested), SignalHandler() as signals:
            full_sweep.train(shard, signals)
    done = {trial for trial in list_trained_trials(engine) if trial.role == "probe"}
    engine.on_start, engine.trial_groups = lambda trials: None, []
    shards = [[jobs[number] for number in shard] for shard in shards]
    redistribute_checkpoints(tmp_path, shards)
    for shard in shards:
        assert not full_sweep.train(shard, SignalHandler())
    assert len(read_results(tmp_path)) == 4 and not list(tmp_path.glob(".checkpoint-*"))
    assert done and not done & set(list_trained_trials(engine))


@pytest.mark.parametrize(
    ("plain", "values"),
    [
        ("sgd", ["optimizer.alpha=2/9,8/9"]),
        ("adam", ["optimizer.alpha=2/9,1"]),
        ("sgd", ["optimizer.terminal=zero,previous", "optimizer.eps=0.01"]),
    ],
)
def test_an_optimizer_without_an_order_trains_once_in_a_sweep_over_orders(fracbp, plain, values):
    assert "3 jobs finished" in fracbp(*SWEEP, f"optimizer={plain},noncausal", *values).out
    assert [each["settings"]["optimizer.name"] for each in read_results("sweep")] == [
        plain,
        "noncausal",
        "noncausal",
    ]
    assert list_job_directories()[0] == f"0_optimizer={plain}"


def test_an_order_that_no_job_has_is_refused(fracbp):
    assert "has no order" in fracbp(*SWEEP, "optimizer=sgd,adam", "optimizer.alpha=1,2/9").line


def test_each_job_needs_a_distinct_directory(fracbp):
    assert "job 1 no directory of its own" in fracbp(*SWEEP, "seed=0,1", "hydra.sweep.subdir=same").line
