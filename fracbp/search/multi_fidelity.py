"""Multi-fidelity tuning: screens candidates on short schedules, then trains a few finalists in full."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from fracbp.search.ask_tell import AskTellGenerator
from fracbp.search.coordinate_tuner import is_new_point, iterate_nearby_lrs
from fracbp.search.tuner import Errors, Point, is_stable, select_best_stable

MIN_FINALIST_COUNT = 3
MIN_FIDELITY = 1 / 12
MIN_SCREENING_STEPS = 32
# A few dozen steps hide what acts slowly, such as β₂ and weight decay. A schedule reaches one of these two.
SUFFICIENT_STEPS, SUFFICIENT_FIDELITY = 128, 0.24
FINALIST_LR_FACTOR = 2  # a further finalist's lr is within this factor of the best one's
FAILURE_LR_DIVISOR = 4  # of the lowest lr so far, if every finalist has failed


class Screening(NamedTuple):
    candidate_count: int
    fidelity: float  # the length of its schedules, as a fraction of the full length
    finalist_count: int


def plan_screening(budget: int, allowance: float, step_count: int) -> Screening | None:
    """Divide `budget` candidates between screening and finalists. Return None if all are trained in full.

    Args:
        allowance: The total cost, in full trainings. About half goes to the finalists. The minimums of this
            module take precedence over it.
        step_count: The length of a full training.
    """
    finalist_count = max(MIN_FINALIST_COUNT, round(allowance / 2))
    candidate_count = budget - finalist_count
    if candidate_count < finalist_count:
        return None
    fidelity = max((allowance - finalist_count) / candidate_count, MIN_FIDELITY)
    sufficient_count = min(SUFFICIENT_STEPS, SUFFICIENT_FIDELITY * step_count)
    short_step_count = math.floor(max(fidelity * step_count, sufficient_count, MIN_SCREENING_STEPS))
    if short_step_count >= step_count:
        return None
    return Screening(candidate_count, short_step_count / step_count, finalist_count)


def select_finalist(
    screened: Errors, default_positions: tuple[float, ...], finalist_count: int
) -> AskTellGenerator[Point, float, Point]:
    """Evaluate `finalist_count` points at full length, and return the one with the lowest error.

    Short schedules favour high learning rates and low momenta, so the best few of `screened` would all share
    that bias. Instead, its best point meets the best one with the default hyperparameters, and the other
    finalists vary the learning rate of whichever leads, downwards first.
    """
    defaults = {point: error for point, error in screened.items() if point.positions == default_positions}
    first_points = dict.fromkeys(map(select_best_stable, (screened, defaults)))
    errors: dict[Point, float] = {}
    while remaining := finalist_count - len(errors):
        points = [] if errors else list(first_points)
        proposals = _propose_finalists(screened, errors or {points[0]: 0.0})
        new_points = (point for point in proposals if is_new_point(point, [*errors, *points]))
        points += list(islice(new_points, math.ceil(remaining / 2) - len(points)))
        errors.update(zip(points, (yield points), strict=True))
    return min(errors, key=lambda point: (errors[point], point.lr or 0))


def _propose_finalists(screened: Errors, errors: Errors) -> Iterator[Point]:
    """Yield points near the best of `errors`. A higher lr must have been stable in `screened`."""
    best = min(errors, key=lambda point: (errors[point], point.lr or 0))
    if best.lr is None:
        yield from sorted(screened, key=screened.__getitem__)
        return
    if math.isinf(errors[best]):
        best = best.scale_lr(1 / FAILURE_LR_DIVISOR)
    similar_errors = [error for point, error in screened.items() if point.positions == best.positions]
    for point in iterate_nearby_lrs(best, FINALIST_LR_FACTOR):
        if (point.lr or 0) <= (best.lr or 0) or is_stable(point, {**screened, point: min(similar_errors)}):
            yield point
