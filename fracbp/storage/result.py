"""`result.json`: its schema, reader, writer and metrics, and a run directory's file names. It needs no torch.

Every key is part of the stored format, which docs/run-folder.md describes. Earlier formats lack those that
are `NotRequired`. A number that is not finite is stored as None.
"""

__lazy_modules__ = ["numpy"]

import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NotRequired, TypedDict, cast

import numpy as np

from fracbp.storage.formats import Settings, create_corruption_error, read_record
from fracbp.storage.manifest import FileManifest
from fracbp.storage.migrations.format_1 import add_majority_fraction, is_format_1

RESULT_FILE = "result.json"
REOPENED_FILE = ".reopened"  # exists while seeds are being added to a result
TRIALS_FILE = "trials.csv"
DETAILS_FILE = "details.npz"
EVENTS_DIRECTORY = "tensorboard"
ERROR_FILE = "error.txt"
REPORT_FILE = "report.html"
REPORT_LOCK = "report/.lock"

SPLIT_NAMES = ("train", "validation", "test")
HIGHER_IS_BETTER = ("accuracy", "r2")
BaselineKey = Literal["constant", "linear"]
BASELINE_NAMES: tuple[BaselineKey, ...] = ("constant", "linear")
_MIN_IMPROVEMENT = 0.01  # the relative reduction of the error that beats a baseline

Scores = dict[str, dict[str, float]]  # by model, then by metric
Metrics = dict[str, Any]  # a number or None for each metric; if nested, a dict of them for each split


class BaselineComparison(TypedDict, total=False):
    """Each baseline's mean test scores, and the simplest unbeaten baseline. It has all keys or none."""

    constant: dict[str, float]
    linear: dict[str, float]
    no_better_than: BaselineKey | None


class RoundRecord(TypedDict):
    a: int
    c: int
    d: int
    b: int
    signs: str


class SearchRecord(TypedDict):
    name: str
    rounds: list[RoundRecord]
    widths: list[Metrics]  # `hidden`, `lr`, `score`, `standard_error`, and each metric's mean
    best: int
    choice: str
    reason: str


class ArchitectureRecord(TypedDict):
    bins: int | None
    depth: int
    margin: float  # the reduction of the first candidate's `error` that the best other one must exceed
    min_improvement: float  # `margin` is at least this fraction of that error
    min_standard_errors: float  # and this many standard errors of the reduction
    candidates: list[Metrics]  # each with `bins`, `depth`, `hidden` and its validation `error`


class TwinRecord(TypedDict):
    status: str
    metrics: Metrics
    untrained: NotRequired[Metrics]  # as in `SeedRecord`
    blocks: NotRequired[dict[str, list[float]]]  # as in `SeedRecord`
    steps: list[float]
    ratios: list[float]
    # Without these, the control is the method's chain without its fractional transforms, at the same `lr`.
    optimizer: NotRequired[str]  # a value of `twin=NAME`, or the transforms of a chain, like `Momentum`
    lr: NotRequired[float]  # the chosen learning rate, which `ratios` multiply
    lr_scale: NotRequired[float]  # the control's step norms over the method's: 1, 1/2, 1/4, …
    candidates: NotRequired[list[dict[str, float | None]]]  # `lr` and `validation_error`; None if it failed


class ScreeningRecord(TypedDict):
    """The candidates that were trained on short schedules."""

    fidelity: float  # their length, as a fraction of the full length
    errors: list[float | None]


class _CommonKeys(TypedDict):  # of a seed and of a job
    status: str
    hidden: int | list[int] | None  # None for a task whose model takes no `hidden`
    lr: float | None
    metrics: Metrics
    validation_error: float | None
    search: SearchRecord | None


class SeedRecord(_CommonKeys):
    seed: int
    tuned: NotRequired[dict[str, float]]
    architecture: NotRequired[ArchitectureRecord]  # under `search.architecture`
    equal_widths: NotRequired[list[int] | None]
    simple_models: NotRequired[Scores]
    untrained: NotRequired[Metrics]  # for a task: the scores before the first step, nested like `metrics`
    positive_control: NotRequired[Metrics]  # the held-out scores after a twentieth of the steps, nested too
    blocks: NotRequired[dict[str, list[float]]]  # `rows` and a metric like `test_r2`, by block of test rows
    validated: bool
    trainings: int
    failed_probes: int
    notes: list[str]
    candidates: NotRequired[list[float | None]]  # the errors of those that were trained in full
    screening: NotRequired[ScreeningRecord]
    step_cost: NotRequired[dict[str, int] | None]  # `operations` and `buffers`
    twin: NotRequired[TwinRecord | None]


class MetricRecord(TypedDict):
    name: str
    maximize: bool
    margin: float | None


class TaskRecord(TypedDict):
    name: str
    metrics: list[MetricRecord]  # the first one is used for tuning and for the verdict


class HoldoutRecord(TypedDict):
    rows: int  # of the first seed's test set
    pool: int | None  # the rows from which all seeds draw theirs; None if each seed has fresh data


class DataRecord(TypedDict):
    """A task has only `task`, `holdout` and `rows`: its counts of inputs and outputs are 0."""

    task: NotRequired[TaskRecord]
    holdout: NotRequired[HoldoutRecord | None]  # None without test rows
    rows: int
    inputs: int
    outputs: int
    notes: list[str]
    checks: NotRequired[list[str]]
    deviation: float | None  # a constant prediction's RMSE; None for classification
    majority: float | None  # a constant prediction's accuracy; None for regression


class FeatureScores(TypedDict):
    rows: int
    columns: int
    whole: dict[str, float]
    without: dict[str, dict[str, float]]  # by column


class ImportanceRecord(FeatureScores):
    part: str


class JobResult(_CommonKeys):
    """The contents of `result.json`. `hidden`, `lr`, `search` and `importance` are the first seed's."""

    format: int
    spread: Metrics
    simple_models: NotRequired[BaselineComparison]
    replicates: list[SeedRecord]
    data: DataRecord
    settings: Settings
    versions: dict[str, str]
    device: str
    importance: NotRequired[ImportanceRecord | None]
    search_space: NotRequired[dict[str, list[float]]]  # the bounds of each tuned hyperparameter but `lr`


def find_events_file(directory: Path) -> str:
    """Return the name of the job's event file in `directory`: the existing one, or else a new one.

    A new name holds the time. A running TensorBoard would ignore a new file under the name of a deleted one.
    """
    pattern = EVENTS_DIRECTORY + "/events.out.tfevents.{}.fracbp"
    names = (path.relative_to(directory).as_posix() for path in directory.glob(pattern.format("*")))
    return max(names, default=pattern.format(f"{time.time():.6f}"))


def write_result(manifest: FileManifest, result: JobResult) -> None:
    """Write `result.json` atomically, as strict JSON."""
    manifest.write(RESULT_FILE, json.dumps(result, indent=1, allow_nan=False, ensure_ascii=False) + "\n")


def read_result(directory: Path) -> JobResult:
    """Read `result.json`, upgraded to the current format. The types of its values are not validated."""
    path = directory / RESULT_FILE
    record = read_record(path)
    try:
        if is_format_1(record):
            add_majority_fraction(record, directory / DETAILS_FILE)
            if record["status"] != "ok":  # format 1 excluded diverged models from the means
                record["metrics"], record["spread"] = aggregate_metrics(record["replicates"], record["data"])
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise create_corruption_error(path) from None
    return cast(JobResult, record)


def get_effective_metrics(replicate: SeedRecord | TwinRecord, data: DataRecord) -> Metrics:
    """Return a seed's flattened metrics as they enter a mean, imputed if it failed."""
    metrics = flatten_metrics(replicate["metrics"])
    if replicate["status"] == "ok":
        return metrics
    if "task" in data:
        return metrics | _impute_task_scores(metrics, flatten_metrics(replicate["untrained"]), data["task"])
    for name, constant in _get_constant_scores(data).items():
        for key in metrics.keys() & {f"{split_name}_{name}" for split_name in SPLIT_NAMES}:
            metrics[key] = impute_failed_score(metrics[key], constant, name in HIGHER_IS_BETTER)
    return metrics


def _impute_task_scores(metrics: Metrics, untrained: Metrics, task: TaskRecord) -> Metrics:
    """Return a failed model's scores: never dropped, and no worse than those of the untrained model."""
    maximized = {
        f"{part}_{each['name']}" for each in task["metrics"] if each["maximize"] for part in SPLIT_NAMES
    }
    return {
        key: impute_failed_score(metrics.get(key), score, key in maximized - {"train_loss"})
        for key, score in untrained.items()
        if score is not None
    }


def aggregate_metrics(replicates: Sequence[SeedRecord], data: DataRecord) -> tuple[Metrics, Metrics]:
    """Return the `metrics` (means) and the `spread` (standard deviations) of `result.json`."""
    values: dict[str, list[float]] = {}
    for replicate in replicates:
        for name, value in get_effective_metrics(replicate, data).items():
            values.setdefault(name, []).extend([] if value is None else [value])
    means = {name: fmean(samples) if samples else None for name, samples in values.items()}
    stds = {name: compute_std(samples) for name, samples in values.items()}
    return nest_metrics(means), nest_metrics(stds)


def _get_constant_scores(data: DataRecord) -> dict[str, float]:
    outputs, rmse = data["outputs"], data["deviation"]
    if rmse is None:  # `error` is that of uniform probabilities
        return {"accuracy": cast(float, data["majority"]), "error": math.sqrt(outputs - 1) / outputs}
    return {"r2": 0.0, "rmse": rmse, "error": rmse if outputs == 1 else 1.0}


def flatten_metrics(metrics: Metrics) -> Metrics:
    """Flatten the splits: `metrics["test"]["r2"]` becomes `test_r2`."""
    flat: Metrics = {}
    for key, value in metrics.items():
        if key in SPLIT_NAMES:
            flat |= {f"{key}_{name}": metric for name, metric in value.items()}
        else:
            flat[key] = value
    return flat


def nest_metrics(metrics: Metrics) -> Metrics:
    """Nest by split: `test_r2` becomes `["test"]["r2"]`. Other metrics stay at the top level."""
    by_split: Metrics = {}
    for key, value in metrics.items():
        split_name, _, name = key.partition("_")
        if split_name in SPLIT_NAMES:
            by_split.setdefault(split_name, {})[name] = value
        else:
            by_split[key] = value
    return by_split


def impute_failed_score(value: float | None, constant: float, maximize: bool) -> float:
    """Return a failed model's score: never dropped, and no worse than that of a `constant` prediction."""
    if value is None or math.isnan(value):
        return constant
    return max(value, constant) if maximize else min(value, constant)


def compute_std(values: Sequence[float]) -> float | None:
    """Return the sample standard deviation, or None if it is undefined or not finite."""
    if len(values) < 2:
        return None
    with np.errstate(all="ignore"):
        std = float(np.std(values, ddof=1))
    return std if math.isfinite(std) else None


def compare_with_baselines(metrics: Sequence[Metrics], scores: Sequence[Scores]) -> BaselineComparison:
    """Compare the mean test score of a job with those of the baselines.

    For each seed, `metrics` has the result of `get_effective_metrics`, and `scores` those of the baselines.
    The result is empty if a seed has no baseline scores.
    """
    if not all(scores):
        return {}
    means = {
        name: {metric: _compute_mean([seed[name][metric] for seed in scores]) for metric in scores[0][name]}
        for name in BASELINE_NAMES
    }
    metric = "rmse" if "rmse" in means["constant"] else "accuracy"

    def convert_to_error(score: float) -> float:
        return score if metric == "rmse" else 1 - score

    model_error = convert_to_error(_compute_mean([seed.get(f"test_{metric}") for seed in metrics]))
    limits = {name: (1 - _MIN_IMPROVEMENT) * convert_to_error(means[name][metric]) for name in BASELINE_NAMES}
    unbeaten = [name for name, limit in limits.items() if not model_error < limit]
    simplest = unbeaten[0] if unbeaten else None
    return {"constant": means["constant"], "linear": means["linear"], "no_better_than": simplest}


def _compute_mean(values: Sequence[float | None]) -> float:
    return fmean(math.nan if value is None else value for value in values)
