"""Format 1: upgrades its results, recognises its files, for which it had no manifest, and keys its trials."""

__lazy_modules__ = ["fracbp.config.trial", "numpy"]

import csv
from base64 import b64encode
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from fracbp.config.trial import Trial
from fracbp.storage.formats import (
    SETTINGS_FILE,
    Settings,
    get_identifying_settings,
    get_trial_settings,
    hash_text,
)

_EVENTS = "tensorboard/events.out.tfevents.0.fracbp"
_MAJORITY_FRACTIONS = {"wine": 71 / 178, "mnist": 7877 / 70_000, "fashion_mnist": 0.1}

# A trial's key was the hash of its `repr`, with the classes and fields of that release.
_DATA = "name test validation drop root"
_TABLE = (
    "path target task test_path group time categorical missing encoding separator decimal dates sheet digest"
)
_COLUMN = "name kind dates categories has_rare exact"

# For each group of a trial: its classes and their fields, in order. A class precedes its base.
_CLASSES = {
    "dataset": {
        "TableSpec": f"{_DATA} {_TABLE}",
        "SurfaceSpec": f"{_DATA} c3 grid test_grid",
        "DataSpec": _DATA,
    },
    "split": {"Split": "seed validation fold"},
    "model": {"ModelSpec": "hidden depth activation"},
    "optimizer": {
        "GradientSpec": "name rule lr alpha direction blend terminal eps momentum weight_decay",
        "EvidenceSpec": "name relevance restarts committee",
        "HMCSpec": "name relevance noise chains leapfrog_steps burn_in draws target_acceptance persistence",
    },
    "train": {"TrainSpec": "epochs batch_size loss warmup patience averaging precision dtype"},
}


def is_format_1(record: dict[str, Any]) -> bool:
    return record.get("format", 1) == 1


def list_format_1_files(directory: Path) -> list[str]:
    """Return the names of the files that format 1 wrote in `directory`. Some may not exist."""
    names = []
    if _contains_marker(directory / SETTINGS_FILE, b'{"settings": {"dataset.name": '):
        names += [
            SETTINGS_FILE,
            ".hydra/config.yaml",
            ".hydra/hydra.yaml",
            ".hydra/overrides.yaml",
            "error.txt",
        ]
        if (directory / _EVENTS).exists():  # the job started to write its results
            names += [_EVENTS, "trials.csv", "model.pt", "details.npz"]
    if _contains_marker(directory / "sweep.json", b'{"format": 1, "varied": '):
        names.append(".slurm/array")
        if _lists_finished_jobs(directory / "trials.csv"):
            names.append("trials.csv")
    if _contains_marker(directory / "report.html", b"Made by fracbp 0.1.0;"):
        names.append("report.html")
        page = (directory / "report.html").read_bytes()  # it embeds each file of `report/`
        files = [path for path in directory.glob("report/*") if path.is_file()]
        names += [f"report/{path.name}" for path in files if b',%s"' % b64encode(path.read_bytes()) in page]
    return names


def _contains_marker(path: Path, marker: bytes) -> bool:
    return path.is_file() and marker in path.read_bytes()


def _lists_finished_jobs(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        try:
            first_row = next(csv.DictReader(file), {})
        except csv.Error:
            return False
    job = first_row.get("job")
    return job is not None and "role" in first_row and (path.parent / job / "result.json").exists()


def add_majority_fraction(result: dict[str, Any], details: Path) -> None:
    """Set the `majority` of the result's data in place, if it is missing."""
    data = result["data"]
    if "majority" not in data:
        majority = _MAJORITY_FRACTIONS.get(result["settings"]["dataset.name"])
        is_regression = data["deviation"] is not None
        data["majority"] = (
            None if is_regression else majority or _estimate_majority_fraction(details, data["outputs"])
        )


def _estimate_majority_fraction(details: Path, class_count: int) -> float:
    """Return the majority-class fraction of the first seed's test set, or its lower bound if not stored."""
    try:
        with details.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            _, counts = np.unique(arrays["actual"], return_counts=True)
        return float(counts.max() / counts.sum())
    except (OSError, ValueError, KeyError, EOFError, BadZipFile):
        return 1 / class_count


def compute_format_1_key(trial: Trial, data_location: Settings | None = None) -> str | None:
    """Return the trial's key in format 1, or None if that format cannot represent the trial."""
    settings = get_trial_settings(trial) | (data_location or {})
    parts = [_format_group(settings, group) for group in _CLASSES]
    if None in parts:
        return None
    data, split, model, optimizer, train = parts
    root = settings["dataset.root"]
    if columns := getattr(trial.data, "columns", None):  # this seed's categories differ from seed 0's
        data, root = _format_fitted_table(settings, data, columns), None
    text = (
        f"Trial(data={data}, split={split}, model={model}, optimizer={optimizer}, train={train}, "
        f"role={trial.role!r}, keep_model={trial.keep_model!r})"
    )
    return hash_text(text.replace(f"root={root!r}", ""))


def _format_group(settings: Settings, group: str) -> str | None:
    prefix = f"{group}."
    values = {key.removeprefix(prefix): value for key, value in settings.items() if key.startswith(prefix)}
    required = {
        key.removeprefix(prefix) for key in get_identifying_settings(settings) if key.startswith(prefix)
    }
    for name, names in _CLASSES[group].items():
        if required <= set(names.split()) <= set(values):
            return f"{name}({_format_arguments(names, values)})"
    return None


def _format_fitted_table(settings: Settings, table: str | None, columns: tuple[Any, ...]) -> str:
    values = {name: settings[f"dataset.{name}"] for name in ("name", "test", "validation")}
    outer = _format_arguments(_DATA, values | {"drop": (), "root": None})
    listed = ", ".join(f"Column({_format_arguments(_COLUMN, column.to_record())})" for column in columns)
    if len(columns) == 1:
        listed += ","
    return f"FittedTable({outer}, table={table}, columns=({listed}))"


def _format_arguments(names: str, values: Mapping[str, Any]) -> str:
    arguments = []
    for name in names.split():
        value = tuple(values[name]) if isinstance(values[name], list) else values[name]
        arguments.append(f"{name}={value!r}")
    return ", ".join(arguments)
