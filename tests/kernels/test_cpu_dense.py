"""The kernels for dense networks, against a plain loop of autograd in float64."""

import math
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from fracbp.kernels.cpu import host
from fracbp.kernels.cpu.dense.networks import (
    CompiledLeapfrog,
    DenseStepper,
    NetworkShape,
    PackedBatches,
    PackedNetworks,
    allocate_aligned,
)
from fracbp.kernels.cpu.dense.records import (
    ACTIVATIONS,
    BY_ROW,
    BY_UNIT,
    HEADS,
    PASS_WIDTH,
    SPARSE,
    Layout,
    select_layout,
)
from fracbp.rules import Caputo, Rule, chain
from tests.kernels.sample_rules import Annealed, History, create_step

LAYOUTS = {"by row": Layout(BY_ROW), "by unit": Layout(BY_UNIT), "sparse": Layout(SPARSE, 64)}
STEPS = 5
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


@dataclass
class Case:
    shape: NetworkShape
    rule: Rule
    inputs: torch.Tensor
    targets: torch.Tensor
    start: torch.Tensor
    rows: torch.Tensor
    bounds: list
    lrs: torch.Tensor

    def create_batches(self):
        return PackedBatches(self.shape.layout, self.inputs, self.targets).fill(self.rows, self.bounds)


def create_random_case(seed, layout, one_output=False):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    hidden = [rng.choice([1, 2, 3, 7, 8, 10, 16, 21, 33, 70, 150]) for _ in range(rng.choice([1, 1, 2, 4]))]
    sizes = (rng.choice([1, 5, 13, 63, 64, 140]), *hidden, rng.choice([1, 2, 3, 10, 17]))
    sizes = (*sizes[:2], 1) if one_output else sizes
    shape = NetworkShape(sizes, rng.choice(ACTIVATIONS), rng.choice(HEADS), layout)
    batch = rng.choice([1, 2, 9, 32, 100, 128, 241, 600])
    bounds = rng.choice([[0, batch], [0, batch, 2 * batch, 2 * batch + rng.randint(1, batch)]])

    inputs = torch.randn(700, sizes[0] + 1, generator=generator)
    inputs *= torch.rand(inputs.shape, generator=generator) < rng.choice([0.02, 0.2, 1])
    inputs[:, -1] = 1
    targets = torch.randn(700, sizes[-1], generator=generator).softmax(1)
    layers = [
        torch.randn((n + 1) * units, generator=generator) / (n + 1) ** 0.5 for n, units in pairwise(sizes)
    ]
    rule = rng.choice([Caputo(rng.uniform(0.1, 1)), chain(History(rng.uniform(0.3, 0.9)), Annealed())])
    rows = torch.randint(700, (bounds[-1],), generator=generator)
    lrs = 0.02 * torch.rand(STEPS, generator=generator)
    return Case(shape, rule, inputs, targets, torch.cat(layers), rows, bounds, lrs)


def compute_reference_outputs(shape, weights, inputs, targets):
    """Return the per-target losses and the predictions, as [rows, outputs]."""
    values = inputs[:, :-1].double()
    for index, part in enumerate(weights.split(shape.layer_sizes)):
        layer = part.view(-1, shape.sizes[index + 1])
        values = (getattr(torch, shape.activation)(values) if index else values) @ layer[:-1] + layer[-1]
    if shape.head == "softmax":
        return -targets * values.log_softmax(1), values.softmax(1)
    predictions = values.sigmoid() if shape.head == "sigmoid" else values
    return (predictions - targets) ** 2 / 2, predictions


def train_with_autograd(case):
    weights = case.start.double()
    state = case.rule.init(weights)
    for step, lr in enumerate(case.lrs):
        batch = step % (len(case.bounds) - 1)
        rows = case.rows[case.bounds[batch] : case.bounds[batch + 1]]
        point = weights.clone().requires_grad_()
        losses, _ = compute_reference_outputs(case.shape, point, case.inputs[rows], case.targets[rows])
        (gradient,) = torch.autograd.grad(losses.sum() / len(rows), point)
        direction, state = case.rule.update(gradient, weights, state, create_step(step + 1, STEPS, weights))
        weights = weights - lr * direction
    return weights


def create_networks(cases):
    networks = PackedNetworks([case.shape for case in cases])
    for weights, case in zip(networks.weights, cases, strict=True):
        weights[: case.shape.size] = case.start
    return networks


def train_with_kernels(cases, boundaries=(0, STEPS)):
    networks, batches = create_networks(cases), [case.create_batches() for case in cases]
    stepper = DenseStepper(networks, [case.rule for case in cases], STEPS)
    for start, stop in pairwise(boundaries):
        stepper.tabulate_steps(start, torch.stack([case.lrs[start:stop] for case in cases]))
        stepper.run(start, stop, batches, first_batch=start)
    for weights, case in zip(networks.weights, cases, strict=True):
        assert not weights[case.shape.size :].any()
    return [weights[: case.shape.size] for weights, case in zip(networks.weights, cases, strict=True)]


@each_layout
@pytest.mark.parametrize("seed", range(30))
def test_training_matches_autograd(seed, layout):
    assert_matches_autograd(create_random_case(seed, layout))


@pytest.mark.parametrize("seed", range(40))
def test_single_output_network_matches_autograd(seed):
    assert_matches_autograd(create_random_case(seed, Layout(BY_ROW), one_output=True))


def assert_matches_autograd(case):
    (actual,), expected = train_with_kernels([case]), train_with_autograd(case)
    change = (expected - case.start).abs().max()
    torch.testing.assert_close(actual.double(), expected, rtol=3e-7, atol=2e-5 * change + 1e-8)


@each_layout
@pytest.mark.parametrize("seed", range(8))
def test_losses_and_predictions_match_torch(seed, layout):
    case = create_random_case(seed, layout)
    batches = PackedBatches(layout, case.inputs, case.targets, for_gradients=False).fill(
        case.rows, case.bounds
    )
    loss, actual = torch.ones(1, dtype=torch.float64), torch.empty(1, case.shape.sizes[-1], len(case.rows))
    create_networks([case]).add_losses([batches], loss, actual)
    rows = case.inputs[case.rows], case.targets[case.rows]
    losses, predictions = compute_reference_outputs(case.shape, case.start.double(), *rows)
    assert loss.item() == pytest.approx(1 + losses.sum().item(), rel=1e-5)
    torch.testing.assert_close(actual[0].T.double(), predictions, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize("seed", range(12))
def test_the_gradient_weights_each_target_by_its_precision(seed):
    case = create_random_case(seed, Layout(BY_ROW), one_output=seed % 3 == 0)
    shape, inputs, targets = case.shape, case.inputs[case.rows], case.targets[case.rows]
    points = torch.stack([case.start, case.start.flip(0) / 4])
    # A cross-entropy belongs to a whole row, so its precision does too.
    outputs = 1 if shape.head == "softmax" else shape.sizes[-1]
    precisions = torch.rand(2, outputs, len(inputs), generator=torch.Generator().manual_seed(seed))
    # Zero steps make half a momentum update, which from zero with step size −2 gives the gradient.
    integrator = CompiledLeapfrog(shape.sizes, shape.activation, shape.head, inputs, targets, count=0)
    _, actual = integrator(points, 0 * points, torch.full_like(points, -2), 0 * points, precisions)
    for point, chain_precisions, gradient in zip(points.double(), precisions, actual, strict=True):
        losses, _ = compute_reference_outputs(shape, point.requires_grad_(), inputs, targets)
        (expected,) = torch.autograd.grad((losses * chain_precisions.T).sum(), point)
        torch.testing.assert_close(
            gradient.double(), expected, rtol=0, atol=1e-5 * expected.abs().max() + 1e-6
        )


def test_a_full_batch_of_a_million_rows_keeps_its_precision():
    case = create_random_case(0, Layout(BY_ROW))
    shape = NetworkShape((2, 2, case.shape.sizes[-1]), "tanh", "linear", Layout(BY_ROW))
    start = case.start[: shape.size]
    small = replace(case, shape=shape, inputs=case.inputs[:, -3:], start=start, rule=Caputo())
    expected = train_with_autograd(replace(small, rows=torch.arange(500), bounds=[0, 500]))
    (actual,) = train_with_kernels([replace(small, rows=torch.arange(500).repeat(2000), bounds=[0, 10**6])])
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=1e-4 * (expected - start).abs().max())


def corrupt_case(case, source):
    start, inputs = case.start.clone(), case.inputs.clone()
    if source == "lr":
        shape = replace(case.shape, activation="relu", head="linear")
        return replace(case, shape=shape, rule=Caputo(0.5), lrs=torch.full((STEPS,), 1e30))
    if source == "input":
        inputs[case.rows[0], 0] = math.inf
    else:
        start[-1 if source == "last weight" else case.shape.layer_sizes[0] - 1] = math.nan
    return replace(case, start=start, inputs=inputs)


@each_layout
@pytest.mark.parametrize("source", ["lr", "input", "first layer", "last weight"])
def test_a_network_diverges_where_autograd_does(layout, source):
    case = corrupt_case(create_random_case(3, layout), source)
    assert not train_with_autograd(case).float().isfinite().all()
    assert not train_with_kernels([case])[0].isfinite().all()


@each_layout
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("activation", ["sigmoid", "tanh"])
def test_saturated_units_and_heads_stay_finite(layout, head, activation):
    case = create_random_case(1, layout)
    shape = replace(case.shape, activation=activation, head=head)
    case = replace(case, shape=shape, start=case.start * 1e6, rule=Caputo(1.0), lrs=case.lrs * 1e-6)
    torch.testing.assert_close(
        train_with_kernels([case])[0].double(), train_with_autograd(case), rtol=1e-3, atol=1
    )


def test_result_is_independent_of_other_models_threads_and_step_boundaries():
    cases = [create_random_case(seed, layout, seed < 3) for seed in range(8) for layout in LAYOUTS.values()]
    with ThreadPoolExecutor(3) as pool:
        alone = [actual for (actual,) in pool.map(lambda case: train_with_kernels([case]), cases)]
    among_diverging = [item for case in cases for item in (corrupt_case(case, "first layer"), case)]
    together = train_with_kernels(among_diverging, boundaries=(0, 1, 3, STEPS))[1::2]
    assert all(map(torch.equal, alone, together))


@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_result_is_independent_of_uninitialised_memory(garbage, monkeypatch):
    def allocate_garbage(count):
        words = allocate_aligned(count)
        words.base.fill(garbage)
        return words

    cases = [create_random_case(seed, layout, seed < 6) for seed in range(16) for layout in LAYOUTS.values()]
    clean = train_with_kernels(cases)
    monkeypatch.setattr("fracbp.kernels.cpu.dense.networks.allocate_aligned", allocate_garbage)
    for case, expected in zip(cases, clean, strict=True):
        assert torch.equal(train_with_kernels([case])[0], expected)


def test_allocation_has_an_overrun_margin():
    for count in range(100):
        words = allocate_aligned(count + 1)
        (_, end), (_, allocated_end) = map(np.lib.array_utils.byte_bounds, (words, words.base))
        assert allocated_end - end >= PASS_WIDTH * words.itemsize


def test_the_layout_suits_the_network():
    assert select_layout((13, 5, 1), 400).kind == BY_ROW
    assert select_layout((13, 5, 1), 1).kind == select_layout((784, 128, 10), 32).kind == BY_UNIT
    assert select_layout((784, 100, 10), 100, density=0.19).kind == SPARSE


def test_denormal_mode_is_restored():
    train_with_kernels([create_random_case(0, Layout(BY_ROW))])
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.skipif(host.NAME == "generic", reason="already running on the generic processor")
def test_kernels_are_correct_on_a_generic_processor():
    files = [__file__, __file__.replace("dense.py", "rules.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True)
