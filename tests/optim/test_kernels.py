"""The Triton kernels against the eager backend. Without a GPU, Triton's interpreter runs them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import Parameter

from fracbp.kernels import updaters
from fracbp.kernels.coefficients import CoefficientTable
from fracbp.kernels.tracing import trace_rule
from fracbp.kernels.updaters.eager import EagerUpdater
from fracbp.kernels.updaters.tensor_groups import group_tensors
from fracbp.kernels.verification import KernelVerifier
from fracbp.optim import CaputoSGD
from fracbp.rules import chain
from fracbp.rules.analysis import analyze_rule
from tests.optim.factories import FACTORIES
from tests.optim.helpers import clone_params, compare_steps, create_params, run_steps, set_grads
from tests.optim.oracles import PresetOracle
from tests.optim.test_rules import UPDATES

RULES = [
    {"alpha": 2 / 9},
    {"alpha": 8 / 9, "direction": "causal"},
    {"alpha": 0.5, "direction": "anticausal", "eps": 0.1},
    {"alpha": 1, "terminal": "previous"},
    {"alpha": 1.6, "terminal": "zero"},
    {"alpha": 0.6, "terminal": "previous"},
]


@pytest.mark.parametrize(("rule", "update"), list(zip(RULES, UPDATES, strict=True)))
def test_kernels_match_the_eager_backend(rule, update, kernel_device, monkeypatch):
    cls, options = update[0], {"lr": 0.03} | rule | update[1]
    params = create_params(kernel_device, shapes=[(3,), (2, 1024), (1025,), ()])
    reference_params = clone_params(params)
    with monkeypatch.context() as patch:
        patch.delattr(EagerUpdater, "step")
        run_steps(cls(params, **options))
    monkeypatch.setattr(updaters, "supports_triton", lambda device: False)
    torch.testing.assert_close(params, run_steps(cls(reference_params, **options)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_compute_range_covers_every_kind_of_block(kernel_device, dtype):
    from fracbp.kernels.updaters.cuda import RANGE_BLOCK, CudaUpdater

    memory = torch.ones(3 * RANGE_BLOCK + 16, device=kernel_device, dtype=dtype)
    aligned, unaligned = memory[: RANGE_BLOCK + 5], memory[RANGE_BLOCK + 7 : -3]
    memory[RANGE_BLOCK + 5 : RANGE_BLOCK + 7] = memory[-3:] = 99  # outside both
    (group,) = group_tensors([[aligned, unaligned]] * 2, [])
    table = CoefficientTable([trace_rule(chain(), count_in_kernel=True)], None)
    updater = CudaUpdater(group, analyze_rule(chain()), table)
    assert [bound.item() for bound in updater.compute_range()] == [1, 1]
    for size, (tensor, index) in enumerate([(aligned, 0), (aligned, -1), (unaligned, 0), (unaligned, -1)], 2):
        tensor[index], tensor[index + (1 if index == 0 else -1)] = size, -size
        assert [bound.item() for bound in updater.compute_range()] == [-size, size]


def test_views_of_one_buffer_are_stepped_and_their_neighbours_are_not(factory, backend):
    (memory,) = (param.detach() for param in create_params(backend, shapes=[(2200,)]))
    before = memory.clone()
    params = [Parameter(memory[1:1100]), Parameter(memory[1101:-1])]
    compare_steps(factory(params), factory.create_oracle(params), range(2), 1e-4)
    assert memory[[0, 1100, -1]].tolist() == before[[0, 1100, -1]].tolist()


def test_state_of_another_size_never_reaches_the_kernels(backend):
    (param,) = create_params(backend, shapes=[(4,)])
    optimizer = CaputoSGD([param], 0.1, 0.5, momentum=0.9)
    run_steps(optimizer)
    param.data = torch.randn(4000, device=backend)
    set_grads([param], 0)
    with pytest.raises(RuntimeError, match="size"):
        optimizer.step()


@pytest.mark.parametrize("fault", ["wrong step", "wrong range", "no compiler"])
def test_faulty_kernel_is_detected_at_first_use(checked_kernel_device, monkeypatch, caplog, fault):
    from fracbp.kernels.updaters.cuda import CudaUpdater

    def raise_compiler_error(*_):
        raise RuntimeError("ptxas failed")

    faults = {
        "wrong step": ("step", lambda *_: None),
        "wrong range": (
            "compute_range",
            lambda _: torch.tensor([-2.0, 2.0], device=checked_kernel_device).unbind(),
        ),
        "no compiler": ("step", raise_compiler_error),
    }
    monkeypatch.setattr("fracbp.kernels.updaters.cuda.VERIFIER", KernelVerifier("The kernel"))
    monkeypatch.setattr(CudaUpdater, *faults[fault])
    params, options = create_params(checked_kernel_device), {"lr": 0.001, "alpha": 0.5}
    compare_steps(CaputoSGD(params, **options), PresetOracle("CaputoSGD", params, options))
    (line,) = caplog.messages
    assert "PyTorch backend is used" in line


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("sgd", torch.float32), ("adam-previous", torch.bfloat16), ("histories", torch.float16)],
)
def test_correct_kernel_is_verified_once(checked_kernel_device, monkeypatch, caplog, name, dtype):
    monkeypatch.setattr("fracbp.kernels.updaters.cuda.VERIFIER", KernelVerifier("The kernel"))
    run_steps(FACTORIES[name](create_params(checked_kernel_device, dtype)), range(1))
    monkeypatch.delattr(EagerUpdater, "step")
    run_steps(FACTORIES[name](create_params(checked_kernel_device, dtype, [(7,)])), range(1))
    assert not caplog.messages


def test_kernels_compile_for_a_gpu():
    """The interpreter accepts much that the compiler refuses."""
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, "-m", "tests.optim.dry_compile"], env=env, cwd=Path(__file__).parents[2], check=True
    )


@pytest.mark.gpu
def test_a_tensor_past_32_bit_indices():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    weight = Parameter(torch.zeros(2**31 + 5, device="cuda", dtype=torch.bfloat16))
    weight.grad = torch.ones_like(weight)
    weight.data[-1] = -4
    CaputoSGD([weight], 1.0, 0.5, "causal").step()
    expected = [-2 / 0.886227] * 2 + [-4]  # 4^½ / Γ(1½)
    assert weight[[0, -2, -1]].tolist() == pytest.approx(expected, abs=0.01)
