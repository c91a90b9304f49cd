"""Trains convolutional torch modules in JAX, as `jit(vmap(scan))` in the NHWC layout."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from torch import Tensor, nn

from fracbp.models.building import ResidualBlock

Arrays = dict[str, Array]  # by torch's parameter or buffer name


class ForwardPass:
    """Interprets a module's layers in training mode, and collects the new running statistics."""

    def __init__(self, weights: Arrays, statistics: Arrays, key: Array) -> None:
        self.weights, self.statistics, self.key = weights, dict(statistics), key

    def apply_layer(self, layer: Any, prefix: str, inputs: Array) -> Array:
        weight, bias = self.weights.get(f"{prefix}weight", 1.0), self.weights.get(f"{prefix}bias", 0.0)
        weight, bias = jnp.asarray(weight, inputs.dtype), jnp.asarray(bias, inputs.dtype)
        match layer:
            case nn.Sequential():
                for index, child in enumerate(layer):
                    inputs = self.apply_layer(child, f"{prefix}{index}.", inputs)
                return inputs
            case ResidualBlock():
                residual = self.apply_layer(layer.residual, f"{prefix}residual.", inputs)
                shortcut = self.apply_layer(layer.shortcut, f"{prefix}shortcut.", inputs)
                return self.apply_layer(layer.activation, f"{prefix}activation.", residual + shortcut)
            case nn.Conv2d():
                padding, layout = [(int(size), int(size)) for size in layer.padding], ("NHWC", "OHWI", "NHWC")
                return bias + lax.conv_general_dilated(
                    inputs, weight, layer.stride, padding, dimension_numbers=layout
                )
            case nn.BatchNorm2d():
                return self._normalize_batch(layer, prefix, inputs) * weight + bias
            case nn.Linear():
                return inputs @ weight.T + bias
            case nn.Dropout():
                self.key, key = jax.random.split(self.key)
                is_kept = jax.random.bernoulli(key, 1 - layer.p, inputs.shape)
                return jnp.where(is_kept, inputs / (1 - layer.p), 0)
            case nn.MaxPool2d(kernel_size=2):
                return lax.reduce_window(inputs, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
            case nn.AdaptiveAvgPool2d(output_size=1):
                return inputs.mean((1, 2), keepdims=True)
            case nn.Flatten():
                return inputs.transpose(0, 3, 1, 2).reshape(len(inputs), -1)
            case nn.ReLU():
                return jax.nn.relu(inputs)
            case nn.Identity():
                return inputs
        raise NotImplementedError(f"{layer} has no JAX translation")

    def _normalize_batch(self, layer: Any, prefix: str, inputs: Array) -> Array:
        values, count = inputs.astype(jnp.float32), inputs.size // inputs.shape[-1]
        mean = values.mean((0, 1, 2))
        variance = jnp.maximum(jnp.square(values).mean((0, 1, 2)) - jnp.square(mean), 0)
        for name, value in (("running_mean", mean), ("running_var", variance * count / (count - 1))):
            self.statistics[prefix + name] += layer.momentum * (value - self.statistics[prefix + name])
        return ((values - mean) * lax.rsqrt(variance + layer.eps)).astype(inputs.dtype)


def stack_tensors(named_tensors: Sequence[dict[str, Tensor]]) -> dict[str, np.ndarray]:
    """Stack each floating-point tensor over the networks, with convolution kernels as OHWI."""
    stacks = {
        name: np.stack([each[name].detach().numpy() for each in named_tensors])
        for name, tensor in named_tensors[0].items()
        if tensor.is_floating_point()
    }
    return {name: np.moveaxis(stack, 2, -1) if stack.ndim == 5 else stack for name, stack in stacks.items()}


class Population:
    """Modules of one architecture under SGD with momentum, with float32 weights and `dtype` activations."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        images: np.ndarray,
        labels: np.ndarray,
        lr: float,
        momentum: float,
        dtype: str,
        platform: str,
    ) -> None:
        self.template, self.lr, self.momentum, self.dtype = modules[0], lr, momentum, dtype
        device = jax.devices(platform)[0]  # raises if JAX lacks CUDA support
        weights = stack_tensors([dict(module.named_parameters()) for module in modules])
        statistics = stack_tensors([dict(module.named_buffers()) for module in modules])
        velocities = jax.tree.map(np.zeros_like, weights)
        keys = jax.random.split(jax.random.key(0), len(modules))
        self.state = jax.device_put((weights, statistics, velocities, keys), device)
        self.data = jax.device_put((np.moveaxis(images, 1, -1), labels), device)
        self._train_networks = jax.jit(jax.vmap(self._train_network, (0, 1, None)), donate_argnums=0)

    def train(self, indices: np.ndarray) -> None:
        """Take a step for each of `indices`, of the shape [steps, networks, rows], and wait for the last."""
        self.state = jax.block_until_ready(self._train_networks(self.state, indices, self.data))

    def are_weights_finite(self) -> bool:
        return all(np.isfinite(weight).all() for weight in self.state[0].values())

    def _train_network(self, initial: Any, indices: Array, data: tuple[Array, Array]) -> Any:
        images, labels = data

        def compute_loss(weights: Arrays, statistics: Arrays, key: Array, rows: Array) -> Any:
            forward = ForwardPass(weights, statistics, key)
            logits = forward.apply_layer(self.template, "", images[rows].astype(self.dtype))
            log_probabilities = jax.nn.log_softmax(logits.astype(jnp.float32))
            return -jnp.take_along_axis(log_probabilities, labels[rows, None], 1).mean(), forward.statistics

        def take_step(state: Any, rows: Array) -> tuple[Any, None]:
            weights, statistics, velocities, key = state
            key, dropout_key = jax.random.split(key)
            gradients, statistics = jax.grad(compute_loss, has_aux=True)(
                weights, statistics, dropout_key, rows
            )
            velocities = {name: self.momentum * velocities[name] + gradients[name] for name in weights}
            weights = {name: weights[name] - self.lr * velocities[name] for name in weights}
            return (weights, statistics, velocities, key), None

        return lax.scan(take_step, initial, indices)[0]
