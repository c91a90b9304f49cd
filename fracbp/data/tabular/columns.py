"""Encodes a table's columns as features, for training and for prediction."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from fracbp.config.data import MISSING_MARKS, Dialect, check_size
from fracbp.data.dataset import CHECK, LazyInputs
from fracbp.data.tabular import column_types
from fracbp.data.tabular.cells import Table, fold_label, join_names, pluralize
from fracbp.data.tabular.column_types import count_labels, find_variant_spellings, get_spelling_key, is_index
from fracbp.data.tabular.reading import read_table
from fracbp.errors import require
from fracbp.file_io import escape_formula

MAX_CATEGORIES = 100  # per column: rarer categories are encoded as all zeros
MIN_BLANK_FRACTION = 0.01  # of the training set: this many blanks, and at least two, get an indicator
OUTLIER_DISTANCE = 10  # standard deviations from the training mean, for a model without bounds
_BLOCK_ROWS = 16_384
_ZEROS, _MEAN = -1, -2  # special indices: all of the column's inputs are 0, or NaN
# The stored names of the fields of `Column`, in their order.
_STORED_NAMES = "name kind dates categories has_rare exact preparation blank cycles trend first_year"

type Values = np.ndarray | pd.Categorical


@dataclass(frozen=True)
class Column:
    """The encoding of an input column. A saved model stores it as a dict; the defaults are format 1's."""

    name: str
    kind: str = "number"  # or `date`, `clock` or `text`; `labels`, `index` and `empty` give no input
    dates: str | None = None  # the order of day and month in training
    categories: tuple[str, ...] = ()
    has_rare: bool = False  # the training set had more categories than `categories`
    exact: bool = False  # variant spellings are not merged
    preparation: int = 1
    blank: bool = False  # the last input is a missing-value indicator
    cycles: tuple[str, ...] = ()  # keys of `CYCLES`
    trend: bool = True  # the value is an input; False for `dataset.time`, which gives only cycles
    first_year: int | None = None  # of the century in which two-digit years lie

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        pairs = zip(_STORED_NAMES.split(), fields(cls), strict=True)
        return cls(*(record.get(key, field.default) for key, field in pairs))

    def to_record(self) -> dict[str, Any]:
        return dict(zip(_STORED_NAMES.split(), vars(self).values(), strict=True))

    def __repr__(self) -> str:
        """A table's digest covers this text, so it must not follow a rename of the class or of a field."""
        return f"Column({', '.join(f'{key}={value!r}' for key, value in self.to_record().items())})"

    @property
    def input_names(self) -> list[str]:
        names = [f"{self.name}={category}" for category in self.categories]
        if self.kind in ("number", "date", "clock") and self.trend:
            names.append(self.name)
        names += [f"{self.name} ({cycle} {part})" for cycle in self.cycles for part in ("sin", "cos")]
        return names + [f"{self.name} (blank)"] * self.blank

    def read_values(self, table: Table) -> Values:
        name = table.find_column(self.name, "is a feature of the model")
        if self.kind == "number":
            return table.parse_numbers(name)
        if self.kind == "clock":
            return column_types.parse_times_of_day(table, name)
        if self.kind == "date":
            first_year = self.first_year
            if first_year is None and self.preparation > 1:
                first_year = column_types.infer_first_year(table, name)
            return column_types.parse_days(table, name, self.dates, first_year)
        return table.parse_labels(name, self.exact or self.preparation > 1)

    def fit(self, training: Values, keep: bool = False) -> "Column":
        """Return the column fitted on the `training` values. With `keep`, a row counter stays an input."""
        blank_count = int(pd.isna(training).sum())
        if blank_count == len(training):
            return replace(self, kind="empty")
        column = self._fit_categories(training) if self.kind == "text" else self
        if self.preparation == 1 or column.kind == "labels":
            return column
        if self.kind == "number" and not keep and is_index(self.name, training):
            return replace(self, kind="index")
        if self.kind == "clock":
            column = replace(self, cycles=("hour",))
        if self.kind == "date":
            decade = column_types.get_year(np.nanmax(training)) // 10 * 10  # stable across most seeds
            first_year = self.first_year or decade - 70
            cycles = column_types.detect_cycles(training, self.preparation)
            column = replace(self, cycles=cycles, first_year=first_year)
        return replace(column, blank=blank_count >= max(2, MIN_BLANK_FRACTION * len(training)))

    def _fit_categories(self, training: pd.Categorical) -> "Column":
        counts = count_labels(training)
        if not self.exact and self.preparation > 1:
            for variant, canonical in find_variant_spellings(counts).items():
                counts[canonical] += counts.pop(variant)
        if 2 * len(counts) > sum(counts.values()):
            return replace(self, kind="labels")
        repeated = [label for label, count in counts.items() if count > 1]
        common = sorted(repeated, key=lambda label: (-counts[label], self._get_key(label)))[:MAX_CATEGORIES]
        categories = tuple(sorted(common, key=self._get_key))  # stable: the commonest spelling is first
        return replace(self, categories=categories, has_rare=len(common) < len(counts))

    def _get_key(self, label: str) -> tuple[str, ...]:
        if self.exact:
            return (label,)
        return get_spelling_key(label) if self.preparation > 1 else (fold_label(label),)

    def match_categories(self, labels: Sequence[str]) -> dict[str, int]:
        """Map each of `labels` that has a category to its index, by exact match or else by spelling key."""
        exact = {category: index for index, category in enumerate(self.categories)}
        by_key = {self._get_key(category): exact[category] for category in reversed(self.categories)}
        indices = {label: exact.get(label, by_key.get(self._get_key(label))) for label in labels}
        return {label: index for label, index in indices.items() if index is not None}

    def find_unknown(self, values: pd.Categorical) -> np.ndarray:
        """Return a mask of the `values` that match no category."""
        known = self.match_categories(values.categories.tolist())
        return values.isin([label for label in values.categories if label not in known])

    def get_input_indices(self, labels: Sequence[str]) -> np.ndarray:
        """Return the index of the one-hot input of each label, followed by that of a blank cell."""
        known = self.match_categories(labels)
        unknown = _ZEROS if self.has_rare else _MEAN  # all zeros occurs in training only if has_rare
        blank = len(self.categories) if self.blank else _MEAN
        return np.array([*(known.get(label, unknown) for label in labels), blank], np.int16)

    def write_numbers(self, inputs: np.ndarray, values: np.ndarray) -> None:
        """Write the encoding of `values` into `inputs`, which is [rows, this column's inputs]."""
        if self.trend:
            inputs[:, 0] = values
        for index, cycle in enumerate(self.cycles):
            first = self.trend + 2 * index
            inputs[:, first : first + 2] = column_types.encode_cycle(cycle, values)
        if self.blank:
            inputs[:, -1] = np.isnan(values)


def infer_column(table: Table, name: str, preparation: int, categorical: bool = False) -> Column:
    if categorical or isinstance(table.frame[name].dtype, pd.CategoricalDtype):
        return Column(name, "text", exact=True, preparation=preparation)
    kind = table.infer_kind(name, preparation)
    if kind == "number" and preparation >= 3 and column_types.has_basic_dates(table, name):
        kind = "date"
    if kind == "clock" and preparation == 1:
        kind = "text"
    if kind != "date":
        return Column(name, kind, preparation=preparation)
    first_year = column_types.infer_first_year(table, name) if preparation > 1 else None
    return Column(
        name,
        kind,
        column_types.detect_date_order(table, name),
        preparation=preparation,
        first_year=first_year,
    )


class EncodedColumns(LazyInputs):
    """Numeric columns unchanged, and text one-hot. `Scaling` replaces NaN by the training mean.

    Encoding is lazy: one-hot text takes up to 100 times the memory, and categories differ between seeds.
    """

    stored_name = "EncodedColumns"

    def __init__(self, source: str, columns: Sequence[Column], values: Sequence[Values]) -> None:
        self._columns = columns
        self._widths = [len(column.input_names) for column in columns]
        self.shape = (len(values[0]), sum(self._widths))
        check_size(f"{source}, once its text is encoded,", *self.shape)
        self._cells = [cells if isinstance(cells, np.ndarray) else cells.codes for cells in values]
        self._input_indices = {
            index: column.get_input_indices(cells.categories.tolist())
            for index, (column, cells) in enumerate(zip(columns, values, strict=True))
            if not isinstance(cells, np.ndarray)
        }

    def get_stored_arrays(self) -> list[np.ndarray]:
        return [*self._cells, *self._input_indices.values()]

    def __getitem__(self, rows: slice | np.ndarray) -> np.ndarray:
        selected = [cells[rows] for cells in self._cells]
        inputs = np.zeros((len(selected[0]), self.shape[1]))
        # Encode blocks of rows that stay in the CPU cache while their columns are written.
        for start in range(0, len(inputs), _BLOCK_ROWS):
            block = slice(start, start + _BLOCK_ROWS)
            self._encode_block(inputs[block], [cells[block] for cells in selected])
        return inputs

    def _encode_block(self, zeros: np.ndarray, selected: Sequence[np.ndarray]) -> None:
        offset = 0
        for index, (cells, width) in enumerate(zip(selected, self._widths, strict=True)):
            output = zeros[:, offset : offset + width]
            offset += width
            if index not in self._input_indices:
                self._columns[index].write_numbers(output, cells)
                continue
            indices = self._input_indices[index][cells]  # a missing cell's code, −1, selects the last
            known = np.flatnonzero(indices >= 0)
            output[known, indices[known]] = 1
            output[indices == _MEAN] = np.nan


class EncodedInputs(NamedTuple):
    values: np.ndarray
    checks: list[str]  # warnings about unseen categories and outliers
    notes: list[str]  # about missing cells


def restore_columns(model: dict[str, Any]) -> list[Column]:
    """Return the input columns of a saved `model`. Those of a built-in data set are all numeric."""
    saved = model["encoding"].get("columns") or [{"name": name} for name in model["input_names"]]
    return list(map(Column.from_record, saved))


def resolve_dialect(model: dict[str, Any], options: dict[str, Any], extra_missing: Sequence[str]) -> Dialect:
    """Return the dialect of a new file: the user's `options`, with the training file's as defaults."""
    saved = model["encoding"]
    training_dialect = Dialect(**saved.get("dialect", {}))
    defaults: dict[str, Any] = {"encoding": training_dialect.encoding, "header": "width" not in saved}
    settings = defaults | {name: value for name, value in options.items() if value is not None}
    missing = (*saved.get("missing", MISSING_MARKS), *extra_missing)
    return Dialect(**settings, missing=missing, usual=training_dialect, prefix="--")


def read_new_rows(
    path: Path, model: dict[str, Any], dialect: Dialect, keep: Sequence[str]
) -> tuple[Table, list[pd.Series]]:
    """Return the table at `path`, with its columns named as in training, and the columns in `keep`."""
    columns = restore_columns(model)
    texts = [column.name for column in columns if column.kind == "text"]
    width = model["encoding"].get("width")
    by_position = [str(position + 1) for position in range(width or 0)]
    without_targets = [name for name in by_position if name not in model["target_names"]]
    texts += [str(position + 1) for position, name in enumerate(without_targets) if name in texts]
    table = read_table(path, dialect, [column.name for column in columns], [*keep, *texts])
    kept = [table.frame[table.resolve_column(name, "--keep names")] for name in keep]
    if width is None:
        require(table.dialect.header, "the model finds its features by name: give the file a header")
        return table, kept
    column_count = table.frame.shape[1]
    require(
        column_count in (width, len(without_targets)),
        f"{table.source} has {pluralize(column_count, 'column')}, but the model was trained without a "
        f"header: give that file's {width} columns in their order, or all but the target",
    )
    names = by_position if column_count == width else without_targets
    return replace(table, frame=table.frame.set_axis(names, axis=1)), kept


def encode_inputs(table: Table, model: dict[str, Any]) -> EncodedInputs:
    columns = restore_columns(model)
    values = [column.read_values(table) for column in columns]
    checks, notes = [], []
    for column, cells in zip(columns, values, strict=True):
        name = join_names([column.name])
        if not column.blank and (missing := int(pd.isna(cells).sum())):
            notes.append(f"{name}: {pluralize(missing, 'missing cell')}, imputed from the training set")
        if not isinstance(cells, np.ndarray) and (unknown := column.find_unknown(cells)).any():
            labels = join_names(dict.fromkeys(cells[unknown]), 3)
            description = "unseen or rare" if column.has_rare else "unseen"
            rows = pluralize(unknown.sum(), "row")
            checks.append(f"{name}: {rows} with a category {description} in training ({labels})")
    if (empty := np.logical_and.reduce([pd.isna(cells) for cells in values])).any():
        notes.append(f"{CHECK}every feature is missing in row {join_names(table.frame.index[empty], 3)}")
    inputs = EncodedColumns(table.source, columns, values)[:]
    return EncodedInputs(inputs, checks + check_input_range(model, inputs, table.frame.index), notes)


def check_input_range(model: dict[str, Any], inputs: np.ndarray, row_names: Sequence[Any]) -> list[str]:
    """Return a warning for each column of `inputs` with values far outside the training range."""
    if "input_bounds" in model:
        low, high = model["input_bounds"].numpy()
        problem = "far outside the training range, so clipped or imputed"
    else:
        mean, distance = model["input_mean"].numpy(), OUTLIER_DISTANCE * model["input_scale"].numpy()
        low, high = mean - distance, mean + distance
        problem = f"over {OUTLIER_DISTANCE} standard deviations from the training mean"
    checks, offset = [], 0
    for column in restore_columns(model):
        if column.kind != "text" and column.trend:
            values = inputs[:, offset]
            if (is_outlier := (values < low[offset]) | (values > high[offset])).any():
                checks.append(
                    f"{CHECK}{join_names([column.name])}: {pluralize(is_outlier.sum(), 'row')} {problem}, "
                    f"first row {row_names[is_outlier.argmax()]}; if that is a mistake, correct it"
                )
        offset += len(column.input_names)
    return checks


def decode_predictions(model: dict[str, Any], mean: np.ndarray, std: np.ndarray | None) -> list[pd.Series]:
    targets = model["target_names"]
    if model["classes"] is not None:
        classes = list(map(str, model["classes"]))
        labels = pd.Series(pd.Categorical.from_codes(mean.argmax(1), classes), name=targets[0])
        return [
            labels,
            *(pd.Series(p, name=f"probability_{c}") for c, p in zip(classes, mean.T, strict=True)),
        ]
    columns = [pd.Series(values, name=name) for name, values in zip(targets, mean.T, strict=True)]
    if std is not None:
        columns += [pd.Series(stds, name=f"{name}_std") for name, stds in zip(targets, std.T, strict=True)]
    return columns


def create_output_frame(columns: list[pd.Series]) -> pd.DataFrame:
    escaped = [column if is_numeric_dtype(column) else column.map(escape_formula) for column in columns]
    frame = pd.concat([column.reset_index(drop=True) for column in escaped], axis=1)
    return frame.set_axis([escape_formula(column.name) for column in columns], axis=1)
