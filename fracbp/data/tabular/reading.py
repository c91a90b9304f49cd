"""Reads a table file. In delimited text and in a workbook, it locates the header and the data."""

import csv
import re
import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd
from pandas.api import types

from fracbp.config.data import (
    ARFF,
    ARRAYS,
    PARQUET,
    SEPARATORS,
    WORKBOOKS,
    Dialect,
    check_file,
    check_size,
    get_format_suffix,
)
from fracbp.data.dataset import CHECK
from fracbp.data.tabular.cells import (
    NA_TOKENS,
    Table,
    detect_decimal,
    get_column_key,
    is_number,
    is_position,
    is_value,
    join_names,
    normalize_label,
    normalize_name,
    quote_cell,
)
from fracbp.data.tabular.compression import open_text
from fracbp.data.tabular.typed_formats import read_arff, read_arrays, read_parquet
from fracbp.errors import UserError, require

HEADER_ROWS = 50  # the header lies within this many rows of the top
_MAX_UNIT_ROWS = 2
SAMPLE_CELLS = 20_000  # the sample size for detecting the decimal separator
UNNAMED = "(no name)"
_TOTAL_LABEL = re.compile(r"(grand )?totals?:?|sum|summe|gesamt|totale|合计|总计|合計|總計|итого")

Rows = Sequence[Sequence[Any]]


class FirstRow(NamedTuple):
    """A table's first row, which may be its header."""

    match_count: int  # the number of expected names in it
    width: int  # the number of non-empty cells
    row_index: int


class Layout(NamedTuple):
    names: list[Any]  # without a header, the positions from 1
    has_header: bool
    start: int  # the index of the first row of data
    remarks: list[str]


def find_first_row(rows: Rows, expected_names: Collection[str]) -> FirstRow:
    """Return the first wide row among those with the most `expected_names`. Positions are not matched."""
    keys = {get_column_key(name) for name in expected_names if not is_position(name)}
    filled = [[key for key in map(get_column_key, row) if key] for row in rows[:HEADER_ROWS]] or [[]]
    scores = [(len(keys.intersection(row)), len(row)) for row in filled]
    match_count, width = max(scores)
    # Below the header a category may be spelled like a column, in a row with a cell more.
    candidates = (i for i, score in enumerate(scores) if score[0] == match_count and 2 * score[1] > width)
    return FirstRow(match_count, width, next(candidates, 0))


def score_separator(rows: Rows, expected_names: Collection[str], is_whitespace: bool) -> tuple[int, ...]:
    """Return a sort key for how tabular `rows` are, as split by one candidate separator."""
    match_count, width, row_index = find_first_row(rows, expected_names)
    body = [row for row in rows[row_index + 1 :] if _get_filled_length(row)]
    regular_count = sum(
        len(row) >= _get_filled_length(rows[row_index]) and _get_filled_length(row) <= len(rows[row_index])
        for row in body
    )
    is_regular = width > 1 and 2 * regular_count >= len(body)
    if match_count:
        return match_count, is_regular, not is_whitespace, width
    return match_count, is_regular, sum(is_value(normalize_label(cell)) for row in rows for cell in row)


def detect_layout(rows: Rows, expected_names: Collection[str], dialect: Dialect) -> Layout:
    """Locate the header and the first data row, skipping titles above the header and units below it."""
    top = find_first_row(rows, expected_names)
    width = len(rows[top.row_index])
    texts = [[normalize_label(cell) for cell in row] + [""] * (width - len(row)) for row in rows]
    first, below = texts[top.row_index], texts[top.row_index + 1 :]
    remarks = []
    na_tokens = NA_TOKENS | set(map(str.casefold, dialect.missing))

    has_header = dialect.header
    if has_header is None:
        has_header, is_certain = _detect_header(first, below, expected_names, na_tokens)
        if top.match_count:  # the row contains an expected name
            has_header, is_certain = True, has_header
        if not is_certain:
            role, other = ("the header", "false") if has_header else ("data", "true")
            remarks.append(
                f"{CHECK}row {top.row_index + 1} ({join_names(filter(None, first), 4)}) was taken as {role}; "
                f"if that is wrong, set {dialect.prefix}header={other}"
            )
    if not has_header:
        # Above the first full row, any row with a value is data with blanks, and not a title.
        start = next((i for i in range(top.row_index) if any(map(is_value, texts[i]))), top.row_index)
        positions = [str(position + 1) for position in range(max(map(len, rows[start:])))]
        return Layout(positions, False, start, _describe_title_rows(texts[:start]) + remarks)

    remarks = _describe_title_rows(texts[: top.row_index]) + remarks
    start = top.row_index + 1
    for row in below[:_MAX_UNIT_ROWS]:
        if not _is_unit_row(row[:width], texts[start + 1 :], na_tokens):
            break
        start += 1
        cells = join_names(filter(None, row), 4)
        remarks.append(f"Skipped: row {start}, as units or a second header ({cells})")
    return Layout(list(rows[top.row_index]), True, start, remarks)


def _get_filled_length(row: Sequence[str]) -> int:
    """Return the length of `row` up to its last non-empty cell."""
    return max((index + 1 for index, cell in enumerate(row) if cell.strip()), default=0)


def _describe_title_rows(rows: Sequence[list[str]]) -> list[str]:
    cells = [cell for row in rows for cell in row if cell]
    if not cells:
        return []
    row_range = "row 1" if len(rows) == 1 else f"rows 1 to {len(rows)}"
    description = f"{row_range}, above the table ({join_names(cells, 3)})"
    if 2 * sum(map(is_value, cells)) >= len(cells):
        return [f"{CHECK}skipped {description}; if these are data, move them below the header"]
    return [f"Skipped: {description}"]


def _get_headings(
    row: list[str], below: Sequence[list[str]], na_tokens: Collection[str], predicate: Callable[[str], bool]
) -> list[str]:
    """Return the cells of `row` in whose columns most cells of `below` satisfy `predicate`."""
    cells = []
    for column, cell in enumerate(row):
        filled = [other[column] for other in below if other[column].casefold() not in na_tokens]
        if 2 * sum(map(predicate, filled)) > len(filled):
            cells.append(cell)
    return cells


def _has_repeated_cell(row: list[str], below: Sequence[list[str]]) -> bool:
    return any(cell and cell == other[column] for other in below for column, cell in enumerate(row))


def _detect_header(
    row: list[str],
    below: Sequence[list[str]],
    expected_names: Collection[str],
    na_tokens: Collection[str],
) -> tuple[bool, bool]:
    """Return whether `row` is a header (words above values, or times above numbers), and if it is certain."""
    numbers = [int(cell) for cell in row if cell.isdecimal()]
    is_consecutive = len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    named = [name for name in expected_names if name in row]
    if any(name.isdecimal() and not 1 <= int(name) <= len(row) for name in named):
        return True, True  # like 2020, which cannot be a position
    if is_consecutive and len(numbers) >= len(row) - 1:
        return True, False
    headings = _get_headings(row, below, na_tokens, is_value)
    cells = [cell for cell in headings if cell.casefold() not in na_tokens]
    if not cells:
        return not _has_repeated_cell(row, below), False
    number_headings = _get_headings(row, below, na_tokens, is_number)
    time_label_count = sum(is_value(cell) and not is_number(cell) for cell in number_headings)
    value_count = sum(map(is_value, cells)) - time_label_count
    if 2 * value_count > len(cells):
        could_be_years = all(cell.isdecimal() for cell in cells)
        return False, not named and not could_be_years
    return True, value_count == 0


def _is_unit_row(row: list[str], below: Sequence[list[str]], na_tokens: Collection[str]) -> bool:
    """Return whether `row` has no value, repeats no cell of `below`, and labels value columns."""
    if any(map(is_value, row)) or _has_repeated_cell(row, below[_MAX_UNIT_ROWS:]):
        return False
    cells = _get_headings(row, below, na_tokens, is_value)
    words = [cell for cell in cells if cell.casefold() not in na_tokens]
    filled_count = sum(cell.casefold() not in na_tokens for cell in row)
    return bool(words) and (2 * len(words) >= len(cells) or len(words) == filled_count)


def read_table(
    path: Path, dialect: Dialect, expected_names: Collection[str], verbatim: Collection[str] = ()
) -> Table:
    """Read `path`, whose header should hold `expected_names`. `verbatim` columns stay text, like `007`."""
    check_file(path)
    suffix = get_format_suffix(path)
    require(
        dialect.sheet is None or suffix in WORKBOOKS,
        f"{path} has no sheets: leave {dialect.prefix}sheet unset",
    )
    if suffix in WORKBOOKS:
        table = _read_workbook(path, dialect, expected_names)
    elif suffix in PARQUET:
        table = read_parquet(path, dialect)
    elif suffix in ARFF:
        table = read_arff(path, dialect)
    elif suffix in ARRAYS:
        table = read_arrays(path, dialect, expected_names)
    else:
        table = _read_text(path, dialect, expected_names, set(map(get_column_key, verbatim)))
    return _clean_table(table)


def _read_text(path: Path, dialect: Dialect, expected_names: Collection[str], verbatim: set[str]) -> Table:
    start = 0
    try:
        with open_text(path, dialect.encoding) as file, warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # mixed columns are read cell by cell
            separator = dialect.separator or _detect_separator(file, expected_names, dialect.usual)
            top = _read_rows(file, separator, 2 * HEADER_ROWS)
            require(find_first_row(top, expected_names).width, f"{path} is empty: it needs a header and rows")
            names, has_header, start, remarks = detect_layout(top, expected_names, dialect)
            sample = _read_rows(file, separator, start + HEADER_ROWS + SAMPLE_CELLS // len(names))[start:]
            dotted_columns = {column for row in sample for column, cell in enumerate(row) if "." in cell}
            decimal = dialect.decimal or detect_decimal(chain.from_iterable(sample))
            decimal = decimal or _get_default_decimal(separator, bool(dotted_columns), dialect.usual)
            columns = range(max(map(len, [names, *sample])))
            verbatim_columns = _find_column_indices(names, verbatim)
            text_columns = verbatim_columns if decimal else verbatim_columns | dotted_columns
            if separator == "space":
                verbatim_columns = verbatim_columns | {len(names) - 1}  # only short rows then end in NaN
            _read_rows(file, separator, start)  # pandas continues from this file position
            frame = pd.read_csv(
                file,
                sep=r"\s+" if separator == "space" else SEPARATORS[separator],
                names=columns,
                dtype=dict.fromkeys(text_columns, str),
                decimal="," if decimal == "comma" else ".",
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,
                na_values={
                    column: [""] if column in verbatim_columns else ["", *dialect.missing]
                    for column in columns
                },
            )
    except UnicodeError:
        raise UserError(
            f"{path} is not {dialect.encoding} text: save it as CSV UTF-8, or set {dialect.prefix}encoding "
            "(utf-8, cp1252 for Western Windows, gb18030 for Chinese, utf-16 for Excel's Unicode text)"
        ) from None
    except (csv.Error, pd.errors.ParserError) as error:
        cause = str(error).rpartition("C error: ")[2].strip()
        # pandas counts from the first row of data: its lines from 1, and its rows from 0.
        cause = re.sub(r"(line|row) (\d+)", lambda m: f"row {int(m[2]) + start + (m[1] == 'row')}", cause)
        raise UserError(f"{path} is not a regular table ({cause}): check its quotes and separators") from None
    require(isinstance(frame.index, pd.RangeIndex), f"{path} is not a regular table: check its separators")
    frame.index += start + 1
    dialect = replace(dialect, separator=separator, decimal=decimal, header=has_header)
    _check_row_lengths(path, frame, len(names), dialect)
    frame = frame.iloc[:, : len(names)].set_axis(names, axis=1)
    return Table(frame, str(path), dialect, (*remarks, *_check_unbalanced_quotes(frame, separator)))


def _read_rows(file: TextIO, separator: str, count: int) -> list[list[str]]:
    """Read `count` rows after any byte-order mark, and leave `file` positioned at their end."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)
    lines = iter(file.readline, "")
    if separator == "space":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return list(islice(csv.reader(lines, delimiter=SEPARATORS[separator], skipinitialspace=True), count))


def _detect_separator(file: TextIO, expected_names: Collection[str], usual: Dialect | None) -> str:
    def compute_score(separator: str) -> tuple[tuple[int, ...], bool]:
        try:
            rows = _read_rows(file, separator, HEADER_ROWS)
        except csv.Error:  # with a wrong separator, a field can outgrow the csv module's limit
            return (), False
        is_usual = bool(usual and usual.separator == separator)
        return score_separator(rows, expected_names, separator == "space"), is_usual

    return max(SEPARATORS, key=compute_score)


def _get_default_decimal(separator: str, has_points: bool, usual: Dialect | None) -> str | None:
    """Return the decimal separator if no cell implies one. With None, a cell like 1.234 is an error."""
    if usual and usual.decimal and usual.separator == separator:
        return usual.decimal
    if usual and usual.decimal == "comma":
        return None
    return "point" if has_points and separator == "comma" else None


def _find_column_indices(names: list[str], keys: set[str]) -> set[int]:
    """Return the indices of the columns that `keys` may select, by name or by position."""
    columns = {i for i, name in enumerate(names) if get_column_key(name) in keys or str(i + 1) in keys}
    return columns | {len(names) - 1} if "last" in keys else columns


def _check_row_lengths(path: Path, frame: pd.DataFrame, width: int, dialect: Dialect) -> None:
    if (is_too_long := frame.iloc[:, width:].notna().any(axis=1)).any():
        raise UserError(
            f"{path}, row {is_too_long.idxmax()}: it has more cells than the header's {width}: "
            f"name every column, quote cells that hold a separator, or set {dialect.prefix}separator"
        )
    if dialect.separator == "space":  # the missing cells of a short row cannot be identified
        is_too_short = frame[width - 1].isna() & frame.notna().any(axis=1)
        if is_too_short.any():
            raise UserError(
                f"{path}, row {is_too_short.idxmax()}: it has fewer cells than the table's {width}: "
                f"write NA for a missing value, quote cells with a space, or set {dialect.prefix}separator"
            )


def _check_unbalanced_quotes(frame: pd.DataFrame, separator: str) -> list[str]:
    """Return warnings about cells in which two unmatched quotes enclose several rows."""
    delimiter = None if separator == "space" else SEPARATORS[separator]
    checks = []
    for name, column in frame.select_dtypes(exclude=["number", "bool"]).items():
        multiline = column[column.astype(str).str.contains("\n", regex=False)]
        for row, cell in multiline.items():
            if len(cell.split(delimiter)) >= frame.shape[1]:
                lines = cell.count("\n") + 1
                checks.append(
                    f"{CHECK}a quote in row {row}, column {quote_cell(name)}, makes one cell of "
                    f"{lines:,} lines that look like rows; if it is a stray one, delete it"
                )
                break
    return checks


def _read_workbook(path: Path, dialect: Dialect, expected_names: Collection[str]) -> Table:
    from python_calamine import CalamineError  # not at the top: Python 3.12 would need it for every job

    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            has_many_sheets = len(book.sheet_names) > 1
            names = [
                name
                for name in book.sheet_names
                if normalize_name(dialect.sheet or name) == normalize_name(name)
            ]
            require(
                names,
                f"{path} has no sheet {quote_cell(dialect.sheet)}: use {join_names(book.sheet_names)}",
            )
            sheets = pd.read_excel(book, names, header=None, dtype=object, na_filter=False)
    except CalamineError as error:
        raise UserError(f"{path} is not a readable workbook ({error}): save it again") from None
    rows = {name: sheet[: 2 * HEADER_ROWS].to_numpy().tolist() for name, sheet in sheets.items()}
    tops = {name: find_first_row(rows[name], expected_names) for name in sheets}
    name = max(tops, key=lambda name: (tops[name].match_count, tops[name].width))
    match_count, width, _ = tops[name]
    require(width, f"{path} is empty: it needs a header and rows")
    candidates = [
        key for key, top in tops.items() if top.match_count == match_count and 2 * top.width > width
    ]
    sheet_notes = []
    if len(candidates) > 1 and dialect.usual and dialect.usual.sheet in candidates:
        name = dialect.usual.sheet
        sheet_notes = [
            f"{CHECK}read the sheet {quote_cell(name)}, as in training; {dialect.prefix}sheet chooses another"
        ]
    elif len(candidates) > 1 and (match_count or all(map(is_position, expected_names))):
        raise UserError(
            f"{path} has a matching table on the sheets {join_names(candidates)}: "
            f"choose one with {dialect.prefix}sheet"
        )
    names, has_header, start, remarks = detect_layout(rows[name], expected_names, dialect)
    body = sheets[name][start:]
    sample = body[: HEADER_ROWS + SAMPLE_CELLS // width].to_numpy().flat
    decimal = dialect.decimal or detect_decimal(sample)
    dialect = replace(dialect, decimal=decimal, header=has_header, sheet=name)
    frame = body.mask(body == "").infer_objects().set_axis(names, axis=1)
    frame.index += 1
    source = f"{path}, sheet {quote_cell(name)}" if has_many_sheets else str(path)
    return Table(frame, source, dialect, (*sheet_notes, *remarks))


def _clean_table(table: Table) -> Table:
    """Return `table` with normalised names, and without blank rows or blank, unnamed columns."""
    frame = table.frame
    check_size(table.source, *frame.shape)
    filled_rows, names = np.zeros(len(frame), bool), {}
    for position, (name, column) in enumerate(frame.items()):
        filled = column.notna().to_numpy(copy=True)
        if not types.is_numeric_dtype(column):  # it may hold spaces alone
            unchecked = filled & ~filled_rows
            filled[unchecked] = [bool(str(cell).strip()) for cell in column[unchecked].tolist()]
        filled_rows |= filled
        if normalize_label(name) or filled.any():
            names[position] = normalize_label(name) or f"{UNNAMED} {position + 1}"
    require(filled_rows.any(), f"{table.source} has no rows below its header: add some")
    if len(names) < frame.shape[1]:
        frame = frame.iloc[:, list(names)]
    frame = frame.set_axis(list(names.values()), axis=1)
    if not filled_rows.all():
        frame = frame[filled_rows]
    for position, cell in enumerate(frame.iloc[-1]):
        if _TOTAL_LABEL.fullmatch(normalize_name(cell)) and (frame.iloc[:, position] == cell).sum() == 1:
            raise UserError(
                f"{table.source}, row {frame.index[-1]}: {quote_cell(cell)} marks totals: delete the row"
            )
    return replace(table, frame=frame)
