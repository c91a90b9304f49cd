"""A model with complex parameters, as a Fourier neural operator has, trains as in a plain loop."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import fracbp


class SpectralFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.head = nn.Linear(4, 1)

    def forward(self, signals):
        return self.head(torch.fft.irfft(torch.fft.rfft(signals) * self.gains))


def compute_loss(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.parametrize("repeats", [1, 3])
def test_complex_parameters_follow_the_plain_loop(repeats):
    signals = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(signals, signals.sum(1, keepdim=True))
    task = fracbp.Task("spectral", SpectralFilter, (data, TensorDataset(*data[:10])), compute_loss)
    train = {"train.epochs": 10, "train.batch_size": "full", "train.schedule": "constant", "train.warmup": 0}
    settings = {"task": task, "optimizer": torch.optim.Adam, "optimizer.lr": 0.05, "device": "cpu"}
    study = fracbp.run(settings | train | {"repeats": repeats})

    torch.manual_seed(0)
    model = SpectralFilter()
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for _ in range(10):
        optimizer.zero_grad()
        compute_loss(model, data.tensors).backward()
        optimizer.step()
    torch.testing.assert_close(study.get_state_dict(seed=0), dict(model.state_dict()))
