"""JAX's `jit(vmap(scan))`: over optimizers, which share a batch, and over seeds. A program for each width."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scripts.benchmarks.contenders.harness import (
    MOMENTUM,
    SOFTNESS,
    Problem,
    Result,
    read_peak_rss,
    sample_networks,
    time_steps,
)

BETA2, EPS = 0.999, 1e-8
BUFFER_COUNTS = {"descent": 0, "momentum": 1, "adam": 2, "own": 1}  # state buffers per weight


def apply_convolutions(parameters: Any, x: Any) -> Any:
    """Apply LeNet's two convolutional layers, in channels-last layout."""
    x = x.reshape(-1, 28, 28, 1)
    for (weight, bias), padding in (parameters[:2], "SAME"), (parameters[2:4], "VALID"):
        x = jax.lax.conv_general_dilated(x, weight, (1, 1), padding, None, None, ("NHWC", "OIHW", "NHWC"))
        rows, side, _, channels = x.shape
        x = jax.nn.relu(x.reshape(rows, side // 2, 2, side // 2, 2, channels).max((2, 4)) + bias)
    return x.transpose(0, 3, 1, 2).reshape(len(x), -1)


def compute_loss(parameters: Any, x: Any, y: Any, problem: Problem) -> Any:
    activation = jax.nn.sigmoid
    if problem.model == "lenet":
        x, parameters, activation = apply_convolutions(parameters, x), parameters[4:], jax.nn.relu
    for index in range(0, len(parameters) - 2, 2):
        x = activation(x @ parameters[index].T + parameters[index + 1])
    x = x @ parameters[-2].T + parameters[-1]
    if problem.head == "softmax":
        return -(jax.nn.log_softmax(x) * y).sum() / len(x)
    if problem.head == "sigmoid":
        x = jax.nn.sigmoid(x)
    return jnp.square(x - y).sum() / (2 * len(x))


def apply_caputo(parameters: Any, gradients: Any, exponent: Any, left: Any, right: Any) -> Any:
    lower = jnp.stack([p.min() for p in parameters]).min()
    upper = jnp.stack([p.max() for p in parameters]).max()

    def compute_power(distance: Any) -> Any:
        return jnp.exp(exponent * jnp.maximum(jnp.log(distance), -1e30))

    def scale_gradient(w: Any, g: Any) -> Any:
        return g * (left * compute_power(w - lower) + right * compute_power(upper - w))

    return jax.tree.map(scale_gradient, parameters, gradients)


def compute_direction(rule: str, gradient: Any, state: Any, count: Any) -> tuple[Any, Any]:
    if rule == "momentum":
        buffer = MOMENTUM * state[0] + gradient
        return buffer, [buffer]
    if rule == "descent":
        return gradient, []
    mean = MOMENTUM * state[0] + (1 - MOMENTUM) * gradient
    if rule == "own":
        return mean / (jnp.abs(mean) + SOFTNESS), [mean]
    square = BETA2 * state[1] + (1 - BETA2) * gradient * gradient
    mean_factor, square_factor = (-1 / jnp.expm1(count * np.log(beta)) for beta in (MOMENTUM, BETA2))
    return mean * mean_factor / (jnp.sqrt(square * square_factor) + EPS), [mean, square]


def train_network(problem: Problem, network: Any, settings: Any, rows: Any, counts: Any, data: Any) -> Any:
    """Train `network`, a pair of parameters and optimizer states, for one step per item of `counts`."""
    lr, *multiplier = settings
    inputs, targets = data
    full_batch = inputs[rows[0, 0]], targets[rows[0, 1]]

    def take_step(network: Any, step_inputs: Any) -> Any:
        (parameters, states), (count, indices) = network, step_inputs
        x, y = full_batch if problem.full_batch else (inputs[indices[0]], targets[indices[1]])
        gradients = jax.grad(compute_loss)(parameters, x, y, problem)
        if problem.rule != "own":
            gradients = apply_caputo(parameters, gradients, *multiplier)
        pairs = zip(gradients, states, strict=True)
        updates = [compute_direction(problem.rule, gradient, state, count) for gradient, state in pairs]
        parameters = [w - lr * update for w, (update, _) in zip(parameters, updates, strict=True)]
        return (parameters, [state for _, state in updates]), None

    return jax.lax.scan(take_step, network, (counts, None if problem.full_batch else rows))[0]


def measure(problem: Problem, device: str) -> Result:
    jax.config.update("jax_platforms", device)
    jax.config.update("jax_default_matmul_precision", "default" if problem.allow_tf32 else "highest")
    over_optimizers = jax.vmap(partial(train_network, problem), (0, 0, None, None, None))
    train = jax.jit(jax.vmap(over_optimizers, (0, None, 2, None, None)), donate_argnums=0)
    settings, data = jax.device_put((problem.settings, (problem.inputs, problem.targets)))
    batches = problem.batches.astype(np.int32)

    def create_group(start: list[np.ndarray]) -> Any:
        parameters = [np.repeat(p[:, None], len(settings), 1) for p in start]
        states = [[np.zeros_like(p) for _ in range(BUFFER_COUNTS[problem.rule])] for p in parameters]
        return jax.device_put((parameters, states))

    widths = [create_group(start) for start in problem.initial_weights]

    def run_steps(start: int, stop: int) -> None:
        rows = batches if problem.full_batch else batches[start:stop]
        counts = np.arange(start + 1, stop + 1, dtype=np.float32)
        widths[:] = jax.block_until_ready([train(group, settings, rows, counts, data) for group in widths])

    def get_first_layers() -> list[np.ndarray]:
        sample = sample_networks(problem.seeds, len(settings))
        return [np.asarray(parameters[0])[model_index] for parameters, _ in widths for model_index in sample]

    result = time_steps(run_steps, problem.steps, problem.timing, get_first_layers)
    peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"] if device == "cuda" else read_peak_rss()
    return result._replace(peak_bytes=peak)
