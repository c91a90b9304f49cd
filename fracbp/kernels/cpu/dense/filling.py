"""Copies batches of rows into the layout of the passes, once for all networks that share the batches."""

from numba.cpython.unsafe.numbers import trailing_zeros

from fracbp.kernels.cpu.dense.activations import pad_to_lanes
from fracbp.kernels.cpu.dense.records import BY_ROW, BatchRecord, BatchStore, Block
from fracbp.kernels.cpu.host import CACHE_LINE
from fracbp.kernels.cpu.memory import (
    Pointer,
    as_floats,
    as_int32s,
    get_address,
    load,
    offset,
    prefetch,
    read_record,
    write_record,
)
from fracbp.kernels.cpu.vectors import jit, jit_inline, pack_mask

_MASK_WIDTH = 64  # inputs tested for zero at once
_PREFETCH_ROWS = 8


def fill_dense(store_address: int, rows: Pointer, bounds: Pointer, succeeded: Pointer) -> None:
    """Fill batch b with `rows[bounds[b]:bounds[b + 1]]`. Set `succeeded[0]` if the capacity sufficed."""
    store = read_record(BatchStore, store_address, 0)
    inputs, max_rows = as_floats(store.inputs), store.block_rows
    used = blocks = 0
    for batch in range(store.batch_count):
        first_block = blocks
        for part in range(_ceil_divide(bounds[batch + 1] - bounds[batch], max_rows)):
            first = bounds[batch] + part * max_rows
            count, block_rows = min(max_rows, bounds[batch + 1] - first), offset(rows, first)
            targets_size = _align_size(pad_to_lanes(count) * store.outputs)
            size = targets_size + _align_size(
                store.columns * (pad_to_lanes(count) if store.layout == BY_ROW else count)
            )
            if used + size > store.capacity:
                return
            targets = offset(as_floats(store.memory), used)
            target = offset(targets, targets_size)
            _gather_transposed(targets, as_floats(store.targets), store.outputs, block_rows, count)
            if store.layout == BY_ROW:
                _gather_transposed(target, inputs, store.columns, block_rows, count)
            else:
                _gather(target, inputs, store.columns, block_rows, count)
            write_record(
                store.blocks, blocks, Block(count, first, get_address(target), get_address(targets), 0, 0, 0)
            )
            used, blocks = used + size, blocks + 1
        write_record(
            store.batches, batch, BatchRecord(bounds[batch + 1] - bounds[batch], first_block, blocks, 0, 0)
        )
    succeeded[0] = 1


def fill_sparse(store_address: int, rows: Pointer, bounds: Pointer, succeeded: Pointer) -> None:
    """As `fill_dense`, but store each block's nonzero inputs in the line format of `sparse_product`."""
    store = read_record(BatchStore, store_address, 0)
    memory, columns, max_rows = as_int32s(store.memory), store.columns, store.block_rows
    counts, is_used = memory, offset(memory, columns)  # per input, for this block and this batch
    used, blocks = 2 * columns, 0
    for batch in range(store.batch_count):
        first_block = blocks
        for part in range(_ceil_divide(bounds[batch + 1] - bounds[batch], max_rows)):
            first = bounds[batch] + part * max_rows
            count, block_rows = min(max_rows, bounds[batch + 1] - first), offset(rows, first)
            used = _align_size(used)
            if used + pad_to_lanes(count) * store.outputs + (6 * count + 4) * columns > store.capacity:
                return  # the block's worst-case size exceeds the capacity
            targets = offset(as_floats(store.memory), used)
            _gather_transposed(targets, as_floats(store.targets), store.outputs, block_rows, count)
            used += pad_to_lanes(count) * store.outputs

            by_row = offset(memory, used)
            for column in range(columns):
                counts[column] = 0
            remaining = bounds[store.batch_count] - first - count
            length = _write_row_lines(by_row, counts, store, block_rows, count, remaining)
            by_input, input_length = offset(by_row, length), 0
            if store.for_gradients:
                input_length = _write_input_lines(by_input, by_row, length, counts, columns)
                for column in range(columns):
                    is_used[column] = counts[column] | (is_used[column] if blocks > first_block else 0)
            lines = get_address(by_row), get_address(targets), length, get_address(by_input), input_length
            write_record(store.blocks, blocks, Block(count, first, *lines))
            used, blocks = used + length + input_length, blocks + 1

        runs = offset(memory, used)
        bound_count = _find_runs(runs, is_used, columns if store.for_gradients else 0)
        size = bounds[batch + 1] - bounds[batch]
        write_record(
            store.batches, batch, BatchRecord(size, first_block, blocks, get_address(runs), bound_count // 2)
        )
        used += bound_count
    succeeded[0] = 1


@jit_inline
def _ceil_divide(size: int, part: int) -> int:
    """Divide, rounding up. A `range` with a variable step could raise, which a kernel may not."""
    return (size + part - 1) // part


@jit_inline
def _align_size(size: int) -> int:
    return _ceil_divide(size, CACHE_LINE) * CACHE_LINE


@jit_inline
def _gather(target: Pointer, source: Pointer, columns: int, rows: Pointer, count: int) -> None:
    for row in range(count):
        prefetch(source, rows[min(row + _PREFETCH_ROWS, count - 1)] * columns)
        start = rows[row] * columns
        for column in range(columns):
            target[row * columns + column] = source[start + column]


@jit
def _gather_transposed(target: Pointer, source: Pointer, columns: int, rows: Pointer, count: int) -> None:
    """Gather `rows` of `source` as [columns, padded rows], with zeros in the padding."""
    stride = pad_to_lanes(count)
    for row in range(stride):
        prefetch(source, rows[min(row + _PREFETCH_ROWS, count - 1)] * columns)
        start = rows[min(row, count - 1)] * columns
        for column in range(columns):
            target[column * stride + row] = source[start + column] if row < count else 0.0


@jit_inline
def _write_row_lines(
    lines: Pointer, counts: Pointer, store: BatchStore, rows: Pointer, count: int, remaining: int
) -> int:
    """Write the nonzeros panel by panel, so that a panel's weights stay cached for all rows.

    Return the length, and add each input's nonzeros to `counts`. `remaining` more rows follow these.
    """
    inputs, columns, values = as_floats(store.inputs), store.columns, as_floats(get_address(lines))
    end = 0
    next_row, next_start = count, 0
    for panel in range(_ceil_divide(columns, store.panel)):
        left, right = panel * store.panel, min((panel + 1) * store.panel, columns)
        for row in range(count):
            source, line = offset(inputs, rows[row] * columns), end
            end += 2
            for start in range(left, right, _MASK_WIDTH):
                # Prefetch the next block's rows, in memory order.
                if next_row < count + remaining:
                    for distance in range(0, _MASK_WIDTH, CACHE_LINE):
                        prefetch(inputs, rows[next_row] * columns + next_start + distance)
                    next_start += _MASK_WIDTH
                    if next_start >= columns:
                        next_row, next_start = next_row + 1, 0

                nonzero = _find_nonzeros(offset(source, start), right - start)
                while nonzero:
                    column = start + trailing_zeros(nonzero)  # type: ignore[call-arg]
                    lines[end], values[end + 1] = column, source[column]
                    counts[column] += 1
                    end += 2
                    nonzero &= nonzero - 1
            lines[line], lines[line + 1] = row, end
            if end == line + 2:
                end = line
    return end


@jit_inline
def _find_nonzeros(values: Pointer, count: int) -> int:
    if count >= _MASK_WIDTH:
        return pack_mask(~(load(values, 0, _MASK_WIDTH) == 0.0))
    bits = 0
    for index in range(count):
        bits |= (values[index] != 0) << index
    return bits


@jit_inline
def _write_input_lines(lines: Pointer, by_row: Pointer, length: int, counts: Pointer, columns: int) -> int:
    """Group the nonzeros by input with a counting sort, which overwrites `counts`. Return the length."""
    cursors, end = counts, 0
    for column in range(columns):
        if counts[column]:
            start, end = end, end + 2 + 2 * counts[column]
            lines[start], lines[start + 1], cursors[column] = column, end, start + 2
    for index in range(0, end, CACHE_LINE):
        prefetch(lines, index)
    entry = 0
    while entry < length:
        row, next_line = by_row[entry], by_row[entry + 1]
        entry += 2
        while entry < next_line:
            column, value = by_row[entry], by_row[entry + 1]
            index = cursors[column]
            cursors[column], lines[index], lines[index + 1] = index + 2, row, value
            entry += 2
    return end


@jit_inline
def _find_runs(run_bounds: Pointer, is_used: Pointer, columns: int) -> int:
    """Write the start and stop of each run of used inputs, and return the count of values written."""
    count = 0
    for column in range(columns + 1):
        is_in_run = count % 2 == 1
        if (column < columns and is_used[column] != 0) != is_in_run:
            run_bounds[count] = column
            count += 1
    return count
