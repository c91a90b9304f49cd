"""Estimates a comparison's CPU time before it trains."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from fracbp.config.job import JobSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.scheduler import estimate_total_seconds
from fracbp.jobs.job import create_job_generator, get_checked_width
from fracbp.jobs.model_selection import create_final_trial, get_initial_optimizer
from fracbp.search.ask_tell import run_search
from fracbp.storage.directory import Job

MIN_PRINTED_SECONDS = 120
# The cost model omits updates, evaluation and set-up. Three comparisons took 1.6, 2.9 and 4.1 times its sum.
OVERHEAD_FACTOR = 2.5
MAX_TRAININGS_PER_SEED = 100  # about the most that a default comparison's method takes, at full length
MAX_JOB_COUNT = 1000  # listing the trials of more jobs would itself take minutes


def print_time_estimate(jobs: Sequence[Job]) -> None:
    """Print the time that the untrained seeds of a long comparison take. Print nothing for other sweeps."""
    if len(jobs) > MAX_JOB_COUNT or not any(job.spec.side for job in jobs):
        return
    specs = [spec for job in jobs if (spec := job.get_remaining_spec())]
    final_seconds = OVERHEAD_FACTOR * sum(map(_estimate_final_seconds, specs))
    if MAX_TRAININGS_PER_SEED * final_seconds < MIN_PRINTED_SECONDS:  # too short to list the trials for
        return
    seconds = OVERHEAD_FACTOR * sum(map(estimate_job_seconds, specs))
    if seconds >= MIN_PRINTED_SECONDS:
        cores = torch.get_num_threads()
        parallel = f", or {format_duration(seconds / cores)} on {cores} cores" * (cores > 1)
        may_use_gpu = any(spec.device.startswith("cuda") for spec in specs) or (
            specs[0].device == "auto" and torch.cuda.is_available()
        )
        text = f"{format_duration(seconds)} on one CPU core{parallel}{', and less on a GPU' * may_use_gpu}"
        print(f"Estimated training time: roughly {text}.", file=sys.stderr, flush=True)


def estimate_job_seconds(spec: JobSpec) -> float:
    """Sum the cost model over the trials that one seed requests if all score equally, times `repeats`."""
    requested: list[Trial] = []

    def create_placeholders(trials: list[Trial]) -> list[TrialResult]:
        requested.extend(trials)
        metrics = defaultdict(lambda: 1.0, best_epoch=float(spec.train.epochs))
        return [TrialResult("ok", 1.0, metrics, [1], {"ratio": [1.0]})] * len(trials)

    run_search(create_job_generator(replace(spec, repeats=1)), create_placeholders)
    return spec.repeats * estimate_total_seconds(list(dict.fromkeys(requested)))


def _estimate_final_seconds(spec: JobSpec) -> float:
    trial = create_final_trial(spec, spec.seed, get_checked_width(spec), get_initial_optimizer(spec))
    return spec.repeats * estimate_total_seconds([trial])


def format_duration(seconds: float) -> str:
    """Return two significant digits at most, in minutes or in hours."""
    value, unit = (seconds / 3600, "h") if seconds >= 2 * 3600 else (seconds / 60, "min")
    return f"{max(1, round(float(f'{value:.2g}'))):,} {unit}"
