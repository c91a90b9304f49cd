"""A dense autoencoder of 6 × 6 images, each of one Gaussian blob.

A blob's two coordinates and its radius are random, so the images lie on a curved manifold of three
dimensions. The code has three units, and is linear as in Hinton and Salakhutdinov (Science 313, 2006).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import ROW_COUNT, SETTINGS, Batch, concatenate_batches, split_rows

IMAGE_SIZE, CODE_SIZE = 6, 3


def render_blobs(centres: Tensor, radii: Tensor) -> Tensor:
    """Return flat images of the unit square, for `centres` of shape (n, 2) and `radii` of shape (n, 1)."""
    axis = torch.linspace(0, 1, IMAGE_SIZE)
    squared_distances = (axis - centres[:, :, None]).square()
    rows, columns = torch.exp(-squared_distances / (2 * radii[:, :, None] ** 2)).unbind(1)
    return (rows[:, :, None] * columns[:, None]).flatten(1)


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    factors = torch.rand(ROW_COUNT, 3, generator=torch.Generator().manual_seed(seed))
    return split_rows(render_blobs(factors[:, :2], 0.15 + 0.2 * factors[:, 2:]))


def create_model(hidden: int = 24) -> nn.Module:
    encoder = nn.Linear(IMAGE_SIZE**2, hidden), nn.ReLU(), nn.Linear(hidden, CODE_SIZE)
    decoder = nn.Linear(CODE_SIZE, hidden), nn.ReLU(), nn.Linear(hidden, IMAGE_SIZE**2)
    return nn.Sequential(*encoder, *decoder)


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    [images] = batch
    return nn.functional.mse_loss(model(images), images)


def compute_rmse(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    return compute_loss(model, concatenate_batches(batches)).sqrt()


def create_task() -> Task:
    metric = Metric("rmse", compute_rmse, margin=0.005)
    return Task("blob_autoencoder", create_model, create_data, compute_loss, metric, SETTINGS)
