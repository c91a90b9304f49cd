"""The records that Python passes to the dense kernels, and the selection of a network's memory layout.

Each record is a row of int64s. A field marked → holds an address.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from fracbp.kernels.cpu.host import LANES

ACTIVATIONS = ("sigmoid", "tanh", "relu")
HEADS = ("linear", "sigmoid", "softmax")
SIGMOID, TANH, RELU = range(3)
LINEAR_HEAD, SIGMOID_HEAD, SOFTMAX_HEAD = range(3)
FORWARD, LOSS, BACKWARD = 1, 2, 4  # flags for the `passes` argument of `propagate`

# Layouts, named after the dimension that is vectorised.
BY_ROW = 0  # rows, for narrow networks. A layer's values are [units, rows]
BY_UNIT = 1  # units. A layer's values are [rows, units]
SPARSE = 2  # as BY_UNIT, but the inputs are stored as lists of nonzeros

BLOCK_ROWS = (496, 128, 128)  # by layout: larger batches are split into blocks that fit in the cache
PASS_WIDTH = 4 * LANES  # floats per iteration of an elementwise pass, and its maximum overrun


class NetworkPlan(NamedTuple):
    """A network architecture, with the scratch memory and the compiled functions of its passes."""

    layout: int
    activation: int
    head: int
    size: int  # the total weight count
    depth: int  # the number of layers of weights
    layers: int  # → LayerRecord[depth]
    gradient: int  # → floats, laid out like the weights
    outputs: int  # → floats [outputs, padded rows], which the head turns into predictions
    errors: int  # → floats, like `outputs`: the loss's gradient with respect to them
    temporary: int  # → floats, for one layer's transposed weights, or a one for each of its units
    totals: int  # → the summed loss as a double, then the minimum and maximum weight as floats
    product: int  # → the compiled functions
    dot_products: int
    sparse_product: int
    propagate: int


class LayerRecord(NamedTuple):
    fan_in: int  # including the bias, which is last
    units: int
    start: int  # the offset of its weights [fan_in, units] in the network's
    values: int  # → floats: the activations, and then ones for the next layer's bias
    deltas: int  # → floats, like `values`: the loss's gradient with respect to the pre-activations
    stride: int  # between rows of `values`, when units are vectorised


class Block(NamedTuple):
    """Consecutive rows of a batch, in the layout of the passes."""

    rows: int
    first_row: int  # its index among the rows of all batches
    inputs: int  # → floats [inputs + 1, padded rows] or [rows, inputs + 1]; or sparse lines by row
    targets: int  # → floats [outputs, padded rows]
    by_row_length: int  # of the sparse lines, in words
    by_input: int  # → the same nonzeros, in lines by input
    by_input_length: int


class BatchRecord(NamedTuple):
    rows: int
    first_block: int
    stop_block: int
    runs: int  # → int32 (start, stop) pairs: the runs of sparse inputs that are nonzero in some row
    run_count: int


class BatchStore(NamedTuple):
    """The source data and the output memory of `fill_dense` and `fill_sparse`."""

    layout: int
    block_rows: int
    for_gradients: int
    panel: int  # the number of inputs that each sparse line by row spans
    inputs: int  # → floats [all rows, columns]
    columns: int  # the inputs, and a last column of ones
    targets: int  # → floats [all rows, outputs]
    outputs: int
    batch_count: int
    batches: int  # → BatchRecord[batch_count]
    blocks: int  # → Block[]
    memory: int  # → 32-bit words
    capacity: int


class ModelRecord(NamedTuple):
    plan: int  # → NetworkPlan
    weights: int  # → floats, followed by PASS_WIDTH zeros


class UpdateRecord(NamedTuple):
    """The update rule of one model, and its arguments."""

    rule: int  # → the compiled rule, or 0 for a frozen model
    buffers: int  # → the addresses of the weights, the gradient and each state
    coefficients: int  # → floats [steps, coefficients]
    coefficient_stride: int  # 0 if all steps share one row
    lr_table: int  # → floats [steps]
    reads_range: int
    skips_zero_inputs: int  # whether to skip the weights of inputs that are zero throughout a batch


def pad_to_lanes(count: int) -> int:
    """Round `count` up to a multiple of LANES."""
    return (count + LANES - 1) // LANES * LANES


# The sparse layout is faster up to these input densities: for any first layer, and for a wide one.
_MAX_DENSITY, _MAX_DENSITY_IF_WIDE, _WIDE_UNITS = 0.3, 0.6, 48
MIN_SPARSE_INPUTS = 64
_PANEL = 64  # a panel's input count is a multiple of this
_LINE_ENTRIES = 20  # target nonzeros per row of a panel, which amortise the line's load and store


class Layout(NamedTuple):
    """Networks with equal layouts can share their batches."""

    kind: int  # BY_ROW, BY_UNIT or SPARSE
    panel: int = 0


def select_layout(sizes: Sequence[int], batch_size: int, density: float = 1.0) -> Layout:
    """Select the fastest layout for layer `sizes`, given the inputs' fraction of nonzeros, `density`.

    The choice depends only on the network and its data, as the training result must.
    """
    max_density = _MAX_DENSITY_IF_WIDE if sizes[1] >= _WIDE_UNITS else _MAX_DENSITY
    if density <= max_density and sizes[0] >= MIN_SPARSE_INPUTS:
        panels = round(_LINE_ENTRIES / (_PANEL * max(density, 1 / sizes[0])))
        return Layout(SPARSE, _PANEL * max(1, panels))
    by_row = _estimate_by_row_cost(sizes, min(batch_size, BLOCK_ROWS[BY_ROW]))
    by_unit = _estimate_by_unit_cost(sizes, min(batch_size, BLOCK_ROWS[BY_UNIT]))
    return Layout(BY_ROW if by_row < by_unit else BY_UNIT)


# Costs per row, in vector operations.
_SUM_COST, _MOVE_COST, _SIGMOID_COST = 3, 2, 16  # a lane sum, a scalar move and a sigmoid


def _estimate_by_row_cost(sizes: Sequence[int], rows: int) -> float:
    registers, cost = pad_to_lanes(rows) / LANES, 0.0
    for layer_index, (inputs, units) in enumerate(pairwise(sizes)):
        products = 3 if layer_index else 2
        cost += (inputs + 1) * units * (products * registers + _SUM_COST) + units * registers * _SIGMOID_COST
    return cost / rows


def _estimate_by_unit_cost(sizes: Sequence[int], rows: int) -> float:
    cost = 2.0 * _MOVE_COST * sizes[-1] * rows
    for layer_index, (inputs, units) in enumerate(pairwise(sizes)):
        cost += rows * pad_to_lanes(units) / LANES * (2 * (inputs + 1) + _SIGMOID_COST)
        if layer_index:
            cost += rows * pad_to_lanes(inputs) / LANES * units + _MOVE_COST * inputs * units
    return cost / rows
