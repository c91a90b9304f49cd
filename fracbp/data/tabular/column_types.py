"""Parses dates and targets, and detects index columns and variant spellings of labels."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from fracbp.config.data import PREPARATION
from fracbp.data.dataset import CHECK
from fracbp.data.tabular import cells
from fracbp.data.tabular.cells import (
    NA_TOKENS,
    Table,
    fold_label,
    join_names,
    normalize_label,
    normalize_name,
    parse_number,
    quote_cell,
)
from fracbp.errors import require

CYCLES = {"hour": 1, "weekday": 7, "season": 365.2425}  # periods in days
# For each cycle, the step and its tolerance in days of a series too coarse for it: daily, monthly or yearly.
# The tolerances allow for daylight saving time, for months of unequal length and for business days.
_COARSE_STEPS = {"hour": (1, 0.05), "weekday": (CYCLES["season"] / 12, 4), "season": (CYCLES["season"], 4)}
_LATEST_YEAR = 2040  # the latest year that a two-digit year can denote
_MIN_YEAR_GAP = 10  # a longer run of unused two-digit years determines the century
_EPOCH = pd.Timestamp(0, tz="UTC")
_DAY = pd.Timedelta(days=1)


def parse_days(table: Table, name: str, default_order: str | None, first_year: int | None) -> np.ndarray:
    """Return the column as days since 1970. `default_order` resolves ambiguous dates like 01/02/2024.

    Two-digit years fall in the century from `first_year`, or follow pandas if it is None.
    """
    column = table.frame[name]
    if types.is_datetime64_any_dtype(column):
        return _convert_to_days(column)
    codes, values = table.factorize_column(name)
    texts = pd.Series([_expand_year(normalize_label(value), first_year) for value in values], dtype=object)
    order = detect_date_order(table, name, default_order)

    def parse_matching(predicate: Callable[[str], Any], **options: Any) -> np.ndarray:
        selected = texts.where([bool(predicate(text)) for text in texts], None)
        return _convert_to_days(pd.to_datetime(selected, errors="coerce", utc=True, **options))

    def matches_order(text: str) -> Any:  # pandas would silently swap day and month
        parts = cells.YEAR_LAST.fullmatch(text)
        return int(parts[3 if order == "dmy" else 1]) <= 12 if parts else cells.MONTH_NAMED.match(text)

    def is_iso_date(text: str) -> bool:
        return any(
            each.fullmatch(text) for each in (cells.YEAR_FIRST, cells.BASIC_DATE, cells.BASIC_TIMESTAMP)
        )

    days = np.fmax(
        parse_matching(is_iso_date, format="ISO8601"),
        parse_matching(matches_order, format="mixed", dayfirst=order == "dmy"),
    )
    is_invalid = np.isnan(days) & np.array([text.lower() not in cells.NA_TOKENS for text in texts], bool)
    if is_invalid.any():
        table.reject_cell(name, codes == is_invalid.argmax(), "is not a date: write it like 2024-01-31")
    return np.append(days, np.nan)[codes]


def has_basic_dates(table: Table, name: str) -> bool:
    """Return whether every value of the numeric column `name` is a valid date like 20240131."""
    if not any(cells.BASIC_DATE.fullmatch(normalize_label(cell)) for cell in table.frame[name].dropna()[:50]):
        return False  # avoids factorising most columns
    texts = [text for text in map(normalize_label, table.factorize_column(name)[1]) if text not in NA_TOKENS]
    dates = pd.to_datetime(texts, format="%Y%m%d", errors="coerce")
    return all(map(cells.BASIC_DATE.fullmatch, texts)) and not dates.hasnans


def detect_date_order(table: Table, name: str, default: str | None = None) -> str | None:
    """Return `dmy` or `mdy`, or `default` if the column does not determine the order."""
    if table.dialect.dates or types.is_datetime64_any_dtype(table.frame[name]):
        return table.dialect.dates
    codes, values = table.factorize_column(name)
    ambiguous_code = None
    for code, value in enumerate(values):
        if parts := cells.YEAR_LAST.fullmatch(normalize_label(value)):
            first, separator, second = int(parts[1]), parts[2], int(parts[3])
            if first > 12 or second > 12 or separator == ".":
                return "mdy" if second > 12 else "dmy"
            if ambiguous_code is None and first != second:
                ambiguous_code = code
    if ambiguous_code is not None and default is None:
        remedy = table.suggest_setting("dates=dmy or mdy")
        table.reject_cell(
            name, codes == ambiguous_code, f"could be day or month first: write it like 2024-01-31{remedy}"
        )
    return default


def infer_first_year(table: Table, name: str) -> int | None:
    """Return the start of the century of two-digit years: the middle of the longest unused run of years."""
    if types.is_datetime64_any_dtype(table.frame[name]):
        return None
    codes, values = table.factorize_column(name)
    matches = [_match_two_digit_year(normalize_label(value)) for value in values]
    years = sorted({int(parts["year"]) for parts in matches if parts})
    if not years:
        return None
    gaps = np.diff(years, append=years[0] + 100)
    gap, last = int(gaps.max()), years[gaps.argmax()]
    if gap <= _MIN_YEAR_GAP:
        is_short = np.array([*map(bool, matches), False])[codes]
        table.reject_cell(name, is_short, "could lie in either century: write the years with four digits")
    last_year = _LATEST_YEAR - (_LATEST_YEAR - last) % 100
    return last_year + gap // 2 - 99


def get_year(day: float) -> int:
    return (_EPOCH.as_unit("s") + np.timedelta64(int(day // 1), "D")).year


def parse_times_of_day(table: Table, name: str) -> np.ndarray:
    """Return the column's times as fractions of a day."""
    codes, values = table.factorize_column(name)
    fractions = np.full(len(values) + 1, np.nan)
    for code, text in enumerate(map(normalize_label, values)):
        if parts := cells.CLOCK.fullmatch(text):
            hour = int(parts["hour"])
            if parts["half"]:
                hour = hour % 12 + 12 * (parts["half"].lower() == "p")
            fractions[code] = (hour + int(parts["minute"]) / 60 + float(parts["second"] or 0) / 3600) / 24
        elif text.lower() not in cells.NA_TOKENS:
            table.reject_cell(name, codes == code, "is not a time of day: write it like 18:30")
    return fractions[codes]


def detect_cycles(days: np.ndarray, preparation: int) -> tuple[str, ...]:
    """Return the calendar cycles that `days` resolve, and of which they span a whole period."""
    days = days[~np.isnan(days)]
    span = np.ptp(days)
    is_covered = {
        "hour": span >= 1 and np.ptp(days % 1) > 1e-6,
        "weekday": span >= 7 and np.ptp(days // 1 % 7) > 0,
        "season": span >= 360,
    }
    cycles = [cycle for cycle in CYCLES if is_covered[cycle]]
    return tuple(cycle for cycle in cycles if preparation < 3 or not _has_step(days, *_COARSE_STEPS[cycle]))


def _has_step(days: np.ndarray, step: float, tolerance: float) -> bool:
    """Return whether each gap between distinct `days` is within `tolerance` of a multiple of `step`."""
    gaps = np.diff(np.unique(days))
    return bool((np.abs(gaps - step * np.maximum(1, np.round(gaps / step))) <= tolerance).all())


def encode_cycle(cycle: str, days: np.ndarray) -> np.ndarray:
    """Return the [rows, 2] sine and cosine of the phase, so that December is adjacent to January."""
    times = np.floor(days) if cycle == "weekday" else days
    angles = 2 * np.pi * (times / CYCLES[cycle] % 1)
    return np.column_stack([np.sin(angles), np.cos(angles)]).round(9)  # or scaling would amplify sin π


def _match_two_digit_year(text: str) -> re.Match[str] | None:
    parts = cells.YEAR_LAST.fullmatch(text) or cells.MONTH_NAMED.fullmatch(text)
    return parts if parts and len(parts["year"]) == 2 else None


def _expand_year(text: str, first_year: int | None) -> str:
    if first_year is None or not (parts := _match_two_digit_year(text)):
        return text
    year = first_year + (int(parts["year"]) - first_year) % 100
    return f"{text[: parts.start('year')]}{year}{text[parts.end('year') :]}"


def _convert_to_days(timestamps: pd.Series) -> np.ndarray:
    elapsed = pd.to_datetime(timestamps, utc=True).dt.as_unit("us") - _EPOCH.as_unit("us")
    return (elapsed / _DAY).to_numpy(np.float64, na_value=np.nan)


_ID_NAME = re.compile(r"(.*\W)?(id|idx|index|key|row|no|nr)\.?|#|序号|编号")
_MIN_UNIQUE_FRACTION = 0.95  # a few rows may have been entered twice
_MIN_ID_ROWS = 30  # this many measurements are unlikely to be dense, unique integers
_MAX_INDEX_START = 10


def is_row_counter(values: np.ndarray) -> bool:
    """Return whether `values` are unique integers that fill half their range, or mostly step evenly."""
    values = _get_unique_integers(values)
    if not len(values):
        return False
    if len(values) >= _MIN_ID_ROWS and np.ptp(values) < 2 * len(values):
        return True
    steps = np.diff(values) * np.sign(values[-1] - values[0])
    return bool((steps > 0).all() and 2 * np.count_nonzero(steps == steps.min()) >= len(steps))


def is_index(name: str, values: np.ndarray) -> bool:
    """Return whether a column is named like an id, or counts from near 0. Consecutive years do neither.

    Such a column leaks the target if the file is sorted by it.
    """
    unique = _get_unique_integers(values)
    if not len(unique):
        return False
    if _ID_NAME.fullmatch(normalize_name(name)) and (len(unique) >= _MIN_ID_ROWS or is_row_counter(unique)):
        return True
    is_dense = np.ptp(unique) < 2 * len(unique)
    return bool(is_dense and 0 <= unique.min() <= _MAX_INDEX_START and is_row_counter(unique))


def _get_unique_integers(values: np.ndarray) -> np.ndarray:
    """Return the non-NaN `values` if they are nearly all unique integers, or else an empty array."""
    if (values[:_MIN_ID_ROWS] % 1 > 0).any():  # avoids sorting most columns
        return values[:0]
    valid = values[~np.isnan(values)]
    is_integer = len(valid) > 5 and not (valid % 1).any()
    return valid if is_integer and len(np.unique(valid)) >= _MIN_UNIQUE_FRACTION * len(valid) else values[:0]


_SHORT_WORDS = frozenset(("no", "ja", "si", "sí", "ok", "on", "off", "non", "nee", "да"))


def get_spelling_key(label: str) -> tuple[str, str]:
    """Map `Yes`, `YES` and `yes.` to one key. Short codes, like `Aa` or `mW`, are case-sensitive."""
    folded = fold_label(label)
    if len(set(filter(str.isalpha, folded))) >= 3 or folded in _SHORT_WORDS:
        return folded, ""
    return folded, unicodedata.normalize("NFKC", label)


def count_labels(labels: pd.Categorical) -> dict[str, int]:
    """Return the count of each label that occurs, the most frequent first."""
    counts = pd.Series(labels).value_counts()
    return dict(sorted(counts[counts > 0].items(), key=lambda item: (-item[1], item[0])))


def find_variant_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each variant to its canonical spelling, which has the same key and is at least twice as common."""
    commonest: dict[tuple[str, str], str] = {}
    variants = {}
    for label, count in counts.items():
        canonical = commonest.setdefault(get_spelling_key(label), label)
        if 2 * count <= counts[canonical]:
            variants[label] = canonical
    return variants


def describe_spellings(name: str, merged: Mapping[str, str], categories: list[str]) -> list[str]:
    """Return notes on the `merged` spellings (variant to canonical), and on similar `categories`."""
    lines, column = [], join_names([name])
    if merged:
        pairs = ", ".join(
            f"{join_names([variant])} → {join_names([canonical])}" for variant, canonical in merged.items()
        )
        lines.append(f"Merged: in {column}, {pairs}")
    by_key: dict[str, list[str]] = {}
    for label in categories:
        by_key.setdefault(fold_label(label), []).append(label)
    if similar := [label for labels in by_key.values() if len(labels) > 1 for label in labels]:
        lines.append(
            f"{CHECK}{column} keeps {join_names(similar)} apart; if they mean the same, spell them alike"
        )
    return lines


MAX_AUTO_CLASSES = 10  # a target with at most this many integer values is categorical
MAX_CLASSES = 1000


class Targets(NamedTuple):
    values: np.ndarray  # over all tables: [rows, targets] of numbers, or [rows] of class indices
    present: np.ndarray  # a mask of the rows with no missing target
    classes: list[str] | None
    task: str  # a description for the notes, with the reason
    remarks: Sequence[str] = ()  # notes about classes that may be typos


def read_targets(
    tables: Sequence[Table],
    target_names: Sequence[str],
    task: str,
    exact: bool,
    preparation: int = PREPARATION,
    is_text: bool = False,
) -> Targets:
    """Read the targets of `tables`, training table first, and infer the task if `task` is `auto`.

    `exact` keeps classes that differ only in case distinct. `is_text` means that the labels have a string
    dtype, unlike a file's cells, so "1" and "1.0" are two classes.
    """
    first = tables[0]
    names = [[table.find_column(name, "dataset.target names") for name in target_names] for table in tables]
    require(len(set(names[0])) == len(target_names), "dataset.target names a column twice: name it once")
    kinds = [first.infer_kind(name, preparation) for name in names[0]]
    label_columns = [table_names[0] for table_names in names]
    if task == "classification":
        return _read_classes(tables, label_columns, exact, preparation, "as set", is_text)
    if task == "auto" and kinds in (["text"], ["clock"]):
        return _read_classes(tables, label_columns, exact, preparation, "the target is text")
    for name, kind in zip(names[0], kinds, strict=True):
        require(
            kind == "number" or task == "regression",
            f"the target {quote_cell(name)} holds {'dates' if kind == 'date' else 'text'}: "
            "regression needs numbers, and dataset.task=classification a single target",
        )
    parts = [
        np.stack([t.parse_numbers(name) for name in table_names], 1)
        for t, table_names in zip(tables, names, strict=True)
    ]
    reason = "as set" if task == "regression" else "the target is numeric"
    for name, column in zip(names[0], parts[0].T, strict=True):
        unique = np.unique(column[~np.isnan(column)])
        require(len(unique), f"{first.source} has no value in the target {quote_cell(name)}: fill it in")
        require(
            len(unique) > 1, f"the target {quote_cell(name)} has one value only: there is nothing to learn"
        )
        is_categorical = len(unique) <= min(MAX_AUTO_CLASSES, len(column) // 2) and not (unique % 1).any()
        if task == "auto" and len(target_names) == 1 and is_categorical:
            reason = (
                f"the target has {len(unique)} integer values; dataset.task=regression treats them as numbers"
            )
            return _read_classes(tables, label_columns, exact, preparation, reason)
    values = np.concatenate(parts)
    return Targets(values, ~np.isnan(values).any(1), None, f"regression ({reason})")


def _read_classes(
    tables: Sequence[Table],
    names: Sequence[str],
    exact: bool,
    preparation: int,
    reason: str,
    is_text: bool = False,
) -> Targets:
    parts = [
        table.parse_labels(name, exact or preparation > 1, is_text)
        for table, name in zip(tables, names, strict=True)
    ]
    labels, name = list(parts[0].categories), quote_cell(names[0])
    is_numeric = all(parse_number(label, "point") or label.lower() in NA_TOKENS for label in labels)
    is_numeric = is_numeric and any(map(str.isdigit, "".join(labels)))  # + and - alone are labels
    if is_text and any(label.lower() in NA_TOKENS for label in labels):
        is_numeric = False  # "none" is a class beside "1" and "2"
    counts = count_labels(parts[0])
    variants = {} if exact else find_variant_spellings(counts)
    by_key = {} if exact else {get_spelling_key(label): label for label in reversed(counts)}

    def get_class_key(label: str) -> Any:
        """Return a sort key shared by the labels of one class, or None for a missing cell."""
        if is_numeric and label.lower() in NA_TOKENS:
            return None
        if preparation == 1:
            return (is_numeric and parse_number(label, "point")) or (label if exact else fold_label(label))
        if label in variants or label not in counts:
            label = by_key.get(get_spelling_key(label), label)
        if is_numeric:
            return parse_number(label, "point"), label
        return label if exact else fold_label(label), label

    spelling = {
        get_class_key(label): label
        for label in labels
        if get_class_key(label) is not None and label not in variants
    }
    index = {key: position for position, key in enumerate(sorted(spelling))}
    classes = [spelling[key] for key in index]
    require(classes, f"{tables[0].source} has no value in the target {name}: fill it in")
    require(
        len(classes) > 1,
        f"the target {name} has one class only, {join_names(classes)}: add rows of another",
    )
    require(
        len(classes) <= min(MAX_CLASSES, max(2, len(parts[0]) // 2)),
        f"the target {name} has {len(classes):,} classes in {len(parts[0]):,} rows "
        f"({join_names(classes, 3)}): "
        f"use at most {MAX_CLASSES:,}, with several rows each, or dataset.task=regression for numbers",
    )
    indices = []
    for table, column_name, part in zip(tables, names, parts, strict=True):
        class_indices: dict[Any, int] = index | {None: -1}
        lookup = [class_indices.get(get_class_key(label), -2) for label in part.categories]
        codes = np.array([*lookup, -1])[part.codes]
        if (codes == -2).any():
            table.reject_cell(
                column_name,
                codes == -2,
                f"is not among the training classes, {join_names(classes)}: correct it",
            )
        indices.append(codes)
    targets = np.concatenate(indices)
    remarks = [] if exact else describe_spellings(names[0], variants, classes)
    sizes = np.bincount(targets[targets >= 0], minlength=len(classes))
    if singletons := [label for label, size in zip(classes, sizes, strict=True) if size == 1]:
        remarks.append(
            f"{CHECK}{name} has classes of one row ({join_names(singletons)}); "
            "correct or delete any that are typos"
        )
    return Targets(targets, targets >= 0, classes, f"classification ({reason})", remarks)
