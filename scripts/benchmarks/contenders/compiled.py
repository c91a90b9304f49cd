"""The vmap peer under `torch.compile`, without CUDA graphs, since its step mutates its inputs."""

import torch

from scripts.benchmarks.contenders import vmap
from scripts.benchmarks.contenders.harness import Problem, Result


def measure(problem: Problem, device: str) -> Result:
    return vmap.measure(problem, device, torch.compile(vmap.run_step, fullgraph=True, dynamic=False))
