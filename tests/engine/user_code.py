"""Rules, models and data as users would write them."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.rules import Rule, tunable


@dataclass(frozen=True)
class Letnikov(Rule):
    """Shifts its history: the next state aliases the gradient and the current state's tensors."""

    order: float = tunable(0.3, -1, 1)
    memory: int = 3

    def init(self, weights):
        return dict.fromkeys((f"lag{j}" for j in range(1, self.memory + 1)), torch.zeros_like(weights))

    def update(self, gradient, weights, state, step):
        history = [gradient, *state.values()]
        direction, coefficient = gradient, 1
        for j in range(1, self.memory + 1):
            coefficient = coefficient * (1 - (self.order + 1) / j)
            direction = direction + coefficient * history[j]
        return direction, dict(zip(state, history, strict=False))


@dataclass(frozen=True)
class NeedsFloats(Rule):
    order: float = 0.5

    def update(self, gradient, weights, state, step):
        return gradient / math.gamma(self.order) * (2 if step.count > 2 else 1), {}


def create_cnn(input_shape, outputs, hidden):
    return nn.Sequential(
        nn.Conv2d(input_shape[0], hidden, 3, bias=False),
        nn.BatchNorm2d(hidden),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(hidden * (input_shape[1] - 2) * (input_shape[2] - 2), outputs),
    )


class Recurrent(nn.Module):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__()
        self.lstm, self.last = nn.LSTM(input_shape[-1], hidden, batch_first=True), nn.Linear(hidden, outputs)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.last(self.lstm(x)[0][:, -1])


class Transformer(nn.Module):
    def __init__(self, input_shape, outputs, hidden, dropout=0.2):
        super().__init__()
        self.embedding = nn.Embedding(7, 2 * hidden)
        # The keys' bias would have a gradient of pure rounding error, which Adam magnifies.
        self.layer = nn.TransformerEncoderLayer(
            2 * hidden, 2, 4, dropout, "gelu", batch_first=True, bias=False
        )
        self.last = nn.Linear(2 * hidden, outputs)

    def forward(self, tokens):
        return self.last(self.layer(self.embedding(tokens)).mean(1))


class TiedAndFrozen(nn.Module):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__()
        self.first = nn.Linear(math.prod(input_shape), hidden).requires_grad_(False)
        self.middle, self.again, self.last = (
            nn.Linear(hidden, hidden),
            nn.Linear(hidden, hidden),
            nn.Linear(hidden, outputs),
        )
        self.again.weight = self.middle.weight

    def forward(self, x):
        return self.last(self.again(self.middle(self.first(x.view(len(x), -1)).tanh()).tanh()))


def create_data(*shape, rows=20, tokens=False):
    random, size = np.random.default_rng(0), math.prod(shape)
    x = random.integers(7, size=(rows, size)).astype(float) if tokens else random.normal(size=(rows, size))
    names = [f"x{index}" for index in range(size)]
    y = np.arange(rows) % 3
    dataset = Dataset(
        x, y, names, ["y"], [0, 1, 2], standardise=False, input_shape=shape, integer_inputs=tokens
    )
    return LoadedDataSpec(dataset=dataset)
