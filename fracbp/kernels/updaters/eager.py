"""Updates a tensor group by calling the rule: on any device, in any dtype, and under `torch.compile`.

Large tensors are split into chunks that stay in the CPU cache during the rule's operations.
Small tensors are concatenated, to amortise the overhead of each operation.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# Private, but they concatenate and split in one call each, which saves 5% of a tiny model's step.
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from fracbp.errors import UserError
from fracbp.kernels.updaters.tensor_groups import (
    Column,
    TensorGroup,
    WeightRange,
    compute_finite_range,
    get_compute_dtype,
    merge_ranges,
)
from fracbp.rules import Rule, State, Step
from fracbp.rules.analysis import RuleAnalysis
from fracbp.rules.contract import check_result_shapes
from fracbp.torch_runtime import retain_freed_memory

CHUNK_SIZE_PER_THREAD = 1 << 18
MAX_CPU_CHUNK_SIZE = 1 << 20  # an upper limit, so that the allocator can retain the temporaries' memory
ACCELERATOR_CHUNK_SIZE = 1 << 24
SMALL_TENSOR_DIVISOR = 8  # tensors of at most 1/8 of a chunk are concatenated
ALIGNMENT = 32  # chunks start on a cache line


def update_in_place(
    rule: Rule,
    gradient: Tensor,
    weights: Tensor,
    state: State,
    step: Step,
    lr: Tensor | float,
    destinations: dict[str, Column],
    past_weight_keys: tuple[str, ...] = (),
    is_concatenated: bool = False,
) -> None:
    """Update `weights`, and write the next state into `destinations`: the tensors that `state` came from."""
    direction, next_state = rule.update(gradient, weights, dict(state), step)
    direction, alpha = (direction * lr, 1) if isinstance(lr, Tensor) else (direction, lr)
    if state and not is_concatenated:  # a result may alias the state, as when a history shifts
        addresses = None if torch.compiler.is_compiling() else set(map(Tensor.data_ptr, state.values()))
        results = direction, *[next_state[name] for name in state]
        direction, *values = [
            x if addresses and x.data_ptr() not in addresses else x.clone() for x in results
        ]
        next_state = dict(zip(state, values, strict=True))
    for name, column in destinations.items():
        value = next_state[name]
        if name in past_weight_keys:
            value = _keep_if_lr_is_zero(lr, value, state[name])
        _unflatten_into(column, value)
    weights.sub_(direction, alpha=alpha)


class EagerUpdater:
    def __init__(self, group: TensorGroup, analysis: RuleAnalysis) -> None:
        first = group.weights[0]
        self.analysis, self.device, self.dtype = analysis, first.device, get_compute_dtype(first.dtype)
        self.chunks = [(chunk, _flatten_tensors(chunk.weights)) for chunk in _create_chunks(group, analysis)]

    def compute_range(self) -> WeightRange:
        # In reverse order, so that the first chunks are still in the cache for `step`.
        ranges = [compute_finite_range(self._cast_tensor(weights)) for _, weights in self.chunks[::-1]]
        return merge_ranges(ranges)

    def step(self, lr: Tensor | float, weight_range: WeightRange | None) -> None:
        if isinstance(lr, Tensor):
            lr = lr.reshape(())
        elif torch.compiler.is_compiling():
            lr = torch.ones((), dtype=self.dtype, device=self.device) * lr  # or it becomes a constant
        if weight_range is not None:
            weight_range = self._cast_tensor(weight_range[0]), self._cast_tensor(weight_range[1])
        for chunk, weights in self.chunks:
            self._step_chunk(chunk, self._cast_tensor(weights), lr, weight_range)

    def _step_chunk(self, chunk: TensorGroup, weights: Tensor, lr: Tensor | float, bounds: Any) -> None:
        analysis = self.analysis
        _, gradients, *state_columns = chunk.columns
        columns = dict(zip(analysis.state_names, state_columns, strict=True))
        state = {name: self._cast_tensor(_flatten_tensors(column)) for name, column in columns.items()}
        count: Any = self._cast_tensor(_get_step_count(chunk)) if chunk.step_counts else None
        step = Step(count, analysis.total, lambda: _get_bound(bounds, 0), lambda: _get_bound(bounds, 1))
        gradient = self._cast_tensor(_flatten_tensors(gradients))
        keys, is_concatenated = analysis.past_weight_keys, len(chunk.weights) > 1
        update_in_place(analysis.rule, gradient, weights, state, step, lr, columns, keys, is_concatenated)
        _unflatten_into(chunk.weights, weights)

    def _cast_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.dtype == self.dtype and tensor.device == self.device:
            return tensor  # several times faster than `to`
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else tensor.dtype)


@dataclass(frozen=True)
class _CheckedRule(Rule):
    """Guards a rule that is not elementwise, whose results no probe has seen at the real shapes."""

    rule: Rule

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        try:
            direction, next_state = self.rule.update(gradient, weights, dict(state), step)
        except torch.linalg.LinAlgError:
            if all(tensor.float().square().sum().isfinite() for tensor in (gradient, weights)):
                raise
            # A diverged model, as tuning produces, makes a decomposition raise where arithmetic gives NaN.
            direction, next_state = torch.full_like(weights, torch.nan), state
        check_result_shapes(self.rule, weights, state, direction, next_state)
        # A result may be a slice or a transpose of a tensor that is about to be overwritten.
        storages = {tensor.untyped_storage().data_ptr() for tensor in (weights, *state.values())}
        direction, *values = (
            result.clone() if result.untyped_storage().data_ptr() in storages else result
            for result in (direction, *next_state.values())
        )
        return direction, dict(zip(next_state, values, strict=True))


def create_tensor_updater(group: TensorGroup, analysis: RuleAnalysis) -> EagerUpdater:
    """Return an updater that passes the only parameter of `group` to the rule in its real shape."""
    return EagerUpdater(group._replace(is_flat=False), replace(analysis, rule=_CheckedRule(analysis.rule)))


def _get_bound(weight_range: WeightRange | None, index: int) -> Tensor:
    if weight_range is None:
        raise UserError(
            "the rule reads step.least or step.greatest, and did not when the optimizer was created: "
            "make the controlling value a hyperparameter of the rule, or create a new optimizer"
        )
    return weight_range[index]


def _keep_if_lr_is_zero(lr: Tensor | float, new: Tensor, old: Tensor) -> Tensor:
    if isinstance(lr, Tensor):
        return torch.where(lr != 0, new, old)
    return new if lr else old


def _create_chunks(group: TensorGroup, analysis: RuleAnalysis) -> Iterator[TensorGroup]:
    weights = group.weights
    if not group.is_flat:
        yield from (group.select_rows([row]) for row in range(len(weights)))
        return
    limit = ACCELERATOR_CHUNK_SIZE
    if weights[0].is_cpu:
        limit = min(CHUNK_SIZE_PER_THREAD * torch.get_num_threads(), MAX_CPU_CHUNK_SIZE)
    # Concatenated tensors may have different step counts, and a rule cannot branch on several at once.
    max_small_size = 0 if analysis.has_branches else limit // SMALL_TENSOR_DIVISOR
    if sum(map(Tensor.numel, weights)) <= max_small_size:
        yield group
        return
    retain_freed_memory()
    small_rows: list[int] = []
    element_count = 0
    for row, weight in enumerate(weights):
        size = weight.numel()
        if size > max_small_size:
            yield from _split_parameter(group.select_rows([row]), limit)
            continue
        if element_count + size > limit:
            yield group.select_rows(small_rows)
            small_rows, element_count = [], 0
        small_rows.append(row)
        element_count += size
    if small_rows:
        yield group.select_rows(small_rows)


def _split_parameter(group: TensorGroup, limit: int) -> Iterator[TensorGroup]:
    """Split a group of one parameter into chunks of nearly equal length, at most about `limit`."""
    size = group.weights[0].numel()
    chunk_count = -(-size // limit)
    length = -(-size // (chunk_count * ALIGNMENT)) * ALIGNMENT
    vectors = [tensor.as_strided((size,), (1,)) for (tensor,) in group.columns]
    for parts in zip(*(vector.split(length) for vector in vectors), strict=True):
        yield TensorGroup([[part] for part in parts], group.step_counts, is_flat=True)


def _get_step_count(chunk: TensorGroup) -> Tensor:
    """Return the step count: a scalar, or one per weight if the tensors' counts may differ."""
    counts = chunk.step_counts
    if len(counts) == 1 or (counts[0].is_cpu and len(set(map(Tensor.item, counts))) == 1):
        return counts[0]
    return _flatten_tensors(list(map(Tensor.expand_as, counts, chunk.weights)))


def _flatten_tensors(tensors: Column) -> Tensor:
    return tensors[0] if len(tensors) == 1 else _flatten_dense_tensors(tensors)


def _unflatten_into(tensors: Column, concatenated: Tensor) -> None:
    if len(tensors) > 1:
        torch._foreach_copy_(tensors, _unflatten_dense_tensors(concatenated, tensors))
    elif concatenated is not tensors[0]:
        tensors[0].copy_(concatenated)
