"""Synthetic runs with known scores, and readers for a report's files."""

import csv
import math
from html.parser import HTMLParser

from fracbp.report import sections
from fracbp.report.records import Archive, Run, SeedResult

SETTINGS = {
    "dataset.name": "boston",
    "search.name": "none",
    "model.hidden": 10,
    "optimizer.name": "sgd",
    "optimizer.rule": "sgd",
    "optimizer.alpha": 1.0,
    "optimizer.lr": "auto",
    "optimizer.blend": "unit_gain",
}


def create_run(test, choice=None, validated=True, statuses=(), settings=(), **optimizer):
    """Create a run. `test` holds each seed's test R², and `choice` its R² on the selection split."""
    seeds = {}
    for number, (score, selection_score) in enumerate(
        zip(test, test if choice is None else choice, strict=True)
    ):
        metrics = {
            "test_r2": score,
            "test_error": 1 - score,
            "train_r2": selection_score,
            "train_error": 1 - selection_score,
        }
        status = dict(statuses).get(number, "ok")
        if status == "diverged":
            metrics, selection_score = dict.fromkeys(metrics, math.nan), math.nan
        seeds[number] = SeedResult(
            status,
            10,
            0.1,
            metrics,
            1 - selection_score if validated else None,
            positive_control={"test_r2": score - 0.5},
        )
    optimizer_settings = {f"optimizer.{key}": value for key, value in optimizer.items()}
    return Run(SETTINGS | optimizer_settings | dict(settings), seeds, deviation=1.0)


def build_first_section(runs):
    return sections.build_dataset_sections(runs, Archive([]))[0]


def read_table(directory, name):
    with (directory / "report" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def list_figures(directory):
    """Return the names of the figures whose first panel exists."""
    return {path.stem for path in (directory / "report").glob("*.svg") if "_panel_" not in path.stem}


class Page(HTMLParser):
    def __init__(self, directory):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed((directory / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
