"""What `vmap` lacks to match a plain loop: recurrent layers, attention, input gradients and random draws."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.eager_transforms import enable_inplace_requires_grad
from torch.nn.functional import dropout, embedding, pad
from torch.overrides import TorchFunctionMode

# A cell's tensors have the shape [features, rows], so that each gate is contiguous.
type CellState = tuple[Tensor, ...]  # the hidden state first
type Cell = Callable[[Tensor, CellState], CellState]

_DISPATCH_KEY = "FuncTorchBatchedDecomposition"


@cache  # the registrations last as long as the library object
def register_batching_rules() -> torch.library.Library:
    """Let `vmap` run `nn.LSTM`, `nn.GRU` and attention on a CPU. Code outside `vmap` is not affected."""
    library = torch.library.Library("aten", "IMPL")
    decompositions: dict[str, Callable[..., Any]] = {
        "lstm.input": partial(_run_recurrent_layers, _create_lstm_cell),
        "gru.input": partial(_run_recurrent_layers, _create_gru_cell),
        "_scaled_dot_product_flash_attention_for_cpu": _compute_attention,
    }
    for name, function in decompositions.items():
        keys = _DISPATCH_KEY, "FuncTorchBatched"
        if not any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys):
            library.impl(name, function, _DISPATCH_KEY)
    return library


def _make_gradient_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor`'s values. A gradient with permuted strides would slow the elementwise kernels."""
    return tensor.flatten().view(tensor.shape)


def _create_affine_map(weights: list[Tensor], biases: list[Tensor], gate_count: int) -> Callable[..., Tensor]:
    """Return the function that sums each weight times an argument, and the biases, in one matrix product."""
    matrix = torch.cat([*weights, *(bias[:, None] for bias in biases)], 1)

    def compute_gates(*inputs: Tensor) -> Tensor:
        ones = inputs[0].new_ones(len(biases), inputs[0].shape[1])
        return (matrix @ torch.cat([*inputs, ones])).unflatten(0, (gate_count, -1))

    return compute_gates


def _create_lstm_cell(weights: list[Tensor], biases: list[Tensor]) -> Cell:
    compute_gates = _create_affine_map(weights, biases, 4)

    def step(inputs: Tensor, state: CellState) -> CellState:
        input_gate, forget_gate, candidate, output_gate = compute_gates(inputs, state[0]).unbind()
        cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
        return output_gate.sigmoid() * cell.tanh(), cell

    return step


def _create_gru_cell(weights: list[Tensor], biases: list[Tensor]) -> Cell:
    compute_input_gates = _create_affine_map(weights[:1], biases[:1], 3)
    compute_hidden_gates = _create_affine_map(weights[1:], biases[1:], 3)

    def step(inputs: Tensor, state: CellState) -> CellState:
        input_reset, input_update, input_new = compute_input_gates(inputs).unbind()
        reset, update, new = compute_hidden_gates(state[0]).unbind()
        candidate = (input_new + (input_reset + reset).sigmoid() * new).tanh()
        return (candidate + (input_update + update).sigmoid() * (state[0] - candidate),)

    return step


def _run_recurrent_layers(
    create_cell: Callable[[list[Tensor], list[Tensor]], Cell],
    inputs: Tensor,
    initial: Tensor | list[Tensor],
    parameters: list[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout_probability: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> tuple[Tensor, ...]:
    """Compute `aten::lstm.input` or `aten::gru.input`. Return the outputs and each part of the last state."""
    direction_count, group_size = 1 + is_bidirectional, 2 + 2 * has_biases
    if (dropout_probability and is_training and layer_count > 1) or len(
        parameters
    ) > layer_count * direction_count * group_size:
        raise NotImplementedError("dropout or proj_size in a recurrent layer")
    initial_states = [initial] if isinstance(initial, Tensor) else initial
    inputs, final_states = inputs.movedim(0 if is_batch_first else 1, -1).contiguous(), []
    for layer in range(layer_count):
        directions = []
        for direction in range(direction_count):
            index = layer * direction_count + direction
            group = parameters[index * group_size : (index + 1) * group_size]
            state, outputs = tuple(each[index].T.contiguous() for each in initial_states), []
            step, order = create_cell(group[:2], group[2:]), -1 if direction else 1
            for features in inputs.unbind()[::order]:
                state = step(features, state)
                outputs.append(state[0])
            directions.append(torch.stack(outputs[::order]))
            final_states.append([_make_gradient_contiguous(each).T for each in state])
        inputs = torch.cat(directions, 1) if is_bidirectional else directions[0]
    inputs = _make_gradient_contiguous(inputs).mT.contiguous()
    inputs = inputs.transpose(0, 1) if is_batch_first else inputs  # with the strides of torch's result
    return inputs, *map(torch.stack, zip(*final_states, strict=True))


def _compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_probability: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and a placeholder for the log-sum-exp, which only the fused backward pass reads."""
    compute = torch.ops.aten._scaled_dot_product_attention_math
    outputs, _ = compute(query, key, value, attn_mask, dropout_probability, is_causal, scale=scale)
    return outputs, outputs[..., 0]


class AllowRequiresGrad(TorchFunctionMode):
    """Lets a loss under `torch.func.grad` call `requires_grad_`, to differentiate by its inputs."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        # The flag is set for each call, because a backward pass resets it.
        with enable_inplace_requires_grad(True) if function is Tensor.requires_grad_ else nullcontext():
            return function(*args, **(kwargs or {}))


class PaddedEmbedding(TorchFunctionMode):
    """Keeps the gradient from every network's `padding_idx`. `vmap` does so only for the first network."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.embedding:
            raise NotImplementedError("torch.embedding")
        if function is not embedding or kwargs["padding_idx"] is None:
            return function(*args, **(kwargs or {}))
        indices, table = args
        vectors = embedding(indices, table, **kwargs | {"padding_idx": None})
        return torch.where(
            (indices == kwargs["padding_idx"] % len(table))[..., None], vectors.detach(), vectors
        )


class UnfoldedConvolutions(TorchFunctionMode):
    """On a CPU, computes a convolution with small patches as a matrix product.

    `vmap` would run a grouped convolution, which takes up to twice as long with few channels in each group.
    """

    MAX_PATCH_RATIO = 5  # of a patch's values to the output channels; above it, copying patches costs more

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.conv1d, torch.conv2d) and len(args) == 7:  # as `nn.Conv2d` calls it
            inputs, weight, bias, stride, padding, dilation, group_count = args
            is_simple = (
                inputs.ndim == weight.ndim
                and inputs.is_contiguous()  # otherwise the outputs may be channels-last
                and all(isinstance(each, tuple) for each in (stride, padding, dilation))
                and len(stride) == len(padding) == weight.ndim - 2
                and group_count == max(dilation) == 1
            )
            if is_simple and weight.shape[1:].numel() <= self.MAX_PATCH_RATIO * len(weight):
                return _convolve_patches(inputs, weight, bias, stride, padding)
        return function(*args, **(kwargs or {}))


def _convolve_patches(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    if any(padding):
        inputs = pad(inputs, [size for size in reversed(padding) for _ in range(2)])
    # With the rows last, copies have long inner loops. `unfold` has a much slower backward pass than slices.
    patches, rank = _make_gradient_contiguous(inputs).movedim(0, -1).contiguous(), len(stride)
    for index, (size, step) in enumerate(zip(weight.shape[2:], stride, strict=True)):
        dimension = index - rank - 1
        span = patches.shape[dimension] - size + 1
        windows = [
            torch.ops.aten.slice(patches, dimension, start, start + span, step) for start in range(size)
        ]
        patches = torch.stack(windows, 1 + index)
    patches = patches.flatten(0, rank)
    outputs = weight.flatten(1) @ patches.flatten(1)
    outputs = outputs if bias is None else outputs + bias[:, None]
    return outputs.unflatten(1, patches.shape[1:]).movedim(-1, 0).contiguous()


class PerNetworkDraws(TorchFunctionMode):
    """Inside `vmap` on a CPU, gives dropout, `rand_like` and `randn_like` the draws of the plain loops.

    `vmap` raises on any other draw. `batched` is any tensor that it maps over.
    """

    def __init__(self, generators: Sequence[torch.Generator], batched: Tensor) -> None:
        super().__init__()
        while not _functorch.is_batchedtensor(batched):  # `grad` wraps it
            batched = _functorch.get_unwrapped(batched)
        self.generators, self.level = generators, _functorch.maybe_get_level(batched)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is dropout and kwargs["training"] and 0 < kwargs["p"] < 1:
            kept = 1 - kwargs["p"]
            noise = self._draw(args[0], Tensor.bernoulli_, kept) / kept
            return args[0].mul_(noise) if kwargs["inplace"] else args[0] * noise
        if function in (torch.rand_like, torch.randn_like) and not kwargs:
            return self._draw(args[0], Tensor.uniform_ if function is torch.rand_like else Tensor.normal_)
        return function(*args, **(kwargs or {}))

    def _draw(self, template: Tensor, fill: Callable[..., Tensor], *arguments: float) -> Tensor:
        # The public way, an autograd.Function with a batching rule, costs more than the draws.
        order = sorted(range(template.ndim), key=template.stride, reverse=True)  # draws fill memory in order
        shape, dtype = (len(self.generators), *template.shape), template.dtype
        with torch._C._DisableFuncTorch():
            noise = torch.empty_permuted(shape, [0, *(dimension + 1 for dimension in order)], dtype=dtype)
            for part, generator in zip(noise.unbind(), self.generators, strict=True):
                fill(part, *arguments, generator=generator)
        return _functorch._add_batch_dim(noise, 0, self.level)
