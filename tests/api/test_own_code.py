"""A user's rule, model and data on the command line."""

import os
import pickle
import signal
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest

from fracbp import load, run
from fracbp.cli import predict
from fracbp.cli.slurm import SlurmTask
from fracbp.config.builder import build_job_spec
from fracbp.storage.directory import Job
from fracbp.storage.job_list import register_jobs
from tests.sweep_helpers import read_results

QUICK = ("search=none", "optimizer.lr=0.01", "train.epochs=5", "device=cpu", "report=false")
RULE = ("optimizer=custom", "optimizer._target_=own_code.Sign")
MODEL = ("model=custom", "model._target_=own_code.net")
DATA = ("dataset=custom", "dataset._target_=own_code.table")


def edit_source(old, new):
    source = Path("own_code.py")
    source.write_text(source.read_text().replace(old, new))
    del sys.modules["own_code"]


def test_dotted_names_and_objects_give_equal_results(own_code, fracbp):
    options = ("+optimizer.momentum=0.5", "+model.dropout=0.1", "+dataset.rows=70")
    assert not fracbp(*QUICK, *RULE, *MODEL, *DATA, *options, "hydra.run.dir=named").line
    assert Path("reads.log").read_text() == "read\n"
    objects = {"optimizer": own_code.Sign(0.5), "model": own_code.net, "dataset": own_code.table(70)}
    run(objects | {"model.dropout": 0.1, "search": "none", "optimizer.lr": 0.01, "train.epochs": 5}, "given")
    assert read_results("named")[0]["metrics"] == read_results("given")[0]["metrics"]


@pytest.mark.parametrize("launcher", ["packing", "basic"])
def test_a_stopped_sweep_resumes_after_an_edit_is_undone(own_code, fracbp, engine, launcher):
    command = (
        "-m",
        *QUICK,
        *RULE,
        *MODEL,
        *DATA,
        "+optimizer.momentum=0.5,0.8",
        f"hydra/launcher={launcher}",
    )
    assert not fracbp(*command, "hydra.sweep.dir=whole").line
    engine.on_start = lambda trials: os.kill(os.getpid(), signal.SIGINT)
    assert fracbp(*command, "hydra.sweep.dir=stopped").code == 130
    engine.on_start = lambda trials: None
    edit_source("mean.sign()", "mean.tanh()")
    assert not fracbp(*command, "hydra.sweep.dir=stopped").line
    assert list(load("stopped").jobs.job) == ["2_momentum=0.5", "3_momentum=0.8"]
    edit_source("mean.tanh()", "mean.sign()")
    assert not fracbp(*command, "hydra.sweep.dir=stopped").line
    assert read_results("stopped")[:2] == read_results("whole")
    assert list(load("whole").jobs["optimizer.momentum"]) == [0.5, 0.8]


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (("optimizer=custom", "optimizer._target_=own_code.Sign,own_code.Broken"), 'state["never set"]'),
        (("model=custom", "model._target_=own_code.net,own_code.broken_net"), "input_shape[7]"),
        (("dataset=custom", "dataset._target_=own_code.table", "+dataset.rows=60,-1"), "torch.randn(rows"),
    ],
)
def test_code_that_raises_shows_its_own_traceback_before_anything_trains(
    own_code, fracbp, engine, arguments, line
):
    outcome = fracbp("-m", *QUICK, *arguments, "hydra.sweep.dir=sweep")
    assert line in outcome.line and "fracbp: job 1 " in outcome.line
    assert outcome.line.count('File "') == 1
    assert not engine.trial_groups and not Path("sweep").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*RULE, "+optimizer.beta=1"), "use momentum"),
        ((*RULE, "optimizer.momentum=0.5"), "write +optimizer.momentum"),
        (("optimizer=custom",), "optimizer._target_ is not set"),
        (("model=custom",), "set model._target_"),
        ((*MODEL, "model.activation=relu"), "model.activation would be ignored"),
        (("model._target_=own_code.net",), "add model=custom"),
        (("train.zzz=1",), "use one of epochs, batch_size"),
    ],
)
def test_bad_settings_get_one_line(own_code, fracbp, arguments, message):
    line = fracbp(*QUICK, *arguments).line
    assert message in line and "\n" not in line


@pytest.mark.parametrize("front_end", ["command", "api"])
def test_the_working_directory_is_importable_only_during_a_call(fracbp, engine, monkeypatch, front_end):
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("scoped_model.py").write_text(
        "from torch import nn\n"
        "def net(input_shape, outputs, hidden): return nn.Linear(input_shape[0], outputs)"
    )
    Path("scoped_helper.py").touch()
    engine.on_start = lambda trials: import_module("scoped_helper")
    arguments = (*QUICK, "model=custom", "model._target_=scoped_model.net")
    original_path = list(sys.path)
    try:
        if front_end == "command":
            assert not fracbp(*arguments).line
        else:
            run(dict(argument.split("=") for argument in arguments))
        assert "scoped_helper" in sys.modules
        assert sys.path == original_path
    finally:
        for name in ("scoped_model", "scoped_helper"):
            sys.modules.pop(name, None)


def test_a_sweep_may_mix_built_in_and_custom_options(own_code, fracbp):
    mixed = ("optimizer=sgd,custom", "++optimizer._target_=own_code.Sign", "model.hidden=[4,3]")
    assert not fracbp("-m", *QUICK, *mixed, "hydra.sweep.dir=sweep").line
    actual = [
        (each["settings"]["optimizer.name"], each["settings"]["model.hidden"])
        for each in read_results("sweep")
    ]
    assert actual == [("sgd", [4, 3]), ("Sign", [4, 3])]


def test_loading_results_never_imports_the_code_that_they_name(own_code, fracbp, monkeypatch):
    assert not fracbp(*QUICK, *RULE, *MODEL, *DATA, "hydra.run.dir=run").line
    del sys.modules["own_code"]
    assert load("run").report().exists()
    Path("new.csv").write_text("x0,x1,x2\n1,2,3\n")
    monkeypatch.setattr(sys, "argv", ["fracbp-predict", "run", "new.csv"])
    with pytest.raises(SystemExit, match=r"own_code\.net") as refusal:
        predict.main()
    assert "\n" not in refusal.value.code
    assert Path("imports.log").read_text() == "imported\n"


def test_lenet_predicts(own_code, fracbp, monkeypatch):
    images = ("dataset=custom", "dataset._target_=own_code.images")
    assert not fracbp(*QUICK, *images, "model=lenet", "train.epochs=20", "hydra.run.dir=run").line
    rows = [[f"x{pixel}" for pixel in range(144)], ["0"] * 144, ["1"] * 144]
    Path("new.csv").write_text("".join(",".join(row) + "\n" for row in rows))
    monkeypatch.setattr(sys, "argv", ["fracbp-predict", "run", "new.csv", "--output", "out.csv"])
    predict.main()
    assert list(pd.read_csv("out.csv").iloc[:, 0]) == [0, 1]


def test_a_slurm_task_reports_edited_code_in_one_line(own_code):
    root = own_code.folder / "sweep"
    root.mkdir()
    jobs = [Job(root / "0", spec=build_job_spec({"optimizer": own_code.Sign()}))]
    register_jobs(root, jobs, [])
    pickled_task = pickle.dumps(SlurmTask.from_jobs(root, jobs, 0))
    edit_source("mean.sign()", "mean.tanh()")
    with pytest.raises(SystemExit, match=r"^fracbp: own_code.Sign has changed since this job was set up"):
        pickle.loads(pickled_task)()
    assert "has changed" in jobs[0].error_file.read_text()
