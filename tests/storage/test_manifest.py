"""fracbp replaces or deletes only what it wrote."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest

from fracbp.cli import predict
from fracbp.errors import UserError
from fracbp.file_io import escape_formula
from fracbp.report.html import write_report
from fracbp.storage.manifest import FileManifest
from tests.storage.test_formats import COMMANDS, FORMAT_1
from tests.sweep_helpers import QUICK, read_results

USER_CONTENT = "a year's work\n"
RUN = (*QUICK, "train.epochs=10", "hydra.run.dir=.")
SWEEP = ("-m", *QUICK, "train.epochs=10", "seed=0,1", "hydra.sweep.dir=.")
JOB_FILES = [
    *("trials.csv", "model.pt", "details.npz", "error.txt", "result.json", "tensorboard", ".hydra"),
    *("tensorboard/events.out.tfevents.0.fracbp", ".hydra/config.yaml", ".hydra/settings.json"),
]
ROOT_FILES = ["report.html", "report", "report/.lock", ".lock", ".checkpoint-0/state.pt", "sweep.json"]


def write_user_file(name):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_CONTENT)
    return path


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((RUN, name) for name in JOB_FILES + ROOT_FILES),
        *((SWEEP, name) for name in ["trials.csv", "1_seed=1/model.pt", "1_seed=1/error.txt", *ROOT_FILES]),
    ],
)
def test_a_conflicting_user_file_is_refused_before_training(fracbp, engine, command, name):
    path = write_user_file(name)
    run = fracbp(*command, "report=true")
    assert (run.code, engine.trial_groups, path.read_text()) == (1, [], USER_CONTENT)
    assert "\n" not in run.line
    assert name.partition("/")[0] in run.line or "holds a sweep" in run.line


def test_a_run_does_not_replace_its_own_input(fracbp):
    shutil.copy(FORMAT_1 / "homes.csv", "trials.csv")
    run = fracbp("dataset=table", "dataset.path=trials.csv", "dataset.target=price", *RUN)
    assert "trials.csv would be replaced" in run.line
    assert Path("trials.csv").read_bytes() == (FORMAT_1 / "homes.csv").read_bytes()


@pytest.mark.parametrize("command", [RUN, SWEEP])
def test_unrelated_files_leave_a_directory_usable(fracbp, command):
    names = ["notes.txt", "multirun.yaml", "report/thesis.tex", "tensorboard/other", ".hydra/notes"]
    names += [".checkpoint-best/state.pt", ".checkpoint-7/state.pt", ".checkpoint-0/notes"]
    names += ["model.pt", "report.html"]  # which these commands do not write
    paths = [write_user_file(name) for name in names]
    for _ in range(2):
        assert fracbp(*command, "save_model=false").code == 0
    assert [path.read_text() for path in paths] == [USER_CONTENT] * len(paths)


def test_hydra_may_be_asked_to_write_its_own_files(fracbp):
    assert fracbp(*RUN, "hydra.output_subdir=.hydra").code == 0


def test_a_report_replaces_its_own_files_and_no_others(fracbp, tmp_path):
    fracbp(*RUN)
    figure = write_user_file("report/predictions.svg")
    write_report(tmp_path)
    [problem] = write_report(tmp_path).problems
    assert "report/predictions.svg" in problem
    assert figure.read_text() == USER_CONTENT
    page = write_user_file("report.html")
    with pytest.raises(UserError, match=r"report\.html would be replaced"):
        write_report(tmp_path)
    assert page.read_text() == USER_CONTENT


def test_a_symlink_is_not_replaceable_even_if_it_targets_a_listed_file(tmp_path):
    FileManifest(tmp_path).write("model.pt", "ours")
    (tmp_path / "model.pt").rename(tmp_path / "kept.pt")
    (tmp_path / "model.pt").symlink_to("kept.pt")
    assert not FileManifest(tmp_path).is_replaceable("model.pt")


def test_an_interrupted_write_leaves_the_file_replaceable(tmp_path, monkeypatch):
    def interrupt(*paths):
        raise KeyboardInterrupt

    FileManifest(tmp_path).write("trials.csv", "first")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupt)
        FileManifest(tmp_path).write("trials.csv", "second")
    FileManifest(tmp_path).write("trials.csv", "third")
    assert (tmp_path / "trials.csv").read_text() == "third"


def test_a_format_1_job_killed_while_writing_results_resumes(fracbp):
    shutil.copytree(FORMAT_1 / "run", "run")
    Path("run/result.json").unlink()
    write_user_file("run/error.txt")
    assert fracbp(*COMMANDS["run"]).code == 0
    assert [result["format"] for result in read_results("run")] == [3]
    assert not Path("run/error.txt").exists()
    assert not write_report(Path("run")).problems


@pytest.mark.parametrize(("name", "origin"), [("stopped_run", "run"), ("stopped_bayes", "sweep")])
def test_a_user_table_in_an_unfinished_format_1_directory_is_kept(fracbp, name, origin):
    shutil.copytree(FORMAT_1 / name, name)
    shutil.copy(FORMAT_1 / origin / "trials.csv", name)
    assert "trials.csv would be replaced" in fracbp(*COMMANDS[name]).line


@pytest.fixture
def predict_to(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_predict(output):
        arguments = [FORMAT_1 / "table", FORMAT_1 / "homes.csv", "-o", output]
        monkeypatch.setattr(sys, "argv", ["fracbp-predict", *map(str, arguments)])
        predict.main()

    return run_predict


def is_prediction_table(text):
    return text.startswith("price\n") and text.count("\n") == 41


def test_predictions_go_through_a_link_and_keep_the_files_mode(predict_to):
    target = write_user_file("private/latest.csv")
    target.chmod(0o600)
    Path("link.csv").symlink_to(target)
    predict_to("link.csv")
    assert Path("link.csv").is_symlink()
    assert is_prediction_table(target.read_text())
    assert stat.S_IMODE(target.stat().st_mode) == 0o600


def test_predictions_go_into_a_pipe(predict_to):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    predict_to("pipe")
    text = os.read(reader, 2**16).decode()
    os.close(reader)
    assert Path("pipe").is_fifo()
    assert is_prediction_table(text)


def test_predictions_append_to_a_redirected_stdout(predict_to):
    log = write_user_file("log")
    Path("stdout").symlink_to("/dev/fd/1")  # as /dev/stdout is, which a failing test must not replace
    before = os.dup(1)
    try:
        with log.open("ab") as file:
            os.dup2(file.fileno(), 1)
            predict_to("stdout")
    finally:
        os.dup2(before, 1)
        os.close(before)
    assert log.read_text().startswith(USER_CONTENT)
    assert is_prediction_table(log.read_text().removeprefix(USER_CONTENT))


def test_escape_formula_escapes_only_formulas():
    formulas = ["=1+1", " =1", "\n@A1", "\tx", "+A1", "-2+3", "-1.2.3", "-5\n"]
    assert [escape_formula(cell) for cell in formulas] == [f"'{cell}" for cell in formulas]
    harmless = ["-5", "+1.5", "-1e-05", "-.5", "-", "a=b", "", -3, None]
    assert [escape_formula(cell) for cell in harmless] == harmless
