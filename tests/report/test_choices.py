"""Recomputes the choices that a page states from the numbers that its HTML shows."""

import re
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import fracbp
from fracbp.cli.output import format_run_summary
from fracbp.report.diagnostics import describe_poor_test_scores
from fracbp.report.html import compose_page
from fracbp.report.plots.style import RenderedPlot
from fracbp.report.reading import parse_run
from fracbp.report.records import Archive, Records
from fracbp.storage.result import read_result
from tests.report.simulated import create_run

NUMBER = r"(−?[\d,]*\d(?:\.\d+)?)"
COMMON = {"device": "cpu", "report": False, "save_model": False}
CASES = {
    "regression": {"train.epochs": 60, "search.repeats": 3, "search.max_hidden": 24, "repeats": 4},
    "classes": {"dataset": "wine", "train.epochs": 30, "search.repeats": 2, "search.high": 9, "repeats": 2},
    "unsmoothed": {"train.epochs": 30, "search.repeats": 1, "search.high": 8, "search.tolerance": 0},
    "evidence": {"dataset": "surface", "optimizer": "evidence", "train.epochs": 20, "search.high": 4},
    "screened": {"train.epochs": 4, "train.batch_size": 2, "model.hidden": 3, "search.step_fraction": 0.5},
    "fixed width": {"train.epochs": 30, "search.repeats": 2, "model.hidden": 5, "repeats": 4},
}


class ShownPage(HTMLParser):
    """The text of a page, and each table that it shows on screen as a list of rows by heading."""

    def __init__(self, html):
        super().__init__()
        self.text, self._tables, self._is_in_cell = "", [], False
        self.feed(html)
        self.tables = [[dict(zip(t[0], row, strict=True)) for row in t[1:]] for t in self._tables]

    def handle_starttag(self, tag, attributes):
        if tag == "table":
            self._tables.append([])
        elif tag == "tr":
            self._tables[-1].append([])
        elif tag in ("td", "th"):
            self._tables[-1][-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self._tables[-1][-1][-1] += data

    def find_table(self, *headings):
        """Return the last table that has all `headings`."""
        return [table for table in self.tables if set(headings) <= table[0].keys()][-1]


def parse_number(text):
    return float(text.replace("−", "-").replace(",", "").replace("–", "nan"))


def read_column(table, heading):
    return np.array([parse_number(row[heading]) for row in table])


@pytest.fixture(scope="module", params=CASES)
def directory(request, tmp_path_factory):
    return fracbp.run(COMMON | CASES[request.param], tmp_path_factory.mktemp("choices")).folder


@pytest.fixture
def pages(directory, monkeypatch):
    """The page of all seeds, and each seed's page as if the run had begun with it."""
    monkeypatch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))
    run = parse_run(read_result(directory), directory)
    runs = [run, *(replace(run, seeds={number: seed}) for number, seed in list(run.seeds.items())[1:])]
    return [ShownPage(compose_page(Records(directory, [each]), Archive([])).html) for each in runs]


def check_width(page):
    table = page.find_table("width", "steps to converge")
    widths, chosen = read_column(table, "width"), int(re.search(r"Seed \d+ chose (\d+) unit", page.text)[1])
    rule = re.search(
        rf"smallest width whose (.+?), {NUMBER}, is at (most|least) its threshold, {NUMBER}", page.text
    )
    if rule is None:
        title, score = re.search(
            rf"chose \d+ units?, which has the lowest (.+?), {NUMBER}", page.text
        ).groups()
        scores = read_column(table, title)
        assert (widths[np.nanargmin(scores)], np.nanmin(scores)) == (chosen, parse_number(score))
        return
    sign = 1 if rule[3] == "most" else -1
    errors, thresholds = (sign * read_column(table, heading) for heading in (rule[1], "threshold"))
    index = np.flatnonzero(errors <= thresholds)[0]
    assert widths[index] == chosen
    assert [sign * errors[index], sign * thresholds[index]] == [parse_number(rule[2]), parse_number(rule[4])]
    best = np.nanmin(errors)
    if sign < 0:
        assert "is the highest log evidence" in page.text and "lowest error" not in page.text
        addition = parse_number(re.search(rf"\) minus {NUMBER}", page.text)[1])
    else:
        pattern = rf"plus {NUMBER} × the standard error .*? between {NUMBER}% and {NUMBER}%"
        factor, low, high = map(parse_number, re.search(pattern, page.text).groups())
        noise = factor * np.nan_to_num(read_column(table, "paired standard error"))
        addition = np.clip(noise, low / 100 * best, high / 100 * best)
    assert thresholds == pytest.approx(best + addition, rel=2e-3)


def check_near_best_widths(page):
    """The two stated widths meet the stated criterion, and no width beyond them does, up to rounding."""
    table = page.find_table("width", "steps to converge")
    pattern = rf"within {NUMBER} standard errors \(limited to between {NUMBER}% and {NUMBER}%\) of the best"
    factor, low, high, *span = map(float, re.search(pattern + r".*? are (\d+) and (\d+)", page.text).groups())
    widths, measured = read_column(table, "width"), read_column(table, "validation RMSE")
    errors = read_column(table, "smoothed RMSE") if "smoothed RMSE" in table[0] else measured
    best, noise = errors.min(), factor * read_column(table, "paired standard error")
    thresholds = best + np.clip(noise, low / 100 * best, high / 100 * best)
    ratios = np.minimum(errors / thresholds, measured / measured[errors.argmin()])
    assert (ratios[np.isin(widths, span)] < 1.002).all()
    assert (ratios[(widths < span[0]) | (widths > span[1])] > 0.998).all()


def check_learning_rate(page):
    used = parse_number(re.search(rf"used learning rate {NUMBER}", page.text)[1])
    width = re.search(r"candidates? at (\d+) units?, (?!and each)", page.text)[1]
    table = [row for row in page.find_table("learning rate", "outcome") if row["width"] == width]
    if "of the stable candidates" in page.text:
        table = [row for row in table if row["stable"] == "yes"]
    [heading] = [name for name in table[0] if name.startswith("validation")]
    scores = read_column(table, heading)
    best = table[np.nanargmin(scores)]
    assert (parse_number(best["learning rate"]), best["outcome"]) == (used, "used")
    assert re.search(
        rf"(this one had the lowest {heading},|stable candidates,| of) {best[heading]}\.", page.text
    )


def check_pooled_width(page):
    table = page.find_table("seeds that reached this width")
    widths, means = (read_column(table, heading) for heading in list(table[0])[:2])
    pattern = rf"at widths (\d+)(?: to (\d+))?, the mean .*? is at most {NUMBER}\. .*? plus {NUMBER}% of it"
    low, high, threshold, percent = re.search(pattern, page.text).groups()
    assert parse_number(threshold) == pytest.approx(means.min() * (1 + parse_number(percent) / 100), rel=1e-3)
    excluded, best = widths[means > parse_number(threshold)], widths[means.argmin()]
    enough = [
        width for width in widths if not any(min(width, best) <= w <= max(width, best) for w in excluded)
    ]
    assert (enough[0], enough[-1]) == (int(low), int(high or low))
    assert ("or more are enough" in page.text) == (enough[-1] == widths[-1] > enough[0])
    return int(low)


def test_the_stated_choices_follow_from_the_numbers_on_the_page(directory, pages):
    result = read_result(directory)
    for page in pages:
        if result["search"]:
            check_width(page)
        if result["lr"]:
            check_learning_rate(page)
    if result["settings"]["search.max_hidden"] == CASES["regression"]["search.max_hidden"]:
        check_near_best_widths(next(page for page in pages if "and the largest width" in page.text))
    study = fracbp.load(directory)
    if result["search"] and len(pages) > 1:
        width = check_pooled_width(pages[0])
        assert study.pooled_widths["width"].tolist() == [width]
        leading_lines = format_run_summary(result, Path("out")).splitlines()[2], repr(study).splitlines()[1]
        assert all(re.search(rf"\b{width} .*enough", line) for line in leading_lines)
    else:
        assert study.pooled_widths.empty and "enough" not in pages[0].text


def test_a_shifted_test_set_is_flagged_and_changes_no_status(tmp_path):
    inputs = np.random.default_rng(0).normal(size=(60, 2))
    targets, shifted = inputs.sum(1), inputs[40:] + 3
    data = (inputs[:40], targets[:40]), (shifted, targets[40:])
    datasets = tuple(
        TensorDataset(*(torch.tensor(each, dtype=torch.float32) for each in pair)) for pair in data
    )
    settings = {"dataset": datasets, "model.hidden": 8, "optimizer": "adam", "optimizer.lr": 0.05}
    study = fracbp.run(COMMON | settings, tmp_path)
    [job] = study.jobs.itertuples()
    assert job.status == "ok" and job.test_r2 < -1
    expected = f"far worse than the mean baseline on the test set: test R² −{-job.test_r2:.3f}"
    assert expected in format_run_summary(read_result(tmp_path), tmp_path)
    assert expected in study.report().read_text("utf-8").partition("</header>")[0]


def test_only_a_network_that_trained_is_flagged_for_its_test_score():
    run = create_run([0.9, -12, -0.1, -30], choice=[0.9] * 4, statuses={3: "collapsed"})
    assert re.match(
        r"1 of 4 final networks is far worse .* test R² −12.000,", describe_poor_test_scores([run])
    )
    assert describe_poor_test_scores([create_run([0.9, -0.1])]) == ""
