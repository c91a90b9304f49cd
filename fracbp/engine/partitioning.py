"""Partitions one backend's trials into groups: cache-sized on a CPU, as large as memory allows on a GPU.

A bucket is a list of trials that are compatible, so that any of them may share a group.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, groupby

import torch

from fracbp.config.trial import Trial
from fracbp.data.loading import has_random_items, load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.data.task_data import count_task_rows
from fracbp.engine.cost_model import (
    MIN_CPU_BATCHED_COUNT,
    count_inputs,
    count_layout_bytes,
    count_step_values,
    count_steps,
    count_weights,
    estimate_peak_bytes,
    estimate_seconds,
    get_dtype,
    get_inspection,
    get_item_layout,
    get_max_width,
    has_flat_update,
    has_large_first_layer,
    is_small_module,
    supports_dense_backends,
)
from fracbp.engine.trial_group import get_trial_rule
from fracbp.engine.update import get_rule_batch_key
from fracbp.kernels.tracing import trace_rule

MIN_GROUP_SECONDS = 0.03  # a group with less work spends most of its time in Python, under the GIL
MAX_GROUP_WEIGHTS = 2**23  # per group, in which every model is allocated the size of the largest
_MIN_MODELS_PER_BATCH = 8  # with this many models, laying out their batches is a small part of the work
_MAX_PARTS_PER_CORE = 4  # a bucket is split no finer than a core's work divided by this
_OPERATION_SECONDS = 1.2e-10  # per operation of a rule and per weight


def balance_among_cores(trials: Sequence[Trial], workers: int) -> list[list[Trial]]:
    """Group `trials`, which take one core each, into equal loads for `workers` cores."""
    buckets = group_by_key((trial, get_batch_key(trial)) for trial in sorted(trials, key=_get_sort_key))
    costs = [list(map(_estimate_kernel_seconds, bucket)) for bucket in buckets]
    total = sum(map(sum, costs))
    trial_groups = []
    for bucket, bucket_costs in zip(buckets, costs, strict=True):
        work = sum(bucket_costs)
        max_parts = math.ceil(_MAX_PARTS_PER_CORE * workers * work / total)
        busy_count = min(workers, max_parts, max(1, int(work / MIN_GROUP_SECONDS)))
        weight_count = len(bucket) * max(map(count_weights, bucket))
        needed = max(_count_groups_for_data(bucket), weight_count / MAX_GROUP_WEIGHTS)
        rounds = math.ceil(needed / busy_count)
        has_many_models = len(bucket) >= 2 * busy_count * _MIN_MODELS_PER_BATCH
        is_large = has_many_models and work >= 20 * busy_count * MIN_GROUP_SECONDS
        if busy_count > 1 and is_large:  # a second round compensates for errors in the costs
            rounds = max(rounds, 2)
        trial_groups += _split_by_cost(bucket, bucket_costs, rounds * busy_count)
    return trial_groups


def _estimate_kernel_seconds(trial: Trial) -> float:
    operations = len(trace_rule(get_trial_rule(trial)).program.per_weight)
    rule_seconds = _OPERATION_SECONDS * operations * count_weights(trial) * count_steps(trial)
    return estimate_seconds(trial) + rule_seconds


def _split_by_cost(trials: list[Trial], costs: list[float], count: int) -> list[list[Trial]]:
    """Split `trials` into `count` runs of about equal cost, assigning each trial by its midpoint."""
    if count >= len(trials):
        return [[trial] for trial in trials]
    part_cost = sum(costs) / count
    parts = [int((end - cost / 2) / part_cost) for end, cost in zip(accumulate(costs), costs, strict=True)]
    runs = groupby(zip(parts, trials, strict=True), key=lambda pair: pair[0])
    return [[trial for _, trial in run] for _, run in runs]


CPU_GROUP_VALUES = 600_000  # weights and activations of one step
CPU_CALL_VALUES = 40_000  # the call overhead of a step equals the work on this many values
CPU_DATA_BYTES = 2**27
GPU_CALL_VALUES = 4_000_000
GPU_MEMORY_FRACTION = 0.5


def _count_groups_for_data(bucket: list[Trial]) -> float:
    """Return the number of CPU groups needed for each group's data to fit, at most one per split."""
    splits = len({trial.split for trial in bucket})
    return min(splits, splits * _estimate_split_bytes(bucket[0]) / CPU_DATA_BYTES)


def group_by_key(keyed: Iterable[tuple[Trial, Hashable]]) -> list[list[Trial]]:
    groups = defaultdict(list)
    for trial, key in keyed:
        groups[key].append(trial)
    return list(groups.values())


def get_batch_key(trial: Trial) -> Hashable:
    """Return a key that is equal for trials that can share batches. Only an integer width can be padded."""
    paddable = supports_dense_backends(trial) and isinstance(trial.model.hidden, int)
    return (
        trial.data,
        tuple(map(len, get_split_indices(trial.data, trial.split))),
        (trial.model.depth, trial.model.activation) if paddable else trial.model,
        (trial.model.bins, count_inputs(trial)),
        trial.role,
        replace(trial.train, warmup=0),
    )


def get_group_key(trial: Trial, device: torch.device) -> Hashable:
    """Return a key that is equal for MLPs that may share a group on `BatchedBackend`."""
    key = get_batch_key(trial), get_rule_batch_key(get_trial_rule(trial))
    if device.type == "cpu" and has_large_first_layer(trial):  # another split or width would not speed it up
        return key, trial.split, trial.model.hidden
    return key


def _estimate_split_bytes(trial: Trial) -> int:
    """Return the bytes that one more split adds: its scaled rows, and their copy in the trial group."""
    if trial.task is not None:
        return 2 * count_layout_bytes(get_item_layout(trial))
    dataset = load_dataset(trial.data)
    copies_inputs = dataset.standardise or trial.model.bins or trial.train.batch_size == "full"
    columns = dataset.outputs + (count_inputs(trial) if copies_inputs or has_random_items(trial.data) else 0)
    return 3 * len(dataset.inputs) * columns * get_dtype(trial).itemsize


def _get_sort_key(trial: Trial) -> tuple[float, ...]:
    """Return a key that orders trials by split, which fixes their batches, and then by width."""
    split = trial.split
    return split.seed, split.fold, split.validation, get_max_width(trial)


def split_buckets(
    buckets: list[list[Trial]], device: torch.device, workers: int, padding: int | None = None
) -> list[list[Trial]]:
    """Split `buckets` into groups with at most `padding` padded values (default: a step's call overhead)."""
    padding = padding or (CPU_CALL_VALUES if device.type == "cpu" else GPU_CALL_VALUES)
    bands = [band for bucket in buckets for band in _split_by_width(bucket, padding)]
    band_workers = max(1, workers // len(bands)) if bands else 1
    return [
        trial_group
        for band in bands
        for trial_group in _split_band(sorted(band, key=_get_sort_key), device, band_workers)
    ]


def _split_by_width(bucket: list[Trial], padding: int) -> Iterator[list[Trial]]:
    """Yield runs of widths, each as long as padding to its greatest width adds at most `padding` values."""
    by_width = defaultdict(list)
    for trial in bucket:
        by_width[get_max_width(trial)].append(trial)
    band: list[Trial] = []
    padded_values = 0
    for _, peers in sorted(by_width.items(), reverse=True):
        widest = band[0] if band else peers[0]
        padded_values += len(peers) * (count_step_values(widest) - count_step_values(peers[0]))
        if padded_values > padding:
            yield band
            band, padded_values = [], 0
        band += peers
    yield band


def _split_band(band: list[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
    widest = max(band, key=get_max_width)
    values = len(band) * count_step_values(widest)
    splits = len({trial.split for trial in band})
    data_bytes = splits * _estimate_split_bytes(widest)
    if device.type == "cpu":
        needed = max(values / CPU_GROUP_VALUES, _count_groups_for_data(band))
        busy_count = min(workers, max(1, values // (2 * CPU_CALL_VALUES)))
    else:
        available_bytes = GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
        needed = (len(band) * estimate_peak_bytes(widest) + data_bytes) / available_bytes
        busy_count = min(workers, max(1, values // GPU_CALL_VALUES))
    count = min(len(band), math.ceil(needed / busy_count) * busy_count)
    split_runs = [list(run) for _, run in groupby(band, lambda trial: trial.split)]
    if (
        len(split_runs) % count
        and len(set(map(len, split_runs))) == 1
        and len(split_runs[0]) >= 4 * count
        and data_bytes < CPU_DATA_BYTES
    ):
        # Take an equal part of every split, since runs of unequal length cannot share their batches.
        parts = zip(*(_split_evenly(run, count) for run in split_runs), strict=True)
        return [list(chain(*runs)) for runs in parts]
    return _split_evenly(band, count)


def _split_evenly(trials: list[Trial], count: int) -> list[list[Trial]]:
    return [trials[part * len(trials) // count : (part + 1) * len(trials) // count] for part in range(count)]


CPU_MODULE_GROUP_VALUES = 4_000_000  # more exceed the cache, and save no more call overhead
CPU_SHARED_READS_BYTES = 2**31  # per group of networks that share their reads
MIN_SPLIT_MODULE_COUNT = 8  # a group is divided among workers only if each part keeps this many networks


def group_modules(trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
    """Group modules of one shape where that saves calls or reads. Any other has a group of its own."""
    ordered = sorted(trials, key=_get_sort_key)
    buckets = group_by_key((trial, _get_module_key(trial, device)) for trial in ordered)
    bucket_workers = max(1, workers // len(buckets)) if buckets else 1
    trial_groups = []
    for bucket in buckets:
        first, busy_count = bucket[0], min(bucket_workers, max(1, len(bucket) // MIN_SPLIT_MODULE_COUNT))
        network_bytes = len(bucket) * estimate_peak_bytes(first)
        if device.type == "cuda":
            data_bytes = len({trial.split for trial in bucket}) * _estimate_split_bytes(first)
            available_bytes = GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
            needed, busy_count = (network_bytes + data_bytes) / available_bytes, bucket_workers
        elif _shares_reads(first):  # each further group reads the data again
            needed, busy_count = network_bytes / CPU_SHARED_READS_BYTES, 1
        elif len(bucket) < MIN_CPU_BATCHED_COUNT:
            needed = len(bucket)
        else:
            needed = max(
                len(bucket) * count_step_values(first) / CPU_MODULE_GROUP_VALUES,
                _count_groups_for_data(bucket),
            )
        trial_groups += _split_evenly(bucket, min(len(bucket), math.ceil(needed / busy_count) * busy_count))
    return trial_groups


def _shares_reads(trial: Trial) -> bool:
    """Return whether reading a batch runs the data set's own code."""
    if trial.task is None:
        return has_random_items(trial.data)
    return trial.task.definition.data is not None and get_item_layout(trial) is None


def _get_module_key(trial: Trial, device: torch.device) -> Hashable:
    is_batched = is_small_module(trial) or (
        device.type == "cuda" and get_inspection(trial).properties.is_static
    )
    if not (is_batched or _shares_reads(trial)):
        return trial
    key: Hashable
    if trial.task is None:
        key = (
            get_batch_key(trial),
            trial.split.seed if _shares_reads(trial) and device.type == "cpu" else None,
        )
    else:
        rows = tuple(count_task_rows(trial.task, trial.split).values())
        batches = get_item_layout(trial) or (trial.split if trial.task.definition.data is not None else None)
        key = (trial.data, trial.model, trial.role, replace(trial.train, warmup=0), rows), batches
    key = key, trial.reference
    if _shares_reads(trial):
        return key
    return key, get_rule_batch_key(get_trial_rule(trial)) if has_flat_update(trial) else trial.optimizer.name
