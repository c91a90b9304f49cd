"""Compares a comparison's tuning with full-length tuning of every candidate, in steps and in test accuracy.

python -m scripts.benchmarks.tuning [--seeds 10] [CASE ...]

The reference is `train.revision=3`: 24 candidates in full on each fold, with AdamW's betas and ε fixed.
"""

import argparse
import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from fracbp.api import COMPARISON_SETTINGS, STANDARD_BASELINES
from fracbp.config.builder import build_job_spec
from fracbp.engine.cost_model import count_steps
from fracbp.jobs.model_selection import Replicate
from fracbp.jobs.runner import run_jobs
from scripts.benchmarks.markdown import print_header, print_row

CASES: dict[str, dict[str, Any]] = {
    "mnist": {"dataset": "mnist", "model.hidden": 16, "train.epochs": 2},
    "fashion_mnist": {"dataset": "fashion_mnist", "model.hidden": 16, "train.epochs": 1},
    "mnist_one_fold": {"dataset": "mnist", "model.hidden": 24, "train.epochs": 1, "search.repeats": 1},
}
REFERENCE = {"train.revision": 3}


def count_tuning_steps(replicates: Sequence[Replicate]) -> int:
    return sum(count_steps(trial) for each in replicates for trial, _ in each.trained[:-1])


def list_accuracies(replicates: Sequence[Replicate]) -> list[float]:
    return [100 * each.outcome.metrics["test_accuracy"] for each in replicates]


def main(names: Sequence[str], seed_count: int) -> None:
    columns = "fraction of the steps", "reference accuracy (%)", "accuracy (%)", "difference ± SE", "its SD"
    print_header(f"{seed_count} seeds", "method", *columns)
    for name in names:
        for label, method in STANDARD_BASELINES.items():
            settings = COMPARISON_SETTINGS | CASES[name] | method | {"repeats": seed_count}
            (reference, default), _ = run_jobs([build_job_spec(settings | each) for each in (REFERENCE, {})])
            accuracies = list_accuracies(reference), list_accuracies(default)
            differences = [second - first for first, second in zip(*accuracies, strict=True)]
            std = stdev(differences)
            print_row(
                name,
                label,
                f"{count_tuning_steps(default) / count_tuning_steps(reference):.4f}",
                *(f"{fmean(each):.2f}" for each in accuracies),
                f"{fmean(differences):+.2f} ± {std / math.sqrt(seed_count):.2f}",
                f"{std:.2f}",
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all unless given")
    parser.add_argument("--seeds", type=int, default=10, help="2 or more")
    options = parser.parse_args()
    main(options.cases or list(CASES), options.seeds)
