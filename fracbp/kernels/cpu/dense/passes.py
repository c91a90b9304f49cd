"""The forward and the backward pass of one network over one block of rows."""

from fracbp.kernels.cpu.dense.activations import (
    activate,
    apply_head,
    fill_floats,
    pad_to_lanes,
    scale_deltas,
    transpose,
)
from fracbp.kernels.cpu.dense.products import FROM_BIASES, FROM_SUMS, FROM_ZERO
from fracbp.kernels.cpu.dense.records import (
    BACKWARD,
    BY_ROW,
    FORWARD,
    LOSS,
    SPARSE,
    Block,
    LayerRecord,
    NetworkPlan,
)
from fracbp.kernels.cpu.memory import Pointer, as_floats, call, offset, read_record
from fracbp.kernels.cpu.vectors import jit_inline


def propagate(
    plan_address: int, weights: Pointer, blocks: int, index: int, scale: float, passes: int
) -> None:
    """Run `passes` over one block. FORWARD sets the predictions, and the errors times `scale`.

    LOSS adds to the summed loss. BACKWARD adds to the gradient, and may run alone on `plan.errors`.
    """
    plan, block = read_record(NetworkPlan, plan_address, 0), read_record(Block, blocks, index)
    last = read_record(LayerRecord, plan.layers, plan.depth - 1)
    outputs, errors, rows = as_floats(plan.outputs), as_floats(plan.errors), block.rows
    if passes & FORWARD:
        for layer_index in range(plan.depth):
            _forward_layer(plan, layer_index, weights, block)
        if plan.layout != BY_ROW:  # the head vectorises rows, since there are few outputs
            transpose(outputs, pad_to_lanes(rows), as_floats(last.values), last.stride, rows, last.units)
        apply_head(plan, block, last.units, scale, passes & LOSS)
    if passes & BACKWARD:
        if plan.layout != BY_ROW:
            transpose(as_floats(last.deltas), last.stride, errors, pad_to_lanes(rows), last.units, rows)
        for layer_index in range(plan.depth - 1, -1, -1):
            _add_gradient(plan, layer_index, block)
            if layer_index > 0:
                _backward_layer(plan, layer_index, weights, rows)


@jit_inline
def _get_layer_inputs(plan: NetworkPlan, layer_index: int, block: Block) -> tuple[Pointer, int]:
    """Return a layer's inputs, and their row stride when units are vectorised."""
    if layer_index == 0:
        return as_floats(block.inputs), read_record(LayerRecord, plan.layers, 0).fan_in
    previous = read_record(LayerRecord, plan.layers, layer_index - 1)
    return as_floats(previous.values), previous.stride


@jit_inline
def _forward_layer(plan: NetworkPlan, layer_index: int, all_weights: Pointer, block: Block) -> None:
    fan_in, units, start, values_address, _, stride = read_record(LayerRecord, plan.layers, layer_index)
    weights, values, rows = offset(all_weights, start), as_floats(values_address), block.rows
    inputs, in_stride = _get_layer_inputs(plan, layer_index, block)
    lanes = pad_to_lanes(rows)

    if plan.layout == BY_ROW:
        call(
            plan.product,
            (values, lanes, weights, 1, units, inputs, lanes, units, lanes, fan_in - 1, FROM_BIASES),
        )
    elif plan.layout == SPARSE and layer_index == 0:
        fill_floats(values, rows * stride, 0.0)
        call(plan.sparse_product, (values, stride, inputs, block.by_row_length, weights, units, units))
    else:
        call(
            plan.product,
            (values, stride, inputs, in_stride, 1, weights, units, rows, units, fan_in, FROM_ZERO),
        )

    if layer_index == plan.depth - 1:
        return
    activate(plan.activation, values, units * lanes if plan.layout == BY_ROW else rows * stride)
    if plan.layout == BY_ROW:
        fill_floats(offset(values, units * lanes), lanes, 1.0)
    else:
        for row in range(rows):
            values[row * stride + units] = 1.0


@jit_inline
def _add_gradient(plan: NetworkPlan, layer_index: int, block: Block) -> None:
    """Accumulate a layer's gradient. With units vectorised, rows overrun, so padding deltas must be zero."""
    fan_in, units, start, _, deltas_address, stride = read_record(LayerRecord, plan.layers, layer_index)
    gradient, deltas, rows = offset(as_floats(plan.gradient), start), as_floats(deltas_address), block.rows
    inputs, in_stride = _get_layer_inputs(plan, layer_index, block)

    if plan.layout == BY_ROW:
        ones = as_floats(plan.temporary)
        fill_floats(ones, units, 1.0)
        call(plan.dot_products, (gradient, inputs, deltas, fan_in, units, pad_to_lanes(rows), ones))
    elif plan.layout == SPARSE and layer_index == 0:
        lines = as_floats(block.by_input)
        call(plan.sparse_product, (gradient, units, lines, block.by_input_length, deltas, stride, units))
    else:
        call(
            plan.product,
            (gradient, units, inputs, 1, in_stride, deltas, stride, fan_in, units, rows, FROM_SUMS),
        )


@jit_inline
def _backward_layer(plan: NetworkPlan, layer_index: int, all_weights: Pointer, rows: int) -> None:
    """Compute the previous layer's deltas from those of layer `layer_index`."""
    layer, previous = (
        read_record(LayerRecord, plan.layers, layer_index),
        read_record(LayerRecord, plan.layers, layer_index - 1),
    )
    weights = offset(all_weights, layer.start)
    deltas, target = as_floats(layer.deltas), as_floats(previous.deltas)
    units, width = layer.units, previous.units

    if plan.layout == BY_ROW:
        lanes = pad_to_lanes(rows)
        call(plan.product, (target, lanes, weights, units, 1, deltas, lanes, width, lanes, units, FROM_ZERO))
        count = width * lanes
    else:
        weights_t, stride = as_floats(plan.temporary), previous.stride
        transpose(weights_t, stride, weights, units, width, units)
        call(
            plan.product,
            (target, stride, deltas, layer.stride, 1, weights_t, stride, rows, width, units, FROM_ZERO),
        )
        count = rows * stride
    scale_deltas(plan.activation, target, as_floats(previous.values), count)
