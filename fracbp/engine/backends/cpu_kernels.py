"""Trains and evaluates dense networks with the compiled CPU kernels."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fracbp.config.data import Split
from fracbp.data.prepared import PreparedSplit
from fracbp.engine.backends import Backend
from fracbp.engine.cost_model import get_layer_sizes
from fracbp.engine.evaluation import Chunk, Metrics, SupervisedEvaluation, find_caputo_transform
from fracbp.engine.lr_schedule import compute_lr_factor
from fracbp.engine.trial_group import TrialGroup, get_trial_lr, get_trial_rule
from fracbp.engine.update import Update
from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.cpu.dense import networks
from fracbp.kernels.cpu.dense.networks import DenseStepper, PackedBatches, PackedNetworks
from fracbp.kernels.cpu.dense.records import Layout, select_layout
from fracbp.kernels.cpu.rules import compile_rule
from fracbp.kernels.tracing import trace_rule
from fracbp.kernels.updaters.cpu import CpuUpdater
from fracbp.kernels.updaters.tensor_groups import TensorGroup
from fracbp.models.mlp import initialize_layers
from fracbp.models.modules import find_runs
from fracbp.rules import State, chain
from fracbp.torch_runtime import use_single_thread

_WINDOW_VALUES = 2**20  # input values laid out at once, few enough to stay in the cache
_MAX_WINDOW_STEPS = 1024


class BatchWindow:
    """The batches of a range of steps, in the kernels' layout."""

    def __init__(self, trial_group: TrialGroup, keys: Sequence[tuple[Split, Layout]]) -> None:
        self.steps = range(0)
        self.by_key = {
            (split, layout): PackedBatches(
                layout, trial_group.prepared_splits[split].inputs, trial_group.prepared_splits[split].targets
            )
            for split, layout in dict.fromkeys(keys)
        }
        self.by_model = [self.by_key[key] for key in keys]


class BatchPrefetcher:
    """Packs batches one window at a time. With `has_spare_core`, a thread prefetches the next window."""

    def __init__(
        self, trial_group: TrialGroup, keys: Sequence[tuple[Split, Layout]], has_spare_core: bool
    ) -> None:
        self.trial_group = trial_group
        columns = next(iter(trial_group.prepared_splits.values())).inputs.shape[1]
        step_values = len(set(keys)) * trial_group.batch_size * columns
        self._length = min(max(1, _WINDOW_VALUES // step_values), _MAX_WINDOW_STEPS)
        self._orders: dict[int, Tensor] = {}  # by epoch, for the epochs of the latest window
        self._window, self._spare = BatchWindow(trial_group, keys), BatchWindow(trial_group, keys)
        self._executor = ThreadPoolExecutor(1) if has_spare_core else None
        self._pending: Future[None] | None = None

    def get_window(self, step: int) -> BatchWindow:
        """Return a window that contains `step`. This invalidates the previous window."""
        if step in self._window.steps:
            return self._window
        if self._pending is not None:
            self._pending.result()
            self._window, self._spare, self._pending = self._spare, self._window, None
        if step not in self._window.steps:
            self._fill_window(self._window, step)
        next_step = self._window.steps.stop
        if self._executor is not None and next_step < self.trial_group.total_steps:
            self._pending = self._executor.submit(self._fill_window, self._spare, next_step)
        return self._window

    def _fill_window(self, window: BatchWindow, start: int) -> None:
        trial_group = self.trial_group
        if trial_group.steps_per_epoch == 1:  # the kernels reuse the single batch
            window.steps, edges = range(trial_group.total_steps), np.arange(2)
        else:
            window.steps = range(start, min(start + self._length, trial_group.total_steps))
            edges = np.arange(start, window.steps.stop + 1)
        # The offset of each batch in the concatenated rows of all epochs.
        epochs, batches = np.divmod(edges, trial_group.steps_per_epoch)
        bounds = epochs * trial_group.training_row_count + batches * trial_group.batch_size
        rows = dict(
            zip(trial_group.prepared_splits, self._get_rows(int(bounds[0]), int(bounds[-1])), strict=True)
        )
        for (split, _), batch_store in window.by_key.items():
            batch_store.fill(rows[split], bounds - bounds[0])

    def _get_rows(self, start: int, stop: int) -> Tensor:
        """Return that range of the concatenated rows of all epochs, as [splits, stop − start]."""
        size, cached = self.trial_group.training_row_count, self._orders
        epochs = range(start // size, (stop - 1) // size + 1)
        self._orders = {
            epoch: cached[epoch] if epoch in cached else self.trial_group.get_epoch_rows(epoch)
            for epoch in epochs
        }
        parts = [
            rows[:, max(0, start - epoch * size) : stop - epoch * size]
            for epoch, rows in self._orders.items()
        ]
        return torch.cat(parts, 1)


_DENSITY_ROWS = 256


class CpuKernelNetworks(networks.PackedNetworks):
    """The `fracbp.models.modules.Networks` of MLPs in the layout of the CPU kernels."""

    weight_block_count = 1

    def __init__(self, trial_group: TrialGroup) -> None:
        densities = {split: _estimate_density(data) for split, data in trial_group.prepared_splits.items()}
        shapes = []
        for trial in trial_group.trials:
            sizes = get_layer_sizes(trial)
            layout = select_layout(sizes, trial_group.batch_size, densities[trial.split])
            shapes.append(networks.NetworkShape(sizes, trial.model.activation, trial_group.head, layout))
        super().__init__(shapes)
        # Models with equal keys read the same rows in the same layout, and so can share batches.
        self.batch_keys = [
            (trial.split, shape.layout) for trial, shape in zip(trial_group.trials, shapes, strict=True)
        ]
        for model_index, (trial, shape) in enumerate(zip(trial_group.trials, shapes, strict=True)):
            initial = initialize_layers(shape.sizes, trial.split.seed)
            for layer, (weight, bias) in zip(self.get_layers(model_index), initial, strict=True):
                layer[:-1], layer[-1] = weight.T, bias

    def get_tensors(self) -> list[Tensor]:
        return [self.weights]

    def load_tensors(self, tensors: list[Tensor]) -> None:
        self.weights.copy_(tensors[0])

    def get_unpadded_weights(self, tensors: list[Tensor], model_slice: slice) -> Tensor:
        return tensors[0][model_slice, : self.shapes[model_slice.start].size]

    def export_model(self, model_index: int) -> dict[str, Any]:
        layers = [
            {"weight": layer[:-1].T.clone(memory_format=torch.contiguous_format), "bias": layer[-1].clone()}
            for layer in self.get_layers(model_index)
        ]
        return {"kind": "network", "activation": self.shapes[model_index].activation, "layers": layers}


def _estimate_density(prepared: PreparedSplit) -> float:
    """Return the fraction of nonzero inputs in a sample of the training set."""
    rows = prepared.rows["train"]
    sample = prepared.inputs[rows[:: max(1, len(rows) // _DENSITY_ROWS)]]
    return int(sample.count_nonzero()) / sample.numel()


# The length of the tables of learning rates and coefficients. A table starts at a multiple of it, so that a
# step's learning rate has the same index, and the same rounding, wherever a run is resumed.
TABLE_STEPS = 1024


def get_table_start(step: int) -> int:
    return step - step % TABLE_STEPS


def compute_lr_table(trial_group: TrialGroup, start: int) -> Tensor:
    """Return the learning rates of the table that begins at step `start`, as [models, steps]."""
    stop = min(start + TABLE_STEPS, trial_group.total_steps)
    counts = torch.arange(start + 1, stop + 1, dtype=torch.float64)
    warmups = [trial.train.warmup for trial in trial_group.trials]
    factors = {
        warmup: compute_lr_factor(
            trial_group.train.schedule, counts, counts.new_tensor(warmup), trial_group.total_steps
        )
        for warmup in set(warmups)
    }
    lrs = counts.new_tensor([[get_trial_lr(trial)] for trial in trial_group.trials])
    return lrs * torch.stack([factors[warmup] for warmup in warmups])


class CpuKernelBackend(Backend):
    """Trains MLPs in native code: one call of `stepper.run` takes many steps, including the rule's update."""

    stored_name = "CpuKernelBackend"
    networks: CpuKernelNetworks

    def __init__(self, trial_group: TrialGroup) -> None:
        self.trial_group = trial_group
        with use_single_thread():
            self.networks = CpuKernelNetworks(trial_group)
            self.stepper = DenseStepper(
                self.networks, list(map(get_trial_rule, trial_group.trials)), trial_group.total_steps
            )
        self.prefetcher = BatchPrefetcher(
            trial_group, self.networks.batch_keys, has_spare_core=torch.get_num_threads() > 1
        )

    def create_evaluation(self) -> SupervisedEvaluation:
        return CpuKernelEvaluation(self.trial_group, self)

    def get_tensors(self) -> list[Tensor]:
        return [self.stepper.states]

    def get_rule_states(self) -> list[State]:
        """Return the state that all models' rules have under the same name and index."""
        names = zip(*(traced.state_names for traced in self.stepper.traces), strict=False)
        return [{row[0]: self.stepper.states[index] for index, row in enumerate(names) if len(set(row)) == 1}]

    def get_model_rule_states(self, model_index: int) -> list[State]:
        return [dict(zip(self.stepper.traces[model_index].state_names, self.stepper.states, strict=False))]

    def run(self, start: int, stop: int) -> None:
        while start < stop:
            if start not in self.stepper.tabulated_steps:
                first = get_table_start(start)
                self.stepper.tabulate_steps(first, compute_lr_table(self.trial_group, first))
            window = self.prefetcher.get_window(start)
            end = min(stop, window.steps.stop, self.stepper.tabulated_steps.stop)
            self.stepper.run(start, end, window.by_model, first_batch=start - window.steps.start)
            start = end

    def skip_models(self, mask: Tensor) -> None:
        self.stepper.freeze_models(mask.numpy())

    def use_evaluation_weights(self) -> AbstractContextManager[None]:
        """Limit torch to one thread during evaluation. The weights need no swap."""
        return use_single_thread()


MEASURING_LR = 2.0**20  # at this learning rate, adding a step to a weight loses none of the step's digits


class GradientNorms:
    def __init__(self, networks: PackedNetworks, batches: Sequence[PackedBatches]) -> None:
        """Measure gradients by one SGD step on copies of `networks`. `batches` has one batch per model."""
        self.networks, self.batches = networks, batches
        self.copies = PackedNetworks(networks.shapes)
        self.stepper = DenseStepper(self.copies, [chain()] * len(batches), total=1)
        self.stepper.tabulate_steps(0, torch.full((len(batches), 1), MEASURING_LR))

    def compute_norms(self) -> Tensor:
        self.copies.weights.copy_(self.networks.weights)
        self.stepper.run(0, 1, self.batches)
        changes = self.copies.weights.sub_(self.networks.weights)
        # The rounding of torch's sums depends on the padding and on the number of threads. NumPy's does not.
        rows = (
            change[: shape.size] for change, shape in zip(changes.numpy(), self.networks.shapes, strict=True)
        )
        norms = [math.sqrt(np.square(row, dtype=np.float64).sum()) / MEASURING_LR for row in rows]
        return torch.tensor(norms, dtype=torch.float32)


_CHUNK_VALUES, _MAX_CHUNK_ROWS = 2**20, 4096


class CpuKernelEvaluation(SupervisedEvaluation):
    def __init__(self, trial_group: TrialGroup, backend: CpuKernelBackend) -> None:
        keys = backend.networks.batch_keys
        super().__init__(trial_group, backend, [(run, split) for run, (split, _) in find_runs(keys)])
        self.networks, self.stepper = backend.networks, backend.stepper
        samples, chunks = {}, {}
        for split, layout in dict.fromkeys(keys):
            prepared = trial_group.prepared_splits[split]
            sample = PackedBatches(layout, prepared.inputs, prepared.targets, for_gradients=False)
            samples[split, layout] = sample.fill(self.get_sample_rows(prepared))
            chunks[split, layout] = PackedBatches(
                layout, prepared.inputs, prepared.targets, for_gradients=False
            )
        self._samples, self._chunks = [samples[key] for key in keys], [chunks[key] for key in keys]
        self._multipliers: list[_MultiplierEvaluator] = []
        self._norms: GradientNorms | None = None

    def compute_sample_loss(self) -> Metrics:
        losses = torch.zeros(len(self._samples), dtype=torch.float64)
        self.networks.add_losses(self._samples, losses)
        return {"loss": (losses / self._samples[0].rows).float()}

    def compute_scores(self, part: str) -> Metrics:
        with use_single_thread():
            return super().compute_scores(part)

    def evaluate_chunks(self, model_slice: slice, prepared: PreparedSplit, rows: Tensor) -> Iterator[Chunk]:
        batches = self._chunks[model_slice]
        length = min(max(1, _CHUNK_VALUES // prepared.inputs.shape[1]), _MAX_CHUNK_ROWS)
        for chunk in rows.split(length):
            losses = torch.zeros(len(batches), dtype=torch.float64)
            predictions = prepared.targets.new_empty(len(batches), prepared.targets.shape[1], len(chunk))
            batches[0].fill(chunk)
            self.networks.add_losses(batches, losses, predictions, first=model_slice.start)
            yield Chunk(chunk, losses, predictions)

    def compute_gradient_norm(self) -> Metrics:
        if self._norms is None:
            batches = {}
            for split, layout in dict.fromkeys(self.networks.batch_keys):
                prepared = self.trial_group.prepared_splits[split]
                batches[split, layout] = PackedBatches(layout, prepared.inputs, prepared.targets).fill(
                    self.get_gradient_rows(prepared)
                )
            self._norms = GradientNorms(self.networks, [batches[key] for key in self.networks.batch_keys])
        return {"gradient": self._norms.compute_norms()}

    def compute_multiplier_metrics(self, steps_taken: int) -> Metrics:
        if not self._multipliers:
            self._multipliers = [
                _MultiplierEvaluator(self, index) for index in range(len(self.trial_group.trials))
            ]
        metrics = torch.tensor(
            [each.compute_metrics(steps_taken + 1) for each in self._multipliers], dtype=torch.float32
        )
        return dict(zip(("lower", "upper", "multiplier"), metrics.T, strict=True))


class _MultiplierEvaluator:
    """Measures a model's multiplier by applying only its Caputo transform to a copy, for a gradient of 1."""

    def __init__(self, evaluation: CpuKernelEvaluation, model_index: int) -> None:
        size, stepper = evaluation.networks.shapes[model_index].size, evaluation.stepper
        self.weights = evaluation.networks.weights[model_index, :size]
        names = stepper.traces[model_index].state_names
        state = dict(zip(names, stepper.states[:, model_index, :size], strict=False))
        rule = get_trial_rule(evaluation.trial_group.trials[model_index])
        transform, state = find_caputo_transform(rule, state)
        self.traced = None if transform is None else trace_rule(transform)
        self.state = [state[name] for name in self.traced.state_names] if self.traced else []
        self.table = CoefficientTable([self.traced] if self.traced else [], stepper.total)

    def compute_metrics(self, count: int) -> tuple[float, float, float]:
        weights = self.weights.numpy()
        weight_range = float(weights.min()), float(weights.max())
        if self.traced is None:
            return *weight_range, 1.0
        [coefficients] = self.table.tabulate([count])
        updated, state = self.weights.clone(), [tensor.clone() for tensor in self.state]
        compile_rule(self.traced.program).step(
            updated, torch.ones_like(updated), state, coefficients, -MEASURING_LR, weight_range
        )
        with np.errstate(all="ignore"):  # the model may have diverged
            return *weight_range, float((updated.numpy() - weights).mean(dtype=np.float64)) / MEASURING_LR


_SPAN_LENGTH = 1 << 15


class CpuUpdate(Update):
    """Applies `CpuUpdater` to each model's unpadded weights: one pass, where torch takes about 12 passes.

    Its tensors are those of `Update`, so either can load the other's checkpoint. `BatchedBackend` uses it;
    `CpuKernelBackend` does not.
    """

    def __init__(self, trial_group: TrialGroup, blocks: list[Tensor], padding: Sequence[Tensor] = ()) -> None:
        assert not padding
        super().__init__(trial_group, blocks)
        self.trial_group = trial_group
        self._first_step: int | None = None
        self._updaters = []
        for index, trial in enumerate(trial_group.trials):
            trace = trace_rule(get_trial_rule(trial))
            # The weights are placeholders for the gradients, which are new at each step.
            columns = blocks, blocks, *([state[name] for state in self.states] for name in trace.state_names)
            rows = [[tensor[index] for tensor in column] for column in columns]
            group = TensorGroup(rows, [self.count] * len(blocks), is_flat=True)
            table = CoefficientTable([trace], self.total, TABLE_STEPS)
            self._updaters.append(CpuUpdater(group, table, _SPAN_LENGTH))

    def prepare_step(self, step: int) -> None:
        first = get_table_start(step)
        self._row = step - first
        if self._first_step != first:
            self._first_step, self._lrs = first, compute_lr_table(self.trial_group, first).tolist()
        if self._updaters[0].spans.threads != torch.get_num_threads():
            self._updaters = [CpuUpdater(each.group, each.table, _SPAN_LENGTH) for each in self._updaters]

    def apply_gradients(self, gradients: list[Tensor]) -> None:
        self.count.add_(1)
        for index, updater in enumerate(self._updaters):
            rows = [gradient[index].contiguous() for gradient in gradients]
            updater.spans.set_gradients(rows)
            reads_range = updater.table.traces[0].program.reads_range
            weight_range = updater.spans.find_finite_range() if reads_range else None
            updater.step(self._lrs[index][self._row], weight_range)
