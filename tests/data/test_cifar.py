"""The CIFAR loaders, on small generated archives in the published format."""

import hashlib
import io
import pickle
import shutil
import tarfile
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
from torchvision import datasets

from fracbp.config.data import DataSpec, Split
from fracbp.data.loading import BUILT_IN
from fracbp.data.splits import split_dataset
from fracbp.errors import UserError

BATCH_ROW_COUNT = 4
CLASS_COUNTS = {"cifar10": 10, "cifar100": 100}


def compute_md5(contents):
    return hashlib.md5(contents, usedforsecurity=False).hexdigest()


class CreateFileOnUnpickling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


class GeneratedCifar:
    """An archive under `root`, whose checksums replace the published ones in torchvision's class."""

    def __init__(self, name, root, monkeypatch):
        self.loader, self.monkeypatch = getattr(datasets, name.upper()), monkeypatch
        self.spec = DataSpec(name, root=str(root))
        self.path = root / name.upper() / "raw" / self.loader.filename
        self.class_names = [f"class_{index}" for index in reversed(range(CLASS_COUNTS[name]))]
        file_names = [file_name for file_name, _ in self.loader.train_list + self.loader.test_list]
        random, row_count = np.random.default_rng(0), BATCH_ROW_COUNT * len(file_names)
        self.images = random.integers(0, 256, (row_count, 3, 32, 32), dtype=np.uint8)
        self.labels = random.integers(0, len(self.class_names), row_count)

        self.files = {}
        for index, file_name in enumerate(file_names):
            rows = slice(index * BATCH_ROW_COUNT, (index + 1) * BATCH_ROW_COUNT)
            # A row holds the red plane, then the green and the blue, each in row-major order.
            batch = {"data": self.images[rows].reshape(BATCH_ROW_COUNT, 3072)}
            if name == "cifar10":
                batch["labels"] = self.labels[rows].tolist()
            else:
                batch |= {"fine_labels": self.labels[rows].tolist(), "coarse_labels": [0] * BATCH_ROW_COUNT}
            self.files[file_name] = pickle.dumps(batch)
        meta = self.loader.meta
        self.files[meta["filename"]] = pickle.dumps({meta["key"]: self.class_names})

        for attribute in ("train_list", "test_list"):
            checksums = [[each, compute_md5(self.files[each])] for each, _ in getattr(self.loader, attribute)]
            monkeypatch.setattr(self.loader, attribute, checksums)
        monkeypatch.setitem(meta, "md5", compute_md5(self.files[meta["filename"]]))
        self.write_archive()
        self.patch_archive_checksum()

    def write_archive(self):
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(self.path, "w:gz") as archive:
            for file_name, contents in self.files.items():
                member = tarfile.TarInfo(f"{self.loader.base_folder}/{file_name}")
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))

    def patch_archive_checksum(self):
        self.monkeypatch.setattr(self.loader, "tgz_md5", compute_md5(self.path.read_bytes()))

    def serve_as_download(self):
        served = self.path.rename(Path(self.spec.root, "served"))
        self.monkeypatch.setattr(
            "torchvision.datasets.utils._urlretrieve", lambda url, path: shutil.copyfile(served, path)
        )

    def load_dataset(self):
        return BUILT_IN[self.spec.name](self.spec)


@pytest.fixture(params=CLASS_COUNTS)
def cifar(request, tmp_path, monkeypatch):
    def raise_offline(url, path):
        raise URLError("offline")

    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", raise_offline)
    return GeneratedCifar(request.param, tmp_path, monkeypatch)


def test_pixels_labels_and_test_set_match_the_archive(cifar):
    from_archive = cifar.load_dataset()
    cifar.path.unlink()
    for dataset in (from_archive, cifar.load_dataset()):
        images = dataset.inputs[:].reshape(-1, *dataset.input_shape)
        np.testing.assert_array_equal(images, cifar.images.astype(np.float32) / 255)
        np.testing.assert_array_equal(dataset.targets, cifar.labels)
        assert dataset.classes == cifar.class_names
        assert [array.dtype for array in dataset.inputs.get_stored_arrays()] == [np.uint8]
        test_indices = split_dataset(dataset, cifar.spec, Split(3)).test
        assert test_indices.tolist() == list(range(len(images)))[-BATCH_ROW_COUNT:]


def test_a_downloaded_archive_is_kept(cifar):
    contents = cifar.path.read_bytes()
    cifar.serve_as_download()
    np.testing.assert_array_equal(cifar.load_dataset().targets, cifar.labels)
    assert cifar.path.read_bytes() == contents


def test_offline_error_names_the_archive_and_its_directory(cifar):
    cifar.path.unlink()
    with pytest.raises(UserError, match=f"offline.* put {cifar.path.name} in {cifar.path.parent}$"):
        cifar.load_dataset()


@pytest.mark.parametrize("member_index", [0, -2, -1], ids=["training batch", "test batch", "metadata"])
@pytest.mark.parametrize("source", ["local", "downloaded", "matching archive checksum"])
def test_a_tampered_file_is_never_unpickled(cifar, source, member_index, tmp_path):
    marker = tmp_path / "unpickled"
    cifar.files[list(cifar.files)[member_index]] = pickle.dumps(CreateFileOnUnpickling(marker))
    cifar.write_archive()
    if source == "downloaded":
        cifar.serve_as_download()
    elif source == "matching archive checksum":  # only torchvision's check of each member remains
        cifar.patch_archive_checksum()
    expected = f"{cifar.path} is damaged" if source == "local" else "corrupted"
    with pytest.raises(UserError, match=expected) as caught:
        cifar.load_dataset()
    assert "\n" not in str(caught.value)
    assert not marker.exists()
    assert not (cifar.path.parents[1] / "fracbp.npz").exists()
    assert cifar.path.exists() == (source != "downloaded")
