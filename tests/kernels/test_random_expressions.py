"""Seeded random expressions, traced without verification, against torch."""

import operator
import random
from dataclasses import dataclass

import pytest
import torch

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.cpu.rules import compile_rule
from fracbp.kernels.ir import UntraceableError
from fracbp.kernels.tracing import create_trace, record_trace
from fracbp.rules import Rule, Step
from fracbp.rules.analysis import analyze_rule
from tests.kernels.sample_rules import interpret_program

pytestmark = pytest.mark.filterwarnings("ignore:This overload")


def add_through_alias(first, second):
    result = first.clone()
    alias = +result
    alias += second
    return result


def scale_after_copy(first, _):
    result = first * 1
    copy = result.to(torch.float32, copy=True)
    result *= 2
    return copy - result


# They are exact on the small dyadic inputs, so that no tolerance is needed at a discontinuity.
EXACT_OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.lt, operator.ge, operator.eq, operator.ne),
    *(operator.and_, operator.or_, operator.xor, torch.minimum, torch.maximum, torch.copysign),
    *(torch.logical_and, torch.logical_xor, add_through_alias, scale_after_copy),
    *(
        lambda a, _, name=name: getattr(torch, name)(a)
        for name in ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "square", "relu", "bitwise_not")
    ),
    *(
        lambda a, _, dtype=dtype: a.to(dtype)
        for dtype in (torch.bool, torch.int64, torch.uint8, torch.float32)
    ),
    lambda a, b: a % 2,
    lambda a, b: a // 2,
    lambda a, b: a / 4,
    lambda a, b: 1 - a,
    lambda a, b: a + True,
    lambda a, b: a.long() & 1,
    lambda a, b: a.type_as(b),
    lambda a, b: a.clamp(-1, 1.5),
    lambda a, b: a.clone().mul_(b),
    lambda a, b: a.add(b, alpha=2),
    lambda a, b: a.add(2, b),
    lambda a, b: a.sub(0.5, b),
    lambda a, b: a.addcmul(0.5, a, b),
    lambda a, b: a.addcdiv(0.5, b, torch.full_like(a, 4)),
    lambda a, b: torch.full_like(a, 2.5) + b,
    lambda a, b: torch.zeros_like(a) + (b > 0),
    lambda a, b: torch.where(a > 0, 1, -1),
    lambda a, b: torch.where(a > 0, a, b),
    lambda a, b: a.masked_fill(b > 0, 0.5),
]
SMOOTH_OPERATIONS = [
    *(operator.add, operator.mul, torch.hypot, torch.minimum),
    *(
        lambda a, _, name=name: getattr(torch, name)(a)
        for name in ("tanh", "sigmoid", "sin", "cos", "atan", "erf")
    ),
    lambda a, b: a / (1 + b * b),
    lambda a, b: (1 + a.abs()) ** b.tanh(),
    lambda a, b: a.abs().log1p(),
    lambda a, b: a.tanh().expm1(),
    lambda a, b: (a * a + 0.1).rsqrt(),
    lambda a, b: a.lerp(b, 0.3),
]


@dataclass(frozen=True)
class RandomExpressions(Rule):
    """Each seed gives one expression, whose value is a state."""

    seeds: tuple[int, ...]
    is_exact: bool
    factor: float = 0.5

    def init(self, weights):
        return {str(seed): torch.zeros_like(weights) for seed in self.seeds}

    def update(self, gradient, weights, state, step):
        leaves = [gradient, weights * self.factor, step.count, step.least]
        if self.is_exact:
            leaves += [gradient > 0, weights > 0, step.count.long()]
        operations = EXACT_OPERATIONS if self.is_exact else SMOOTH_OPERATIONS

        def evaluate_tree(generator, depth):
            if depth == 0:
                return generator.choice(leaves)
            operands = (
                evaluate_tree(generator, depth - 1),
                evaluate_tree(generator, generator.randrange(depth)),
            )
            return generator.choice(operations)(*operands)

        return gradient, {str(seed): evaluate_tree(random.Random(seed), 1 + seed % 3) for seed in self.seeds}


VALUES = torch.tensor([-2.5, -1.0, -0.5, 0.0, 0.25, 1.0, 1.5, 3.0])
GRADIENT, WEIGHTS = torch.cartesian_prod(VALUES, VALUES).T.contiguous()
STEP = Step(torch.tensor(3.0), 10, WEIGHTS.amin, WEIGHTS.amax)


def assert_matches_torch(rule, actual):
    _, expected = rule.update(GRADIENT, WEIGHTS, {}, STEP)
    expected = {name: tensor.float().expand_as(WEIGHTS) for name, tensor in expected.items()}
    tolerance = 0 if rule.is_exact else 1e-5
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def find_traceable_seeds(seeds, is_exact):
    traces = {}
    for seed in seeds:
        try:
            analysis = analyze_rule(RandomExpressions((seed,), is_exact))
        except (RuntimeError, TypeError):  # torch rejects the expression, as it does `&` on floats
            continue
        try:
            traces[seed] = record_trace(analysis, False, bool(seed % 2))
        except UntraceableError:
            continue
    return traces


@pytest.mark.parametrize(("is_exact", "seed_count"), [(True, 600), (False, 150)])
def test_traced_expressions_match_torch(is_exact, seed_count):
    traces = find_traceable_seeds(range(seed_count), is_exact)
    assert len(traces) > seed_count * (0.4 if is_exact else 0.99)
    for seed, traced in traces.items():
        rule = RandomExpressions((seed,), is_exact)
        assert_matches_torch(rule, interpret_program(traced, GRADIENT, WEIGHTS, rule.init(WEIGHTS), STEP)[1])


@pytest.mark.parametrize("is_exact", [True, False])
def test_expressions_pass_verification_and_match_torch_in_the_cpu_kernel(is_exact):
    rule = RandomExpressions(tuple(find_traceable_seeds(range(15 if is_exact else 3), is_exact)), is_exact)
    traced, state = create_trace(analyze_rule(rule, 10), False), rule.init(WEIGHTS)
    coefficients, weight_range = CoefficientTable([traced], 10).get_row(3), (-2.5, 3.0)
    compile_rule(traced.program).step(
        WEIGHTS.clone(), GRADIENT, [*state.values()], coefficients, 0.1, weight_range
    )
    assert_matches_torch(rule, state)
