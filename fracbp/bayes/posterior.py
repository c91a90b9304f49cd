"""Batched dense networks with explicit derivatives, and the posterior over their weights.

Weights are flat, [networks, weights]. Each layer is stored as [inputs + 1, units], with its biases last. Rows
are always the last axis, and the inputs are [inputs + 1, rows], ending in a row of ones.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.models.mlp import ACTIVATIONS, Sizes, count_parameters


class Layer(NamedTuple):
    """Views of the flat weights."""

    matrix: Tensor  # [networks, inputs + 1, units]
    kernel: Tensor  # [networks, units, inputs]
    bias: Tensor  # [networks, units, 1]


@dataclass(frozen=True)
class Network:
    sizes: Sizes
    activation: str

    @property
    def layer_weight_counts(self) -> list[int]:
        return [(inputs + 1) * units for inputs, units in pairwise(self.sizes)]

    @property
    def weight_count(self) -> int:
        return count_parameters(self.sizes)

    @property
    def output_count(self) -> int:
        return self.sizes[-1]

    def get_layers(self, weights: Tensor) -> list[Layer]:
        parts = zip(weights.split(self.layer_weight_counts, 1), self.sizes[1:], strict=True)
        layers = [part.unflatten(1, (-1, units)) for part, units in parts]
        return [Layer(matrix, matrix[:, :-1].mT, matrix[:, -1:].mT) for matrix in layers]

    def forward(self, layers: list[Layer], inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the linear outputs and each hidden layer's activations, all [networks, units, rows]."""
        first = layers[0].matrix
        values, hidden = torch.bmm(first.mT, inputs.expand(len(first), -1, -1)), []
        for layer in layers[1:]:
            hidden.append(self._activate(values))
            values = torch.baddbmm(layer.bias, layer.kernel, hidden[-1])
        return values, hidden

    def compute_gradient(
        self, layers: list[Layer], inputs: Tensor, hidden: list[Tensor], delta: Tensor
    ) -> Tensor:
        """Backpropagate `delta`, a gradient with respect to the outputs, to [networks, weights]."""
        parts: list[Tensor] = []
        for layer, values in zip(layers[:0:-1], hidden[::-1], strict=True):
            parts += [delta.sum(2), torch.bmm(values, delta.mT).flatten(1)]
            kernel = layer.kernel.mT
            delta = kernel * delta if kernel.shape[2] == 1 else torch.bmm(kernel, delta)
            ACTIVATIONS[self.activation].backward(delta, values, grad_input=delta)
        parts.append(torch.bmm(inputs.expand(len(delta), -1, -1), delta.mT).flatten(1))
        return torch.cat(parts[::-1], 1)

    def compute_jacobian(
        self, layers: list[Layer], inputs: Tensor, hidden: list[Tensor], mixing: Tensor
    ) -> Tensor:
        """Return the derivatives of linear combinations of the outputs, [networks, weights, combinations,
        rows].

        `mixing` holds their coefficients, [networks, outputs, combinations, rows or 1].
        """
        delta = mixing.expand(-1, -1, -1, inputs.shape[1])
        jacobian = inputs.new_empty(len(delta), self.weight_count, *delta.shape[2:])
        blocks = jacobian.split(self.layer_weight_counts, 1)
        for layer, values, block in zip(layers[:0:-1], hidden[::-1], blocks[:0:-1], strict=True):
            block = block.unflatten(1, layer.matrix.shape[1:])
            torch.mul(values[:, :, None, None], delta[:, None], out=block[:, :-1])
            block[:, -1] = delta
            delta = torch.bmm(layer.kernel.mT, delta.flatten(2)).unflatten(2, delta.shape[2:])
            ACTIVATIONS[self.activation].backward(delta, values[:, :, None], grad_input=delta)
        torch.mul(inputs[:, None, None], delta[:, None], out=blocks[0].unflatten(1, (len(inputs), -1)))
        return jacobian

    def _activate(self, values: Tensor) -> Tensor:
        if self.activation == "tanh" and values.is_cpu:
            # Stored results have the rounding of NumPy's tanh, which differs from that of `ACTIVATIONS`.
            array = values.numpy()
            np.tanh(array, out=array)
            return values
        return ACTIVATIONS[self.activation].apply_(values)


CPU_CHUNK_VALUES = 2**20
_MAX_CHUNK_VALUES = 2**25


class Precisions(NamedTuple):
    prior: Tensor  # MacKay's α, [networks, groups]
    noise: Tensor  # MacKay's β, [networks, outputs]; ones for classes


def compute_chunk_size(values_per_row: int, device: torch.device) -> int:
    """Return the rows per chunk: on a CPU about what fits in the cache, but enough for a fast matmul."""
    preferred = max(128, CPU_CHUNK_VALUES // values_per_row) if device.type == "cpu" else _MAX_CHUNK_VALUES
    return max(1, min(preferred, _MAX_CHUNK_VALUES // values_per_row))


class Posterior:
    """Takes inputs [rows, inputs + 1], and targets [rows, outputs] that are standardised or one-hot."""

    def __init__(
        self,
        network: Network,
        inputs: Tensor,
        targets: Tensor,
        has_classes: bool = False,
        per_input: bool = False,
    ) -> None:
        self.network, self.has_classes, self.row_count = network, has_classes, len(inputs)
        self.head = "softmax" if has_classes else "linear"
        self.inputs, self.targets = inputs.T.contiguous(), targets.T.contiguous()
        # The weight groups that share a prior: each layer's weights, then its biases.
        groups = [size for fan_in, units in pairwise(network.sizes) for size in (fan_in * units, units)]
        self._sizes = [network.sizes[1]] * network.sizes[0] + groups[1:] if per_input else groups
        self._input_groups = network.sizes[0] if per_input else 1  # the first groups, which are equal in size
        sizes = torch.tensor(self._sizes, device=inputs.device)
        self.group_index, self.group_sizes = torch.repeat_interleave(sizes), sizes.to(inputs.dtype)

    def sum_by_group(self, values: Tensor) -> Tensor:
        """Sum [networks, weights] to [networks, groups]. `index_add` is nondeterministic on a GPU."""
        count = self._input_groups
        first, *rest = values.split([count * self._sizes[0], *self._sizes[count:]], 1)
        sums = [first.unflatten(1, (count, -1)).sum(2), *(part.sum(1, keepdim=True) for part in rest)]
        return torch.cat(sums, 1)

    def iterate_chunks(self, values_per_row: int) -> Iterator[tuple[Tensor, Tensor]]:
        rows = compute_chunk_size(values_per_row, self.inputs.device)
        return zip(self.inputs.split(rows, 1), self.targets.split(rows, 1), strict=True)

    def compute_losses(self, weights: Tensor) -> Iterator[Tensor]:
        """Yield half the squared error, or the cross-entropy, as [networks, outputs, rows] per chunk."""
        layers = self.network.get_layers(weights)
        for inputs, targets in self.iterate_chunks(len(weights) * max(self.network.sizes[1:])):
            outputs = self.network.forward(layers, inputs)[0]
            yield -targets * outputs.log_softmax(1) if self.has_classes else (outputs - targets).square_() / 2

    def compute_misfit(self, weights: Tensor) -> Tensor:
        """Return the data term E_D, [networks, outputs]."""
        return sum((losses.sum(2) for losses in self.compute_losses(weights)), weights.new_zeros(()))

    def compute_energy(self, weights: Tensor, misfit: Tensor, precisions: Precisions) -> Tensor:
        """Return β E_D + Σ α E_g: the negative log posterior, up to terms independent of the weights."""
        penalty = (precisions.prior[:, self.group_index] * weights.square()).sum(1, dtype=torch.float64) / 2
        return (precisions.noise * misfit).sum(1) + penalty

    def compute_log_likelihood(self, misfit: Tensor, noise: Tensor) -> Tensor:
        normaliser = 0.0 if self.has_classes else self.row_count / 2 * (noise / (2 * math.pi)).log()
        return (normaliser - noise * misfit).sum(1)

    def compute_delta(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> Tensor:
        """Return the gradient of β E_D at the outputs. `noise` is [networks, outputs, rows or 1]."""
        return outputs.softmax(1).sub_(targets) if self.has_classes else (outputs - targets).mul_(noise)

    def linearise_chunks(self, layers: list[Layer], noise: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield per chunk of rows the gradient of β E_D, and R such that R Rᵀ is its Gauss–Newton matrix."""
        network = self.network
        identity = torch.eye(network.output_count, dtype=noise.dtype, device=noise.device)[:, :, None]
        for inputs, targets in self.iterate_chunks(len(noise) * network.weight_count * network.output_count):
            outputs, hidden = network.forward(layers, inputs)
            delta = self.compute_delta(outputs, targets, noise[:, :, None])
            gradient = network.compute_gradient(layers, inputs, hidden, delta)
            if self.has_classes:
                # diag(p) − p pᵀ = Σ_k p_k (e_k − p)(e_k − p)ᵀ
                probabilities = outputs.softmax(1)
                mixing = (identity - probabilities[:, :, None]) * probabilities.sqrt()[:, None]
            else:
                mixing = identity * noise.sqrt()[:, None, :, None]
            yield gradient, network.compute_jacobian(layers, inputs, hidden, mixing).flatten(2)
