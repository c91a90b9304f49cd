"""Reads and writes `sweep.json`, the numbered list of a sweep's jobs, which can only grow."""

__lazy_modules__ = ["fracbp.config.job"]

import json
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fracbp.config.job import JobSpec
from fracbp.errors import UserError, require
from fracbp.file_io import write_text
from fracbp.storage.directory import (
    Job,
    JobEntry,
    check_job_directory,
    check_report_directory,
    get_override_key,
)
from fracbp.storage.formats import FORMAT, SETTINGS_FILE, Settings, create_corruption_error, read_record
from fracbp.storage.identity import CODE_GROUPS, compute_job_key, list_digests, require_same_settings
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import RESULT_FILE, TRIALS_FILE


def assign_job_numbers(root: Path, specs: Sequence[JobSpec]) -> list[tuple[int, Path | None]]:
    """Return each job's number, and its directory if `sweep.json` lists it already. New jobs come last.

    Jobs are matched by their settings. The sweep may grow, but each listed job must be among `specs`, or be
    superseded by one of them.
    """
    listed = _read_listed_jobs(root)
    if not listed:
        return [(number, None) for number in range(len(specs))]
    # A matched job is removed from both: from `earlier` by its number, and from `requested` by its index.
    earlier = dict(enumerate(listed))
    requested = {index: spec.get_settings() for index, spec in enumerate(specs)}
    assignments: dict[int, tuple[int, Path | None]] = {}
    for compute_key in (_compute_exact_job_key, compute_job_key):  # the closest matches first
        by_key: dict[str, deque[int]] = defaultdict(deque)
        for index, settings in requested.items():
            by_key[compute_key(settings)].append(index)
        for number, job in list(earlier.items()):
            if candidates := by_key[compute_key(job["settings"])]:
                index = candidates.popleft()
                assignments[index] = number, root / job["folder"]
                del earlier[number], requested[index]
    # The successor of a job is new, or is an earlier version to which the code has returned.
    restored = [
        specs[index].get_settings()
        for index, (number, _) in assignments.items()
        if is_superseded(listed[number])
    ]
    for number, job in earlier.items():
        successors = [*requested.values(), *restored]
        if not is_superseded(job) and not any(_is_successor(each, job["settings"]) for each in successors):
            _reject_missing_job(root, number, job, [specs[index] for index in requested])
    for number, index in enumerate(requested, start=len(listed)):
        assignments[index] = number, None
    return [assignments[index] for index in range(len(specs))]


def _is_successor(new: Settings, old: Settings) -> bool:
    """Return whether the jobs differ only in edited code and its options, or in one label's method."""
    replaced = [
        f"{group}."
        for group in CODE_GROUPS
        if new.get(f"{group}._target_") == old.get(f"{group}._target_")
        and list_digests(new, group) != list_digests(old, group)
    ]
    if new.get("label") and new["label"] == old.get("label"):
        replaced += ["optimizer.", "train.warmup", "train.schedule"]
    new_key, old_key = (
        compute_job_key({key: value for key, value in each.items() if not key.startswith(tuple(replaced))})
        for each in (new, old)
    )
    return new_key == old_key and new.get("model.hidden") == old.get("model.hidden")


def _compute_exact_job_key(settings: Settings) -> str:
    return json.dumps([compute_job_key(settings), settings.get("label"), settings.get("repeats")])


def _reject_missing_job(root: Path, number: int, job: dict[str, Any], unlisted: Sequence[JobSpec]) -> None:
    """Raise UserError for a listed job that is missing, naming its difference to the closest new job."""

    def count_differences(spec: JobSpec) -> int:
        return sum(job["settings"].get(key) != value for key, value in spec.get_settings().items())

    context = f"{root} holds a sweep that has job {number}"
    if unlisted:
        require_same_settings(context, job["settings"], min(unlisted, key=count_differences))
    raise UserError(
        f"{context} ({job['folder']}), which is now left out: a sweep can only grow, "
        "so keep its earlier values, or use another directory"
    )


def register_jobs(root: Path, jobs: Sequence[Job], varied: Sequence[str], is_complete: bool = True) -> None:
    """List `jobs` in `sweep.json` under their numbers. Raise UserError if it lists other jobs there.

    If `is_complete`, they are the whole sweep and supersede the other listed jobs. Otherwise they are the
    next batch of an adaptive sweeper.
    """
    is_single_run = (root / RESULT_FILE).exists() or (root / SETTINGS_FILE).exists()
    require(not is_single_run, f"{root} holds one run, not a sweep: use another directory")
    listed = _read_listed_jobs(root)
    entries = [
        {
            "folder": job.directory.relative_to(root).as_posix(),
            "overrides": job.overrides,
            "settings": job.spec.get_settings(),
        }
        for job in jobs
    ]
    updated = [job | {"superseded": True} if is_complete else job for job in listed]
    for job, entry in zip(jobs, entries, strict=True):
        if job.number >= len(listed):
            updated.append(entry)
            continue
        stored, updated[job.number] = listed[job.number], entry
        context = f"{root} holds a sweep that has job {job.number}"
        require_same_settings(context, stored["settings"], job.spec)
        require(
            stored["folder"] == entry["folder"],
            f"{root} keeps job {job.number} in {stored['folder']}, not {entry['folder']}: "
            "repeat the command that began it, or use another directory",
        )
    _require_distinct_directories(updated)
    for job in jobs:
        check_job_directory(job, alone=False)
    manifest = FileManifest(root)
    manifest.require_replaceable([TRIALS_FILE])
    if any(job.spec.report for job in jobs):
        check_report_directory(root)
    if _list_job_states(updated) != _list_job_states(listed):
        manifest.create_if_missing()
        lines = ",\n".join(map(json.dumps, updated))
        text = f'{{"format": {FORMAT}, "varied": {json.dumps(varied)}, "jobs": [\n{lines}\n]}}\n'
        write_text(root / "sweep.json", text)


def _list_job_states(jobs: Sequence[dict[str, Any]]) -> list[tuple[str, bool]]:
    return [(_compute_exact_job_key(job["settings"]), is_superseded(job)) for job in jobs]


def is_superseded(job: dict[str, Any]) -> bool:
    """Return whether a job of `sweep.json` ran an earlier version of a method or a model."""
    return bool(job.get("superseded"))


def _require_distinct_directories(jobs: Sequence[dict[str, Any]]) -> None:
    seen = set()
    for number, job in enumerate(jobs):
        require(job["folder"] not in seen, describe_directory_conflict(number))
        seen.add(job["folder"])


def describe_directory_conflict(number: int) -> str:
    return f"hydra.sweep.subdir gives job {number} no directory of its own: add ${{hydra.job.num}} to it"


def _read_listed_jobs(root: Path) -> list[dict[str, Any]]:
    path = root / "sweep.json"
    if not path.exists():
        return []
    jobs = read_record(path)["jobs"]
    for job in jobs:  # these directories will be written to, so they must be inside `root`
        directory = Path(str(job.get("folder", "")))
        if not directory.parts or directory.is_absolute() or ".." in directory.parts:
            raise create_corruption_error(path)
    return jobs


def read_listed_settings(root: Path) -> dict[Path, Settings]:
    """Return the settings of each listed job by its directory, with the superseded jobs last."""
    jobs = sorted(_read_listed_jobs(root), key=is_superseded)
    return {root / job["folder"]: job["settings"] for job in jobs}


def read_sweep(root: Path) -> tuple[list[str], list[JobEntry]]:
    """Return the keys that a sweep varies, and its jobs that are not superseded."""
    record = read_record(root / "sweep.json")
    entries = [
        JobEntry(root / job["folder"], number, tuple(job["overrides"]))
        for number, job in enumerate(record["jobs"])
        if not is_superseded(job)
    ]
    return [get_override_key(key) for key in record["varied"]], entries  # format 1 kept a leading +
