"""Lowers torch's elementwise functions to the primitives of the kernels.

Functions and parameters have torch's names, since a rule may pass arguments by keyword.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fracbp.kernels.ir import Level, Term, UntraceableError, Value, apply_primitive, as_float, as_value, where

_FLOAT32_MAX = torch.finfo(torch.float32).max

# Minimax polynomials in x², highest power first: of atan(x) / x up to x = 1, and tanh(x) / x up to x² = 0.3.
_ATAN = (2.84988632e-3, -0.0160686158, 0.0426914979, -0.0750429274, 0.106409332, -0.142036443, 0.199926194,
         -0.333330733, 1.0)  # fmt: skip
_TANH = (0.0164956328, -0.0527027355, 0.133212186, -0.333329688, 1.0)
_EXPM1 = tuple(1 / math.factorial(power) for power in range(7, 0, -1))  # in x, of expm1(x) / x

exp2, log2, sqrt, floor = (partial(apply_primitive, name) for name in ("exp2", "log2", "sqrt", "floor"))
minimum, maximum, signbit = (partial(apply_primitive, name) for name in ("minimum", "maximum", "signbit"))


def power(input: Value, exponent: Value) -> Value:
    if exponent.constant in (0.5, -0.5):
        return sqrt(input) if exponent.constant > 0 else 1 / sqrt(input)
    if exponent.constant is not None and exponent.constant in range(-4, 5):
        product = as_value(1)
        for factor in range(int(abs(exponent.constant))):
            product = product * input if factor else as_float(input)
        return product if exponent.constant >= 0 else 1 / product

    # With a fractional exponent, a negative base stays negative, so that its logarithm is NaN.
    is_real = _is_integer(exponent) | input.equals(-math.inf)
    base = where(is_real, abs(input), input)
    magnitude = where(exponent.equals(0) | base.equals(1), 1, exp2(log2(base) * exponent))
    return where(signbit(input) & _is_odd(exponent), -magnitude, magnitude)


def exp(input: Value) -> Value:
    return exp2(input * math.log2(math.e))


def log(input: Value) -> Value:
    return log2(input) * math.log(2)


def expm1(input: Value) -> Value:
    return where(abs(input) < 0.3, input * _evaluate_polynomial(_EXPM1, input), exp(input) - 1)


def log1p(input: Value) -> Value:
    rounded = 1 + input
    corrected = log(rounded) * (input / (rounded - 1))  # Kahan's correction of the rounding error
    return where(rounded.equals(1) | rounded.equals(math.inf), input, corrected)


def tanh(input: Value) -> Value:
    square = input * input
    return where(square < 0.3, input * _evaluate_polynomial(_TANH, square), 1 - 2 / (exp(2 * input) + 1))


def cosh(input: Value) -> Value:
    root = exp(abs(input) * 0.5)  # exp(input) overflows before cosh(input) does
    return 0.5 * root * root + 0.5 / (root * root)


def sinh(input: Value) -> Value:
    return where(abs(input) < 20, (expm1(input) - expm1(-input)) * 0.5, copysign(cosh(input), input))


def sigmoid(input: Value) -> Value:
    return 1 / (1 + exp(-input))


def softplus(input: Value, beta: Term = 1, threshold: Term = 20) -> Value:
    return where(input * beta > threshold, input, log1p(exp(input * beta)) / beta)


def atan2(input: Value, other: Value) -> Value:
    height, width = abs(input), abs(other)
    on_diagonal = where(height.equals(0), 0, 1)  # 0 / 0 and ∞ / ∞
    slope = where(height.equals(width), on_diagonal, minimum(height, width) / maximum(height, width))
    angle = slope * _evaluate_polynomial(_ATAN, slope * slope)
    angle = where(height > width, math.pi / 2 - angle, angle)
    return copysign(where(signbit(other), math.pi - angle, angle), input)


def copysign(input: Value, other: Value) -> Value:
    return where(signbit(other), -abs(input), abs(input))


def trunc(input: Value) -> Value:
    return copysign(floor(abs(input)), input)


def round_to_even(input: Value) -> Value:
    below = floor(input)
    fraction = input - below
    return copysign(
        where((fraction > 0.5) | (fraction.equals(0.5) & _is_odd(below)), below + 1, below), input
    )


def hypot(input: Value, other: Value) -> Value:
    """Scale by the larger magnitude, whose square may overflow or underflow."""
    larger, smaller = maximum(abs(input), abs(other)), minimum(abs(input), abs(other))
    ratio = where(larger.equals(0), 0, smaller / larger)
    is_infinite = abs(input).equals(math.inf) | abs(other).equals(math.inf)
    return where(is_infinite, math.inf, larger * sqrt(1 + ratio * ratio))


def clamp(input: Value, min: Value | None = None, max: Value | None = None) -> Value:
    lower_bounded = input if min is None else maximum(input, min)
    return lower_bounded if max is None else minimum(lower_bounded, max)


def lerp(input: Value, end: Value, weight: Value) -> Value:
    span = end - input
    return where(abs(weight) < 0.5, input + weight * span, end - span * (1 - weight))


def isnan(input: Value) -> Value:
    return ~input.equals(input)


def nan_to_num(
    input: Value, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Value:
    result = where(isnan(input), nan or 0, input)
    result = where(input.equals(math.inf), posinf or _FLOAT32_MAX, result)
    return where(input.equals(-math.inf), neginf or -_FLOAT32_MAX, result)


def _xor(input: Value, other: Value) -> Value:
    return (input | other) & ~(input & other)


def _scale_value(value: Value, factor: Value | None) -> Value:
    return value if factor is None else factor * value


def _is_integer(value: Value) -> Value:
    return floor(value).equals(value)


def _is_odd(value: Value) -> Value:
    return (value - 2 * floor(value * 0.5)).equals(1)


def _evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    total = as_value(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


# A key lists torch's names for one function, without the underscores of `mul_` or `__mul__`.
_LOWERINGS_BY_NAMES: dict[str, Callable[..., Value]] = {
    "add radd iadd": lambda input, other, *, alpha=None: input + _scale_value(other, alpha),
    "sub subtract isub": lambda input, other, *, alpha=None: input - _scale_value(other, alpha),
    "rsub": lambda input, other: other - input,
    "mul multiply rmul imul": lambda input, other: input * other,
    "div divide true_divide truediv idiv itruediv": lambda input, other: input / other,
    "rdiv rtruediv": lambda input, other: other / input,
    "addcmul": lambda input, tensor1, tensor2, *, value=None: input + _scale_value(tensor1, value) * tensor2,
    "addcdiv": lambda input, tensor1, tensor2, *, value=None: input + _scale_value(tensor1, value) / tensor2,
    "lerp": lerp,
    "neg negative": lambda input: -input,
    "abs absolute": abs,
    "sign sgn": lambda input: where(input > 0, 1, where(input < 0, -1, 0)),
    "copysign": copysign,
    "signbit": signbit,
    "reciprocal": lambda input: 1 / input,
    "square": lambda input: input * input,
    "sqrt": sqrt,
    "rsqrt": lambda input: 1 / sqrt(input),
    "hypot": hypot,
    "pow ipow": power,
    "rpow": lambda input, other: power(other, input),
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": log2,
    "log10": lambda input: log2(input) * math.log10(2),
    "log1p": log1p,
    "tanh": tanh,
    "sinh": sinh,
    "cosh": cosh,
    "sigmoid expit": sigmoid,
    "softplus": softplus,
    "relu": lambda input, inplace=False: maximum(input, 0),
    "erf": partial(apply_primitive, "erf"),
    "sin": partial(apply_primitive, "sin"),
    "cos": partial(apply_primitive, "cos"),
    "tan": lambda input: apply_primitive("sin", input) / apply_primitive("cos", input),
    "atan arctan": lambda input: atan2(input, as_value(1)),
    "atan2 arctan2": atan2,
    "floor": floor,
    "ceil": lambda input: -floor(-input),
    "trunc fix": trunc,
    "round": round_to_even,
    "clamp clip clamp_min": clamp,
    "clamp_max": lambda input, max: minimum(input, max),
    "minimum min": lambda input, other: minimum(input, other),
    "maximum max": lambda input, other: maximum(input, other),
    "fmin": lambda input, other: where((input < other) | isnan(other), input, other),
    "fmax": lambda input, other: where((input > other) | isnan(other), input, other),
    "where": lambda condition, input, other: where(condition, input, other),
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "lt less": lambda input, other: input < other,
    "le less_equal": lambda input, other: input <= other,
    "gt greater": lambda input, other: input > other,
    "ge greater_equal": lambda input, other: input >= other,
    "eq": lambda input, other: input.equals(other),
    "ne not_equal": lambda input, other: ~input.equals(other),
    "logical_and bitwise_and and rand iand": lambda input, other: input & other,
    "logical_or bitwise_or or ror ior": lambda input, other: input | other,
    "logical_xor bitwise_xor xor rxor ixor": _xor,
    "logical_not bitwise_not invert": lambda input: ~input,
    "isnan": isnan,
    "isinf": lambda input: abs(input).equals(math.inf),
    "isfinite": lambda input: abs(input) < math.inf,
    "nan_to_num": nan_to_num,
    "zeros_like zero": lambda input: as_value(0),
    "ones_like": lambda input: as_value(1),
    "full_like fill": lambda input, fill_value: fill_value,
    "new_tensor copy": lambda input, data: data,
    "clone tensor positive pos": lambda input: input,
}
_LOWERINGS = {name: lowering for names, lowering in _LOWERINGS_BY_NAMES.items() for name in names.split()}

# At `Level.TABLE`, torch computes these in float64. Some are supported only at that level.
_TABLE_FUNCTIONS = {
    *("tanh", "expm1", "sinh", "atan", "atan2", "asin", "acos", "asinh", "acosh", "atanh", "erfc", "erfinv"),
    *("lgamma", "digamma", "remainder", "fmod", "floor_divide"),
}
_ALIASES = {"gammaln": "lgamma", "psi": "digamma", "mod": "remainder", "floordiv": "floor_divide"}
# The deprecated overloads take the scalar factor second: their argument count, and the factor's keyword.
_DEPRECATED_OVERLOADS = {
    "add": (3, "alpha"),
    "sub": (3, "alpha"),
    "addcmul": (4, "value"),
    "addcdiv": (4, "value"),
}


def lower_call(name: str, arguments: Sequence[Value], options: dict[str, Value]) -> Value:
    """Return the result of the torch function `name`, expressed in primitives."""
    name = _ALIASES.get(name, name)
    argument_count, keyword = _DEPRECATED_OVERLOADS.get(name, (None, ""))
    if len(arguments) == argument_count:
        arguments, options = [arguments[0], *arguments[2:]], options | {keyword: arguments[1]}
    if (
        name in _TABLE_FUNCTIONS
        and not options
        and all(argument.level == Level.TABLE for argument in arguments)
    ):
        return Value(name, tuple(as_float(argument) for argument in arguments))
    if name not in _LOWERINGS:
        raise UntraceableError(f"it uses {name}, which the kernels do not have")
    try:
        return _LOWERINGS[name](*arguments, **options)
    except TypeError:
        raise UntraceableError(f"it calls {name} in a way that the kernels do not have") from None
