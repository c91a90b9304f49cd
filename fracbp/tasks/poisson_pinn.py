"""A physics-informed network (Raissi, Perdikaris and Karniadakis, J. Comput. Phys. 378, 2019).

It solves −u″ = f on [−1, 1] with u(±1) = 0, where f is chosen so that u = sin(πx) + ¼ sin(2πx). The loss is
the mean squared residual at collocation points plus the mean squared boundary value. Only the metric reads u.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.func import grad
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import ROW_COUNT, SETTINGS, Batch, concatenate_batches, split_rows

MODES = ((1.0, math.pi), (0.25, 2 * math.pi))  # the amplitude and angular frequency of each sine in u
RESIDUAL_WEIGHT = 0.01  # about 1 / mean(f²), which balances the two terms of the loss
INPUT_SCALE = 3.0  # puts the initial tanh units in their nonlinear range


def compute_solution(points: Tensor) -> Tensor:
    return torch.stack([amplitude * torch.sin(frequency * points) for amplitude, frequency in MODES]).sum(0)


def compute_source(points: Tensor) -> Tensor:
    terms = [amplitude * frequency**2 * torch.sin(frequency * points) for amplitude, frequency in MODES]
    return torch.stack(terms).sum(0)


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    points = 2 * torch.rand(ROW_COUNT, 1, generator=torch.Generator().manual_seed(seed)) - 1
    return split_rows(points, compute_source(points))


class SolutionNetwork(nn.Module):
    boundary: Tensor

    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(1, hidden), nn.Tanh(), nn.Linear(hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1)
        )
        self.register_buffer("boundary", torch.tensor([[-1.0], [1.0]]))

    def forward(self, points: Tensor) -> Tensor:
        return self.layers(INPUT_SCALE * points)


def compute_loss(model: SolutionNetwork, batch: Batch) -> Tensor:
    points, sources = batch
    # Each output depends on its own point alone, so the gradient of the sum holds each point's derivative.
    # Unlike `torch.autograd.grad`, `grad` composes with an outer `vmap`, and here it is faster than `jvp`.
    compute_slopes = grad(lambda inputs: model(inputs).sum())
    curvatures = grad(lambda inputs: compute_slopes(inputs).sum())(points)
    return RESIDUAL_WEIGHT * (curvatures + sources).square().mean() + model(model.boundary).square().mean()


def compute_relative_error(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    points, _ = concatenate_batches(batches)
    solution = compute_solution(points)
    return (model(points) - solution).norm() / solution.norm()


def create_task() -> Task:
    metric = Metric("relative_l2_error", compute_relative_error, margin=0.005)
    return Task("poisson_pinn", SolutionNetwork, create_data, compute_loss, metric, SETTINGS)
