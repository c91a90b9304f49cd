"""Trains dense networks with the Triton kernels."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from fracbp.config.trial import Trial
from fracbp.data.loading import load_dataset
from fracbp.engine.backends import Backend
from fracbp.engine.cost_model import get_batch_size, get_layer_sizes, get_max_width, round_to_tile
from fracbp.engine.lr_schedule import compute_lr_factor
from fracbp.engine.trial_group import TrialGroup, get_trial_lr, get_trial_rule, list_programs
from fracbp.engine.update import Update
from fracbp.kernels.cuda import fused, on_chip
from fracbp.kernels.cuda.tiles import Shape
from fracbp.kernels.updaters.cuda import StackedUpdater
from fracbp.models.losses import select_head
from fracbp.models.mlp import DenseNetworks
from fracbp.rules import State


def create_updater(
    trial_group: TrialGroup, blocks: list[Tensor], padding: Sequence[Tensor] = ()
) -> StackedUpdater:
    trials, total, lrs = trial_group.trials, trial_group.total_steps, trial_group.create_column(get_trial_lr)
    warmups = trial_group.create_column(lambda trial: trial.train.warmup).double()

    def compute_lrs(counts: Tensor) -> Tensor:
        return lrs * compute_lr_factor(trials[0].train.schedule, counts, warmups, total)

    rules = list(map(get_trial_rule, trials))
    return StackedUpdater(rules, list_programs(trials), total, compute_lrs, blocks, padding)


Constants = dict[str, Any]  # the fields of a kernel's `Shape`


class CudaKernelBackend(Backend):
    """The base of both kernels. Only the rule's state persists between runs, so weights may be loaded."""

    networks: DenseNetworks

    def __init__(self, trial_group: TrialGroup, constants: Constants, stride: int | None) -> None:
        self.trial_group, self.networks = trial_group, trial_group.create_dense_networks(stride)
        self.updater = create_updater(trial_group, self.networks.weights.blocks)
        self.input_count = count_input_columns(trial_group.trials)
        self._get_epoch_batches = lru_cache(maxsize=1)(
            partial(_create_epoch_batches, trial_group, constants["BATCH"])
        )
        last_size = (
            trial_group.training_row_count - (trial_group.steps_per_epoch - 1) * trial_group.batch_size
        )
        self.epoch_sizes = trial_group.steps_per_epoch, trial_group.batch_size, last_size

    @classmethod
    @abstractmethod
    def get_constants(cls, trials: Sequence[Trial], device: torch.device) -> Constants:
        """Return the constants that, with the rules' programs, identify one compiled kernel."""

    @classmethod
    @abstractmethod
    def get_verification_widths(cls, constants: Constants) -> list[int]:
        """Return widths that exercise every part of the kernel."""

    def get_tensors(self) -> list[Tensor]:
        return [tensor for state in self.get_rule_states() for tensor in state.values()]

    def get_rule_states(self) -> list[State]:
        return self.updater.get_states()

    def get_batch_rows(self, start: int, stop: int) -> Tensor:
        """Return these steps' rows as [splits, steps, BATCH], and one unused step for prefetching."""
        per_epoch = self.trial_group.steps_per_epoch
        epochs = range(start // per_epoch, (stop - 1) // per_epoch + 1)
        batches = [self._get_epoch_batches(epoch if per_epoch > 1 else 0) for epoch in epochs]
        return torch.cat([*batches, batches[0][:, :1]], 1)[:, start % per_epoch :]


def count_input_columns(trials: Sequence[Trial]) -> int:
    """Count the inputs and the column of ones. With bins it varies by seed, so it is a run-time argument."""
    return get_layer_sizes(trials[0])[0] + 1


def get_common_constants(trials: Sequence[Trial]) -> Constants:
    first_trial, programs = trials[0], list_programs(trials)
    return {
        "OUTPUTS": get_layer_sizes(first_trial)[-1],
        "ACTIVATION": first_trial.model.activation,
        "HEAD": select_head(load_dataset(first_trial.data), first_trial.train.loss),
        "STATES": programs[0].states,
        "NUMBERS": max(program.coefficient_count for program in programs),
        "ACCURATE": int(first_trial.train.precision == "highest"),
    }


def _create_epoch_batches(trial_group: TrialGroup, padded: int, epoch: int) -> Tensor:
    """Return each batch's row indices, padded with -1, as [splits, steps, padded]."""
    size, steps = trial_group.batch_size, trial_group.steps_per_epoch
    rows = pad(
        trial_group.get_epoch_rows(epoch), (0, steps * size - trial_group.training_row_count), value=-1
    )
    return pad(rows.view(-1, steps, size), (0, padded - size), value=-1)


INPUT_TILE = 32
FUSED_STEPS_PER_LAUNCH = 8  # few, so that the programs stay in step and find their batches in the cache


class FusedBackend(CudaKernelBackend):
    stored_name = "FusedBackend"

    def __init__(self, trial_group: TrialGroup, constants: Constants | None = None) -> None:
        """`constants` may select the kernel of a larger batch size than that of `trial_group`."""
        constants = constants or self.get_constants(trial_group.trials, trial_group.device)
        super().__init__(trial_group, constants, constants["STRIDE"])
        self.shape = Shape(**{name: tl.constexpr(value) for name, value in constants.items()})
        trials, device = trial_group.trials, trial_group.device
        inputs, input_offsets = trial_group.concatenate_splits("inputs")
        self.input_offsets = torch.tensor(input_offsets, device=device)
        # Standardised training rows are within float16's range as they are.
        self.input_scale = (
            1.0
            if load_dataset(trials[0].data).standardise
            else max(-inputs.min().item(), inputs.max().item())
        )
        self.inputs = self._split_into_terms(inputs)
        self.targets, target_offsets = trial_group.concatenate_splits("targets")

        lines = [2 * trial.model.depth * get_max_width(trial) + constants["OUTPUTS"] for trial in trials]
        self.scratch = torch.empty(sum(lines), self.shape.BATCH.value, dtype=torch.float32, device=device)
        first_lines = list(accumulate(lines, initial=0))
        entries = [
            [index, get_max_width(trials[index]), split, first_lines[index], target_offsets[split]]
            for index, split in enumerate(trial_group.split_indices)
        ]
        entries.sort(key=lambda entry: -entry[1])  # the widest first, so that all finish together
        self.model_table = torch.tensor(entries, device=device)
        self.ranges = torch.empty(len(trials), 3, dtype=torch.float32, device=device)
        self.stale = torch.empty(len(trials), dtype=torch.int32, device=device)

    @classmethod
    def get_constants(cls, trials: Sequence[Trial], device: torch.device) -> Constants:
        common, batch_size = get_common_constants(trials), get_batch_size(trials[0])
        has_large_memory = (
            device.type == "cpu"
            or torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor > 160_000
        )
        row_tile = min(128 if has_large_memory else 64, round_to_tile(batch_size))
        return common | {
            "STRIDE": triton.cdiv(count_input_columns(trials), INPUT_TILE) * INPUT_TILE,
            "DEPTH": trials[0].model.depth,
            "BATCH": triton.cdiv(batch_size, row_tile) * row_tile,
            "UNIT_TILE": 64,
            "INPUT_TILE": INPUT_TILE,
            "ROW_TILE": row_tile,
            "LATER_UNIT_TILE": 64 if row_tile > 16 else 32,
            "LATER_ROW_TILE": min(row_tile, 64 if has_large_memory else 32),
            "OUTPUT_TILE": 16 if common["OUTPUTS"] <= 16 else 32,
            "STAGES": _count_stages(common, row_tile, has_large_memory),
        }

    @classmethod
    def get_verification_widths(cls, constants: Constants) -> list[int]:
        return [72, 40]  # two tiles of units, and one

    def run(self, start: int, stop: int) -> None:
        grid, weights = (len(self.model_table),), self.networks.weights
        fused.compute_ranges[grid](
            *weights.blocks,
            self.ranges,
            self.model_table,
            weights.sizes[1],
            self.input_count,
            self.shape,
            enable_fp_fusion=True,
        )
        self.stale.fill_(1)
        schedule = self.get_batch_rows(start, stop)
        is_light = self.shape.BATCH.value == 16 and not self.updater.state_names
        for first, end in self.updater.iterate_spans(start, stop, FUSED_STEPS_PER_LAUNCH):
            fused.train[grid](
                *weights.blocks,
                *self.updater.stacks,
                self.ranges,
                self.stale,
                self.updater.programs,
                self.updater.table,
                self.model_table,
                self.scratch,
                self.inputs,
                self.input_offsets,
                self.input_scale,
                self.targets,
                schedule[:, first - start :],
                weights.sizes[1],
                self.input_count,
                schedule.stride(0) // schedule.stride(1),
                self.updater.window,
                first,
                end,
                *self.epoch_sizes,
                self.shape,
                self.updater.function,
                num_warps=4,
                enable_fp_fusion=True,
                num_stages=1,
                maxnreg=128 if is_light else None,  # four programs per multiprocessor
            )

    def _split_into_terms(self, inputs: Tensor) -> Tensor:
        """Return [rows, 1 or 2, padded columns] in float16: values, and under `highest` their residuals."""
        count, columns = 1 + self.shape.ACCURATE.value, inputs.shape[1]
        terms = inputs.new_zeros(len(inputs), count, self.shape.STRIDE.value, dtype=torch.float16)
        for part, rows in zip(terms.split(8192), inputs.split(8192), strict=True):
            remainder = rows / self.input_scale
            for term in part[:, :, :columns].unbind(1):
                remainder -= term.copy_(remainder)
        return terms


def _count_stages(common: Constants, row_tile: int, has_large_memory: bool) -> int:
    """Return how many tiles to prefetch at once. Each occupies shared memory, with its state."""
    is_large = row_tile == 128 and (common["ACCURATE"] or common["STATES"] > 1)
    return 3 if has_large_memory and not is_large else 2


ON_CHIP_STEPS_PER_LAUNCH = 512
TILE_VALUES = 1024  # per tile of rows by units or inputs; more would exceed the registers


class OnChipBackend(CudaKernelBackend):
    stored_name = "OnChipBackend"

    def __init__(self, trial_group: TrialGroup, constants: Constants | None = None) -> None:
        constants = constants or self.get_constants(trial_group.trials, trial_group.device)
        super().__init__(trial_group, constants, stride=None)
        self.shape = on_chip.Shape(**{name: tl.constexpr(value) for name, value in constants.items()})
        self.inputs, input_offsets = trial_group.concatenate_splits("inputs")
        self.targets, target_offsets = trial_group.concatenate_splits("targets")
        entries = [
            [get_max_width(trial), split, input_offsets[split], target_offsets[split]]
            for trial, split in zip(trial_group.trials, trial_group.split_indices, strict=True)
        ]
        self.model_table = torch.tensor(entries, device=trial_group.device)

    @classmethod
    def get_constants(cls, trials: Sequence[Trial], device: torch.device) -> Constants:
        common, batch_size = get_common_constants(trials), get_batch_size(trials[0])
        tiles = {
            "UNIT_TILE": round_to_tile(max(map(get_max_width, trials)) + 1),
            "INPUT_TILE": round_to_tile(count_input_columns(trials)),
            "OUTPUT_TILE": round_to_tile(common["OUTPUTS"]),
        }
        row_tile = min(TILE_VALUES // max(tiles.values()), round_to_tile(batch_size))
        return common | tiles | {"ROW_TILE": row_tile, "BATCH": triton.cdiv(batch_size, row_tile) * row_tile}

    @classmethod
    def get_verification_widths(cls, constants: Constants) -> list[int]:
        return [constants["UNIT_TILE"] - 1, constants["UNIT_TILE"] // 2 + 1]

    def run(self, start: int, stop: int) -> None:
        has_one_batch = self.trial_group.steps_per_epoch == 1
        for first, end in self.updater.iterate_spans(start, stop, ON_CHIP_STEPS_PER_LAUNCH):
            schedule = self.get_batch_rows(0, 1) if has_one_batch else self.get_batch_rows(first, end)
            on_chip.train[(len(self.model_table),)](
                *self.networks.weights.blocks,
                *self.updater.stacks,
                self.updater.programs,
                self.updater.table,
                self.model_table,
                self.inputs,
                self.targets,
                schedule,
                self.networks.weights.sizes[1],
                self.input_count,
                schedule.stride(0) // self.shape.BATCH.value,
                0 if has_one_batch else 1,
                self.updater.window,
                first,
                end,
                *self.epoch_sizes,
                self.shape,
                self.updater.function,
                num_warps=4,
                enable_fp_fusion=True,
                num_stages=1,
            )


class CudaUpdate(Update):
    """Applies the rules with `StackedUpdater`. It has the tensors of `Update`, so they share checkpoints."""

    def __init__(self, trial_group: TrialGroup, blocks: list[Tensor], padding: Sequence[Tensor] = ()) -> None:
        self.updater = create_updater(trial_group, blocks, padding)
        self.states, self.count = self.updater.get_states(), self.updater.count

    def can_be_captured(self) -> bool:
        return self.count.is_cuda  # a CPU graph would miss the writes of Triton's interpreter

    def prepare_step(self, step: int) -> None:
        self.updater.prepare_step(step)

    def apply_gradients(self, gradients: list[Tensor]) -> None:
        self.updater.step(gradients)
