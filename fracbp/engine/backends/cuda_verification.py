"""Verifies a Triton kernel at its first use, against a few steps of `BatchedBackend` in float64.

It trains surrogate trials with the real trials' shapes and rules, on a few random rows and at learning rates
that cannot diverge. So it is cheap for any trial group, and its result depends on the kernel alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec, load_dataset
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.cuda_kernels import FUSED_STEPS_PER_LAUNCH, CudaKernelBackend, CudaUpdate
from fracbp.engine.cost_model import get_batch_size, get_layer_sizes
from fracbp.engine.trial_group import TrialGroup, get_trial_rule
from fracbp.engine.update import Update
from fracbp.kernels.tracing import trace_rule
from fracbp.models.mlp import DenseNetworks
from fracbp.rules import Step

_SLOPE = {"sigmoid": 0.25, "tanh": 1.0, "relu": 0.7}  # the approximate factor by which a unit scales a signal
_WEIGHT_ROUNDING = 2 * torch.finfo(torch.float32).eps


class Reference:
    """One trial after `steps` steps. `tolerance` is the relative error allowed in a layer's gradient."""

    def __init__(self, trial: Trial, steps: int, tolerance: float) -> None:
        self.tolerance = tolerance
        self.layer_sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in pairwise(get_layer_sizes(trial))]
        trial_group = TrialGroup(
            [replace(trial, train=replace(trial.train, dtype="float64"))], torch.device("cpu")
        )
        networks = trial_group.create_dense_networks(None)
        enlarge_middle_layers(networks)
        self.start = copy_weights(networks, 0)
        backend = BatchedBackend(trial_group, networks)
        update = _SensitivityUpdate(trial_group, networks.weights.blocks, self.layer_sizes, tolerance)
        backend.update = update
        backend.run(0, steps)
        self.end = copy_weights(networks, 0)
        self.directions, self.sensitivity = torch.cat(update.directions), update.sensitivity[0]

    def accepts_weights(self, weights: Tensor) -> bool:
        """Return whether each layer of `weights` has changed as expected.

        A rule like Adam magnifies the rounding of a gradient near zero. So each weight is allowed the amount
        by which its sensitivity exceeds its layer's median, which is zero under SGD.
        """
        layers = (each.split(self.layer_sizes) for each in (self.start, self.end, self.sensitivity, weights))
        for before, expected, sensitivity, actual in zip(*layers, strict=True):
            allowance = (sensitivity - sensitivity.median()).clamp_min(0)
            error = ((actual - expected).abs() - allowance).clamp_min(0)
            allowed = self.tolerance * (expected - before).norm() + _WEIGHT_ROUNDING * expected.norm()
            if not error.norm() <= allowed:  # NaN fails too
                return False
        return True


class _SensitivityUpdate(Update):
    """Also applies the rule to slightly lower and higher gradients, each with separate state."""

    def __init__(
        self, trial_group: TrialGroup, blocks: list[Tensor], layer_sizes: Sequence[int], tolerance: float
    ) -> None:
        super().__init__(trial_group, blocks)
        self.layer_sizes, self.tolerance = list(layer_sizes), tolerance
        self.perturbed_states = {sign: self.rule.init(blocks[0].clone()) for sign in (-1, 0, 1)}
        self.directions: list[Tensor] = []
        self.sensitivity = torch.zeros_like(blocks[0])  # the possible effect of the perturbations

    def apply_gradients(self, gradients: list[Tensor]) -> None:
        [gradient], weights = gradients, self.blocks[0].clone()
        layers = gradient.split(self.layer_sizes, 1)
        perturbation = self.tolerance * torch.cat(
            [layer.square().mean().sqrt().expand_as(layer) for layer in layers], 1
        )
        step = Step((self.count + 1).to(weights), self.total, weights.amin, weights.amax)
        directions = {}
        for sign, state in self.perturbed_states.items():
            directions[sign], self.perturbed_states[sign] = self.rule.update(
                gradient + sign * perturbation, weights, dict(state), step
            )
        self.directions.append(directions[0])
        self.sensitivity += self.lr * torch.maximum(
            (directions[1] - directions[0]).abs(), (directions[-1] - directions[0]).abs()
        )
        super().apply_gradients(gradients)


def enlarge_middle_layers(networks: DenseNetworks) -> None:
    """Scale up the middle layers, without which a deep network's first layer would hardly change."""
    for weight, _ in networks.weights.layers.later[:-1]:
        weight.mul_(1.5 / _SLOPE[networks.activation])


def copy_weights(networks: DenseNetworks, model_index: int) -> Tensor:
    """Return a copy of a model's weights, layer after layer, as a float64 vector."""
    weights = networks.get_unpadded_weights(networks.get_tensors(), slice(model_index, model_index + 1))
    return weights[0].to("cpu", torch.float64)


STEPS = FUSED_STEPS_PER_LAUNCH + 2  # so that one launch continues from another
REPEATS = 4  # a miscompiled kernel can fail intermittently
MAX_ROWS = 300  # per batch; the rest of a larger batch is padding
TYPICAL_STEP, MAX_STEP = 2e-4, 5e-3  # per weight and step

_ROUNDING = {"highest": 5e-4, "high": 1e-2}  # the relative error of a step, per layer


def verify_kernel(backend: type[CudaKernelBackend], trials: Sequence[Trial], device: torch.device) -> bool:
    """Return whether the kernel compiled for `trials` changes every layer as the reference does."""
    first, constants = trials[0], backend.get_constants(trials, device)
    inputs, *_, outputs = get_layer_sizes(first)
    batch_size = min(get_batch_size(first), MAX_ROWS)
    data = _create_random_data(
        batch_size, inputs, outputs, has_classes=load_dataset(first.data).classes is not None
    )
    train = replace(first.train, epochs=STEPS, batch_size=batch_size, warmup=2, max_steps=None)
    surrogates = _create_surrogates(
        trials, data, first.model, train, backend.get_verification_widths(constants)
    )
    return _matches_reference(partial(backend, constants=constants), surrogates, device)


def verify_update(trials: Sequence[Trial], device: torch.device) -> bool:
    """Return whether `CudaUpdate` matches the reference for the rules of `trials`, on an arbitrary model."""
    inputs, batch_size = 40, 16
    data = _create_random_data(batch_size, inputs, 3, has_classes=False)
    train = TrainSpec(STEPS, batch_size, "squared", warmup=2, precision="high")  # torch may be using TF32
    surrogates = _create_surrogates(trials, data, ModelSpec(1, 1, "tanh"), train, [60, 30])

    def create_backend(trial_group: TrialGroup) -> BatchedBackend:
        return BatchedBackend(trial_group, trial_group.create_dense_networks(inputs + 1), CudaUpdate)

    return _matches_reference(create_backend, surrogates, device)


def _matches_reference(
    create_backend: Callable[[TrialGroup], CudaKernelBackend | BatchedBackend],
    trials: list[Trial],
    device: torch.device,
) -> bool:
    trials = list(map(_with_stable_lr, trials))
    references = [Reference(trial, STEPS, _compute_tolerance(trial)) for trial in trials]
    for _ in range(REPEATS):
        with torch.cuda.device(device if device.type == "cuda" else -1):
            backend = create_backend(TrialGroup(trials, device))
            enlarge_middle_layers(backend.networks)
            backend.run(0, 1)
            backend.run(1, STEPS)
        for model_index, reference in enumerate(references):
            if not reference.accepts_weights(copy_weights(backend.networks, model_index)):
                return False
    return True


def _compute_tolerance(trial: Trial) -> float:
    """Return the relative error in a layer's change that a correct kernel may have."""
    depth, width = trial.model.depth, get_layer_sizes(trial)[1]
    tolerance = _ROUNDING[trial.train.precision] * (depth + 1)
    if trial.model.activation != "relu":
        return tolerance
    # Rounding can flip the sign of a pre-activation, and then a whole term of the gradient differs.
    terms = width / 2 * get_batch_size(trial) * STEPS
    one_term = 4 / math.sqrt(terms)
    many_terms = 0.08 * math.sqrt(depth) if trial.train.precision == "high" else 0.0
    return tolerance + one_term + many_terms


def _create_random_data(batch_size: int, inputs: int, outputs: int, has_classes: bool) -> LoadedDataSpec:
    rows = 2 * batch_size + batch_size // 2 + 1  # an epoch ends in a short batch
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, inputs)) / math.sqrt(inputs)
    names = [f"x{index}" for index in range(inputs)]
    if has_classes:
        labels = random.integers(outputs, size=rows)
        dataset = Dataset(x, labels, names, ["y"], list(range(outputs)), standardise=False)
    else:
        y = random.normal(size=(rows, outputs)) / math.sqrt(outputs)
        dataset = Dataset(x, y, names, [f"y{index}" for index in range(outputs)], standardise=False)
    return LoadedDataSpec(test=0.0, dataset=dataset)


def _create_surrogates(
    trials: Sequence[Trial], data: LoadedDataSpec, model: ModelSpec, train: TrainSpec, widths: list[int]
) -> list[Trial]:
    """Return at least one trial for each program and one for each width."""
    optimizers = {trace_rule(get_trial_rule(trial)).program: trial.optimizer for trial in trials}.values()
    combinations = islice(zip(cycle(widths), cycle(optimizers)), max(len(widths), len(optimizers)))
    return [
        Trial(data, Split(seed=index), replace(model, hidden=width, bins=None), optimizer, train)
        for index, (width, optimizer) in enumerate(combinations)
    ]


def _with_stable_lr(trial: Trial) -> Trial:
    """Return `trial` at a stable learning rate, derived from the rule's directions at a negligible one."""

    def replace_lr(lr: float) -> Trial:
        return replace(trial, optimizer=replace(trial.optimizer, lr=lr))  # type: ignore[call-arg]

    directions = Reference(replace_lr(1e-30), STEPS, tolerance=0.0).directions
    typical, largest = directions.square().mean(1).sqrt().max().item(), directions.abs().max().item()
    if not 0 < largest < math.inf:
        return replace_lr(TYPICAL_STEP)
    return replace_lr(min(TYPICAL_STEP / typical, MAX_STEP / largest))
