"""Monitoring changes no result, and reports the true gradient, on every CPU backend."""

import threading
from dataclasses import replace

import numpy as np
import pytest
import schedulefree
import torch
from torch import nn

from fracbp.config.data import DataSpec, Split
from fracbp.config.job import EvidenceSpec, HMCSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.config.user_code import UserCode
from fracbp.data.prepared import prepare_split
from fracbp.engine import trainer
from fracbp.engine.evaluation import TorchEvaluation
from fracbp.engine.scheduler import TrialScheduler, create_training_tasks
from fracbp.rules.factory import create_optimizer_spec

CPU = [torch.device("cpu")]
TRAIN = TrainSpec(epochs=3, batch_size=8)
CAPUTO = BuiltInOptimizerSpec(lr=0.05, terminal="previous", alpha=0.7, momentum=0.5)


class StatefulModule(nn.Module):
    """Every pass changes its buffers, its random state, and a counter that scales its outputs."""

    def __init__(self, input_shape, outputs, hidden):
        super().__init__()
        first = nn.Linear(input_shape[0], hidden)
        self.layers = nn.Sequential(first, nn.BatchNorm1d(hidden), nn.Dropout(), nn.Linear(hidden, outputs))
        self.passes = 0

    def forward(self, inputs):
        self.passes += 1
        return self.layers(inputs) * (1 + 1 / self.passes)


class LockedModule(StatefulModule):
    """A lock cannot be copied."""

    def __init__(self, input_shape, outputs, hidden):
        super().__init__(input_shape, outputs, hidden)
        self.lock = threading.Lock()


def create_trial(model=None, optimizer=CAPUTO, train=TRAIN, data="boston"):
    return Trial(DataSpec(data), Split(0), model or ModelSpec(3), optimizer, train, keep_model=True)


def create_custom_model(kind):
    return ModelSpec(3, name="custom", code=UserCode.from_object(kind))


def train_with_monitor(trials, monitor_callback=None):
    with TrialScheduler(
        create_training_tasks(trials, CPU), CPU, lambda seconds: None, monitor_callback=monitor_callback
    ) as scheduler:
        scheduler.advance()
    return [scheduler.outcomes[each] for each in trials]


BACKENDS = {
    "compiled": lambda: create_trial(train=replace(TRAIN, averaging=0.3)),
    "batched": lambda: create_trial(train=replace(TRAIN, dtype="float64")),
    "module": lambda: create_trial(create_custom_model(StatefulModule), train=replace(TRAIN, averaging=0.3)),
    "uncopyable": lambda: create_trial(create_custom_model(LockedModule)),
    "schedule-free": lambda: create_trial(
        optimizer=create_optimizer_spec(schedulefree.AdamWScheduleFree, lr=0.01)
    ),
    "evidence": lambda: create_trial(optimizer=EvidenceSpec(), train=TrainSpec(epochs=3)),
    "hmc": lambda: create_trial(optimizer=HMCSpec(), train=TrainSpec(epochs=8)),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_monitoring_changes_no_result(backend, monkeypatch):
    monkeypatch.setattr(trainer, "_count_steps_per_advance", lambda trials, device: 3)
    losses = []

    def monitor(task, training):
        losses.extend(training.get_current_metrics()[0]["train/loss"])
        assert training.get_distributions(0)["weights"].isfinite().all()

    [monitored] = train_with_monitor([BACKENDS[backend]()], monitor)
    monkeypatch.setattr(TorchEvaluation, "compute_gradient_norm", lambda self: {})
    monkeypatch.setattr(
        "fracbp.engine.backends.cpu_kernels.CpuKernelEvaluation.compute_gradient_norm", lambda self: {}
    )
    [unmonitored] = train_with_monitor([BACKENDS[backend]()])
    monitored.curves.pop("descent/gradient_norm", None)
    np.testing.assert_equal((monitored.metrics, monitored.curves), (unmonitored.metrics, unmonitored.curves))
    assert np.isfinite(losses).all()


@pytest.mark.parametrize(("data", "depth"), [("boston", 1), ("wine", 2)])
@pytest.mark.parametrize("backend", ["compiled", "batched", "instances"])
def test_the_gradient_norm_matches_autograd(backend, data, depth):
    """The widths differ, so that the narrower network is padded."""
    optimizer = create_optimizer_spec(torch.optim.Adam, lr=0.01) if backend == "instances" else CAPUTO
    train = TrainSpec(epochs=3, dtype="float64" if backend == "batched" else "float32")
    trials = [create_trial(ModelSpec(width, depth, "sigmoid"), optimizer, train, data) for width in (2, 5)]
    prepared = prepare_split(trials[0].data, Split(0), torch.float64, CPU[0])
    rows = prepared.rows["train"]
    rows = rows[:: max(1, len(rows) // 128)][:128]
    for result in train_with_monitor(trials):
        layers = [
            [part.double().requires_grad_() for part in layer.values()] for layer in result.model["layers"]
        ]
        values = prepared.inputs[rows, :-1]
        for index, (weight, bias) in enumerate(layers):
            values = nn.functional.linear(values.sigmoid() if index else values, weight, bias)
        targets = prepared.targets[rows]
        loss = nn.functional.cross_entropy(values, targets)
        if data == "boston":
            loss = nn.functional.mse_loss(values, targets) / 2
        gradients = torch.autograd.grad(loss, [part for layer in layers for part in layer])
        expected = torch.cat([gradient.flatten() for gradient in gradients]).norm().item()
        assert result.curves["descent/gradient_norm"][-1] == pytest.approx(expected, rel=1e-4)
