"""A job's directory, which accepts only the configuration that began there."""

__lazy_modules__ = ["fracbp.config.job"]

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from fracbp.config.job import JobSpec
from fracbp.errors import UserError, require
from fracbp.storage.formats import FORMAT, SETTINGS_FILE, Settings, read_former_data_location, read_record
from fracbp.storage.identity import IDENTITY_FILE, require_same_settings
from fracbp.storage.manifest import (
    MANIFEST_FILE,
    FileManifest,
    describe_file_conflict,
    require_directory_or_absent,
)
from fracbp.storage.migrations.format_1 import is_format_1
from fracbp.storage.models import MODEL_FILE, get_model_filename
from fracbp.storage.result import (
    DETAILS_FILE,
    ERROR_FILE,
    EVENTS_DIRECTORY,
    REOPENED_FILE,
    REPORT_FILE,
    REPORT_LOCK,
    RESULT_FILE,
    TRIALS_FILE,
    find_events_file,
)

HYDRA_FILES = (".hydra/config.yaml", ".hydra/hydra.yaml", ".hydra/overrides.yaml")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` for one writing process. The lock is released when that ends, even by a kill."""
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            require_lockable(directory / ".lock")
            stack.enter_context(FileLock(directory / ".lock", timeout=0))
        except Timeout:
            raise UserError(
                f"{directory} is in use by another process: wait, or choose another directory"
            ) from None
        except OSError as error:
            raise UserError(
                f"cannot write to {directory} ({error.strerror}): choose another directory"
            ) from None
        yield


def require_lockable(path: Path) -> None:
    """Reject a non-empty lock file: fracbp did not create it, and filelock 3 would truncate it."""
    require_directory_or_absent(path.parent)
    if os.path.lexists(path):
        is_empty_file = path.is_file() and not path.is_symlink() and path.stat().st_size == 0
        require(is_empty_file, describe_file_conflict(path))


def get_override_key(override: str) -> str:
    """Return the key of an override: `optimizer.order` for `+optimizer.order=0.5`."""
    return override.partition("=")[0].lstrip("+")


def get_override_values(overrides: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    """Return the unparsed value that `overrides` give to each of `keys`."""
    values = {get_override_key(line): line.partition("=")[2] for line in overrides}
    return {key: values[key] for key in keys if key in values}


@dataclass(frozen=True)
class JobEntry:
    """A job's directory, number and overrides within its sweep."""

    directory: Path
    number: int = 0
    overrides: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return (self.directory / RESULT_FILE).exists() and not (self.directory / REOPENED_FILE).exists()

    @property
    def error_file(self) -> Path:
        return self.directory / ERROR_FILE

    def write_error_file(self, text: str) -> None:
        FileManifest(self.directory).write(ERROR_FILE, text)

    def get_override_values(self, keys: Sequence[str]) -> dict[str, str]:
        return get_override_values(self.overrides, keys)


@dataclass(frozen=True, kw_only=True)
class Job(JobEntry):
    spec: JobSpec

    @property
    def finished(self) -> bool:
        """Whether the stored result has this job's `repeats`, `label` and `side`."""
        if not super().finished:
            return False
        recorded = read_record(self.directory / RESULT_FILE)["settings"]
        return all(recorded.get(key) == getattr(self.spec, key) for key in ("repeats", "label", "side"))

    def get_remaining_spec(self) -> JobSpec | None:
        """Return the spec of the seeds that have no result yet, or None if there are none."""
        if not (self.directory / RESULT_FILE).exists():
            return self.spec
        stored_count = read_record(self.directory / RESULT_FILE)["settings"]["repeats"]
        if stored_count >= self.spec.repeats:
            return None
        seed, repeats = self.spec.seed + stored_count, self.spec.repeats - stored_count
        save_model = self.spec.save_model if seed in self.spec.saved_seeds else False
        return replace(self.spec, seed=seed, repeats=repeats, save_model=save_model)


def check_job_directory(job: Job, alone: bool = True) -> None:
    """Raise UserError if the directory holds other work, or a foreign file that the job would replace.

    Only a standalone job, which is in no sweep, has its own report.
    """
    directory = job.directory
    if (directory / "sweep.json").exists():
        raise UserError(f"{directory} holds a sweep, not one run: use another directory")
    names = [*HYDRA_FILES, SETTINGS_FILE, IDENTITY_FILE]
    names += [ERROR_FILE, TRIALS_FILE, find_events_file(directory), DETAILS_FILE, REOPENED_FILE]
    model_files = [get_model_filename(seed, job.spec.seed) for seed in job.spec.saved_seeds]
    if (directory / RESULT_FILE).exists():
        result = read_record(directory / RESULT_FILE)
        _require_resumable(f"{directory} holds a run", result["settings"], job.spec)
        if not job.finished:
            path = directory / TRIALS_FILE
            require(path.exists(), f"{path} is missing: restore it, or use another directory")
            names += model_files[result["settings"]["repeats"] :]
            FileManifest(directory).require_replaceable(
                names if is_format_1(result) else [*names, RESULT_FILE]
            )
    else:
        if (path := directory / SETTINGS_FILE).exists():
            stored = read_record(path)["settings"]
            _require_resumable(f"{directory} holds an unfinished run", stored, job.spec)
        names += [RESULT_FILE, *model_files]
        FileManifest(directory).require_replaceable(names)
    if alone and job.spec.report:
        check_report_directory(directory)


def check_report_directory(directory: Path) -> None:
    """Raise UserError if the report would replace a file that fracbp did not write."""
    FileManifest(directory).require_replaceable([REPORT_FILE])
    require_lockable(directory / REPORT_LOCK)


def initialize_job(job: Job, hydra_files: dict[str, str]) -> None:
    """Write `.hydra/`. Hydra itself would write it before the directory has been checked."""
    manifest = FileManifest(job.directory)
    if (job.directory / RESULT_FILE).exists():
        if is_format_1(read_record(job.directory / RESULT_FILE)):
            manifest.register_files([RESULT_FILE])
        manifest.write(REOPENED_FILE, "")
    for name, text in hydra_files.items():
        manifest.write(f".hydra/{name}", text)
    record = {"format": FORMAT, "settings": job.spec.get_settings()}
    if location := read_former_data_location(job.directory):
        record["former_data_location"] = location
    manifest.write(SETTINGS_FILE, json.dumps(record) + "\n")
    manifest.delete(ERROR_FILE)


def read_stored_settings(directory: Path) -> Settings | None:
    """Return the settings of the job in `directory`, finished or not, if it holds one."""
    paths = [path for name in (RESULT_FILE, SETTINGS_FILE) if (path := directory / name).exists()]
    return read_record(paths[0])["settings"] if paths else None


def _require_resumable(context: str, stored: Settings, spec: JobSpec) -> None:
    require_same_settings(context, stored, spec)
    repeats = stored["repeats"]
    remedy = f"ask for {repeats} or more, or use another directory"
    require(spec.repeats >= repeats, f"{context} with repeats={repeats}, not {spec.repeats}: {remedy}")


_RECORD_FILES = (RESULT_FILE, "sweep.json")
# Reserved whether or not they exist yet: a job that resumes or grows may write them later.
_RESERVED_NAMES = {
    *_RECORD_FILES,
    *(TRIALS_FILE, DETAILS_FILE, ERROR_FILE, REPORT_FILE, MODEL_FILE, "multirun.yaml"),
    *(Path(name).parts[0] for name in (EVENTS_DIRECTORY, REPORT_LOCK)),
}


def find_owner_directory(path: Path) -> Path | None:
    """Return the run or sweep directory that owns `path` or its link target, so no output replaces it."""
    for candidate in (
        path.absolute(),
        Path(os.path.realpath(path.parent), path.name),
        Path(os.path.realpath(path)),
    ):
        for directory in candidate.parents:
            if _is_owned(directory, candidate.relative_to(directory)):
                return directory
    return None


def _is_owned(directory: Path, name: Path) -> bool:
    if ".." in name.parts:  # the resolved candidates cover it
        return False
    first_part = name.parts[0].lower()  # the file system may ignore case
    if first_part in _RESERVED_NAMES or first_part.startswith("."):
        return _is_output_directory(directory)
    manifest = directory / MANIFEST_FILE
    lines = manifest.read_text(encoding="utf-8", errors="replace").splitlines() if manifest.is_file() else []
    return name.as_posix() in (line.partition(" ")[2] for line in lines)


def _is_output_directory(directory: Path) -> bool:
    if (directory / MANIFEST_FILE).exists() or (directory / SETTINGS_FILE).exists():
        return True
    for name in _RECORD_FILES:  # format 1 has no manifest
        with suppress(OSError, UserError):
            return bool(read_record(directory / name))
    return False
