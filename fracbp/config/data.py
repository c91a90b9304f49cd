"""The specifications of data sets and of their splits."""

import hashlib
import io
import math
from dataclasses import dataclass, fields
from pathlib import Path

from fracbp.config import validation
from fracbp.errors import UserError, require

DEFAULT_VALIDATION = 0.2
TASKS = ("auto", "regression", "classification")


@dataclass(frozen=True)
class DataSpec:
    """A data set for `fracbp.data.loading.load_dataset`. A built-in one needs only its `name`."""

    name: str = "boston"
    test: float | None = None  # None: the data set's predefined test set, else 0.2
    validation: float | None = None  # None: 0.2 if anything is tuned or searched, else no validation set
    drop: tuple[str, ...] = ()
    root: str | None = None

    def __post_init__(self) -> None:
        if self.test is not None:
            validation.check_fraction("dataset.test", self.test, or_zero=True)
        if self.validation is not None:
            validation.check_fraction("dataset.validation", self.validation, or_zero=True)

    @property
    def subject(self) -> str:
        """The name in messages."""
        return f"dataset={self.name}"


@dataclass(frozen=True, kw_only=True)
class InMemorySpec(DataSpec):
    """The settings of data that are given as objects: see `fracbp.data.adapters`.

    A subclass holds the rows, and a digest that identifies them in settings, keys and comparisons.
    """

    name: str = "arrays"
    source: str | None = None  # the call that returned them, under `dataset=custom`
    task: str = "auto"
    categorical: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    group: str | None = None
    time: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_choice("dataset.task", self.task, TASKS)
        _check_single_split(self.group, self.time)

    def reject_column_settings(self) -> None:
        for name in ("drop", "categorical", "keep", "group", "time"):
            require(
                not getattr(self, name), f"dataset.{name} names columns: give X as a DataFrame, or unset it"
            )


def _check_single_split(group: str | None, time: str | None) -> None:
    require(
        group is None or time is None,
        "dataset.group and dataset.time ask for different splits: keep one, and dataset.drop the other",
    )


@dataclass(frozen=True)
class Split:
    """`seed` fixes the test set. Fold number `fold` holds out the fraction `validation` of the rest."""

    seed: int = 0
    validation: float = 0.0
    fold: int = 0


@dataclass(frozen=True)
class SurfaceSpec(DataSpec):
    name: str = "surface"
    c3: float = 2.4 / math.sqrt(2)  # Zeng & Ran print 1.2
    grid: int = 5  # training points along each axis
    test_grid: int = 41

    def __post_init__(self) -> None:
        super().__post_init__()
        validation.check_positive("dataset.c3", self.c3, or_zero=True)
        require(self.c3 <= 1000, f"dataset.c3={self.c3} is out of range: use 0 to 1000")
        validation.check_integer("dataset.grid", self.grid, 2, 1000)
        validation.check_integer("dataset.test_grid", self.test_grid, 2, 1000)
        require(not self.drop, "dataset=surface needs both features: leave dataset.drop empty")


SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
MISSING_MARKS = ("NA", "N/A", "#N/A", "NaN", "NULL", "?")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")
MATLAB = (".mat",)
ARRAYS = (*MATLAB, ".npz", ".npy")
ARFF = (".arff",)
NOT_DELIMITED = (*WORKBOOKS, *PARQUET, *ARRAYS, *ARFF)  # a file with any other suffix is delimited text
COMPRESSED = (".gz", ".bz2", ".xz", ".zip")
MAX_FILE_BYTES = 2 * 2**30
MAX_WORKBOOK_BYTES = 100 * 2**20
MAX_CELLS = 200_000_000
PREPARATION = 3  # the version of feature encoding and splitting


@dataclass(frozen=True)
class Dialect:
    """The format of a table file. None means that it is detected from the file."""

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    missing: tuple[str, ...] = MISSING_MARKS
    header: bool | None = None  # whether a row names the columns
    usual: "Dialect | None" = None  # the training file's dialect, used where a new file is ambiguous
    prefix: str = ""  # of these settings' names in messages: `dataset.` or `--`

    def __post_init__(self) -> None:
        choices = {"separator": SEPARATORS, "decimal": ("point", "comma"), "dates": ("dmy", "mdy")}
        for name, options in choices.items():
            if getattr(self, name) is not None:
                validation.check_choice(self.prefix + name, getattr(self, name), options)
        require(self.header in (None, True, False), f"{self.prefix}header={self.header}: use true or false")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise UserError(
                f"{self.prefix}encoding={self.encoding} is unknown: use one like utf-8, cp1252 or gb18030"
            ) from None


@dataclass(frozen=True)
class TableSpec(DataSpec):
    name: str = "table"
    path: str | None = None
    target: tuple[str, ...] = ()
    task: str = "auto"
    test_path: str | None = None
    group: str | None = None  # rows with equal values in this column stay on one side of every split
    time: str | None = None  # the latest rows by this column form the validation and test sets
    categorical: tuple[str, ...] = ()  # columns whose numbers are codes
    missing: tuple[str, ...] = MISSING_MARKS
    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    sheet: str | None = None
    header: bool | None = None
    keep: tuple[str, ...] = ()  # columns that would otherwise be dropped as row counters
    preparation: int | None = None  # filled in: the output directory's version, or else the latest
    digest: str | None = None  # of the files' contents; filled in, so that edited data is another job

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.path, "dataset.path is not set: give a table file, such as a CSV file")
        require(self.target, "dataset.target is not set: name the column to predict")
        validation.check_choice("dataset.task", self.task, TASKS)
        require(
            self.task != "classification" or len(self.target) == 1,
            "dataset.task=classification takes one target: train a model for each",
        )
        if self.preparation is None:
            object.__setattr__(self, "preparation", PREPARATION)
        validation.check_integer("dataset.preparation", self.preparation, 1, PREPARATION)
        _check_single_split(self.group, self.time)
        require(
            self.test is None or self.test_path is None,
            "dataset.test would be ignored beside dataset.test_path: drop one of them",
        )
        self.get_dialect()
        has_text_file = any(get_format_suffix(path) not in NOT_DELIMITED for path in self.files)
        for name in ("separator", "encoding"):
            require(
                has_text_file or getattr(self, name) == getattr(Dialect, name),
                f"dataset.{name} would be ignored, as {self.path} is not delimited text: drop it",
            )
        object.__setattr__(self, "digest", self.compute_checked_digest())

    @property
    def files(self) -> list[Path]:
        return [Path(path).expanduser() for path in (self.path, self.test_path) if path]

    def get_dialect(self) -> Dialect:
        common = {item.name: getattr(self, item.name) for item in fields(Dialect) if hasattr(self, item.name)}
        return Dialect(**common, prefix="dataset.")

    def compute_checked_digest(self) -> str:
        digests = []
        for path in self.files:
            check_file(path)
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
        digest = "sha256-" + "-".join(digests)
        require(
            self.digest in (None, digest),
            f"{' or '.join(map(str, self.files))} has changed since this job was set up: "
            "start it again, with dataset.digest unset",
        )
        return digest


def get_default_preparation(revision: int) -> int:
    """Return the version of preparation that goes with `train.revision`."""
    return PREPARATION if revision >= 4 else 2


def get_format_suffix(path: Path) -> str:
    """Return the suffix that selects the reader. Only delimited text and ARFF may be compressed."""
    suffix, inner_suffix = path.suffix.lower(), Path(path.stem).suffix.lower()
    return inner_suffix if suffix in COMPRESSED and inner_suffix in ARFF else suffix


def check_size(source: str, row_count: int, column_count: int) -> None:
    require(
        row_count * column_count <= MAX_CELLS,
        f"{source} has {row_count:,} × {column_count:,} values, over the limit of {MAX_CELLS:,}: "
        "keep fewer rows or columns",
    )


def check_file(path: Path) -> None:
    require(path.is_file(), f"{path} is not a file: check the path")
    size, limit = path.stat().st_size, MAX_FILE_BYTES
    if path.suffix.lower() in WORKBOOKS:
        limit = MAX_WORKBOOK_BYTES
    require(size, f"{path} is empty: it needs a header and rows")
    require(
        size <= limit,
        f"{path} has {size / 2**20:,.0f} MiB, over the limit of {limit // 2**20:,}: "
        "keep fewer rows or columns, or save it as Parquet",
    )
