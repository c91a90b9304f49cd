"""Applies compiled rules on a GPU. Each of the two memory layouts has its own pair of kernels.

`CudaUpdater` takes one model's separate tensors, and `StackedUpdater` takes blocks with a row per model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from fracbp.kernels.coefficients import CoefficientTable, Trace
from fracbp.kernels.cuda import optimizer, update
from fracbp.kernels.cuda.rules import compile_rule_function, compile_rule_switch
from fracbp.kernels.ir import Program
from fracbp.kernels.tracing import trace_rule
from fracbp.kernels.updaters.tensor_groups import TensorGroup, WeightRange
from fracbp.kernels.verification import KernelVerifier, matches_eager_updater
from fracbp.rules import Rule, State
from fracbp.rules.analysis import RuleAnalysis

RANGE_BLOCK, STEP_BLOCK = 8192, 1024
RANGE_WARPS, STEP_WARPS = 8, 4
DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}

# A kernel's code does not depend on tensor sizes, so small test tensors cover all of it: one smaller than a
# block, one with whole blocks and a remainder, and one that is not aligned.
TEST_SIZES = (3, RANGE_BLOCK + 5, STEP_BLOCK + 2)

VERIFIER = KernelVerifier("The optimizer's GPU kernel")


def supports_group(group: TensorGroup) -> bool:
    """Return whether the kernels, which do not validate addresses, can read the flat `group`."""
    weight, gradient, *state = (column[0] for column in group.columns)
    count_types = {(count.device, count.dtype) for count in group.step_counts}
    return (
        weight.dtype in DTYPES
        and gradient.dtype in DTYPES
        and all(tensor.dtype == torch.float32 for tensor in state)
        and count_types <= {(weight.device, torch.float32)}
    )


class CudaUpdater:
    def __init__(self, group: TensorGroup, analysis: RuleAnalysis, table: CoefficientTable) -> None:
        """The trace must use `count_in_kernel`: a CUDA graph increments the counts without the host."""
        self.group, self.analysis, self.table = group, analysis, table
        [trace], coefficients = table.traces, table.traces[0].formulas.coefficients
        self.function = compile_rule_function(trace.program)
        # The coefficient that the kernel replaces by the tensor's step count, or −1.
        self.count_column = coefficients.index("count") if "count" in coefficients else -1
        self.past_weight_mask = sum(1 << trace.state_names.index(key) for key in analysis.past_weight_keys)
        self.weights = group.weights
        self.device = self.weights[0].device
        self.sizes = tuple(map(Tensor.numel, self.weights))
        columns = [*group.columns, group.step_counts] if self.count_column >= 0 else group.columns
        self.addresses = [tuple(map(Tensor.data_ptr, column)) for column in columns]

    def get_variant_key(self, lr: Tensor | float) -> tuple[Any, ...]:
        """Return everything that the kernels are specialised for, which excludes tensor sizes."""
        dtypes = [column[0].dtype for column in self.group.columns]
        lr_type = (lr.dtype, lr.device) if isinstance(lr, Tensor) else None
        constants = self.count_column, self.past_weight_mask, self.analysis.reads_range
        return self.function.fn.__name__, *constants, lr_type, *dtypes

    def compute_range(self) -> WeightRange:
        with torch.cuda.device_of(self.weights[0]):
            lower = torch.full((), math.inf, dtype=torch.float32, device=self.device)
            upper = -lower
            table, block_count = self._get_table(self.addresses[:1], RANGE_BLOCK)
            weight = DTYPES[self.weights[0].dtype]
            optimizer.find_range[(block_count,)](
                table,
                len(self.sizes),
                lower,
                upper,
                weight,
                RANGE_BLOCK,
                num_warps=RANGE_WARPS,
                enable_fp_fusion=True,
            )
        return lower, upper

    def step(self, lr: Tensor | float, weight_range: WeightRange | None) -> None:
        lr_on_device = isinstance(lr, Tensor) and (not lr.is_cpu or lr.device == self.device)
        lower = upper = None
        if weight_range is not None and self.analysis.reads_range:
            lower, upper = (bound.to(self.device, torch.float32) for bound in weight_range)
        with torch.cuda.device_of(self.weights[0]):
            table, block_count = self._get_table(self.addresses, STEP_BLOCK)
            optimizer.step[(block_count,)](
                table,
                len(self.sizes),
                lower,
                upper,
                lr.to(self.device) if isinstance(lr, Tensor) and lr_on_device else float(lr),
                self.table.first_row or (0.0,),  # no empty tuple for Triton's launcher
                self.function,
                len(self.analysis.state_names),
                self.count_column,
                self.past_weight_mask,
                lower is not None,
                lr_on_device,
                DTYPES[self.weights[0].dtype],
                DTYPES[self.group.columns[1][0].dtype],
                STEP_BLOCK,
                num_warps=STEP_WARPS,
                enable_fp_fusion=True,
            )
        torch.autograd.graph.increment_version(self.weights)  # as an in-place operation would

    def _get_table(self, addresses: list[tuple[int, ...]], block: int) -> tuple[Tensor, int]:
        layout: tuple[Any, ...] = (self.device, block, self.sizes, *addresses)
        # A CUDA graph must own its table, which it uploads at each replay. A CPU means Triton's interpreter.
        if self.device.type != "cuda" or torch.cuda.is_current_stream_capturing():
            return _upload_table(*layout)
        return _get_cached_table(triton.runtime.driver.active.get_current_stream(self.device.index), layout)


def _upload_table(
    device: torch.device, block: int, sizes: tuple[int, ...], *addresses: tuple[int, ...]
) -> tuple[Tensor, int]:
    """Return the kernels' table of sizes and addresses on `device`, and the block count."""
    block_ends = list(accumulate(-(-size // block) for size in sizes))
    table = torch.from_numpy(np.fromiter(chain(block_ends, sizes, *addresses), np.int64))
    table = table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table
    return table, block_ends[-1]


@lru_cache(maxsize=1024)
def _get_cached_table(stream: int, layout: tuple[Any, ...]) -> tuple[Tensor, int]:
    """Cache a table per stream, which orders its upload and uses. Addresses rarely change."""
    return _upload_table(*layout)


def verify_updater(updater: CudaUpdater, lr: Tensor | float) -> bool:
    """Return whether the kernels match `EagerUpdater`. Each variant is verified once per device."""
    variant, device = updater.get_variant_key(lr), updater.device
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return VERIFIER.is_verified(variant, device)  # a captured check could not read its result

    def check() -> bool:
        create_updater = partial(CudaUpdater, analysis=updater.analysis, table=updater.table)
        return matches_eager_updater(create_updater, updater.analysis, updater.group, TEST_SIZES, lr)

    return VERIFIER.verify(variant, device, check)


TABLE_VALUES = 2**22
MAX_WINDOW_STEPS = 1024
TILE = 1024
SMALL_TILE, SMALL_TILE_MIN_STATES = 128, 16  # a thread holds all its weights' states at once
RANGE_PARTS = 256  # per network, whose minima and maxima are reduced in parallel


class StackedUpdater:
    """Applies `rules[i]` to row i of each block, in `step` or inside a training kernel.

    The rules have the same state names, and `programs` lists their distinct programs. `table` has the shape
    [models, window, 1 + coefficients], and row `step % window` holds that step's lr and coefficients.
    """

    def __init__(
        self,
        rules: Sequence[Rule],
        programs: tuple[Program, ...],
        total: int,
        compute_lrs: Callable[[Tensor], Tensor],  # from step counts to [models, counts]
        blocks: list[Tensor],
        padding: Sequence[Tensor],  # empty, or a mask of each block's unused entries
    ) -> None:
        self.blocks, self._compute_lrs, device = blocks, compute_lrs, blocks[0].device
        traces = list(map(trace_rule, rules))  # equal rules share a trace
        groups: dict[Trace, list[int]] = {}
        for index, trace in enumerate(traces):
            groups.setdefault(trace, []).append(index)
        self.state_names, self._coefficients = traces[0].state_names, CoefficientTable(list(groups), total)
        self.function = compile_rule_switch(programs)
        self.coefficient_count = max(program.coefficient_count for program in programs)
        positions = {trace: position for position, trace in enumerate(groups)}
        self._trace_indices = torch.tensor([positions[trace] for trace in traces], device=device)
        program_indices = [programs.index(trace.program) for trace in groups]
        self.programs = torch.tensor(program_indices, dtype=torch.int32, device=device)[self._trace_indices]

        columns = 1 + self.coefficient_count
        self.window = max(1, min(MAX_WINDOW_STEPS, TABLE_VALUES // (len(rules) * columns)))
        self.table = torch.zeros(len(rules), self.window, columns, dtype=torch.float32, device=device)
        self._first_step: int | None = None

        # Each stack is [models, state names, weights]. Without state, a kernel still needs an address.
        self.stacks = blocks
        if self.state_names:
            self.stacks = [x.new_empty(len(x), len(self.state_names), x.shape[1]) for x in blocks]
            for block, state in zip(blocks, self.get_states(), strict=True):
                for indices in groups.values():
                    for name, initial in rules[indices[0]].init(block[indices]).items():
                        state[name][indices] = initial.to(block)

        self.count = torch.zeros((), dtype=torch.int64, device=device)  # of the calls of `step`
        self._reads_range = any(program.reads_range for program in programs)
        self._ranges = blocks[0].new_empty(len(rules), 2, RANGE_PARTS)
        self._ranges[:, 0], self._ranges[:, 1] = torch.inf, -torch.inf
        self._is_padded, unused = int(bool(padding)), torch.zeros(1, dtype=torch.uint8, device=device)
        self._masks = [mask.view(torch.uint8) for mask in padding] or [unused] * len(blocks)

    def get_states(self) -> list[State]:
        return [{name: stack[:, i] for i, name in enumerate(self.state_names)} for stack in self.stacks]

    def iterate_spans(self, start: int, stop: int, max_length: int) -> Iterator[tuple[int, int]]:
        """Yield ranges of at most `max_length` steps, filling the table for each before it is yielded."""
        while start < stop:
            self.prepare_step(start)
            end = min(stop, start + max_length, (start // self.window + 1) * self.window)
            yield start, end
            start = end

    def prepare_step(self, step: int) -> None:
        """Fill the table in place for the window that contains `step`."""
        first_step = step - step % self.window
        if first_step == self._first_step:
            return
        self._first_step = first_step
        counts = torch.arange(first_step + 1, first_step + self.window + 1, dtype=torch.float64)
        tables = self._coefficients.tabulate(counts)
        padded = torch.zeros(len(tables), self.window, self.coefficient_count, dtype=torch.float32)
        for index, table in enumerate(tables):
            padded[index, :, : table.shape[1]] = table
        self.table[:, :, 0] = self._compute_lrs(counts.to(self.table.device))
        self.table[:, :, 1:] = padded.to(self.table.device)[self._trace_indices]

    def step(self, gradients: list[Tensor]) -> None:
        """Take the step after `count`, for which `prepare_step` must have run. A graph can capture it."""
        if self._reads_range:
            self._find_ranges()
        tile = SMALL_TILE if len(self.state_names) >= SMALL_TILE_MIN_STATES else TILE
        tensors = zip(self.blocks, gradients, self.stacks, self._masks, strict=True)
        for block, gradient, stack, mask in tensors:
            model_count, size = block.shape
            update.step[(model_count * triton.cdiv(size, tile),)](
                block,
                gradient.contiguous(),
                stack,
                mask,
                self._ranges,
                self.programs,
                self.table,
                self.count,
                size,
                self._is_padded,
                self.window,
                self.function,
                len(self.state_names),
                self.coefficient_count,
                RANGE_PARTS,
                tile,
                enable_fp_fusion=True,
            )
        self.count.add_(1)

    def _find_ranges(self) -> None:
        part_count = RANGE_PARTS // len(self.blocks)
        for index, (block, mask) in enumerate(zip(self.blocks, self._masks, strict=True)):
            model_count, size = block.shape
            first_part, grid = index * part_count, (model_count, min(part_count, triton.cdiv(size, TILE)))
            update.find_weight_range[grid](
                block,
                mask,
                self._ranges,
                size,
                self._is_padded,
                first_part,
                RANGE_PARTS,
                TILE,
                enable_fp_fusion=True,
            )
