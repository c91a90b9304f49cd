"""Seeded random sweeps: each page must agree with the files in its output directories."""

import csv
import json
import random
import re
from collections import Counter

import pytest

import fracbp
from fracbp.cli.output import format_sweep_table
from fracbp.report import labels
from fracbp.report.html import write_report
from fracbp.report.plots.style import RenderedPlot
from fracbp.report.reading import read_records
from fracbp.storage.job_list import read_sweep
from tests.report.simulated import Page, read_table

CHOICES = {
    "optimizer": ["sgd", "noncausal", "caputo_adam"],
    "optimizer.lr": ["auto", 0.02, 0.06, 1e6],
    "model.hidden": [None, 2, 5, [4, 3]],
    "optimizer.weight_decay": [0.0, 0.01, "auto"],
    "train.epochs": [15, 25],
}


def run_random_sweep(seed, directory):
    rng = random.Random(seed)
    swept = rng.sample(list(CHOICES), 2)
    grid = {key: rng.sample(CHOICES[key], 2) for key in swept}
    settings = {key: rng.choice(values[:3]) for key, values in CHOICES.items() if key not in swept}
    settings |= {"dataset": rng.choice(["boston", "wine"]), "seed": rng.randrange(99), "device": "cpu"}
    settings |= {"repeats": rng.choice([1, 3]), "search.repeats": 1, "search.max_hidden": 5}
    fracbp.sweep(grid, settings | {"search.budget": 6, "report": False}, directory)


def read_trials(job):
    with (job / "trials.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_final_trials(job):
    return [row for row in read_trials(job) if row["role"] == "final"]


def read_runs_in_job_order(directory, jobs):
    """Return the rows of `runs.csv`, which is sorted by rank, in the order of `jobs`."""
    run_labels = labels.create_run_labels(read_records(directory).runs)
    by_label = {row["configuration"]: row for row in read_table(directory, "runs")}
    by_job = {run.directories[0]: by_label[label] for run, label in run_labels.items()}
    return [by_job[job] for job in jobs]


def parse_range(text):
    return [float(bound.replace(",", "")) for bound in text.split(" to ")]


def is_range_of(text, values):
    bounds = parse_range(text)
    return [bounds[0], bounds[-1]] == pytest.approx([min(values), max(values)], rel=6e-3)


@pytest.fixture(scope="module", params=range(8))
def sweep(request, tmp_path_factory):
    """Return the sweep's directory, report and job directories. Plots are not tested, so they are stubbed."""
    directory = tmp_path_factory.mktemp("sweep")
    run_random_sweep(request.param, directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fracbp.report.html.render_plot", lambda draw, formats: RenderedPlot([]))
        jobs = sorted(path.parent for path in directory.glob("*/result.json"))
        reports = [write_report(output) for output in [*jobs, directory]]
    assert not any(report.problems for report in reports)
    return directory, reports[-1], jobs


def test_the_counts_and_the_failed_configurations(sweep):
    directory, report, jobs = sweep
    text, rows = Page(directory).text, read_runs_in_job_order(directory, jobs)
    all_trials = [row for job in jobs for row in read_trials(job)]
    seeds = len({row["seed"] for row in all_trials})
    final_count = sum(row["role"] == "final" for row in all_trials)
    tuning = rf"{len(all_trials) - final_count:,} tuning trials[^·]* · " * (len(all_trials) > final_count)
    assert re.search(f"{len(jobs)} jobs · {seeds} seeds? · {tuning}{final_count} final networks", text)
    assert len({row["configuration"] for row in rows}) == len(jobs)
    assert not any("#" in row["configuration"] for row in rows) and "searched units" not in text
    failed = [sum(row["status"] != "ok" for row in read_final_trials(job)) for job in jobs]
    assert [int(row["failed"]) for row in rows] == failed
    notice = [line for line in report.remarks if "in these configurations: " in line]
    named = (
        notice[0].partition("in these configurations: ")[2].removesuffix(".").split("; ") if notice else []
    )
    assert [re.sub(r" \(\d of \d seeds\)$", "", name) for name in named] == [
        row["configuration"] for row, count in zip(rows, failed, strict=True) if count
    ]


def test_the_best_configuration_and_its_score(sweep):
    directory, _, jobs = sweep
    results = [json.loads((job / "result.json").read_text()) for job in jobs]
    validated = all(seed["validated"] for result in results for seed in result["replicates"])

    def rank_seed(seed):
        error = seed["validation_error"]
        return seed["status"] != "ok", float("inf") if error is None else error

    by_seed = list(zip(*(result["replicates"] for result in results), strict=True))
    selected = [
        min(range(len(jobs)), key=lambda job, seeds=seeds: rank_seed(seeds[job])) for seeds in by_seed
    ]
    votes = max(Counter(selected).values())
    tied = [job for job in selected if selected.count(job) == votes]
    best = min(tied, key=lambda job: sum(rank_seed(seed)[1] for seed in results[job]["replicates"]))
    text = Page(directory).text
    if all(seed["status"] != "ok" for seeds in by_seed for seed in seeds):
        assert "every run failed" in text and "the best of" not in text
        return
    if not validated:
        assert "the best of" not in text and "seeds that select it" not in text
        return
    row = read_runs_in_job_order(directory, jobs)[best]
    assert row == read_table(directory, "runs")[0] and int(row["seeds that select it"]) == votes
    if "We compared" in text:  # a comparison has no best configuration
        return
    assert f"the best of {len(jobs)} configurations is {row['configuration']}: " in text
    assert len(selected) == 1 or f"validation data in {votes} of {len(selected)} seeds" in text
    test = results[best]["metrics"]["test"]
    score = f"accuracy of {100 * test['accuracy']:.2f}%" if "accuracy" in test else f"R² of {test['r2']:.3f}"
    assert f"test {score.replace('-', '−')}" in text


def test_the_widths_and_learning_rates_of_a_sweep(sweep):
    directory, _, jobs = sweep
    varied, entries = read_sweep(directory)
    head, *lines = format_sweep_table(directory, entries, varied).splitlines()
    for job, row, line in zip(jobs, read_runs_in_job_order(directory, jobs), lines, strict=False):
        lrs, widths = ([final[name] for final in read_final_trials(job)] for name in ("lr", "hidden"))
        printed = line[: head.index(" rate ") + len(" rate")].rpartition("  ")[2]
        for stated in filter(None, [row.get("learning rate"), printed]):
            assert is_range_of(stated, list(map(float, lrs)))
        if row.get("width") and widths[0].isdigit():
            assert is_range_of(row["width"], list(map(int, widths)))


def test_the_width_and_learning_rate_of_each_job(sweep):
    for job in sweep[2]:
        text, first = Page(job).text, read_final_trials(job)[0]
        settings = json.loads((job / "result.json").read_text())["settings"]
        if settings["model.hidden"] is None:
            assert f"Seed {first['seed']} chose {first['hidden']} unit" in text
            assert [r["width"] for r in read_table(job, "widths") if r["outcome"] == "chosen"] in (
                [first["hidden"]],
                [],
            )
        if settings["optimizer.lr"] != "auto":
            assert f"The learning rate was fixed at {float(first['lr']):.10g}." in text
            continue
        assert is_range_of(re.search(r"used learning rate ([\d,]+(\.\d+)?)", text)[1], [float(first["lr"])])
        [used] = [row for row in read_table(job, "tuning") if "used" in row["outcome"]]
        assert (used["width"], float(used["learning rate"])) == (first["hidden"], float(first["lr"]))
        same = [name for name in ("seed", "hidden", "lr", "weight_decay") if name in first]
        [probe, _] = [row for row in read_trials(job) if all(row[name] == first[name] for name in same)]
        [score] = [cell for heading, cell in used.items() if heading.startswith("validation")]
        assert score == probe["validation_error"] * (probe["status"] == "ok")
