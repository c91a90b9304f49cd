"""Writes a job's TensorBoard run, during training and from its result."""

__lazy_modules__ = ["fracbp.engine.scheduler"]

import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from threading import Event, Lock, Thread
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.cost_model import count_steps
from fracbp.engine.evaluation import Curves
from fracbp.engine.scheduler import Training, TrainingTask
from fracbp.errors import UserError
from fracbp.monitoring.candidates import CandidateTracker
from fracbp.monitoring.event_file import (
    EventLog,
    Point,
    append_events,
    build_histogram,
    create_events,
    create_hparams_event,
    create_restart_events,
    read_events,
    replace_events,
)
from fracbp.storage.directory import Job
from fracbp.storage.manifest import FileManifest
from fracbp.storage.metrics import MetricSet
from fracbp.storage.result import SPLIT_NAMES, JobResult, flatten_metrics
from fracbp.storage.tables import Arrays

LIVE_GROUPS = ("search/", "seeds/", "histograms/")  # written only during training
# HParams sorts this before `curves/`, whereas the dashboard of scalars sorts it after.
SUMMARY_GROUP = "curves-summary/"
MONITOR_INTERVAL = 2.0  # seconds between observations of a task, and between writes
WORK_PER_OBSERVATION = 60.0  # limits monitoring to 1/60 of the time
WRITE_SECONDS = 3e-4  # the time to write one job's new points
HISTOGRAM_COUNT = 25
MAX_HISTOGRAM_VALUES = 5_000  # a larger tensor is sampled at even intervals

Curve = dict[int, float]  # by step, in ascending order
TrialCurves = tuple[Trial, Curves]


def _get_headline_tags(metric_set: MetricSet) -> dict[str, str]:
    """Return the tag of each main curve's copy. TensorBoard expands the first two groups of the alphabet."""
    name = metric_set.objective.name
    tags = ["train/loss", f"validation/{name}", f"test/{name}"]
    tags += [] if metric_set.is_task else ["test/accuracy", "test/r2"]
    return {tag: f"curves/{tag.replace('/', '_')}" for tag in tags}


def write_tensorboard(manifest: FileManifest, result: JobResult, details: Arrays) -> None:
    """Complete the live curves from `result` and `details`. Replace those that disagree with them."""
    written, now = read_events(manifest), time.time()
    curves = _build_result_curves(result, details)
    logged = defaultdict(list)
    for point in written.points:
        logged[point.tag].append(point)
    kept = {
        tag: points
        for tag, points in logged.items()
        if tag.startswith(LIVE_GROUPS) or _is_curve_prefix(points, curves.get(tag, {}))
    }
    new_points = []
    for tag, curve in curves.items():
        last_step = kept[tag][-1].step if tag in kept else -1
        new_points += [Point(tag, step, value, now) for step, value in curve.items() if step > last_step]
    all_points = [point for points in kept.values() for point in points] + new_points

    row = create_hparams_event(manifest.directory, result)
    if len(kept) == len(logged):
        append_events(manifest, [*create_events(new_points), row])
    else:
        append_events(manifest, [*create_restart_events(), *create_events(all_points), row])
    if written.has_hparams:  # the job gained seeds, and TensorBoard would keep the file's first row
        replace_events(manifest, [*create_events(all_points), row])


def _is_curve_prefix(points: list[Point], curve: Curve) -> bool:
    """Return whether `points` are a prefix of `curve`. They may have extra steps between the curve's."""
    values, last_step = {point.step: point.value for point in points}, points[-1].step
    if last_step > max(curve, default=-1):
        return False
    return values == curve or all(
        _is_close(values.get(step), value) for step, value in curve.items() if step <= last_step
    )


def _is_close(logged: Any, value: float) -> bool:
    """Compare at the float32 precision of an event file."""
    return logged is not None and math.isclose(logged, value, rel_tol=1e-6)


def _build_result_curves(result: JobResult, details: Arrays) -> dict[str, Curve]:
    """Return each tag's mean over the seeds. Under `width/`, the step is the width."""
    curves: dict[str, Curve] = defaultdict(dict)
    metric_set = MetricSet.from_record(result["data"].get("task"))
    headline_tags, objective = _get_headline_tags(metric_set), metric_set.objective

    def add_point(tag: str, step: int, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            curves[tag][step] = value

    has_diverged = np.array([seed["status"] == "diverged" for seed in result["replicates"]])
    for tag, by_seed in zip(details["tags"].tolist(), details["curves"], strict=True):
        mean = _average_curves(details["steps"], by_seed if has_diverged.all() else by_seed[~has_diverged])
        if mean and not metric_set.is_redundant(tag):
            curves[tag] = mean
    metrics = flatten_metrics(result["metrics"])
    for tag in headline_tags.keys() & curves.keys():
        curves[headline_tags[tag]] = dict(curves[tag])
        # HParams shows the last value, which differs from the result after early stopping or a failed seed.
        last_step, final_value = max(curves[tag]), metrics.get(tag.replace("/", "_"))
        if tag != "train/loss" and not _is_close(final_value, curves[tag][last_step]):
            add_point(headline_tags[tag], last_step + 1, final_value)
    widths = result["search"]["widths"] if result["search"] else []
    for width in sorted(widths, key=lambda width: width["hidden"]):
        for name, value in metric_set.select_width_metrics(width).items():
            add_point(f"width/{name}", width["hidden"], value)
    for name, value in metrics.items():
        if not metric_set.is_redundant(name):
            add_point(f"final/{name}", 0, value)
    if "validation" not in result["metrics"]:
        add_point(
            f"final/validation_{objective.name}", 0, objective.convert_error(result["validation_error"])
        )
    for name, value in _summarize_result(result, details, metric_set).items():
        add_point(f"{SUMMARY_GROUP}{name}", 0, value)
    return curves


def _summarize_result(result: JobResult, details: Arrays, metric_set: MetricSet) -> dict[str, float | None]:
    """Return five metrics that jobs have under the same names, whatever their task and optimizer.

    HParams shows the first five tags, and Parallel Coordinates omits a job that lacks one of them.
    """
    metrics, seeds = flatten_metrics(result["metrics"]), result["replicates"]
    names = [metric_set.objective.name] if metric_set.is_task else ["accuracy", "r2", "rmse"]
    scores = (metrics.get(f"{split}_{name}") for split in reversed(SPLIT_NAMES) for name in names)
    return {
        "score": next((score for score in scores if score is not None), None),
        "train_objective": metrics.get(f"train_{metric_set.training_objective.name}"),
        "failed_seeds": sum(seed["status"] != "ok" for seed in seeds),
        "trials": sum(seed["trainings"] for seed in seeds),
        "seconds": float(np.nansum(details["seconds"])) / len(seeds),
    }


def _average_curves(steps: np.ndarray, curves: np.ndarray) -> Curve:
    """Average `curves` [seeds, steps], which are NaN where a seed was not measured.

    A seed is interpolated between its points, and keeps its last value after it has stopped. The mean would
    otherwise jump whenever a seed entered or left it.
    """
    is_finite = np.isfinite(curves)
    measured = steps[is_finite.any(0)]
    pairs = zip(curves, is_finite, strict=True)
    by_seed = [np.interp(measured, steps[mask], values[mask]) for values, mask in pairs if mask.any()]
    return dict(zip(measured.tolist(), np.mean(by_seed, 0).tolist(), strict=True)) if by_seed else {}


def _average_over_seeds(curves: np.ndarray) -> np.ndarray:
    """Average the finite values of [tags, seeds, steps] over seeds, giving NaN where there are none."""
    is_finite = np.isfinite(curves)
    with np.errstate(all="ignore"):
        return curves.sum(1, where=is_finite, dtype=np.float64) / is_finite.sum(1)


class JobLogger:
    """Logs one job during training. The step of `search/train_loss` counts those of all its tuning trials."""

    def __init__(self, job: Job) -> None:
        self.directory, self.first_seed = job.directory, job.spec.seed
        self.metric_set = MetricSet.from_spec(job.spec.task)
        self._log: EventLog | None = None
        self._is_writable = True
        self._tuning_trials: dict[Trial, float] = {}  # this round's, with their completed fractions
        self._search_steps = 0.0
        self._candidates = CandidateTracker(job.spec, self.metric_set)

    def begin_round(self, trials: Sequence[Trial], outcomes: Mapping[Trial, TrialResult]) -> None:
        """Finish the previous round. A resumed job replays all rounds, so it reaches the same step."""
        for trial in self._tuning_trials:
            self._count_progress(trial, 1.0)
        self._candidates.add_round(trials, outcomes)
        self._tuning_trials = {trial: 0.0 for trial in trials if trial.role == "probe"}
        for trial in self._tuning_trials:
            if trial in outcomes:
                self._count_progress(trial, 1.0)

    def log_tuning_trials(self, trial_curves: Sequence[TrialCurves], progress: float) -> None:
        for trial, _ in trial_curves:
            self._count_progress(trial, progress)
        losses = [curves["train/loss"][-1] for _, curves in trial_curves]
        min_loss = min(filter(math.isfinite, losses), default=math.nan)
        self._add_curves({"search/train_loss": [min_loss]}, [round(self._search_steps)])

    def log_final_trials(self, trial_curves: Sequence[TrialCurves], steps: Sequence[int]) -> None:
        """Log the means over the first seed's trial group. A seed in another group gets its own curve."""
        if all(trial.split.seed != self.first_seed for trial, _ in trial_curves):
            for trial, curves in trial_curves:
                self._add_curves({f"seeds/{trial.split.seed}/train_loss": curves["train/loss"]}, steps)
            return
        tags = [tag for tag in trial_curves[0][1] if not self.metric_set.is_redundant(tag)]
        with np.errstate(over="ignore"):  # in float32, like `details.npz`
            stacked = np.array([[curves[tag] for _, curves in trial_curves] for tag in tags], np.float32)
        means = dict(zip(tags, _average_over_seeds(stacked).tolist(), strict=True))
        headline_tags = _get_headline_tags(self.metric_set)
        headlines = {copy: means[tag] for tag, copy in headline_tags.items() if tag in means}
        self._add_curves(means | headlines, steps)

    def log_histograms(self, distributions: dict[str, Tensor], step: int) -> None:
        for name, values in distributions.items():
            sample = values[:: math.ceil(len(values) / MAX_HISTOGRAM_VALUES)].cpu().double().numpy()
            if len(finite := sample[np.isfinite(sample)]):
                self._add_points([Point(f"histograms/{name}", step, build_histogram(finite), time.time())])

    def flush(self) -> None:
        self._add_points(self._candidates.pop_points())
        if self._log:
            self._apply_to_log(EventLog.flush)

    def _count_progress(self, trial: Trial, progress: float) -> None:
        if progress > (previous := self._tuning_trials[trial]):
            self._search_steps += (progress - previous) * count_steps(trial)
            self._tuning_trials[trial] = progress

    def _add_curves(self, curves: Curves, steps: Sequence[int]) -> None:
        now = time.time()
        self._add_points(
            [
                Point(tag, step, value, now)
                for tag, values in curves.items()
                for step, value in zip(steps, values, strict=True)
                if math.isfinite(value)
            ]
        )

    def _add_points(self, points: Sequence[Point]) -> None:
        if points:
            self._apply_to_log(lambda log: log.add_points(points))

    def _apply_to_log(self, action: Callable[[EventLog], None]) -> None:
        """Ignore file errors, which must not stop training. `write_tensorboard` reports a lasting one."""
        if not self._is_writable:
            return
        try:
            self._log = self._log or EventLog(FileManifest(self.directory))
            action(self._log)
        except (OSError, UserError):
            self._log, self._is_writable = None, False


@dataclass
class _TaskState:
    """How much of a task has been logged."""

    next_time: float
    point_count: int = 0
    histogram_count: int = 0


class TensorBoardMonitor:
    """A `fracbp.jobs.runner.Monitor`. In its `with` block, a thread writes what the workers observe."""

    def __init__(self, jobs: Sequence[Job], with_histograms: bool) -> None:
        self._jobs = {index: JobLogger(job) for index, job in enumerate(jobs)}
        self._first_seed = jobs[0].spec.seed if with_histograms else None
        self._job_indices: dict[Trial, list[int]] = {}
        self._task_states: WeakKeyDictionary[TrainingTask, _TaskState] = WeakKeyDictionary()
        self._lock, self._stop_event = Lock(), Event()
        self._writer = Thread(target=self._flush_periodically, name="tensorboard", daemon=True)

    def __enter__(self) -> Self:
        self._writer.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_event.set()
        self._writer.join()
        self._flush_jobs()

    def end_job(self, index: int) -> None:
        """Flush a job's points and release its event file for `write_tensorboard`."""
        with self._lock:
            self._jobs.pop(index).flush()

    def begin_round(
        self, requests: Mapping[int, Sequence[Trial]], outcomes: Mapping[Trial, TrialResult]
    ) -> None:
        self._job_indices = defaultdict(list)
        for index, trials in requests.items():
            with self._lock:
                self._jobs[index].begin_round(trials, outcomes)
            for trial in dict.fromkeys(trials):
                self._job_indices[trial].append(index)

    def observe_task(self, task: TrainingTask, training: Training) -> None:
        role, now = task.trials[0].role, time.monotonic()
        if role not in ("probe", "final"):
            return
        with self._lock:
            state = self._task_states.setdefault(task, _TaskState(next_time=now + MONITOR_INTERVAL))
        is_due = now >= state.next_time or training.progress == 1
        if role == "final" and self._first_seed is not None:
            self._log_histograms(task, training, state)
        if is_due:
            if torch.cuda.is_initialized():  # otherwise queued steps would count as monitoring time
                torch.cuda.current_stream().synchronize()
            start = time.thread_time()
            job_count = self._log_curves(task, training, state)
            cost = time.thread_time() - start + job_count * WRITE_SECONDS
            state.next_time = time.monotonic() + max(MONITOR_INTERVAL, WORK_PER_OBSERVATION * cost)

    def _log_curves(self, task: TrainingTask, training: Training, state: _TaskState) -> int:
        """Log the task's new points, and return the number of jobs that received them."""
        measured, is_final = training.measured_steps, task.trials[0].role == "final"
        if len(measured) == state.point_count:
            steps, curves = [training.step], training.get_current_metrics()
        else:
            first = state.point_count if is_final else len(measured) - 1
            steps, curves = measured[first:], training.get_curves(first)
        state.point_count = len(measured)
        by_job: dict[int, list[TrialCurves]] = defaultdict(list)
        for trial, model_curves in zip(task.trials, curves, strict=True):
            for index in self._job_indices[trial]:
                by_job[index].append((trial, model_curves))
        for index, trial_curves in by_job.items():
            with self._lock:
                if is_final:
                    self._jobs[index].log_final_trials(trial_curves, steps)
                else:
                    self._jobs[index].log_tuning_trials(trial_curves, training.progress)
        return len(by_job)

    def _log_histograms(self, task: TrainingTask, training: Training, state: _TaskState) -> None:
        due_count = math.floor(training.progress * HISTOGRAM_COUNT + 1e-9)
        if due_count == state.histogram_count:
            return
        state.histogram_count = due_count
        # A trial group that stopped early has skipped to its last step.
        step = training.measured_steps[-1] if training.progress == 1 else training.step
        for model_index, trial in enumerate(task.trials):
            if trial.split.seed == self._first_seed:
                distributions = training.get_distributions(model_index)
                with self._lock:
                    self._jobs[0].log_histograms(distributions, step)

    def _flush_periodically(self) -> None:
        while not self._stop_event.wait(MONITOR_INTERVAL):
            self._flush_jobs()

    def _flush_jobs(self) -> None:
        with self._lock:
            jobs = list(self._jobs.values())
        for job in jobs:
            with self._lock:
                job.flush()
