"""Decides whether runs are comparable, and whether a contender beats a baseline or its control."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from fracbp.config.data import DEFAULT_VALIDATION
from fracbp.config.optimizer import is_auto
from fracbp.config.revisions import REVISION_KEY, have_common_revision
from fracbp.report import labels
from fracbp.report.formatting import format_count, format_list, format_number, format_value
from fracbp.report.records import Control, Run, SeedResult
from fracbp.report.sequential import SEED_COUNTS, get_error_rate, list_later_seed_counts
from fracbp.report.statistics import (
    NO_VERDICT,
    Difference,
    Metric,
    can_select_best,
    classify_interval,
    find_most_selected,
    group_selectable_runs,
    select_metric,
)
from fracbp.report.uncertainty import compute_proportion_bound, compute_t_quantile

POWER = 0.8  # the statistical power that a message calls "probably"
MIN_POWER_SEED_COUNT = 5  # fewer seeds estimate the variance too poorly for a power analysis
FAILURE_BOUND_LEVEL = 0.95  # one-sided
_TRAINING_KEYS = (*labels.COMMON_TRAINING_KEYS, "train.patience", "train.crop", "train.flip")
_TUNING_KEYS = (
    *("search.repeats", "search.budget", "search.tuner", "search.step_fraction"),
    *("search.rate_step", "search.rate_margin"),
)
_WIDTH_KEY = "model.hidden"


def find_config_mismatches(runs: Sequence[Run]) -> str:
    """Describe how `runs` differ in data, model, loss, epochs or tuning budget; "" if they are comparable.

    For example `train.epochs (100 and 1000)`. Widths may differ if every method has the same set of them.
    """
    conditions = [_get_conditions(run) for run in runs]
    if all("model._target_" in config for config in conditions):  # a missing option has its default
        unset = {key: "unset" for config in conditions for key in config if key.startswith("model.")}
        conditions = [unset | config for config in conditions]
    methods = labels.group_by_method(runs).values()
    widths = {frozenset(map(_get_width, method)) for method in methods}
    mismatches = []
    for key in dict.fromkeys(key for config in conditions for key in config):
        values = dict.fromkeys(format_value(config[key]) for config in conditions if key in config)
        is_shared_grid = key == _WIDTH_KEY and len(methods) > 1 and len(widths) == 1
        if len(values) > 1 and not is_shared_grid:
            mismatches.append(f"{key} ({format_list(list(values))})")
    if not have_common_revision(run.settings for run in runs):
        revisions = sorted({run.settings[REVISION_KEY] for run in runs})
        mismatches.append(f"{REVISION_KEY} ({format_list(list(map(str, revisions)))})")
    return ", ".join(mismatches)


def _get_width(run: Run) -> Any:
    get_setting = run.settings.get
    default = get_setting("search.default_hidden") if get_setting("search.name") == "none" else "searched"
    return get_setting(_WIDTH_KEY) or default


def _get_conditions(run: Run) -> dict[str, Any]:
    """Return the settings that affect `run`, with `auto` resolved to the value that was used."""
    settings = run.settings
    conditions = {k: v for k, v in settings.items() if k.startswith("model.") or k in _TRAINING_KEYS}
    for key in ("train.max_steps", "train.max_grad_norm", "train.param_groups"):  # earlier formats lack them
        conditions.setdefault(key, None)
    conditions[_WIDTH_KEY] = _get_width(run)
    conditions["train.loss"] = settings.get("train.loss", "auto")
    if conditions["train.loss"] == "auto":
        conditions["train.loss"] = "cross_entropy" if run.deviation is None else "squared"
    if settings.get("optimizer.lr") is not None:
        conditions["optimizer.lr"] = "tuned" if labels.is_tuned(run) else "given"
    tuned_count = sum(is_auto(value) for key, value in settings.items() if key.startswith("optimizer."))
    if conditions[_WIDTH_KEY] == "searched":
        conditions |= {key: value for key, value in settings.items() if key.startswith("search.")}
    elif tuned_count:
        conditions |= {key: settings.get(key) for key in _TUNING_KEYS}
    if "search.budget" in conditions and settings.get("search.budget") is None:
        # The default budget grows with the number of tuned hyperparameters, so it can differ.
        conditions["search.budget"] = f"the default for {format_count(tuned_count, 'tuned setting')}"
    if run.first_seed.validation_error is not None:
        conditions["dataset.validation"] = settings.get("dataset.validation") or DEFAULT_VALIDATION
    return conditions


@dataclass(frozen=True)
class Verdict:
    """How the best contender does against the best baseline, or one method against another.

    Attributes:
        outcome: `better`, `worse`, `equivalent` or `undecided`, or `None` for no verdict.
        message: The verdict in words, or why there is none.
        gain: The mean paired difference: in percentage points of accuracy, in R², in RMSE, in the units of a
            task's metric, or in margins for an overall verdict. It is positive if the contender is better,
            also where the metric is minimised.
        interval: The confidence interval of `gain`.
        level: The interval's confidence level, like 0.975. It depends on the number of seeds.
        median_gain: The median paired difference.
        standard_error: The standard error of `gain` that is due to the seeds.
        score: The compared metric, like `test accuracy`.
        margin: The equivalence margin.
        seeds: The number of paired seeds.
        failures: The numbers of seeds in which the contender and the baseline failed.
        is_sensitive: Whether a baseline that was stopped early (the positive control) lost, which
            `equivalent` requires.
        is_final: False if more seeds could decide an open outcome.
        seeds_needed: The number of seeds that would probably decide it, or `None`.
        methods: What was compared, like `("mine", "best of 3 baselines per seed")`.
        contender, baseline: The methods that most seeds chose. `gain` is not specific to these two.
        subjects: The contender and the baseline as `message` names them.
        is_tuned: Whether every method's learning rate was tuned.
        gist: The message without its numbers.
    """

    outcome: str | None
    message: str
    gain: float = math.nan
    interval: tuple[float, float] = (math.nan, math.nan)
    score: str | None = None
    margin: float = math.nan
    seeds: int = 0
    seeds_needed: int | None = None
    contender: str | None = None
    baseline: str | None = None
    gist: str = ""
    level: float = math.nan
    median_gain: float = math.nan
    standard_error: float = math.nan
    failures: tuple[int, int] = (0, 0)
    is_sensitive: bool = False
    is_final: bool = True
    methods: tuple[str | None, str | None] = (None, None)
    subjects: tuple[str, str] = ("", "")
    is_tuned: bool = True

    def __repr__(self) -> str:
        return f"{self.outcome or NO_VERDICT}: {self.message}"


def compare_runs(
    first: Sequence[Run], second: Sequence[Run], metric: Metric, comparison_count: int = 1
) -> tuple[Difference, str]:
    """Return the difference between the best run in `first` and the best in `second`, and its outcome."""
    scores = metric.select_scores(first), metric.select_scores(second)
    gain = metric.estimate_gain(*scores, comparison_count, is_sequential=True)
    first_failed, second_failed = (count == gain.n for count in gain.failures)
    if gain.n < 2 or (first_failed and second_failed):
        return gain, NO_VERDICT
    if first_failed or second_failed:
        return gain, "worse" if first_failed else "better"
    return gain, metric.classify_gain(gain)


def compute_verdict(runs: Sequence[Run], margin: float | None = None) -> Verdict:
    """Compare the best contender with the best baseline. `runs` must share one data set or task."""
    contenders, baselines = labels.split_by_side(runs)
    if not (contenders and baselines):
        missing = "baseline" if contenders else "contender"
        return Verdict(None, f"no run is a {missing}: add one with side={missing}")
    subjects = _describe_sides(contenders, baselines)
    return _judge_sides(contenders, baselines, subjects, [*baselines, *contenders], margin)


def compute_pair_verdict(
    methods: Mapping[str, Sequence[Run]], first: str, second: str, margin: float | None = None
) -> Verdict:
    """Compare two of one task's `methods`. The task's baselines set the margin and the positive control."""
    pair = [*methods[second], *methods[first]]
    baselines = labels.split_by_side([run for group in methods.values() for run in group])[1]
    runs = list(dict.fromkeys([*baselines, *pair]))
    runs = pair if find_config_mismatches(runs) else runs
    verdict = _judge_sides(methods[first], methods[second], (first, second), runs, margin)
    return replace(verdict, contender=first, baseline=second)


def _judge_sides(
    first: Sequence[Run],
    second: Sequence[Run],
    subjects: tuple[str, str],
    runs: Sequence[Run],
    margin: float | None,
) -> Verdict:
    """Return the verdict on `first` against `second`. `runs` include both, and determine the metric."""
    if mismatches := find_config_mismatches(runs):
        return Verdict(None, f"the methods cannot be compared, since they differ in {mismatches}")
    for side, noun in ((first, "contender"), (second, "baseline")):
        if not can_select_best(side):
            problem = f"no validation set selects the best of {format_count(len(side), noun)}"
            return Verdict(None, f"{problem}, so there is no verdict: set dataset.validation=0.2")
    metric = select_metric(runs, margin)
    if not metric.seeds:
        return Verdict(None, "the methods cannot be compared, since no seed is common to all of them")

    gain, outcome = compare_runs(first, second, metric)
    failed = [name for name, count in zip(subjects, gain.failures, strict=True) if count == gain.n]
    if len(failed) == 2:
        return Verdict(None, f"every network of {subjects[0]} and of {subjects[1]} failed")
    is_tuned = all(map(labels.is_tuned, [*first, *second]))
    gist = f"{subjects[0]} {labels.get_outcome_verb(outcome)} {subjects[1]}"
    gist = "at untuned learning rates, " * (not is_tuned) + gist
    clauses = [f"{gist}: {metric.describe_gain(gain)}", describe_failures(gain.failures, gain.n)]
    if outcome == "better":
        bound = compute_proportion_bound(gain.failures[0], gain.n, 1 - FAILURE_BOUND_LEVEL)
        clauses[-1] += (
            f", so its failure rate is at most {math.ceil(100 * bound)}% "
            f"with {FAILURE_BOUND_LEVEL:.0%} confidence"
        )
    clauses += [f"every network of {name} failed" for name in failed]
    seeds_needed, is_final = None, outcome != NO_VERDICT
    if outcome == NO_VERDICT:
        clauses.append("a verdict needs repeats=2 or more")
    elif outcome == "undecided":
        is_final = not _can_seeds_decide(gain, metric)
        if not is_final and gain.n >= MIN_POWER_SEED_COUNT:
            seeds_needed = _estimate_required_seeds(gain, metric)
        clauses += _explain_undecided(gain, metric, is_final, seeds_needed)
    elif outcome != "equivalent" and not failed and min(abs(gain.low), abs(gain.high)) < metric.margin:
        margin_text = format_number(metric.margin, ".3g") + metric.unit
        clauses.append(f"the difference may be below the margin of {margin_text}")
    return Verdict(
        outcome=None if outcome == NO_VERDICT else outcome,
        message="; ".join(clauses),
        gain=gain.mean,
        interval=(gain.low, gain.high),
        score=metric.label,
        margin=metric.margin,
        seeds=gain.n,
        seeds_needed=seeds_needed,
        contender=_find_most_selected_method(first, metric),
        baseline=_find_most_selected_method(second, metric),
        gist=gist,
        level=gain.level,
        median_gain=gain.median,
        standard_error=math.sqrt(gain.uncertainty.seed_variance / gain.n) if gain.n > 1 else math.nan,
        failures=gain.failures,
        is_sensitive=metric.is_sensitive,
        is_final=is_final,
        methods=(_name_side(first, "contender"), _name_side(second, "baseline")),
        subjects=subjects,
        is_tuned=is_tuned,
    )


def describe_failures(failures: tuple[int, int], seed_count: int) -> str:
    first, second = (f"{count:,} of {seed_count:,}" for count in failures)
    return f"training diverged or failed to learn in {first} runs for the former and {second} for the latter"


def _can_become_equivalent(metric: Metric) -> bool:
    """Return False if the positive control is already shown to lose less than the margin."""
    return metric.is_sensitive or not metric.positive_control.high <= metric.margin


def _can_seeds_decide(gain: Difference, metric: Metric) -> bool:
    """Return whether a later look could decide, for any mean that the seeds so far leave plausible."""
    looks = list_later_seed_counts(gain.n)
    if not looks:
        return False
    if math.isnan(gain.low):
        return True
    limit = gain.uncertainty.compute_min_half_width(looks[-1], get_error_rate(looks[-1]) / 2)
    if limit < metric.margin and _can_become_equivalent(metric):
        return True
    largest_mean = abs(gain.mean) + gain.uncertainty.compute_seed_half_width(gain.n, (1 - gain.level) / 2)
    return largest_mean > max(limit, metric.margin)


def _estimate_required_seeds(gain: Difference, metric: Metric) -> int | None:
    """Return the first later look whose interval probably excludes 0 or lies within the margin."""
    distance = max(abs(gain.mean), (metric.margin - abs(gain.mean)) * _can_become_equivalent(metric))
    side = -1 if (gain.mean > 0) == (distance == abs(gain.mean)) else 1  # of the bound that decides
    for count in list_later_seed_counts(gain.n):
        half_width = gain.uncertainty.compute_half_width(count, get_error_rate(count) / 2, side)
        standard_error = math.sqrt(gain.uncertainty.seed_variance / count)
        if half_width + compute_t_quantile(count, 1 - POWER) * standard_error <= distance:
            return count
    return None


def _explain_undecided(
    gain: Difference, metric: Metric, is_final: bool, seeds_needed: int | None
) -> list[str]:
    clauses, last_look = [], SEED_COUNTS[-1]
    control, is_within_margin = (
        metric.positive_control,
        classify_interval(gain, metric.margin) == "equivalent",
    )
    if control.n < 2 and is_within_margin:
        clauses.append("equivalence is not shown, since there is no positive control (undertrained baseline)")
    elif is_within_margin or not _can_become_equivalent(metric):
        clauses.append(
            "equivalence is not shown, since even the positive control, a baseline that stops after a "
            "twentieth of its steps, does not lose"
        )
    limit = gain.uncertainty.compute_min_half_width(last_look, get_error_rate(last_look) / 2)
    if metric.holdout and limit > max(metric.margin, abs(gain.mean)):
        rows = format_count(
            metric.holdout.pool_size or metric.holdout.count_rows(last_look), "distinct test sample"
        )
        smallest = format_number(limit, ".2g") + metric.unit
        clauses.append(
            f"all seeds together have at most {rows}, too few to detect a difference below {smallest}"
        )
    if seeds_needed:
        clauses.append(f"{seeds_needed:,} seeds would probably decide it")
    elif not is_final and gain.n < MIN_POWER_SEED_COUNT:
        clauses.append(
            f"{gain.n} seeds are too few to estimate how many would decide it: try repeats={SEED_COUNTS[1]}"
        )
    elif not is_final:
        clauses.append(f"even {last_look} seeds would probably not decide it")
    elif gain.n < last_look:
        clauses.append("more seeds would not help")
    return clauses


def _describe_sides(contenders: Sequence[Run], baselines: Sequence[Run]) -> tuple[str, str]:
    """Return the names of the contender side and of the baseline side, for use in a sentence."""
    tuned = "tuned " if all(map(labels.is_tuned, [*contenders, *baselines])) else ""
    contender, baseline = "the best contender", f"the best {tuned}baseline"
    if len(contenders) == 1:
        [contender] = labels.group_by_method(contenders)
    elif all(map(labels.is_fractional, contenders)):
        contender = "the best fractional optimizer"
    if len(baselines) == 1:
        [name] = labels.group_by_method(baselines)
        baseline = tuned + name
    return contender, baseline


def _name_side(side: Sequence[Run], noun: str) -> str:
    """Name what enters the difference: one run, or each seed's best of several."""
    first_name, *other_names = labels.group_by_method(side)
    if other_names:
        return f"best of {format_count(1 + len(other_names), noun)} per seed"
    return first_name + f", best of {len(side):,} configurations per seed" * (len(side) > 1)


def _find_most_selected_method(side: Sequence[Run], metric: Metric) -> str:
    run, _ = find_most_selected(side, metric.seeds)
    return next(name for name, group in labels.group_by_method(side).items() if run in group)


def build_verdict_rows(verdicts: Mapping[str, Verdict]) -> list[dict[str, str | float | None]]:
    """Return one table row for each task's verdict."""
    return [
        {
            "data": data,
            "contender": verdict.methods[0],
            "baseline": verdict.methods[1],
            "score": verdict.score,
            "gain": verdict.gain,
            "from": verdict.interval[0],
            "to": verdict.interval[1],
            "seeds": verdict.seeds,
            "verdict": verdict.outcome or NO_VERDICT,
            "seeds needed": verdict.seeds_needed,
        }
        for data, verdict in verdicts.items()
    ]


# By the outcome against the control. A contender that loses gains nothing from its direction either.
_EXPLANATIONS = {"better": "direction", "equivalent": "schedule", "worse": "schedule"}


@dataclass(frozen=True)
class ControlComparison:
    """A method's results paired with its step-size-matched controls, in the seeds that have both."""

    pairs: dict[int, tuple[SeedResult, Control]]
    gain: Difference  # of the contender over its control
    outcome: str

    @property
    def failed_control_count(self) -> int:
        return sum(control.result.status != "ok" for _, control in self.pairs.values())

    @property
    def optimizer(self) -> str:
        """The controls' reference optimizer, or "" if the records do not name it."""
        return format_list(sorted({control.optimizer for _, control in self.pairs.values()} - {""}))

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS.get(self.outcome, self.outcome)


def pair_with_controls(runs: Sequence[Run], metric: Metric) -> dict[str, ControlComparison]:
    """Compare each method that has controls with them, using Bonferroni-corrected intervals."""
    paired = {}
    for name, group in group_selectable_runs(runs).items():
        seeds = metric.select_results(group)
        if pairs := {number: (seed, seed.control) for number, seed in seeds.items() if seed.control}:
            paired[name] = pairs
    results = {}
    for name, pairs in paired.items():
        scores = metric.score_results({number: seed for number, (seed, _) in pairs.items()})
        control_scores = metric.score_results({number: each.result for number, (_, each) in pairs.items()})
        gain = metric.estimate_gain(scores, control_scores, len(paired), is_sequential=True)
        results[name] = ControlComparison(pairs, gain, metric.classify_gain(gain))
    return results


def describe_control_comparison(name: str, result: ControlComparison, metric: Metric) -> str:
    meaning = {
        "better": "so its update direction matters",
        "equivalent": "so it amounts to a step-size schedule",
        "worse": "so its update direction does harm",
        "undecided": "so no effect of its update direction is detected",
        NO_VERDICT: "which takes repeats=2 or more",
    }[result.outcome]
    verb = labels.get_outcome_verb(result.outcome)
    reference = f" ({result.optimizer})" if result.optimizer else ""
    gain = metric.format_gain(result.gain)
    text = f"{name} {verb} its step-size-matched control{reference}, {meaning}: {gain}"
    if omitted_count := len(metric.seeds) - len(result.pairs):
        text += f", without the {format_count(omitted_count, 'seed')} in which it failed or has no control"
    if result.failed_control_count:
        text += (
            f", where {result.failed_control_count} of {format_count(len(result.pairs), 'control')} failed"
        )
    return text


def build_control_rows(results: dict[str, ControlComparison], metric: Metric) -> list[dict[str, str | float]]:
    return [
        {
            "method": name,
            "score": fmean(metric.get_score(seed) for seed, _ in result.pairs.values()),
            "twin": fmean(metric.get_score(control.result) for _, control in result.pairs.values()),
            "gain": result.gain.mean,
            "from": result.gain.low,
            "to": result.gain.high,
            "seeds": result.gain.n,
            "failed twins": result.failed_control_count,
            "verdict": result.outcome,
            "explanation": result.explanation,
            "control optimizer": result.optimizer,
        }
        for name, result in results.items()
    ]
