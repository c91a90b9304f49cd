"""Functions of float32 vectors: exp2 and log2, accurate to a few ULPs, and table-based powers."""

import math
from typing import Any, NamedTuple

from fracbp.kernels.cpu.host import LANES
from fracbp.kernels.cpu.rule_source import MIN_TABLE_EXPONENT
from fracbp.kernels.cpu.vectors import (
    FLOATS,
    INT,
    INTS,
    Lanes,
    Mask,
    absolute,
    add_to_exponent,
    define_op,
    emit_call,
    exponent,
    fast_max,
    fast_min,
    fma,
    intrinsic,
    is_positive_normal,
    is_within,
    jit_inline,
    mantissa,
    pack_registers,
    power_of_two,
    reduce_all,
    splat_int,
    where,
)

Vector = Any  # Numba infers the type, with its width

_ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds to an integer, held in the low bits
_MIN_NORMAL = 2.0**-126
_LOG2_E = math.log2(math.e)
# The coefficients of 2^f, for |f| ≤ ½
_C1, _C2, _C3, _C4, _C5 = 0.693146978, 0.240222421, 0.0555073374, 9.67151266e-3, 1.32647269e-3
_EVEN, _ODD = 25.0390968, 8.67783546  # and of (f² + odd · f + even) / (f² − odd · f + even)


@jit_inline
def minimum(x: Vector, y: Vector) -> Vector:
    return where(y == y, fast_min(y, x), y)


@jit_inline
def maximum(x: Vector, y: Vector) -> Vector:
    return where(y == y, fast_max(y, x), y)


@jit_inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    """Clamp `x` to [low, high]. NaN is propagated."""
    return fast_min(high, fast_max(low, x))


@jit_inline
def exp2_in_range(x: Vector) -> Vector:
    """Return 2^x for |x| ≤ 125."""
    rounded = x + _ROUNDING_BIAS
    f = x - (rounded - _ROUNDING_BIAS)
    return add_to_exponent(((((_C5 * f + _C4) * f + _C3) * f + _C2) * f + _C1) * f + 1.0, rounded)


@jit_inline
def exp2(x: Vector) -> Vector:
    if reduce_all(is_within(x, 125.0)):
        return exp2_in_range(x)
    # The last product overflows or underflows as it should.
    shift = where(x > 125.0, 64.0, where(x < -125.0, -64.0, 0.0))
    result = exp2_in_range(clamp(x - shift, -125.0, 125.0)) * exp2_in_range(shift)
    return where(x == x, result, x)


@jit_inline
def exp_rational(x: Vector, factor: float) -> tuple[Vector, Vector, Vector]:
    """Return e^(factor · x) as (2ⁿ, numerator, denominator), with factor · x clamped to ±80.

    An activation divides anyway, and two quadratics take half the operations of an equally accurate
    polynomial. NaN is propagated.
    """
    limit, scale, bias = 80.0 / abs(factor), factor * _LOG2_E, _ROUNDING_BIAS + 127
    x = clamp(x, -limit, limit)
    rounded = fma(x, scale, bias)
    f = fma(x, scale, bias - rounded)
    denominator = fma(f - _ODD, f, _EVEN)
    return power_of_two(rounded), fma(f, 2 * _ODD, denominator), denominator


@jit_inline
def _log2_of_normal(x: Vector) -> Vector:
    m = mantissa(x)
    t = (m - 1.0) / (m + 1.0)  # the series of 2 artanh t is short
    s = t * t
    return ((0.595781738 * s + 0.961588304) * s + 2.88539042) * t + exponent(x)


@jit_inline
def log2(x: Vector) -> Vector:
    if reduce_all(is_positive_normal(x)):
        return _log2_of_normal(x)
    is_denormal = x < _MIN_NORMAL
    result = _log2_of_normal(where(is_denormal, x * 2.0**32, x)) - where(is_denormal, 32.0, 0.0)
    result = where(x > 0.0, result, where(x == 0.0, -math.inf, math.nan))
    return where(x == math.inf, x, result)


# Powers with one exponent for many bases, at half the cost of a logarithm and an exponential.
#
# With x = m · 2^e and 1 ≤ m < 2, x^p is m^p · 2^(e·p). The first factor is a ratio of two quadratics. The
# second is a product of two entries from small tables held in registers. The error is under 2e-6.

_EXPONENT_COUNT = 32  # the tables cover bases from 7e-9 to 32
_FINE_SIZE, _COARSE_SIZE = 8, 4
_MANTISSA_BITS = 23
_SQRT_2 = math.sqrt(2)
_MAX_T_SQUARED = ((_SQRT_2 - 1) / (_SQRT_2 + 1)) ** 2  # for t = (m − √2) / (m + √2)


class PowerTables(NamedTuple):
    p: Vector
    min_log: float
    is_valid: Vector  # a mask, set for |p| ≤ 1
    power_of_zero: Vector
    quadratics: tuple[Vector, ...]  # the numerator's first and last coefficient, and the denominator's
    fine: Vector  # 2^(e·p) for eight consecutive exponents e
    coarse: Vector  # 2^(e·p) for every eighth exponent


class MaxPowerFit(NamedTuple):
    """Approximates max(x, y)^p, for a fixed x + y, by a ratio of quadratics in min(x, y)."""

    is_valid: Vector
    numerator: tuple[Vector, ...]
    denominator: tuple[Vector, ...]


def _emit_rebias(builder: Any, x: Any) -> Any:
    """Emit the bits of `x`, with its exponent field relative to MIN_TABLE_EXPONENT."""
    return builder.sub(builder.bitcast(x, INTS), splat_int((127 + MIN_TABLE_EXPONENT) << _MANTISSA_BITS))


def _emit_lookup(builder: Any, table: Any, index: Any, length: int) -> Any:
    """Emit table[index % length] for each lane. The table is repeated to fill its register."""
    if LANES == 8:  # the generic loop below takes a sixth more instructions
        name = "llvm.x86.avx2.permps" if length == _FINE_SIZE else "llvm.x86.avx.vpermilvar.ps.256"
        return emit_call(builder, name, FLOATS, [table, index])
    index, result = builder.and_(index, splat_int(length - 1)), FLOATS(None)
    for lane in map(INT, range(LANES)):
        entry = builder.extract_element(table, builder.extract_element(index, lane))
        result = builder.insert_element(result, entry, lane)
    return result


def _emit_table_factor(builder: Any, x: Any, fine: Any, coarse: Any) -> Any:
    fine_index = builder.lshr(_emit_rebias(builder, x), splat_int(_MANTISSA_BITS))
    coarse_index = builder.lshr(fine_index, splat_int(3))
    fine_factor = _emit_lookup(builder, fine, fine_index, _FINE_SIZE)
    return builder.fmul(fine_factor, _emit_lookup(builder, coarse, coarse_index, _COARSE_SIZE))


def _emit_mantissa(builder: Any, x: Any) -> Any:
    return builder.bitcast(builder.or_(_emit_rebias(builder, x), splat_int(127 << _MANTISSA_BITS)), FLOATS)


def _emit_is_in_tables(builder: Any, x: Any) -> Any:
    excess_bits = builder.and_(_emit_rebias(builder, x), splat_int(-(_EXPONENT_COUNT << _MANTISSA_BITS)))
    return builder.icmp_unsigned("==", excess_bits, splat_int(0))


is_in_tables = define_op(1, Mask, _emit_is_in_tables)
_mantissa = define_op(1, Lanes, _emit_mantissa)
_table_factor = define_op(3, Lanes, _emit_table_factor)


@intrinsic(prefer_literal=True)
def _iota(_: Any, like: Any, length: Any) -> Any:
    """Return a vector whose lane i holds i % `length`."""
    register = FLOATS([float(lane % length.literal_value) for lane in range(LANES)])
    registers = [register] * like.registers
    return like(like, length), lambda context, builder, *_: pack_registers(builder, registers)


@jit_inline
def build_tables(p: Vector, min_log: float) -> PowerTables:
    """Build the tables for the exponent `p`, which must be equal in all lanes."""
    # Padé's (1 + a·t + b·t²) / (1 − a·t + b·t²), with its error of 2·p·k·t⁵ spread evenly over the range.
    k = (1.0 - p * p) * (4.0 - p * p) * (1 / 45)
    a = p - p * k * (5 / 16 * _MAX_T_SQUARED**2)
    b = (p * p - 1.0) * (1 / 3) - k * (5 / 4 * _MAX_T_SQUARED)
    plus, minus = (1.0 + a + b) / (2.0 - 2.0 * b), (1.0 - a + b) / (2.0 - 2.0 * b)
    quadratics = plus * (1 / _SQRT_2), minus * _SQRT_2, minus * (1 / _SQRT_2), plus * _SQRT_2
    fine = exp2_in_range(p * _iota(p, _FINE_SIZE))
    coarse = exp2_in_range(p * (_iota(p, _COARSE_SIZE) * _FINE_SIZE + (MIN_TABLE_EXPONENT + 0.5)))
    return PowerTables(p, min_log, absolute(p) <= 1.0, exp2(p * min_log), quadratics, fine, coarse)


@jit_inline
def fast_power(x: Vector, tables: PowerTables, addend: Vector) -> Vector:
    """Return x^p + addend. Requires `tables.is_valid` and `is_in_tables(x)`."""
    p2, p0, q2, q0 = tables.quadratics
    m = _mantissa(x)
    ratio = fma(fma(p2, m, 1.0), m, p0) / fma(fma(q2, m, 1.0), m, q0)
    return fma(ratio, _table_factor(x, tables.fine, tables.coarse), addend)


@jit_inline
def _power_by_log(x: Vector, tables: PowerTables) -> Vector:
    return exp2(tables.p * fast_max(tables.min_log, log2(x)))


@jit_inline
def power(x: Vector, tables: PowerTables, addend: Vector) -> Vector:
    """Return 2^(p · max(log₂ x, min_log)) + addend. A lane's result is independent of the other lanes."""
    is_zero = x == 0.0
    result = where(is_zero, tables.power_of_zero + addend, fast_power(x, tables, addend))
    is_done = is_zero | (tables.is_valid & is_in_tables(x))
    return result if reduce_all(is_done) else where(is_done, result, _power_by_log(x, tables) + addend)


@jit_inline
def fit_max_power(total: Vector, tables: PowerTables) -> MaxPowerFit:
    """Fit for x + y = `total`. max(x, y) is within a factor of 2 of it, so m = 2 − scale · min(x, y)."""
    middle, scale = total * (1 / _SQRT_2), 2.0 / total
    factor = fast_power(middle, tables, 0.0)
    a2, a0, b2, b0 = tables.quadratics
    numer = (factor * a2 * scale * scale, -factor * (4.0 * a2 + 1.0) * scale, factor * (4.0 * a2 + 2.0 + a0))
    denom = b2 * scale * scale, -(4.0 * b2 + 1.0) * scale, 4.0 * b2 + 2.0 + b0
    return MaxPowerFit(tables.is_valid & is_in_tables(middle), numer, denom)


@jit_inline
def fast_max_power(x: Vector, y: Vector, fit: MaxPowerFit, tables: PowerTables) -> Vector:
    """Return max(x, y)^p. Requires `fit.is_valid`."""
    (a2, a1, a0), (b2, b1, b0), smaller = fit.numerator, fit.denominator, fast_min(x, y)
    return fma(fma(a2, smaller, a1), smaller, a0) / fma(fma(b2, smaller, b1), smaller, b0)


@jit_inline
def max_power(x: Vector, y: Vector, fit: MaxPowerFit, tables: PowerTables) -> Vector:
    if reduce_all(fit.is_valid):
        return fast_max_power(x, y, fit, tables)
    return _power_by_log(fast_max(x, y), tables)
