"""Feature importance, against a closed form and on real jobs."""

import numpy as np
import pandas as pd
import pytest

import fracbp
from fracbp.data.dataset import Dataset
from fracbp.jobs.importance import measure_feature_importance
from fracbp.report.plots.style import RenderedPlot
from tests.report.simulated import read_table


def create_linear_dataset(slopes, row_count):
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(row_count, len(slopes)))
    targets = inputs @ slopes[:, None] + 0.5 * rng.normal(size=(row_count, 1))
    return Dataset(inputs, targets, [f"x{index}" for index in range(len(slopes))], ["y"])


@pytest.mark.parametrize("row_budget", [10**6, 8000])  # with eight draws, and with two
def test_the_error_without_a_feature_matches_a_refit(row_budget):
    slopes = np.array([3.0, 1.0, 0.0, -2.0])
    rows = np.arange(3000)
    importance = measure_feature_importance(
        lambda x: x @ slopes[:, None],
        create_linear_dataset(slopes, 3000),
        rows[:1000],
        rows[1000:],
        row_budget,
    )
    assert importance["whole"]["error"] == pytest.approx(0.5, rel=0.05)
    errors = [metrics["error"] for metrics in importance["without"].values()]
    assert errors == pytest.approx(np.sqrt(0.25 + slopes**2), rel=0.1)  # shuffling would give √2 times it


def test_a_large_table_stays_within_the_budget_and_keeps_the_important_features():
    slopes = np.zeros(400)
    slopes[[7, 399]] = 1.0
    batch_sizes = []

    def predict_targets(inputs):
        batch_sizes.append(len(inputs))
        return inputs @ slopes[:, None]

    rows = np.arange(4000)
    importance = measure_feature_importance(
        predict_targets, create_linear_dataset(slopes, 4000), rows[:2000], rows[2000:], 10_000
    )
    assert sum(batch_sizes) <= 10_000 + importance["rows"]
    assert importance["columns"] == 400 > len(importance["without"])
    assert set(sorted(importance["without"], key=lambda name: importance["without"][name]["error"])[-2:]) == {
        "x7",
        "x399",
    }


@pytest.mark.parametrize(("optimizer", "classes"), [("adam", False), ("evidence", False), ("adam", True)])
def test_noise_ranks_last_and_a_categorical_column_is_one_feature(optimizer, classes, tmp_path, monkeypatch):
    monkeypatch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 3)), columns=["noise", "age", "size"])
    frame["town"] = rng.choice(["Ash", "Bay", "Elm"], 400)
    price = 4 * frame["size"] + frame["age"] + frame["town"].map({"Ash": -2.5, "Bay": 0.0, "Elm": 2.5})
    price += 0.1 * rng.normal(size=400)
    target = (price > 0).map({True: "high", False: "low"}) if classes else price
    settings = {"dataset": (frame, target), "optimizer": optimizer, "model.hidden": 4, "train.epochs": 40}
    fracbp.run(
        settings | {"device": "cpu"} | ({"optimizer.lr": 0.03} if optimizer == "adam" else {}), tmp_path
    )
    rows = read_table(tmp_path, "importance")
    assert [row["feature"] for row in rows] == ["size", "town", "age", "noise"]
    assert ("accuracy without it (%)" in rows[0]) == classes
