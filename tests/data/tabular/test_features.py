"""`model.bins`: the features that a dense network gets from a table."""

import numpy as np
import pytest
import torch
from sklearn.metrics import root_mean_squared_error

from fracbp.config.builder import build_job_spec
from fracbp.config.data import Split
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.data.prepared import get_split_indices, prepare_split
from fracbp.errors import UserError
from fracbp.jobs.runner import run_jobs
from fracbp.prediction import predict

BINS = 4
FOLD = Split(0, 0.2)
ONE_NETWORK = {"model.hidden": 8, "optimizer.lr": 0.03, "train.epochs": 5, "train.patience": 0}


def create_columns(rows=200):
    """Create a predictive feature, an irrelevant one with NaN, a rare flag, a count and a constant."""
    random = np.random.default_rng(0)
    idle = np.where(random.random(rows) < 0.1, np.nan, random.normal(size=rows))
    flag, count = random.random(rows) < 0.05, random.poisson(0.9, rows)
    X = np.column_stack([random.lognormal(size=rows), idle, flag, count, np.ones(rows)])
    return X, np.log(X[:, :1])


def create_spec(X, y):
    return LoadedDataSpec(dataset=Dataset(X, y, list("abcde"), ["y"]))


def prepare_binned_split(X, y):
    return prepare_split(create_spec(X, y), FOLD, torch.float64, torch.device("cpu"), BINS)


def test_ramps_rise_across_the_quantile_bins():
    X, y = create_columns()
    prepared = prepare_binned_split(X, y)
    columns = 5 + np.flatnonzero(prepared.features.bins.column == 0)
    ramps = (
        prepared.inputs.numpy()[:, columns] / prepared.features.weight[columns]
        + prepared.features.centre[columns]
    )
    known = X[get_split_indices(create_spec(X, y), Split()).train, 0]
    edges = np.quantile(known, np.linspace(0, 1, BINS + 1), method="nearest")
    expected = [np.interp(X[:, 0], edges[index : index + 2], [0, 1]) for index in range(BINS)]
    np.testing.assert_allclose(ramps.T, expected, atol=1e-12)
    assert set(prepared.features.bins.column) == {0, 1, 3}
    np.testing.assert_allclose(prepared.inputs[prepared.rows["train"], :-1].mean(0), 0, atol=1e-12)


@pytest.mark.parametrize("deciding", [0, 3])
def test_most_predictive_input_has_largest_weight(deciding):
    X, _ = create_columns()
    weights = prepare_binned_split(X, X[:, [deciding]]).features.weight[:5]
    assert np.flatnonzero(weights > 1.5).tolist() == [deciding]


def test_a_rare_flag_takes_a_step_of_its_weight_however_rare_it_is():
    flag = (np.arange(200) % 20 == 0).astype(float)
    prepared = prepare_binned_split(np.column_stack([flag] * 5), flag[:, None])
    steps = np.ptp(prepared.inputs.numpy()[:, :5], axis=0)
    assert np.mean(steps**2) == pytest.approx(1)


def test_features_are_independent_of_test_set_and_validation_targets():
    X, y = create_columns()
    before, rows = prepare_binned_split(X, y), get_split_indices(create_spec(X, y), FOLD)
    X, y = X.copy(), y.copy()
    X[rows.test] *= 3
    held_out = np.concatenate([rows.validation, rows.test])
    y[held_out, 0] = 100 * X[held_out, 3]
    assert torch.equal(prepare_binned_split(X, y).inputs[rows.train], before.inputs[rows.train])


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
def test_a_saved_model_gives_the_recorded_score(optimizer, device):
    X, y = create_columns()
    settings = {"dataset": (X, y), "optimizer": optimizer, "device": str(device), "model.bins": BINS}
    [[replicate]], _ = run_jobs([build_job_spec(settings | ONE_NETWORK)])
    test = get_split_indices(replicate.trial.data, Split()).test
    error = root_mean_squared_error(y[test], predict(replicate.outcome.model, X[test]).mean)
    assert error == pytest.approx(replicate.outcome.metrics["test_rmse"], rel=1e-4)


def test_seeds_whose_bins_differ_train_together_as_they_do_alone(device):
    settings = {"dataset": create_columns(16), "optimizer": "adam", "device": str(device)} | ONE_NETWORK
    [together], _ = run_jobs([build_job_spec(settings | {"repeats": 4})])
    sizes = set()
    for replicate in together:
        [[alone]], _ = run_jobs([build_job_spec(settings | {"seed": replicate.seed})])
        sizes.add(alone.outcome.model["layers"][0]["weight"].shape)
        assert replicate.outcome.metrics == pytest.approx(alone.outcome.metrics, rel=1e-3)
    assert len(sizes) > 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.bins": 0}, "model.bins=0 is out of range"),
        ({"optimizer": "evidence"}, "model.bins is for gradient optimizers"),
        ({"model": "lenet"}, "model.bins is for model=mlp"),
        ({"model": lambda shape, outputs, hidden: None}, "model.bins"),
        ({"train.flip": True}, "need images"),
    ],
)
def test_bins_are_rejected_where_unsupported(settings, message):
    with pytest.raises(UserError, match=message):
        build_job_spec({"dataset": create_columns(), "model.bins": 4} | settings)
