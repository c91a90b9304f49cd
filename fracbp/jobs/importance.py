"""Feature importance: the error of the first seed's model without each column of a table.

Each prediction is averaged over the column's values in the training set. For independent features, this
matches training without the column. A column encoded as several features, such as a categorical one, is
removed as a whole.
"""

__lazy_modules__ = ["fracbp.data.tabular.columns"]

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from fracbp.data.dataset import Dataset
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.data.tabular.columns import Column
from fracbp.jobs.model_selection import Replicate
from fracbp.prediction import predict
from fracbp.storage.result import FeatureScores, ImportanceRecord

IMPORTANCE_BUDGET = 1e9  # approximate number of multiplications
MAX_ROWS, MIN_ROWS = 1000, 100
MAX_DRAWS, MIN_DRAWS = 8, 2  # samples of a column's values for each row
MIN_COLUMNS = 30  # measured regardless of the budget
_COST_PER_FEATURE = 50  # multiplications, to copy and scale one value
_MAX_BATCH_VALUES = 2_000_000


def compute_importance(replicate: Replicate) -> ImportanceRecord | None:
    """Return `importance` for `result.json`, or None without a model or for non-tabular data."""
    trial, model = replicate.trial, replicate.outcome.model
    if model is None or replicate.outcome.status != "ok" or trial.task is not None:
        return None
    dataset = load_dataset(trial.data)
    if not dataset.standardise or not model.get("is_restorable", True):
        return None
    rows = get_split_indices(trial.data, trial.split)
    split_name = "test" if len(rows.test) else "train"
    cost = _count_elements(model) + _COST_PER_FEATURE * dataset.inputs.shape[1]
    importance = measure_feature_importance(
        lambda inputs: predict(model, inputs, trial.model).mean,
        dataset,
        getattr(rows, split_name),
        rows.train,
        prediction_budget=int(IMPORTANCE_BUDGET / cost),
    )
    return None if importance is None else {"part": split_name, **importance}


def measure_feature_importance(
    predictor: Callable[[np.ndarray], np.ndarray],
    dataset: Dataset,
    rows: np.ndarray,
    train_rows: np.ndarray,
    prediction_budget: int,
) -> FeatureScores | None:
    """Return the error on a sample of `rows`, with all columns and without each one.

    Replacement values come from `train_rows`. About `prediction_budget` predictions are computed.
    """
    columns = _get_column_slices(dataset)
    column_budget = prediction_budget // len(columns)
    row_count = min(len(rows), int(np.clip(column_budget // MIN_DRAWS, MIN_ROWS, MAX_ROWS)))
    draw_count = 2 * int(np.clip(column_budget // row_count // 2, MIN_DRAWS // 2, MAX_DRAWS // 2))
    rng = np.random.default_rng(0)
    rows = np.sort(rng.choice(rows, row_count, replace=False))
    inputs = dataset.inputs[rows]
    replacements = dataset.inputs[rng.choice(train_rows, draw_count * row_count)]
    reference = predictor(inputs)
    max_columns = max(MIN_COLUMNS, prediction_budget // (draw_count * row_count))
    measured = list(columns)
    if len(columns) > max_columns:
        measured = _select_correlated_columns(columns, inputs, reference, max_columns)

    ablated = {}
    batch_size = max(1, _MAX_BATCH_VALUES // replacements.size)
    for start in range(0, len(measured), batch_size):
        batch = measured[start : start + batch_size]
        changed = np.tile(inputs, (len(batch), draw_count, 1))
        for block, name in zip(changed, batch, strict=True):
            block[:, columns[name]] = replacements[:, columns[name]]
        predicted = predictor(changed.reshape(-1, inputs.shape[1]))
        predicted = predicted.reshape(len(batch), 2, draw_count // 2, row_count, -1)
        for name, halves in zip(batch, predicted.mean(2), strict=True):
            ablated[name] = _score_predictions(dataset, rows, *halves)
    full_metrics = _score_predictions(dataset, rows, reference, reference)
    if not all(math.isfinite(metrics["error"]) for metrics in [full_metrics, *ablated.values()]):
        return None
    return {"rows": row_count, "columns": len(columns), "whole": full_metrics, "without": ablated}


def _score_predictions(
    dataset: Dataset, rows: np.ndarray, first: np.ndarray, second: np.ndarray
) -> dict[str, float]:
    """Score two independent mean predictions. The product of their residuals cancels the sampling noise."""
    targets, metrics = dataset.targets[rows], {}
    scale: Any = 1.0
    if dataset.classes is not None:
        metrics["accuracy"] = float(np.mean((first + second).argmax(1) == targets))
        targets = targets[:, None] == np.arange(dataset.outputs)
    elif dataset.outputs > 1:
        std = targets.std(0)
        scale = np.where(std > 0, std, 1.0)
    mean_square = np.mean((first - targets) / scale * (second - targets) / scale)
    return {"error": float(np.sqrt(np.maximum(mean_square, 0))), **metrics}


def _get_column_slices(dataset: Dataset) -> dict[str, slice]:
    """Return the slice of features that encodes each column."""
    widths = dict.fromkeys(dataset.input_names, 1)
    if "columns" in dataset.encoding:
        columns = map(Column.from_record, dataset.encoding["columns"])
        widths = {column.name: len(column.input_names) for column in columns}
    ends = np.cumsum(list(widths.values())).tolist()
    return {name: slice(end - width, end) for (name, width), end in zip(widths.items(), ends, strict=True)}


def _select_correlated_columns(
    columns: dict[str, slice], inputs: np.ndarray, predicted: np.ndarray, max_count: int
) -> list[str]:
    """Return the `max_count` columns that correlate most with the predictions."""

    def standardize_columns(values: np.ndarray) -> np.ndarray:
        masked = np.ma.masked_invalid(values)
        return ((masked - masked.mean(0)) / masked.std(0)).filled(0)

    correlations = abs(standardize_columns(inputs).T @ standardize_columns(predicted)).max(1)
    return sorted(columns, key=lambda name: -correlations[columns[name]].max())[:max_count]


def _count_elements(value: Any) -> int:
    """Count the numbers in a saved model. A prediction uses each about once."""
    if isinstance(value, dict | list):
        return sum(map(_count_elements, value.values() if isinstance(value, dict) else value))
    return value.numel() if isinstance(value, Tensor) else 0
