"""Turns the first seed's tuning trials into curves whose step is the candidate's number."""

import math
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from fracbp.config.job import JobSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.cost_model import count_steps
from fracbp.monitoring.event_file import Point
from fracbp.storage.metrics import MetricSet


class CandidateTracker:
    """Reports candidates in the order of request, so that a resumed job numbers them equally."""

    def __init__(self, spec: JobSpec, metric_set: MetricSet) -> None:
        self._spec, self._objective = spec, metric_set.objective
        self._score_name = self._objective.name if metric_set.is_task else "score"
        self._pending: deque[list[Trial]] = deque()  # each candidate's trial on each fold
        self._outcomes: Mapping[Trial, TrialResult] = {}
        self._count = 0
        self._best_error = math.inf
        self._best: dict[str, float] = {}

    def add_round(self, trials: Sequence[Trial], outcomes: Mapping[Trial, TrialResult]) -> None:
        """Queue the candidates among `trials`. `outcomes` must gain each trial's result as it finishes."""
        self._outcomes = outcomes
        for trial in trials:
            if trial.role == "probe" and trial.split.seed == self._spec.seed:
                if trial.split.fold == 0:
                    self._pending.append([])
                self._pending[-1].append(trial)

    def pop_points(self) -> list[Point]:
        """Return the points of the candidates that have finished on all their folds since the last call."""
        points = []
        while self._pending and all(trial in self._outcomes for trial in self._pending[0]):
            self._count += 1
            values = self._measure_candidate(self._pending.popleft()).items()
            points += [Point(f"search/{tag}", self._count, value, time.time()) for tag, value in values]
        return points

    def _measure_candidate(self, trials: list[Trial]) -> dict[str, float]:
        trial, outcomes = trials[0], [self._outcomes[trial] for trial in trials]
        scores = [each.score for each in outcomes if each.status == "ok" and each.score is not None]
        error = fmean(scores) if len(scores) == len(trials) else math.nan
        values = {self._score_name: self._objective.convert_error(error)} if math.isfinite(error) else {}
        if (lr := getattr(trial.optimizer, "lr", None)) is not None:
            values["learning_rate"] = lr
        if self._spec.searches_width and isinstance(trial.model.hidden, int):
            values["width"] = trial.model.hidden
        is_shortened = count_steps(trial) < count_steps(replace(trial, train=self._spec.train))
        if is_shortened and self._score_name in values:  # its score is not comparable to a full-length one
            values[f"short_{self._score_name}"] = values.pop(self._score_name)
        elif error < self._best_error:
            self._best_error, self._best = error, {f"best_{name}": value for name, value in values.items()}
        return {f"candidate_{name}": value for name, value in values.items()} | self._best
