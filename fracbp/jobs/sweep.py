"""Plans, registers and trains the jobs of a sweep, for every front end and launcher."""

__lazy_modules__ = [
    "fracbp.config.builder",
    "fracbp.config.data",
    "fracbp.config.job",
    "fracbp.config.task",
    "fracbp.config.optimizer",
    "fracbp.jobs.execution",
    "fracbp.jobs.job",
    "fracbp.jobs.looks",
    "fracbp.jobs.time_estimate",
    "fracbp.jobs.versions",
    "fracbp.report.html",
    "fracbp.storage.checkpoint",
    "fracbp.storage.directory",
    "fracbp.storage.identity",
    "fracbp.storage.job_list",
    "fracbp.storage.tables",
]

import itertools
import math
import os
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from fracbp.config.builder import ORDER_KEYS, InapplicableSettingError
from fracbp.config.data import DataSpec
from fracbp.config.job import JobSpec
from fracbp.config.optimizer import RULES
from fracbp.config.task import TaskSpec
from fracbp.errors import UserCodeError, UserError, get_user_traceback, require
from fracbp.file_io import is_full_disk
from fracbp.jobs.execution import redistribute_checkpoints, train_unfinished_jobs
from fracbp.jobs.job import check_job
from fracbp.jobs.looks import check_auto_repeats, plan_next_look, resume_look
from fracbp.jobs.time_estimate import print_time_estimate
from fracbp.jobs.versions import resolve_versions
from fracbp.report.html import Report, write_report
from fracbp.storage.checkpoint import delete_checkpoint
from fracbp.storage.directory import (
    Job,
    JobEntry,
    get_override_key,
    get_override_values,
    initialize_job,
    lock_directory,
)
from fracbp.storage.identity import has_user_code, write_identities
from fracbp.storage.job_list import assign_job_numbers, read_listed_settings, register_jobs
from fracbp.storage.signals import SignalHandler
from fracbp.storage.tables import gather_trials

MAX_JOBS = 100_000
MAX_NAME_BYTES = 120
SLURM_ARRAY_FILE = ".slurm/array"
COMPARISON_EXPERIMENTS = ("compare", "fair_comparison")  # values of `experiment`
USER_METHOD = "own"  # the method that takes the user's optimizer

Settings = dict[str, Any]  # of one job; on the command line, a key may begin with `+`


class JobSetting(NamedTuple):
    key: str
    override: str  # `key=value`, as it is stored and shown
    value: Any = None  # from Python, the object itself


@dataclass(frozen=True)
class PlannedJob:
    number: int  # its index among the requested jobs
    overrides: tuple[str, ...]  # `key=value`
    spec: JobSpec


@dataclass
class Sweep:
    root: Path
    varied: list[str]
    report: bool
    jobs: list[JobEntry] = field(default_factory=list)
    lock: ExitStack = field(default_factory=ExitStack)  # `admit_jobs` acquires it; the caller closes it

    def admit_jobs(
        self,
        plans: Sequence[PlannedJob],
        get_directory: Callable[[PlannedJob, int], Path],
        create_hydra_files: Callable[[PlannedJob, Job], dict[str, str]] = lambda plan, job: {},
        is_complete: bool = True,
        is_remote: bool = False,
    ) -> list[Job]:
        """Check every job, then lock `root` and initialise each job's directory.

        Args:
            get_directory: Returns the directory of a new job with a given number.
            create_hydra_files: Returns the contents of a job's `.hydra/`.
            is_complete: Whether `plans` are the whole sweep, and not the next batch of an adaptive sweeper.
            is_remote: Whether the jobs run on other machines, whose devices are unknown here.
        """
        _require_distinct_task_names([plan.spec.dataset for plan in plans])
        check_auto_repeats([plan.spec for plan in plans], is_complete)
        for plan in plans:
            with _prefix_errors(_format_job_name(plan.number, plan.overrides, self.varied)):
                check_job(replace(plan.spec, device="auto") if is_remote else plan.spec)
        if not self.jobs:
            self.lock.enter_context(lock_directory(self.root))
            require_not_queued(self.root)
        identities = {}
        if any(has_user_code(plan.spec) for plan in plans):
            stored_jobs = read_listed_settings(self.root)
            resolved = resolve_versions(self.root, [plan.spec for plan in plans], stored_jobs)
            identities = {plan.number: identity for plan, (_, identity) in zip(plans, resolved, strict=True)}
            plans = [replace(plan, spec=spec) for plan, (spec, _) in zip(plans, resolved, strict=True)]
        if is_complete:
            assignments = assign_job_numbers(self.root, [plan.spec for plan in plans])
        else:
            assignments = [(plan.number, None) for plan in plans]
        jobs = [
            Job(directory or get_directory(plan, number), number, plan.overrides, spec=plan.spec)
            for plan, (number, directory) in zip(plans, assignments, strict=True)
        ]
        if plans[0].spec.has_auto_repeats:
            jobs = resume_look(self.root, jobs)
        planned = list(zip(plans, jobs, strict=True))
        jobs.sort(key=lambda job: job.number)
        register_jobs(self.root, jobs, self.varied, is_complete)
        for plan, job in planned:
            if not job.finished:
                initialize_job(job, create_hydra_files(plan, job))
            write_identities(job.directory, identities.get(plan.number, {}))
        self.jobs += jobs
        return jobs

    def iterate_looks(self, jobs: list[Job]) -> Iterator[list[Job]]:
        """Yield the admitted `jobs` for the caller to train, and again whenever `repeats=auto` adds seeds."""
        while True:
            print_time_estimate(jobs)
            yield jobs
            if not jobs[0].spec.has_auto_repeats or self.failed:
                return
            jobs = plan_next_look(self.root, jobs)
            if not (grown := [job for job in jobs if not job.finished]):
                return
            register_jobs(self.root, jobs, self.varied)
            for job in grown:
                initialize_job(job, {})
            self.jobs = list(jobs)

    def train_jobs_locally(self, jobs: Sequence[Job]) -> list[tuple[Job, Exception]]:
        """Train `jobs` together in this process. A signal raises `StopRequested` after all work is saved."""
        redistribute_checkpoints(self.root, [jobs])
        with SignalHandler() as signals:
            return self.train(jobs, signals)

    def train(self, jobs: Sequence[Job], signals: SignalHandler) -> list[tuple[Job, Exception]]:
        """Train `jobs`, and return those that failed, each with its error."""
        failures = []
        for job, error in train_unfinished_jobs(jobs, self.root, signals):
            record_failure(job, error)
            failures.append((job, error))
        return failures

    def write_summaries(self) -> Report | None:
        """Write the sweep's `trials.csv` and report from its jobs' directories."""
        finished = [job for job in self.jobs if job.finished]
        if finished:
            gather_trials(self.root, finished, self.varied)
        if len(finished) == len(self.jobs):
            for checkpoint in self.root.glob(".checkpoint-*"):
                delete_checkpoint(checkpoint)
        return write_report(self.root) if finished and self.report else None

    @property
    def failed(self) -> list[JobEntry]:
        return [job for job in self.jobs if not job.finished]


def _require_distinct_task_names(specs: Sequence[DataSpec]) -> None:
    """Allow one name only for tasks that one function has created from different options."""
    distinct = set(specs)
    for task in (spec for spec in distinct if isinstance(spec, TaskSpec)):
        for other in (spec for spec in distinct if spec.name == task.name):
            is_distinguishable = isinstance(other, TaskSpec) and (
                other.definition is task.definition
                or (other.code.target == task.code.target and other.code.options != task.code.options)
            )
            require(is_distinguishable, f"two tasks or data sets have the name {task.name}: rename one")


def describe_error(error: BaseException) -> str:
    """Return a one-line description of any `error`."""
    if isinstance(error, OSError):
        cause = " ".join((error.strerror or str(error)).split())
        if not error.filename:
            return f"the system reports {type(error).__name__}: {cause}"
        remedy = "free some space" if is_full_disk(error) else "check the path and its permissions"
        return f"cannot use {error.filename} ({cause}): {remedy}"
    text = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


@contextmanager
def _prefix_errors(job_name: str) -> Iterator[None]:
    """Prefix a UserError or an OSError with `job_name`, keeping the traceback of user code."""
    try:
        yield
    except UserCodeError as error:
        prefixed = UserCodeError(f"{job_name}: {error}")
        prefixed.frames = error.frames
        raise prefixed from error.__cause__
    except (UserError, OSError) as error:
        raise UserError(f"{job_name}: {describe_error(error)}") from None


def record_failure(job: JobEntry, error: BaseException) -> None:
    cause = describe_error(error)
    details = get_user_traceback(error)
    if not isinstance(error, UserError | OSError):
        details = "".join(traceback.format_exception(error))
    try:
        job.write_error_file(f"{cause}\n\n{details}" if details else f"{cause}\n")
    except (OSError, UserError):  # the job's directory may be the cause
        print(f"{job.directory}: {cause}", file=sys.stderr)


def read_failure_cause(job: JobEntry) -> str:
    if job.error_file.exists():
        return job.error_file.read_text(encoding="utf-8").partition("\n")[0]
    return "it ended without a result"


def expand_grid[Value](choices: Collection[Sequence[Value]]) -> Iterator[tuple[Value, ...]]:
    count = math.prod(map(len, choices))
    require(0 < count <= MAX_JOBS, f"a sweep takes 1 to {MAX_JOBS:,} jobs: change the values swept over")
    return itertools.product(*choices)


def plan_jobs(
    batch: Sequence[Sequence[JobSetting]],
    build_spec: Callable[[int, Sequence[JobSetting]], JobSpec],
    varied: Sequence[str],
    first: int = 0,
    merge: bool = True,
) -> list[PlannedJob]:
    """Build each job's spec, dropping settings that apply only to other jobs, such as an order for SGD.

    Jobs that become equal as a result are merged into one, if `merge` is set.
    """
    plans = []
    used_keys: set[str] = set()
    rejections: list[tuple[int, str, InapplicableSettingError]] = []
    for number, settings in enumerate(batch, first):
        name, spec = _format_job_name(number, [each.override for each in settings], varied), None
        with _prefix_errors(name):
            while spec is None:
                try:
                    spec = build_spec(number, settings)
                except InapplicableSettingError as error:
                    if not any(each.key in error.keys for each in settings):
                        raise
                    settings = [each for each in settings if each.key not in error.keys]
                    rejections.append((number, name, error))
        plans.append(PlannedJob(number, tuple(each.override for each in settings), spec))
        unused_keys = ORDER_KEYS if spec.optimizer.name in RULES else ()  # SGD accepts an order of 1
        used_keys.update(each.key for each in settings if each.key not in unused_keys)
    for _, name, rejection in rejections:
        require(rejection.keys & used_keys, f"{name}: {rejection}")
    reduced = {number for number, _, _ in rejections}
    return _merge_duplicates(plans, reduced) if merge and reduced else plans


def _merge_duplicates(plans: Sequence[PlannedJob], reduced: Collection[int]) -> list[PlannedJob]:
    """Keep the first of equal jobs, so that an extended sweep keeps its existing jobs."""
    mergeable = {plan.spec for plan in plans if plan.number in reduced}
    seen = set()
    kept = []
    for plan in plans:
        if plan.spec not in seen:
            kept.append(plan)
        if plan.spec in mergeable:
            seen.add(plan.spec)
    return kept


def _format_job_name(number: int, overrides: Sequence[str], varied: Sequence[str]) -> str:
    """Return the job's name for messages."""
    varying = " ".join(line for line in overrides if get_override_key(line) in varied)
    return f"job {number} ({varying})" if varying else f"job {number}"


def format_directory_name(number: int, overrides: Sequence[str], varied: Sequence[str], digits: int) -> str:
    """Return a name like `07_method=causal,alpha=2over9`, which also names the TensorBoard run."""
    short_keys = [key.rpartition(".")[2] for key in varied]
    parts = []
    for key, value in get_override_values(overrides, varied).items():
        short_key = key.rpartition(".")[2]
        parts.append(f"{short_key if short_keys.count(short_key) == 1 else key}={value}")
    text = re.sub(r"(?<=\d)/(?=\d)", "over", ",".join(parts).replace("'", ""))
    text = re.sub(r"[^\w=,.+-]+", "_", text)
    return f"{number:0{digits}}_{text}".encode()[:MAX_NAME_BYTES].decode(errors="ignore").rstrip("_.")


def get_array_file(root: Path) -> Path:
    """Return the file that holds the ID of the sweep's latest Slurm job array."""
    return root / SLURM_ARRAY_FILE


def run_slurm_command(*command: str) -> subprocess.CompletedProcess[str]:
    """Run squeue or scontrol without the user's filters, such as SQUEUE_PARTITION, which hide jobs."""
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCONTROL_"))
    }
    if "SBATCH_CLUSTERS" in environment:  # query the cluster to which sbatch submits
        environment.setdefault("SLURM_CLUSTERS", environment["SBATCH_CLUSTERS"])
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def query_max_array_size() -> int | None:
    """Return Slurm's MaxArraySize, or None if it is unavailable."""
    if not shutil.which("scontrol"):
        return None
    settings = run_slurm_command("scontrol", "show", "config").stdout
    match = re.search(r"^MaxArraySize\s*=\s*(\d+)", settings, re.MULTILINE)
    return int(match[1]) if match else None


def count_queued_tasks(array: str) -> int | None:
    """Return the number of pending or running tasks, or None if squeue fails."""
    process = run_slurm_command("squeue", "--noheader", "--all", "--array", "--format=%i", f"--jobs={array}")
    if process.returncode and "Invalid job id" not in process.stderr:  # Slurm soon purges a finished job
        return None
    return sum(line.startswith(array) for line in process.stdout.splitlines())  # other lines name a cluster


def require_not_queued(root: Path) -> None:
    """Raise UserError if Slurm tasks use `root`. They outlive the submitting process and its lock."""
    if (path := get_array_file(root)).exists() and shutil.which("squeue"):
        array = path.read_text().strip()
        count = count_queued_tasks(array)
        require(
            count is not None,
            f"squeue cannot say if job {array} still uses {root}: try again, or delete {path}",
        )
        require(not count, f"{root} is in use by Slurm job {array}: wait, or end it with scancel {array}")


def add_user_contender(jobs: Sequence[Settings]) -> list[Settings]:
    """In a comparison, give the user's optimizer, its settings and its label to a separate job only.

    In any other sweep, `optimizer=` replaces the optimizer of every job.
    """
    first_job = jobs[0]
    has_user_optimizer = "optimizer" in first_job or any(job.get("method") == USER_METHOD for job in jobs)
    if first_job.get("experiment") not in COMPARISON_EXPERIMENTS or not has_user_optimizer:
        return list(jobs)
    other_jobs = [
        {key: value for key, value in job.items() if not _is_contender_key(key)}
        for job in jobs
        if job.get("method") != USER_METHOD
    ]
    return _deduplicate_jobs(other_jobs + [job | {"method": USER_METHOD} for job in jobs])


def _is_contender_key(key: str) -> bool:
    return key.lstrip("+~").partition(".")[0] in ("optimizer", "label")


def _deduplicate_jobs(jobs: Sequence[Settings]) -> list[Settings]:
    """Remove duplicates, comparing non-string values, such as arrays, by identity."""
    by_values = {}
    for job in jobs:
        values = tuple((key, value if isinstance(value, str) else id(value)) for key, value in job.items())
        by_values[values] = job
    return list(by_values.values())
