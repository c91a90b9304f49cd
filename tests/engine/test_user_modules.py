"""Modules with randomness, hidden state or shared parts, against a plain loop on every backend."""

import copy
import io
import json
import random
from dataclasses import replace
from functools import cache
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn

import fracbp
from fracbp.caching import clear_call_caches
from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.config.user_code import UserCode
from fracbp.engine import evaluation, scheduler, trainer
from fracbp.engine.backends import modules as module_backends
from fracbp.engine.backends import verification
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import UserError
from fracbp.rules.factory import create_optimizer_spec
from tests.engine import stateful_modules as modules
from tests.engine import user_code
from tests.engine.graph_emulation import describe_backend, emulate_gpu
from tests.engine.reference_loop import assert_same_network, train_alone
from tests.engine.user_code import create_data

CPU = torch.device("cpu")
TRAIN = TrainSpec(8, 6, dtype="float64")  # 24 steps. Each epoch ends in a short batch
ADAM = BuiltInOptimizerSpec(name="adam", rule="adam", alpha=1, lr=0.05)
FEATURES, IMAGES = create_data(5), create_data(4, 6, 6)


def create_trial(function, seed=0, optimizer=ADAM, train=TRAIN, data=FEATURES, hidden=4):
    model = ModelSpec(hidden, name="custom", code=UserCode.from_object(function))
    return Trial(data, Split(seed), model, optimizer, train, keep_model=True)


@torch.no_grad()
def start_training(trials, device=CPU):
    return trainer.start_training(trials, device)


@torch.no_grad()
def advance_to(training, step):
    while training.step < step:
        training.advance()


@torch.no_grad()
def finish_training(training):
    advance_to(training, training.trial_group.total_steps)
    return training.get_results()


@pytest.fixture(autouse=True)
def empty_caches():
    clear_call_caches()


@pytest.fixture(autouse=True)
def short_curves(monkeypatch):
    """Evaluate four times, since evaluation at each step would take most of the time."""
    monkeypatch.setattr(evaluation, "MIN_MODULE_POINTS", 4)


@pytest.fixture
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def emulated_gpu(monkeypatch):
    emulate_gpu(monkeypatch)


@pytest.mark.parametrize("module", modules.MODULES)
def test_concurrent_networks_equal_their_plain_loops(module, device, two_threads):
    trials = [create_trial(module, seed) for seed in range(3)]
    global_states = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
    results = scheduler.train_trials(trials, [device])
    assert (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
    ) == global_states
    for trial, result in zip(trials, results, strict=True):
        assert_same_network(result, train_alone(trial, device=device))


@pytest.mark.parametrize("seeds", [(0,), (0, 0, 2)])
@pytest.mark.parametrize("module", modules.MODULES)
def test_vmap_and_emulated_graphs_equal_the_plain_loop(module, seeds, emulated_gpu):
    trials = [
        create_trial(module, seed, replace(ADAM, lr=0.05 + index / 100)) for index, seed in enumerate(seeds)
    ]
    for trial, result in zip(trials, finish_training(start_training(trials)), strict=True):
        assert_same_network(result, train_alone(trial))


def create_dropout_network(input_shape, outputs, hidden):
    layers = torch.nn.Linear(input_shape[0], hidden), torch.nn.Dropout(0.3), torch.nn.Linear(hidden, outputs)
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize(
    ("function", "data", "expected"),
    [
        (modules.BatchNormalized, FEATURES, ("FlatUpdateBackend", "VmapGradients", True)),
        (user_code.create_cnn, IMAGES, ("FlatUpdateBackend", "VmapGradients", True)),
        (user_code.TiedAndFrozen, IMAGES, ("FlatUpdateBackend", "VmapGradients", True)),
        (create_dropout_network, FEATURES, ("FlatUpdateBackend", "LoopGradients", True)),
        (modules.SeededPermutation, FEATURES, ("PlainBackend", None, False)),
        (modules.ReassignedData, FEATURES, ("PlainBackend", None, False)),
    ],
)
def test_modules_use_the_fastest_valid_backend(function, data, expected, device, request):
    if device.type == "cpu":
        request.getfixturevalue("emulated_gpu")
    trials = [create_trial(function, seed, data=data) for seed in (0, 1)]
    training = start_training(trials, device)
    for trial, result in zip(trials, finish_training(training), strict=True):
        assert_same_network(result, train_alone(trial, device=device))
    assert describe_backend(training.backend) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("model", [ModelSpec(6, 1, "relu", "lenet"), ModelSpec(16, 3, "relu", "resnet")])
def test_built_in_models_pass_verification_despite_rounding(model, precision, caplog):
    train = TrainSpec(1, 64, precision=precision)
    trials = [Trial(create_data(3, 32, 32, rows=300), Split(seed), model, ADAM, train) for seed in (0, 1)]
    scheduler.train_trials(trials, [torch.device("cuda")])
    assert not caplog.messages


def test_the_emulated_graph_shows_the_fault_that_inspection_prevents(emulated_gpu):
    trial = create_trial(modules.ReassignedBuffer)
    trial_group = TrialGroup([trial], CPU)
    networks = trial_group.create_modules()
    networks.inspection = networks.inspection._replace(
        properties=replace(networks.inspection.properties, draws_random=False)
    )
    with torch.no_grad():
        module_backends.FlatUpdateBackend(trial_group, networks).run(0, trial_group.total_steps)
    assert not torch.allclose(networks.isolated_modules[0].module.mean, train_alone(trial).mean, atol=1e-3)


class IdentityKeyed(modules.TwoLayers):
    """Looks up its parameter by identity, but `vmap` substitutes another tensor."""

    def set_up(self, hidden):
        self.gains = {self.first.weight: 3.0}

    def transform(self, features):
        return features * self.gains.get(self.first.weight, 1.0)


class StrideDependent(nn.Linear):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__(144, outputs)

    def forward(self, images):
        return super().forward(images.as_strided((len(images), 144), (144, 1)))


class ViewDependent(StrideDependent):
    def forward(self, images):
        return nn.Linear.forward(
            self, images.view(len(images), -1) if not self.training else images.flatten(1)
        )


@pytest.mark.parametrize(
    ("module", "data", "message"),
    [
        (IdentityKeyed, FEATURES, "without vmap, under which it differed from a plain PyTorch loop"),
        (StrideDependent, IMAGES, "without the channels-last layout, under which it differed"),
        (ViewDependent, IMAGES, "without the channels-last layout, under which it raised RuntimeError"),
    ],
)
def test_a_mismatching_optimization_falls_back_with_one_log_line(module, data, message, caplog, request):
    if "vmap" in message:
        request.getfixturevalue("emulated_gpu")
    for hidden in (3, 4):
        trials = [create_trial(module, seed, data=data, hidden=hidden) for seed in (0, 1)]
        for trial, result in zip(trials, finish_training(start_training(trials)), strict=True):
            assert_same_network(result, train_alone(trial))
    [line] = caplog.messages
    assert message in line


class FunctionalStride(nn.Linear):
    def __init__(self, input_shape, outputs, hidden):
        super().__init__(hidden, outputs)
        self.kernel = nn.Parameter(torch.randn(hidden, 4, 1, 1))

    def forward(self, images):
        return super().forward(nn.functional.conv2d(images, self.kernel, stride=2).mean((2, 3)))


def test_a_strided_pointwise_convolution_never_uses_channels_last():
    trial = create_trial(FunctionalStride, data=IMAGES)
    trial_group = TrialGroup([trial], CPU)
    assert verification.list_optimizations(trial_group, trial_group.create_modules(), "cpu") == []


@pytest.mark.parametrize(
    ("module", "resumes"),
    [
        *((module, True) for module in (modules.HostNoise, modules.SkippedLayer, modules.ReassignedBuffer)),
        *((module, True) for module in (modules.CachedActivations, modules.GradientNoise)),
        *((module, False) for module in (modules.OwnGenerator, modules.TensorCounter, modules.LateDropout)),
        *((module, False) for module in (modules.IteratorCounter, modules.LatePhase, modules.UnfrozenLater)),
        *((module, False) for module in (modules.FrozenLater, modules.ParameterAttribute)),
    ],
)
@pytest.mark.parametrize(
    "optimizer", [ADAM, create_optimizer_spec(torch.optim.Adam, lr=0.05)], ids=["rule", "class"]
)
def test_a_checkpoint_resumes_to_the_same_network_or_restarts(module, resumes, optimizer, device):
    trial = create_trial(module, optimizer=optimizer)
    interrupted, resumed = start_training([trial], device), start_training([trial], device)
    interrupted.steps_per_advance = 3
    advance_to(interrupted, 21)
    file = io.BytesIO()
    with torch.no_grad():
        torch.save(interrupted.state_dict(), file)
        resumed.load_state_dict(
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
        )
    assert resumed.step == (21 if resumes else 0)
    assert_same_network(finish_training(resumed)[0], train_alone(create_trial(module), device=device))


def create_backbone():
    torch.manual_seed(7)
    backbone = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh())
    backbone[0].weight.register_hook(lambda gradient: gradient * (torch.arange(5) > 1).to(gradient))
    return backbone


def bind_as_submodule(backbone):
    return lambda input_shape, outputs, hidden: nn.Sequential(backbone, nn.Linear(4, outputs))


def bind_as_root(backbone):
    backbone.append(nn.Linear(4, 3))
    return lambda input_shape, outputs, hidden: backbone


def bind_memory(backbone):
    def create_model(input_shape, outputs, hidden):
        layer = nn.Linear(5, 4)
        layer.weight = nn.Parameter(torch.from_numpy(backbone[0].weight.detach().numpy()))
        return nn.Sequential(layer, nn.Linear(4, outputs))

    return create_model


def bind_through_cache(backbone):
    load = cache(lambda: backbone)
    return lambda input_shape, outputs, hidden: nn.Sequential(load(), nn.Linear(4, outputs))


@pytest.mark.parametrize("bind", [bind_as_submodule, bind_as_root, bind_memory, bind_through_cache])
def test_shared_parts_are_copied_and_the_users_objects_stay_unchanged(bind, device):
    backbone, train = create_backbone(), replace(TRAIN, dtype="float32", epochs=2)
    function, sgd = bind(backbone), BuiltInOptimizerSpec(name="sgd", alpha=1, lr=0.1)
    before = copy.deepcopy(backbone.state_dict())
    trials = [create_trial(function, seed, sgd, train) for seed in range(3)]
    scheduler.train_trials(trials[:1], [device])  # so that one seed's module is built again
    results = scheduler.train_trials(trials, [device])
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in backbone.parameters())
    for seed, result in enumerate(results):
        expected = train_alone(create_trial(bind(create_backbone()), seed, sgd, train)).state_dict()
        torch.testing.assert_close(
            result.model["state_dict"], expected, check_dtype=False, rtol=1e-4, atol=1e-5
        )


GLOBAL_STEP = 0


class GlobalCounter(modules.TwoLayers):
    def transform(self, features):
        global GLOBAL_STEP
        GLOBAL_STEP += 1
        return features * min(1, GLOBAL_STEP / 100)


config = ModuleType("config")
config.step = 0


class ImportedCounter(modules.TwoLayers):
    def transform(self, features):
        config.step += 1
        return features * min(1, config.step / 100)


def bind_unregistered(layer):
    class Unregistered(modules.TwoLayers):
        def transform(self, features):
            return layer(features)

    return Unregistered


def bind_running_mean(mean):
    return bind_unregistered(lambda features: features - mean.lerp_(features.detach().mean(0), 0.1))


def bind_generator(generator):
    class SharedGenerator(modules.TwoLayers):
        def set_up(self, hidden):
            self.first.bias.data += generator.normal()

    return SharedGenerator


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (GlobalCounter, "GLOBAL_STEP.*keep that state on the instance"),
        (ImportedCounter, r"step\), and its results depend on it"),
        (bind_unregistered(nn.Linear(4, 4).double()), "backpropagates into tensors outside its module"),
        (bind_running_mean(torch.zeros(4, dtype=torch.float64)), "state that all networks share"),
        (bind_generator(np.random.default_rng(0)), "state that all networks share"),
    ],
)
def test_state_that_cannot_be_made_private_is_refused(module, message):
    with pytest.raises(UserError, match=message):
        trainer.check_trial(create_trial(module))
    assert GLOBAL_STEP == 0


class Masked(modules.TwoLayers):
    def set_up(self, hidden):
        self.register_buffer("mask", torch.tensor([0, 0, 0, -torch.inf]))

    def transform(self, features):
        return (features + self.mask).softmax(1)


def test_averaging_keeps_an_infinite_mask():
    [result] = scheduler.train_trials([create_trial(Masked, train=replace(TRAIN, averaging=0.5))], [CPU])
    assert result.model["state_dict"]["mask"].tolist() == [0, 0, 0, -torch.inf]


class EagerTable(modules.TwoLayers):
    def set_up(self, hidden):
        self.register_buffer("table", torch.arange(hidden) / 4)

    def transform(self, features):
        return features * self.table


class LazyTable(EagerTable):
    def set_up(self, hidden):
        self.register_buffer("table", None)

    def transform(self, features):
        if self.table is None:
            self.table = torch.arange(features.shape[1]).to(features) / 4
        return super().transform(features)


class GrowingTable(modules.TwoLayers):
    def set_up(self, hidden):
        self.register_buffer("table", torch.zeros(1, hidden))

    def transform(self, features):
        self.table = torch.cat([self.table, features.detach()])
        return features - self.table.mean(0)


@pytest.mark.parametrize(("setting", "value"), [("train.patience", 2), ("train.averaging", 0.5)])
def test_kept_weights_allow_a_lazy_buffer_and_refuse_a_growing_one(setting, value):
    def compute_test_loss(module):
        settings = {"model": module, "model.hidden": 4, "optimizer": "sgd", "optimizer.lr": 0.1}
        settings |= {"train.epochs": 4, "train.batch_size": 64, "device": "cpu", setting: value}
        return fracbp.run(settings).jobs.test_loss[0]

    assert compute_test_loss(LazyTable) == compute_test_loss(EagerTable)
    with pytest.raises(UserError, match=f"resizes a buffer.*set {setting}=0"):
        compute_test_loss(GrowingTable)


def test_stored_predictions_use_a_resized_buffer(tmp_path):
    settings = {"model": GrowingTable, "model.hidden": 4, "optimizer": "sgd", "optimizer.lr": 0.1}
    study = fracbp.run(settings | {"train.epochs": 2, "device": "cpu", "report": False}, tmp_path)
    with np.load(tmp_path / "details.npz") as details:
        rmse = np.sqrt(np.mean((details["predicted"] - details["actual"]) ** 2))
    assert rmse == pytest.approx(study.jobs.test_rmse[0], rel=1e-5)


@pytest.mark.parametrize(("module", "is_restorable"), [(modules.LatePhase, False), (modules.HostNoise, True)])
def test_predictions_are_stored_only_if_the_saved_model_gives_them(module, is_restorable, tmp_path):
    settings = {"model": module, "model.hidden": 4, "optimizer.lr": 0.01, "train.epochs": 25, "report": False}
    fracbp.run(settings, tmp_path)
    [replicate] = json.loads((tmp_path / "result.json").read_text())["replicates"]
    assert ("predicted" in np.load(tmp_path / "details.npz")) == is_restorable
    assert any("state_dict lacks" in note for note in replicate["notes"]) != is_restorable


class Conditional(modules.TwoLayers):
    def transform(self, features):
        return torch.cond(features.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (features,))


def test_a_module_that_cannot_be_observed_takes_the_plain_loop():
    trial = create_trial(Conditional, train=replace(TRAIN, epochs=1))
    assert_same_network(scheduler.train_trials([trial], [CPU])[0], train_alone(trial))
