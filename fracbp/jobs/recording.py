"""Builds a finished job's `result.json`, `trials.csv` and `details.npz`, and writes its run directory."""

__lazy_modules__ = ["fracbp.monitoring.tensorboard"]

import math
import platform
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from fracbp import __version__
from fracbp.config.data import DataSpec, Split
from fracbp.config.job import JobSpec
from fracbp.config.optimizer import (
    ORDINARY,
    BuiltInOptimizerSpec,
    CustomOptimizerSpec,
    GradientOptimizerSpec,
    OptimizerSpec,
)
from fracbp.config.task import TaskSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.data.baselines import compute_baseline_scores
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.data.task_data import count_task_rows, has_data_function, load_task_data
from fracbp.engine.task_evaluation import compute_loss_surface, has_trajectory
from fracbp.file_io import serialize_tensors
from fracbp.jobs.architecture import build_architecture_record
from fracbp.jobs.importance import compute_importance
from fracbp.jobs.model_selection import Replicate
from fracbp.jobs.step_cost import measure_step_cost
from fracbp.kernels.tracing import get_untraceable_reason, trace_rule
from fracbp.monitoring.tensorboard import write_tensorboard
from fracbp.prediction import predict
from fracbp.rules.factory import get_rule, get_tuning_ranges
from fracbp.search.width import EVIDENCE_MARGIN
from fracbp.storage.formats import FORMAT
from fracbp.storage.manifest import FileManifest
from fracbp.storage.metrics import MetricSet, create_task_record
from fracbp.storage.models import get_model_filename
from fracbp.storage.result import (
    REOPENED_FILE,
    RESULT_FILE,
    SPLIT_NAMES,
    DataRecord,
    HoldoutRecord,
    JobResult,
    SearchRecord,
    SeedRecord,
    aggregate_metrics,
    compare_with_baselines,
    compute_std,
    get_effective_metrics,
    nest_metrics,
    read_result,
    write_result,
)
from fracbp.storage.tables import Arrays, read_details, read_trials, write_details, write_trials

_OPTIMIZER_COLUMNS = ("alpha", "lr", "direction", "blend", "terminal")  # in every job, even if empty
_VARIANT_COLUMNS = ("lag", "final_alpha", "order", "memory")  # only in jobs that use them
_OTHER_COLUMNS = (
    *("job", "label", "side", "role", "dataset", "optimizer", "model", "hidden", "seed", "fold", "status"),
    *("steps_to_converge", "best_epoch", "candidate", "fidelity", "is_stable"),
)
MAX_PREDICTION_ROWS = 10_000  # `details.npz` keeps an evenly spaced sample of a larger test set
MAX_TARGETS = 4


def write_run(directory: Path, spec: JobSpec, replicates: Sequence[Replicate], device: str) -> None:
    """Write the run directory, appending `replicates` to those of an existing result.

    `result.json` is written last, marks the job as finished, and determines which seeds count. Anything that
    a killed attempt added to the other files is dropped.
    """
    earlier, rows, arrays, importance = [], [], {}, None
    if (directory / RESULT_FILE).exists():
        stored = read_result(directory)
        earlier, arrays, importance = stored["replicates"], read_details(directory), stored.get("importance")
        seeds = {str(record["seed"]) for record in earlier}
        rows = [row for row in read_trials(directory) if row["seed"] in seeds]
        device = " and ".join(dict.fromkeys(filter(None, [*stored["device"].split(" and "), device])))
    result = build_result(spec, replicates, device, earlier)
    result["importance"] = importance if earlier else compute_importance(replicates[0])
    details = _build_details(replicates, arrays, len(earlier))
    if spec.side and not earlier:
        details |= measure_step_cost(replicates, torch.device(device.split()[0]))

    manifest = FileManifest(directory)
    write_trials(manifest, rows + build_trial_rows(replicates))
    for replicate in replicates:
        if (model := replicate.outcome.model) is not None and replicate.outcome.status == "ok":
            name = get_model_filename(replicate.seed, result["replicates"][0]["seed"])
            manifest.write(name, serialize_tensors({"format": FORMAT, **model}))
    write_tensorboard(manifest, result, details)
    write_details(manifest, details)
    write_result(manifest, result)
    manifest.delete(REOPENED_FILE)


def build_result(
    spec: JobSpec, replicates: Sequence[Replicate], device: str, earlier: Sequence[SeedRecord] = ()
) -> JobResult:
    """Return the contents of `result.json`. `earlier` holds the records of the preceding seeds."""
    records = [*earlier, *(_build_seed_record(spec, replicate) for replicate in replicates)]
    statuses = [record["status"] for record in records]
    errors = [record["validation_error"] for record in records if record["validation_error"] is not None]
    data = _describe_task(spec.task, records[0]["seed"]) if spec.task else _describe_data(spec.dataset)
    data["holdout"] = _describe_holdout(spec, records[0]["seed"], data["rows"])
    means, stds = aggregate_metrics(records, data)
    result: JobResult = {
        "format": FORMAT,
        "status": "partial" if "ok" in statuses and set(statuses) != {"ok"} else statuses[0],
        "hidden": records[0]["hidden"],
        "lr": records[0]["lr"],
        "metrics": means,
        "spread": stds,
        "simple_models": compare_with_baselines(
            [get_effective_metrics(record, data) for record in records],
            [record.get("simple_models", {}) for record in records],
        ),
        "validation_error": fmean(errors) if len(errors) == len(records) else None,
        "search": records[0]["search"],
        "replicates": records,
        "data": data,
        "settings": spec.get_settings(),
        "versions": {
            "fracbp": __version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
        "device": device,
    }
    if isinstance(spec.optimizer, GradientOptimizerSpec) and (ranges := get_tuning_ranges(spec.optimizer)):
        result["search_space"] = {name: [bounds.low, bounds.high] for name, bounds in ranges.items()}
    return _replace_nonfinite(result)


def get_sweep_objective(result: JobResult) -> float | None:
    """Return the job's validation error for a sweeper: infinite if a trial failed, None if unvalidated."""
    if not any(record["validated"] for record in result["replicates"]):
        return None
    return math.inf if result["validation_error"] is None else result["validation_error"]


def build_trial_rows(replicates: Sequence[Replicate]) -> list[dict[str, Any]]:
    """Return a row for each trial. `candidate` numbers a seed's candidates; `fidelity` is their length."""
    rows = []
    for replicate in replicates:
        for candidate in replicate.discarded:
            for trial, outcome in zip(candidate.trials, candidate.folds, strict=True):
                model = {"role": "architecture", "bins": trial.model.bins, "depth": trial.model.depth}
                rows.append(_build_trial_row(trial, outcome, list(candidate.tuned)) | model)
        for number, candidate in enumerate(replicate.tried, 1):
            columns = {"candidate": number, "fidelity": candidate.fidelity}
            is_stable = replicate.is_stable_candidate(candidate)
            for trial, outcome in zip(candidate.trials, candidate.folds, strict=True):
                row = _build_trial_row(trial, outcome, list(candidate.tuned))
                rows.append(row | columns | {"is_stable": is_stable})
        rows.append(_build_trial_row(replicate.trial, replicate.outcome, list(replicate.tuned)))
    return _replace_nonfinite(rows)


def _build_trial_row(trial: Trial, outcome: TrialResult, tuned: list[str]) -> dict[str, Any]:
    role = trial.role
    row = {
        "role": role,
        "dataset": trial.data.name,
        "optimizer": trial.optimizer.name,
        **{name: getattr(trial.optimizer, name, None) for name in _OPTIMIZER_COLUMNS},
        "hidden": trial.model.hidden,
        "seed": trial.split.seed,
        "fold": trial.split.fold if trial.split.validation else None,
        "status": outcome.status,
    }
    if trial.model.name not in ("mlp", "task"):
        row["model"] = trial.model.label
    if isinstance(trial.optimizer, CustomOptimizerSpec):
        row |= _get_custom_columns(trial.optimizer)
    elif isinstance(trial.optimizer, BuiltInOptimizerSpec):
        non_default = [name for name in _VARIANT_COLUMNS if getattr(trial.optimizer, name) != ORDINARY[name]]
        row |= {name: getattr(trial.optimizer, name) for name in (*non_default, *tuned)}
    names = [name for name in outcome.metrics if role == "final" or not _is_split_metric(name, "test")]
    return row | {name: outcome.metrics[name] for name in names}


def _get_custom_columns(optimizer: CustomOptimizerSpec) -> dict[str, Any]:
    """Return a column for each option, named like `optimizer.seed` if the plain name is reserved."""
    columns = {}
    for name, value in optimizer.get_settings().items():
        is_reserved = name in _OTHER_COLUMNS or _is_split_metric(name, *SPLIT_NAMES)
        if name != "name":
            columns[f"optimizer.{name}" if is_reserved else name] = value
    return columns


def _is_split_metric(metric: str, *split_names: str) -> bool:
    return metric.partition("_")[0] in split_names


def _describe_task(spec: TaskSpec, seed: int) -> DataRecord:
    row_count = 0 if spec.definition.data is None else sum(count_task_rows(spec, Split(seed)).values())
    return {
        "task": create_task_record(spec.definition),
        "rows": row_count,
        "inputs": 0,
        "outputs": 0,
        "notes": [],
        "checks": [],
        "deviation": None,
        "majority": None,
    }


def _describe_data(spec: DataSpec) -> DataRecord:
    dataset = load_dataset(spec)
    data: DataRecord = {
        "rows": len(dataset.inputs),
        "inputs": dataset.inputs.shape[1],
        "outputs": dataset.outputs,
        "notes": list(dataset.notes),
        "checks": dataset.checks,
        "deviation": None,
        "majority": None,
    }
    if dataset.classes is None:
        return data | {"deviation": math.sqrt(dataset.targets.var(0, dtype=np.float64).mean())}
    _, counts = np.unique(dataset.targets, return_counts=True)
    return data | {"majority": float(counts.max() / counts.sum())}


def _describe_holdout(spec: JobSpec, seed: int, row_count: int) -> HoldoutRecord | None:
    pool_size: int | None
    if spec.task is None:
        dataset = load_dataset(spec.dataset)
        test_count = len(get_split_indices(spec.dataset, Split(seed)).test)
        pool_size = test_count if dataset.test_rows or dataset.times is not None else row_count
    else:
        task = spec.task.definition
        test_count = count_task_rows(spec.task, Split(seed)).get("test", 0) if row_count else 0
        if has_data_function(task):
            pool_size = None
        else:
            pool_size = test_count if len(load_task_data(task, seed)) > 1 else row_count
    return {"rows": test_count, "pool": pool_size} if test_count else None


def _build_seed_record(spec: JobSpec, replicate: Replicate) -> SeedRecord:
    trial, outcome = replicate.trial, replicate.outcome
    validated = replicate.candidates[trial.model.hidden].folds if spec.chooses_on_validation else [outcome]
    errors = [fold.metrics["validation_error"] for fold in validated if "validation_error" in fold.metrics]
    failed = any(fold.status != "ok" for fold in (*validated, outcome))
    record: SeedRecord = {
        "seed": replicate.seed,
        "status": outcome.status,
        "hidden": list(trial.model.hidden) if isinstance(trial.model.hidden, tuple) else trial.model.hidden,
        "lr": getattr(trial.optimizer, "lr", None),
        "tuned": replicate.tuned,
        "equal_widths": list(replicate.search.curve.equivalent_range) if replicate.search else None,
        "metrics": nest_metrics(outcome.metrics),
        "simple_models": {} if trial.task else compute_baseline_scores(trial.data, replicate.seed),
        "positive_control": nest_metrics(outcome.positive_control),
        "blocks": outcome.blocks,
        "validated": bool(errors),
        "validation_error": None if failed or not errors else fmean(errors),
        "trainings": len(replicate.trained),
        "failed_probes": sum(tuning_outcome.status != "ok" for _, tuning_outcome in replicate.trained[:-1]),
        "search": _build_search_record(spec, replicate),
        "notes": outcome.notes,
        "candidates": [candidate.error for candidate in replicate.fully_trained],
        "step_cost": _count_step_cost(trial.optimizer),
        "twin": replicate.twin.to_record() if replicate.twin else None,
    }
    if screened := replicate.screened:
        record["screening"] = {"fidelity": screened[0].fidelity, "errors": [each.error for each in screened]}
    if replicate.architectures:
        record["architecture"] = build_architecture_record(replicate)
    if trial.task is not None:
        record["untrained"] = nest_metrics(outcome.untrained)
    return _replace_nonfinite(record)


def _count_step_cost(optimizer: OptimizerSpec) -> dict[str, int] | None:
    """Return a traceable rule's machine-independent cost: operations and buffers per weight beyond SGD."""
    rule = get_rule(optimizer)
    if rule is None or get_untraceable_reason(rule):
        return None
    program = trace_rule(rule).program
    return {"operations": len(program.per_weight), "buffers": program.states}


def _build_search_record(spec: JobSpec, replicate: Replicate) -> SearchRecord | None:
    if replicate.search is None:
        return None
    search_result, curve, widths = replicate.search.result, replicate.search.curve, []
    for width, score in search_result.evaluated.items():
        candidate = replicate.candidates[width]
        means = {name: fmean(values) for name, values in _group_metrics(candidate.folds).items()}
        std = compute_std(candidate.errors)
        error = None if std is None else std / math.sqrt(len(candidate.folds))
        lr = getattr(candidate.optimizer, "lr", None)
        scores = {"score": score, "standard_error": error}
        scores["paired_standard_error"] = curve.compute_standard_error(width)
        scores["threshold"] = curve.compute_threshold(width)
        if curve.is_smoothed:
            scores["smoothed_error"] = curve.errors[width]
        widths.append({"hidden": width, "lr": lr, **scores, **means})
    by_evidence = spec.optimizer.ranks_by_evidence
    if by_evidence:  # under a flat prior over the widths tried
        errors = torch.tensor(list(search_result.evaluated.values()), dtype=torch.float64)
        for record, probability in zip(widths, errors.neg().softmax(0).tolist(), strict=True):
            record["probability"] = probability
    objective = MetricSet.from_spec(spec.task).objective
    best = (
        "the highest evidence" if by_evidence else f"the {objective.superlative} validation {objective.title}"
    )
    tolerance = (
        f"{EVIDENCE_MARGIN:g} in log evidence" if by_evidence else f"{spec.search.tolerance:g} standard error"
    )
    near_best = f"the smallest within {tolerance} of the best, {curve.best}"
    if curve.is_smoothed:
        best, near_best = f"{best}, once smoothed", f"{near_best}, on the smoothed curve"
    return {
        "name": spec.search.name,
        "rounds": [{"a": r.a, "c": r.c, "d": r.d, "b": r.b, "signs": r.signs} for r in search_result.rounds],
        "widths": widths,
        "best": curve.best,
        "choice": best if replicate.trial.model.hidden == curve.best else near_best,
        "reason": search_result.reason,
    }


def _group_metrics(outcomes: Iterable[TrialResult]) -> dict[str, list[float]]:
    """Return each metric's finite values, or one NaN if it has none."""
    by_name: dict[str, list[float]] = {}
    for outcome in outcomes:
        for name, value in outcome.metrics.items():
            by_name.setdefault(name, []).extend([value] if math.isfinite(value) else [])
    return {name: values or [math.nan] for name, values in by_name.items()}


def _replace_nonfinite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by None at any depth."""
    if isinstance(value, dict):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _build_details(replicates: Sequence[Replicate], earlier: Arrays, earlier_seeds: int) -> Arrays:
    """Return the arrays of `details.npz`: `earlier_seeds` seeds from `earlier`, then `replicates`."""
    outcomes = [_restore_outcome(earlier, index) for index in range(earlier_seeds)]
    outcomes += [replicate.outcome for replicate in replicates]
    predictions = earlier if earlier_seeds else _predict_test_set(replicates[0])
    seconds = np.array([outcome.seconds for outcome in outcomes])
    return predictions | _stack_curves(outcomes) | {"seconds": seconds}


def _restore_outcome(arrays: Arrays, index: int) -> TrialResult:
    """Return the part of a seed's outcome that `arrays` holds."""
    outcome = TrialResult("ok", None, {}, seconds=math.nan)
    if index < len(arrays.get("seconds", ())):
        outcome.steps = arrays["steps"].tolist()
        outcome.curves = dict(zip(arrays["tags"].tolist(), arrays["curves"][:, index].tolist(), strict=True))
        outcome.seconds = float(arrays["seconds"][index])
    return outcome


def _stack_curves(outcomes: Sequence[TrialResult]) -> Arrays:
    """Stack the learning curves as `curves` [tags, seeds, steps], with NaN where nothing was measured."""
    tags = list(dict.fromkeys(tag for outcome in outcomes for tag in outcome.curves))
    steps = np.array(sorted({step for outcome in outcomes for step in outcome.steps}), dtype=np.int64)
    curves = np.full((len(tags), len(outcomes), len(steps)), np.nan, dtype=np.float32)
    with np.errstate(over="ignore"):
        for seed, outcome in enumerate(outcomes):
            columns = np.searchsorted(steps, outcome.steps)
            for tag, values in outcome.curves.items():
                curves[tags.index(tag), seed, columns] = values
    return {"tags": np.array(tags, dtype=str), "steps": steps, "curves": curves}


def _predict_test_set(replicate: Replicate) -> Arrays:
    trial, model = replicate.trial, replicate.outcome.model
    if trial.task is not None:
        return compute_loss_surface(trial, replicate.outcome.curves) if has_trajectory(trial) else {}
    if model is None or not model.get("is_restorable", True):
        return {}
    dataset, rows = load_dataset(trial.data), get_split_indices(trial.data, trial.split)
    if not len(rows.test):
        return {}
    test = _subsample_rows(rows.test)
    # Only the most probable class is kept, so the training dtype suffices, in half the time.
    keeps_labels = dataset.classes is not None and model["kind"] == "network"
    dtype = getattr(torch, trial.train.dtype) if keeps_labels else torch.float64
    mean, std = predict(model, dataset.inputs[test], trial.model, dtype)
    if dataset.classes is not None:
        return {
            "classes": np.array([str(name) for name in dataset.classes]),
            "actual": dataset.targets[test].astype(np.int32),
            "predicted": mean.argmax(1).astype(np.int32),
        }
    arrays = {
        "targets": np.array(dataset.target_names[:MAX_TARGETS], dtype=str),
        "actual": dataset.targets[test, :MAX_TARGETS],
        "predicted": mean[:, :MAX_TARGETS],
    }
    if std is not None:
        arrays["std"] = std[:, :MAX_TARGETS]
    if trial.data.name == "surface":
        arrays |= {"inputs": dataset.inputs[test], "samples": dataset.inputs[_subsample_rows(rows.train)]}
    return arrays


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: -(-len(rows) // MAX_PREDICTION_ROWS)]
