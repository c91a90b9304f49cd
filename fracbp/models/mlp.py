"""Batched MLPs with closed-form forward and backward passes. Activations are [models, units, rows]."""

__lazy_modules__ = ["fracbp.models.modules"]

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracbp.models.losses import apply_head
from fracbp.models.modules import find_runs

# torch's own products go to MKL, which leaves AVX-512 unused on AMD processors. oneDNN does not.
_ONEDNN_IS_FAST = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_ONEDNN_MIN_PRODUCTS = 1_000_000  # below this, oneDNN's setup costs more than it saves


def multiply_batched(left: Tensor, right: Tensor) -> Tensor:
    """Return `torch.bmm(left, right)`, through oneDNN where that is faster."""
    return (
        _multiply_with_onednn(left, right[0])
        if left.shape[0] == 1 and _is_onednn_faster(left, right)
        else left.bmm(right)
    )


def _is_onednn_faster(left: Tensor, right: Tensor) -> bool:
    return (
        _ONEDNN_IS_FAST
        and left.is_cpu
        and left.dtype == torch.float32
        and left.shape[-1] >= 32
        and left.numel() * right.shape[-1] >= _ONEDNN_MIN_PRODUCTS
    )


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(left, right.T, None, "none", [], "")


aten = torch.ops.aten


class Activation(NamedTuple):
    apply_: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]  # (delta, activation, grad_input=)


def _tanh_(z: Tensor) -> Tensor:
    # Four passes, yet on AMD processors a fifth of the time of MKL's tanh.
    return z.mul_(2).sigmoid_().mul_(2).sub_(1) if z.is_cpu else z.tanh_()


ACTIVATIONS = {
    "sigmoid": Activation(Tensor.sigmoid_, aten.sigmoid_backward.grad_input),
    "tanh": Activation(_tanh_, aten.tanh_backward.grad_input),
    "relu": Activation(Tensor.relu_, partial(aten.threshold_backward.grad_input, threshold=0)),
}


class Layers(NamedTuple):
    first: Tensor  # [networks, units, inputs + 1], the bias last
    later: Sequence[tuple[Tensor, Tensor]]  # weight [networks, out, in] and bias [networks, out, 1]


def compute_activations(layers: Layers, columns: Tensor, activation: str) -> list[Tensor]:
    """Return each hidden layer's activations, followed by the outputs before the output function.

    `columns` is [batches, inputs + 1, rows]. Each batch serves an equally long run of the models.
    """
    model_count, units, inputs = layers.first.shape
    z = multiply_batched(layers.first.reshape(len(columns), -1, inputs), columns).view(model_count, units, -1)
    hidden = []
    for weight, bias in layers.later:
        hidden.append(ACTIVATIONS[activation].apply_(z))
        z = torch.bmm(weight, z).add_(bias)
    return [*hidden, z]


Sizes = tuple[int, ...]  # the inputs, each hidden layer's units, and the outputs


def count_parameters(sizes: Sequence[int]) -> int:
    return sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(sizes))


def count_dense_layer_weights(sizes: Sequence[int]) -> dict[str, int]:
    """Return each layer's number of weights and biases, under the layer's number from 1."""
    return {str(number): count_parameters(pair) for number, pair in enumerate(pairwise(sizes), 1)}


def split_layers(weights: Tensor, counts: dict[str, int]) -> dict[str, Tensor]:
    """Split the last dimension of `weights` into flat tensors, named `layers/NAME` for each of `counts`."""
    parts = weights.split(list(counts.values()), -1)
    return {
        f"layers/{name}": part.flatten() for name, part in zip(counts, parts, strict=True) if part.numel()
    }


@lru_cache(maxsize=32)
def initialize_layers(sizes: Sizes, seed: int) -> list[tuple[Tensor, Tensor]]:
    """Return the weights and biases that `torch.nn.Linear` layers draw after `torch.manual_seed(seed)`."""
    generator = torch.Generator().manual_seed(seed)

    def draw_uniform(fan_in: int, *shape: int) -> Tensor:
        bound = 1 / math.sqrt(fan_in)
        return torch.empty(shape, dtype=torch.float32).uniform_(-bound, bound, generator=generator)

    return [
        (draw_uniform(fan_in, fan_out, fan_in), draw_uniform(fan_in, fan_out))
        for fan_in, fan_out in pairwise(sizes)
    ]


class Weights:
    """The parameters, in one or two blocks of [models, parameters], zero-padded up to `sizes`.

    With `stride`, the first layer is a separate block whose rows are that far apart, so that its products
    need no copy. Without it, there is one block, which takes the fewest operations.
    """

    def __init__(self, blocks: list[Tensor], sizes: Sizes, stride: int | None) -> None:
        self.blocks, self.sizes, self.stride = blocks, sizes, stride
        first_size = sizes[1] * (stride or sizes[0] + 1)
        first = blocks[0][:, :first_size].unflatten(1, (sizes[1], -1))[:, :, : sizes[0] + 1]
        rest = blocks[1] if stride else blocks[0][:, first_size:]
        later = []
        for fan_in, fan_out in pairwise(sizes[1:]):
            weight, bias, rest = rest.tensor_split([fan_out * fan_in, fan_out * (fan_in + 1)], dim=1)
            later.append((weight.unflatten(1, (fan_out, fan_in)), bias.unsqueeze(2)))
        self.layers = Layers(first, later)

    @classmethod
    def zeros(
        cls, model_count: int, sizes: Sizes, stride: int | None, dtype: torch.dtype, device: torch.device
    ) -> "Weights":
        lengths = [sizes[1] * stride, count_parameters(sizes[1:])] if stride else [count_parameters(sizes)]
        return cls([torch.zeros(model_count, n, dtype=dtype, device=device) for n in lengths], sizes, stride)

    def with_blocks(self, blocks: list[Tensor]) -> "Weights":
        return Weights(blocks, self.sizes, self.stride)

    def get_layers(self, model_slice: slice, sizes: Sizes) -> Layers:
        """Return views of the layers of `model_slice`, truncated to `sizes`."""
        first, later = self.layers
        truncated = [
            (weight[model_slice, :fan_out, :fan_in], bias[model_slice, :fan_out])
            for (weight, bias), (fan_in, fan_out) in zip(later, pairwise(sizes[1:]), strict=True)
        ]
        return Layers(first[model_slice, : sizes[1]], truncated)

    def get_linear_layers(self, model_slice: slice, sizes: Sizes) -> list[tuple[Tensor, Tensor]]:
        """Like `get_layers`, but in the shapes of `torch.nn.Linear` after the leading model dimension."""
        first, later = self.get_layers(model_slice, sizes)
        return [(first[:, :, :-1], first[:, :, -1]), *((w, b[:, :, 0]) for w, b in later)]


_CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**25}


class DenseNetworks:
    """The `Networks` of MLPs that have one depth, and differ in width and seed."""

    def __init__(
        self,
        sizes: Sequence[Sizes],
        seeds: Sequence[int],
        activation: str,
        stride: int | None,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.sizes, self.activation = sizes, activation
        self.weights = Weights.zeros(len(sizes), _get_max_sizes(sizes), stride, dtype, device)
        self.weight_block_count = len(self.weights.blocks)
        self.size_runs = find_runs(sizes)
        # Padding changes no output, so only large networks are worth evaluating width by width.
        self.evaluates_by_width = stride is not None
        for model_slice, (model_sizes, seed) in find_runs(list(zip(sizes, seeds, strict=True))):
            layers = self.weights.get_linear_layers(model_slice, model_sizes)
            for layer, initial in zip(layers, initialize_layers(model_sizes, seed), strict=True):
                for part, values in zip(layer, initial, strict=True):
                    part.copy_(values.to(device))

    def get_tensors(self) -> list[Tensor]:
        return self.weights.blocks

    def load_tensors(self, tensors: list[Tensor]) -> None:
        for block, tensor in zip(self.weights.blocks, tensors, strict=True):
            block.copy_(tensor)

    def create_padding_masks(self) -> list[Tensor]:
        """Return a mask for each block that is true at padding, or an empty list if all sizes are equal."""
        if len(set(self.sizes)) == 1:
            return []
        mask = self.weights.with_blocks(
            [torch.ones_like(block, dtype=torch.bool) for block in self.weights.blocks]
        )
        for model_slice, sizes in self.size_runs:
            for weight, bias in mask.get_linear_layers(model_slice, sizes):
                weight.fill_(False)
                bias.fill_(False)
        return mask.blocks

    def get_unpadded_weights(self, tensors: list[Tensor], model_slice: slice) -> Tensor:
        first, later = self.weights.with_blocks(tensors).get_layers(
            model_slice, self.sizes[model_slice.start]
        )
        parts = [first, *(part for layer in later for part in layer)]
        return torch.cat([part.flatten(1) for part in parts], 1)

    def iterate_outputs(
        self, model_slice: slice, inputs: Tensor, rows: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        sizes = _get_max_sizes(self.sizes[model_slice]) if self.evaluates_by_width else self.weights.sizes
        first, later = self.weights.get_layers(model_slice, sizes)
        layers = Layers(first.contiguous(), later)
        values_per_row = len(first) * max(sizes[1:]) + inputs.shape[1]
        chunk_rows = max(1, _CHUNK_VALUES[inputs.device.type] // values_per_row // 128) * 128
        for chunk in rows.split(chunk_rows):
            columns = inputs.index_select(0, chunk).T[None]
            yield compute_activations(layers, columns, self.activation)[-1], chunk

    def export_model(self, model_index: int) -> dict[str, Any]:
        model_slice = slice(model_index, model_index + 1)
        layers = [
            {"weight": weight[0].cpu().clone(), "bias": bias[0].cpu().clone()}
            for weight, bias in self.weights.get_linear_layers(model_slice, self.sizes[model_index])
        ]
        return {"kind": "network", "activation": self.activation, "layers": layers}


def _get_max_sizes(sizes: Sequence[Sizes]) -> Sizes:
    return tuple(map(max, zip(*sizes, strict=True)))


def backpropagate(
    layers: Layers, activation: str, head: str, activations: list[Tensor], targets: Tensor
) -> tuple[Tensor | None, list[Tensor]]:
    """Overwrite the hidden `activations` with the mean loss's gradients at their pre-activations.

    `targets` is [batches, 1, outputs, rows]. Return `(factor, later)`, where `later` lists the gradients of
    the later layers' weights and biases, each as [models, values]. The caller computes the first layer's
    gradient as `activations[0] @ inputs`, times `factor` unless that is None.
    """
    *hidden, z = activations
    model_count, outputs, size = z.shape
    y = apply_head(z, head)
    delta = torch.sub(y.view(len(targets), -1, outputs, size), targets).reshape(z.shape)
    if head == "sigmoid":
        aten.sigmoid_backward.grad_input(delta, y, grad_input=delta)
    delta.div_(size)

    later: list[Tensor] = []
    factor = None
    for (weight, _), below in zip(reversed(layers.later), reversed(hidden), strict=True):
        later[:0] = torch.bmm(delta, below.mT).view(model_count, -1), delta.sum(2)
        if outputs == 1 and len(hidden) == 1:
            factor = weight.mT  # deferred to the weights' gradient, which is smaller
        else:
            delta = torch.bmm(weight.mT, delta)
        delta = ACTIVATIONS[activation].backward(delta, below, grad_input=below)
    return factor, later
