"""Plots of one run: learning curves, searches and predictions."""

from collections.abc import Mapping, Sequence
from itertools import batched

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fracbp.report.plots import style
from fracbp.report.plots.style import BLACK, BLUE, GREEN, GREY, VERMILION, Drawing
from fracbp.report.records import Candidate, Curve, Predictions, Search
from fracbp.storage.metrics import MetricDefinition

MAX_POINTS = 400
_MAX_TICK_LENGTH = 4  # characters that fit under a column of the confusion matrix


def plot_curves(
    drawing: Drawing,
    content: dict[str, dict[str, list[Curve]]],
    metrics: Mapping[str, MetricDefinition],
    log_steps: bool = False,
    title: str = "",
    xlabel: str = "step",
) -> None:
    """Plot the median and the interquartile range over seeds, in a panel for each y label of `content`.

    `metrics` holds the metric of each y label that has one. Panels are added when the colours run out.
    """
    names = list(dict.fromkeys(name for panel in content.values() for name in panel))
    for label, panel in content.items():
        lines = {name: _aggregate_curves(seeds) for name, seeds in panel.items()}
        metric = metrics.get(label)
        visible = _list_visible_values(list(lines.values()), metric)
        for batch in batched(names, len(style.COLOURS)):
            axes = drawing.add_panel(title, 2.5)
            for index, name in enumerate(batch):
                if name not in lines:
                    continue
                x, low, median, high = lines[name]
                line_style, stride = style.get_line_style(index), max(1, len(x) // 6)
                axes.plot(x, median, label=name, markevery=(index % stride, stride), **line_style)
                if len(panel[name]) > 1:
                    axes.fill_between(x, low, high, color=line_style["color"], alpha=0.15, linewidth=0)
            axes.set(xlabel=xlabel, ylabel=label)
            axes.locator_params("x", integer=xlabel == "step")
            if metric is None or metric.axis == "log":
                style.set_log_scale(axes, "y", visible, 6)
            ends = [(x[-1], median[-1]) for name, (x, _, median, _) in lines.items() if name in batch]
            style.limit_axis(axes, "y", visible, ends)
            if log_steps:
                style.set_log_scale(axes, "x", [step for x, *_ in lines.values() for step in x if step])


def _list_visible_values(lines: list[tuple[np.ndarray, ...]], metric: MetricDefinition | None) -> list[float]:
    """Return the values that the y axis must show. A line that blows up, or starts far off, leaves it."""
    values = np.concatenate([np.concatenate(quartiles) for _, *quartiles in lines])
    if metric is None:
        return values.tolist()
    sign = metric.sign
    starts = sorted((median[0] for _, _, median, _ in lines), key=lambda value: -sign * value)
    typical_start = starts[(len(starts) - 1) // 2]
    ends = [median[-1] for _, _, median, _ in lines]
    scores = sign * np.array([typical_start, *ends])  # higher is better
    worst = min(scores[0], style.find_inlier_limit(scores, 1))
    limit = worst - max(scores.max() - worst, 0.1 * abs(worst))  # leaves room for bands and fluctuations
    if metric.axis == "unit" and max(ends) > 0:
        limit = max(limit, 0)
    return values[sign * values >= limit].tolist()


def _aggregate_curves(seeds: list[Curve]) -> tuple[np.ndarray, ...]:
    """Return the steps, and the three quartiles over the seeds that reach each step.

    Seeds that train for different numbers of epochs are evaluated at different steps.
    """
    x = np.unique(np.concatenate([steps for steps, _ in seeds]))
    values = [np.interp(x, steps, y, left=np.nan, right=np.nan) for steps, y in seeds if len(steps)]
    return x, *np.nanquantile(values, (0.25, 0.5, 0.75), axis=0)


def plot_tuning(
    drawing: Drawing,
    tried: dict[str, list[Candidate]],
    used: dict[str, dict[str, float]],
    labels: dict[str, str],
    objective: MetricDefinition,
) -> None:
    """Plot the validation score against each tuned hyperparameter. `labels` holds their display names."""
    all_equal = len({str(values) for values in used.values()}) == 1
    for field, label in labels.items():
        axes = drawing.add_panel()
        relevant = {name: candidates for name, candidates in tried.items() if field in used[name]}
        for name, candidates in relevant.items():
            ordered = sorted(candidates, key=lambda candidate: candidate.values[field])
            x = [item.values[field] for item in ordered]
            y = [objective.convert_error(item.error) for item in ordered]
            line_style = style.get_line_style(list(tried).index(name))
            # Connect the points only if no other hyperparameter varies between candidates.
            axes.plot(x, y, label=name, linestyle="-" if len(used[name]) == 1 else "", **line_style)
            marker = {"label": "used", "color": BLACK} if all_equal else {"color": line_style["color"]}
            axes.axvline(used[name][field], linestyle="--", linewidth=1.2, **marker)
        combined = [candidate for candidates in relevant.values() for candidate in candidates]
        style.mark_failures(
            axes, [item.values[field] for item in combined if np.isnan(item.error)], objective.sign
        )
        style.set_log_scale(axes, "x", [item.values[field] for item in combined], 3 if field == "lr" else 30)
        style.set_log_scale(axes, "y", [objective.convert_error(item.error) for item in combined], 6)
        axes.set(xlabel=label, ylabel=f"validation {objective.title}")


def plot_width_search(
    drawing: Drawing,
    search: Search,
    chosen: int,
    label: str,
    objective: MetricDefinition,
    equal_widths: tuple[int, int] | None = None,
) -> None:
    """Plot `objective` or evidence against width, above the widths' probabilities and the search rounds."""
    widths = sorted(search.widths)

    def get_column(name: str) -> np.ndarray:
        return np.array([search.widths[width].get(name, np.nan) for width in widths])

    by_evidence = "probability" in search.widths[search.best]
    heights = [2.6] + [0.9] * by_evidence + [0.3 + 0.2 * len(search.rounds)] * bool(search.rounds)
    all_axes = drawing.add_stacked_axes(heights)
    axes, error = all_axes[0], get_column("standard_error")
    score = -get_column("score") if by_evidence else objective.convert_error(get_column("score"))
    score_label = "log evidence" if by_evidence else "validation ± standard error"
    axes.plot(widths, score, label=score_label, **style.get_line_style(1))
    axes.vlines(widths, score - error, score + error, VERMILION, alpha=0.4)
    if by_evidence:
        axes.set_ylabel("log evidence")
        all_axes[1].vlines(widths, 0, get_column("probability"), VERMILION, linewidth=6)
        all_axes[1].set(ylabel="probability", ylim=(0, 1), yticks=(0, 0.5, 1))
    else:
        if "train_error" in search.widths[search.best]:  # a task's metrics run only on held-out sets
            axes.plot(widths, get_column("train_error"), label="training", **style.get_line_style(0))
        if "smoothed_error" in search.widths[search.best]:
            smoothed = objective.convert_error(get_column("smoothed_error"))
            axes.plot(widths, smoothed, color=BLACK, linewidth=1.2, label="smoothed")
        axes.set_ylabel(objective.title)
    axes.axvline(chosen, color=BLACK, linestyle="--", linewidth=1.2, label=f"chosen: {chosen}")
    if equal_widths and equal_widths[0] < equal_widths[1]:
        axes.axvspan(*equal_widths, color=GREEN, alpha=0.12, linewidth=0, label="near the best")
    style.mark_failures(axes, np.array(widths)[np.isnan(score)], objective.sign)
    if search.rounds:
        _plot_rounds(all_axes[-1], search)
    _format_width_axis(all_axes[-1], widths, label)


def plot_pooled_widths(
    drawing: Drawing, means: dict[int, float], threshold: float, pooled_width: int, label: str
) -> None:
    axes = drawing.add_panel()
    axes.plot(list(means), list(means.values()), label="mean over seeds", **style.get_line_style(1))
    axes.axhline(threshold, color=GREY, linewidth=1.2, label="threshold")
    axes.axvline(pooled_width, color=BLACK, linestyle="--", linewidth=1.2, label=f"pooled: {pooled_width}")
    axes.set_ylabel(label)
    _format_width_axis(axes, list(means), "width")


def _plot_rounds(axes: Axes, search: Search) -> None:
    for row, step in enumerate(search.rounds, 1):
        axes.plot([step.a, step.c, step.d, step.b], [row] * 4, "o-", color=GREY, mfc=BLACK, mec=BLACK)
    rows = range(1, len(search.rounds) + 1)
    axes.set_yticks(rows, [str(row) for row in rows])
    axes.set(ylabel="iteration", ylim=(len(rows) + 0.6, 0.4))


def _format_width_axis(axes: Axes, widths: Sequence[int], label: str) -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    if max(widths) > 4 * len(widths):
        style.set_log_scale(axes, "x", widths)


def plot_error_by_width(
    drawing: Drawing,
    widths: Sequence[int],
    errors: np.ndarray,
    chosen: dict[str, list[int]],
    parabola: np.ndarray | None,
    interval: tuple[int, int] | None,
    label: str,
) -> None:
    """Plot `errors`, of shape [seeds, widths], above a histogram of the widths that each search selects."""
    top, bottom = drawing.add_stacked_axes([2.6, 1.3])
    top.plot(widths, errors.T, color=GREY, alpha=0.4, linewidth=0.7)
    top.plot([], [], color=GREY, linewidth=0.7, label="a seed")
    top.plot(widths, errors.mean(0), "o-", color=BLACK, label="mean")
    if parabola is not None:
        top.plot(widths, parabola, "--", color=VERMILION, label="best parabola")
    for axes in (top, bottom) if interval else ():
        assert interval
        axes.axvspan(
            interval[0] - 0.5, interval[1] + 0.5, color=GREEN, alpha=0.1, lw=0, label="heuristic bounds"
        )
    top.set_ylabel(label)
    top.margins(y=0.08)
    for index, (name, selected) in enumerate(chosen.items()):
        values, counts = np.unique(selected, return_counts=True)
        shift, bar = (index + 0.5) / len(chosen) - 0.5, 0.8 / len(chosen)
        color, hatch = style.COLOURS[(0, 4, 3, 5)[index % 4]], ("", "////", "....", "xxxx")[index % 4]
        bottom.bar(values + 0.8 * shift, counts, bar, color=color, hatch=hatch, ec="white", lw=0, label=name)
    bottom.set_ylabel("seeds that\nend here")
    bottom.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    _format_width_axis(bottom, widths, "width")


def plot_residuals(drawing: Drawing, predictions: Predictions) -> None:
    """Plot predicted against actual values, and residuals against predictions, for each target."""
    rows = slice(None, None, -(-len(predictions.actual) // MAX_POINTS))
    for column, name in enumerate(predictions.names):
        actual, predicted = predictions.actual[rows, column], predictions.predicted[rows, column]
        axes = drawing.add_panel(name, 3.1)
        if predictions.std is not None:
            radius = 1.96 * predictions.std[rows, column]
            low, high = predicted - radius, predicted + radius
            axes.vlines(actual, low, high, BLUE, alpha=0.25, label="95% interval")
        axes.plot(actual, predicted, "o", color=BLUE, alpha=0.75, mew=0, label="a test sample")
        limits = [actual.min(), actual.max()]
        axes.plot(limits, limits, "--", color=BLACK, linewidth=1, label="perfect")
        axes.set(xlabel="actual", ylabel="predicted")

        axes = drawing.add_panel(name, 3.1)
        axes.plot(predicted, actual - predicted, "o", color=BLUE, alpha=0.75, mew=0, label="a test sample")
        axes.axhline(0, linestyle="--", color=BLACK, linewidth=1, label="perfect")
        axes.set(xlabel="predicted", ylabel="residual: actual − predicted")


def plot_importance(drawing: Drawing, costs: dict[str, float], label: str) -> None:
    axes = style.add_row_panel(drawing, list(costs), row_height=0.22)
    axes.barh(range(len(costs)), list(costs.values()), 0.7, color=BLUE)
    axes.set_xlabel(label)
    axes.grid(False, axis="y")


def create_class_labels(names: list[str]) -> tuple[list[str], list[str]]:
    """Return the row and column labels of a confusion matrix. Columns show numbers in place of long names."""
    if max(map(style.measure_text, names)) <= _MAX_TICK_LENGTH * min(10 / len(names), 2):
        return names, names
    numbers = [f"({number})" for number in range(1, len(names) + 1)]
    return [f"{number} {name}" for number, name in zip(numbers, names, strict=True)], numbers


def plot_confusion_matrix(drawing: Drawing, names: list[str], counts: np.ndarray) -> None:
    rows, columns = create_class_labels(names)
    few = len(names) <= 10
    axes = drawing.add_panel(height=min(5.4, 1.9 + 0.25 * len(names)) + 0.6 * (rows != columns))
    fractions = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.pcolormesh(fractions, cmap="Blues", vmin=0, vmax=1, edgecolor="white", linewidth=0.5)
    for row, column in zip(*np.nonzero(counts), strict=True):
        color = "white" if fractions[row, column] > 0.55 else BLACK
        text, size = str(counts[row, column]), 9 if len(names) <= 6 else 7.5 if few else 6
        axes.text(
            column + 0.5, row + 0.5, text, color=color, size=size, ha="center", va="center", in_layout=False
        )
    ticks = np.arange(len(names)) + 0.5
    axes.set_xticks(ticks, columns, rotation=0 if few else 90)
    row_labels = style.wrap_labels(rows, 24 if few else 20, 3 if len(names) <= 6 else 2)
    axes.set_yticks(ticks, row_labels, size=9.5 if few else 7.5)
    axes.set(xlabel="predicted class", ylabel="actual class", ylim=(len(names), 0))
    axes.grid(False)


def plot_surfaces(drawing: Drawing, fits: dict[str, Predictions]) -> None:
    """Plot the true surface with the training samples, and each of `fits` with its residuals."""
    truth = next(iter(fits.values()))
    assert truth.inputs is not None and truth.samples is not None
    (p1, p2), actual = truth.inputs.T, truth.actual[:, 0]
    levels = np.linspace(actual.min(), actual.max(), 15)
    limit = max(float(np.abs(fit.predicted[:, 0] - actual).max()) for fit in fits.values()) or 1.0
    for name, fit in [("the true surface", None), *fits.items()]:
        figure = drawing.add_figure(style.wrap_text(name, 40), 3.0)
        left, right = figure.subplots(1, 2, sharex=True, sharey=True)
        heights = actual if fit is None else fit.predicted[:, 0]
        contours = left.tricontourf(p1, p2, heights, levels, extend="both")
        figure.colorbar(contours, ax=left, location="top", label="height", ticks=levels[::7], format="%.1f")
        if fit is None:
            right.plot(*truth.samples.T, "o", color=VERMILION, clip_on=False)
            right.set_title(f"{len(truth.samples)} training samples", size="medium", pad=9)
        else:
            residual_levels = np.linspace(-limit, limit, 22)
            contours = right.tricontourf(p1, p2, actual - heights, residual_levels, cmap="RdBu")
            ticks = (-0.8 * limit, 0, 0.8 * limit)
            figure.colorbar(contours, ax=right, location="top", label="residual", ticks=ticks, format="%.2g")
        for axes in (left, right):
            axes.set(xlabel="p1", xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
            axes.grid(False)
        left.set_ylabel("p2")
