"""Test scores of a mean or majority-class baseline and of a linear model, for tabular data."""

__lazy_modules__ = ["sklearn.linear_model"]

import warnings
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, RidgeCV

from fracbp.config.data import DataSpec, Split
from fracbp.data.dataset import Dataset
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.data.scaling import CHUNK_ROWS, Scaling
from fracbp.data.splits import SplitIndices

_MAX_ROWS = 20_000  # the linear model is fitted on a sample of a larger table
_MAX_CELLS = 4_000_000
_RIDGE_PENALTIES = np.logspace(-3, 5, 9)

Predictor = Callable[[np.ndarray], np.ndarray]
Scores = dict[str, dict[str, float]]  # by model, then by metric

# The jobs of a sweep share their splits. An entry is freed with its data set.
_score_cache: WeakKeyDictionary[Dataset, dict[tuple[float | None, int], Scores]] = WeakKeyDictionary()


def compute_baseline_scores(spec: DataSpec, seed: int) -> Scores:
    """Score the baselines on the split of `seed`, if `spec` is a user's table with a test set."""
    dataset = load_dataset(spec)
    if not dataset.robust:
        return {}
    cache, key = _score_cache.setdefault(dataset, {}), (spec.test, seed)
    if key not in cache:
        indices = get_split_indices(spec, Split(seed))
        cache[key] = _score_baselines(dataset, indices, seed) if len(indices.test) else {}
    return cache[key]


def _score_baselines(dataset: Dataset, indices: SplitIndices, seed: int) -> Scores:
    max_rows = min(_MAX_ROWS, _MAX_CELLS // (dataset.inputs.shape[1] + dataset.outputs))
    sample = np.random.default_rng(seed).permutation(indices.train)[: max(max_rows, 2)]
    scaling = Scaling.fit(dataset.inputs, sample, robust=True)

    def get_scaled_inputs(rows: np.ndarray) -> np.ndarray:
        return scaling.apply(dataset.inputs[rows], torch.float64).numpy()

    if dataset.classes is None:
        constant = dataset.targets[indices.train].mean(0, dtype=np.float64)
        linear = RidgeCV(_RIDGE_PENALTIES).fit(get_scaled_inputs(sample), dataset.targets[sample]).predict
    else:
        constant = np.bincount(dataset.targets[indices.train]).argmax()
        linear = _fit_logistic(get_scaled_inputs(sample), dataset.targets[sample])
    chunks = np.split(indices.test, range(CHUNK_ROWS, len(indices.test), CHUNK_ROWS))
    predictions = {
        "constant": np.broadcast_to(constant, dataset.targets[indices.test].shape),
        "linear": np.concatenate([linear(get_scaled_inputs(chunk)) for chunk in chunks]),
    }
    return {name: _compute_metrics(dataset, indices.test, values) for name, values in predictions.items()}


def _fit_logistic(inputs: np.ndarray, labels: np.ndarray) -> Predictor:
    if len(np.unique(labels)) == 1:
        return lambda new_inputs: np.full(len(new_inputs), labels[0])
    model = LogisticRegression()  # the lazy import may add warning filters, so it precedes the block
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user cannot act on convergence warnings
        return model.fit(inputs, labels).predict


def _compute_metrics(dataset: Dataset, rows: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    actual = dataset.targets[rows]
    if dataset.classes is not None:
        return {"accuracy": float(np.mean(predicted == actual))}
    mse = np.mean((predicted.reshape(actual.shape) - actual) ** 2, axis=0)
    variance = actual.var(axis=0, dtype=np.float64)
    r2 = 1 - mse / np.where(variance > 0, variance, np.nan)
    return {"r2": float(r2.mean()), "rmse": float(np.sqrt(mse.mean()))}
