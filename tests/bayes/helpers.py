"""Small problems, and the same networks as plain torch modules."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import nn

from fracbp.bayes.posterior import Network, Posterior
from fracbp.config.data import Split
from fracbp.config.job import EvidenceSpec, HMCSpec
from fracbp.config.trial import Trial
from fracbp.data.dataset import Dataset
from fracbp.engine.scheduler import get_trainer
from tests.synthetic import create_loaded_spec

CPU = torch.device("cpu")
QUICK_EVIDENCE = EvidenceSpec(restarts=3)
QUICK_HMC = HMCSpec(chains=2, leapfrog_steps=10)


def create_posterior(sizes, rows, activation="tanh", classes=False, per_input=False):
    rng = np.random.default_rng([rows, *sizes])
    x = rng.normal(size=(rows, sizes[0]))
    y = np.sin(x @ rng.normal(size=(sizes[0], sizes[-1]))) + 0.3 * rng.normal(size=(rows, sizes[-1]))
    y = np.eye(sizes[-1])[y.argmax(1)] if classes else y
    inputs = torch.tensor(np.c_[x, np.ones(rows)])
    return Posterior(Network(sizes, activation), inputs, torch.tensor(y), classes, per_input)


def build_module(network, weights):
    """`weights` is one network's flat vector."""
    activation = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "relu": nn.ReLU}[network.activation]
    modules, start = [], 0
    for inputs, units in pairwise(network.sizes):
        block = weights[start : (start := start + (inputs + 1) * units)].view(inputs + 1, units)
        linear = nn.Linear(inputs, units, dtype=torch.float64)
        linear.load_state_dict({"weight": block[:-1].T, "bias": block[-1]})
        modules += [linear, activation()]
    return nn.Sequential(*modules[:-1])


def register_table(name, x, y, **options):
    y = y if y.ndim == 2 or "classes" in options else y[:, None]
    targets = [f"y{i}" for i in range(y.shape[1])] if y.ndim == 2 else ["y"]
    return create_loaded_spec(
        f"bayes_{name}", Dataset(x, y, [f"x{i}" for i in range(x.shape[1])], targets, **options)
    )


def create_trial(data, optimizer, hidden=3, depth=1, role="final", split=None, **train):
    model = replace(optimizer.model, hidden=hidden, depth=depth)
    return Trial(data, split or Split(), model, optimizer, replace(optimizer.train, **train), role, True)


def start_training(trial, device=CPU):
    trainer = get_trainer(trial.optimizer)
    trainer.check_trial(trial)
    return trainer.start_training([trial], device)


def finish_training(training):
    while training.progress < 1:
        training.advance()
    [result] = training.get_results()
    return result


def run_trial(*args, device=CPU, **settings):
    return finish_training(start_training(create_trial(*args, **settings), device))
