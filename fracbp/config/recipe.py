"""Chooses among the defaults of `fracbp.config.defaults` by a data set's kind and size."""

from typing import Any

from fracbp.config.data import DEFAULT_VALIDATION, DataSpec, Split, TableSpec
from fracbp.config.defaults import (
    avoid_batch_of_one,
    get_generic_defaults,
    get_table_defaults,
    get_tensor_defaults,
)


def compute_data_recipe(dataset: DataSpec, model: str) -> dict[str, Any]:
    """Return the default settings for `model.name=model` on `dataset`, by their dotted keys."""
    from fracbp.data.adapters import is_table
    from fracbp.data.loading import load_dataset
    from fracbp.data.prepared import count_numeric_columns, get_split_indices

    row_count = len(get_split_indices(dataset, Split()).train)
    if not is_table(dataset):
        return get_tensor_defaults(row_count)
    has_columns = len(load_dataset(dataset).input_shape) == 1
    began_in_format_1 = isinstance(dataset, TableSpec) and dataset.preparation == 1
    if model == "mlp" and has_columns and not began_in_format_1:
        return get_table_defaults(row_count, count_numeric_columns(dataset))
    return get_generic_defaults(row_count)


def fit_batch_size(dataset: DataSpec, batch_size: int) -> dict[str, Any]:
    """Return the settings under which the default `batch_size` leaves no split a last batch of one."""
    from fracbp.data.loading import load_dataset
    from fracbp.data.prepared import get_split_indices

    contents = load_dataset(dataset)
    if any(
        each is not None for each in (contents.groups, contents.copies, contents.times, contents.outliers)
    ):
        return {"train.adjust_batch_size": True}  # the row count varies with the seed or the fold
    row_counts = [len(get_split_indices(dataset, Split()).train)]
    if row_counts[0] > batch_size:
        validation = DEFAULT_VALIDATION if dataset.validation is None else dataset.validation
        row_counts.append(len(get_split_indices(dataset, Split(validation=validation)).train))
    return {"train.batch_size": avoid_batch_of_one(batch_size, row_counts)}
