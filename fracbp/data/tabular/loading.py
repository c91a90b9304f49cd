"""Parses a table into a data set, with the categories of each seed's training set."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import union_categoricals

from fracbp.config.data import ARFF, PREPARATION, DataSpec, InMemorySpec, Split, TableSpec, get_format_suffix
from fracbp.data.dataset import CHECK, Dataset, SpecCache, hash_values
from fracbp.data.splits import split_dataset
from fracbp.data.tabular.cells import Table, join_names, normalize_name, quote_cell
from fracbp.data.tabular.column_types import read_targets
from fracbp.data.tabular.columns import Column, EncodedColumns, Values, infer_column
from fracbp.data.tabular.diagnostics import (
    check_values,
    describe_century,
    describe_columns,
    describe_rows,
    mark_duplicates,
    mark_target_outliers,
)
from fracbp.data.tabular.reading import UNNAMED, read_table
from fracbp.errors import require

MIN_ROWS = 10


@dataclass(frozen=True, eq=False)
class ParsedTable:
    source: str
    file_format: dict[str, Any]  # saved with a model, to read new files
    skeleton: Dataset  # without inputs, which splitting does not need
    columns: list[Column]
    values: list[Values]
    excluded: list[str]  # the names of unused columns, each with its reason
    keep: list[str]  # the columns that stay inputs even if they are row counters
    checks: list[str]
    fitted: dict[tuple[float | None, int], tuple[Column, ...]] = field(default_factory=dict)  # by test, seed

    def compute_digest(self) -> str:
        parts: list[object] = [self.skeleton.get_digest(), self.columns, self.keep]
        for values in self.values:
            parts += [values] if isinstance(values, np.ndarray) else [values.codes, list(values.categories)]
        return hash_values(parts)


def parse_frame(table: Table, skeleton: Dataset, spec: InMemorySpec, preparation: int) -> ParsedTable:
    """Parse a `table` that holds only inputs. `skeleton` holds the targets."""
    columns, excluded = _select_input_columns(table, spec, preparation, [])
    return _parse_columns([table], spec, preparation, skeleton, columns, excluded)


def parse_files(spec: TableSpec) -> ParsedTable:
    verbatim = [*spec.target, *spec.categorical, *filter(None, [spec.group])]
    expected_names = [*verbatim, *spec.drop, *spec.keep, *filter(None, [spec.time])]
    first = read_table(spec.files[0], spec.get_dialect(), expected_names, verbatim)
    preparation = spec.preparation or PREPARATION
    require(
        get_format_suffix(spec.files[0]) not in ARFF or preparation >= 3,
        f"dataset.preparation={preparation} misreads ARFF files like {first.source}: use a new directory",
    )
    require(
        first.dialect.header or preparation > 1,
        f"{first.source} has no header, so fracbp 0.1.0 lost some of its rows: retrain in a new directory",
    )
    target_names = [first.resolve_column(name, "dataset.target names") for name in spec.target]
    columns, excluded = _select_input_columns(first, spec, preparation, target_names)
    tables = [first]
    if spec.test_path:
        verbatim += [*target_names, *(column.name for column in columns if column.kind == "text")]
        tables.append(_read_test_file(spec, first, verbatim))
    spec.compute_checked_digest()

    categorical = [first.resolve_column(name, "dataset.categorical names") for name in spec.categorical]
    exact = len(target_names) == 1 and target_names[0] in categorical
    task = "classification" if exact and spec.task == "auto" and preparation > 1 else spec.task
    targets = read_targets(tables, target_names, task, exact, preparation)
    present = np.split(targets.present, [len(first.frame)])
    row_count = int(present[0].sum())
    require(
        row_count >= MIN_ROWS,
        f"{first.source} has {row_count} rows with a target: it needs {MIN_ROWS} or more",
    )
    require(present[1].any() or not spec.test_path, f"{spec.test_path} has no row with a target: fill it in")
    notes = describe_rows(tables, target_names, targets)
    if not targets.present.all():
        tables = [replace(t, frame=t.frame[kept]) for t, kept in zip(tables, present, strict=False)]
    skeleton = Dataset(
        np.empty((targets.present.sum(), 0)),
        targets.values[targets.present],
        [],
        target_names,
        targets.classes,
        test_rows=int(present[1].sum()),
        notes=notes,
    )
    return _parse_columns(tables, spec, preparation, skeleton, columns, excluded)


def _read_test_file(spec: TableSpec, first: Table, verbatim: list[str]) -> Table:
    dialect = replace(spec.get_dialect(), header=first.dialect.header, usual=first.dialect)
    table = read_table(spec.files[1], dialect, list(first.frame.columns), verbatim)
    width = first.frame.shape[1]
    require(
        first.dialect.header or table.frame.shape[1] == width,
        f"{table.source} has no header, so it needs the {width} columns of {first.source}, in their order",
    )
    return table


def _parse_columns(
    tables: Sequence[Table],
    spec: TableSpec | InMemorySpec,
    preparation: int,
    skeleton: Dataset,
    columns: list[Column],
    excluded: list[str],
) -> ParsedTable:
    first = tables[0]
    keep = [first.resolve_column(name, "dataset.keep names") for name in spec.keep]
    values = [_concatenate_values([column.read_values(table) for table in tables]) for column in columns]
    pairs = list(zip(columns, values, strict=True))
    checks = [describe_century(column.name, cells) for column, cells in pairs if column.first_year]
    if spec.group is not None:
        name = first.resolve_column(spec.group, "dataset.group names")
        skeleton = replace(skeleton, groups=_read_groups(tables, name))
    if spec.time is not None:
        name = first.resolve_column(spec.time, "dataset.time names")
        skeleton = replace(skeleton, times=_read_times(tables, infer_column(first, name, preparation)))

    if preparation > 1:
        # Duplicate rows may have different ids, so compare only the inputs.
        used = [(column, data) for column, data in pairs if column.fit(data, column.name in keep).input_names]
        arrays = [cells if isinstance(cells, np.ndarray) else cells.codes for _, cells in used]
        skeleton = replace(mark_duplicates(skeleton, arrays), robust=True)
        skeleton = mark_target_outliers(skeleton, preparation)
        numbers = [(column.name, cells) for column, cells in used if column.kind == "number"]
        checks += check_values(skeleton, numbers, partial(_locate_row, tables), isinstance(spec, TableSpec))
    else:
        checks.append(
            f"{CHECK}the table has dataset.preparation=1; a new directory gets the latest preprocessing"
        )
    return ParsedTable(first.source, _get_format(first), skeleton, columns, values, excluded, keep, checks)


def _locate_row(tables: Sequence[Table], row: int) -> str:
    training_count = len(tables[0].frame)
    if row < training_count:
        return f"row {tables[0].frame.index[row]}"
    return f"row {tables[1].frame.index[row - training_count]} of the test file"


def _get_format(table: Table) -> dict[str, Any]:
    dialect = {name: getattr(table.dialect, name) for name in ("encoding", "separator", "decimal", "sheet")}
    file_format: dict[str, Any] = {"missing": list(table.dialect.missing), "dialect": dialect}
    if table.dialect.header is False:
        file_format["width"] = table.frame.shape[1]  # recorded only for a file without a header
    return file_format


def _select_input_columns(
    table: Table, spec: TableSpec | InMemorySpec, preparation: int, targets: Sequence[str]
) -> tuple[list[Column], list[str]]:
    """Return the input columns, sorted by name so that file order is irrelevant, and the excluded ones."""
    categorical = [table.resolve_column(name, "dataset.categorical names") for name in spec.categorical]
    nameless = [name for name in table.frame.columns if name.startswith((UNNAMED, "Unnamed: "))]
    kept = [table.resolve_column(name, "dataset.keep names") for name in spec.keep]
    reasons = {name: "it has no name" for name in nameless if name not in (*targets, *kept)}
    for setting, names in (("group", [spec.group]), ("time", [spec.time]), ("drop", spec.drop)):
        for name in filter(None, names):
            resolved = table.resolve_column(name, f"dataset.{setting} names")
            require(
                resolved not in targets,
                f"dataset.{setting} names the target {quote_cell(resolved)}: remove it",
            )
            reasons[resolved] = f"dataset.{setting}"
    inputs = [name for name in table.frame.columns if name not in (*reasons, *targets)]
    columns = [
        infer_column(table, table.find_column(name, "is a feature"), preparation, name in categorical)
        for name in inputs
    ]
    for name, reason in reasons.items():
        is_time = reason == "dataset.time" and preparation > 1
        if is_time and (column := infer_column(table, name, preparation)).kind == "date":
            columns.append(replace(column, trend=False))
            reasons[name] = "dataset.time; only its hour, weekday and season are features"
    require(columns, f"{table.source} has no feature column left: check dataset.drop and dataset.separator")
    if table.dialect.header is not False:
        columns.sort(key=lambda column: normalize_name(column.name))
    return columns, [f"{join_names([name])} ({reason})" for name, reason in reasons.items()]


def _read_groups(tables: Sequence[Table], group_name: str) -> np.ndarray:
    parts: list[pd.Categorical] = []
    for table in tables:
        labels = table.parse_labels(name := table.find_column(group_name, "dataset.group names"))
        if labels.isna().any():
            table.reject_cell(name, labels.isna(), "is a missing group: give every row its group")
        if parts and (shared := labels.isin(parts[0].categories)).any():
            table.reject_cell(name, shared, "is also a group of the training file: keep its rows in one file")
        parts.append(labels)
    return pd.Categorical(_concatenate_values(parts)).codes


def _read_times(tables: Sequence[Table], column: Column) -> np.ndarray:
    column = replace(column, kind="date") if column.kind == "text" else column
    parts: list[np.ndarray] = []
    for table in tables:
        name = table.find_column(column.name, "dataset.time names")
        times: np.ndarray = column.read_values(table)
        if np.isnan(times).any():
            table.reject_cell(name, np.isnan(times), "is a missing time: give every row its time")
        if parts and (early := times < parts[0].max()).any():
            table.reject_cell(
                name, early, "lies before the training file's end: move the row, or unset dataset.time"
            )
        parts.append(times)
    return np.concatenate(parts)


def _concatenate_values(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else union_categoricals(parts)


@dataclass(frozen=True, kw_only=True)
class DataFrameSpec(InMemorySpec):
    """A spec that holds the parsed columns of a DataFrame."""

    parsed: ParsedTable = field(repr=False, compare=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "digest", self.parsed.compute_digest())


@dataclass(frozen=True, kw_only=True)
class FittedTable(DataSpec):
    """A table whose `columns`, fitted on one seed's training set, differ from those of seed 0."""

    table: TableSpec | DataFrameSpec
    columns: tuple[Column, ...]


AnyTable = TableSpec | DataFrameSpec | FittedTable

_parse_files_cached = SpecCache(parse_files, keep_latest=True)


def load_table(spec: AnyTable) -> Dataset:
    table = spec.table if isinstance(spec, FittedTable) else spec
    fitted = spec.columns if isinstance(spec, FittedTable) else _fit_columns(spec, 0)
    parsed = _get_parsed_table(table)
    used = [index for index, column in enumerate(fitted) if column.input_names]
    require(
        used, f"{parsed.source} has no usable feature: it needs a column of numbers, dates or repeated labels"
    )
    columns = [fitted[index] for index in used]
    inputs = EncodedColumns(parsed.source, columns, [parsed.values[index] for index in used])
    return replace(
        parsed.skeleton,
        inputs=inputs,
        input_shape=inputs.shape[1:],
        input_names=[name for column in columns for name in column.input_names],
        encoding={"columns": [column.to_record() for column in columns], **parsed.file_format},
        notes=[
            *parsed.skeleton.notes,
            *describe_columns(fitted, parsed.values, parsed.excluded),
            *parsed.checks,
        ],
    )


def fit_table_to_seed(spec: AnyTable, seed: int) -> DataSpec:
    spec = spec.table if isinstance(spec, FittedTable) else spec
    if (columns := _fit_columns(spec, seed)) == _fit_columns(spec, 0):
        return spec
    return FittedTable(spec.name, spec.test, spec.validation, table=spec, columns=columns)


def _get_parsed_table(spec: TableSpec | DataFrameSpec) -> ParsedTable:
    return spec.parsed if isinstance(spec, DataFrameSpec) else _parse_files_cached(spec)


def _fit_columns(spec: TableSpec | DataFrameSpec, seed: int) -> tuple[Column, ...]:
    parsed, key = _get_parsed_table(spec), (spec.test, seed)
    if key not in parsed.fitted:
        rows = split_dataset(parsed.skeleton, spec, Split(seed)).train
        pairs = list(zip(parsed.columns, parsed.values, strict=True))
        fitted = [column.fit(values[rows], column.name in parsed.keep) for column, values in pairs]
        if not any(column.input_names for column in fitted):  # row counters are the only inputs, so keep them
            fitted = [column.fit(values[rows], keep=True) for column, values in pairs]
        parsed.fitted[key] = tuple(fitted)
    return parsed.fitted[key]
