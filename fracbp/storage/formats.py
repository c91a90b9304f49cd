"""The stored format: its version, the settings that identify work, and the keys of trials.

Trial keys are stable across processes, machines and releases. Every string that enters them is part of the
stored format, including the names of the public settings, such as `train.epochs`.
"""

__lazy_modules__ = ["fracbp.config.optimizer", "fracbp.config.trial", "fracbp.config.user_code"]

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from fracbp.config.data import DataSpec
from fracbp.config.optimizer import CustomOptimizerSpec, OptimizerSpec
from fracbp.config.revisions import FIRST_REVISION, REVISION_KEY, get_effective_revision
from fracbp.config.trial import Trial
from fracbp.config.user_code import UserCode
from fracbp.errors import UserError, require

FORMAT = 3
SETTINGS_FILE = ".hydra/settings.json"

Settings = dict[str, Any]  # JSON values under dotted keys


class AddedSetting(NamedTuple):
    """A setting that earlier records lack."""

    legacy_value: Any  # reproduces the behaviour before the setting existed; independent of its default
    required_key: str | None = None  # only jobs with this older setting have the new one; None for all


# Each setting that an earlier format lacks needs an entry, unless None reproduces the earlier behaviour.
ADDED_SETTINGS: dict[str, AddedSetting] = {
    "dataset.keep": AddedSetting([], "dataset.target"),
    "dataset.preparation": AddedSetting(1, "dataset.target"),
    "model.name": AddedSetting("mlp"),
    "optimizer.nesterov": AddedSetting(False, "optimizer.rule"),
    "optimizer.beta2": AddedSetting(None, "optimizer.rule"),
    "optimizer.lag": AddedSetting(1, "optimizer.rule"),
    "search.tuner": AddedSetting("quasi_random"),
    "search.step_fraction": AddedSetting(1),
    "search.architecture": AddedSetting([]),
    "train.schedule": AddedSetting("constant"),
    "train.crop": AddedSetting(0),
    "train.flip": AddedSetting(False),
    "train.adjust_batch_size": AddedSetting(False),
    "train.label_smoothing": AddedSetting(0),
    "train.compile": AddedSetting(False),
    REVISION_KEY: AddedSetting(FIRST_REVISION),
    "twin": AddedSetting(False),
}

# The versioned settings. A call that continues a directory takes their stored values as its defaults.
PROTOCOL_KEYS = (REVISION_KEY, "dataset.preparation")

# These determine where a job runs and what it displays, not what it trains.
INCIDENTAL_KEYS = ("device", "train.compile", "dataset.root", "report", "label", "side")
# The location of the data. `dataset.digest` identifies the data by their contents.
DATA_LOCATION_KEYS = ("dataset.path", "dataset.test_path", "dataset.source")
_NON_IDENTIFYING_KEYS = {*INCIDENTAL_KEYS, *DATA_LOCATION_KEYS}


def _upgrade_settings(settings: Settings) -> Settings:
    """Return stored `settings` with the `ADDED_SETTINGS` settings that they lack."""
    missing = {
        key: added.legacy_value
        for key, added in ADDED_SETTINGS.items()
        if key not in settings
        and (added.required_key is None or added.required_key in settings)
        and not _is_user_code_option(key, settings)
    }
    return settings | missing


def get_identifying_settings(settings: Settings) -> Settings:
    """Return the settings that identify a job or a trial, equally in every release that can train it."""
    identifying = {}
    for key, value in (settings | {REVISION_KEY: get_effective_revision(settings)}).items():
        is_implicit = value == (ADDED_SETTINGS[key].legacy_value if key in ADDED_SETTINGS else None)
        if key not in _NON_IDENTIFYING_KEYS and (not is_implicit or _is_user_code_option(key, settings)):
            identifying[key] = value
    return identifying


def is_displayed_setting(key: str, settings: Settings) -> bool:
    """Return False for a task's digest, and for the settings of built-in models and losses in its job."""
    if settings.get("model.name") != "task" or key == "model.hidden":
        return True
    unused = ("task._digest_", "train.loss", "train.label_smoothing", "train.crop", "train.flip")
    return not key.startswith("model.") and key not in unused


def _is_user_code_option(key: str, settings: Settings) -> bool:
    """Return whether `key` configures user code. Its defaults are unknown, so None may differ from unset."""
    group = key.partition(".")[0]
    return group in ("optimizer", "model", "task") and f"{group}._target_" in settings


def read_record(path: Path) -> dict[str, Any]:
    """Read `result.json`, `.hydra/settings.json` or `sweep.json`, and upgrade all its settings."""
    try:
        record = json.loads(path.read_bytes())
        require_readable(path, record.get("format", 1))
        jobs = record["jobs"] if path.name == "sweep.json" else [record]
        for job in jobs:
            if not job["settings"]["optimizer.name"]:
                raise create_corruption_error(path)
            job["settings"] = _upgrade_settings(job["settings"])
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise create_corruption_error(path) from None
    return record


def read_protocol(directory: Path) -> Settings:
    """Return the values of `PROTOCOL_KEYS` with which the run or the sweep in `directory` began."""
    for name in ("sweep.json", "result.json", SETTINGS_FILE):
        with suppress(OSError, UserError):  # the directory's own check reports the cause
            record = read_record(directory / name)
            jobs = [job["settings"] for job in reversed(record.get("jobs", [record]))]
            return {key: job[key] for job in jobs for key in PROTOCOL_KEYS if job.get(key)}
    return {}


def read_former_data_location(directory: Path) -> Settings:
    """Return the `DATA_LOCATION_KEYS` of a job that began in format 1 or 2, whose trial keys covered them."""
    with suppress(OSError, UserError):  # a finished job that gains seeds does not need this file
        record = read_record(directory / SETTINGS_FILE)
        if record.get("format", 1) > 2:
            return record.get("former_data_location", {})
        return {key: value for key in DATA_LOCATION_KEYS if (value := record["settings"].get(key))}
    return {}


def require_readable(path: Path, stored_format: int) -> None:
    require(
        stored_format <= FORMAT,
        f"{path} has format {stored_format}, newer than this fracbp's {FORMAT}: upgrade fracbp",
    )


def create_corruption_error(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or is not fracbp's: move it away and run the job again")


def compute_trial_key(trial: Trial, data_location: Settings | None = None) -> str:
    """Return a digest of the values of the trial's settings, whatever their order and their classes.

    Args:
        data_location: For a key of format 2, which covered the settings in `DATA_LOCATION_KEYS`.
    """
    content = _convert_to_json(get_identifying_settings(get_trial_settings(trial)) | (data_location or {}))
    # A user's option may be a constant that JSON lacks, such as a dtype, a path or an enum's member.
    return hash_text(json.dumps(content, sort_keys=True, default=repr))


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=12).hexdigest()


def get_trial_settings(trial: Trial) -> Settings:
    """Return the trial's settings under a job's keys, plus `split.*`, `role` and `keep_model`."""
    groups = {
        "dataset": _get_compared_fields(_get_unfitted_spec(trial.data)),
        "split": {"seed": trial.split.seed, "validation": trial.split.validation, "fold": trial.split.fold},
        "model": _get_compared_fields(trial.model) | {"code": trial.model.code},
        "optimizer": _get_optimizer_fields(trial.optimizer),
        "train": _get_compared_fields(trial.train),
    }
    settings = {
        f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()
    }
    settings |= {"role": trial.role, "keep_model": trial.keep_model, "reference": trial.reference}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in settings.items()}


def _get_unfitted_spec(data: DataSpec) -> DataSpec:
    """Return a table's unfitted spec: its fitted state follows from its settings and the seed."""
    table = getattr(data, "table", None)
    return table if isinstance(table, DataSpec) else data


def _get_optimizer_fields(spec: OptimizerSpec) -> dict[str, Any]:
    if not isinstance(spec, CustomOptimizerSpec):
        return _get_compared_fields(spec)
    return {
        "name": spec.name,
        "lr": spec.lr,
        "code": spec.code,
        "is_rule": spec.is_rule,
        "options": spec.options,
        "auto": spec.auto,
    }


def _get_compared_fields(spec: Any) -> dict[str, Any]:
    """Return a group's public settings. A field that holds a Python object has a digest beside it."""
    return {item.name: getattr(spec, item.name) for item in fields(spec) if item.compare}


def _convert_to_json(value: Any) -> Any:
    """Convert `value` so that equal numbers, such as 1 and 1.0, give equal JSON."""
    if isinstance(value, UserCode):
        options = _convert_to_json(value.options)
        return ["Code", {"target": value.target, "options": options, "digest": value.digest}]
    if isinstance(value, Mapping):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    if isinstance(value, Real):
        return int(value) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    return value
