"""Tasks and training recipes against a plain PyTorch loop, in float64."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import fracbp
from tests.tasks.plain_loop import OPTIMIZERS, PLAIN_SETTINGS, assert_matches, train_plain_loop
from tests.tasks.user_tasks import MASKED_TOKENS, MULTI_LABEL, USER_TASKS

LR, EPOCHS, BATCH_SIZE, SEED = 0.005, 3, 8, 5


def compare_with_loop(directory, task, settings, create_optimizer, **options):
    batch_size = None if task.data is None else BATCH_SIZE
    common = {"task": task, "optimizer.lr": LR, "train.epochs": EPOCHS, "seed": SEED}
    common |= {"train.batch_size": batch_size} if batch_size else {}
    study = fracbp.run(PLAIN_SETTINGS | common | settings, directory)
    assert_matches(
        directory, study, *train_plain_loop(task, create_optimizer, SEED, EPOCHS, batch_size, **options)
    )


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("task", USER_TASKS, ids=lambda task: task.name)
def test_a_task_equals_its_plain_loop(tmp_path, task, kind):
    settings, optimizer_class = OPTIMIZERS[kind]
    compare_with_loop(tmp_path, task, settings, lambda model: optimizer_class(model.parameters(), lr=LR))


def test_a_pair_trains_on_the_whole_training_set(tmp_path):
    task = replace(MULTI_LABEL, data=lambda seed: MULTI_LABEL.data(seed)[::2])
    compare_with_loop(
        tmp_path, task, {"optimizer": "sgd"}, lambda model: torch.optim.SGD(model.parameters(), LR)
    )


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_clipping_and_lr_scales_apply_to_every_kind_of_optimizer(tmp_path, kind):
    settings, optimizer_class = OPTIMIZERS[kind]
    groups = {"3.*": {"lr_scale": 0.25}, "*.weight": {"lr_scale": 2}}

    def create_optimizer(model):
        scales = {"3.weight": 0.25, "3.bias": 0.25, "0.weight": 2, "1.weight": 2, "0.bias": 1, "1.bias": 1}
        named = model.named_parameters()
        return optimizer_class([{"params": [each], "lr": LR * scales[name]} for name, each in named], lr=LR)

    settings = settings | {"train.max_grad_norm": 0.1, "train.param_groups": groups}
    compare_with_loop(tmp_path, MULTI_LABEL, settings, create_optimizer, max_grad_norm=0.1)


@pytest.mark.parametrize(
    ("settings", "optimizer_class"),
    [
        ({"optimizer": "adamw"}, torch.optim.AdamW),
        ({"optimizer": torch.optim.AdamW}, torch.optim.AdamW),
        ({"optimizer": "sgd", "optimizer.momentum": 0.9}, partial(torch.optim.SGD, momentum=0.9)),
    ],
)
def test_a_parameter_group_has_its_own_weight_decay(tmp_path, settings, optimizer_class):
    def create_optimizer(model):
        groups = [
            {"params": [model[3].bias], "weight_decay": 0},
            {"params": [model[0].weight, model[3].weight]},
        ]
        return optimizer_class(groups, lr=LR, weight_decay=0.3)

    settings = settings | {
        "optimizer.weight_decay": 0.3,
        "train.param_groups": {"*.bias": {"weight_decay": 0}},
    }
    compare_with_loop(tmp_path, MASKED_TOKENS, settings, create_optimizer)


def test_muon_leaves_the_other_parameters_to_adamw(tmp_path):
    class Both:
        def __init__(self, model):
            matrices, others = (
                [each for each in model.parameters() if (each.ndim == 2) == flag] for flag in (True, False)
            )
            self.optimizers = torch.optim.Muon(matrices, LR), torch.optim.AdamW(others, LR, weight_decay=0.1)
            self.zero_grad = model.zero_grad

        def step(self):
            for optimizer in self.optimizers:
                optimizer.step()

    compare_with_loop(tmp_path, MULTI_LABEL, {"optimizer": torch.optim.Muon}, Both)


class LateHessian(torch.optim.Optimizer):
    """Estimates the curvature at every tenth step, and skips that silently if the gradients have no graph."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr, "count": 0})

    def step(self):
        [group] = self.param_groups
        group["count"] += 1
        weights = group["params"]
        curvatures = [0 * each for each in weights]
        if group["count"] % 10 == 0 and weights[0].grad.grad_fn is not None:
            gradients = [each.grad for each in weights]
            curvatures = torch.autograd.grad(gradients, weights, [torch.ones_like(each) for each in weights])
        with torch.no_grad():
            for each, curvature in zip(weights, curvatures, strict=True):
                each -= group["lr"] * each.grad / (1 + curvature.abs())


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("name", ["AdaHessian", "SophiaH", "LateHessian"])
def test_an_optimizer_may_differentiate_the_gradients(tmp_path, name):
    optimizer_class = globals().get(name) or getattr(pytest.importorskip("pytorch_optimizer"), name)
    compare_with_loop(
        tmp_path,
        MASKED_TOKENS,
        {"optimizer": optimizer_class},
        lambda model: optimizer_class(model.parameters(), lr=LR),
        create_graph=True,
    )


def create_network(input_shape, outputs, hidden):
    return nn.Sequential(nn.Linear(input_shape[0], hidden), nn.ReLU(), nn.Linear(hidden, outputs))


@pytest.mark.parametrize("model", ["mlp", create_network])
def test_a_data_set_with_a_built_in_loss_takes_the_recipe_settings(tmp_path, model):
    inputs = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
    sets = tuple(TensorDataset(each, each[:, :3].argmax(1)) for each in inputs.split([40, 20]))
    settings = {"dataset": sets, "model": model, "model.hidden": 6, "optimizer": "sgd", "optimizer.lr": 0.5}
    settings |= {"train.epochs": EPOCHS, "train.batch_size": BATCH_SIZE}
    settings |= {"train.label_smoothing": 0.2, "train.max_grad_norm": 0.3}
    fracbp.run(PLAIN_SETTINGS | settings, tmp_path)

    task = fracbp.Task(
        "oracle",
        lambda: create_network((4,), 3, 6),
        sets,
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], label_smoothing=0.2),
    )
    expected, _ = train_plain_loop(
        task, lambda model: torch.optim.SGD(model.parameters(), 0.5), 0, EPOCHS, BATCH_SIZE, max_grad_norm=0.3
    )
    saved = torch.load(tmp_path / "model.pt")
    actual = [tensor for layer in saved.get("layers") or [saved["state_dict"]] for tensor in layer.values()]
    torch.testing.assert_close(actual, list(expected.state_dict().values()), rtol=1e-9, atol=1e-12)
