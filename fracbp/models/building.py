"""Builds the `torch.nn.Module` of a model specification, including LeNet-5, 2c2d and a residual network."""

from collections.abc import Callable
from itertools import pairwise
from math import ceil, prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fracbp.config.model import ModelSpec
from fracbp.data.dataset import Dataset
from fracbp.errors import require

MIN_SIDE = 12  # two poolings and an unpadded 5 × 5 kernel reduce this to one pixel


def create_lenet(
    input_shape: tuple[int, ...], outputs: int, hidden: int, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Module:
    """Return LeNet-5 (LeCun, Bottou, Bengio & Haffner) with max pooling.

    `hidden` is the first layer's channel count, and the other layers scale in proportion. LeNet-5 has 6.
    """
    channels, height, width = input_shape
    require(
        min(height, width) >= MIN_SIDE,
        f"model=lenet needs images of {MIN_SIDE} pixels a side, not {height} × {width}: use model=resnet",
    )
    second_channels = round(hidden * 16 / 6)
    pixels = ((height // 2 - 4) // 2) * ((width // 2 - 4) // 2)
    # The activations are monotonic, so applying them after pooling is equivalent, at a quarter of the cost.
    return nn.Sequential(
        nn.Conv2d(channels, hidden, 5, padding=2),
        nn.MaxPool2d(2),
        activation(),
        nn.Conv2d(hidden, second_channels, 5),
        nn.MaxPool2d(2),
        activation(),
        nn.Flatten(),
        nn.Linear(second_channels * pixels, 20 * hidden),
        activation(),
        nn.Linear(20 * hidden, 14 * hidden),
        activation(),
        nn.Linear(14 * hidden, outputs),
    )


def create_2c2d(
    input_shape: tuple[int, ...], outputs: int, hidden: int, activation: Callable[[], nn.Module] = nn.ReLU
) -> nn.Module:
    """Return 2c2d, with its initialisation, from DeepOBS (Schneider, Balles & Hennig).

    `hidden` is the first layer's channel count, and the other layers scale in proportion. DeepOBS has 32.
    """
    channels, height, width = input_shape
    module = nn.Sequential(
        nn.Conv2d(channels, hidden, 5, padding=2),
        nn.MaxPool2d(2, ceil_mode=True),
        activation(),
        nn.Conv2d(hidden, 2 * hidden, 5, padding=2),
        nn.MaxPool2d(2, ceil_mode=True),
        activation(),
        nn.Flatten(),
        nn.Linear(2 * hidden * ceil(height / 4) * ceil(width / 4), 32 * hidden),
        activation(),
        nn.Linear(32 * hidden, outputs),
    )
    for layer in module:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.trunc_normal_(layer.weight, std=0.05, a=-0.1, b=0.1)
            nn.init.constant_(layer.bias, 0.05)
    return module


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            _create_convolution(inputs, outputs, 3, stride),
            activation(),
            _create_convolution(outputs, outputs, 3, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _create_convolution(inputs, outputs, 1, stride)
        self.activation = activation()

    def forward(self, images: Tensor) -> Tensor:
        return self.activation(self.residual(images) + self.shortcut(images))


def create_resnet(
    input_shape: tuple[int, ...],
    outputs: int,
    hidden: int,
    activation: Callable[[], nn.Module] = nn.ReLU,
    depth: int = 1,
) -> nn.Module:
    """Return a ResNet (He, Zhang, Ren & Sun): stages of `depth` blocks with 1, 2, 4 × `hidden` channels."""
    layers = [_create_convolution(input_shape[0], hidden, 3, 1), activation()]
    channels = hidden
    for width in (hidden, 2 * hidden, 4 * hidden):
        for _ in range(depth):
            layers.append(ResidualBlock(channels, width, 1 if width == channels else 2, activation))
            channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, outputs))


def _create_convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


_ACTIVATIONS = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}


class Signature(NamedTuple):
    """A module's input shape and output count, for one row."""

    input_shape: tuple[int, ...]
    outputs: int
    integer_inputs: bool = False

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Signature":
        return cls(dataset.input_shape, dataset.outputs, dataset.integer_inputs)

    def reshape_inputs(self, rows: Tensor) -> Tensor:
        """Reshape flat `rows` to the module's input shape, dropping the trailing column of ones."""
        inputs = rows[..., : prod(self.input_shape)].unflatten(-1, self.input_shape)
        return inputs.to(torch.int64) if self.integer_inputs else inputs.contiguous()


def build_module(model: ModelSpec, signature: Signature) -> nn.Module:
    """Return a new module, initialised from torch's global generator."""
    shape, outputs, _ = signature
    if model.code is not None:
        module = model.code(shape, outputs, model.hidden)
        require(
            isinstance(module, nn.Module),
            f"{model.code.target} returns a {type(module).__name__}: it must return a torch.nn.Module",
        )
        return module
    activation = _ACTIVATIONS[model.activation]
    if model.name == "mlp":
        layers: list[nn.Module] = [nn.Flatten()]
        for inputs, units in pairwise(model.get_layer_sizes(prod(shape), outputs)):
            layers += [nn.Linear(inputs, units), activation()]
        return nn.Sequential(*layers[:-1])
    require(
        len(shape) == 3 and not signature.integer_inputs,
        f"model={model.name} needs images of the shape (channels, height, width), "
        f"but a sample has the shape {shape}: use model=mlp, or give images",
    )
    assert isinstance(model.hidden, int)
    if model.name == "lenet":
        return create_lenet(shape, outputs, model.hidden, activation)
    if model.name == "2c2d":
        return create_2c2d(shape, outputs, model.hidden, activation)
    return create_resnet(shape, outputs, model.hidden, activation, model.depth)
