"""Prepares one split of a data set for training: scaling, quantile bins, device placement, augmentation."""

__lazy_modules__ = ["fracbp.data.scaling", "sklearn.ensemble", "torch", "torch.nn.functional"]

import os
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from torch import Tensor
from torch.nn.functional import pad

from fracbp.config.data import DataSpec, Split
from fracbp.data.dataset import Dataset, LazyInputs, LRUCache
from fracbp.data.loading import load_dataset, register_dataset
from fracbp.data.scaling import (
    CHUNK_ROWS,
    Scaling,
    allocate_matrix,
    convert_blocks,
    sample_rows,
    sort_columns,
)
from fracbp.data.splits import SplitIndices, split_dataset

_SPLIT_CACHE_BYTES = 2**27
_MIN_SPLIT_BYTES = 2**16  # bounds the number of tiny entries too


def _count_split_bytes(indices: SplitIndices) -> int:
    return max(_MIN_SPLIT_BYTES, sum(part.nbytes for part in indices))


# The engine queries the sizes of splits repeatedly.
_split_cache = LRUCache(_SPLIT_CACHE_BYTES, _count_split_bytes)


def get_split_indices(spec: DataSpec, split: Split) -> SplitIndices:
    dataset = load_dataset(spec)
    key = (weakref.ref(dataset), spec.test, split)  # it must not keep the data alive
    return _split_cache.get(key, lambda: split_dataset(dataset, spec, split))


_SOFT_CLIP_LIMIT = 3.0  # in standard deviations: the asymptote of `_soft_clip`
_RAMP_HEIGHT = 0.5  # relative to an input with a standard deviation of 1
_MIN_RAMP_WIDTH = 1e-6  # in standard deviations: a narrower ramp is rounding error
_MIN_IMPORTANCE = 0.01  # relative to the mean importance: the forest may have missed an input
_MAX_TREE_CELLS = 2**19  # read by a tree's first split: bounds the time on a wide table
_BINS_CACHE_BYTES, _MIN_BINS_BYTES = 2**25, 2**16


class Bins(NamedTuple):
    """The input column and the edges of each bin, over all inputs. Each array is [bins]."""

    column: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True)
class Features:
    """The piecewise-linear encoding of `model.bins`, which replaces a table's scaled inputs.

    Each input is kept, soft-clipped. A numeric input also gets one ramp from 0 to 1 per quantile bin, so a
    network can fit sharp changes. An input's features are weighted by its importance for the target, so
    that weight decay suppresses irrelevant inputs first.
    """

    bins: Bins  # in scaled units
    centre: np.ndarray  # [inputs + bins]
    weight: np.ndarray  # [inputs + bins]

    @classmethod
    def from_model(cls, model: dict[str, Any]) -> "Features | None":
        if "features" not in model:
            return None
        saved = {name: tensor.numpy() for name, tensor in model["features"].items()}
        return cls(Bins(saved["column"], saved["low"], saved["high"]), saved["centre"], saved["weight"])

    def to_tensors(self) -> dict[str, Tensor]:
        column, low, high = self.bins
        arrays = {"column": column, "low": low, "high": high, "centre": self.centre, "weight": self.weight}
        return {name: torch.tensor(array) for name, array in arrays.items()}

    def transform(self, scaled: np.ndarray) -> np.ndarray:
        """Return the [rows, inputs + bins] features of the `scaled` inputs."""
        column, low, high = self.bins
        ramps = np.clip((scaled[:, column] - low) / np.maximum(high - low, _MIN_RAMP_WIDTH), 0, 1)
        return (np.hstack([_soft_clip(scaled), ramps]) - self.centre) * self.weight


def prepare_inputs(values: Any, scaling: Scaling, features: Features | None, dtype: torch.dtype) -> Tensor:
    """Convert unscaled `values` to the first layer's inputs, with a last column of ones for the bias."""
    if features is None:
        return scaling.apply(values, dtype, ones=True)
    column_count = len(features.weight)
    return convert_blocks(
        values,
        lambda block: features.transform(scaling.transform_block(block)),
        column_count,
        dtype,
        ones=True,
    )


def count_numeric_columns(spec: DataSpec) -> int:
    """Count the input columns that would be binned."""
    return len(np.unique(get_bins(spec, 0, 16).column))


def get_bins(spec: DataSpec, seed: int, bin_count: int) -> Bins:
    """Return quantile bins of all non-test rows, so that every fold of `seed` has the same input size."""
    dataset = load_dataset(spec)

    def compute_bins() -> Bins:
        rows = sample_rows(get_split_indices(spec, Split(seed)).train)
        return _compute_quantile_bins(dataset.inputs[rows], bin_count)

    return _bins_cache.get((weakref.ref(dataset), spec.test, seed, bin_count), compute_bins)


def get_features(spec: DataSpec, split: Split, bin_count: int, scaling: Scaling) -> Features:
    """Return the encoding whose centres and weights are fitted, like `scaling`, on the training set."""
    dataset = load_dataset(spec)

    def fit_features() -> Features:
        rows = sample_rows(get_split_indices(spec, split).train)
        return _fit_features(dataset, rows, get_bins(spec, split.seed, bin_count), scaling)

    return _features_cache.get((weakref.ref(dataset), spec.test, split, bin_count), fit_features)


def _compute_quantile_bins(sample: np.ndarray, bin_count: int) -> Bins:
    columns: list[int] = []
    lows: list[float] = []
    highs: list[float] = []
    quantiles = np.linspace(0, 1, bin_count + 1)
    for column, values in enumerate(sort_columns(sample)):
        valid_count = np.count_nonzero(~np.isnan(values))
        if not valid_count:
            continue
        edges = np.unique(values[np.round(quantiles * (valid_count - 1)).astype(int)])
        if len(edges) > 2:  # a single ramp would only repeat the input
            columns += [column] * (len(edges) - 1)
            lows += edges[:-1].tolist()
            highs += edges[1:].tolist()
    return Bins(np.array(columns, np.int64), np.array(lows), np.array(highs))


def _fit_features(dataset: Dataset, rows: np.ndarray, bins: Bins, scaling: Scaling) -> Features:
    scaled = scaling.apply(dataset.inputs[rows], torch.float64).numpy()
    clipped = _soft_clip(scaled)
    mean, scale = scaling.mean[bins.column], scaling.scale[bins.column]
    bins = Bins(bins.column, (bins.low - mean) / scale, (bins.high - mean) / scale)

    # Scaling inflates a rare category's input, so rescale every binary input to a step of 1.
    minimum, maximum = clipped.min(0), clipped.max(0)
    is_binary = ((clipped == minimum) | (clipped == maximum)).all(0)
    step = np.where(is_binary, np.maximum(maximum - minimum, 1), 1)

    importance = _compute_input_weights(clipped, dataset, rows)
    weight = np.concatenate([importance / step, _RAMP_HEIGHT * importance[bins.column]])
    uncentred = Features(bins, np.zeros_like(weight), np.ones_like(weight))
    return replace(uncentred, centre=uncentred.transform(scaled).mean(0), weight=weight)


def _compute_input_weights(inputs: np.ndarray, dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """Return a weight for each input from its importance in a small forest, with a mean square of 1."""
    targets = dataset.targets[rows]
    if dataset.classes is None:
        targets = Scaling.fit(dataset.targets, rows).apply(targets, torch.float64).squeeze(1).numpy()
    forest_class = ExtraTreesRegressor if dataset.classes is None else ExtraTreesClassifier
    max_features = max(1, min(inputs.shape[1] // 2, _MAX_TREE_CELLS // len(inputs)))
    threads = torch.get_num_threads()  # does not affect the result
    forest = forest_class(
        n_estimators=30, min_samples_leaf=5, max_features=max_features, random_state=0, n_jobs=threads
    )
    importance = forest.fit(inputs, targets).feature_importances_  # they sum to 1, or all are 0
    weights = np.cbrt(importance.clip(0) * len(importance) + _MIN_IMPORTANCE)
    return weights / np.sqrt(np.mean(weights**2))


def _soft_clip(scaled: np.ndarray) -> np.ndarray:
    return scaled / np.sqrt(1 + np.square(scaled / _SOFT_CLIP_LIMIT))


def _count_bins_bytes(*arrays: np.ndarray) -> int:
    return max(_MIN_BINS_BYTES, sum(array.nbytes for array in arrays))


# The engine queries a network's size repeatedly, and prepares each split again in every round.
_bins_cache: LRUCache[Bins] = LRUCache(_BINS_CACHE_BYTES, lambda bins: _count_bins_bytes(*bins))
_features_cache: LRUCache[Features] = LRUCache(
    _BINS_CACHE_BYTES, lambda features: _count_bins_bytes(*features.bins, features.centre, features.weight)
)


@dataclass(frozen=True, eq=False)
class PreparedSplit:
    """A data set, scaled with the statistics of one split's training set, on a device."""

    dataset: Dataset
    inputs: Tensor  # [all rows, inputs + 1]: the last column is 1, and carries the first layer's bias
    targets: Tensor  # [all rows, outputs]: scaled by `target_scaling`, or one-hot
    rows: dict[str, Tensor]  # indices of `train`, and of `validation` and `test` unless empty
    input_scaling: Scaling
    target_scaling: Scaling
    features: Features | None = None  # set under `model.bins`
    target_deviation: np.ndarray | None = None  # the training set's std, if the targets are not scaled

    def list_held_out_parts(self, with_test: bool) -> list[str]:
        return [part for part in self.rows if part == "validation" or (part == "test" and with_test)]

    def describe(self) -> dict[str, Any]:
        """Return the metadata with which a saved model encodes new rows and unscales its predictions."""
        dataset, bounds = self.dataset, self.input_scaling.bounds
        return {
            "input_names": list(dataset.input_names),
            "input_shape": list(dataset.input_shape),
            "integer_inputs": dataset.integer_inputs,
            "target_names": list(dataset.target_names),
            "classes": None if dataset.classes is None else list(dataset.classes),
            "encoding": dataset.encoding,
            "input_mean": torch.tensor(self.input_scaling.mean),
            "input_scale": torch.tensor(self.input_scaling.scale),
            **({} if bounds is None else {"input_bounds": torch.tensor(bounds)}),
            **({} if self.features is None else {"features": self.features.to_tensors()}),
            "target_mean": torch.tensor(self.target_scaling.mean),
            "target_scale": torch.tensor(self.target_scaling.scale),
        }


@dataclass
class _DatasetCache:
    """The tensors that the trial groups of one data set share. Freed with the data set."""

    splits: WeakValueDictionary[Hashable, PreparedSplit] = field(default_factory=WeakValueDictionary)
    unscaled: dict[Hashable, Tensor] = field(default_factory=dict)  # one copy serves every split
    locks: dict[int, Lock] = field(default_factory=dict)  # by pid: a forked child may inherit a held lock


_dataset_caches: WeakKeyDictionary[Dataset, _DatasetCache] = WeakKeyDictionary()


def prepare_split(
    spec: DataSpec,
    split: Split,
    dtype: torch.dtype,
    device: torch.device,
    bins: int | None = None,
    always_scale_targets: bool = False,
) -> PreparedSplit:
    """Return the prepared `split`, shared by concurrent trial groups and freed with the last of them."""
    cache = _dataset_caches.setdefault(load_dataset(spec), _DatasetCache())
    scale_targets = always_scale_targets or load_dataset(spec).scale_targets
    key = (spec.test, split, dtype, device, bins, scale_targets)
    with cache.locks.setdefault(os.getpid(), Lock()):
        prepared = cache.splits.get(key) or _build_split(spec, split, dtype, device, bins, scale_targets)
        cache.splits[key] = prepared
        return prepared


def export_shared_data(spec: DataSpec, dtype: torch.dtype) -> tuple[Dataset, Tensor | None]:
    """Return the data set, and the inputs that all of its splits have on the CPU if it is not scaled."""
    dataset = load_dataset(spec)
    with _dataset_caches.setdefault(dataset, _DatasetCache()).locks.setdefault(os.getpid(), Lock()):
        return dataset, None if dataset.standardise else _get_unscaled_inputs(
            dataset, dtype, torch.device("cpu")
        )


def import_shared_data(spec: DataSpec, dataset: Dataset, inputs: Tensor | None) -> None:
    """In a worker process, use the result of `export_shared_data` instead of loading the data again."""
    register_dataset(spec, dataset)
    if inputs is not None:
        cache = _dataset_caches.setdefault(load_dataset(spec), _DatasetCache())
        cache.unscaled[inputs.dtype, inputs.device] = inputs


def _build_split(
    spec: DataSpec,
    split: Split,
    dtype: torch.dtype,
    device: torch.device,
    bins: int | None,
    scale_targets: bool,
) -> PreparedSplit:
    dataset, indices = load_dataset(spec), get_split_indices(spec, split)
    features, deviation = None, None
    if dataset.standardise or bins:
        input_scaling = Scaling.fit(dataset.inputs, indices.train, dataset.robust)
        features = get_features(spec, split, bins, input_scaling) if bins else None
        inputs = prepare_inputs(dataset.inputs, input_scaling, features, dtype).to(device)
    else:
        input_scaling = Scaling.identity(dataset.inputs.shape[1])
        inputs = _get_unscaled_inputs(dataset, dtype, device)
    if dataset.classes is None:
        target_scaling = Scaling.fit(dataset.targets, indices.train)
        if not scale_targets:
            deviation, target_scaling = target_scaling.scale, Scaling.identity(dataset.outputs)
    else:
        target_scaling = Scaling.identity(dataset.outputs)
    targets = convert_targets(dataset, dataset.targets, target_scaling, dtype)
    parts = {"train": indices.train, "validation": indices.validation, "test": indices.test}
    rows = {name: torch.tensor(part, device=device) for name, part in parts.items() if len(part)}
    return PreparedSplit(
        dataset, inputs, targets.to(device), rows, input_scaling, target_scaling, features, deviation
    )


def convert_targets(dataset: Dataset, values: np.ndarray, scaling: Scaling, dtype: torch.dtype) -> Tensor:
    """Return `values` as [rows, outputs] on the CPU: scaled numbers, or one-hot classes."""
    if dataset.classes is None:
        return scaling.apply(values, dtype)
    return torch.eye(dataset.outputs, dtype=dtype)[torch.tensor(values, dtype=torch.int64)]


def copy_unscaled_inputs(values: np.ndarray | LazyInputs, destination: Tensor) -> None:
    """Fill the first rows of `destination` in place, up to its last column."""
    for start in range(0, len(values), CHUNK_ROWS):
        chunk = torch.from_numpy(values[start : start + CHUNK_ROWS])
        destination[start : start + len(chunk), :-1] = chunk


def _get_unscaled_inputs(dataset: Dataset, dtype: torch.dtype, device: torch.device) -> Tensor:
    cache = _dataset_caches[dataset].unscaled
    if (dtype, device) not in cache:
        row_count, column_count = dataset.inputs.shape
        if device.type == "cpu":
            inputs = allocate_matrix(row_count, column_count + 1, dtype)
        else:
            inputs = torch.empty(row_count, column_count + 1, dtype=dtype, device=device)
        inputs[:, column_count] = 1
        copy_unscaled_inputs(dataset.inputs, inputs)
        cache[dtype, device] = inputs
    return cache[dtype, device]


_RANDOM_STREAM = 7  # distinct from the streams of splits, batches and samplers


def draw_augmentations(seed: int, epoch: int, row_count: int, crop: int, flip: bool) -> Tensor:
    """Return [row_count, 3] on the CPU, from `seed` and `epoch` alone: crop top, crop left, 1 to flip."""
    rng = np.random.default_rng([seed, _RANDOM_STREAM, epoch])
    corners = rng.integers(0, 2 * crop + 1, (row_count, 2), dtype=np.int16)
    flips = rng.integers(0, 2 if flip else 1, (row_count, 1), dtype=np.int16)
    return torch.from_numpy(np.concatenate([corners, flips], 1))


def augment_images(images: Tensor, choices: Tensor, crop: int) -> Tensor:
    """Zero-pad [rows, channels, height, width] by `crop`, crop to the original size, and flip horizontally.

    `choices` is from `draw_augmentations`, on the device of `images`. Nothing is read on the host, so a CUDA
    graph can capture the call.
    """
    row_count, channels, height, width = images.shape
    top, left, flipped = choices.long()[:, :, None].unbind(1)
    y_offsets = torch.arange(height, device=images.device)
    x_offsets = torch.arange(width, device=images.device)
    ys = top + y_offsets
    xs = left + torch.where(flipped == 1, width - 1 - x_offsets, x_offsets)
    indices = ys[:, :, None] * (width + 2 * crop) + xs[:, None, :]  # into a flattened padded channel
    padded = pad(images, (crop, crop, crop, crop)).flatten(2)
    return padded.gather(2, indices.view(row_count, 1, -1).expand(-1, channels, -1)).view(images.shape)
