import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, r2_score, root_mean_squared_error

from fracbp.config.data import DataSpec, Split, TableSpec
from fracbp.config.defaults import get_table_defaults
from fracbp.data.prepared import get_split_indices
from fracbp.report.html import write_report

TABLE = "fracbp dataset=table dataset.path=houses.csv report=false device=cpu hydra.run.dir=run"
QUICK = "model.hidden=8 optimizer.lr=0.03 optimizer.weight_decay=0.1 train.epochs=30"
KINDS = {
    "network": QUICK,
    "evidence": "optimizer=evidence model.hidden=2 optimizer.restarts=2 train.epochs=25",
    "hmc": "optimizer=hmc model.hidden=3 optimizer.chains=2 optimizer.leapfrog_steps=10 train.epochs=30",
}
FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture(autouse=True)
def saved(houses, tmp_path):
    houses.to_csv(tmp_path / "houses.csv", index=False)


def read_result(directory="run"):
    return json.loads(Path(directory, "result.json").read_bytes())


def get_test_indices(target, seed=0):
    return get_split_indices(TableSpec(path="houses.csv", target=(target,)), Split(seed)).test


def test_the_defaults_give_a_good_model_and_a_report(command):
    ran = command(f"{TABLE} dataset.target=price report=true")
    assert not ran.error
    assert ran.out.startswith("Table: houses.csv, 80 rows, 7 columns\nTask: regression")
    result = read_result()
    assert result["settings"]["optimizer.name"] == "caputo_adamw"
    assert result["settings"].items() >= get_table_defaults(64, numeric_count=3).items()
    assert result["metrics"]["test"]["r2"] > 0.95
    assert Path("run/report.html").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_a_moved_regression_run_reproduces_its_metrics(kind, command, houses, device):
    assert not command(f"{TABLE} dataset.target=price {KINDS[kind]} device={device}").error
    test = get_test_indices("price")
    shutil.move("run", "moved")
    Path("houses.csv").unlink()
    new = houses.iloc[test[::-1]]
    new[new.columns[::-1]].drop(columns="price").assign(more=1).to_csv("new.csv", sep=";", decimal=",")
    predictions = command("fracbp-predict moved new.csv --keep ID").table()
    assert list(predictions) == ["id", "price", *["price_std"] * (kind != "network")]
    assert predictions.id.tolist() == new.id.tolist()
    recorded = read_result("moved")["metrics"]["test"]
    assert root_mean_squared_error(new.price, predictions.price) == pytest.approx(recorded["rmse"], rel=1e-4)
    assert r2_score(new.price, predictions.price) == pytest.approx(recorded["r2"], abs=1e-5)
    if kind != "network":
        assert 0.2 < predictions.price_std.mean() / recorded["rmse"] < 5


@pytest.mark.parametrize("kind", KINDS)
def test_a_classification_run_reproduces_its_metrics(kind, command, houses):
    assert not command(f"{TABLE} dataset.target=grade {KINDS[kind]}").error
    assert not command("fracbp-predict run houses.csv --output out.csv").error
    test = get_test_indices("grade")
    predictions, expected = pd.read_csv("out.csv").iloc[test], houses.grade[test]
    assert list(predictions) == ["grade", "probability_large", "probability_small"]
    recorded = read_result()["metrics"]["test"]
    assert accuracy_score(expected, predictions.grade) == recorded["accuracy"] > 0.7
    error = root_mean_squared_error(expected == "large", predictions.probability_large)
    assert error == pytest.approx(recorded["error"], rel=1e-3)


def test_a_built_in_data_set_predicts_too(command):
    assert not command(f"fracbp report=false hydra.run.dir=run {QUICK}").error
    path = Path(__file__).parents[3] / "fracbp/data/files/boston.csv"
    test = get_split_indices(DataSpec(), Split()).test
    predictions = command("fracbp-predict run", path).table().MEDV[test]
    error = root_mean_squared_error(pd.read_csv(path).MEDV[test], predictions)
    assert error == pytest.approx(read_result()["metrics"]["test"]["rmse"], rel=1e-5)


def test_nothing_is_learned_from_test_rows(command, houses):
    line = f"{TABLE} dataset.target=price train.epochs=10 search.low=4 search.high=6 seed=3"
    assert not command(line).error
    test = get_test_indices("price", seed=3)
    houses.loc[test, ["town", "area", "price"]] = "Nice", 5000.0, 1.5
    houses.to_csv("houses.csv", index=False)
    assert "holds a run" in command(line).error
    assert not command(f"{line} hydra.run.dir=other").error
    first, second = (torch.load(f"{name}/model.pt", weights_only=True) for name in ("run", "other"))
    assert first["encoding"] == second["encoding"]
    for key in ("layers", "features", "input_mean", "input_scale", "target_mean"):
        torch.testing.assert_close(first[key], second[key], rtol=0, atol=0)


def test_sweep_derives_defaults_for_each_table(command, houses):
    pd.concat([houses] * 10).to_csv("long.csv", index=False)
    line = f"{TABLE} dataset.target=price {QUICK} dataset.path=houses.csv,long.csv -m"
    ran = command(line.replace("dataset.path=houses.csv ", ""))
    assert not ran.error
    assert "Table: long.csv, 800 rows" in ran.out
    sizes = [
        read_result(path.parent)["settings"]["train.batch_size"]
        for path in sorted(Path("run").glob("*/result.json"))
    ]
    assert sizes == [get_table_defaults(rows, 3)["train.batch_size"] for rows in (64, 640)]


def test_odd_rows_are_handled_and_counted(command, houses):
    assert not command(f"{TABLE} dataset.target=price {QUICK}").error
    new = houses.iloc[[0] * 5].assign(
        town=["Nice", "Pau", None, "Lyon", "Lyon"], area=[90, 90, 90, None, 9e4]
    )
    new.to_csv("new.csv", index=False)
    ran = command("fracbp-predict run new.csv")
    assert "town: 2 rows with a category unseen in training (Nice, Pau)" in ran.err
    assert "area: 1 missing cell" in ran.err
    assert "area: 1 row far outside the training range, so clipped or imputed, first row 6" in ran.err
    prices = ran.table().price
    assert np.isfinite(prices).all() and prices[0] == prices[1] == prices[2]


def test_invalid_table_exits_with_one_line_error(command):
    ran = command(f"{TABLE} dataset.target=prize")
    assert (
        ran.error
        == "fracbp: houses.csv has no column 'prize', which dataset.target names: did you mean 'price'?"
    )
    assert not Path("run").exists()


def test_bad_input_to_predict(command, houses):
    assert not command(f"{TABLE} dataset.target=price {QUICK}").error
    houses.drop(columns="area").to_csv("short.csv", index=False)
    houses.assign(area="wide").to_csv("words.csv", index=False)
    model = torch.load("run/model.pt", weights_only=True)
    torch.save(model | {"format": 99}, "newer.pt")
    Path("cut.pt").write_bytes(Path("run/model.pt").read_bytes()[:500])
    for arguments, message in {
        "run short.csv": "has no column 'area', which is a feature",
        "run words.csv": "row 2, column 'area': 'wide' is not a number",
        "run nothing.csv": "is not a file",
        "run houses.csv -o houses.csv": "is the input file",
        "run houses.csv -o out.xlsx": "is CSV",
        ". houses.csv": "has no model.pt",
        "cut.pt houses.csv": "is damaged",
        "houses.csv houses.csv": "is damaged",
        "newer.pt houses.csv": "upgrade fracbp",
    }.items():
        assert message in command(f"fracbp-predict {arguments}").error


def test_users_text_stays_text(command, houses):
    labels = np.where(houses.grade == "large", "=1+1", "<script>x</script>")
    houses.assign(grade=labels, id=["@A1", "-5", "-2+3", "007"] * 20).to_csv("houses.csv", index=False)
    assert not command(f"{TABLE} dataset.target=grade dataset.drop=id {QUICK} report=true").error
    assert "<script>x" not in Path("run/report.html").read_text(encoding="utf-8")
    predictions = command("fracbp-predict run houses.csv --keep id").table()
    assert set(predictions.grade) == {"'=1+1", "<script>x</script>"}
    assert predictions.id[:4].tolist() == ["'@A1", "-5", "'-2+3", "007"]


# Made once, from synthetic rows, by the first release. Never regenerate it: later releases must open it.
@pytest.mark.parametrize("kind", KINDS)
def test_format_1_directory_still_predicts(kind, command):
    predictions = command("fracbp-predict", FORMAT_1 / kind, FORMAT_1 / "houses.csv").table()
    pd.testing.assert_frame_equal(predictions, pd.read_csv(FORMAT_1 / f"{kind}.csv"), rtol=1e-6)


def test_format_1_directories_still_give_a_report(tmp_path):
    shutil.copytree(FORMAT_1 / "network", tmp_path / "old")
    report = write_report(tmp_path / "old")
    assert not report.problems
    assert "0.892" in report.finding
