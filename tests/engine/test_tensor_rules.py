"""Rules that read norms and shapes, against plain PyTorch loops in float64."""

import json
import math
import os
from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

import fracbp
from fracbp.config.model import ModelSpec
from fracbp.engine import scheduler
from fracbp.engine.backends.modules import PlainBackend
from fracbp.engine.backends.verification import list_optimizations
from fracbp.errors import UserError
from fracbp.optim import RuleOptimizer
from fracbp.rules import Caputo, Momentum, Rule, chain, tunable
from fracbp.rules.factory import create_optimizer_spec
from tests.engine.reference_loop import assert_same_network, train_alone, wrap_after_backward
from tests.engine.stateful_modules import TwoLayers
from tests.engine.test_user_modules import CPU, advance_to, create_trial, finish_training, start_training
from tests.kernels.sample_rules import Formula
from tests.optim.helpers import save_and_load


@dataclass(frozen=True)
class Factored(Rule):
    """Its state has a scalar, and other names for a matrix than for a vector."""

    decay: float = tunable(0.9, 0.5, 0.99)

    def init(self, weights):
        if weights.ndim < 2:
            return {"norm": torch.zeros(())}
        return {"rows": weights.new_zeros(len(weights), 1), "norm": torch.zeros(())}

    def update(self, gradient, weights, state, step):
        norm = self.decay * state["norm"] + gradient.norm()
        if weights.ndim < 2:
            return gradient * float(os.getenv("VECTOR_SCALE", "1")) / (1 + norm), {"norm": norm}
        rows = self.decay * state["rows"] + gradient.flatten(1).square().mean(1, keepdim=True)
        direction = gradient.flatten(1) / (0.1 + rows.sqrt()) * (step.greatest - step.least) / (1 + norm)
        return direction.reshape_as(weights), {"rows": rows, "norm": norm}


class ReferenceOptimizer(torch.optim.Optimizer):
    """`RULE`, written without fracbp."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr, "decay": 0.9})

    @torch.no_grad()
    def step(self, loss=None):
        [group] = self.param_groups
        values = nn.utils.parameters_to_vector(group["params"])
        for weight in group["params"]:
            state, gradient = self.state[weight], weight.grad
            if "previous" in state:
                gradient = gradient * ((weight - state["previous"]).abs() + 0.01) ** 0.5 / math.gamma(1.5)
            state["previous"] = weight.clone()
            state["norm"] = group["decay"] * state.get("norm", 0) + gradient.norm()
            if weight.ndim > 1:
                squares = gradient.square().mean(tuple(range(1, weight.ndim)), keepdim=True)
                state["rows"] = group["decay"] * state.get("rows", 0) + squares
                gradient = gradient / (0.1 + state["rows"].sqrt()) * (values.max() - values.min())
            state["buffer"] = 0.5 * state.get("buffer", 0) + gradient / (1 + state["norm"])
            weight -= group["lr"] * state["buffer"]


RULE = chain(Caputo(0.5, terminal="previous", eps=0.01), Factored(), Momentum(0.5))


def create_parameters(shapes=((3, 4), (4,), (), (2, 3, 2, 2), (128, 80)), dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator).to(dtype)) for shape in shapes]


def take_step(optimizer):
    parameters = optimizer.param_groups[0]["params"]
    for parameter in parameters:
        parameter.grad = (3 * parameter.detach()).sin()
    optimizer.step()
    return parameters


def test_optimizer_matches_a_plain_loop_across_a_schedule_and_a_checkpoint():
    optimizer, reference = (
        RuleOptimizer(create_parameters(), RULE, 0.05),
        ReferenceOptimizer(create_parameters()),
    )
    for step in range(6):
        if step == 3:
            saved = save_and_load(optimizer.state_dict())
            optimizer = RuleOptimizer(optimizer.param_groups[0]["params"], RULE, 1.0)
            optimizer.load_state_dict(saved)
        optimizer.param_groups[0]["decay"] = reference.param_groups[0]["decay"] = 0.9 - step / 10
        torch.testing.assert_close(take_step(optimizer), take_step(reference), rtol=1e-9, atol=1e-9)
    with pytest.raises(UserError, match=r"1_rows of shape \(3, 1\) .* same model"):
        saved["state"][0] = {"1_rows": saved["state"][0]["1_rows"]}
        RuleOptimizer(
            create_parameters([(5, 4), (4,), (), (2, 3, 2, 2), (128, 80)]), RULE, 1.0
        ).load_state_dict(saved)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_tensors_that_a_kernel_would_take_are_passed_whole(dtype):
    optimizer = RuleOptimizer(create_parameters(dtype=dtype), Formula(lambda g, w, _: g / g.norm()), 1.0)
    initial = [parameter.detach().float().clone() for parameter in optimizer.param_groups[0]["params"]]
    for before, parameter in zip(initial, take_step(optimizer), strict=True):
        gradient = parameter.grad.float()
        torch.testing.assert_close(parameter.detach(), (before - gradient / gradient.norm()).to(dtype))


@pytest.mark.parametrize(
    "formula",
    [lambda g, w, factor: g - factor * g.mean(), lambda g, w, factor: g - g.mean() if factor else g],
)
def test_scheduled_field_may_give_a_reduction_an_effect(formula):
    optimizer = RuleOptimizer(create_parameters(), Formula(formula, 0.0), 1.0)
    sums = [parameter.sum() for parameter in take_step(optimizer)]
    optimizer.param_groups[0]["factor"] = 1.0
    torch.testing.assert_close([parameter.sum() for parameter in take_step(optimizer)], sums)


@dataclass(frozen=True)
class DelayedGradient(Rule):
    def init(self, weights):
        return {"history": weights.new_zeros(2, *weights.shape)}

    def update(self, gradient, weights, state, step):
        return state["history"][1], {"history": torch.stack([gradient, state["history"][0]])}


def test_direction_may_be_a_slice_of_the_state():
    optimizer = RuleOptimizer(create_parameters([(3,)]), DelayedGradient(), 1.0)
    [initial] = create_parameters([(3,)])
    for expected in (initial, initial, initial - (3 * initial).sin()):
        assert torch.equal(take_step(optimizer)[0], expected)


def test_decomposition_of_a_diverged_gradient_gives_nan():
    rule = Formula(lambda g, w, _: torch.matmul(*torch.linalg.svd(g, full_matrices=False)[::2]))
    diverged, healthy = create_parameters([(3, 4), (3, 4)])
    diverged.data[0, 0] = math.inf
    initial = healthy.detach().clone()
    take_step(RuleOptimizer([diverged, healthy], rule, 1.0))
    assert diverged.isnan().all()
    torch.testing.assert_close(torch.linalg.svdvals(healthy - initial), initial.new_ones(3))


def test_wrong_direction_shape_at_a_real_tensor_is_refused():
    optimizer = RuleOptimizer(
        create_parameters(), Formula(lambda g, w, _: g.mean(0) if g.ndim > 2 else g), 1.0
    )
    with pytest.raises(UserError, match=r"shape \(3, 2, 2\), for weights of the shape \(2, 3, 2, 2\)"):
        take_step(optimizer)


@pytest.mark.parametrize("model", ["mlp", "module"])
def test_engine_matches_a_plain_loop_and_resumes(model):
    trial = create_trial(TwoLayers, optimizer=create_optimizer_spec(RULE, lr=0.05))
    trial = replace(trial, model=ModelSpec(4), role="final") if model == "mlp" else trial

    def create_reference(parameters):
        optimizer = ReferenceOptimizer(parameters)
        return optimizer, wrap_after_backward(optimizer.step)

    expected = train_alone(trial, create_reference)
    assert_same_network(scheduler.train_trials([trial], [CPU])[0], expected)

    interrupted, resumed = start_training([trial]), start_training([trial])
    assert isinstance(resumed.backend, PlainBackend)
    trial_group = resumed.trial_group
    on_gpu = list_optimizations(trial_group, trial_group.create_modules(), "cuda")
    backend = on_gpu[0].create_backend(trial_group, trial_group.create_modules(), None)
    assert isinstance(backend, PlainBackend)  # each network keeps its own updater
    advance_to(interrupted, 3)
    assert interrupted.step < interrupted.trial_group.total_steps
    with torch.no_grad():
        resumed.load_state_dict(save_and_load(interrupted.state_dict()))
        distributions = resumed.get_distributions(0)
    assert resumed.step == interrupted.step
    states = resumed.backend.loops[0].optimizer.state.values()
    previous = torch.cat([state["0_previous"].flatten() for state in states])
    multipliers = ((distributions["weights"] - previous).abs() + 0.01) ** 0.5 / math.gamma(1.5)
    torch.testing.assert_close(distributions["multipliers"], multipliers)
    assert_same_network(finish_training(resumed)[0], expected)


SETTINGS = {
    "dataset": "wine",
    "model.hidden": 3,
    "train.epochs": 2,
    "train.batch_size": "full",
    "report": False,
}


def test_run_tunes_the_rule_and_trains_its_control(tmp_path):
    settings = {"optimizer": RULE, "optimizer.decay": "auto", "twin": True, "search.repeats": 1}
    study = fracbp.run(SETTINGS | settings, tmp_path)
    assert study.trials["decay"].nunique() > 1 and study.trials["lr"].nunique() > 1
    assert json.loads((tmp_path / "result.json").read_text())["replicates"][0]["twin"]["status"] == "ok"


def test_stored_directory_detects_an_edit_that_affects_only_vectors(tmp_path, monkeypatch):
    settings = SETTINGS | {"optimizer": Factored(), "optimizer.lr": 0.1}
    first, second = (fracbp.run(settings, tmp_path).trials for _ in range(2))
    assert first.equals(second)
    monkeypatch.setenv("VECTOR_SCALE", "2")  # which no digest of the source covers
    with pytest.raises(UserError, match="another version of the code"):
        fracbp.run(settings, tmp_path)
