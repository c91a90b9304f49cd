"""One run: its result, its selected hyperparameters and its predictions."""

import math
from collections import defaultdict
from functools import partial
from statistics import fmean

import numpy as np

from fracbp.report import labels
from fracbp.report.architecture import explain_architecture
from fracbp.report.blocks import Block, Cell, Highlights, Plot, ResultTable, Section
from fracbp.report.diagnostics import suggest_remedy
from fracbp.report.formatting import (
    format_count,
    format_hidden,
    format_list,
    format_number,
    format_range,
    format_value,
    number_duplicates,
)
from fracbp.report.glossary import get_diagnostic_label
from fracbp.report.plots import training
from fracbp.report.records import Archive, Candidate, Curve, Details, Predictions, Run, Search
from fracbp.report.sections import common
from fracbp.report.statistics import (
    SPLIT_NAMES,
    Estimate,
    Metric,
    compute_sample_std,
    estimate_mean,
    select_metric,
)
from fracbp.report.tuning import build_candidate_table, explain_objective, explain_tuning, filter_by_width
from fracbp.report.widths import PooledWidthDecision, explain_pooled_width, explain_seed_width
from fracbp.storage.metrics import LOSS, MetricDefinition

MAX_CLASSES = 20  # of a confusion matrix
MAX_BARS = 15
_RELEVANCE_PREFIX = "relevance/"


def build_selection_blocks(run: Run, archive: Archive) -> list[Block]:
    """Explain the width, learning rate and other hyperparameters that the first seed selected."""
    texts: list[Block] = []
    plots: list[Block] = []
    tables: list[Block] = []
    if sentences := explain_architecture(run):
        texts.append(" ".join(sentences))
    if search := run.first_seed.search:
        decision = explain_seed_width(run, search)
        texts.append(" ".join(decision.sentences))
        plots.append(_build_width_plot(run, search))
        tables.append(decision.table)
    if candidates := archive[run].candidates:
        texts.append(explain_tuning(run, archive[run]))
        widths = dict.fromkeys([candidates[0].width, format_hidden(run.first_seed.hidden)])
        lines = {
            labels.format_width(run, width) or "candidates": filter_by_width(width, candidates)
            for width in widths
        }
        screened = archive[run].screened
        tables.append(
            build_candidate_table(run, [each for line in lines.values() for each in line], screened)
        )
        lines |= {"short schedule": screened} if screened else {}
        plots.append(_build_tuning_plot(lines, dict.fromkeys(lines, run), ""))
    if "lr" not in run.tuned_fields and not math.isnan(run.first_seed.lr):
        lr = format_value(run.first_seed.lr)
        texts.append(f"The learning rate was fixed at {lr}. optimizer.lr=auto would tune it.")
    return [*texts, *plots, *tables]


def _build_pooled_blocks(pooled: PooledWidthDecision) -> list[Block]:
    draw = partial(
        training.plot_pooled_widths,
        means=pooled.means,
        threshold=pooled.threshold,
        pooled_width=pooled.width,
        label=pooled.title,
    )
    plot = Plot("pooled_width", f"The mean {pooled.title} against width.", draw)
    return [" ".join(pooled.sentences), plot, pooled.table]


def _build_width_plot(run: Run, search: Search) -> Plot:
    assert isinstance(run.first_seed.hidden, int)  # a width search never selects a list
    draw = partial(
        training.plot_width_search,
        search=search,
        chosen=run.first_seed.hidden,
        label="hidden units" if labels.is_dense(run) else "width",
        objective=run.objective,
        equal_widths=run.first_seed.equal_widths,
    )
    subject = "Log evidence" if "probability" in search.widths[search.best] else run.objective.subject
    rounds = " Beneath, the four widths that each iteration of the search compared." * bool(search.rounds)
    return Plot("width", f"{subject} against width.{rounds}", draw)


def build_tuning_plots(named_runs: dict[str, Run], archive: Archive, suffix: str) -> list[Block]:
    """Return one plot with a line for each tuned run at its fully tuned width, or none if no run is tuned."""
    runs = {name: run for name, run in named_runs.items() if run.tuned_fields and archive[run].candidates}
    tried = {name: archive[run].candidates for name, run in runs.items()}
    lines = {name: filter_by_width(candidates[0].width, candidates) for name, candidates in tried.items()}
    return [_build_tuning_plot(lines, runs, suffix)] if runs else []


def _build_tuning_plot(lines: dict[str, list[Candidate]], runs: dict[str, Run], suffix: str) -> Plot:
    used = {name: run.get_tuned_values(run.first_seed) for name, run in runs.items()}
    field_labels = {key: labels.get_field_label(r, key) for r in runs.values() for key in r.tuned_fields}
    objective = next(iter(runs.values())).objective
    caption = (
        f"{objective.subject} against {format_list(list(field_labels.values()))}{suffix}, in the first seed. "
        "A dashed line marks what the final network used."
    )
    draw = partial(training.plot_tuning, tried=lines, used=used, labels=field_labels, objective=objective)
    return Plot("tuning", caption, draw)


def build_prediction_blocks(run: Run, details: Details) -> list[Block]:
    if (predictions := details.predictions) is None:
        return []
    source = f"seed {next(iter(run.seeds))}, on {format_count(len(predictions.actual), 'test sample')}"
    if run.deviation is None:
        return [*_build_confusion_blocks(predictions, source), _build_class_table(predictions)]
    caption = f"Predictions and residuals of {source}."
    if len(predictions.actual) > training.MAX_POINTS:
        caption += " An evenly spaced subset is drawn."
    if predictions.std is not None:
        coverage = np.mean(abs(predictions.predicted - predictions.actual) <= 1.96 * predictions.std)
        caption += f" Error bars are ±1.96 standard deviations, and cover {coverage:.0%} of the test set."
    blocks: list[Block] = [
        Plot("predictions", caption, partial(training.plot_residuals, predictions=predictions)),
        _build_residual_table(predictions),
    ]
    if predictions.inputs is not None:
        draw = partial(training.plot_surfaces, fits={labels.get_method_name(run): predictions})
        blocks.insert(0, Plot("surfaces", "The true and the fitted surface.", draw))
    return blocks


def _build_residual_table(predictions: Predictions) -> ResultTable:
    rows: list[list[Cell]] = []
    differences = predictions.actual - predictions.predicted
    for name, residuals in zip(predictions.names, differences.T, strict=True):
        sizes = abs(residuals)
        rmse = np.sqrt(np.mean(sizes**2))
        values = rmse, sizes.mean(), np.median(sizes), sizes.max(), residuals.mean()
        rows.append([name, *map(float, values)])
    headings = ("RMSE", "MAE", "median absolute", "maximum absolute", "mean residual")
    caption = "The same residuals, in the target’s units."
    return ResultTable("residuals", caption, {"target": "", **dict.fromkeys(headings, ".4g")}, rows)


def compute_confusion_matrix(predictions: Predictions) -> tuple[list[str], np.ndarray]:
    """Return the class names and counts. Above `MAX_CLASSES`, the rarest classes are merged into one."""
    classes, index = predictions.names, np.arange(len(predictions.names))
    if len(classes) > MAX_CLASSES:
        rarity = -np.bincount(predictions.actual, minlength=len(classes))
        kept = np.sort(np.argsort(rarity, kind="stable")[: MAX_CLASSES - 1])
        index = np.full(len(classes), len(kept))
        index[kept] = np.arange(len(kept))
        classes = [*(classes[i] for i in kept), "(all others)"]
    counts = np.zeros((len(classes), len(classes)), dtype=int)
    np.add.at(counts, (index[predictions.actual], index[predictions.predicted]), 1)
    return number_duplicates(classes), counts


def _build_confusion_blocks(predictions: Predictions, source: str) -> list[Block]:
    classes, counts = compute_confusion_matrix(predictions)
    row_labels, headings = training.create_class_labels(classes)
    rows: list[list[Cell]] = [[label, *row] for label, row in zip(row_labels, counts.tolist(), strict=True)]
    columns = {"actual class": "", **dict.fromkeys(headings, "d")}
    caption = f"The confusion matrix of {source}. The shade shows a count’s fraction of its actual class."
    return [
        Plot("confusion", caption, partial(training.plot_confusion_matrix, names=classes, counts=counts)),
        ResultTable("confusion", "The same counts. A column is a predicted class.", columns, rows),
    ]


def _build_class_table(predictions: Predictions) -> ResultTable:
    def count_classes(classes: np.ndarray) -> list[int]:
        return np.bincount(classes, minlength=len(predictions.names)).tolist()

    def to_percent(count: int, total: int) -> float | None:
        return 100 * count / total if total else None

    correct = predictions.actual[predictions.actual == predictions.predicted]
    counts = map(count_classes, (predictions.actual, predictions.predicted, correct))
    rows: list[list[Cell]] = []
    for name, actual, predicted, hits in zip(predictions.names, *counts, strict=True):
        f1 = to_percent(2 * hits, actual + predicted)
        rows.append([name, actual, to_percent(hits, actual), to_percent(hits, predicted), f1])
    columns = {"class": "", "test rows": "d", "recall (%)": ".1f", "precision (%)": ".1f", "F1 (%)": ".1f"}
    return ResultTable("classes", "The metrics of each class.", columns, rows)


def _build_importance_blocks(run: Run) -> list[Block]:
    if (importance := run.importance) is None:
        return _build_relevance_table(run)
    ranked = sorted(importance.ablated_metrics.items(), key=lambda item: -item[1]["error"])
    costs = {name: metrics["error"] - importance.full_metrics["error"] for name, metrics in ranked}
    rows: list[list[Cell]] = [[name, metrics["error"], costs[name]] for name, metrics in ranked]
    title = run.objective.title
    columns = {"feature": "", f"{title} without it": "#.4g", f"increase in {title}": "+#.2g"}
    if "accuracy" in importance.full_metrics:
        columns["accuracy without it (%)"] = ".2f"
        for row, (_, metrics) in zip(rows, ranked, strict=True):
            row.append(100 * metrics["accuracy"])
    split = SPLIT_NAMES.get(importance.split, importance.split)
    text = (
        f"A feature’s importance is the increase in {title} when the model must predict without it, and is "
        f"not retrained. With every feature, the {title} of seed {next(iter(run.seeds))} is "
        f"{format_number(importance.full_metrics['error'])} on {importance.row_count:,} {split} samples. "
        "A model trained without a correlated feature may degrade less. An increase near 0 is noise."
    )
    if len(ranked) < importance.column_count:
        text += (
            f" Of {importance.column_count:,} columns, only the {len(ranked):,} that correlate most with the "
            "predictions were measured."
        )
    top_costs = dict(list(costs.items())[:MAX_BARS])
    draw = partial(training.plot_importance, costs=top_costs, label=f"increase in {title}")
    top = f": the first {MAX_BARS}" * (len(costs) > MAX_BARS)
    return [
        text,
        Plot("importance", f"The increase in {title} without each feature{top}.", draw),
        ResultTable("importance", "The same, in numbers.", columns, rows, folded=len(rows) > MAX_BARS),
    ]


def _build_relevance_table(run: Run) -> list[Block]:
    """Tabulate feature relevance: the fallback for a Bayesian run without a saved model, or of format 1."""
    keys = [key for key in run.first_seed.metrics if key.startswith(_RELEVANCE_PREFIX)]
    means = {key: fmean(s.metrics[key] for s in run.seeds.values() if key in s.metrics) for key in keys}
    rows: list[list[Cell]] = [[key.removeprefix(_RELEVANCE_PREFIX), 100 * means[key]] for key in keys]
    caption = (
        "Each feature’s fraction of the first layer’s weights. It is not the effect of removing the feature, "
        "which this run did not record."
    )
    return [ResultTable("relevance", caption, {"feature": "", "share (%)": ".1f"}, rows)] if rows else []


def build_run_sections(run: Run, archive: Archive) -> list[Section]:
    metric, details = select_metric([run]), archive[run]
    pooled = explain_pooled_width(run) if run.failed_count < len(run.seeds) else None
    finding = _describe_result(run, metric, pooled) + common.describe_baseline_models(run, metric)
    mean = metric.compute_mean(run)
    highlights = {"pooled width (smallest sufficient)": str(pooled.width)} if pooled else {}
    highlights[metric.label] = "undefined" if math.isnan(mean) else metric.format_score(mean)
    highlights |= common.format_selected_values(run)
    footnote = explain_objective(run) if run.tuned_fields or run.first_seed.search else ""
    sections = [
        Section("Result", finding, [Highlights(highlights), *_build_result_blocks(run, metric)]),
        Section("Width, pooled over seeds", blocks=_build_pooled_blocks(pooled) if pooled else []),
        Section("Choices", blocks=build_selection_blocks(run, archive), footnote=footnote),
        Section("Predictions", blocks=build_prediction_blocks(run, details)),
        Section("Features", blocks=_build_importance_blocks(run)),
        Section("Training", blocks=_build_curve_plots(run, metric, details)),
        Section("The data", blocks=list(run.notes)),
    ]
    return [section for section in sections if section.blocks]


def _describe_result(run: Run, metric: Metric, pooled: PooledWidthDecision | None) -> str:
    method = labels.get_method_name_with_order(run).replace(", α", " at α").replace(", tuned", " at a tuned")
    if run.failed_count == len(run.seeds):
        return f"{method} failed: {labels.format_failure_counts([run])}"
    mean = _estimate_mean_score(run, metric)
    spread = "in one seed" if mean.n == 1 else f"over {mean.n} seeds"
    if not math.isnan(mean.low):
        spread += f" (95% CI {metric.format_score(mean.low)} to {metric.format_score(mean.high)})"
    score = metric.format_score(mean.mean)
    network = f" with {_describe_network(run)}" if run.has_width else ""
    if pooled:
        method, network = f"{pooled.summary}; {method}", f" at each seed’s own width ({_format_widths(run)})"
    return f"{method}{network} reaches a {metric.label} of {score} {spread}"


def _estimate_mean_score(run: Run, metric: Metric) -> Estimate:
    """Estimate the mean score, with its interval clipped to the metric's range."""
    mean = estimate_mean(list(metric.get_scores(run).values()))
    if math.isnan(mean.low):
        return mean
    return Estimate(mean.mean, max(mean.low, metric.bounds[0]), min(mean.high, metric.bounds[1]), mean.n)


def _format_widths(run: Run) -> str:
    return format_range(seed.hidden for seed in run.seeds.values())


def _describe_network(run: Run) -> str:
    """Return text like `10 hidden units` or `LeNet of width 4 to 8`."""
    width = labels.format_width(run, _format_widths(run))
    if labels.is_dense(run):
        return width.replace(" unit", " hidden unit")
    return width if run.is_task else f"{labels.get_model_name(run)} of {width}"


def _collect_metrics(run: Run, metric: Metric) -> dict[str, list[float]]:
    """Return each metric's finite values over the seeds, by heading."""
    columns = defaultdict(list)
    for seed in run.seeds.values():
        for key, value in seed.metrics.items():
            split, _, name = key.partition("_")
            if "/" in key or not math.isfinite(value):
                continue
            if split not in SPLIT_NAMES:
                columns[get_diagnostic_label(key)].append(value)
            elif definition := run.metric_set.find_definition(name):
                columns[f"{SPLIT_NAMES[split]} {definition.axis_title}"].append(definition.scale * value)
        for model, name in run.baseline_names.items():
            if math.isfinite(score := seed.baseline_metrics.get(model, {}).get(metric.name, math.nan)):
                columns[f"{metric.axis_label} of {name}"].append(metric.scale * score)
    return columns


def _build_result_blocks(run: Run, metric: Metric) -> list[Block]:
    seeds, metrics = run.seeds.values(), _collect_metrics(run, metric)
    rows: list[list[Cell]] = [[name, values[0]] for name, values in metrics.items()]
    columns, caption = {"metric": "", "value": ".4g"}, "The final network’s metrics."
    if len(seeds) > 1:
        rows = [
            [name, fmean(v), compute_sample_std(v), min(v), max(v), len(v)] for name, v in metrics.items()
        ]
        columns = {"metric": "", "mean": ".4g", "sd": ".2g", "lowest": ".4g", "highest": ".4g", "seeds": "d"}
        caption = "The final networks’ metrics."
    blocks: list[Block] = [f"For the failed networks, {suggest_remedy(run)}."] * bool(run.failed_count)
    blocks += [f"Seed {n}: {note}" for n, seed in run.seeds.items() for note in seed.notes]
    blocks += [ResultTable("result", caption, columns, rows)] if rows else []
    if len(seeds) > 1 or not rows:
        blocks.append(_build_seed_table(run, metric))
    return blocks


def _build_seed_table(run: Run, metric: Metric) -> ResultTable:
    fields = dict.fromkeys(["lr", *run.tuned_fields])
    columns = {"seed": "d", metric.axis_label: metric.format_spec, "status": ""}
    columns |= {"width": "d"} if run.has_width else {}
    columns |= {labels.get_field_label(run, name): ".3g" for name in fields} | {"trials": "d"}
    rows: list[list[Cell]] = []
    for number, seed in run.seeds.items():
        used = run.get_tuned_values(seed) | {"lr": seed.lr}
        width = seed.hidden if isinstance(seed.hidden, int) else format_value(seed.hidden)
        score = metric.get_score(seed)
        rows.append(
            [
                number,
                score,
                seed.status,
                *[width] * run.has_width,
                *map(used.get, fields),
                seed.training_count,
            ]
        )
    if not math.isnan((mean := _estimate_mean_score(run, metric)).low):
        summary = {"mean": mean.mean, "95% CI, lower": mean.low, "95% CI, upper": mean.high}
        rows += [[name, value, *[""] * (len(columns) - 2)] for name, value in summary.items()]
    varied = "initialisation" if run.is_task else "split, initialisation"
    return ResultTable("seeds", f"Each seed has its own {varied} and tuning.", columns, rows)


def _build_curve_plots(run: Run, metric: Metric, details: Details) -> list[Block]:
    measured = {tag: curves for tag, curves in details.curves.items() if any(len(s) for s, _ in curves)}

    def get_by_split(definition: MetricDefinition) -> dict[str, list[Curve]]:
        tags = {label: f"{split}/{definition.name}" for split, label in SPLIT_NAMES.items()}
        return {
            k: common.scale_curves(measured[tag], definition) for k, tag in tags.items() if tag in measured
        }

    metrics = {each.axis_title: each for each in (LOSS, metric, *run.metric_set.task_metrics)}
    content = {title: get_by_split(definition) for title, definition in metrics.items()}
    if labels.is_fractional(run) and "step/mean_multiplier" in measured:
        content["mean step multiplier"] = {"multiplier": measured["step/mean_multiplier"]}
    content = {label: panel for label, panel in content.items() if panel}
    caption = "Learning curves" + ": the median over seeds, and the interquartile range" * (
        len(run.seeds) > 1
    )
    if "mean step multiplier" in content:
        caption += ". The step multiplier is the factor by which the fractional derivative scales a gradient"
    draw = partial(training.plot_curves, content=content, metrics=metrics)
    return [Plot("learning_curves", f"{caption}.", draw)] if content else []
