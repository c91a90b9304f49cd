"""Blocks that several sections show."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from fracbp.report import labels
from fracbp.report.blocks import Block, Cell, Claim, Plot, Section, Statistic
from fracbp.report.formatting import format_list, format_range
from fracbp.report.plots import comparisons, training, trajectories
from fracbp.report.records import Archive, Curve, Run
from fracbp.report.statistics import (
    ClaimStatus,
    Estimate,
    Metric,
    Scores,
    combine_statuses,
    compute_sample_std,
)
from fracbp.storage.metrics import LOSS, MetricDefinition
from fracbp.storage.result import BASELINE_NAMES, BaselineComparison, compare_with_baselines

MAX_LINES = 8  # as many as there are colours
MAX_PLOTTED_DATASETS = 12  # further data sets get only tables
MAX_TRAJECTORIES = 6 * MAX_LINES
_MIN_CURVE_POINTS = 3
BAND_NOTE = "A line is the median and its band the interquartile range of the seeds that have not diverged."
FAILED_COLUMNS = {"diverged": "d", "collapsed": "d", "underfit": "d"}


def get_file_prefix(dataset_number: int, dataset_count: int) -> str:
    return f"{dataset_number}_" if dataset_count > 1 else ""


def get_score_columns(metric: Metric) -> dict[str, str]:
    return dict.fromkeys((metric.axis_label, "sd"), metric.format_spec)


def get_score_cells(scores: Scores) -> list[Cell]:
    values = list(scores.values())
    return [fmean(values), compute_sample_std(values)]


def get_difference_columns(metric: Metric) -> dict[str, str]:
    return {"difference": f"+{metric.format_spec}", "verdict": ""}


def get_difference_cells(difference: Estimate, outcome: str, metric: Metric) -> list[Cell]:
    interval = difference.low, difference.high
    return [Statistic(difference.mean, f"+{metric.format_spec}", interval, difference.level), outcome]


def get_difference_label(metric: Metric) -> str:
    """Return text like `difference in test accuracy (percentage points)`."""
    notes = ["percentage points"] * (metric.scale == 100) + ["positive is better"] * (metric.sign < 0)
    return f"difference in {metric.label}" + "".join(f" ({note})" for note in notes)


def count_failures(runs: Sequence[Run]) -> list[Cell]:
    statuses = [seed.status for run in runs for seed in run.seeds.values()]
    return [statuses.count(status) for status in FAILED_COLUMNS]


def format_selected_values(run: Run) -> dict[str, str]:
    """Format the ranges of the final networks' width, learning rate and tuned hyperparameters."""
    seeds = run.seeds.values()
    cells = {"width": format_range(seed.hidden for seed in seeds)} if run.has_width else {}
    if not math.isnan(run.first_seed.lr):
        cells[labels.get_field_label(run, "lr")] = format_range(seed.lr for seed in seeds)
    for name in run.tuned_fields:
        values = (run.get_tuned_values(seed)[name] for seed in seeds)
        cells[labels.get_field_label(run, name)] = format_range(values)
    return cells


def describe_shared_seeds(runs: Sequence[Run], metric: Metric) -> str:
    """Return a sentence to append to a caption if `runs` differ in their seeds."""
    if all(len(run.seeds) == len(metric.seeds) for run in runs):
        return ""
    return f" Only the seeds that all runs have are compared: {len(metric.seeds) or 'none'}."


def build_seed_plot(groups: dict[str, list[Run]], metric: Metric) -> Plot:
    content = {}
    for name, runs in groups.items():
        seeds = metric.select_results(runs).values()
        content[name] = [(metric.get_score(seed), seed.status != "ok") for seed in seeds]
    caption = f"The {metric.label} of every seed."
    return Plot("seeds", caption, partial(comparisons.plot_seed_scores, content=content, metric=metric))


def scale_curves(curves: Sequence[Curve], metric: MetricDefinition) -> list[Curve]:
    return [(steps, values * metric.scale) for steps, values in curves]


def get_curves_by_seed(run: Run, tag: str, archive: Archive) -> dict[int, Curve]:
    """Return the curves for `tag`, or {} if a job's curves are missing or two jobs share a seed."""
    curves = archive[run].curves.get(tag, [])
    return dict(zip(run.seeds, curves, strict=True)) if len(curves) == len(run.seeds) else {}


def build_curve_plots(
    named_runs: dict[str, Run], metric: Metric, archive: Archive, suffix: str = ""
) -> list[Block]:
    """Return one plot, or none if the runs recorded no curves. `suffix` qualifies the caption."""
    panels, content = select_curve_panels(named_runs.values(), metric, archive), {}
    for label, (definition, tag) in panels.items():
        by_name = {name: archive[run].curves.get(tag, []) for name, run in named_runs.items()}
        if nonempty := {n: scale_curves(c, definition) for n, c in by_name.items() if has_points(c)}:
            content[label] = nonempty
    definitions = {label: definition for label, (definition, _) in panels.items()}
    draw = partial(training.plot_curves, content=content, metrics=definitions)
    return [Plot("learning_curves", f"Learning curves{suffix}. {BAND_NOTE}", draw)] if content else []


def select_curve_panels(
    runs: Iterable[Run], metric: Metric, archive: Archive
) -> dict[str, tuple[MetricDefinition, str]]:
    """Return the metric and the tag of each panel of learning curves, by its y label.

    A task records its test score only at the end, so its panel shows the validation set.
    """
    panels: dict[str, tuple[MetricDefinition, str]] = {"training loss": (LOSS, "train/loss")}
    recorded = [archive[run].curves for run in runs]
    for each in (metric, replace(metric, split="validation")):
        curves = (curve for by_tag in recorded for curve in by_tag.get(get_curve_tag(each), []))
        if any(len(steps) >= _MIN_CURVE_POINTS for steps, _ in curves):
            return panels | {each.axis_label: (each, get_curve_tag(each))}
    return panels


def get_curve_tag(metric: Metric) -> str:
    return f"{metric.split}/{metric.name}"


def has_points(curves: Sequence[Curve]) -> bool:
    return any(len(steps) for steps, _ in curves)


def build_trajectory_sections(runs: Sequence[Run], archive: Archive) -> list[Section]:
    """Return a section with each run's iterates, if the task is a function of two variables."""
    if runs[0].has_data:
        return []
    content = {
        label: (trajectory, run.first_seed.status)
        for run, label in labels.create_run_labels(runs).items()
        if (trajectory := archive[run].trajectory)
    }
    caption = (
        "The first seed’s iterates on contours of the loss. A dot marks the last one, and a cross that of a "
        "run that failed, which is drawn until it leaves the plot."
    )
    if len(content) > MAX_TRAJECTORIES:
        caption += f" These are the first {MAX_TRAJECTORIES} of {len(content)} configurations."
    draw = partial(trajectories.plot_trajectories, content=dict(list(content.items())[:MAX_TRAJECTORIES]))
    return [Section("Trajectories", blocks=[Plot("trajectories", caption, draw)])] if content else []


def describe_baseline_models(run: Run, metric: Metric) -> str:
    """Return the clause that compares `run` with a constant and a linear model, if they were scored."""
    if not (result := _compare_with_baseline_models(run)):
        return ""
    scores = _format_baseline_scores(run, result, metric)
    if unbeaten := result["no_better_than"]:
        return f", which is no better than {run.baseline_names[unbeaten]} ({scores})"
    return f", where {scores}"


def build_baseline_sections(runs: Sequence[Run], metric: Metric) -> list[Section]:
    compared = {run: result for run in runs if (result := _compare_with_baseline_models(run))}
    if not compared:
        return []
    most_seeds = max(compared, key=lambda run: len(run.seeds))
    sentences = [f"By {metric.label}, {_format_baseline_scores(most_seeds, compared[most_seeds], metric)}."]
    run_labels = labels.create_run_labels(runs)
    for model, name in most_seeds.baseline_names.items():
        if behind := [run_labels[run] for run in compared if compared[run]["no_better_than"] == model]:
            sentences.append(f"No better than {name}: {'; '.join(behind)}.")
    return [Section("Simple baselines", blocks=list(sentences))]


def _compare_with_baseline_models(run: Run) -> BaselineComparison:
    seeds = run.seeds.values()
    return compare_with_baselines([seed.metrics for seed in seeds], [seed.baseline_metrics for seed in seeds])


def _format_baseline_scores(run: Run, result: BaselineComparison, metric: Metric) -> str:
    constant, linear = (metric.format_score(metric.scale * result[m][metric.name]) for m in BASELINE_NAMES)
    return f"{run.baseline_names['constant']} reaches {constant} and a linear model {linear}"


def check_all_better(
    text: str, metric: Metric, pairs: dict[str, tuple[Scores, Scores]], *notes: str
) -> Claim:
    """Test that the first of every pair scores better, with Bonferroni-corrected intervals."""
    gains = {name: metric.estimate_gain(first, second, len(pairs)) for name, (first, second) in pairs.items()}
    evidence = [
        f"{name}: {metric.format_gain(gain)}, {metric.classify_gain(gain)}"
        if gain.n
        else f"{name}: not in this sweep"
        for name, gain in gains.items()
    ]
    return Claim(text, combine_statuses(map(metric.get_claim_status, gains.values())), [*evidence, *notes])


def format_claim_counts(claims: Sequence[Claim]) -> str:
    """Count `claims` by status, like `2 hold, 1 fails and 1 is undecided`."""
    counts = Counter(claim.status for claim in claims)
    verb_forms = {
        ClaimStatus.HOLDS: ("holds", "hold"),
        ClaimStatus.FAILS: ("fails", "fail"),
        ClaimStatus.UNDECIDED: ("is undecided", "are undecided"),
    }
    parts = [f"{counts[v]} {forms[counts[v] > 1]}" for v, forms in verb_forms.items() if counts[v]]
    return format_list(parts)
