"""An LSTM that forecasts the chaotic series of Mackey and Glass (Science 197, 1977).

dx/dt = 0.2 x(t − 17) / (1 + x(t − 17)¹⁰) − 0.1 x(t), integrated by Euler's method with a step of 1 from a
random history. The validation set follows the training set in time, the test set follows both, and no two
sets share a sample.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import SETTINGS, SPLIT_SIZES, Batch, concatenate_batches

DELAY, SAMPLE_INTERVAL, TRANSIENT_DURATION = 17, 6, 600  # in Euler steps
WINDOW_LENGTH, HORIZON = 8, 4  # in samples
SERIES_MEAN, SERIES_STD = 0.93, 0.23


def integrate_series(history: Sequence[float], step_count: int) -> list[float]:
    """Return the `step_count` values that follow `history`, which holds at least `DELAY + 1` values."""
    values = list(history)
    for _ in range(step_count):
        delayed = values[-1 - DELAY]
        values.append(0.9 * values[-1] + 0.2 * delayed / (1 + delayed**10))
    return values[len(history) :]


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    history = 0.5 + torch.rand(DELAY + 1, generator=torch.Generator().manual_seed(seed))
    span = WINDOW_LENGTH + HORIZON
    lengths = [row_count + span - 1 for row_count in SPLIT_SIZES]
    values = integrate_series(history.tolist(), TRANSIENT_DURATION + SAMPLE_INTERVAL * sum(lengths))
    series = (torch.tensor(values[TRANSIENT_DURATION::SAMPLE_INTERVAL]) - SERIES_MEAN) / SERIES_STD
    windows = [segment.unfold(0, span, 1) for segment in series.split(lengths)]
    return tuple(
        TensorDataset(each[:, :WINDOW_LENGTH, None].clone(), each[:, -1:].clone()) for each in windows
    )


class Forecaster(nn.Module):
    def __init__(self, hidden: int = 16) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 1)

    def forward(self, windows: Tensor) -> Tensor:
        states, _ = self.lstm(windows)
        return self.head(states[:, -1])


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    windows, targets = batch
    return nn.functional.mse_loss(model(windows), targets)


def compute_rmse(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    """Return the RMSE of the standardised series, on which a constant forecast scores about 1."""
    return compute_loss(model, concatenate_batches(batches)).sqrt()


def create_task() -> Task:
    metric = Metric("rmse", compute_rmse, margin=0.01)
    return Task("mackey_glass_lstm", Forecaster, create_data, compute_loss, metric, SETTINGS)
