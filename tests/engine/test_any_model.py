"""Any rule or torch.optim class, on any module, against that module trained alone."""

import io
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import pytorch_optimizer
import schedulefree
import torch
from torch import nn

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.config.user_code import UserCode
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import augment_images, draw_augmentations, get_split_indices
from fracbp.engine import scheduler, trainer
from fracbp.engine.initial_lr import estimate_initial_lr
from fracbp.errors import UserCodeError, UserError, get_user_traceback
from fracbp.prediction import predict
from fracbp.rules import Adam, Caputo, chain
from fracbp.rules.factory import create_optimizer_spec
from tests.engine import user_code
from tests.engine.reference_loop import assert_same_network, train_alone, wrap_after_backward
from tests.engine.test_scheduler import RULES
from tests.engine.user_code import Letnikov, NeedsFloats, create_data

CPU = torch.device("cpu")
TRAIN = TrainSpec(2, 6, dtype="float64", warmup=2, schedule="cosine")


def create_custom_model(function, hidden=2):
    return ModelSpec(hidden, name="custom", code=UserCode.from_object(function))


MODELS = {
    "dense": (ModelSpec([4, 3], activation="tanh"), create_data(5)),
    "cnn": (create_custom_model(user_code.create_cnn), create_data(2, 5, 4)),
    "lstm": (create_custom_model(user_code.Recurrent), create_data(4, 3)),
    "transformer": (create_custom_model(user_code.Transformer), create_data(4, tokens=True)),
    "tied and frozen": (create_custom_model(user_code.TiedAndFrozen), create_data(2, 3, 3)),
}


def create_trial(kind, optimizer, seed=0, train=TRAIN, validation=0.0):
    model, data = MODELS[kind]
    return Trial(data, Split(seed, validation), model, optimizer, train, keep_model=True)


def create_documented_factory(kind, lr, **options):
    """Return a factory for the loop that the optimizer's documentation shows."""

    def create_optimizer(parameters):
        optimizer = kind(parameters, lr=lr, **options)
        if kind is torch.optim.LBFGS:
            return optimizer, optimizer.step
        if kind is pytorch_optimizer.SAM:
            return optimizer, lambda closure: (closure(), optimizer.step(closure))
        return optimizer, wrap_after_backward(lambda loss: optimizer.step())

    return create_optimizer


def create_manual_factory(direction):
    """Return a factory for SGD along `direction(history)`, of a parameter's gradients, the latest last."""

    def create_optimizer(parameters):
        optimizer, history = torch.optim.SGD(parameters), {parameter: [] for parameter in parameters}

        def step(loss):
            for parameter in (each for each in parameters if each.requires_grad):
                history[parameter].append(parameter.grad.clone())
                parameter.grad = direction(history[parameter])
            optimizer.step()

        return optimizer, wrap_after_backward(step)

    return create_optimizer


def create_letnikov_factory(order):
    coefficients = [math.gamma(j - order) / math.gamma(-order) / math.factorial(j) for j in range(4)]
    return create_manual_factory(
        lambda history: sum(c * g for c, g in zip(coefficients, history[::-1], strict=False))
    )


def create_needs_floats_factory(order):
    return create_manual_factory(
        lambda history: history[-1] / math.gamma(order) * (2 if len(history) > 2 else 1)
    )


CLASSES = [
    (torch.optim.Adagrad, {}),
    (torch.optim.NAdam, {"weight_decay": 0.1}),
    (torch.optim.SGD, {"momentum": 0.5, "dampening": 0.1}),
    (torch.optim.Adadelta, {}),
    (torch.optim.LBFGS, {"max_iter": 2}),
]
OPTIMIZERS = [
    *((BuiltInOptimizerSpec(lr=0.02, **rule), None) for rule in RULES),
    *(
        (create_optimizer_spec(Letnikov(order), lr=0.05), create_letnikov_factory(order))
        for order in (0.3, -0.6)
    ),
    *(
        (create_optimizer_spec(NeedsFloats(order), lr=0.05), create_needs_floats_factory(order))
        for order in (0.5, 1.5)
    ),
    *(
        (create_optimizer_spec(kind, lr=0.02, **options), create_documented_factory(kind, 0.02, **options))
        for kind, options in CLASSES
    ),
]


@pytest.mark.parametrize("kind", MODELS)
def test_each_of_many_mixed_trials_equals_its_module_trained_alone(kind, device):
    factories = {
        create_trial(kind, spec, index % 2): create_optimizer
        for index, (spec, create_optimizer) in enumerate(OPTIMIZERS)
    }
    random_before = torch.get_rng_state()
    results = scheduler.train_trials(list(factories), [device])
    assert torch.equal(torch.get_rng_state(), random_before)
    for (trial, create_optimizer), result in zip(factories.items(), results, strict=True):
        assert_same_network(result, train_alone(trial, create_optimizer, device=device))


@torch.no_grad()
def finish_training(training):
    while training.progress < 1:
        training.advance()
    return training.get_results()


@pytest.fixture(autouse=True)
def disable_gradients(monkeypatch):
    monkeypatch.setattr(trainer, "start_training", torch.no_grad()(trainer.start_training))


LIBRARY = ["Lion", "AdaBelief", "Ranger", "AdamP", "MADGRAD", "Lamb", "Adan", "AdaBound", "Prodigy", "Yogi"]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((getattr(pytorch_optimizer, name), {}) for name in LIBRARY),
        (pytorch_optimizer.SAM, {"base_optimizer": torch.optim.SGD, "momentum": 0.9}),
        (schedulefree.AdamWScheduleFree, {}),
        (schedulefree.SGDScheduleFree, {}),
    ],
)
def test_other_libraries_optimizers_run_unchanged(kind, options):
    trial = create_trial("cnn", create_optimizer_spec(partial(kind, lr=0.01, **options)))
    trainer.check_trial(trial)
    [result] = scheduler.train_trials([trial], [CPU])
    assert_same_network(result, train_alone(trial, create_documented_factory(kind, 0.01, **options)))


class UnsavedCounterSGD(torch.optim.SGD):
    """Its state_dict lacks its count."""

    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.1 / self.count
        super().step()


@pytest.mark.parametrize(
    ("kind", "optimizer", "resumes"),
    [
        ("cnn", create_optimizer_spec(Letnikov(), lr=0.05), True),
        ("transformer", BuiltInOptimizerSpec(lr=0.05, rule="adam"), True),
        ("transformer", create_optimizer_spec(torch.optim.AdamW, lr=0.05), True),
        ("lstm", create_optimizer_spec(schedulefree.AdamWScheduleFree, lr=0.05), True),
        ("dense", create_optimizer_spec(torch.optim.LBFGS, lr=0.05, max_iter=2), True),
        ("dense", create_optimizer_spec(UnsavedCounterSGD, lr=0.05), False),
    ],
)
def test_a_checkpoint_resumes_bit_for_bit_or_restarts(kind, optimizer, resumes):
    trial = create_trial(kind, optimizer, 0, replace(TRAIN, epochs=4, patience=2, averaging=0.5), 0.25)
    uninterrupted, resumed = trainer.start_training([trial], CPU), trainer.start_training([trial], CPU)
    file = io.BytesIO()
    with torch.no_grad():
        for _ in range(3):
            uninterrupted.advance()
        torch.save(uninterrupted.state_dict(), file)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert resumed.step == (3 if resumes else 0)
    np.testing.assert_equal(finish_training(resumed)[0].curves, finish_training(uninterrupted)[0].curves)


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (ModelSpec(2, name="lenet"), (3, 12, 14)),
        (ModelSpec(2, 2, "relu", "resnet"), (1, 5, 6)),
        (create_custom_model(user_code.create_cnn), (1, 5, 6)),
    ],
)
def test_a_saved_module_predicts_what_its_best_epoch_scored(model, shape):
    train = TrainSpec(8, 5, patience=2, averaging=0.3)
    data = create_data(*shape, rows=40)
    trial = Trial(
        data, Split(0, 0.25), model, BuiltInOptimizerSpec(lr=0.05, rule="adam"), train, keep_model=True
    )
    [result] = scheduler.train_trials([trial], [CPU])
    rows, dataset = get_split_indices(data, trial.split).validation, load_dataset(data)
    predicted = predict(result.model, dataset.inputs[rows], model if model.code else None).mean
    error = np.sqrt(np.mean((predicted - np.eye(3)[dataset.targets[rows]]) ** 2))
    assert error == pytest.approx(np.nanmin(result.curves["validation/error"]), rel=1e-4)
    if model.code:
        with pytest.raises(UserError, match="runs no code that a saved model names"):
            predict(result.model, dataset.inputs[rows])


@pytest.mark.parametrize("model", [create_custom_model(user_code.create_cnn), ModelSpec(3)])
def test_training_images_are_cropped_and_flipped_by_seed_and_epoch(model, device):
    train = replace(TRAIN, crop=1, flip=True)
    trials = [
        Trial(create_data(2, 5, 4), Split(seed), model, BuiltInOptimizerSpec(lr=0.05), train, keep_model=True)
        for seed in (0, 1)
    ]
    for trial, result in zip(trials, scheduler.train_trials(trials, [device]), strict=True):

        def transform(images, epoch, indices, seed=trial.split.seed):
            return augment_images(images, draw_augmentations(seed, epoch, 16, 1, True)[indices], 1)

        assert_same_network(result, train_alone(trial, transform=transform))


class FaultyModule(nn.Module):
    def __init__(self, input_shape, outputs, hidden, fault):
        super().__init__()
        self.layer, self.fault = nn.Linear(input_shape[0], outputs), fault

    def forward(self, x):
        z = self.layer(x)
        if self.fault == "raises":
            return z @ z.new_ones(50)
        return {"transposes": z.T, "gives a pair": (z, z), "detaches": z.detach()}.get(self.fault, z)


def create_faulty_trial(fault):
    model = create_custom_model(partial(FaultyModule, fault=fault))
    return Trial(create_data(5, rows=50), Split(), model, BuiltInOptimizerSpec(lr=0.1), TRAIN)


@pytest.mark.parametrize(
    ("trial", "message"),
    [
        (create_faulty_trial("transposes"), r"returns the shape \(3, 6\) .* it must be \(6, 3\)"),
        (create_faulty_trial("gives a pair"), "returns a tuple"),
        (create_faulty_trial("detaches"), "no gradient"),
        (
            replace(create_faulty_trial(""), model=create_custom_model(lambda shape, outputs, hidden: 3)),
            "must return a torch.nn",
        ),
        (replace(create_faulty_trial(""), model=ModelSpec(2, name="lenet")), "needs images"),
        (replace(create_faulty_trial(""), train=TrainSpec(flip=True)), "need images"),
        (
            Trial(
                create_data(1, 3, 3),
                Split(),
                create_custom_model(user_code.create_cnn),
                BuiltInOptimizerSpec(lr=0.1),
                TrainSpec(1, 5),
            ),
            "leaves a batch of one",
        ),
        (
            create_trial("dense", create_optimizer_spec(torch.optim.SparseAdam)),
            "SparseAdam does not support dense",
        ),
    ],
)
def test_an_untrainable_trial_is_rejected_before_training(trial, message):
    with pytest.raises(UserError, match=message):
        trainer.check_trial(trial)


def test_a_model_that_raises_shows_its_own_line():
    with pytest.raises(UserCodeError, match="size mismatch") as caught:
        trainer.check_trial(create_faulty_trial("raises"))
    assert "z @ z.new_ones(50)" in get_user_traceback(caught.value)


@pytest.mark.parametrize(
    ("optimizer", "lr"),
    [
        (Letnikov(), 0.5),
        (chain(Caputo(), Adam()), 2**-7),
        (partial(torch.optim.SGD, momentum=0.9), 0.5 / 3.3),  # its first seven steps are 3.3 times as long
        (pytorch_optimizer.Lion, 2**-7),
        (torch.optim.AdamW, 2**-7),
    ],
)
def test_the_initial_lr_is_typical_of_the_optimizer(optimizer, lr):
    assert estimate_initial_lr(create_optimizer_spec(optimizer)) == pytest.approx(lr, rel=0.25)


@pytest.mark.parametrize(("hidden", "channels_last"), [(4, False), (16, True)])
def test_a_narrow_resnet_avoids_the_layout_that_crashes_torch(hidden, channels_last):
    model = ModelSpec(hidden, 1, "relu", "resnet")
    trial = Trial(
        create_data(3, 8, 8, rows=40), Split(0), model, BuiltInOptimizerSpec(lr=0.05), TrainSpec(10, 32)
    )
    training = trainer.start_training([trial], CPU)
    assert training.networks.isolated_modules[0].channels_last == channels_last
    assert finish_training(training)[0].status == "ok"
