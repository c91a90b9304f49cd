"""`torch.optim` classes are called as a plain loop calls them."""

import io
from dataclasses import replace

import pytest
import pytorch_optimizer
import torch
from torch import nn

import fracbp
from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine import scheduler, trainer
from fracbp.engine.cost_model import get_probe
from fracbp.engine.plain_loop import ClosureMode, get_capabilities, get_default_lr
from fracbp.engine.scheduler import estimate_gpu_saving
from fracbp.errors import UserError
from fracbp.rules.factory import create_optimizer_spec
from tests.engine.reference_loop import assert_same_network, train_alone, wrap_after_backward
from tests.engine.stateful_modules import TwoLayers
from tests.engine.test_user_modules import (
    CPU,
    TRAIN,
    advance_to,
    create_trial,
    finish_training,
    start_training,
)
from tests.engine.user_code import create_data


class CubedSGD(torch.optim.SGD):
    """A closure would overwrite the gradients that it has just edited."""

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = parameter.grad + parameter.grad**3
        return super().step(closure)


class NoisySGD(torch.optim.SGD):
    """Its first draw comes after any probe has ended."""

    def step(self):
        self.state["clock"]["count"] = count = self.state["clock"].get("count", 0) + 1
        for parameter in self.param_groups[0]["params"] if count > 16 else ():
            parameter.grad += 0.1 * torch.randn_like(parameter)
        super().step()


class AccumulatingSGD(torch.optim.SGD):
    def zero_grad(self):
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.grad *= 0.5


class SwitchingSGD(torch.optim.SGD):
    """Its state_dict lacks an attribute that first changes after any probe has ended."""

    gain = 1.0

    def step(self):
        self.state["clock"]["count"] = count = self.state["clock"].get("count", 0) + 1
        if count == 20:
            self.gain = 3.0
        for parameter in self.param_groups[0]["params"]:
            parameter.grad *= self.gain
        super().step()


class CachedLrSGD(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.lr = lr

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= self.lr * parameter.grad


class IdleWithoutClosure(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure) if closure else None


class ClassCounterSGD(torch.optim.SGD):
    count = 0

    def step(self):
        ClassCounterSGD.count += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= ClassCounterSGD.count
        super().step()


def train_with_class(trial, optimizer_class):
    def create(parameters):
        optimizer = optimizer_class(parameters, lr=trial.optimizer.lr)
        return optimizer, wrap_after_backward(lambda loss: optimizer.step())

    return train_alone(trial, create)


@pytest.mark.parametrize("optimizer_class", [CubedSGD, NoisySGD, AccumulatingSGD, SwitchingSGD, CachedLrSGD])
def test_a_class_equals_its_plain_loop_with_or_without_an_interruption(optimizer_class):
    trial = create_trial(TwoLayers, optimizer=create_optimizer_spec(optimizer_class, lr=0.1))
    trainer.check_trial(trial)
    interrupted, resumed = start_training([trial]), start_training([trial])
    advance_to(interrupted, 21)
    file = io.BytesIO()
    with torch.no_grad():
        torch.save(interrupted.state_dict(), file)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.step == (0 if optimizer_class in (AccumulatingSGD, SwitchingSGD) else 21)
    for training in (interrupted, resumed):
        assert_same_network(finish_training(training)[0], train_with_class(trial, optimizer_class))


@pytest.mark.parametrize(
    ("optimizer_class", "options", "expected"),
    [
        (torch.optim.Adam, {}, ClosureMode.NONE),
        (CubedSGD, {}, ClosureMode.NONE),
        (torch.optim.LBFGS, {}, ClosureMode.INSTEAD_OF_BACKWARD),
        (IdleWithoutClosure, {}, ClosureMode.INSTEAD_OF_BACKWARD),
        (pytorch_optimizer.SAM, {"base_optimizer": torch.optim.SGD}, ClosureMode.AFTER_BACKWARD),
    ],
)
def test_only_a_class_that_needs_a_closure_gets_one(optimizer_class, options, expected):
    spec = create_optimizer_spec(optimizer_class, lr=0.1, **options)
    assert get_capabilities(spec, get_probe(create_trial(TwoLayers)))[:2] == (expected, True)


@pytest.mark.parametrize(
    ("optimizer_class", "train", "message"),
    [
        (CachedLrSGD, replace(TRAIN, warmup=2), "train.schedule=constant train.warmup=0"),
        (CachedLrSGD, replace(TRAIN, schedule="cosine"), "schedule would have no effect"),
        (ClassCounterSGD, TRAIN, r"state that all networks share \(count\)"),
    ],
)
def test_a_class_that_would_train_wrongly_is_refused(optimizer_class, train, message):
    with pytest.raises(UserError, match=message):
        trainer.check_trial(
            create_trial(TwoLayers, optimizer=create_optimizer_spec(optimizer_class, lr=0.1), train=train)
        )
    assert ClassCounterSGD.count == 0


class RarelyClearedSGD(torch.optim.SGD):
    """It accumulates gradients over more steps than any probe takes."""

    def zero_grad(self):
        pass

    def step(self):
        self.state["clock"]["count"] = count = self.state["clock"].get("count", 0) + 1
        if count == 23:
            super().step()


def test_accumulated_gradients_survive_an_interruption():
    trial = create_trial(TwoLayers, optimizer=create_optimizer_spec(RarelyClearedSGD, lr=0.01))
    interrupted, resumed = start_training([trial]), start_training([trial])
    advance_to(interrupted, 21)
    with torch.no_grad():
        resumed.load_state_dict(interrupted.state_dict())
    assert_same_network(finish_training(resumed)[0], train_with_class(trial, RarelyClearedSGD))


def test_a_new_class_is_not_reported_as_changing_shared_state(caplog):
    class NewSGD(CubedSGD):
        def step(self):
            super().step()

    trainer.check_trial(create_trial(TwoLayers, optimizer=create_optimizer_spec(NewSGD, lr=0.1)))
    assert caplog.messages == []


def create_sgd_with_noise_hook(params, lr=0.1):
    def add_noise(optimizer, args, kwargs):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad += 0.1 * torch.randn_like(parameter)

    optimizer = torch.optim.SGD(params, lr)
    optimizer.register_step_pre_hook(add_noise)
    return optimizer


def test_a_hook_on_a_torch_class_draws_from_the_networks_stream():
    trial = create_trial(TwoLayers, optimizer=create_optimizer_spec(create_sgd_with_noise_hook, lr=0.1))
    [outcome] = scheduler.train_trials([trial], [CPU])
    assert_same_network(outcome, train_with_class(trial, create_sgd_with_noise_hook))


def test_a_class_is_probed_on_the_users_model():
    def create_model(input_shape, outputs, hidden):
        return nn.EmbeddingBag(7, outputs, sparse=True)

    spec = create_optimizer_spec(torch.optim.SparseAdam, lr=0.1)
    trial = create_trial(create_model, optimizer=spec, data=create_data(4, tokens=True))
    trainer.check_trial(trial)
    assert_same_network(
        scheduler.train_trials([trial], [CPU])[0], train_with_class(trial, torch.optim.SparseAdam)
    )


def test_a_subclass_inherits_its_default_lr():
    assert [get_default_lr(create_optimizer_spec(each)) for each in (CubedSGD, CachedLrSGD)] == [1e-3, 0.1]


@pytest.mark.parametrize("settings", [{"model.hidden": 4, "search.budget": 4}, {"search.high": 3}])
def test_tuning_tries_the_default_lr_within_the_budget(settings):
    common = {
        "optimizer": pytorch_optimizer.DAdaptSGD,
        "train.epochs": 5,
        "search.repeats": 1,
        "report": False,
    }
    trials = fracbp.run(common | settings).trials
    probes = trials[trials.role == "probe"]
    assert 1.0 in set(probes.lr)
    assert len(probes) == settings.get("search.budget", len(probes))


def test_a_gpu_saves_nothing_on_small_networks_that_it_would_train_one_by_one():
    def create_boston_trial(optimizer):
        return Trial(DataSpec("boston"), Split(), ModelSpec(10), optimizer, TrainSpec(1000))

    assert estimate_gpu_saving([create_boston_trial(create_optimizer_spec(torch.optim.Adam, lr=0.1))]) < 0
    assert estimate_gpu_saving([create_boston_trial(BuiltInOptimizerSpec(lr=0.1))]) > 0
