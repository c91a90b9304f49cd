"""A trace is used only if it matches the rule's `update`, and a correct rule stays compiled."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import pytest
import torch

import fracbp
from fracbp.caching import clear_call_caches
from fracbp.engine.update import merge_rules
from fracbp.kernels import lowering
from fracbp.kernels.cpu.rules import CompiledRule
from fracbp.kernels.ir import UntraceableError
from fracbp.kernels.tracing import create_trace, is_compilable, trace_rule
from fracbp.kernels.verification import verify_real_sample
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, RMSprop, Rule, Step, chain
from fracbp.rules.analysis import Sample, analyze_rule
from fracbp.rules.base import Chain
from fracbp.rules.fields import is_built_in
from tests.kernels.sample_rules import create_step, interpret_program


@pytest.fixture(autouse=True)
def clear_caches():
    clear_call_caches()


@dataclass(frozen=True)
class Expression(Rule):
    """direction = function(gradient, weights, momentum, step, factor)"""

    function: Callable
    factor: float = 0.9

    def init(self, weights):
        return {"momentum": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        momentum = 0.9 * state["momentum"] + 0.1 * gradient
        return self.function(gradient, weights, momentum, step, self.factor), {"momentum": momentum}


ROUNDING_SENSITIVE = {
    "sign": lambda g, w, m, step, factor: (factor * m + (1 - factor) * g).sign(),
    "sign of a rounding error": lambda g, w, m, step, factor: (m / 0.1 - g).sign(),
    "threshold at a tie": lambda g, w, m, step, factor: g * (g.abs() / (g * g).sqrt() >= 1),
    "cautious": lambda g, w, m, step, factor: m * (m * g > 0),
    "quantised": lambda g, w, m, step, factor: (g / factor * 100).round() / 100,
    "cancellation": lambda g, w, m, step, factor: (g.abs() ** factor + 1).log().exp() - 1,
    "bias correction": lambda g, w, m, step, factor: m / (1 - 0.99999**step.count),
    "staircase": lambda g, w, m, step, factor: g * factor ** (step.progress * 10).floor(),
    "cosine": lambda g, w, m, step, factor: g * (1 + torch.cos(math.pi * step.progress)),
    "restarts": lambda g, w, m, step, factor: g * torch.sin(step.count * factor),
    "parity": lambda g, w, m, step, factor: g * (step.count.long() % 2),
    "large angle": lambda g, w, m, step, factor: torch.sin(g / factor) + torch.tan(w),
    "near overflow": lambda g, w, m, step, factor: torch.sinh(w) * torch.tensor(factor),
    "overflow": lambda g, w, m, step, factor: g / torch.cosh(g) + torch.sigmoid(m) * torch.expm1(-g.abs()),
}


@pytest.mark.parametrize(
    "rule",
    [
        *(pytest.param(Expression(function), id=name) for name, function in ROUNDING_SENSITIVE.items()),
        chain(Caputo(), Adam()),
        chain(Caputo(1.3, terminal="previous", lag=2, final_alpha=0.7), RMSprop(), Momentum(nesterov=True)),
        chain(Caputo(1.0, "causal"), Grunwald(0.3, "full")),
    ],
)
def test_rounding_causes_no_fallback(rule):
    for total in (30, 100_000):
        assert not create_trace(analyze_rule(rule, total), False).warning


def halve_field(g, w, m, step, factor):
    original = factor
    factor *= 0.5
    return g * (original + factor)


def catch_tracing_error(g, w, m, step, factor):
    with suppress(Exception):
        return g * math.sqrt(factor)
    return g


def scale_in_window(g, w, m, step, factor):
    return torch.where(step.count == 250, 2 * g, g) if isinstance(factor, float) else g


@pytest.mark.parametrize(
    "function",
    [
        halve_field,
        catch_tracing_error,
        scale_in_window,
        lambda g, w, m, step, factor: g.clamp(-1e6 * factor, 1e6) if type(factor) is float else g,
        lambda g, w, m, step, factor: g * ((factor > 0) + (factor > 0.5)),
    ],
)
def test_rule_that_needs_python_floats_gets_them(function):
    rule = Expression(function)
    gradient, weights = torch.tensor([1e7, -0.5]), torch.tensor([0.1, 0.2])
    arguments = gradient, weights, rule.init(weights), create_step(250, 1000, weights)
    torch.testing.assert_close(interpret_program(trace_rule(rule), *arguments), rule.update(*arguments))

    rules, weights = [rule, Expression(function, 0.4)], weights.repeat(2, 1)
    step = Step(torch.tensor(250.0), 1000, None, None)
    actual, _ = merge_rules(rules, weights).update(gradient.repeat(2, 1), weights, rule.init(weights), step)
    torch.testing.assert_close(actual, torch.stack([item.update(*arguments)[0] for item in rules]))


@pytest.mark.parametrize(
    "fault",
    [
        lambda value: value * 1.001,
        lambda value: lowering.where(value.equals(0), 1e-9, value),
        lambda value: lowering.where(abs(value) < 1e-12, 0, value),
        lambda value: lowering.minimum(value, 1e8),
    ],
    ids=["slightly wrong", "zero", "tiny", "huge"],
)
def test_wrong_translation_falls_back_with_one_log_line(fault, monkeypatch, caplog):
    monkeypatch.setitem(lowering._LOWERINGS, "clone", fault)
    rule = Expression(lambda g, w, m, step, factor: g.clone())
    assert not is_compilable(rule) and not is_compilable(rule)
    (message,) = caplog.messages
    assert "different results" in message


def test_total_has_its_eager_type():
    rule = Expression(lambda g, w, m, step, factor: g * step.progress if isinstance(step.total, int) else g)
    with pytest.raises(UntraceableError):
        trace_rule(rule)


@dataclass(frozen=True)
class ScaledAdagrad(Rule):
    eps: float

    def init(self, weights):
        return {"sum": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        total = state["sum"] + gradient * gradient
        return gradient / (total + self.eps).sqrt(), {"sum": total}


def test_zero_gradient_is_not_skipped_where_it_gives_nan():
    assert trace_rule(ScaledAdagrad(1e-8)).ignores_zero_gradient
    assert not trace_rule(ScaledAdagrad(0.0)).ignores_zero_gradient


def test_subclasses_of_built_in_rules_are_user_code():
    class CustomChain(Chain):
        def update(self, gradient, weights, state, step):
            return super().update(2 * gradient, weights, state, step)

    class CustomAdam(Adam):
        pass

    assert is_built_in(chain(Caputo(), Adam()))
    assert not any(map(is_built_in, [CustomChain((Adam(),)), chain(CustomChain()), chain(CustomAdam())]))
    assert chain(CustomChain()).update(torch.ones(1), torch.ones(1), {}, None)[0] == 2


@dataclass(frozen=True)
class TypedField(Rule):
    value: object
    hidden: int = field(default=1, compare=False)

    def update(self, gradient, weights, state, step):
        return gradient * (self.hidden + [bool, int, float].index(type(self.value))), {}


def test_equal_rules_with_different_behaviour_have_their_own_traces():
    ones = torch.ones(1)
    rules = [TypedField(True), TypedField(1), TypedField(1.0), TypedField(1, hidden=5)]
    assert [
        interpret_program(trace_rule(rule), ones, ones, {}, create_step(1, 1, ones))[0] for rule in rules
    ] == [
        1,
        2,
        3,
        6,
    ]


@pytest.mark.parametrize("name", ["sign", "sign of a rounding error", "cancellation"])
def test_rounding_in_the_cpu_kernel_causes_no_fallback(name):
    rule = Expression(ROUNDING_SENSITIVE[name])
    gradient, weights = torch.randn(2, 5000, generator=torch.Generator().manual_seed(0))
    sample = Sample(gradient / 1000, weights, rule.init(weights), torch.tensor(1.0), 10)
    assert verify_real_sample(trace_rule(rule), rule, sample, run_cpu_kernel=True)


def compute_test_loss(rule, dtype):
    settings = {"optimizer": rule, "optimizer.lr": 0.01, "model.hidden": 4, "train.epochs": 20}
    return fracbp.run(settings | {"train.dtype": dtype, "report": False, "device": "cpu"}).jobs.test_loss[0]


def test_engine_verifies_the_kernel_on_real_batches(monkeypatch, caplog):
    rule = Expression(ROUNDING_SENSITIVE["sign"])
    expected = pytest.approx(compute_test_loss(rule, "float64"), rel=1e-4)
    assert compute_test_loss(rule, "float32") == expected
    assert "not compiled" not in caplog.text
    monkeypatch.setattr(CompiledRule, "step", lambda *_: None)
    assert compute_test_loss(rule, "float32") == expected
    assert caplog.text.count("not compiled") == 1
