"""Standardises columns, and detects outliers and missing-value sentinels."""

__lazy_modules__ = ["torch"]

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.data.dataset import LazyInputs

_SAMPLE_ROWS = 4096  # enough to estimate a column's quantiles
_TAIL_FRACTION = 0.02  # the fraction of values at each end that lies outside the central range
_FENCE_DISTANCE = 5  # from the central range to a fence, in widths of that range
_MISSING_DISTANCE = 50  # in widths of the bounds: a value further outside them counts as missing
_MIN_VALUES = 10  # with fewer values, a column has no outliers and no sentinel
_MAX_ISOLATED_COUNT = 5  # more isolated outliers may be a subpopulation that a model can learn
_BOUND_MARGIN = 0.5  # the bounds extend the training range by this fraction of it on each side
CHUNK_ROWS = 8192
_BLOCK_VALUES, _MIN_BLOCK_ROWS = 2**16, 16


def sample_rows(rows: np.ndarray) -> np.ndarray:
    """Return a deterministic random sample of `rows`. A fixed stride could alias with periodic data."""
    if len(rows) <= _SAMPLE_ROWS:
        return rows
    return rows[_get_sample_indices(len(rows))]


@lru_cache(maxsize=4)  # every column of a table requests the same indices
def _get_sample_indices(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).integers(count, size=_SAMPLE_ROWS))


def sort_columns(sample: np.ndarray) -> np.ndarray:
    """Transpose the [rows, columns] `sample` and sort each column, with NaN last."""
    columns = np.array(sample.T, order="C")
    columns.sort()
    return columns


def compute_fences(sample: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper outlier limits of each column of the [rows, columns] `sample`.

    The central range uses only values that differ from the median, or every nonzero value of a sparse
    column would be an outlier. A column with few such values has infinite limits.
    """
    ordered = sort_columns(sample)

    def get_values(indices: np.ndarray) -> np.ndarray:
        return ordered[np.arange(len(ordered)), indices.clip(0, len(sample) - 1)].astype(np.float64)

    valid_count = np.count_nonzero(~np.isnan(ordered), axis=1)
    median = get_values(valid_count // 2)
    below, equal = (np.count_nonzero(op(ordered, median[:, None]), axis=1) for op in (np.less, np.equal))
    count = valid_count - equal
    has_limits = count >= _MIN_VALUES
    tail = np.ceil(_TAIL_FRACTION * count).astype(int) * has_limits
    low = np.where(tail < below, get_values(tail), median)
    high = np.where(tail < count - below, get_values(valid_count - 1 - tail), median)
    distance = _FENCE_DISTANCE * (high - low)
    return np.where(has_limits, low - distance, -np.inf), np.where(has_limits, high + distance, np.inf)


def clip_outliers(values: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Clip `values` to [low, high]. Extreme values, such as a mistyped 99999, become NaN."""
    clipped = np.clip(values, low, high)
    clipped[np.abs(values - clipped) > _MISSING_DISTANCE * (high - low)] = np.nan
    return clipped


def find_outliers(column: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the indices at which `column` is outside [low, high]."""
    if low <= np.fmin.reduce(column) and np.fmax.reduce(column) <= high:
        return np.arange(0)
    return np.flatnonzero((column < low) | (column > high))


def find_isolated_outliers(column: np.ndarray) -> np.ndarray:
    """Return the indices of a few outliers that lie far beyond the whole range of the regular values.

    A heavy tail also crosses the fences, but rarely leaves such a gap.
    """
    [low], [high] = compute_fences(sample_rows(column)[:, None])
    regular = np.delete(column, find_outliers(column, low, high))
    distance = _FENCE_DISTANCE * np.ptp(regular)
    indices = find_outliers(column, regular.min() - distance, regular.max() + distance)
    return indices if len(indices) <= _MAX_ISOLATED_COUNT else indices[:0]


def find_sentinel(column: np.ndarray) -> float | None:
    """Return a probable missing-value code, like −200 or 999: a repeated, isolated, extreme integer."""
    for extreme in (np.fmin.reduce(column), np.fmax.reduce(column)):
        if not extreme or extreme % 1:
            continue
        # The sample rules out most columns cheaply.
        is_isolated = _is_isolated(extreme, sample_rows(column)) and _is_isolated(extreme, column)
        if is_isolated and np.count_nonzero(column == extreme) >= 3:
            return float(extreme)
    return None


def _is_isolated(extreme: float, column: np.ndarray) -> bool:
    others = column[(column != extreme) & ~np.isnan(column)]
    if not len(others):
        return False
    minimum, maximum = others.min(), others.max()
    gap = max(minimum - extreme, extreme - maximum)
    is_isolated = gap > maximum - minimum > 0 or extreme < 0 <= minimum
    return is_isolated and len(np.unique(sample_rows(others))) >= _MIN_VALUES


@dataclass(frozen=True)
class Scaling:
    """x ↦ (x − mean) / scale in float64, with x clipped to `bounds` if set. NaN is imputed by the mean."""

    mean: np.ndarray
    scale: np.ndarray
    bounds: np.ndarray | None = None  # [2, columns]: lower and upper

    @classmethod
    def identity(cls, column_count: int) -> "Scaling":
        return cls(np.zeros(column_count), np.ones(column_count))

    @classmethod
    def from_model(cls, model: dict[str, Any]) -> "Scaling":
        """Restore the input scaling from a saved `model`."""
        bounds = model["input_bounds"].numpy() if "input_bounds" in model else None
        return cls(model["input_mean"].numpy(), model["input_scale"].numpy(), bounds)

    @classmethod
    def fit(cls, values: np.ndarray | LazyInputs, rows: np.ndarray, robust: bool = False) -> "Scaling":
        """Fit on `values[rows]`. With `robust`, ignore outliers and set `bounds`."""
        unlimited = np.full(values.shape[1], np.inf)
        low, high = compute_fences(values[sample_rows(rows)]) if robust else (-unlimited, unlimited)
        parts = (_ColumnStatistics.from_block(block, low, high) for block in _iterate_blocks(values, rows))
        count, mean, squares, minimum, maximum = reduce(_ColumnStatistics.merge, parts)
        std = np.sqrt(squares / np.maximum(count, 1))
        scale = np.where(std > 1e-12 * np.abs(mean), std, 1.0)
        if not robust:
            return cls(mean, scale)
        minimum, maximum = np.where(count > 0, [minimum, maximum], 0)
        margin = _BOUND_MARGIN * (maximum - minimum)
        return cls(mean, scale, np.stack([minimum - margin, maximum + margin]))

    def apply(self, values: np.ndarray | LazyInputs, dtype: torch.dtype, ones: bool = False) -> Tensor:
        """Return the scaled `values`, followed by a column of ones if `ones` is true."""
        return convert_blocks(values, self.transform_block, values.shape[1], dtype, ones)

    def transform_block(self, block: np.ndarray) -> np.ndarray:
        low, high = (-np.inf, np.inf) if self.bounds is None else self.bounds
        result = block.astype(np.float64)
        irregular = np.flatnonzero(~((low <= block.min(0)) & (block.max(0) <= high)))  # outliers or NaN
        if len(irregular):
            clipped = (
                result[:, irregular]
                if self.bounds is None
                else clip_outliers(result[:, irregular], *self.bounds[:, irregular])
            )
            result[:, irregular] = np.where(np.isnan(clipped), self.mean[irregular], clipped)
        result -= self.mean
        result /= self.scale
        return result


def convert_blocks(
    values: np.ndarray | LazyInputs,
    convert: Callable[[np.ndarray], np.ndarray],
    column_count: int,
    dtype: torch.dtype,
    ones: bool,
) -> Tensor:
    """Apply `convert` to each block of rows, giving `column_count` columns and, if `ones`, a column of 1."""
    result = allocate_matrix(len(values), column_count + ones, dtype)
    unfilled = result.numpy()
    for block in _iterate_blocks(values):
        part, unfilled = unfilled[: len(block)], unfilled[len(block) :]
        part[:, :column_count], part[:, column_count:] = convert(block), 1
    return result


def allocate_matrix(row_count: int, column_count: int, dtype: torch.dtype) -> Tensor:
    """Allocate through NumPy, whose huge pages are filled several times faster than torch's small pages."""
    return torch.from_numpy(np.empty((row_count, column_count), str(dtype).removeprefix("torch.")))


def _iterate_blocks(values: np.ndarray | LazyInputs, rows: np.ndarray | None = None) -> Iterator[np.ndarray]:
    """Yield `values[rows]`, or all rows, in blocks that fit in the CPU cache. Blocks may be views."""
    block_size = int(np.clip(_BLOCK_VALUES // max(1, values.shape[1]), _MIN_BLOCK_ROWS, CHUNK_ROWS))
    chunk_size = block_size if isinstance(values, np.ndarray) else CHUNK_ROWS  # lazy inputs cost per column
    for start in range(0, len(values if rows is None else rows), chunk_size):
        window = slice(start, start + chunk_size)
        chunk = values[window if rows is None else rows[window]]
        yield from np.split(chunk, range(block_size, len(chunk), block_size))


class _ColumnStatistics(NamedTuple):
    """Statistics of each column's values between its fences."""

    counts: np.ndarray
    mean: np.ndarray
    squares: np.ndarray  # the sum of squared deviations from the mean
    minimum: np.ndarray
    maximum: np.ndarray

    @classmethod
    def from_block(cls, block: np.ndarray, low: np.ndarray, high: np.ndarray) -> "_ColumnStatistics":
        values, counts = block.astype(np.float64), np.full(block.shape[1], len(block))
        minimum, maximum = block.min(0).astype(np.float64), block.max(0).astype(np.float64)
        irregular = np.flatnonzero(~((low <= minimum) & (maximum <= high)))
        if len(irregular):  # replace the excluded values by the mean of the others
            subset = values[:, irregular]
            is_kept = (low[irregular] <= subset) & (subset <= high[irregular])
            counts[irregular] = is_kept.sum(0)
            minimum[irregular] = np.where(is_kept, subset, np.inf).min(0)
            maximum[irregular] = np.where(is_kept, subset, -np.inf).max(0)
            kept_mean = np.where(is_kept, subset, 0).sum(0) / np.maximum(counts[irregular], 1)
            values[:, irregular] = np.where(is_kept, subset, kept_mean)
        mean = values.mean(0)
        values -= mean
        return cls(counts, mean, np.einsum("ij,ij->j", values, values), minimum, maximum)

    def merge(self, other: "_ColumnStatistics") -> "_ColumnStatistics":
        counts, delta = self.counts + other.counts, other.mean - self.mean
        fraction = other.counts / np.maximum(counts, 1)
        squares = self.squares + other.squares + delta**2 * (self.counts * fraction)
        extremes = np.minimum(self.minimum, other.minimum), np.maximum(self.maximum, other.maximum)
        return _ColumnStatistics(counts, self.mean + delta * fraction, squares, *extremes)
