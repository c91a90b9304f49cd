"""In-memory records of runs, and their lazily loaded curves, predictions and tuning candidates."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fracbp.config.model import Width
from fracbp.config.optimizer import is_auto
from fracbp.search.width import Round
from fracbp.storage.metrics import ERROR, MetricDefinition, MetricSet
from fracbp.storage.result import DETAILS_FILE, TRIALS_FILE, ArchitectureRecord, BaselineKey, JobResult
from fracbp.storage.tables import read_trials

Metrics = dict[str, float]  # NaN where the record has null


@dataclass(frozen=True)
class Search:
    widths: dict[int, Metrics]  # in the order tried
    rounds: list[Round]
    best: int
    choice: str
    reason: str


@dataclass(frozen=True)
class Holdout:
    """How the seeds get their test sets: each draws `row_count` rows from the same `pool_size` rows."""

    row_count: int
    pool_size: int | None  # equal to `row_count` for a fixed test set; None if each seed draws fresh data

    @property
    def is_resplit(self) -> bool:
        return self.pool_size is not None and self.pool_size > self.row_count

    def count_rows(self, seed_count: int) -> int:
        """Return the expected number of distinct test rows in `seed_count` seeds."""
        if self.pool_size is None:
            return self.row_count * seed_count
        return round(self.pool_size * (1 - (1 - self.row_count / self.pool_size) ** seed_count))


@dataclass(frozen=True)
class SeedResult:
    """The result of one replicate. `metrics` has keys like `test_r2`, and holds the effective values."""

    status: str
    hidden: Width | None  # None for a task whose model takes no `hidden`
    lr: float
    metrics: Metrics
    validation_error: float | None = None  # None without a validation set; NaN after a failure
    training_count: int = 1
    failed_tuning_count: int = 0
    search: Search | None = None
    notes: tuple[str, ...] = ()
    control: "Control | None" = None
    step_cost: tuple[int, int] | None = None  # operations and buffers per weight
    candidates: tuple[float, ...] = ()  # their errors, in the order tried; inf after a failure
    baseline_metrics: dict[str, Metrics] = field(default_factory=dict)  # test scores on this seed's split
    tuned: Metrics | None = None  # the selected values of the `auto` hyperparameters; None in format 1
    architecture: ArchitectureRecord | None = None  # the choice of bins and depth
    equal_widths: tuple[int, int] | None = None  # the range of widths that match the best one
    positive_control: Metrics = field(default_factory=dict)  # `metrics` after a twentieth of the steps
    blocks: dict[str, list[float]] = field(default_factory=dict)  # `rows` and a test metric, by block of rows
    candidate_fidelity: float = 1.0  # the length of the trials of `candidates`; below 1 if they were screened


@dataclass(frozen=True)
class Control:
    """The result of a step-size-matched control, and the schedule that it replays."""

    result: SeedResult
    steps: list[float]
    ratios: list[float]
    optimizer: str = ""  # the reference optimizer's name; empty before revision 4


@dataclass(frozen=True)
class Importance:
    """The first seed's metrics on `row_count` rows of `split`: with all features, and without each."""

    split: str
    row_count: int
    column_count: int  # of the whole table; if it is very wide, only some columns are measured
    full_metrics: Metrics  # `error`, and `accuracy` for classification
    ablated_metrics: dict[str, Metrics]


@dataclass(eq=False)
class Run:
    """The results of one configuration. Jobs that differ only in their seeds are pooled into one run."""

    settings: dict[str, Any]
    seeds: dict[int, SeedResult]
    deviation: float | None = None  # the targets' standard deviation; None unless for regression
    directories: list[Path] = field(default_factory=list)
    platforms: list[str] = field(default_factory=list)
    notes: tuple[str, ...] = ()  # how the data was interpreted
    label: str | None = None
    side: str | None = None
    majority: float | None = None  # the fraction of rows in the majority class
    checks: tuple[str, ...] = ()  # warnings about the data
    outputs: int = 1
    importance: Importance | None = None
    metric_set: MetricSet = field(default_factory=MetricSet)
    has_data: bool = True  # False for a task with `data=None`
    search_space: dict[str, tuple[float, float]] = field(default_factory=dict)  # tuning ranges, except lr's
    holdout: Holdout | None = None  # None without test rows

    @property
    def is_task(self) -> bool:
        return self.metric_set.is_task

    @property
    def objective(self) -> MetricDefinition:
        """The metric that tuning optimises. A data set's `error` has the title of what it measures there."""
        if self.is_task:
            return self.metric_set.objective
        title = "RMSE" if self.outputs == 1 else "standardised RMSE"
        return replace(ERROR, title="root Brier score" if self.deviation is None else title)

    @property
    def training_objective(self) -> MetricDefinition:
        return self.metric_set.training_objective if self.is_task else self.objective

    @property
    def baseline_names(self) -> dict[BaselineKey, str]:
        """The names, with their articles, of the simple models that a data set's scores are compared with."""
        constant = "the majority-class baseline" if self.deviation is None else "the mean baseline"
        return {"constant": constant, "linear": "a linear model"}

    @property
    def has_width(self) -> bool:
        return self.first_seed.hidden is not None

    @property
    def is_custom(self) -> bool:
        """Whether the optimizer is user-defined, so that its setting names have no built-in meaning."""
        return "optimizer._target_" in self.settings

    @property
    def alpha(self) -> float | None:
        """The order of a built-in optimizer."""
        alpha = self.settings.get("optimizer.alpha")
        return None if self.is_custom or is_auto(alpha) else alpha

    @property
    def tuned_fields(self) -> list[str]:
        """The tuned hyperparameters, like `lr`. A custom class may accept a literal `auto`, which is not."""
        fields = ["lr"] * (self.settings.get("optimizer.lr") == "auto") + list(self.first_seed.tuned or ())
        return list(dict.fromkeys(fields))

    def get_tuned_values(self, seed: SeedResult) -> Metrics:
        """Return the values of the tuned hyperparameters in the final network of `seed`."""
        values = (seed.tuned or {}) | {"lr": seed.lr}
        return {name: values.get(name, math.nan) for name in self.tuned_fields}

    @property
    def failed_count(self) -> int:
        return sum(seed.status != "ok" for seed in self.seeds.values())

    @property
    def first_seed(self) -> SeedResult:
        return next(iter(self.seeds.values()))


@dataclass
class Records:
    root: Path
    runs: list[Run] = field(default_factory=list)
    directories: list[Path] = field(default_factory=list)  # of all the jobs
    results: dict[Path, JobResult] = field(default_factory=dict)  # by job directory
    unfinished: list[str] = field(default_factory=list)
    superseded: list[str] = field(default_factory=list)  # a message for each job whose code was since edited
    problems: list[str] = field(default_factory=list)


def remove_control_characters(text: str) -> str:
    """Replace control characters, which would corrupt an SVG file or be executed by a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


Curve = tuple[np.ndarray, np.ndarray]  # steps, values


@dataclass(frozen=True)
class Predictions:
    """The first seed's test predictions. For classification, `actual` and `predicted` index `names`."""

    names: list[str]
    actual: np.ndarray
    predicted: np.ndarray
    std: np.ndarray | None = None
    inputs: np.ndarray | None = None  # only for the surface data set, with its training `samples`
    samples: np.ndarray | None = None


@dataclass(frozen=True)
class Candidate:
    """Hyperparameter values that the tuner tried in the first seed."""

    width: str  # like 8, or [32, 16]; empty if the model has none
    values: dict[str, float]
    error: float  # the mean validation error over the folds; NaN if one failed
    is_stable: bool | None = None  # as the tuner judged it; None if that is not recorded


@dataclass(frozen=True)
class Trajectory:
    """The first seed's iterates on a function of two variables, and the loss on a grid around them."""

    points: np.ndarray  # [iterates, 2], from the initial one to the last finite one
    grid_x: np.ndarray
    grid_y: np.ndarray
    losses: np.ndarray  # [y, x]; NaN outside the function's domain


@dataclass
class Details:
    curves: dict[str, list[Curve]] = field(default_factory=dict)  # a tag's curve in each seed
    predictions: Predictions | None = None
    trajectory: Trajectory | None = None
    seconds: float = math.nan  # one network's fraction of the time of the group in which it trained
    step_ratio: float = math.nan  # a step's time over SGD's: see `jobs.step_cost`. NaN outside a comparison
    sgd_step_seconds: float = math.nan
    state_bytes: float = math.nan  # of the optimizer's state
    parameter_bytes: float = math.nan
    candidates: list[Candidate] = field(default_factory=list)  # of the first seed, trained at full length
    screened: list[Candidate] = field(default_factory=list)  # trained on a shortened schedule


class Archive:
    """Loads and caches each run's `Details`, and appends read errors to `problems`."""

    def __init__(self, problems: list[str]) -> None:
        self.problems = problems
        self.cache: dict[Run, Details] = {}

    def read_all(self, runs: Iterable[Run]) -> None:
        for run in runs:
            self[run]

    def __getitem__(self, run: Run) -> Details:
        if run not in self.cache:
            details = self.cache[run] = Details()
            for directory in reversed(run.directories):  # so that the first job's predictions are kept
                try:
                    _load_details(details, directory / DETAILS_FILE)
                except (OSError, ValueError, LookupError, TypeError, EOFError, BadZipFile):
                    effect = "its curves and predictions are not shown"
                    self.problems.append(f"{directory / DETAILS_FILE} is missing or damaged: {effect}")
            if run.tuned_fields and run.directories:
                try:
                    details.candidates, details.screened = _read_candidates(run)
                except (OSError, ValueError, LookupError, TypeError, csv.Error):
                    path = run.directories[0] / TRIALS_FILE
                    self.problems.append(f"{path} is missing or damaged: its tuning is not shown")
        return self.cache[run]


def _read_candidates(run: Run) -> tuple[list[Candidate], list[Candidate]]:
    """Return the first seed's full-length and screened candidates.

    In format 1, a tuning trial without a fold was a retried final network.
    """
    seed, folds = str(next(iter(run.seeds))), defaultdict(list)
    for row in read_trials(run.directories[0]):
        if (row["role"], row["seed"]) == ("probe", seed) and row["fold"]:
            values = tuple(float(row.get(f"optimizer.{name}") or row[name]) for name in run.tuned_fields)
            folds[row["hidden"], values, float(row.get("fidelity") or 1) < 1].append(row)
    full_length: list[Candidate] = []
    screened: list[Candidate] = []
    for (width, values, is_screened), rows in folds.items():
        errors = (row["validation_error"] if row["status"] == "ok" else "" for row in rows)
        candidate = Candidate(
            remove_control_characters(width),
            dict(zip(run.tuned_fields, values, strict=True)),
            fmean(float(error or "nan") for error in errors),
            any(row["is_stable"] == "True" for row in rows) if rows[0].get("is_stable") else None,
        )
        (screened if is_screened else full_length).append(candidate)
    return full_length, screened


def _load_details(details: Details, path: Path) -> None:
    with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
        arrays = dict(archive)
    for tag, seeds in zip(arrays["tags"], arrays["curves"].astype(float), strict=True):
        curves = [(arrays["steps"][np.isfinite(values)], values[np.isfinite(values)]) for values in seeds]
        details.curves[str(tag)] = curves + details.curves.get(str(tag), [])
    details.seconds = float(arrays["seconds"].mean())
    if "step_ratio_and_sgd_seconds" in arrays:
        details.step_ratio, details.sgd_step_seconds = map(float, arrays["step_ratio_and_sgd_seconds"])
        details.state_bytes, details.parameter_bytes = map(float, arrays["state_and_parameter_bytes"])
    if "contour_loss" in arrays:
        indices = [arrays["tags"].tolist().index(f"trajectory/{axis}") for axis in "xy"]
        points = np.vstack([arrays["contour_start"], arrays["curves"][indices, 0].T])
        grid = (arrays[f"contour_{name}"] for name in ("x", "y", "loss"))
        details.trajectory = Trajectory(points[np.isfinite(points).all(1)], *grid)
    if "actual" in arrays:
        key = "classes" if "classes" in arrays else "targets"
        names = [remove_control_characters(str(name)) for name in arrays[key]]
        optional = {name: arrays.get(name) for name in ("std", "inputs", "samples")}
        details.predictions = Predictions(names, arrays["actual"], arrays["predicted"], **optional)
