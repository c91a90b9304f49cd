"""The CPU kernels in the engine: correct, and bit-identical in any trial group."""

from dataclasses import asdict, dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn

from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.config.user_code import UserCode
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.engine import scheduler, trainer
from fracbp.engine.backends import cpu_kernels, selection
from fracbp.engine.backends.cpu_kernels import CpuKernelBackend, CpuUpdate
from fracbp.engine.backends.selection import uses_cpu_kernels
from fracbp.engine.scheduler import estimate_total_seconds
from fracbp.kernels.cpu.dense.records import SPARSE
from fracbp.rules import Rule
from fracbp.rules.factory import create_optimizer_spec
from tests.kernels.sample_rules import Annealed, Formula
from tests.synthetic import create_synthetic_data

CPU = [torch.device("cpu")]
RULES = [
    BuiltInOptimizerSpec(lr=0.1),
    BuiltInOptimizerSpec(name="sgd", lr=0.05, alpha=1),
    BuiltInOptimizerSpec(name="caputo_adam", rule="adam", lr=0.003, alpha=0.7, terminal="previous"),
    create_optimizer_spec(Annealed(), lr=0.1),
]


def create_sparse_data(rows=500):
    random = np.random.default_rng(0)
    inputs = random.random((rows, 200)) * (random.random((rows, 200)) < np.linspace(0, 0.3, 200))
    labels = (inputs @ random.normal(size=(200, 10))).argmax(1)
    names = [f"x{index}" for index in range(200)]
    return LoadedDataSpec(dataset=Dataset(inputs, labels, names, ["y"], list(range(10)), standardise=False))


WORKLOADS = {
    "full batch": (lambda: DataSpec("boston"), "sigmoid", TrainSpec(30, schedule="cosine")),
    "table": (lambda: create_synthetic_data(200, 6, 2), "relu", TrainSpec(40, 24, patience=2, averaging=0.2)),
    "classes": (lambda: DataSpec("wine"), "tanh", TrainSpec(5, 50, "cross_entropy", schedule="linear")),
    "sparse": (create_sparse_data, "sigmoid", TrainSpec(3, 32, "squared")),
}


def create_trials(workload):
    data, activation, train = WORKLOADS[workload]
    return [
        Trial(
            data(),
            Split(seed, 0.2),
            ModelSpec(hidden, activation=activation),
            rule,
            replace(train, warmup=3 * seed),
            "final",
            keep_model=True,
        )
        for seed in (0, 1)
        for hidden, rule in zip((3, 200, 17, (6, 5), 10), [*RULES, RULES[0]], strict=True)
    ]


def extract_values(result):
    layers = [{name: part.numpy() for name, part in layer.items()} for layer in result.model["layers"]]
    return asdict(replace(result, seconds=0, model=None)) | {"layers": layers}


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_results_match_the_batched_backend_in_float64(workload):
    trials = create_trials(workload)
    assert isinstance(trainer.start_training(trials[:1], CPU[0]).backend, CpuKernelBackend)
    exact = [replace(trial, train=replace(trial.train, dtype="float64")) for trial in trials]
    pairs = zip(trials, scheduler.train_trials(trials, CPU), scheduler.train_trials(exact, CPU), strict=True)
    for trial, actual, expected in pairs:
        # Adam scales up the smallest gradients, and their rounding with them.
        tolerance = 3e-2 if trial.optimizer is RULES[2] else 1e-4
        assert (actual.status, actual.steps) == (expected.status, expected.steps)
        assert actual.metrics == pytest.approx(expected.metrics, rel=tolerance, abs=tolerance / 10)
        for name, values in expected.curves.items():
            np.testing.assert_allclose(actual.curves[name], values, rtol=tolerance, atol=tolerance / 10)
        layers = actual.model["layers"], expected.model["layers"]
        torch.testing.assert_close(*layers, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_result_is_independent_of_its_group_and_thread_count(workload, set_threads, monkeypatch):
    trials = create_trials(workload)
    diverging = replace(trials[0], optimizer=BuiltInOptimizerSpec(lr=1e30))
    set_threads(1)
    grouped = scheduler.train_trials([diverging, *trials], CPU)[1:]
    monkeypatch.setattr(cpu_kernels, "_WINDOW_VALUES", 20_000)
    monkeypatch.setattr(trainer, "get_max_threads", lambda trial_group: 3)
    set_threads(3)
    for trial, result in zip(trials, grouped, strict=True):
        np.testing.assert_equal(
            extract_values(scheduler.train_trials([trial], CPU)[0]), extract_values(result)
        )


def test_a_group_resumes_bit_for_bit_across_tables_and_windows(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "TABLE_STEPS", 7)
    monkeypatch.setattr(cpu_kernels, "_MAX_WINDOW_STEPS", 5)
    trials = [trial for trial in create_trials("sparse") if trial.model.depth == 1]
    uninterrupted, resumed = trainer.start_training(trials, CPU[0]), trainer.start_training(trials, CPU[0])
    assert {shape.layout.kind for shape in uninterrupted.networks.shapes} == {SPARSE}
    for _ in range(11):
        uninterrupted.advance()
    resumed.load_state_dict(uninterrupted.state_dict())
    while resumed.progress < 1:
        resumed.advance()
    monkeypatch.undo()
    for actual, expected in zip(resumed.get_results(), scheduler.train_trials(trials, CPU), strict=True):
        np.testing.assert_equal(extract_values(actual), extract_values(expected))


def create_two_layers(input_shape, outputs, hidden):
    return nn.Sequential(nn.Linear(input_shape[0], hidden), nn.Tanh(), nn.Linear(hidden, outputs))


@pytest.mark.parametrize("model", ["dense", "module"])
def test_the_compiled_update_matches_float64_and_resumes(model, monkeypatch):
    monkeypatch.setattr(selection, "_is_large", lambda trial: True)
    monkeypatch.setattr(selection, "MIN_CPU_UPDATE_WEIGHTS", 0)
    monkeypatch.setattr("fracbp.kernels.updaters.MIN_COMPILED_WEIGHT_COUNT", 0)
    monkeypatch.setattr(cpu_kernels, "TABLE_STEPS", 7)
    spec = (
        ModelSpec(30, 2)
        if model == "dense"
        else ModelSpec(30, name="custom", code=UserCode.from_object(create_two_layers))
    )
    train = TrainSpec(3, 32, "squared", schedule="cosine", warmup=4)
    rules = [
        RULES[0],
        BuiltInOptimizerSpec(lr=0.2, alpha=0.6),
        create_optimizer_spec(Annealed(0.5), lr=0.1),
        RULES[3],
    ]
    trials = [Trial(create_sparse_data(), Split(0), spec, rule, train, "final") for rule in rules]
    exact = [replace(trial, train=replace(train, dtype="float64")) for trial in trials]
    for actual, expected in zip(
        scheduler.train_trials(trials, CPU), scheduler.train_trials(exact, CPU), strict=True
    ):
        assert actual.metrics == pytest.approx(expected.metrics, rel=1e-5)
        np.testing.assert_allclose(actual.curves["train/loss"], expected.curves["train/loss"], rtol=1e-5)

    with torch.no_grad():
        uninterrupted, resumed = (
            trainer.start_training(trials[3:], CPU[0]),
            trainer.start_training(trials[3:], CPU[0]),
        )
        if model == "dense":
            assert isinstance(uninterrupted.backend.update, CpuUpdate)
        for _ in range(11):
            uninterrupted.advance()
        resumed.load_state_dict(uninterrupted.state_dict())
        for training in (uninterrupted, resumed):
            while training.progress < 1:
                training.advance()
    assert all(map(torch.equal, uninterrupted.networks.get_tensors(), resumed.networks.get_tensors()))


@dataclass(frozen=True)
class TransposedMomentum(Rule):
    def init(self, weights):
        return {"mean": weights.new_zeros(weights.shape[::-1]).t()}

    def update(self, gradient, weights, state, step):
        mean = 0.9 * state["mean"] + gradient
        return mean, {"mean": mean}


def test_the_compiled_update_takes_a_state_with_any_strides(monkeypatch):
    monkeypatch.setattr(selection, "_is_large", lambda trial: True)
    monkeypatch.setattr(selection, "MIN_CPU_UPDATE_WEIGHTS", 0)
    train = TrainSpec(3, 32, "squared")
    rules = [create_optimizer_spec(TransposedMomentum(), lr=lr) for lr in (0.01, 0.1)]
    trials = [Trial(DataSpec("wine"), Split(0), ModelSpec(5), rule, train, "final") for rule in rules]
    exact = [replace(trial, train=replace(train, dtype="float64")) for trial in trials]
    with torch.no_grad():
        actual, expected = trainer.start_training(trials, CPU[0]), trainer.start_training(exact, CPU[0])
        assert isinstance(actual.backend.update, CpuUpdate)
        for training in (actual, expected):
            training.backend.run(0, 5)
    torch.testing.assert_close(
        actual.networks.get_tensors(), expected.networks.get_tensors(), check_dtype=False
    )


def test_a_model_that_stopped_early_takes_no_more_steps():
    fast = replace(create_trials("table")[0], optimizer=BuiltInOptimizerSpec(lr=0.3))
    training = trainer.start_training([fast, replace(fast, optimizer=BuiltInOptimizerSpec(lr=1e-3))], CPU[0])
    while not training.early_stopping.have_stopped(training.step)[0]:
        training.advance()
    before = training.networks.weights.clone()
    training.advance()
    assert (training.networks.weights != before).any(1).tolist() == [False, True]


def test_an_untraceable_rule_falls_back_and_logs_the_reason(caplog):
    rule = Formula(lambda gradient, weights, parameter: gradient.asinh())
    trial = replace(create_trials("full batch")[0], optimizer=create_optimizer_spec(rule, lr=0.05))
    assert not isinstance(trainer.start_training([trial], CPU[0]).backend, CpuKernelBackend)
    assert scheduler.train_trials([trial], CPU)[0].status == "ok"
    assert caplog.text.count("Formula is not compiled, because it uses asinh") == 1


@pytest.mark.parametrize("cores", [2, 3, 16])
def test_the_load_is_balanced_across_cores(cores, set_threads):
    template = replace(create_trials("full batch")[0], train=TrainSpec(10_000))
    trials = [
        replace(template, split=Split(seed), model=ModelSpec(hidden))
        for seed in range(5)
        for hidden in range(2, 40)
    ]
    set_threads(cores)
    loads = [0.0] * cores
    for trial_group in scheduler.partition_trials(trials, CPU):
        loads[loads.index(min(loads))] += estimate_total_seconds(trial_group)
    assert max(loads) < 1.15 * sum(loads) / cores


def test_a_large_network_takes_the_kernels_only_where_they_can_skip_most_inputs():
    sparse = create_sparse_data()
    dense = LoadedDataSpec(dataset=replace(sparse.dataset, standardise=True))
    model, train = ModelSpec(600), TrainSpec(1, 400)
    trials = [Trial(data, Split(), model, RULES[0], train) for data in (sparse, dense)]
    assert [uses_cpu_kernels(trial, CPU[0]) for trial in trials] == [True, False]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_tuning_trial_that_diverges_after_its_best_epoch_fails(dtype):
    def get_status(role, patience):
        train = TrainSpec(
            400, warmup=400, patience=patience, dtype=dtype
        )  # the lr rises until training diverges
        optimizer = BuiltInOptimizerSpec(name="sgd", lr=4.0, alpha=1)
        trial = Trial(DataSpec(), Split(0, 0.2), ModelSpec(16, 1, "relu"), optimizer, train, role)
        return scheduler.train_trials([trial], CPU)[0].status

    assert (get_status("probe", 300), get_status("probe", 1), get_status("final", 300)) == (
        "diverged",
        "ok",
        "ok",
    )
