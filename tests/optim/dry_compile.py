"""Compiles a step's kernels for an H100 without one, and without launching them."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fracbp.kernels import updaters
from fracbp.kernels.updaters import cuda
from fracbp.optim import RuleOptimizer
from tests.kernels.sample_rules import EachPrimitive
from tests.optim.factories import FACTORIES
from tests.optim.helpers import create_params, run_steps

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
    updaters.supports_triton = lambda device: True
    cuda.verify_updater = lambda *_: True
    for optimizer in [
        FACTORIES["sgd"](create_params()),
        FACTORIES["adam-previous"](create_params(dtype=torch.bfloat16), lr=torch.tensor(0.1)),
        FACTORIES["histories"](create_params()),
        RuleOptimizer(create_params(), EachPrimitive(), 0.1),
    ]:
        run_steps(optimizer, range(1))
    codes = [kernel.asm["ptx"] for kernel in compiled]
    assert [kernel.name for kernel in compiled].count("step") == 4
    assert all("ld.global.v4" in code for code in codes), "loads are not vectorised"
    assert not any("f64" in code for code in codes[:-1]), "something is computed in float64"
