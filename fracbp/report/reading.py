"""Reads the output directory of a run or a sweep. Unreadable jobs are listed, and raise no error."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fracbp.config.fingerprint import compute_digest
from fracbp.config.job import SIDES
from fracbp.config.model import Width
from fracbp.config.revisions import REVISION_KEY, have_common_revision
from fracbp.errors import UserError, require
from fracbp.report.records import (
    Control,
    Holdout,
    Importance,
    Metrics,
    Records,
    Run,
    Search,
    SeedResult,
    remove_control_characters,
)
from fracbp.search.width import Round
from fracbp.storage import result as schema
from fracbp.storage.formats import (
    DATA_LOCATION_KEYS,
    INCIDENTAL_KEYS,
    Settings,
    create_corruption_error,
    get_identifying_settings,
)
from fracbp.storage.identity import Identity, read_identities
from fracbp.storage.job_list import is_superseded
from fracbp.storage.metrics import MetricSet
from fracbp.storage.result import (
    BASELINE_NAMES,
    ERROR_FILE,
    RESULT_FILE,
    JobResult,
    Scores,
    flatten_metrics,
    get_effective_metrics,
    read_result,
)

_SETTING_PREFIXES = ("task.", "dataset.", "model.", "optimizer.", "train.", "search.")

_MAX_MAGNITUDE = 1e150  # the square of a larger value could overflow


def read_records(directory: Path) -> Records:
    require(directory.is_dir(), f"{directory} is not a directory: pass that of a run or a sweep")
    records = Records(directory)
    runs: dict[str, Run] = {}
    versions: dict[object, list[dict[str, Identity]]] = defaultdict(list)
    data_locations: dict[object, Settings] = {}
    for job in _find_job_directories(records):
        records.directories.append(job)
        if not os.path.lexists(job / RESULT_FILE):
            records.unfinished.append(_describe_unfinished_job(job))
            continue
        try:
            result, run = _read_run(job)
            _separate_versions(run, read_identities(job), versions)
        except UserError as error:
            records.problems.append(str(error))
            continue
        records.results[job] = result
        if digest := run.settings.get("dataset.digest"):  # identical data uses its first location
            location = {key: run.settings[key] for key in DATA_LOCATION_KEYS if key in run.settings}
            run.settings |= data_locations.setdefault((run.settings["dataset.name"], digest), location)
        identity = json.dumps([get_identifying_settings(run.settings), run.label, run.side], sort_keys=True)
        existing = runs.setdefault(identity, run)
        if existing is not run:
            existing.seeds |= run.seeds
            existing.directories += run.directories
            existing.platforms += run.platforms
    records.runs = list(runs.values())
    if have_common_revision(run.settings for run in records.runs):  # the key is then irrelevant
        for run in records.runs:
            del run.settings[REVISION_KEY]
    if not runs and records.problems:
        raise UserError(records.problems[0] + "; no other run is readable" * (len(records.problems) > 1))
    remedy = "run its command again to finish it" if records.unfinished else "pass a run or sweep directory"
    require(runs, f"{directory} contains no finished run: {remedy}")
    return records


def _separate_versions(
    run: Run, identities: dict[str, Identity], versions: dict[object, list[dict[str, Identity]]]
) -> None:
    """Give `run` a new digest if its code has another job's digest, but behaved differently.

    `versions` accumulates, for each digest, each version's identities by their conditions.
    """
    for group, identity in identities.items():
        key = f"{group}._digest_"
        candidates = versions[key, run.settings.get(key)]
        matches = (
            index
            for index, version in enumerate(candidates)
            if not identity.contradicts(version.get(identity.conditions, identity))
        )
        index = next(matches, len(candidates))
        if index == len(candidates):
            candidates.append({})
        candidates[index].setdefault(identity.conditions, identity)
        if index:
            run.settings[key] = compute_digest([run.settings.get(key), index + 1])


def _find_job_directories(records: Records) -> Iterator[Path]:
    """Yield the job directories that `sweep.json` lists, or else those that contain a job's files."""
    for name, subdirectories, files in os.walk(records.root):
        path = Path(name)
        subdirectories.sort(key=lambda child: (len(child) - len(child.lstrip("0123456789")), child))
        if RESULT_FILE in files or ".hydra" in subdirectories:
            subdirectories.clear()
            yield path
        elif "sweep.json" in files:
            try:
                entries = json.loads((path / "sweep.json").read_bytes())["jobs"]
                jobs = {path / job["folder"]: is_superseded(job) for job in entries}
            except (OSError, ValueError, KeyError, TypeError):
                records.problems.append(
                    f"{path / 'sweep.json'} is damaged: jobs that have no directory are not counted"
                )
            else:
                subdirectories.clear()
                records.superseded += [
                    f"{job} ran an earlier version, and is outside the verdict: fracbp.load opens it"
                    for job in jobs
                    if jobs[job]
                ]
                yield from (job for job in jobs if not jobs[job])


def _describe_unfinished_job(directory: Path) -> str:
    error = directory / ERROR_FILE
    if not error.is_file():
        return f"{directory} has not finished"
    cause = error.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
    return f"{directory} failed: {cause}"


def _read_run(directory: Path) -> tuple[JobResult, Run]:
    path = directory / RESULT_FILE
    try:
        result = read_result(directory)
        return result, parse_run(result, directory)
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check its permissions") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        raise create_corruption_error(path) from None


def parse_run(result: JobResult, directory: Path) -> Run:
    stored, data, versions = result["settings"], result["data"], result["versions"]
    settings = {
        key: _parse_setting(value)
        for key, value in stored.items()
        if key.startswith(_SETTING_PREFIXES) and key not in INCIDENTAL_KEYS
    }
    for key in ("dataset.name", "optimizer.name", "search.name"):
        settings[key] = settings[key].strip()
    seeds = {int(record["seed"]): _parse_seed(record, data) for record in result["replicates"]}
    if stored.get("model.hidden") is not None:
        settings["model.hidden"] = _parse_width(stored["model.hidden"])
    elif settings["search.name"] == "none" and result["hidden"] is not None:
        settings["model.hidden"] = _parse_width(stored["search.default_hidden"])
    platform = f"{result['device']}, fracbp {versions['fracbp']}, torch {versions['torch']}"
    run = Run(
        settings,
        seeds,
        deviation=None if data["deviation"] is None else float(data["deviation"]),
        directories=[directory],
        platforms=[remove_control_characters(platform)],
        notes=tuple(map(remove_control_characters, data.get("notes", ()))),
        checks=tuple(map(remove_control_characters, data.get("checks", ()))),
        label=remove_control_characters(stored["label"]) if stored.get("label") else None,
        side=stored.get("side"),
        majority=None if data["majority"] is None else float(data["majority"]),
        outputs=int(data["outputs"]),
        importance=_parse_importance(importance) if (importance := result.get("importance")) else None,
        metric_set=_parse_metric_set(data.get("task")),
        has_data=bool(data["rows"]),
        search_space={
            k: (float(low), float(high)) for k, (low, high) in result.get("search_space", {}).items()
        },
        holdout=_parse_holdout(data),
    )
    lr = settings.get("optimizer.lr")
    is_valid_lr = lr == "auto" or isinstance(lr, int | float | None)
    is_valid_order = run.alpha is None or 0 < run.alpha < 2
    if not (run.seeds and is_valid_lr and is_valid_order and run.side in (None, *SIDES)):
        raise ValueError("the result has no seeds, or an invalid optimizer.lr, optimizer.alpha or side")
    return run


def _parse_holdout(data: schema.DataRecord) -> Holdout | None:
    """Without the record, assume that the seeds' test sets cover all rows, which is an upper bound."""
    row_count = int(data["rows"])
    record = data.get("holdout", {"rows": row_count, "pool": row_count})
    if not (record and record["rows"]):
        return None
    holdout = Holdout(int(record["rows"]), None if record["pool"] is None else int(record["pool"]))
    if not 0 < holdout.row_count <= (math.inf if holdout.pool_size is None else holdout.pool_size):
        raise ValueError("holdout.rows is not between 1 and holdout.pool")
    return holdout


def _parse_blocks(record: Mapping[str, list[float]]) -> dict[str, list[float]]:
    blocks = {name: list(map(_parse_number, values)) for name, values in record.items()}
    for values in blocks.values():
        if len(values) != len(blocks["rows"]) or not sum(blocks["rows"]) > 0:
            raise ValueError("blocks has no rows, or lists of different lengths")
    return blocks


def _parse_metric_set(task: schema.TaskRecord | None) -> MetricSet:
    metric_set = MetricSet.from_record(task)
    if task and not (metric_set.is_task and all(each.name.isprintable() for each in metric_set.task_metrics)):
        raise ValueError("the task has no metrics, or one with an invalid name")
    return metric_set


def _parse_width(hidden: int | list[int] | None) -> Width | None:
    if hidden is None:
        return None
    return tuple(map(int, hidden)) if isinstance(hidden, list) else int(hidden)


def _parse_seed(record: schema.SeedRecord, data: schema.DataRecord) -> SeedResult:
    screening = record.get("screening")
    errors = screening["errors"] if screening else record.get("candidates", ())
    return SeedResult(
        remove_control_characters(record["status"]),
        _parse_width(record["hidden"]),
        _parse_number(record["lr"]),
        _parse_metrics(get_effective_metrics(record, data)),
        _parse_number(record["validation_error"]) if record["validated"] else None,
        int(record["trainings"]),
        int(record["failed_probes"]),
        None if record["search"] is None else _parse_search(record["search"]),
        tuple(map(remove_control_characters, record["notes"])),
        _parse_control(twin, record, data) if (twin := record.get("twin")) else None,
        (int(cost["operations"]), int(cost["buffers"])) if (cost := record.get("step_cost")) else None,
        tuple(math.inf if error is None else float(error) for error in errors),
        _parse_baseline_metrics(record.get("simple_models"), data["deviation"] is None),
        tuned=None if record.get("tuned") is None else _parse_metrics(record["tuned"]),
        architecture=record.get("architecture"),
        equal_widths=(int(equal[0]), int(equal[1])) if (equal := record.get("equal_widths")) else None,
        positive_control=_parse_metrics(flatten_metrics(record.get("positive_control", {}))),
        blocks=_parse_blocks(record.get("blocks", {})),
        candidate_fidelity=float(screening["fidelity"]) if screening else 1.0,
    )


def _parse_importance(record: schema.ImportanceRecord) -> Importance:
    ablated = {remove_control_characters(k): _parse_metrics(v) for k, v in record["without"].items()}
    split = remove_control_characters(record["part"])
    row_count, column_count = int(record["rows"]), int(record["columns"])
    return Importance(split, row_count, column_count, _parse_metrics(record["whole"]), ablated)


def _parse_baseline_metrics(scores: Scores | None, is_classification: bool) -> dict[str, Metrics]:
    if not scores:
        return {}
    names = ["accuracy"] if is_classification else ["r2", "rmse"]
    return {model: {name: _parse_number(scores[model][name]) for name in names} for model in BASELINE_NAMES}


def _parse_metrics(record: Mapping[str, float | None]) -> Metrics:
    return {remove_control_characters(name): _parse_number(value) for name, value in record.items()}


def _parse_control(control: schema.TwinRecord, record: schema.SeedRecord, data: schema.DataRecord) -> Control:
    result = SeedResult(
        remove_control_characters(control["status"]),
        _parse_width(record["hidden"]),
        _parse_number(record["lr"]),
        _parse_metrics(get_effective_metrics(control, data)),
        blocks=_parse_blocks(control.get("blocks", {})),
    )
    points = list(zip(control["steps"], control["ratios"], strict=True))
    steps, ratios = [_parse_number(x) for x, _ in points], [_parse_number(y) for _, y in points]
    return Control(result, steps, ratios, remove_control_characters(control.get("optimizer", "")))


def _parse_search(record: schema.SearchRecord) -> Search:
    widths = {
        int(width["hidden"]): {key: _parse_number(width[key]) for key in ("score", "standard_error", *width)}
        for width in record["widths"]
    }
    rounds = [
        Round(int(r["a"]), int(r["c"]), int(r["d"]), int(r["b"]), remove_control_characters(r["signs"]))
        for r in record["rounds"]
    ]
    best = int(widths[record["best"]]["hidden"])
    choice, reason = (remove_control_characters(record[key]) for key in ("choice", "reason"))
    return Search(widths, rounds, best, choice, reason)


def _parse_number(value: float | None) -> float:
    return math.nan if value is None or not abs(value) < _MAX_MAGNITUDE else float(value)


def _parse_setting(value: Any) -> Any:
    if isinstance(value, dict):
        return remove_control_characters(json.dumps(value, sort_keys=True, ensure_ascii=False))
    if isinstance(value, list):
        return remove_control_characters(f"[{', '.join(map(str, value))}]")
    return remove_control_characters(value) if isinstance(value, str) else value
