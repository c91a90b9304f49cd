"""Tunes the learning rate and other hyperparameters within a budget, avoiding the edge of stability.

The lowest error often occurs at the last learning rate before divergence. There the result depends on
rounding, and the final model, with its different training set, may diverge although its folds did not.
"""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Self

from fracbp.search.ask_tell import AskTellGenerator

MIN_STABLE_LR_RATIO = 1.2  # a stable point has a neighbour that trains well at this lr ratio or more
STABILITY_TEST_FACTOR = 1.25  # a promising point is retried at this multiple of its lr, to find one
MAX_NEIGHBOUR_LR_RATIO = 2.0  # errors beyond this multiple of a point's lr do not affect its stability
INSTABILITY_RATIO = 1.5  # a neighbour with this multiple of a point's error makes the point unstable
MAX_NEIGHBOUR_DISTANCE = 0.3  # between neighbours, as a fraction of each hyperparameter's range
INITIAL_GRID_SPAN = 8  # the initial grid runs from the initial lr over this divisor to one step above that lr
MAX_DOUBLINGS = 30  # of the initial lr, and as many halvings


@dataclass(frozen=True)
class Point:
    lr: float | None  # the learning rate, or None if it is not tuned
    positions: tuple[float, ...] = ()  # each tuned hyperparameter, normalised to [0, 1] within its range

    def scale_lr(self, factor: float) -> Self:
        return self if self.lr is None else replace(self, lr=self.lr * factor)


Errors = Mapping[Point, float]


def scale_error(error: float, ratio: float) -> float:
    """Return an error that is worse by `ratio`, or better below 1. A maximised metric's error is negative."""
    return error * ratio if error >= 0 else error / ratio


def select_best_stable(errors: Errors) -> Point:
    """Return the stable point with the lowest error, then the lowest lr. With none stable, consider all."""
    stable_points = [point for point in errors if is_stable(point, errors)]
    return min(stable_points or errors, key=lambda point: (errors[point], point.lr or 0))


def is_stable(point: Point, errors: Errors) -> bool:
    if math.isinf(errors[point]):
        return False
    if point.lr is None:
        return True
    for lr_ratio, error in _list_higher_lr_neighbours(point, errors):
        if lr_ratio <= MAX_NEIGHBOUR_LR_RATIO and error > scale_error(errors[point], INSTABILITY_RATIO):
            return False
        if lr_ratio >= MIN_STABLE_LR_RATIO:
            return True
    return False


def is_tested_above(point: Point, errors: Errors) -> bool:
    neighbours = _list_higher_lr_neighbours(point, errors)
    return any(MIN_STABLE_LR_RATIO <= lr_ratio < MAX_NEIGHBOUR_LR_RATIO for lr_ratio, _ in neighbours)


def _list_higher_lr_neighbours(point: Point, errors: Errors) -> list[tuple[float, float]]:
    """Return (lr ratio, error) for each neighbour of `point` with a higher lr, nearest first."""
    neighbours = []
    for other, error in errors.items():
        pairs = zip(point.positions, other.positions, strict=True)
        is_neighbour = all(abs(a - b) <= MAX_NEIGHBOUR_DISTANCE for a, b in pairs)
        if is_neighbour and point.lr and other.lr and other.lr > point.lr:
            neighbours.append((other.lr / point.lr, error))
    return sorted(neighbours)


@dataclass
class Tuner:
    """An ask-and-tell search that yields points and is sent their errors, which are infinite for failures.

    It brackets the learning rate on a grid, spreads half of the remaining budget evenly over that range and
    the `auto` hyperparameters, and spends the rest in a shrinking region around the best point.
    """

    start: Point
    budget: int | None = None  # None: as many points as bracketing the learning rate takes
    step: float = 2  # the ratio of adjacent learning rates on the grid
    margin: float = 0.0  # the grid extends only past a point that cut the error by more than this fraction
    errors: dict[Point, float] = field(default_factory=dict)
    alternative_start: Point | None = None  # also evaluated; the grid is centred on the better of the two

    def tune(self, seed: int = 0) -> AskTellGenerator[Point, float, Point]:
        """Spend the budget. `seed` varies the sampled values, so that no one design favours a method."""
        yield from self._bracket_initial_lr()
        design = _generate_quasi_random_points(len(self.start.positions), seed)
        size = 1.0
        while remaining := self._count_remaining():
            point_count = min(remaining, max(2, math.ceil(remaining / 2)))
            best = select_best_stable(self.errors)
            samples = [self._sample_near(best, offsets, size) for offsets in islice(design, point_count)]
            is_exploring = size == 1 and self.start.positions
            points = samples if is_exploring else [*self._propose_stability_test(), *samples]
            yield from self._evaluate_points(points, point_count)
            size /= 2
        return select_best_stable(self.errors)

    def find_lr_range(self) -> AskTellGenerator[Point, float, Point]:
        """Bracket the learning rate without refining it. Used for the first of several widths."""
        yield from self._bracket_lr(-1, 0)
        yield from self._evaluate_points(self._propose_stability_test())
        return select_best_stable(self.errors)

    def confirm_start(
        self, is_enough: Callable[[], bool], is_too_high: Callable[[], bool] = lambda: False
    ) -> AskTellGenerator[Point, float, Point]:
        """Evaluate a `start` that is probably good, then search as `is_too_high` and `is_enough` direct."""
        yield from self._evaluate_points([self.start])
        if math.isinf(self.errors[self.start]) or is_too_high():
            yield from self._bracket_lr(-2, 0)
        elif not is_enough():
            yield from self._bracket_lr(0, 1)
        return select_best_stable(self.errors)

    def _count_remaining(self) -> int:
        return 0 if self.budget is None else self.budget - len(self.errors)

    def _bracket_initial_lr(self) -> AskTellGenerator[Point, float, None]:
        steps_below = int(math.log2(INITIAL_GRID_SPAN) / math.log2(self.step))
        if self.budget is not None:  # reserve some for extending the grid, and most for hyperparameters
            steps_below = min(steps_below, max(1, self.budget // (12 if self.start.positions else 3)))
        yield from self._bracket_lr(-steps_below, 1)

    def _bracket_lr(self, min_power: int, max_power: int) -> AskTellGenerator[Point, float, None]:
        """Evaluate this range of powers of `step`, extending it while the best lr is at a boundary."""
        if self.start.lr is None:
            yield from self._evaluate_points([self.start])
            return
        off_grid = None
        if self.alternative_start is not None and self.alternative_start != self.start:
            yield from self._evaluate_points([self.start, self.alternative_start])
            self.start, off_grid = sorted([self.start, self.alternative_start], key=self.errors.__getitem__)
        assert self.start.lr is not None
        powers = list(range(min_power, max_power + 1))
        for iteration in count():
            has_grown = yield from self._evaluate_points(self._create_grid_points(powers))
            if not has_grown and (iteration or off_grid is None):  # `off_grid` may have filled the grid
                return
            grid = self._create_grid_points(range(min_power, max_power + 1))
            evaluated = [point for point in self.errors if point != off_grid or point in grid]
            points_by_lr = sorted(evaluated, key=lambda point: point.lr or 0)
            errors = [self.errors[point] for point in points_by_lr]
            stride = 2 ** (iteration // 2)  # so that a distant start costs few evaluations
            if math.isinf(min(errors)):  # an excessive learning rate is the likelier cause
                powers = [min_power - 2 * stride, min_power - 4 * stride]
                powers += [max_power + 4 * stride] if iteration else []
            elif errors[-1] < scale_error(min(errors[:-1]), 1 - self.margin):
                powers = [max_power + stride]
            elif errors[0] < scale_error(min(errors[1:]), 1 - self.margin) or not self._has_stable_point():
                powers = [min_power - stride]
            else:  # large strides may have left gaps next to the best point
                best_lr = select_best_stable(self.errors).lr or 1
                best = round(math.log(best_lr / self.start.lr, self.step))
                powers = [power for power in (best - 1, best + 1) if min_power < power < max_power]
            min_power, max_power = min([min_power, *powers]), max([max_power, *powers])

    def _has_stable_point(self) -> bool:
        return is_stable(select_best_stable(self.errors), self.errors)

    def _create_grid_points(self, powers: Iterable[int]) -> list[Point]:
        allowed = (power for power in powers if abs(power * math.log2(self.step)) <= MAX_DOUBLINGS)
        return [self.start.scale_lr(float(self.step) ** power) for power in allowed]

    def _propose_stability_test(self) -> list[Point]:
        """Return the higher-lr point needed to test the lowest error's stability, if it is untested."""
        best = min(self.errors, key=self.errors.__getitem__)
        if best.lr is None or is_tested_above(best, self.errors):
            return []
        return [best.scale_lr(STABILITY_TEST_FACTOR)]

    def _sample_near(self, centre: Point, offsets: tuple[float, ...], size: float) -> Point:
        """Map `offsets` in [0, 1], the lr's first, to a point near `centre`. `size` 1 spans each range."""
        coordinates = []
        for position, offset in zip(centre.positions, offsets[1:], strict=True):
            low = min(max(position - size / 2, 0.0), 1 - size)
            coordinates.append(low + size * offset)
        if size == 1 and centre.positions and centre.lr and self.start.lr:
            # That these hyperparameters needed a lower lr than `start` says little about other values.
            factor = max(1, self.start.lr / centre.lr) ** offsets[0]
        else:
            max_factor = self.step * (2 if centre.positions else 1)
            factor = max_factor ** (size * (2 * offsets[0] - 1))
        return replace(centre.scale_lr(factor), positions=tuple(coordinates))

    def _evaluate_points(
        self, points: Iterable[Point], max_count: int | None = None
    ) -> AskTellGenerator[Point, float, bool]:
        """Evaluate the new `points`, up to `max_count` or the budget. Return whether there were any."""
        if max_count is None and self.budget is not None:
            max_count = self.budget - len(self.errors)
        new_points = [point for point in dict.fromkeys(points) if point not in self.errors][:max_count]
        if new_points:
            self.errors.update(zip(new_points, (yield new_points), strict=True))
        return bool(new_points)


def _generate_quasi_random_points(hyperparameter_count: int, seed: int) -> Iterator[tuple[float, ...]]:
    """Yield Roberts' low-discrepancy sequence over the lr and the hyperparameters: uniform at any length."""
    dimensions, ratio = 1 + hyperparameter_count, 2.0
    for _ in range(50):  # the root of x^(d+1) = x + 1
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    strides = [ratio**-power for power in range(1, dimensions + 1)]
    rng = random.Random(seed)
    origins = [0.5, *(rng.random() for _ in range(hyperparameter_count))]
    for index in count(1):
        yield tuple((first + index * stride) % 1 for first, stride in zip(origins, strides, strict=True))
