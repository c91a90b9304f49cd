import math
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F

from fracbp.errors import UserError
from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.ir import UntraceableError
from fracbp.kernels.tracing import get_untraceable_reason, record_trace, trace_rule
from fracbp.rules import Adam, Caputo, Momentum, RMSprop, Rule, WeightDecay, chain
from fracbp.rules.analysis import analyze_rule
from tests.kernels.sample_rules import (
    Annealed,
    Formula,
    History,
    create_step,
    create_value_pairs,
    interpret_program,
)

UNARY = """neg abs sign reciprocal square sqrt rsqrt exp exp2 expm1 log log2 log10 log1p tanh sinh cosh
    sigmoid relu erf sin cos tan atan floor ceil trunc round isnan isinf isfinite signbit nan_to_num
    logical_not zeros_like ones_like"""
BINARY = """add sub mul div pow hypot atan2 copysign minimum maximum min max fmin fmax lt le gt ge eq ne
    logical_and logical_or logical_xor"""


def update_through_alias(g, w, factor):
    total = g * factor
    alias = total.detach()
    total += w
    torch.mul(total, 2, out=total)
    return alias


FORMULAS = {
    **{name: lambda g, w, _, name=name: getattr(torch, name)(g) for name in UNARY.split()},
    **{name: lambda g, w, _, name=name: getattr(g, name)(w) for name in BINARY.split()},
    **{f"to the {p}": lambda g, w, _, p=p: g**p for p in (0, 1, 2, 3, -2, 7, 0.5, -0.5, 1.5, -0.3)},
    "to a field": lambda g, w, factor: g**factor,
    "field to a tensor": lambda g, w, factor: factor**g + 2**w,
    "reflected": lambda g, w, factor: (1 - g) * (3 / w),
    "clamps": lambda g, w, factor: (
        g.clamp(-factor, factor) + w.clamp(max=1) + torch.clip(g, None, w).clamp_min(0)
    ),
    "lerp": lambda g, w, factor: g.lerp(w, factor) + torch.lerp(g, w, 0.75),
    "addcmul": lambda g, w, factor: torch.addcmul(g, g, w, value=0.5) + g.addcdiv(g, w),
    "where": lambda g, w, factor: torch.where(g > w, g, 0.0) + g.where((w < 0) | ~(g >= 1), w),
    "masks": lambda g, w, factor: g * (g * w > 0) + (w > 0).to(g.dtype) + ((g > 0) + (w > 0)).float(),
    "masked_fill": lambda g, w, factor: g.masked_fill(w.isnan(), 2.0).nan_to_num(1.0, neginf=0.0),
    "softplus": lambda g, w, factor: F.softplus(g, beta=2) + torch.special.expit(w),
    "constants": lambda g, w, factor: (
        torch.maximum(g, torch.tensor(0.1)) + torch.full_like(w, math.inf).atan()
    ),
    "gamma": lambda g, w, factor: g / torch.lgamma(torch.as_tensor(2 - factor)).exp(),
    "plain gamma": lambda g, w, factor: g / math.gamma(2 - factor) if factor else g,
    "in place": update_through_alias,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_program_matches_torch(name):
    gradient, weights = create_value_pairs()
    rule = Formula(FORMULAS[name])
    actual, _ = interpret_program(trace_rule(rule), gradient, weights, {}, create_step(1, 1, weights))
    expected = rule.formula(gradient, weights, rule.factor).float()
    near_zero = 1e-6 if name in ("lerp", "addcmul") else 1e-37  # sums cancel
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=near_zero, equal_nan=True)


@pytest.mark.parametrize(
    "rule",
    [
        *(Caputo(direction=direction) for direction in ("causal", "anticausal", "noncausal")),
        Caputo(1.0),
        Caputo(1.4, terminal="zero"),
        chain(Caputo(terminal="previous"), Momentum(nesterov=True)),
        chain(Caputo(eps=0.01), Adam(), WeightDecay()),
        RMSprop(),
        chain(),
        History(memory=40),
        Annealed(),
    ],
    ids=repr,
)
def test_program_matches_its_rule_over_several_steps(rule):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(50, generator=generator)
    state = traced_state = rule.init(weights)
    for count in range(1, 6):
        gradient, step = torch.randn(50, generator=generator), create_step(count, 5, weights)
        actual, traced_state = interpret_program(trace_rule(rule), gradient, weights, traced_state, step)
        expected, state = rule.update(gradient, weights, state, step)
        torch.testing.assert_close((actual, traced_state), (expected, state), rtol=1e-4, atol=1e-6)
        weights = weights - 0.1 * expected


@pytest.mark.parametrize("kind", [Caputo, Adam, History, Annealed])
def test_one_program_serves_all_values_of_a_float_field(kind):
    traces = [trace_rule(kind(value)) for value in (0.25, 0.5, 0.9)]
    assert len({trace.program for trace in traces}) == 1
    assert len(torch.stack(CoefficientTable(traces, 10).tabulate([3])).unique(dim=0)) == 3


def test_an_entry_of_the_table_does_not_depend_on_the_others():
    @dataclass(frozen=True)
    class Magnified(Rule):
        rate: float = 0.5

        def update(self, gradient, weights, state, step):
            value = (self.rate * step.count).sqrt().tanh() + torch.lgamma(self.rate + step.progress).exp()
            return gradient * (value * 2**40 % 1), {}  # float64's last bits

    traces = [
        record_trace(analyze_rule(Magnified(0.01 * k)), False, plain_floats=False) for k in range(1, 38)
    ]
    full_table = torch.stack(CoefficientTable(traces, 1000).tabulate(range(1, 1001)))
    for index, trace in enumerate(traces):
        assert torch.equal(
            CoefficientTable([trace], 1000).tabulate(range(500, 507))[0], full_table[index, 499:506]
        )


def test_progress_needs_the_total():
    with pytest.raises(UserError, match="total_steps"):
        CoefficientTable([trace_rule(Annealed())], None).get_row(1)


def test_trace_records_what_the_rule_reads():
    adam, annealed, zero = trace_rule(Adam()), trace_rule(Annealed()), trace_rule(Caputo(terminal="zero"))
    assert adam.varies_by_step and not adam.program.reads_range
    assert annealed.program.reads_least and annealed.program.reads_greatest
    assert "log2" in {operation.function for operation in annealed.program.per_network}
    assert "log2" not in {operation.function for operation in annealed.program.per_weight}
    assert not zero.varies_by_step and not zero.program.reads_range


@dataclass(frozen=True)
class Adagrad(Rule):
    def init(self, weights):
        return {"sum": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        total = state["sum"] + gradient**2
        return gradient / (total.sqrt() + 1e-8), {"sum": total}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (Caputo(), True),
        (chain(Caputo(), WeightDecay(0.0)), True),
        (Adagrad(), True),
        (Formula(lambda g, w, factor: g.sign() * g.abs() ** factor), True),
        (chain(Caputo(), WeightDecay(0.1)), False),
        (Caputo(terminal="previous"), False),
        (Momentum(), False),
        (RMSprop(), False),
        (Formula(lambda g, w, factor: g / g.abs()), False),
        (Formula(lambda g, w, factor: g.exp()), False),
    ],
)
def test_trace_records_whether_a_zero_gradient_may_be_skipped(rule, expected):
    assert trace_rule(rule).ignores_zero_gradient is expected


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda g, w, _: g / g.norm(), "norm"),
        (lambda g, w, _: g / g.max(), "step.greatest"),
        (lambda g, w, _: g if (w > 0) else -g, "torch.where"),
        (lambda g, w, _: g * w.ndim, "ndim"),
        (lambda g, w, _: g + torch.randn(()), "random"),
        (lambda g, w, _: g.half().float(), "half"),
        (lambda g, w, _: g.to(torch.float64), "float64"),
        (lambda g, w, _: g.lgamma(), "lgamma"),
        (lambda g, w, _: g.div(w, rounding_mode="floor"), "div"),
        (lambda g, w, _: g.mul_(2), "in place"),
        (lambda g, w, _: torch.stack([g, w]).sum(0), "stack"),
    ],
)
def test_an_untraceable_rule_gives_the_reason(formula, reason):
    assert reason in get_untraceable_reason(Formula(formula))
    with pytest.raises(UntraceableError, match=reason):
        trace_rule(Formula(formula))


def test_tracing_imports_nothing_heavy():
    script = """
import sys
from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.tracing import trace_rule
from fracbp.rules import Adam, Caputo, chain
CoefficientTable([trace_rule(chain(Caputo(), Adam()))], None).get_row(1)
assert not {"numba", "llvmlite", "sympy", "torch._dynamo"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
