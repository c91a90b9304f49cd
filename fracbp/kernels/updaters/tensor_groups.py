"""Groups tensors that one kernel can update, and computes their weight range across devices and ranks."""

import math
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter, not_
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

PLAIN_TENSOR_TYPES = {Parameter, Tensor}
Column = list[Tensor]
WeightRange = tuple[Tensor, Tensor]  # scalar (lower, upper), or (∞, −∞) if no weight is finite
_get_device, _get_dtype = attrgetter("device"), attrgetter("dtype")


class TensorGroup(NamedTuple):
    """A table with a row per parameter. The columns are the weights, the gradients, and each state.

    A column has one device and one dtype. If `is_flat`, all columns share the device, and every tensor is
    dense in memory and has its weight's layout, so that it can be read as a vector.
    """

    columns: list[Column]
    step_counts: Column  # including the current step; empty if the optimizer stores none
    is_flat: bool = False

    @property
    def weights(self) -> Column:
        return self.columns[0]

    def select_rows(self, indices: Sequence[int]) -> "TensorGroup":
        columns = [[column[row] for row in indices] for column in self.columns]
        return TensorGroup(
            columns, [self.step_counts[row] for row in indices] if self.step_counts else [], self.is_flat
        )


class Updater(Protocol):
    def compute_range(self) -> WeightRange:
        """Return the minimum and maximum finite weight of the tensor group."""

    def step(self, lr: Tensor | float, weight_range: WeightRange | None) -> None:
        """Update weights and state in place. `weight_range` is the whole model's, if the rule reads it."""


def get_compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "device_mesh")  # a DTensor, whose module is slow to import


def get_local_shard(tensor: Any, weight: Any) -> Tensor:
    """Return this rank's shard. With tensor parallelism, `tensor` and `weight` may differ in placement."""
    if not is_sharded(tensor):
        return tensor
    if tensor.placements != weight.placements:
        tensor = tensor.redistribute(placements=weight.placements)
    return tensor.to_local()


def group_tensors(columns: list[Column], counts: Column) -> list[TensorGroup]:
    """Partition the rows into groups of this rank's shards, and drop empty tensors."""
    weights = columns[0]
    if not weights:
        return []
    is_plain = _is_plain(columns)
    if not is_plain:
        columns = [list(map(get_local_shard, column, weights)) for column in columns]
        is_plain = _is_plain(columns)
    if is_plain and not torch.compiler.is_compiling() and _is_one_flat_group(columns):
        return [TensorGroup(columns, counts, is_flat=True)]
    rows_by_key: dict[tuple[Any, ...], list[int]] = {}
    for index, row in enumerate(zip(*columns, strict=True)):
        if row[0].numel():
            key = (_is_flat(row), row[0].device, *[tensor.dtype for tensor in row])
            rows_by_key.setdefault(key, []).append(index)
    return [TensorGroup(columns, counts, key[0]).select_rows(rows) for key, rows in rows_by_key.items()]


def _is_plain(columns: list[Column]) -> bool:
    """Return whether no weight or gradient is a tensor subclass. State has the type of its weight."""
    return {*map(type, columns[0]), *map(type, columns[1])} <= PLAIN_TENSOR_TYPES


def _is_one_flat_group(columns: list[Column]) -> bool:
    """Check the common case by column: on a GPU, per-tensor Python code dominates the step time."""
    weights = columns[0]
    sizes, devices = list(map(Tensor.numel, weights)), [weights[0].device] * len(weights)
    contiguous = list(map(Tensor.is_contiguous, weights))
    for column in columns:
        if list(map(_get_device, column)) != devices or len(set(map(_get_dtype, column))) > 1:
            return False
    for column in columns[1:]:
        if list(map(Tensor.numel, column)) != sizes or list(map(Tensor.is_contiguous, column)) != contiguous:
            return False
    other_rows = () if all(contiguous) else compress(zip(*columns, strict=True), map(not_, contiguous))
    return all(sizes) and all(map(_is_flat, other_rows))


def _is_flat(row: tuple[Tensor, ...]) -> bool:
    if torch.compiler.is_compiling():
        return False  # the compiler does its own fusing and tiling
    if not PLAIN_TENSOR_TYPES.issuperset(map(type, row)):
        return False  # a subclass may keep its values elsewhere
    weight = row[0]
    if any(tensor.numel() != weight.numel() or tensor.device != weight.device for tensor in row):
        return False
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last_3d):
        if weight.is_contiguous(memory_format=layout):
            return all(tensor.is_contiguous(memory_format=layout) for tensor in row)
    return False


def compute_finite_range(weights: Tensor) -> WeightRange:
    """Return the range of the finite `weights`. A non-finite bound would propagate to every weight."""
    # Reading the values saves two passes. On an accelerator, it would synchronise with the host.
    if weights.is_cpu and not torch.compiler.is_compiling():
        lower, upper = weights.aminmax()
        if math.isfinite(lower.item()) and math.isfinite(upper.item()):
            return lower, upper
    finite = weights.nan_to_num(math.inf, math.inf, math.inf)
    return finite.amin(), finite.nan_to_num_(posinf=-math.inf).amax()


def merge_ranges(ranges: list[WeightRange]) -> WeightRange:
    """Return the union of `ranges`, on an accelerator if any of them is."""
    if len(ranges) == 1:
        return ranges[0]
    if not ranges:
        return torch.tensor(math.inf), torch.tensor(-math.inf)
    device = next((lower for lower, _ in ranges if not lower.is_cpu), ranges[0][0]).device
    lowers, uppers = (torch.stack([x.to(device) for x in bounds]) for bounds in zip(*ranges, strict=True))
    return lowers.amin(), uppers.amax()


def all_reduce_range(local_range: WeightRange, groups: list[dict[str, Any]]) -> WeightRange:
    """Reduce over the meshes of the sharded parameters. Every rank must call it, even with empty shards."""
    sharded = [
        p for group in groups for p in group["params"] if type(p) not in PLAIN_TENSOR_TYPES and is_sharded(p)
    ]
    if not sharded:
        return local_range
    # One MAX reduction computes both bounds, in a dtype that all ranks share.
    weight_range = torch.stack([-local_range[0], local_range[1]]).double()
    for mesh in dict.fromkeys(param.device_mesh for param in sharded):
        weight_range = weight_range.to(mesh.device_type)
        for process_group in mesh.get_all_groups():
            torch.distributed.all_reduce(weight_range, torch.distributed.ReduceOp.MAX, process_group)
    return -weight_range[0], weight_range[1]
