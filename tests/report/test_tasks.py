"""Everything that reads results serves a task by its own metric."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import fracbp as api
from fracbp import Metric
from fracbp.cli.output import format_run_summary, format_sweep_table
from fracbp.cli.predict import read_model
from fracbp.errors import UserError
from fracbp.monitoring.event_file import build_hparams_columns
from fracbp.prediction import predict
from fracbp.report import comparison, labels
from fracbp.report.plots.style import Drawing, set_log_scale
from fracbp.report.plots.trajectories import plot_trajectories
from fracbp.report.reading import read_records
from fracbp.report.records import Archive
from fracbp.report.sections.common import build_trajectory_sections
from fracbp.storage.job_list import read_sweep
from fracbp.storage.result import find_events_file, read_result
from tests.report.simulated import Page, create_run, list_figures, read_table
from tests.tasks.user_tasks import BOWL, MASKED_TOKENS, MULTI_LABEL, compute_accuracy, create_classifier

SETTINGS = {"train.epochs": 8, "device": "cpu", "report": False}
SEED_COUNT = 4
# The names that built-in metrics and data sets have, with the opposite direction and no margin.
NAMESAKE = replace(BOWL, name="wine", metric=Metric("r2", lambda model, _: 1e-8 * BOWL.loss(model, None)))
TASKS = [MASKED_TOKENS, MULTI_LABEL, NAMESAKE]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    methods = [
        {name: {"optimizer": "sgd", "optimizer.lr": lr}} for name, lr in (("fast", 0.2), ("slow", 0.1))
    ]
    settings = SETTINGS | {"task": TASKS, "repeats": SEED_COUNT, "twin": False, "save_model": "all"}
    return api.compare(methods[0], settings, methods[1], tmp_path_factory.mktemp("compared"))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    settings = {"task": MULTI_LABEL, "optimizer": "sgd", "search": "exhaustive", "search.budget": 3}
    widths = {"search.low": 3, "search.high": 4, "repeats": 2}
    return api.run(SETTINGS | settings | widths, tmp_path_factory.mktemp("searched"))


def find_job(study, task, label):
    [job] = study.jobs.query("task == @task and label == @label")["job"]
    return Path(job)


def edit_result(directory, edit):
    result = json.loads((directory / "result.json").read_text())
    edit(result)
    (directory / "result.json").write_text(json.dumps(result))


def read_scalars(directory):
    scalars = {}
    for event in LegacyEventFileLoader(str(directory / find_events_file(directory))).Load():
        for value in event.summary.value:
            scalars.setdefault(value.tag, {})[event.step] = value.simple_value
    return scalars


def read_report_text(study):
    """Return the text of the page and of its figures."""
    study.report()
    figures = "".join(path.read_text() for path in (study.folder / "report").glob("*.svg"))
    page = Page(study.folder).text.rpartition("}")[2]  # without the style sheet
    return page + unescape(" ".join(re.findall(r"<text[^>]*>([^<]*)", figures)))


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_verdict_matches_scipy_with_a_failed_seed(compared, tmp_path, task):
    shutil.copytree(compared.folder, tmp_path, dirs_exist_ok=True)
    metric = task.metrics[0]
    fast, slow = (tmp_path / find_job(compared, task.name, label) for label in ("fast", "slow"))

    def fail_seed(result):
        seed = result["replicates"][1]
        seed |= {"status": "diverged", "validation_error": None}
        seed["metrics"] = {part: dict.fromkeys(seed["metrics"][part]) for part in seed["untrained"]}

    edit_result(fast, fail_seed)

    def read_scores(directory, part):
        seeds = read_result(directory)["replicates"]
        return [s["metrics" if s["status"] == "ok" else "untrained"][part][metric.name] for s in seeds]

    assert {seed["status"] for seed in read_result(slow)["replicates"]} == {"ok"}
    pair = read_scores(fast, "test"), read_scores(slow, "test")
    first, second = pair if metric.maximize else reversed(pair)
    verdict = api.load(tmp_path).verdicts[task.name]
    assert verdict.gain == pytest.approx(np.mean(first) - np.mean(second), rel=1e-9, abs=0)
    low, high = stats.ttest_rel(first, second).confidence_interval(verdict.level)
    assert verdict.interval[0] <= low + 1e-9 * abs(low) and high - 1e-9 * abs(high) <= verdict.interval[1]
    assert verdict.standard_error == pytest.approx(stats.sem(np.subtract(first, second)), rel=1e-9, abs=0)
    assert (verdict.level, verdict.failures) == (0.975, (1, 0))
    expected_margin = metric.margin or 0.01 * np.mean(read_scores(slow, "validation"))
    assert verdict.margin == pytest.approx(expected_margin, rel=1e-9, abs=0)
    assert (verdict.score, verdict.seeds) == (f"test {metric.name}", SEED_COUNT)
    assert ("signed so that positive is better" in verdict.message) != metric.maximize


def test_margin_overrides_the_metric(compared):
    study = api.load(compared.folder)
    assert study.verdicts["masked_tokens"].outcome == "better"
    study.margin = 100
    verdict = study.verdicts["masked_tokens"]
    assert verdict.margin == 100 and not verdict.is_sensitive and "below the margin of 100" in verdict.message
    assert "needs more tasks" in study.verdict.message


def test_comparison_uses_only_the_names_of_the_tasks_and_metrics(compared):
    varied, jobs = read_sweep(compared.folder)
    table = format_sweep_table(Path("out"), jobs, varied)
    text = read_report_text(compared) + table + repr(compared).partition("\n")[2]
    assert not re.findall(
        r"R²|[Ee]rror|\(%\)|points|units\b(?! of )|sha256|Wine|None\b(?! is)|null|rows\b", text
    )
    assert re.search(r"wine, r2 ↓\s*\d\.\d+e−\d\d ±\d", text)
    assert re.search(r"perplexity( +\d\.\d+){3} ± ", table)
    accuracy = compared.jobs.query("task == 'multi_label'")["test_accuracy"]
    methods = read_table(compared.folder, "2_methods")
    assert sorted(float(row["test accuracy"]) for row in methods) == pytest.approx(sorted(accuracy))
    assert [name for name in list_figures(compared.folder) if "trajectories" in name] == ["3_trajectories"]


def test_width_search_shows_a_maximized_metric_in_its_own_sign(searched):
    result = read_result(searched.folder)
    expected = {width["hidden"]: width["validation_accuracy"] for width in result["search"]["widths"]}
    summary = format_run_summary(result, Path("out"))
    text = read_report_text(searched) + summary
    assert not re.findall(r"(?<!standard )[Ee]rror|\(%\)|units", text)
    figures = [(searched.folder / f"report/{name}.svg").read_text() for name in ("width", "tuning")]
    assert not re.findall(r"[−-]0\.\d", summary) and "−" not in "".join(figures)
    assert "the highest mean" in summary and f"{expected[3]:.4g}" in text
    rows = read_table(searched.folder, "widths")
    assert {int(row["width"]): float(row["validation accuracy"]) for row in rows} == pytest.approx(expected)

    scalars = read_scalars(searched.folder)
    assert scalars["width/validation_accuracy"] == pytest.approx(expected)
    assert not [tag for tag in scalars if "error" in tag]
    assert {"curves/validation_accuracy", "curves/test_accuracy", "final/test_brier"} <= scalars.keys()
    trials = searched.trials.query("role == 'probe' and status == 'ok' and seed == 0")
    best = trials.groupby("candidate")["validation_accuracy"].mean().max()
    assert max(scalars["search/best_accuracy"].values()) == pytest.approx(best)
    assert not {"task._digest_", "model.depth"} & build_hparams_columns(result).keys()


def test_names_stay_text(searched, tmp_path):
    shutil.copytree(searched.folder, tmp_path, dirs_exist_ok=True)
    task, metric = "=<b>$x_1$", "top_1 %"
    text = (tmp_path / "result.json").read_text()
    (tmp_path / "result.json").write_text(text.replace("multi_label", task).replace("accuracy", metric))
    assert f"On {task}, " in read_report_text(api.load(tmp_path))
    assert "b" not in dict(Page(tmp_path).tags)
    assert r"test top\_1 \%" in (tmp_path / "report/result.tex").read_text()
    assert f"validation {metric}" in (tmp_path / "report/tuning.svg").read_text()


def test_tasks_of_one_name_get_separate_verdicts(compared, tmp_path):
    def change_digest(result):
        result["settings"]["task._digest_"] = "sha256-0"

    for label in ("fast", "slow"):
        for version in ("old", "new"):
            shutil.copytree(compared.folder / find_job(compared, "wine", label), tmp_path / version / label)
        edit_result(tmp_path / "new" / label, change_digest)
    verdicts = api.load(tmp_path).verdicts
    assert {name: verdict.seeds for name, verdict in verdicts.items()} == {"wine #1": 4, "wine #2": 4}


def test_diverging_trajectory_does_not_widen_the_plot(tmp_path):
    settings = SETTINGS | {"task": BOWL, "optimizer": "sgd", "train.epochs": 30}
    study = api.sweep({"optimizer.lr": [0.1, 3]}, settings, tmp_path)
    [section] = build_trajectory_sections(read_records(tmp_path).runs, Archive([]))
    assert section.blocks[0].draw.func is plot_trajectories
    section.blocks[0].draw(drawing := Drawing())
    axes = drawing.panels[0].axes[0]
    paths = {line.get_label(): line.get_xydata() for line in axes.lines}
    assert paths["learning rate 0.1"][-1] == pytest.approx(
        study.get_state_dict("learning rate 0.1")["position"].numpy()
    )
    assert abs(paths["learning rate 3 (diverged)"][-1]).max() > 3
    assert np.ptp(axes.get_xlim()) < 2 * np.ptp(paths["learning rate 0.1"][:, 0])
    with pytest.raises(UserError, match="seed 0 diverged, so it has no saved model"):
        study.get_state_dict("learning rate 3")


def test_ticks_keep_tiny_values():
    axes = Drawing().add_panel()
    axes.plot([-3e-16, 3e-16], [1e-20, 1])
    set_log_scale(axes, "y", [1e-20, 1])
    assert axes.yaxis.get_major_formatter()(1e-20) == "1e−20"
    assert [axes.xaxis.get_major_formatter()(x) for x in (-1e-32, 2e-16)] == ["0", "2e−16"]


@pytest.mark.parametrize(
    ("key", "stored_earlier", "default", "value"),
    [
        ("train.max_grad_norm", {}, None, 1.5),
        ("train.param_groups", {}, None, '{"*.bias": {"weight_decay": 0}}'),
        ("train.label_smoothing", {"train.label_smoothing": 0}, 0.0, 0.1),
    ],
)
def test_methods_must_share_training_settings(key, stored_earlier, default, value):
    old = create_run([0.5, 0.6], settings=stored_earlier)
    new, changed = (create_run([0.6, 0.8], settings={key: each}, name="adam") for each in (default, value))
    assert comparison.find_config_mismatches([old, new]) == ""
    assert comparison.find_config_mismatches([old, changed]).startswith(key)
    assert labels.create_run_labels([old, changed])[changed] == f"Adam, {key}={value}"


def test_state_dict_reproduces_each_seeds_score(compared):
    seeds = read_result(compared.folder / find_job(compared, "multi_label", "slow"))["replicates"]
    for record in seeds:
        model = create_classifier().eval()
        model.load_state_dict(compared.get_state_dict("slow", "multi_label", record["seed"]))
        with torch.random.fork_rng():
            torch.manual_seed(record["seed"] + 2**31)
            *_, test_set = MULTI_LABEL.data(record["seed"])
        assert compute_accuracy(model, [test_set.tensors]) == record["metrics"]["test"]["accuracy"]


def test_state_dict_errors_name_the_choices_or_the_remedy(compared, searched):
    messages = {
        (): "task is needed: give task= one of 'masked_tokens', 'multi_label', 'wine'",
        (None, "wine"): "label is needed: give label= one of 'fast', 'slow'",
        ("other", "wine"): "label 'other' is unknown: give label= one of 'fast', 'slow'",
        ("fast", "wine", 9): "seed=9 is unknown: use one of 0, 1, 2, 3",
    }
    for arguments, message in messages.items():
        with pytest.raises(UserError, match=re.escape(message)):
            compared.get_state_dict(*arguments)
    with pytest.raises(UserError, match="seed 1 was not saved: train again with save_model=all"):
        searched.get_state_dict(seed=1)
    with pytest.raises(UserError, match="save_model=some is unknown: use true, false or all"):
        api.run({"save_model": "some"})


def test_added_seeds_are_saved_and_match_a_study_in_memory(tmp_path):
    settings = SETTINGS | {
        "task": BOWL,
        "optimizer": "sgd",
        "optimizer.lr": 0.1,
        "save_model": "all",
        "seed": 5,
    }
    api.run(settings, tmp_path)
    first_model = (tmp_path / "model.pt").read_bytes()
    grown, in_memory = api.run(settings | {"repeats": 3}, tmp_path), api.run(settings | {"repeats": 3})
    assert (tmp_path / "model.pt").read_bytes() == first_model
    assert {path.name for path in tmp_path.glob("*.pt")} == {"model.pt", "model-seed-6.pt", "model-seed-7.pt"}
    for seed in (None, 6, 7):
        torch.testing.assert_close(grown.get_state_dict(seed=seed), in_memory.get_state_dict(seed=seed))


def test_mlp_state_dict_fits_a_sequential(fracbp):
    overrides = "model.hidden=3 model.depth=2 model.activation=tanh optimizer=sgd optimizer.lr=0.1"
    directory = fracbp(*overrides.split(), "train.epochs=50", "repeats=2", "save_model=all", "report=false")
    network = nn.Sequential(nn.Linear(13, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
    network.load_state_dict(api.load(directory).get_state_dict(seed=1))
    saved = torch.load(directory / "model-seed-1.pt", weights_only=True)
    scaled = torch.linspace(-0.5, 0.5, 26).reshape(2, 13)
    expected = predict(saved, (scaled * saved["input_scale"] + saved["input_mean"]).numpy()).mean
    actual = network(scaled).detach() * saved["target_scale"] + saved["target_mean"]
    assert actual.numpy() == pytest.approx(expected, rel=1e-4)


def test_prediction_points_to_get_state_dict(searched):
    with pytest.raises(UserError, match=r"task 'multi_label'.*get_state_dict"):
        read_model(searched.folder)
    with pytest.raises(UserError, match=r"task 'multi_label'.*get_state_dict"):
        predict(torch.load(searched.folder / "model.pt", weights_only=True), np.zeros((1, 4)))


@pytest.mark.lazy_imports
def test_study_of_a_task_needs_no_torch(compared):
    code = "import sys, fracbp.study as s; s.Study.open(sys.argv[1]).verdicts; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, compared.folder], text=True) == "False\n"
