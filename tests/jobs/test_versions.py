"""Edited code in a directory: by source, by captured values and by behaviour."""

import json
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fracbp import compare, load, run, sweep
from fracbp.config.builder import build_job_spec
from fracbp.errors import UserError
from fracbp.report.comparison import find_config_mismatches
from fracbp.report.reading import read_records
from fracbp.rules import Rule
from fracbp.storage.checkpoint import Checkpoint
from fracbp.storage.identity import IDENTITY_FILE
from fracbp.storage.manifest import FileManifest
from tests.storage.test_formats import FORMAT_1

SMALL = {"model.hidden": 3, "train.epochs": 4, "device": "cpu", "report": False}
FIXED = SMALL | {"optimizer": "sgd", "optimizer.lr": 0.1}
COMPARISON = SMALL | {"repeats": 2, "search.repeats": 1, "search.budget": 3, "twin": False}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("value.txt").write_text("0.5")


def read_value():
    return float(Path("value.txt").read_text())


def create_scaled_model(input_shape, outputs, hidden):
    layer = nn.Linear(input_shape[0], outputs)
    layer.weight.data *= read_value()
    return layer


def create_dropout_model(input_shape, outputs, hidden):
    return nn.Sequential(nn.Dropout(read_value()), nn.Linear(input_shape[0], outputs))


class ScaledOutput(nn.Linear):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__(input_shape[0], outputs)
        self.scale = read_value()

    def forward(self, inputs):
        return self.scale * super().forward(inputs)


@dataclass(frozen=True)
class ClipFromFile(Rule):
    def update(self, gradient, weights, state, step):
        return gradient.clamp(-read_value(), read_value()), state


class MomentumFromFile(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr, momentum=read_value())


def create_rule(limit):
    @dataclass(frozen=True)
    class Clip(Rule):
        def update(self, gradient, weights, state, step):
            return gradient.clamp(-limit, limit), state

    return Clip()


def list_trained(engine):
    names = {trial.optimizer.name for group in engine.trial_groups for trial in group}
    engine.trial_groups.clear()
    return sorted(names)


BY_BEHAVIOR = [
    {"model": create_scaled_model},
    {"model": create_dropout_model},
    {"model": ScaledOutput},
    {"optimizer": ClipFromFile},
    {"optimizer": MomentumFromFile},
]


@pytest.mark.parametrize("code", BY_BEHAVIOR)
def test_equal_source_with_other_behaviour_is_refused_and_never_pools(code):
    run(FIXED | code, "pool/first")
    run(FIXED | code | {"seed": 1}, "pool/second")
    Path("value.txt").write_text("0.4")
    with pytest.raises(UserError, match="another version of the code"):
        run(FIXED | code | {"repeats": 2}, "pool/first")
    run(FIXED | code | {"seed": 2}, "pool/third")
    runs = read_records(Path("pool")).runs
    assert [list(each.seeds) for each in runs] == [[0, 1], [2]]
    assert bool(find_config_mismatches(runs)) == ("model" in code)


@pytest.mark.parametrize("code", [BY_BEHAVIOR[0], BY_BEHAVIOR[-1]])
def test_the_rounding_of_another_processor_is_no_edit(code):
    run(FIXED | code, "run")
    path = Path("run", IDENTITY_FILE)
    records = json.loads(path.read_text())
    for record in records.values():
        assert len(record["measurements"]) >= 3
        record["measurements"] = {
            name: [value * (1 + 5e-6) for value in values] for name, values in record["measurements"].items()
        }
    FileManifest(Path("run")).write(IDENTITY_FILE, json.dumps(records))
    assert list(run(FIXED | code | {"repeats": 2}, "run").jobs.seeds) == [2]


def test_an_unseeded_initialisation_is_no_edit():
    def create_model(input_shape, outputs, hidden):
        layer = nn.Linear(input_shape[0], outputs)
        nn.init.constant_(layer.bias, np.random.default_rng().normal())
        return layer

    run(FIXED | {"model": create_model}, "run")
    assert list(run(FIXED | {"model": create_model, "repeats": 2}, "run").jobs.seeds) == [2]


def test_code_that_appends_to_a_captured_list_has_one_digest_in_a_call():
    calls = []

    @dataclass(frozen=True)
    class Counting(Rule):
        scale: float = 1.0

        def update(self, gradient, weights, state, step):
            calls.append(1)
            return gradient * self.scale, state

    settings = SMALL | {"optimizer": Counting(), "optimizer.lr": 0.1, "search.budget": 3}
    study = sweep({"optimizer.scale": [0.5, "auto:0.1:1"]}, settings)
    assert len(set(study.trials["_digest_"])) == 1 < len(calls)


def test_models_with_one_fingerprint_and_two_behaviours_are_two_jobs(tmp_path):
    def bind_file(path):
        def create_model(input_shape, outputs, hidden):
            return nn.Sequential(nn.Dropout(float(path.read_text())), nn.Linear(input_shape[0], outputs))

        return create_model

    models = []
    for probability in ("0.0", "0.8"):
        (tmp_path / probability).mkdir()
        (tmp_path / probability / "value.txt").write_text(probability)
        models.append(bind_file(tmp_path / probability / "value.txt"))
    expected = [run(FIXED | {"model": model}).jobs.test_loss[0] for model in models]
    assert expected[0] != expected[1]
    for ordered in (models, models[::-1]):
        np.testing.assert_allclose(
            sweep({"model": ordered}, FIXED, "sweep").jobs.test_loss, expected, rtol=1e-5
        )


def test_an_edited_method_retrains_only_itself_and_its_earlier_version_stays(engine):
    def run_comparison(rule, **others):
        return compare({"mine": rule, **others}, COMPARISON, {"SGD": "sgd"}, "sweep")

    first = run_comparison(create_rule(0.5))
    assert list_trained(engine) == ["Clip", "sgd"]
    edited = run_comparison(create_rule(0.01))
    assert list_trained(engine) == ["Clip"]
    assert list(edited.jobs.job) == ["1_label=SGD", "2_label=mine"] == sorted(set(edited.trials.job))
    assert edited.verdict.outcome is not None
    assert "0_label=mine ran an earlier version" in edited.report().read_text(encoding="utf-8")
    assert load("sweep/0_label=mine").jobs.test_loss[0] == first.jobs.test_loss[0] != edited.jobs.test_loss[1]

    restored = run_comparison(create_rule(0.5), added="adam")
    assert list_trained(engine) == ["adam"]
    assert list(restored.jobs.job) == ["0_label=mine", "1_label=SGD", "3_label=added"]
    run_comparison(torch.optim.Adagrad, added="adam")
    assert list_trained(engine) == ["Adagrad"]
    with pytest.raises(UserError, match="left out"):
        run_comparison(torch.optim.Adagrad)


def test_a_checkpoint_of_the_earlier_behaviour_is_not_reused(monkeypatch):
    settings = SMALL | {"model": create_scaled_model, "optimizer": "sgd", "search.repeats": 1}
    record = Checkpoint.record_outcomes

    def record_and_stop(self, outcomes, unfinished):
        record(self, outcomes, unfinished)
        self.signals.received = signal.SIGINT if outcomes else None

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "record_outcomes", record_and_stop)
        sweep({"seed": [0]}, settings, "sweep")
    Path("value.txt").write_text("3")
    actual, expected = sweep({"seed": [0]}, settings, "sweep"), run(settings)
    np.testing.assert_allclose(actual.trials.train_loss, expected.trials.train_loss, rtol=1e-5)


def test_a_table_is_identified_by_its_contents(engine, tmp_path):
    settings = FIXED | {"dataset": "table", "dataset.target": "price"}
    shutil.copy(FORMAT_1 / "homes.csv", "homes.csv")
    sweep({"seed": [0]}, settings | {"dataset.path": "homes.csv"}, "pool/sweep")
    moved = settings | {"dataset.path": Path("homes.csv").rename(tmp_path / "moved.csv")}
    engine.trial_groups.clear()
    sweep({"seed": [0, 1]}, moved, "pool/sweep")
    assert [trial.split.seed for group in engine.trial_groups for trial in group] == [1]
    run(moved | {"seed": 2, "optimizer.lr": 0.2}, "pool/run")
    assert len(load("pool").verdicts) == 1
    assert [list(each.seeds) for each in read_records(Path("pool")).runs] == [[2], [0, 1]]
    with Path("moved.csv").open("a") as file:
        file.write(Path("moved.csv").read_text().splitlines()[1] + "\n")
    with pytest.raises(UserError, match="another version of the table"):
        sweep({"seed": [0, 1]}, moved, "pool/sweep")


class RarelyZeroed(torch.utils.data.Dataset):
    def __init__(self, probability):
        self.probability = probability

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.full((2,), float(index)) * (torch.rand(()) >= self.probability), index % 2


def test_the_options_of_a_loader_of_random_items_are_part_of_the_digest(monkeypatch):
    monkeypatch.setattr(torch.utils.data, "RarelyZeroed", RarelyZeroed, raising=False)
    settings = FIXED | {"dataset": "custom", "dataset._target_": "torch.utils.data.RarelyZeroed"}
    specs = [build_job_spec(settings | {"dataset.probability": value}) for value in (1e-6, 1e-6, 2e-6)]
    assert specs[0].dataset.digest == specs[1].dataset.digest != specs[2].dataset.digest
