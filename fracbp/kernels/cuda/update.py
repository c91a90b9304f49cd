"""Applies a rule to a [networks, weights] block whose gradient is already computed, in one pass."""

import triton
import triton.language as tl

from fracbp.kernels.cuda.rules import apply_rule, empty_range, grow_range, load_rule, load_state, store_state


@triton.jit
def _is_padding(padding: tl.tensor, valid: tl.tensor, is_padded: tl.tensor) -> tl.tensor:
    return tl.load(padding, tl.where(valid, is_padded, 0) != 0, other=0) != 0


@triton.jit(do_not_specialize=["size", "is_padded", "first_part"])
def find_weight_range(
    weights: tl.tensor,
    padding: tl.tensor,  # bytes, shaped like the weights if `is_padded`
    ranges: tl.tensor,  # [networks, 2, PARTS]: each part's minimum weight, then each part's maximum
    size: tl.tensor,
    is_padded: tl.tensor,
    first_part: tl.tensor,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Find each part's weight range. The grid is [networks, parts], and parts take tiles round-robin."""
    network, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    part_range = empty_range()
    for first in range(part * TILE, size, tl.num_programs(1) * TILE):
        indices = first + tl.arange(0, TILE)
        offsets, valid = network * size + indices, indices < size
        mask = valid & ~_is_padding(padding + offsets, valid, is_padded)
        part_range = grow_range(part_range, tl.load(weights + offsets, valid, other=0.0), mask)
    output = ranges + network * 2 * PARTS + first_part + part
    tl.store(output, part_range[0])
    tl.store(output + PARTS, part_range[1])


@triton.jit(do_not_specialize=["size", "is_padded", "window"])
def step(
    weights: tl.tensor,
    gradients: tl.tensor,
    states: tl.tensor,  # [networks, STATES, size]
    padding: tl.tensor,
    ranges: tl.tensor,
    programs: tl.tensor,  # [networks]: each network's program index in RULES
    table: tl.tensor,  # [networks, window, 1 + NUMBERS]
    steps_done: tl.tensor,  # on the device, so that a CUDA graph can capture the launch
    size: tl.tensor,
    is_padded: tl.tensor,
    window: tl.tensor,
    RULES: tl.constexpr,
    STATES: tl.constexpr,
    NUMBERS: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The grid has a program for each tile of each network."""
    tiles = tl.cdiv(size, TILE)
    network = (tl.program_id(0) // tiles).to(tl.int64)
    indices = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    offsets, valid = network * size + indices, indices < size

    parts = ranges + network * 2 * PARTS + tl.arange(0, PARTS)
    least, greatest = tl.min(tl.load(parts)), tl.max(tl.load(parts + PARTS))
    row = table + (network * window + tl.load(steps_done) % window) * (1 + NUMBERS)
    rule = load_rule(tl.load(programs + network), row, least, greatest, NUMBERS)

    state_ref = (states + network * STATES * size, size.to(tl.int64))
    w = tl.load(weights + offsets, valid, other=0.0)
    gradient = tl.load(gradients + offsets, valid, other=0.0)
    w, state = apply_rule(w, gradient, load_state(state_ref, indices, valid, STATES), rule, RULES)
    tl.debug_barrier()  # one thread may store what another loads
    tl.store(weights + offsets, tl.where(_is_padding(padding + offsets, valid, is_padded), 0.0, w), valid)
    store_state(state_ref, indices, state, valid, STATES)
