"""Labels, number formatting and LaTeX export."""

import random
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics

from fracbp.report import labels
from fracbp.report.blocks import Plot, ResultTable
from fracbp.report.exports import format_latex
from fracbp.report.formatting import format_number, format_range
from fracbp.report.html import AssetWriter
from fracbp.report.plots import style as plot_style
from fracbp.report.plots.style import render_plot
from fracbp.report.plots.training import plot_confusion_matrix, plot_importance
from fracbp.report.records import Archive, Candidate, Details, Predictions
from fracbp.report.sections import single
from tests.report.simulated import create_run


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (25713.4, ".4g", "25,713"),
        (-0.000012344, ".4g", "−0.00001234"),
        (0.5, "+#.3g", "+0.500"),
        (100.0, ".4g", "100"),
        (0.0, ".4g", "0"),
        (3e40, ".2f", "3e+40"),
    ],
)
def test_numbers_use_fixed_point_notation(value, style, text):
    assert format_number(value, style) == text


def create_labels(*settings):
    return list(labels.create_run_labels([create_run([0.5], settings=each) for each in settings]).values())


def test_labels_come_from_the_fields_that_vary():
    mine = {"optimizer.name": "Mine", "optimizer._target_": "mine.Mine"}
    assert create_labels(mine | {"optimizer.alpha": 7}, mine | {"optimizer.alpha": 9}, {}) == [
        "Mine, alpha=7",
        "Mine, alpha=9",
        "SGD",
    ]
    models = [
        {"model.name": "mlp", "model.hidden": (32, 16)},
        {"model.name": "lenet"},
        {"model.name": "custom", "model._target_": "mine.cnn"},
    ]
    assert create_labels(*models) == [
        "[32, 16] units, dense network",
        "width 10, LeNet",
        "width 10, mine.cnn",
    ]
    grunwald = {"optimizer.name": "grunwald", "optimizer.order": -0.5}
    assert create_labels(grunwald, {"optimizer.momentum": 0.9}, {"train.schedule": "step"}) == [
        "Grünwald–Letnikov, order=-0.5",
        "SGD + momentum",
        "SGD, step schedule",
    ]


def test_many_failed_configurations_are_grouped_by_a_shared_value():
    runs = [
        create_run(
            [0.5, 0.5], statuses={0: "diverged", 1: "diverged"} if lr == 9 else {}, lr=lr, momentum=momentum
        )
        for lr in (0.1, 9)
        for momentum in (0.1, 0.5, 0.9)
    ]
    runs[0].seeds[1] = replace(runs[0].seeds[1], status="collapsed")
    assert labels.list_failed_configs(runs, 3) == [
        "all 3 with learning rate 9",
        "learning rate 0.1, momentum=0.1 (1 of 2 seeds)",
    ]
    assert len(labels.list_failed_configs(runs, 4)) == 4


@pytest.mark.parametrize(
    ("used_lr", "tuned", "reason"),
    [
        (0.125, {}, "this one had the lowest validation RMSE, 3.400."),
        (0.0625, {}, "rate 0.125 had the lowest validation RMSE, 3.400, but it may lie at the edge"),
        (0.0625, None, "3.400, but there the final network failed"),  # as format 1 did
    ],
)
def test_the_selected_lr_is_stated_with_its_reason(used_lr, tuned, reason):
    result, archive = create_run([0.5]), Archive([])
    result.seeds[0] = replace(result.first_seed, lr=used_lr, tuned=tuned)
    errors = {0.0625: 3.9, 0.125: 3.4, 0.25: np.nan}
    archive.cache[result] = Details(candidates=[Candidate("10", {"lr": lr}, e) for lr, e in errors.items()])
    text, plot, tried = single.build_selection_blocks(result, archive)
    assert f"used learning rate {used_lr}." in text and reason in text
    assert [row[1] for row in tried.rows if row[-1] == "used"] == [used_lr]
    assert b"failed" in render_plot(plot.draw).panels[0]["svg"]


def build_prediction_tables(predictions, deviation):
    blocks = single.build_prediction_blocks(
        replace(create_run([0.5]), deviation=deviation), Details(predictions=predictions)
    )
    return {b.name: np.array([row[1:] for row in b.rows]) for b in blocks if isinstance(b, ResultTable)}


def test_prediction_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    actual, predicted = rng.integers(0, 4, (2, 200))
    result = build_prediction_tables(Predictions(list("abcd"), actual, predicted), None)
    precision, recall, f1, rows = metrics.precision_recall_fscore_support(actual, predicted)
    assert result["classes"] == pytest.approx(np.c_[rows, 100 * recall, 100 * precision, 100 * f1])
    assert (result["confusion"] == metrics.confusion_matrix(actual, predicted)).all()

    actual, predicted = rng.normal(size=(2, 200, 1))
    [result] = build_prediction_tables(Predictions(["y"], actual, predicted), 1.0)["residuals"]
    oracles = ("root_mean_squared_error", "mean_absolute_error", "median_absolute_error", "max_error")
    assert result[:4] == pytest.approx([getattr(metrics, name)(actual, predicted) for name in oracles])


def test_long_labels_stay_distinct():
    classes = [f"unremarkable size, to be checked again in {months} months" for months in (6, 12)]
    svg = render_plot(lambda drawing: plot_confusion_matrix(drawing, classes, np.eye(2, dtype=int))).panels[
        0
    ]["svg"]
    text = " ".join(" ".join(ElementTree.fromstring(svg).itertext()).split())
    assert " 6 months" in text and " 12 months" in text
    similar = [f"{'x' * 60}{middle}{'y' * 60}" for middle in "ab"]
    assert len(set(plot_style.wrap_labels(similar))) == 2


def test_a_missing_font_is_named(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    files = AssetWriter(pdf=True)
    plot = Plot("inputs", "", lambda drawing: plot_importance(drawing, {"年齢": 1.0, "возраст": 2.0}, "rise"))
    result = files.add_block(plot)
    assert "has 年齢, which" in result["warning"] and "Noto Sans CJK" in result["warning"]
    assert files.problems == [f"report/inputs.pdf: {result['warning']}"]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_random_tables_compile_and_fit_an_article(tmp_path):
    rng = random.Random(0)
    words = [
        "α = 2/9,",
        "MMMWWW",
        "_&%$#{}\\~^<|>[*",
        "悪性",
        "доброкачественный",
        "Größe",
        "ząb",
        "m" * 70,
        "rate",
    ]

    def create_text(max_words):
        return " ".join(rng.choices(words, k=rng.randint(1, max_words)))

    lines = [r"\documentclass{article}\usepackage{booktabs}\begin{document}"]
    for _ in range(25):
        styles = ["", *rng.choices(["", "d", "+.3f", ".4g"], k=rng.randint(1, 14))]
        columns = {f"{create_text(3)} {index}": style for index, style in enumerate(styles)}
        rows = [
            [rng.randrange(-(10**5), 10**5) if style else create_text(6) for style in styles]
            for _ in range(rng.choice([1, 3, 50]))
        ]
        lines.append(format_latex(ResultTable("t", "A caption.", columns, rows)))
    (tmp_path / "paper.tex").write_text("\n".join([*lines, r"\end{document}"]), encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert not [line for line in process.stdout.splitlines() if "Overfull" in line]
    assert "Names in other scripts" in process.stdout


def test_a_range_never_rounds_a_decay_rate_to_one():
    assert format_range([0.93512, 0.99987]) == "0.935 to 0.99987"
    assert format_range([0.12345, 1.0]) == "0.123 to 1"
