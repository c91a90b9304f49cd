"""The directories in format_1/ were created by fracbp 0.1.0, with the commands in its commands.json."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fracbp.cli import predict
from fracbp.config.data import DataSpec, SurfaceSpec, TableSpec
from fracbp.config.job import EvidenceSpec, HMCSpec, JobSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.jobs.job import create_job_generator
from fracbp.report.html import write_report
from fracbp.report.reading import read_records
from fracbp.storage import checkpoint, formats
from fracbp.storage.formats import AddedSetting, compute_trial_key, read_record
from fracbp.storage.migrations.format_1 import compute_format_1_key
from fracbp.storage.signals import SignalHandler, StopRequested
from tests.sweep_helpers import create_fixed_width_spec, read_results, run_sweep

FORMAT_1 = Path(__file__).parent / "format_1"
COMMANDS = {name: line.split() for name, line in json.loads((FORMAT_1 / "commands.json").read_text()).items()}
for _name in ("run", "sweep", "stopped_run"):
    COMMANDS[_name].append("protocol=paper")  # the changelog's step


@pytest.fixture
def legacy_root(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("directory", "create_specs"),
    [
        ("run", lambda: (DataSpec(), BuiltInOptimizerSpec())),
        ("table", lambda: (TableSpec(path="homes.csv", target=("price",)), BuiltInOptimizerSpec())),
        ("stopped_bayes/0_optimizer=evidence", lambda: (SurfaceSpec(), EvidenceSpec())),
        ("stopped_bayes/1_optimizer=hmc", lambda: (SurfaceSpec(), HMCSpec())),
    ],
)
def test_every_added_setting_has_a_legacy_value(legacy_root, directory, create_specs):
    dataset, optimizer = create_specs()
    current = JobSpec(dataset=dataset, optimizer=optimizer).get_settings()
    stored = read_record(legacy_root / directory / ".hydra" / "settings.json")["settings"]
    missing = [key for key, value in current.items() if value is not None and key not in stored]
    assert not missing, "give each of these an entry in ADDED_SETTINGS, in fracbp/storage/formats.py"
    assert not stored.keys() - current.keys(), (
        "these jobs have no such setting: see `required_key` in formats.py"
    )


@pytest.mark.parametrize("name", ["run", "sweep", "table"])
def test_a_finished_directory_is_displayed_without_training(legacy_root, fracbp, engine, name):
    before = read_results(legacy_root / name)
    run = fracbp(*COMMANDS[name])
    assert (run.code, run.line, engine.trial_groups) == (0, "", [])
    assert read_results(legacy_root / name) == before


def test_a_format_1_command_is_told_to_pin_the_protocol(legacy_root, fracbp):
    assert "add protocol=paper" in fracbp(*COMMANDS["run"][:-1]).line


def mark_outcomes(directory):
    """Add a marker metric to each stored outcome, and return the number of outcomes."""
    path = directory / ".checkpoint-0" / "outcomes-0.pt"
    saved = torch.load(path, weights_only=True)
    outcomes = json.loads(saved["figures"])
    for number, outcome in enumerate(outcomes.values()):
        outcome["metrics"]["stored"] = number
    torch.save(saved | {"figures": json.dumps(outcomes)}, path)
    return len(outcomes)


def read_markers(directory):
    with (directory / "trials.csv").open(newline="") as file:
        return {int(row["stored"]) for row in csv.DictReader(file) if row.get("stored")}


# The table sweep has finished one job of three trials. Its seeds 1 and 2 fit other categories than seed 0.
@pytest.mark.parametrize(
    ("name", "written"), [("stopped_run", 0), ("stopped_sweep", 3), ("stopped_bayes", 0)]
)
def test_an_interrupted_directory_resumes_with_every_finished_trial(legacy_root, fracbp, name, written):
    stored = mark_outcomes(legacy_root / name)
    run = fracbp(*COMMANDS[name])
    assert (run.code, run.line) == (0, "")
    assert len(read_markers(legacy_root / name)) == stored - written > 4
    assert not (legacy_root / name / ".checkpoint-0").exists()


def test_a_checkpoint_of_two_releases_keeps_the_trials_of_both(legacy_root, fracbp, engine, monkeypatch):
    stored, record = mark_outcomes(legacy_root / "stopped_sweep"), checkpoint.Checkpoint.record_outcomes

    def stop_at_first_outcome(self, outcomes, unfinished):
        record(self, outcomes, unfinished)
        finished.update(outcomes)
        if outcomes:
            self.signals.received = signal.SIGTERM

    finished = set()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "record_outcomes", stop_at_first_outcome)
        assert fracbp(*COMMANDS["stopped_sweep"]).code == 128 + signal.SIGTERM
    engine.trial_groups.clear()
    assert fracbp(*COMMANDS["stopped_sweep"]).code == 0
    assert finished.isdisjoint(trial for group in engine.trial_groups for trial in group)
    assert len(read_markers(legacy_root / "stopped_sweep")) == stored - 3


def test_another_version_keeps_finished_trials_and_restarts_the_others(tmp_path, engine, monkeypatch):
    specs, signals = [create_fixed_width_spec(lr="auto")], SignalHandler()
    monkeypatch.setattr("fracbp.jobs.sweep.SignalHandler", lambda: signals)

    def stop_in_final_trial():
        if engine.trial_groups[-1][0].role == "final":
            signals.received = signal.SIGTERM

    engine.on_advance = stop_in_final_trial
    with pytest.raises(StopRequested):
        run_sweep(tmp_path, specs)
    path = tmp_path / ".checkpoint-0" / "state.pt"
    state = torch.load(path, weights_only=True)
    [group] = state["cohorts"]
    torch.save(state | {"version": "0.1.9", "cohorts": [group | {"state": {"layout": "another"}}]}, path)
    signals.received, engine.on_advance, engine.trial_groups = None, lambda: None, []
    run_sweep(tmp_path, specs)
    assert {trial.role for group in engine.trial_groups for trial in group} == {"final"}
    assert [result["status"] for result in read_results(tmp_path)] == ["ok"]


def test_old_and_new_seeds_pool(legacy_root, fracbp):
    (legacy_root / "pool").mkdir()
    (legacy_root / "run").rename(legacy_root / "pool" / "old")
    assert fracbp(*COMMANDS["run"], "seed=1", "report=false", "hydra.run.dir=pool/new").code == 0
    [run] = read_records(legacy_root / "pool").runs
    assert sorted(run.seeds) == [0, 1]
    assert sorted("fracbp 0.1.0" in platform for platform in run.platforms) == [False, True]


def test_a_table_keeps_its_stored_preparation_and_pools_with_seeds_that_set_it(legacy_root, fracbp):
    assert fracbp(*COMMANDS["table"], "repeats=2").code == 0
    (legacy_root / "pool").mkdir()
    (legacy_root / "table").rename(legacy_root / "pool" / "old")
    for seed, preparation in ((2, 1), (3, "null")):
        overrides = f"seed={seed}", f"dataset.preparation={preparation}", f"hydra.run.dir=pool/{seed}"
        assert fracbp(*COMMANDS["table"], *overrides, "train.revision=2").code == 0
    pooled = {
        run.settings["dataset.preparation"]: sorted(run.seeds)
        for run in read_records(legacy_root / "pool").runs
    }
    assert pooled == {1: [0, 1, 2], 2: [3]}


@pytest.mark.parametrize(
    ("name", "expected_text"), [("run", "0.399"), ("table", "0.782"), ("stopped_sweep", "1 of 2 jobs")]
)
def test_reports(legacy_root, name, expected_text):
    assert expected_text in write_report(legacy_root / name).finding


@pytest.mark.lazy_imports
def test_a_sweeps_report_needs_no_torch(legacy_root):
    program = (
        "import sys; from fracbp.report import build_report; "
        "build_report('sweep'); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert "0.343" in (legacy_root / "sweep" / "report.html").read_text(encoding="utf-8")


def test_predictions(legacy_root, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fracbp-predict", "table", "homes.csv", "-o", "again.csv"])
    predict.main()
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("predicted.csv"), rtol=1e-6)


@pytest.mark.parametrize("name", ["run/result.json", "stopped_run/.hydra/settings.json", "sweep/sweep.json"])
def test_a_later_format_is_refused(legacy_root, fracbp, name):
    (legacy_root / name).write_text(json.dumps(json.loads((legacy_root / name).read_text()) | {"format": 99}))
    assert "upgrade fracbp" in fracbp(*COMMANDS[name.partition("/")[0]]).line


@dataclass(frozen=True)
class LaterTrainSpec(TrainSpec):
    shuffle: bool = True
    clip: float | None = None
    hook: object = field(default=None, compare=False)


def test_a_new_setting_changes_a_key_only_where_it_changes_the_training(monkeypatch):
    monkeypatch.setitem(formats.ADDED_SETTINGS, "train.shuffle", AddedSetting(True))
    [trial] = next(create_job_generator(create_fixed_width_spec()))

    def compute_keys(**new):
        later = replace(trial, train=LaterTrainSpec(**vars(trial.train), **new))
        return compute_trial_key(later), compute_format_1_key(later)

    assert (
        compute_keys() == compute_keys(hook=print) == (compute_trial_key(trial), compute_format_1_key(trial))
    )
    assert (
        len(
            {
                compute_keys()[0],
                compute_keys(shuffle=False)[0],
                compute_keys(clip=1.0)[0],
                compute_keys(clip=2.0)[0],
            }
        )
        == 4
    )
    assert compute_keys(shuffle=False)[1] is compute_keys(clip=1.0)[1] is None


def test_a_key_ignores_the_data_location_and_never_changes():
    [trial] = next(create_job_generator(create_fixed_width_spec()))
    assert (
        compute_trial_key(replace(trial, data=DataSpec(root="elsewhere")))
        == compute_trial_key(trial)
        == "9e5eda90432929c794b95f34"
    )


def test_data_in_memory_are_identified_by_their_contents():
    [trial] = next(create_job_generator(create_fixed_width_spec()))

    def compute_key(target):
        dataset = Dataset(np.eye(2), np.array([[0.0], [target]]), ["a", "b"], ["y"])
        return compute_trial_key(replace(trial, data=LoadedDataSpec(dataset=dataset)))

    assert compute_key(1.0) == compute_key(1.0) != compute_key(2.0)


def test_a_new_setting_is_filled_in_for_the_jobs_that_have_it(legacy_root, monkeypatch):
    monkeypatch.setitem(
        formats.ADDED_SETTINGS, "optimizer.jitter", AddedSetting(0.0, required_key="optimizer.chains")
    )
    jobs = read_record(legacy_root / "stopped_bayes" / "sweep.json")["jobs"]
    assert [job["settings"].get("optimizer.jitter") for job in jobs] == [None, 0.0]
