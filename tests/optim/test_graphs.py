"""Compilation, CUDA graphs, and the absence of host synchronisation that they depend on."""

import shutil

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fracbp.kernels import updaters
from tests.optim.factories import FACTORIES
from tests.optim.helpers import assert_matches_oracle, compare_steps, create_params, run_steps, set_grads

TRACEABLE = {name: factory for name, factory in FACTORIES.items() if name != "untraceable"}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("tensor_lr", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adam-previous", "histories", "untraceable"])
def test_compiled_step_matches_the_oracle_and_stops_recompiling(name, device, tensor_lr):
    factory = FACTORIES[name]
    params = create_params(device, shapes=[(2, 3), (3,)])
    optimizer = factory(params, lr=torch.tensor(0.1, device=device) if tensor_lr else 0.1)
    oracle, counter = factory.create_oracle(params), CompileCounterWithBackend("eager")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    compiled = torch.compile(lambda: optimizer.step(), backend=counter)
    for step in range(6):
        set_grads(params, step)
        oracle.options[0]["lr"] = 0.1 * 0.9**step
        oracle.step([param.grad for param in params])
        with torch.compiler.set_stance("fail_on_recompile" if step >= 2 else "default"):
            compiled()
        scheduler.step()
    assert_matches_oracle(params, oracle)
    is_in_the_graph = device.type == "cpu" and factory in TRACEABLE.values()
    assert (counter.op_count > 10) == is_in_the_graph  # a few only switch autograd off and on


@pytest.mark.parametrize(
    ("name", "scheduled"),
    [("sgd", "alpha"), ("sgd-previous", "momentum"), ("adam", "betas"), ("histories", "order")],
)
def test_other_scheduled_options_stop_recompiling(scheduled, name):
    params = create_params(shapes=[(2, 3)])
    optimizer, oracle = FACTORIES[name](params), FACTORIES[name].create_oracle(params)
    compiled, (group,) = torch.compile(lambda: optimizer.step(), backend="aot_eager"), optimizer.param_groups
    compare_steps(optimizer, oracle, range(1))
    for step in range(7):
        value = 0.5 + step / 20
        group[scheduled] = (value, 0.99) if scheduled == "betas" else value
        oracle.options[0].update(group)
        oracle.step([param.grad for param in params])
        with torch.compiler.set_stance("fail_on_recompile" if step >= 4 else "default"):
            compiled()
    assert_matches_oracle(params, oracle)


def test_compiled_step_detects_every_type_of_option_change():
    params = create_params(shapes=[(2, 3)])
    optimizer, oracle = FACTORIES["sgd"](params), FACTORIES["sgd"].create_oracle(params)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    set_grads(params, 0)
    for change in ({}, {"direction": "causal"}, {"maximize": True}, {"eps": 0.5}, {"direction": "noncausal"}):
        optimizer.param_groups[0].update(change)
        oracle.options[0].update(change)
        oracle.step([param.grad for param in params])
        compiled()
        assert_matches_oracle(params, oracle)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_inductor_compiles_several_optimizers_into_one_graph():
    factories = [FACTORIES[name] for name in ("sgd", "sgd-zero", "adam-previous", "histories")]
    weights = [create_params(shapes=[(2, 3)]) for _ in factories]
    optimizers = [factory(params) for factory, params in zip(factories, weights, strict=True)]
    oracles = [factory.create_oracle(params) for factory, params in zip(factories, weights, strict=True)]
    compiled = torch.compile(lambda: [optimizer.step() for optimizer in optimizers], fullgraph=True)
    for optimizer, oracle in zip(optimizers, oracles, strict=True):
        compare_steps(optimizer, oracle, range(1))
    for _ in range(3):
        compiled()
        for params, oracle in zip(weights, oracles, strict=True):
            oracle.step([param.grad for param in params])
            assert_matches_oracle(params, oracle)


@pytest.mark.parametrize("name", TRACEABLE)
def test_step_reads_no_value(name):
    """Tensors on the meta device have no values, so any read raises."""
    params = create_params("meta", shapes=[(3,), (5000, 5000), ()])
    optimizer = FACTORIES[name](params)
    optimizer.param_groups[0]["lr"] = torch.tensor(0.1, device="meta")
    for _ in range(2):
        for param in params:
            param.grad = torch.empty_like(param)
        optimizer.step()
    assert all(param._version for param in params)


@pytest.fixture(params=["kernels", "tensor operations"])
def cuda(request, monkeypatch):
    if request.param != "kernels":
        monkeypatch.setattr(updaters, "supports_triton", lambda device: False)
    return torch.device("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRACEABLE)
def test_step_never_synchronizes_with_the_gpu(name, cuda):
    factory = FACTORIES[name]
    params = create_params(cuda)
    optimizer, oracle = factory(params, lr=torch.tensor(0.05, device=cuda)), factory.create_oracle(params)
    compare_steps(optimizer, oracle, range(1))  # the kernels' first use synchronises, to verify them
    for step in range(3):
        set_grads(params, step)
        oracle.step([param.grad for param in params])
        torch.cuda.set_sync_debug_mode("error")
        try:
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_matches_oracle(params, oracle)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TRACEABLE)
def test_a_captured_training_step_replays(name, cuda):
    factory = FACTORIES[name]
    params, lr = create_params(cuda), torch.tensor(0.05, device=cuda)
    optimizer, oracle = factory(params, lr=lr), factory.create_oracle(params)
    compare_steps(optimizer, oracle, range(2))
    optimizer.zero_grad()
    sum(param.sin().sum() for param in create_params(cuda)).backward()  # autograd's own warm-up
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        sum(param.sin().sum() for param in params).backward()
        optimizer.step()
    for lr_value in (0.05, 0.02, 0.01):
        run_steps(
            factory(create_params(cuda, shapes=[(7,), (9,), (2,)]))
        )  # would reuse any memory that the graph released
        oracle.options[0]["lr"] = lr_value
        oracle.step([param.detach().cos() for param in params])
        lr.fill_(lr_value)
        graph.replay()
        assert_matches_oracle(params, oracle)
