"""Compressed text, ARFF, MATLAB and NumPy files."""

from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from fracbp.data.tabular import compression
from fracbp.errors import UserError

X = np.random.default_rng(0).normal(size=(30, 3)).round(3)
Y = X.sum(1).round(3) + 0.0005
ARFF_HEADER = """% Données
@RELATION houses
@ATTRIBUTE 'floor area' REAL
@ATTRIBUTE zone {1,2,3}
@ATTRIBUTE sold DATE "yyyy-MM-dd"
@ATTRIBUTE price NUMERIC
@DATA
"""


def save_arrays(path, **arrays):
    if path.suffix == ".mat":
        savemat(path, arrays, do_compression=True)
    else:
        np.savez_compressed(path, **arrays)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".xz", ".zip"])
def test_compressed_text_equals_the_plain_file(suffix, houses, load_table, tmp_path):
    houses.to_csv(tmp_path / f"a.csv{suffix}", index=False, sep=";", decimal=",", encoding="utf-8-sig")
    actual, expected = load_table(None, f"a.csv{suffix}"), load_table(houses)
    np.testing.assert_array_equal(actual.inputs, expected.inputs)
    np.testing.assert_array_equal(actual.targets, expected.targets)


def test_truncated_and_ambiguous_archives_are_refused(houses, load_table, tmp_path):
    houses.to_csv(tmp_path / "a.csv.gz")
    with pytest.raises(UserError, match=r"not a readable \.gz file"):
        load_table((tmp_path / "a.csv.gz").read_bytes()[:-20], "a.csv.gz")
    with ZipFile(tmp_path / "a.zip", "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, houses.to_csv())
    with pytest.raises(UserError, match="holds 2 files"):
        load_table(None, "a.zip")


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.npz", "a.mat"])
def test_the_size_limit_applies_after_decompression(name, load_table, tmp_path, monkeypatch):
    path, zeros = tmp_path / name, np.zeros((5000, 2))
    if name in ("a.npz", "a.mat"):
        save_arrays(path, data=zeros)
    else:
        pd.DataFrame(zeros).to_csv(path, index=False)
    monkeypatch.setattr(compression, "MAX_FILE_BYTES", 10 * path.stat().st_size)
    with pytest.raises(UserError, match="decompresses to more than the limit"):
        load_table(None, name, target="last")


def test_arff_attributes_keep_their_declared_types(load_table):
    zones = [1, 2, 3] * 9 + ["?"] * 3
    rows = [f"{X[i, 0]},{zones[i]},2024-03-{i % 5 + 1:02},{Y[i]}\n" for i in range(30)]
    text = ARFF_HEADER + "".join(rows) + "?,1,?,2.5\n"
    dataset = load_table(text, "a.arff", test=0)
    assert dataset.input_names == ["floor area", "sold", "zone=1", "zone=2", "zone=3", "zone (blank)"]
    np.testing.assert_array_equal(dataset.inputs[:, 0], [*X[:, 0], np.nan])
    assert dataset.inputs[0, 1] == (pd.Timestamp("2024-03-01") - pd.Timestamp(0)).days
    np.testing.assert_array_equal(dataset.targets[:, 0], [*Y, 2.5])
    assert load_table(None, "a.arff", target="zone").classes == ["1", "2", "3"]
    with pytest.raises(UserError, match="misreads ARFF"):
        load_table(None, "a.arff", preparation=2)
    with pytest.raises(UserError, match=r"String attributes.*save it as CSV"):
        load_table(text.replace("{1,2,3}", "string"), "a.arff")


@pytest.mark.parametrize("name", ["a.npz", "a.mat"])
def test_named_arrays_give_named_columns(name, load_table, tmp_path):
    save_arrays(tmp_path / name, X=X.astype(">f8"), y=Y, kind=np.array(["oak", "birch"] * 15), mean=X.mean(0))
    dataset = load_table(None, name, target="y")
    assert dataset.input_names == ["kind=birch", "kind=oak", "X_1", "X_2", "X_3"]
    np.testing.assert_array_equal(dataset.inputs[:, 2:], X)
    np.testing.assert_array_equal(dataset.targets[:, 0], Y)
    [check] = dataset.checks
    assert "skipped mean" in check


@pytest.mark.parametrize("name", ["a.npz", "a.mat", "a.npy"])
def test_a_single_matrix_is_a_table_without_a_header(name, load_table, tmp_path):
    if name == "a.npy":
        np.save(tmp_path / name, np.column_stack([X, Y]))
    else:
        save_arrays(tmp_path / name, data=np.column_stack([X, Y]))
    dataset = load_table(None, name, target="last")
    assert (dataset.input_names, dataset.target_names) == (["1", "2", "3"], ["4"])
    np.testing.assert_array_equal(np.hstack([dataset.inputs, dataset.targets]), np.column_stack([X, Y]))


def test_pickled_and_nested_arrays_are_not_loaded(load_table, tmp_path):
    nested = np.array(["a", 1] * 15, dtype=object)
    save_arrays(tmp_path / "a.npz", X=X, y=Y, nested=nested)
    with pytest.raises(UserError, match="allow_pickle=False"):
        load_table(None, "a.npz", target="y")
    save_arrays(tmp_path / "a.mat", X=X, y=Y, nested=nested)
    assert "skipped nested" in load_table(None, "a.mat", target="y").checks[0]


def test_predictions_do_not_depend_on_the_file_format(command, tmp_path):
    save_arrays(tmp_path / "a.npz", X=X, y=Y)
    quick = "model.hidden=4 optimizer.weight_decay=0.1 train.epochs=5 report=false device=cpu"
    assert not command(
        f"fracbp dataset=table dataset.path=a.npz dataset.target=y {quick} hydra.run.dir=run"
    ).error
    expected = command("fracbp-predict run a.npz").table().y
    frame = pd.DataFrame(X, columns=["X_1", "X_2", "X_3"])
    frame.to_csv("new.csv.gz", index=False)
    attributes = "".join(f"@attribute {name} real\n" for name in frame)
    (tmp_path / "new.arff").write_text(
        f"@relation r\n{attributes}@data\n{frame.to_csv(index=False, header=False)}"
    )
    save_arrays(tmp_path / "new.mat", X=X)
    save_arrays(tmp_path / "one_row.mat", X=X[:1])
    for name, row_count in (("new.csv.gz", 30), ("new.arff", 30), ("new.mat", 30), ("one_row.mat", 1)):
        np.testing.assert_allclose(command(f"fracbp-predict run {name}").table().y, expected[:row_count])
    assert "is CSV" in command("fracbp-predict run a.npz -o out.csv.gz").error
