"""The selection and rejection of CUDA kernels, and complete trainings on them."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine import partitioning, trainer
from fracbp.engine.backends import selection
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.update import Update
from fracbp.kernels.verification import KernelVerifier
from fracbp.rules.factory import create_optimizer_spec
from tests.engine.test_cuda_kernels import (
    CPU,
    CUDA,
    KERNELS,
    RULES,
    ScaleFirstStep,
    Sign,
    create_trials,
    cuda_kernels,
    cuda_verification,
)
from tests.engine.user_code import Letnikov, NeedsFloats
from tests.synthetic import create_synthetic_data

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's log2(0)


@pytest.fixture
def device(device):
    if device == CPU and torch.cuda.is_available():
        pytest.skip("the GPU runs the kernel itself")
    return device


@pytest.fixture(autouse=True)
def disable_cpu_kernels(monkeypatch):
    """Disable the CPU kernels, because under Triton's interpreter the CPU emulates a GPU."""
    monkeypatch.setattr(selection, "uses_cpu_kernels", lambda trial, device: False)


@pytest.fixture(autouse=True)
def reset_verifier(monkeypatch):
    monkeypatch.setattr(selection, "_verifier", KernelVerifier("the kernel"))


@pytest.fixture
def force_kernel(monkeypatch):
    monkeypatch.setattr(selection, "is_cuda_kernel_faster", lambda trials, device: True)
    monkeypatch.setattr(cuda_verification, "REPEATS", 2)
    # The interpreter is slow.
    monkeypatch.setattr(cuda_kernels.FusedBackend, "get_verification_widths", lambda constants: [20])
    monkeypatch.setattr(cuda_kernels.OnChipBackend, "get_verification_widths", lambda constants: [15])


@pytest.fixture
def mock_gpu(monkeypatch):
    monkeypatch.setattr(selection, "supports_triton", lambda device: True)
    monkeypatch.setattr(cuda_verification, "verify_kernel", lambda *arguments: True)
    monkeypatch.setattr(cuda_verification, "verify_update", lambda *arguments: True)
    properties = SimpleNamespace(total_memory=2**36, shared_memory_per_multiprocessor=228 * 1024)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)


def create_long_trial(hidden=50, depth=1, epochs=50_000, dtype="float32", inputs=700, optimizer=None, **rule):
    train = TrainSpec(epochs, 10, dtype=dtype, schedule="cosine")
    optimizer = optimizer or BuiltInOptimizerSpec(**{"lr": 0.1} | rule)
    return Trial(create_synthetic_data(50, inputs, 2), Split(), ModelSpec(hidden, depth), optimizer, train)


def create_small_trials(**train):
    data = create_synthetic_data(16, 6, 1)
    spec = TrainSpec(batch_size=6, **train)
    optimizers = (
        BuiltInOptimizerSpec(lr=0.3, momentum=0.5),
        BuiltInOptimizerSpec(name="causal", lr=0.6, direction="causal", momentum=0.5),
    )
    return [
        Trial(data, Split(0, 0.3), ModelSpec(hidden), optimizer, spec, "final", True)
        for hidden, optimizer in zip((3, 5), optimizers, strict=True)
    ]


def start_on_backend(trials, device, kernel):
    with pytest.MonkeyPatch.context() as patch:
        backend, update_class = (
            (None, cuda_kernels.CudaUpdate) if kernel == "update" else (KERNELS.get(kernel), Update)
        )
        patch.setattr(selection, "select_cuda_kernel", lambda trials, device: backend)
        patch.setattr(selection, "select_cuda_update", lambda trials, device: update_class)
        return trainer.start_training(trials, device)


def finish_training(training):
    while training.progress < 1:
        training.advance()
    return training.get_results()


@pytest.mark.parametrize(
    ("change", "kernel", "compiles_update"),
    [
        ({"rule": "adam", "terminal": "previous"}, "fused", True),
        ({"optimizer": create_optimizer_spec(Letnikov(), lr=0.1)}, "fused", True),
        ({"inputs": 13, "hidden": 10, "rule": "adam"}, "on chip", True),
        ({"inputs": 13, "hidden": 10, "depth": 2}, "fused", True),
        ({"inputs": 13, "hidden": 64}, "fused", True),
        (
            {"inputs": 13, "hidden": 10, "optimizer": create_optimizer_spec(Letnikov(memory=9), lr=0.1)},
            "on chip",
            True,
        ),
        ({"inputs": 13, "optimizer": create_optimizer_spec(Letnikov(memory=9), lr=0.1)}, None, True),
        ({"hidden": 1000}, None, True),
        ({"depth": 7}, None, True),
        ({"epochs": 5}, None, False),
        ({"dtype": "float64"}, None, False),
        ({"optimizer": create_optimizer_spec(NeedsFloats(), lr=0.1)}, None, False),
    ],
)
def test_backend_selection_for_one_network(change, kernel, compiles_update, mock_gpu):
    trials = [create_long_trial(**change)]
    assert selection.select_cuda_kernel(trials, CUDA) is KERNELS.get(kernel)
    assert selection.select_cuda_update(trials, CUDA) is (
        cuda_kernels.CudaUpdate if compiles_update else Update
    )
    assert (selection.select_cuda_kernel(trials, CPU), selection.select_cuda_update(trials, CPU)) == (
        None,
        Update,
    )


@pytest.mark.parametrize(("max_programs", "sizes"), [(6, [2, 4]), (3, [1, 2, 3])])
def test_rules_with_equal_state_names_share_a_group(max_programs, sizes, mock_gpu, monkeypatch):
    monkeypatch.setattr(selection, "MAX_PROGRAMS", max_programs)
    trials = [create_long_trial(optimizer=optimizer) for optimizer in RULES["grid"] + RULES["adam"]]
    assert sorted(map(len, selection.group_trials(trials, CUDA, 1))) == sizes


def test_a_group_with_different_state_names_uses_no_kernel(mock_gpu):
    trials = [create_long_trial(), create_long_trial(rule="adam")]
    assert (selection.select_cuda_kernel(trials, CUDA), selection.select_cuda_update(trials, CUDA)) == (
        None,
        Update,
    )


def test_a_kernel_is_verified_once_per_key(mock_gpu, monkeypatch):
    checked = []
    monkeypatch.setattr(
        cuda_verification, "verify_kernel", lambda backend, trials, device: checked.append(trials) or True
    )
    plain, causal = create_long_trial(), create_long_trial(name="causal", direction="causal")
    distinct = [
        [plain],
        [causal],
        [plain, causal],
        [create_long_trial(depth=2)],
        [create_long_trial(inputs=600)],
    ]
    distinct += [[create_long_trial(hidden, inputs=13)] for hidden in (15, 16)]
    for trials in [
        *distinct,
        [causal, plain],
        [create_long_trial(40, alpha=0.7, lr=0.3)],
        [create_long_trial(inputs=690)],
    ]:
        selection.select_cuda_kernel(trials, CUDA)
    assert checked == distinct


@pytest.mark.parametrize("rejection", [None, "wrong", "too little work once shared"])
def test_only_groups_that_use_the_kernel_are_padded_for_it(rejection, mock_gpu, monkeypatch):
    trials = [create_long_trial(hidden, lr=0.001 * (n + 1)) for hidden in (2, 1000) for n in range(20)]
    monkeypatch.setattr(cuda_verification, "verify_kernel", lambda *arguments: rejection != "wrong")
    if rejection == "too little work once shared":
        monkeypatch.setattr(partitioning, "GPU_MEMORY_FRACTION", 0.01)
        monkeypatch.setattr(
            selection, "is_cuda_kernel_faster", lambda trial_group, device: len(trial_group) == len(trials)
        )
    else:
        monkeypatch.setattr(selection, "KERNEL_SERIAL_VALUE", 0)
    trial_groups = selection.group_trials(trials, CUDA, 1)
    assert Counter(trial for trial_group in trial_groups for trial in trial_group) == Counter(trials)
    if rejection:
        assert [{trial.model.hidden for trial in trial_group} for trial_group in trial_groups] == [
            {1000},
            {2},
        ]
    else:
        assert len(trial_groups) == 1


@pytest.mark.parametrize(
    ("shape", "optimizer"),
    [
        ((30, 5, 3, True, "cross_entropy", [4], 2, "relu", 1, "high"), BuiltInOptimizerSpec(lr=1e30)),
        ((30, 70, 3, True, "squared", [4], 1, "sigmoid", 7, "high"), create_optimizer_spec(Sign(), lr=1.0)),
        ((30, 70, 3, True, "squared", [4], 1, "tanh", 7, "high"), BuiltInOptimizerSpec(lr=1.0, rule="adam")),
        (
            (30, 5, 2, False, "squared", [4], 1, "tanh", 7, "highest"),
            create_optimizer_spec(ScaleFirstStep(), lr=1.0),
        ),
        ((30, 5, 2, False, "squared", [4], 1, "relu", 7, "highest"), RULES["previous"][1]),
    ],
)
def test_a_correct_kernel_is_selected_for_any_rule_and_lr(shape, optimizer, device, force_kernel, caplog):
    assert selection.select_cuda_kernel(create_trials(shape, [optimizer]), device)
    assert not caplog.messages


@pytest.mark.parametrize("inputs", [3, 20], ids=["on chip", "fused"])
def test_a_table_with_bins_gets_its_kernel(inputs, device, force_kernel, caplog):
    model, optimizer = (
        ModelSpec(8, 1, "relu", bins=4),
        BuiltInOptimizerSpec(lr=0.03, rule="adamw", weight_decay=0.1),
    )
    assert selection.select_cuda_kernel(
        [Trial(create_synthetic_data(60, inputs, 1), Split(), model, optimizer, TrainSpec(2, 7))], device
    )
    assert not caplog.messages


@pytest.mark.parametrize(
    "optimizer", [create_optimizer_spec(Sign(), lr=1.0), RULES["adam"][0]], ids=["sign", "adam"]
)
def test_verification_rejects_only_an_incorrect_update(optimizer, device, monkeypatch):
    monkeypatch.setattr(cuda_verification, "REPEATS", 1)
    trials = [create_long_trial(optimizer=optimizer)]
    assert cuda_verification.verify_update(trials, device)
    apply = cuda_kernels.CudaUpdate.apply_gradients

    def apply_without_first_unit(self, gradients):
        gradients[0][:, :41] = 0
        apply(self, gradients)

    monkeypatch.setattr(cuda_kernels.CudaUpdate, "apply_gradients", apply_without_first_unit)
    assert not cuda_verification.verify_update(trials, device)


@pytest.mark.parametrize("fault", ["always", "intermittent", "no compiler"])
def test_a_faulty_kernel_falls_back_to_the_batched_backend(fault, device, force_kernel, monkeypatch, caplog):
    kernel, launches = cuda_kernels.on_chip.train, []

    class FaultyKernel:
        def __getitem__(self, grid):
            def launch(first, *arguments, **options):
                if fault == "no compiler":
                    raise RuntimeError("at 1:1:\nptxas failed")
                before = first.clone()
                kernel[grid](first, *arguments, **options)
                launches.append(grid)
                if fault == "always" or len(launches) == 4:
                    first.lerp_(before, 0.05)

            return launch

    monkeypatch.setattr(cuda_kernels.on_chip, "train", FaultyKernel())
    trials = create_small_trials(epochs=2)
    for _ in range(2):
        assert isinstance(trainer.start_training(trials, device).backend, BatchedBackend)
    [line] = "\n".join(caplog.messages).splitlines()
    assert ("ptxas failed" if fault == "no compiler" else "did not match") in line


def test_the_kernel_stops_early_at_the_same_epoch_as_the_batched_backend(device):
    trials = create_small_trials(epochs=30, patience=2)
    actual, expected = (
        finish_training(start_on_backend(trials, device, kernel)) for kernel in ("on chip", None)
    )
    for result, reference in zip(actual, expected, strict=True):
        assert result.metrics["best_epoch"] == reference.metrics["best_epoch"] < 28
        torch.testing.assert_close(result.model["layers"], reference.model["layers"], rtol=1e-3, atol=1e-4)


def resume_after_three_steps(trials, device, saved_on, resumed_on):
    interrupted, resumed = (
        start_on_backend(trials, device, saved_on),
        start_on_backend(trials, device, resumed_on),
    )
    for _ in range(3):
        interrupted.advance()
    resumed.load_state_dict(interrupted.state_dict())
    return resumed


@pytest.mark.parametrize(
    ("saved_on", "resumed_on"),
    [("fused", "fused"), ("on chip", "on chip"), ("fused", None), (None, "on chip")],
)
def test_a_state_resumes_on_its_backend_and_restarts_on_another(saved_on, resumed_on, device):
    trials = create_small_trials(epochs=3, warmup=4, averaging=0.5, schedule="cosine")
    resumed = resume_after_three_steps(trials, device, saved_on, resumed_on)
    assert resumed.step == (3 if saved_on == resumed_on else 0)
    for result, uninterrupted in zip(
        finish_training(resumed), finish_training(start_on_backend(trials, device, resumed_on)), strict=True
    ):
        np.testing.assert_equal(result.curves, uninterrupted.curves)
        torch.testing.assert_close(result.model["layers"], uninterrupted.model["layers"], rtol=0, atol=0)


@pytest.mark.parametrize(("saved_on", "resumed_on"), [("update", None), (None, "update")])
def test_the_batched_backend_resumes_with_or_without_the_compiled_update(saved_on, resumed_on, device):
    trials = create_small_trials(epochs=3, schedule="cosine")
    resumed = resume_after_three_steps(trials, device, saved_on, resumed_on)
    assert resumed.step == 3
    for result, uninterrupted in zip(
        finish_training(resumed), finish_training(start_on_backend(trials, device, None)), strict=True
    ):
        torch.testing.assert_close(
            result.model["layers"], uninterrupted.model["layers"], rtol=1e-4, atol=1e-5
        )
