"""What the figures of comparisons and sweeps draw, read back from Matplotlib's artists."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from fracbp.report import sections
from fracbp.report.blocks import Plot
from fracbp.report.plots.comparisons import ForestRow, plot_forest
from fracbp.report.plots.style import Drawing, render_plot
from fracbp.report.plots.training import plot_curves
from fracbp.report.records import Archive, Details
from fracbp.report.sections.summary import build_summary_sections
from fracbp.report.statistics import Estimate
from fracbp.storage.metrics import LOSS
from tests.report.simulated import create_run

STEPS = np.arange(1, 6)


def draw_axes(page_sections, name):
    """Return the main axes of each panel of the plot `name`."""
    blocks = [block for section in page_sections for block in section.blocks]
    [plot] = [block for block in blocks if isinstance(block, Plot) and block.name == name]
    plot.draw(drawing := Drawing())
    return [panel.axes[0] for panel in drawing.panels]


def get_lines(axes):
    return {line.get_label(): line.get_xydata() for line in axes.lines}


def test_every_method_has_curves_against_steps_and_measured_seconds():
    rng, archive, values = np.random.default_rng(0), Archive([]), {}
    for index in range(10):  # more than there are colours
        run = replace(
            create_run([0.5, 0.6, 0.7]), label=f"m{index}", side="baseline" if index else "contender"
        )
        values[run.label] = rng.uniform(0.5, 0.9, (3, len(STEPS)))
        curves = {"test/r2": [(STEPS, each) for each in values[run.label]]}
        costs = {"step_ratio": index + 1.0, "state_bytes": 0, "parameter_bytes": 4}
        is_on_slow_machine = index < 3
        archive.cache[run] = Details(curves, sgd_step_seconds=9.0 if is_on_slow_machine else 1.0, **costs)
    runs = list(archive.cache)
    summary = build_summary_sections(runs, sections.build_sections(runs, archive), archive, None)
    for name, is_timed in (("learning_curves", False), ("learning_curves_seconds", True)):
        panels = draw_axes(summary, name)
        lines = {label: line for axes in panels for label, line in get_lines(axes).items()}
        for index, (label, seeds) in enumerate(values.items()):
            assert lines[label] == pytest.approx(np.c_[STEPS * (index + 1) ** is_timed, np.median(seeds, 0)])
        assert sum(len(axes.collections) for axes in panels) == len(runs)
        band = panels[0].collections[0].get_paths()[0].vertices[:, 1]
        quartiles = np.quantile(values["m1"], (0.25, 0.75), axis=0)
        assert (band.min(), band.max()) == pytest.approx((quartiles.min(), quartiles.max()))


def test_runs_without_measured_times_get_no_curves_against_seconds():
    runs, archive = [create_run([0.5, 0.6]), create_run([0.6, 0.8], name="causal", alpha=0.5)], Archive([])
    archive.cache = {run: Details({"test/r2": [(STEPS, STEPS / 9)] * 2}, seconds=3.0) for run in runs}
    summary = build_summary_sections(runs, sections.build_sections(runs, archive), archive, None)
    assert [section.title for section in summary] == ["Result", "Learning curves", "Methods"]


@pytest.mark.parametrize(("score", "statuses"), [(-1e9, {}), (0.0, {0: "diverged", 1: "diverged"})])
def test_a_heat_map_and_a_trend_of_a_users_hyperparameters_survive_a_blown_up_run(score, statuses):
    grid, runs = list(product((1, 2, 3), ("x", "y"))), []
    for index, (gamma, mode) in enumerate(grid):
        is_last = index == len(grid) - 1
        scores = [score if is_last else 0.8 + 0.01 * index] * 2
        options = {"name": "Mine", "_target_": "mine.Mine", "gamma": gamma, "mode": mode, "double": 2 * gamma}
        runs.append(create_run(scores, statuses=statuses if is_last else {}, lr=0.1, **options))
    page_sections = sections.build_dataset_sections(runs, Archive([]))
    [axes] = draw_axes(page_sections, "heat_map")  # `double` follows from `gamma`
    [mesh] = axes.collections
    assert (axes.get_ylabel(), axes.get_xlabel()) == ("optimizer.gamma", "optimizer.mode")
    assert mesh.get_array().tolist() == pytest.approx(np.array([[0.8, 0.81], [0.82, 0.83], [0.84, score]]))
    assert mesh.get_clim() == pytest.approx((0.8, 0.84))
    assert get_lines(axes)["best configuration"][:4].mean(0) == pytest.approx([0, 2])
    for axes in draw_axes(page_sections, "trend"):
        low, high = axes.get_ylim()
        assert 0.78 < low < 0.8 and 0.84 < high < 0.86
        assert get_lines(axes)["beyond the axis"].tolist() == [[3, low]]


def test_a_blown_up_curve_leaves_the_axis():
    content = {"stable": [(STEPS, 1 / STEPS)], "unstable": [(STEPS, 10.0 ** (6 * STEPS))]}
    plot_curves(drawing := Drawing(), {"loss": content}, {"loss": LOSS})
    [axes] = drawing.panels[0].axes
    low, high = axes.get_ylim()
    assert low < 0.2 and 1 < high < 3 and get_lines(axes)["beyond the axis"].tolist() == [[5, high]]


def test_a_blown_up_difference_leaves_the_forest_plot():
    rows = [ForestRow(str(mean), Estimate(mean, 1.5 * mean, 0.5 * mean), "worse") for mean in (-1, -2, -1e9)]
    plot_forest(drawing := Drawing(), rows, 0.1, "difference")
    [axes] = drawing.panels[0].axes
    low, high = axes.get_xlim()
    assert -4 < low < -3 and 0.1 < high < 1 and get_lines(axes)["beyond the axis"].tolist() == [[low, 2]]


def test_a_label_that_starts_with_an_underscore_is_in_the_legend():
    content = {"loss": {"_mine": [(STEPS, 1 / STEPS)] * 2}}
    [panel] = render_plot(lambda drawing: plot_curves(drawing, content, {"loss": LOSS})).panels
    assert b">_mine<" in panel["svg"] and b"_child" not in panel["svg"]
