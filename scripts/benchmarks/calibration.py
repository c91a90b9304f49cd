"""Measures the verdicts' error rates, power and coverage in simulated studies with a known ground truth.

python -m scripts.benchmarks.calibration [--studies 500] [errors power overall resplit]

Each study is a list of `Run` records, which goes through the same functions as a stored comparison.
"""

import argparse
import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy import stats

from fracbp.engine.block_scores import score_prediction_blocks
from fracbp.report.comparison import Verdict, compute_verdict
from fracbp.report.overall import MAX_MARGINS, compute_overall_verdict
from fracbp.report.records import Holdout, Run, SeedResult
from fracbp.report.sequential import SEED_COUNTS, get_next_seed_count
from fracbp.report.statistics import select_metric
from scripts.benchmarks.markdown import print_header, print_row

type Generator = np.random.Generator
type Judge = Callable[[int], Verdict]  # one study's verdict on its first seeds, by their number

FIRST_LOOK, LAST_LOOK = SEED_COUNTS[0], SEED_COUNTS[-1]
BASE_SCORE, CONTROL_DEFICIT = 0.8, 0.3
MARGINS = {"r2": 0.01, "accuracy": 0.003}
FRESH_DATA = Holdout(1000, None)
SETTINGS = {
    "dataset.name": "simulated",
    "search.name": "none",
    "optimizer.name": "sgd",
    "optimizer.lr": "auto",
}


def create_run(
    label: str,
    scores: np.ndarray,
    metric: str = "r2",
    holdout: Holdout = FRESH_DATA,
    validation_errors: np.ndarray | None = None,
    blocks: Sequence[dict[str, list[float]]] = (),
) -> Run:
    """Create a run whose positive control always loses. A score of NaN is a diverged training."""
    seeds = {
        number: SeedResult(
            "diverged" if math.isnan(score) else "ok",
            8,
            0.1,
            {f"test_{metric}": score, "test_error": 1 - score},
            0.0 if validation_errors is None else float(validation_errors[number]),
            positive_control={f"test_{metric}": score - CONTROL_DEFICIT},
            blocks=blocks[number] if blocks else {},
        )
        for number, score in enumerate(scores.tolist())
    }
    side = "contender" if label == "contender" else "baseline"
    deviation = 1.0 if metric == "r2" else None
    return Run(dict(SETTINGS), seeds, deviation, label=label, side=side, majority=0.4, holdout=holdout)


def simulate_pair(
    random: Generator,
    gain: float,
    std: float,
    failure_rate: float = 0.0,
    is_skewed: bool = False,
    seed_count: int = LAST_LOOK,
) -> list[Run]:
    """Simulate fresh data in each seed. `gain` and `std` are those of the differences that did not fail."""
    noise = 1 - random.exponential(size=seed_count) if is_skewed else random.normal(size=seed_count)
    baseline = BASE_SCORE + 0.03 * random.normal(size=seed_count)
    contender = np.where(random.random(seed_count) < failure_rate, np.nan, baseline + gain + std * noise)
    return [create_run("contender", contender), create_run("baseline", baseline)]


def simulate_selection(random: Generator) -> list[Run]:
    """Simulate four equal methods, three of them baselines that noisy validation errors select among."""
    scores = BASE_SCORE + 0.02 * random.normal(size=(4, LAST_LOOK))
    errors = random.normal(size=(4, LAST_LOOK))
    names = "contender", "first", "second", "third"
    return [create_run(name, scores[i], validation_errors=errors[i]) for i, name in enumerate(names)]


def simulate_few_rows(random: Generator, gain: float, metric: str, is_resplit: bool) -> list[Run]:
    """Simulate 36 test rows. The methods differ only on 1% of the population, by `gain` overall."""
    row_count, pool_size = 36, 178 if is_resplit else 36 * LAST_LOOK
    row_gains = (random.random(pool_size) < 0.01) * gain / 0.01
    if is_resplit:
        rows = random.random((LAST_LOOK, pool_size)).argsort(1)[:, :row_count]
    else:
        rows = np.arange(pool_size).reshape(LAST_LOOK, row_count)
    holdout, baseline = Holdout(row_count, pool_size if is_resplit else None), np.full(LAST_LOOK, BASE_SCORE)
    contender = baseline + row_gains[rows].mean(1)
    return [
        create_run("contender", contender, metric, holdout),
        create_run("baseline", baseline, metric, holdout),
    ]


def create_judge(runs: Sequence[Run]) -> Judge:
    @cache
    def judge_seeds(count: int) -> Verdict:
        return compute_verdict([replace(run, seeds={n: run.seeds[n] for n in range(count)}) for run in runs])

    return judge_seeds


@dataclass(frozen=True)
class Policy:
    """How a user adds seeds. `get_next_count` returns None to stop."""

    start: int
    get_next_count: Callable[[Verdict], int | None] = lambda _: None

    def get_last_verdict(self, judge: Judge) -> Verdict:
        verdict = judge(self.start)
        while seed_count := self.get_next_count(verdict):
            verdict = judge(seed_count)
        return verdict


def _add_ten_seeds(verdict: Verdict) -> int | None:
    return verdict.seeds + 10 if verdict.outcome == "undecided" and verdict.seeds < LAST_LOOK else None


def _follow_advice(verdict: Verdict) -> int | None:
    """Return the seed count that the verdict advises. With too few seeds, only its message names one."""
    advice = re.search(r"try repeats=(\d+)", verdict.message)
    return int(advice[1]) if advice else verdict.seeds_needed


POLICIES = {
    "10": Policy(10),
    "60": Policy(60),
    "as advised, from 10": Policy(10, _follow_advice),
    "as advised, from 3": Policy(3, _follow_advice),
    "ten at a time": Policy(10, _add_ten_seeds),
    "auto": Policy(FIRST_LOOK, lambda each: None if each.is_final else get_next_seed_count(each.seeds)),
}


@dataclass(frozen=True)
class Case:
    simulate: Callable[[Generator], list[Run]]
    gain: float  # the true mean difference, as a fraction
    policies: tuple[str, ...] = ("10", "auto")
    metric: str = "r2"

    def is_false(self, outcome: str) -> bool:
        margin = MARGINS[self.metric]
        return {"better": self.gain <= 0, "worse": self.gain >= 0, "equivalent": abs(self.gain) >= margin}[
            outcome
        ]


def _create_few_rows_case(gain: float, metric: str, is_resplit: bool) -> Case:
    return Case(
        partial(simulate_few_rows, gain=gain, metric=metric, is_resplit=is_resplit), gain, metric=metric
    )


_ALL_POLICIES = tuple(name for name in POLICIES if name != "60")
CASES = {
    "no difference": Case(partial(simulate_pair, gain=0, std=0.04), 0, _ALL_POLICIES),
    "no difference, best of 3 baselines": Case(simulate_selection, 0),
    "no difference, exponential noise": Case(partial(simulate_pair, gain=0, std=0.04, is_skewed=True), 0),
    "at the margin": Case(partial(simulate_pair, gain=0.01, std=0.01), 0.01, _ALL_POLICIES),
    "1 point of accuracy, 36 fresh test rows": _create_few_rows_case(0.01, "accuracy", False),
    "1 point of accuracy, 178 re-split rows": _create_few_rows_case(0.01, "accuracy", True),
    "0.01 of R², 36 fresh test rows": _create_few_rows_case(0.01, "r2", False),
    "0.01 of R², 178 re-split rows": _create_few_rows_case(0.01, "r2", True),
    "gains 0.02, diverges in 5% of seeds": Case(
        partial(simulate_pair, gain=0.02, std=0.01, failure_rate=0.05),
        0.95 * 0.02 - 0.05 * BASE_SCORE,
        ("10", "60"),
    ),
}
DECIDED_OUTCOMES = ("better", "worse", "equivalent")


def measure_error_rates(case: Case, studies: int) -> dict[str, dict[str, float]]:
    """Return, for each policy, the rate of each outcome that would be false."""
    counts: dict[str, Counter[str | None]] = {policy: Counter() for policy in case.policies}
    for study in range(studies):
        judge = create_judge(case.simulate(np.random.default_rng(study)))
        for policy in case.policies:
            counts[policy][POLICIES[policy].get_last_verdict(judge).outcome] += 1
    return {
        policy: {outcome: count[outcome] / studies for outcome in DECIDED_OUTCOMES if case.is_false(outcome)}
        for policy, count in counts.items()
    }


def measure_power(effect_size: float, studies: int, std: float = 0.04) -> tuple[float, float, float, float]:
    """Return the power of a 95% t interval at 10 seeds, of the first look and of `auto`, and its seeds."""
    results = []
    for study in range(studies):
        runs = simulate_pair(np.random.default_rng(study), effect_size * std, std)
        first, second = ([run.seeds[n].metrics["test_r2"] for n in range(FIRST_LOOK)] for run in runs)
        low, _ = stats.ttest_rel(first, second).confidence_interval()
        judge = create_judge(runs)
        first_look, last_look = judge(FIRST_LOOK), POLICIES["auto"].get_last_verdict(judge)
        results.append(
            (low > 0, first_look.outcome == "better", last_look.outcome == "better", last_look.seeds)
        )
    return tuple(np.mean(results, axis=0).tolist())


# The distribution of the tasks' true differences, in margins.
TASK_POPULATIONS: dict[str, Callable[[Generator, int], np.ndarray]] = {
    "all 0": lambda random, count: np.zeros(count),
    "normal, mean 1, sd 3": lambda random, count: random.normal(1, 3, count),
    "normal, mean 3, sd 10 (often clipped)": lambda random, count: random.normal(3, 10, count),
    "Student's t, 2 degrees of freedom": lambda random, count: 2 * random.standard_t(2, count),
    "exponential, mean 3": lambda random, count: random.exponential(3, count),
}


def measure_overall_coverage(population: str, studies: int, task_count: int = 7, std: float = 0.02) -> float:
    """Return how often the overall interval covers the population's mean clipped difference."""
    draw, margin = TASK_POPULATIONS[population], MARGINS["r2"]
    truth = np.clip(draw(np.random.default_rng(studies), 10**6), -MAX_MARGINS, MAX_MARGINS).mean()
    covered = 0
    for study in range(studies):
        random = np.random.default_rng(study)
        verdicts = {
            str(task): compute_verdict(simulate_pair(random, margin * gain, std, seed_count=FIRST_LOOK))
            for task, gain in enumerate(draw(random, task_count))
        }
        low, high = compute_overall_verdict(verdicts).interval
        covered += low <= truth <= high
    return covered / studies


ROW_COUNT, TEST_COUNT, FEATURE_COUNT, RESPLIT_SEEDS = 200, 40, 8, 40
type Learner = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]  # each array has one split per seed


def predict_ridge(inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, penalty: float) -> np.ndarray:
    gram = inputs.mT @ inputs + penalty * np.eye(FEATURE_COUNT)
    return (queries @ np.linalg.solve(gram, inputs.mT @ targets[..., None]))[..., 0]


def predict_neighbours(inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    distances = np.square(inputs).sum(2)[:, None] - 2 * queries @ inputs.mT
    return np.take_along_axis(targets[:, None], distances.argpartition(k, axis=2)[..., :k], 2).mean(2)


LEARNER_PAIRS: dict[str, tuple[Learner, Learner]] = {
    "ridge, penalty 1 and 30": (partial(predict_ridge, penalty=1), partial(predict_ridge, penalty=30)),
    "kNN, k = 5 and 10": (partial(predict_neighbours, k=5), partial(predict_neighbours, k=10)),
    "ridge and kNN": (partial(predict_ridge, penalty=1), partial(predict_neighbours, k=5)),
}


def draw_sample(random: Generator, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    inputs = random.normal(size=(*shape, FEATURE_COUNT))
    signal = inputs[..., :4].sum(-1) / 2 + inputs[..., 0] * inputs[..., 1] / 2
    return inputs, signal + 0.5 * random.normal(size=shape)


def predict_test_rows(
    pair: Sequence[Learner], inputs: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Test on each seed's first rows. Return predictions and R² terms, as [learners, seeds, rows]."""
    training = inputs[:, TEST_COUNT:], targets[:, TEST_COUNT:]
    predictions = np.stack([learner(*training, inputs[:, :TEST_COUNT]) for learner in pair])
    actual = targets[:, :TEST_COUNT]
    return predictions, 1 - np.square(predictions - actual) / actual.var(1, keepdims=True)


def compute_clustered_half_width(differences: np.ndarray, rows: np.ndarray) -> float:
    """The 95% half-width under two-way clustering by row and seed (Cameron, Gelbach & Miller)."""
    residuals, seed_count = (differences - differences.mean()) / differences.size, len(differences)
    by_seed = np.square(residuals.sum(1)).sum() * seed_count / (seed_count - 1)
    by_row = np.square(np.bincount(rows.ravel(), residuals.ravel())).sum()
    variance = max(by_seed, by_seed + by_row - np.square(residuals).sum())
    return float(stats.t.ppf(0.975, seed_count - 1) * math.sqrt(variance))


def measure_resplit_coverage(
    name: str, studies: int, truth_batches: int = 200
) -> dict[str, tuple[float, float]]:
    """Return each interval's coverage of the mean difference on fresh samples, and its median half-width."""
    pair, random = LEARNER_PAIRS[name], np.random.default_rng(studies)
    samples = (draw_sample(random, (RESPLIT_SEEDS, ROW_COUNT)) for _ in range(truth_batches))
    truth = np.mean([np.subtract(*predict_test_rows(pair, *sample)[1]).mean() for sample in samples])
    results = []
    for study in range(studies):
        random = np.random.default_rng(study)
        inputs, targets = draw_sample(random, (ROW_COUNT,))
        orders = random.random((RESPLIT_SEEDS, ROW_COUNT)).argsort(1)
        predictions, terms = predict_test_rows(pair, inputs[orders], targets[orders])
        rows, differences = orders[:, :TEST_COUNT], terms[0] - terms[1]
        blocks = zip(*map(partial(_score_blocks, targets), rows, predictions.swapaxes(0, 1)), strict=True)
        runs = [
            create_run(label, scores, holdout=Holdout(TEST_COUNT, ROW_COUNT), blocks=seed_blocks)
            for label, scores, seed_blocks in zip(
                ("contender", "baseline"), terms.mean(2), blocks, strict=True
            )
        ]
        metric, mean = select_metric(runs), differences.mean()
        gain = metric.estimate_gain(metric.get_scores(runs[0]), metric.get_scores(runs[1]))
        half_widths = [
            stats.t.ppf(0.975, RESPLIT_SEEDS - 1) * stats.sem(differences.mean(1)),
            compute_clustered_half_width(differences, rows),
        ]
        intervals = [(mean - each, mean + each) for each in half_widths]
        results.append([*intervals, (gain.low, gain.high), create_judge(runs)(FIRST_LOOK).interval])
    low, high = np.array(results).T
    names = "Student's, 95%", "two-way clustered, 95%", "fracbp, 95%", "verdict at 10 seeds, 97.5%"
    coverage, half_width = ((low <= truth) & (truth <= high)).mean(1), np.median(high - low, axis=1) / 2
    return dict(zip(names, zip(coverage.tolist(), half_width.tolist(), strict=True), strict=True))


def _score_blocks(
    targets: np.ndarray, rows: np.ndarray, predictions: np.ndarray
) -> list[dict[str, list[float]]]:
    test_rows = torch.from_numpy(rows)
    prepared: Any = SimpleNamespace(
        dataset=SimpleNamespace(groups=None, copies=None, classes=None),
        targets=torch.from_numpy(targets)[:, None],
        rows={"test": test_rows},
    )
    return score_prediction_blocks(prepared, [(test_rows, torch.from_numpy(predictions)[:, None])])


def print_error_rates(studies: int) -> None:
    print_header("true difference", "seeds", *(f"false `{outcome}`" for outcome in DECIDED_OUTCOMES))
    for name, case in CASES.items():
        for policy, rates in measure_error_rates(case, studies).items():
            print_row(
                name, policy, *(f"{rates[each]:.1%}" if each in rates else "" for each in DECIDED_OUTCOMES)
            )


def print_power(studies: int) -> None:
    print_header("difference / sd", "95% t interval, 10 seeds", "10 seeds", "repeats=auto", "its mean seeds")
    for effect_size in (0.1, 0.25, 0.5, 1, 2):
        *powers, seed_count = measure_power(effect_size, studies)
        print_row(effect_size, *(f"{power:.1%}" for power in powers), f"{seed_count:.0f}")


def print_overall_coverage(studies: int) -> None:
    print_header("true differences of 7 tasks, in margins", "coverage")
    for population in TASK_POPULATIONS:
        print_row(population, f"{measure_overall_coverage(population, studies):.1%}")


def print_resplit_coverage(studies: int) -> None:
    for index, name in enumerate(LEARNER_PAIRS):
        results = measure_resplit_coverage(name, studies)
        if not index:
            print_header("coverage (half-width)", *results)
        print_row(name, *(f"{coverage:.1%} ({half_width:.3f})" for coverage, half_width in results.values()))


TABLES = {
    "errors": print_error_rates,
    "power": print_power,
    "overall": print_overall_coverage,
    "resplit": print_resplit_coverage,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", choices=list(TABLES), help="all unless given")
    parser.add_argument("--studies", type=int, default=500)
    options = parser.parse_args()
    for table in options.tables or TABLES:
        TABLES[table](options.studies)
