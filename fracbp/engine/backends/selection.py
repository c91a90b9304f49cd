"""Assigns trials to backends, in the order of `BACKEND_FACTORIES`. Backends differ only in rounding.

| trials                                          | backend                |
|-------------------------------------------------|------------------------|
| any optimizer on any module                     | PlainBackend           |
| the same on static modules, without a closure   | BatchedGradientBackend |
| an elementwise rule on static modules           | FlatUpdateBackend      |
| an elementwise rule on MLPs                     | BatchedBackend         |
| the same on a CPU, in float32, if it is traced  | CpuKernelBackend       |
| the same on a GPU, if the kernel is faster      | FusedBackend           |
| the same, if the networks are small             | OnChipBackend          |

No factory reads a clock or the disk cache, so a resumed run makes the same choice. Factories are separate
from their backends so that Numba and Triton are imported only for trials that use them.
"""

__lazy_modules__ = ["fracbp.engine.backends.cpu_kernels"]

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Protocol

import numpy as np
import torch

from fracbp.config.trial import Trial
from fracbp.data.loading import load_dataset
from fracbp.engine import partitioning
from fracbp.engine.backends import Backend
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.cpu_kernels import CpuKernelBackend, CpuUpdate
from fracbp.engine.backends.modules import PlainBackend
from fracbp.engine.backends.verification import can_compile_rule, select_optimization
from fracbp.engine.cost_model import (
    count_step_products,
    count_step_values,
    count_steps,
    count_weights,
    get_batch_size,
    get_layer_sizes,
    get_max_width,
    has_flat_update,
    has_large_first_layer,
    round_to_tile,
    supports_dense_backends,
)
from fracbp.engine.trial_group import TrialGroup, get_trial_rule, list_programs
from fracbp.engine.update import Update
from fracbp.kernels.tracing import trace_rule
from fracbp.kernels.verification import KernelVerifier
from fracbp.torch_runtime import supports_triton

# The CPU kernels give a network one core. Above both limits, multithreaded BLAS is faster.
MAX_CPU_KERNEL_WIDTH, MAX_CPU_KERNEL_PRODUCTS = 256, 30_000_000
MIN_CPU_UPDATE_WEIGHTS = 50_000  # per network; with fewer, torch's update of the whole group is faster
_SAMPLE_ROWS = 200


def uses_cpu_kernels(trial: Trial, device: torch.device) -> bool:
    """Return whether `trial` uses the CPU kernels. Like its result, that is independent of other trials."""
    if device.type != "cpu" or not supports_dense_backends(trial) or trial.train.dtype != "float32":
        return False
    return not _is_large(trial) and can_compile_rule(trial, run_cpu_kernel=True)


def uses_cpu_update(trials: Sequence[Trial], device: torch.device) -> bool:
    """Return whether to use `CpuUpdate`. It needs one width, because it would also update padding."""
    first = trials[0]
    is_cpu_float32 = device.type == "cpu" and first.train.dtype == "float32"
    if not is_cpu_float32 or count_weights(first) < MIN_CPU_UPDATE_WEIGHTS:
        return False
    has_one_width = all(trial.model.hidden == first.model.hidden for trial in trials)
    return has_one_width and all(can_compile_rule(trial, run_cpu_kernel=True) for trial in trials)


def _is_large(trial: Trial) -> bool:
    if get_max_width(trial) <= MAX_CPU_KERNEL_WIDTH or count_step_products(trial) <= MAX_CPU_KERNEL_PRODUCTS:
        return False
    dataset, sizes = load_dataset(trial.data), get_layer_sizes(trial)
    sample = dataset.inputs[:_SAMPLE_ROWS]
    zero_fraction = 0.0 if dataset.standardise else 1 - np.count_nonzero(sample) / sample.size
    skipped = zero_fraction * sizes[0] * sizes[1] * get_batch_size(trial)  # the kernels skip zero inputs
    return count_step_products(trial) - skipped > MAX_CPU_KERNEL_PRODUCTS


MAX_DEPTH = 6  # the layers are unrolled, so compiling grows with depth; none deeper has run on a GPU
MAX_PROGRAMS = 6  # each is a branch in the kernel's inner loops
MAX_FUSED_STATES = 4  # more exceed the registers, and their memory traffic dominates a step anyway
ON_CHIP_TILE = 64  # the maximum of inputs, units or outputs, in whole tiles
ON_CHIP_VALUES = 8192  # weights and their state, in whole tiles: 64 registers of each thread
FUSED_PADDING_VALUES = 200_000_000  # padding costs a kernel only memory, so its groups mix widths freely

# Triton caches compiled code on disk, so compile time is ignored, except that short trainings skip it.
MIN_COMPILED_STEPS = 100

# The seconds of a step on an H100: a fixed part, and a part for each weight and activation.
TORCH_STEP = 8.4e-5  # measured on 0.1.0: 135 Boston networks, which are bound by their launches
TORCH_VALUE = 3e-11  # an estimate
KERNEL_STEP = 1e-5  # an estimate
KERNEL_VALUE = 5e-12  # an estimate, roughly confirmed by the MNIST grid's measured 1.35 ms
KERNEL_SERIAL_VALUE = 1e-9  # an estimate: a network has one multiprocessor, however idle the others are

_verifier = KernelVerifier("the compiled training kernel")


def get_cuda_kernel_key(trial: Trial) -> Hashable:
    """Return a key that is equal for trials that may share a CUDA kernel, or None if none applies."""
    has_one_width = supports_dense_backends(trial) and isinstance(trial.model.hidden, int)
    if not (has_one_width and trial.model.depth <= MAX_DEPTH and _can_be_compiled(trial)):
        return None
    names = _get_state_names(trial)
    if len(names) > MAX_FUSED_STATES and not fits_on_chip(trial):
        return None
    return ("state", *names)


def split_by_programs(trials: list[Trial]) -> list[list[Trial]]:
    """Split trials with one kernel key, so that no kernel has more than `MAX_PROGRAMS` programs."""
    programs = list_programs(trials)
    groups = [programs[first : first + MAX_PROGRAMS] for first in range(0, len(programs), MAX_PROGRAMS)]
    if len(groups) == 1:
        return [trials]
    return [
        [trial for trial in trials if trace_rule(get_trial_rule(trial)).program in group] for group in groups
    ]


def fits_on_chip(trial: Trial) -> bool:
    if trial.model.depth != 1:
        return False
    inputs, units, outputs = get_layer_sizes(trial)
    inputs, units, outputs = round_to_tile(inputs + 1), round_to_tile(units + 1), round_to_tile(outputs)
    copies = 1 + len(_get_state_names(trial))
    values = copies * units * (inputs + outputs)
    return max(inputs, units, outputs) <= ON_CHIP_TILE and values <= ON_CHIP_VALUES


def is_cuda_kernel_faster(trials: Sequence[Trial], device: torch.device) -> bool:
    """Return whether a CUDA kernel is estimated to beat torch on `trials`, which could form one group."""
    widest = max(trials, key=get_max_width)
    if not (_is_worth_compiling(widest, device) and get_cuda_kernel_key(widest)):
        return False
    values = sum(map(count_step_values, trials))
    torch_seconds = TORCH_STEP + TORCH_VALUE * values
    kernel_seconds = KERNEL_STEP + max(KERNEL_VALUE * values, KERNEL_SERIAL_VALUE * count_step_values(widest))
    return kernel_seconds < torch_seconds


def select_cuda_kernel(
    trials: Sequence[Trial], device: torch.device
) -> Callable[[TrialGroup], Backend] | None:
    """Return the verified CUDA kernel backend for `trials`, or None."""
    if not is_cuda_kernel_faster(trials, device) or not _can_share_code(trials):
        return None
    from fracbp.engine.backends import cuda_verification
    from fracbp.engine.backends.cuda_kernels import FusedBackend, OnChipBackend

    backend = OnChipBackend if fits_on_chip(max(trials, key=get_max_width)) else FusedBackend
    key = backend, tuple(backend.get_constants(trials, device).items()), list_programs(trials)
    check = partial(cuda_verification.verify_kernel, backend, trials, device)
    return backend if _verifier.verify(key, device, check) else None


def select_cuda_update(trials: Sequence[Trial], device: torch.device) -> type[Update]:
    """Return the class that applies the rule where torch computes the gradients."""
    if not _is_worth_compiling(trials[0], device) or not _can_share_code(trials):
        return Update
    from fracbp.engine.backends import cuda_verification
    from fracbp.engine.backends.cuda_kernels import CudaUpdate

    key = CudaUpdate, list_programs(trials)
    is_verified = _verifier.verify(key, device, partial(cuda_verification.verify_update, trials, device))
    return CudaUpdate if is_verified else Update


def _is_worth_compiling(trial: Trial, device: torch.device) -> bool:
    return device.type == "cuda" and count_steps(trial) >= MIN_COMPILED_STEPS and supports_triton(device)


def _can_be_compiled(trial: Trial) -> bool:
    return trial.train.dtype == "float32" and can_compile_rule(trial, run_cpu_kernel=False)


def _get_state_names(trial: Trial) -> tuple[str, ...]:
    return trace_rule(get_trial_rule(trial)).state_names


def _can_share_code(trials: Sequence[Trial]) -> bool:
    """Return whether one kernel fits all `trials`. A group formed for another backend or device may not."""
    if not all(map(_can_be_compiled, trials)):
        return False
    return len(set(map(_get_state_names, trials))) == 1 and len(list_programs(trials)) <= MAX_PROGRAMS


class BackendFactory(Protocol):
    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        """Return groups of the `trials` that the backend supports. Later factories get the others."""

    def create_backend(self, trial_group: TrialGroup) -> Backend | None:
        """Return the backend, with initialised networks, or None if it does not support `trial_group`."""


class CpuKernelFactory:
    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        return partitioning.balance_among_cores(
            [each for each in trials if uses_cpu_kernels(each, device)], workers
        )

    def create_backend(self, trial_group: TrialGroup) -> Backend | None:
        widest = max(trial_group.trials, key=get_max_width)
        return CpuKernelBackend(trial_group) if uses_cpu_kernels(widest, trial_group.device) else None


class CudaKernelFactory:
    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        keys = {trial: get_cuda_kernel_key(trial) for trial in trials} if device.type == "cuda" else {}
        keyed = ((trial, (partitioning.get_batch_key(trial), key)) for trial, key in keys.items() if key)
        parts = chain(*map(split_by_programs, partitioning.group_by_key(keyed)))
        buckets = [part for part in parts if is_cuda_kernel_faster(part, device)]
        candidates = partitioning.split_buckets(buckets, device, workers, FUSED_PADDING_VALUES)
        return [candidate for candidate in candidates if select_cuda_kernel(candidate, device)]

    def create_backend(self, trial_group: TrialGroup) -> Backend | None:
        trials = trial_group.trials
        kernel = supports_dense_backends(trials[0]) and select_cuda_kernel(trials, trial_group.device)
        return kernel(trial_group) if kernel else None


class BatchedFactory:
    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        keyed = (
            (each, partitioning.get_group_key(each, device))
            for each in filter(supports_dense_backends, trials)
        )
        return partitioning.split_buckets(partitioning.group_by_key(keyed), device, workers)

    def create_backend(self, trial_group: TrialGroup) -> Backend | None:
        trials, device = trial_group.trials, trial_group.device
        if not supports_dense_backends(widest := max(trials, key=get_max_width)):
            return None
        stride = get_layer_sizes(widest)[0] + 1 if has_large_first_layer(widest) else None
        update = CpuUpdate if uses_cpu_update(trials, device) else select_cuda_update(trials, device)
        return BatchedBackend(trial_group, trial_group.create_dense_networks(stride), update)


class ModuleFactory:
    """Supports every trial."""

    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        return partitioning.group_modules(trials, device, workers)

    def create_backend(self, trial_group: TrialGroup) -> Backend:
        trials, networks = trial_group.trials, trial_group.create_modules()
        optimization = select_optimization(trial_group, networks)
        if optimization is None:
            return PlainBackend(trial_group, networks)
        update = (
            select_cuda_update(trials, trial_group.device) if all(map(has_flat_update, trials)) else Update
        )
        return optimization.create_backend(trial_group, networks, update)


BACKEND_FACTORIES: list[BackendFactory] = [
    CpuKernelFactory(),
    CudaKernelFactory(),
    BatchedFactory(),
    ModuleFactory(),
]


def group_trials(trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
    groups: list[list[Trial]] = []
    for factory in BACKEND_FACTORIES:
        grouped = set(chain(*groups))
        free_workers = workers if device.type == "cpu" else max(1, workers - len(groups))
        groups += factory.group_trials([each for each in trials if each not in grouped], device, free_workers)
    return groups


def select_backend(trial_group: TrialGroup) -> Backend:
    return next(filter(None, (factory.create_backend(trial_group) for factory in BACKEND_FACTORIES)))
