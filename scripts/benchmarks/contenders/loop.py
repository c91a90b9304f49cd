"""A plain PyTorch loop with autograd, one network at a time. It trains a sample of the networks."""

import numpy as np
import torch
from torch import Tensor

from scripts.benchmarks.contenders.harness import Problem, Result, sample_networks, time_steps
from scripts.benchmarks.contenders.torch_peer import DeviceData, compute_loss, compute_terminals


@torch.no_grad()
def update_parameters(parameters: list[Tensor], gradients: tuple[Tensor, ...], settings: list[float]) -> None:
    lr, exponent, left, right = settings
    lower, upper = compute_terminals(parameters)
    for w, g in zip(parameters, gradients, strict=True):
        if left and right:
            multiplier = (w - lower).pow_(exponent).add_((upper - w).pow_(exponent))
        else:
            multiplier = (w - lower if left else upper - w).pow_(exponent)
        w.addcmul_(g, multiplier, value=-lr * (left or right))


def measure(problem: Problem, device: str) -> Result:
    data = DeviceData(problem, device)
    networks = []
    for start in problem.initial_weights:
        for seed, optimizer in sample_networks(problem.seeds, len(problem.settings)):
            parameters = [torch.tensor(p[seed], device=device, requires_grad=True) for p in start]
            networks.append((seed, problem.settings[optimizer].tolist(), parameters))

    def run_steps(start: int, stop: int) -> None:
        for seed, settings, parameters in networks:
            for step in range(start, stop):
                value = compute_loss(parameters, *data.get_batch(step, seed), problem.model, problem.head)
                update_parameters(parameters, torch.autograd.grad(value, parameters), settings)
        data.synchronize_device()

    def get_first_layers() -> list[np.ndarray]:
        return [parameters[0].detach().cpu().numpy() for *_, parameters in networks]

    fraction = len(networks) / (len(problem.initial_weights) * problem.seeds * len(problem.settings))
    result = time_steps(run_steps, problem.steps, problem.timing, get_first_layers, fraction)
    return result._replace(peak_bytes=data.get_peak_bytes())
