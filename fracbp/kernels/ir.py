"""The intermediate representation of a rule: symbolic values, and device-independent programs."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

# Each primitive has the semantics of the torch function with its name, for infinities and NaN too: `minimum`
# and `maximum` propagate NaN. A signature gives the argument types, then the result type: f float, m mask.
PRIMITIVES = {
    "add": "ff f",
    "subtract": "ff f",
    "multiply": "ff f",
    "divide": "ff f",
    "negative": "f f",
    "less": "ff m",
    "less_equal": "ff m",
    "eq": "ff m",
    "logical_and": "mm m",
    "logical_or": "mm m",
    "logical_not": "m m",
    "where": "mff f",
    "minimum": "ff f",
    "maximum": "ff f",
    "signbit": "f m",
    "abs": "f f",
    "floor": "f f",
    "sqrt": "f f",
    "exp2": "f f",
    "log2": "f f",
    "sin": "f f",
    "cos": "f f",
    "erf": "f f",
}

# Primitives that are Python operators in every target language.
_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "eq": "{} == {}",
    "logical_and": "{} & {}",
    "logical_or": "{} | {}",
    "logical_not": "~{}",
}

Operand = str | float  # a variable's name, or a finite constant


class Operation(NamedTuple):
    result: str
    function: str
    operands: tuple[Operand, ...]  # in a program, at least one is a variable


@dataclass(frozen=True)
class Program:
    """Straight-line code. Rules that differ only in float fields have equal programs, and share kernels.

    The variables `gradient`, `weight` and `state0`, `state1`, … hold one weight's values. `least`, `greatest`
    and the coefficients `number0`, `number1`, … are constant within a model. The coefficients are a row from
    `CoefficientTable`. Each output is a float, and may be a constant or any variable.
    """

    states: int  # the number of state variables
    coefficient_count: int
    per_network: tuple[Operation, ...]  # these read no per-weight variable
    per_weight: tuple[Operation, ...]
    direction: Operand
    next_state: tuple[Operand, ...]
    reads_least: bool
    reads_greatest: bool

    @property
    def reads_range(self) -> bool:
        return self.reads_least or self.reads_greatest


def emit_statements(operations: Iterable[Operation], templates: Mapping[str, str] | None = None) -> list[str]:
    """Return a line of Python for each operation.

    `templates` maps primitives to the target's syntax, as in `{"exp2": "tl.exp2({})"}`. Any other primitive
    is emitted as a Python operator, or else as a call of its name.
    """
    all_templates = _OPERATORS | dict(templates or {})
    lines = []
    for result, function, operands in operations:
        call = f"{function}({', '.join('{}' for _ in operands)})"
        lines.append(f"{result} = {all_templates.get(function, call).format(*operands)}")
    return lines


class UntraceableError(Exception):
    """The rule cannot be compiled. The message gives the reason, as in "it calls median"."""


class Level(IntEnum):
    """How often a value must be computed."""

    TABLE = 0  # before training, by torch
    NETWORK = 1  # once per model and step, since it depends on the minimum or maximum weight
    WEIGHT = 2


@dataclass(frozen=True, eq=False)
class Value:
    """A node of the traced graph: an input, a constant, or a function of earlier values."""

    function: str  # a torch function's name, or `input` or `constant`
    arguments: tuple[Value, ...] = ()
    level: Level = Level.TABLE
    is_mask: bool = False
    name: str = ""  # of an input
    constant: float | None = None
    creation_index: int = field(default_factory=itertools.count().__next__)

    def __add__(self, other: Term) -> Value:
        return apply_primitive("add", self, other)

    def __radd__(self, other: Term) -> Value:
        return apply_primitive("add", other, self)

    def __sub__(self, other: Term) -> Value:
        return apply_primitive("subtract", self, other)

    def __rsub__(self, other: Term) -> Value:
        return apply_primitive("subtract", other, self)

    def __mul__(self, other: Term) -> Value:
        return apply_primitive("multiply", self, other)

    def __rmul__(self, other: Term) -> Value:
        return apply_primitive("multiply", other, self)

    def __truediv__(self, other: Term) -> Value:
        divisor = as_value(other)
        if divisor.level == Level.TABLE < self.level:
            return self * (1 / divisor)  # several times faster
        return apply_primitive("divide", self, divisor)

    def __rtruediv__(self, other: Term) -> Value:
        return apply_primitive("divide", other, self)

    def __neg__(self) -> Value:
        return apply_primitive("negative", self)

    def __abs__(self) -> Value:
        return apply_primitive("abs", self)

    def __lt__(self, other: Term) -> Value:
        return apply_primitive("less", self, other)

    def __le__(self, other: Term) -> Value:
        return apply_primitive("less_equal", self, other)

    def __gt__(self, other: Term) -> Value:
        return apply_primitive("less", other, self)

    def __ge__(self, other: Term) -> Value:
        return apply_primitive("less_equal", other, self)

    def __and__(self, other: Term) -> Value:
        return apply_primitive("logical_and", self, other)

    def __or__(self, other: Term) -> Value:
        return apply_primitive("logical_or", self, other)

    def __invert__(self) -> Value:
        return apply_primitive("logical_not", self)

    def equals(self, other: Term) -> Value:
        return apply_primitive("eq", self, other)


Term = Value | float


def as_value(term: Term) -> Value:
    return term if isinstance(term, Value) else Value("constant", constant=float(term))


def as_float(term: Term) -> Value:
    value = as_value(term)
    return where(value, 1, 0) if value.is_mask else value


def as_mask(term: Term) -> Value:
    value = as_value(term)
    return value if value.is_mask else ~value.equals(0)


def apply_primitive(primitive: str, *terms: Term) -> Value:
    """Return the result of `primitive`. Masks and floats are converted implicitly, as in torch."""
    type_codes, result_code = PRIMITIVES[primitive].split()
    arguments = tuple(
        as_mask(term) if code == "m" else as_float(term) for code, term in zip(type_codes, terms, strict=True)
    )
    level = max(argument.level for argument in arguments)
    return Value(primitive, arguments, level, is_mask=result_code == "m")


def where(condition: Term, if_true: Term, if_false: Term) -> Value:
    return apply_primitive("where", condition, if_true, if_false)


def collect_dependencies(results: Iterable[Value]) -> list[Value]:
    """Return `results` and their transitive dependencies, in creation order."""
    visited: set[Value] = set()
    pending = list(results)
    while pending:
        value = pending.pop()
        if value not in visited:
            visited.add(value)
            pending += value.arguments
    return sorted(visited, key=lambda value: value.creation_index)
