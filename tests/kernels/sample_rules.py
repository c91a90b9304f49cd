"""Examples of user rules, and a torch interpreter of trace programs."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.rules import Rule, Step

SPECIAL_VALUES = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    2.0,
    -2.0,
    3.0,
    -3.0,
    0.5,
    -0.5,
    2.5,
    1e-20,
    math.inf,
    -math.inf,
    math.nan,
]


@dataclass(frozen=True)
class Formula(Rule):
    """direction = formula(gradient, weights, factor)"""

    formula: Callable = None
    factor: float = 0.3

    def update(self, gradient, weights, state, step):
        return self.formula(gradient, weights, self.factor), {}


@dataclass(frozen=True)
class History(Rule):
    """Needs plain floats, and shifts its state."""

    order: float = 0.4
    memory: int = 3

    def init(self, weights):
        return {f"past{k}": torch.zeros_like(weights) for k in range(self.memory)}

    def update(self, gradient, weights, state, step):
        past = [gradient, *state.values()]
        direction = sum(math.gamma(k + self.order) / math.factorial(k) * g for k, g in enumerate(past))
        return direction, dict(zip(state, past, strict=False))


@dataclass(frozen=True)
class Annealed(Rule):
    """Reads every attribute of `step`, and works in place on its own temporaries."""

    decay: float = 0.8

    def init(self, weights):
        return {"mean": torch.full_like(weights, 0.01)}

    def update(self, gradient, weights, state, step):
        mean = state["mean"].clone()
        mean.mul_(self.decay).add_(gradient, alpha=0.5)
        mean /= 1 + self.decay**step.count
        spread = (step.greatest - step.least) ** self.decay
        direction = torch.where(step.count % 2 == 1, mean.tanh(), gradient) / (1 + spread)
        return direction * torch.cos(step.progress), {"mean": mean}


EACH_PRIMITIVE = {
    "arithmetic": lambda g, w: -(g + w) / (w - 3) * g,
    "masks": lambda g, w: torch.where((g < w) & ~(g == 1) | (w <= -1), g, 2.0),
    "minimum": torch.minimum,
    "maximum": torch.maximum,
    "clamp": lambda g, w: g.clamp(-1, 2),
    "copysign": torch.copysign,
    "pow": torch.pow,
    "wide exp2": lambda g, w: torch.exp2(g * 64),
    "tiny log2": lambda g, w: torch.log2(g * 2.0**-64),
    **{
        name: lambda g, w, name=name: getattr(g, name)()
        for name in ("floor", "sqrt", "exp2", "log2", "sin", "cos", "erf", "tanh", "log1p")
    },
}


@dataclass(frozen=True)
class EachPrimitive(Rule):
    """Stores each result as a state, so that one compilation covers all primitives."""

    def init(self, weights):
        return {name: torch.zeros_like(weights) for name in EACH_PRIMITIVE}

    def update(self, gradient, weights, state, step):
        return torch.zeros_like(weights), {name: f(gradient, weights) for name, f in EACH_PRIMITIVE.items()}


def create_step(count, total, weights):
    finite = weights[weights.isfinite()]
    least, greatest = finite.aminmax() if len(finite) else weights.new_tensor([math.inf, -math.inf])
    return Step(weights.new_tensor(count), total, lambda: least, lambda: greatest)


def interpret_program(trace, gradient, weights, state, step):
    program = trace.program
    coefficients = CoefficientTable([trace], step.total).get_row(int(step.count))
    variables = {"gradient": gradient, "weight": weights, "least": step.least, "greatest": step.greatest}
    variables |= {f"number{index}": value for index, value in enumerate(coefficients)}
    variables |= {f"state{index}": state[name] for index, name in enumerate(trace.state_names)}

    def get_tensor(operand):
        return variables[operand] if isinstance(operand, str) else weights.new_tensor(operand)

    for result, function, operands in (*program.per_network, *program.per_weight):
        variables[result] = getattr(torch, function)(*map(get_tensor, operands))
    direction, *next_state = (
        get_tensor(result).expand_as(weights) for result in (program.direction, *program.next_state)
    )
    return direction, dict(zip(trace.state_names, next_state, strict=True))


def create_value_pairs():
    """Return every pair of special values, followed by random pairs of many magnitudes."""
    generator = torch.Generator().manual_seed(0)
    magnitudes = 10 ** (torch.rand(600, 2, generator=generator) * 5 - 4)
    ordinary = torch.randn(600, 2, generator=generator) * magnitudes
    both = torch.cat(
        [torch.cartesian_prod(torch.tensor(SPECIAL_VALUES), torch.tensor(SPECIAL_VALUES)), ordinary]
    )
    return both[:, 0].clone(), both[:, 1].clone()
