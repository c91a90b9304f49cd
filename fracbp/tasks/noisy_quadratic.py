"""An ill-conditioned stochastic quadratic: linear least squares on Gaussian inputs.

The Hessian follows the quadratic problem of DeepOBS (Schneider, Balles and Hennig, ICLR 2019): 90 eigenvalues
below 1 and 10 between 30 and 60, in a random basis. Here they are evenly spaced, the Hessian is the inputs'
covariance, and the minimiser is not the origin, which would favour weight decay.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import (
    DEFINITION_SEED,
    ROW_COUNT,
    SETTINGS,
    SPLIT_SIZES,
    Batch,
    concatenate_batches,
    split_rows,
)

DIMENSION = 100
NOISE_STD = 1.0


def create_problem() -> tuple[Tensor, Tensor]:
    """Return `factor`, for which the Hessian is `factor.T @ factor`, and the minimiser as a column."""
    generator = torch.Generator().manual_seed(DEFINITION_SEED)
    eigenvalues = torch.cat([torch.linspace(0.01, 1, 90), torch.linspace(30, 60, 10)])
    basis = torch.linalg.qr(torch.randn(DIMENSION, DIMENSION, generator=generator, dtype=torch.float64)).Q
    return eigenvalues.sqrt()[:, None] * basis.T.float(), torch.randn(DIMENSION, 1, generator=generator)


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    """Only the training targets have noise, so the held-out loss estimates the excess over the minimum."""
    generator = torch.Generator().manual_seed(seed)
    factor, minimiser = create_problem()
    inputs = torch.randn(ROW_COUNT, DIMENSION, generator=generator) @ factor
    targets = inputs @ minimiser
    targets[: SPLIT_SIZES[0]] += NOISE_STD * torch.randn(SPLIT_SIZES[0], 1, generator=generator)
    return split_rows(inputs, targets)


def create_model() -> nn.Module:
    return nn.Linear(DIMENSION, 1, bias=False)


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    inputs, targets = batch
    return nn.functional.mse_loss(model(inputs), targets) / 2


def compute_excess_loss(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    return compute_loss(model, concatenate_batches(batches))


def create_task() -> Task:
    metric = Metric("loss_above_minimum", compute_excess_loss, margin=0.005)
    return Task("noisy_quadratic", create_model, create_data, compute_loss, metric, SETTINGS)
