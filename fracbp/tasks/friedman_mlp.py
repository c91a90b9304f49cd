"""A dense network on the first regression problem of Friedman (Annals of Statistics 19, 1991).

y = 10 sin(π x₁ x₂) + 20 (x₃ − ½)² + 10 x₄ + 5 x₅ + N(0, 1), for x uniform on [0, 1]¹⁰. Inputs and targets are
standardised by constants. The RMSE is in the units of y, so its floor is 1.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import ROW_COUNT, SETTINGS, Batch, concatenate_batches, split_rows

FEATURE_COUNT = 10
TARGET_MEAN, TARGET_STD = 14.4, 5.0


def compute_response(inputs: Tensor) -> Tensor:
    x1, x2, x3, x4, x5 = inputs[:, :5].split(1, dim=1)
    return 10 * torch.sin(math.pi * x1 * x2) + 20 * (x3 - 0.5) ** 2 + 10 * x4 + 5 * x5


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.rand(ROW_COUNT, FEATURE_COUNT, generator=generator)
    targets = compute_response(inputs) + torch.randn(ROW_COUNT, 1, generator=generator)
    return split_rows((inputs - 0.5) * math.sqrt(12), (targets - TARGET_MEAN) / TARGET_STD)


def create_model(hidden: int = 24) -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURE_COUNT, hidden),
        nn.ReLU(),
        nn.Linear(hidden, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 1),
    )


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets)


def compute_rmse(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    return TARGET_STD * compute_loss(model, concatenate_batches(batches)).sqrt()


def create_task() -> Task:
    metric = Metric("rmse", compute_rmse, margin=0.03)
    return Task("friedman_mlp", create_model, create_data, compute_loss, metric, SETTINGS)
