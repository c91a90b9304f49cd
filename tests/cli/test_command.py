"""The `fracbp` command, as a process."""

import csv
import json
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

QUICK = ("train.epochs=30", "search.repeats=2", "search.max_hidden=16", "report=false")


def run_command(directory, *overrides):
    command = [sys.executable, "-m", "fracbp", *overrides]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True)


def assert_one_line(process, *expected_text):
    assert process.returncode != 0
    [line] = process.stderr.splitlines()
    assert all(word in line for word in expected_text), line


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    parent = tmp_path_factory.mktemp("finished")
    process = run_command(parent, *QUICK, "repeats=2")
    assert process.returncode == 0, process.stderr
    [directory] = (parent / "outputs").iterdir()
    return directory, process.stdout


def test_a_run_writes_its_directory_and_prints_its_selections(finished_run):
    directory, stdout = finished_run
    result = json.loads((directory / "result.json").read_text())
    with (directory / "trials.csv").open() as file:
        finals = [row for row in csv.DictReader(file) if row["role"] == "final"]
    assert (result["format"], result["status"]) == (3, "ok")
    assert [(row["seed"], float(row["alpha"])) for row in finals] == [("0", 2 / 9), ("1", 2 / 9)]
    assert result["metrics"]["test"]["r2"] == pytest.approx(sum(float(row["test_r2"]) for row in finals) / 2)
    model = torch.load(directory / "model.pt", weights_only=True)
    assert model["layers"][0]["weight"].shape == (result["hidden"], 13)
    assert model["target_names"] == ["MEDV"]
    assert "repeats=2" in (directory / ".hydra" / "overrides.yaml").read_text()
    assert "enough: at widths" in stdout.splitlines()[2]
    widths = " to ".join(map(str, sorted({seed["hidden"] for seed in result["replicates"]})))
    for expected_text in (f"Final networks: width {widths}, learning rate", "±", directory.name):
        assert expected_text in stdout


def test_tensorboard_reads_the_curves_and_the_hparams_row(finished_run):
    result = json.loads((finished_run[0] / "result.json").read_text())
    events = EventAccumulator(str(finished_run[0] / "tensorboard")).Reload()
    expected = {"train/loss", "test/r2", "terminals/lower", "terminals/upper", "step/mean_multiplier"}
    assert expected <= set(events.Tags()["scalars"])
    assert events.Scalars("test/r2")[-1].value == pytest.approx(result["metrics"]["test"]["r2"], rel=1e-5)
    by_width = {event.step: event.value for event in events.Scalars("width/validation_error")}
    assert by_width == pytest.approx(
        {width["hidden"]: width["score"] for width in result["search"]["widths"]}
    )
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert (
        metadata.parse_session_start_info_plugin_data(content).hparams["hidden"].number_value
        == result["hidden"]
    )


def test_a_finished_run_is_never_overwritten_by_a_different_one(finished_run):
    directory = finished_run[0]

    def read_files():
        return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    before = read_files()
    assert_one_line(run_command(directory.parent, *QUICK, "seed=3", f"hydra.run.dir={directory}"), "seed=0")
    assert read_files() == before


@pytest.mark.parametrize(
    ("overrides", "expected_text"),
    [
        ("optimizer.alpha=10/9", "0 < alpha <= 1"),
        ("optimizer.alpha=1/0", "like 8/9"),
        ("optimizer.lr=0", "above 0"),
        ("optimizer.lr=inf", "finite"),
        ("optimizer.lr=nan", "finite"),
        ("optimizer.alfa=1", "try optimizer.alpha"),
        ("optimizer=lbfgs", "noncausal"),
        ("optimizer=sgd optimizer.alpha=0.5", "has no order"),
        ("search.low=9 search.high=3", "swap"),
        ("search=exhaustive model.hidden=5", "nothing to choose"),
        ("dataset.validation=0", "no validation set"),
        ("hydra.run.dir=file/run", "file"),
    ],
)
@pytest.mark.lazy_imports
def test_bad_settings_get_one_line_without_importing_torch(overrides, expected_text, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "torch.py").write_text("raise SystemExit('torch\\nwas imported')")
    assert_one_line(run_command(tmp_path, *overrides.split()), expected_text)
    assert not list(tmp_path.glob("outputs/*"))


@pytest.mark.lazy_imports
def test_help_imports_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(1)")
    process = run_command(tmp_path, "--help")
    assert (process.returncode, "noncausal" in process.stdout) == (0, True)


def test_the_summary_prints_where_output_is_ascii(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = run_command(tmp_path, *QUICK, "search=none", "optimizer.lr=0.05", "repeats=2")
    assert (process.returncode, "\\xb1" in process.stdout) == (0, True)


def test_a_missing_gpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert_one_line(run_command(tmp_path, "device=cuda"), "no GPU", "device=cpu")


def test_a_slow_learner_is_told_to_train_longer(fracbp):
    run = fracbp(*QUICK, "model.hidden=8", "optimizer.lr=0.001", "train.epochs=50")
    assert "underfit: raise train.epochs or optimizer.lr=0.001" in run.line


def test_a_run_whose_networks_all_fail_says_so(tmp_path):
    process = run_command(tmp_path, *QUICK, "search=none", "optimizer.lr=1e6", "hydra.run.dir=run")
    assert process.returncode != 0
    assert "diverged: try a lower learning rate" in process.stderr.splitlines()[-1]
    assert json.loads((tmp_path / "run" / "result.json").read_text())["status"] == "diverged"
