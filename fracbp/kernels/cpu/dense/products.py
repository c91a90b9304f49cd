"""The three matrix products of the dense kernels, and the LLVM code generation for their register tiles.

A tile is a small matrix of accumulators held in registers. Its shape must be constant, and Numba takes a
third of a second to compile each shape, so LLVM instructions are emitted directly for all shapes at once.
Python loops run during code generation, and so unroll; loops over `Emitter.emit_range` run in the kernel.
Each product is compiled separately and called by address, so that its tiles are compiled only once.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from fracbp.kernels.cpu.host import LANES, REGISTERS
from fracbp.kernels.cpu.memory import Pointer, offset
from fracbp.kernels.cpu.vectors import FLOAT, FLOATS, INT, broadcast_scalar, intrinsic, jit_inline

Register = Any
_INDEX = ir.IntType(64)


@dataclass(frozen=True)
class Index:
    """An integer in the kernel."""

    builder: Any
    value: Any

    def __add__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.add(self.value, _get_llvm_value(other)))

    def __mul__(self, other: Index | int) -> Index:
        return Index(self.builder, self.builder.mul(self.value, _get_llvm_value(other)))


def _get_llvm_value(index: Index | int) -> Any:
    return index.value if isinstance(index, Index) else _INDEX(index)


@dataclass(frozen=True)
class WordPointer:
    """A pointer to 32-bit words in the kernel."""

    builder: Any
    pointer: Any

    def __add__(self, index: Index | int) -> WordPointer:
        return WordPointer(self.builder, self.builder.gep(self.pointer, [_get_llvm_value(index)]))

    def load(self, kind: Any = FLOATS) -> Register:
        return self.builder.load(self.builder.bitcast(self.pointer, kind.as_pointer()), align=4)

    def store(self, register: Register) -> None:
        self.builder.store(register, self.builder.bitcast(self.pointer, register.type.as_pointer()), align=4)

    def add_scaled(self, sums: Register, factors: WordPointer, count: int) -> None:
        """Add the first `count` of the four lanes of `sums` · `factors` to the floats at this pointer."""
        builder, kind = self.builder, ir.VectorType(FLOAT, count)
        terms = builder.fmul(sums, factors.load(sums.type))
        terms = builder.shuffle_vector(terms, terms, ir.VectorType(INT, count)(list(range(count))))
        self.store(builder.fadd(self.load(kind), terms))

    def load_splat(self) -> Register:
        """Load one float, and broadcast it to all lanes."""
        return broadcast_scalar(self.builder, self.load(FLOAT))

    def load_index(self) -> Index:
        return Index(self.builder, self.builder.sext(self.load(INT), _INDEX))


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def emit_if_equal(self, index: Index, number: int) -> AbstractContextManager[Any]:
        return self.builder.if_then(self.builder.icmp_signed("==", index.value, _INDEX(number)))

    def emit_if_else(self, index: Index, number: int) -> AbstractContextManager[Any]:
        return self.builder.if_else(self.builder.icmp_signed("==", index.value, _INDEX(number)), likely=True)

    def emit_range(self, start: Index | int, stop: Index, step: int = 1) -> Iterator[Index]:
        return self.emit_loop(start, stop, lambda index: index + step)

    def emit_loop(
        self, start: Index | int, stop: Index, advance: Callable[[Index], Index]
    ) -> Iterator[Index]:
        """Emit a loop from `start` while the index is below `stop`. `advance` gives the next index."""
        builder = self.builder
        counter = cgutils.alloca_once_value(builder, _get_llvm_value(start))
        test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
        builder.branch(test)
        builder.position_at_end(test)
        index = Index(builder, builder.load(counter))
        builder.cbranch(builder.icmp_signed("<", index.value, stop.value), body, end)
        builder.position_at_end(body)
        builder.store(advance(index).value, counter)
        yield index
        builder.branch(test).set_metadata("llvm.loop", self._create_no_unroll_metadata())
        builder.position_at_end(end)

    def _create_no_unroll_metadata(self) -> Any:
        """Disable unrolling, which gains nothing for a tile's loop and multiplies the compile time."""
        module = self.builder.module
        hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, hint)  # LLVM identifies loop metadata by a self-reference
        return loop


class Tile:
    """Zero-initialised accumulators. In memory a row's registers are adjacent, and rows `stride` apart."""

    def __init__(self, emitter: Emitter, height: int, width: int) -> None:
        self.builder, self.height, self.width = emitter.builder, height, width
        cells = itertools.product(range(height), range(width))
        self.sums = {cell: cgutils.alloca_once_value(self.builder, FLOATS(None)) for cell in cells}

    def load(self, origin: WordPointer, stride: Index) -> None:
        for (row, column), total in self.sums.items():
            self.builder.store((origin + stride * row + column * LANES).load(), total)

    def fill_rows(self, by_row: Sequence[Register]) -> None:
        for (row, _), total in self.sums.items():
            self.builder.store(by_row[row], total)

    def store(self, origin: WordPointer, stride: Index) -> None:
        """Store the rows in order, so that a later row overwrites the overrun of the one before."""
        for (row, column), total in self.sums.items():
            (origin + stride * row + column * LANES).store(self.builder.load(total))

    def add_products(self, by_row: Sequence[Register], by_column: Sequence[Register]) -> None:
        builder = self.builder
        # The shorter side's factors stay in registers, while the longer side's share one register.
        for row, column in sorted(self.sums, key=lambda cell: cell[self.width > self.height]):
            total = self.sums[row, column]
            term = builder.fmul(by_row[row], by_column[column], flags=["contract"])
            builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)

    def reduce_rows(self) -> list[Register]:
        """Return for each row a short vector of its registers' lane sums. The width must be at most 4."""
        totals = []
        for row in range(self.height):
            a, b, c, d = (self.builder.load(self.sums[row, column % self.width]) for column in range(4))
            reduced = self._add_halves(self._add_halves(a, b, 1), self._add_halves(c, d, 1), 2)
            quarters = [self._shuffle(reduced, reduced, range(k, k + 4)) for k in range(0, LANES, 4)]
            totals.append(functools.reduce(self.builder.fadd, quarters))
        return totals

    def _add_halves(self, x: Register, y: Register, run: int) -> Register:
        """Add the upper two of each four lanes to the lower two, interleaving x and y in runs of `run`."""
        order = (0, LANES, 1, LANES + 1) if run == 1 else (0, 1, LANES, LANES + 1)
        lower = [first + lane for first in range(0, LANES, 4) for lane in order]
        return self.builder.fadd(
            self._shuffle(x, y, lower), self._shuffle(x, y, [lane + 2 for lane in lower])
        )

    def _shuffle(self, x: Register, y: Register, lanes: Sequence[int]) -> Register:
        return self.builder.shuffle_vector(x, y, ir.VectorType(INT, len(lanes))(list(lanes)))


def specialize_tile_shapes(max_height: int, max_width: int) -> Callable[[Callable[..., None]], Any]:
    """Turn `emit(emitter, height, width, *arguments)` into a Numba intrinsic `run(height, width, arguments)`.

    `arguments` is a tuple of pointers and int64s. Nothing runs if `height` or `width` is 0.
    """

    def decorate(emit: Callable[..., None]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            height, width = Index(builder, values[0]), Index(builder, values[1])
            operands = cgutils.unpack_tuple(builder, values[2])
            arguments = [(Index if item.type == _INDEX else WordPointer)(builder, item) for item in operands]
            end = builder.append_basic_block("end")
            switch = builder.switch((height * (max_width + 1) + width).value, end)
            for shape in itertools.product(range(1, max_height + 1), range(1, max_width + 1)):
                case = builder.append_basic_block("shape")
                switch.add_case(_INDEX(shape[0] * (max_width + 1) + shape[1]), case)
                builder.position_at_end(case)
                emit(Emitter(builder), *shape, *arguments)
                builder.branch(end)
            builder.position_at_end(end)

        @intrinsic
        def run(_: Any, height: Any, width: Any, arguments: Any) -> Any:
            return types.void(types.int64, types.int64, arguments), generate

        return run

    return decorate


# The sides of the largest tile that leaves registers for its factors. Smaller tiles cover a matrix's edges.
LONG_SIDE, SHORT_SIDE = 4, 3 if REGISTERS == 16 else 4
FROM_ZERO, FROM_SUMS, FROM_BIASES = range(3)  # c[i, j] starts at 0, c[i, j] or a[i, depth]
MAX_STRIP_WIDTH = 14  # in registers; a sparse product's tile is one row


@jit_inline
def _partition_side(length: int, max_size: int, is_second: int) -> tuple[int, int, int]:
    """Return the tile size, start and stop of the larger or (`is_second`) smaller tiles along one side.

    The two sizes differ by one, since a very small tile takes nearly as long as a large one.
    """
    tiles = (length + max_size - 1) // max_size
    smaller = length // tiles
    middle = length % tiles * (smaller + 1)
    if is_second:
        return smaller, middle, length
    return smaller + 1 if middle else 0, 0, middle


def multiply_matrices(
    c: Pointer, c_stride: int, a: Pointer, a_stride: int, a_step: int, b: Pointer, b_stride: int, rows: int,
    columns: int, depth: int, start: int,
) -> None:  # fmt: skip
    """Set c[i, j] = its `start` value + Σ a[i, k] · b[k, j], with a[i, k] at i · a_stride + k · a_step.

    Columns are vectorised, so rows of b and c are read, and rows of c written, up to a multiple of LANES.
    """
    for part in range(4):
        height, top, bottom = _partition_side(rows, LONG_SIDE, part & 1)
        width, left, right = _partition_side((columns + LANES - 1) // LANES, SHORT_SIDE, part & 2)
        region = top, bottom, left * LANES, right * LANES
        _multiply_tiles(height, width, (c, c_stride, a, a_stride, a_step, b, b_stride, depth, start, *region))


@specialize_tile_shapes(LONG_SIDE, SHORT_SIDE)
def _multiply_tiles(emitter: Emitter, height: int, width: int, *arguments: Any) -> None:
    c, c_stride, a, a_stride, a_step, b, b_stride, depth, start, top, bottom, left, right = arguments
    for j in emitter.emit_range(left, right, width * LANES):
        for i in emitter.emit_range(top, bottom, height):
            tile, origin = Tile(emitter, height, width), c + i * c_stride + j
            with emitter.emit_if_else(start, FROM_BIASES) as (from_biases, otherwise):
                with from_biases:
                    biases = a + i * a_stride + depth * a_step
                    tile.fill_rows([(biases + a_stride * row).load_splat() for row in range(height)])
                with otherwise, emitter.emit_if_equal(start, FROM_SUMS):
                    tile.load(origin, c_stride)
            for k in emitter.emit_range(0, depth):
                a_pointer, b_pointer = a + i * a_stride + k * a_step, b + k * b_stride + j
                by_column = [(b_pointer + column * LANES).load() for column in range(width)]
                tile.add_products(
                    [(a_pointer + a_stride * row).load_splat() for row in range(height)], by_column
                )
            tile.store(origin, c_stride)


def add_dot_products(
    c: Pointer, a: Pointer, b: Pointer, rows: int, columns: int, depth: int, factors: Pointer
) -> None:
    """Compute c[i, j] += factors[j] · Σ a[i, k] · b[j, k] on contiguous matrices.

    k is vectorised, so `depth` must be a multiple of LANES.
    """
    for part in range(4):
        height, top, bottom = _partition_side(rows, SHORT_SIDE, part & 1)
        width, left, right = _partition_side(columns, LONG_SIDE, part & 2)
        _add_dot_tiles(height, width, (c, a, b, columns, depth, factors, top, bottom, left, right))


@specialize_tile_shapes(SHORT_SIDE, LONG_SIDE)
def _add_dot_tiles(emitter: Emitter, height: int, width: int, *arguments: Any) -> None:
    c, a, b, columns, depth, factors, top, bottom, left, right = arguments
    for j in emitter.emit_range(left, right, width):
        for i in emitter.emit_range(top, bottom, height):
            tile = Tile(emitter, height, width)
            for k in emitter.emit_range(0, depth, LANES):
                by_row = [(a + (i + row) * depth + k).load() for row in range(height)]
                tile.add_products(by_row, [(b + (j + column) * depth + k).load() for column in range(width)])
            for row, totals in enumerate(tile.reduce_rows()):
                (c + (i + row) * columns + j).add_scaled(totals, factors + j, width)


def add_sparse_product(
    c: Pointer, c_stride: int, a: Pointer, a_length: int, b: Pointer, b_stride: int, columns: int
) -> None:
    """Compute c[i, j] += Σ a[i, k] · b[k, j], with columns vectorised as in `multiply_matrices`.

    `a` is a sequence of lines of 32-bit words. A line holds i, the offset of the next line, and then pairs of
    k and a[i, k].
    """
    registers = (columns + LANES - 1) // LANES
    strips = (registers + MAX_STRIP_WIDTH - 1) // MAX_STRIP_WIDTH
    for strip in range(strips):  # of nearly equal widths, since a narrow one is as slow as a wide one
        left, right = registers * strip // strips, registers * (strip + 1) // strips
        c_strip, b_strip = offset(c, left * LANES), offset(b, left * LANES)
        _add_sparse_tiles(1, right - left, (c_strip, c_stride, a, a_length, b_strip, b_stride))


@specialize_tile_shapes(1, MAX_STRIP_WIDTH)
def _add_sparse_tiles(emitter: Emitter, height: int, width: int, *arguments: Any) -> None:
    c, c_stride, a, a_length, b, b_stride = arguments

    def get_next_line(line: Index) -> Index:
        return (a + line + 1).load_index()

    for line in emitter.emit_loop(0, a_length, get_next_line):
        tile, origin = Tile(emitter, height, width), c + (a + line).load_index() * c_stride
        tile.load(origin, c_stride)
        for entry in emitter.emit_range(line + 2, get_next_line(line), 2):
            b_pointer: WordPointer = b + (a + entry).load_index() * b_stride
            by_column = [(b_pointer + column * LANES).load() for column in range(width)]
            tile.add_products([(a + entry + 1).load_splat()], by_column)
        tile.store(origin, c_stride)
