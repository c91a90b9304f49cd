"""Runs a reduced version of every experiment, from its command to its report."""

import json
from statistics import fmean

import pytest
import yaml

from fracbp.config.loader import CONF
from tests.report.simulated import Page, list_figures, read_table

REDUCED_OVERRIDES = {
    "boston_orders": ("optimizer.alpha=2/9,1", "train.epochs=20"),
    "mnist_orders": ("optimizer.alpha=8/9,1", "model.hidden=2", "optimizer.lr=4", "train.epochs=1"),
    "compare": (),  # see tests/jobs
    "fair_comparison": ("dataset=wine", "train.epochs=10", "search.repeats=1", "search.budget=6"),
    "wine_trisection": ("train.epochs=10", "search.repeats=2"),
    "wine_bounds": ("train.epochs=10", "search.repeats=2"),
    "surface_bayes": ("train.epochs=12", "model.hidden=3", "dataset.test_grid=6"),
}


def run_reduced(fracbp, name, *overrides):
    return fracbp(f"experiment={name}", *REDUCED_OVERRIDES[name], "repeats=2", *overrides)


def read_results(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("*/result.json"))]


def test_every_experiment_is_run_here_and_every_method_is_documented():
    experiments = {path.stem: yaml.safe_load(path.read_text()) for path in (CONF / "experiment").iterdir()}
    assert set(experiments) == set(REDUCED_OVERRIDES)
    manual = (CONF.parent / "docs" / "experiments.md").read_text(encoding="utf-8")
    assert [path.stem for path in (CONF / "method").iterdir() if f"`{path.stem}`" not in manual] == []


def test_boston_orders(fracbp):
    directory = run_reduced(fracbp, "boston_orders")
    assert read_table(directory, "claims_unit_gain")[0]["verdict"] == "fails"  # an identity
    assert len(read_table(directory, "claims_sum")) == 3
    reported = [float(row[c]) for row in read_table(directory, "by_order")[1::2] for c in ("α = 2/9", "1")]
    assert reported == pytest.approx([result["metrics"]["test"]["r2"] for result in read_results(directory)])
    assert list_figures(directory) == {"order_by_direction", "learning_curves"}


def test_mnist_orders(fracbp, mnist_root):
    directory = run_reduced(fracbp, "mnist_orders", f"dataset.root={mnist_root}", "train.batch_size=2000")
    assert len(read_results(directory)) == 8
    assert len(read_table(directory, "claims_unit_gain")) == len(read_table(directory, "claims_sum")) == 8
    assert "a claim about the best test score" in Page(directory).text


def test_fair_comparison_tunes_every_method_on_any_data(fracbp):
    directory = run_reduced(fracbp, "fair_comparison", "train.dtype=float64")  # which compiles nothing
    job_results, rows = read_results(directory), read_table(directory, "methods")
    assert {(r["settings"]["dataset.name"], r["settings"]["optimizer.lr"]) for r in job_results} == {
        ("wine", "auto")
    }
    assert [row["method"] for row in rows if row["side"] == "baseline"] == ["SGD", "Nesterov SGD", "AdamW"]
    assert {len(seed["candidates"]) for r in job_results for seed in r["replicates"]} == {6}
    assert all(set(seed["tuned"]) & {"alpha", "order"} for r in job_results[3:] for seed in r["replicates"])
    assert len(read_table(directory, "twins")) == 12 and {"schedules", "budget"} <= list_figures(directory)
    assert {r["settings"]["optimizer.terminal"] for r in job_results} == {"range", "zero", "previous"}
    assert [float(row["test accuracy (%)"]) for row in rows] == pytest.approx(
        [100 * result["metrics"]["test"]["accuracy"] for result in job_results]
    )
    assert len(read_table(directory, "gains")) == 3 * 12


def test_wine_trisection(fracbp):
    directory = run_reduced(fracbp, "wine_trisection")
    rows = read_table(directory, "searches")
    tried = [
        fmean(len(r["search"]["widths"]) for r in result["replicates"]) for result in read_results(directory)
    ]
    assert [float(row["widths"]) for row in rows] == tried and tried[2] == 20
    assert [float(row["trainings"]) for row in rows] == [2 * widths + 1 for widths in tried]
    assert len(read_table(directory, "claims_trisection")) == 3


def test_wine_bounds(fracbp):
    directory = run_reduced(fracbp, "wine_bounds")
    searches = [row["search"] for row in read_table(directory, "searches")]
    assert searches == ["exhaustive search of [3, 14]", "exhaustive search of [1, 27]"]
    assert len(read_table(directory, "claims_bounds")) == 2


def test_surface_bayes(fracbp):
    directory = run_reduced(fracbp, "surface_bayes")
    assert {"1_surfaces", "2_surfaces", "1_bayes_curves"} <= list_figures(directory)
    rows = read_table(directory, "2_bayes")
    assert [row["method"] for row in rows] == ["BP", "Bayesian MLP (Laplace)", "HMC"]
    assert all(float(row["seconds"]) > 0 for row in rows)
    assert "c3 = 1.2" in Page(directory).text and "no curves" not in Page(directory).text
