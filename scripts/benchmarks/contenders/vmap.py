"""`torch.func.vmap` over optimizers, which share a batch, and over seeds. A call for each width."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.func import grad, vmap

from scripts.benchmarks.contenders.harness import Problem, Result, sample_networks, time_steps
from scripts.benchmarks.contenders.torch_peer import DeviceData, compute_loss, compute_terminals


def run_step(parameters: list[Tensor], settings: Tensor, x: Tensor, y: Tensor, model: str, head: str) -> None:
    def compute_updates(parameters: list[Tensor], settings: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
        lr, exponent, left, right = settings
        lower, upper = compute_terminals(parameters)

        def compute_power(distance: Tensor) -> Tensor:
            return (exponent * distance.log2().clamp_min(-1e30)).exp2()

        gradients = grad(compute_loss)(parameters, x, y, model, head)
        return [
            g * (lr * left * compute_power(w - lower) + lr * right * compute_power(upper - w))
            for w, g in zip(parameters, gradients, strict=True)
        ]

    updates = vmap(vmap(compute_updates, (0, 0, None, None)), (0, None, 0, 0))(parameters, settings, x, y)
    for w, update in zip(parameters, updates, strict=True):
        w.sub_(update)


def measure(problem: Problem, device: str, step_function: Callable[..., None] = run_step) -> Result:
    data = DeviceData(problem, device)
    settings = torch.from_numpy(problem.settings).to(device)
    widths = [
        [torch.from_numpy(p).to(device)[:, None].repeat_interleave(len(settings), 1) for p in start]
        for start in problem.initial_weights
    ]

    def run_steps(start: int, stop: int) -> None:
        for parameters in widths:
            for step in range(start, stop):
                x, y = data.get_batch(step, slice(None))
                step_function(parameters, settings, x, y, problem.model, problem.head)
        data.synchronize_device()

    def get_first_layers() -> list[np.ndarray]:
        sample = sample_networks(problem.seeds, len(settings))
        return [parameters[0][model_index].cpu().numpy() for parameters in widths for model_index in sample]

    result = time_steps(run_steps, problem.steps, problem.timing, get_first_layers)
    return result._replace(peak_bytes=data.get_peak_bytes())
