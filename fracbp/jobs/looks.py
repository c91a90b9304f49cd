"""`repeats=auto`: decides how many seeds each task of a comparison has at each look.

A look is an interim analysis of the verdicts. `fracbp.report.sequential` has their seed counts and error
rates. The only state is `repeats` in `sweep.json`, so a killed comparison resumes at its current look.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fracbp.config.data import DataSpec
from fracbp.config.job import JobSpec
from fracbp.errors import require
from fracbp.report import labels
from fracbp.report.comparison import compute_verdict
from fracbp.report.reading import read_records
from fracbp.report.records import Run
from fracbp.report.sequential import MIN_SEED_COUNT, SEED_COUNTS, get_next_seed_count
from fracbp.storage.directory import Job
from fracbp.storage.job_list import read_listed_settings


def check_auto_repeats(specs: Sequence[JobSpec], is_complete: bool = True) -> None:
    """Raise UserError if a job has `repeats=auto`, unless `specs` are a whole comparison."""
    if not any(spec.has_auto_repeats for spec in specs):
        return
    require(
        is_complete,
        "repeats=auto needs all jobs at once, and this sweeper sends batches: drop hydra/sweeper, "
        "or give repeats a number",
    )
    require(
        all(spec.has_auto_repeats and spec.seed == specs[0].seed for spec in specs),
        "repeats=auto gives all methods the same seeds: do not vary seed or repeats between jobs",
    )
    runs_by_task = defaultdict(list)
    for spec in specs:
        runs_by_task[spec.dataset].append(Run(spec.get_settings(), {}, side=spec.side))
    require(
        all(all(labels.split_by_side(runs)) for runs in runs_by_task.values()),
        "repeats=auto adds seeds until a verdict is decided, which needs a contender and a baseline on each "
        "task: use experiment=compare or fracbp.compare, or give repeats a number",
    )


def resume_look(root: Path, jobs: Sequence[Job]) -> list[Job]:
    """Give the jobs of each task the most seeds that one of them has in `root`, or else the first look's."""
    listed = read_listed_settings(root)
    seed_counts: dict[DataSpec, int] = {}
    for job in jobs:
        # Even a few seeds have spent the first look, so they must not grow to its seed count.
        if job.directory in listed and (count := listed[job.directory]["repeats"]) >= MIN_SEED_COUNT:
            seed_counts[job.spec.dataset] = max(seed_counts.get(job.spec.dataset, 0), count)
    return [_replace_repeats(job, seed_counts.get(job.spec.dataset, SEED_COUNTS[0])) for job in jobs]


def plan_next_look(root: Path, jobs: Sequence[Job]) -> list[Job]:
    """Print the verdicts of the finished `jobs`, and return the jobs with more seeds where one is open."""
    seed_counts = {job.directory: job.spec.repeats for job in jobs}
    summaries = []
    for task, runs in labels.group_by_dataset(read_records(root).runs).items():
        directories = [directory for run in runs for directory in run.directories]
        verdict, seed_count = compute_verdict(runs), seed_counts[directories[0]]
        summary = f"{task}, {seed_count} seeds: {verdict.outcome or 'no verdict'}"
        if verdict.outcome and not verdict.is_final and (next_count := get_next_seed_count(seed_count)):
            seed_counts |= dict.fromkeys(directories, next_count)
            summary += f", continuing to {next_count}"
        summaries.append(summary)
    print(f"repeats=auto: {'; '.join(summaries)}.", file=sys.stderr, flush=True)
    return [_replace_repeats(job, seed_counts[job.directory]) for job in jobs]


def _replace_repeats(job: Job, repeats: int) -> Job:
    return replace(job, spec=replace(job.spec, repeats=repeats))
