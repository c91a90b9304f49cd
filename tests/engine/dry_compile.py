"""Compiles the engine's kernels for an H100 without one, and without launching them."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine.backends.batched import BatchedBackend
from fracbp.engine.backends.cuda_kernels import CudaUpdate, FusedBackend, OnChipBackend
from fracbp.engine.trial_group import TrialGroup

SHARED_BYTES = 227 * 1024  # the limit per program


def create_trial_group(depth, batch):
    """Return a trial group with two programs that have state."""
    train = TrainSpec(1, batch, precision="high")
    optimizers = [
        BuiltInOptimizerSpec(lr=0.1, rule="adam", name=side, direction=side)
        for side in ("causal", "noncausal")
    ]
    trials = [Trial(DataSpec("boston"), Split(), ModelSpec(5, depth), each, train) for each in optimizers]
    return TrialGroup(trials, torch.device("cpu"))


if __name__ == "__main__":
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, launch = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **kwargs: compiled.append(
        launch(*args, **kwargs | {"warmup": True})
    )

    FusedBackend(create_trial_group(3, 10)).run(0, 1)
    # A loop over the layers is miscompiled. Unrolled, each later layer has three products of its own.
    assert compiled[-1].asm["ttir"].count("tt.dot") == 3 + 3 * 3, "the layers are not unrolled"
    trial_group = create_trial_group(1, "full")
    OnChipBackend(trial_group).run(0, 1)
    BatchedBackend(trial_group, trial_group.create_dense_networks(None), CudaUpdate).run(0, 1)
    assert [kernel.name for kernel in compiled] == [
        "compute_ranges",
        "train",
        "train",
        "find_weight_range",
        "step",
    ]
    for kernel in compiled:
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES
