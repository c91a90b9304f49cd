"""Activations, output functions and losses over a block of rows."""

import math

from fracbp.kernels.cpu.dense import records
from fracbp.kernels.cpu.dense.records import (
    PASS_WIDTH,
    RELU,
    SIGMOID,
    SIGMOID_HEAD,
    SOFTMAX_HEAD,
    Block,
    NetworkPlan,
)
from fracbp.kernels.cpu.functions import Vector, exp_rational, log2
from fracbp.kernels.cpu.host import CACHE_LINE, LANES
from fracbp.kernels.cpu.memory import Pointer, as_doubles, as_floats, load, offset, store
from fracbp.kernels.cpu.vectors import fast_max, fma, jit, jit_inline, prefix_mask, reduce_sum, splat, where

pad_to_lanes = jit_inline(records.pad_to_lanes)


@jit_inline
def force_full_store(x: Vector) -> Vector:
    """Prevent LLVM from emitting a masked store of only the changed lanes, which is very slow on AMD."""
    return x + 0.0


@jit_inline
def activate_vector(activation: int, x: Vector) -> Vector:
    if activation == RELU:
        return fast_max(0.0, force_full_store(x))
    if activation == SIGMOID:
        power, numerator, denominator = exp_rational(x, -1.0)
        return denominator / fma(power, numerator, denominator)
    power, numerator, denominator = exp_rational(x, 2.0)
    return fma(power, numerator, -denominator) / fma(power, numerator, denominator)


@jit
def activate(activation: int, values: Pointer, count: int) -> None:
    for index in range(0, count, PASS_WIDTH):
        store(values, index, activate_vector(activation, load(values, index, PASS_WIDTH)))


@jit_inline
def scale_delta(activation: int, delta: Vector, value: Vector) -> Vector:
    if activation == RELU:
        return where(value <= 0.0, 0.0, force_full_store(delta))
    product = delta * value
    return fma(-product, value, product if activation == SIGMOID else delta)


@jit
def scale_deltas(activation: int, deltas: Pointer, values: Pointer, count: int) -> None:
    for index in range(0, count, PASS_WIDTH):
        store(
            deltas,
            index,
            scale_delta(activation, load(deltas, index, PASS_WIDTH), load(values, index, PASS_WIDTH)),
        )


@jit_inline
def fill_floats(values: Pointer, count: int, value: float) -> None:
    """Set `count` floats to `value`, with `count` rounded up to a multiple of LANES."""
    for index in range(0, count, LANES):
        store(values, index, splat(value, LANES))


@jit
def transpose(out: Pointer, out_stride: int, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """Transpose `source` [rows, columns]. The rows of `out` are zero-padded to a multiple of LANES."""
    for column in range(columns):
        store(out, column * out_stride + pad_to_lanes(rows) - LANES, splat(0.0, LANES))
    for top in range(0, rows, CACHE_LINE):
        for column in range(columns):
            for row in range(top, min(top + CACHE_LINE, rows)):
                out[column * out_stride + row] = source[row * stride + column]


@jit
def apply_head(plan: NetworkPlan, block: Block, count: int, scale: float, with_loss: int) -> None:
    """Turn `count` outputs into predictions, and set the errors to `scale` times the loss's gradient.

    Rows are vectorised. Both are zero in padding rows, as the targets are, and PASS_WIDTH zeros follow
    the errors.
    """
    outputs, targets, errors = as_floats(plan.outputs), as_floats(block.targets), as_floats(plan.errors)
    stride, losses = pad_to_lanes(block.rows), splat(0.0, LANES)
    if plan.head == SOFTMAX_HEAD:
        for row in range(0, stride, LANES):
            loss = _softmax(offset(outputs, row), offset(targets, row), count, stride)
            losses += where(prefix_mask(block.rows - row, LANES), loss, 0.0)
    elif plan.head == SIGMOID_HEAD:
        for index in range(0, count * stride, LANES):
            store(outputs, index, activate_vector(SIGMOID, load(outputs, index, LANES)))

    is_valid_row = prefix_mask(block.rows - (stride - LANES), LANES)
    for output in range(count):
        last = (output + 1) * stride - LANES
        store(outputs, last, where(is_valid_row, force_full_store(load(outputs, last, LANES)), 0.0))
    for index in range(0, count * stride, PASS_WIDTH):
        prediction = load(outputs, index, PASS_WIDTH)
        error = (prediction - load(targets, index, PASS_WIDTH)) * scale
        if plan.head == SIGMOID_HEAD:
            error = error * (prediction * (1.0 - prediction))
        store(errors, index, error)
    store(errors, count * stride, splat(0.0, PASS_WIDTH))

    if with_loss:
        if plan.head != SOFTMAX_HEAD:
            for index in range(0, count * stride, LANES):
                difference = load(outputs, index, LANES) - load(targets, index, LANES)
                losses += 0.5 * difference * difference
        as_doubles(plan.totals)[0] += reduce_sum(losses)


@jit_inline
def _softmax(outputs: Pointer, targets: Pointer, count: int, stride: int) -> Vector:
    """Apply softmax in place to one register of rows, and return their cross-entropies."""
    max_logit = load(outputs, 0, LANES)
    for output in range(count):
        max_logit = fast_max(load(outputs, output * stride, LANES), max_logit)
    exp_sum, loss = splat(0.0, LANES), splat(0.0, LANES)
    for output in range(count):
        logit = load(outputs, output * stride, LANES) - max_logit
        scale, numerator, denominator = exp_rational(logit, 1.0)
        power = scale * numerator / denominator
        store(outputs, output * stride, power)
        exp_sum += power
        loss = loss - logit * load(targets, output * stride, LANES)
    for output in range(count):
        store(outputs, output * stride, load(outputs, output * stride, LANES) / exp_sum)
    return loss + log2(exp_sum) * math.log(2)
