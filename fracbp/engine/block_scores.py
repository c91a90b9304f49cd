"""Splits a final network's test score over blocks of rows, so that intervals can be clustered by row.

A row belongs to the same block in every seed. A block's value is the test score plus the mean influence of
its rows on that score. For a mean over rows, such as accuracy, that is the score of the block itself.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

from fracbp.data.prepared import PreparedSplit

BLOCK_COUNT = 50
JACKKNIFE_BLOCK_COUNT = 10  # for a task's metric, which takes one pass over the test set for each block

type BlockScores = dict[str, list[float]]  # `rows`, and a metric like `test_r2`; empty if it is undefined


def assign_blocks(row_ids: np.ndarray, block_count: int) -> np.ndarray:
    """Return a pseudo-random block for each of the non-negative `row_ids`, which depends on that id alone."""
    return np.random.default_rng(0).integers(block_count, size=int(row_ids.max()) + 1)[row_ids]


def _create_record(key: str, row_counts: list[int], values: list[float]) -> BlockScores:
    values = [
        float(f"{value:.6g}") if count else 0.0 for count, value in zip(row_counts, values, strict=True)
    ]
    return {"rows": list(row_counts), key: values} if all(map(math.isfinite, values)) else {}


def score_prediction_blocks(
    prepared: PreparedSplit, chunks: Iterable[tuple[Tensor, Tensor]]
) -> list[BlockScores]:
    """Return each model's accuracy or R² by block. `chunks` yields the test rows, in order, and predictions.

    The rows of a group, and duplicate rows, share a block.
    """
    dataset, test_rows = prepared.dataset, prepared.rows["test"]
    indices = test_rows.cpu().numpy()
    ids = next((each[indices] for each in (dataset.groups, dataset.copies) if each is not None), indices)
    blocks = torch.from_numpy(assign_blocks(ids, BLOCK_COUNT))

    def sum_by_block(values: Tensor, start: int = 0) -> Tensor:  # on the CPU, where it is deterministic
        totals = torch.zeros(*values.shape[:-1], BLOCK_COUNT, dtype=torch.float64, device="cpu")
        return totals.index_add_(-1, blocks[start : start + values.shape[-1]], values.to(totals))

    sums, start = torch.zeros((), dtype=torch.float64, device="cpu"), 0
    for rows, predictions in chunks:
        targets = prepared.targets[rows].T
        if dataset.classes is None:
            sums = sums + sum_by_block((predictions - targets).square(), start)
        else:
            sums = sums + sum_by_block(predictions.max(1).indices == targets.max(0).indices, start)
        start += len(rows)
    row_counts = blocks.bincount(minlength=BLOCK_COUNT)
    if dataset.classes is None:
        targets = prepared.targets[test_rows].T.double()
        variation = sum_by_block((targets - targets.mean(1, keepdim=True)).square())
        total = variation.sum(-1, keepdim=True)
        unexplained = sums.sum(-1, keepdim=True) / total
        influence = (unexplained * variation - sums) / total * len(blocks) / row_counts
        key, values = "test_r2", (1 - unexplained + influence).mean(1)
    else:
        key, values = "test_accuracy", sums / row_counts
    return [_create_record(key, row_counts.tolist(), each) for each in values.tolist()]


def score_jackknife_blocks(
    key: str, score: float, row_ids: np.ndarray, compute_score: Callable[[np.ndarray], float]
) -> BlockScores:
    """Return the jackknife pseudo-values of any metric. `compute_score` takes positions in `row_ids`."""
    blocks = assign_blocks(row_ids, JACKKNIFE_BLOCK_COUNT)
    row_counts = np.bincount(blocks, minlength=JACKKNIFE_BLOCK_COUNT).tolist()
    if max(row_counts) == len(blocks):
        return {}
    values = [
        score + (len(blocks) / count - 1) * (score - compute_score(np.flatnonzero(blocks != block)))
        if count
        else 0.0
        for block, count in enumerate(row_counts)
    ]
    return _create_record(key, row_counts, values)
