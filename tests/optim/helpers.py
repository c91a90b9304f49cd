"""Seeded weights and gradients, and helpers that step an optimizer with them."""

import io

import torch
from torch.nn import Parameter

SHAPES = [(4, 3), (), (5,)]


def create_params(device="cpu", dtype=torch.float32, shapes=SHAPES, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [Parameter(torch.randn(shape, generator=generator).to(device, dtype)) for shape in shapes]


def clone_params(params):
    return [Parameter(param.detach().clone(), param.requires_grad) for param in params]


def set_grads(params, step):
    generator = torch.Generator().manual_seed(1000 + step)
    for param in params:
        param.grad = torch.empty_like(param).copy_(torch.randn(param.shape, generator=generator))


def get_params(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run_steps(optimizer, steps=range(3)):
    for step in steps:
        set_grads(get_params(optimizer), step)
        optimizer.step()
    return get_params(optimizer)


def compare_steps(optimizer, oracle, steps=range(3), tolerance=None):
    """Step `optimizer` and `oracle`, and compare their weights after each step."""
    params = get_params(optimizer)
    for step in steps:
        set_grads(params, step)
        oracle.step([param.grad for param in params])
        optimizer.step()
        assert_matches_oracle(params, oracle, tolerance)


def assert_matches_oracle(params, oracle, tolerance=None):
    for param, expected in zip(params, oracle.weights, strict=True):
        limit = tolerance or (1e-10 if param.dtype == torch.float64 else 2e-5)
        torch.testing.assert_close(param.detach().double().cpu(), torch.tensor(expected), rtol=0, atol=limit)


def save_and_load(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=True)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
