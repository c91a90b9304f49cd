"""Plots that compare runs: lines, intervals and heat maps."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

import numpy as np
from matplotlib.colors import LogNorm, Normalize

from fracbp.report.formatting import format_number
from fracbp.report.plots import style
from fracbp.report.plots.style import BLACK, BLUE, COLOURS, FAILURE_STYLE, GREEN, GREY, VERMILION, Drawing
from fracbp.report.records import Run
from fracbp.report.statistics import Estimate, Metric, compute_sample_std
from fracbp.storage.metrics import MetricDefinition

Line = dict[float, Run]

_OUTCOME_STYLES = {"better": (BLUE, "^"), "worse": (VERMILION, "v"), "equivalent": (GREEN, "s")}
_MAX_ANNOTATED_COLUMNS = 6  # of a heat map whose cells show their values
_MAX_ANNOTATED_ROWS = 16


@dataclass(frozen=True)
class LinePanel:
    """The title, metric and lines of one panel."""

    title: str
    metric: Metric
    lines: dict[str, Line]


def _find_score_limit(scores: Iterable[tuple[float, bool]], metric: Metric) -> float:
    """Return the worst score that an axis shows, given (score, failed) pairs. Failures may lie beyond it."""
    pairs = list(scores)
    trained = [score for score, failed in pairs if not failed]
    return style.find_inlier_limit(trained if len(trained) > 1 else [s for s, _ in pairs], metric.sign)


def plot_lines(
    drawing: Drawing, content: Sequence[LinePanel], xlabel: str, ticks: dict[float, str] | None
) -> None:
    """Plot means over seeds, with error bars of one standard error. The panels share their y limits."""
    names = list(dict.fromkeys(name for panel in content for name in panel.lines))
    all_axes = [drawing.add_panel(panel.title) for panel in content]
    visible: list[float] = []
    all_points: list[list[tuple[float, float]]] = []
    for axes, panel in zip(all_axes, content, strict=True):
        metric, failed = panel.metric, []
        all_runs = [run for line in panel.lines.values() for run in line.values()]
        limit = _find_score_limit(((metric.compute_mean(r), bool(r.failed_count)) for r in all_runs), metric)
        all_points.append([])
        for name, line in panel.lines.items():
            x, runs = zip(*sorted(line.items()), strict=True)
            scores = [list(metric.get_scores(run).values()) for run in runs]
            y = np.array([fmean(values) for values in scores])
            line_style = style.get_line_style(names.index(name))
            standard_error = np.array(
                [compute_sample_std(v) / math.sqrt(len(v)) if len(v) > 1 else 0 for v in scores]
            )
            axes.vlines(x, y - standard_error, y + standard_error, line_style["color"], alpha=0.35)
            axes.plot(x, y, label=name, **line_style)
            failed += [(x[index], y[index]) for index, run in enumerate(runs) if run.failed_count]
            is_visible = metric.sign * y >= metric.sign * limit
            visible += [*(y - standard_error)[is_visible], *(y + standard_error)[is_visible]]
            all_points[-1] += zip(x, y, strict=True)
        if failed:
            axes.plot(*zip(*failed, strict=True), label="a seed failed", **FAILURE_STYLE)
        axes.set(xlabel=xlabel, ylabel=metric.axis_label)
        if ticks:
            axes.set_xticks(list(ticks), list(ticks.values()))
        else:
            style.set_log_scale(axes, "x", [x for x, _ in all_points[-1]])
    for axes, points in zip(all_axes, all_points, strict=True):
        if content[0].metric.axis == "log":  # it may span many decades
            style.set_log_scale(axes, "y", [value for value in visible if value > 0])
        style.limit_axis(axes, "y", visible, points)


@dataclass(frozen=True)
class ForestRow:
    name: str
    difference: Estimate
    outcome: str
    is_verdict: bool = False  # the row that the page's headline states


def plot_forest(drawing: Drawing, rows: Sequence[ForestRow], margin: float, xlabel: str) -> None:
    """Plot each row's difference with its confidence interval, on a band of ± `margin`."""
    axes = style.add_row_panel(drawing, [row.name for row in rows])
    axes.axvspan(-margin, margin, color=GREEN, alpha=0.12, linewidth=0, label="± margin")
    axes.axvline(0, color=BLACK, linewidth=1)
    axes.grid(False, axis="y")
    for index, (row, tick_label) in enumerate(zip(rows, axes.get_yticklabels(), strict=True)):
        color, marker = _OUTCOME_STYLES.get(row.outcome, (GREY, "o"))
        bounds = [row.difference.low, row.difference.high]
        axes.plot(bounds, [index, index], color=color, linewidth=4 if row.is_verdict else 1.8)
        axes.plot(
            row.difference.mean, index, marker, color=color, markersize=8, mec="white", label=row.outcome
        )
        tick_label.set_fontweight("bold" if row.is_verdict else "normal")
    values = [(row.difference.mean, row.difference.low, row.difference.high) for row in rows]
    extents = [max(filter(math.isfinite, map(abs, each)), default=math.nan) for each in values]
    limit = style.find_inlier_limit([0, margin, *extents], -1)
    visible = [v for each, extent in zip(values, extents, strict=True) if extent <= limit for v in each]
    visible += [v for row, each in zip(rows, values, strict=True) if row.is_verdict for v in each]
    means = [(row.difference.mean, index) for index, row in enumerate(rows)]
    style.limit_axis(axes, "x", [-margin, margin, *visible], means)
    axes.set_xlabel(style.wrap_text(xlabel, 36, 3))


def plot_seed_scores(drawing: Drawing, content: dict[str, list[tuple[float, bool]]], metric: Metric) -> None:
    """Plot a row for each name in `content`, whose values are each seed's (score, failed) pair."""
    axes = style.add_row_panel(drawing, list(content))
    points: list[tuple[float, float]] = []
    for row, seeds in enumerate(content.values()):
        values, failed = (np.array(column) for column in zip(*seeds, strict=True))
        rows = row + np.linspace(-0.15, 0.15, len(values) + 2)[1:-1]
        axes.plot(values[~failed], rows[~failed], "o", color=BLUE, alpha=0.5, mew=0, ms=5.5, label="a seed")
        axes.plot(values.mean(), row, "|", color=VERMILION, markersize=14, mew=2.2, label="mean")
        if failed.any():
            axes.plot(values[failed], rows[failed], label="a seed that failed", **FAILURE_STYLE)
        points += zip(values, rows, strict=True)
    axes.set_xlabel(metric.axis_label)
    limit = _find_score_limit((pair for seeds in content.values() for pair in seeds), metric)
    visible = [value for value, _ in points if metric.sign * value >= metric.sign * limit]
    if metric.sign < 0:
        style.set_log_scale(axes, "x", visible, 5)
    style.limit_axis(axes, "x", visible, points)


@dataclass(frozen=True)
class HeatMap:
    """The runs of each cell, by (row, column). A cell shows the median of their mean scores."""

    title: str
    xlabel: str
    ylabel: str
    columns: Sequence[str]
    rows: Sequence[str]
    cells: dict[tuple[int, int], list[Run]]


def plot_heat_maps(drawing: Drawing, content: Sequence[HeatMap], metric: Metric, best: Run | None) -> None:
    """Plot each of `content` on one colour scale, and outline the cell that holds `best`."""
    scores = {
        run: metric.compute_mean(run) for each in content for runs in each.cells.values() for run in runs
    }
    limit = _find_score_limit(((score, bool(run.failed_count)) for run, score in scores.items()), metric)
    visible = [score for score in scores.values() if metric.sign * score >= metric.sign * limit] or [0.0]
    is_log = metric.axis == "log" and 0 < 12 * min(visible) < max(visible)
    for heat_map in content:
        values = np.full((len(heat_map.rows), len(heat_map.columns)), np.nan)
        for cell, runs in heat_map.cells.items():
            values[cell] = np.median([scores[run] for run in runs])
        row_count, column_count = values.shape
        is_annotated = column_count <= _MAX_ANNOTATED_COLUMNS and row_count <= _MAX_ANNOTATED_ROWS
        row_height = max(0.22, min(0.5, 1.8 / row_count))
        axes = style.add_row_panel(drawing, heat_map.rows, heat_map.title, row_height)
        norm = (LogNorm if is_log else Normalize)(min(visible), max(visible))
        edges = np.arange(column_count + 1) - 0.5, np.arange(row_count + 1) - 0.5
        colour_map = "viridis" if metric.sign > 0 else "viridis_r"
        mesh = axes.pcolormesh(*edges, values, norm=norm, cmap=colour_map, edgecolor="white", linewidth=0.4)
        is_clipped = len(visible) < len(scores)
        extend = ("min" if metric.sign > 0 else "max") if is_clipped else "neither"
        colour_bar = axes.figure.colorbar(mesh, ax=axes, extend=extend, label=metric.axis_label)
        colour_bar.ax.yaxis.set_major_formatter(style.TickFormatter())
        for (row, column), runs in heat_map.cells.items():
            if is_annotated and math.isfinite(value := values[row, column]):
                red, green, blue, _ = mesh.cmap(norm(value))
                color = BLACK if 0.3 * red + 0.6 * green + 0.1 * blue > 0.5 else "white"
                text = format_number(value, metric.format_spec)
                text = text if len(text) <= 7 else format_number(value, ".1e")
                axes.text(column, row, text, color=color, size=7.5, ha="center", va="center", in_layout=False)
            if any(run.failed_count for run in runs):
                corner = np.array([column, row]) + 0.3 * is_annotated * np.array([1, -1])
                axes.plot(*corner, "X", color=VERMILION, mec="white", mew=0.5, ms=7, label="a seed failed")
            if best in runs:
                x, y = column + np.array([-1, 1, 1, -1, -1]) / 2, row + np.array([-1, -1, 1, 1, -1]) / 2
                axes.plot(x, y, color=BLACK, linewidth=2, clip_on=False, zorder=4, label="best configuration")
        is_crowded = sum(map(style.measure_text, heat_map.columns)) + 2 * column_count > 36
        axes.set_xticks(
            range(column_count), style.wrap_labels(heat_map.columns, 14), rotation=90 * is_crowded
        )
        drawing.panels[-1].set_figheight(drawing.panels[-1].get_figheight() + 0.4 * is_crowded)
        axes.set(xlabel=style.wrap_text(heat_map.xlabel, 36), ylabel=style.wrap_text(heat_map.ylabel, 26))
        axes.grid(False)


def plot_tuning_progress(
    drawing: Drawing, content: dict[str, list[float]], objective: MetricDefinition
) -> None:
    """Plot the best score against the candidates tried, adding panels when the colours run out."""
    for batch in batched(content, len(COLOURS)):
        axes = drawing.add_panel(height=2.5)
        for index, name in enumerate(batch):
            errors = content[name]
            counts = range(1, len(errors) + 1)
            marker_stride = max(1, len(errors) // 6)
            line_style = style.get_line_style(index)
            axes.step(counts, errors, where="post", label=name, markevery=marker_stride, **line_style)
        axes.set(xlabel="candidates evaluated", ylabel=f"validation {objective.title}")
        axes.locator_params("x", integer=True)
        style.set_log_scale(axes, "y", [error for errors in content.values() for error in errors], 6)
