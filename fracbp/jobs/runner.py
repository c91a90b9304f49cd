"""Runs jobs to completion, training each round's trials together. It writes no files itself."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

import torch
from tqdm import tqdm

from fracbp.config.job import JobSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.scheduler import (
    Training,
    TrainingTask,
    TrialScheduler,
    estimate_gpu_saving,
    estimate_total_seconds,
)
from fracbp.engine.workers import WorkerPool
from fracbp.jobs.job import create_job_generator
from fracbp.jobs.model_selection import Replicate
from fracbp.storage.checkpoint import TrialStore

_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}"
_STAGE_FORMAT = "{desc}: {elapsed} elapsed, {remaining} left in this stage"
_SEARCH_ROUNDS = 3  # the ratio of a tuning job's total work to that of its first round
_SCREENING_ROUNDS = 12  # the same if that round has short schedules

JobOutcome = tuple[int, list[Replicate] | Exception]  # a job's index, and its replicates or its error


class Monitor(Protocol):
    def begin_round(
        self, requests: Mapping[int, Sequence[Trial]], outcomes: Mapping[Trial, TrialResult]
    ) -> None:
        """Receive each job's trials, by job index, and the outcomes so far."""

    def observe_task(self, task: TrainingTask, training: Training) -> None:
        """Receive a task after each advance, on the thread that trains it."""


class Runner:
    """An iterable that yields each job as it ends. The jobs share one `device` setting.

    Each job advances once per round, whenever its outcomes arrive. A round's trials therefore depend only on
    the jobs, and replaying the jobs against stored outcomes leads to the same round.
    """

    def __init__(
        self,
        specs: Sequence[JobSpec],
        store: TrialStore,
        show_progress: bool = False,
        isolate_failures: bool = False,
        monitor: Monitor | None = None,
    ) -> None:
        self.specs, self.store, self.show_progress = specs, store, show_progress
        self.isolate_failures, self.monitor = isolate_failures, monitor
        self.devices: list[torch.device] = []
        self._generators = dict(enumerate(map(create_job_generator, specs)))
        self._requests: dict[int, list[Trial]] = {}
        self._failures: dict[Trial, Exception] = {}

    @property
    def device_name(self) -> str:
        first = self.devices[0]
        return "cpu" if first.type == "cpu" else f"cuda ({torch.cuda.get_device_name(first)})"

    def __iter__(self) -> Iterator[JobOutcome]:
        yield from self._advance_jobs(dict.fromkeys(self._generators))
        with _create_progress_bar(self.show_progress) as bar, WorkerPool() as pool:
            round_count = 0
            while self._requests:
                round_count += 1
                yield from self._run_round(round_count, bar, pool)
            _complete_bar(bar)

    def _run_round(self, number: int, bar: tqdm, pool: WorkerPool) -> Iterator[JobOutcome]:
        waiting, self._requests = dict(sorted(self._requests.items())), {}
        requested = dict.fromkeys(trial for trials in waiting.values() for trial in trials)
        trials = [trial for trial in requested if trial not in self._failures]
        if not self.devices:
            is_tuning = any(trial.role == "probe" for trial in trials)
            ratio = _SCREENING_ROUNDS if any(trial.train.max_steps for trial in trials) else _SEARCH_ROUNDS
            core_seconds = estimate_gpu_saving(trials) * (ratio if is_tuning else 1)
            self.devices = self.store.select_devices(self.specs[0].device, core_seconds)
        tasks = self.store.create_tasks(trials, self.devices)
        is_last = all(_is_last_trial(self.specs[i], trial) for i, each in waiting.items() for trial in each)
        _add_round(bar, tasks, None if is_last else number, len(self.specs))
        if self.monitor:
            self.monitor.begin_round(waiting, self.store.outcomes)
        callback = self.monitor.observe_task if self.monitor else None

        with TrialScheduler(
            tasks, self.devices, bar.update, self.isolate_failures, callback, pool
        ) as scheduler:
            while waiting:
                scheduler.advance(self.store.is_save_due)
                self.store.record_outcomes(scheduler.outcomes, list(scheduler.unfinished))
                scheduler.outcomes.clear()
                self._failures |= scheduler.failures
                ready = [index for index in waiting if all(map(self._is_finished, waiting[index]))]
                ended = list(self._advance_jobs({index: waiting.pop(index) for index in ready}))
                # A job that was yielded is never replayed, so its outcomes must be saved first.
                if ended or self.store.is_save_due():
                    self.store.save()
                yield from ended

    def _is_finished(self, trial: Trial) -> bool:
        return trial in self.store.outcomes or trial in self._failures

    def _advance_jobs(self, finished_trials: dict[int, list[Trial] | None]) -> Iterator[JobOutcome]:
        for index, trials in finished_trials.items():
            generator = self._generators.pop(index)
            if self._failures and (failed := [t for t in trials or () if t in self._failures]):
                yield index, self._failures[failed[0]]
                continue
            try:
                outcomes = self.store.outcomes
                self._requests[index] = (
                    next(generator) if trials is None else generator.send([outcomes[t] for t in trials])
                )
                self._generators[index] = generator
            except StopIteration as stop:
                yield index, stop.value
            except Exception as error:
                yield index, error


def run_jobs(specs: Sequence[JobSpec], show_progress: bool = False) -> tuple[list[list[Replicate]], str]:
    """Return each job's replicates, and the device name. The jobs share one `device` setting."""
    runner = Runner(specs, TrialStore(), show_progress)
    results = {}
    for index, job_outcome in runner:
        if isinstance(job_outcome, Exception):
            raise job_outcome
        results[index] = job_outcome
    return [results[index] for index in range(len(specs))], runner.device_name


def _create_progress_bar(is_enabled: bool) -> tqdm:
    return tqdm(
        total=1e-9,
        desc="training",
        bar_format=_BAR_FORMAT,
        mininterval=0.1 if sys.stderr.isatty() else 30,  # a log file needs few lines
        miniters=0,
        smoothing=0,  # use the mean speed so far, since trial groups differ in speed
        disable=not is_enabled,
    )


def _is_last_trial(spec: JobSpec, trial: Trial) -> bool:
    """Return whether no trial is expected after `trial` in its seed. A control follows the final network."""
    return trial.role == ("twin" if spec.requests_twin else "final")


def _add_round(bar: tqdm, tasks: Sequence[TrainingTask], stage: int | None, job_count: int) -> None:
    """Add a round's `tasks` to `bar`.

    `stage` is None in the last round. Before it the total work is unknown, so no percentage is shown.
    """
    if bar.disable:
        return
    weights = [estimate_total_seconds(task.trials) for task in tasks]
    resumed = sum(weight * task.done for weight, task in zip(weights, tasks, strict=True))
    bar.total += sum(weights) * (1 + 1e-6)
    bar.n += resumed
    bar.initial += resumed  # excludes resumed work from the speed estimate
    bar.bar_format = _STAGE_FORMAT if stage else _BAR_FORMAT + ", {remaining} left"
    title = "training" + f" {job_count} jobs" * (job_count > 1) + f", stage {stage} of several" * bool(stage)
    bar.set_description_str(title, refresh=False)


def _complete_bar(bar: tqdm) -> None:
    bar.n, bar.bar_format = bar.total, _BAR_FORMAT
    bar.set_description_str("training", refresh=False)
