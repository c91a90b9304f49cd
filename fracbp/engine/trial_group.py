"""Trials that step together, and their batches."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fracbp.config.data import Split
from fracbp.config.optimizer import GradientOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.data.loading import has_random_items, load_dataset
from fracbp.data.prepared import (
    PreparedSplit,
    augment_images,
    convert_targets,
    copy_unscaled_inputs,
    draw_augmentations,
    prepare_inputs,
    prepare_split,
)
from fracbp.data.task_data import Batch, BatchReader, split_task_data
from fracbp.engine.cost_model import (
    count_training_rows,
    get_batch_size,
    get_dtype,
    get_inspection,
    get_item_layout,
    get_layer_sizes,
    get_objective,
)
from fracbp.kernels.ir import Program
from fracbp.kernels.tracing import trace_rule
from fracbp.models.building import Signature
from fracbp.models.losses import select_head
from fracbp.models.mlp import DenseNetworks
from fracbp.models.modules import ModuleGroup, SupervisedModuleGroup, find_runs
from fracbp.models.objectives import Objective, SupervisedObjective
from fracbp.rules import Rule
from fracbp.rules.factory import get_rule


def get_trial_rule(trial: Trial) -> Rule:
    rule = get_rule(trial.optimizer)
    assert rule is not None
    return rule


def list_programs(trials: Sequence[Trial]) -> tuple[Program, ...]:
    """Return the distinct programs of traceable rules, in an order independent of that of `trials`."""
    traces = {trace_rule(get_trial_rule(trial)) for trial in trials}
    return tuple(sorted({traced.program for traced in traces}, key=repr))


def get_trial_lr(trial: Trial) -> float:
    assert isinstance(trial.optimizer, GradientOptimizerSpec)
    return trial.optimizer.lr


@lru_cache(maxsize=16)
def get_epoch_permutation(seed: int, epoch: int, rows: int) -> Tensor:
    """Return an epoch's order of the training rows. It is stateless, so checkpoints need not store it."""
    return torch.from_numpy(np.random.default_rng([seed, 2, epoch]).permutation(rows))


class TrialGroup:
    """Trials that step together, with their data on one device.

    They differ only in split, width, rule, learning rate and warm-up. Trials of one split are adjacent.
    Each trial trains one model, so a `model_index` also indexes `trials`.
    """

    def __init__(self, trials: Sequence[Trial], device: torch.device) -> None:
        self.trials, self.device = trials, device
        first = trials[0]
        self.train, self.dtype = first.train, get_dtype(first)
        self.training_row_count, self.batch_size = count_training_rows(first), get_batch_size(first)
        self.steps_per_epoch = -(-self.training_row_count // self.batch_size)
        self.total_steps = self.train.count_steps(self.steps_per_epoch)
        self.split_runs = find_runs(trial.split for trial in trials)
        self.splits = list(dict.fromkeys(split for _, split in self.split_runs))
        indices = {split: index for index, split in enumerate(self.splits)}
        self.split_indices = [indices[trial.split] for trial in trials]  # into `splits`

    @cached_property
    def head(self) -> str:
        """The name of the output function of a built-in loss, which also fixes that loss."""
        return select_head(load_dataset(self.trials[0].data), self.train.loss)

    @cached_property
    def prepared_splits(self) -> dict[Split, PreparedSplit]:
        """The data of each of `splits`, for a data set with a built-in loss."""
        first = self.trials[0]
        return {
            split: prepare_split(first.data, split, self.dtype, self.device, first.model.bins)
            for split in self.splits
        }

    @cached_property
    def task_readers(self) -> list[dict[str, BatchReader]]:
        """For each of `splits`, a reader of each set of a `Task`."""
        task = self.trials[0].task
        assert task is not None
        return [
            {
                part: BatchReader(task, rows, split.seed, self.dtype, self.device)
                for part, rows in split_task_data(task, split).items()
            }
            for split in self.splits
        ]

    def create_dense_networks(self, stride: int | None) -> DenseNetworks:
        """Return the initialised MLPs. `stride=None` gives one weight block: see `models.mlp.Weights`."""
        sizes, seeds = list(map(get_layer_sizes, self.trials)), [trial.split.seed for trial in self.trials]
        return DenseNetworks(sizes, seeds, self.trials[0].model.activation, stride, self.dtype, self.device)

    def create_modules(self, seeds: Sequence[int] | None = None) -> ModuleGroup:
        """Return the initialised modules, for trials of one width. `seeds` overrides the trials' seeds."""
        first, seeds = self.trials[0], seeds or [trial.split.seed for trial in self.trials]
        group_class = ModuleGroup if first.task else SupervisedModuleGroup
        return group_class(get_objective(first), get_inspection(first), seeds, self.dtype, self.device)

    def create_batches(self, objective: Objective) -> "BatchSource":
        if isinstance(objective, SupervisedObjective):
            return ModuleBatches(self, objective.signature)
        return (TaskBatches if get_item_layout(self.trials[0]) is None else TensorBatches)(self)

    def create_column(self, value: Callable[[Trial], float]) -> Tensor:
        """Return `value(trial)` for each trial, with the shape [models, 1]."""
        return torch.tensor([[value(trial)] for trial in self.trials], dtype=self.dtype, device=self.device)

    def get_epoch_rows(self, epoch: int) -> Tensor:
        """Return the row indices in the order in which `epoch` visits them, as [splits, training rows]."""
        orders = []
        for split, prepared in self.prepared_splits.items():
            rows = prepared.rows["train"]
            if self.steps_per_epoch > 1:
                rows = rows[get_epoch_permutation(split.seed, epoch, self.training_row_count).to(self.device)]
            orders.append(rows)
        return torch.stack(orders)

    def concatenate_splits(self, part: str) -> tuple[Tensor, list[int]]:
        """Concatenate the splits' `inputs` or `targets`, and return the result and each split's offset."""
        tensors = [getattr(prepared, part) for prepared in self.prepared_splits.values()]
        if all(tensor is tensors[0] for tensor in tensors):
            return tensors[0], [0] * len(tensors)
        return torch.cat(tensors), [index * len(tensors[0]) for index in range(len(tensors))]


class EpochBuffers:
    """Device memory for the current epoch of a data set with random items, one block of rows per seed.

    The blocks are refilled in place, so that a CUDA graph can read them.
    """

    def __init__(self, trial_group: TrialGroup) -> None:
        # With model.bins, each split has its own features, and so its own block.
        keys = [
            split if prepared.features else split.seed
            for split, prepared in trial_group.prepared_splits.items()
        ]
        blocks = dict(zip(keys, trial_group.prepared_splits.items(), strict=True))
        self._blocks = [(split.seed, prepared) for split, prepared in blocks.values()]
        prepared = self._blocks[0][1]
        source = prepared.dataset.epoch_source
        assert source is not None
        self._readers = {seed: source.create_reader(seed) for seed, _ in self._blocks}
        self._row_count = len(prepared.inputs) - prepared.dataset.test_rows
        self._epoch: int | None = None
        self.inputs = prepared.inputs.new_ones(len(blocks) * self._row_count, prepared.inputs.shape[1])
        self.targets = prepared.targets.new_zeros(len(self.inputs), prepared.targets.shape[1])
        self.offsets = [list(blocks).index(key) * self._row_count for key in keys]  # for each split

    @torch.no_grad()
    def load_epoch(self, epoch: int) -> None:
        if epoch == self._epoch:
            return
        self._epoch, dtype = None, self.inputs.dtype
        for index, (seed, prepared) in enumerate(self._blocks):
            inputs, targets = self._readers[seed](epoch)
            rows = slice(index * self._row_count, (index + 1) * self._row_count)
            if prepared.features is None:
                copy_unscaled_inputs(inputs, self.inputs[rows])
            else:
                self.inputs[rows] = prepare_inputs(inputs, prepared.input_scaling, prepared.features, dtype)
            self.targets[rows] = convert_targets(prepared.dataset, targets, prepared.target_scaling, dtype)
        self._epoch = epoch


class Batches:
    """The batches of every split. The host computes the indices, and a CUDA graph can gather the rows."""

    def __init__(self, trial_group: TrialGroup) -> None:
        self.trial_group = trial_group
        self._buffers = EpochBuffers(trial_group) if has_random_items(trial_group.trials[0].data) else None
        if self._buffers is None:
            self.inputs, input_offsets = trial_group.concatenate_splits("inputs")
            self.targets, target_offsets = trial_group.concatenate_splits("targets")
        else:
            self.inputs, self.targets = self._buffers.inputs, self._buffers.targets
            input_offsets = target_offsets = self._buffers.offsets
        self._offsets = torch.tensor([input_offsets, target_offsets], device=trial_group.device).unsqueeze(2)
        self._epoch, self._epoch_indices = 0, self._compute_indices(0)

    def get_indices(self, step: int) -> Tensor:
        """Return the batch's row indices into `inputs` and into `targets`, as [2 or more, splits, rows].

        With random items, the result is valid until a call for a step of another epoch.
        """
        epoch, index = divmod(step, self.trial_group.steps_per_epoch)
        if self._buffers is not None:
            self._buffers.load_epoch(epoch)
        if epoch != self._epoch:
            self._epoch, self._epoch_indices = epoch, self._compute_indices(epoch)
        size = self.trial_group.batch_size
        return self._epoch_indices[:, :, index * size : (index + 1) * size]

    def gather_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return inputs and targets at `indices`, as [splits, rows, values]. The last input column is 1."""
        _, splits, rows = indices.shape
        inputs = self.inputs.index_select(0, indices[0].reshape(-1))
        targets = self.targets.index_select(0, indices[1].reshape(-1))
        return inputs.view(splits, rows, -1), targets.view(splits, rows, -1)

    def _compute_indices(self, epoch: int) -> Tensor:
        return self.trial_group.get_epoch_rows(epoch) + self._offsets


class BatchSource(Protocol):
    """The training batches of a trial group of modules. User code must get copies of them."""

    def list_batches(self, step: int) -> list[Batch]:
        """Return each split's batch at `step`."""

    def stack_batches(self, step: int) -> Batch:
        """Return the only split's batch, or else each model's batch along a new first dimension."""


class ModuleBatches(Batches):
    """Batches in a module's input shape, with `train.crop` and `train.flip` applied."""

    def __init__(self, trial_group: TrialGroup, signature: Signature) -> None:
        super().__init__(trial_group)
        self.signature = signature
        self._split_indices = torch.tensor(trial_group.split_indices, device=trial_group.device)

    def list_batches(self, step: int) -> list[Batch]:
        return list(zip(*self.gather_batch(self.get_indices(step)), strict=True))

    def stack_batches(self, step: int) -> Batch:
        if len(self.trial_group.splits) == 1:
            return self.list_batches(step)[0]
        return self.gather_batch(self.get_indices(step)[:, self._split_indices])

    def gather_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        rows, targets = super().gather_batch(indices)
        inputs = self.signature.reshape_inputs(rows)
        if self.trial_group.train.augments:
            choices = indices[2:].flatten(1).T
            images = augment_images(inputs.flatten(0, 1), choices, self.trial_group.train.crop)
            inputs = images.view(inputs.shape)
        return inputs, targets

    def _compute_indices(self, epoch: int) -> Tensor:
        """Append each row's crop offsets and flip to its two indices."""
        trial_group, indices = self.trial_group, super()._compute_indices(epoch)
        if not trial_group.train.augments:
            return indices
        crop, flip = trial_group.train.crop, trial_group.train.flip
        choices = [
            draw_augmentations(split.seed, epoch, trial_group.training_row_count, crop, flip).T
            for split in trial_group.prepared_splits
        ]
        return torch.cat([indices, torch.stack(choices, 1).to(indices)])


class TaskBatches:
    """The batches of a `Task`, each read once for all networks of its split. It stacks no splits."""

    def __init__(self, trial_group: TrialGroup) -> None:
        self.trial_group = trial_group
        self._epoch: int | None = None

    def list_batches(self, step: int) -> list[Batch]:
        pairs = zip(self.trial_group.task_readers, self.get_positions(step), strict=True)
        return [readers["train"].read(positions.numpy(), step) for readers, positions in pairs]

    def stack_batches(self, step: int) -> Batch:
        batch, *others = self.list_batches(step)
        assert not others or batch is None
        return batch

    def get_positions(self, step: int) -> Tensor:
        """Return the batches' positions in the training sets, as [splits, rows], in a data set's order."""
        epoch, index = divmod(step, self.trial_group.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._orders = epoch, self._compute_orders(epoch)
        size = self.trial_group.batch_size
        return self._orders[:, index * size : (index + 1) * size]

    def _compute_orders(self, epoch: int) -> Tensor:
        row_count, splits = self.trial_group.training_row_count, self.trial_group.splits
        if self.trial_group.steps_per_epoch == 1:
            return torch.arange(row_count).expand(len(splits), -1)
        return torch.stack([get_epoch_permutation(split.seed, epoch, row_count) for split in splits])


class TensorBatches(TaskBatches):
    """The batches of a `Task` whose training sets are tensors, which it keeps on the device."""

    def __init__(self, trial_group: TrialGroup) -> None:
        super().__init__(trial_group)
        training_sets = [readers["train"].read(slice(None)) for readers in trial_group.task_readers]
        self.tensors = [torch.cat(parts) for parts in zip(*training_sets, strict=True)]
        self._split_indices = torch.tensor(trial_group.split_indices, device=trial_group.device)

    def list_batches(self, step: int) -> list[Batch]:
        return list(map(list, zip(*self._gather_rows(self.get_positions(step)), strict=True)))

    def stack_batches(self, step: int) -> Batch:
        positions = self.get_positions(step)
        return self._gather_rows(positions[0] if len(positions) == 1 else positions[self._split_indices])

    def _gather_rows(self, positions: Tensor) -> list[Tensor]:
        flat = positions.flatten()
        return [tensor.index_select(0, flat).unflatten(0, positions.shape) for tensor in self.tensors]

    def _compute_orders(self, epoch: int) -> Tensor:
        """Return positions in the concatenated training sets."""
        orders = super()._compute_orders(epoch)
        return (orders + orders.shape[1] * torch.arange(len(orders))[:, None]).to(self.trial_group.device)
