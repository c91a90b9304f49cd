"""The text that the command prints before and after training."""

__lazy_modules__ = ["fracbp.data.loading", "fracbp.jobs.sweep"]

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fracbp.config.job import JobSpec
from fracbp.data.loading import fit_spec_to_seed, load_dataset
from fracbp.jobs.sweep import USER_METHOD
from fracbp.report import labels
from fracbp.report.architecture import explain_architecture
from fracbp.report.blocks import ResultTable
from fracbp.report.diagnostics import describe_poor_test_scores
from fracbp.report.exports import format_rows
from fracbp.report.formatting import format_range, format_significant
from fracbp.report.glossary import define_terms, get_diagnostic_label
from fracbp.report.reading import parse_run
from fracbp.report.records import Run, remove_control_characters
from fracbp.report.tuning import explain_objective
from fracbp.report.widths import explain_pooled_width, explain_seed_width
from fracbp.storage.directory import JobEntry
from fracbp.storage.metrics import ACCURACY, R2, RMSE, MetricDefinition
from fracbp.storage.result import (
    BASELINE_NAMES,
    SPLIT_NAMES,
    BaselineComparison,
    BaselineKey,
    ImportanceRecord,
    JobResult,
    Metrics,
    read_result,
)

MAX_FEATURE_COUNT = 8
MAX_ROW_COUNT = 40


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)).rstrip() for row in rows)


def format_number(value: float | None, spread: float | None = None) -> str:
    if value is None:
        return "-"
    return format_significant(value) + ("" if spread is None else f" ± {format_significant(spread, 2)}")


def format_metric(metric: MetricDefinition, means: Metrics, spreads: Metrics | None = None) -> str:
    """Format the value of `metric` in `means`. A data set's accuracy is shown in percent."""
    value, spread = means.get(metric.name), (spreads or {}).get(metric.name)
    return format_number(value and metric.scale * value, spread and metric.scale * spread)


def format_run_summary(result: JobResult, directory: Path) -> str:
    run = parse_run(result, directory)
    order = "" if run.alpha in (None, 1) else f", order {run.alpha:.3g}"
    lines = [
        f"{run.settings['dataset.name']}, {run.settings['optimizer.name']}{order}, on {result['device']}"
    ]
    baselines = result.get("simple_models", {})
    table = _format_metric_table(result["metrics"], result["spread"], baselines, run)
    choices = _describe_choices(run)
    lines += ["", *choices, "", table]
    lines += [f"Mean ± standard deviation over {len(run.seeds)} seeds."] * (len(run.seeds) > 1) + [""]
    if importance := result.get("importance"):
        lines.append(_format_feature_ranking(importance))
    if unbeaten := baselines.get("no_better_than"):
        lines.append(f"On the test set, the network is no better than {run.baseline_names[unbeaten]}.")
    if failures := labels.format_failure_counts([run]):
        reference = "its untrained model" if run.is_task else run.baseline_names["constant"]
        lines.append(f"{failures}. Above, a failed network scores no worse than {reference}.")
    lines += [f"Seed {number}: {note}" for number, seed in run.seeds.items() for note in seed.notes]
    lines += [*define_terms("\n".join(lines), define_terms("\n".join(choices))), *_list_warnings([run])]
    return "\n".join([*lines, f"Output directory: {directory}"])


def _list_warnings(runs: Sequence[Run]) -> list[str]:
    checks = dict.fromkeys(check for run in runs for check in run.checks)
    return list(filter(None, [describe_poor_test_scores(runs), *checks]))


def _describe_choices(run: Run) -> list[str]:
    """Describe the width, from all seeds' searches if there are several, and the final networks' values."""
    lines = explain_architecture(run)
    lines += [*define_terms(" ".join(lines)), ""] * bool(lines)
    if pooled := explain_pooled_width(run):
        lines += [*pooled.sentences, "", *_format_width_table(pooled.table, run), ""]
    elif search := run.first_seed.search:
        decision = explain_seed_width(run, search)
        lines += [*_format_width_table(decision.table, run), "", *decision.sentences]
    values = [f"{name} {value}" for name, value in _format_selections(run).items() if value]
    if values:
        subject = "Final network" if len(run.seeds) == 1 else "Final networks"
        own = " Each seed is tested with its own hyperparameters." * (pooled is not None)
        lines.append(f"{subject}: {', '.join(values)}.{own}")
    return lines


def _format_width_table(table: ResultTable, run: Run) -> list[str]:
    """Return `table` and its legend."""
    text = format_table([list(table.columns), *format_rows(table)])
    return [text, explain_objective(run), *define_terms(text)]


def _format_feature_ranking(importance: ImportanceRecord) -> str:
    errors = {name: metrics["error"] for name, metrics in importance["without"].items()}
    ranked = [remove_control_characters(name) for name in sorted(errors, key=lambda name: -errors[name])]
    more = ", and others" * (len(ranked) > MAX_FEATURE_COUNT)
    return f"Features, by importance: {', '.join(ranked[:MAX_FEATURE_COUNT])}{more}"


def _format_metric_table(means: Metrics, spreads: Metrics, baselines: BaselineComparison, run: Run) -> str:
    parts = [part for part in SPLIT_NAMES if part in means]
    names = dict.fromkeys(name for part in parts for name in means[part])
    metrics = list(filter(None, map(run.metric_set.find_definition, names)))
    rows = [[part, *(format_metric(each, means[part], spreads[part]) for each in metrics)] for part in parts]
    for model in filter(baselines.get, BASELINE_NAMES):
        cells = (format_metric(each, baselines[model]) for each in metrics)
        rows.append([f"test, {_get_baseline_label(run, model)}", *cells])
    others = [
        [get_diagnostic_label(n), format_number(v, spreads[n])]
        for n, v in means.items()
        if n not in (*SPLIT_NAMES, "steps_to_converge") and not n.startswith("relevance/")
    ]
    return "\n\n".join(
        filter(
            None, [format_table([["", *(each.axis_title for each in metrics)], *rows]), format_table(others)]
        )
    )


def format_sweep_table(root: Path, jobs: Sequence[JobEntry], varied: Sequence[str]) -> str:
    results = [read_result(job.directory) for job in jobs]
    runs = [parse_run(result, job.directory) for job, result in zip(jobs, results, strict=True)]
    shares_columns = len({run.objective.title for run in runs}) > 1
    rows = [_build_job_row(*each, varied, shares_columns) for each in zip(jobs, results, runs, strict=True)]
    counts = ", ".join(f"{n} {status}" for status, n in Counter(row["status"] for row in rows).items())
    lines = [f"{len(rows)} jobs finished{': ' * bool(rows)}{counts}."]
    if len(rows) > MAX_ROW_COUNT:
        indices, description = _select_best_jobs(results, runs[0].objective)
        rows = [rows[index] for index in indices]
        lines.append(f"Above are the {len(rows)} {description}; trials.csv has them all.")
    if any(" to " in (row.get(name) or "") for row in rows for name in ("learning rate", "width")):
        lines.append("Each seed is tuned separately, and a range shows the lowest and the highest value.")
    all_names = dict.fromkeys(name for row in rows for name in row)
    names = [name for name in all_names if any(row.get(name) is not None for row in rows)]
    cells = [[_format_cell(row.get(name)) for name in names] for row in rows]
    lines += [*_list_warnings(runs), f"Output directory: {root}"]
    legend = " ".join(dict.fromkeys(map(explain_objective, runs)))
    table = format_table([names, *cells])
    legend += " A test score is the mean ± standard deviation over seeds." * ("±" in table)
    return "\n".join([table, legend, *define_terms(table), "", *lines])


def _build_job_row(
    job: JobEntry, result: JobResult, run: Run, varied: Sequence[str], shares_columns: bool
) -> dict[str, Any]:
    """With `shares_columns`, a cell names the metric, so that each metric needs no columns of its own."""
    means, spreads, objective, train = (
        result["metrics"],
        result["spread"],
        run.objective,
        run.training_objective,
    )
    pooled = explain_pooled_width(run)
    row: dict[str, Any] = {
        "job": str(job.number),
        **_format_varied_settings(job, run, varied),
        "role": run.side,
        "status": result["status"],
        "pooled width": pooled and str(pooled.width),
        **_format_selections(run),
        "metric": objective.title if shares_columns else None,
    }
    train_heading = "train" if shares_columns and not run.is_task else f"train {train.title}"
    row[train_heading] = means.get("train", {}).get(train.name)
    row["validation" if shares_columns else f"validation {objective.title}"] = objective.convert_error(
        result["validation_error"]
    )
    for metric in run.metric_set.task_metrics[:1] or (ACCURACY, R2, RMSE):
        if metric.name in means.get("test", {}):
            heading = "test" if shares_columns and run.is_task else f"test {metric.axis_title}"
            row[heading] = format_metric(metric, means["test"], spreads["test"])
    return row | _build_baseline_cells(result.get("simple_models", {}), run)


def _format_varied_settings(job: JobEntry, run: Run, varied: Sequence[str]) -> dict[str, str | None]:
    """Return the job's varied overrides and its label. In a comparison, `method` is the display name."""
    values = job.get_override_values([key for key in varied if key != "side"])
    if run.side and (run.label or values.get("method") == USER_METHOD):
        return {**values, "method": labels.get_method_name_with_order(run), "label": None}
    return {**values, "label": run.label}


def _get_baseline_label(run: Run, model: BaselineKey) -> str:
    """Return the name of the simple baseline `model` without its article."""
    return run.baseline_names[model].partition(" ")[2]


def _build_baseline_cells(baselines: BaselineComparison, run: Run) -> dict[str, Any]:
    if not baselines:
        return {}
    metric = ACCURACY if ACCURACY.name in baselines["constant"] else R2
    scores = {
        f"{_get_baseline_label(run, model)} {metric.axis_title}": format_metric(metric, baselines[model])
        for model in BASELINE_NAMES
    }
    unbeaten = baselines["no_better_than"]
    return scores | {"no better than": unbeaten and _get_baseline_label(run, unbeaten)}


def _format_selections(run: Run) -> dict[str, str | None]:
    """Format the selected width and hyperparameters. Each seed selects its own, so `4 to 9` is possible."""
    seeds = run.seeds.values()
    lrs = [seed.lr for seed in seeds if not math.isnan(seed.lr)]
    tuned = {
        name: format_range(run.get_tuned_values(seed)[name] for seed in seeds) for name in run.tuned_fields
    }
    tuned.pop("lr", None)
    width = format_range(seed.hidden for seed in seeds) if run.has_width else None
    return {"width": width, "learning rate": format_range(lrs) if lrs else None, **tuned}


def _select_best_jobs(results: Sequence[JobResult], objective: MetricDefinition) -> tuple[Sequence[int], str]:
    """Return the indices of at most `MAX_ROW_COUNT` jobs, ranked on validation, and their description."""
    datasets = {
        str([value for key, value in result["settings"].items() if key.startswith(("dataset.", "task."))])
        for result in results
    }
    errors: dict[int, Any] = {
        index: result["validation_error"] for index, result in enumerate(results) if result["status"] == "ok"
    }
    if len(datasets) > 1 or not errors or None in errors.values():
        return range(MAX_ROW_COUNT), "that come first"
    description = f"successful jobs with the {objective.superlative} validation {objective.title}"
    return sorted(errors, key=errors.__getitem__)[:MAX_ROW_COUNT], description


def _format_cell(value: float | str | None) -> str:
    return value if isinstance(value, str) else format_number(value)


def print_dataset_notes(jobs: Sequence[JobSpec]) -> None:
    """Print how each of the user's data sets was interpreted, before training starts."""
    first_seeds = {job.dataset: job.seed for job in reversed(jobs) if job.task is None}
    for dataset, seed in reversed(first_seeds.items()):
        if notes := load_dataset(fit_spec_to_seed(dataset, seed)).notes:
            print(*notes, "", sep="\n", flush=True)
