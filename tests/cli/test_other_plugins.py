"""Hydra's own launchers, and sweepers that are not fracbp's."""

import os
import signal
from pathlib import Path

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins

from fracbp.storage.directory import lock_directory
from tests.sweep_helpers import OWN_CODE, QUICK, read_results

SWEEP = ("-m", *QUICK, "hydra.sweep.dir=sweep")
ROOT = Path("sweep")


@pytest.mark.parametrize(
    "launcher",
    [("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), ("hydra/launcher=submitit_local",)],
    ids=["joblib", "submitit_local"],
)
def test_worker_processes_train_list_failures_and_resume(fracbp, own_code, launcher):
    command = (*SWEEP, *OWN_CODE, "seed=0,1", *launcher)
    with lock_directory(ROOT / "1_seed=1"):
        failed = fracbp(*command)
    assert "1 of 2 jobs failed" in failed.line
    assert "1 jobs finished" in failed.out
    assert "1_seed=1 is in use by another process" in failed.err

    with lock_directory(ROOT / "0_seed=0"):  # so it would fail, were it launched again
        done = fracbp(*command)
    assert (done.code, "2 jobs finished" in done.out) == (0, True)
    assert not list(ROOT.rglob("error.txt"))
    assert len((ROOT / "trials.csv").read_text().splitlines()) == 3

    assert fracbp("-m", *QUICK, *OWN_CODE, "seed=0,1", "hydra.sweep.dir=packed").code == 0
    for sent, packed in zip(read_results(ROOT), read_results("packed"), strict=True):
        assert sent["settings"] == packed["settings"]
        assert sent["metrics"]["test"] == pytest.approx(packed["metrics"]["test"], rel=1e-4)


@pytest.mark.parametrize("sweeper", ["grid", "basic"])
@pytest.mark.parametrize("edited", ["# @package _global_\nmodel: {hidden: 9}", "not: [yaml"])
def test_editing_yaml_changes_no_job_that_is_still_to_come(fracbp, engine, sweeper, edited):
    method = Path("own/method/mine.yaml")
    method.parent.mkdir(parents=True)
    method.write_text("# @package _global_\nmodel: {hidden: 4}")
    engine.on_start = lambda trials: method.write_text(edited)
    plugins = ("hydra/launcher=basic", f"hydra/sweeper={sweeper}")
    done = fracbp("--config-dir=own", *SWEEP, "method=mine", "seed=0,1", *plugins)
    assert (done.code, "2 jobs finished" in done.out) == (0, True)
    assert [result["hidden"] for result in read_results(ROOT)] == [4, 4]


def test_a_stopped_job_saves_and_then_lets_the_launchers_handler_requeue_it(fracbp, engine):
    saved = []

    def requeue(*_):
        saved.extend(ROOT.glob("*/.checkpoint-0/state.pt"))

    command = (*SWEEP, "train.epochs=2500", "seed=0,1", "hydra/launcher=basic")
    engine.on_advance = lambda: engine.advances == 30 and os.kill(os.getpid(), signal.SIGUSR2)
    before = signal.signal(signal.SIGUSR2, requeue)
    try:
        assert fracbp(*command).code == 128 + signal.SIGUSR2
    finally:
        signal.signal(signal.SIGUSR2, before)
    assert [path.parts[1] for path in saved] == ["1_seed=1"]
    assert fracbp(*command).code == 0
    assert engine.advances == 52  # none was repeated


def test_a_failed_launcher_still_prints_the_summary_table(fracbp):
    failed = fracbp(*SWEEP, "seed=0,1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=0")
    assert "2 of 2 jobs failed" in failed.line
    assert failed.err.count("hydra/launcher=joblib failed (ValueError: n_jobs == 0") == 2


def test_an_interrupted_launcher_prints_the_resume_command(fracbp, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("joblib.Parallel.__call__", interrupt)
    stopped = fracbp(*SWEEP, "hydra/launcher=joblib")
    assert stopped.code == 130
    assert stopped.err.endswith(f"hydra/launcher=joblib hydra.sweep.dir={ROOT.absolute()}\n")


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "plugins")
    from hydra_plugins.stand_in import OptunaSweeper

    Plugins.instance().register(OptunaSweeper)
    node = {"_target_": "hydra_plugins.stand_in.OptunaSweeper"}
    ConfigStore.instance().store("stand_in", node, group="hydra/sweeper")


@pytest.mark.parametrize("launcher", ["packing", "basic"])
def test_an_optimising_sweeper_without_validation_rows_is_refused_at_once(fracbp, engine, stand_in, launcher):
    refused = fracbp(*SWEEP, "hydra/sweeper=stand_in", f"hydra/launcher={launcher}")
    assert refused.line.endswith("no validation set: add dataset.validation=0.2")
    assert not engine.trial_groups
    assert not ROOT.exists()


@pytest.mark.parametrize("rows", ["dataset.validation=0.2", "train.patience=5", "optimizer.lr=auto"])
def test_any_source_of_validation_rows_serves_an_optimising_sweeper(fracbp, stand_in, rows):
    done = fracbp(*SWEEP, "hydra/sweeper=stand_in", "hydra/launcher=basic", rows)
    assert (done.code, "2 jobs finished" in done.out) == (0, True)
    for result in read_results(ROOT):
        assert f"told {result['validation_error']}\n" in done.out
