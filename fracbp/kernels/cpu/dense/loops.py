"""The entry points that Python calls. Models are processed sequentially, so none affects another.

`stores` holds the address of each model's `BatchStore`.
"""

import math

import numpy as np

from fracbp.kernels.cpu.dense.activations import fill_floats, pad_to_lanes
from fracbp.kernels.cpu.dense.records import (
    BACKWARD,
    FORWARD,
    LOSS,
    BatchRecord,
    BatchStore,
    Block,
    LayerRecord,
    ModelRecord,
    NetworkPlan,
    UpdateRecord,
)
from fracbp.kernels.cpu.memory import (
    Pointer,
    as_doubles,
    as_floats,
    as_int32s,
    call,
    extend_range,
    flush_denormals,
    offset,
    read_record,
    restore_denormals,
)
from fracbp.kernels.cpu.vectors import jit_inline


def train_models(
    models: int, updates: int, stores: Pointer, count: int, first_batch: int, first_step: int, steps: int
) -> None:
    """Train each model for `steps` steps from table row `first_step`, cycling through its batches.

    `models` and `updates` are the addresses of `count` `ModelRecord`s and `UpdateRecord`s. `plan.propagate`
    is `passes.propagate` or `one_output.propagate`, and `rule_source` generates `update.rule`.
    """
    mode = flush_denormals()
    for i in range(count):
        model, update = read_record(ModelRecord, models, i), read_record(UpdateRecord, updates, i)
        if not update.rule:
            continue
        plan, store = read_record(NetworkPlan, model.plan, 0), read_record(BatchStore, stores[i], 0)
        weights, weight_range = as_floats(model.weights), as_floats(plan.totals + 8)
        fill_floats(as_floats(plan.gradient), plan.size, 0.0)
        weight_range[0], weight_range[1] = math.inf, -math.inf
        if update.reads_range:
            extend_range(weight_range, weights, plan.size)
        for step in range(steps):
            batch = read_record(BatchRecord, store.batches, (first_batch + step) % store.batch_count)
            scale = np.float32(1 / batch.rows)
            for block in range(batch.first_block, batch.stop_block):
                call(plan.propagate, (model.plan, weights, store.blocks, block, scale, FORWARD | BACKWARD))
            _apply_rule(plan, update, batch, first_step + step, weights, weight_range)
    restore_denormals(mode)


@jit_inline
def _apply_rule(
    plan: NetworkPlan,
    update: UpdateRecord,
    batch: BatchRecord,
    step: int,
    weights: Pointer,
    weight_range: Pointer,
) -> None:
    """Apply the rule, zero the gradient, and store the new range in `weight_range`."""
    coefficients = offset(as_floats(update.coefficients), step * update.coefficient_stride)
    lr, min_weight, max_weight = as_floats(update.lr_table)[step], weight_range[0], weight_range[1]
    weight_range[0], weight_range[1] = math.inf, -math.inf
    units, runs = read_record(LayerRecord, plan.layers, 0).units, as_int32s(batch.runs)
    run_count = batch.run_count if update.skips_zero_inputs else 1
    range_out = weight_range if update.reads_range else as_floats(0)
    previous_stop = 0
    for run in range(run_count):
        start = runs[2 * run] * units if update.skips_zero_inputs else 0
        # The last run holds the bias, and the later layers follow it.
        stop = runs[2 * run + 1] * units if run < run_count - 1 else plan.size
        if update.reads_range and previous_stop < start:
            extend_range(weight_range, offset(weights, previous_stop), start - previous_stop)
        call(update.rule, (update.buffers, start, stop, coefficients, lr, min_weight, max_weight, range_out))
        gradient = as_floats(plan.gradient)
        for index in range(start, stop):
            gradient[index] = 0.0
        previous_stop = stop


def evaluate_models(
    models: int, stores: Pointer, count: int, losses: int, predictions: Pointer, stride: int
) -> None:
    """Add each loss to `losses`. If `stride` > 0, also set `predictions` [models, outputs, stride]."""
    mode = flush_denormals()
    for i in range(count):
        model, store = read_record(ModelRecord, models, i), read_record(BatchStore, stores[i], 0)
        plan, weights = read_record(NetworkPlan, model.plan, 0), as_floats(model.weights)
        loss, outputs = as_doubles(plan.totals), as_floats(plan.outputs)
        loss[0] = as_doubles(losses)[i]
        for index in range(read_record(BatchRecord, store.batches, store.batch_count - 1).stop_block):
            call(plan.propagate, (model.plan, weights, store.blocks, index, np.float32(1), FORWARD | LOSS))
            block = read_record(Block, store.blocks, index)
            for output in range(store.outputs if stride else 0):
                target = offset(predictions, (i * store.outputs + output) * stride + block.first_row)
                for row in range(block.rows):
                    target[row] = outputs[output * pad_to_lanes(block.rows) + row]
        as_doubles(losses)[i] = loss[0]
    restore_denormals(mode)


def run_leapfrog(
    model_address: int, store_address: int, count: int, position: Pointer, momentum: Pointer, steps: Pointer,
    prior: Pointer, precisions: Pointer,
) -> None:  # fmt: skip
    """Advance one chain in place by `count` leapfrog steps, in the model's memory. See `CompiledLeapfrog`."""
    mode = flush_denormals()
    model, store = read_record(ModelRecord, model_address, 0), read_record(BatchStore, store_address, 0)
    plan = read_record(NetworkPlan, model.plan, 0)
    weights, gradient = as_floats(model.weights), as_floats(plan.gradient)
    for index in range(plan.size):
        weights[index] = position[index]
    for step in range(count + 1):
        _compute_gradient(model, plan, store, precisions)
        fraction = np.float32(0.5 if step == 0 or step == count else 1.0)
        for index in range(plan.size):
            momentum[index] -= fraction * steps[index] * (gradient[index] + prior[index] * weights[index])
        if step < count:
            for index in range(plan.size):
                weights[index] += steps[index] * momentum[index]
    for index in range(plan.size):
        position[index] = weights[index]
    restore_denormals(mode)


@jit_inline
def _compute_gradient(model: ModelRecord, plan: NetworkPlan, store: BatchStore, precisions: Pointer) -> None:
    """Compute the gradient of the loss summed over one batch, with each target weighted by `precisions`."""
    batch = read_record(BatchRecord, store.batches, 0)
    weights, errors = as_floats(model.weights), as_floats(plan.errors)
    fill_floats(as_floats(plan.gradient), plan.size, 0.0)
    for index in range(batch.stop_block):
        call(plan.propagate, (model.plan, weights, store.blocks, index, np.float32(1), FORWARD))
        block = read_record(Block, store.blocks, index)
        for output in range(store.outputs):
            row_precisions = offset(precisions, output * batch.rows + block.first_row)
            for row in range(block.rows):
                errors[output * pad_to_lanes(block.rows) + row] *= row_precisions[row]
        call(plan.propagate, (model.plan, weights, store.blocks, index, np.float32(1), BACKWARD))
