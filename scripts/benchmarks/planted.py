"""Counts the verdicts of comparisons with a known ground truth, using real training runs.

python -m scripts.benchmarks.planted [--studies 100] [CASE ...]

Each study uses ten distinct seeds.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

import fracbp
from fracbp.report import comparison
from fracbp.report.reading import read_records
from fracbp.report.records import Run
from fracbp.report.statistics import select_metric
from fracbp.rules import Caputo, Grunwald, Rule, State, Step
from scripts.benchmarks.markdown import print_header, print_row

SEEDS = 10
OUTCOMES = ("better", "worse", "equivalent", "undecided")
SMALL = {
    "dataset": "boston",
    "model.hidden": 8,
    "train.epochs": 100,
    "search.repeats": 1,
    "search.budget": 8,
    "device": "cpu",
    "report": False,
}


@dataclass(frozen=True)
class Scaled(Rule):
    factor: float = 1.0

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        return self.factor * gradient, {}


@dataclass(frozen=True)
class EarlyStoppedSGD(Rule):
    """SGD that updates only during the first 5% of the steps."""

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        return torch.where(step.progress <= 0.05, gradient, 0.0), {}


# This eps dominates the weights, so the multiplier only decays from 7 to 0.04 as the order changes.
HIDDEN_SCHEDULE = Caputo(alpha=0.8, final_alpha=1.3, terminal="zero", eps=1e4)
CONSTANT_LR = {"train.schedule": "constant", "train.warmup": 0, "train.batch_size": 16, "train.epochs": 10}


def create_badly_scaled_dataset() -> TensorDataset:
    """Create four equally important features with scales from 0.03 to 3. Torch data sets are not rescaled."""
    factors = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(factors * torch.tensor([0.03, 0.1, 1.0, 3.0]), factors.sum(1, keepdim=True) / 2)


def create_datasets_with_large_test_set() -> tuple[TensorDataset, TensorDataset]:
    """Create 400 training and 2,000 test rows. Boston's rows barely resolve a difference of one margin."""
    inputs = torch.randn(2400, 4, generator=torch.Generator().manual_seed(0))
    targets = inputs.sum(1, keepdim=True) / 2 + inputs[:, :1].abs()
    return TensorDataset(inputs[:400], targets[:400]), TensorDataset(inputs[400:], targets[400:])


@dataclass(frozen=True)
class Case:
    """Each contender is compared separately with SGD, and with its step-size-matched control, if any."""

    contenders: dict[str, Any]
    settings: Callable[[], dict[str, Any]] = dict


CASES = {
    "itself": Case({"SGD itself": Scaled(), "SGD × 1,000": Scaled(1000), "SGD × 0.001": Scaled(0.001)}),
    "crippled": Case({"crippled SGD": EarlyStoppedSGD()}),
    "schedule": Case(
        {"a hidden schedule": HIDDEN_SCHEDULE},
        lambda: CONSTANT_LR | {"dataset": create_datasets_with_large_test_set()},
    ),
    "scaling": Case(
        {"Adam on badly scaled inputs": "adam", "a long memory on them": Grunwald(-0.9, "full")},
        lambda: {"dataset": create_badly_scaled_dataset(), "train.batch_size": "full"},
    ),
}


def count_verdicts(case: Case, studies: int, **changes: Any) -> dict[str, Counter[str | None]]:
    """Count outcomes. With no margin, a verdict says whether the interval excludes 0, at any effect size."""
    settings = SMALL | case.settings() | {"repeats": SEEDS * studies} | changes
    with TemporaryDirectory() as directory:
        fracbp.compare(case.contenders, settings, {"SGD": "sgd"}, directory)
        *contenders, baseline = read_records(Path(directory)).runs
    counts = {}
    for run in contenders:
        pairs = [[_select_study(run, index), _select_study(baseline, index)] for index in range(studies)]
        counts[f"{run.label}"] = Counter(comparison.compute_verdict(pair).outcome for pair in pairs)
        counts[f"{run.label}, with no margin"] = Counter(
            comparison.compute_verdict(pair, 0.0).outcome for pair in pairs
        )
        paired = [
            pairing
            for pair in pairs
            for pairing in comparison.pair_with_controls(pair, select_metric(pair)).values()
        ]
        if paired:
            counts[f"{run.label}, against its control"] = Counter(pairing.outcome for pairing in paired)
    return counts


def _select_study(run: Run, index: int) -> Run:
    return replace(run, seeds={seed: result for seed, result in run.seeds.items() if seed // SEEDS == index})


def main(names: Sequence[str], studies: int) -> None:
    print_header(f"of {studies} studies", *OUTCOMES)
    for name in names:
        for label, counts in count_verdicts(CASES[name], studies).items():
            print_row(label, *(counts[outcome] for outcome in OUTCOMES))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all unless given")
    parser.add_argument("--studies", type=int, default=100)
    options = parser.parse_args()
    main(options.cases or list(CASES), options.studies)
