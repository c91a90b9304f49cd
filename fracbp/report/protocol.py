"""The methods paragraph of a comparison, derived from the stored settings and results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fracbp.report import labels
from fracbp.report.comparison import Verdict
from fracbp.report.formatting import (
    format_count,
    format_level,
    format_list,
    format_number,
    format_range,
    format_value,
)
from fracbp.report.overall import MAX_MARGINS, MIN_TASK_COUNT
from fracbp.report.records import Run, SeedResult
from fracbp.report.statistics import describe_selection_basis

_TRAINING_TEMPLATES = {
    "train.max_steps": "at most {} steps",
    "train.batch_size": "batches of {}",
    "train.schedule": "a {} learning rate schedule",
    "train.warmup": "a linear warm-up over {} steps",
    "train.max_grad_norm": "gradient norms clipped at {}",
    "train.patience": "early stopping with a patience of {} epochs",
}


def describe_protocol(tasks: Mapping[str, Sequence[Run]], verdicts: Sequence[Verdict]) -> str:
    """Describe the comparison of `tasks`, whose values are the compared runs. `verdicts` are theirs."""
    runs = [run for task_runs in tasks.values() for run in task_runs]
    methods: dict[str, list[Run]] = {}
    for task_runs in tasks.values():
        for name, group in labels.group_by_method(task_runs).items():
            methods.setdefault(name, []).extend(group)
    contenders = labels.split_by_side(runs)[0]
    contender_names = [name for name, group in methods.items() if group[0] in contenders]
    baseline_names = [name for name in methods if name not in contender_names]
    seed_counts = format_range(verdict.seeds for verdict in verdicts)
    task_list = format_list(list(tasks))
    if len(tasks) > 1:
        task_list = f"{format_count(len(tasks), labels.get_dataset_noun(runs))} ({task_list})"
    platforms = dict.fromkeys(platform for run in runs for platform in run.platforms)
    sentences = [
        f"We compared {format_list(contender_names)} with {format_list(baseline_names)} on {task_list}, "
        f"with {seed_counts} seed{'s' * (seed_counts != '1')}{' each' * (len(tasks) > 1)}.",
        "In each seed, all methods had the same data, initialisation and batch order.",
        *_describe_models(runs),
        _describe_training(runs),
        *_describe_tuning(methods),
        *_describe_statistics(list(tasks.values()), verdicts),
        *(f"Device and software: {platform}." for platform in platforms),
    ]
    return " ".join(filter(None, sentences))


def _format_values(values: Iterable[Any]) -> str:
    """Format the distinct `values`: numbers as a range, and others as alternatives."""
    distinct = list(dict.fromkeys(values))
    numbers = [value for value in distinct if type(value) in (int, float)]
    others = [format_value(value) for value in distinct if value not in numbers]
    return " or ".join(([format_range(numbers)] if numbers else []) + others)


def format_model_values(runs: Sequence[Run], name: str) -> str:
    """Format the seeds' values of the setting `model.NAME`, after their architecture searches."""
    return _format_values(
        dict(seed.architecture or {}).get(name, run.settings[f"model.{name}"])
        for run in runs
        for seed in run.seeds.values()
    )


def _describe_models(runs: Sequence[Run]) -> list[str]:
    """Name the models of data sets. A task's model is part of the task."""
    sentences = []
    for name, group in labels.group_runs((r for r in runs if not r.is_task), labels.get_model_name).items():
        widths = format_range(seed.hidden for run in group for seed in run.seeds.values())
        details = [labels.format_width(group[0], widths)]
        if labels.is_dense(group[0]):
            details += (
                f"{key} {format_model_values(group, key)}"
                for key in ("depth", "activation")
                if all(run.settings.get(f"model.{key}") for run in group)
            )
        sentences.append(f"The model was a {name} ({', '.join(filter(None, details))}).".replace(" ()", ""))
    return sentences


def _describe_training(runs: Sequence[Run]) -> str:
    parts = []
    if epochs := {count for run in runs if (count := run.settings.get("train.epochs"))}:
        is_shared = len(epochs) == 1
        parts.append(format_count(min(epochs), "epoch") if is_shared else f"{format_range(epochs)} epochs")
    for key, template in _TRAINING_TEMPLATES.items():
        if values := [value for run in runs if (value := run.settings.get(key))]:
            if key == "train.warmup":  # a fraction of all steps, or a step count
                values = [f"{100 * v:g}% of the" if v < 1 else f"{v:g}" for v in values]
            if key == "train.batch_size":
                values = ["the whole training set" if value == "full" else value for value in values]
            parts.append(
                template.format(_format_values(values)) + " in some runs" * (len(values) < len(runs))
            )
    return f"Training used {format_list(parts)}." if parts else ""


def _describe_tuning(methods: Mapping[str, Sequence[Run]]) -> list[str]:
    tuned = [run for group in methods.values() for run in group if run.tuned_fields]
    spaces = format_list([f"{name} ({_describe_search_space(group)})" for name, group in methods.items()])
    if not tuned:
        return [f"No hyperparameter was tuned: {spaces}."]
    budgets = (run.settings.get("search.budget") or len(run.first_seed.candidates) for run in tuned)
    counts = list(filter(None, budgets))
    budget = f", with a budget of {format_range(counts)} configurations per method" if counts else ""
    sentences = [
        f"Hyperparameters were tuned in each seed on validation data{budget}.",
        f"The search spaces were those of {spaces}.",
    ]
    if any(_has_capped_weight_decay(run, seed) for run in tuned for seed in run.seeds.values()):
        sentences.append(
            "Where a network without bins was selected, its weight decay was tuned again, up to the value at "
            "which it was selected."
        )
    if screened := [run for run in tuned if run.first_seed.candidate_fidelity < 1]:
        percentages = format_range(round(100 * run.first_seed.candidate_fidelity) for run in screened)
        scope = "Most" if len(screened) == len(tuned) else "In some runs, most"
        sentences.append(
            f"{scope} configurations were trained for {percentages}% of the steps, with the schedule scaled "
            "to match, and the remaining ones, at or near the best of those, were trained in full."
        )
    if any("lr" in run.tuned_fields for run in tuned):
        sentences.append("The tuner found the range of each learning rate, on a logarithmic scale.")
    return sentences


def _has_capped_weight_decay(run: Run, seed: SeedResult) -> bool:
    has_other_bins = seed.architecture and seed.architecture["bins"] != run.settings["model.bins"]
    return bool(has_other_bins) and "weight_decay" in run.tuned_fields


def _describe_search_space(runs: Sequence[Run]) -> str:
    parts = []
    if fixed := [lr for run in runs if type(lr := run.settings.get("optimizer.lr")) in (int, float)]:
        parts.append(f"learning rate fixed at {_format_values(fixed)}")
    for run in runs:
        for name in run.tuned_fields:
            bounds = run.search_space.get(name)
            interval = f" in [{format_number(bounds[0])}, {format_number(bounds[1])}]" if bounds else ""
            parts.append(labels.get_field_label(run, name) + interval)
    return ", ".join(dict.fromkeys(parts)) or "none"


def _describe_statistics(tasks: Sequence[Sequence[Run]], verdicts: Sequence[Verdict]) -> list[str]:
    basis = " or ".join(dict.fromkeys(filter(None, map(describe_selection_basis, tasks))))
    references = (
        "its untrained model" if runs[0].is_task else "the mean or majority-class baseline" for runs in tasks
    )
    levels = " or ".join(dict.fromkeys(format_level(each.level) for each in verdicts if each.outcome))
    sentences = [
        f"In each seed, the best contender and the best baseline were selected on {basis}, and their "
        "difference in score was recorded."
        if basis
        else "In each seed, the difference in score between the contender and the baseline was recorded.",
        f"A failed training run was kept, and scored no worse than {' or '.join(dict.fromkeys(references))}.",
    ]
    if levels:
        sentences.append(
            f"Verdicts use the {levels} confidence interval of the mean paired difference, for a nominal "
            "probability of a false verdict below 5% in a sequential test that adds seeds."
        )
    if sum(bool(each.outcome) for each in verdicts) >= MIN_TASK_COUNT:
        sentences.append(
            "The overall verdict uses a t interval over the tasks’ differences, each in units of its "
            f"equivalence margin and clipped to ±{MAX_MARGINS:g}."
        )
    return sentences
