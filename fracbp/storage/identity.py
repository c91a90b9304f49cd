"""The identity of a job: its settings, and the source and measured behaviour of its user code."""

__lazy_modules__ = ["fracbp.config.job", "fracbp.config.loader", "fracbp.config.optimizer"]

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fracbp.config.job import JobSpec
from fracbp.config.loader import read_option_values
from fracbp.config.optimizer import CustomOptimizerSpec
from fracbp.config.revisions import FIRST_REVISION, REVISION_KEY
from fracbp.errors import UserError
from fracbp.storage.formats import Settings, create_corruption_error, get_identifying_settings
from fracbp.storage.manifest import FileManifest

IDENTITY_FILE = ".hydra/identity.json"  # the source fingerprints and measured behaviour of user code
CODE_GROUPS = ("model", "optimizer", "task")  # the groups of settings that can hold user code
TOLERANCE = 1e-4  # relative to the largest number of a measurement; processors differ by about 1e-6
_UNSET = "(unset)"

Measurements = dict[str, list[float]]


@dataclass(frozen=True)
class Identity:
    """The identity of a model or of an optimizer.

    Attributes:
        sources: The source fingerprint behind each of its `list_digests`.
        conditions: A digest of the settings and the inputs under which it was measured.
        measurements: See `fracbp.jobs.versions`.
    """

    sources: list[str]
    conditions: str
    measurements: Measurements

    def contradicts(self, other: "Identity") -> bool:
        """Return whether the two behaved differently under the same conditions."""
        names = self.measurements.keys() & other.measurements.keys()
        return self.conditions == other.conditions and not all(
            are_values_close(self.measurements[name], other.measurements[name]) for name in names
        )


def are_values_close(first: list[float], second: list[float], tolerance: float = TOLERANCE) -> bool:
    limit = tolerance * max(map(abs, first + second), default=0.0)
    return len(first) == len(second) and all(abs(a - b) <= limit for a, b in zip(first, second, strict=True))


def read_identities(directory: Path) -> dict[str, Identity]:
    """Return a job's identities by group. A job of format 2, or without user code, has none."""
    path = directory / IDENTITY_FILE
    if not path.exists():
        return {}
    try:
        return {
            group: Identity(
                list(record["sources"]),
                record["conditions"],
                {name: list(map(float, values)) for name, values in record["measurements"].items()},
            )
            for group, record in json.loads(path.read_bytes()).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError):
        raise create_corruption_error(path) from None


def write_identities(directory: Path, identities: dict[str, Identity]) -> None:
    """Keep an existing record, so that a series of differences within the tolerance cannot add up."""
    if identities and not (directory / IDENTITY_FILE).exists():
        records = {
            group: {"sources": each.sources, "conditions": each.conditions, "measurements": each.measurements}
            for group, each in identities.items()
        }
        FileManifest(directory).write(IDENTITY_FILE, json.dumps(records) + "\n")


def select_group(settings: Settings, group: str) -> Settings:
    return {key: value for key, value in settings.items() if key.startswith(f"{group}.")}


def list_digests(settings: Settings, group: str) -> list[str]:
    """Return the digests of a group's code: of each transform of a chain, and of code in its options."""
    return list(_iterate_digests(select_group(settings, group)))


def _iterate_digests(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in sorted(value.items()):
            yield from item.split("+") if _is_digest_key(key) else _iterate_digests(item)
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_digests(item)


def remove_digests(value: Any) -> Any:
    """Return settings, or one of their values, without the digests of code."""
    if isinstance(value, dict):
        return {key: remove_digests(item) for key, item in value.items() if not _is_digest_key(key)}
    return list(map(remove_digests, value)) if isinstance(value, list) else value


def _is_digest_key(key: str) -> bool:
    return key.rpartition(".")[2] == "_digest_"


def has_user_code(spec: JobSpec) -> bool:
    return (
        spec.model.code is not None
        or spec.task is not None
        or isinstance(spec.optimizer, CustomOptimizerSpec)
    )


def compute_job_key(settings: Settings) -> str:
    """Return a key of the identifying settings except `repeats`, which `check_job_directory` checks."""
    values = {key: value for key, value in get_identifying_settings(settings).items() if key != "repeats"}
    # Whole numbers are read as floats, since 1 and 1.0 are the same setting.
    return json.dumps(json.loads(json.dumps(values), parse_int=float), sort_keys=True)


def require_same_settings(context: str, stored: Settings, spec: JobSpec) -> None:
    """Raise UserError if `spec` differs from the `stored` settings, except in `repeats`, which may grow."""
    current, paper = spec.get_settings(), read_option_values("protocol", "paper")
    old, new = get_identifying_settings(stored), get_identifying_settings(current)
    keys = [
        key for key in current | stored if key != "repeats" and old.get(key, _UNSET) != new.get(key, _UNSET)
    ]
    old, new = remove_digests(old), remove_digests(new)
    # Digests come last: those of format 2 are matched only where all other settings agree.
    for key in (key for key in keys if old.get(key, _UNSET) != new.get(key, _UNSET)):
        difference = f"with {key}={stored.get(key, _UNSET)}, not {current.get(key, _UNSET)}"
        remedy = "use another directory"
        if key == "dataset.digest":
            difference = "on another version of the table"
        elif key in paper and stored.get(key) == paper[key]:
            remedy = f"add protocol=paper or {key}={stored[key]}, or use another directory"
        raise UserError(f"{context} {difference}: {remedy}")
    if keys:
        targets = dict.fromkeys(current[f"{key.partition('.')[0]}._target_"] for key in keys)
        cause = "its source, its captured values or its behaviour differ"
        if stored.get(REVISION_KEY) == FIRST_REVISION:
            cause = "it was edited, or fracbp 0.2 did not train it as a plain loop does"
        raise UserError(
            f"{context} with another version of the code of {' or '.join(targets)} ({cause}): "
            "undo any edit, or use another directory"
        )
