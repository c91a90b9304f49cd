"""The layers after the first, and the loss. A bias counts as the weight of one more input, which is 1."""

import triton
import triton.language as tl

from fracbp.kernels.cuda.rules import apply_rule, grow_range, load_state, store_state
from fracbp.kernels.cuda.tiles import Shape, activate, derivative, locate_weights, loss_derivative, matmul


@triton.jit
def _load_tile(inputs: tl.tensor, ins: tl.tensor, fan_in: tl.tensor, rows: tl.tensor, S: Shape) -> tl.tensor:
    a = tl.load(inputs + ins[:, None] * S.BATCH + rows, ins[:, None] < fan_in, other=0.0)
    return tl.where(ins[:, None] == fan_in, 1.0, a)


@triton.jit
def forward(
    layer: tl.tuple, inputs: tl.tensor, outputs: tl.tensor, S: Shape, TILE: tl.constexpr, KIND: tl.constexpr
) -> None:
    _, fan_out, fan_in, _, _ = layer
    for first_out in range(0, fan_out, TILE):
        outs = first_out + tl.arange(0, TILE)
        for first_row in range(0, S.BATCH, S.LATER_ROW_TILE):
            rows = first_row + tl.arange(0, S.LATER_ROW_TILE)[None, :]
            z = tl.zeros((TILE, S.LATER_ROW_TILE), tl.float32)
            for first_in in tl.range(0, fan_in + 1, S.LATER_UNIT_TILE, num_stages=2):
                ins = first_in + tl.arange(0, S.LATER_UNIT_TILE)
                tile, mask = locate_weights(layer, outs, ins)
                z = matmul(tl.load(tile, mask, other=0.0), _load_tile(inputs, ins, fan_in, rows, S), z, S)
            tl.store(outputs + outs[:, None] * S.BATCH + rows, activate(z, KIND), outs[:, None] < fan_out)


@triton.jit
def compute_output_deltas(
    outputs: tl.tensor, targets: tl.tensor, rows: tl.tensor, factor: tl.tensor, S: Shape
) -> None:
    """Overwrite `outputs` with the loss's derivative times `factor`, or with 0 in padding rows."""
    tile = tl.arange(0, S.OUTPUT_TILE)[:, None]
    for first_row in range(0, S.BATCH, S.ROW_TILE):
        indices = first_row + tl.arange(0, S.ROW_TILE)[None, :]
        row = tl.load(rows + indices)
        if S.HEAD == "softmax":
            max_z = tl.full((1, S.ROW_TILE), float("-inf"), tl.float32)
            total = tl.zeros_like(max_z)
            for first in range(0, S.OUTPUTS, S.OUTPUT_TILE):
                z = tl.load(
                    outputs + (first + tile) * S.BATCH + indices, first + tile < S.OUTPUTS, float("-inf")
                )
                next_max = tl.maximum(max_z, tl.max(z, 0, keep_dims=True))
                total = total * tl.exp(max_z - next_max) + tl.sum(tl.exp(z - next_max), 0, keep_dims=True)
                max_z = next_max
            tl.debug_barrier()
        for first in range(0, S.OUTPUTS, S.OUTPUT_TILE):
            outs = first + tile
            mask = outs < S.OUTPUTS
            y = tl.load(outputs + outs * S.BATCH + indices, mask, other=0.0)
            y = tl.exp(y - max_z) / total if S.HEAD == "softmax" else activate(y, S.HEAD)
            target = tl.load(targets + row * S.OUTPUTS + outs, mask & (row >= 0), other=0.0)
            delta = loss_derivative(y, target, S.HEAD)
            tl.debug_barrier()
            tl.store(outputs + outs * S.BATCH + indices, tl.where(row >= 0, delta * factor, 0.0), mask)


@triton.jit
def backward(
    layer: tl.tuple, state_ref: tl.tuple, deltas: tl.tensor, inputs: tl.tensor, input_deltas: tl.tensor,
    rule: tl.tuple, bounds: tl.tuple, S: Shape, RULES: tl.constexpr, TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Backpropagate `deltas`, update the weights, and return `bounds` extended to cover them."""
    weights, fan_out, fan_in, stored_out, stored_in = layer
    for first_in in range(0, fan_in + 1, S.LATER_UNIT_TILE):
        ins = first_in + tl.arange(0, S.LATER_UNIT_TILE)
        unit_mask = ins[:, None] < fan_in
        for first_out in range(0, fan_out, TILE):
            outs = first_out + tl.arange(0, TILE)
            tile, mask = locate_weights((0, fan_out, fan_in, stored_out, stored_in), outs, ins)
            w = tl.load(weights + tile, mask, other=0.0)
            gradient = tl.zeros_like(w)
            for first_row in tl.range(0, S.BATCH, S.LATER_ROW_TILE, num_stages=1):
                rows = first_row + tl.arange(0, S.LATER_ROW_TILE)[None, :]
                a = _load_tile(inputs, ins, fan_in, rows, S)
                delta = tl.load(deltas + outs[:, None] * S.BATCH + rows, outs[:, None] < fan_out, other=0.0)
                gradient = matmul(delta, tl.trans(a), gradient, S)
                input_delta = matmul(tl.trans(w), delta, tl.zeros_like(a), S) * derivative(a, S.ACTIVATION)
                offsets = input_deltas + ins[:, None] * S.BATCH + rows
                if first_out > 0:
                    input_delta += tl.load(offsets, unit_mask, other=0.0)
                tl.store(offsets, input_delta, unit_mask)
            w, state = apply_rule(w, gradient, load_state(state_ref, tile, mask, S.STATES), rule, RULES)
            tl.debug_barrier()
            tl.store(weights + tile, w, mask)
            store_state(state_ref, tile, state, mask, S.STATES)
            bounds = grow_range(bounds, w, mask)
    return bounds


@triton.jit
def find_weight_range(layer: tl.tuple, bounds: tl.tuple, S: Shape) -> tuple[tl.tensor, tl.tensor]:
    _, fan_out, fan_in, _, _ = layer
    lanes = tl.arange(0, S.LATER_UNIT_TILE)
    for first_out in range(0, fan_out, S.LATER_UNIT_TILE):
        for first_in in range(0, fan_in + 1, S.LATER_UNIT_TILE):
            tile, mask = locate_weights(layer, first_out + lanes, first_in + lanes)
            bounds = grow_range(bounds, tl.load(tile, mask, other=0.0), mask)
    return bounds
