"""The section that lists a sweep's configurations: a ranked table, trends, heat maps and learning curves."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from statistics import fmean
from typing import Any

from fracbp.report import comparison, labels
from fracbp.report.blocks import Block, Cell, Plot, ResultTable, Section
from fracbp.report.formatting import format_count, format_value
from fracbp.report.plots import comparisons
from fracbp.report.plots.comparisons import HeatMap
from fracbp.report.records import Archive, Run
from fracbp.report.sections import common, single
from fracbp.report.statistics import (
    NO_VERDICT,
    Metric,
    are_validated,
    can_select_best,
    find_most_selected,
    select_best_runs,
)
from fracbp.storage.metrics import MetricDefinition

TITLE = "Every configuration"
MAX_PLOT_ROWS = 24  # of a figure with a row for each run
MAX_HEAT_MAPS = 6
MAX_HEAT_MAP_VALUES = 24  # along one axis
_LOG_EVIDENCE = MetricDefinition("log_evidence", "log evidence", sign=1)


def build_sweep_section(runs: Sequence[Run], metric: Metric, archive: Archive, brief: bool) -> Section:
    """List every configuration's score. `brief` omits the curves and differences, which others show."""
    run_labels = labels.create_run_labels(runs)
    ranked = _rank_runs(runs, metric)
    best = ranked[0] if can_select_best(runs) else None
    blocks: list[Block] = [_build_runs_table(runs, ranked, run_labels, metric, brief)]
    has_one_config_per_method = len(labels.group_by_method(runs)) == len(runs)
    if brief and has_one_config_per_method:
        return Section(TITLE, blocks=blocks, folded=True)
    plots = _build_heat_maps(runs, metric, best)
    if not brief:
        plots = _build_trend_plots(runs, metric) + plots
        if not plots and len(runs) <= MAX_PLOT_ROWS:
            plots = [common.build_seed_plot({run_labels[run]: [run] for run in ranked}, metric)]
        stride = 1 if len(runs) <= common.MAX_LINES else math.ceil(len(runs) / common.MAX_LINES)
        named = {run_labels[run]: run for run in ranked[::stride]}
        suffix = f" of {len(named)} evenly spaced rows of the table" * (stride > 1)
        plots += common.build_curve_plots(named, metric, archive, suffix)
        plots += single.build_tuning_plots(named, archive, suffix)
    return Section(TITLE, _describe_best_config(runs, best, run_labels, metric), blocks + plots)


def _compute_selection_error(run: Run, metric: Metric, is_validated: bool) -> float:
    """Return the mean of what selection minimises: the validation error, or minus the log evidence.

    It is NaN if a seed failed.
    """
    seeds = metric.select_results([run]).values()
    errors = (s.validation_error if is_validated else -s.metrics.get("log_evidence", math.nan) for s in seeds)
    return fmean(math.nan if error is None else error for error in errors)


def _rank_runs(runs: Sequence[Run], metric: Metric) -> list[Run]:
    """Sort by the seeds that select a run, then by validation error. Without a selection, keep the order."""
    if not can_select_best(runs):
        return list(runs)
    votes = Counter(select_best_runs(runs, metric.seeds).values())
    best, _ = find_most_selected(runs, metric.seeds)
    is_validated = are_validated(runs)

    def get_rank(run: Run) -> tuple[float, ...]:
        error = _compute_selection_error(run, metric, is_validated)
        return run is not best, -votes[run], math.inf if math.isnan(error) else error, run.failed_count

    return sorted(runs, key=get_rank)


def _describe_best_config(
    runs: Sequence[Run], best: Run | None, run_labels: dict[Run, str], metric: Metric
) -> str:
    if best is None:
        return (
            f"none of the {len(runs):,} configurations is named the best, since that takes a validation set "
            "for each: add dataset.validation=0.2"
        )
    _, votes = find_most_selected(runs, metric.seeds)
    seed_count = len(metric.get_scores(best))
    basis = "validation data" if are_validated(runs) else "its evidence"
    selection = f"selected on {basis}" + f" in {votes} seeds" * (seed_count > 1)
    score = metric.format_score(metric.compute_mean(best))
    result = (
        f"mean {metric.label} of {score} over all seeds"
        if seed_count > 1
        else f"{metric.label} of {score} in one seed"
    )
    return f"the best of {len(runs):,} configurations is {run_labels[best]}: {selection}, with a {result}"


def _build_runs_table(
    runs: Sequence[Run], ranked: Sequence[Run], run_labels: dict[Run, str], metric: Metric, brief: bool
) -> ResultTable:
    """Return a row for each of `ranked`. Differences are from a reference that no score has selected."""
    can_select, is_validated = can_select_best(runs), are_validated(runs)
    criterion, criterion_label = _get_criterion(runs)
    votes = Counter(select_best_runs(runs, metric.seeds).values())
    reference = min(runs, key=lambda run: bool(run.failed_count))  # the first without a failure
    # The labels show the fixed settings. Tuned values need their own columns.
    tuned_names = ["width"] * any(run.first_seed.search for run in runs)
    tuned_names += dict.fromkeys(labels.get_field_label(r, name) for r in runs for name in r.tuned_fields)
    criterion_heading = criterion_label + " at selection" * (criterion_label == metric.axis_label)
    selection = {"seeds that select it": "d", criterion_heading: "#.4g"}
    columns = {"configuration": "", **(selection if can_select else {}), **common.get_score_columns(metric)}
    columns |= {"failed": "d", **({} if brief else common.get_difference_columns(metric))}
    columns |= dict.fromkeys(tuned_names, "s")
    rows: list[list[Cell]] = []
    for run in ranked:
        row: list[Cell] = [run_labels[run]]
        if can_select:
            row += [votes[run], criterion.convert_error(_compute_selection_error(run, metric, is_validated))]
        row += [*common.get_score_cells(metric.get_scores(run)), run.failed_count]
        row += [] if brief else _compare_with_reference(run, reference, metric, len(runs) - 1)
        rows.append([*row, *map(common.format_selected_values(run).get, tuned_names)])

    caption = _describe_runs_table(runs, metric, brief)
    csv_columns: dict[str, list[Cell]] = {"seeds": [len(metric.get_scores(run)) for run in ranked]}
    csv_columns |= {m.axis_label: list(map(m.compute_mean, ranked)) for m in metric.pair_with_train()[:-1]}
    for key in labels.find_varying_keys(runs):
        csv_columns[key] = [_convert_to_cell(_get_effective_value(run, key)) for run in ranked]
    bold_cells = [(0, index) for index in range(len(columns))] if can_select else []
    return ResultTable("runs", caption, columns, rows, csv_columns=csv_columns, bold_cells=bold_cells)


def _describe_runs_table(runs: Sequence[Run], metric: Metric, brief: bool) -> str:
    means = f"Means over {format_count(len(metric.get_scores(runs[0])), 'seed')}"
    sentences = [f"{means}, in the sweep’s order."]
    if can_select_best(runs):
        criterion, label = _get_criterion(runs)
        sentences = [
            f"{means}. Each seed selects the configuration with the {criterion.superlative} {label}.",
            f"The table is sorted by the number of such seeds, then by mean {label}. The best is in bold.",
        ]
        if len(set(select_best_runs(runs, metric.seeds).values())) > 1:
            score = metric.format_score(fmean(metric.select_scores(runs).values()))
            sentences.append(f"With each seed’s own selection, the mean {metric.label} is {score}.")
    if not brief:
        sentences.append(
            f"The {common.get_difference_label(metric)} is from the sweep’s first configuration without a "
            f"failure, and its CI is corrected for {format_count(len(runs) - 1, 'comparison')}."
        )
        if any(run.failed_count == len(run.seeds) for run in runs):
            sentences.append("A configuration whose networks all failed is worse, whatever its CI.")
        if mismatches := comparison.find_config_mismatches(runs):
            sentences.append(f"Configurations that differ in {mismatches} get no verdict.")
    return " ".join(sentences) + common.describe_shared_seeds(runs, metric)


def _get_criterion(runs: Sequence[Run]) -> tuple[MetricDefinition, str]:
    """Return the metric that selects among `runs`, and its label."""
    objective = runs[0].objective
    return (
        (objective, f"validation {objective.title}")
        if are_validated(runs)
        else (_LOG_EVIDENCE, "log evidence")
    )


def _compare_with_reference(run: Run, reference: Run, metric: Metric, comparison_count: int) -> list[Cell]:
    if run is reference:
        return [None, "reference"]
    difference, outcome = comparison.compare_runs([run], [reference], metric, comparison_count)
    is_comparable = not comparison.find_config_mismatches([reference, run])
    return common.get_difference_cells(difference, outcome if is_comparable else NO_VERDICT, metric)


def _get_effective_value(run: Run, key: str) -> Any:
    return run.settings[key] if labels.is_effective_setting(run, key) else None


def _convert_to_cell(value: Any) -> Cell:
    return format_value(value) if isinstance(value, tuple) else value


def find_swept_keys(runs: Sequence[Run]) -> list[str]:
    """Return the varying keys, without those whose values follow from another key's."""

    def count_values(*keys: str) -> int:
        return len({tuple(run.settings.get(key) for key in keys) for run in runs})

    swept: list[str] = []
    varying = labels.find_varying_keys(runs)
    for key in sorted(varying, key=lambda key: (-count_values(key), not key.endswith(".name"))):
        if all(count_values(other, key) > count_values(other) for other in swept):
            swept.append(key)
    return swept


def _build_heat_maps(runs: Sequence[Run], metric: Metric, best: Run | None) -> list[Block]:
    """Return a plot with a panel for each pair of swept keys. Declared methods get separate panels."""
    groups = labels.group_by_method(runs) if labels.has_declared_sides(runs) else {"": list(runs)}
    candidates = (
        _create_heat_map(title, group, *keys)
        for title, group in groups.items()
        for keys in combinations(find_swept_keys(group), 2)
    )
    heat_maps = [each for each in candidates if max(len(each.rows), len(each.columns)) <= MAX_HEAT_MAP_VALUES]
    if not heat_maps:
        return []
    caption = f"The mean {metric.label} against each pair of swept hyperparameters."
    if any(len(cell) > 1 for each in heat_maps for cell in each.cells.values()):
        caption += " A cell with several configurations shows their median."
    if len(heat_maps) > MAX_HEAT_MAPS:
        caption += f" These are the first {MAX_HEAT_MAPS} of {len(heat_maps)} pairs."
    draw = partial(comparisons.plot_heat_maps, content=heat_maps[:MAX_HEAT_MAPS], metric=metric, best=best)
    return [Plot("heat_map", caption, draw)]


def _create_heat_map(title: str, runs: Sequence[Run], row_key: str, column_key: str) -> HeatMap:
    """The key with more values, `row_key`, goes down the page, where there is room."""

    def list_values(key: str) -> list[Any]:
        values = list(dict.fromkeys(run.settings.get(key) for run in runs))
        return sorted(values) if all(type(value) in (int, float) for value in values) else values

    def format_values(key: str, values: list[Any]) -> list[str]:
        example = {run.settings.get(key): run for run in runs}
        return ["unset" if v is None else labels.format_setting_value(example[v], key) for v in values]

    rows, columns = list_values(row_key), list_values(column_key)
    cells = labels.group_runs(
        runs, lambda run: (rows.index(run.settings.get(row_key)), columns.index(run.settings.get(column_key)))
    )
    axis_labels = column_key.removesuffix(".name"), row_key.removesuffix(".name")
    return HeatMap(
        title, *axis_labels, format_values(column_key, columns), format_values(row_key, rows), cells
    )


def _build_trend_plots(runs: Sequence[Run], metric: Metric) -> list[Block]:
    """Plot the score against the numeric setting that has the most distinct values."""
    swept = find_swept_keys(runs)
    numbers = {
        key: {run.settings[key] for run in runs}
        for key in swept
        if all(type(run.settings.get(key)) in (int, float) for run in runs)
    }
    key = max(numbers, key=lambda key: len(numbers[key]), default=None)
    if key is None or len(numbers[key]) < 3:
        return []

    def get_other_settings(run: Run) -> tuple[object, ...]:
        return run.label, run.side, *(run.settings.get(other) for other in swept if other != key)

    groups = labels.group_runs(runs, get_other_settings)
    if len(groups) == len(runs):
        return []
    visible = list(groups.values())[: common.MAX_LINES]
    run_labels = labels.create_run_labels([group[0] for group in visible])
    lines = {run_labels[group[0]]: {run.settings[key]: run for run in group} for group in visible}
    content = [comparisons.LinePanel("", m, lines) for m in metric.pair_with_train()]
    caption = f"The mean {metric.title} against {key}. Bars show one standard error."
    if len(visible) < len(groups):
        caption += f" These are the first {len(visible)} of {len(groups)} lines; the table has all."
    return [Plot("trend", caption, partial(comparisons.plot_lines, content=content, xlabel=key, ticks=None))]
