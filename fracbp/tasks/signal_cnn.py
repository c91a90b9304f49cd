"""A 1-D CNN that classifies generated signals.

Each class has a fixed template. A signal is a template at a random offset and amplitude, plus white noise.
The design follows MNIST-1D (Greydanus and Kobak, ICML 2024), with random templates and fewer transformations.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fracbp import Metric, Task
from fracbp.tasks.common import DEFINITION_SEED, ROW_COUNT, SETTINGS, Batch, concatenate_batches, split_rows

CLASS_COUNT, TEMPLATE_LENGTH, SIGNAL_LENGTH = 8, 8, 16
NOISE_STD = 0.4


def create_templates() -> Tensor:
    """Return one template per class, each with a root mean square of 1."""
    generator = torch.Generator().manual_seed(DEFINITION_SEED)
    templates = torch.randn(CLASS_COUNT, TEMPLATE_LENGTH, generator=generator)
    return templates / templates.square().mean(1, keepdim=True).sqrt()


def create_data(seed: int) -> tuple[TensorDataset, ...]:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASS_COUNT, (ROW_COUNT,), generator=generator)
    offsets = torch.randint(SIGNAL_LENGTH - TEMPLATE_LENGTH + 1, (ROW_COUNT, 1), generator=generator)
    amplitudes = 0.75 + 0.5 * torch.rand(ROW_COUNT, 1, generator=generator)
    signals = NOISE_STD * torch.randn(ROW_COUNT, SIGNAL_LENGTH, generator=generator)
    signals.scatter_add_(1, offsets + torch.arange(TEMPLATE_LENGTH), amplitudes * create_templates()[labels])
    return split_rows(signals[:, None], labels)


def create_model(hidden: int = 12) -> nn.Module:
    return nn.Sequential(
        nn.Conv1d(1, hidden, kernel_size=4),  # 13 positions
        nn.ReLU(),
        nn.Conv1d(hidden, hidden, kernel_size=5, stride=2),  # 5 positions
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(5 * hidden, CLASS_COUNT),
    )


def compute_loss(model: nn.Module, batch: Batch) -> Tensor:
    signals, labels = batch
    return nn.functional.cross_entropy(model(signals), labels)


def compute_accuracy(model: nn.Module, batches: Sequence[Batch]) -> Tensor:
    signals, labels = concatenate_batches(batches)
    return (model(signals).argmax(1) == labels).to(signals.dtype).mean()


def create_task() -> Task:
    metric = Metric("accuracy", compute_accuracy, maximize=True, margin=0.015)
    return Task("signal_cnn", create_model, create_data, compute_loss, metric, SETTINGS)
