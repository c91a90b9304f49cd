"""Loaders of the built-in data sets: bundled CSV files, MNIST variants, CIFAR, and a synthetic surface."""

import gzip
import hashlib
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from functools import partial
from http.client import HTTPException
from importlib.resources import files
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
from filelock import FileLock

from fracbp.config.data import DataSpec, SurfaceSpec
from fracbp.data.dataset import Dataset, Pixels
from fracbp.errors import UserError, require
from fracbp.file_io import is_full_disk, open_atomically


def load_boston(spec: DataSpec) -> Dataset:
    """Load Boston housing (Harrison & Rubinfeld, 1978): 13 features, and the median home value."""
    return read_bundled_csv(spec, (506, 14), classes=False)


def load_wine(spec: DataSpec) -> Dataset:
    """Load Wine (Forina et al., UCI): 13 chemical measurements, and three cultivars."""
    return read_bundled_csv(spec, (178, 14), classes=True)


def read_bundled_csv(spec: DataSpec, shape: tuple[int, int], classes: bool) -> Dataset:
    """Read `files/NAME.csv`, whose last column is the target: a class label if `classes` is true."""
    path = files("fracbp.data") / "files" / f"{spec.name}.csv"
    error_message = f"{path} is damaged: reinstall fracbp"
    try:
        header, *lines = path.read_text(encoding="utf-8").splitlines()
        table = np.loadtxt(lines, delimiter=",", ndmin=2)
    except (OSError, ValueError):
        raise UserError(error_message) from None
    require(table.shape == shape and np.isfinite(table).all(), error_message)
    *names, target = header.split(",")
    for name in spec.drop:
        require(name in names, f"dataset.drop names {name}, which is not a feature: use {', '.join(names)}")
    input_names = [name for name in names if name not in spec.drop]
    require(input_names, "dataset.drop leaves no features: drop fewer columns")
    inputs = table[:, [names.index(name) for name in input_names]]
    if not classes:
        return Dataset(inputs, table[:, -1:], input_names, [target])
    labels, indices = np.unique(table[:, -1].astype(int), return_inverse=True)
    return Dataset(inputs, indices, input_names, [target], labels.tolist())


MNIST_CHECKSUMS = (
    "6bbc9ace898e44ae57da46a324031adb",
    "a25bea736e30d166cdddb491f175f624",
    "2646ac647ad5339dbf082846283269ea",
    "27ae3e4e09519cfbb04c329615203637",
)
FASHION_CHECKSUMS = (
    "f4a8712d7a061bf5bd6d2ca38dc4d50a",
    "9018921c3c673c538a1fc5bad174d6f9",
    "8181f5470baa50b63fa0f6fddb340f0a",
    "15d484375f8d13e6eb1aabb0c3f46965",
)


def load_mnist(spec: DataSpec) -> Dataset:
    """Load MNIST (LeCun, Cortes & Burges): 70,000 handwritten digits."""
    return read_mnist_variant(spec, "MNIST", MNIST_CHECKSUMS)


def load_fashion_mnist(spec: DataSpec) -> Dataset:
    """Load Fashion-MNIST (Xiao, Rasul & Vollgraf): 70,000 images of clothes."""
    return read_mnist_variant(spec, "FashionMNIST", FASHION_CHECKSUMS)


def load_cifar10(spec: DataSpec) -> Dataset:
    """Load CIFAR-10 (Krizhevsky): 60,000 colour images of 10 classes."""
    return read_cifar(spec, "CIFAR10")


def load_cifar100(spec: DataSpec) -> Dataset:
    """Load CIFAR-100 (Krizhevsky): 60,000 colour images, with their 100 fine labels."""
    return read_cifar(spec, "CIFAR100")


def read_mnist_variant(spec: DataSpec, source: str, checksums: Sequence[str]) -> Dataset:
    """`checksums` are MD5s of the decompressed files, since some distributions (Debian's) recompress them."""
    arrays = _load_image_arrays(spec, source, partial(_stage_mnist_archives, checksums), _IMAGE_KEYS)
    inputs = np.divide(arrays["pixels"], 255, dtype=np.float32)
    return _create_image_dataset(inputs, arrays, list(range(10)), (1, 28, 28))


def read_cifar(spec: DataSpec, source: str) -> Dataset:
    arrays = _load_image_arrays(spec, source, _stage_cifar_archive, (*_IMAGE_KEYS, "classes"))
    return _create_image_dataset(Pixels(arrays["pixels"]), arrays, arrays["classes"].tolist(), (3, 32, 32))


def _create_image_dataset(
    inputs: np.ndarray | Pixels, arrays: dict[str, np.ndarray], classes: list[Any], shape: tuple[int, ...]
) -> Dataset:
    names = [f"pixel{index}" for index in range(inputs.shape[1])]
    test_rows = int(arrays["test_rows"])
    return Dataset(
        inputs, arrays["labels"], names, ["label"], classes, test_rows, standardise=False, input_shape=shape
    )


_IMAGE_KEYS = ("pixels", "labels", "test_rows")

# (torchvision's class, the directory of archives, a temporary root) -> the archives' paths under that root.
# It verifies the archives that are present, and puts their contents where torchvision reads them.
type StageArchives = Callable[[Any, Path, Path], list[Path]]


def _load_image_arrays(
    spec: DataSpec, source: str, stage_archives: StageArchives, keys: Sequence[str]
) -> dict[str, np.ndarray]:
    """Read the class `source` of `torchvision.datasets`, cached in a directory of that name in the root."""
    require(not spec.drop, f"dataset={spec.name} has no named columns: leave dataset.drop empty")
    directory = Path(spec.root or platformdirs.user_cache_dir("fracbp")).expanduser() / source
    # Importing torchvision takes seconds, so the first job saves the arrays for later jobs.
    cache_path = directory / "fracbp.npz"
    try:
        if not cache_path.exists():
            directory.mkdir(parents=True, exist_ok=True)
            with FileLock(directory / "fracbp.lock"):
                if not cache_path.exists():
                    _create_image_cache(source, stage_archives, directory / "raw", cache_path)
    except OSError as error:
        raise UserError(
            f"cannot use {error.filename or directory} ({error.strerror}): set dataset.root elsewhere"
        ) from None
    try:
        with np.load(cache_path) as saved:  # the archive's checksums catch any damage
            return {key: saved[key] for key in keys}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise UserError(f"{cache_path} is damaged: delete it and run again") from None


def _create_image_cache(source: str, stage_archives: StageArchives, raw_dir: Path, cache_path: Path) -> None:
    from torchvision import datasets  # not at the top: Python 3.12 would import it for every job

    loader = getattr(datasets, source)
    # Download to a temporary root, so that a killed job leaves no partial file in the cache.
    with tempfile.TemporaryDirectory(dir=cache_path.parent) as temp_root:
        archives = stage_archives(loader, raw_dir, Path(temp_root))
        try:
            with redirect_stderr(StringIO()):
                parts = [loader(temp_root, train=train, download=True) for train in (True, False)]
        except (RuntimeError, OSError, HTTPException) as error:
            if is_full_disk(error):
                raise
            # torchvision's RuntimeError lists each mirror, and ends with the last mirror's error.
            cause = str(error).strip().rpartition("\n")[2]
            names = ", ".join(archive.name for archive in archives)
            raise UserError(
                f"cannot download {source} ({cause}): try again, or put {names} in {raw_dir}"
            ) from None
        raw_dir.mkdir(exist_ok=True)
        for archive in archives:
            if not (raw_dir / archive.name).exists():
                archive.rename(raw_dir / archive.name)
    images = [np.asarray(part.data) for part in parts]
    if images[0].ndim == 4:  # torchvision holds colour images as [rows, height, width, channels]
        images = [each.transpose(0, 3, 1, 2) for each in images]
    pixels = np.concatenate([each.reshape(len(each), -1) for each in images])
    labels = np.concatenate([np.asarray(part.targets, np.int64) for part in parts])
    with open_atomically(cache_path) as file:
        np.savez(file, pixels=pixels, labels=labels, test_rows=len(parts[1]), classes=parts[0].classes)


def _stage_mnist_archives(
    checksums: Sequence[str], loader: Any, raw_dir: Path, temp_root: Path
) -> list[Path]:
    temp_raw = temp_root / loader.__name__ / "raw"
    temp_raw.mkdir(parents=True)
    archives = [temp_raw / name for name, _ in loader.resources]
    for archive, checksum in zip(archives, checksums, strict=True):
        if (raw_dir / archive.name).exists():
            archive.with_suffix("").write_bytes(_read_archive(raw_dir / archive.name, checksum))
    return archives


def _stage_cifar_archive(loader: Any, raw_dir: Path, temp_root: Path) -> list[Path]:
    """Verify a private copy of the archive, which cannot change before torchvision extracts it.

    torchvision also checks the MD5 of each batch and of the metadata file before it unpickles that file.
    """
    from torchvision.datasets.utils import check_integrity

    original, staged = raw_dir / loader.filename, temp_root / loader.filename
    if original.exists():
        shutil.copyfile(original, staged)
        require(check_integrity(staged, loader.tgz_md5), _describe_damaged_archive(original))
    return [staged]


def _read_archive(archive: Path, checksum: str) -> bytes:
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        contents = gzip.decompress(archive.read_bytes())
        if hashlib.md5(contents, usedforsecurity=False).hexdigest() == checksum:
            return contents
    raise UserError(_describe_damaged_archive(archive))


def _describe_damaged_archive(archive: Path) -> str:
    return f"{archive} is damaged, or another data set's: delete it and run again, or put a good copy there"


def evaluate_surface(p1: np.ndarray, p2: np.ndarray, c3: float) -> np.ndarray:
    """Evaluate Zeng & Ran's noise-free test function on [0, 1]²."""
    radius, angle = np.hypot(p1, p2), np.arctan2(p2, p1)
    return (0.8 * radius + 0.35 * np.sin(c3 * np.pi * radius)) * 1.5 * np.sin(1.3 * angle)


def create_grid(side: int) -> np.ndarray:
    """Return [side², 2] points in [0, 1]², with p2 varying fastest."""
    axis = np.linspace(0, 1, side)
    return np.stack(np.meshgrid(axis, axis, indexing="ij"), -1).reshape(-1, 2)


def load_surface(spec: DataSpec) -> Dataset:
    """Sample the test function on a coarse training grid and a fine test grid."""
    surface_spec = spec if isinstance(spec, SurfaceSpec) else SurfaceSpec(**vars(spec))
    points = np.concatenate([create_grid(surface_spec.grid), create_grid(surface_spec.test_grid)])
    heights = evaluate_surface(points[:, :1], points[:, 1:], surface_spec.c3)
    return Dataset(points, heights, ["p1", "p2"], ["f"], test_rows=surface_spec.test_grid**2)
