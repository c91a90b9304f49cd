"""`train.param_groups`, `train.max_grad_norm` and `train.label_smoothing` in each front end."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import fracbp as api
from fracbp.config import loader
from fracbp.config.builder import build_job_spec
from fracbp.errors import UserError
from tests.sweep_helpers import read_results

GROUPS = {"3.*": {"lr_scale": 0.5}, "*.bias": {"weight_decay": 0}}  # not in sorted order
GROUPS_OVERRIDE = "{3.*:{lr_scale:0.5},*.bias:{weight_decay:0}}"
GROUPS_YAML = """# @package _global_
train:
  param_groups:
    "3.*": {lr_scale: 0.5}
    "*.bias": {weight_decay: 0}
"""
SETTINGS = {
    "dataset": "wine",
    "optimizer": "adamw",
    "optimizer.lr": 0.1,
    "model.hidden": 3,
    "train.epochs": 3,
    "train.dtype": "float64",
    "device": "cpu",
    "report": False,
}
OVERRIDES = [f"{key}={value}" for key, value in SETTINGS.items()]


def read_weights(directory):
    return [
        tensor for layer in torch.load(Path(directory, "model.pt"))["layers"] for tensor in layer.values()
    ]


def test_every_front_end_trains_with_the_same_param_groups(fracbp, tmp_path, monkeypatch):
    api.run(SETTINGS | {"train.param_groups": GROUPS}, "python")
    expected = read_weights("python")
    assert list(json.loads(read_results("python")[0]["settings"]["train.param_groups"])) == list(GROUPS)

    assert fracbp(*OVERRIDES, f"train.param_groups={GROUPS_OVERRIDE}", "hydra.run.dir=command").code == 0

    sweep = ("-m", *OVERRIDES, f"train.param_groups=null,{GROUPS_OVERRIDE}", "hydra.sweep.dir=multirun")
    assert fracbp(*sweep).code == 0
    [ungrouped], [grouped] = Path("multirun").glob("0_*"), Path("multirun").glob("1_*")
    assert not torch.allclose(read_weights(ungrouped)[0], expected[0])

    api.sweep({"train.param_groups": [{"*.bias": {"lr_scale": 0}}, GROUPS]}, SETTINGS, "python_sweep")
    [from_grid] = Path("python_sweep").glob("1_*")

    conf = shutil.copytree(loader.CONF, tmp_path / "conf")
    (conf / "experiment" / "mine.yaml").write_text(GROUPS_YAML)
    assert fracbp(*OVERRIDES, "experiment=mine", "hydra.run.dir=file", f"--config-dir={conf}").code == 0
    monkeypatch.setattr(loader, "CONF", conf)
    api.run(SETTINGS | {"experiment": "mine"}, "python_file")

    for directory in ("command", grouped, from_grid, "file", "python_file"):
        torch.testing.assert_close(read_weights(directory), expected, rtol=0, atol=0)


def test_an_override_replaces_the_param_groups_of_a_file(fracbp, tmp_path):
    (tmp_path / "conf" / "experiment").mkdir(parents=True)
    (tmp_path / "conf" / "experiment" / "mine.yaml").write_text(GROUPS_YAML)
    arguments = ("experiment=mine", "train.param_groups={1.*:{lr_scale:2}}", "hydra.run.dir=run")
    assert fracbp(*OVERRIDES, *arguments, "--config-dir=conf").code == 0
    assert json.loads(read_results("run")[0]["settings"]["train.param_groups"]) == {"1.*": {"lr_scale": 2}}


def test_the_command_trains_a_task_with_param_groups(fracbp):
    arguments = ("task=beale", "optimizer=sgd", "optimizer.lr=1e-3", "train.epochs=5", "report=false")
    assert fracbp(*arguments, "train.param_groups={*:{lr_scale:0.5}}", "hydra.run.dir=run").code == 0
    assert json.loads(read_results("run")[0]["settings"]["train.param_groups"]) == {"*": {"lr_scale": 0.5}}


def test_param_groups_may_be_nested_in_train():
    assert build_job_spec({"train": {"param_groups": GROUPS}}).train.get_param_groups() == GROUPS


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("{*.bias:0}", "is invalid"),
        ("[a]", "is invalid"),
        ("{*.bais:{weight_decay:0}}", "selects no parameter"),
        ("{*.bias:{lr:1}}", "use lr_scale"),
        ("{*.bias:{lr_scale:a}}", "lr_scale"),
        ("{*.bias:{decay:1}}", "sets decay"),
        ("{*.bias:{weight_decay:auto}}", "weight_decay"),
        ("{*.bias:{weight_decay:-1}}", "weight_decay"),
    ],
)
def test_invalid_param_groups_are_refused_in_one_line(groups, message, fracbp):
    line = fracbp(*OVERRIDES, f"train.param_groups={groups}").line
    assert message in line
    assert "\n" not in line


@pytest.mark.parametrize("optimizer", ["evidence", "hmc"])
@pytest.mark.parametrize(
    ("key", "value"),
    [("train.max_grad_norm", 1.0), ("train.label_smoothing", 0.1), ("train.param_groups", GROUPS)],
)
def test_bayesian_optimizers_refuse_the_settings(optimizer, key, value):
    settings = {"dataset": "wine", "optimizer": optimizer, "model.hidden": 2, "train.epochs": 10}
    with pytest.raises(UserError, match=key):
        api.run(settings | {key: value})
