"""The engine's oracle: one module in float64, trained by a plain loop with autograd and torch.optim."""

import math
import random
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from fracbp.config.optimizer import get_default_eps
from fracbp.data.loading import load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.engine.trial_group import get_epoch_permutation


def create_mlp(trial, inputs, outputs):
    activation = {"sigmoid": nn.Sigmoid, "tanh": nn.Tanh, "relu": nn.ReLU}[trial.model.activation]
    layers = [nn.Flatten()]
    for fan_in, fan_out in pairwise(trial.model.get_layer_sizes(inputs, outputs)):
        layers += [nn.Linear(fan_in, fan_out), activation()]
    return nn.Sequential(*layers[:-1])


def create_built_in_optimizer(spec, parameters):
    """Return the torch.optim class, with a step that first multiplies each gradient by a literal s(w)."""
    options = {"lr": spec.lr, "weight_decay": spec.weight_decay}
    if spec.rule == "sgd":
        optimizer = torch.optim.SGD(
            parameters, momentum=spec.momentum or 0, nesterov=spec.nesterov, **options
        )
    elif spec.rule == "rmsprop":
        optimizer = torch.optim.RMSprop(
            parameters, alpha=spec.beta2 or 0.99, momentum=spec.momentum or 0, **options
        )
    else:
        kind = torch.optim.Adam if spec.rule == "adam" else torch.optim.AdamW
        optimizer = kind(parameters, betas=(spec.momentum or 0.9, spec.beta2 or 0.999), **options)
    previous = {}

    def compute_phi(distance):
        eps = get_default_eps(spec.alpha, spec.terminal) if spec.eps is None else spec.eps
        return (distance + eps) ** (1 - spec.alpha) / math.gamma(2 - spec.alpha)

    def compute_multiplier(w, least, greatest):
        if spec.terminal == "zero":
            return compute_phi(w.abs())
        if spec.terminal == "previous":
            return compute_phi((w - previous[w]).abs()) if w in previous else 1
        if spec.direction != "noncausal":
            return compute_phi(w - least if spec.direction == "causal" else greatest - w)
        k = {"unit_gain": 0.5 / math.sin(spec.alpha * math.pi / 2), "sum": 1, "mean": 0.5}[spec.blend]
        return k * (compute_phi(w - least) + compute_phi(greatest - w))

    @torch.no_grad()
    def step(loss):
        trainable = [w for w in parameters if w.requires_grad]
        least, greatest = min(w.min() for w in trainable), max(w.max() for w in trainable)
        for w in (w for w in trainable if w.grad is not None):
            w.grad *= compute_multiplier(w, least, greatest)
            previous[w] = w.clone()
        optimizer.step()

    return optimizer, wrap_after_backward(step)


def wrap_after_backward(step):
    def step_with_closure(closure):
        step(closure())

    return step_with_closure


def compute_lr_factor(train, step, total):
    fraction = max(0, step - train.warmup) / max(1, total - train.warmup)
    decay = {
        "constant": 1,
        "cosine": (1 + math.cos(math.pi * fraction)) / 2,
        "linear": 1 - fraction,
        "step": 1 if fraction < 0.5 else 0.1 if fraction < 0.75 else 0.01,
    }
    return min(1, (step + 1) / max(train.warmup, 1)) * decay[train.schedule]


def train_alone(trial, make_optimizer=None, transform=lambda x, epoch, indices: x, device="cpu"):
    """Train one module. `make_optimizer(parameters)` returns an optimizer and a `step(closure)` function."""
    dataset, rows = load_dataset(trial.data), torch.tensor(get_split_indices(trial.data, trial.split).train)
    x, y = torch.tensor(dataset.inputs[:], dtype=torch.float64), torch.tensor(dataset.targets)
    if dataset.standardise:
        x = (x - x[rows].mean(0)) / x[rows].std(0, correction=0)
    if dataset.classes is None:
        y = (y - y[rows].mean(0)) / y[rows].std(0, correction=0)
    for seed_generator in (torch.manual_seed, np.random.seed, random.seed):
        seed_generator(trial.split.seed)
    if trial.model.code:
        module = trial.model.code.obj(dataset.input_shape, dataset.outputs, trial.model.hidden).double()
    else:
        module = create_mlp(trial, x.shape[1], dataset.outputs).double()
    x = x.view(-1, *dataset.input_shape)
    x = x.long() if dataset.integer_inputs else x
    module, x, y = module.to(device), x.to(device), y.to(device)
    parameters = list(module.parameters())
    optimizer, take_step = (
        make_optimizer(parameters)
        if make_optimizer
        else create_built_in_optimizer(trial.optimizer, parameters)
    )

    def compute_loss(z, y):
        if dataset.classes is None:
            return ((z - y) ** 2).sum(1).mean() / 2
        if trial.train.loss == "squared":
            return ((z.sigmoid() - nn.functional.one_hot(y, dataset.outputs)) ** 2).sum(1).mean() / 2
        return nn.functional.cross_entropy(z, y)

    size = len(rows) if trial.train.batch_size == "full" else trial.train.batch_size
    step, total = 0, trial.train.epochs * math.ceil(len(rows) / size)
    getattr(optimizer, "train", lambda: None)()
    for epoch in range(trial.train.epochs):
        order = (
            get_epoch_permutation(trial.split.seed, epoch, len(rows))
            if size < len(rows)
            else torch.arange(len(rows))
        )
        for indices in torch.arange(len(rows)).split(size):
            batch = rows[order[indices]]

            @torch.enable_grad()
            def closure(batch=batch, inputs=transform(x[batch], epoch, indices)):  # noqa: B008
                optimizer.zero_grad()
                loss = compute_loss(module(inputs), y[batch])
                loss.backward()
                return loss

            for group in optimizer.param_groups:
                group["lr"] = trial.optimizer.lr * compute_lr_factor(trial.train, step, total)
            take_step(closure)
            step += 1
    getattr(optimizer, "eval", lambda: None)()
    return module.cpu()


def assert_same_network(result, module):
    if result.model["kind"] == "network":
        actual = [tensor for layer in result.model["layers"] for tensor in layer.values()]
    else:
        actual = list(result.model["state_dict"].values())
    torch.testing.assert_close(actual, list(module.state_dict().values()), rtol=1e-9, atol=1e-9)
