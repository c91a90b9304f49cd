"""The Python interface of the dense kernels: batches, networks, training and leapfrog trajectories."""

__lazy_modules__ = ["fracbp.kernels.cpu.rules", "fracbp.kernels.tracing"]

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.cpu.cache import NativeFunction, Source, load_functions
from fracbp.kernels.cpu.dense.records import (
    ACTIVATIONS,
    BLOCK_ROWS,
    BY_ROW,
    HEADS,
    PASS_WIDTH,
    SPARSE,
    BatchRecord,
    BatchStore,
    Block,
    LayerRecord,
    Layout,
    ModelRecord,
    NetworkPlan,
    UpdateRecord,
    pad_to_lanes,
    select_layout,
)
from fracbp.kernels.cpu.host import CACHE_LINE
from fracbp.kernels.cpu.rules import compile_rule
from fracbp.kernels.tracing import trace_rule
from fracbp.rules import Rule


class Kernels(NamedTuple):
    product: NativeFunction
    dot_products: NativeFunction
    train: NativeFunction
    evaluate: NativeFunction
    fill: NativeFunction


class SparseKernels(NamedTuple):
    product: NativeFunction
    fill: NativeFunction


# The third argument of `Source.from_function` is a signature with one letter per parameter: see `Source`.
@cache
def load_kernels() -> Kernels:
    return Kernels(
        *load_functions(
            "the kernels for dense networks",
            Source.from_function("dense.products", "multiply_matrices", "FnFnnFnnnnn"),
            Source.from_function("dense.products", "add_dot_products", "FFFnnnF"),
            Source.from_function("dense.loops", "train_models", "nnNnnnn"),
            Source.from_function("dense.loops", "evaluate_models", "nNnnFn"),
            Source.from_function("dense.filling", "fill_dense", "nNNN"),
        )
    )


@cache
def load_propagate_kernel(has_one_output: bool) -> NativeFunction:
    module = "dense.one_output" if has_one_output else "dense.passes"
    return load_functions("the passes of a network", Source.from_function(module, "propagate", "nFnnfn"))[0]


def load_sparse_kernels() -> SparseKernels:
    return SparseKernels(
        *load_functions(
            "the kernels for sparse inputs",
            Source.from_function("dense.products", "add_sparse_product", "FnFnFnn"),
            Source.from_function("dense.filling", "fill_sparse", "nNNN"),
        )
    )


def load_leapfrog_kernel() -> NativeFunction:
    source = Source.from_function("dense.loops", "run_leapfrog", "nnnFFFFF")
    return load_functions("the leapfrog's kernel", source)[0]


def allocate_aligned(count: int) -> np.ndarray:
    """Allocate `count` float32 zeros, aligned to a cache line, with a margin for a pass to overrun.

    The operating system commits their pages only on first use.
    """
    memory = np.zeros(CACHE_LINE + count + PASS_WIDTH, np.float32)
    start = -memory.ctypes.data // memory.itemsize % CACHE_LINE
    return memory[start : start + count]


class PackedBatches:
    """Batches in the kernels' layout, readable by any networks and threads. `fill` reuses the memory."""

    def __init__(self, layout: Layout, inputs: Tensor, targets: Tensor, for_gradients: bool = True) -> None:
        """`inputs` is [all rows, inputs + 1], the last all ones. `targets` is [all rows, outputs]."""
        self.layout, self.for_gradients = layout, for_gradients
        self.inputs, self.targets = inputs.float().contiguous(), targets.float().contiguous()
        self.rows = 0
        self._fill_kernel = (load_sparse_kernels() if layout.kind == SPARSE else load_kernels()).fill
        self._memory = allocate_aligned(0)
        self._record = np.zeros(len(BatchStore._fields), np.int64)
        self.address: int = self._record.ctypes.data  # constant across calls of `fill`

    def fill(self, rows: Tensor, bounds: Sequence[int] | np.ndarray | None = None) -> "PackedBatches":
        """Fill batch b with `rows[bounds[b]:bounds[b + 1]]`, which may not be empty. Default: one batch."""
        self.rows = len(rows)
        indices = np.ascontiguousarray(rows.numpy(), np.int64)
        edges = np.ascontiguousarray((0, self.rows) if bounds is None else bounds, np.int64)
        count = len(edges) - 1
        max_blocks = count + self.rows // BLOCK_ROWS[self.layout.kind]
        self._batches = np.empty((count, len(BatchRecord._fields)), np.int64)
        self._blocks = np.empty((max_blocks, len(Block._fields)), np.int64)

        succeeded = (ctypes.c_int64 * 1)()
        while True:
            self._record[:] = self._create_store_record(count)
            self._fill_kernel.call(self.address, indices.ctypes.data, edges.ctypes.data, succeeded)
            if succeeded[0]:
                return self
            # The size of the nonzeros and the padding is known only after filling, so grow and retry.
            dense_size = (self.rows + CACHE_LINE) * (self.inputs.shape[1] + self.targets.shape[1])
            self._memory = allocate_aligned(max(2 * len(self._memory), dense_size + dense_size // 4))

    def _create_store_record(self, batch_count: int) -> BatchStore:
        return BatchStore(
            layout=self.layout.kind,
            block_rows=BLOCK_ROWS[self.layout.kind],
            for_gradients=self.for_gradients,
            panel=self.layout.panel,
            inputs=self.inputs.data_ptr(),
            columns=self.inputs.shape[1],
            targets=self.targets.data_ptr(),
            outputs=self.targets.shape[1],
            batch_count=batch_count,
            batches=self._batches.ctypes.data,
            blocks=self._blocks.ctypes.data,
            memory=self._memory.ctypes.data,
            capacity=len(self._memory),
        )


def get_addresses(batches: Sequence[PackedBatches]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(batches))(*[item.address for item in batches])


@dataclass(frozen=True)
class NetworkShape:
    """A network architecture. Weights are flat: each layer is [inputs + 1, units], with its biases last."""

    sizes: tuple[int, ...]  # from the inputs to the outputs
    activation: str
    head: str  # `softmax` has the cross-entropy as its loss; `linear` and `sigmoid` half the squared error
    layout: Layout

    @property
    def layer_sizes(self) -> list[int]:
        return [(inputs + 1) * units for inputs, units in pairwise(self.sizes)]

    @property
    def size(self) -> int:
        return sum(self.layer_sizes)


class PackedNetworks:
    """Independent networks of any shapes. They share scratch memory, so use one thread at a time."""

    def __init__(self, shapes: Sequence[NetworkShape]) -> None:
        self.shapes = shapes
        plans = {shape: _PlanBuilder(shape) for shape in dict.fromkeys(shapes)}
        scratch = allocate_aligned(max(plan.word_count for plan in plans.values()))
        for plan in plans.values():
            plan.bind_memory(scratch)
        self.plans = [plans[shape] for shape in shapes]
        # A model's row holds its weights and then zeros, which must stay zero: the kernels read past the end.
        capacity = _add_overrun_margin(max(shape.size for shape in plans))
        self.weights = torch.zeros(len(shapes), capacity, dtype=torch.float32, device="cpu")
        pairs = zip(self.plans, self.weights, strict=True)
        records = [ModelRecord(plan.address, row.data_ptr()) for plan, row in pairs]
        self._model_records = np.array(records, np.int64)
        self.address: int = self._model_records.ctypes.data

    def get_layers(self, index: int) -> list[Tensor]:
        """Return views of the weights of model `index`, each [inputs + 1, units]."""
        shape = self.shapes[index]
        parts = self.weights[index, : shape.size].split(shape.layer_sizes)
        return [part.view(-1, units) for part, units in zip(parts, shape.sizes[1:], strict=True)]

    def add_losses(
        self,
        batches: Sequence[PackedBatches],
        losses: Tensor,
        predictions: Tensor | None = None,
        first: int = 0,
    ) -> None:
        """Add each model's summed loss on its `batches` to float64 `losses`, starting at model `first`.

        `predictions` is [models, outputs, rows], possibly a slice of rows, and receives the head's outputs.
        """
        target, stride = (0, 0) if predictions is None else (predictions.data_ptr(), predictions.stride(1))
        models = self.address + first * self._model_records.strides[0]
        evaluate = load_kernels().evaluate.call
        evaluate(models, get_addresses(batches), len(batches), losses.data_ptr(), target, stride)


def _add_overrun_margin(words: int) -> int:
    """Add a margin for a pass to overrun, and round up to whole cache lines."""
    return (words // CACHE_LINE + 1) * CACHE_LINE + PASS_WIDTH


class _PlanBuilder:
    """The records of one shape. All plans of a `PackedNetworks` alias one stateless scratch buffer."""

    def __init__(self, shape: NetworkShape) -> None:
        self.shape = shape
        rows, units = BLOCK_ROWS[shape.layout.kind], shape.sizes[1:]
        self.strides = [pad_to_lanes(count + 1) for count in units]
        transposed = [stride * count for stride, count in zip(self.strides, units[1:], strict=False)]
        sizes = {"gradient": shape.size, "totals": 4, "temporary": max(*transposed, *units, 0)}
        sizes |= dict.fromkeys(("outputs", "errors"), rows * units[-1])
        for index, stride in enumerate(self.strides):
            sizes |= dict.fromkeys((f"values{index}", f"deltas{index}"), rows * stride)
        *starts, self.word_count = accumulate(map(_add_overrun_margin, sizes.values()), initial=0)
        self.starts = dict(zip(sizes, starts, strict=True))

    def bind_memory(self, scratch: np.ndarray) -> None:
        shape, self._scratch = self.shape, scratch
        ptrs = {name: scratch[start:].ctypes.data for name, start in self.starts.items()}
        depth = len(self.strides)
        if shape.layout.kind == BY_ROW:  # the last layer already has the head's layout
            ptrs[f"values{depth - 1}"], ptrs[f"deltas{depth - 1}"] = ptrs["outputs"], ptrs["errors"]
        starts = list(accumulate(shape.layer_sizes, initial=0))
        layers = [
            LayerRecord(inputs + 1, units, starts[k], ptrs[f"values{k}"], ptrs[f"deltas{k}"], self.strides[k])
            for k, (inputs, units) in enumerate(pairwise(shape.sizes))
        ]
        self._layers = np.array(layers, np.int64)
        self.record = NetworkPlan(
            layout=shape.layout.kind,
            activation=ACTIVATIONS.index(shape.activation),
            head=HEADS.index(shape.head),
            size=shape.size,
            depth=depth,
            layers=self._layers.ctypes.data,
            **{name: ptrs[name] for name in ("gradient", "outputs", "errors", "temporary", "totals")},
            product=load_kernels().product.address,
            dot_products=load_kernels().dot_products.address,
            sparse_product=load_sparse_kernels().product.address if shape.layout.kind == SPARSE else 0,
            propagate=load_propagate_kernel(shape.layout.kind == BY_ROW and shape.sizes[2:] == (1,)).address,
        )
        self._array = np.array(self.record, np.int64)
        self.address: int = self._array.ctypes.data


class DenseStepper:
    """Takes optimizer steps with `loops.train_models`. Call `tabulate_steps`, and then `run`.

    Results are bit-identical for any grouping of models, and for any division of the steps among calls.
    """

    def __init__(self, networks: PackedNetworks, rules: Sequence[Rule], total: int) -> None:
        """Initialise each model's rule from its current weights. `total` is the total step count."""
        self.networks, self.total = networks, total
        self.traces = [trace_rule(rule) for rule in rules]
        self._table = CoefficientTable(self.traces, total)
        self._compiled = [compile_rule(traced.program) for traced in self.traces]

        model_count, capacity = networks.weights.shape
        max_states = max(traced.program.states for traced in self.traces)
        self.states = networks.weights.new_zeros(max_states, model_count, capacity)
        self._buffers = np.empty((model_count, 2 + max_states), np.int64)
        for index, (rule, traced) in enumerate(zip(rules, self.traces, strict=True)):
            weights, size = networks.weights[index], networks.shapes[index].size
            start = rule.init(weights[:size])
            for state, name in zip(self.states, traced.state_names, strict=False):
                state[index, :size] = start[name]
            states = [state[index].data_ptr() for state in self.states]
            self._buffers[index] = weights.data_ptr(), networks.plans[index].record.gradient, *states
        self.tabulated_steps = range(0)
        self._is_frozen = np.zeros(model_count, bool)

    def freeze_models(self, mask: np.ndarray) -> None:
        """Stop updating the models where `mask` is set."""
        self._is_frozen = mask
        if self.tabulated_steps:
            self._updates[mask, UpdateRecord._fields.index("rule")] = 0

    def tabulate_steps(self, first_step: int, lr_table: Tensor) -> None:
        """Tabulate rule coefficients from the zero-based `first_step` on. `lr_table` is [models, steps]."""
        self.tabulated_steps = range(first_step, first_step + lr_table.shape[1])
        tables = self._table.tabulate(torch.arange(first_step, self.tabulated_steps.stop, device="cpu") + 1)
        self._lr_table = lr_table.float().contiguous()
        self._updates = np.empty((len(self.traces), len(UpdateRecord._fields)), np.int64)
        for index, (traced, coefficients) in enumerate(zip(self.traces, tables, strict=True)):
            is_sparse = self.networks.shapes[index].layout.kind == SPARSE
            self._updates[index] = UpdateRecord(
                rule=0 if self._is_frozen[index] else self._compiled[index].function.address,
                buffers=self._buffers[index].ctypes.data,
                coefficients=coefficients.data_ptr(),
                coefficient_stride=traced.program.coefficient_count if traced.varies_by_step else 0,
                lr_table=self._lr_table[index].data_ptr(),
                reads_range=traced.program.reads_range,
                skips_zero_inputs=is_sparse and traced.ignores_zero_gradient,
            )
        self._address: int = self._updates.ctypes.data

    def run(self, start: int, stop: int, batches: Sequence[PackedBatches], first_batch: int = 0) -> None:
        """Run the tabulated steps `start:stop` without the GIL. Each model cycles through its `batches`."""
        assert self.tabulated_steps.start <= start <= stop <= self.tabulated_steps.stop and len(
            batches
        ) == len(self.traces)
        models = self.networks.address, self._address, get_addresses(batches), len(batches)
        load_kernels().train.call(*models, first_batch, start - self.tabulated_steps.start, stop - start)


class CompiledLeapfrog:
    """The leapfrog integrator of HMC, for the potential Σ precision · loss + ½ Σ prior · weight².

    The chains are distributed over `threads` threads. A chain's result is independent of the other chains.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: str,
        head: str,
        inputs: Tensor,
        targets: Tensor,
        count: int,
        threads: int = 1,
    ) -> None:
        """`inputs` is [rows, inputs + 1] and ends in a column of ones. `targets` is [rows, outputs]."""
        shape = NetworkShape(tuple(sizes), activation, head, select_layout(sizes, len(inputs)))
        self.count, self._size, self._targets_shape = count, shape.size, (sizes[-1], len(inputs))
        self._batches = PackedBatches(shape.layout, inputs, targets).fill(
            torch.arange(len(inputs), device="cpu")
        )
        self._thread_networks = [PackedNetworks([shape]) for _ in range(threads)]
        self._kernel = load_leapfrog_kernel()
        self._executor = ThreadPoolExecutor(threads)  # threads start on first use, and exit with the executor

    def __call__(
        self, weights: Tensor, momentum: Tensor, steps: Tensor, prior: Tensor, precisions: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the weights and the momentum after `count` steps.

        `precisions` is [chains, outputs, rows]. The others are [chains, weights], as in `NetworkShape`.
        """
        chains = len(weights)
        arrays = [_copy_as_float32(item, (chains, self._size)) for item in (weights, momentum, steps, prior)]
        arrays.append(_copy_as_float32(precisions, (chains, *self._targets_shape)))
        threads = len(self._thread_networks)

        def integrate(thread: int) -> None:
            memory = self._thread_networks[thread].address
            for chain in range(thread, chains, threads):
                pointers = [array.data_ptr() + chain * array.stride(0) * array.itemsize for array in arrays]
                self._kernel.call(memory, self._batches.address, self.count, *pointers)

        futures = [self._executor.submit(integrate, thread) for thread in range(1, threads)]
        integrate(0)
        for future in futures:
            future.result()
        return arrays[0], arrays[1]


def _copy_as_float32(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Copy `values` into exactly the layout that the kernel reads, since it checks no bounds."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").copy_(values)
