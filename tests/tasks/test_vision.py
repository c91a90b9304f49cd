"""The presets of `suite=vision`, on generated images."""

import math
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fracbp as api
from fracbp.cli import predict as predict_command
from fracbp.config.builder import build_job_spec, read_experiment_grid
from fracbp.data import loading
from fracbp.data.dataset import Dataset, Pixels
from fracbp.data.prepared import draw_augmentations
from fracbp.jobs.sweep import Sweep
from fracbp.models.building import Signature, build_module, create_2c2d
from fracbp.prediction import predict
from tests.tasks.plain_loop import OPTIMIZERS

SIGNATURES = {
    "mnist_lenet": Signature((1, 28, 28), 10),
    "fashion_mnist_2c2d": Signature((1, 28, 28), 10),
    "cifar10_resnet20": Signature((3, 32, 32), 10),
    "cifar100_resnet": Signature((3, 32, 32), 100),
}
TRAIN_COUNT, TEST_COUNT, BATCH_SIZE, EPOCHS, LR, SEED = 8, 4, 4, 2, 0.01, 3
SMALL = {
    "model.hidden": 2,
    "train.epochs": EPOCHS,
    "train.batch_size": BATCH_SIZE,
    "train.dtype": "float64",
    "optimizer.lr": LR,
    "seed": SEED,
    "device": "cpu",
    "report": False,
}


@pytest.fixture(autouse=True)
def accept_any_training_loss(monkeypatch):
    """Four steps on noise do not beat the majority-class baseline, and a collapsed network is not saved."""
    monkeypatch.setattr("fracbp.engine.training.classify_status", lambda *arguments: "ok")


def install_generated_data(task, root, monkeypatch):
    """Make the preset's data set load random images, and return them with their labels."""
    shape, class_count, _ = SIGNATURES[task]
    random, row_count = np.random.default_rng(0), TRAIN_COUNT + TEST_COUNT
    pixels = Pixels(random.integers(0, 256, (row_count, math.prod(shape)), dtype=np.uint8))
    labels = random.integers(0, class_count, row_count)
    names = [f"pixel{index}" for index in range(pixels.shape[1])]
    classes = [f"class_{index}" for index in range(class_count)]
    dataset = Dataset(pixels, labels, names, ["label"], classes, TEST_COUNT, False, input_shape=shape)
    monkeypatch.setenv("FRACBP_DATA", str(root))  # a distinct spec, so that no other test's cache has it
    monkeypatch.setitem(loading.BUILT_IN, build_job_spec({"task": task}).dataset.name, lambda spec: dataset)
    return TensorDataset(torch.tensor(pixels[:]).double().view(-1, *shape), torch.tensor(labels))


def get_lr_factor(task, step, step_count):
    if task == "mnist_lenet":  # a warm-up over 5% of four steps rounds to no step
        return (1 + math.cos(math.pi * step / step_count)) / 2
    if task == "fashion_mnist_2c2d":
        return 1
    return 0.1 ** ((step >= step_count / 2) + (step >= 3 * step_count / 4))


def crop_and_flip(image, top, left, is_flipped):
    cropped = F.pad(image, (4, 4, 4, 4))[:, top : top + 32, left : left + 32]
    return cropped.flip(2) if is_flipped else cropped


def train_plain_loop(task, data, optimizer_class):
    torch.manual_seed(SEED)
    model = build_module(build_job_spec({"task": task} | SMALL).model, SIGNATURES[task]).double()
    optimizer = optimizer_class(model.parameters(), lr=LR)
    batch_count = TRAIN_COUNT // BATCH_SIZE
    for epoch in range(EPOCHS):
        images, labels = data[np.random.default_rng([SEED, 2, epoch]).permutation(TRAIN_COUNT)]
        if task.startswith("cifar"):
            choices = draw_augmentations(SEED, epoch, TRAIN_COUNT, 4, True).tolist()
            images = torch.stack([crop_and_flip(images[row], *choices[row]) for row in range(TRAIN_COUNT)])
        batches = zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
        for step, (inputs, targets) in enumerate(batches, epoch * batch_count):
            optimizer.param_groups[0]["lr"] = LR * get_lr_factor(task, step, EPOCHS * batch_count)
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    return model.eval()


@pytest.mark.parametrize("kind", ["rule", "class"])
@pytest.mark.parametrize("task", SIGNATURES)
def test_a_preset_equals_its_plain_loop(task, kind, tmp_path, monkeypatch):
    data = install_generated_data(task, tmp_path, monkeypatch)
    settings, optimizer_class = OPTIMIZERS[kind]
    api.run({"task": task} | SMALL | settings, tmp_path / "run")
    expected = train_plain_loop(task, data, optimizer_class)
    saved = torch.load(tmp_path / "run" / "model.pt")
    torch.testing.assert_close(saved["state_dict"], dict(expected.state_dict()), rtol=1e-9, atol=1e-12)
    images = data[TRAIN_COUNT:][0]
    probabilities = predict(saved, images.flatten(1).numpy()).mean
    np.testing.assert_allclose(probabilities, expected(images).softmax(1).detach(), rtol=1e-9)


def test_the_commands_train_2c2d_and_predict_with_it(fracbp, tmp_path, monkeypatch):
    images = install_generated_data("fashion_mnist_2c2d", tmp_path, monkeypatch)[TRAIN_COUNT:][0]
    overrides = [f"{key}={value}" for key, value in SMALL.items() if key != "train.dtype"]
    assert fracbp("task=fashion_mnist_2c2d", "optimizer=sgd", "hydra.run.dir=run", *overrides).code == 0
    saved = torch.load("run/model.pt")
    pd.DataFrame(images.flatten(1).numpy(), columns=saved["input_names"]).to_csv("rows.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["fracbp-predict", "run", "rows.csv", "-o", "predicted.csv"])
    predict_command.main()
    module = create_2c2d((1, 28, 28), 10, 2)
    module.load_state_dict(saved["state_dict"])
    expected = module(images.float()).softmax(1).detach()
    np.testing.assert_allclose(pd.read_csv("predicted.csv").iloc[:, -10:], expected, rtol=1e-4)


def count_parameters(task):
    spec = build_job_spec({"task": task})
    with torch.device("meta"):
        model = build_job_spec({"task": task, "model.hidden": spec.width}).model
        named = list(build_module(model, SIGNATURES[task]).named_parameters())
    shortcut_count = sum(each.numel() for name, each in named if "shortcut" in name)
    return sum(each.numel() for _, each in named), shortcut_count


def test_parameter_counts_match_the_published_networks():
    # LeNet-5 has 60,000, with a sparse second convolution, trainable pooling and a fixed output layer.
    assert count_parameters("mnist_lenet") == (60_000 + (2416 - 1516) - (12 + 32) + 850, 0)
    assert count_parameters("fashion_mnist_2c2d") == (3_274_634, 0)
    total_count, shortcut_count = count_parameters("cifar10_resnet20")
    assert (total_count, round(total_count - shortcut_count, -4)) == (272_474, 270_000)
    assert count_parameters("cifar100_resnet")[0] == 2_800_804


def test_2c2d_has_the_initialisation_of_deepobs_and_takes_odd_sides():
    torch.manual_seed(0)
    module = create_2c2d((3, 9, 5), 7, 8)
    assert module(torch.zeros(2, 3, 9, 5)).shape == (2, 7)
    weights = torch.cat([each.flatten() for each in module.parameters() if each.ndim > 1]).detach()
    assert weights.abs().max() <= 0.1
    assert weights.std().item() == pytest.approx(0.05 * 0.8796, rel=0.02)  # truncated at two deviations
    assert all((each == 0.05).all() for each in module.parameters() if each.ndim == 1)


class StopBeforeTraining(BaseException):
    pass


def capture_specs(monkeypatch, start_sweep):
    def raise_specs(self, plans, *arguments):
        raise StopBeforeTraining([plan.spec for plan in plans])

    monkeypatch.setattr(Sweep, "admit_jobs", raise_specs)
    with pytest.raises(StopBeforeTraining) as caught:
        start_sweep()
    return caught.value.args[0]


def test_python_and_the_command_compose_the_same_comparison(fracbp, monkeypatch):
    settings = {"suite": "vision", "train.epochs": 3}
    from_python = capture_specs(monkeypatch, lambda: api.compare({"mine": "causal"}, settings))
    arguments = ("experiment=compare", "suite=vision", "train.epochs=3", "optimizer=causal", "label=mine")
    from_command = capture_specs(monkeypatch, lambda: fracbp(*arguments, "optimizer.alpha=auto"))
    assert len(from_python) == len(from_command) == 16
    assert set(from_python) == set(from_command)

    assert read_experiment_grid({"suite": "vision"}) == {"task": list(SIGNATURES)}
    single_jobs = [build_job_spec({"task": task, "train.epochs": 3}) for task in SIGNATURES]
    assert capture_specs(monkeypatch, lambda: api.run(settings)) == single_jobs
    assert {(spec.dataset, spec.model, spec.width, spec.train) for spec in from_python} == {
        (spec.dataset, spec.model, spec.width, spec.train) for spec in single_jobs
    }
    assert {(spec.task, spec.search.repeats, spec.train.epochs) for spec in from_python} == {(None, 1, 3)}


def test_the_callers_values_override_a_preset():
    values = {"model.hidden": 8, "model.depth": 5, "train.flip": False, "train.schedule": "cosine"}
    spec = build_job_spec({"task": "cifar10_resnet20", "dataset": "cifar100"} | values)
    assert spec.get_settings().items() >= (values | {"dataset.name": "cifar100", "train.crop": 4}).items()
    assert build_job_spec({"task": "mnist_lenet", "search": "trisection"}).searches_width
    assert build_job_spec({"task": "mnist_lenet", "model": "2c2d"}).width == 32
