"""The page and the command on real output directories: complete, moved, unfinished and corrupt."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from fracbp.errors import UserError
from fracbp.report import build_report, exports
from fracbp.report.blocks import ResultTable
from fracbp.report.exports import format_latex
from fracbp.report.html import write_report
from fracbp.report.plots.style import RenderedPlot
from fracbp.report.records import Predictions
from fracbp.report.sections.single import MAX_CLASSES, compute_confusion_matrix
from tests.report.simulated import Page, list_figures, read_table

FAST_OVERRIDES = ("train.epochs=20", "optimizer.lr=0.08", "report=false")
UNSAFE_NAMES = ("<script>alert(1)</script>", "=cmd|$x_{1}$ & 50%", "_品种\x07\\")


@pytest.fixture(scope="module")
def finished_run(fracbp):
    return fracbp(*FAST_OVERRIDES, "search.repeats=2", "search.high=9", "repeats=2")


@pytest.fixture(scope="module")
def finished_sweep(fracbp):
    return fracbp("-m", *FAST_OVERRIDES, "model.hidden=2,3,4", "repeats=2")


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved")


@pytest.fixture
def sweep(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep, tmp_path / "moved")


def load_result(directory):
    return json.loads((directory / "result.json").read_text())


def run_command(*arguments, python=()):
    line = [sys.executable, *python, "-m", "fracbp.cli.report", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


def test_a_moved_run_gets_a_self_contained_page(run):
    assert build_report(run) == run / "report.html"
    page, result = Page(run), load_result(run)
    assert f"test R² of {result['metrics']['test']['r2']:.3f} over 2 seeds" in page.text
    assert list_figures(run) == {"width", "pooled_width", "learning_curves", "predictions", "importance"}
    addresses = [
        value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")
    ]
    assert len(addresses) > 6 and all(address.startswith("data:") for address in addresses)
    assert [int(row["width"]) for row in read_table(run, "widths")] == sorted(
        width["hidden"] for width in result["search"]["widths"]
    )


def test_the_recorded_curves_and_predictions_agree_with_the_scores(run):
    details, seeds = np.load(run / "details.npz"), load_result(run)["replicates"]
    rmse = np.sqrt(np.mean((details["predicted"] - details["actual"]) ** 2))
    assert rmse == pytest.approx(seeds[0]["metrics"]["test"]["rmse"], rel=1e-5)
    last = details["curves"][list(details["tags"]).index("test/r2"), :, -1]
    assert last == pytest.approx([seed["metrics"]["test"]["r2"] for seed in seeds], rel=1e-5)


@pytest.mark.lazy_imports
def test_the_command_needs_no_torch_and_writes_pdf_on_request(run):
    process = run_command(run, "--pdf", python=["-X", "importtime"])
    assert process.returncode == 0 and re.match("On Boston, .*non-causal at α = 2/9", process.stdout)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "matplotlib" in imported and not {"torch", "scipy.stats"} & imported
    assert (run / "report" / "width.pdf").read_bytes().startswith(b"%PDF")


def test_a_rebuilt_report_deletes_its_own_stale_files_and_no_others(run, monkeypatch):
    def render_empty(draw, formats):
        return RenderedPlot([dict.fromkeys(formats, b"")])

    monkeypatch.setattr("fracbp.report.html.render_plot", render_empty)
    write_report(run, pdf=True)
    (run / "report" / "thesis.tex").write_text("mine")
    (run / "report" / "residuals.csv").write_text("edited")
    (run / "details.npz").unlink()
    write_report(run)
    remaining = {path.name for path in (run / "report").iterdir()}
    assert {"thesis.tex", "residuals.csv", "width.pdf"} <= remaining
    assert not {"predictions.svg", "predictions.pdf", "residuals.tex"} & remaining


def test_a_users_file_in_a_format_1_report_is_kept(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "storage" / "format_1" / "run", tmp_path / "old")
    (old / "report" / "thesis.tex").write_text("mine")
    assert not write_report(old).problems
    assert (old / "report" / "thesis.tex").read_text() == "mine"


def test_an_empty_directory_gives_a_one_line_error_and_is_unchanged(tmp_path):
    process = run_command(tmp_path)
    assert process.returncode == 1 and not list(tmp_path.iterdir())
    [line] = process.stderr.splitlines()
    assert str(tmp_path) in line and "no finished run" in line
    with pytest.raises(UserError, match="not a directory"):
        build_report(tmp_path / "absent")


def test_an_unfinished_sweep_gets_a_partial_report(sweep):
    _, failed, absent = sorted(path.parent for path in sweep.glob("*/result.json"))
    (failed / "result.json").unlink()
    (failed / "error.txt").write_text("the disk is full\nTraceback")
    shutil.rmtree(absent)
    assert write_report(sweep).finding.startswith("So far (1 of 3 jobs), on Boston")
    text = Page(sweep).text
    assert f"{failed.name} failed: the disk is full" in text and f"{absent.name} has not finished" in text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda result: json.dumps(result)[:200], "is damaged"),
        (lambda result: json.dumps(result | {"format": 99}), "upgrade fracbp"),
        (lambda result: json.dumps(result | {"replicates": [{"seed": 0}]}), "is damaged"),
        (lambda result: json.dumps(result | {"replicates": []}), "is damaged"),
        (lambda result: json.dumps(result).replace('"model.hidden": 3', '"model.hidden": "x"'), "is damaged"),
    ],
)
def test_a_bad_result_is_named_and_the_rest_is_reported(sweep, monkeypatch, corrupt, message):
    monkeypatch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))
    path = sorted(sweep.glob("*/result.json"))[1]
    path.write_text(corrupt(load_result(path.parent)))
    [problem] = write_report(sweep).problems
    assert str(path) in problem and message in problem
    assert f"{path.parent.name}/result.json" in Page(sweep).text
    assert [row["configuration"] for row in read_table(sweep, "runs")] == ["2 units", "4 units"]
    with pytest.raises(UserError, match=message):
        build_report(path.parent)


def test_corrupt_details_omit_only_their_figures(run):
    (run / "details.npz").write_bytes((run / "details.npz").read_bytes()[:900])
    [problem] = write_report(run).problems
    assert "details.npz" in problem and list_figures(run) == {"width", "pooled_width", "importance"}


def test_jobs_that_differ_in_their_seed_alone_are_pooled(fracbp):
    directory = fracbp("-m", *FAST_OVERRIDES, "model.hidden=2,3", "seed=0,1,2")
    build_report(directory)
    assert [(row["configuration"], row["seeds"]) for row in read_table(directory, "runs")] == [
        ("2 units", "3"),
        ("3 units", "3"),
    ]


def test_a_sweep_in_which_everything_diverges_still_has_a_page(fracbp):
    directory = fracbp(
        "-m", *FAST_OVERRIDES, "optimizer=sgd,causal", "optimizer.lr=1e9", "model.hidden=3", "repeats=2"
    )
    build_report(directory)
    assert "4 of 4 final networks diverged" in Page(directory).text
    job = next(directory.glob("*/result.json")).parent
    assert "failed: 2 of 2 final networks diverged" in write_report(job).finding


def test_a_bayesian_run_shows_its_evidence_and_its_error_bars(fracbp):
    directory = fracbp(
        "dataset=surface",
        "optimizer=evidence",
        "optimizer.relevance=true",
        "search.high=3",
        "search.low=1",
        "train.epochs=20",
    )
    assert list_figures(directory) == {"width", "importance", "learning_curves", "surfaces", "predictions"}
    assert "log evidence" in (directory / "report" / "width.svg").read_text()
    assert "95% interval" in (directory / "report" / "predictions.svg").read_text()


def test_names_from_a_table_are_escaped_and_need_no_data_file(fracbp, tmp_path):
    data = tmp_path / "<b>.csv"
    lines = [f"{index % 3 + index / 1000},{UNSAFE_NAMES[index % 3]}" for index in range(60)]
    data.write_text("\n".join(["x,kind", *lines]), encoding="utf-8")
    directory = fracbp(
        "dataset=table", f"dataset.path='{data}'", "dataset.target=kind", "model.hidden=3", *FAST_OVERRIDES
    )
    data.unlink()
    build_report(directory)
    page = Page(directory)
    assert UNSAFE_NAMES[0] in page.text and "On <b>.csv" in page.text
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert f"'{UNSAFE_NAMES[1]}" in [row["class"] for row in read_table(directory, "classes")]
    drawn = ElementTree.parse(directory / "report" / "confusion.svg").getroot().itertext()
    assert UNSAFE_NAMES[1] in " ".join(" ".join(drawn).split())
    assert r"=cmd\textbar{}\$x\_\{1\}\$ \& 50\%" in (directory / "report" / "classes.tex").read_text()


def test_a_table_keeps_every_digit_in_csv_and_is_rounded_in_latex():
    result_table = ResultTable(
        "t", "Caption.", {"α": "", "R²": ".2f"}, [["[1]", -0.123456789], ["b", float("nan")]]
    )
    assert exports.format_csv(result_table) == "α,R²\n[1],-0.123456789\nb,\n"
    assert format_latex(result_table).splitlines()[4:8] == [
        r"$\alpha$ & R$^2$ \\",
        r"\midrule",
        r"{[}1] & $-$0.12 \\",
        r"b & -- \\",
    ]


def test_a_confusion_matrix_of_many_classes_loses_no_row():
    actual, predicted = np.random.default_rng(0).integers(0, 300, (2, 2000))
    names, counts = compute_confusion_matrix(
        Predictions([str(index) for index in range(300)], actual, predicted)
    )
    assert len(names) == MAX_CLASSES and counts.sum() == 2000
    assert counts[0].sum() == np.sum(actual == int(names[0]))
