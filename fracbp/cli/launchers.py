"""Hydra's sweeper and launchers for fracbp."""

__lazy_modules__ = ["fracbp.jobs.job", "fracbp.jobs.recording"]

import copy
import itertools
import signal
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus, env_override
from hydra.experimental.callback import Callback
from hydra.plugins.launcher import Launcher
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, flag_override, read_write

from fracbp.cli.errors import convert_hydra_errors, exit_on_error, format_resume_command, suggest_resume
from fracbp.cli.hydra_config import ComposedJob, Composer, convert_to_container, format_yaml, parse_override
from fracbp.cli.main import Command
from fracbp.cli.output import format_sweep_table, print_dataset_notes
from fracbp.cli.report import print_report_summary
from fracbp.config.builder import convert_setting
from fracbp.config.job import JobSpec
from fracbp.config.loader import nest_settings
from fracbp.errors import UserError, require
from fracbp.file_io import write_text
from fracbp.jobs.execution import train_single_job
from fracbp.jobs.job import check_job
from fracbp.jobs.recording import get_sweep_objective
from fracbp.jobs.sweep import (
    MAX_JOBS,
    JobSetting,
    PlannedJob,
    Sweep,
    add_user_contender,
    describe_error,
    expand_grid,
    plan_jobs,
    read_failure_cause,
    record_failure,
)
from fracbp.storage.directory import Job, check_job_directory, get_override_key, lock_directory
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import REPORT_FILE, read_result
from fracbp.storage.signals import StopRequested

# Sweepers that minimise what the jobs return. Hydra's interface does not say whether one does.
_OPTIMISING_SWEEPERS = ("OptunaSweeper", "AxSweeper", "NevergradSweeper")
_PLUGIN_PREFIX = "hydra_plugins.fracbp_plugins.plugins."
_LOCAL_LAUNCHERS = (".BasicLauncher", ".JoblibLauncher", ".LocalLauncher")


class SweepSession:
    """A sweep in the process that the user started: composes and registers jobs, and prints the summary."""

    def __init__(self, launcher: "SweepLauncher", job_count: int | None) -> None:
        """`job_count` is None if the sweeper sends its jobs in batches."""
        config, command = launcher.config, launcher.command
        self.config, self.is_complete, self.is_remote = config, job_count is not None, launcher.is_remote
        self.validate_specs = launcher.validate_specs
        self.composer = Composer(launcher.context.config_loader, config, command.builder, job_count or 1000)
        report = convert_setting(JobSpec, "report", config.report)
        self.sweep = Sweep(self.composer.root, self.composer.varied, report)
        self.arguments = command.arguments
        self.resume_command = format_resume_command(self.arguments, "hydra.sweep.dir", self.sweep.root)

    def register_jobs(self, batch: Sequence[Sequence[str]], first_number: int) -> list[Job]:
        composed: dict[int, ComposedJob] = {}

        def compose_spec(number: int, settings: Sequence[JobSetting]) -> JobSpec:
            with convert_hydra_errors(self.arguments):
                composed[number] = self.composer.compose([each.override for each in settings], number)
            return composed[number].job.spec

        def get_job_directory(plan: PlannedJob, number: int) -> Path:
            if number == plan.number:
                return composed[number].job.directory
            return self.composer.compose(plan.overrides, number).job.directory

        def format_job_files(plan: PlannedJob, job: Job) -> dict[str, str]:
            return composed[plan.number].replace_job(job).format_hydra_files()

        settings = [[JobSetting(get_override_key(line), line) for line in lines] for lines in batch]
        plans = plan_jobs(settings, compose_spec, self.sweep.varied, first_number, merge=self.is_complete)
        specs = [plan.spec for plan in plans]
        self._require_objective(specs)
        self.validate_specs(specs)
        is_first_batch = not self.sweep.jobs
        jobs = self.sweep.admit_jobs(
            plans, get_job_directory, format_job_files, self.is_complete, self.is_remote
        )
        if is_first_batch:
            print_dataset_notes(specs)
        if not (path := self.sweep.root / "multirun.yaml").exists():
            write_text(path, format_yaml(convert_to_container(self.config)))
        return jobs

    def finish_sweep(self, has_summaries: bool = False) -> None:
        """Print the summary table, write the summary files, and raise UserError if any job failed."""
        sweep = self.sweep
        print(
            format_sweep_table(sweep.root, [job for job in sweep.jobs if job.finished], sweep.varied),
            flush=True,
        )
        if not has_summaries:
            print_report_summary(sweep.write_summaries())
        elif sweep.report and (page := sweep.root / REPORT_FILE).exists():
            print(f"\nReport: {page}", flush=True)
        failed = sweep.failed
        for job in failed:
            print(
                f"{job.directory.relative_to(sweep.root)} failed: {read_failure_cause(job)}", file=sys.stderr
            )
        require(
            not failed,
            f"{len(failed)} of {len(sweep.jobs)} jobs failed: see error.txt in their directories. "
            f"To retry them: {self.resume_command}",
        )

    def _require_objective(self, specs: Sequence[JobSpec]) -> None:
        sweeper = self.config.hydra.sweeper._target_.rpartition(".")[2]
        if sweeper.endswith(_OPTIMISING_SWEEPERS):
            require(
                all(spec.has_validation_rows for spec in specs),
                f"{sweeper} minimises the validation error, and these jobs have no validation set: "
                "add dataset.validation=0.2",
            )


class SweepLauncher(Launcher):
    """Validates and freezes the jobs, trains them through `execute_jobs`, and finishes the sweep."""

    is_remote = False  # whether the jobs run on other machines
    has_summaries = False  # whether the workers have written the sweep's summary files
    session: SweepSession | None = None

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.context, self.command, self.config = hydra_context, cast(Command, task_function), config

    def validate_settings(self, job_count: int | None) -> None:
        """Raise UserError if the launcher cannot run. `job_count` is None if it is unknown."""

    def validate_specs(self, specs: Sequence[JobSpec]) -> None:
        """Raise UserError if the launcher cannot run these jobs."""

    @abstractmethod
    def execute_jobs(self, session: SweepSession, jobs: Sequence[Job]) -> None:
        """Write a result or an error file into the directory of each of `jobs`."""

    def launch_whole_sweep(self, job_overrides: Sequence[Sequence[str]]) -> Sequence[JobReturn]:
        session = self._open_session(len(job_overrides))
        with session.sweep.lock, suggest_resume(session.resume_command):
            returns = self._run_batch(session, job_overrides, 0)
            session.finish_sweep(self.has_summaries)
        return returns

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Run one batch. Sweepers other than fracbp's call this once for each batch."""
        if self.session is None:
            self.session = self._open_session(None)
            self.context.callbacks.callbacks.append(_FinishSweep(self.session))
        with suggest_resume(self.session.resume_command):
            return self._run_batch(self.session, job_overrides, initial_job_idx)

    def has_user_callbacks(self) -> bool:
        """Return whether this launcher must notify a user's callback of each job."""
        return any(name != "fracbp" for name in self.config.hydra.callbacks or ())

    def _open_session(self, job_count: int | None) -> SweepSession:
        self.validate_settings(job_count)
        return SweepSession(self, job_count)

    def _run_batch(
        self, session: SweepSession, batch: Sequence[Sequence[str]], first_number: int
    ) -> Sequence[JobReturn]:
        callbacks = self.context.callbacks
        with self.override_environment():
            jobs = session.register_jobs(batch, first_number)
            returns = [_LazyReturn(job, session.composer.compose_with_hydra) for job in jobs]
            # Composing a full config is slow, so it is done only for a user's callbacks.
            notified = returns if self.has_user_callbacks() else []
            for each in notified:
                callbacks.on_job_start(config=each.config, task_function=self.command)
            for look_jobs in session.sweep.iterate_looks(jobs):
                self.execute_jobs(session, look_jobs)
            for each, job in zip(returns, look_jobs, strict=True):
                each.load_result(job)
            for each in notified:
                callbacks.on_job_end(config=each.config, job_return=each)
        return returns

    def override_environment(self) -> AbstractContextManager[object]:
        return env_override(self.config.hydra.job.env_set)


class PackingLauncher(SweepLauncher):
    """Trains a batch of jobs together, in this process."""

    def execute_jobs(self, session: SweepSession, jobs: Sequence[Job]) -> None:
        session.sweep.train_jobs_locally(jobs)


class _LazyReturn(JobReturn):
    """A job's return value. Its configs are composed on first use."""

    def __init__(self, job: Job, compose_config: Callable[[Sequence[str], int], DictConfig]) -> None:
        self._job, self._compose_config = job, compose_config
        self.overrides, self.working_dir, self.task_name = list(job.overrides), str(job.directory), "main"

    def load_result(self, job: Job) -> None:
        """`job` may have gained seeds since it started."""
        self._job = job
        if self._job.finished:
            self.status, self.return_value = (
                JobStatus.COMPLETED,
                get_sweep_objective(read_result(self._job.directory)),
            )
        else:
            self.status, self.return_value = JobStatus.FAILED, UserError(read_failure_cause(self._job))

    @cached_property
    def config(self) -> DictConfig:
        config = self._compose_config(self._job.overrides, self._job.number)
        config.hydra.runtime.output_dir = str(self._job.directory)
        return config

    @cached_property
    def cfg(self) -> DictConfig:  # type: ignore[override]
        return OmegaConf.masked_copy(self.config, [str(key) for key in self.config if key != "hydra"])

    @cached_property
    def hydra_cfg(self) -> DictConfig:  # type: ignore[override]
        return OmegaConf.masked_copy(self.config, "hydra")


class _FinishSweep(Callback):
    """Finishes the sweep at the end of the multirun, the only sign that a sweeper has no more batches."""

    def __init__(self, session: SweepSession) -> None:
        self.session = session

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        """Exit on an error, which Hydra would turn into a warning."""
        with exit_on_error("fracbp", self.session.arguments), self.session.sweep.lock:
            self.session.finish_sweep()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Pickle as a no-op: launchers send callbacks to their workers, which have no sweep to finish."""
        return Callback, ()


def adapt_launcher(config: DictConfig) -> None:
    """Wrap the configured launcher in a `LauncherAdapter`, unless it is one of fracbp's."""
    launcher = config.hydra.launcher
    if launcher is not None and not launcher._target_.startswith(_PLUGIN_PREFIX):
        with read_write(config.hydra):
            config.hydra.launcher = {
                "_target_": f"{_PLUGIN_PREFIX}LauncherAdapter",
                "_recursive_": False,
                "launcher": launcher,
            }


class AdaptLauncher(Callback):
    """Calls `adapt_launcher`. With any sweeper, only a callback runs before the launcher is created."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        adapt_launcher(config)


class LauncherAdapter(SweepLauncher):
    """Runs frozen jobs through another launcher, such as Hydra's basic, joblib or submitit one.

    Such a launcher composes a job's config only as the job starts, and calls the task function with it.
    It gets a loader that reads no YAML, and a task function that trains the job as it was registered.
    """

    def __init__(self, launcher: DictConfig) -> None:
        self.is_remote = not launcher._target_.endswith(_LOCAL_LAUNCHERS)

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        super().setup(hydra_context=hydra_context, task_function=task_function, config=config)
        with read_write(config.hydra):
            config.hydra.launcher = config.hydra.launcher.launcher  # as the user gave it
        context = HydraContext(cast(ConfigLoader, _FrozenLoader()), hydra_context.callbacks)
        self.launcher = Plugins.instance().instantiate_launcher(context, _train_frozen_job, config)

    def has_user_callbacks(self) -> bool:
        return False  # the wrapped launcher calls them

    def override_environment(self) -> AbstractContextManager[object]:
        return nullcontext()  # the wrapped launcher sets it for each job

    def execute_jobs(self, session: SweepSession, jobs: Sequence[Job]) -> None:
        unfinished = [job for job in jobs if not job.finished]
        if not unfinished:
            return
        errors: list[BaseException | None]
        try:
            returns = self.launcher.launch([[_JobOverride(job)] for job in unfinished], unfinished[0].number)
            errors = [each._return_value if each.status == JobStatus.FAILED else None for each in returns]
        except KeyboardInterrupt:
            hint = f"Once all jobs have stopped, resume with:\n  {session.resume_command}"
            print(f"fracbp: interrupted. {hint}", file=sys.stderr)
            sys.exit(130)
        except Exception as error:  # as when a worker is killed, or the cluster refuses the jobs
            name = self.config.hydra.runtime.choices["hydra/launcher"]
            errors = [UserError(f"hydra/launcher={name} failed ({describe_error(error)})")] * len(unfinished)
        for job, failure in zip(unfinished, errors, strict=True):
            if failure and not job.finished and not job.error_file.exists():
                record_failure(job, failure)


class _JobOverride(str):
    """An override that carries its job, as overrides are the only per-job data sent to a worker."""

    job: Job

    def __new__(cls, job: Job) -> "_JobOverride":
        override = super().__new__(cls, " ".join(job.overrides))
        override.job = job
        return override

    def __reduce__(self) -> tuple[type, tuple[Job]]:
        return _JobOverride, (self.job,)


class _FrozenLoader:
    """Implements the only method of Hydra's config loader that launchers call."""

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[_JobOverride]) -> DictConfig:
        job = sweep_overrides[0].job
        config = OmegaConf.create(nest_settings(job.spec.get_settings()))
        config.hydra = copy.deepcopy(master_config.hydra)
        with flag_override(config.hydra, "readonly", False):
            config.hydra.overrides.task = list(job.overrides)
            config.hydra.sweep.dir = str(job.directory.parent)
            config.hydra.sweep.subdir = job.directory.name
            config.hydra.job.chdir = False  # the job's paths were validated in this working directory
            config.hydra.output_subdir = None  # .hydra/ is written already
        OmegaConf.copy_cache(master_config, config)
        # The cache goes with every copy of the config, and is not shown as a setting.
        OmegaConf.get_cache(config)["fracbp"] = {"job": job}
        return config


def _train_frozen_job(config: DictConfig) -> float | None:
    job: Job = OmegaConf.get_cache(config)["fracbp"]["job"]
    with lock_directory(job.directory):
        check_job_directory(job, alone=False)
        try:
            check_job(job.spec)  # only this machine knows its devices
            train_single_job(job)
        except StopRequested as stop:
            # The checkpoint is saved. submitit's own signal handler requeues the job.
            if stop.received != signal.SIGINT and callable(signal.getsignal(stop.received)):
                signal.raise_signal(stop.received)
            raise
        except Exception as error:
            record_failure(job, error)  # the traceback is here, and the parent may have exited
            raise UserError(describe_error(error)) from None
        FileManifest(job.directory).delete(job.error_file.name)  # present if the wrapped launcher has failed
    return get_sweep_objective(read_result(job.directory))


class CrossProductSweeper(Sweeper):
    """The default sweeper. It launches the jobs of Hydra's basic sweeper, in their order, as one batch."""

    def __init__(self, params: dict[str, str] | None = None) -> None:
        self.params = params or {}

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        adapt_launcher(config)
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> Any:
        assert isinstance(self.launcher, SweepLauncher)
        from_config = [f"{key}={value}" for key, value in self.params.items()]
        return [self.launcher.launch_whole_sweep(expand_sweep_overrides(from_config + arguments))]


def expand_sweep_overrides(arguments: Sequence[str]) -> list[list[str]]:
    """Return each job's overrides. Of two `arguments` with the same key, the later one wins."""
    choices: dict[str, list[str]] = {}
    for override in map(parse_override, arguments):
        key = override.get_key_element()
        if override.is_sweep_override():
            require(
                override.is_discrete_sweep(),
                f"{override.input_line} has no list of values: list them, or use a sweeper that samples",
            )
            # A range may hold billions.
            values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
        else:
            values = [override.get_value_element_as_str()]
        choices[key] = values
    jobs = [dict(zip(choices, values, strict=True)) for values in expand_grid(choices.values())]
    return [[f"{key}={value}" for key, value in job.items()] for job in add_user_contender(jobs)]
