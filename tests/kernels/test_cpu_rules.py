import math
import sys

import pytest
import torch

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.cpu import rules
from fracbp.kernels.cpu.rule_source import rewrite_powers
from fracbp.kernels.cpu.rules import NO_RANGE, Spans, compile_rule
from fracbp.kernels.ir import PRIMITIVES
from fracbp.kernels.tracing import trace_rule
from fracbp.rules import Caputo, chain
from tests.kernels.sample_rules import (
    SPECIAL_VALUES,
    Annealed,
    EachPrimitive,
    Formula,
    History,
    create_step,
    create_value_pairs,
)


def find_finite_range(*tensors):
    return Spans([tensors], length=40, threads=2).find_finite_range()


def run_compiled_step(rule, weights, gradient, state, count=1, lr=0.1, **part):
    traced = trace_rule(rule)
    coefficients = CoefficientTable([traced], 5).get_row(count)
    buffers = [state[name] for name in traced.state_names]
    weight_range = find_finite_range(weights)
    compile_rule(traced.program).step(weights, gradient, buffers, coefficients, lr, weight_range, **part)


def test_each_primitive_matches_torch():
    rule = EachPrimitive()
    assert {operation.function for operation in trace_rule(rule).program.per_weight} == set(PRIMITIVES)
    gradient, weights = create_value_pairs()
    state = rule.init(weights)
    run_compiled_step(rule, weights.clone(), gradient, state)
    expected = rule.update(gradient, weights, {}, None)[1]
    # A power magnifies its logarithm's rounding.
    torch.testing.assert_close(state.pop("pow"), expected.pop("pow"), rtol=2e-5, atol=1e-44, equal_nan=True)
    torch.testing.assert_close(state, expected, rtol=1e-6, atol=1e-44, equal_nan=True)


@pytest.mark.parametrize("rule", [Caputo(), chain(History(), Annealed())], ids=["caputo", "custom"])
@pytest.mark.parametrize("length", [1, 7, 16, 65, 1001])
def test_span_matches_the_rule_and_writes_nothing_else(rule, length):
    generator = torch.Generator().manual_seed(length)
    memory = torch.randn(length + 70, generator=generator)
    before, weights = memory.clone(), memory[3 : 3 + length]
    state, expected = rule.init(weights), weights.double()
    expected_state = rule.init(expected)
    for count in range(1, 5):
        gradient = torch.randn(length, generator=generator)
        run_compiled_step(rule, weights, gradient, state, count)
        step = create_step(count, 5, expected)
        direction, expected_state = rule.update(gradient.double(), expected, expected_state, step)
        expected = expected - 0.1 * direction
        torch.testing.assert_close(weights.double(), expected, rtol=1e-5, atol=1e-5)
    assert torch.equal(memory[:3], before[:3]) and torch.equal(memory[3 + length :], before[3 + length :])


def test_update_is_independent_of_span_boundaries():
    generator = torch.Generator().manual_seed(0)
    weights, gradient = torch.randn(2, 300, generator=generator)
    whole = weights.clone()
    run_compiled_step(Caputo(), whole, gradient, {})
    for start, stop in [(0, 5), (5, 131), (131, 300)]:
        part = weights.clone()
        run_compiled_step(Caputo(), part, gradient, {}, start=start, stop=stop)
        assert torch.equal(part, torch.cat([weights[:start], whole[start:stop], weights[stop:]]))


def test_range_excludes_nonfinite_values():
    values = torch.tensor([math.nan, 2.0, -math.inf, 5.0, math.inf, 3.0] * 9)
    assert find_finite_range(values) == (2, 5)
    assert find_finite_range(values[4:6], values[:2]) == (2, 3)
    assert find_finite_range(values[:1]) == NO_RANGE


def raise_gradient(gradient, weights, exponent):
    return gradient**exponent


def sample_bases(count):
    """Sample bases from far below to far above the range of the power tables."""
    return 2 ** (torch.rand(count, generator=torch.Generator().manual_seed(0)) * 50 - 35)


def compute_directions(rule, gradient):
    weights = torch.zeros_like(gradient)
    run_compiled_step(rule, weights, gradient, {}, lr=-1)
    return weights


@pytest.mark.parametrize("exponent", [-1.5, -1.0, -0.63, -0.1, 0.0, 0.11, 0.37, 7 / 9, 1.0, 2.5])
def test_power_is_accurate_for_every_base(exponent):
    bases = torch.cat([sample_bases(5000), 2.0 ** torch.arange(-30, 8), torch.tensor(SPECIAL_VALUES)])
    actual, expected = (
        compute_directions(Formula(raise_gradient, exponent), bases),
        bases.double() ** exponent,
    )
    is_in_tables = (abs(exponent) <= 1) & (bases >= 2**-27) & (bases < 32)
    torch.testing.assert_close(actual[is_in_tables].double(), expected[is_in_tables], rtol=2e-6, atol=0)
    torch.testing.assert_close(actual, expected.float(), rtol=2e-5, atol=1e-37, equal_nan=True)


def test_power_is_independent_of_other_lanes():
    bases, rule = sample_bases(5000), Formula(raise_gradient, 0.37)
    order = bases.argsort()
    assert torch.equal(compute_directions(rule, bases)[order], compute_directions(rule, bases[order]))


@pytest.mark.parametrize("alpha", [0.01, 2 / 9, 0.6, 1.0])
@pytest.mark.parametrize("spread", [0, 1e-30, 1e-8, 0.2, 31, 47, 1e6])
def test_noncausal_multiplier_is_accurate_for_any_weight_range(alpha, spread):
    fractions = torch.cat([torch.linspace(0, 1, 999), 2.0 ** -torch.arange(40), 1 - 2.0 ** -torch.arange(24)])
    start, rule = spread * fractions, Caputo(alpha)
    expected, _ = rule.update(
        torch.ones_like(start).double(), start.double(), {}, create_step(1, 5, start.double())
    )
    weights, large_lr = start.clone(), 2.0**50  # so large that the initial weight is negligible
    run_compiled_step(rule, weights, torch.ones_like(start), {}, lr=-large_lr)
    actual = (weights.double() - start) / large_lr
    torch.testing.assert_close(actual, expected, rtol=2e-6 if 0.1 < spread < 100 else 2e-5, atol=0)


@pytest.mark.parametrize(
    ("rule", "function"),
    [
        (Caputo(), "max_power"),
        (Caputo(eps=0.1), "power"),
        (Caputo(direction="causal"), "power"),
        (Caputo(1.5, terminal="previous"), "power"),
        (Formula(raise_gradient), "power"),
        (Formula(lambda gradient, weights, coefficient: gradient**weights), None),
    ],
)
def test_powers_with_a_shared_exponent_use_tables(rule, function):
    program = trace_rule(rule).program
    actual = {operation.function for operation in rewrite_powers(program)[1]}
    assert next((name for name in ("max_power", "power") if name in actual), None) == function


@pytest.mark.skipif(sys.platform != "linux", reason="it was measured on Linux")
def test_torch_openmp_symbols_are_found():
    assert rules.GOMP_PARALLEL and rules.GET_THREAD_NUM_ADDRESS
