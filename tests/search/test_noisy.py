import math
import random
from statistics import fmean

import pytest

from fracbp.config.job import SearchSpec
from fracbp.search.ask_tell import run_search
from fracbp.search.width import WidthBounds, search_width, smooth_errors


def select_width(get_fold_errors, bounds=(9, 38), limit=10_000, margin=0.0, **options):
    selection = run_search(
        search_width(SearchSpec(**options), WidthBounds(*bounds, limit), get_fold_errors, margin),
        lambda widths: [fmean(get_fold_errors(w)) for w in widths],
    )
    return selection.curve.selected_width, selection.result


def test_automatic_bounds_double_while_the_error_falls():
    width, result = select_width(lambda h: [math.log(h / 200) ** 2] * 3)
    assert {76, 152, 304} <= set(result.evaluated)
    assert 170 <= width <= 230


@pytest.mark.parametrize(
    ("options", "top"), [({}, 512), ({"max_hidden": 20}, 20), ({"limit": 100}, 100), ({"high": 30}, 30)]
)
def test_no_width_exceeds_a_limit(options, top):
    width, result = select_width(lambda h: [1 / h] * 3, **options)
    assert width == max(result.evaluated) == top


def test_on_a_plateau_the_smallest_width_within_one_standard_error_wins():
    def get_fold_errors(h):  # a large effect of the fold, which pairing removes, and a little noise
        return [
            fold + max(0, 15 - h) + 1e-4 * abs(h - 28) + 0.01 * (h != 28) * (-1) ** fold for fold in range(4)
        ]

    width, result = select_width(get_fold_errors)
    assert (result.best, width) == (28, 18)
    assert "scored close to the best" in result.reason
    assert select_width(get_fold_errors, tolerance=0)[0] == 28


def test_improvements_within_the_margin_do_not_extend_the_bounds():
    width, result = select_width(lambda h: [1 / h], margin=0.5)
    assert (width, max(result.evaluated)) == (9, 38)


def test_a_width_with_one_failed_fold_is_never_chosen():
    assert select_width(lambda h: [h, math.inf if h < 5 else h], (1, 8), name="exhaustive")[0] == 5


def test_equivalent_range_contains_the_widths_within_noise_of_the_best():
    def get_fold_errors(h):
        return [
            1 + max(0, 5 - h) + max(0, h - 9) + 0.02 * abs(h - 7) * (1 + (-3) ** fold) for fold in range(2)
        ]

    search = search_width(SearchSpec("exhaustive"), WidthBounds(1, 12, 100), get_fold_errors)
    selection = run_search(search, lambda widths: [fmean(get_fold_errors(w)) for w in widths])
    assert selection.curve.equivalent_range == (5, 9)


def test_smoothing_reduces_regret_on_noisy_curves_and_preserves_exact_ones():
    def compute_true_error(width):
        return 1 + 0.01 * math.log2(width / 32) ** 2

    def compute_regret(curve):
        return compute_true_error(min(curve, key=lambda width: fmean(curve[width]))) - 1

    widths, rng = (4, 6, 9, 13, 20, 32, 50, 80, 128, 200), random.Random(0)
    curves = [
        {w: [compute_true_error(w) + rng.gauss(0, 0.05) for _ in range(5)] for w in widths}
        for _ in range(200)
    ]
    smoothed_regret = fmean(compute_regret(smooth_errors(curve)) for curve in curves)
    assert smoothed_regret < 0.5 * fmean(map(compute_regret, curves))
    exact = {width: [compute_true_error(width), compute_true_error(width) + 0.1] for width in widths}
    assert all(smooth_errors(exact)[width] == pytest.approx(exact[width]) for width in widths)


def test_upper_bound_explores_past_a_local_minimum_at_a_narrow_width():
    def get_fold_errors(h):
        return [1 / h if h > 20 else abs(h - 6) + 1]

    search = search_width(
        SearchSpec(max_hidden=52), WidthBounds(3, 13, 100, explore_up_to=52), get_fold_errors
    )
    assert (
        run_search(search, lambda widths: [fmean(get_fold_errors(w)) for w in widths]).curve.selected_width
        == 52
    )
