import math
import random

import pytest

from fracbp.search.ask_tell import run_search
from fracbp.search.coordinate_tuner import CoordinateTuner
from fracbp.search.multi_fidelity import plan_screening, select_finalist
from fracbp.search.tuner import Point


def run_recorded(search, compute_error):
    """Return the search's choice, and the error of each point that it evaluated."""
    errors = {}

    def evaluate_points(points):
        assert len(set(points)) == len(points) and not errors.keys() & set(points)
        errors.update({point: compute_error(point) for point in points})
        return [errors[point] for point in points]

    return run_search(search, evaluate_points), errors


def create_error(optimal_lr, optimal_positions=()):
    def compute_error(point):
        distance = math.dist(point.positions, optimal_positions)
        return 1 + 0.02 * math.log2(point.lr / optimal_lr) ** 2 + distance**2

    return compute_error


def tune_in_two_stages(compute_short_error, compute_full_error, positions=(), finalist_count=3):
    _, screened = run_recorded(CoordinateTuner(Point(1.0, positions), 21, 4).tune(), compute_short_error)
    return run_recorded(select_finalist(screened, positions, finalist_count), compute_full_error)[0]


@pytest.mark.parametrize("seed", range(40))
def test_both_stages_spend_their_exact_budget_for_any_errors(seed):
    rng = random.Random(seed)
    positions, budget = (0.2,) * rng.randrange(5), rng.randrange(3, 60)
    start = Point(1.0 if rng.random() < 0.8 or not positions else None, positions)
    failure_probability, finalist_count = rng.choice([0, 0.3, 1]), rng.randint(3, budget)

    def compute_error(point):
        return math.inf if rng.random() < failure_probability else rng.random()

    _, screened = run_recorded(CoordinateTuner(start, budget, rng.choice([2, 4])).tune(), compute_error)
    best, errors = run_recorded(select_finalist(screened, positions, finalist_count), compute_error)
    assert (len(screened), len(errors)) == (budget, finalist_count)
    assert errors[best] == min(errors.values())
    assert all(0 <= position <= 1 for point in screened for position in point.positions)


def test_coordinate_search_combines_improvements_and_keeps_good_defaults():
    compute_error = create_error(0.7, (0.1, 0.45, 0.9, 0.45))
    best, _ = run_recorded(CoordinateTuner(Point(1.0, (0.45,) * 4), 24).tune(), compute_error)
    assert best.positions == pytest.approx((0.1, 0.45, 0.9, 0.45), abs=0.05)


@pytest.mark.parametrize("max_stable_lr", [0.07, 0.3, 0.95, 1.1, 3.5])
def test_a_small_budget_ends_near_the_stability_limit(max_stable_lr):
    def compute_error(point):
        return math.inf if point.lr > max_stable_lr else 1 / point.lr

    best, _ = run_recorded(CoordinateTuner(Point(1.0), 12, 4).tune(), compute_error)
    assert max_stable_lr / 2 < best.lr < max_stable_lr / 1.2


def test_finalists_correct_a_learning_rate_that_the_short_schedule_overestimates():
    assert tune_in_two_stages(create_error(2), create_error(1)).lr == pytest.approx(1, rel=0.15)


def test_finalists_fall_back_to_the_default_hyperparameters():
    best = tune_in_two_stages(create_error(1, (0.1,)), create_error(1, (0.6,)), positions=(0.5,))
    assert best.positions == (0.5,)


def test_finalists_recover_if_the_first_ones_diverge():
    best = tune_in_two_stages(create_error(2), lambda point: math.inf if point.lr > 0.5 else 1.0)
    assert best.lr <= 0.5


@pytest.mark.parametrize(
    ("budget", "allowance", "step_count", "expected"),
    [
        (24, 4.8, 512, (21, 122 / 512, 3)),
        (24, 4.8, 1000, (21, 128 / 1000, 3)),
        (24, 4.8, 6000, (21, 514 / 6000, 3)),
        (24, 9.6, 2400, (19, 581 / 2400, 5)),
        (8, 1.6, 120, (5, 32 / 120, 3)),
        (5, 1.0, 512, None),
        (24, 24.0, 512, None),
    ],
)
def test_the_plan_follows_the_allowance_and_the_minimums(budget, allowance, step_count, expected):
    assert plan_screening(budget, allowance, step_count) == expected
