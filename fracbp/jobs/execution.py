"""Trains jobs from the current state of their directories to their results, locally or on Slurm."""

__lazy_modules__ = [
    "fracbp.jobs.job",
    "fracbp.jobs.looks",
    "fracbp.jobs.model_selection",
    "fracbp.jobs.recording",
    "fracbp.jobs.runner",
    "fracbp.jobs.versions",
    "fracbp.monitoring.tensorboard",
    "fracbp.storage.checkpoint",
]

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fracbp.file_io import is_full_disk
from fracbp.jobs.job import check_job
from fracbp.jobs.looks import check_auto_repeats
from fracbp.jobs.model_selection import Replicate
from fracbp.jobs.recording import write_run
from fracbp.jobs.runner import Runner
from fracbp.jobs.versions import resolve_versions
from fracbp.monitoring.tensorboard import TensorBoardMonitor
from fracbp.storage.checkpoint import Checkpoint, delete_checkpoint, merge_checkpoint
from fracbp.storage.directory import (
    Job,
    check_job_directory,
    initialize_job,
    lock_directory,
    read_stored_settings,
)
from fracbp.storage.formats import read_former_data_location
from fracbp.storage.identity import Identity, has_user_code, write_identities
from fracbp.storage.signals import SignalHandler


def train_unfinished_jobs(
    jobs: Sequence[Job], root: Path, signals: SignalHandler
) -> Iterator[tuple[Job, Exception]]:
    """Train the unfinished `jobs`, write each directory as its job ends, and yield the failures.

    Checkpoints stay in `root` until their jobs have finished. A signal raises `StopRequested`.
    """
    by_device = defaultdict(list)
    for job in jobs:
        by_device[job.spec.device].append(job)
    for group in by_device.values():
        directory = root / f".checkpoint-{group[0].number}"
        if unfinished := [job for job in group if not job.finished]:
            locations = [read_former_data_location(job.directory) for job in unfinished]
            checkpoint = Checkpoint(directory, signals, locations)
            yield from _train_jobs(unfinished, checkpoint, signals, with_histograms=len(jobs) == 1)
        if all(job.finished for job in unfinished):
            delete_checkpoint(directory)


def _train_jobs(
    jobs: Sequence[Job], checkpoint: Checkpoint, signals: SignalHandler, with_histograms: bool
) -> Iterator[tuple[Job, Exception]]:
    pending_jobs, specs = [], []
    for job in jobs:
        if remaining_spec := job.get_remaining_spec():
            pending_jobs.append(job)
            specs.append(remaining_spec)
        else:  # all seeds are trained, so only the stored settings change
            yield from _write_job(job, [], device="")
    if not pending_jobs:
        return
    with TensorBoardMonitor(pending_jobs, with_histograms=with_histograms) as monitor:
        runner = Runner(
            specs, checkpoint, show_progress=True, isolate_failures=len(jobs) > 1, monitor=monitor
        )
        for index, job_outcome in runner:
            signals.stop_if_received()
            monitor.end_job(index)
            if isinstance(job_outcome, Exception):
                yield pending_jobs[index], job_outcome
            else:
                yield from _write_job(pending_jobs[index], job_outcome, runner.device_name)


def _write_job(job: Job, replicates: Sequence[Replicate], device: str) -> Iterator[tuple[Job, Exception]]:
    try:
        write_run(job.directory, job.spec, replicates, device)
    except Exception as error:
        if is_full_disk(error):
            raise  # every other job would fail too
        yield job, error


def redistribute_checkpoints(root: Path, shards: Sequence[Sequence[Job]]) -> None:
    """Keep an interrupted sweep's work when its jobs are divided into different `shards`.

    A shard is a range of consecutive jobs, and its checkpoint is named after its first job's number. Each
    checkpoint receives those that covered its jobs before. Call this before any shard starts.
    """
    stored = {
        int(number): state.parent
        for state in root.glob(".checkpoint-*/state.pt")
        if (number := state.parent.name.removeprefix(".checkpoint-")).isdecimal()
    }
    if not stored:
        return
    old_starts = sorted(stored)
    new_starts, merged = set(), set()
    for shard in shards:
        for device in {job.spec.device for job in shard}:  # each device has its own checkpoint
            jobs = [job for job in shard if job.spec.device == device]
            start = jobs[0].number
            indices = {bisect_right(old_starts, job.number) for job in jobs if not job.finished}
            sources = {old_starts[index - 1] for index in indices if index} - {start}
            for source in sorted(sources):
                merge_checkpoint(root / f".checkpoint-{start}", stored[source])
            new_starts.add(start)
            merged |= sources
    is_whole_sweep = shards[0][0].number == 0  # otherwise, a later batch of an adaptive sweeper
    if is_whole_sweep:
        for obsolete in merged - new_starts:
            delete_checkpoint(stored[obsolete])


@contextmanager
def open_job(job: Job) -> Iterator[None]:
    """Check a job that runs alone, then lock its directory."""
    check_auto_repeats([job.spec])
    check_job(job.spec)
    with lock_directory(job.directory):
        yield


def initialize_and_train_job(
    job: Job, create_hydra_files: Callable[[], dict[str, str]] = dict, is_standalone: bool = True
) -> None:
    """Train a job inside `open_job` and write its result. `create_hydra_files` fills `.hydra/`."""
    identities: dict[str, Identity] = {}
    if has_user_code(job.spec):
        stored_jobs = {job.directory: stored} if (stored := read_stored_settings(job.directory)) else {}
        [(spec, identities)] = resolve_versions(job.directory, [job.spec], stored_jobs)
        job = replace(job, spec=spec)
    check_job_directory(job, is_standalone)
    if not job.finished:
        initialize_job(job, create_hydra_files())
    write_identities(job.directory, identities)
    train_single_job(job)


def train_single_job(job: Job) -> None:
    """Train one job, with the checkpoint in its own directory. Raise its error if it fails."""
    with SignalHandler() as signals:
        for _, error in train_unfinished_jobs([replace(job, number=0)], job.directory, signals):
            raise error
