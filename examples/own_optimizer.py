"""Does my fractional optimizer beat tuned SGD and AdamW on my network?"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fracbp
from fracbp.rules import Rule, State, Step


@dataclass(frozen=True)
class GrunwaldLetnikov(Rule):
    order: float = -0.5  # of the fractional difference of the last three gradients

    def init(self, weights: Tensor) -> State:
        return {"last": torch.zeros_like(weights), "older": torch.zeros_like(weights)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        first, second = -self.order, self.order * (self.order - 1) / 2
        direction = gradient + first * state["last"] + second * state["older"]
        return direction, {"last": gradient, "older": state["last"]}  # w ← w − lr · direction


def small_cnn(input_shape: tuple[int, ...], outputs: int, hidden: int) -> nn.Module:
    features = nn.Conv2d(input_shape[0], hidden, 3), nn.BatchNorm2d(hidden), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.LazyLinear(outputs))


def digits() -> TensorDataset:
    pixels, labels = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(pixels / 16).view(-1, 1, 8, 8), torch.tensor(labels))


if __name__ == "__main__":
    settings = {"dataset": digits(), "model": small_cnn, "model.hidden": 8, "train.batch_size": 64}
    budget = {"train.epochs": 6, "repeats": 5, "search.repeats": 1, "search.budget": 6}
    study = fracbp.compare({"mine": GrunwaldLetnikov()}, settings | budget, folder="outputs/own_optimizer")
    print(study.verdict, study.report(), sep="\n")
