"""Plots the iterates of optimizers on the contours of a function of two variables."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import BoundaryNorm, LinearSegmentedColormap

from fracbp.report.formatting import format_number
from fracbp.report.plots.style import BLACK, COLOURS, Drawing
from fracbp.report.records import Trajectory

_GRID_POINTS = 101
_LEVEL_FRACTIONS = np.linspace(0, 1, 13) ** 2  # quantiles of the visible losses, denser near the minimum
_PADDING = 0.15  # around the iterates, as a fraction of their extent
_COLOUR_MAP = LinearSegmentedColormap.from_list("loss", ["#FFFFFF", "#B4BAC4"])


def plot_trajectories(drawing: Drawing, content: dict[str, tuple[Trajectory, str]]) -> None:
    """Plot each name's (trajectory, status), adding panels when the colours run out."""
    low, high = compute_view_limits(content.values())
    xs, ys = np.linspace(low, high, _GRID_POINTS).T
    losses = _resample_losses([trajectory for trajectory, _ in content.values()], xs, ys)
    names = list(content)
    for first in range(0, len(names), len(COLOURS)):
        axes = drawing.add_panel(height=3.7)
        _plot_contours(axes, xs, ys, losses)
        for colour, name in zip(COLOURS, names[first:], strict=False):
            trajectory, status = content[name]
            points = trajectory.points
            is_outside = ((points < low) | (points > high)).any(1)
            if status != "ok" and is_outside.any():
                points = points[: is_outside.argmax() + 1]
            label = name + f" ({status})" * (status != "ok")
            axes.plot(*points.T, "-" if status == "ok" else "--", color=colour, linewidth=1.3, label=label)
            axes.plot(*points[-1], "o" if status == "ok" else "x", color=colour, markersize=6, zorder=3)
            axes.plot(*points[0], "s", color=BLACK, markerfacecolor="white", markersize=6, zorder=4)
        axes.plot([], [], "s", color=BLACK, markerfacecolor="white", markersize=6, label="initial point")
        axes.set(xlabel="x", ylabel="y", xlim=xs[[0, -1]], ylim=ys[[0, -1]])
        axes.grid(False)


def compute_view_limits(content: Iterable[tuple[Trajectory, str]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper corners of a view of the initial points and the runs that did not fail."""
    visible, lows, highs = [], [], []
    for trajectory, status in content:
        low, high = np.array([trajectory.grid_x[[0, -1]], trajectory.grid_y[[0, -1]]]).T
        points = trajectory.points if status == "ok" else trajectory.points[:1]
        visible.append(points[((low <= points) & (points <= high)).all(1)])
        lows.append(low)
        highs.append(high)
    points = np.vstack(visible)
    extent = np.ptp(points, axis=0)
    radius = np.maximum(extent, extent.max() / 2) * (0.5 + _PADDING) if extent.any() else np.ones(2)
    centre = (points.min(0) + points.max(0)) / 2
    return np.maximum(centre - radius, np.min(lows, 0)), np.minimum(centre + radius, np.max(highs, 0))


def _resample_losses(trajectories: Sequence[Trajectory], xs: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Return the loss [ys, xs], interpolated from the finest grid that covers each point, or else NaN."""
    losses = np.full((len(ys), len(xs)), np.nan)
    for each in sorted(trajectories, key=lambda trajectory: np.ptp(trajectory.grid_x)):
        finite = np.where(np.isfinite(each.losses), each.losses, np.nan)
        rows = np.array([np.interp(xs, each.grid_x, row, np.nan, np.nan) for row in finite])
        columns = np.array([np.interp(ys, each.grid_y, column, np.nan, np.nan) for column in rows.T])
        losses = np.where(np.isnan(losses), columns.T, losses)
    return losses


def _plot_contours(axes: Axes, xs: np.ndarray, ys: np.ndarray, losses: np.ndarray) -> None:
    finite = losses[np.isfinite(losses)]
    levels = np.unique(np.quantile(finite, _LEVEL_FRACTIONS)) if len(finite) else finite
    if len(levels) < 2:  # the loss is constant or undefined in the view
        return
    norm = BoundaryNorm(levels, _COLOUR_MAP.N)
    filled = axes.contourf(xs, ys, losses, levels, cmap=_COLOUR_MAP, norm=norm)
    axes.contour(xs, ys, losses, levels[1:-1], colors="#9AA1AC", linewidths=0.4, linestyles="solid")
    colour_bar = axes.figure.colorbar(filled, ax=axes, label="loss")
    colour_bar.set_ticks(list(levels[::3]), labels=[format_number(level, ".3g") for level in levels[::3]])
