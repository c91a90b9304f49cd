"""Applies a rule to MLPs by backpropagation in batched torch operations, on any device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fracbp.engine.backends import Backend
from fracbp.engine.cuda_graph import GraphRunner
from fracbp.engine.trial_group import Batches, TrialGroup
from fracbp.engine.update import Update
from fracbp.models.mlp import DenseNetworks, backpropagate, compute_activations, multiply_batched
from fracbp.rules import State


class Batch(NamedTuple):
    rows: Tensor  # [batches, rows, inputs + 1]
    columns: Tensor  # the transpose of `rows`
    targets: Tensor  # [batches, 1, outputs, rows]


class BatchedBackend(Backend):
    stored_name = "BatchedBackend"
    networks: DenseNetworks

    def __init__(
        self, trial_group: TrialGroup, networks: DenseNetworks, update: type[Update] = Update
    ) -> None:
        self.trial_group, self.networks = trial_group, networks
        self.update = update(trial_group, networks.weights.blocks, networks.create_padding_masks())
        self.batches = Batches(trial_group)
        # Every `run_length` adjacent models have one split, so they share a batch and a first-layer product.
        run_length = math.gcd(*(run.stop - run.start for run, _ in trial_group.split_runs))
        self.splits = torch.tensor(trial_group.split_indices[::run_length], device=trial_group.device)
        self.full_batch = None
        if trial_group.steps_per_epoch == 1:
            rows, columns, targets = self._gather_batch(self.batches.get_indices(0))
            self.full_batch = Batch(rows, columns.contiguous(), targets.contiguous())
        self.graph_runner = GraphRunner(trial_group.device, self.update.can_be_captured())

    def get_tensors(self) -> list[Tensor]:
        return self.update.get_tensors()

    def get_rule_states(self) -> list[State]:
        return self.update.states

    def run(self, start: int, stop: int) -> None:
        for step in range(start, stop):
            self.update.prepare_step(step)
            self.graph_runner(self._take_step, None if self.full_batch else self.batches.get_indices(step))

    def _gather_batch(self, indices: Tensor) -> Batch:
        if len(self.splits) > len(self.trial_group.prepared_splits):
            indices = indices[:, self.splits]
        rows, targets = self.batches.gather_batch(indices)
        return Batch(rows, rows.mT, targets.unsqueeze(1).mT)

    def _take_step(self, indices: Tensor) -> None:
        batch = self.full_batch or self._gather_batch(indices)
        batch_count, batch_size, _ = batch.rows.shape
        weights, activation = self.networks.weights, self.networks.activation
        activations = compute_activations(weights.layers, batch.columns, activation)
        factor, later = backpropagate(
            weights.layers, activation, self.trial_group.head, activations, batch.targets
        )
        delta = activations[0]
        model_count, units, _ = delta.shape
        product = multiply_batched(delta.view(batch_count, -1, batch_size), batch.rows)
        first = product.view(model_count, units, -1)
        first = (first if factor is None else first * factor).view(model_count, -1)
        gradients = [first, torch.cat(later, 1)] if weights.stride else [torch.cat([first, *later], 1)]
        self.update.apply_gradients(gradients)
