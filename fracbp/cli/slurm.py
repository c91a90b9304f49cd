"""The Slurm launcher, and the task that runs on each node."""

__lazy_modules__ = ["fracbp.engine.scheduler", "fracbp.jobs.job", "tqdm"]

import hashlib
import os
import pickle
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

from filelock import FileLock
from omegaconf import OmegaConf
from tqdm import tqdm

from fracbp.cli.errors import handle_command_errors
from fracbp.cli.launchers import SweepLauncher, SweepSession
from fracbp.cli.report import print_report_summary
from fracbp.config import validation
from fracbp.config.job import JobSpec
from fracbp.engine.scheduler import estimate_total_seconds
from fracbp.errors import UserError, require
from fracbp.jobs.execution import redistribute_checkpoints
from fracbp.jobs.job import create_job_generator
from fracbp.jobs.sweep import (
    SLURM_ARRAY_FILE,
    Sweep,
    count_queued_tasks,
    describe_error,
    get_array_file,
    query_max_array_size,
    read_failure_cause,
    record_failure,
    run_slurm_command,
)
from fracbp.storage.directory import Job, JobEntry
from fracbp.storage.job_list import read_sweep
from fracbp.storage.manifest import FileManifest
from fracbp.storage.signals import SignalHandler, StopRequested

# submitit writes each option into a script, and these SBATCH_ variables would override the script.
_RESERVED_VARIABLES = ("ARRAY_INX", "OUTPUT", "ERROR", "OPEN_MODE", "SIGNAL", "NO_REQUEUE", "WAIT")
_MEMORY_VARIABLES = ("MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU")
_VARIABLES_BY_OPTION = {
    "time": ("TIMELIMIT",),
    "mem": _MEMORY_VARIABLES,
    "mem_per_cpu": _MEMORY_VARIABLES,
    "mem_per_gpu": _MEMORY_VARIABLES,
}


def submit_array(tasks: Sequence[Callable[[], None]], directory: Path, **options: Any) -> str:
    """Submit `tasks` with submitit's `options`, logging to `directory`. Return the array's job ID."""
    import submitit

    directory.mkdir(exist_ok=True)
    executor = submitit.SlurmExecutor(_get_literal_path(directory))
    executor.update_parameters(**options)
    existing_files = set(directory.iterdir())
    try:
        with _unset_conflicting_variables(options | options["additional_parameters"]):
            queued = executor.submit_array(tasks)
    except submitit.core.utils.FailedJobError as error:
        for leftover in set(directory.iterdir()) - existing_files:  # submitit wrote one per task
            leftover.unlink()
        too_many = "job array" in str(error) or "MaxSubmit" in str(error)
        remedy = "lower hydra.launcher.tasks" if too_many else "change the hydra.launcher settings"
        raise UserError(f"Slurm refused the sweep ({error}): {remedy}") from None
    return queued[0].job_id.partition("_")[0]


def _get_literal_path(directory: Path) -> Path:
    """Return `directory`, or a symlink to it if it contains % or \\, which Slurm and submitit expand."""

    def is_literal(path: Path) -> bool:
        return "%" not in str(path) and "\\" not in str(path)

    if is_literal(directory):
        return directory
    digest = hashlib.sha256(os.fsencode(directory)).hexdigest()[:12]
    link = next(filter(is_literal, directory.parents)) / f".fracbp-slurm-{digest}"
    if not link.is_symlink():
        link.symlink_to(directory)
    return link


@contextmanager
def _unset_conflicting_variables(options: dict[str, Any]) -> Iterator[None]:
    """Temporarily unset the SBATCH_ variables that conflict with `options`. Others stay, like the account."""
    suffixes = list(_RESERVED_VARIABLES)
    for option, value in options.items():
        name = option.replace("-", "_")
        if value is not None:
            suffixes += _VARIABLES_BY_OPTION.get(name, [name.upper()])
    names = {f"SBATCH_{suffix}" for suffix in suffixes} & set(os.environ)
    removed = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        os.environ.update(removed)


@dataclass
class SlurmTask:
    """One task of the job array. It reads no configuration, as its specs arrive pickled."""

    root: Path
    numbers: list[int]
    pickled_jobs: bytes  # unpickling imports user code and may fail, so the task does it and records errors
    max_requeues: int

    @classmethod
    def from_jobs(cls, root: Path, jobs: list[Job], max_requeues: int) -> "SlurmTask":
        import cloudpickle  # optional: a dependency of submitit

        try:
            pickled_jobs = cloudpickle.dumps(jobs)
        except (TypeError, pickle.PicklingError) as error:
            raise UserError(
                f"the jobs cannot be sent to Slurm ({error}): "
                "have your Dataset open its files and locks in __getitem__, not keep them as attributes"
            ) from None
        return cls(root, [job.number for job in jobs], pickled_jobs, max_requeues)

    def __call__(self) -> None:
        """Train the jobs. Any failure exits with a non-zero status, which Slurm shows as FAILED."""
        with handle_command_errors("fracbp"), SignalHandler() as signals:
            varied, entries = read_sweep(self.root)
            jobs = self._unpickle_jobs(entries)
            sweep = Sweep(self.root, varied, jobs[0].spec.report, entries)
            try:
                sweep.train(jobs, signals)
            except StopRequested as stop:
                print(f"fracbp: saved on {stop.received.name}", flush=True)
                self._requeue_task(stop.received)
                sys.exit(128 + stop.received)
            except Exception as error:
                for job in jobs:
                    if not job.finished and not job.error_file.exists():
                        record_failure(job, error)
            with FileLock(get_array_file(self.root).with_name("summaries.lock")):
                if all(entry.finished or entry.error_file.exists() for entry in entries):
                    print_report_summary(sweep.write_summaries())
            if failed := [job for job in jobs if not job.finished]:
                raise UserError(
                    f"{len(failed)} jobs failed; job {failed[0].number}: {read_failure_cause(failed[0])}"
                )

    def _unpickle_jobs(self, entries: list[JobEntry]) -> list[Job]:
        try:
            return pickle.loads(self.pickled_jobs)
        except UserError as error:
            failure = error
        except Exception as error:
            failure = UserError(
                f"this node cannot load your code ({describe_error(error)}): restore it, and submit again"
            )
        for entry in entries:
            if entry.number in self.numbers and not entry.finished:
                record_failure(entry, failure)
        raise failure

    def _requeue_task(self, received: signal.Signals) -> None:
        """Requeue after a warning or at the time limit, unless cancelled or requeued by a pre-emption."""
        environment = os.environ
        job = environment["SLURM_JOB_ID"]
        if "SLURM_ARRAY_TASK_ID" in environment:  # the last task's job ID denotes the whole array
            job = f"{environment['SLURM_ARRAY_JOB_ID']}_{environment['SLURM_ARRAY_TASK_ID']}"
        state = _run_scontrol("--oneliner", "show", "job", job).split()
        if received == signal.SIGINT or not {"JobState=RUNNING", "Reason=TimeLimit"} & set(state):
            return
        require(
            int(environment.get("SLURM_RESTART_COUNT", 0)) < self.max_requeues,
            f"requeued {self.max_requeues} times: raise hydra.launcher.timeout_min, and submit again",
        )
        _run_scontrol("requeue", job)
        print(f"fracbp: requeued {job}", flush=True)


def _run_scontrol(*arguments: str) -> str:
    process = run_slurm_command("scontrol", *arguments)
    require(not process.returncode, f"cannot requeue this task ({process.stderr}): submit the sweep again")
    return process.stdout


_MIN_VALUES = {
    "tasks": 1,
    "array_parallelism": 1,
    "timeout_min": 1,
    "cpus_per_task": 1,
    "signal_delay_s": 1,
    "max_requeues": 0,
}
_PASSTHROUGH_OPTIONS = (
    *("partition", "account", "qos", "constraint", "cpus_per_task", "gpus_per_node", "gres"),
    *("array_parallelism", "setup"),
)
MAX_POLL_SECONDS = 30.0  # seconds; a cluster's controller serves many users


class SlurmLauncher(SweepLauncher):
    """Validates and freezes a sweep locally, and submits shards of its jobs as a job array."""

    is_remote = True

    def __init__(self, **settings: Any) -> None:
        self.settings: Any = OmegaConf.to_container(OmegaConf.create(settings), resolve=True)

    def validate_settings(self, job_count: int | None) -> None:
        settings = self.settings
        known = {*_MIN_VALUES, *_PASSTHROUGH_OPTIONS, "wait", "mem_gb", "name", "additional_parameters"}
        for key in settings.keys() - known:
            raise UserError(
                f"hydra.launcher.{key} is unknown: use +hydra.launcher.additional_parameters.{key}"
            )
        for key, minimum in _MIN_VALUES.items():
            validation.check_integer(f"hydra.launcher.{key}", settings[key], minimum)
        if settings["mem_gb"] is not None:
            validation.check_positive("hydra.launcher.mem_gb", settings["mem_gb"])
        validation.check_bool("hydra.launcher.wait", settings["wait"])
        require(
            settings["wait"] or job_count,
            "this sweeper needs each job's result: drop hydra.launcher.wait=false",
        )
        require(
            isinstance(settings["setup"], list), "hydra.launcher.setup takes a list: write it like ['a','b']"
        )
        require(find_spec("submitit"), "hydra/launcher=slurm needs submitit: pip install 'fracbp[slurm]'")
        require(
            shutil.which("sbatch") and shutil.which("srun"),
            "hydra/launcher=slurm finds no sbatch or srun: run it on a cluster's login node, or drop it",
        )
        tasks = min(settings["tasks"], job_count or 1)
        if tasks > 1 and (limit := query_max_array_size()) is not None:
            require(
                tasks <= limit,
                f"hydra.launcher.tasks={settings['tasks']} is over this cluster's MaxArraySize: "
                f"use {max(limit, 1)} or fewer",
            )

    def validate_specs(self, specs: Sequence[JobSpec]) -> None:
        require(
            self.settings["wait"] or not any(spec.has_auto_repeats for spec in specs),
            "repeats=auto submits each batch of seeds after the last has finished: "
            "drop hydra.launcher.wait=false, or give repeats a number",
        )

    def execute_jobs(self, session: SweepSession, jobs: Sequence[Job]) -> None:
        root = session.sweep.root
        log_directory = get_array_file(root).parent
        # Finished jobs count in the split, so that each shard finds its checkpoint again.
        all_shards = split_into_shards(jobs, self.settings["tasks"])
        shards = [shard for shard in all_shards if not all(job.finished for job in shard)]
        if not shards:
            return
        manifest = FileManifest(root)
        manifest.require_replaceable([SLURM_ARRAY_FILE])
        manifest.delete("trials.csv")  # the last task rewrites it
        redistribute_checkpoints(root, all_shards)
        array_id = self._submit_shards(root, shards)
        print(f"Queued Slurm job {array_id}: {len(shards)} tasks, with logs in {log_directory}")
        hint = (
            f"The tasks write all results themselves; scancel {array_id} stops them. "
            f"Afterwards, this shows the table or resumes:\n  {session.resume_command}"
        )
        if not self.settings["wait"]:
            print(hint)
            sys.exit(0)
        try:
            _wait_for_array(array_id, jobs)
        except KeyboardInterrupt:
            print(f"fracbp: no longer waiting. {hint}", file=sys.stderr)
            sys.exit(130)
        if lost := [job for job in jobs if not job.finished and not job.error_file.exists()]:
            cause = f"its task of Slurm job {array_id} crashed or was cancelled: see {log_directory}"
            for job in lost:
                record_failure(job, UserError(cause))
        self.has_summaries = not lost and (root / "trials.csv").exists()

    def _submit_shards(self, root: Path, shards: Sequence[list[Job]]) -> str:
        settings = self.settings
        array_id = submit_array(
            [SlurmTask.from_jobs(root, shard, settings["max_requeues"]) for shard in shards],
            get_array_file(root).parent,
            **{key: settings[key] for key in _PASSTHROUGH_OPTIONS},
            job_name=settings["name"],
            time=settings["timeout_min"],
            mem=settings["mem_gb"] and f"{round(settings['mem_gb'] * 1024)}M",
            # A warning signal at the start would requeue the task indefinitely.
            signal_delay_s=min(settings["signal_delay_s"], 30 * settings["timeout_min"]),
            ntasks_per_node=1,
            srun_args=[f"--cpus-per-task={settings['cpus_per_task']}", "--open-mode=append"],
            stderr_to_stdout=True,
            wckey=None,
            additional_parameters={"requeue": True, **settings["additional_parameters"]},
        )
        FileManifest(root).write(SLURM_ARRAY_FILE, f"{array_id}\n")
        return array_id


def split_into_shards(jobs: Sequence[Job], count: int) -> list[list[Job]]:
    """Return at most `count` shards of about equal cost. Adjacent jobs stay together, as they batch best."""
    if count >= len(jobs):
        return [[job] for job in jobs]
    # Only the first round of each job is known in advance.
    costs = [estimate_total_seconds(next(create_job_generator(job.spec))) for job in jobs]
    shard_cost = sum(costs) / count
    shards: dict[int, list[Job]] = {}
    for job, cost, cumulative_cost in zip(jobs, costs, accumulate(costs), strict=True):
        shards.setdefault(int((cumulative_cost - cost / 2) / shard_cost), []).append(job)
    return list(shards.values())


def _wait_for_array(array_id: str, jobs: Sequence[Job]) -> None:
    unfinished, start_time = list(jobs), time.monotonic()
    layout = "{desc} {n}/{total} jobs|{bar}| {elapsed}, {remaining} left"
    initial_count = sum(job.finished for job in jobs)  # excluded from the time estimate
    with tqdm(total=len(jobs), initial=initial_count, smoothing=0, bar_format=layout, desc="queued") as bar:
        while True:
            tasks = count_queued_tasks(array_id)
            unfinished = [job for job in unfinished if not job.finished]
            bar.set_description_str(
                "Slurm does not respond," if tasks is None else f"{tasks} tasks left,", False
            )
            bar.update(len(jobs) - len(unfinished) - bar.n)
            if tasks == 0:
                return
            time.sleep(min(1 + (time.monotonic() - start_time) / 30, MAX_POLL_SECONDS))
