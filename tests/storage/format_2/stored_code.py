"""The user code and the calls that created the directories beside this file, with fracbp 0.2.0.

`rule` and `interrupted` were created under Python 3.12 and torch 2.11, and the others under Python 3.15.
Their TensorBoard files were deleted.
"""

from dataclasses import dataclass

import torch
from torch import nn

import fracbp
from fracbp.rules import Caputo, Momentum, Rule, chain

EXPONENT = 0.5
SLOPE = 0.1


@dataclass(frozen=True)
class Power(Rule):
    momentum: float = 0.5

    def init(self, weights):
        return {"mean": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        mean = self.momentum * state["mean"] + gradient
        return mean * (mean.abs() + 0.01) ** -EXPONENT, {"mean": mean}


def create_model(input_shape, outputs, hidden):
    return nn.Sequential(nn.Linear(input_shape[0], hidden), nn.LeakyReLU(SLOPE), nn.Linear(hidden, outputs))


COMMON = {"model.hidden": 3, "train.epochs": 12, "search.repeats": 1, "device": "cpu", "report": False}
TABLE = {"dataset": "table", "dataset.path": "homes.csv", "dataset.target": "price"}


def train(name, **changes):
    if name == "comparison":
        settings = COMMON | {"repeats": 2, "twin": False, "search.budget": 4} | changes
        return fracbp.compare({"mine": Power()}, settings, {"SGD": "sgd"}, name)
    settings = {
        "rule": {"optimizer": Power()},
        "chain": {"optimizer": chain(Caputo(0.5), Power(), Momentum(0.5)), "optimizer.lr": 0.01},
        "class": {"optimizer": torch.optim.Adagrad},
        "model": {"model": create_model, "optimizer": "adam", "optimizer.lr": 0.01},
        "table": TABLE
        | {"optimizer": "adam", "optimizer.lr": 0.01, "train.averaging": 0.3, "train.patience": 4},
        "interrupted": TABLE | {"optimizer": Power(), "model": create_model},
    }
    return fracbp.run(COMMON | settings[name] | changes, name)
