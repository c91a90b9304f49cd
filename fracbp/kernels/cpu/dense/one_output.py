"""The passes of a network with one hidden layer and one output, with rows vectorised.

Most networks for tabular data have this form. With one output, a single pass over the hidden values computes
both their deltas and the gradient of the output weights.
"""

import numpy as np

from fracbp.kernels.cpu.dense.activations import activate, apply_head, pad_to_lanes, scale_delta
from fracbp.kernels.cpu.dense.products import FROM_BIASES
from fracbp.kernels.cpu.dense.records import (
    BACKWARD,
    FORWARD,
    LOSS,
    PASS_WIDTH,
    RELU,
    SIGMOID,
    TANH,
    Block,
    LayerRecord,
    NetworkPlan,
)
from fracbp.kernels.cpu.functions import Vector
from fracbp.kernels.cpu.host import LANES
from fracbp.kernels.cpu.memory import Pointer, as_floats, call, load, offset, read_record, store
from fracbp.kernels.cpu.vectors import jit, jit_inline, reduce_sum, splat, sum_registers

_BACKWARD_ROWS = 3 * LANES  # per iteration: more would not fit in the registers


def propagate(
    plan_address: int, weights: Pointer, blocks: int, index: int, scale: float, passes: int
) -> None:
    """Run the requested `passes` over one block. See `passes.propagate`."""
    plan, block = read_record(NetworkPlan, plan_address, 0), read_record(Block, blocks, index)
    hidden, start = read_record(LayerRecord, plan.layers, 0), read_record(LayerRecord, plan.layers, 1).start
    inputs, values, head = as_floats(block.inputs), as_floats(hidden.values), offset(weights, start)
    units, depth, stride = hidden.units, hidden.fan_in - 1, pad_to_lanes(block.rows)
    if passes & FORWARD:
        call(
            plan.product,
            (values, stride, weights, 1, units, inputs, stride, units, stride, depth, FROM_BIASES),
        )
        activate(plan.activation, values, units * stride)
        _compute_outputs(as_floats(plan.outputs), values, head, units, stride)
        apply_head(plan, block, 1, scale, passes & LOSS)
    if passes & BACKWARD:
        gradient = as_floats(plan.gradient)
        _backpropagate(
            plan.activation, values, head, offset(gradient, start), as_floats(plan.errors), units, stride
        )
        call(plan.dot_products, (gradient, inputs, values, depth, units, stride, head))


@jit_inline
def _compute_outputs(outputs: Pointer, values: Pointer, weights: Pointer, units: int, stride: int) -> None:
    for row in range(0, stride, PASS_WIDTH):
        sums = splat(weights[units], PASS_WIDTH)
        for unit in range(units):
            sums += load(values, unit * stride + row, PASS_WIDTH) * weights[unit]
        store(outputs, row, sums)


@jit
def _backpropagate(
    activation: int, values: Pointer, weights: Pointer, gradient: Pointer, errors: Pointer, units: int,
    stride: int,
) -> None:  # fmt: skip
    """Accumulate the gradient of the output weights, and of the hidden biases that precede them in memory.

    `values` is overwritten with the hidden deltas, not yet multiplied by each unit's output weight.
    """
    sums = splat(0.0, PASS_WIDTH)
    for row in range(0, stride, PASS_WIDTH):
        sums += load(errors, row, PASS_WIDTH)
    gradient[units] += reduce_sum(sums)
    for unit in range(units):
        unit_values = offset(values, unit * stride)
        if activation == SIGMOID:  # Numba compiles one function, and LLVM makes a loop for each constant
            weight_grad, bias_grad = _backward_unit(np.int64(SIGMOID), unit_values, errors, stride)
        elif activation == TANH:
            weight_grad, bias_grad = _backward_unit(np.int64(TANH), unit_values, errors, stride)
        else:
            weight_grad, bias_grad = _backward_unit(np.int64(RELU), unit_values, errors, stride)
        gradient[unit] += reduce_sum(weight_grad)
        gradient[unit - units] += reduce_sum(bias_grad) * weights[unit]


@jit_inline
def _backward_unit(activation: int, values: Pointer, errors: Pointer, stride: int) -> tuple[Vector, Vector]:
    tail_start = stride // _BACKWARD_ROWS * _BACKWARD_ROWS
    weight_grad, bias_grad = _backward_rows(activation, values, errors, 0, tail_start, _BACKWARD_ROWS)
    tail_weight_grad, tail_bias_grad = _backward_rows(activation, values, errors, tail_start, stride, LANES)
    return sum_registers(weight_grad) + tail_weight_grad, sum_registers(bias_grad) + tail_bias_grad


@jit_inline
def _backward_rows(
    activation: int, values: Pointer, errors: Pointer, start: int, stop: int, rows: int
) -> tuple[Vector, Vector]:
    weight_grad, bias_grad = splat(0.0, rows), splat(0.0, rows)
    for row in range(start, stop, rows):
        error, value = load(errors, row, rows), load(values, row, rows)
        delta = scale_delta(activation, error, value)
        weight_grad, bias_grad = weight_grad + error * value, bias_grad + delta
        store(values, row, delta)
    return weight_grad, bias_grad
