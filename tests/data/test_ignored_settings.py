"""A data setting that would have no effect is refused."""

import numpy as np
import pandas as pd
import pytest

import fracbp
from fracbp.config.data import TableSpec
from fracbp.errors import UserError


def create_sequences():
    return np.random.default_rng(0).normal(size=(40, 5, 2)), np.arange(40) % 2


@pytest.mark.parametrize("name", ["time", "group", "drop", "categorical", "keep"])
@pytest.mark.parametrize(
    "dataset",
    [
        {"dataset": create_sequences()},
        {"dataset": "custom", "dataset._target_": f"{__name__}.create_sequences"},
    ],
    ids=["object", "function"],
)
def test_column_settings_are_refused_for_arrays_of_three_dimensions(dataset, name):
    with pytest.raises(UserError, match=f"^dataset.{name} names columns"):
        fracbp.run(dataset | {f"dataset.{name}": "x0"})


@pytest.mark.parametrize(("name", "value"), [("separator", "tab"), ("encoding", "cp1252")])
def test_text_settings_need_a_text_file(name, value, tmp_path):
    frame = pd.DataFrame({"x": range(20), "y": range(20)})
    frame.to_parquet(tmp_path / "train.parquet")
    frame.to_csv(tmp_path / "test.csv")
    settings = {"path": str(tmp_path / "train.parquet"), "target": ("y",), name: value}
    with pytest.raises(UserError, match=f"^dataset.{name} would be ignored"):
        TableSpec(**settings)
    assert getattr(TableSpec(**settings, test_path=str(tmp_path / "test.csv")).get_dialect(), name) == value
