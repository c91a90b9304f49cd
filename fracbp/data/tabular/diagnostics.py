"""Notes on how a table was interpreted and on suspected data problems, shown before training."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fracbp.data.dataset import CHECK, Dataset
from fracbp.data.scaling import (
    compute_fences,
    find_isolated_outliers,
    find_outliers,
    find_sentinel,
    sample_rows,
)
from fracbp.data.splits import find_duplicates
from fracbp.data.tabular.cells import Table, join_items, join_names, pluralize
from fracbp.data.tabular.column_types import Targets, describe_spellings, get_year, is_row_counter
from fracbp.data.tabular.columns import Column, Values

_EXCLUSION_REASONS = {
    "labels": "mostly unique labels",
    "empty": "no values",
    "index": "it numbers the rows; dataset.keep makes it a feature",
}
_HEADINGS = {"number": "Numeric", "date": "Dates", "clock": "Times of day", "text": "Categorical"}
_MAX_LISTED_COLUMNS = 8
_COLUMN_BLOCK_SIZE = 16

NamedColumns = Sequence[tuple[str, np.ndarray]]


def describe_rows(tables: Sequence[Table], names: Sequence[str], targets: Targets) -> list[str]:
    lines = []
    for role, table in zip(("Table", "Test table"), tables, strict=False):
        rows, columns = table.frame.shape
        header = ", with no header" * (table.dialect.header is False)
        commas = ", with decimal commas" * (table.dialect.decimal == "comma")
        size = f"{pluralize(rows, 'row')}, {pluralize(columns, 'column')}"
        lines.append(f"{role}: {table.source}, {size}{header}{commas}")
        lines += table.remarks
    return lines + describe_targets(names, targets)


def describe_targets(names: Sequence[str], targets: Targets) -> list[str]:
    lines = [f"Task: {targets.task}"]
    values = targets.values[targets.present]
    if targets.classes is None:
        ranges = zip(names, values.min(0), values.max(0), strict=True)
        items = [f"{join_names([name])} ({low:g} to {high:g})" for name, low, high in ranges]
        lines.append(f"Target: {join_items(items)}")
    else:
        sizes = zip(targets.classes, np.bincount(values), strict=False)
        classes = join_items([f"{join_names([label])} ({size:,})" for label, size in sizes])
        lines.append(f"Target: {join_names(names)}, with the classes {classes}")
    if dropped := int((~targets.present).sum()):
        lines.append(f"Dropped: {pluralize(dropped, 'row')} with no target")
    return [*lines, *targets.remarks]


def describe_columns(columns: Sequence[Column], values: Sequence[Values], unused: Sequence[str]) -> list[str]:
    headings = (*_HEADINGS.values(), "Imputed", "Missing-value indicators")
    topics: dict[str, list[str]] = {heading: [] for heading in headings}
    topics["Excluded"] = [*unused]
    remarks = []
    for column, cells in zip(columns, values, strict=True):
        name = join_names([column.name])
        if column.kind in _EXCLUSION_REASONS:
            topics["Excluded"].append(f"{name} ({_EXCLUSION_REASONS[column.kind]})")
        if not column.input_names:
            continue
        topics[_HEADINGS[column.kind]].append(name + _format_column_details(column))
        if missing := int(pd.isna(cells).sum()):
            heading = "Missing-value indicators" if column.blank else "Imputed"
            topics[heading].append(f"{name} ({pluralize(missing, 'cell')})")
        if column.kind == "number" and is_row_counter(cells):
            remarks.append(f"{CHECK}{name} counts the rows; if it is only an index, name it in dataset.drop")
        if column.kind == "text" and not column.exact:
            matches = column.match_categories(pd.Categorical(cells).categories.tolist())
            canonical = {label: column.categories[index] for label, index in matches.items()}
            merged = {label: category for label, category in canonical.items() if label != category}
            remarks += describe_spellings(column.name, merged, list(column.categories))
    return [*(f"{topic}: {join_items(items)}" for topic, items in topics.items() if items), *remarks]


def describe_century(name: str, days: np.ndarray) -> str:
    first, last = get_year(np.nanmin(days)), get_year(np.nanmax(days))
    return (
        f"{CHECK}{join_names([name])} has two-digit years, which were read as {first} to {last}; "
        "if that is wrong, write them with four digits"
    )


def _format_column_details(column: Column) -> str:
    if column.kind == "text":
        rare = ", and rare ones as one" * column.has_rare
        return f" ({join_names(column.categories, 5)}{rare})"
    if column.kind == "date" and column.cycles:
        return f" ({', '.join(['day'] * column.trend + list(column.cycles))})"
    return ""


def mark_duplicates(skeleton: Dataset, inputs: Sequence[np.ndarray]) -> Dataset:
    """Return `skeleton` with `copies` set, unless its groups or times determine the splits."""
    targets = skeleton.targets.reshape(len(skeleton.targets), -1).T
    copies = find_duplicates([*inputs, *targets])
    if copies is None or skeleton.groups is not None or skeleton.times is not None:
        return skeleton
    training, test = np.split(copies, [len(copies) - skeleton.test_rows])
    notes = list(skeleton.notes)
    if duplicate_count := len(training) - len(np.unique(training)):
        rows = pluralize(duplicate_count, "row")
        notes.append(f"Duplicates: {rows}, each kept in the same set as its original in every split")
    if leak_count := int(np.isin(test, training).sum()):
        notes.append(
            f"{CHECK}the test file repeats {pluralize(leak_count, 'training row')}, which inflates the "
            "score: keep each row in one file"
        )
    return replace(skeleton, copies=copies, notes=notes)


def mark_target_outliers(skeleton: Dataset, preparation: int) -> Dataset:
    """Return `skeleton` with `outliers` set, if a few targets would dominate the squared error."""
    if skeleton.classes is not None or preparation < 3:
        return skeleton
    targets = skeleton.targets[: len(skeleton.targets) - skeleton.test_rows]
    rows = np.unique(np.concatenate(list(map(find_isolated_outliers, targets.T))))
    return replace(skeleton, outliers=rows) if len(rows) else skeleton


def check_values(
    skeleton: Dataset, inputs: NamedColumns, locate_row: Callable[[int], str], is_file: bool
) -> list[str]:
    """Return warnings about missing-value sentinels and outliers. `locate_row` formats a row index."""
    is_regression = skeleton.classes is None
    targets = list(zip(skeleton.target_names, skeleton.targets.T, strict=True)) if is_regression else []
    sentinels: dict[float, list[str]] = {}
    target_outliers: list[str] = []
    input_outliers: list[str] = []
    for columns, outliers in ((targets, target_outliers), (inputs, input_outliers)):
        for name, column, low, high in _iterate_with_fences(columns):
            rows = find_outliers(column, low, high)
            if (sentinel := find_sentinel(column)) is not None:
                sentinels.setdefault(sentinel, []).append(name)
                rows = rows[column[rows] != sentinel]
            if len(rows):
                worst = rows[np.abs(column[rows]).argmax()]
                more = f", and {len(rows) - 1:,} more" * (len(rows) > 1)
                outliers.append(f"{join_names([name])} ({column[worst]:g} in {locate_row(worst)}{more})")

    lines = []
    for sentinel, names in list(sentinels.items())[:_MAX_LISTED_COLUMNS]:
        remedy = f"add it to dataset.missing, as in [NA,{sentinel:.0f}]" if is_file else "make it NaN"
        lines.append(
            f"{CHECK}{sentinel:.0f} recurs, apart from the other values, in {join_names(names)}; "
            f"if it marks a missing value, {remedy}"
        )
    if target_outliers:
        lines.append(
            f"{CHECK}the target has outliers, which can dominate the loss and the scores: "
            f"{join_items(target_outliers, _MAX_LISTED_COLUMNS)}; correct or delete any that are mistakes"
        )
    if skeleton.outliers is not None:
        locations = join_items(list(map(locate_row, skeleton.outliers.tolist())), _MAX_LISTED_COLUMNS)
        lines.append(
            f"{CHECK}the training and validation sets exclude {locations}, for an extreme target; "
            "a test set still scores such a row"
        )
    if input_outliers:
        lines.append(
            f"{CHECK}features have outliers, which are clipped or imputed: "
            f"{join_items(input_outliers, _MAX_LISTED_COLUMNS)}; correct any that are mistakes"
        )
    return lines


def _iterate_with_fences(columns: NamedColumns) -> Iterator[tuple[str, np.ndarray, float, float]]:
    for start in range(0, len(columns), _COLUMN_BLOCK_SIZE):
        names, strided = zip(*columns[start : start + _COLUMN_BLOCK_SIZE], strict=True)
        contiguous = [np.ascontiguousarray(column) for column in strided]  # each is read several times
        sample = np.stack(list(map(sample_rows, contiguous))).T
        yield from zip(names, contiguous, *compute_fences(sample), strict=True)


def get_warnings(dataset: Dataset) -> list[str]:
    """Return the notes to raise as warnings where no summary is printed."""
    return [note for note in dataset.notes if note.startswith((CHECK, "Excluded: ", "Merged: "))]
