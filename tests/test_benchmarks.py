"""The benchmarks run, at tiny sizes, and their peers reach fracbp's weights. Nothing is timed."""

import pkgutil
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from scripts import benchmarks
from scripts.benchmarks import gpu_modules, sweep, training
from scripts.benchmarks.contenders import engine
from scripts.benchmarks.contenders.harness import Timing
from scripts.benchmarks.works import WORKLOADS, create_problem

needs_jax = pytest.mark.skipif(not find_spec("jax"), reason="JAX comes with the benchmark extra")


def create_tiny_workload(name):
    workload = replace(WORKLOADS[name], widths=(2,), seeds=2, timing=Timing(2))
    workload = replace(workload, orders=workload.orders[:1], lrs=workload.lrs[:2])
    if workload.dataset == "boston":
        return replace(workload, epochs=4)
    return replace(workload, dataset="dots", rows=50, batch_size=10, epochs=1)


def test_every_benchmark_imports():
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name != "__main__":
            import_module(f"{benchmarks.__name__}.{module.name}")


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("mnist", "vmap"),
        ("lenets", "loop"),
        pytest.param("lenets", "jax", marks=needs_jax),
        pytest.param("mnist-adam", "jax", marks=needs_jax),
        pytest.param("boston-momentum", "jax", marks=needs_jax),
        pytest.param("boston-own", "jax", marks=needs_jax),
    ],
)
def test_a_peer_reaches_the_same_weights(name, peer):
    workload = create_tiny_workload(name)
    problem = create_problem(workload)
    peer_module = import_module(f"scripts.benchmarks.contenders.{training.PEERS[peer]}")
    peer_result = peer_module.measure(problem, "cpu")
    difference = training.compute_weight_difference(problem, engine.measure(workload, "cpu"), peer_result)
    assert difference < training.TOLERANCE["highest"]


def test_a_peer_with_a_different_lr_fails_the_comparison(monkeypatch, capsys):
    def create_high_lr_problem(workload):
        return create_problem(replace(workload, lrs=tuple(1.5 * lr for lr in workload.lrs)))

    monkeypatch.setitem(WORKLOADS, "tiny", create_tiny_workload("boston"))
    monkeypatch.setattr(training, "create_problem", create_high_lr_problem)
    assert not training.print_table(["tiny"], "cpu", ["loop"])
    assert "| tiny | 6 | loop |" in capsys.readouterr().out


def test_stock_hydra_command_composes_a_sweep(tmp_path):
    sweep.measure_command(tmp_path / "stock", *sweep.STOCK, "seed=0,1")
    assert len(list(tmp_path.glob("stock/*/.hydra/config.yaml"))) == 2


@pytest.mark.parametrize("row", gpu_modules.WORKLOADS)
def test_every_contender_of_a_gpu_module_row_runs(row, monkeypatch, capsys):
    """The next test covers JAX, which takes seconds to compile."""
    monkeypatch.setattr(gpu_modules, "find_spec", lambda name: None)
    assert gpu_modules.main([row, "--device", "cpu", "--tiny"]) == 0
    lines = [
        line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith(f"| {row} ")
    ]
    peer, *engines = lines
    assert [cells[1] for cells in lines] == [
        gpu_modules.WORKLOADS[row].peers[-1],
        *gpu_modules.ENGINE_CONTENDERS,
    ]
    for cells in engines:
        assert float(cells[3]) == pytest.approx(float(peer[2]) / float(cells[2]), rel=0.05, abs=0.01)


@needs_jax
@pytest.mark.parametrize("row", ["resnets", "dropout-cnns"])
def test_the_jax_population_takes_the_steps_of_torch(row):
    from scripts.benchmarks.contenders.jax_modules import Population, stack_tensors

    workload = replace(gpu_modules.WORKLOADS[row].shrink(), interval=2)
    modules, (images, labels) = workload.create_modules(), workload.create_data()
    for layer in (layer for module in modules for layer in module if isinstance(layer, torch.nn.Dropout)):
        layer.p = 0.0
    population = Population(modules, images, labels, 0.1, 0.9, "float32", "cpu")
    population.train(indices := workload.create_batch_indices())
    for module, batches in zip(modules, indices.swapaxes(0, 1), strict=True):
        optimizer = torch.optim.SGD(module.parameters(), 0.1, 0.9)
        for rows in batches:
            optimizer.zero_grad()
            logits = module(torch.from_numpy(images[rows]))
            torch.nn.functional.cross_entropy(logits, torch.from_numpy(labels[rows])).backward()
            optimizer.step()
    actual = population.state[0] | population.state[1]
    for name, expected in stack_tensors([module.state_dict() for module in modules]).items():
        assert abs(actual[name] - expected).max() < 1e-3, name
