"""The directories in format_2/ were created by fracbp 0.2.0, with the calls in its stored_code.py."""

import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from fracbp import load
from fracbp.cli import predict
from fracbp.errors import UserError
from fracbp.storage.formats import get_identifying_settings
from fracbp.storage.result import read_result
from tests.storage.test_formats import mark_outcomes, read_markers
from tests.sweep_helpers import take_snapshot

FORMAT_2 = Path(__file__).parent / "format_2"
RUNS = ["rule", "chain", "class", "model", "table"]


@pytest.fixture
def stored_code(tmp_path, monkeypatch):
    shutil.copytree(FORMAT_2, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("stored_code")
    del sys.modules["stored_code"]


def list_trained(engine):
    return [trial for group in engine.trial_groups for trial in group]


def test_every_directory_opens_without_its_code():
    assert [len(load(FORMAT_2 / name).jobs) for name in (*RUNS, "comparison")] == [1, 1, 1, 1, 1, 2]
    assert load(FORMAT_2 / "comparison").verdict.outcome is not None


def test_a_stored_table_predicts_as_it_did(stored_code, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["fracbp-predict", "table", "homes.csv", "-o", "again.csv"])
    predict.main()
    pd.testing.assert_frame_equal(pd.read_csv("again.csv"), pd.read_csv("predicted.csv"), rtol=1e-6)


def test_a_stored_module_loads_into_the_users_model(stored_code):
    module = stored_code.create_model((13,), 1, 3)
    module.load_state_dict(torch.load("model/model.pt")["state_dict"])
    assert np.isfinite(module(torch.zeros(1, 13)).item())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_gains_seeds_and_is_reproduced_only_once(stored_code, engine, name):
    before = read_result(Path(name))
    stored_code.train(name, repeats=2)
    after = read_result(Path(name))
    assert after["replicates"][:1] == before["replicates"] and len(after["replicates"]) == 2
    assert get_identifying_settings(after["settings"]) == get_identifying_settings(before["settings"]) | {
        "repeats": 2
    }
    engine.trial_groups.clear()
    stored_code.train(name, repeats=3)
    assert {trial.split.seed for trial in list_trained(engine)} == {2}


@pytest.mark.parametrize("name", ["rule", "class", "table"])
def test_revision_2_trains_a_seed_as_format_2_did(stored_code, name):
    expected = load(name).trials
    shutil.rmtree(name)
    actual = stored_code.train(name, **{"train.revision": 2}).trials
    assert list(actual.lr) == list(expected.lr)
    np.testing.assert_allclose(actual.train_error.iloc[-1], expected.train_error.iloc[-1], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "constant", "value"),
    [
        ("rule", "EXPONENT", 0.51),
        ("chain", "EXPONENT", 0.51),
        ("model", "SLOPE", 0.11),
        ("interrupted", "EXPONENT", 0.51),
        ("interrupted", "SLOPE", 0.12),
    ],
)
def test_code_that_does_not_reproduce_is_refused(stored_code, name, constant, value):
    setattr(stored_code, constant, value)
    before = take_snapshot(Path(name))
    with pytest.raises(UserError, match=r"another version of the code of .* use another directory"):
        stored_code.train(name, repeats=2)
    assert take_snapshot(Path(name)) == before


def test_another_setting_is_named_instead_of_the_digest(stored_code):
    with pytest.raises(UserError, match=r"train\.epochs=12, not 13"):
        stored_code.train("rule", **{"train.epochs": 13})


def test_a_checkpoint_resumes_after_its_table_has_moved(stored_code):
    stored_count = mark_outcomes(Path("interrupted"))
    moved = Path("homes.csv").rename("moved.csv").absolute()
    stored_code.train("interrupted", **{"dataset.path": moved})
    assert len(read_markers(Path("interrupted"))) == stored_count >= 3


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_comparison_grows_and_retrains_only_an_edited_method(stored_code, engine, is_edited):
    stored_code.EXPONENT += 0.1 * is_edited
    study = stored_code.train("comparison", repeats=3)
    probes = {
        (trial.optimizer.name, trial.split.seed) for trial in list_trained(engine) if trial.role == "probe"
    }
    assert probes == {("sgd", 2), ("Power", 2)} | ({("Power", 0), ("Power", 1)} if is_edited else set())
    assert list(study.jobs.seeds) == [3, 3] and study.verdict.outcome is not None
    assert list(load("comparison/0_label=mine").jobs.seeds) == [2 if is_edited else 3]
