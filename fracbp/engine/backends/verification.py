"""Compares faster backends and compiled rules with the plain loop, on the user's model and data.

A backend is compared over a few steps with real batches, two seeds, and the run's dtype and device. That uses
SGD, because a rule such as Adam would magnify the rounding of gradients near zero.
"""

import gc
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fracbp.caching import cache_per_call
from fracbp.config.optimizer import BuiltInOptimizerSpec, CustomOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.data.prepared import prepare_split
from fracbp.engine.backends import Backend
from fracbp.engine.backends.gradients import LoopGradients, VmapGradients
from fracbp.engine.backends.modules import (
    BatchedGradientBackend,
    FlatUpdateBackend,
    GradientsFactory,
    PlainBackend,
)
from fracbp.engine.cost_model import (
    MIN_CPU_BATCHED_COUNT,
    SharedTrial,
    count_step_values,
    count_steps,
    estimate_seconds,
    get_batch_size,
    get_layer_sizes,
    get_probe,
    has_flat_update,
    is_small_module,
    supports_dense_backends,
)
from fracbp.engine.plain_loop import get_capabilities
from fracbp.engine.task_evaluation import measure_sample_losses
from fracbp.engine.trial_group import TrialGroup, get_trial_lr, get_trial_rule
from fracbp.engine.update import Update
from fracbp.errors import summarize_error, warn_once
from fracbp.kernels.tracing import is_compilable, log_fallback, trace_rule
from fracbp.kernels.verification import verify_real_sample, verify_trace
from fracbp.models.losses import compute_mean_loss, select_head
from fracbp.models.mlp import initialize_layers
from fracbp.models.modules import ModuleGroup, SupervisedModuleGroup
from fracbp.rules.analysis import Sample, apply_rule, is_elementwise
from fracbp.rules.factory import get_rule
from fracbp.rules.fields import is_built_in

_SEEDS = (0, 1)
_MAX_BATCH_SIZE = 256
STEPS_PER_SHAPE = {"cpu": 2, "cuda": 3}  # the last one replays a graph
_RELATIVE_STEP = 1e-3  # the norm of the first update over that of the weights
# The relative error that rounding may cause in a tensor's change. It is dominated by ReLU units and pooling
# windows that switch, and by TF32 or bfloat16 under a lower train.precision.
_TOLERANCES = {"highest": 0.02, "high": 0.2, "bfloat16": 0.4}
_FLOAT64_TOLERANCE = 1e-6


class Optimization(NamedTuple):
    """A faster way to train static modules. `name` is what it adds to the next of `list_optimizations`."""

    name: str
    create_gradients: GradientsFactory | None  # None: each network runs the plain loop
    channels_last: bool = False

    def create_backend(self, trial_group: TrialGroup, networks: ModuleGroup, update: type[Update]) -> Backend:
        for isolated in networks.isolated_modules:
            isolated.channels_last = self.channels_last
        if self.create_gradients is None:
            return PlainBackend(trial_group, networks)
        if all(map(has_flat_update, trial_group.trials)):
            return FlatUpdateBackend(trial_group, networks, self.create_gradients, update)
        return BatchedGradientBackend(trial_group, networks, self.create_gradients)


_create_compiled_gradients = partial(LoopGradients, is_compiled=True)

MAX_GPU_VMAP_VALUES = 4_000_000  # of one network's step; a larger one occupies the GPU without batching
MIN_COMPILED_SECONDS = (
    70_000  # of a group on one core. A GPU then saves about the minute that compiling takes
)


def select_optimization(trial_group: TrialGroup, networks: ModuleGroup) -> Optimization | None:
    """Return the fastest optimization that matches the plain loop. One log line names each that does not."""
    first, last = trial_group.trials[0], trial_group.trials[-1]
    train, subject = first.train, networks.objective.subject
    settings = get_probe(first), get_batch_size(first), train.precision, train.crop, train.flip
    shared = SharedTrial((*settings, first.split == last.split), first)
    optimizations = list_optimizations(trial_group, networks, trial_group.device.type)
    if train.compile is True and not any(each.name == "torch.compile" for each in optimizations):
        warn_once(f"{subject} trains without torch.compile, since its steps vary or its optimizer runs them.")
    for optimization in optimizations:
        reason = _find_mismatch(optimization, shared, SharedTrial((), last), trial_group.device)
        if reason is None:
            return optimization
        warn_once(f"{subject} trains without {optimization.name}, under which it {reason}.")
    return None


def list_optimizations(
    trial_group: TrialGroup, networks: ModuleGroup, device_type: str
) -> list[Optimization]:
    """Return the optimizations that are safe to try, the fastest first."""
    if not networks.is_static:  # a few steps would say nothing about later ones
        return []
    trials, train, on_gpu = trial_group.trials, trial_group.train, device_type == "cuda"
    inspection, is_small = networks.inspection, is_small_module(trials[0])
    rules = [get_rule(trial.optimizer) for trial in trials]
    # A rule that is not elementwise may depend on the strides of the gradients.
    takes_images = _has_images(trials[0]) and all(rule is None or is_elementwise(rule) for rule in rules)
    channels_last = takes_images and (
        train.precision != "highest" if on_gpu else not inspection.has_unsafe_convolution
    )
    optimizations = []
    if all(map(_accepts_gradients, trials)):
        is_long = on_gpu and sum(map(estimate_seconds, trials)) >= MIN_COMPILED_SECONDS
        if train.compile is True or (train.compile == "auto" and is_long):
            optimizations.append(Optimization("torch.compile", _create_compiled_gradients, channels_last))
        # `vmap` would skip tensor hooks and autocast. A graph could not capture its networks' own draws.
        properties = inspection.properties
        is_functional = not (
            properties.backward_runs_python or train.uses_autocast or (on_gpu and properties.draws_random)
        )
        if on_gpu:
            gains_from_batching = len(trials) > 1 and count_step_values(trials[0]) <= MAX_GPU_VMAP_VALUES
        else:
            gains_from_batching = len(trials) >= MIN_CPU_BATCHED_COUNT and is_small
        if is_functional and gains_from_batching:
            optimizations.append(Optimization("vmap", VmapGradients))
        if on_gpu or (gains_from_batching and all(map(has_flat_update, trials))):
            optimizations += [Optimization("the channels-last layout", LoopGradients, True)] * channels_last
            return [*optimizations, Optimization("a CUDA graph" if on_gpu else "flat weights", LoopGradients)]
    return optimizations + [Optimization("the channels-last layout", None, True)] * channels_last


def _has_images(trial: Trial) -> bool:
    tensors = [leaf for leaf in tree_leaves(get_probe(trial).batch) if isinstance(leaf, Tensor)]
    return trial.model.name != "mlp" and any(tensor.ndim == 4 for tensor in tensors)


def _accepts_gradients(trial: Trial) -> bool:
    spec = trial.optimizer
    if not isinstance(spec, CustomOptimizerSpec) or spec.is_rule:
        return True
    return get_capabilities(spec, get_probe(trial)).accepts_gradients


class _Reference(NamedTuple):
    trials: list[Trial]
    initial: list[Tensor]
    final: list[Tensor]


@cache_per_call
def _find_mismatch(
    optimization: Optimization, first: SharedTrial, last: SharedTrial, device: torch.device
) -> str | None:
    """Return how the optimization departs from the plain loop on two trials' splits, or None if it agrees."""
    reference = _train_reference(first, last, device)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # `vmap` would loop
            actual = _train_networks(reference.trials, device, optimization)[1]
    except (torch.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:
        return f"raised {summarize_error(error)}"
    finally:
        # Destroying a graph may free its stream's cuBLAS workspace, so it must precede the next capture.
        if device.type == "cuda":
            gc.collect()
    train = first.trial.train
    tolerance = _FLOAT64_TOLERANCE if train.dtype == "float64" else _TOLERANCES[train.precision]
    if all(_compare_tensors(reference, actual, tolerance)):
        return None
    # In a deep ReLU network, bfloat16 or TF32 rounding alone can exceed the tolerance in some tensors.
    may_be_rounding = (
        train.dtype == "float32"
        and train.precision != "highest"
        and all(tensor.isfinite().all() for tensor in actual)
        and 2 * sum(_compare_tensors(reference, actual, 2 * tolerance)) > len(actual)
    )
    if may_be_rounding and _matches_in_float64(optimization, first, last, device):
        return None
    return "differed from a plain PyTorch loop"


def _matches_in_float64(
    optimization: Optimization, first: SharedTrial, last: SharedTrial, device: torch.device
) -> bool:
    trial = replace(first.trial, train=replace(first.trial.train, dtype="float64", precision="highest"))
    try:
        return not _find_mismatch(optimization, SharedTrial((first.settings, "float64"), trial), last, device)
    except Exception:  # the module lacks float64 support, or the device lacks the memory
        return False


_PLAIN_LOOP = Optimization("the plain loop", None)


@cache_per_call
def _train_reference(first: SharedTrial, last: SharedTrial, device: torch.device) -> _Reference:
    trial = first.trial
    # A compiled function and a task's loss are verified at the shapes that they will have.
    may_shrink = trial.task is None and trial.train.compile is not True and device.type == "cpu"
    batch_size = min(get_batch_size(trial), _MAX_BATCH_SIZE) if may_shrink else get_batch_size(trial)
    train = replace(
        trial.train, batch_size=batch_size, schedule="constant", warmup=0, param_groups=None, max_steps=None
    )
    sgd = BuiltInOptimizerSpec(name="sgd", alpha=1, lr=1.0)
    trial = replace(trial, train=train, optimizer=sgd, reference=None)
    trial = replace(trial, optimizer=BuiltInOptimizerSpec(name="sgd", alpha=1, lr=_compute_lr(trial, device)))
    trials = [trial, replace(trial, split=last.trial.split)]
    return _Reference(trials, *_train_networks(trials, device, _PLAIN_LOOP))


def _compute_lr(trial: Trial, device: torch.device) -> float:
    """Return a learning rate whose steps exceed the weights' rounding, and are too short to amplify it."""
    trial_group = TrialGroup([trial], device)
    backend = PlainBackend(trial_group, trial_group.create_modules(_SEEDS[:1]))
    initial = backend.networks.concatenate_weights()
    backend.run(0, 1)
    lr = float(_RELATIVE_STEP * initial.norm() / (backend.networks.concatenate_weights() - initial).norm())
    return lr if 0 < lr < torch.inf else _RELATIVE_STEP


def _train_networks(
    trials: list[Trial], device: torch.device, optimization: Optimization
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the networks' tensors before and after the steps. The last entry is for evaluation mode."""
    trial_group = TrialGroup(trials, device)
    networks = trial_group.create_modules(_SEEDS)
    initial = _copy_tensors(networks)
    backend = optimization.create_backend(trial_group, networks, Update)
    step_count = STEPS_PER_SHAPE[device.type]
    backend.run(0, step_count + 1)
    if trial_group.training_row_count % trial_group.batch_size > 1:
        for _ in range(step_count):
            backend.run(trial_group.steps_per_epoch - 1, trial_group.steps_per_epoch)
    gradients = getattr(backend, "gradients", None)
    if isinstance(gradients, VmapGradients) and gradients.reads_template_tensors():
        raise NotImplementedError("a parameter or a buffer is used through a second reference")
    if isinstance(networks, SupervisedModuleGroup):
        prepared = trial_group.prepared_splits[trials[0].split]
        chunks = networks.iterate_outputs(
            slice(None), prepared.inputs, prepared.rows["train"][: trial_group.batch_size]
        )
        outputs = torch.cat([outputs for outputs, _ in chunks], 2).cpu()
    else:
        outputs = measure_sample_losses(trial_group, backend).to("cpu", trial_group.dtype)
    return [*initial, torch.zeros_like(outputs)], [*_copy_tensors(networks), outputs]


def _copy_tensors(networks: ModuleGroup) -> list[Tensor]:
    tensors = (
        each
        for isolated in networks.isolated_modules
        for each in (*isolated.trainable, *isolated.module.buffers())
    )
    return [tensor.detach().to("cpu", copy=True) for tensor in tensors]


def _compare_tensors(reference: _Reference, actual: list[Tensor], tolerance: float) -> Iterator[bool]:
    """Yield whether each tensor's change matches. One far below the step's size may be rounding noise."""
    for initial, expected, tensor in zip(reference.initial, reference.final, actual, strict=True):
        if (is_equal := torch.equal(tensor, expected)) or not expected.is_floating_point():
            yield is_equal
            continue
        noise = torch.finfo(expected.dtype).eps * 8 * expected.norm() + 1e-3 * tolerance * _RELATIVE_STEP
        yield bool((tensor - expected).norm() <= tolerance * (expected - initial).norm() + noise)


_RULE_SEEDS = (0, 1)
_STEP_COUNT = 3


def can_compile_rule(trial: Trial, run_cpu_kernel: bool) -> bool:
    """Return whether the trial's rule has a verified trace. If it has none, one log line gives the reason."""
    rule = get_trial_rule(trial)
    if not is_compilable(rule):
        return False
    if is_built_in(rule):
        return True
    trace = trace_rule(rule)
    if verify_trace(rule, trace, count_steps(trial)):
        shared = SharedTrial((trace.program, trace.formulas), trial)
        if not supports_dense_backends(trial) or _verify_on_batches(shared, run_cpu_kernel):
            return True
    log_fallback(rule, "its compiled code and its update method differ in this training")
    return False


@cache_per_call
def _verify_on_batches(shared: SharedTrial, run_cpu_kernel: bool) -> bool:
    """Verify one trial for all those with its program and formulas, which are `shared.settings`."""
    rule, samples = get_trial_rule(shared.trial), _train_eagerly(shared.trial)
    return all(verify_real_sample(trace_rule(rule), rule, sample, run_cpu_kernel) for sample in samples)


def _train_eagerly(trial: Trial) -> Iterator[Sample]:
    """Yield the rule's arguments at the first steps of plain training loops of the trial's dense network."""
    rule = get_trial_rule(trial)
    prepared = prepare_split(trial.data, trial.split, torch.float32, torch.device("cpu"), trial.model.bins)
    head, activation = select_head(prepared.dataset, trial.train.loss), getattr(torch, trial.model.activation)
    training_rows = prepared.rows["train"]

    @torch.enable_grad()
    def compute_gradient(weights: Tensor, shapes: list[torch.Size], rows: Tensor) -> Tensor:
        weights = weights.detach().requires_grad_()
        parts = iter(map(Tensor.view, weights.split([shape.numel() for shape in shapes]), shapes))
        outputs = prepared.inputs[rows, :-1]
        for index, (weight, bias) in enumerate(zip(parts, parts, strict=True)):
            outputs = torch.nn.functional.linear(activation(outputs) if index else outputs, weight, bias)
        return torch.autograd.grad(compute_mean_loss(outputs, prepared.targets[rows], head), weights)[0]

    for seed in _RULE_SEEDS:
        generator = torch.Generator().manual_seed(seed)
        parameters = [tensor for layer in initialize_layers(get_layer_sizes(trial), seed) for tensor in layer]
        weights = torch.cat([tensor.flatten() for tensor in parameters])
        state = rule.init(weights.clone())
        for count in range(1, _STEP_COUNT + 1):
            permutation = torch.randperm(len(training_rows), generator=generator)
            rows = training_rows[permutation[: get_batch_size(trial)]]
            gradient = compute_gradient(weights, [tensor.shape for tensor in parameters], rows)
            sample = Sample(gradient, weights, state, weights.new_tensor(count), count_steps(trial))
            yield sample
            direction, *next_state = apply_rule(rule, sample)
            weights = weights - get_trial_lr(trial) * direction
            state = dict(zip(state, next_state, strict=True))
            if not weights.isfinite().all():
                break
