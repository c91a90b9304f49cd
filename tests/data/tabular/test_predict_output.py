"""`fracbp-predict --output` never replaces a file of a run, of a sweep, or its own input."""

import shutil
from pathlib import Path

import fracbp

FORMAT_1 = Path(__file__).parent / "format_1"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_owned_files_are_refused_and_other_names_are_written(command, tmp_path):
    shutil.copytree(FORMAT_1 / "network", tmp_path / "old")
    shutil.copy(FORMAT_1 / "houses.csv", tmp_path)
    shutil.copy(tmp_path / "old/model.pt", tmp_path / "weights")
    settings = {"model.hidden": 2, "optimizer.lr": 0.1, "train.epochs": 2}
    fracbp.sweep({"optimizer.alpha": [0.5, 1]}, settings, tmp_path / "sweep")
    owned = [*read_files(tmp_path / "sweep"), *read_files(tmp_path / "old")]
    (tmp_path / "link.csv").symlink_to("sweep/trials.csv")
    (tmp_path / "linked_directory").symlink_to("sweep/report")
    before = read_files(tmp_path)

    indirect = ["link.csv", "linked_directory/../trials.csv", "linked_directory/new.csv", "old/error.txt"]
    for output in [*owned, *indirect, "houses.csv", "weights"]:
        assert "--output" in command("fracbp-predict weights houses.csv --output", output).error, output
    assert read_files(tmp_path) == before

    for output in ["trials.csv", "sweep/predictions.csv", "old/predictions.csv"] * 2:
        assert not command("fracbp-predict old houses.csv --output", output).error
        assert (tmp_path / output).stat().st_size
