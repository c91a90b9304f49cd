from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.datasets import make_friedman1

from fracbp.config.builder import build_job_spec
from fracbp.config.data import Split
from fracbp.config.defaults import get_generic_defaults, get_table_defaults
from fracbp.config.model import ModelSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.engine import trainer
from fracbp.search.ask_tell import run_search
from fracbp.search.tuner import Point, Tuner

X, y = make_friedman1(50, 5, random_state=0)
DATA = LoadedDataSpec(dataset=Dataset(X, y[:, None], list("abcde"), ["y"]))
OPTIMIZER = build_job_spec({"optimizer": "caputo_adam", "optimizer.lr": 0.05}).optimizer


def start_training(train, device):
    trial = Trial(DATA, Split(), ModelSpec(4), OPTIMIZER, train, keep_model=True)
    return trainer.start_training([trial], device)


@torch.no_grad()
def get_first_layer(training):
    while training.progress < 1:
        training.advance()
    return training.get_results()[0].model["layers"][0]["weight"]


def test_averaging_is_the_running_mean_of_an_undisturbed_descent(device):
    train = TrainSpec(epochs=12, batch_size=5, averaging=0.5, dtype="float64")  # 8 steps an epoch
    plain = start_training(replace(train, averaging=0.0), device)
    mean = None
    for step in range(8, 97, 8):
        with torch.no_grad():
            plain.backend.run(step - 8, step)
        weights = plain.networks.export_model(0)["layers"][0]["weight"]
        fraction = min(1, 8 / (0.5 * step))
        mean = weights if mean is None else (1 - fraction) * mean + fraction * weights
    averaged = start_training(train, device)
    averaged.marks = [24, 48, 72, 96]
    torch.testing.assert_close(get_first_layer(averaged), mean)
    assert not torch.allclose(mean, weights)


@torch.no_grad()
def test_averaging_resumes_bit_for_bit(device):
    train = TrainSpec(epochs=30, batch_size=7, averaging=0.3)
    first, second = start_training(train, device), start_training(train, device)
    for _ in range(11):
        first.advance()
    second.load_state_dict(first.state_dict())
    assert torch.equal(get_first_layer(second), get_first_layer(first))


@pytest.mark.parametrize(("gain", "reaches_the_best"), [(0.05, False), (0.2, True)])
def test_lr_grid_extends_only_for_improvement_beyond_margin(gain, reaches_the_best):
    def errors(points):
        return [(1 - gain) ** -abs(np.log2(point.lr / 64) / 2) for point in points]

    tuner = Tuner(Point(1.0), step=4, margin=0.1)
    run_search(tuner.tune(), errors)
    assert (Point(64.0) in tuner.errors) == reaches_the_best


@pytest.mark.parametrize("recipe", [get_generic_defaults, lambda rows: get_table_defaults(rows, 10)])
def test_default_training_cost_is_at_most_linear_in_table_size(recipe):
    sizes = [10**power for power in range(2, 8)]
    passes = [recipe(rows)["train.epochs"] * recipe(rows)["search.repeats"] for rows in sizes]
    steps = [recipe(rows)["train.epochs"] * -(-rows // recipe(rows)["train.batch_size"]) for rows in sizes]
    assert passes == sorted(passes, reverse=True)
    assert min(steps) >= 500


@pytest.mark.parametrize(
    ("rows", "numbers", "bins"),
    [
        (1000, 8, 16),
        (1000, 90, 4),
        (1000, 0, 16),
        (40_000, 8, 16),
        (800_000, 30, 1),
        (40_000, 50, None),
        (40_000, 0, None),
    ],
)
def test_wide_and_long_tables_get_fewer_bins(rows, numbers, bins):
    assert get_table_defaults(rows, numbers)["model.bins"] == bins


def test_module_keeps_unbinned_inputs_and_tuned_lr():
    spec = build_job_spec({"dataset": (X, y), "model": lambda shape, outputs, hidden: torch.nn.Linear(5, 1)})
    assert (spec.model.bins, spec.optimizer.lr, spec.optimizer.weight_decay) == (None, "auto", 0)
