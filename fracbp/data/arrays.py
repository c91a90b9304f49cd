"""Reads arrays, DataFrames and the items of a torch data set."""

__lazy_modules__ = ["PIL.Image"]

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL.Image import Image

from fracbp.config.data import Dialect, InMemorySpec, check_size, get_default_preparation
from fracbp.config.revisions import DATA_AS_GIVEN
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.data.tabular.cells import MAX_MAGNITUDE, Table, pluralize
from fracbp.data.tabular.column_types import read_targets
from fracbp.data.tabular.diagnostics import (
    check_values,
    describe_targets,
    mark_duplicates,
    mark_target_outliers,
)
from fracbp.data.tabular.loading import MIN_ROWS, DataFrameSpec, parse_frame
from fracbp.errors import UserError, attribute_to_user_code, require

NUMBER_KINDS = "biuf"  # values of `np.dtype.kind`
TRAINING_SOURCE, TEST_SOURCE = "the data set", "the test set"  # as error messages name them


def create_array_spec(X: Any, y: Any, settings: InMemorySpec, revision: int) -> InMemorySpec:
    """Create a spec from `(X, y)`. `X` is copied, so later changes to it cannot invalidate the digest."""
    inputs, targets = _convert_inputs(X), create_target_frame(y)
    row_count = len(inputs)
    require(
        row_count == len(targets),
        f"X has {row_count:,} rows and y has {len(targets):,}: give each row a target",
    )
    skeleton = create_skeleton({"y": targets}, settings.task, revision)
    shape = " × ".join(map(str, inputs.shape[1:]))
    notes = [f"X: {pluralize(row_count, 'row')} of {shape} values", *skeleton.notes]
    return create_table_spec(inputs, replace(skeleton, notes=notes), settings, revision)


def create_table_spec(
    inputs: np.ndarray | pd.DataFrame,
    skeleton: Dataset,
    settings: InMemorySpec,
    revision: int,
    names: Sequence[str] = (),
) -> InMemorySpec:
    """Create a spec from `skeleton` and `inputs`: a DataFrame, or an array with optional column `names`."""
    preparation = get_default_preparation(revision)
    if isinstance(inputs, pd.DataFrame):
        parsed = parse_frame(create_table(inputs, "X"), skeleton, settings, preparation)
        return DataFrameSpec(**vars(settings), parsed=parsed)
    settings.reject_column_settings()
    flattened = inputs.reshape(len(inputs), -1)
    check_size("X", *flattened.shape)
    names = names or create_names("x", flattened.shape[1])
    if inputs.ndim == 2:  # a table, and not images or sequences
        skeleton = mark_target_outliers(mark_duplicates(skeleton, list(flattened.T)), preparation)
        columns = list(zip(names, flattened.T, strict=True))
        checks = check_values(skeleton, columns, "row {}".format, is_file=False)
        skeleton = replace(skeleton, robust=True, notes=[*skeleton.notes, *checks])
    dataset = replace(skeleton, inputs=flattened, input_names=names, input_shape=inputs.shape[1:])
    return LoadedDataSpec(**vars(settings), dataset=dataset)


def create_skeleton(
    target_frames: dict[str, pd.DataFrame], task: str, revision: int, reason: str | None = None
) -> Dataset:
    """Create a `Dataset` without inputs from the targets of the training set and of the test set, if any."""
    tables = [create_table(frame, source) for source, frame in target_frames.items()]
    first, names = tables[0], list(tables[0].frame.columns)
    row_count = len(first.frame)
    require(
        row_count >= MIN_ROWS,
        f"{first.source} has {pluralize(row_count, 'row')}: it needs {MIN_ROWS} or more",
    )
    require(
        task != "classification" or len(names) == 1,
        "dataset.task=classification takes one target: give each row its class, not a one-hot vector",
    )
    is_text = revision >= DATA_AS_GIVEN and len(names) == 1 and _contains_text(first.frame.iloc[:, 0])
    if is_text and task == "auto":
        task, reason = "classification", "the target is text"
    targets = read_targets(tables, names, task, True, get_default_preparation(revision), is_text)
    if reason:
        targets = targets._replace(task=f"{task} ({reason})")
    for table, present in zip(tables, np.split(targets.present, [row_count]), strict=False):
        if not present.all():
            row = table.frame.index[present.argmin()]
            raise UserError(f"{table.source}, row {row}: the target is missing: fill it in, or drop the row")
    total_count = len(targets.values)
    return Dataset(
        np.empty((total_count, 0)),
        targets.values.copy(),
        [],
        names,
        targets.classes,
        test_rows=total_count - row_count,
        notes=describe_targets(names, targets),
    )


def _contains_text(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column.dropna().to_numpy(), skipna=True) == "string"


def create_table(frame: pd.DataFrame, source: str) -> Table:
    return Table(frame.set_axis(list(map(str, frame.columns)), axis=1), source, Dialect(decimal="point"))


def create_names(prefix: str, count: int) -> list[str]:
    return [f"{prefix}{index}" for index in range(count)]


def convert_to_array(values: Any, description: str) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.to_dense()
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError:
        raise UserError(f"{description} is ragged: pad or cut its parts to one shape") from None


def create_target_frame(y: Any, description: str = "y") -> pd.DataFrame:
    if isinstance(y, pd.Series):
        return y.to_frame("y" if y.name is None else y.name)
    values = y if isinstance(y, pd.DataFrame) else convert_to_array(y, description)
    require(
        values.ndim in (1, 2) and 0 not in values.shape[1:],
        f"{description} has the shape {values.shape}: give a value for each row, or a vector of numbers",
    )
    if isinstance(values, pd.DataFrame):
        return values
    is_multi_target = values.ndim == 2 and values.shape[1] > 1
    return pd.DataFrame(values, columns=create_names("y", values.shape[1]) if is_multi_target else ["y"])


def _convert_inputs(X: Any) -> np.ndarray | pd.DataFrame:
    if isinstance(X, pd.Series):
        X = X.to_frame("x0" if X.name is None else X.name)
    if isinstance(X, pd.DataFrame):
        check_size("X", *X.shape)
        return X.copy()
    values = convert_to_array(X, "X")
    require(values.ndim, f"X is of type {type(X).__name__}: give a dense array, a tensor or a DataFrame")
    require(values.size, f"X has the shape {values.shape}: it needs at least one sample and one feature")
    check_size("X", len(values), values.size // len(values))
    if values.ndim == 1:
        values = values[:, None]
    if values.dtype.kind not in NUMBER_KINDS:
        require(values.ndim == 2, f"X holds {values.dtype}: only a table of rows and columns may hold text")
        cells = X if isinstance(X, list | tuple) else values  # NumPy would convert the numbers to text
        frame = pd.DataFrame(cells, columns=create_names("x", values.shape[1]), copy=True)
        return frame.infer_objects()
    numbers = values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64)
    is_too_large = np.abs(numbers) > np.float64(MAX_MAGNITUDE)
    if is_too_large.any():
        row = is_too_large.reshape(len(numbers), -1).any(1).argmax()
        raise UserError(f"X, row {row}: a value is infinite or too large: correct it, or make it NaN")
    return numbers


class ItemFormat(NamedTuple):
    """The shape and dtype that the inputs of all items must have."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_image: bool  # an 8-bit PIL image

    def __str__(self) -> str:
        return f"{'a PIL image' if self.is_image else self.dtype} of shape {self.shape}"


def read_item(dataset: Any, index: int, source: str) -> tuple[np.ndarray, Any, ItemFormat]:
    """Return the item's input, its label as plain Python values, and the input's format."""
    location = f"{source}, item {index}"
    with attribute_to_user_code(f"{location},"):
        item = dataset[index]
    require(
        isinstance(item, tuple | list) and len(item) == 2,
        f"{location}: __getitem__ must return an (input, label) pair",
    )
    raw_input, label = item
    is_image = isinstance(raw_input, Image)
    values = _convert_image(raw_input) if is_image else convert_to_array(raw_input, f"{location},")
    require(
        values.dtype.kind in NUMBER_KINDS and values.size,
        f"{location}: its input holds no numbers: give a tensor, an array or a PIL image",
    )
    require(
        values.dtype.kind != "f" or np.isfinite(values).all(),
        f"{location}: its input holds NaN or infinity: fill those values in",
    )
    values = np.atleast_1d(values)
    item_format = ItemFormat(values.shape, values.dtype, is_image and values.dtype == np.uint8)
    return values, convert_to_array(label, f"the label of {location},").tolist(), item_format


def iterate_items(
    dataset: Any, indices: Sequence[int], expected_format: ItemFormat, source: str = TRAINING_SOURCE
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield each item's flattened input, which may be a view of the Dataset's memory, and its label."""
    for index in indices:
        values, label, item_format = read_item(dataset, index, source)
        if item_format != expected_format:
            raise UserError(
                f"{source}, item {index}: its input is {item_format}, but the first item's "
                f"is {expected_format}: resize, pad or convert all items to one format"
            )
        yield values.reshape(-1), label


def _convert_image(image: Image) -> np.ndarray:
    """Return the pixels as [channels, height, width]."""
    if image.mode in ("1", "P"):  # bits, or indices into a palette
        image = image.convert("L" if image.mode == "1" else "RGB")
    pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
