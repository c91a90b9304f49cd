import gzip
import shutil
import subprocess
import sys
from urllib.error import URLError

import numpy as np
import pytest
import torch
from sklearn.datasets import load_wine
from sklearn.preprocessing import StandardScaler

from fracbp.config.data import DataSpec, Split
from fracbp.data import builtin
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices, prepare_split
from fracbp.errors import UserError


def test_wine_equals_scikit_learn_data():
    wine, expected = load_dataset(DataSpec("wine")), load_wine()
    np.testing.assert_array_equal(wine.inputs, expected.data)
    np.testing.assert_array_equal(wine.targets, expected.target)


def test_boston_splits_404_to_102_and_its_folds_cover_the_training_part():
    whole = get_split_indices(DataSpec(), Split(3))
    assert (len(whole.train), len(whole.validation), len(whole.test)) == (404, 0, 102)
    folds = [get_split_indices(DataSpec(), Split(3, 0.2, fold)) for fold in range(10)]
    for fold in folds:
        assert sorted(np.concatenate(fold)) == list(range(506))
        np.testing.assert_array_equal(fold.test, whole.test)
    assert set(np.concatenate([fold.validation for fold in folds[:5]])) == set(whole.train)
    assert len(set(folds[0].validation) & set(folds[5].validation)) < 40


@pytest.mark.parametrize("seed", range(5))
def test_classes_are_stratified_in_every_part(seed):
    labels = load_dataset(DataSpec("wine")).targets
    for rows in get_split_indices(DataSpec("wine"), Split(seed, 0.2, seed)):
        assert np.abs(np.bincount(labels[rows]) - np.bincount(labels) * len(rows) / len(labels)).max() < 2


def test_scaling_is_fitted_on_training_rows_alone():
    split, boston = Split(1, 0.2), load_dataset(DataSpec())
    view, rows = (
        prepare_split(DataSpec(), split, torch.float64, torch.device("cpu")),
        get_split_indices(DataSpec(), split),
    )
    for scaled, raw in ((view.inputs[:, :-1], boston.inputs), (view.targets, boston.targets)):
        np.testing.assert_allclose(scaled, StandardScaler().fit(raw[rows.train]).transform(raw), atol=1e-12)


def test_columns_can_be_dropped_by_name():
    kept = load_dataset(DataSpec(drop=("B",)))
    np.testing.assert_array_equal(kept.inputs, np.delete(load_dataset(DataSpec()).inputs, 11, axis=1))
    with pytest.raises(UserError, match="not a feature"):
        load_dataset(DataSpec(drop=("b",)))


@pytest.mark.parametrize("text", ["a,b\n1,2\n", "a,b\n1,x\n", ""])
def test_a_damaged_package_file_is_named(text, tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    (tmp_path / "files" / "boston.csv").write_text(text)
    monkeypatch.setattr(builtin, "files", lambda package: tmp_path)
    with pytest.raises(UserError, match=r"boston\.csv is damaged"):
        builtin.read_bundled_csv(DataSpec(), (506, 14), classes=False)


def test_concurrent_jobs_read_mnist_correctly(shared_data, tmp_path):
    raw = shared_data / "MNIST" / "raw"
    shutil.copytree(raw, tmp_path / "MNIST" / "raw", copy_function=shutil.copyfile)
    (tmp_path / "MNIST" / "raw").chmod(0o755)
    code = "import sys, fracbp.data.loading as d; d.load_dataset(d.DataSpec('mnist', root=sys.argv[1]))"
    jobs = [subprocess.Popen([sys.executable, "-c", code, tmp_path]) for _ in range(3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]

    spec = DataSpec("mnist", root=str(tmp_path))
    mnist, test = load_dataset(spec), get_split_indices(spec, Split(7)).test
    pixels = np.frombuffer(
        gzip.decompress((raw / "t10k-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16
    )
    labels = np.frombuffer(
        gzip.decompress((raw / "t10k-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8
    )
    np.testing.assert_allclose(mnist.inputs[test].ravel(), pixels / 255, rtol=1e-6)
    np.testing.assert_array_equal(mnist.targets[test], labels)


@pytest.fixture
def offline(monkeypatch):
    def raise_offline(*arguments, **options):
        raise URLError("offline")

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", raise_offline)


def test_offline_error_names_files_and_directory(offline, tmp_path):
    with pytest.raises(
        UserError, match=f"put train-images-idx3-ubyte.gz, .* in {tmp_path}/FashionMNIST/raw$"
    ):
        load_dataset(DataSpec("fashion_mnist", root=str(tmp_path)))


@pytest.mark.parametrize("name", ["raw/train-images-idx3-ubyte.gz", "fracbp.npz"])
def test_a_damaged_download_is_named_and_kept(name, offline, tmp_path):
    damaged = tmp_path / "MNIST" / name
    damaged.parent.mkdir(parents=True)
    damaged.write_bytes(b"PK\x03\x04 cut short")
    with pytest.raises(UserError, match=f"{damaged} is damaged"):
        load_dataset(DataSpec("mnist", root=str(tmp_path)))
    assert damaged.exists()


def test_archives_are_verified_by_decompressed_checksum(mnist_root, offline, tmp_path):
    for source in ("MNIST", "FashionMNIST"):
        raw = tmp_path / source / "raw"
        shutil.copytree(mnist_root / "MNIST" / "raw", raw)
        labels = raw / "t10k-labels-idx1-ubyte.gz"
        labels.write_bytes(gzip.compress(gzip.decompress(labels.read_bytes()), compresslevel=1))
    assert load_dataset(DataSpec("mnist", root=str(tmp_path))).test_rows == 10_000
    with pytest.raises(UserError, match="another data set's"):
        load_dataset(DataSpec("fashion_mnist", root=str(tmp_path)))
