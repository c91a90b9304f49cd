"""The sources of error in a mean paired difference: seeds, their skewness, shared test rows and unseen rows.

It works on plain numbers. docs/statistics.md gives the formulas, and their measured coverage.
"""

__lazy_modules__ = ["scipy.special"]  # slow to import, and not needed for one seed

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import betaincinv, stdtrit

from fracbp.report.records import Holdout

# Where seeds re-split one sample, a row also affects the models that train on it. Test scores cannot show
# that effect, which for two similar methods is about as large as the row's effect as a test row.
RESPLIT_VARIANCE_FACTOR = 2
_MIN_SKEWNESS_COUNT = 8  # fewer values say next to nothing about skewness


def compute_t_quantile(sample_size: float, tail: float) -> float:
    return float(stdtrit(sample_size - 1, 1 - tail))


def compute_proportion_bound(count: int, total: float, tail: float) -> float:
    """Return the exact (Clopper–Pearson) upper bound on a probability, from `count` events in `total`."""
    return float(betaincinv(count + 1, total - count, 1 - tail)) if count < total else 1.0


def estimate_skewness(values: np.ndarray) -> float:
    """Return the adjusted Fisher–Pearson skewness, or 0 if `values` are too few or all equal."""
    count = len(values)
    if count < _MIN_SKEWNESS_COUNT or not (std := values.std(ddof=1)) > 0:
        return 0.0
    return float((((values - values.mean()) / std) ** 3).sum() * count / (count - 1) / (count - 2))


def estimate_row_covariance(differences: np.ndarray, row_counts: np.ndarray) -> float:
    """Estimate the covariance of two seeds' differences that their shared test rows cause.

    Both arrays are [seeds, blocks], and a block holds the same rows in every seed. This is the term that
    two-way clustering (Cameron, Gelbach & Miller) adds to the variance across seeds.
    """
    seed_count, block_count = len(differences), np.count_nonzero(row_counts.sum(0))
    if seed_count < 2 or block_count < 2:
        return 0.0
    weights = row_counts / row_counts.sum(1, keepdims=True)
    residuals = weights * (differences - (weights * differences).sum(1).mean())
    cross_products = np.square(residuals.sum(0)).sum() - np.square(residuals).sum()
    covariance = cross_products / (seed_count * (seed_count - 1)) * block_count / (block_count - 1)
    return max(0.0, float(covariance))


@dataclass(frozen=True)
class Uncertainty:
    """What determines the half-width of a difference's interval, at the present or a larger seed count."""

    seed_variance: float = 0.0  # the sample variance of the seeds' differences
    skewness: float = 0.0  # of the seeds' differences
    row_covariance: float = 0.0
    block_count: int = 2  # the clusters from which `row_covariance` is estimated
    holdout: Holdout | None = None
    row_effect: float = 0.0  # the difference if the methods disagreed on every row

    def compute_seed_half_width(self, seed_count: int, tail: float, side: int = 0) -> float:
        """Return the half-width of Student's interval, which treats the seeds as independent.

        If `side`, −1 for the lower bound or 1 for the upper, is that of the longer tail, the quantile gets
        the first Cornish–Fisher term. Rare failures skew the differences in this way.
        """
        quantile = compute_t_quantile(seed_count, tail)
        correction = side * self.skewness * (2 * quantile**2 + 1) / (6 * math.sqrt(seed_count))
        return (quantile + min(max(correction, 0.0), quantile)) * math.sqrt(self.seed_variance / seed_count)

    def compute_row_half_width(self, tail: float) -> float:
        factor = RESPLIT_VARIANCE_FACTOR if self.holdout and self.holdout.is_resplit else 1
        return compute_t_quantile(self.block_count, tail) * math.sqrt(factor * self.row_covariance)

    def compute_resolution(self, seed_count: int, tail: float) -> float:
        """Return the difference that may lie in a kind of row too rare to occur among the test rows."""
        if self.holdout is None:
            return 0.0
        return self.row_effect * compute_proportion_bound(0, self.holdout.count_rows(seed_count), tail)

    def compute_half_width(self, seed_count: int, tail: float, side: int = 0) -> float:
        """Each variance has its own t quantile, so the result is never below Student's."""
        combined = math.hypot(
            self.compute_seed_half_width(seed_count, tail, side), self.compute_row_half_width(tail)
        )
        return max(combined, self.compute_resolution(seed_count, tail))

    def compute_min_half_width(self, seed_count: int, tail: float) -> float:
        """Return the half-width if the seeds did not vary: the part that is due to the test rows."""
        return max(self.compute_row_half_width(tail), self.compute_resolution(seed_count, tail))
