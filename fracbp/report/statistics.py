"""Scores of runs, their confidence intervals, and the choice among them on validation data."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from statistics import fmean, median, stdev

import numpy as np

from fracbp.errors import require
from fracbp.report import labels
from fracbp.report.formatting import format_level, format_number, limit_precision
from fracbp.report.records import Holdout, Run, SeedResult
from fracbp.report.sequential import get_error_rate
from fracbp.report.uncertainty import (
    Uncertainty,
    compute_proportion_bound,
    compute_t_quantile,
    estimate_row_covariance,
    estimate_skewness,
)
from fracbp.storage.metrics import ACCURACY, LOSS, R2, RMSE, MetricDefinition
from fracbp.storage.result import impute_failed_score

ERROR_RATE = 0.05  # two-sided, of an interval outside the sequential design
RELATIVE_MARGIN = 0.01  # of the best baseline's mean validation score, for a metric without a margin
_TIE_TOLERANCE = 1e-4  # a fraction of the metric's range, or of that score
SPLIT_NAMES = {"train": "training", "validation": "validation", "test": "test"}
NO_VERDICT = "no verdict"
_MAX_CONTROL_MARGINS = 10  # a positive control's deficit is clipped here, since it can be heavy-tailed

type Criterion = Callable[[SeedResult], float | None]  # the error by which a seed selects its best run


class Scores(dict[int, float]):
    """Scores by seed. `results` holds the records behind them, and is empty if they are averages."""

    def __init__(self, scores: Mapping[int, float], results: Mapping[int, SeedResult] | None = None) -> None:
        super().__init__(scores)
        self.results = results or {}

    def has_failed(self, seed: int) -> bool:
        return seed in self.results and self.results[seed].status != "ok"

    @property
    def failure_count(self) -> int:
        return sum(map(self.has_failed, self))


class ClaimStatus(StrEnum):
    HOLDS = "holds"
    FAILS = "fails"
    UNDECIDED = "undecided"


@dataclass(frozen=True)
class Estimate:
    """A mean over `n` seeds and its confidence interval, whose bounds are NaN if it is undefined."""

    mean: float
    low: float = math.nan
    high: float = math.nan
    n: int = 0
    level: float = 1 - ERROR_RATE  # of this interval alone, after any correction for multiple comparisons

    def check_exceeds(self, threshold: float = 0.0, tolerance: float = 0.0) -> ClaimStatus:
        """Test for a mean above `threshold`. An interval below `threshold + tolerance` fails as a tie."""
        if self.high <= threshold + tolerance:
            return ClaimStatus.FAILS
        return ClaimStatus.HOLDS if self.low > threshold else ClaimStatus.UNDECIDED


@dataclass(frozen=True)
class Difference(Estimate):
    """A mean paired difference, which is positive if the first method is better."""

    median: float = math.nan
    failures: tuple[int, int] = (0, 0)  # the seeds in which the first and the second method failed
    uncertainty: Uncertainty = field(default_factory=Uncertainty)


def estimate_mean(
    values: Sequence[float], comparison_count: int = 1, error_rate: float = ERROR_RATE
) -> Estimate:
    """Return the mean with Student's interval, Bonferroni-corrected for `comparison_count` tests."""
    n, tail = len(values), error_rate / 2 / comparison_count
    mean = float(np.mean(values)) if n else math.nan
    # Accuracies on a small set can be equal by chance, so require as many seeds as a sign test.
    if n < 2 or (np.ptp(values) <= 1e-9 * abs(mean) and 0.5**n > tail):
        return Estimate(mean, n=n, level=1 - 2 * tail)

    half_width = compute_t_quantile(n, tail) * float(np.std(values, ddof=1)) / math.sqrt(n)
    return Estimate(mean, mean - half_width, mean + half_width, n, 1 - 2 * tail)


def classify_interval(estimate: Estimate, margin: float, allows_equivalence: bool = True) -> str:
    if estimate.n < 2:
        return NO_VERDICT
    if allows_equivalence and -margin <= estimate.low and estimate.high <= margin:
        return "equivalent"
    if estimate.low > 0:
        return "better"
    return "worse" if estimate.high < 0 else "undecided"


def compute_sample_std(values: Sequence[float]) -> float:
    """Return the sample standard deviation, or NaN if it is undefined."""
    return stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else math.nan


def estimate_proportion(successes: Sequence[bool]) -> Estimate:
    """Return the fraction of `successes` with its exact (Clopper–Pearson) interval."""
    n, k = len(successes), sum(successes)
    if n < 2:
        return Estimate(k if n else math.nan, n=n)

    tail = ERROR_RATE / 2
    return Estimate(
        k / n, 1 - compute_proportion_bound(n - k, n, tail), compute_proportion_bound(k, n, tail), n
    )


def estimate_jackknife(
    rows: np.ndarray, statistic: Callable[[np.ndarray], float], comparison_count: int = 1
) -> Estimate:
    """Return `statistic` of the mean of `rows`, with Tukey's jackknife interval."""
    n, total = len(rows), rows.sum(0)
    value = statistic(total / n)
    if n < 2:
        return Estimate(value, n=n)
    pseudo_values = [n * value - (n - 1) * statistic((total - row) / (n - 1)) for row in rows]
    pseudo = estimate_mean(pseudo_values, comparison_count)
    half_width = pseudo.high - pseudo.mean
    return Estimate(value, value - half_width, value + half_width, n)


def combine_statuses(statuses: Iterable[ClaimStatus]) -> ClaimStatus:
    unique = set(statuses)
    if ClaimStatus.FAILS in unique:
        return ClaimStatus.FAILS
    return ClaimStatus.HOLDS if unique == {ClaimStatus.HOLDS} else ClaimStatus.UNDECIDED


@dataclass(frozen=True, kw_only=True)
class Metric(MetricDefinition):
    """A metric on one split, as it compares certain runs."""

    split: str
    baseline_score: float  # a failed network scores no worse than this
    margin: float  # the equivalence margin of a gain
    tie_tolerance: float  # a claim of a gain fails if the interval lies below this
    seeds: frozenset[int]  # common to all compared runs
    is_task: bool  # a task's metric is not measured on the training set
    holdout: Holdout | None = None  # None unless `split` is a test set with rows
    # The best baseline's final score minus its score after a twentieth of its steps, signed, in each seed.
    control_deficits: tuple[float, ...] = ()
    criterion: Criterion | None = None  # see `select_best_runs`

    @property
    def label(self) -> str:
        return f"{SPLIT_NAMES[self.split]} {self.title}"

    @property
    def axis_label(self) -> str:
        return f"{SPLIT_NAMES[self.split]} {self.axis_title}"

    @property
    def unit(self) -> str:
        """The unit of a difference between scores."""
        return " percentage points" * (self.scale == 100)

    def pair_with_train(self) -> list["Metric"]:
        return [self] if self.is_task else list(dict.fromkeys([replace(self, split="train"), self]))

    def get_score(self, seed: SeedResult) -> float:
        value = seed.metrics.get(f"{self.split}_{self.name}", math.nan)
        if seed.status != "ok" or math.isnan(value):
            value = impute_failed_score(value, self.baseline_score, self.sign > 0)
        return self.scale * value

    def get_scores(self, run: Run) -> Scores:
        return self.select_scores([run])

    def compute_mean(self, run: Run) -> float:
        return fmean(self.get_scores(run).values())

    def average_scores(self, runs: Iterable[Run]) -> Scores:
        """Return each seed's mean score over `runs`."""
        by_seed = defaultdict(list)
        for run in runs:
            for number, score in self.get_scores(run).items():
                by_seed[number].append(score)
        return Scores({number: fmean(scores) for number, scores in by_seed.items()})

    def select_results(self, runs: Sequence[Run]) -> dict[int, SeedResult]:
        selected = select_best_runs(runs, self.seeds, self.criterion)
        return {number: run.seeds[number] for number, run in selected.items()}

    def select_scores(self, runs: Sequence[Run]) -> Scores:
        return self.score_results(self.select_results(runs))

    def score_results(self, results: Mapping[int, SeedResult]) -> Scores:
        return Scores({number: self.get_score(seed) for number, seed in results.items()}, results)

    def have_all_failed(self, runs: Sequence[Run]) -> bool:
        return all(seed.status != "ok" for seed in self.select_results(runs).values())

    def estimate_gain(
        self, first: Scores, second: Scores, comparison_count: int = 1, is_sequential: bool = False
    ) -> Difference:
        """Estimate the paired difference. `is_sequential` gives the interval of a verdict.

        That takes its level from the sequential design, and is corrected for skewness, which matters more at
        a higher level and over several looks.
        """
        seeds = [number for number in first if number in second and number in self.seeds]
        values = [self.sign * (first[number] - second[number]) + 0.0 for number in seeds]  # never −0.0
        error_rate = get_error_rate(len(seeds)) if is_sequential else ERROR_RATE
        estimate = estimate_mean(values, comparison_count, error_rate)
        failures = sum(map(first.has_failed, seeds)), sum(map(second.has_failed, seeds))
        gain = Difference(**vars(estimate), median=median(values or [math.nan]), failures=failures)
        if gain.n < 2:
            return gain
        uncertainty = self._estimate_uncertainty(first, second, seeds, values)
        if math.isnan(gain.low):
            return replace(gain, uncertainty=uncertainty)
        low, high = (
            gain.mean
            + side * uncertainty.compute_half_width(gain.n, (1 - gain.level) / 2, side * is_sequential)
            for side in (-1, 1)
        )
        return replace(gain, low=low, high=high, uncertainty=uncertainty)

    def _estimate_uncertainty(
        self, first: Scores, second: Scores, seeds: Sequence[int], differences: Sequence[float]
    ) -> Uncertainty:
        row_effect = self._compute_row_effect([each[number] for each in (first, second) for number in seeds])
        uncertainty = Uncertainty(
            float(np.var(differences, ddof=1)),
            estimate_skewness(np.array(differences)),
            holdout=self.holdout,
            row_effect=row_effect,
        )
        key, block_differences, row_counts = f"{self.split}_{self.name}", [], []
        for number in seeds:
            ours, theirs = (each.results[number].blocks if each.results else {} for each in (first, second))
            if key in ours and key in theirs and ours["rows"] == theirs["rows"]:
                block_differences.append(self.scale * np.subtract(ours[key], theirs[key]))
                row_counts.append(ours["rows"])
        if len(row_counts) < 2 or len(set(map(len, row_counts))) > 1:
            return uncertainty
        covariance = estimate_row_covariance(np.array(block_differences), np.array(row_counts))
        block_count = max(2, int(np.count_nonzero(np.sum(row_counts, axis=0))))
        return replace(uncertainty, row_covariance=covariance, block_count=block_count)

    def _compute_row_effect(self, scores: Sequence[float]) -> float:
        """Return the range of accuracy, of R² down to the mean prediction, or of a fraction of the rows.

        Any other metric has no such range, and gives the magnitude of its median score.
        """
        if self.holdout is None:
            return 0.0
        if not self.is_task and self.sign > 0:
            return self.scale
        for span in (1, 100) if self.is_task else ():  # a task's accuracy or error rate, also in percent
            counts = np.array(scores) / span * self.holdout.row_count
            is_whole = np.abs(counts - counts.round()) <= 1e-3 * (counts.round() > 0)
            if max(scores) <= span and is_whole.all():
                return span
        return abs(median(scores))

    @cached_property
    def positive_control(self) -> Estimate:
        """How much the best baseline loses if it stops after a twentieth of its steps."""
        limit = _MAX_CONTROL_MARGINS * self.margin or math.inf
        deficits = np.clip(self.control_deficits, -limit, limit).tolist()
        estimate = estimate_mean(deficits, error_rate=get_error_rate(len(deficits)))
        if len(deficits) > 1 and min(deficits) == limit:  # equal only because they were clipped
            return replace(estimate, low=limit, high=limit)
        return estimate

    @property
    def is_sensitive(self) -> bool:
        """Whether the positive control loses. If not, this task cannot show that methods are equivalent."""
        return classify_interval(self.positive_control, self.margin) == "better"

    def get_claim_status(self, gain: Estimate) -> ClaimStatus:
        return gain.check_exceeds(0.0, self.tie_tolerance)

    def classify_gain(self, gain: Estimate) -> str:
        return classify_interval(gain, self.margin, self.is_sensitive)

    def format_score(self, value: float) -> str:
        return format_number(value, self.format_spec) + "%" * (self.scale == 100)

    def format_gain(self, gain: Estimate) -> str:
        format_spec = limit_precision(f"+{self.format_spec}", gain.mean, (gain.high - gain.low) / 2)
        mean, low, high = (format_number(value, format_spec) for value in (gain.mean, gain.low, gain.high))
        interval = "no interval" if math.isnan(gain.low) else f"{format_level(gain.level)} CI {low} to {high}"
        return f"{mean}{self.unit} ({interval})"

    def describe_gain(self, gain: Estimate) -> str:
        """Format `gain` with the metric's label. A reader may not know the direction of a task's metric."""
        direction = ", signed so that positive is better" * (self.is_task and self.sign < 0)
        return f"{self.format_gain(gain)} in {self.label}{direction}"


def check_margin(margin: float | None) -> None:
    require(
        margin is None or (isinstance(margin, int | float) and 0 <= margin < math.inf),
        f"margin={margin} is out of range: use 0 or more, in the units of the compared metric",
    )


def select_metric(runs: Sequence[Run], margin: float | None = None) -> Metric:
    """Return the metric that compares `runs`, which share one data set or task, on their common seeds.

    It uses the test set if all runs have one, else the validation set, else the training set.
    """
    check_margin(margin)
    shared = frozenset.intersection(*(frozenset(run.seeds) for run in runs))
    results = [seed for run in runs for seed in run.seeds.values() if seed.metrics]
    first_run, objective = runs[0], runs[0].metric_set.objective
    held_out = ("test", "validation")
    splits = (name for name in held_out if all(f"{name}_{objective.name}" in s.metrics for s in results))
    split = next(splits, "train")
    if first_run.is_task:
        definition = LOSS if split == "train" else objective
        key = f"{split}_{definition.name}"
        # Failed seeds are already imputed, unless the untrained model has no finite score either.
        scores = filter(math.isfinite, (seed.metrics.get(key, math.nan) for seed in results))
        baseline_score = min(scores, key=lambda score: definition.sign * score, default=math.nan)
        magnitude = abs(_compute_reference_score(runs, shared, key))
        default_margin = RELATIVE_MARGIN * magnitude
    else:
        definition, baseline_score = _select_built_in_metric(runs, results, split)
        magnitude = definition.scale if definition.sign > 0 else baseline_score
        default_margin = _TIE_TOLERANCE * magnitude
    metric = Metric(
        **asdict(definition),
        split=split,
        baseline_score=baseline_score,
        margin=(definition.default_margin or default_margin) if margin is None else margin,
        tie_tolerance=_TIE_TOLERANCE * magnitude,
        seeds=shared,
        is_task=first_run.is_task,
        holdout=_find_holdout(runs) if split == "test" else None,
    )
    return replace(metric, control_deficits=_list_control_deficits(runs, metric))


def _find_holdout(runs: Sequence[Run]) -> Holdout | None:
    """Return the smallest, since an earlier format's is only an upper bound."""
    holdouts = (run.holdout for run in runs if run.holdout)
    return min(holdouts, key=lambda holdout: holdout.pool_size or math.inf, default=None)


def _select_reference_results(runs: Sequence[Run], seeds: Collection[int]) -> list[SeedResult]:
    """Return each seed's best baseline, or best run without baselines, or the first if nothing selects."""
    candidates = labels.split_by_side(runs)[1] or runs
    selected = select_best_runs(candidates if can_select_best(candidates) else candidates[:1], seeds)
    return [run.seeds[number] for number, run in selected.items()]


def _list_control_deficits(runs: Sequence[Run], metric: Metric) -> tuple[float, ...]:
    key = f"{metric.split}_{metric.name}"
    deficits = (
        metric.sign * (metric.get_score(seed) - metric.scale * seed.positive_control.get(key, math.nan))
        for seed in _select_reference_results(runs, metric.seeds)
    )
    return tuple(filter(math.isfinite, deficits))


def _select_built_in_metric(
    runs: Sequence[Run], results: Sequence[SeedResult], split: str
) -> tuple[MetricDefinition, float]:
    """Return the metric of a data set, and the score of the mean or majority-class baseline."""
    first_run = runs[0]
    if first_run.deviation is None:
        return ACCURACY, max(run.majority or 0.0 for run in runs)
    has_r2 = not any(s.status == "ok" and math.isnan(s.metrics.get(f"{split}_r2", math.nan)) for s in results)
    if has_r2 and first_run.settings["dataset.name"] != "surface":  # whose R² is always near 1
        return R2, 0.0
    return RMSE, first_run.deviation


def _compute_reference_score(runs: Sequence[Run], seeds: Collection[int], key: str) -> float:
    """Return the mean validation score of each seed's best baseline, or of its best run without baselines.

    A seed without a validation score contributes its metric `key`.
    """
    objective, scores = runs[0].metric_set.objective, []
    for seed in _select_reference_results(runs, seeds):
        error = None if key.startswith("train_") else seed.validation_error
        alternatives = (
            math.nan if error is None else objective.convert_error(error),
            seed.metrics.get(key.replace("test_", "validation_", key.startswith("test_")), math.nan),
            seed.metrics.get(key, math.nan),
        )
        scores += list(filter(math.isfinite, alternatives))[:1]
    return fmean(scores or [0.0])


def are_validated(runs: Sequence[Run]) -> bool:
    return all(seed.validation_error is not None for run in runs for seed in run.seeds.values())


def _find_criterion(runs: Sequence[Run]) -> Criterion | None:
    """Return the validation error, or else minus the log evidence. Training error favours overfitting."""
    if are_validated(runs):
        return lambda seed: seed.validation_error
    if all(run.settings["optimizer.name"] == "evidence" for run in runs):
        return lambda seed: -seed.metrics.get("log_evidence", math.nan)
    return None if len(runs) > 1 else lambda _: 0.0


def can_select_best(runs: Sequence[Run]) -> bool:
    """Return whether a best run can be named: it is the only one, or validation or evidence selects it."""
    return _find_criterion(runs) is not None


def describe_selection_basis(runs: Sequence[Run]) -> str:
    """Return what selects the best contender and baseline, or "" if each is a single unvalidated run."""
    sides = [side for side in labels.split_by_side(runs) if len(side) > 1] or [list(runs)]
    if any(map(are_validated, sides)):
        return "validation data"
    return "the log evidence" * (len(runs) > 2)


def group_selectable_runs(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Group one task's `runs` by method. If nothing selects among a method's runs, each is its own group."""
    run_labels = labels.create_run_labels(runs)
    groups: dict[str, list[Run]] = {}
    for name, group in labels.group_by_method(runs).items():
        groups |= {name: group} if can_select_best(group) else {run_labels[run]: [run] for run in group}
    return groups


def _rank_seed(run: Run, seed: SeedResult, criterion: Criterion) -> tuple[bool, float]:
    """Return the key that selection minimises: whether the network failed, and then its error."""
    error = criterion(seed)
    # A task without a validation set has only its test metric to tell whether a final network has learnt.
    has_failed = seed.status == "diverged" if run.is_task else seed.status != "ok"
    return has_failed, math.inf if error is None or math.isnan(error) else error


def select_best_runs(
    runs: Sequence[Run], seeds: Collection[int] = (), criterion: Criterion | None = None
) -> dict[int, Run]:
    """Select the best run in each of `seeds` (default: all), without using the test set.

    Seeds select independently, because one seed's training rows are another's test rows. Without an explicit
    `criterion`, the result is empty unless `can_select_best(runs)`.
    """
    if not (criterion := criterion or _find_criterion(runs)):
        return {}
    best: dict[int, tuple[tuple[bool, float], Run]] = {}
    for run in runs:
        for number, seed in run.seeds.items():
            if seeds and number not in seeds:
                continue
            rank = _rank_seed(run, seed, criterion)
            if number not in best or rank < best[number][0]:
                best[number] = rank, run
    return {number: run for number, (_, run) in best.items()}


def find_most_selected(
    runs: Sequence[Run], seeds: Collection[int] = (), criterion: Criterion | None = None
) -> tuple[Run, str]:
    """Return the run that most seeds select, and a count like `3 of 5`. The lowest mean error breaks ties."""
    get_error = criterion or _find_criterion(runs)
    assert get_error, "check can_select_best first"
    votes = Counter(select_best_runs(runs, seeds, get_error).values())

    def compute_mean_error(run: Run) -> float:
        results = (seed for number, seed in run.seeds.items() if not seeds or number in seeds)
        return fmean(_rank_seed(run, seed, get_error)[1] for seed in results)

    run = min(votes, key=lambda run: (-votes[run], compute_mean_error(run)))
    return run, f"{votes[run]} of {votes.total()}"
