"""Compares the generated Triton function with the rule. Without a GPU, Triton's interpreter runs it."""

import numpy as np
import pytest
import torch

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.tracing import trace_rule
from fracbp.rules import Adam, Caputo, chain
from tests.kernels.sample_rules import (
    Annealed,
    EachPrimitive,
    Formula,
    History,
    create_step,
    create_value_pairs,
)

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from fracbp.kernels.cuda.rules import compile_rule_function, load_coefficients  # noqa: E402

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def apply_rule(
    buffers, size, row, least, greatest, RULE: tl.constexpr, STATES: tl.constexpr, NUMBERS: tl.constexpr
):
    """`buffers` has the gradient, which becomes the direction, then the weights and each state."""
    index = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    tile, mask = buffers + index, index < size
    state = ()
    for k in tl.static_range(STATES):
        state += (tl.load(tile + (2 + k) * size, mask),)
    gradient, weight = tl.load(tile, mask), tl.load(tile + size, mask)
    direction, state = RULE(gradient, weight, state, load_coefficients(row, NUMBERS), least, greatest)
    tl.store(tile, direction, mask)
    for k in tl.static_range(STATES):
        tl.store(tile + (2 + k) * size, state[k], mask)


def run_generated_update(rule, gradient, weights, state, step):
    traced = trace_rule(rule)
    program = traced.program
    row = CoefficientTable([traced], step.total).get_row(int(step.count)).to(DEVICE)
    buffers = torch.stack([gradient, weights, *(state[name] for name in traced.state_names)]).to(DEVICE)
    weight_range = step.least.item(), step.greatest.item()
    with np.errstate(all="ignore"):
        apply_rule[(1,)](
            buffers,
            len(weights),
            row,
            *weight_range,
            compile_rule_function(program),
            program.states,
            program.coefficient_count,
        )
    direction, _, *next_state = buffers.cpu()
    return direction, dict(zip(traced.state_names, next_state, strict=True))


def test_each_primitive_matches_torch():
    rule = EachPrimitive()
    gradient, weights = create_value_pairs()
    arguments = gradient, weights, rule.init(weights), create_step(1, 5, weights)
    actual, expected = run_generated_update(rule, *arguments), rule.update(*arguments)
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize(
    "rule",
    [
        chain(),
        chain(Caputo(), Adam()),
        Caputo(1.2, terminal="previous"),
        chain(History(), Annealed()),
        Formula(lambda g, w, coefficient: torch.full_like(g, coefficient)),
        Formula(lambda g, w, coefficient: torch.copysign(w, -(g * g * 0)).clamp_min(1e-40)),
    ],
    ids=["plain", "caputo-adam", "previous", "custom", "constant", "tiny constant"],
)
def test_tile_matches_the_float64_rule(rule):
    generator = torch.Generator().manual_seed(0)
    state = expected_state = rule.init(torch.zeros(70))
    for count in range(1, 5):
        gradient, weights = torch.randn(2, 70, generator=generator)
        direction, state = run_generated_update(
            rule, gradient, weights, state, create_step(count, 5, weights)
        )
        gradient, weights = gradient.double(), weights.double()
        expected, expected_state = rule.update(
            gradient, weights, expected_state, create_step(count, 5, weights)
        )
        torch.testing.assert_close(direction.double(), expected, rtol=1e-5, atol=1e-5)


def test_only_a_powers_logarithm_is_approximate():
    from fracbp.kernels.cuda.rules import _generate_body

    def count_approximate_logarithms(rule):
        return "\n".join(_generate_body(trace_rule(rule).program)).count("approx_log2")

    assert count_approximate_logarithms(Caputo()) == 2
    assert (
        count_approximate_logarithms(Formula(lambda g, w, coefficient: g.abs() ** coefficient * w.log1p()))
        == 1
    )
    assert count_approximate_logarithms(Formula(lambda g, w, coefficient: (coefficient / g.log()).exp())) == 0
