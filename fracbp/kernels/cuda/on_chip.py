"""The training loop of a small network with one hidden layer. Each layer is one tile, held in registers.

Between its first loads and its last stores it only reads memory, so it needs no barriers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fracbp.kernels.cuda.rules import apply_rule, empty_range, grow_range, load_rule, load_state, store_state
from fracbp.kernels.cuda.tiles import activate, derivative, locate_weights, loss_derivative, matmul

_SIZE_ARGUMENTS = ["stored_width", "input_count", "split_stride", "step_stride", "window"]
_STEP_ARGUMENTS = ["start", "stop", "steps_per_epoch", "size", "last_size"]


class Shape(NamedTuple):
    """The kernel's compile-time constants, other than its rules."""

    OUTPUTS: tl.constexpr
    BATCH: tl.constexpr  # in whole tiles
    ACTIVATION: tl.constexpr
    HEAD: tl.constexpr
    STATES: tl.constexpr
    NUMBERS: tl.constexpr
    ACCURATE: tl.constexpr  # train.precision=highest
    UNIT_TILE: tl.constexpr  # with one more unit, which is 1, for the outputs' biases
    INPUT_TILE: tl.constexpr
    ROW_TILE: tl.constexpr
    OUTPUT_TILE: tl.constexpr


@triton.jit
def _compute_gradients(
    first: tl.tensor, last: tl.tensor, width: tl.tensor, batch: tl.tuple, S: Shape
) -> tuple[tl.tensor, tl.tensor]:
    """Compute both layers' gradients of the batch's mean loss."""
    inputs, input_count, targets, rows, count = batch
    ins = tl.arange(0, S.INPUT_TILE)[None, :]
    units = tl.arange(0, S.UNIT_TILE)[None, :]
    outs = tl.arange(0, S.OUTPUT_TILE)[None, :]
    first_gradient, last_gradient = tl.zeros_like(first), tl.zeros_like(last)
    # Rows are the first dimension of each tile, since that is the one split across warps.
    for first_row in range(0, S.BATCH, S.ROW_TILE):
        row = tl.load(rows + first_row + tl.arange(0, S.ROW_TILE))[:, None]
        x = tl.load(inputs + row * input_count + ins, (row >= 0) & (ins < input_count), other=0.0)
        output_mask = (row >= 0) & (outs < S.OUTPUTS)
        target = tl.load(targets + row * S.OUTPUTS + outs, output_mask, other=0.0)

        z = matmul(x, tl.trans(first), tl.zeros((S.ROW_TILE, S.UNIT_TILE), tl.float32), S)
        a = tl.where(units == width, 1.0, activate(z, S.ACTIVATION))
        y = matmul(a, tl.trans(last), tl.zeros_like(target), S)
        if S.HEAD == "softmax":
            y = tl.where(outs < S.OUTPUTS, y, float("-inf"))
            y = tl.exp(y - tl.max(y, 1, keep_dims=True))
            y = y / tl.sum(y, 1, keep_dims=True)
        else:
            y = activate(y, S.HEAD)

        delta = tl.where(output_mask, loss_derivative(y, target, S.HEAD) * (1.0 / count), 0.0)
        last_gradient = matmul(tl.trans(delta), a, last_gradient, S)
        hidden_delta = matmul(delta, last, tl.zeros_like(a), S) * derivative(a, S.ACTIVATION)
        first_gradient = matmul(tl.trans(hidden_delta), x, first_gradient, S)
    return first_gradient, last_gradient


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS + _STEP_ARGUMENTS)
def train(
    weights: tl.tensor,  # [networks, all layers' weights and biases]
    states: tl.tensor,  # [networks, STATES, the same]
    programs: tl.tensor,  # [networks]: each network's program index in RULES
    table: tl.tensor,  # [networks, window, 1 + NUMBERS]
    records: tl.tensor,  # [networks, 4]: width, split, first row of inputs, first row of targets
    inputs: tl.tensor,
    targets: tl.tensor,
    schedule: tl.tensor,  # [splits, steps from `start`, BATCH]: rows, or -1
    stored_width: tl.tensor,
    input_count: tl.tensor,  # with the column of ones
    split_stride: tl.tensor,  # in batches, like `step_stride`
    step_stride: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    steps_per_epoch: tl.tensor,
    size: tl.tensor,
    last_size: tl.tensor,
    S: Shape,
    RULES: tl.constexpr,
) -> None:
    network = tl.program_id(0).to(tl.int64)
    record = records + 4 * network
    width, split = tl.load(record).to(tl.int32), tl.load(record + 1)
    inputs += tl.load(record + 2) * input_count
    targets += tl.load(record + 3) * S.OUTPUTS
    program = tl.load(programs + network)

    first_size = stored_width * input_count
    total_size = first_size + S.OUTPUTS * (stored_width + 1)
    weights += network * total_size
    state_ref = (states + network * S.STATES * total_size, total_size)
    units, ins = tl.arange(0, S.UNIT_TILE), tl.arange(0, S.INPUT_TILE)
    first_offsets = units[:, None] * input_count + ins[None, :]
    first_mask = (units[:, None] < width) & (ins[None, :] < input_count)
    last_layer = (first_size, S.OUTPUTS, width, S.OUTPUTS, stored_width)
    last_offsets, last_mask = locate_weights(last_layer, tl.arange(0, S.OUTPUT_TILE), units)

    first = tl.load(weights + first_offsets, first_mask, other=0.0)
    last = tl.load(weights + last_offsets, last_mask, other=0.0)
    first_state = load_state(state_ref, first_offsets, first_mask, S.STATES)
    last_state = load_state(state_ref, last_offsets, last_mask, S.STATES)

    for step in range(start, stop):
        rows = schedule + (split * split_stride + (step - start) * step_stride) * S.BATCH
        count = tl.where((step + 1) % steps_per_epoch == 0, last_size, size)
        batch = (inputs, input_count, targets, rows, count)
        first_gradient, last_gradient = _compute_gradients(first, last, width, batch, S)

        least, greatest = grow_range(grow_range(empty_range(), first, first_mask), last, last_mask)
        row = table + (network * window + step % window) * (1 + S.NUMBERS)
        rule = load_rule(program, row, least, greatest, S.NUMBERS)
        first, first_state = apply_rule(first, first_gradient, first_state, rule, RULES)
        last, last_state = apply_rule(last, last_gradient, last_state, rule, RULES)
        first, last = tl.where(first_mask, first, 0.0), tl.where(last_mask, last, 0.0)

    tl.debug_barrier()  # several warps may hold one weight, and all must have loaded it
    tl.store(weights + first_offsets, first, first_mask)
    tl.store(weights + last_offsets, last, last_mask)
    store_state(state_ref, first_offsets, first_state, first_mask, S.STATES)
    store_state(state_ref, last_offsets, last_state, last_mask, S.STATES)
