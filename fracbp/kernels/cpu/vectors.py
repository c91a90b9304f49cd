"""SIMD vectors of float32 for Numba, which does not vectorise `exp`, `log` or register tiles by itself.

A vector occupies a constant number of registers. Python's operators apply lane by lane, scalar operands are
broadcast, and comparisons return masks. A Numba intrinsic returns its signature and a function that emits its
LLVM instructions.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from fracbp.kernels.cpu.host import LANES

# Division by zero returns infinity and nothing is allocated, so a kernel never calls into Python.
OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_NATIVE_ONLY_OPTIONS: dict[str, Any] = OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
jit: Any = njit(**_NATIVE_ONLY_OPTIONS)
jit_inline: Any = njit(forceinline=True, **_NATIVE_ONLY_OPTIONS)
intrinsic: Any = extending.intrinsic  # Numba's own annotations count an argument that no caller passes

FLOAT, INT, BIT = ir.FloatType(), ir.IntType(32), ir.IntType(1)
FLOATS, INTS, BITS = (ir.VectorType(element, LANES) for element in (FLOAT, INT, BIT))  # one register


class Lanes(types.Type):
    def __init__(self, registers: int) -> None:
        self.registers = registers
        super().__init__(f"lanes{registers}")


class Mask(types.Type):
    def __init__(self, registers: int) -> None:
        self.registers = registers
        super().__init__(f"mask{registers}")


@register_model(Lanes)
@register_model(Mask)
class _VectorDataModel(models.PrimitiveModel):
    def __init__(self, manager: Any, dtype: Lanes | Mask) -> None:
        element = BITS if isinstance(dtype, Mask) else FLOATS
        super().__init__(manager, dtype, ir.ArrayType(element, dtype.registers))


def unpack_registers(builder: Any, vector: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, vector)


def pack_registers(builder: Any, registers: Sequence[Any]) -> Any:
    return cgutils.pack_array(builder, registers)


def broadcast_scalar(builder: Any, scalar: Any) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT(0))
    return builder.shuffle_vector(first, first, INTS(None))


def emit_prefix_masks(builder: Any, count: Any, registers: int) -> list[Any]:
    """Emit one mask per register, with the first `count` lanes set across all of them."""
    limit = broadcast_scalar(builder, builder.trunc(count, INT))
    lane_indices = [INTS(list(range(start, start + LANES))) for start in range(0, registers * LANES, LANES)]
    return [builder.icmp_signed("<", index, limit) for index in lane_indices]


def emit_call(builder: Any, name: str, result: Any, arguments: list[Any], **options: Any) -> Any:
    dtype = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, dtype, name), arguments, **options)


def emit_reduction(builder: Any, name: str, register: Any) -> Any:
    """Reduce one register's lanes by `name`: `fadd`, or `fmin` or `fmax` if it holds no NaN."""
    arguments, flag = ([FLOAT(-0.0), register], "reassoc") if name == "fadd" else ([register], "nnan")
    return emit_call(builder, f"llvm.vector.reduce.{name}.v{LANES}f32", FLOAT, arguments, fastmath=[flag])


def _cast_to_registers(context: Any, builder: Any, value: Any, dtype: Any, count: int) -> list[Any]:
    if isinstance(dtype, Lanes | Mask):
        return unpack_registers(builder, value)
    return [broadcast_scalar(builder, context.cast(builder, value, dtype, types.float32))] * count


def _register_lanewise(
    target: Callable[..., Any], arguments: int, result: type, emit: Callable[..., Any]
) -> Any:
    """Overload `target` for vectors. `emit` takes LLVM's builder and one register of each argument."""

    def infer_result_type(*operand_types: Any) -> Any:
        sizes = {dtype.registers for dtype in operand_types if isinstance(dtype, Lanes | Mask)}
        return result(*sizes) if len(sizes) == 1 else None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        count = signature.return_type.registers
        pairs = zip(values, signature.args, strict=True)
        operands = [_cast_to_registers(context, builder, value, dtype, count) for value, dtype in pairs]
        return pack_registers(builder, [emit(builder, *inputs) for inputs in zip(*operands, strict=True)])

    typers: dict[int, Any] = {  # Numba reads the number of arguments from the typer's signature
        1: lambda x: infer_result_type(x),
        2: lambda x, y: infer_result_type(x, y),
        3: lambda x, y, z: infer_result_type(x, y, z),
    }
    type_callable(target)(lambda context: typers[arguments])
    for vector in (Lanes, Mask):
        for index in range(arguments):  # of the first vector among the arguments
            operand_types = [types.Number] * index + [vector] + [types.Any] * (arguments - index - 1)
            lower_builtin(target, *operand_types)(generate)
    return target


def define_op(arguments: int, result: type, emit: Callable[..., Any]) -> Any:
    return _register_lanewise(lambda *_: None, arguments, result, emit)


def _make_arithmetic(instruction: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, instruction)(x, y, flags=["contract"])  # a · b + c is fused


def _make_comparison(predicate: str) -> Callable[..., Any]:
    return lambda builder, x, y: builder.fcmp_ordered(predicate, x, y)


def _make_selection(predicate: str) -> Callable[..., Any]:
    return lambda builder, x, y: builder.select(builder.fcmp_ordered(predicate, x, y), x, y)


def _wrap_llvm_intrinsic(name: str) -> Any:
    return define_op(1, Lanes, lambda builder, x: emit_call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, [x]))


def splat_int(number: int) -> Any:
    return INTS([number] * LANES)


def _emit_erf(builder: Any, x: Any) -> Any:
    for lane in map(INT, range(LANES)):
        result = emit_call(builder, "erff", FLOAT, [builder.extract_element(x, lane)])
        x = builder.insert_element(x, result, lane)
    return x


def _emit_exponent(builder: Any, x: Any) -> Any:
    sqrt_half_bits = 0x3F3504F3
    return builder.ashr(builder.sub(builder.bitcast(x, INTS), splat_int(sqrt_half_bits)), splat_int(23))


def _emit_mantissa(builder: Any, x: Any) -> Any:
    shift = builder.shl(_emit_exponent(builder, x), splat_int(23))
    return builder.bitcast(builder.sub(builder.bitcast(x, INTS), shift), FLOATS)


def _emit_power_of_two(builder: Any, n: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(n, INTS), splat_int(23)), FLOATS)


def _emit_add_to_exponent(builder: Any, x: Any, n: Any) -> Any:
    shift = builder.bitcast(_emit_power_of_two(builder, n), INTS)
    return builder.bitcast(builder.add(builder.bitcast(x, INTS), shift), FLOATS)


def _emit_is_positive_normal(builder: Any, x: Any) -> Any:
    # The sum is below 2²⁴, or overflows, for zero, denormals, negative numbers, infinity and NaN.
    biased = builder.add(builder.bitcast(x, INTS), splat_int(1 << 23))
    return builder.icmp_signed(">=", biased, splat_int(1 << 24))


def _emit_is_within(builder: Any, x: Any, limit: Any) -> Any:
    """Emit |x| ≤ limit as an integer comparison, which takes fewer instructions over several registers."""
    size = builder.and_(builder.bitcast(x, INTS), splat_int(2**31 - 1))
    return builder.icmp_signed("<=", size, builder.bitcast(limit, INTS))


_register_lanewise(operator.add, 2, Lanes, _make_arithmetic("fadd"))
_register_lanewise(operator.iadd, 2, Lanes, _make_arithmetic("fadd"))
_register_lanewise(operator.sub, 2, Lanes, _make_arithmetic("fsub"))
_register_lanewise(operator.mul, 2, Lanes, _make_arithmetic("fmul"))
_register_lanewise(operator.truediv, 2, Lanes, _make_arithmetic("fdiv"))
_register_lanewise(operator.neg, 1, Lanes, lambda builder, x: builder.fneg(x))
_register_lanewise(operator.lt, 2, Mask, _make_comparison("<"))
_register_lanewise(operator.le, 2, Mask, _make_comparison("<="))
_register_lanewise(operator.gt, 2, Mask, _make_comparison(">"))
_register_lanewise(operator.eq, 2, Mask, _make_comparison("=="))
_register_lanewise(operator.and_, 2, Mask, lambda builder, x, y: builder.and_(x, y))
_register_lanewise(operator.or_, 2, Mask, lambda builder, x, y: builder.or_(x, y))
_register_lanewise(operator.invert, 1, Mask, lambda builder, x: builder.xor(x, BITS([1] * LANES)))

where = define_op(3, Lanes, lambda builder, mask, x, y: builder.select(mask, x, y))
# One instruction each. If either argument is NaN, they return the second.
fast_min, fast_max = define_op(2, Lanes, _make_selection("<")), define_op(2, Lanes, _make_selection(">"))
absolute, floor, sqrt, sin, cos = map(_wrap_llvm_intrinsic, ("fabs", "floor", "sqrt", "sin", "cos"))
erf = define_op(1, Lanes, _emit_erf)
# x · y + z, fused even if the product has another use
fma = define_op(
    3, Lanes, lambda builder, *xyz: emit_call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, [*xyz])
)
signbit = define_op(
    1, Mask, lambda builder, x: builder.icmp_signed("<", builder.bitcast(x, INTS), splat_int(0))
)
is_within = define_op(2, Mask, _emit_is_within)
is_positive_normal = define_op(1, Mask, _emit_is_positive_normal)
# For a positive normal number, x = mantissa · 2^exponent with √½ ≤ mantissa < √2.
mantissa = define_op(1, Lanes, _emit_mantissa)
exponent = define_op(1, Lanes, lambda builder, x: builder.sitofp(_emit_exponent(builder, x), FLOATS))
power_of_two = define_op(1, Lanes, _emit_power_of_two)  # 2ⁿ, from low bits that hold n + 127
add_to_exponent = define_op(2, Lanes, _emit_add_to_exponent)  # x · 2ⁿ, with n in the low bits


def _define_reduction(name: str, combine: Callable[..., Any]) -> Any:
    @intrinsic
    def reduce(_: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            registers = unpack_registers(builder, values[0])
            combined = functools.reduce(functools.partial(combine, builder), registers)
            return emit_reduction(builder, name, combined)

        return types.float32(x), generate

    return reduce


reduce_sum = _define_reduction("fadd", _make_arithmetic("fadd"))
reduce_min = _define_reduction("fmin", _make_selection("<"))  # the input must hold no NaN
reduce_max = _define_reduction("fmax", _make_selection(">"))


@intrinsic
def sum_registers(_: Any, x: Any) -> Any:
    """Sum a vector's registers into one register."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return pack_registers(builder, [functools.reduce(builder.fadd, unpack_registers(builder, values[0]))])

    return Lanes(1)(x), generate


@intrinsic
def reduce_all(_: Any, mask: Any) -> Any:
    """Return whether every lane is set. Branches on the result are optimised for True."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        merged = functools.reduce(builder.and_, unpack_registers(builder, values[0]))
        result = emit_call(builder, f"llvm.vector.reduce.and.v{LANES}i1", BIT, [merged])
        return emit_call(builder, "llvm.expect.i1", BIT, [result, BIT(1)])

    return types.boolean(mask), generate


@intrinsic
def pack_mask(_: Any, mask: Any) -> Any:
    """Pack a mask of up to 64 lanes into an integer, with the first lane in the lowest bit."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        word = ir.IntType(64)
        bits = word(0)
        for index, register in enumerate(unpack_registers(builder, values[0])):
            register_bits = builder.zext(builder.bitcast(register, ir.IntType(LANES)), word)
            bits = builder.or_(bits, builder.shl(register_bits, word(index * LANES)))
        return bits

    return types.int64(mask), generate


@intrinsic(prefer_literal=True)
def splat(_: Any, x: Any, width: Any) -> Any:
    """Broadcast `x` to `width` lanes. A vector is returned unchanged."""
    count = width.literal_value // LANES

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return pack_registers(builder, _cast_to_registers(context, builder, values[0], x, count))

    return Lanes(count)(x, width), generate


@intrinsic(prefer_literal=True)
def prefix_mask(_: Any, count: Any, width: Any) -> Any:
    """Return a mask of `width` lanes with the first `count` set."""
    registers = width.literal_value // LANES

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return pack_registers(builder, emit_prefix_masks(builder, values[0], registers))

    return Mask(registers)(types.int64, width), generate
