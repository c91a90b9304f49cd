"""A user's module. The tests copy it to a temporary directory."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from fracbp.rules import Rule

with Path("imports.log").open("a") as log:
    log.write("imported\n")


@dataclass(frozen=True)
class Sign(Rule):
    momentum: float = 0.9

    def init(self, weights):
        return {"mean": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        mean = self.momentum * state["mean"] + (1 - self.momentum) * gradient
        return mean.sign(), {"mean": mean}


@dataclass(frozen=True)
class Broken(Rule):
    def update(self, gradient, weights, state, step):
        return gradient * state["never set"], state


def net(input_shape, outputs, hidden, dropout=0.0):
    inputs = torch.Size(input_shape).numel()
    layers = [nn.Linear(inputs, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, outputs)]
    return nn.Sequential(nn.Flatten(), *layers)


def broken_net(input_shape, outputs, hidden):
    return nn.Linear(input_shape[7], outputs)


def table(rows=60):
    with Path("reads.log").open("a") as log:
        log.write("read\n")
    inputs = torch.randn(rows, 3, generator=torch.Generator().manual_seed(0))
    return inputs, inputs.sum(1)


def images():
    labels = torch.arange(60) % 2
    noise = torch.randn(60, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    return TensorDataset(noise + labels.view(-1, 1, 1, 1), labels)
