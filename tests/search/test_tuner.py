import math
import random

import pytest

from fracbp.config.optimizer import Range
from fracbp.search.ask_tell import run_search
from fracbp.search.tuner import Point, Tuner, select_best_stable


def run_tuner(compute_error, budget, start=Point(1.0), method=Tuner.tune):  # noqa: B008
    evaluated = []

    def evaluate_points(points):
        evaluated.extend(points)
        return list(map(compute_error, points))

    return run_search(method(Tuner(start, budget)), evaluate_points), evaluated


def create_quadratic_error(optimal_lr, optimal_positions=()):
    def compute_error(point):
        distances = [
            position - optimum for position, optimum in zip(point.positions, optimal_positions, strict=True)
        ]
        return 1 + 0.02 * math.log2(point.lr / optimal_lr) ** 2 + sum(d**2 for d in distances)

    return compute_error


@pytest.mark.parametrize("seed", range(40))
def test_tuner_spends_its_exact_budget_for_any_errors(seed):
    rng = random.Random(seed)
    hyperparameter_count, budget = rng.randrange(4), rng.randrange(3, 60)
    failure_probability = rng.choice([0, 0.3, 1])
    start = Point(
        1.0 if rng.random() < 0.8 or not hyperparameter_count else None, (0.2,) * hyperparameter_count
    )
    best, evaluated = run_tuner(
        lambda _: math.inf if rng.random() < failure_probability else rng.random(), budget, start
    )
    assert len(evaluated) == len(set(evaluated)) == budget
    assert best in evaluated
    assert all(0 <= position <= 1 for point in evaluated for position in point.positions)


@pytest.mark.parametrize("optimal_lr", [1e-3, 0.3, 1000])
def test_tuner_finds_an_lr_far_from_its_start(optimal_lr):
    best, _ = run_tuner(create_quadratic_error(optimal_lr), 24)
    assert optimal_lr / 1.5 < best.lr < optimal_lr * 1.5


@pytest.mark.parametrize("position", [0.05, 0.5, 0.9])
def test_tuner_finds_a_hyperparameter_jointly_with_the_lr(position):
    compute_error = create_quadratic_error(0.3, [position])
    best, _ = run_tuner(compute_error, 24, Point(1.0, (0.125,)))
    assert compute_error(best) < 1.02


@pytest.mark.parametrize("max_stable_lr", [0.01, 0.7, 1.1, 5])
@pytest.mark.parametrize("unstable_error", [math.inf, 10])
@pytest.mark.parametrize(
    ("budget", "method"),
    [(20, Tuner.tune), (None, Tuner.find_lr_range), (None, lambda tuner: tuner.confirm_start(lambda: False))],
)
def test_tuner_stays_below_the_stability_limit_where_the_error_is_lowest(
    max_stable_lr, unstable_error, budget, method
):
    def compute_error(point):
        if point.lr > max_stable_lr:
            return unstable_error + point.lr
        return 1 - 0.05 * math.log2(point.lr / max_stable_lr)

    best, _ = run_tuner(compute_error, budget, method=method)
    assert max_stable_lr / 8 < best.lr <= max_stable_lr / 1.2


def test_failure_at_distant_hyperparameters_does_not_affect_stability():
    near, far = Point(1.0, (0.1,)), Point(1.1, (0.9,))
    errors = {near: 1.0, far: math.inf, Point(1.5, (0.1,)): 1.1, Point(0.5, (0.1,)): 1.2}
    assert select_best_stable(errors) == near
    assert select_best_stable(errors | {Point(1.1, (0.2,)): math.inf}).lr == 0.5


@pytest.mark.parametrize(
    ("low", "high", "middle"), [(-0.9, 0.9, 0), (1e-5, 0.1, 1e-3), (0.9, 0.999, 0.99), (0.2, 1, 0.6)]
)
def test_range_infers_its_scale_from_its_bounds(low, high, middle):
    value_range = Range(low, high)
    values = [value_range.denormalize(position) for position in (0, 0.5, 1)]
    assert values == pytest.approx([low, middle, high])
    assert value_range.normalize(middle) == pytest.approx(0.5)
