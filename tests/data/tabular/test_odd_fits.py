"""Odd tables from the file to the prediction, through the commands and the estimators."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fracbp.config.data import Split, TableSpec
from fracbp.data.prepared import get_split_indices
from fracbp.estimators import FracBPClassifier, FracBPRegressor
from fracbp.report.html import write_report
from fracbp.storage.result import compare_with_baselines

TRAIN = (
    "fracbp dataset=table dataset.path=t.csv dataset.target=y report=false device=cpu hydra.run.dir=run "
    "model.hidden=16 optimizer.lr=0.03 train.epochs=80"
)
QUICK = {"hidden": 8, "lr": 0.03, "weight_decay": 0.1, "epochs": 30, "device": "cpu", "random_state": 0}

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture
def line():
    x, z = np.random.default_rng(0).uniform(1, 9, (2, 120)).round(3)
    return pd.DataFrame({"x": x, "z": z, "y": (4 * x + z).round(3)})


@pytest.fixture
def train(command):
    """Saves the frame, trains on it, and returns the summary and the result."""

    def run(frame, settings="", **layout):
        frame.to_csv("t.csv", index=False, **layout)
        ran = command(f"{TRAIN} {settings}")
        assert not ran.error
        return ran.out, json.loads(Path("run/result.json").read_bytes())

    return run


def test_blanks_case_and_weekdays_all_reach_the_fit(train, command):
    random, days = np.random.default_rng(0), pd.date_range("2022-03-01", periods=210)
    lift, gene = random.choice(["yes", ""], 210), random.choice(["BB", "Bb", "bb"], 210)
    y = 20 * (lift == "yes") + 20 * (gene == "Bb") + 20 * (days.day_of_week >= 5)
    _, result = train(
        pd.DataFrame({"day": days, "lift": lift, "gene": gene, "y": y}), "dataset.task=regression"
    )
    assert result["metrics"]["test"]["r2"] > 0.95
    Path("new.csv").write_text("day,lift,gene\n2022-06-04,yes,Bb\n2022-06-07,,bb\n")  # a Saturday, a Tuesday
    np.testing.assert_allclose(command("fracbp-predict run new.csv").table().y, [60, 0], atol=5)


def test_fit_and_score_are_robust_to_an_outlier(train, command, line):
    line.to_csv("t.csv", index=False)
    rows = get_split_indices(TableSpec(path="t.csv", target=("y",)), Split())
    line.loc[[rows.train[0], rows.test[0]], "z"] = 77777
    summary, result = train(line)
    assert result["metrics"]["test"]["r2"] > 0.95
    [check] = result["data"]["checks"]
    assert "z (77777 in row" in check and check in summary.partition("test, mean baseline")[2]
    assert check in write_report(Path("run")).path.read_text(encoding="utf-8").partition("</header>")[0]


def test_a_sweep_names_the_runs_that_a_linear_model_beats(command, line):
    line.assign(year=range(1900, 2020)).to_csv("t.csv", index=False)
    ran = command(f"{TRAIN} train.epochs=2,3 hydra.sweep.dir=sweep -m")
    closing = ran.out[ran.out.index("no better than") :].splitlines()
    assert all(row.endswith("linear model") for row in closing[1:3])
    assert sum("year counts the rows" in row for row in closing) == 1
    page = write_report(Path("sweep")).path.read_text(encoding="utf-8")
    assert "and a linear model 1.000" in page and "No better than a linear model: " in page


def test_model_stores_the_training_file_dialect(train, command, line):
    frame = line.assign(x=(1000 * line.x).map("{:,.0f}".format).str.replace(",", "."))
    train(frame.rename(columns={"z": "温度"}), "dataset.encoding=gb18030", decimal=",", encoding="gb18030")
    assert len(command("fracbp-predict run t.csv").table()) == 120
    Path("new.csv").write_text("id,x,温度\nNA,5.000,3\nNULL,2.000,3\n", encoding="gb18030")
    ran = command("fracbp-predict run new.csv --keep id")
    np.testing.assert_allclose(ran.table().y, [23, 11], atol=2)
    assert [row.partition(",")[0] for row in ran.out.splitlines()] == ["id", "NA", "NULL"]


def test_a_model_without_a_header_predicts_with_or_without_the_target(train, command, line):
    train(line[["y", "x", "z"]], "dataset.target=1", header=False, sep=" ")
    whole = command("fracbp-predict run t.csv").table()
    np.testing.assert_allclose(whole["1"], line.y, atol=3)
    line[["x", "z"]].to_csv("new.csv", index=False, header=False)
    pd.testing.assert_frame_equal(command("fracbp-predict run new.csv").table(), whole)
    line[["x"]].to_csv("new.csv", index=False, header=False)
    assert "give that file's 3 columns" in command("fracbp-predict run new.csv").error


def test_majority_class_accuracy_is_reported_as_baseline(train):
    abroad = np.arange(120) < 40  # fraud is likelier there, and still the exception
    fraud = abroad & (np.arange(120) % 4 == 0)
    summary, result = train(pd.DataFrame({"abroad": abroad, "y": np.where(fraud, "fraud", "fine")}))
    simple = result["simple_models"]
    assert simple["constant"]["accuracy"] == result["metrics"]["test"]["accuracy"]
    assert simple["no_better_than"] == "constant" and "no better than the majority-class baseline" in summary
    fraction = f"{simple['constant']['accuracy']:.2%}"
    name = "the majority-class baseline"
    assert f"no better than {name} ({name} reaches {fraction}" in write_report(Path("run")).finding


@pytest.mark.parametrize(
    ("rmse", "unbeaten"), [(1, None), (1.999, "linear"), (6, "constant"), (None, "constant")]
)
def test_the_simplest_unbeaten_model_is_named(rmse, unbeaten):
    seeds = [{"constant": {"rmse": error}, "linear": {"rmse": 2.0}} for error in (4.0, 6.0)]
    actual = compare_with_baselines([{"test_rmse": rmse}] * 2, seeds)
    assert actual == {"constant": {"rmse": 5}, "linear": {"rmse": 2}, "no_better_than": unbeaten}


@pytest.mark.parametrize("as_given", [pd.DataFrame, np.asarray])
def test_estimator_clips_an_outlier_and_warns(as_given, line):
    inputs = line[["x", "z"]]
    model = FracBPRegressor(**QUICK).fit(as_given(inputs), line.y)
    with pytest.warns(UserWarning, match="2 rows far outside the training range"):
        far = model.predict(as_given(inputs[:2].assign(x=[50, 500], z=5)))
    assert line.y.max() < far[0] == far[1] < 2 * line.y.max()


@pytest.mark.parametrize("as_given", [pd.DataFrame, np.asarray])
def test_an_extreme_target_does_not_change_the_fit(as_given, line):
    inputs, others = as_given(line[["x", "z"]]), line.drop(index=17)
    expected = FracBPRegressor(**QUICK).fit(as_given(others[["x", "z"]]), others.y).predict(inputs)
    with pytest.warns(UserWarning, match="row 17"):
        model = FracBPRegressor(**QUICK).fit(inputs, line.y.mask(line.index == 17, 999))
    np.testing.assert_allclose(model.predict(inputs), expected, rtol=1e-5)


def test_estimator_excludes_index_column_and_warns(line):
    inputs = line[["x", "z"]].assign(**{"Unnamed: 0": range(120)})
    inputs.loc[4, "z"] = 5555.5
    labels = np.repeat(["a", "b"], 60)
    with pytest.warns(UserWarning) as caught:
        model = FracBPClassifier(**QUICK).fit(inputs, labels)
    said = " ".join(str(warning.message) for warning in caught)
    assert "Excluded: Unnamed: 0" in said and "z (5555.5 in row 4)" in said
    assert model.model_["input_names"] == ["x", "z"]
    with pytest.warns(UserWarning, match="Excluded: z"):
        model.set_params(settings={"dataset.keep": "Unnamed: 0", "dataset.drop": ["z"]}).fit(inputs, labels)
    assert model.score(inputs, labels) > 0.9
