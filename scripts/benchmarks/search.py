"""The default search against Optuna's TPE and random search, over the width and the learning rate.

    python -m scripts.benchmarks.search dataset=wine repeats=10 search.max_hidden=128

In each seed, a peer gets as many candidates as the default search tried, on the same folds. It samples the
width log-uniformly up to `search.max_hidden`, and the lr between 1/64 and 8 times the tuner's initial one.
It selects the lowest validation error, whereas fracbp selects the smallest equivalent width and a stable lr.
So the table has both the lowest error that each found, and the test error of each one's selection.
"""

import math
import sys
from dataclasses import dataclass, replace
from itertools import accumulate
from statistics import fmean

import yaml

from fracbp.config.builder import build_job_spec
from fracbp.config.job import JobSpec
from fracbp.config.optimizer import GradientOptimizerSpec
from fracbp.config.trial import Trial, TrialGenerator, TrialResult
from fracbp.data.loading import fit_spec_to_seed
from fracbp.engine import scheduler
from fracbp.engine.scheduler import estimate_total_seconds
from fracbp.jobs.model_selection import (
    Candidate,
    Tuning,
    create_final_trial,
    create_tuning_trials,
)
from fracbp.jobs.runner import run_jobs
from fracbp.report.statistics import estimate_mean
from fracbp.search.ask_tell import merge_searches, run_search
from fracbp.torch_runtime import select_devices

PEERS = {"TPE": "TPESampler", "random": "RandomSampler"}  # Optuna's classes
FAILURE_ERROR = 1e30  # Optuna's model needs finite errors


@dataclass
class SearchResult:
    """The candidates and the final result of one seed's search."""

    tried: list[Candidate]
    final: TrialResult

    @property
    def lowest_errors(self) -> list[float]:
        """The lowest validation error after each candidate."""
        return list(accumulate((candidate.error for candidate in self.tried), min))


def run_peer_search(job: JobSpec, seed: int, budget: int, peer: str) -> TrialGenerator[SearchResult]:
    import optuna  # it comes with the benchmark extra

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    assert isinstance(job.optimizer, GradientOptimizerSpec)
    initial_lr = Tuning(job.optimizer, job.search).start.lr
    assert initial_lr, "optimizer.lr must be auto"
    study = optuna.create_study(sampler=getattr(optuna.samplers, PEERS[peer])(seed=seed))
    seed_job = replace(job, dataset=fit_spec_to_seed(job.dataset, seed))
    tried = []
    for _ in range(budget):
        trial = study.ask()
        width = trial.suggest_int("hidden", 2, job.search.max_hidden, log=True)
        lr = trial.suggest_float("lr", initial_lr / 64, initial_lr * 8, log=True)
        candidate = Candidate(width, job.optimizer.replace_lr(lr))
        candidate.folds = yield create_tuning_trials(seed_job, seed, width, candidate.optimizer)
        study.tell(trial, min(candidate.error, FAILURE_ERROR))
        tried.append(candidate)
    best = min(tried, key=lambda candidate: candidate.error)
    [final] = yield [create_final_trial(seed_job, seed, best.width, best.optimizer)]
    return SearchResult(tried, final)


def format_row(name: str, searches: list[SearchResult], references: list[SearchResult]) -> str:
    lowest_errors = [search.lowest_errors[-1] for search in searches]
    tests = [search.final.metrics["test_error"] for search in searches if search.final.status == "ok"]
    test = fmean(tests) if tests else math.nan
    text = f"{name:8}{fmean(lowest_errors):11.4g}{test:9.4g}{len(searches) - len(tests):8}"
    if searches is references:
        return text
    pairs = zip(lowest_errors, references, strict=True)
    delta = estimate_mean([peer_error - search.lowest_errors[-1] for peer_error, search in pairs])
    halfway = fmean(search.lowest_errors[len(search.lowest_errors) // 2] for search in references)
    return f"{text}   {delta.mean:+.2g} ({delta.low:+.2g} to {delta.high:+.2g}); ours at half: {halfway:.4g}"


def main() -> None:
    pairs = (argument.split("=", 1) for argument in sys.argv[1:])
    job = build_job_spec({key: yaml.safe_load(value) for key, value in pairs})

    def run_trials(trials: list[Trial]) -> list[TrialResult]:
        return scheduler.train_trials(trials, select_devices(job.device, estimate_total_seconds(trials)))

    [replicates], _ = run_jobs([job])
    references = [SearchResult(replicate.tried, replicate.outcome) for replicate in replicates]
    print(
        f"{job.repeats} seeds, with {fmean(len(search.tried) for search in references):.1f} candidates each"
    )
    print(f"{'':8}{'validation':>11}{'test':>9}{'failed':>8}   the peer's validation error minus ours")
    print(format_row("fracbp", references, references), flush=True)
    for peer in PEERS:
        searches = (run_peer_search(job, run.seed, len(run.tried), peer) for run in replicates)
        print(format_row(peer, run_search(merge_searches(searches), run_trials), references), flush=True)


if __name__ == "__main__":
    main()
