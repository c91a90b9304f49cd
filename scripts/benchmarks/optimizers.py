"""Times one optimizer step on the parameter shapes of real models.

    python -m scripts.benchmarks.optimizers [--device cuda] [--models resnet18 gpt2 13-10-1] [--all]

The contenders are interleaved, and each time is the median over rounds. `adancfgd` is included if it is
installed: it has a different rule (a previous-weight terminal with Adam-like scaling), for the same purpose.
"""

__lazy_modules__ = ["torchvision"]

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
import torchvision
from torch import Tensor

from fracbp.optim import CaputoAdam, CaputoSGD, RuleOptimizer
from fracbp.rules import RMSprop
from scripts.benchmarks.markdown import print_header, print_machine, print_row

LR, ALPHA = 1e-6, 2 / 9
ROUND_SECONDS = 0.05

Shapes = list[tuple[int, ...]]
Step = Callable[[], object]
Builder = Callable[[list[Tensor]], Step]


def get_resnet18_shapes() -> Shapes:
    with torch.device("meta"):
        return [tuple(param.shape) for param in torchvision.models.resnet18().parameters()]


def get_gpt2_shapes(width: int = 768) -> Shapes:
    norm: Shapes = [(width,), (width,)]
    linears = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = 2 * norm + [shape for linear in linears for shape in (linear, linear[1:])]
    return [(50257, width), (1024, width), *(12 * block), *norm]


MODELS: dict[str, Callable[[], Shapes]] = {
    "resnet18": get_resnet18_shapes,
    "gpt2": get_gpt2_shapes,
    "13-10-1": lambda: [(10, 13), (10,), (1, 10), (1,)],
}


def create_literal_step(params: list[Tensor]) -> Step:
    """Create the non-causal rule's step as a naive loop: a peer that does not use fracbp."""
    gain = 1 / (2 * math.sin(ALPHA * math.pi / 2)) / math.gamma(2 - ALPHA)

    @torch.no_grad()
    def step() -> None:
        lower = torch.stack([param.min() for param in params]).min()
        upper = torch.stack([param.max() for param in params]).max()
        for param in params:
            s = gain * ((param - lower) ** (1 - ALPHA) + (upper - param) ** (1 - ALPHA))
            param -= LR * param.grad * s  # type: ignore[operator]

    return step


def create_graphed_step(build: Builder, params: list[Tensor]) -> Step:
    """Capture a step in a CUDA graph. Only for stateless optimizers: the graph would outlive their state."""
    step = build(params)
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def create_builders(device: torch.device, include_all: bool) -> dict[str, Builder]:
    builders: dict[str, Builder] = {
        "CaputoSGD": lambda params: CaputoSGD(params, LR, ALPHA).step,
        "literal loop": create_literal_step,
        "SGD(fused=True)": lambda params: torch.optim.SGD(params, LR, fused=True).step,
    }
    if find_spec("adancfgd"):
        from adancfgd import AdaFGD, AdaNCFGD

        builders["adancfgd.AdaFGD"] = lambda params: AdaFGD(params, LR, ALPHA).step
        builders["adancfgd.AdaNCFGD"] = lambda params: AdaNCFGD(params, LR, ALPHA).step
    if include_all:
        builders |= {
            "CaputoSGD, momentum": lambda params: CaputoSGD(params, LR, ALPHA, momentum=0.9).step,
            "SGD(fused=True), momentum": lambda params: torch.optim.SGD(params, LR, 0.9, fused=True).step,
            "CaputoAdam": lambda params: CaputoAdam(params, LR, ALPHA).step,
            "CaputoAdam, previous": lambda params: CaputoAdam(params, LR, ALPHA, terminal="previous").step,
            "Adam(fused=True)": lambda params: torch.optim.Adam(params, LR, fused=True).step,
            "RuleOptimizer(RMSprop())": lambda params: RuleOptimizer(params, RMSprop(), LR).step,
            "RMSprop(foreach=True)": lambda params: torch.optim.RMSprop(params, LR, foreach=True).step,
        }
    if include_all and device.type == "cuda":
        for name in ("CaputoSGD", "SGD(fused=True)"):
            builders[f"{name}, CUDA graph"] = partial(create_graphed_step, builders[name])
    return builders


def time_step(step: Step, count: int, device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(count):
        step()
    synchronize()
    return (time.perf_counter() - start) / count


def create_parameters(shapes: Shapes, device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    params = [torch.empty(shape, device=device, dtype=dtype).uniform_(-0.1, 0.1) for shape in shapes]
    for param in params:
        param.requires_grad_().grad = param.detach().flip(0)
    return params


def time_optimizers(builders: dict[str, Builder], params: list[Tensor], rounds: int) -> dict[str, float]:
    device = params[0].device
    steps = {}
    for name, build in builders.items():
        inputs = params
        if name.startswith("adancfgd"):  # it overwrites the gradients
            inputs = create_parameters([tuple(param.shape) for param in params], device, params[0].dtype)
        steps[name] = build(inputs)
        steps[name]()
    counts = {name: math.ceil(ROUND_SECONDS / time_step(steps[name], 1, device)) for name in steps}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(time_step(step, counts[name], device))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float64"], default="float32")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--all", action="store_true", help="add momentum, Adam, RMSprop and CUDA graphs")
    args = parser.parse_args()
    print_machine(args.device.type)
    builders, times = create_builders(args.device, args.all), []
    for model in args.models:
        params = create_parameters(MODELS[model](), args.device, getattr(torch, args.dtype))
        times.append(time_optimizers(builders, params, args.rounds))
    print_header(f"ms per step in {args.dtype} (relative to `CaputoSGD`'s)", *args.models)
    for name in builders:
        print_row(name, *(f"{row[name] * 1e3:.3g} ({row[name] / row['CaputoSGD']:.2f})" for row in times))


if __name__ == "__main__":
    main()
