"""Unchecked memory access for Numba (vectors, records, calls by address), and the loops over spans."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fracbp.kernels.cpu.host import IS_X86, LANES
from fracbp.kernels.cpu.rules import Span, SpanTask
from fracbp.kernels.cpu.vectors import (
    FLOATS,
    INT,
    Lanes,
    broadcast_scalar,
    emit_call,
    emit_prefix_masks,
    fast_max,
    fast_min,
    intrinsic,
    jit,
    jit_inline,
    pack_registers,
    reduce_max,
    reduce_min,
    splat,
    unpack_registers,
)

Pointer = Any
_FLUSH_DENORMALS = 0x8040  # MXCSR's flush-to-zero and denormals-are-zero bits


def _locate_slot(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), FLOATS.as_pointer())


def _locate_slots(builder: Any, pointer: Any, index: Any, registers: int) -> list[Any]:
    first = builder.gep(pointer, [index])
    return [_locate_slot(builder, first, index.type(register * LANES)) for register in range(registers)]


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, index: Any, width: Any) -> Any:
    registers = width.literal_value // LANES

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slots = _locate_slots(builder, values[0], values[1], registers)
        return pack_registers(builder, [builder.load(slot, align=4) for slot in slots])

    return Lanes(registers)(pointer, types.int64, width), generate


@intrinsic
def store(_: Any, pointer: Any, index: Any, x: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        slots = _locate_slots(builder, values[0], values[1], x.registers)
        for register, slot in zip(unpack_registers(builder, values[2]), slots, strict=True):
            builder.store(register, slot, align=4)

    return types.void(pointer, types.int64, x), generate


def _emit_if_full(builder: Any, count: Any, registers: int) -> Any:
    """Emit two branches: for a `count` of floats that fills the registers, and for a smaller one."""
    return builder.if_else(builder.icmp_signed(">=", count, count.type(registers * LANES)), likely=True)


@intrinsic(prefer_literal=True)
def load_up_to(_: Any, pointer: Any, index: Any, stop: Any, width: Any) -> Any:
    """Load without reading at or after `stop`. The lanes from there on get the first lane's value."""
    registers, masked_load = width.literal_value // LANES, f"llvm.masked.load.v{LANES}f32.p0"

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        slots, count = (
            _locate_slots(builder, values[0], values[1], registers),
            builder.sub(values[2], values[1]),
        )
        result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
        with _emit_if_full(builder, count, registers) as (full, partial):
            with full:
                parts = [builder.load(slot, align=4) for slot in slots]
                builder.store(pack_registers(builder, parts), result)
            with partial:
                first = broadcast_scalar(builder, builder.load(builder.gep(values[0], [values[1]])))
                parts = [
                    emit_call(builder, masked_load, FLOATS, [slot, INT(4), mask, first])
                    for slot, mask in zip(slots, emit_prefix_masks(builder, count, registers), strict=True)
                ]
                builder.store(pack_registers(builder, parts), result)
        return builder.load(result)

    return Lanes(registers)(pointer, types.int64, types.int64, width), generate


@intrinsic
def store_up_to(_: Any, pointer: Any, index: Any, stop: Any, x: Any) -> Any:
    masked_store = f"llvm.masked.store.v{LANES}f32.p0"

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        slots, count = (
            _locate_slots(builder, values[0], values[1], x.registers),
            builder.sub(values[2], values[1]),
        )
        pairs = list(zip(unpack_registers(builder, values[3]), slots, strict=True))
        with _emit_if_full(builder, count, x.registers) as (full, partial):
            with full:
                for register, slot in pairs:
                    builder.store(register, slot, align=4)
            with partial:
                for pair, mask in zip(pairs, emit_prefix_masks(builder, count, x.registers), strict=True):
                    emit_call(builder, masked_store, ir.VoidType(), [*pair, INT(4), mask])

    return types.void(pointer, types.int64, types.int64, x), generate


@intrinsic(prefer_literal=True)
def allocate_stack(_: Any, count: Any) -> Any:
    """Allocate `count` floats on the stack."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(FLOATS, count.literal_value // LANES))
        return builder.bitcast(memory, context.get_value_type(signature.return_type))

    return types.CPointer(types.float32)(count), generate


def _define_pointer_cast(element: Any) -> Any:
    @intrinsic
    def cast_address(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), generate

    return cast_address


as_floats, as_doubles = _define_pointer_cast(types.float32), _define_pointer_cast(types.float64)
as_int32s, as_int64s = _define_pointer_cast(types.int32), _define_pointer_cast(types.int64)


@intrinsic
def get_address(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], ir.IntType(64))


@intrinsic
def offset(_: Any, pointer: Any, index: Any) -> Any:
    """Return a pointer to `pointer[index]`."""
    return pointer(pointer, types.int64), lambda context, builder, _, args: builder.gep(args[0], args[1:])


@intrinsic
def read_record(_: Any, record: Any, address: Any, index: Any) -> Any:
    """Read item `index` of the array at `address`. `record` is its class, a named tuple of int64s."""
    dtype = types.NamedUniTuple(types.int64, len(record.instance_class._fields), record.instance_class)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.inttoptr(values[1], context.get_value_type(dtype).as_pointer())
        return builder.load(builder.gep(first, [values[2]]))

    return dtype(record, types.int64, types.int64), generate


@intrinsic
def write_record(_: Any, address: Any, index: Any, item: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first = builder.inttoptr(values[0], values[2].type.as_pointer())
        builder.store(values[2], builder.gep(first, [values[1]]))

    return types.void(types.int64, types.int64, item), generate


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        slot = builder.gep(values[0], [values[1]])
        emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), [slot, INT(0), INT(3), INT(1)])

    return types.void(pointer, types.int64), generate


@intrinsic
def fetch_and_increment(_: Any, counter: Any) -> Any:
    """Atomically add 1 to an int64, and return its previous value."""
    return types.int64(counter), lambda context, builder, _, values: builder.atomic_rmw(
        "add", values[0], ir.IntType(64)(1), "monotonic"
    )


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Call a `NativeFunction` with a tuple of arguments, which must have exactly its types."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        operands = cgutils.unpack_tuple(builder, values[1])
        dtype = ir.FunctionType(ir.VoidType(), [argument.type for argument in operands])
        builder.call(builder.inttoptr(values[0], dtype.as_pointer()), operands)

    return types.void(types.int64, arguments), generate


@intrinsic
def call_int_function(_: Any, address: Any) -> Any:
    """Call the C function at `address`, which takes no arguments and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(INT, []).as_pointer()), [])

    return types.int32(types.int64), generate


def _emit_set_mxcsr(builder: Any, mode: Any) -> None:
    emit_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [cgutils.alloca_once_value(builder, mode)])


@intrinsic
def flush_denormals(_: Any) -> Any:
    """Make this thread treat denormals as zero, and return the previous mode for `restore_denormals`.

    The momentum of a weight without gradient decays to a denormal, on which x86 is up to 100 times slower.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        saved = cgutils.alloca_once_value(builder, INT(0))
        if IS_X86:
            emit_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [saved])
            _emit_set_mxcsr(builder, builder.or_(builder.load(saved), INT(_FLUSH_DENORMALS)))
        return builder.load(saved)

    return types.int32(), generate


@intrinsic
def restore_denormals(_: Any, mode: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if IS_X86:
            _emit_set_mxcsr(builder, values[0])

    return types.void(types.int32), generate


_WIDTH = 4 * LANES


@jit
def extend_range(bounds: Pointer, values: Pointer, length: int) -> None:
    """Extend the range [bounds[0], bounds[1]] to cover the finite items of `values[:length]`."""
    low, high = splat(math.inf, _WIDTH), splat(-math.inf, _WIDTH)
    for index in range(0, length, _WIDTH):
        x = load_up_to(values, index, length, _WIDTH)
        x = x * 0.0 + x  # turns infinity into NaN, which the next line ignores
        low, high = fast_min(x, low), fast_max(x, high)
    bounds[0], bounds[1] = min(bounds[0], reduce_min(low)), max(bounds[1], reduce_max(high))


def process_spans(address: int) -> None:
    """Run one thread of a `SpanTask`: its own shard first, which may still be cached, then the others."""
    task = read_record(SpanTask, address, 0)
    bounds = as_int64s(task.bounds)
    thread_index = call_int_function(task.get_thread_index) if task.get_thread_index else 0
    for shard_offset in range(task.shard_count):
        shard = (thread_index + shard_offset) % task.shard_count
        first, stop = bounds[shard], bounds[shard + 1]
        while True:
            claimed = fetch_and_increment(offset(as_int64s(task.claimed_counts), shard))
            if claimed >= stop - first:
                break
            # A range search runs backwards, so that the step finds its first spans still cached.
            _process_span(task, first + claimed if task.rule else stop - 1 - claimed)


@jit_inline
def _process_span(task: SpanTask, span_index: int) -> None:
    span, floats = read_record(Span, task.spans, span_index), as_floats(task.floats)
    row: Pointer = offset(as_int64s(task.rows), span.row * task.stride)
    if task.rule:
        coefficients, lr, low, high = as_floats(row[task.stride - 1]), floats[0], floats[1], floats[2]
        call(task.rule, (row, span.start, span.stop, coefficients, lr, low, high, as_floats(0)))
    else:
        weights = offset(as_floats(row[0]), span.start)
        extend_range(offset(floats, 2 * span_index), weights, span.stop - span.start)
