"""Recomputes each page's stated choice and verdict from the numbers that its HTML shows."""

import re
import shutil
import subprocess
from dataclasses import replace
from html import unescape
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from fracbp.report import labels
from fracbp.report.html import compose_page, write_page
from fracbp.report.plots.style import RenderedPlot
from fracbp.report.records import Archive, Details, Records
from tests.report.simulated import create_run, read_table

VERBS = {
    "better": "beats",
    "worse": "loses to",
    "equivalent": "is equivalent to",
    "undecided": "cannot be told",
}
METHODS = {
    "SGD": {"direction": "noncausal", "terminal": "range"},
    "AdamW": {"name": "adamw", "rule": "adamw", "direction": "noncausal", "weight_decay": "auto"},
    "_mine & 100%": {"name": "grunwald", "order": 0.5, "direction": "noncausal"},
}
TASK_NAMES = ("noisy_quadratic", "friedman", "mackey_glass_lstm", "poisson", "markov_transformer", "a", "b")


@pytest.fixture(autouse=True)
def skip_plots(monkeypatch):
    monkeypatch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))


def create_comparison(rng, differences):
    """Create three methods on each of `differences`' tasks, where the contender leads by that much."""
    runs = []
    for task, difference in zip(TASK_NAMES, differences, strict=False):
        splits = rng.normal(0.7, 0.03, 10)
        for (label, options), offset in zip(METHODS.items(), (-0.05, 0, difference), strict=True):
            test, validation = splits + offset + rng.normal(0, 0.003, (2, 10))
            settings = {"dataset.name": task, "search.budget": 24, "train.epochs": 30}
            run = create_run(test.tolist(), validation.tolist(), settings=settings, **options)
            run.seeds = {
                number: replace(
                    seed, candidates=(1.0,) * 24, tuned={"weight_decay": 0.1} if label == "AdamW" else {}
                )
                for number, seed in run.seeds.items()
            }
            side = "baseline" if label in ("SGD", "AdamW") else "contender"
            runs.append(replace(run, label=label, side=side, search_space={"weight_decay": (1e-5, 0.1)}))
    return runs


def create_sweep(rng, validated=True):
    return [
        create_run(
            *rng.normal(0.8, 0.02, (2, 5)).tolist(),
            validated=validated,
            statuses={1: "diverged"} if (lr, momentum) == (0.01, 0.5) else {},
            lr=lr,
            momentum=momentum,
        )
        for lr, momentum in product((0.01, 0.1, 1.0), (0.5, 0.9))
    ]


def compose_html(runs):
    return compose_page(Records(Path(), runs), Archive([])).html


def remove_tags(html):
    return unescape(re.sub("<[^>]*>", "", html))


def read_headline(html):
    return remove_tags(re.search("<h1>(.*)</h1>", html)[1])


def read_html_table(html, name):
    """Return the rows as dicts by heading, without the heading's CI, and the set of bold (row, heading)."""
    table = re.search(f'data-name="{name}.csv".*?<table(.*?)</table>', html, re.DOTALL)[1]
    headings = [
        re.sub(r" \(\S+ CI\)", "", remove_tags(each)) for each in re.findall("<th[ >].*?</th>", table)
    ]
    rows = [re.findall("<td.*?</td>", row) for row in table.split("<tr>")[2:]]
    cells = [dict(zip(headings, row, strict=True)) for row in rows]
    bold = {
        (index, key) for index, row in enumerate(cells) for key, cell in row.items() if "<strong>" in cell
    }
    return [{key: remove_tags(cell) for key, cell in row.items()} for row in cells], bold


def parse_numbers(text):
    return [float(each) for each in re.findall(r"[-+]?\d+(?:\.\d+)?(?![\d.]*%)", text.replace("−", "-"))]


def list_possible_verdicts(low, high, margin, rounding):
    """Return the verdicts of all intervals that round to (`low`, `high`)."""

    def classify_interval(low, high):
        if -margin <= low and high <= margin:
            return "equivalent"
        return "better" if low > 0 else "worse" if high < 0 else "undecided"

    return {classify_interval(low + a, high + b) for a, b in product((-rounding, rounding), repeat=2)}


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [(0.08, 0.03, "better"), (-0.04, 0.01, "worse"), (0, 0.001, "equivalent"), (0, 0.05, "undecided")],
)
def test_the_overall_verdict_follows_from_the_table_of_differences(mean, std, expected):
    rng = np.random.default_rng(0)
    html = compose_html(create_comparison(rng, rng.normal(mean, std, 7)))
    *rows, overall = read_html_table(html, "verdicts")[0]
    in_margins = []
    for row in rows:
        (difference, low, high), margin = parse_numbers(row["difference"]), float(row["margin"])
        assert row["verdict"] in list_possible_verdicts(low, high, margin, 5e-4)
        in_margins.append(np.clip(difference / margin, -10, 10))
    headline = read_headline(html)
    level = float(re.search(r"([\d.]+)% CI", headline)[1]) / 100
    interval = stats.ttest_1samp(in_margins, 0).confidence_interval(level)
    stated = parse_numbers(headline.partition(":")[2])
    assert stated == pytest.approx([np.mean(in_margins), *interval], abs=0.06)
    assert stated == parse_numbers(overall["difference"])
    assert {overall["verdict"]} == list_possible_verdicts(*interval, 1, 0.06) == {expected}
    assert headline.startswith(f"Over 7 tasks, _mine & 100% {VERBS[expected]}")

    scores, bold = read_html_table(html, "scores")
    assert sorted(index for index, _ in bold) == list(range(7))
    for index, method in bold:
        means = {name: parse_numbers(scores[index][name])[0] for name in METHODS}
        assert means[method] == max(means.values())


@pytest.mark.parametrize(("difference", "expected"), [(0.03, "better"), (-0.03, "worse"), (0, "equivalent")])
def test_one_tasks_verdict_follows_from_its_scores_and_margin(difference, expected):
    html = compose_html(create_comparison(np.random.default_rng(1), [difference]))
    headline = read_headline(html)
    mean, low, high = parse_numbers(headline.partition(":")[2])
    margin = float(re.search(r"The equivalence margin is ([\d.]+)\.", html)[1])
    assert list_possible_verdicts(low, high, margin, 5e-4) == {expected} and VERBS[expected] in headline
    methods = {row["method"]: row for row in read_html_table(html, "methods")[0]}
    assert methods["AdamW"]["seeds that select it"] == "10"
    scores = [float(methods[name]["test R²"]) for name in ("_mine & 100%", "AdamW")]
    assert mean == pytest.approx(scores[0] - scores[1], abs=1.5e-3)


@pytest.mark.parametrize("seed", range(4))
def test_a_sweeps_best_configuration_follows_from_its_table(seed):
    html = compose_html(create_sweep(np.random.default_rng(seed)))
    rows, bold = read_html_table(html, "runs")

    def get_rank(row):
        [error] = [cell for heading, cell in row.items() if heading.startswith("validation")]
        return -int(row["seeds that select it"]), *(parse_numbers(error) or [np.inf])

    assert rows == sorted(rows, key=get_rank) and {index for index, _ in bold} == {0}
    assert read_headline(html).endswith(
        f"is {rows[0]['configuration']}: selected on validation data in {rows[0]['seeds that select it']} "
        f"of 5 seeds, with a mean test R² of {rows[0]['test R²']} over all seeds."
    )
    [reference] = [row for row in rows if row["verdict"] == "reference"]
    assert reference["configuration"] == "learning rate 0.01, momentum=0.9"  # the first one has a failure
    for row in (row for row in rows if row is not reference):
        expected = float(row["test R²"]) - float(reference["test R²"])
        assert parse_numbers(row["difference"])[0] == pytest.approx(expected, abs=1.5e-3)


def test_a_sweep_without_validation_sets_names_no_best_configuration():
    html = compose_html(create_sweep(np.random.default_rng(0), validated=False))
    assert "none of the 6 configurations is named the best" in read_headline(html)
    assert "dataset.validation=0.2" in read_headline(html) and not read_html_table(html, "runs")[1]


def test_only_settings_that_affect_a_method_are_listed():
    text = remove_tags(compose_html(create_comparison(np.random.default_rng(0), [0])))
    assert "train.epochs=30" in text and not re.findall("noncausal|blend|alpha", text)
    assert "optimizer.direction=causal" in remove_tags(
        compose_html([create_run([0.5], name="causal", alpha=0.5, direction="causal", lr=0.1)])
    )


def test_data_sets_that_differ_in_a_digest_are_numbered():
    runs = [create_run([0.5], settings={"dataset.name": "arrays", "dataset.digest": each}) for each in "ab"]
    assert list(labels.group_by_dataset(runs)) == ["arrays #1", "arrays #2"]


def test_the_methods_paragraph_states_the_protocol(tmp_path):
    runs = create_comparison(np.random.default_rng(0), [0, 0])
    for run in runs:
        run.seeds[0] = replace(run.seeds[0], candidates=(1.0,) * 21, candidate_fidelity=0.1)
    write_page(tmp_path, Records(tmp_path, runs), Archive([]))
    text = " ".join((tmp_path / "report" / "protocol.tex").read_text().split())
    for expected in (
        r"We compared \_mine \& 100\% with SGD and AdamW on 2 data sets",
        "with 10 seeds each",
        "30 epochs",
        "a budget of 24 configurations",
        r"trained for 10\% of the steps",
        r"AdamW (learning rate, weight\_decay in {[}0.00001, 0.1])",
    ):
        assert expected in text


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_exported_tables_compile_without_an_overfull_box(tmp_path):
    rng = np.random.default_rng(0)
    pages = {"suite": create_comparison(rng, rng.normal(0, 0.03, 7)), "sweep": create_sweep(rng)}
    for name, runs in pages.items():
        archive = Archive([])
        archive.cache = {
            run: Details(step_ratio=1.0, sgd_step_seconds=1e-3, state_bytes=8, parameter_bytes=4)
            for run in runs
        }
        (tmp_path / name).mkdir()
        write_page(tmp_path / name, Records(tmp_path, runs), archive)
    verdicts = (tmp_path / "suite/report/verdicts.tex").read_text()
    [row, *_] = read_table(tmp_path / "suite", "verdicts")
    cell = "{:+.3f} ({:+.3f} to {:+.3f})".format(
        *(float(row[f"difference{e}"]) for e in ("", " low", " high"))
    )
    assert f"& {cell.replace('-', '$-$')} &" in verdicts
    for name in ("scores", "verdicts", "step_time"):  # the opening tables are not split
        assert (tmp_path / f"suite/report/{name}.tex").read_text().count(r"\begin{tabular}") == 1

    inputs = [rf"\input{{{path.relative_to(tmp_path)}}}" for path in tmp_path.glob("*/report/*.tex")]
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n\n".join([preamble, *inputs, r"\end{document}"]))
    command = ["pdflatex", "-halt-on-error", "-draftmode", "paper.tex"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert process.returncode == 0, process.stdout[-2000:]
    assert len(inputs) > 30 and "Overfull" not in process.stdout and "other scripts" not in process.stdout
