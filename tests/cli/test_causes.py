"""Bad input is refused with its real cause."""

import errno
import tracemalloc
from http.client import IncompleteRead

import pandas as pd
import pytest

from fracbp.config.data import DataSpec, Dialect
from fracbp.config.trial import TrainSpec, compute_evaluation_steps
from fracbp.data.loading import load_dataset
from fracbp.data.tabular.reading import read_table
from fracbp.errors import UserError


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (ConnectionResetError(errno.ECONNRESET, "reset by peer"), "cannot download MNIST .*reset by peer"),
        (TimeoutError("timed out"), "cannot download MNIST .*timed out"),
        (IncompleteRead(b"", 9), "cannot download MNIST .*9 more expected"),
        (OSError(errno.ENOSPC, "No space left"), r"\(No space left\): set dataset.root"),
    ],
)
def test_a_dropped_download_is_told_from_a_full_disk(error, words, monkeypatch, tmp_path):
    def drop(*arguments, **options):
        raise error

    monkeypatch.setattr("torchvision.datasets.mnist.download_and_extract_archive", drop)
    with pytest.raises(UserError, match=words):
        load_dataset(DataSpec("mnist", root=str(tmp_path)))


def test_a_corrupt_parquet_page_is_named(tmp_path):
    path = tmp_path / "table.parquet"
    pd.DataFrame({"x": range(500), "y": range(500)}).to_parquet(path)
    with path.open("r+b") as file:
        file.seek(4)  # the first page's header
        file.write(b"\xff" * 40)
    with pytest.raises(UserError, match="is not a readable Parquet file"):
        read_table(path, Dialect(), ["y"])


def test_an_absurd_number_of_epochs_is_refused():
    with pytest.raises(UserError, match=r"train\.epochs=100000001 is out of range: .* 1 to 100000000"):
        TrainSpec(epochs=100_000_001)


def test_many_epochs_take_no_memory_before_they_are_trained():
    tracemalloc.start()
    steps = compute_evaluation_steps(1_000_001, 3, patience=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000
    assert (len(steps), steps[:2], steps[-2:]) == (500_001, [6, 12], [3_000_000, 3_000_003])
