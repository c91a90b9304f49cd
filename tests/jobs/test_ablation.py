"""The step-size-matched control (`twin`) against a float64 reference loop, and its stored results."""

import json
import math
import os
import signal
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

import fracbp as api
from fracbp.config.data import DataSpec, Split
from fracbp.config.job import TWIN_NAMES, JobSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial, TrialResult
from fracbp.config.user_code import UserCode
from fracbp.engine import partitioning, trainer
from fracbp.engine.backends.cpu_kernels import CpuKernelBackend
from fracbp.engine.backends.modules import BatchedGradientBackend, FlatUpdateBackend
from fracbp.engine.training import StepNormTraining
from fracbp.errors import UserError
from fracbp.jobs.ablation import build_schedule, train_twin
from fracbp.jobs.runner import run_jobs
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, Rule, chain
from fracbp.rules.ablation import REFERENCE_RULES
from fracbp.rules.factory import create_optimizer_spec
from tests.engine.reference_loop import assert_same_network, train_alone, wrap_after_backward
from tests.report.simulated import list_figures, read_table

CPU = torch.device("cpu")
ALPHA, ORDER, MOMENTUM, LR = 0.4, -0.3, 0.5, 0.01
RULE = chain(Caputo(ALPHA, "causal"), Grunwald(ORDER, 2), Momentum(MOMENTUM))
TRAIN = TrainSpec(8, 64, warmup=4, schedule="cosine", dtype="float64")
MODEL = ModelSpec(5, activation="tanh")
FINAL = Trial(DataSpec("boston"), Split(3), MODEL, create_optimizer_spec(RULE, lr=LR), TRAIN)
FIXED = {"model.hidden": 4, "optimizer.lr": 0.02, "train.epochs": 40, "device": "cpu", "twin": True}


def create_small_model(input_shape, outputs, hidden):
    layers = (
        torch.nn.Linear(input_shape[0], hidden),
        torch.nn.LayerNorm(hidden),
        torch.nn.Linear(hidden, outputs),
    )
    return torch.nn.Sequential(*layers)


def train_trials(*trials):
    training = trainer.start_training(trials, CPU)
    with torch.no_grad():
        while training.progress < 1:
            training.advance()
        return training.get_results()


def flatten_tensors(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def run_reference_loop(trial, compute_direction):
    def make_optimizer(parameters):
        optimizer = torch.optim.SGD(parameters, lr=LR)

        @torch.no_grad()
        def step(loss):
            direction = compute_direction(
                flatten_tensors(w.grad for w in parameters), flatten_tensors(parameters)
            )
            for w, part in zip(parameters, direction.split([w.numel() for w in parameters]), strict=True):
                w.grad = part.view_as(w).clone()
            optimizer.step()

        return optimizer, wrap_after_backward(step)

    return train_alone(trial, make_optimizer)


def compute_reference_ratios(trial, evaluation_steps):
    scaled, squares = [0, 0], []
    fractional = plain = 0

    def compute_direction(gradient, weights):
        nonlocal fractional, plain
        scaled.append(gradient * (weights - weights.min()) ** (1 - ALPHA) / math.gamma(2 - ALPHA))
        fractional = (
            MOMENTUM * fractional + scaled[-1] - ORDER * scaled[-2] + ORDER * (ORDER - 1) / 2 * scaled[-3]
        )
        plain = MOMENTUM * plain + gradient
        squares.append([float(fractional @ fractional), float(plain @ plain)])
        return fractional

    run_reference_loop(trial, compute_direction)
    assert evaluation_steps[-1] == len(squares)
    sums = [np.sum(squares[start:stop], 0) for start, stop in pairwise([0, *evaluation_steps])]
    return [math.sqrt(fractional_sum / plain_sum) for fractional_sum, plain_sum in sums]


def start_twin(final, twin=True, short=None, revision=4):
    spec = JobSpec(twin=twin, train=TrainSpec(revision=revision))
    generator = train_twin(spec, final, TrialResult("ok", None, {}), lambda: short)
    [recording_trial] = next(generator)
    return recording_trial, generator


@pytest.mark.parametrize("backend", ["batched", "compiled", "modules"])
def test_the_ratios_match_a_reference_loop(backend):
    final = FINAL
    if backend == "compiled":
        final = replace(final, train=replace(TRAIN, dtype="float32"))
    if backend == "modules":
        final = replace(
            final, model=ModelSpec(5, name="custom", code=UserCode.from_object(create_small_model))
        )
    recording_trial, _ = start_twin(final)
    other_trials = [replace(recording_trial, model=replace(MODEL, hidden=9))] if backend != "modules" else []
    *_, recorded = train_trials(*other_trials, recording_trial)
    assert recorded.steps[:3] == [1, 2, 3] and 15 < len(recorded.steps) <= 25
    expected = compute_reference_ratios(final, recorded.steps)
    assert max(expected) > 1.2 * min(expected)
    assert recorded.curves["ratio"] == pytest.approx(expected, rel=1e-4 if backend == "compiled" else 1e-9)


def test_the_twin_is_plain_momentum_on_the_recorded_schedule():
    recording_trial, generator = start_twin(FINAL)
    [recorded] = train_trials(recording_trial)
    [twin] = generator.send([recorded])
    middles = [math.sqrt((start + 1) * stop) for start, stop in pairwise([0, *recorded.steps])]
    buffer, count = 0, 0

    def compute_direction(gradient, weights):
        nonlocal buffer, count
        buffer, count = MOMENTUM * buffer + gradient, count + 1
        return buffer * np.exp(np.interp(np.log(count), np.log(middles), np.log(recorded.curves["ratio"])))

    [outcome] = train_trials(replace(twin, keep_model=True))
    assert_same_network(outcome, run_reference_loop(FINAL, compute_direction))
    assert "test_r2" in outcome.metrics


def test_twins_of_any_schedule_share_one_compiled_program():
    final = replace(FINAL, train=replace(TRAIN, dtype="float32"))
    twins = []
    for ratios in ([1.0, 2.0, 3.0], [5.0, math.nan, 0.25]):
        _, generator = start_twin(final)
        twins += generator.send([TrialResult("ok", None, {}, [1, 2, 9], {"ratio": ratios})])
    backend = trainer.start_training(twins, CPU).backend
    assert isinstance(backend, CpuKernelBackend)
    assert len({traced.program for traced in backend.stepper.traces}) == 1
    assert build_schedule(TrialResult("ok", None, {}, [1, 2], {"ratio": [math.nan, 0.0]})) is None


@torch.no_grad()
def test_twins_of_all_seeds_and_learning_rates_share_one_batch_of_modules():
    model = ModelSpec(5, name="custom", code=UserCode.from_object(create_small_model))
    twins = []
    for seed, ratios in enumerate([[1.0, 2.0, 3.0], [5.0, math.nan, 0.25], [0.5, 0.1, 0.0]]):
        optimizer = create_optimizer_spec(chain(Caputo(), Momentum(0.1 * seed)), lr=LR * (seed + 1))
        final = Trial(FINAL.data, Split(seed), model, optimizer, replace(TRAIN, epochs=2))
        twins += start_twin(final)[1].send([TrialResult("ok", None, {}, [1, 2, 9], {"ratio": ratios})])
    assert partitioning.group_modules(twins, CPU, 1) == [twins]
    assert isinstance(trainer.start_training(twins, CPU).backend, FlatUpdateBackend)
    for twin, batched in zip(twins, train_trials(*twins), strict=True):
        assert batched.metrics == pytest.approx(train_trials(twin)[0].metrics, rel=1e-9)


@dataclass(frozen=True)
class Normalized(Rule):
    """A rule that is not elementwise."""

    def update(self, gradient, weights, state, step):
        return gradient / gradient.norm(), {}


class NormalizedSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= parameter.grad.norm()
        super().step()


TORCH_REFERENCES = {
    "sgd": torch.optim.SGD,
    "sgd_nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "rmsprop": torch.optim.RMSprop,
}


def measure_squared_norms(trial, create_optimizer, twin):
    """Return each step's squared norm, that of torch's `twin` at lr=1, and the step's learning rate."""
    rows = []

    def make_optimizer(parameters):
        optimizer, copies = create_optimizer(parameters, lr=LR), [w.detach().clone() for w in parameters]
        reference = TORCH_REFERENCES[twin](copies, lr=1)

        @torch.no_grad()
        def step(closure):
            closure()
            before = flatten_tensors(parameters)
            for copy, w in zip(copies, parameters, strict=True):
                copy.copy_(w).grad = w.grad.clone()
            reference.step()
            optimizer.step(*[closure] * isinstance(optimizer, torch.optim.LBFGS))
            norms = [float((flatten_tensors(each) - before).square().sum()) for each in (parameters, copies)]
            rows.append([*norms, optimizer.param_groups[0]["lr"]])

        return optimizer, step

    train_alone(trial, make_optimizer)
    return np.array(rows).T


@pytest.mark.parametrize(
    ("optimizer", "create_optimizer", "twin"),
    [
        (chain(Momentum(0.5)), partial(torch.optim.SGD, momentum=0.5), "adamw"),
        (Normalized(), NormalizedSGD, "rmsprop"),
        (NormalizedSGD, NormalizedSGD, "sgd_nesterov"),  # it modifies its gradients
        (torch.optim.Adagrad, torch.optim.Adagrad, "adam"),
        (partial(torch.optim.LBFGS, max_iter=2), partial(torch.optim.LBFGS, max_iter=2), "sgd"),
    ],
)
def test_the_ratios_to_a_named_optimizer_match_torch(optimizer, create_optimizer, twin):
    assert set(TORCH_REFERENCES) == set(TWIN_NAMES) == set(REFERENCE_RULES)
    final = replace(FINAL, optimizer=create_optimizer_spec(optimizer, lr=LR), train=replace(TRAIN, epochs=4))
    [recorded] = train_trials(start_twin(final, twin)[0])
    own, plain, lrs = measure_squared_norms(final, create_optimizer, twin)
    # A rule's norms exclude the learning rate's schedule, and a class's include it.
    own, plain = (own / lrs**2, plain) if isinstance(optimizer, Rule) else (own, plain * lrs**2)
    intervals = [slice(*ends) for ends in pairwise([0, *recorded.steps])]
    expected = [math.sqrt(own[interval].sum() / plain[interval].sum()) for interval in intervals]
    assert recorded.curves["ratio"] == pytest.approx(expected, rel=1e-6)


@torch.no_grad()
def test_a_class_has_a_ratio_of_one_to_itself_under_batched_gradients_and_lr_scales():
    train = replace(TRAIN, epochs=2, param_groups={"*.bias": {"lr_scale": 7}})
    final = replace(FINAL, optimizer=create_optimizer_spec(torch.optim.Adam, lr=LR), train=train)
    trials = [start_twin(replace(final, split=Split(seed)), "adam")[0] for seed in range(3)]
    assert isinstance(trainer.start_training(trials, CPU).backend, BatchedGradientBackend)
    for recorded in train_trials(*trials):
        assert recorded.curves["ratio"] == pytest.approx([1] * len(recorded.steps))


def run_scripted_twin(score_by_scale, failing_scales=(), **options):
    """Run the control's generator on given outcomes. Return its record, and each round's role and scales."""
    short = replace(FINAL, split=Split(3, 0.2), train=replace(TRAIN, epochs=2))
    _, generator = start_twin(FINAL, short=short, **options)
    outcomes, rounds = [TrialResult("ok", None, {}, [1, 56], {"ratio": [1.0, 9.0]})], []
    while True:
        try:
            trials = generator.send(outcomes)
        except StopIteration as stop:
            return stop.value.to_record(), rounds
        role, scales = trials[0].role, [trial.optimizer.lr / LR for trial in trials]
        rounds.append((role, scales))
        if role == "twin_probe":  # its 12 steps meet the ratios of all 56
            schedule = trials[0].optimizer.code.obj.links[-1]
            assert schedule.steps[-1] == pytest.approx(math.sqrt(2 * 56) * 12 / 56)
            outcomes = [
                TrialResult("ok" if scale in score_by_scale else "diverged", score_by_scale.get(scale), {})
                for scale in scales
            ]
        else:
            outcomes = [TrialResult("collapsed" if scales[0] in failing_scales else "ok", None, {})]


def test_the_twin_takes_the_learning_rate_with_the_lowest_validation_error():
    record, rounds = run_scripted_twin({1 / 2: 3.0, 1 / 4: 2.0, 1 / 8: 2.5})
    assert rounds == [("twin_probe", [1, 1 / 2, 1 / 4, 1 / 8]), ("twin", [1 / 4])]
    assert (record["optimizer"], record["lr"], record["lr_scale"]) == ("Momentum", LR / 4, 1 / 4)
    assert [tuple(each.values()) for each in record["candidates"]][:2] == [(LR, math.inf), (LR / 2, 3.0)]


@pytest.mark.parametrize("scores", [{}, {1 / 4: 5.0, 1 / 8: 4.0}])
def test_tuning_continues_below_its_lowest_learning_rate(scores):
    record, _ = run_scripted_twin(scores | {1 / 16: 3.0, 1 / 32: 1.0, 1 / 64: 2.0})
    assert record["lr_scale"] == 1 / 32 and len(record["candidates"]) == 8


def test_a_twin_that_fails_at_full_length_is_retried_twice():
    assert run_scripted_twin({1: 1.0}, [1])[1][1:] == [("twin", [1]), ("twin", [1 / 2])]
    record, _ = run_scripted_twin({1: 1.0}, [1, 1 / 2, 1 / 4])
    assert (record["status"], record["lr_scale"]) == ("collapsed", 1 / 4)


def test_a_stored_revision_keeps_the_untuned_twin_of_fractional_rules_only():
    assert run_scripted_twin({}, [1], revision=3)[1] == [("twin", [1])]
    with pytest.raises(StopIteration):
        start_twin(replace(FINAL, optimizer=create_optimizer_spec(Normalized(), lr=LR)), revision=3)


def test_tuning_rescues_a_twin_that_diverges_at_the_matched_step_size():
    """Momentum is stable at step norms where SGD is not."""
    optimizer = BuiltInOptimizerSpec(name="sgd", alpha=1, momentum=0.9, lr=0.4)
    train = TrainSpec(200, dtype="float64")
    job = JobSpec(DataSpec("boston"), ModelSpec(8, activation="relu"), optimizer, train, twin="sgd")
    [[tuned], [untuned]], _ = run_jobs([job, replace(job, train=replace(train, revision=3))])
    assert untuned.twin.outcome.status != "ok" and tuned.twin.outcome.status == "ok"
    assert tuned.twin.lr_scale < 1 and tuned.twin.outcome.metrics["test_r2"] > 0.5


@pytest.mark.parametrize("optimizer", [RULE, torch.optim.Adagrad])
@torch.no_grad()
def test_step_norm_recording_resumes_from_a_checkpoint(optimizer):
    final = replace(FINAL, optimizer=create_optimizer_spec(optimizer, lr=LR))
    recording_trial, _ = start_twin(final, "adam")
    first = trainer.start_training([recording_trial], CPU)
    first.steps_per_advance = 1
    while first.step < 45:  # between two evaluation steps, with partial sums
        first.advance()
    assert isinstance(first, StepNormTraining) and first.step not in first.evaluation_steps
    second = trainer.start_training([recording_trial], CPU)
    second.load_state_dict(first.state_dict())
    assert second.step == 45
    while second.progress < 1:
        second.advance()
    assert second.get_results() == train_trials(recording_trial)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (chain(Caputo(), Adam()), "adam"),
        (chain(Normalized(), Momentum(0.5)), "Momentum"),
        (Normalized(), "sgd"),
        (chain(Adam()), "sgd"),
        (torch.optim.Adagrad, "sgd"),
    ],
)
def test_the_default_twin_drops_the_fractional_or_custom_part(optimizer, expected):
    optimizer, train = create_optimizer_spec(optimizer, lr=0.1), TrainSpec(8, dtype="float64")
    [[replicate]], _ = run_jobs([JobSpec(DataSpec("boston"), MODEL, optimizer, train, twin=True)])
    assert replicate.twin.optimizer == expected and len(replicate.twin.errors) >= 4


def test_an_unknown_twin_is_rejected():
    with pytest.raises(UserError, match="twin=lion is unknown: use true, false or one of sgd, "):
        api.run({"twin": "lion"})


def test_only_a_successful_contender_gets_a_twin_and_its_result_is_unchanged(caplog):
    job = JobSpec(
        DataSpec("boston"), MODEL, BuiltInOptimizerSpec(lr=LR), TRAIN, device="cpu", save_model=False
    )
    with_twin = replace(job, twin=True)
    others = [
        replace(with_twin, side="baseline"),
        replace(with_twin, optimizer=BuiltInOptimizerSpec(name="sgd", alpha=1, lr=0.1)),
        replace(with_twin, optimizer=BuiltInOptimizerSpec(lr=1e6)),
    ]
    [[without_control]], _ = run_jobs([job])
    [[with_control]], _ = run_jobs([with_twin])
    assert without_control.twin is None and with_control.twin.outcome.status == "ok"
    assert [(trial, outcome.metrics) for trial, outcome in with_control.trained] == [
        (without_control.trial, without_control.outcome.metrics)
    ]
    assert [replicate.twin for [replicate] in run_jobs(others)[0]] == [None] * 3
    assert "(twin) is skipped, since sgd would be its own control" in caplog.text


def test_the_result_the_study_and_the_report_survive_an_interruption(tmp_path, engine):
    settings = FIXED | {"optimizer": "causal", "repeats": 3, "train.dtype": "float64"}
    uninterrupted = api.run(settings)

    def interrupt(trials):
        if trials[0].role == "twin_probe":
            os.kill(os.getpid(), signal.SIGINT)

    engine.on_start = interrupt
    with pytest.raises(KeyboardInterrupt):
        api.run(settings, tmp_path)
    engine.on_start, engine.trial_groups = lambda trials: None, []
    study = api.run(settings, tmp_path)
    assert {cohort[0].role for cohort in engine.trial_groups} <= {"twin_probe", "twin"}
    assert study.twins.equals(uninterrupted.twins)

    replicates = json.loads((tmp_path / "result.json").read_text())["replicates"]
    gains = [each["metrics"]["test"]["r2"] - each["twin"]["metrics"]["test"]["r2"] for each in replicates]
    [row] = study.twins.to_dict("records")
    assert row["gain"] == pytest.approx(np.mean(gains))
    assert (
        list(study.trials["role"]) == ["final"] * 3 and [each["trainings"] for each in replicates] == [1] * 3
    )
    assert (
        "schedules" in list_figures(tmp_path)
        and read_table(tmp_path, "twins")[0]["explanation"] == row["explanation"]
    )
