"""Formats a table as text, CSV or LaTeX. User-supplied names are escaped, never interpreted."""

import csv
import io
import math
import re
import textwrap
import unicodedata
from collections.abc import Sequence
from typing import Any

from fracbp.file_io import escape_formula
from fracbp.report.blocks import Cell, ResultTable, Statistic
from fracbp.report.formatting import format_level, format_number, limit_precision

FAILURE_MARK = "†"


class BoldText(str):
    """The text of a cell that is set in bold."""


def format_headings(table: ResultTable) -> list[str]:
    """Return the headings, with the confidence level of each column that has intervals."""
    headings = []
    for index, heading in enumerate(table.columns):
        cells = (cell for row in table.rows if isinstance(cell := row[index], Statistic))
        levels = {format_level(cell.level) for cell in cells if _has_interval(cell)}
        headings.append(f"{heading} ({' or '.join(sorted(levels))} CI)" if levels else heading)
    return headings


def _has_interval(cell: Statistic) -> bool:
    return cell.interval is not None and not math.isnan(cell.interval[0])


def format_rows(table: ResultTable) -> list[list[str]]:
    rows = [list(map(_format_cell, row, table.columns.values())) for row in table.rows]
    for row, column in table.bold_cells:
        rows[row][column] = BoldText(rows[row][column])
    return rows


def _format_cell(cell: Cell, format_spec: str) -> str:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, Statistic):
        return _format_statistic(cell)
    return "–" if cell is None or math.isnan(cell) else format_number(cell, format_spec)


def _format_statistic(cell: Statistic) -> str:
    uncertainty = (cell.interval[1] - cell.interval[0]) / 2 if cell.interval else cell.std or math.nan
    format_spec = limit_precision(cell.format_spec, cell.value, uncertainty)
    value = _format_cell(cell.value, format_spec)
    text = value + FAILURE_MARK * cell.has_failures
    if cell.interval and _has_interval(cell):
        low, high = (format_number(bound, format_spec) for bound in cell.interval)
        text += f" ({low} to {high})"
    if cell.std is not None and not math.isnan(cell.std):
        std_spec = ".2g" if "e" in value else f",.{len(value.partition('.')[2])}f"  # the value's decimals
        text += f" ±{format_number(cell.std, std_spec)}"
    return text


def format_csv(table: ResultTable) -> str:
    """Format `table` as CSV, with numbers at full precision."""
    columns = {heading: [row[index] for row in table.rows] for index, heading in enumerate(table.columns)}
    expanded = [
        [name, *values]
        for heading, cells in [*columns.items(), *table.csv_columns.items()]
        for name, values in _expand_column(heading, cells).items()
    ]
    text = io.StringIO()
    rows = (map(_format_csv_cell, row) for row in zip(*expanded, strict=True))
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def _expand_column(name: str, cells: Sequence[Cell]) -> dict[str, list[Any]]:
    """Return the CSV columns of one table column: `NAME`, and `NAME low`, `high`, `level` or `sd`."""
    statistics = [cell if isinstance(cell, Statistic) else None for cell in cells]
    intervals = [each and each.interval for each in statistics]
    columns: dict[str, list[Any]] = {name: [c.value if isinstance(c, Statistic) else c for c in cells]}
    if any(intervals):
        columns[f"{name} low"] = [interval and interval[0] for interval in intervals]
        columns[f"{name} high"] = [interval and interval[1] for interval in intervals]
        columns[f"{name} level"] = [each and each.level for each in statistics]
    if any(map(_has_std, cells)):
        columns[f"{name} sd"] = [each and each.std for each in statistics]
    return columns


def _has_std(cell: Cell) -> bool:
    return isinstance(cell, Statistic) and cell.std is not None


def _format_csv_cell(cell: str | float | None) -> str | float | None:
    if isinstance(cell, str):
        return escape_formula(cell)
    return None if cell is None or math.isnan(cell) else cell


def split_columns(widths: list[float], max_width: float) -> list[list[int]]:
    """Group the column indices into parts that fit in `max_width`. Every part repeats column 0."""
    groups = [[0]]
    for index in range(1, len(widths)):
        if len(groups[-1]) > 1 and sum(widths[other] for other in groups[-1]) + widths[index] > max_width:
            groups.append([0])
        groups[-1].append(index)
    return groups


# LaTeX lengths are in points, at 8 pt type. The text area of an article is 345 pt wide and 550 pt high.
_MAX_WIDTH, _COLUMN_GAP = 343.0, 7.0
_MIN_TEXT_WIDTH, _MAX_TEXT_WIDTH = 70.0, 230.0  # of a column that is wrapped
_MAX_LINES = 40  # of one part
_BOLD_WIDTH_RATIO = 1.17

_SYMBOLS = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # at the start of a row, these two would be read as part of the \\ before
    "*": "{*}",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "ε": r"$\varepsilon$",
    "₁": r"$_1$",
    "₂": r"$_2$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$^\dagger$",
    "²": r"$^2$",
    "±": r"$\pm$",
    "−": "$-$",
    "×": r"$\times$",
    "…": r"\dots{}",
    "–": "--",
}
_NATIVE_CHARACTERS = "ßæÆøØłŁœŒ€£¥µ°³‘’“”—"  # supported by LaTeX since 2020
_ACCENTS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENT_COMMANDS = dict(zip(_ACCENTS, "`'^~=u.\"rHvc", strict=True))
_FALLBACK_MACRO = r"""% Names in other scripts need XeLaTeX or LuaLaTeX, and a font that has them.
% pdfLaTeX warns, and shows ? in their place.
\ifdefined\Umathcode\def\fracbpletter#1{#1}\else\def\fracbpletter#1{?}%
\PackageWarningNoLine{fracbp}{Names in other scripts show as ?: use XeLaTeX or LuaLaTeX}\fi"""


def format_latex(table: ResultTable) -> str:
    """Format `table` for an article, using only booktabs. Wrap its text, and split it if it is too large."""
    headings, rows = format_headings(table), format_rows(table)
    is_text = [not format_spec for format_spec in table.columns.values()]
    has_std = [any(_has_std(row[index]) for row in table.rows) for index in range(len(headings))]
    widths = _compute_column_widths(headings, rows, is_text, wraps=[False] * len(headings))
    if sum(widths) + _COLUMN_GAP * (len(widths) - 1) > _MAX_WIDTH:  # put each sd under its mean
        widths = _compute_column_widths(headings, rows, is_text, wraps=has_std)
    parts = []
    for group in split_columns([width + _COLUMN_GAP for width in widths], _MAX_WIDTH + _COLUMN_GAP):
        alignment = "".join("l" if is_text[index] else "r" for index in group)
        head = " & ".join(_build_cell(headings[i], widths[i], "b", is_text[i]) for i in group) + r" \\"
        opening = [rf"\noindent\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule", head, r"\midrule"]
        for page in _paginate_rows(rows, widths):
            cells = ([_build_cell(row[i], widths[i], "t", is_text[i]) for i in group] for row in page)
            body = [" & ".join(row) + r" \\" for row in cells]
            parts.append("\n".join([*opening, *body, r"\bottomrule", r"\end{tabular}"]))
    text = "\\par\\medskip\n".join(parts)
    macros = [_FALLBACK_MACRO] * (r"\fracbpletter" in text)
    size = rf"{{\footnotesize\setlength{{\tabcolsep}}{{{_COLUMN_GAP / 2}pt}}%"
    return "\n".join([f"% {table.caption}", size, *macros, text + r"\par}", ""])


def format_latex_paragraph(text: str) -> str:
    lines = textwrap.wrap(text, 100, break_long_words=False, break_on_hyphens=False)
    body = "\n".join("".join(map(_escape_character, line)) for line in lines)
    macros = [_FALLBACK_MACRO] * (r"\fracbpletter" in body)
    return "\n".join([*macros, r"\begin{sloppypar}", body, r"\end{sloppypar}", ""])


def _compute_column_widths(
    headings: list[str], rows: list[list[str]], is_text: list[bool], wraps: list[bool]
) -> list[float]:
    """Size numeric columns to fit, shrink text columns to the remainder, then widen columns for headings.

    A numeric column for which `wraps` is true fits only its longest word.
    """
    widths = []
    for index, heading in enumerate(headings):
        longest_word = max(map(_estimate_width, heading.split()), default=0)
        cells = [row[index] for row in rows]
        parts = [word for cell in cells for word in _split_words(cell)] if wraps[index] else cells
        cell_widths = map(_estimate_width, parts)
        widths.append(max([min(longest_word, _MIN_TEXT_WIDTH), *cell_widths]))
    limit = _MAX_TEXT_WIDTH
    available = _MAX_WIDTH - _COLUMN_GAP * (len(widths) - 1)
    while limit >= _MIN_TEXT_WIDTH:
        widths = [min(width, limit) if text else width for width, text in zip(widths, is_text, strict=True)]
        if sum(widths) <= available:
            break
        limit -= 5
    for index, heading in enumerate(headings):
        if sum(widths) - widths[index] + _estimate_width(heading) <= available:
            widths[index] = max(widths[index], _estimate_width(heading))
    return widths


def _estimate_width(text: str) -> float:
    """Return an upper bound on the width of `text` in Computer Modern."""

    def estimate_character(character: str) -> float:
        if character in " .,:;'()[]ijlf":
            return 3.4
        if character in "mwMW" or not character.isascii():
            return 8.8
        is_small = character.islower() or character.isdigit()
        return (4.8 if character in "bdhknpquvxy" else 4.3) if is_small else 7.1

    return sum(map(estimate_character, text)) * (_BOLD_WIDTH_RATIO if isinstance(text, BoldText) else 1)


def _split_words(text: str) -> list[str]:
    return [type(text)(word) for word in text.split()]


def _paginate_rows(rows: list[list[str]], widths: list[float]) -> list[list[list[str]]]:
    pages: list[list[list[str]]] = [[]]
    line_count = 0.0
    for row in rows:
        height = max(-(-_estimate_width(cell) // max(w, 1)) for cell, w in zip(row, widths, strict=True))
        if pages[-1] and line_count + height > _MAX_LINES:
            pages.append([])
            line_count = 0
        pages[-1].append(row)
        line_count += height
    return pages


def _build_cell(text: str, width: float, anchor: str, is_text: bool) -> str:
    def apply_weight(content: str) -> str:
        return rf"\textbf{{{content}}}" if isinstance(text, BoldText) else content

    if _estimate_width(text) <= width:
        return apply_weight("".join(map(_escape_character, text)))
    words = []
    for word in _split_words(text):
        parts = [type(word)(part) for part in re.split(r"(?<=[_/])", word)]
        pieces = word if any(_estimate_width(part) > width for part in parts) else parts
        words.append(r"\allowbreak{}".join("".join(map(_escape_character, piece)) for piece in pieces))
    ragged = r"\raggedright" if is_text else r"\raggedleft"
    return rf"\parbox[{anchor}]{{{width:.1f}pt}}{{{ragged}\strut {apply_weight(' '.join(words))}\strut}}"


def _escape_character(character: str) -> str:
    if character.isascii() or character in _NATIVE_CHARACTERS or character in _SYMBOLS:
        return _SYMBOLS.get(character, character)
    if match := re.fullmatch(f"([a-zA-Z])([{_ACCENTS}])", unicodedata.normalize("NFD", character)):
        return rf"\{_ACCENT_COMMANDS[match[2]]}{{{match[1]}}}"
    return rf"\fracbpletter{{{character}}}"
