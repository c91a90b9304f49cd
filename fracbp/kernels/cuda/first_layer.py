"""The first layer, which holds most of the weights. Its products take float16 terms and sum in float32.

Operands are first scaled into float16's range: weights by the layer's largest, and deltas per unit.
"""

import triton
import triton.language as tl

from fracbp.kernels.cuda.rules import apply_rule, empty_range, grow_range, load_state, store_state
from fracbp.kernels.cuda.tiles import Shape, activate, matmul_inputs, split_float16


@triton.jit
def _locate_inputs(inputs: tl.tensor, rows: tl.tensor, S: Shape) -> tuple[tl.tensor, tl.tensor]:
    """Return pointers to the first input tile of a tile of `rows`, and the mask of those rows."""
    row = tl.load(rows + tl.arange(0, S.ROW_TILE))[:, None]
    return inputs + row * (S.STRIDE * (1 + S.ACCURATE)) + tl.arange(0, S.INPUT_TILE)[None, :], row >= 0


@triton.jit
def compute_weight_scale(bounds: tl.tuple) -> tl.tensor:
    """Compute the float16 scale of the layer's weights. It leaves them room to grow 4,000-fold."""
    return 16 / tl.maximum(tl.maximum(tl.abs(bounds[0]), tl.abs(bounds[1])), 1e-30)


@triton.jit
def is_scale_invalid(scale: tl.tensor, next_scale: tl.tensor) -> tl.tensor:
    """Return whether the weights grew or shrank so much in one step that float16 could not hold them."""
    return (scale > 2048 * next_scale) | (next_scale > 16 * scale)


@triton.jit
def find_weight_range(
    weights: tl.tensor, width: tl.tensor, input_count: tl.tensor, S: Shape
) -> tuple[tl.tensor, tl.tensor]:
    bounds = empty_range()
    for first in range(0, width * S.STRIDE, 4096):
        indices = first + tl.arange(0, 4096)
        valid = indices < width * S.STRIDE
        w = tl.load(weights + indices, valid, other=0.0)
        bounds = grow_range(bounds, w, valid & (indices % S.STRIDE < input_count))
    return bounds


@triton.jit
def _load_scaled_deltas(pointers: tl.tensor, mask: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    delta = tl.load(pointers, mask, other=0.0)
    factor = tl.maximum(tl.max(tl.abs(delta), 1), 1e-30)[:, None] / 1024
    return split_float16(delta * (1 / factor)), factor


@triton.jit
def forward(layer: tl.tuple, rows: tl.tensor, scale: tl.tensor, S: Shape) -> None:
    weights, width, inputs, input_unit, activations, _ = layer
    for first_row in range(0, S.BATCH, S.ROW_TILE):
        x, is_row = _locate_inputs(inputs, rows + first_row, S)
        for first_unit in range(0, width, S.UNIT_TILE):
            units = first_unit + tl.arange(0, S.UNIT_TILE)[:, None]
            tile = weights + units * S.STRIDE + tl.arange(0, S.INPUT_TILE)[None, :]
            z = tl.zeros((S.UNIT_TILE, S.ROW_TILE), tl.float32)
            for column in tl.range(0, S.STRIDE, S.INPUT_TILE, num_stages=S.STAGES):
                w = tl.load(tile + column, units < width, other=0.0)
                z = matmul_inputs(split_float16(w * scale), x + column, is_row, z, S, True)
            offsets = units * S.BATCH + first_row + tl.arange(0, S.ROW_TILE)[None, :]
            tl.store(activations + offsets, activate(z * (input_unit / scale), S.ACTIVATION), units < width)


@triton.jit
def update_weights(
    layer: tl.tuple, state_ref: tl.tuple, rows: tl.tensor, scale: tl.tensor, rule: tl.tuple,
    input_count: tl.tensor, S: Shape, RULES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Update the weights without storing the gradient, and return their minimum and maximum.

    If the batch is one tile, each new weight also contributes to the next batch's activations while it is on
    chip, so that a step reads and writes it only once.
    """
    weights, width, inputs, input_unit, activations, deltas = layer
    states, stride = state_ref
    least, greatest = empty_range()
    columns = tl.arange(0, S.INPUT_TILE)[None, :]
    for first_unit in range(0, width, S.UNIT_TILE):
        units = first_unit + tl.arange(0, S.UNIT_TILE)[:, None]
        mask = units < width
        offsets = units * S.BATCH + tl.arange(0, S.ROW_TILE)[None, :]
        lows = tl.full((S.UNIT_TILE,), least, tl.float32)
        highs = tl.full((S.UNIT_TILE,), greatest, tl.float32)
        if S.BATCH == S.ROW_TILE:
            x, is_row = _locate_inputs(inputs, rows, S)
            x_next, present_next = _locate_inputs(inputs, rows + S.BATCH, S)
            delta, factor = _load_scaled_deltas(deltas + offsets, mask)
            factor *= input_unit
            z = tl.zeros((S.UNIT_TILE, S.ROW_TILE), tl.float32)
        for column in tl.range(0, S.STRIDE, S.INPUT_TILE, num_stages=S.STAGES):
            tile = weights + units * S.STRIDE + column + columns
            tile_kept = (states + units * S.STRIDE + column, stride)
            w = tl.load(tile, mask, other=0.0)
            state = load_state(tile_kept, columns, mask, S.STATES)
            if S.BATCH == S.ROW_TILE:
                gradient = matmul_inputs(delta, x + column, is_row, tl.zeros_like(w), S, False) * factor
            else:
                gradient = tl.zeros_like(w)
                for first_row in range(0, S.BATCH, S.ROW_TILE):
                    x, is_row = _locate_inputs(inputs, rows + first_row, S)
                    delta, factor = _load_scaled_deltas(deltas + offsets + first_row, mask)
                    gradient += matmul_inputs(delta, x + column, is_row, tl.zeros_like(w), S, False) * factor
                gradient *= input_unit
            w, state = apply_rule(w, gradient, state, rule, RULES)
            valid = tl.where(column + columns < input_count, w, float("nan"))  # minimum and maximum skip NaN
            w = tl.where(column + columns < input_count, w, 0.0)
            # All loads of the tile must finish before any store. If pipelined, they finished earlier.
            if S.STRIDE == S.INPUT_TILE:
                tl.debug_barrier()
            tl.store(tile, w, mask)
            store_state(tile_kept, columns, state, mask, S.STATES)
            lows = tl.minimum(lows, tl.min(valid, 1))
            highs = tl.maximum(highs, tl.max(valid, 1))
            if S.BATCH == S.ROW_TILE:
                z = matmul_inputs(split_float16(w * scale), x_next + column, present_next, z, S, True)
        if S.BATCH == S.ROW_TILE:
            tl.store(activations + offsets, activate(z * (input_unit / scale), S.ACTIVATION), mask)
        least = tl.min(tl.where(mask, lows[:, None], least))
        greatest = tl.max(tl.where(mask, highs[:, None], greatest))
    return least, greatest
