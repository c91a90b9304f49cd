"""Results across tasks: the overall verdict, whose unit is the task, and each method's scores and ranks."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np

from fracbp.report import labels
from fracbp.report.comparison import Verdict, compute_verdict, describe_failures
from fracbp.report.formatting import format_count, format_level, format_list, format_number
from fracbp.report.records import Run
from fracbp.report.sequential import FIRST_ERROR_RATE, SEED_COUNTS
from fracbp.report.statistics import (
    Estimate,
    Metric,
    classify_interval,
    compute_sample_std,
    group_selectable_runs,
    select_metric,
)
from fracbp.report.uncertainty import compute_t_quantile

MIN_TASK_COUNT = 6
MAX_MARGINS = 10.0  # a task's difference is clipped to ± this, so that no task dominates the mean
ERROR_RATE = FIRST_ERROR_RATE  # half of 5%, which allows one further look with more tasks or seeds
NOISE_DEVIATIONS = 2  # the standard errors by which more seeds could plausibly move a task's mean
SCORE_LABEL = "margins"


@dataclass(frozen=True)
class TaskDifference:
    """One task's verdict on the common scale: in units of its margin, clipped to ± `MAX_MARGINS`."""

    task: str
    mean: float
    low: float
    high: float
    verdict: Verdict


def convert_to_margins(difference: float, margin: float) -> float:
    """Divide by `margin`, and clip. With a margin of 0, only the sign of `difference` remains."""
    if math.isnan(difference) or not difference:
        return difference
    return math.copysign(min(abs(difference) / margin if margin else math.inf, MAX_MARGINS), difference)


def compute_task_verdicts(runs: Sequence[Run], margin: float | None = None) -> dict[str, Verdict]:
    return {task: compute_verdict(group, margin) for task, group in labels.group_by_dataset(runs).items()}


def list_task_differences(verdicts: Mapping[str, Verdict]) -> list[TaskDifference]:
    """Return the rows of a forest plot: one for each task that has a verdict."""
    differences = []
    for task, verdict in verdicts.items():
        if verdict.outcome:
            values = (verdict.gain, *verdict.interval)
            mean, low, high = (convert_to_margins(value, verdict.margin) for value in values)
            differences.append(TaskDifference(task, mean, low, high, verdict))
    return differences


def compute_overall_verdict(verdicts: Mapping[str, Verdict]) -> Verdict:
    """Pool the tasks' `verdicts` into one, whose `gain` and `interval` are in margins.

    Its `outcome` is None with fewer than `MIN_TASK_COUNT` verdicts, or if they compare different methods.
    """
    differences = list_task_differences(verdicts)
    judged = [each.verdict for each in differences]
    if len(judged) < MIN_TASK_COUNT:
        return Verdict(
            None,
            f"an overall verdict needs more tasks: {len(judged)} of {len(verdicts)} "
            f"{'has' if len(judged) == 1 else 'have'} a verdict, and it takes {MIN_TASK_COUNT}",
        )
    if len({verdict.methods for verdict in judged}) > 1:
        return Verdict(
            None, "an overall verdict needs the same methods on every task: train the missing jobs"
        )

    estimate = _pool_differences(differences)
    outcome = classify_interval(estimate, 1.0, allows_equivalence=_allows_equivalence(differences))
    failures = sum(each.failures[0] for each in judged), sum(each.failures[1] for each in judged)
    verb = labels.get_outcome_verb(outcome)
    contender, baseline = judged[0].subjects
    gist = f"over {len(judged)} tasks, {contender} {verb} {baseline}"
    if not all(verdict.is_tuned for verdict in judged):
        gist = f"at untuned learning rates and {gist}"
    mean, low, high = (format_number(v, "+.2f") for v in (estimate.mean, estimate.low, estimate.high))
    counts = Counter(verdict.outcome for verdict in judged)
    clauses = [
        f"{gist}: {mean} margins ({format_level(estimate.level)} CI {low} to {high})",
        "it is " + format_list([f"{name} on {format_count(n, 'task')}" for name, n in counts.most_common()]),
        describe_failures(failures, sum(verdict.seeds for verdict in judged)),
    ]
    if any(abs(each.mean) == MAX_MARGINS for each in differences):
        clauses.append(f"each task’s difference is clipped to ±{MAX_MARGINS:g} margins")
    if (outcome == "better" and estimate.low < 1) or (outcome == "worse" and estimate.high > -1):
        clauses.append("the difference may be below the margin")
    if omitted := [task for task, verdict in verdicts.items() if not verdict.outcome]:
        clauses.append(f"without {format_list(omitted)}, for lack of a verdict")
    seeds_would_help = outcome == "undecided" and _would_seeds_help(differences)
    if outcome == "undecided":
        clauses.append(_explain_undecided(differences, estimate, seeds_would_help))
    return Verdict(
        outcome,
        "; ".join(clauses),
        gain=estimate.mean,
        interval=(estimate.low, estimate.high),
        score=SCORE_LABEL,
        margin=1.0,
        seeds=min(verdict.seeds for verdict in judged),
        contender=Counter(verdict.contender for verdict in judged).most_common(1)[0][0],
        baseline=Counter(verdict.baseline for verdict in judged).most_common(1)[0][0],
        gist=gist,
        level=estimate.level,
        median_gain=median(each.mean for each in differences),
        failures=failures,
        is_final=not seeds_would_help,
        methods=judged[0].methods,
        subjects=judged[0].subjects,
        is_tuned=all(verdict.is_tuned for verdict in judged),
    )


def _pool_differences(differences: Sequence[TaskDifference]) -> Estimate:
    """Return Student's interval over the tasks, widened to at least what the tasks' own intervals imply.

    The tasks' means can agree by chance, or because all are ties on a few test rows.
    """
    values, count = [each.mean for each in differences], len(differences)
    mean, half_width = fmean(values), _compute_half_width(compute_sample_std(values), count)

    def pool_distances(bounds: Sequence[float]) -> float:
        distances = np.nan_to_num(np.subtract(bounds, values), nan=MAX_MARGINS)  # a task without an interval
        return max(half_width, math.hypot(*distances) / count)

    low = mean - pool_distances([each.low for each in differences])
    high = mean + pool_distances([each.high for each in differences])
    return Estimate(mean, low, high, count, 1 - ERROR_RATE)


def _compute_half_width(std: float, task_count: int) -> float:
    return compute_t_quantile(task_count, ERROR_RATE / 2) * std / math.sqrt(task_count)


def _allows_equivalence(differences: Sequence[TaskDifference]) -> bool:
    """Return whether the tasks on which the positive control loses show equivalence on their own."""
    sensitive = [each for each in differences if each.verdict.is_sensitive]
    if len(sensitive) < MIN_TASK_COUNT:
        return False
    return classify_interval(_pool_differences(sensitive), 1.0) == "equivalent"


def _would_seeds_help(differences: Sequence[TaskDifference]) -> bool:
    """Return whether the verdict could be decided if the seeds' noise left the mean and the spread."""

    def compute_noise_variance(each: TaskDifference) -> float:
        gain, error, margin = each.verdict.gain, each.verdict.standard_error, each.verdict.margin
        return (
            (convert_to_margins(gain + error, margin) - convert_to_margins(gain - error, margin)) / 2
        ) ** 2

    values, count = [each.mean for each in differences], len(differences)
    noise = NOISE_DEVIATIONS * math.sqrt(fmean(map(compute_noise_variance, differences)))
    half_width = _compute_half_width(max(0.0, compute_sample_std(values) - noise), count)
    distance, shift = abs(fmean(values)), noise / math.sqrt(count)
    has_enough_tasks = sum(each.verdict.is_sensitive for each in differences) >= MIN_TASK_COUNT
    return distance + shift > half_width or (
        has_enough_tasks and max(0.0, distance - shift) + half_width <= 1
    )


def _explain_undecided(
    differences: Sequence[TaskDifference], estimate: Estimate, seeds_would_help: bool
) -> str:
    if classify_interval(estimate, 1.0) == "equivalent":
        insensitive = format_list([each.task for each in differences if not each.verdict.is_sensitive])
        return f"equivalence is not shown, since not even an undertrained baseline loses on {insensitive}"
    if not seeds_would_help:
        return "more tasks would help, but more seeds would not"
    if all(each.verdict.seeds == SEED_COUNTS[0] for each in differences):  # the second look is unspent
        return f"more tasks or repeats={SEED_COUNTS[1]} would help"
    return f"the variance between the {format_count(len(differences), 'task')} is partly due to the seeds"


@dataclass(frozen=True)
class MethodScore:
    """One method's scores on one task, over the seeds that all methods have there."""

    mean: float
    median: float
    std: float
    failure_count: int
    seed_count: int
    rank: float = math.nan  # of the mean: 1 is the best, and equal means share their average rank


@dataclass(frozen=True)
class TaskScores:
    metric: Metric
    methods: dict[str, MethodScore]


def compute_task_scores(runs: Sequence[Run], margin: float | None = None) -> dict[str, TaskScores]:
    """Return each task's metric, and the scores and ranks of its methods."""
    return {task: _score_methods(group, margin) for task, group in labels.group_by_dataset(runs).items()}


def _score_methods(runs: Sequence[Run], margin: float | None) -> TaskScores:
    metric, methods = select_metric(runs, margin), {}
    for name, group in group_selectable_runs(runs).items():
        scores = metric.select_scores(group)
        values = list(scores.values())
        summary = fmean(values), median(values), compute_sample_std(values)
        methods[name] = MethodScore(*summary, scores.failure_count, len(values))
    means = [metric.sign * each.mean for each in methods.values()]
    for name, mean in zip(list(methods), means, strict=True):
        if not math.isnan(mean):
            rank = sum(other > mean for other in means) + (means.count(mean) + 1) / 2
            methods[name] = replace(methods[name], rank=rank)
    return TaskScores(metric, methods)
