"""The two-dimensional test functions of Rosenbrock and Beale, whose minima are 0.

The functions and the starting points are problems 1 and 5 of Moré, Garbow and Hillstrom (ACM Transactions on
Mathematical Software 7, 1981). Each seed adds a small Gaussian offset to the starting point.
"""

from functools import partial

import torch
from torch import Tensor, nn

from fracbp import Metric, Task

START_STD = 0.05


class Point(nn.Module):
    def __init__(self, start: tuple[float, float]) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.tensor(start) + START_STD * torch.randn(2))

    def forward(self) -> Tensor:
        return self.position


def compute_rosenbrock(model: nn.Module, _: object) -> Tensor:
    """The minimum is at (1, 1)."""
    x, y = model().unbind()
    return 100 * (y - x**2) ** 2 + (1 - x) ** 2


def compute_beale(model: nn.Module, _: object) -> Tensor:
    """The minimum is at (3, 0.5)."""
    x, y = model().unbind()
    return (1.5 - x * (1 - y)) ** 2 + (2.25 - x * (1 - y**2)) ** 2 + (2.625 - x * (1 - y**3)) ** 2


def create_rosenbrock_task() -> Task:
    metric = Metric("value", compute_rosenbrock, margin=0.001)
    model = partial(Point, (-1.2, 1.0))
    return Task("rosenbrock", model, None, compute_rosenbrock, metric, {"train.epochs": 500})


def create_beale_task() -> Task:
    metric = Metric("value", compute_beale, margin=0.001)
    return Task("beale", partial(Point, (1.0, 1.0)), None, compute_beale, metric, {"train.epochs": 500})
