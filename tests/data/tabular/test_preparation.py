import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.impute import SimpleImputer

from fracbp.config.data import Split, TableSpec
from fracbp.data.prepared import get_split_indices, prepare_split
from fracbp.errors import UserError


def test_notes_describe_the_parsed_table(houses, load_table, tmp_path):
    houses.loc[[3, 4], "price"] = np.nan
    houses.loc[5, "area"] = np.nan
    assert load_table(houses.assign(blank=None), drop=("GRADE",)).notes == [
        f"Table: {tmp_path / 'table.csv'}, 80 rows, 8 columns",
        "Task: regression (the target is numeric)",
        f"Target: price ({houses.price.min():g} to {houses.price.max():g})",
        "Dropped: 2 rows with no target",
        "Numeric: area, change",
        "Dates: sold (day, weekday, season)",
        "Categorical: town (Lyon, New York, Orléans, 北京)",
        "Imputed: area (1 cell)",
        "Excluded: grade (dataset.drop), blank (no values), id (mostly unique labels)",
    ]


@pytest.mark.parametrize(
    ("values", "task", "classes"),
    [
        (["None", "Some", "NA", "Some"], "auto", ["None", "Some"]),
        (["10", "9", "9.0", "-"], "auto", ["9", "10"]),
        (["01", "02"], "auto", ["01", "02"]),
        (["TRUE", "FALSE", "true", "FALSE", "TRUE"], "auto", ["FALSE", "TRUE"]),
        (["+", "-"], "auto", ["+", "-"]),
        (["a", "A"], "auto", ["A", "a"]),
        ([3, 4], "regression", None),
        ([0.5, 1.5], "auto", None),
        (range(20), "auto", None),
        (range(20), "classification", [str(n) for n in range(20)]),
    ],
)
def test_task_inference(values, task, classes, houses, load_table):
    assert load_table(houses.assign(price=list(values) * (80 // len(values))), task=task).classes == classes


def test_spellings_of_one_label(houses, load_table):
    words = ["Yes", "Yes", "YES", "yes.", "Ｙｅｓ", "No", "No", "no"] * 10
    frame = houses[["area"]].assign(price=words, word=words)
    dataset = load_table(frame)
    assert (dataset.classes, dataset.input_names) == (["No", "Yes"], ["area", "word=No", "word=Yes"])
    assert dataset.targets[:8].tolist() == dataset.inputs[:8, 2].tolist() == [1] * 5 + [0] * 3
    exact = load_table(frame, categorical=("price", "word"))
    assert len(exact.classes) == len(exact.input_names) - 1 == 6


def test_several_targets(houses, load_table):
    dataset = load_table(houses, target=("price", "area"))
    np.testing.assert_allclose(dataset.targets, houses[["price", "area"]])
    assert "area" not in dataset.input_names
    with pytest.raises(UserError, match="'grade' holds text"):
        load_table(houses, target=("price", "grade"))


def test_codes_and_missing_value_tokens(houses, load_table):
    frame = houses[["price"]].assign(zip=["01234", "75001"] * 40, x=[-999, 1, 2, "?"] * 20)
    dataset = load_table(frame, categorical=("zip",), missing=("-999",))
    assert dataset.input_names == ["x", "x (blank)", "zip=01234", "zip=75001"]
    np.testing.assert_array_equal(dataset.inputs[:4, 0], [np.nan, 1, 2, np.nan])


def test_a_column_gives_at_most_a_hundred_inputs(load_table):
    frame = pd.DataFrame({"shop": [f"shop {n % 300}" for n in range(3000)], "price": np.arange(3000) / 2})
    assert load_table(frame).inputs.shape == (3000, 100)


def test_missing_inputs_take_the_training_mean(houses, load_table):
    houses.loc[::7, "area"] = np.nan
    dataset = load_table(houses)
    prepared = prepare_split(load_table.spec, Split(0, 0.2), torch.float64, torch.device("cpu"))
    expected = SimpleImputer().fit(dataset.inputs[prepared.rows["train"]]).transform(dataset.inputs)
    actual = prepared.inputs[:, :-1].numpy() * prepared.input_scaling.scale + prepared.input_scaling.mean
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_on_one_side(seed, houses, load_table):
    owners = np.random.default_rng(seed).integers(0, 15, 80)
    dataset = load_table(houses.assign(owner=owners), group="Owner")
    assert "owner" not in dataset.input_names
    folds = [get_split_indices(load_table.spec, Split(seed, 0.2, fold)) for fold in range(7)]
    for rows in folds:
        assert sorted(np.concatenate(rows)) == list(range(80))
        assert all(map(len, rows))
        assert sum(len(set(owners[part])) for part in rows) == len(set(owners))
        np.testing.assert_array_equal(rows.test, folds[0].test)
    assert len({tuple(rows.validation) for rows in folds}) > 3


def test_time_order(houses, load_table):
    houses["sold"] = houses.sold.dt.to_period("M").dt.to_timestamp()  # many rows share a moment
    assert "sold" not in load_table(houses, time="sold").input_names
    for fold in (0, 1, 2, 50):
        train, validation, test = (
            houses.sold[rows] for rows in get_split_indices(load_table.spec, Split(0, 0.2, fold))
        )
        assert train.max() < validation.min() <= validation.max() < test.min()
        assert 16 <= len(test) < 24


def test_a_fixed_test_file(houses, load_table, tmp_path):
    later = houses[60:].assign(town="Nice", extra=1)
    later[later.columns[::-1]].rename(columns=str.upper).to_csv(tmp_path / "test.csv", index=False, sep=";")
    dataset = load_table(houses[:60], test_path=str(tmp_path / "test.csv"))
    test = get_split_indices(load_table.spec, Split(5)).test
    np.testing.assert_allclose(dataset.targets[test, 0], later.price)
    np.testing.assert_allclose(dataset.inputs[test, 0], later.area)
    assert "town=Nice" not in dataset.input_names
    later.assign(town=None).to_csv(tmp_path / "blank.csv", index=False)
    assert np.isnan(load_table(None, test_path=str(tmp_path / "blank.csv")).inputs[60:, -1]).all()
    for settings, message in (
        ({"target": "town"}, "row 2, column 'TOWN': 'Nice' is not among the training classes"),
        ({"group": "grade"}, "is also a group of the training file"),
        ({"time": "sold"}, "lies before the training file's end"),
    ):
        with pytest.raises(UserError, match=message):
            load_table(None, test_path=str(tmp_path / "test.csv"), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"group": "grade"}, "too few groups"),
        ({"time": "town"}, "is not a date"),
        ({"group": "town", "time": "sold"}, "different splits"),
        ({"drop": ("price",)}, "names the target"),
        ({"drop": ("twon",)}, "did you mean 'town'"),
        ({"encoding": "klingon"}, "encoding=klingon is unknown"),
        ({"separator": "x"}, "use one of tab, semicolon"),
        ({"sheet": "a"}, "has no sheets"),
        ({"test_path": "nowhere.csv"}, "is not a file"),
    ],
)
def test_bad_settings(settings, message, houses, load_table):
    with pytest.raises(UserError, match=message):
        load_table(houses, **settings)
        get_split_indices(load_table.spec, Split(0, 0.2))


def test_an_edited_file_is_never_served_stale(houses, load_table, tmp_path):
    before = load_table(houses)
    waiting = TableSpec(path=str(tmp_path / "table.csv"), target=("area",))
    np.testing.assert_array_equal(load_table(houses[::-1]).targets, before.targets[::-1])
    with pytest.raises(UserError, match="has changed since"):
        get_split_indices(waiting, Split())
