"""Pools the validation curves of several seeds' width searches into one recommended width.

One seed's choice follows the noise of its folds where the curve is nearly flat. The mean curve is steadier.
"""

__lazy_modules__ = ["numpy"]

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class PooledCurve:
    """The mean error over seeds against width. A width is enough if its error is at most `threshold`."""

    errors: dict[int, float]  # in ascending order of width
    seed_counts: dict[int, int]  # for each width, the seeds whose search went at least that wide
    threshold: float

    @property
    def best(self) -> int:
        return min(self.errors, key=self.errors.__getitem__)

    @property
    def sufficient_range(self) -> tuple[int, int]:
        """The first and last of the consecutive widths around the best that are all enough."""
        excluded = [width for width, error in self.errors.items() if error > self.threshold]
        below = max((width for width in excluded if width < self.best), default=0)
        above = min((width for width in excluded if width > self.best), default=math.inf)
        widths = [width for width in self.errors if below < width < above]
        return widths[0], widths[-1]


def pool_curves(
    curves: Iterable[Mapping[int, float]], margin: float = 0.0, relative_margin: float = 0.0
) -> PooledCurve | None:
    """Average `curves`, each one seed's error by width. Return None if fewer than two have a finite error.

    Seeds evaluate different widths, so each curve is interpolated linearly in log width. Beyond the width at
    which its search stopped, it is constant. Every seed thus enters every mean, and differences between
    widths are paired. The threshold is the lowest mean, plus `margin`, plus `relative_margin` of its size.
    """
    finite = [{w: curve[w] for w in sorted(curve) if math.isfinite(curve[w])} for curve in curves]
    finite = [curve for curve in finite if curve]
    if len(finite) < 2:
        return None
    widths = _list_grid_widths(max(map(min, finite)), max(map(max, finite)))
    by_seed = [np.interp(np.log(widths), np.log(list(curve)), list(curve.values())) for curve in finite]
    errors = np.mean(by_seed, 0).tolist()
    return PooledCurve(
        errors=dict(zip(widths, errors, strict=True)),
        seed_counts={width: sum(max(curve) >= width for curve in finite) for width in widths},
        threshold=min(errors) + margin + relative_margin * abs(min(errors)),
    )


def _list_grid_widths(low: int, high: int) -> list[int]:
    """Return `low`, `high`, and those of 2, 3, 4, 6, 8, 12, 16, 24, … that lie between them."""
    round_widths = (factor << power for power in range(high.bit_length()) for factor in (2, 3))
    return sorted({low, high, *(width for width in round_widths if low < width < high)})
