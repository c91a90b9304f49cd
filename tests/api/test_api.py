import json
import os
import signal
import tempfile
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

from fracbp import compare, load, run, sweep
from fracbp.errors import UserCodeError, UserError, get_user_traceback
from tests.sweep_helpers import read_results

QUICK = {"search": "none", "optimizer.lr": 0.05, "train.epochs": 30, "device": "cpu", "report": False}
NOTEBOOK = """
from dataclasses import dataclass
from torch import nn
from fracbp.rules import Rule

@dataclass(frozen=True)
class Scaled(Rule):
    factor: float = 2.0

    def update(self, gradient, weights, state, step):
        return self.factor * gradient, state

def net(input_shape, outputs, hidden):
    return nn.Sequential(nn.Linear(input_shape[0], hidden), nn.ReLU(), nn.Linear(hidden, outputs))
"""


def execute_cell(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names


def list_trained_trials(engine):
    return [trial for group in engine.trial_groups for trial in group]


def test_the_api_and_the_command_give_equal_results(fracbp):
    study = run(QUICK | {"optimizer": "adam"}, "python")
    lines = [f"{key}={value}" for key, value in QUICK.items()]
    assert not fracbp(*lines, "optimizer=adam", "hydra.run.dir=command").code
    assert read_results("python") == read_results("command")
    pd.testing.assert_frame_equal(study.trials, load("command").trials)


def test_no_file_is_left_without_an_output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert len(run(QUICK | {"report": True}).trials) == 1
    assert list(sweep({"seed": range(2)}, QUICK | {"report": True}).jobs["seed"]) == [0, 1]
    assert not [path for path in tmp_path.iterdir() if not path.name.startswith("torchinductor")]


def test_a_notebooks_rule_trains_and_an_edited_one_is_refused(tmp_path):
    first = execute_cell(NOTEBOOK)
    doubled = run(QUICK | {"optimizer": first["Scaled"](), "model": first["net"]}, tmp_path)
    plain = run(QUICK | {"optimizer": "sgd", "optimizer.lr": 0.1, "model": first["net"]})
    assert doubled.trials["train_error"][0] == pytest.approx(plain.trials["train_error"][0], rel=1e-5)

    again = execute_cell(NOTEBOOK)
    run(QUICK | {"optimizer": again["Scaled"](), "model": again["net"]}, tmp_path)
    for old, new, name in [("self.factor *", "-self.factor *", "Scaled"), ("ReLU", "Tanh", "net")]:
        edited = execute_cell(NOTEBOOK.replace(old, new))
        with pytest.raises(UserError, match=f"another version of the code of .*{name}"):
            run(QUICK | {"optimizer": edited["Scaled"](), "model": edited["net"]}, tmp_path)


def list_torch_modes():
    return torch.is_grad_enabled(), torch.get_default_device(), torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, partial(torch.device, "meta"), partial(torch.autocast, "cpu")],
    ids=["no_grad", "inference_mode", "device", "autocast"],
)
def test_the_callers_torch_settings_change_nothing_and_are_kept(own_code, mode):
    model = partial(own_code.net, dropout=0.5)
    settings = QUICK | {"model": model, "optimizer": torch.optim.Adagrad, "dataset": own_code.images()}
    usual = run(settings)
    torch.set_default_dtype(torch.float64)
    try:
        generator, threads = torch.get_rng_state(), torch.get_num_threads()
        with mode():
            before = list_torch_modes()
            odd = run(settings)
            assert list_torch_modes() == before
        assert (torch.get_default_dtype(), torch.get_num_threads()) == (torch.float64, threads)
        assert torch.equal(torch.get_rng_state(), generator)
    finally:
        torch.set_default_dtype(torch.float32)
    pd.testing.assert_frame_equal(odd.trials, usual.trials)


def test_it_works_off_the_main_thread_and_installs_no_handler_there(monkeypatch):
    studies, installed = [], []
    monkeypatch.setattr(signal, "signal", lambda *arguments: installed.append(arguments))
    thread = threading.Thread(target=lambda: studies.append(sweep({"seed": [0, 1]}, QUICK)))
    thread.start()
    thread.join()
    assert list(studies[0].jobs["status"]) == ["ok", "ok"]
    assert not installed


def test_ctrl_c_saves_and_an_extended_sweep_resumes(tmp_path, engine):
    settings = QUICK | {"train.epochs": 50, "optimizer.lr": "auto", "search.repeats": 1}

    def interrupt_at_the_final_network(trials):
        if trials[0].role == "final":
            os.kill(os.getpid(), signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    engine.on_start = interrupt_at_the_final_network
    with pytest.raises(KeyboardInterrupt):
        sweep({"seed": [1]}, settings, tmp_path)
    assert signal.getsignal(signal.SIGINT) is handler
    engine.on_start, engine.trial_groups = lambda trials: None, []
    study = sweep({"seed": [0, 1]}, settings, tmp_path)
    assert {trial.split.seed for trial in list_trained_trials(engine) if trial.role == "probe"} == {0}
    assert list(study.jobs["job"]) == ["0_seed=1", "1_seed=0"]


def test_a_grid_takes_tensors_and_an_order_sweep_trains_sgd_once(engine):
    study = sweep({"optimizer": ["sgd", "causal"], "+optimizer.alpha": torch.tensor([0.25, 0.5])}, QUICK)
    found = sorted((trial.optimizer.name, trial.optimizer.alpha) for trial in list_trained_trials(engine))
    assert found == [("causal", 0.25), ("causal", 0.5), ("sgd", 1)]
    assert len(study.jobs) == 3


def test_a_sweep_reads_its_data_once_and_gives_each_job_its_own_settings(own_code):
    data = {"dataset": "custom", "dataset._target_": "own_code.table"}
    grid = {"optimizer": [own_code.Sign(), "sgd"], "optimizer.momentum": [0.5, 0.8]}
    study = sweep(grid, QUICK | data, "sweep")
    assert list(study.trials["momentum"][:2]) == [0.5, 0.8]
    found = [
        (each["settings"]["optimizer.name"], each["settings"]["optimizer.momentum"])
        for each in read_results("sweep")
    ]
    assert found == [("Sign", 0.5), ("Sign", 0.8), ("sgd", 0.5), ("sgd", 0.8)]
    assert Path("reads.log").read_text() == "read\n"


def test_compare_declares_its_sides_and_a_new_contender_trains_alone(own_code, engine):
    settings = {"dataset": "wine", "train.epochs": 20, "repeats": 3, "search.repeats": 1, "report": False}
    study = compare({"mine": own_code.Sign()}, settings, folder="study")
    sides = dict(zip(study.jobs["label"], study.jobs["side"], strict=True))
    assert sides == {"mine": "contender", "SGD": "baseline", "Nesterov SGD": "baseline", "AdamW": "baseline"}
    assert study.verdict.outcome in ("better", "worse", "equivalent", "undecided")
    engine.trial_groups = []
    compare(
        {"new": {"optimizer": "causal", "optimizer.alpha": 0.5}, "mine": own_code.Sign()},
        settings,
        None,
        "study",
    )
    assert {trial.optimizer.name for trial in list_trained_trials(engine)} == {
        "causal",
        "shadow",
        "twin_probe",
        "twin",
    }


def test_a_failing_rule_shows_the_users_own_line_before_anything_trains(own_code, engine):
    with pytest.raises(UserCodeError, match=r"job 1 .*KeyError") as caught:
        sweep({"optimizer": ["sgd", own_code.Broken()]}, QUICK, "sweep")
    assert 'state["never set"]' in get_user_traceback(caught.value)
    assert not engine.trial_groups and not Path("sweep").exists()


def test_a_failed_job_raises_once_the_others_are_done(tmp_path, engine):
    def fail(trials):
        if any(trial.split.seed == 1 for trial in trials):
            raise RuntimeError("out of luck")

    engine.on_start = fail
    with pytest.raises(UserError, match=r"1 of 2 jobs failed.*1_seed=1: RuntimeError: out of luck"):
        sweep({"seed": [0, 1]}, QUICK, tmp_path)
    assert list(load(tmp_path).jobs["status"]) == ["ok", "failed"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: run(["dataset=wine"]), "settings are a dict"),
        (lambda: sweep({"dataset": "wine"}), "gives dataset no list"),
        (lambda: sweep({"seed": []}), "1 to 100,000 jobs"),
        (lambda: run({"hydra.run.dir": "here"}), "pass folder="),
        (lambda: run({"optimizer": ["sgd", "adam"]}), "grid of fracbp.sweep"),
        (lambda: run({"model": torch.nn.Linear(13, 1)}), "give model a function"),
        (lambda: run({"optimizer": torch.optim.Adam([torch.ones(1)])}), "give the class Adam"),
        (
            lambda: run({"model": lambda shape, outputs, hidden: torch.nn.Linear(13, 2)}),
            r"must be \(128, 1\)",
        ),
        (lambda: compare({}), "one contender or more"),
        (lambda: compare({"SGD": "causal"}), "rename one"),
        (lambda: compare({"a": "lion"}), "lion is unknown.*sgd_momentum"),
        (lambda: compare({"a": "causal"}, {"optimizer": "sgd"}), "differs by method"),
    ],
)
def test_an_invalid_call_names_its_remedy(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_an_experiment_runs_its_sweep(tmp_path):
    settings = {"experiment": "boston_orders", "optimizer.alpha": 0.5, "train.epochs": 2, "repeats": 1}
    assert len(run(settings | {"report": False}, tmp_path).jobs) == 4
    assert "method" in json.loads((tmp_path / "sweep.json").read_text())["varied"]
