"""Learning rate schedules."""

import math

import torch
from torch import Tensor

STEP_DROPS = (0.5, 0.75)  # fractions of the steps after warm-up at which `step` divides the lr by ten


def compute_lr_factor(schedule: str, count: Tensor, warmup: Tensor, total: int) -> Tensor:
    """Return the learning rate's factor at step `count` (1, 2, …) of `total`. The tensors broadcast.

    The factor rises linearly over `warmup` steps, and `schedule` spans the remaining steps.
    """
    factor = (count / warmup.clamp_min(1)).clamp_max(1)
    if schedule == "constant":
        return factor
    fraction = (count - 1 - warmup).clamp_min(0) / (total - warmup).clamp_min(1)
    if schedule == "cosine":
        return factor * (1 + torch.cos(math.pi * fraction)) / 2
    if schedule == "linear":
        return factor * (1 - fraction)
    for drop in STEP_DROPS:
        factor = torch.where(fraction >= drop, factor / 10, factor)
    return factor
