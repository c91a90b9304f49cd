"""Assigns rows to the training, validation and test sets, and finds duplicate rows."""

__lazy_modules__ = ["pandas", "sklearn.model_selection"]

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupShuffleSplit

from fracbp.config.data import DataSpec, Split
from fracbp.data.dataset import Dataset
from fracbp.errors import require

DEFAULT_TEST_FRACTION = 0.2
_TIME_FOLD_FRACTION = 0.9  # in a time-ordered split, each fold uses this fraction of the previous fold's rows


class SplitIndices(NamedTuple):
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split_dataset(dataset: Dataset, spec: DataSpec, split: Split) -> SplitIndices:
    """Return train, validation and test indices without reading feature values."""
    total_rows = len(dataset.inputs)
    if dataset.test_rows:
        require(spec.test is None, f"{spec.subject} has a predefined test set: leave dataset.test unset")
        remaining, test = np.split(np.arange(total_rows), [total_rows - dataset.test_rows])
    else:
        fraction = DEFAULT_TEST_FRACTION if spec.test is None else spec.test
        remaining, test = _split_rows(dataset, np.arange(total_rows), fraction, 0, lambda _: [split.seed, 0])
    if dataset.outliers is not None:
        remaining = np.setdiff1d(remaining, dataset.outliers, assume_unique=True)
    train, validation = _split_rows(
        dataset, remaining, split.validation, split.fold, lambda cycle: [split.seed, 1, cycle]
    )
    require(
        len(train) >= 2,
        f"{spec.subject} leaves {len(train)} of its {total_rows} samples to train on: "
        "add samples, or lower dataset.test and dataset.validation",
    )
    return SplitIndices(train, validation, test)


def _split_rows(
    dataset: Dataset, rows: np.ndarray, fraction: float, fold: int, get_seed: Callable[[int], list[int]]
) -> tuple[np.ndarray, np.ndarray]:
    """Split `rows` into the remaining rows and a held-out `fraction`, both sorted."""
    if not fraction or not len(rows):
        return rows, rows[:0]
    if dataset.times is not None:
        return _hold_out_latest(dataset.times[rows], rows, fraction, fold)
    # Folds take consecutive slices of one permutation, and draw another when it is exhausted.
    cycle, slice_index = divmod(fold, int(1 / fraction + 1e-9))
    rng = np.random.default_rng(get_seed(cycle))
    if dataset.groups is not None:
        return _hold_out_groups(dataset.groups[rows], rows, fraction, rng, slice_index)
    count = _count_held_out(fraction, len(rows))
    if dataset.copies is not None:
        return _hold_out_duplicates(dataset, dataset.copies[rows], rows, count, rng, slice_index)
    held_out, remaining = np.split(np.roll(_shuffle_rows(dataset, rows, rng), -slice_index * count), [count])
    return np.sort(remaining), np.sort(held_out)


def _hold_out_duplicates(
    dataset: Dataset,
    copies: np.ndarray,
    rows: np.ndarray,
    count: int,
    rng: np.random.Generator,
    slice_index: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Shuffle the groups of duplicates, and hold out consecutive groups with `count` rows in total."""
    _, first, inverse, sizes = np.unique(copies, return_index=True, return_inverse=True, return_counts=True)
    order = inverse[np.searchsorted(rows, _shuffle_rows(dataset, rows[first], rng))]
    earlier_folds = np.searchsorted(sizes[order].cumsum(), slice_index * count, side="right")
    order = np.roll(order, -earlier_folds)
    group_count = np.searchsorted(sizes[order].cumsum(), count) + 1
    is_held_out = np.isin(inverse, order[: min(group_count, len(order) - 1)])
    return rows[~is_held_out], rows[is_held_out]


def _hold_out_groups(
    groups: np.ndarray, rows: np.ndarray, fraction: float, rng: np.random.Generator, slice_index: int
) -> tuple[np.ndarray, np.ndarray]:
    group_count = len(np.unique(groups))
    require(
        _count_held_out(fraction, group_count) < group_count,
        "dataset.group has too few groups for training, validation and test sets: add groups, or unset it",
    )
    splitter = GroupShuffleSplit(
        slice_index + 1, test_size=_count_held_out(fraction, group_count), random_state=rng.integers(2**32)
    )
    *_, (remaining, held_out) = splitter.split(rows, groups=groups)
    return rows[remaining], rows[held_out]


def _hold_out_latest(
    times: np.ndarray, rows: np.ndarray, fraction: float, fold: int
) -> tuple[np.ndarray, np.ndarray]:
    """Hold out the latest rows. Each fold ends earlier than the last. Equal `times` are not separated."""
    ordered = np.sort(times)
    require(
        ordered[0] < ordered[-1],
        "dataset.time has too few different times for training, validation and test sets: unset it",
    )
    second = ordered[ordered > ordered[0]][0]
    ordered = ordered[: max(2, round(len(rows) * _TIME_FOLD_FRACTION**fold))]
    start = max(ordered[-_count_held_out(fraction, len(ordered))], second)
    return rows[times < start], rows[(start <= times) & (times <= max(ordered[-1], start))]


def _count_held_out(fraction: float, total: int) -> int:
    return int(np.ceil(round(fraction * total, 6)))


def _shuffle_rows(dataset: Dataset, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shuffle `rows` with each class spread evenly, so that any contiguous slice is stratified."""
    rows = rng.permutation(rows)
    if dataset.classes is None:
        return rows
    labels = dataset.targets[rows]
    position = np.empty(len(rows))
    for label in np.unique(labels):
        class_indices = np.flatnonzero(labels == label)
        position[class_indices] = (np.arange(len(class_indices)) + 0.5) / len(class_indices)
    return rows[np.argsort(position, kind="stable")]


_MAX_DUPLICATE_FRACTION = 0.1  # a more frequent row, such as all zeros, is not treated as a duplicate
_MAX_MEAN_DUPLICATES = 20  # above it, the table is a few distinct cases rather than duplicates
_COLUMN_BLOCK_SIZE = 16  # rows that are already unique are dropped after this many columns


def find_duplicates(columns: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return an id for each row, shared by its duplicates, or None if there are none to keep together.

    Duplicates on both sides of a split would reward memorisation.
    """
    row_count = len(columns[0])
    candidates, hashes = np.arange(row_count), np.zeros(row_count, np.uint64)
    # A few columns distinguish most rows, unless they are adjacent, like an image's border pixels.
    for hashed_count, index in enumerate(np.random.default_rng(0).permutation(len(columns)), 1):
        hashes = pd.util.hash_array(hashes) ^ pd.util.hash_array(columns[index][candidates])
        if hashed_count % _COLUMN_BLOCK_SIZE == 0 or hashed_count == len(columns):
            is_repeated = pd.Index(hashes).duplicated(keep=False)
            candidates, hashes = candidates[is_repeated], hashes[is_repeated]
        if not len(candidates):
            return None
    labels = np.arange(row_count)
    labels[candidates] = row_count + pd.factorize(hashes)[0]
    ids, distinct = pd.factorize(labels)
    if row_count > _MAX_MEAN_DUPLICATES * len(distinct) or _has_low_cardinality(columns):
        return None
    sizes = np.bincount(ids)[ids]
    is_duplicate = (sizes > 1) & (sizes < _MAX_DUPLICATE_FRACTION * row_count)
    return np.where(is_duplicate, ids, row_count + np.arange(row_count)) if is_duplicate.any() else None


def _has_low_cardinality(columns: Sequence[np.ndarray]) -> bool:
    """Return whether each row would repeat by chance, as in a table of sex, class and survival."""
    expected_copies = float(len(columns[0]))
    for column in columns:
        frequencies = pd.Series(column).value_counts(normalize=True, dropna=False)
        expected_copies *= (frequencies**2).sum()  # the probability that two rows agree in this column
        if expected_copies < 1:
            return False
    return True
