"""Coordinate search: tunes one hyperparameter at a time, starting from the defaults.

A few dozen random points in five dimensions rarely improve on good defaults, since each changes them all.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count, islice, product

from fracbp.search.ask_tell import AskTellGenerator
from fracbp.search.tuner import STABILITY_TEST_FACTOR, Point, Tuner, select_best_stable

MIN_LR_COUNT = 3  # per cycle: the best point, and a neighbour on each side that shows whether it is stable


class CoordinateTuner(Tuner):
    """Brackets the learning rate, then alternates between the hyperparameters and the learning rate.

    Each cycle halves `size`, the fraction of each range that it searches.
    """

    def tune(self, seed: int = 0) -> AskTellGenerator[Point, float, Point]:
        """Spend the budget. The points depend only on the errors, so `seed` is unused."""
        yield from self._bracket_initial_lr()
        effects = dict.fromkeys(range(len(self.start.positions)), 0.0)
        size = 1.0
        if effects and self.step > 2:  # at a coarse lr, a hyperparameter would only compensate for it
            yield from self._vary_lr(select_best_stable(self.errors), size, 2)
        while self._count_remaining():
            centre = yield from self._vary_hyperparameters(size, effects)
            yield from self._vary_lr(centre, size, max(MIN_LR_COUNT, self._count_remaining() // 3))
            size /= 2
        return select_best_stable(self.errors)

    def _vary_lr(self, centre: Point, size: float, point_count: int) -> AskTellGenerator[Point, float, None]:
        points = iterate_nearby_lrs(centre, max(self.step**size, STABILITY_TEST_FACTOR**2))
        new_points = (point for point in points if is_new_point(point, self.errors))
        yield from self._evaluate_points(islice(new_points, point_count))

    def _vary_hyperparameters(
        self, size: float, effects: dict[int, float]
    ) -> AskTellGenerator[Point, float, Point]:
        """Vary each hyperparameter of the best point separately, and return the best values combined.

        `effects` holds each one's range of errors in its last cycle. A budget that is too small for all of
        them goes to the largest.
        """
        remaining = self._count_remaining()
        available = remaining - (0 if self.start.lr is None else MIN_LR_COUNT)
        if not effects or available <= 0:
            return min(self.errors, key=self.errors.__getitem__)
        centre, value_count = select_best_stable(self.errors), max(2, remaining // (3 * len(effects)))
        indices = sorted(effects, key=effects.__getitem__, reverse=True)
        axes = {index: _list_axis_points(centre, index, size, value_count) for index in indices}
        yield from self._evaluate_points([point for axis in axes.values() for point in axis], available)
        positions = list(centre.positions)
        for index, axis in axes.items():
            errors = {point: self.errors[point] for point in (centre, *axis) if point in self.errors}
            best = min(errors, key=errors.__getitem__)
            if len(errors) > 1 and math.isfinite(errors[best]):
                positions[index], effects[index] = best.positions[index], max(errors.values()) - errors[best]
        return replace(centre, positions=tuple(positions))


def iterate_nearby_lrs(centre: Point, max_factor: float) -> Iterator[Point]:
    """Yield `centre`, then learning rates within `max_factor` of it by ever finer bisection, lower first."""
    yield centre
    if centre.lr is None:
        return
    for depth in count(1):
        for numerator, sign in product(range(1, 2**depth, 2), (-1, 1)):
            lr = centre.lr * max_factor ** (sign * numerator / 2**depth)
            yield replace(centre, lr=lr)


def is_new_point(point: Point, evaluated: Iterable[Point]) -> bool:
    """Return whether `point` differs from each of `evaluated` by more than rounding."""
    return not any(
        point.positions == other.positions and math.isclose(point.lr or 0, other.lr or 0)
        for other in evaluated
    )


def _list_axis_points(centre: Point, index: int, size: float, point_count: int) -> list[Point]:
    """Return points that differ from `centre` in position `index`, spanning an interval of `size`."""
    low = min(max(centre.positions[index] - size / 2, 0.0), 1 - size)
    inset = 1 / (4 * point_count)  # a class may exclude the bounds themselves
    offsets = (inset + (1 - 2 * inset) * number / (point_count - 1) for number in range(point_count))
    before, after = centre.positions[:index], centre.positions[index + 1 :]
    return [replace(centre, positions=(*before, low + size * offset, *after)) for offset in offsets]
