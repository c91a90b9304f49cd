"""Activations, losses and matrix products of one tile. Tests compare them with the torch backend."""

from typing import NamedTuple

import triton
import triton.language as tl


class Shape(NamedTuple):
    """The fused kernel's compile-time constants, other than its rules. Widths are run-time arguments."""

    STRIDE: tl.constexpr  # the inputs and a column of ones, rounded up to whole tiles
    OUTPUTS: tl.constexpr
    DEPTH: tl.constexpr
    BATCH: tl.constexpr  # in whole tiles
    ACTIVATION: tl.constexpr
    HEAD: tl.constexpr
    STATES: tl.constexpr
    NUMBERS: tl.constexpr
    ACCURATE: tl.constexpr  # train.precision=highest
    UNIT_TILE: tl.constexpr
    INPUT_TILE: tl.constexpr
    ROW_TILE: tl.constexpr
    LATER_UNIT_TILE: tl.constexpr
    LATER_ROW_TILE: tl.constexpr
    OUTPUT_TILE: tl.constexpr
    STAGES: tl.constexpr


@triton.jit
def activate(z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        z = tl.sigmoid(z)
    elif KIND == "tanh":
        z = 2 * tl.sigmoid(2 * z) - 1
    elif KIND == "relu":
        z = tl.where(z < 0, 0.0, z)
    return z


@triton.jit
def derivative(a: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Compute the activation's derivative from its value `a`."""
    if KIND == "sigmoid":
        a = a * (1 - a)
    elif KIND == "tanh":
        a = 1 - a * a
    else:
        a = tl.where(a > 0, 1.0, 0.0)
    return a


@triton.jit
def loss_derivative(y: tl.tensor, target: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """Compute the loss's derivative with respect to the last pre-activations from the predictions `y`."""
    delta = y - target
    if HEAD == "sigmoid":
        delta *= derivative(y, HEAD)
    return delta


@triton.jit
def matmul(left: tl.tensor, right: tl.tensor, total: tl.tensor, S: tl.tuple) -> tl.tensor:
    return tl.dot(left, right, total, input_precision="tf32x3" if S.ACCURATE else "tf32")


@triton.jit
def locate_weights(layer: tl.tuple, outs: tl.tensor, ins: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of a later layer's weights. The bias is one more input."""
    first_weight, fan_out, fan_in, stored_out, stored_in = layer
    outs, ins = outs[:, None], ins[None, :]
    offsets = tl.where(ins == fan_in, stored_out * stored_in + outs, outs * stored_in + ins)
    return first_weight + offsets, (outs < fan_out) & (ins <= fan_in)


@triton.jit
def split_float16(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split `values` into two float16 terms, which hold 22 of float32's 24 significant bits."""
    high = values.to(tl.float16)
    return high, (values - high.to(tl.float32)).to(tl.float16)


@triton.jit
def matmul_inputs(
    terms: tl.tuple, inputs: tl.tensor, is_row: tl.tensor, total: tl.tensor, S: Shape,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return total + terms @ inputs (or inputsᵀ). An input row holds its high terms, then its low terms."""
    x = tl.load(inputs, is_row, other=0.0)
    if TRANSPOSED:
        x = tl.trans(x)
    if S.ACCURATE:
        x_low = tl.load(inputs + S.STRIDE, is_row, other=0.0)
        if TRANSPOSED:
            x_low = tl.trans(x_low)
        total = tl.dot(terms[1], x, total)
        total = tl.dot(terms[0], x_low, total)
    return tl.dot(terms[0], x, total)
