"""Estimates where `optimizer.lr=auto` starts: the learning rate whose steps match those of SGD at 0.5.

The step length is measured, so that scaling a rule's direction shifts the tuner's whole grid accordingly.
"""

import math
import warnings
from contextlib import suppress
from dataclasses import replace
from itertools import product

import torch
from torch import nn

from fracbp.caching import cache_per_call
from fracbp.config.optimizer import CustomOptimizerSpec, GradientOptimizerSpec
from fracbp.engine.parameter_groups import create_optimizer
from fracbp.engine.plain_loop import PROBE_LR, ClosureMode, call_step, get_default_lr
from fracbp.errors import attribute_to_user_code
from fracbp.randomness import RandomStream
from fracbp.rules.analysis import get_analysis
from fracbp.rules.factory import get_rule

SGD_LR = 0.5
_CLASS_STEPS = 7
_LOSS_SCALE = 0.08  # gives the reference problem gradients of a typical size


def estimate_initial_lr(spec: GradientOptimizerSpec) -> float:
    rule = get_rule(spec)
    if rule is None:
        assert isinstance(spec, CustomOptimizerSpec)
        gain = _measure_class_gain(spec if spec.lr is None else replace(spec, lr=PROBE_LR))
    elif isinstance(spec, CustomOptimizerSpec):
        with attribute_to_user_code(f"the optimizer {spec.code.target}"):
            gain = get_analysis(rule).gain
    else:
        gain = get_analysis(rule).gain
    return SGD_LR / gain if 0 < gain < math.inf else get_default_lr(spec) or SGD_LR


@cache_per_call
def _measure_class_gain(spec: CustomOptimizerSpec) -> float:
    """Return the step length relative to SGD's on a reference problem, or NaN if the class cannot run there.

    It positions the tuner's first candidates and decides nothing else. The problem is part of the protocol:
    stored directories replay their tuning from this value.
    """
    for has_bias, mode in product((True, False), ClosureMode):  # Muon accepts only matrices
        with suppress(Exception), warnings.catch_warnings(action="ignore"), RandomStream(0).activate():
            return _run_reference_problem(spec, has_bias, mode)
    return math.nan


def _run_reference_problem(spec: CustomOptimizerSpec, has_bias: bool, mode: ClosureMode) -> float:
    for _ in range(2):  # the protocol takes the second draw
        module = nn.Sequential(nn.Linear(3, 4, has_bias), nn.Tanh(), nn.Linear(4, 2, has_bias)).double()
    inputs = torch.linspace(-1, 2, 15, dtype=torch.float64).view(5, 3)
    parameters = list(module.parameters())
    optimizer = create_optimizer(spec, parameters)

    @torch.enable_grad()
    def closure() -> torch.Tensor:
        module.zero_grad()
        loss = _LOSS_SCALE * (module(inputs) - 1).square().mean()
        loss.backward(create_graph=mode == ClosureMode.WITH_GRAPH)
        return loss

    initial = nn.utils.parameters_to_vector(parameters).detach()
    closure()
    gradient = nn.utils.parameters_to_vector(
        each.grad.detach() for each in parameters if each.grad is not None
    )
    module.zero_grad()
    for _ in range(_CLASS_STEPS):
        call_step(optimizer.step, closure, mode)
    distance = (nn.utils.parameters_to_vector(parameters).detach() - initial).norm()
    return float(distance / (_CLASS_STEPS * PROBE_LR * gradient.norm()))
