"""A Dataset's targets are not scaled, text labels are classes, and the default batch size is trainable."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.config.data import TableSpec
from fracbp.data.adapters import create_data_spec
from fracbp.data.loading import load_dataset
from fracbp.engine.cost_model import count_training_rows, get_batch_size
from fracbp.errors import UserError
from fracbp.estimators import FracBPClassifier
from fracbp.jobs.model_selection import create_final_trial, create_tuning_trials
from fracbp.prediction import predict
from tests.config.test_conf_reader import compose_with_hydra

INPUTS = np.random.default_rng(0).normal(size=(120, 2))
TARGETS = INPUTS * [3, 0.2] + [12.5, -4.5]
SETTINGS = {"model.hidden": 8, "train.epochs": 60, "report": False, "device": "cpu"}


def split_datasets(inputs, targets, count):
    parts = slice(count), slice(count, None)
    return tuple(TensorDataset(torch.tensor(inputs[rows]), torch.tensor(targets[rows])) for rows in parts)


@pytest.mark.parametrize("optimizer", [{"optimizer": "adam", "optimizer.lr": 0.1}, {"optimizer": "evidence"}])
def test_metrics_and_predictions_are_in_the_targets_units(optimizer, tmp_path):
    study = fracbp.run(SETTINGS | optimizer | {"dataset": split_datasets(INPUTS, TARGETS, 100)}, tmp_path)
    model, trial = torch.load(tmp_path / "model.pt"), study.trials.iloc[-1]
    squares = ((predict(model, INPUTS[100:]).mean - TARGETS[100:]) ** 2).mean(0)
    assert trial.status == "ok"
    assert trial.test_rmse == pytest.approx(np.sqrt(squares.mean()), rel=1e-2)
    assert trial.test_error == pytest.approx(np.sqrt((squares / TARGETS[:100].var(0)).mean()), rel=1e-2)
    assert trial.test_r2 == pytest.approx((1 - squares / TARGETS[100:].var(0)).mean(), abs=1e-4)
    if optimizer["optimizer"] == "adam":
        assert (model["target_mean"].tolist(), model["target_scale"].tolist()) == ([0, 0], [1, 1])
        assert trial.test_loss == pytest.approx(squares.sum() / 2, rel=1e-3)


def test_network_that_misses_the_targets_offset_is_underfit():
    settings = {"dataset": split_datasets(INPUTS, TARGETS, 100), "optimizer": "sgd", "optimizer.lr": 1e-6}
    assert fracbp.run(SETTINGS | settings).trials.status.tolist() == ["underfit"]


@pytest.mark.filterwarnings("ignore:the network is no better")
@pytest.mark.parametrize("names", [["1.1", "1.10", "2.5"], ["01", "1", "1.0"], ["1", "2", "none"]])
def test_text_labels_are_classes(names):
    indices = np.arange(len(INPUTS)) % 3
    labels = np.array(names)[indices]
    containers = [labels, labels.tolist(), pd.Series(labels), pd.Series(labels, dtype="category")]
    items = torch.utils.data.StackDataset(INPUTS, labels.tolist())
    for data in [*((INPUTS, container) for container in containers), items]:
        dataset = load_dataset(create_data_spec(data))
        assert (dataset.classes, dataset.targets.tolist()) == (names, indices.tolist())
    assert (
        FracBPClassifier(2, lr=0.1, weight_decay=0, epochs=1).fit(INPUTS, labels).classes_.tolist() == names
    )


def test_numbers_in_a_file_or_under_task_regression_stay_numbers(tmp_path):
    labels = np.array(["1.1", "1.10", "2.5"])[np.arange(len(INPUTS)) % 3]
    pd.DataFrame({"x": INPUTS[:, 0], "y": labels}).to_csv(tmp_path / "rows.csv", index=False)
    from_file = TableSpec(path=str(tmp_path / "rows.csv"), target=("y",))
    for spec in (from_file, create_data_spec((INPUTS, labels), task="regression")):
        assert load_dataset(spec).targets[:3, 0].tolist() == [1.1, 1.1, 2.5]


def list_last_batch_sizes(job, seeds):
    trials = [create_final_trial(job, seed, 2, job.optimizer) for seed in seeds]
    trials += [trial for seed in seeds for trial in create_tuning_trials(job, seed, 2, job.optimizer)]
    return [count_training_rows(trial) % get_batch_size(trial) for trial in trials]


@pytest.mark.parametrize("count", [33, 42, 65, 82, 97])
@pytest.mark.parametrize("validation", [None, 0.5])
def test_default_batch_size_leaves_no_batch_of_one(count, validation):
    job = build_job_spec(
        {"dataset": split_datasets(INPUTS, TARGETS, count), "dataset.validation": validation}
    )
    assert 1 not in list_last_batch_sizes(job, [0])


def load_groups():
    groups = np.random.default_rng(0).integers(0, 40, 90)
    return pd.DataFrame({"x": INPUTS[:90, 0], "subject": groups}), TARGETS[:90, 0]


def test_default_batch_size_follows_row_counts_that_vary_with_the_seed():
    settings = {
        "dataset": "custom",
        "dataset._target_": f"{__name__}.load_groups",
        "dataset.group": "subject",
    }
    default = build_job_spec(settings)
    explicit_settings = settings | {"train.batch_size": default.train.batch_size}
    explicit = build_job_spec(explicit_settings)
    assert 1 not in list_last_batch_sizes(default, range(30))
    assert 1 in list_last_batch_sizes(explicit, range(30))
    assert [compose_with_hydra(settings), compose_with_hydra(explicit_settings)] == [default, explicit]


def test_explicit_batch_size_is_kept_and_refused():
    def make_model(input_shape, outputs, hidden):
        return nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, outputs))

    settings = {"dataset": split_datasets(INPUTS, TARGETS, 65), "model": make_model, "train.batch_size": 32}
    with pytest.raises(UserError, match="leaves a batch of one"):
        fracbp.run(SETTINGS | settings)
