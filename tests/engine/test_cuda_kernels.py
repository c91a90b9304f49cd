"""The CUDA kernels against the batched backend in float64, on a GPU or under Triton's interpreter."""

import math
import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.modules import FlatUpdateBackend
from fracbp.engine.cost_model import get_layer_sizes
from fracbp.engine.trial_group import TrialGroup
from fracbp.engine.update import Update
from fracbp.rules import Caputo, Rule, chain
from fracbp.rules.factory import create_optimizer_spec
from tests.conftest import ROOT
from tests.engine.user_code import Letnikov, NeedsFloats
from tests.kernels.sample_rules import Annealed
from tests.synthetic import create_synthetic_data

pytest.importorskip("fracbp.engine.backends.cuda_kernels", reason="needs Triton")
from fracbp.engine.backends import cuda_kernels, cuda_verification
from fracbp.kernels.updaters import cuda

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's log2(0)

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@dataclass(frozen=True)
class ScaleFirstStep(Rule):
    """Multiplies the weights by `factor` in its first step, at lr=1. Later steps are those of SGD."""

    factor: float = 1e5

    def update(self, gradient, weights, state, step):
        return torch.where(step.count == 1, weights * (1 - self.factor), gradient), {}


@dataclass(frozen=True)
class Sign(Rule):
    def update(self, gradient, weights, state, step):
        return gradient.sign(), {}


# The rules of each list can share a trial group.
RULES = {
    "grid": [
        BuiltInOptimizerSpec(lr=0.02, alpha=2 / 9),
        BuiltInOptimizerSpec(lr=0.02, name="causal", direction="causal", alpha=8 / 9),
        BuiltInOptimizerSpec(lr=0.02, name="anticausal", direction="anticausal", alpha=0.5, eps=0.3),
        BuiltInOptimizerSpec(lr=0.02, alpha=1),
    ],
    "adam": [
        BuiltInOptimizerSpec(lr=2e-3, rule="adam", alpha=alpha, momentum=alpha, eps=0.1)
        for alpha in (0.5, 0.8)
    ],
    "previous": [
        BuiltInOptimizerSpec(lr=0.05, terminal="previous", alpha=alpha, eps=0.01) for alpha in (0.6, 1.3)
    ],
    "history": [create_optimizer_spec(Letnikov(order, 4), lr=0.02) for order in (0.3, -0.4)],
    "annealed": [create_optimizer_spec(Annealed(decay), lr=0.05) for decay in (0.8, 0.3)],
}
# rows, inputs, outputs, classes, loss, widths, depth, activation, batch, precision
SHAPES = {
    "one of everything": (12, 1, 1, False, "squared", [1, 1, 1, 1], 1, "sigmoid", 1, "highest"),
    "37 classes, short batch": (25, 40, 37, True, "cross_entropy", [3, 70, 64, 5], 1, "relu", 7, "highest"),
    "batch 256": (400, 33, 2, False, "squared", [9, 65], 1, "tanh", 256, "highest"),
    "deep": (40, 6, 40, True, "cross_entropy", [66, 4], 3, "tanh", 20, "highest"),
    "like MNIST": (300, 70, 10, True, "squared", [50, 100], 1, "sigmoid", 100, "high"),
}
SMALL = (30, 5, 2, False, "squared", [4, 6], 1, "tanh", 10, "highest")


def create_update_backend(trial_group):
    inputs = get_layer_sizes(trial_group.trials[0])[0]
    stride = inputs + 1 if inputs % 2 else None  # two blocks of weights, or one
    return BatchedBackend(trial_group, trial_group.create_dense_networks(stride), cuda_kernels.CudaUpdate)


KERNELS = {
    "fused": cuda_kernels.FusedBackend,
    "on chip": cuda_kernels.OnChipBackend,
    "update": create_update_backend,
}


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "interpreter" and torch.cuda.is_available():
        pytest.skip("the GPU runs the kernel itself")
    return CUDA if request.param == "cuda" else CPU


def create_trials(shape, optimizers=RULES["grid"], schedule="constant"):
    rows, inputs, outputs, classes, loss, widths, depth, activation, batch, precision = shape
    data = create_synthetic_data(rows, inputs, outputs, classes, standardise=inputs != 70)
    return [
        Trial(
            data,
            Split(seed=2 * index // len(widths)),
            ModelSpec(width, depth, activation),
            optimizers[index % len(optimizers)],
            TrainSpec(5, batch, loss, warmup=3 * (index % 2), precision=precision, schedule=schedule),
        )
        for index, width in enumerate(widths)
    ]


def flatten_weights(networks, model_index=0, tensors=None):
    return (
        networks.get_unpadded_weights(tensors or networks.get_tensors(), slice(model_index, model_index + 1))[
            0
        ]
        .double()
        .cpu()
    )


def create_reference(trial):
    trial_group = TrialGroup([replace(trial, train=replace(trial.train, dtype="float64"))], CPU)
    return BatchedBackend(trial_group, trial_group.create_dense_networks(None))


def assert_matches_reference(kernel, trials, device, tolerance=1e-4, steps=5):
    backend = KERNELS[kernel](TrialGroup(trials, device))
    if kernel == "fused":
        backend.scratch.fill_(torch.nan)
    backend.run(0, 1)
    backend.run(1, steps)
    for model_index, trial in enumerate(trials):
        reference = create_reference(trial)
        start = flatten_weights(reference.networks)
        reference.run(0, steps)
        expected = flatten_weights(reference.networks)
        assert (flatten_weights(backend.networks, model_index) - expected).norm() < tolerance * (
            expected - start
        ).norm()
        for name, state in reference.get_rule_states()[0].items():
            actual = flatten_weights(
                backend.networks, model_index, [block[name] for block in backend.get_rule_states()]
            )
            assert (actual - state[0]).norm() <= tolerance * state.norm(), name


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_the_fused_kernel_matches_the_reference_at_edge_case_shapes(shape, device, monkeypatch):
    monkeypatch.setattr(cuda_kernels, "FUSED_STEPS_PER_LAUNCH", 2)
    assert_matches_reference(
        "fused", create_trials(shape), device, 5e-5 if shape[-1] == "highest" else 5e-3, steps=4
    )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("kernel", KERNELS)
def test_any_rule_and_schedule_on_a_random_shape(kernel, name, device, monkeypatch):
    monkeypatch.setattr(cuda, "MAX_WINDOW_STEPS", 3)
    random = np.random.default_rng([list(KERNELS).index(kernel), list(RULES).index(name)])

    def choose_one(*choices):
        return choices[random.integers(len(choices))]

    inputs, *widths = random.integers(1, 40, size=1 + len(RULES[name])).tolist()
    classes, loss = choose_one((True, "cross_entropy"), (True, "squared"), (False, "squared"))
    depth = 1 if kernel == "on chip" else choose_one(1, 2)
    activation, batch = choose_one("sigmoid", "tanh", "relu"), choose_one(9, 40, "full")
    shape = (90, inputs, choose_one(2, 3, 17), classes, loss, widths, depth, activation, batch, "highest")
    trials = create_trials(shape, RULES[name], choose_one("cosine", "linear", "step"))
    assert_matches_reference(kernel, trials, device, 5e-4 if name == "adam" else 1e-4)


@pytest.mark.parametrize("factor", [1e5, 2**-20])
def test_a_step_that_takes_the_weights_out_of_float16s_range(factor, device):
    shape = (30, 5, 2, True, "squared", [4], 1, "sigmoid", 10, "highest")
    [trial] = create_trials(shape, [create_optimizer_spec(ScaleFirstStep(factor), lr=1.0)])
    backend, reference = cuda_kernels.FusedBackend(TrialGroup([trial], device)), create_reference(trial)
    backend.run(0, 1)
    scaled = [block.clone() for block in backend.networks.get_tensors()]
    backend.run(1, 2)  # a new run recomputes its scale
    expected = flatten_weights(backend.networks)

    backend = cuda_kernels.FusedBackend(TrialGroup([trial], device))
    backend.run(0, 2)
    torch.testing.assert_close(flatten_weights(backend.networks), expected, rtol=0, atol=0)
    reference.networks.load_tensors([flatten_weights(backend.networks, 0, scaled)[None]])
    reference.update.count += 1
    reference.run(1, 2)
    torch.testing.assert_close(expected, flatten_weights(reference.networks), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("kernel", KERNELS)
def test_weights_loaded_between_runs_are_the_ones_trained(kernel, device):
    [trial] = create_trials(SMALL)[:1]
    backends = KERNELS[kernel](TrialGroup([trial], device)), create_reference(trial)
    for backend in backends:
        backend.run(0, 1)
        backend.networks.load_tensors([block * 3 for block in backend.networks.get_tensors()])
        backend.run(1, 3)
    torch.testing.assert_close(
        *(flatten_weights(backend.networks) for backend in backends), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("cause", [math.inf, math.nan, "lr"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_a_diverged_model_stays_diverged_and_affects_no_other(kernel, cause, device):
    trials = create_trials(SMALL)
    healthy = KERNELS[kernel](TrialGroup(trials, device))
    if cause == "lr":
        trials[0] = replace(trials[0], optimizer=replace(trials[0].optimizer, lr=1e30))
    backend, reference = KERNELS[kernel](TrialGroup(trials, device)), create_reference(trials[0])
    if cause != "lr":
        backend.networks.get_tensors()[0][0, 1] = reference.networks.get_tensors()[0][0, 1] = cause
    for each in (healthy, backend, reference):
        each.run(0, 3)
    assert not flatten_weights(reference.networks).float().isfinite().all()
    assert not flatten_weights(backend.networks, 0).isfinite().all()
    assert torch.equal(flatten_weights(backend.networks, 1), flatten_weights(healthy.networks, 1))


@pytest.mark.gpu
@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("depth", range(1, 7))
def test_the_fused_kernel_is_repeatedly_correct_at_each_depth(depth, precision, has_state):
    name = list(RULES)[1 + depth % 4] if has_state else "grid"
    shape = (40, 6, 70, True, "cross_entropy", [66, 4, 7, 130], depth, "tanh", 20, precision)
    trials = create_trials(shape, RULES[name], "cosine")
    tolerance = (2e-4 if precision == "highest" else 1e-2) * (10 if name == "adam" else 1)
    for _ in range(3):
        assert_matches_reference("fused", trials, CUDA, tolerance)
    assert cuda_verification.verify_kernel(
        cuda_kernels.FusedBackend, trials, CUDA
    )  # it compares each layer separately


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("name", RULES)
def test_the_other_kernels_pass_verification(name, precision):
    trials = create_trials(
        (400, 13, 1, False, "squared", [10] * 4, 1, "tanh", "full", precision), RULES[name]
    )
    assert cuda_verification.verify_kernel(cuda_kernels.OnChipBackend, trials, CUDA)
    assert cuda_verification.verify_update(trials, CUDA)


@torch.no_grad()
def test_the_compiled_update_supports_modules_with_many_states(device):
    train = TrainSpec(1, 10, "squared", schedule="linear")
    rule = chain(Caputo(0.5), Letnikov(memory=cuda.SMALL_TILE_MIN_STATES))
    model = ModelSpec(3, 1, "tanh")
    trials = [
        Trial(create_synthetic_data(40, 5, 2), Split(seed), model, create_optimizer_spec(rule, lr=0.1), train)
        for seed in (0, 1)
    ]
    trial_group = TrialGroup(trials, device)
    backends = [
        FlatUpdateBackend(trial_group, trial_group.create_modules(), update=each)
        for each in (cuda_kernels.CudaUpdate, Update)
    ]
    for backend in backends:
        backend.run(0, 3)
    assert not torch.equal(
        backends[0].networks.concatenate_weights(), trial_group.create_modules().concatenate_weights()
    )
    torch.testing.assert_close(
        *([each.networks.concatenate_weights(), *each.get_tensors()] for each in backends)
    )


def test_different_rules_in_one_group_step_independently_without_a_kernel():
    optimizers = [*RULES["grid"], *RULES["adam"], *RULES["previous"], *RULES["history"]]
    optimizers += [create_optimizer_spec(NeedsFloats(order), lr=0.02) for order in (0.5, 1.5)]
    trials = create_trials((30, 5, 2, False, "squared", [4, 6, 3] * 4, 1, "tanh", 10, "highest"), optimizers)
    trial_group = TrialGroup(trials, CPU)
    backend = BatchedBackend(trial_group, trial_group.create_dense_networks(6))
    backend.run(0, 4)
    for model_index, trial in enumerate(trials):
        reference = create_reference(trial)
        reference.run(0, 4)
        torch.testing.assert_close(
            flatten_weights(backend.networks, model_index),
            flatten_weights(reference.networks),
            rtol=1e-4,
            atol=1e-5,
        )


def test_each_kernel_compiles_for_an_h100():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-m", "tests.engine.dry_compile"], env=environment, cwd=ROOT, check=True)
