"""The default settings for a user's data, shared by the command, the Python API and the estimators.

`row_count` excludes the test set. The optimizer's settings and the budget apply to `optimizer=auto`.
"""

import math
from collections.abc import Sequence
from typing import Any

OPTIMIZER = "auto"
MAX_BIN_COUNT = 16
MAX_RAMP_COUNT = 384  # over all numeric features, which bounds the time of a step
MAX_RAMP_VALUE_COUNT = 30_000_000  # bounds their memory
LARGE_ROW_COUNT, MAX_NUMERIC_COUNT_IF_LARGE = 20_000, 32


def get_default_optimizer(dataset: str, fallback: str) -> str:
    return OPTIMIZER if dataset in ("table", "custom") else fallback


def get_table_defaults(row_count: int, numeric_count: int) -> dict[str, Any]:
    """Return the defaults for a dense network on a table with `numeric_count` numeric features.

    Under a cosine decay one learning rate suits most tables, so the tuning budget goes to the weight decay,
    of which noisy tables need much more than clean ones.
    """
    generic = get_generic_defaults(row_count)
    epochs = min(generic["train.epochs"], max(50, min(200, round(2000 / math.sqrt(row_count)))))
    decay = 25 / math.sqrt(row_count)
    return generic | {
        "model.bins": _compute_bin_count(row_count, numeric_count),
        "optimizer.name": "caputo_adamw",
        "optimizer.rule": "adamw",
        "optimizer.lr": 0.03,
        "optimizer.weight_decay": f"auto:{decay / 7:.2g}:{decay * 6:.2g}",
        "train.epochs": epochs,
        "train.batch_size": _compute_batch_size(row_count, 8 * row_count ** (1 / 3)),
        "train.patience": 0,
        "train.averaging": 0.0,
        "train.warmup": 0.05,
        "train.schedule": "cosine",
        "search.budget": 6,
        "search.architecture": ["bins", "depth", "width"],
    }


def get_tensor_defaults(row_count: int) -> dict[str, Any]:
    """Return the defaults for a torch data set: mini-batch training for a fixed number of epochs."""
    return get_generic_defaults(row_count) | {
        "train.epochs": max(5, min(50, round(2000 / math.sqrt(row_count)))),
        "train.batch_size": 32 if row_count < 5000 else 128,
        "train.patience": 0,
        "train.averaging": 0.0,
        "train.warmup": 0.05,
        "train.schedule": "cosine",
    }


def get_task_defaults(row_count: int | None, default_hidden: int) -> dict[str, Any]:
    """Return the settings that a `Task` may give, with their defaults. `row_count` is None without data."""
    by_size = get_tensor_defaults(row_count or 1)
    return {
        "model.hidden": None,
        "train.epochs": by_size["train.epochs"] if row_count else 1000,
        "train.batch_size": by_size["train.batch_size"] if row_count else "full",
        "train.warmup": 0.05,
        "train.schedule": "cosine",
        "train.patience": 0,
        "train.averaging": 0.0,
        "train.precision": "highest",
        "train.dtype": "float32",
        "train.max_grad_norm": None,
        "train.param_groups": None,
        "search.repeats": by_size["search.repeats"],
        "search.budget": None,
        "search.rate_step": 4,  # the scale of an arbitrary loss is unknown
        "search.max_hidden": max(64, 4 * default_hidden),
        "search.default_hidden": default_hidden,
        "search.resolution": 0.2,
        "search.tolerance": 1.0,
    }


def get_generic_defaults(row_count: int) -> dict[str, Any]:
    """Return the defaults for any model, and for format 1's tables: a tuned constant lr, early stopping."""
    epochs = max(10, min(400, round(8000 / math.sqrt(row_count))))
    return {
        "model.activation": "relu",
        "model.bins": None,
        "model.depth": 1,
        "optimizer.name": "caputo_adam",
        "optimizer.rule": "adam",
        "optimizer.lr": "auto",
        "optimizer.weight_decay": 0.0,
        "train.epochs": epochs,
        "train.batch_size": _compute_batch_size(row_count, 12 * row_count ** (1 / 3)),
        "train.adjust_batch_size": False,
        "train.patience": max(3, epochs // 5),
        "train.averaging": 0.15,
        "train.warmup": 0,
        "train.schedule": "constant",
        "search.architecture": [],
        "search.bounds": "wide",
        "search.max_hidden": 128,
        "search.default_hidden": 64,
        "search.budget": None,
        "search.rate_step": 4,
        "search.rate_margin": 0.1,
        "search.resolution": 1.0,  # one round of widths: further ones would choose among noise
        "search.tolerance": 0.0,
        "search.repeats": 3 if row_count < 5000 else 2 if row_count < 20_000 else 1,
    }


def avoid_batch_of_one(batch_size: int, row_counts: Sequence[int]) -> int:
    """Return the smallest size >= `batch_size` that leaves no last batch of one for any of `row_counts`."""
    while any(count % batch_size == 1 and count > 1 for count in row_counts):
        batch_size += 1
    return batch_size


def _compute_bin_count(row_count: int, numeric_count: int) -> int | None:
    """Return the bin count, or None where there are enough rows: unbinned is then as accurate, and faster."""
    if row_count >= LARGE_ROW_COUNT and not 0 < numeric_count <= MAX_NUMERIC_COUNT_IF_LARGE:
        return None
    ramp_count = min(MAX_RAMP_COUNT, MAX_RAMP_VALUE_COUNT // row_count)
    return max(1, min(MAX_BIN_COUNT, ramp_count // max(1, numeric_count)))


def _compute_batch_size(row_count: int, target_size: float) -> int:
    """Aim at a multiple of five batches, so that a fold, which omits a fifth, has no small last batch."""
    batch_count = 5 * max(1, round(row_count / (5 * target_size)))
    return max(32, math.ceil(row_count / batch_count))
