"""What a job records for the verdict, against plain computations, and how a `Study` tabulates it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.metrics import r2_score
from torch import nn
from torch.utils.data import TensorDataset

import fracbp
from fracbp.engine.block_scores import BLOCK_COUNT, JACKKNIFE_BLOCK_COUNT, assign_blocks
from fracbp.errors import UserError
from fracbp.storage.result import read_result

SETTINGS = {
    "optimizer": "sgd",
    "optimizer.lr": 0.05,
    "train.epochs": 20,
    "train.batch_size": 20,
    "train.schedule": "constant",
    "train.warmup": 0,
    "train.averaging": 0,
    "train.patience": 0,
    "train.dtype": "float64",
    "device": "cpu",
    "report": False,
}
INPUTS = torch.randn(100, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
TARGETS = INPUTS.sum(1, keepdim=True) + INPUTS[:, :1].square() / 4
SETS = TensorDataset(INPUTS[:60], TARGETS[:60]), TensorDataset(INPUTS[60:], TARGETS[60:])


def compute_loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


TASK = fracbp.Task("linear", lambda: nn.Linear(3, 1), SETS, compute_loss)


def run_job(directory, settings):
    study = fracbp.run(SETTINGS | settings, directory)
    return study, read_result(directory)


@pytest.mark.parametrize(
    "data", [{"dataset": "boston", "model.hidden": 4}, {"task": TASK}], ids=["mlp", "task"]
)
def test_the_positive_control_scores_like_a_twentieth_of_the_epochs(tmp_path, data):
    [full], [short] = (
        run_job(tmp_path / str(epochs), data | {"train.epochs": epochs})[1]["replicates"]
        for epochs in (20, 1)
    )
    assert full["positive_control"]["test"] == pytest.approx(short["metrics"]["test"], rel=1e-9)
    assert full["positive_control"]["test"] != pytest.approx(full["metrics"]["test"])


def test_a_tasks_blocks_hold_the_mean_loss_of_their_rows(tmp_path):
    study, result = run_job(tmp_path, {"task": TASK, "save_model": True})
    model = nn.Linear(3, 1).double()
    model.load_state_dict(study.get_state_dict())
    losses = (model(INPUTS[60:]) - TARGETS[60:]).square().detach().numpy()[:, 0]
    blocks = assign_blocks(np.arange(40), JACKKNIFE_BLOCK_COUNT)
    expected = np.bincount(blocks, losses) / np.bincount(blocks).clip(1)
    assert result["replicates"][0]["blocks"]["test_loss"] == pytest.approx(expected, rel=1e-5)
    assert result["data"]["holdout"] == {"rows": 40, "pool": 40}


@pytest.mark.parametrize(
    ("data", "holdout", "has_blocks"),
    [(SETS[0], {"rows": 12, "pool": 60}, True), (lambda seed: SETS, {"rows": 40, "pool": None}, False)],
    ids=["resplit", "fresh"],
)
def test_only_seeds_that_share_rows_record_blocks(tmp_path, data, holdout, has_blocks):
    _, result = run_job(tmp_path, {"task": replace(TASK, data=data), "train.epochs": 2})
    assert (result["data"]["holdout"], bool(result["replicates"][0]["blocks"])) == (holdout, has_blocks)


@pytest.mark.parametrize("name", ["accuracy", "r2"])
def test_a_data_sets_blocks_hold_the_influence_of_their_rows(tmp_path, name):
    targets = (TARGETS[:, 0] > 0.5).long() if name == "accuracy" else TARGETS
    sets = TensorDataset(INPUTS[:60], targets[:60]), TensorDataset(INPUTS[60:], targets[60:])
    _, result = run_job(tmp_path, {"dataset": sets, "model.hidden": 8, "optimizer.lr": 0.1})
    with np.load(tmp_path / "details.npz") as details:
        actual, predicted = details["actual"], details["predicted"]
    blocks, record = assign_blocks(np.arange(60, 100), BLOCK_COUNT), result["replicates"][0]["blocks"]

    def compute_score(weights):
        if name == "r2":
            return r2_score(actual, predicted, sample_weight=weights)
        return np.average(actual == predicted, weights=weights)

    assert record["rows"] == np.bincount(blocks, minlength=BLOCK_COUNT).tolist()
    score, step = compute_score(np.ones(40)), 1e-6
    for block in np.unique(blocks):
        influence = (compute_score(1 + step * (blocks == block) * 40 / record["rows"][block]) - score) / step
        assert record[f"test_{name}"][block] == pytest.approx(score + influence, abs=1e-3)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    tasks = [replace(TASK, name=f"task{index}") for index in range(6)]
    fast, slow = ({"optimizer": "sgd", "optimizer.lr": lr} for lr in (0.05, 0.002))
    settings = {key: value for key, value in SETTINGS.items() if not key.startswith("optimizer")}
    settings |= {"task": tasks, "repeats": 3, "train.epochs": 8, "twin": False}
    return fracbp.compare({"fast": fast}, settings, {"slow": slow}, tmp_path_factory.mktemp("study"))


def test_a_study_tabulates_scores_and_has_an_overall_verdict(study):
    expected = study.jobs.pivot(index="label", columns="task", values="test_loss")
    assert study.scores.to_numpy() == pytest.approx(expected.to_numpy())
    assert study.ranks["task3"].to_dict() == {"fast": 1, "slow": 2}
    assert study.median_scores.shape == (2, 6) and not study.failure_counts.to_numpy().any()
    assert (study.verdict.outcome, study.verdict.score) == ("better", "margins")
    assert "over 6 tasks, fast beats slow" in repr(study).splitlines()[1]


def test_compare_methods_judges_one_pair_on_one_task_or_on_all(study):
    forward, backward = (
        study.compare_methods(*pair, "task0") for pair in (("fast", "slow"), ("slow", "fast"))
    )
    assert forward.interval == study.verdicts["task0"].interval
    assert backward.interval == pytest.approx([-bound for bound in reversed(forward.interval)])
    assert study.compare_methods("slow", "fast").outcome == "worse"
    for arguments, message in [
        (("fast", "other"), "second 'other' is unknown: give second= one of 'fast', 'slow'"),
        (("fast", "fast"), "two different methods"),
        (("fast", "slow", "other"), "task 'other' is unknown"),
    ]:
        with pytest.raises(UserError, match=message):
            study.compare_methods(*arguments)


def test_results_without_the_new_records_give_a_verdict_and_damaged_ones_are_named(study, tmp_path):
    shutil.copytree(study.folder, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("*/result.json"):
        result = json.loads(path.read_text())
        del result["data"]["holdout"]
        for seed in result["replicates"]:
            del seed["blocks"], seed["positive_control"]
        path.write_text(json.dumps(result))
    assert fracbp.load(tmp_path).verdict.outcome == "better"
    result["replicates"][0]["blocks"] = {"rows": [1, 2], "test_loss": [0.5]}
    path.write_text(json.dumps(result))
    assert f"{path} is damaged" in repr(fracbp.load(tmp_path))
