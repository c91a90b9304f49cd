"""`RuleOptimizer` steps as a user's `update` does, whatever Python state that reads."""

from dataclasses import InitVar, dataclass

import pytest
import torch
from torch.nn import Parameter

from fracbp.kernels import updaters
from fracbp.kernels.cpu.rules import CompiledRule
from fracbp.kernels.updaters import eager
from fracbp.optim import RuleOptimizer
from fracbp.rules import Rule, Step

SCALE = 1.0
TENSOR_SCALE = torch.tensor(1.0)


@dataclass(frozen=True)
class CapturedScale(Rule):
    factor: float = 0.5
    class_scale = 1.0

    def update(self, gradient, weights, state, step):
        return gradient.to(weights.dtype) * SCALE * TENSOR_SCALE * self.class_scale * self.factor, {}


@dataclass(frozen=True)
class OptionalClip(Rule):
    limit: float | None = 0.0

    def update(self, gradient, weights, state, step):
        if isinstance(self.limit, float) and self.limit > 0:
            gradient = gradient.clamp(-self.limit, self.limit)
        return (gradient if step.total is None else gradient * step.progress), {}


def create_optimizer(rule, device="cpu"):
    parameter = Parameter(torch.zeros(5, device=device))
    parameter.grad = torch.linspace(-2, 3, 5, device=device)
    return RuleOptimizer([parameter], rule, 0.1)


def assert_step_matches(optimizer, rule):
    (parameter,) = optimizer.param_groups[0]["params"]
    direction, _ = rule.update(parameter.grad, parameter.detach(), {}, Step(None, None, None, None))
    expected = parameter.detach() - 0.1 * direction
    optimizer.step()
    torch.testing.assert_close(parameter.detach(), expected)


@pytest.fixture(params=["global", "tensor", "class attribute"])
def set_scale(request, monkeypatch):
    monkeypatch.setitem(globals(), "TENSOR_SCALE", torch.tensor(1.0))
    return {
        "global": lambda value: monkeypatch.setitem(globals(), "SCALE", value),
        "tensor": TENSOR_SCALE.fill_,
        "class attribute": lambda value: monkeypatch.setattr(CapturedScale, "class_scale", value),
    }[request.param]


@pytest.fixture
def always_compile(monkeypatch):
    monkeypatch.setattr(updaters, "MIN_COMPILED_WEIGHT_COUNT", 0)


@pytest.mark.parametrize("schedules_field", [False, True])
def test_constant_changed_between_steps_takes_effect(set_scale, backend, schedules_field, caplog):
    optimizer = create_optimizer(CapturedScale(), backend)
    for scale in (1.0, 1.0, 3.0, 2.0):
        set_scale(scale)
        if schedules_field:
            optimizer.param_groups[0]["factor"] += 0.1
        assert_step_matches(optimizer, CapturedScale(optimizer.param_groups[0]["factor"]))
    assert caplog.text.count("not compiled") <= 1


def test_new_optimizer_compiles_the_edited_constant(always_compile, monkeypatch):
    monkeypatch.delattr(eager.EagerUpdater, "step")
    for scale in (1.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        optimizer = create_optimizer(CapturedScale())
        for factor in (0.5, 0.5, 0.7):
            optimizer.param_groups[0]["factor"] = factor
            assert_step_matches(optimizer, CapturedScale(factor))


def test_scheduled_field_that_switches_a_python_branch(backend):
    optimizer = create_optimizer(OptionalClip(), backend)
    for limit in (0.0, 0.5, 0.7, 0.0):
        optimizer.param_groups[0]["limit"] = limit
        assert_step_matches(optimizer, OptionalClip(limit))


@dataclass(frozen=True)
class DerivedGain(Rule):
    half_gain: InitVar[float] = 1.0
    factor: float = 0.5

    def __post_init__(self, half_gain):
        object.__setattr__(self, "gain", 2 * half_gain)

    def update(self, gradient, weights, state, step):
        return self.gain * self.factor * gradient, {}


def test_attribute_derived_from_an_init_var_is_kept(backend):
    assert_step_matches(create_optimizer(DerivedGain(3.0), backend), DerivedGain(3.0))


def test_faulty_cpu_kernel_is_detected_on_the_real_gradients(always_compile, monkeypatch, caplog):
    monkeypatch.setattr(CompiledRule, "step", lambda *_: None)
    optimizer = create_optimizer(CapturedScale())
    for _ in range(2):
        assert_step_matches(optimizer, CapturedScale())
    (message,) = caplog.messages
    assert "real gradients" in message
