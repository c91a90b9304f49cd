"""Classifies a finished training by its training loss alone: `ok`, `underfit`, `collapsed` or `diverged`."""

import math
from collections.abc import Sequence
from itertools import pairwise

ROUNDING_TOLERANCE = 1e-5  # a relative change of a loss up to this may be float32 rounding
MAX_RISE_FRACTION = 0.1  # of a steady decrease, by which the loss may rise in total along the way
MIN_LATE_FRACTION = 1e-3  # of a steady decrease, which must fall in the second half of the training


def classify_status(
    finite: bool, loss: float, baseline_loss: float, curve: Sequence[float], full_curve: Sequence[float]
) -> str:
    """Return the status of a model with the final training `loss`.

    Args:
        finite: Whether its weights and scores are finite.
        loss: Its loss on the training set.
        baseline_loss: The loss that it must improve on.
        curve: The loss on a fixed sample at each evaluation step, up to the step whose weights it keeps.
        full_curve: The same from before the first step to the last one, which under early stopping is later.
    """
    if not finite or not math.isfinite(loss):
        return "diverged"
    best = min(curve)
    if best < baseline_loss and curve[-1] > (best + baseline_loss) / 2 and curve[-1] > 2 * best:
        return "collapsed"  # it lost over half of its improvement
    if loss < baseline_loss:
        return "ok"
    return "underfit" if _is_learning_slowly(full_curve) else "collapsed"


def _is_learning_slowly(losses: Sequence[float]) -> bool:
    """Return whether `losses` never moved, or decreased steadily to the end.

    Steps that are too long make the loss rise instead, or kill the units, so that it falls early and stalls.
    """
    if not all(map(math.isfinite, losses)):
        return False
    tolerance, decrease = ROUNDING_TOLERANCE * abs(losses[0]), losses[0] - losses[-1]
    if max(losses) - min(losses) <= tolerance:
        return True
    rise = sum(max(0.0, later - earlier) for earlier, later in pairwise(losses))
    late_decrease = losses[(len(losses) - 1) // 2] - losses[-1]
    return rise <= MAX_RISE_FRACTION * decrease and late_decrease >= MIN_LATE_FRACTION * decrease
