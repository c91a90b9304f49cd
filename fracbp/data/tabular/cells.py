"""A table in memory, and the parsing of its cells as labels, numbers or dates."""

__lazy_modules__ = ["numpy", "pandas", "pandas.api"]

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api import types

from fracbp.config.data import PREPARATION, Dialect
from fracbp.errors import UserError, require

NA_TOKENS = frozenset(("", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "--", "–", "—", "."))

_INTEGER_WITH_ZEROS = re.compile(r"(-?\d+)\.0+")
_TIME_PADDING = re.compile(r"^0(?=\d:\d\d)|(?<=\d:\d\d):00$|(?<=-\d\d) 00:00:00$")
_UNIT = re.compile(r" ?([$€£¥%]) ?")
_NUMBER_PATTERNS = {
    decimal: re.compile(
        rf"[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{thousands} '’]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:e[+-]?\d+)?|[+-]?inf(?:inity)?",
        re.IGNORECASE,
    )
    for decimal, mark, thousands in (("point", ".", ","), ("comma", ",", "."))
}
_TO_PYTHON_FLOAT = {
    "point": str.maketrans("", "", ", '’"),
    "comma": str.maketrans(",", ".", ". '’"),
}
QUANTITY = re.compile(r"(?:[A-Z]{3} |[^\w\s])?-?\d[\d.,' ]*(?:\D{1,12}[23]?)?")  # like `12.5 kg` or `EUR 40`

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_CLOCK = r"(?:,?[ T]\d\d?:\d\d.*)?"
_YEAR = r"(?P<year>(?:\d\d){1,2})"
YEAR_FIRST = re.compile(rf"\d{{4}}([-/.])\d\d?\1\d\d?{_CLOCK}|(?:19|20)\d\d-(?:0\d|1[0-2])")
BASIC_DATE = re.compile(r"(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d")  # ISO 8601's basic format: 20240131
BASIC_TIMESTAMP = re.compile(r"\d{8}[T ]\d\d(?::?\d\d){0,2}(?:\.\d+)?(?:Z|[+-]\d\d(?::?\d\d)?)?")
YEAR_LAST = re.compile(rf"(\d\d?)([-/.])(\d\d?)\2{_YEAR}{_CLOCK}")
MONTH_NAMED = re.compile(rf"(?:\d\d?[ -]{_MONTH}[ -]|{_MONTH} \d\d?,? ){_YEAR}{_CLOCK}", re.IGNORECASE)
CLOCK = re.compile(
    r"(?P<hour>[01]?\d|2[0-4])(?::|\.(?=\d\d\.))(?P<minute>[0-5]\d)(?:[:.](?P<second>[0-5]\d(?:\.\d+)?))?"
    r"(?: ?(?P<half>[ap])\.?m\.?)?",
    re.IGNORECASE,
)


def normalize_text(cell: Any) -> str:
    return " ".join(unicodedata.normalize("NFC", str(cell)).replace("\ufeff", "").split())


def normalize_label(cell: Any) -> str:
    """Return `cell` as text that is independent of its storage: `12`, `12.0` and 12.0 all give `12`."""
    text = normalize_text(cell)
    match = _INTEGER_WITH_ZEROS.fullmatch(text)
    return match[1] if match else text


def normalize_name(name: Any) -> str:
    """Return a lookup key for `name` that ignores case, spacing and Unicode form."""
    return unicodedata.normalize("NFKC", normalize_label(name)).casefold().replace("_", " ")


def get_column_key(name: Any) -> str:
    """Like `normalize_name`, but without the zeros of a workbook's times: `08:30:00` matches `8:30`."""
    return _TIME_PADDING.sub("", normalize_name(name))


def fold_label(label: str) -> str:
    """Map `Yes`, `YES` and `yes.` to one key. Single characters, like `A` and `a`, stay distinct."""
    return label if len(label) == 1 else normalize_name(label).removesuffix(".")


def parse_number(text: str, decimal: str) -> tuple[float, str] | None:
    """Return the value of `text` and its currency or percent sign, or None if invalid under `decimal`."""
    unit = ""
    if not _NUMBER_PATTERNS[decimal].fullmatch(text):
        text = " ".join(unicodedata.normalize("NFKC", text).replace("−", "-").split())
        if text.lower() in ("true", "false"):
            return float(text.lower() == "true"), ""
        if sign := _UNIT.search(text):
            text, unit = text[: sign.start()] + text[sign.end() :], sign[1]
        if text.startswith("(") and text.endswith(")"):  # accounting notation for a negative number
            text = "-" + text[1:-1]
        elif text.endswith("-"):
            text = "-" + text[:-1]
        if not _NUMBER_PATTERNS[decimal].fullmatch(text):
            return None
    return float(text.translate(_TO_PYTHON_FLOAT[decimal])) / (100 if unit == "%" else 1), unit


def is_date(text: str) -> bool:
    return any(pattern.fullmatch(text) for pattern in (YEAR_FIRST, YEAR_LAST, MONTH_NAMED, BASIC_TIMESTAMP))


def is_number(text: str) -> bool:
    return bool(parse_number(text, "point") or parse_number(text, "comma"))


def is_value(text: str) -> bool:
    """Return whether `text` is a number, a date or a time of day."""
    return bool(is_number(text) or is_date(text) or CLOCK.fullmatch(text))


def are_times_of_day(texts: Sequence[str]) -> bool:
    """Return whether all `texts` are times. `10.03.04` may be a date, so over 25% must be like `18.00.00`."""
    non_date_count = 0
    for text in texts:
        if not (parts := CLOCK.fullmatch(text)):
            return False
        month, day = sorted([int(parts["hour"]), int(parts["minute"])])
        non_date_count += ":" in text or not (1 <= month <= 12 and day <= 31)
    return 4 * non_date_count > len(texts)


def is_position(name: str) -> bool:
    """Return whether `name` can select a column by position, like `4` or `last`."""
    return name.isdecimal() or name.lower() == "last"


def detect_decimal(cells: Iterable[Any]) -> str | None:
    """Return the decimal separator that most `cells` imply. `1,25` implies a comma, and `1,234` neither."""
    point_votes = 0
    for cell in cells:
        if isinstance(cell, str) and ("." in cell or "," in cell):
            point_votes += (parse_number(cell, "comma") is None) - (parse_number(cell, "point") is None)
    return None if point_votes == 0 else "point" if point_votes > 0 else "comma"


def quote_cell(cell: Any) -> str:
    """Format `cell` for a message: quoted, truncated, and with control characters escaped."""
    text = str(cell).strip()
    return repr(text if len(text) <= 40 else text[:39] + "…")


def join_names(names: Iterable[Any], limit: int = 8) -> str:
    return join_items([quote_cell(name)[1:-1] for name in names], limit)


def join_items(items: Sequence[str], limit: int = 30) -> str:
    return ", ".join(items[:limit]) + (f" and {len(items) - limit:,} more" if len(items) > limit else "")


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


MAX_QUANTITIES = 12  # with more distinct values like `12 kg`, a column is numeric, not categorical
MAX_MAGNITUDE = 1e150  # the square of a much larger number would be infinite
MAX_WORDS = 2  # integers with more distinct words, in 10% of the cells, are labels


@dataclass(frozen=True, eq=False)
class Table:
    frame: pd.DataFrame  # indexed by row number, as a spreadsheet shows it
    source: str
    dialect: Dialect  # including the options that were detected in the file
    remarks: tuple[str, ...] = ()  # notes about skipped or possibly misread rows

    @cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.frame.columns:
            names.setdefault(get_column_key(name), []).append(name)
        return names

    def find_column(self, name: str, purpose: str) -> str:
        """Return this table's spelling of the column `name`. `purpose` completes the error message."""
        candidates = self._names_by_key.get(get_column_key(name), [])
        if not candidates:
            nearest = difflib.get_close_matches(get_column_key(name), self._names_by_key, 1)
            hint = f"did you mean {quote_cell(self._names_by_key[nearest[0]][0])}?" if nearest else ""
            if self.dialect.header is False:
                hint = f"it has no header, so name a column by position, 1 to {self.frame.shape[1]} or last"
                hint += self.suggest_setting("header=true")
            raise UserError(
                f"{self.source} has no column {quote_cell(name)}, which {purpose}: "
                f"{hint or 'its columns are ' + join_names(self.frame.columns, 12)}"
            )
        exact = [other for other in candidates if other == name] or candidates
        require(
            len(exact) == 1, f"{self.source} has {len(exact)} columns named {quote_cell(name)}: rename one"
        )
        return exact[0]

    def resolve_column(self, name: str, purpose: str) -> str:
        """Like `find_column`, but fall back to `name` as a position, like `4` or `last`."""
        names = self.frame.columns
        if get_column_key(name) not in self._names_by_key and is_position(name):
            if not name.isdecimal():  # ignore the empty column after a trailing separator
                name = next(names[i] for i in reversed(range(len(names))) if self.frame.iloc[:, i].count())
            elif 1 <= int(name) <= len(names):
                name = names[int(name) - 1]
        return self.find_column(name, purpose)

    def infer_kind(self, name: str, preparation: int = PREPARATION) -> str:
        """Return the kind of the column `name`: `number`, `date`, `clock` (times of day) or `text`.

        Half of the non-empty cells suffice for `number` or `date`, so that an invalid cell is reported.
        """
        column = self.frame[name]
        if isinstance(column.dtype, pd.CategoricalDtype):
            return "text"
        if types.is_datetime64_any_dtype(column):
            return "date"
        if types.is_numeric_dtype(column):
            return "number"
        codes, values = self.factorize_column(name)
        texts = [normalize_label(value) for value in values]
        if are_times_of_day([text for text in texts if text.lower() not in NA_TOKENS]):
            return "clock"
        counts: Counter[str] = Counter()
        distinct_counts: Counter[str] = Counter()
        for text, count in zip(texts, np.bincount(codes + 1)[1:].tolist(), strict=True):
            if text.lower() not in NA_TOKENS:
                kind = _infer_cell_kind(text, preparation)
                counts[kind] += count
                distinct_counts[kind] += 1
        has_many_words = distinct_counts["text"] > MAX_WORDS and 10 * counts["text"] >= counts.total()
        if has_many_words and sum(map(str.isdecimal, texts)) == distinct_counts["number"] > 0:
            return "text"  # like ticket numbers, some of which have letters
        quantity_kind = "number" if distinct_counts["measure"] > MAX_QUANTITIES else "text"
        counts[quantity_kind] += counts.pop("measure", 0)
        return next((kind for kind in ("number", "date") if 2 * counts[kind] >= counts.total()), "text")

    def parse_labels(self, name: str, exact: bool = True, is_text: bool = False) -> pd.Categorical:
        """Return the column as labels. Unless `exact`, variants take their commonest spelling (format 1)."""
        codes, values = self.factorize_column(name)
        texts = [normalize_text(value) if is_text else normalize_label(value) for value in values]
        if not exact:
            folded = list(map(fold_label, texts))
            rarest_first = np.argsort(np.bincount(codes + 1)[1:], kind="stable").tolist()
            spelling = {folded[code]: texts[code] for code in rarest_first}
            texts = [spelling[meaning] for meaning in folded]
        labels = pd.Categorical(pd.array([text or None for text in texts], "string"))
        return labels.take(codes, allow_fill=True)

    def parse_numbers(self, name: str) -> np.ndarray:
        column = self.frame[name]
        if types.is_numeric_dtype(column) and not types.is_complex_dtype(column):
            numbers = column.to_numpy(np.float64, na_value=np.nan)
        else:
            numbers = self._parse_numeric_text(name)
        sentinels = [number[0] for token in self.dialect.missing if (number := parse_number(token, "point"))]
        if sentinels:
            numbers = np.where(np.isin(numbers, sentinels), np.nan, numbers)
        if (is_too_large := np.abs(numbers) > MAX_MAGNITUDE).any():
            problem = "is infinite" if np.isinf(numbers[is_too_large.argmax()]) else "is too large"
            self.reject_cell(name, is_too_large, f"{problem}: correct it, or empty the cell")
        return numbers

    def reject_cell(self, name: str, mask: np.ndarray, problem: str) -> NoReturn:
        """Raise UserError for the first cell of the column `name` at which `mask` is true."""
        index = int(mask.argmax())
        row, cell = self.frame.index[index], quote_cell(self.frame[name].iloc[index])
        raise UserError(f"{self.source}, row {row}, column {quote_cell(name)}: {cell} {problem}")

    def factorize_column(self, name: str) -> tuple[np.ndarray, list[Any]]:
        """Return each row's index into the distinct values (−1 for a missing cell), and those values."""
        try:
            codes, distinct = pd.factorize(self.frame[name])
        except TypeError:
            raise UserError(f"{self.source} has lists in column {quote_cell(name)}: drop it") from None
        na_tokens = {"", *map(str.casefold, self.dialect.missing)}
        values = distinct.tolist()
        kept = np.array([str(value).strip().casefold() not in na_tokens for value in values] + [False])
        renumbered = np.where(kept, np.cumsum(kept) - 1, -1)
        return renumbered[codes], [value for value, keep in zip(values, kept, strict=False) if keep]

    def _parse_numeric_text(self, name: str) -> np.ndarray:
        codes, values = self.factorize_column(name)
        decimal = self.dialect.decimal or detect_decimal(values)
        numbers, units = np.full(len(values) + 1, np.nan), set()
        for code, value in enumerate(values):
            if isinstance(value, Real | Decimal):
                numbers[code] = value
                continue
            text = str(value).strip()
            number = parse_number(text, decimal or "point")
            if number is None and text.lower() in NA_TOKENS:
                continue
            if number is None:
                self.reject_cell(name, codes == code, self._explain_invalid_number(text, decimal))
            if decimal is None and parse_number(text, "comma") not in (None, number):
                remedy = self.suggest_setting("decimal=point or comma")
                self.reject_cell(
                    name,
                    codes == code,
                    f"could hold decimals or thousands: write it without thousands separators{remedy}",
                )
            numbers[code] = number[0]
            units.add(number[1])
            if len(units) > 1:
                self.reject_cell(name, codes == code, "has another unit than the cells above: use one unit")
        return numbers[codes]

    def _explain_invalid_number(self, text: str, decimal: str | None) -> str:
        other = "point" if decimal == "comma" else "comma"
        if parse_number(text, other):
            remedy = self.suggest_setting(f"decimal={other}")
            return f"has a decimal {other}, unlike other cells: correct it{remedy}"
        remedy = f"is not a number: correct it{self.suggest_setting('missing if it marks a missing value')}"
        if self.dialect.prefix == "dataset.":
            return f"{remedy}, or name the column in dataset.categorical or dataset.drop"
        return remedy if self.dialect.prefix else f"{remedy}, or give the column the dtype category"

    def suggest_setting(self, setting: str) -> str:
        return f", or set {self.dialect.prefix}{setting}" if self.dialect.prefix else ""


def _infer_cell_kind(text: str, preparation: int) -> str:
    if is_date(text) and (preparation >= 3 or not BASIC_TIMESTAMP.fullmatch(text)):
        return "date"
    if is_number(text):
        return "number"
    return "measure" if QUANTITY.fullmatch(text) else "text"
