"""The search for the hidden width: heuristic bounds, trisection, and selection on a noisy error curve."""

__lazy_modules__ = ["fracbp.config.job", "numpy"]

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean, stdev

import numpy as np

from fracbp.config import validation
from fracbp.config.job import RULES, SearchSpec
from fracbp.search.ask_tell import AskTellGenerator, run_search
from fracbp.search.tuner import scale_error

CURVATURE_SCALE = 0.015  # expected change of the true curve's slope per doubling, over the error
MAX_SMOOTHED_RATIO = 1.25  # errors above this multiple of the lowest would only bias the spline
MIN_IMPROVEMENT = 0.02  # an automatic upper bound doubles while that cuts the error by this fraction
EQUIVALENT_STANDARD_ERRORS = 2.0  # widths within this many standard errors of the best are equivalent
MIN_RELATIVE_MARGIN = 0.01  # an error within this fraction of the best is equivalent, at any noise
MAX_RELATIVE_MARGIN = 0.03  # an error beyond this fraction is worse, at any noise
EVIDENCE_MARGIN = 0.5  # in log evidence: odds of 1.6 to 1 do not justify more units

FoldErrors = Callable[[int], Sequence[float]]  # maps an evaluated width to its error on each fold
StopCriterion = Callable[[int, int], str | None]  # maps an interval to a reason to stop, or None


@dataclass(frozen=True)
class Round:
    a: int
    c: int
    d: int
    b: int
    signs: str  # of the error's slopes on [a, c], [c, d] and [d, b]: `-`, `+` or `0` each


@dataclass
class WidthSearchResult:
    evaluated: dict[int, float] = field(default_factory=dict)
    rounds: list[Round] = field(default_factory=list)
    reason: str = ""

    @property
    def best(self) -> int:
        """The width with the lowest error. Ties go to the smallest width."""
        return min(self.evaluated, key=lambda width: (self.evaluated[width], width))

    def evaluate_widths(self, widths: Iterable[int]) -> AskTellGenerator[int, float, None]:
        """Request the errors of the `widths` not yet evaluated. A non-finite error is stored as infinity."""
        if new := [width for width in dict.fromkeys(widths) if width not in self.evaluated]:
            errors = yield new
            for width, error in zip(new, errors, strict=True):
                self.evaluated[width] = float(error) if math.isfinite(error) else math.inf

    def trisect(self, a: int, b: int) -> AskTellGenerator[int, float, Round]:
        points = a, a + (b - a) // 3, a + 2 * (b - a) // 3, b
        yield from self.evaluate_widths(points)
        errors = [self.evaluated[width] for width in points]
        signs = "".join("-" if y < x else "+" if y > x else "0" for x, y in pairwise(errors))
        self.rounds.append(Round(*points, signs))
        return self.rounds[-1]

    def get_neighbours(self, best: int) -> tuple[int, int]:
        """Return the evaluated widths below and above `best`, or `best` itself where there is none."""
        below = max((width for width in self.evaluated if width < best), default=best)
        return below, min((width for width in self.evaluated if width > best), default=best)


def search_exhaustively(result: WidthSearchResult, low: int, high: int) -> AskTellGenerator[int, float, str]:
    yield from result.evaluate_widths(range(low, high + 1))
    return f"it had tried every width in [{low}, {high}]"


def search_by_paper_rule(
    result: WidthSearchResult, a: int, b: int, widen: tuple[int, int] = (0, 0)
) -> AskTellGenerator[int, float, str]:
    """Apply the rule of Wang, Xu, Li & Feng. It can discard the minimum even of an exact parabola."""
    reason = "fewer than 7 widths were left"
    while b - a + 1 >= 7:
        last = yield from result.trisect(a, b)
        intervals = {"---": (last.d, b), "+++": (a, last.c), "-++": (last.c, last.d), "--+": (last.c, last.d)}
        if last.signs not in intervals:
            reason = f"the slopes ({last.signs}) fit no parabola"
            break
        a, b = intervals[last.signs]
    return f"{reason}; {(yield from search_exhaustively(result, max(1, a - widen[0]), b + widen[1]))}"


def search_by_bracketing(
    result: WidthSearchResult, a: int, b: int, get_stop_reason: StopCriterion = lambda a, b: None
) -> AskTellGenerator[int, float, str]:
    """Narrow [a, b] around the lowest error. Stop early if `get_stop_reason(a, b)` returns a reason."""
    while True:
        yield from result.trisect(a, b)
        a, b = result.get_neighbours(result.best)
        if all(width in result.evaluated for width in range(a, b + 1)):
            return "no untried width was left next to the best one"
        if reason := get_stop_reason(a, b):
            return reason


def trisection(
    error: Callable[[int], float], low: int, high: int, rule: str = "bracket", widen: tuple[int, int] = (0, 0)
) -> WidthSearchResult:
    """Minimise `error` over the integer widths `low` … `high`, calling it at most once for each.

    Args:
        error: A function from a width to its error. A non-finite error ranks last.
        low, high: The inclusive bounds.
        rule: `bracket` is exact on every strictly unimodal curve. `paper` is the published rule.
        widen: The published rule's adjustment factors: how far its last interval is extended downwards and
            upwards before every width in it is evaluated.

    The result has the `best` width, the error of each width that was `evaluated`, the `rounds`, and the
    `reason` why the search stopped. For example, `trisection(lambda h: (h - 10.2) ** 2, 1, 20).best` is 10.
    """
    validation.check_choice("rule", rule, RULES)
    validation.check_integer("low", low, 1)
    validation.check_integer("high", high, low)
    result = WidthSearchResult()
    if rule == "paper":
        search = search_by_paper_rule(result, low, high, widen)
    else:
        search = search_by_bracketing(result, low, high)
    result.reason = run_search(search, lambda widths: [error(width) for width in widths])
    return result


def smooth_errors(fold_errors: Mapping[int, Sequence[float]]) -> dict[int, list[float]]:
    """Smooth each fold's errors with a spline over log width, in proportion to their noise.

    Otherwise initialisation noise decides among equivalent widths, and can stop a search at a narrow one.
    Noise-free errors, and those of a single fold, are returned unchanged.
    """
    result = {width: list(errors) for width, errors in fold_errors.items()}
    best_error = min(map(np.mean, result.values()))
    max_error = scale_error(best_error, MAX_SMOOTHED_RATIO)
    widths = sorted(width for width, errors in result.items() if np.mean(errors) <= max_error < math.inf)
    errors = np.array([result[width] for width in widths])
    if len(widths) < 3 or errors.shape[1] < 2 or best_error == 0:
        return result
    stiffness = _estimate_variance_of_mean(errors) / (CURVATURE_SCALE * best_error) ** 2
    curvature = _create_curvature_matrix(np.log2(widths))
    smooth = np.linalg.solve(np.eye(len(widths)) + stiffness * curvature.T @ curvature, errors)
    return result | dict(zip(widths, smooth.tolist(), strict=True))


def _estimate_variance_of_mean(errors: np.ndarray) -> float:
    """Estimate the variance of a width's mean from the two-way residuals of `errors` [widths, folds]."""
    widths, folds = errors.shape
    residuals = errors - errors.mean(0) - errors.mean(1, keepdims=True) + errors.mean()
    return float(np.square(residuals).sum() / ((widths - 1) * (folds - 1)) / folds)


def _create_curvature_matrix(knots: np.ndarray) -> np.ndarray:
    """Return the matrix of slope changes at the interior `knots`, weighted by the adjacent gaps."""
    gaps = np.diff(knots)[:, None]
    slopes = np.diff(np.eye(len(knots)), axis=0) / gaps
    return np.diff(slopes, axis=0) / np.sqrt((gaps[1:] + gaps[:-1]) / 2)


@dataclass(frozen=True)
class WidthBounds:
    """Default bounds of the search, used where `search.low` or `search.high` is unset."""

    low: int
    high: int
    limit: int  # a hard maximum for the width
    explore_up_to: int = 0  # the upper bound doubles at least up to this width, regardless of the errors


class ErrorCurve:
    """The error as a function of the evaluated widths.

    If `tolerance` is 0, the errors are used as measured. Otherwise they are smoothed, and those within
    `tolerance` standard errors of the best are equivalent to it. Errors within `margin` always are.
    """

    def __init__(self, fold_errors: dict[int, Sequence[float]], tolerance: float, margin: float) -> None:
        self.folds = smooth_errors(fold_errors) if tolerance else fold_errors
        self.errors = {width: fmean(folds) for width, folds in self.folds.items()}
        self.best = min(self.errors, key=lambda width: (self.errors[width], width))
        self._measured = {width: fmean(folds) for width, folds in fold_errors.items()}
        self._fold_errors, self._tolerance, self._margin = fold_errors, tolerance, margin

    def replace_errors(self, width: int, errors: Sequence[float]) -> "ErrorCurve":
        return ErrorCurve(self._fold_errors | {width: errors}, self._tolerance, self._margin)

    @property
    def selected_width(self) -> int:
        """The smallest width that is equivalent to the best."""
        return min(filter(self.is_close, self.errors))

    @property
    def equivalent_range(self) -> tuple[int, int]:
        """The range of widths that are indistinguishable from the best, or whose measured error is lower."""
        tolerance = max(self._tolerance, EQUIVALENT_STANDARD_ERRORS)
        widths = [w for w, error in self.errors.items() if error <= self.compute_threshold(w, tolerance)]
        widths += [width for width, error in self._measured.items() if error <= self._measured[self.best]]
        return min(widths), max(widths)

    def is_decreasing_at(self, top: int) -> bool:
        """Return whether a width in the upper third of [0, `top`] clearly beats every narrower width."""
        narrower = [error for width, error in self.errors.items() if width <= 2 * top // 3]
        best_error = self.errors[self.best]
        margin = self._margin or MIN_IMPROVEMENT * abs(best_error)
        return min(narrower, default=math.inf) > best_error + margin

    @property
    def is_smoothed(self) -> bool:
        return self.errors != self._measured

    def is_close(self, width: int) -> bool:
        return self.errors[width] <= self.compute_threshold(width)

    def compute_threshold(self, width: int, standard_errors: float | None = None) -> float:
        """Return the highest error at which `width` is equivalent to the best, by default at `tolerance`."""
        standard_errors = self._tolerance if standard_errors is None else standard_errors
        best_error = self.errors[self.best]
        margin = self._margin or (MIN_RELATIVE_MARGIN * abs(best_error) if standard_errors else 0.0)
        noise = standard_errors * (self.compute_standard_error(width) or 0.0)
        return best_error + max(margin, min(noise, MAX_RELATIVE_MARGIN * abs(best_error)))

    def compute_standard_error(self, width: int) -> float | None:
        """Return the standard error of the mean paired difference from the best, if it is defined."""
        pairs = zip(self.folds[width], self.folds[self.best], strict=True)
        differences = [error - best_error for error, best_error in pairs]
        if len(differences) < 2 or not all(map(math.isfinite, differences)):
            return None
        return stdev(differences) / math.sqrt(len(differences))


@dataclass(frozen=True)
class WidthSelection:
    curve: ErrorCurve
    result: WidthSearchResult

    def replace_errors(self, width: int, errors: Sequence[float]) -> "WidthSelection":
        """Return a copy with new fold `errors` for a re-evaluated `width`."""
        evaluated = self.result.evaluated | {width: fmean(errors)}
        curve = self.curve.replace_errors(width, errors)
        return WidthSelection(curve, replace(self.result, evaluated=evaluated))


def search_width(
    spec: SearchSpec, bounds: WidthBounds, fold_errors: FoldErrors, margin: float = 0.0
) -> AskTellGenerator[int, float, WidthSelection]:
    """Yield widths and receive their noisy mean errors. Errors within `margin` are equivalent."""
    max_width = min(spec.max_hidden, bounds.limit)
    high = spec.high or max(min(bounds.high, max_width), spec.low or 1)
    low = spec.low or min(bounds.low, high)
    result = WidthSearchResult()

    def create_curve() -> ErrorCurve:
        return ErrorCurve({width: fold_errors(width) for width in result.evaluated}, spec.tolerance, margin)

    def get_stop_reason(a: int, b: int) -> str | None:
        curve = create_curve()
        if curve.is_close(a) and curve.is_close(b):
            return f"both ends of the remaining range of widths, {a} and {b}, scored close to the best"
        if b - a <= spec.resolution * result.best:
            return f"the remaining range, {a} to {b}, spanned at most {spec.resolution:.0%} of the best width"
        return None

    def search_with_growing_bound() -> AskTellGenerator[int, float, str]:
        upper_bounds = [high]
        while upper_bounds[-1] < min(max_width, bounds.explore_up_to):
            upper_bounds.append(min(2 * upper_bounds[-1], max_width))
        if len(upper_bounds) > 1:
            yield from result.evaluate_widths(upper_bounds)
        yield from result.trisect(low, high)
        top = upper_bounds[-1]
        while top < max_width and create_curve().is_decreasing_at(top):
            top = min(2 * top, max_width)
            yield from result.evaluate_widths([top])
        if top == high:
            result.rounds.clear()  # `search_by_bracketing` repeats this round
            return (yield from search_by_bracketing(result, low, high, get_stop_reason))
        return (
            yield from search_by_bracketing(
                result, *result.get_neighbours(create_curve().best), get_stop_reason
            )
        )

    if spec.name == "exhaustive":
        result.reason = yield from search_exhaustively(result, low, high)
    elif spec.rule == "paper":
        widen = spec.widen_low, min(spec.widen_high, bounds.limit - high)
        result.reason = yield from search_by_paper_rule(result, low, high, widen)
    elif spec.high is not None:
        result.reason = yield from search_by_bracketing(result, low, high, get_stop_reason)
    else:
        result.reason = yield from search_with_growing_bound()
        if create_curve().selected_width >= max_width:
            result.reason += f"; it reached the width limit of {max_width}"
    return WidthSelection(create_curve(), result)


def width_bounds(inputs: int, outputs: int, samples: int) -> tuple[int, int]:
    """Return the minimum and maximum hidden width that three heuristics suggest, rounded down.

    For n `inputs`, m `outputs` and k `samples`, the heuristics (Shen et al., 2008) are:

        the smallest h with Σ C(h, i) > k over i = 0 … n
        √(n + m) + a for a = 1 … 10
        log₂ n

    For example, `width_bounds(inputs=8, outputs=2, samples=12)` is `(3, 13)`.
    """
    for name, value in (("inputs", inputs), ("outputs", outputs), ("samples", samples)):
        validation.check_integer(name, value, 1)

    def separates_samples(width: int) -> bool:
        regions = 0
        for i in range(min(inputs, width) + 1):
            regions += math.comb(width, i)
            if regions > samples:
                return True
        return False

    root = math.isqrt(inputs + outputs)
    by_regions = bisect_left(range(samples + 1), True, key=separates_samples)
    widths = (by_regions, root + 1, root + 10, int(math.log2(inputs)))
    return max(1, min(widths)), max(widths)
