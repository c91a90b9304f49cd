"""Shared by the PyTorch peers: device-resident data, and the networks as plain functions."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from scripts.benchmarks.contenders.harness import Problem, read_peak_rss


class DeviceData:
    def __init__(self, problem: Problem, device: str) -> None:
        if problem.rule != "descent":
            raise SystemExit(f"the PyTorch peers support only plain Caputo descent, got {problem.rule}")
        if device == "cuda":
            torch.set_float32_matmul_precision("high" if problem.allow_tf32 else "highest")
        self.problem, self.device = problem, device
        arrays = problem.inputs, problem.targets, problem.batches
        self.inputs, self.targets, self.batches = (torch.from_numpy(array).to(device) for array in arrays)
        self.first_batch = self.inputs[self.batches[0, 0]], self.targets[self.batches[0, 1]]

    def get_batch(self, step: int, seeds: int | slice) -> tuple[Tensor, Tensor]:
        if self.problem.full_batch:
            return self.first_batch[0][seeds], self.first_batch[1][seeds]
        return self.inputs[self.batches[step, 0, seeds]], self.targets[self.batches[step, 1, seeds]]

    def synchronize_device(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def get_peak_bytes(self) -> int:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else read_peak_rss()


def compute_loss(parameters: Sequence[Tensor], x: Tensor, y: Tensor, model: str, head: str) -> Tensor:
    if model == "lenet":
        x = x.view(-1, 1, 28, 28)
        x = functional.max_pool2d(functional.conv2d(x, parameters[0], parameters[1], padding=2), 2).relu()
        x = functional.max_pool2d(functional.conv2d(x, parameters[2], parameters[3]), 2).relu()
        x, parameters = x.flatten(1), parameters[4:]
    for index in range(0, len(parameters) - 2, 2):
        x = functional.linear(x, parameters[index], parameters[index + 1])
        x = x.relu() if model == "lenet" else x.sigmoid()
    x = functional.linear(x, parameters[-2], parameters[-1])
    if head == "softmax":
        return functional.cross_entropy(x, y)
    if head == "sigmoid":
        x = x.sigmoid()
    return (x - y).square().sum() / (2 * len(x))


def compute_terminals(parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    lower = torch.stack([p.amin() for p in parameters]).amin()
    upper = torch.stack([p.amax() for p in parameters]).amax()
    return lower, upper
