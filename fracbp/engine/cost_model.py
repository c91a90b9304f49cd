"""Counts a trial's rows, steps and weights, and estimates its memory and time from them."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from fracbp.caching import cache_per_call
from fracbp.config.model import MAX_HIDDEN
from fracbp.config.trial import TrainSpec, Trial
from fracbp.data.loading import has_random_items, load_dataset
from fracbp.data.prepared import get_bins, get_split_indices, prepare_split
from fracbp.data.task_data import Batch, BatchReader, count_task_rows, describe_tensors, split_task_data
from fracbp.models.building import Signature
from fracbp.models.inspection import Inspection, ModelProbe, inspect_module
from fracbp.models.losses import select_head
from fracbp.models.mlp import Sizes, count_parameters
from fracbp.models.objectives import Objective, SupervisedObjective, TaskObjective
from fracbp.rules.analysis import get_analysis, is_elementwise
from fracbp.rules.factory import get_rule

_COPY_COUNT = 8  # of weights and activations: the gradient, temporaries, the average and the best
_CLASS_BUFFER_COUNT = 2  # an estimate of a `torch.optim` class's buffers per weight
_MAX_PROBE_ROWS = 128
MAX_RESIDENT_BYTES = 2**30  # of a task's training set; a larger one is read batch by batch
MAX_SMALL_STEP_VALUES = 400_000
MIN_CPU_BATCHED_COUNT = 3  # a step under `vmap` has the call overhead of two or three plain steps
LARGE_FIRST_LAYER = 4096  # from this many weights, memory traffic costs more than call overhead

# Times on one CPU core.
_PRODUCT_SECONDS, _DENSE_VALUE_SECONDS = 2.5e-11, 1e-9
_MODULE_STEP_SECONDS, _MODULE_VALUE_SECONDS = 2e-4, 5e-9


def supports_dense_backends(trial: Trial) -> bool:
    """Return whether an elementwise rule trains an MLP on fixed rows, as closed forms and kernels need."""
    train = trial.train
    has_fixed_rows = not train.augments and not has_random_items(trial.data)
    is_plain = not (train.max_grad_norm or train.label_smoothing or train.param_groups or train.uses_autocast)
    is_dense = trial.model.name == "mlp" and has_fixed_rows and is_plain
    return is_dense and is_elementwise(get_rule(trial.optimizer))


def get_dtype(trial: Trial) -> torch.dtype:
    return getattr(torch, trial.train.dtype)


def count_inputs(trial: Trial) -> int:
    """Return the number of input features, including those that `model.bins` adds."""
    bins = trial.model.bins
    bin_count = len(get_bins(trial.data, trial.split.seed, bins).column) if bins else 0
    return load_dataset(trial.data).inputs.shape[1] + bin_count


def get_signature(trial: Trial) -> Signature:
    if trial.model.bins:
        return Signature((count_inputs(trial),), load_dataset(trial.data).outputs)
    return Signature.from_dataset(load_dataset(trial.data))


@dataclass(frozen=True)
class SharedTrial:
    """A cache key that stands for all trials with equal `settings`, and carries the first of them."""

    settings: tuple[object, ...]
    trial: Trial = field(compare=False)


def get_objective(trial: Trial) -> Objective:
    if trial.task is not None:
        return TaskObjective(trial.model, trial.task, trial.train.uses_autocast)
    head = select_head(load_dataset(trial.data), trial.train.loss)
    return SupervisedObjective(
        trial.model, get_signature(trial), head, trial.train.label_smoothing, trial.train.uses_autocast
    )


def get_probe(trial: Trial) -> ModelProbe:
    """Return the trial's model with a batch of its training set. All seeds share one probe."""
    row_count = get_batch_size(trial) if trial.task else min(get_batch_size(trial), _MAX_PROBE_ROWS)
    signature = None if trial.task else get_signature(trial)
    shared = SharedTrial((trial.data, signature, trial.train.dtype, row_count), trial)
    return _create_probe(
        get_objective(trial), shared, row_count, trial.train.max_grad_norm, trial.train.param_groups
    )


@cache_per_call
def _create_probe(
    objective: Objective, shared: SharedTrial, row_count: int, max_grad_norm: float | None, param_groups: Any
) -> ModelProbe:
    batch = _load_batch(shared, row_count)
    if isinstance(objective, SupervisedObjective):
        batch = objective.signature.reshape_inputs(batch[0]), batch[1]
    train = TrainSpec(max_grad_norm=max_grad_norm, param_groups=param_groups)
    return ModelProbe(objective, batch, row_count, get_dtype(shared.trial), train)


@cache_per_call
def _load_batch(shared: SharedTrial, row_count: int) -> Batch:
    trial, cpu = shared.trial, torch.device("cpu")
    if trial.task is not None:
        rows = split_task_data(trial.task, trial.split)["train"]
        return BatchReader(trial.task, rows, trial.split.seed, get_dtype(trial), cpu).read(slice(row_count))
    prepared = prepare_split(trial.data, trial.split, get_dtype(trial), cpu, trial.model.bins)
    indices = prepared.rows["train"][:row_count]
    return prepared.inputs[indices], prepared.targets[indices]


def get_inspection(trial: Trial) -> Inspection:
    return inspect_module(get_probe(trial))


def get_item_layout(trial: Trial) -> Hashable:
    """Return the shapes of a task's training set, or None unless it is tensors that a device may hold."""
    assert trial.task is not None
    layout = describe_tensors(trial.task, trial.split)
    return layout if layout and count_layout_bytes(layout) <= MAX_RESIDENT_BYTES else None


def count_layout_bytes(layout: Any) -> int:
    return sum(shape.numel() * dtype.itemsize for shape, dtype in layout or ())


def has_flat_update(trial: Trial) -> bool:
    """Return whether one call can apply the trial's rule to the weights of many networks."""
    return is_elementwise(get_rule(trial.optimizer)) and not trial.train.param_groups


def is_small_module(trial: Trial) -> bool:
    """Return whether a step of the trial's module spends much of its time in calls, and not in arithmetic."""
    return count_step_values(trial) <= MAX_SMALL_STEP_VALUES and get_inspection(trial).properties.is_static


def is_launch_bound(trial: Trial) -> bool:
    """Whether a GPU would run the trial's steps, or its optimizer's, without a CUDA graph or a kernel."""
    if supports_dense_backends(trial):
        return False
    return not (has_flat_update(trial) and get_inspection(trial).properties.is_static)


def get_layer_sizes(trial: Trial) -> Sizes:
    """Return the sizes of an MLP's input, hidden and output layers."""
    return trial.model.get_layer_sizes(count_inputs(trial), load_dataset(trial.data).outputs)


def get_max_width(trial: Trial) -> int:
    """Return the width of the widest hidden layer, or 0 for a task's model without `hidden`."""
    hidden = trial.model.hidden or 0
    return hidden if isinstance(hidden, int) else max(hidden)


def find_max_width(trial: Trial, fits: Callable[[Trial], bool]) -> int:
    """Return the greatest `model.hidden` at which `fits` accepts `trial`, or 1 if it accepts none."""

    def is_too_wide(width: int) -> bool:
        return not fits(replace(trial, model=replace(trial.model, hidden=width)))

    return max(1, bisect_left(range(1, MAX_HIDDEN + 1), True, key=is_too_wide))


def round_to_tile(size: int) -> int:
    """Round `size` up to a tile size. A GPU's matrix products take powers of two from 16."""
    return max(16, 1 << (size - 1).bit_length())


def count_rows(trial: Trial, part: str) -> int:
    """Return the size of the `train`, `validation` or `test` set."""
    if trial.task is not None:
        return count_task_rows(trial.task, trial.split).get(part, 0)
    return len(getattr(get_split_indices(trial.data, trial.split), part))


def count_training_rows(trial: Trial) -> int:
    return count_rows(trial, "train")


def get_batch_size(trial: Trial) -> int:
    size = trial.train.batch_size
    return min(size, count_training_rows(trial)) if isinstance(size, int) else count_training_rows(trial)


def count_steps(trial: Trial) -> int:
    return trial.train.count_steps(-(-count_training_rows(trial) // get_batch_size(trial)))


def has_large_first_layer(trial: Trial) -> bool:
    inputs, units, *_ = get_layer_sizes(trial)
    return (inputs + 1) * units >= LARGE_FIRST_LAYER


def count_weights(trial: Trial) -> int:
    return (
        count_parameters(get_layer_sizes(trial))
        if trial.model.name == "mlp"
        else get_inspection(trial).parameter_count
    )


def count_step_values(trial: Trial) -> int:
    """Return the number of weights and activations that one step accesses."""
    per_row = (
        sum(get_layer_sizes(trial)[1:]) if trial.model.name == "mlp" else get_inspection(trial).values_per_row
    )
    return count_weights(trial) + get_batch_size(trial) * per_row


def count_step_products(trial: Trial) -> int:
    return count_weights(trial) * get_batch_size(trial)


def estimate_peak_bytes(trial: Trial) -> int:
    rule = get_rule(trial.optimizer)
    buffers = _CLASS_BUFFER_COUNT if rule is None else len(get_analysis(rule).state_names)
    # Each buffer exists twice: as the current state and as the next.
    values = _COPY_COUNT * count_step_values(trial) + 2 * buffers * count_weights(trial)
    return values * get_dtype(trial).itemsize


def estimate_seconds(trial: Trial) -> float:
    """Estimate the training time on one CPU core."""
    per_step = _PRODUCT_SECONDS * count_step_products(trial)
    if supports_dense_backends(trial):
        per_step += _DENSE_VALUE_SECONDS * count_step_values(trial)
    else:
        per_step += _MODULE_STEP_SECONDS + _MODULE_VALUE_SECONDS * count_step_values(trial)
    return count_steps(trial) * per_step
