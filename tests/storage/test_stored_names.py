"""Trial keys, data digests, and the keys of checkpoints and saved models. No rename may change them."""

import json
import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from fracbp.config.builder import build_job_spec
from fracbp.config.trial import TrialResult
from fracbp.data.random_items import StateScan
from fracbp.data.tabular.columns import Column
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.cpu_kernels import CpuKernelBackend
from fracbp.engine.backends.modules import BatchedGradientBackend, FlatUpdateBackend, PlainBackend
from fracbp.engine.scheduler import TrainingTask
from fracbp.jobs.job import create_job_generator
from fracbp.optim import CaputoAdam, CaputoSGD
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, RMSprop, WeightDecay, chain
from fracbp.rules.ablation import Scheduled, StepNormRecorder
from fracbp.storage.checkpoint import Checkpoint
from fracbp.storage.formats import compute_trial_key
from fracbp.storage.signals import SignalHandler
from tests.bayes.helpers import CPU, start_training

FIXED = {
    "model.hidden": 3,
    "optimizer": "sgd",
    "optimizer.lr": 0.1,
    "train.epochs": 20,
    "train.batch_size": 8,
}
NUMBERS = np.arange(80.0).reshape(40, 2) * 7 % 11
FRAME = pd.DataFrame({"size": NUMBERS[:, 0], "town": ["a", "b"] * 20})
PIXELS = torch.arange(160, dtype=torch.uint8).view(40, 1, 2, 2)
CASES = {
    "built-in": {"optimizer": "caputo_adam", "dataset": "wine"},
    "surface": {"dataset": "surface"},
    "rule": {"optimizer": Caputo(0.5)},
    "chain": {"optimizer": chain(Caputo(), Grunwald(), WeightDecay(0.1), Adam(), RMSprop(), Momentum())},
    "shadow": {"optimizer": StepNormRecorder((Caputo(0.5), Momentum()))},
    "twin": {"optimizer": chain(Momentum(), Scheduled((1.0, 2.0), (1.0, 0.5)))},
    "torch class": {"optimizer": torch.optim.Adagrad, "optimizer.weight_decay": 0.1},
    "CaputoSGD": {"optimizer": CaputoSGD},
    "CaputoAdam": {"optimizer": CaputoAdam},
    "arrays": {"dataset": (NUMBERS, NUMBERS[:, 1] + 0.5)},
    "frame": {"dataset": (FRAME, NUMBERS[:, 1] + 0.5)},
    "pixels": {"dataset": TensorDataset(PIXELS, torch.arange(40) % 2)},
}
KEYS = {
    "built-in": "890a59ed3e4bcd3aa2c0a38a",
    "surface": "742b6bcf7fa78c7c6e0c5ee9",
    "rule": "9795002312713a7e96c8e9f6",
    "chain": "b344ed108852493565d2450c",
    "shadow": "bb6d782dde6ac4dde5917026",
    "twin": "254fc14292c810ec8795ae56",
    "torch class": "c671d07b1b3afd577b061468",
    "CaputoSGD": "90a072afb31d3d7c87303219",
    "CaputoAdam": "f7306577be37b054e57c827c",
    "arrays": "538a71b1eeb528f6ce9f6587",
    "frame": "7651db5d72b52a8f5665dd95",
    "pixels": "771113b65390265f3fee0001",
}


def create_trial(settings):
    [trial] = next(create_job_generator(build_job_spec(settings)))
    return trial


@pytest.mark.parametrize("name", CASES)
def test_a_trial_key_is_frozen(name):
    assert compute_trial_key(create_trial(FIXED | CASES[name] | {"train.revision": 2})) == KEYS[name]


def test_a_checkpoint_stores_and_restores_each_value_under_its_frozen_key(tmp_path):
    finished, running = create_trial(FIXED), create_trial(FIXED | {"seed": 1})
    outcome = TrialResult("ok", 0.5, {"train_error": 0.25}, [1], {"train/loss": [2.0]}, {"a": 3}, ["b"])
    outcome.seconds, outcome.untrained = 4.0, {"train_error": 5.0}
    task = TrainingTask([running], 2, {"step": 3}, 1.5, 0.75)
    checkpoint = Checkpoint(tmp_path, SignalHandler())
    checkpoint.record_outcomes({finished: outcome}, [task])
    checkpoint.save()

    state, saved = (torch.load(tmp_path / name) for name in ("state.pt", "outcomes-0.pt"))
    assert set(state) == {"format", "version", "device", "parts", "cohorts"}
    assert state["cohorts"] == [
        {
            "trials": [compute_trial_key(running)],
            "threads": 2,
            "state": {"step": 3},
            "elapsed": 1.5,
            "done": 0.75,
        }
    ]
    key = compute_trial_key(finished)
    assert saved["models"] == {key: {"a": 3}}
    assert json.loads(saved["figures"])[key] == {
        "status": "ok",
        "score": 0.5,
        "metrics": {"train_error": 0.25},
        "steps": [1],
        "curves": {"train/loss": [2.0]},
        "model": None,
        "notes": ["b"],
        "seconds": 4.0,
        "untrained": {"train_error": 5.0},
    }

    restored = Checkpoint(tmp_path, SignalHandler())
    [resumed] = restored.create_tasks([finished, running], [CPU])
    assert (vars(resumed), vars(restored.outcomes[finished])) == (vars(task), vars(outcome))


def test_backend_names_are_frozen():
    backends = BatchedBackend, CpuKernelBackend, PlainBackend, FlatUpdateBackend, BatchedGradientBackend
    expected = [
        "BatchedBackend",
        "CpuKernelBackend",
        "PlainBackend",
        "FlatUpdateBackend",
        "BatchedGradientBackend",
    ]
    assert [backend.stored_name for backend in backends] == expected


def test_cuda_backend_names_are_frozen():
    pytest.importorskip("triton")
    from fracbp.engine.backends.cuda_kernels import FusedBackend, OnChipBackend

    assert (FusedBackend.stored_name, OnChipBackend.stored_name) == ("FusedBackend", "OnChipBackend")


def test_renaming_a_backend_changes_no_stored_name():
    training = start_training(create_trial(FIXED | {"train.dtype": "float64"}))
    training.backend.__class__ = type("Renamed", (BatchedBackend,), {})
    state = training.state_dict()
    assert set(state) == {"layout", "step", "points", "control", "tensors", "other"}
    assert (set(state["layout"]), state["layout"]["path"]) == ({"path", "shapes"}, "BatchedBackend")


def test_the_keys_of_evidence_training_are_frozen():
    training = start_training(create_trial({"optimizer": "evidence", "model.hidden": 2}))
    state = training.fit.state
    expected = {"weights": state.weights, "misfit": state.misfit, "prior": state.prior}
    expected |= {"noise": state.noise, "damping": state.damping}
    torch.testing.assert_close(training.state_dict()["tensors"], expected, rtol=0, atol=0)


def test_the_keys_of_hmc_are_frozen():
    training = start_training(create_trial({"optimizer": "hmc", "model.hidden": 2, "train.epochs": 10}))
    while not training.draw_count:
        training.advance()
    chains = training.chains
    expected = {"weights": chains.weights, "noise": chains.noise, "freedom": chains.freedom}
    expected |= {f"drawn_{key}": tensor[None] for key, tensor in expected.items()}
    expected |= {"momentum": chains.momentum, "losses": chains.losses, "prior": chains.prior}
    expected |= {"trust": chains.scales, "level": chains.level, "log_step": chains.log_step}
    expected |= {"tally": training.statistics}
    torch.testing.assert_close(training.state_dict()["tensors"], expected, rtol=0, atol=0)


def test_the_keys_of_a_saved_column_are_frozen():
    record = {"name": "a", "kind": "date", "dates": "b", "categories": ("c",), "has_rare": True}
    record |= {"exact": False, "preparation": 2, "blank": True, "cycles": ("d",), "trend": False}
    record |= {"first_year": 1950}
    column = Column(
        name="a",
        kind="date",
        dates="b",
        categories=("c",),
        has_rare=True,
        preparation=2,
        blank=True,
        cycles=("d",),
        trend=False,
        first_year=1950,
    )
    assert (column.to_record(), Column.from_record(record)) == (record, column)
    assert Column.from_record({"name": "a"}) == Column("a")


def test_the_order_in_which_generators_are_seeded_is_frozen():
    default, captured, bound = np.random.default_rng(0), torch.Generator(), random.Random(0)
    draw = bound.random

    def transform(generator=default):
        return generator.random() + torch.rand((), generator=captured) + draw()

    assert StateScan(transform).generators == [bound, captured, default]
