"""Block-wise scaling and duplicate detection, against reference implementations on the whole table."""

import numpy as np
import pandas as pd
import pytest
import torch

from fracbp.data import scaling
from fracbp.data.scaling import Scaling, compute_fences
from fracbp.data.splits import find_duplicates

each_seed = pytest.mark.parametrize("seed", range(5))


def create_messy_table(seed, rows=300):
    """Create columns with heavy tails, mostly zeros, NaN, a constant, no values, and a large offset."""
    random = np.random.default_rng(seed)
    table = random.standard_cauchy((rows, 9))
    table[:, 1:4] *= random.random((rows, 3)) < [0.02, 0.1, 0.5]
    table[:, 2] = -abs(table[:, 2])
    table[random.random(rows) < 0.6, 4] = np.nan
    table[:, 5], table[:, 6], table[:, 7] = 0.1, np.nan, 1e9 + random.normal(size=rows)
    return table


def compute_reference_fences(column):
    present = np.sort(column[~np.isnan(column)])
    median = present[len(present) // 2] if len(present) else np.nan
    others = present[present != median]
    if len(others) < 10:
        return -np.inf, np.inf
    tail = int(np.ceil(0.02 * len(others)))
    low, high = min(others[tail], median), max(others[-1 - tail], median)
    return low - 5 * (high - low), high + 5 * (high - low)


@each_seed
def test_fences_follow_their_definition(seed):
    table = create_messy_table(seed)
    np.testing.assert_array_equal(
        np.transpose(compute_fences(table)), list(map(compute_reference_fences, table.T))
    )


@each_seed
@pytest.mark.parametrize("robust", [False, True])
def test_scaling_in_blocks_equals_scaling_at_once(seed, robust, monkeypatch):
    monkeypatch.setattr(scaling, "_BLOCK_VALUES", 1)
    table, rows = create_messy_table(seed), np.arange(0, 290, 2)
    low, high = compute_fences(table[rows]) if robust else (-np.inf, np.inf)
    kept = pd.DataFrame(table[rows]).where((table[rows] >= low) & (table[rows] <= high))
    actual = Scaling.fit(table, rows, robust)
    np.testing.assert_allclose(actual.mean, kept.mean().fillna(0), rtol=1e-12)
    spread = kept.std(ddof=0)
    np.testing.assert_allclose(actual.scale, spread.where(spread > 1e-9, 1), rtol=1e-6)

    expected = table
    if robust:
        reach = (kept.max() - kept.min()) / 2
        np.testing.assert_allclose(actual.bounds, np.nan_to_num([kept.min() - reach, kept.max() + reach]))
        expected = table.clip(*actual.bounds)
        expected[abs(table - expected) > 50 * (actual.bounds[1] - actual.bounds[0])] = np.nan
    expected = np.nan_to_num((expected - actual.mean) / actual.scale)
    np.testing.assert_array_equal(actual.apply(table, torch.float64).numpy(), expected)


@each_seed
def test_duplicates_are_equal_in_every_column(seed):
    random = np.random.default_rng(seed)
    table = (random.random((400, 70)) < 0.2).astype(float)
    table[300:] = table[random.integers(300, size=100)]
    table[np.arange(330, 400), np.arange(70)] += 2  # duplicates except for one column each
    copies = find_duplicates(list(table.T))
    np.testing.assert_array_equal(copies[:, None] == copies, (table[:, None] == table).all(2))
    assert find_duplicates(list(table[330:].T)) is None
