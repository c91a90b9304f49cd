"""The building blocks of a report. Plots are not rendered until the page is written."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fracbp.report.statistics import ClaimStatus

if TYPE_CHECKING:
    from fracbp.report.plots.style import Drawing


@dataclass(frozen=True)
class Statistic:
    """An estimate with its confidence interval or its standard deviation. Only CSV splits it into columns."""

    value: float
    format_spec: str
    interval: tuple[float, float] | None = None
    level: float = math.nan  # of `interval`; the column's heading states it
    std: float | None = None
    has_failures: bool = False  # the mean includes the imputed score of a failed seed


Cell = str | int | float | Statistic | None  # of a table


@dataclass(frozen=True)
class ResultTable:
    name: str  # the stem of its file names
    caption: str
    columns: dict[str, str]  # the format spec by heading; empty for text
    rows: Sequence[Sequence[Cell]]
    folded: bool = False  # initially hidden on the page; long tables always are
    csv_columns: Mapping[str, Sequence[Cell]] = field(default_factory=dict)  # only in the CSV file
    bold_cells: Collection[tuple[int, int]] = ()  # (row, column) indices of the best values


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    draw: Callable[["Drawing"], None]


@dataclass(frozen=True)
class Claim:
    """A statement that is tested against the runs."""

    text: str
    status: ClaimStatus
    evidence: Sequence[str]


@dataclass(frozen=True)
class Claims:
    name: str
    caption: str
    claims: Sequence[Claim]


@dataclass(frozen=True)
class Highlights:
    """Named values that are shown in large type."""

    values: dict[str, str]


@dataclass(frozen=True)
class Paragraph:
    """Text that is also exported as LaTeX."""

    name: str
    text: str


Block = ResultTable | Plot | Claims | Highlights | Paragraph | str


@dataclass
class Section:
    title: str
    finding: str = ""  # a clause that follows "On Boston, "
    blocks: list[Block] = field(default_factory=list)
    summary: str = ""  # `finding` without its numbers, for a page with several data sets
    footnote: str = ""
    folded: bool = False  # initially hidden on screen, and always printed

    @property
    def claims(self) -> list[Claim]:
        return [claim for block in self.blocks if isinstance(block, Claims) for claim in block.claims]
