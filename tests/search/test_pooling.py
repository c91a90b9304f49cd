import math
import random
from dataclasses import replace

import pytest

from fracbp.report.records import Search
from fracbp.report.widths import explain_pooled_width
from fracbp.search.pooling import pool_curves
from scripts.benchmarks.pooled_width import print_run_row
from tests.report.simulated import create_run


def test_seeds_with_different_widths_and_offsets_pool_to_the_closed_form():
    """A curve that is linear in log width is interpolated exactly."""
    rng = random.Random(0)
    offsets = [rng.uniform(0, 5) for _ in range(6)]
    curves = [
        {width: 10 + offset - math.log2(width) / 10 for width in (3, *rng.sample(range(4, 100), 3), 100)}
        for offset in offsets
    ]
    pooled = pool_curves(curves, margin=0.15)
    assert list(pooled.errors) == [3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 100]
    assert pooled.errors == pytest.approx(
        {w: 10 + sum(offsets) / 6 - math.log2(w) / 10 for w in pooled.errors}
    )
    assert pooled.sufficient_range == (48, 100)  # 100 / 2^1.5 is 35.4


def test_an_easy_seed_that_alone_went_wider_does_not_favour_wide_networks():
    pooled = pool_curves([{2: 9.0, 8: 5.0, 16: 5.0}, {2: 5.0, 8: 1.0, 128: 1.0}], relative_margin=0.03)
    assert pooled.sufficient_range == (8, 128)
    assert (pooled.seed_counts[16], pooled.seed_counts[24]) == (2, 1)


def test_the_range_ends_where_wider_networks_are_worse():
    curve = {2: 1.02, 4: 1.5, 8: 1.02, 16: 1.0, 32: 1.01, 64: 2.0}
    assert pool_curves([curve, curve], relative_margin=0.03).sufficient_range == (8, 32)
    negated = {width: error - 2.5 for width, error in curve.items()}  # a maximised metric
    assert pool_curves([negated, negated], relative_margin=0.01).sufficient_range == (12, 32)


def test_a_width_that_failed_at_an_end_is_never_enough():
    pooled = pool_curves([{1: math.nan, 4: 1.0, 8: 1.0, 16: math.inf}, {1: 1.0, 8: 1.0, 16: math.nan}])
    assert pooled.sufficient_range == (4, 8)
    assert pool_curves([{4: 1.0}, {4: math.nan}]) is None


def test_the_benchmark_counts_the_disjoint_pairs_that_agree(capsys):
    run = create_run([0.5] * 21)
    for number, seed in run.seeds.items():
        knee = [8, 16, 8, 32, 8][number // 5]  # the first width with the lowest error
        widths = {width: {"score": 1.0 + (width < knee)} for width in (4, 8, 16, 32, 64)}
        run.seeds[number] = replace(seed, search=Search(widths, [], knee, "", ""))
    print_run_row("planted", run)
    assert "| planted | 21 | 32 | 8 to 32 | 1 of 2 |" in capsys.readouterr().out


def test_only_seeds_with_the_most_common_architecture_are_pooled():
    run = create_run([0.5] * 3)
    for number, (bins, knee) in enumerate([(None, 64), (8, 8), (8, 8)]):
        widths = {width: {"score": 1.0 + (width < knee)} for width in (4, 8, 16, 32, 64)}
        choices = {"search": Search(widths, [], knee, "", ""), "architecture": {"bins": bins, "depth": 1}}
        run.seeds[number] = replace(run.seeds[number], **choices)
    text, notice = explain_pooled_width(run).sentences
    assert text.startswith("8 units or more") and "over 2 seeds" in text and "most common" in notice
