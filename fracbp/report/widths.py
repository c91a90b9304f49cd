"""Explains the choice of a width, for the report and the terminal alike.

Each sentence and its table come from one record, so that a reader can apply the stated rule to the table.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from fracbp.report import labels
from fracbp.report.blocks import Cell, ResultTable
from fracbp.report.formatting import format_count, format_number, format_range, select_number_format
from fracbp.report.records import Run, Search
from fracbp.search.pooling import PooledCurve, pool_curves
from fracbp.search.width import (
    EQUIVALENT_STANDARD_ERRORS,
    EVIDENCE_MARGIN,
    MAX_RELATIVE_MARGIN,
    MIN_RELATIVE_MARGIN,
)
from fracbp.storage.metrics import MetricDefinition

_LOG_EVIDENCE = MetricDefinition("log_evidence", "log evidence", sign=1)

_MARGIN_LIMITS = f"limited to between {MIN_RELATIVE_MARGIN:.0%} and {MAX_RELATIVE_MARGIN:.0%}"


@dataclass(frozen=True)
class WidthDecision:
    """A width, the sentences that justify it, and the numbers that they refer to."""

    width: int
    sentences: list[str]
    table: ResultTable


@dataclass(frozen=True)
class PooledWidthDecision(WidthDecision):
    summary: str  # a clause for a headline
    title: str  # of the metric
    means: dict[int, float]  # by width, in the metric's own sign
    threshold: float


def _get_criterion(run: Run) -> MetricDefinition:
    """Return the metric that ranks the widths of `run`. A width's `score` is its value as an error."""
    if run.settings["optimizer.name"] == "evidence":
        return _LOG_EVIDENCE
    return replace(run.objective, title=f"validation {run.objective.title}")


def _describe_comparison(criterion: MetricDefinition) -> tuple[str, str]:
    """Return the words for a value that meets a threshold, and for the offset that gives the threshold."""
    return ("at least", "minus") if criterion.sign > 0 else ("at most", "plus")


def explain_seed_width(run: Run, search: Search) -> WidthDecision:
    """Explain the width that the first seed of `run` chose in `search`."""
    chosen, criterion = run.first_seed.hidden, _get_criterion(run)
    assert isinstance(chosen, int)  # a width search never selects a list
    errors = {width: each.get("smoothed_error", each["score"]) for width, each in search.widths.items()}
    thresholds = {width: each.get("threshold", math.nan) for width, each in search.widths.items()}
    number_format = select_number_format(
        [(errors[width], bound) for width in errors for bound in (thresholds[width], errors[search.best])]
    )

    def format_error(error: float) -> str:
        return format_number(criterion.convert_error(error), number_format)

    is_smoothed = "smoothed_error" in search.widths[chosen]
    title = f"smoothed {run.objective.title}" if is_smoothed else criterion.title
    best_title = f"the {criterion.superlative} {title}"
    has_threshold = any(threshold > errors[search.best] for threshold in thresholds.values())
    text = f"Seed {next(iter(run.seeds))} chose {labels.format_width(run, str(chosen))}"
    if math.isnan(errors[chosen]):
        text += ", the smallest width, because every width failed."
    elif has_threshold:
        relation, operator = _describe_comparison(criterion)
        text += (
            f": the smallest width whose {title}, {format_error(errors[chosen])}, is {relation} its "
            f"threshold, {format_error(thresholds[chosen])}. A threshold is {best_title} "
            f"({format_error(errors[search.best])}, at {labels.format_width(run, str(search.best))}) "
            f"{operator} {_describe_tolerance(run, search)}."
        )
    elif chosen == search.best:
        text += f", which has {best_title}, {format_error(errors[chosen])}."
    else:
        text += f": {search.choice}. This result does not record the standard errors that decided."
    sentences = [text]
    if (span := run.first_seed.equal_widths) and span[0] < span[1]:
        tolerance = max(run.settings.get("search.tolerance", 0), EQUIVALENT_STANDARD_ERRORS)
        has_errors = _has_paired_errors(search)
        distance = f"{tolerance:g} standard errors ({_MARGIN_LIMITS})" if has_errors else _format_margin(run)
        exception = ", or better than it before smoothing," * is_smoothed
        sentences.append(  # a width between the two may score worse
            f"The smallest and the largest width that score within {distance} of the best{exception} are "
            f"{span[0]} and {span[1]}."
        )
    sentences.append(
        f"The search stopped after {format_count(len(search.widths), 'width')}: {search.reason}."
    )
    return WidthDecision(chosen, sentences, _build_seed_table(run, search, number_format, has_threshold))


def _has_paired_errors(search: Search) -> bool:
    return not math.isnan(search.widths[search.best].get("paired_standard_error", math.nan))


def _format_margin(run: Run) -> str:
    """Format the distance from the best score within which widths without standard errors are equivalent."""
    return f"{EVIDENCE_MARGIN:g}" if _get_criterion(run) is _LOG_EVIDENCE else f"{MIN_RELATIVE_MARGIN:.0%}"


def _describe_tolerance(run: Run, search: Search) -> str:
    if _get_criterion(run) is _LOG_EVIDENCE:
        return _format_margin(run)
    if not _has_paired_errors(search):
        return f"{_format_margin(run)} of it"
    return (
        f"{run.settings['search.tolerance']:g} × the standard error of the width’s paired difference from it "
        f"over the folds, {_MARGIN_LIMITS} of it"
    )


def _build_seed_table(run: Run, search: Search, number_format: str, has_threshold: bool) -> ResultTable:
    criterion, train = _get_criterion(run), run.training_objective
    formats = {  # the heading and number format of each key
        "lr": ("learning rate", ".3g"),
        f"train_{train.name}": (f"training {train.title}", "#.4g"),
        "score": (criterion.title, number_format),
        "smoothed_error": (f"smoothed {run.objective.title}", number_format),
        "paired_standard_error": ("paired standard error", "#.2g"),
        "threshold": ("threshold", number_format),
        "probability": ("posterior probability", ".3f"),
        "steps_to_converge": ("steps to converge", ".0f"),
    }
    omitted = ["lr"] * ("lr" not in run.tuned_fields) + ["threshold"] * (not has_threshold)
    tried = {width: dict.fromkeys(formats, math.nan) | each for width, each in sorted(search.widths.items())}
    keys = [
        key for key in formats if key not in omitted and _has_number(each[key] for each in tried.values())
    ]
    rows: list[list[Cell]] = []
    for width, each in tried.items():
        errors = {key: criterion.convert_error(each[key]) for key in ("score", "smoothed_error", "threshold")}
        outcome = "failed" if math.isnan(each["score"]) else "chosen" * (width == run.first_seed.hidden)
        rows.append([width, *map((each | errors).get, keys), outcome])
    columns = {"width": "d", **dict(formats[key] for key in keys), "outcome": ""}
    return ResultTable("widths", f"The widths that seed {next(iter(run.seeds))} tried.", columns, rows)


def _has_number(values: Iterable[float]) -> bool:
    return not all(map(math.isnan, values))


def _get_pooled_margins(run: Run) -> tuple[float, float]:
    """Return the absolute and the relative margin within which a pooled width is enough. One is 0."""
    if _get_criterion(run) is _LOG_EVIDENCE:
        return EVIDENCE_MARGIN, 0.0
    if margin := run.objective.default_margin:
        return margin, 0.0
    return 0.0, MIN_RELATIVE_MARGIN if run.objective.sign > 0 else MAX_RELATIVE_MARGIN


def _list_pooled_searches(run: Run) -> list[Search]:
    """Return the searches of the seeds with the most common architecture, since widths depend on it."""
    searches = defaultdict(list)
    for seed in run.seeds.values():
        if seed.search:
            record = seed.architecture
            searches[record and (record["bins"], record["depth"])].append(seed.search)
    return max(searches.values(), key=len, default=[])


def pool_seed_curves(run: Run) -> PooledCurve | None:
    """Pool the width searches of the seeds of `run`, if there are several. No test score enters."""
    curves = [
        {width: each.get("smoothed_error", each["score"]) for width, each in search.widths.items()}
        for search in _list_pooled_searches(run)
    ]
    return pool_curves(curves, *_get_pooled_margins(run))


def explain_pooled_width(run: Run) -> PooledWidthDecision | None:
    """Explain the width that is enough over all seeds of `run`, if several searched for one."""
    if (curve := pool_seed_curves(run)) is None:
        return None
    criterion, (low, high), widths = _get_criterion(run), curve.sufficient_range, list(curve.errors)
    bounds = curve.threshold, curve.errors[curve.best]
    number_format = select_number_format(
        [(error, each) for error in curve.errors.values() for each in bounds]
    )
    threshold, best = (format_number(criterion.convert_error(each), number_format) for each in bounds)
    is_dense, (margin, relative_margin) = labels.is_dense(run), _get_pooled_margins(run)
    span = str(low) if high == widths[-1] else format_range([low, high])
    subject = labels.format_width(run, span) + " or more" * (high == widths[-1])
    summary = f"{subject} {'are' if is_dense and subject != '1 unit' else 'is'} enough"
    if low == widths[-1] > widths[0]:
        summary = f"no width below the widest tried, {labels.format_width(run, span)}, is enough"
    relation, operator = _describe_comparison(criterion)
    text = (
        f"{summary[0].upper()}{summary[1:]}: at widths {format_range([low, high])}, the mean "
        f"{criterion.title} over {curve.seed_counts[widths[0]]} seeds is {relation} {threshold}. That is the "
        f"{criterion.superlative} mean ({best}, at {labels.format_width(run, str(curve.best))}) {operator} "
        + (f"{margin:g}." if margin else f"{relative_margin:.0%} of it.")
    )
    sentences = [text]
    if len(_list_pooled_searches(run)) < sum(seed.search is not None for seed in run.seeds.values()):
        sentences.append("Only the seeds with the most common choice of bins and depth are pooled.")
    if low == widths[0] > 1:
        sentences.append("A narrower network may also be enough: lower search.low to try one.")
    elif low == widths[-1] > widths[0]:
        sentences.append("A wider network may be better: raise search.high or search.max_hidden to try one.")
    means = {width: criterion.convert_error(error) for width, error in curve.errors.items()}
    rows: list[list[Cell]] = [
        [width, mean, curve.seed_counts[width], "enough" * (low <= width <= high)]
        for width, mean in means.items()
    ]
    caption = (
        "The mean over seeds. Each seed’s curve is interpolated in log width, and is constant beyond the "
        "widest network that it tried. Only consecutive widths around the best count as enough."
    )
    columns = {
        "width": "d",
        f"mean {criterion.title}": number_format,
        "seeds that reached this width": "d",
        "outcome": "",
    }
    table = ResultTable("pooled_widths", caption, columns, rows)
    return PooledWidthDecision(
        low, sentences, table, summary, criterion.title, means, criterion.convert_error(curve.threshold)
    )
