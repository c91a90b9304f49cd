"""Training leaks no tensors, changes no flags, and leaves a process that can fork."""

import gc
import os
import subprocess
import sys
import weakref

import pytest
import torch

from fracbp.config.data import Split
from fracbp.config.job import EvidenceSpec, HMCSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine import scheduler
from fracbp.engine.backends import selection
from fracbp.engine.scheduler import get_trainer
from fracbp.torch_runtime import use_float32_precision
from tests.synthetic import create_synthetic_data

METHODS = {
    **dict.fromkeys(
        ("batched", "CPU kernels", "fused", "on chip", "update"),
        BuiltInOptimizerSpec(lr=0.01, rule="adam", terminal="previous"),
    ),
    "evidence": EvidenceSpec(restarts=2),
    "hmc": HMCSpec(leapfrog_steps=2),
}


@pytest.fixture
def disable_gc():
    gc.collect()
    gc.disable()
    yield
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's log2(0)
@pytest.mark.parametrize("method", METHODS)
def test_a_finished_group_is_freed_without_garbage_collection(method, disable_gc, monkeypatch):
    if method != "CPU kernels":
        monkeypatch.setattr(selection, "uses_cpu_kernels", lambda trial, device: False)
    if method in ("fused", "on chip", "update"):
        backend = pytest.importorskip("tests.engine.test_cuda_kernels").KERNELS[method]
        monkeypatch.setattr(selection, "select_cuda_kernel", lambda trials, device: backend)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    epochs = 20 if method == "hmc" else 2
    trial = Trial(
        create_synthetic_data(20, 3, 1), Split(), ModelSpec(2), METHODS[method], TrainSpec(epochs), "final"
    )
    trainer = get_trainer(trial.optimizer)
    start, started = trainer.start_training, []

    def start_and_record(trial_group, device):
        training = start(trial_group, device)
        started.append(weakref.ref(training))
        return training

    monkeypatch.setattr(trainer, "start_training", start_and_record)
    scheduler.train_trials([trial], [device])
    assert [training() for training in started] == [None]
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    assert not [kind for kind in map(type, gc.garbage) if kind.__module__.startswith("fracbp")]


@pytest.mark.gpu
def test_gpu_memory_is_released_after_each_group():
    reserved = []
    for seed in range(4):
        trial = Trial(
            create_synthetic_data(200, 500, 2),
            Split(seed),
            ModelSpec(50_000),
            METHODS["batched"],
            TrainSpec(2),
        )
        scheduler.train_trials([trial], [torch.device("cuda", 0)])
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[0] < 400e6  # one trial group allocates twice that


@pytest.fixture
def tf32_flags():
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")
    for flags in (torch.backends, torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
        flags.fp32_precision = "none"


@pytest.mark.parametrize(("precision", "expected"), [("high", "tf32"), ("highest", "ieee")])
def test_the_tf32_flag_is_restored(precision, expected, tf32_flags):
    def train():
        with use_float32_precision(precision, torch.device("cuda")):
            cudnn = torch.backends.cudnn
            assert [flags.fp32_precision for flags in (tf32_flags, cudnn.conv, cudnn.rnn)] == [expected] * 3
            assert cudnn.allow_tf32 == (expected == "tf32")  # reading it raises if it disagrees with those
        assert cudnn.allow_tf32

    torch.backends.fp32_precision = "tf32"
    train()
    assert tf32_flags.fp32_precision == "tf32"
    torch.backends.fp32_precision = "none"
    assert tf32_flags.fp32_precision == "none"  # it still inherits from its parent

    for allowed in (True, False):
        tf32_flags.allow_tf32 = allowed
        before = tf32_flags.fp32_precision
        train()
        assert (tf32_flags.allow_tf32, tf32_flags.fp32_precision) == (allowed, before)


FORKING = """
import multiprocessing
import numpy as np
import torch
from fracbp.estimators import FracBPClassifier, FracBPRegressor

torch.set_num_threads(2)
X = np.random.default_rng(0).normal(size=(5000, 12))
y = X[:, 0]
models = [
    FracBPRegressor(16, lr=0.01, epochs=2, device="cpu").fit(X, y),
    FracBPClassifier(16, lr=0.01, epochs=2, device="cpu").fit(X, y > 0),
    FracBPRegressor(2, optimizer="evidence", epochs=2, device="cpu").fit(X[:40], y[:40]),
    FracBPRegressor(2, optimizer="hmc", epochs=20, device="cpu").fit(X[:40], y[:40]),
]

def predict(index):
    return models[index].predict(X)

expected = [predict(index) for index in range(len(models))]
torch.ones(10**6).exp()  # the parent's own parallel work has the same effect
with multiprocessing.get_context("fork").Pool(1) as pool:
    actual = pool.map_async(predict, range(len(models))).get(timeout=60)
np.testing.assert_allclose(actual, expected)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forking is unsafe elsewhere")
def test_a_forked_process_predicts_after_its_parent_has_fitted():
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    subprocess.run([sys.executable, "-c", FORKING], env=environment, check=True)
