"""The training loop of one network. Its phases pass results through memory, so barriers separate them."""

import triton
import triton.language as tl

from fracbp.kernels.cuda import first_layer, later_layers
from fracbp.kernels.cuda.rules import empty_range, load_rule
from fracbp.kernels.cuda.tiles import Shape

_SIZE_ARGUMENTS = ["stored_width", "input_count", "split_stride", "window"]
_STEP_ARGUMENTS = ["start", "stop", "steps_per_epoch", "size", "last_size"]


@triton.jit
def _count_later_weights(stored_width: tl.tensor, S: Shape) -> tl.tensor:
    return ((S.DEPTH - 1) * stored_width + S.OUTPUTS) * (stored_width + 1)


@triton.jit(do_not_specialize=["stored_width", "input_count"])
def compute_ranges(
    first: tl.tensor, later: tl.tensor, ranges: tl.tensor, records: tl.tensor, stored_width: tl.tensor,
    input_count: tl.tensor, S: Shape,
) -> None:  # fmt: skip
    """Initialise `ranges` from the current weights. The training kernel keeps it up to date."""
    record = records + 5 * tl.program_id(0)
    network, width = tl.load(record), tl.load(record + 1).to(tl.int32)
    bounds = first_layer.find_weight_range(first + network * stored_width * S.STRIDE, width, input_count, S)
    tl.store(ranges + 3 * network + 2, first_layer.compute_weight_scale(bounds))
    hidden_size = stored_width * (stored_width + 1)
    hidden = later + network * _count_later_weights(stored_width, S)
    for level in tl.static_range(S.DEPTH - 1):
        layer = (hidden + level * hidden_size, width, width, stored_width, stored_width)
        bounds = later_layers.find_weight_range(layer, bounds, S)
    last = (hidden + (S.DEPTH - 1) * hidden_size, S.OUTPUTS, width, S.OUTPUTS, stored_width)
    least, greatest = later_layers.find_weight_range(last, bounds, S)
    tl.store(ranges + 3 * network, least)
    tl.store(ranges + 3 * network + 1, greatest)


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS + _STEP_ARGUMENTS)
def train(
    first: tl.tensor,  # [networks, stored_width, STRIDE]
    later: tl.tensor,  # [networks, the later layers' weights and biases]
    first_states: tl.tensor,  # [networks, STATES, the same as `first`]
    later_states: tl.tensor,
    ranges: tl.tensor,  # [networks, 3]: the minimum and maximum weight, and the first layer's scale
    stale: tl.tensor,  # [networks]: whether the scratch lacks the next step's activations
    programs: tl.tensor,  # [networks]: each network's program index in RULES
    table: tl.tensor,  # [networks, window, 1 + NUMBERS]
    records: tl.tensor,  # [programs, 5]: network, width, split, first line of scratch, first row of targets
    scratch: tl.tensor,  # lines of BATCH values: each layer's activations and deltas, then the outputs
    inputs: tl.tensor,
    input_starts: tl.tensor,
    input_unit: tl.tensor,
    targets: tl.tensor,
    schedule: tl.tensor,  # [splits, steps from `start` to `stop` inclusive, BATCH]: rows, or -1
    stored_width: tl.tensor,
    input_count: tl.tensor,  # with the column of ones
    split_stride: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    steps_per_epoch: tl.tensor,
    size: tl.tensor,
    last_size: tl.tensor,
    S: Shape,
    RULES: tl.constexpr,
) -> None:
    record = records + 5 * tl.program_id(0)
    network, width, split = tl.load(record), tl.load(record + 1).to(tl.int32), tl.load(record + 2)
    program, is_stale = tl.load(programs + network), tl.load(stale + network)
    range_pointer = ranges + 3 * network
    lower, upper, scale = tl.load(range_pointer), tl.load(range_pointer + 1), tl.load(range_pointer + 2)

    extent = width * S.BATCH
    activations = scratch + tl.load(record + 3) * S.BATCH
    deltas = activations + S.DEPTH * extent
    outputs = deltas + S.DEPTH * extent
    hidden_size = stored_width * (stored_width + 1)
    first_size, later_size = stored_width * S.STRIDE, _count_later_weights(stored_width, S)
    hidden = later + network * later_size
    first_states += network * S.STATES * first_size
    later_states += network * S.STATES * later_size
    last = (hidden + (S.DEPTH - 1) * hidden_size, S.OUTPUTS, width, S.OUTPUTS, stored_width)
    inputs += tl.load(input_starts + split) * (S.STRIDE * (1 + S.ACCURATE))
    input_layer = (first + network * stored_width * S.STRIDE, width, inputs, input_unit, activations, deltas)
    targets += tl.load(record + 4) * S.OUTPUTS

    for step in tl.range(start, stop, disable_licm=True):  # hoisted addresses would fill the registers
        rows = schedule + (split * split_stride + step - start) * S.BATCH
        if S.BATCH != S.ROW_TILE or is_stale != 0:
            first_layer.forward(input_layer, rows, scale, S)
        tl.debug_barrier()
        # Both loops over the layers are unrolled: with `range`, the compiled code is wrong from depth 3 on.
        for level in tl.static_range(S.DEPTH - 1):
            layer = (hidden + level * hidden_size, width, width, stored_width, stored_width)
            sources = activations + level * extent
            later_layers.forward(layer, sources, sources + extent, S, S.LATER_UNIT_TILE, S.ACTIVATION)
            tl.debug_barrier()
        top = (S.DEPTH - 1) * extent
        later_layers.forward(last, activations + top, outputs, S, S.OUTPUT_TILE, "linear")
        tl.debug_barrier()

        count = tl.where((step + 1) % steps_per_epoch == 0, last_size, size)
        later_layers.compute_output_deltas(outputs, targets, rows, 1.0 / count, S)
        tl.debug_barrier()

        row = table + (network * window + step % window) * (1 + S.NUMBERS)
        rule = load_rule(program, row, lower, upper, S.NUMBERS)
        state_ref = (later_states + (S.DEPTH - 1) * hidden_size, later_size)
        bounds = later_layers.backward(
            last,
            state_ref,
            outputs,
            activations + top,
            deltas + top,
            rule,
            empty_range(),
            S,
            RULES,
            S.OUTPUT_TILE,
        )
        tl.debug_barrier()
        for reverse_index in tl.static_range(S.DEPTH - 1):
            index = S.DEPTH - 2 - reverse_index
            layer = (hidden + index * hidden_size, width, width, stored_width, stored_width)
            state_ref = (later_states + index * hidden_size, later_size)
            sources, delta = activations + index * extent, deltas + index * extent
            bounds = later_layers.backward(
                layer, state_ref, delta + extent, sources, delta, rule, bounds, S, RULES, S.LATER_UNIT_TILE
            )
            tl.debug_barrier()
        first_range = first_layer.update_weights(
            input_layer, (first_states, first_size), rows, scale, rule, input_count, S, RULES
        )
        lower, upper = tl.minimum(bounds[0], first_range[0]), tl.maximum(bounds[1], first_range[1])
        next_scale = first_layer.compute_weight_scale(first_range)
        is_stale = first_layer.is_scale_invalid(scale, next_scale).to(tl.int32)
        scale = next_scale
        tl.debug_barrier()

    tl.store(range_pointer, lower)
    tl.store(range_pointer + 1, upper)
    tl.store(range_pointer + 2, scale)
    tl.store(stale + network, is_stale)
