"""Times fracbp on populations of modules on one GPU, against JAX and PyTorch loops.

    python -m scripts.benchmarks.gpu_modules [ROW ...] [--device cpu --tiny]

Times are milliseconds per network and step, after warm-up. Each network has its own seed and batches. Each
contender runs in its own process. A ratio is fracbp's speed over that of the row's fastest peer. `--tiny`
only checks that the contenders run: it uses one process, and generates no code with `torch.compile`.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fracbp.config.data import Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec, OptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.config.user_code import UserCode
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec
from fracbp.engine import scheduler, trainer
from fracbp.engine.backends import Backend
from fracbp.models.building import Signature, build_module
from fracbp.rules.factory import create_optimizer_spec
from fracbp.torch_runtime import configure_training_thread, select_devices, use_float32_precision
from scripts.benchmarks.markdown import print_header, print_machine, print_row

CLASS_COUNT, VOCABULARY_SIZE, HEAD_COUNT = 10, 65, 4
SGD_LR, MOMENTUM, NADAM_LR = 0.01, 0.9, 1e-3
BATCH_COUNT = 20  # in the data set, of which fracbp holds out a fifth
EPOCHS = 100  # only a prefix of the training is run


def create_dropout_cnn(input_shape: tuple[int, ...], outputs: int, hidden: int) -> nn.Module:
    channels, side, _ = input_shape
    pooled_side = ((side - 2) // 2 - 2) // 2
    return nn.Sequential(
        *(nn.Conv2d(channels, hidden, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(hidden, 2 * hidden, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Dropout(0.25)),
        *(nn.Linear(2 * hidden * pooled_side**2, 4 * hidden), nn.ReLU(), nn.Dropout(0.5)),
        nn.Linear(4 * hidden, outputs),
    )


class Transformer(nn.Module):
    """Classifies token sequences. It has a layer for each 32 of `hidden`."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, hidden: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY_SIZE, hidden)
        self.positions = nn.Parameter(torch.zeros(*input_shape, hidden))
        layers = [
            nn.TransformerEncoderLayer(hidden, HEAD_COUNT, 4 * hidden, batch_first=True, norm_first=True)
            for _ in range(max(1, hidden // 32))
        ]
        self.encoder, self.head = nn.Sequential(*layers), nn.Linear(hidden, outputs)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.head(self.encoder(self.tokens(token_ids) + self.positions).mean(1))


@dataclass(frozen=True)
class Workload:
    model: ModelSpec
    signature: Signature
    network_count: int
    precision: str
    peers: tuple[str, ...]
    uses_optimizer_class: bool = False  # `torch.optim.NAdam`; otherwise SGD with momentum
    batch_size: int = 128
    interval: int = 16  # steps of the warm-up, and of each timed interval
    is_tiny: bool = False

    def shrink(self) -> "Workload":
        shape = (4,) if self.signature.integer_inputs else (3, 10, 10)
        model, signature = replace(self.model, hidden=4, depth=1), self.signature._replace(input_shape=shape)
        return replace(
            self, model=model, signature=signature, network_count=2, batch_size=4, interval=1, is_tiny=True
        )

    def create_data(self) -> tuple[np.ndarray, np.ndarray]:
        """Return random inputs and class indices."""
        random = np.random.default_rng(0)
        shape = (BATCH_COUNT * self.batch_size, *self.signature.input_shape)
        labels = np.arange(shape[0]) % CLASS_COUNT
        if self.signature.integer_inputs:
            return random.integers(VOCABULARY_SIZE, size=shape), labels
        return random.standard_normal(shape, np.float32), labels

    def create_batch_indices(self) -> np.ndarray:
        """Return the peers' row indices for one interval, as [steps, networks, rows]."""
        shape = self.interval, self.network_count, self.batch_size
        return np.random.default_rng(1).integers(BATCH_COUNT * self.batch_size, size=shape)

    def create_modules(self) -> list[nn.Module]:
        torch.manual_seed(0)
        return [build_module(self.model, self.signature) for _ in range(self.network_count)]


_IMAGES, _TOKENS = Signature((3, 32, 32), CLASS_COUNT), Signature((64,), CLASS_COUNT, integer_inputs=True)
_RESNET_20 = ModelSpec(16, depth=3, activation="relu", name="resnet")
_DROPOUT_CNN = ModelSpec(32, name="custom", code=UserCode.from_object(create_dropout_cnn))
_TRANSFORMER = ModelSpec(128, name="custom", code=UserCode.from_object(Transformer))

WORKLOADS = {
    "resnets": Workload(_RESNET_20, _IMAGES, 16, "bfloat16", ("JAX", "compiled loop")),
    "dropout-cnns": Workload(_DROPOUT_CNN, _IMAGES, 32, "high", ("JAX", "compiled loop")),
    "transformers": Workload(_TRANSFORMER, _TOKENS, 12, "bfloat16", ("compiled loop",)),
    "resnets-class": Workload(_RESNET_20, _IMAGES, 16, "bfloat16", ("eager loop",), True),
}


class Measurement(NamedTuple):
    milliseconds: float  # per network and step
    are_weights_finite: bool
    description: str = ""


def time_intervals(workload: Workload, run_interval: Callable[[int], object]) -> float:
    """Return the median milliseconds per network and step. `run_interval(first_step)` must block."""
    durations = []
    for index in range(2 if workload.is_tiny else 6):
        start = time.perf_counter()
        run_interval(index * workload.interval)
        durations.append(time.perf_counter() - start)
    return 1e3 * statistics.median(durations[1:]) / workload.interval / workload.network_count


def synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def create_trials(workload: Workload, is_compiled: bool) -> list[Trial]:
    inputs, labels = workload.create_data()
    features = inputs.reshape(len(inputs), -1).astype(np.float32)
    dataset = Dataset(
        features,
        labels,
        input_names=[f"x{index}" for index in range(features.shape[1])],
        target_names=["label"],
        classes=list(range(CLASS_COUNT)),
        standardise=False,
        input_shape=workload.signature.input_shape,
        integer_inputs=workload.signature.integer_inputs,
    )
    data = LoadedDataSpec(name=f"random_{features.shape[0]}x{features.shape[1]}", dataset=dataset)
    optimizer: OptimizerSpec = BuiltInOptimizerSpec(name="sgd", alpha=1, lr=SGD_LR, momentum=MOMENTUM)
    if workload.uses_optimizer_class:
        optimizer = create_optimizer_spec(torch.optim.NAdam, lr=NADAM_LR)
    train = TrainSpec(EPOCHS, workload.batch_size, precision=workload.precision, compile=is_compiled)
    return [
        Trial(data, Split(seed), workload.model, optimizer, train) for seed in range(workload.network_count)
    ]


def describe_backend(backend: Backend) -> str:
    """Name the backend, and count the graphs that compute its gradients, so that a fallback is visible."""
    gradients = getattr(backend, "gradients", None)
    if gradients is None:
        return type(backend).__name__
    runners = getattr(gradients, "graph_runners", None) or [gradients.graph_runner]
    graph_count = sum(len(runner.graphs) for runner in runners if runner.is_enabled)
    return f"{type(backend).__name__}, {type(gradients).__name__}, {graph_count} graphs"


def measure_engine(workload: Workload, device: torch.device, is_compiled: bool) -> Measurement:
    """Time the steps of the groups and backends that the engine selects, in a thread set up as its own."""
    trials = create_trials(workload, is_compiled and not workload.is_tiny)
    tasks = scheduler.create_training_tasks(trials, [device])

    def measure() -> Measurement:
        backends = [trainer.start_training(task.trials, device).backend for task in tasks]

        def run_interval(first_step: int) -> None:
            for backend in backends:
                backend.run(first_step, first_step + workload.interval)
            synchronize_device(device)

        milliseconds = time_intervals(workload, run_interval)
        are_finite = all(backend.networks.get_tensors()[0].isfinite().all() for backend in backends)
        return Measurement(milliseconds, are_finite, "; ".join(map(describe_backend, backends)))

    configure_thread = partial(configure_training_thread, torch.get_num_threads())
    with (
        use_float32_precision(workload.precision, device),
        ThreadPoolExecutor(1, initializer=configure_thread) as pool,
    ):
        return pool.submit(measure).result()


def measure_loop(workload: Workload, device: torch.device, is_compiled: bool) -> Measurement:
    """Time a loop over the networks, with channels-last images, cuDNN's autotuner and a fused SGD."""
    on_gpu, uses_autocast = device.type == "cuda", workload.precision == "bfloat16"
    inputs, labels, indices = (
        torch.from_numpy(array).to(device)
        for array in (*workload.create_data(), workload.create_batch_indices())
    )
    modules = [module.to(device) for module in workload.create_modules()]
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    if on_gpu and inputs.ndim == 4:
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        for module in modules:
            module.to(memory_format=torch.channels_last)
    optimizers = [
        torch.optim.NAdam(module.parameters(), NADAM_LR)
        if workload.uses_optimizer_class
        else torch.optim.SGD(module.parameters(), SGD_LR, MOMENTUM, fused=True)
        for module in modules
    ]

    def compute_loss(module: nn.Module, batch_inputs: Tensor, batch_labels: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=uses_autocast):
            return nn.functional.cross_entropy(module(batch_inputs).float(), batch_labels)

    loss_function: Callable[[nn.Module, Tensor, Tensor], Tensor] = compute_loss
    if is_compiled and workload.is_tiny:
        loss_function = torch.compile(compute_loss, dynamic=False, backend="eager")
    elif is_compiled:
        loss_function = torch.compile(compute_loss, dynamic=False, mode="reduce-overhead")

    def run_interval(_: int) -> None:
        for step_indices in indices:
            for module, optimizer, rows in zip(modules, optimizers, step_indices, strict=True):
                if is_compiled and on_gpu:
                    torch.compiler.cudagraph_mark_step_begin()
                loss_function(module, inputs[rows], labels[rows]).backward()
                optimizer.step()
                optimizer.zero_grad()  # the next replay overwrites the gradients' memory
        synchronize_device(device)

    with use_float32_precision(workload.precision, device):
        milliseconds = time_intervals(workload, run_interval)
    are_finite = all(each.isfinite().all() for module in modules for each in module.parameters())
    return Measurement(milliseconds, are_finite)


def measure_jax(workload: Workload, device: torch.device) -> Measurement:
    from scripts.benchmarks.contenders.jax_modules import Population

    modules, (inputs, labels) = workload.create_modules(), workload.create_data()
    dtype = "bfloat16" if workload.precision == "bfloat16" else "float32"
    population = Population(modules, inputs, labels, SGD_LR, MOMENTUM, dtype, device.type)
    indices = workload.create_batch_indices()
    milliseconds = time_intervals(workload, lambda _: population.train(indices))
    return Measurement(milliseconds, population.are_weights_finite())


ENGINE_CONTENDERS = ("fracbp", "fracbp, train.compile=true")
CONTENDERS: dict[str, Callable[[Workload, torch.device], Measurement]] = {
    ENGINE_CONTENDERS[0]: partial(measure_engine, is_compiled=False),
    ENGINE_CONTENDERS[1]: partial(measure_engine, is_compiled=True),
    "JAX": measure_jax,
    "compiled loop": partial(measure_loop, is_compiled=True),
    "eager loop": partial(measure_loop, is_compiled=False),
}


def measure_contender(row: str, contender: str, device_name: str, is_tiny: bool) -> Measurement:
    workload = WORKLOADS[row].shrink() if is_tiny else WORKLOADS[row]
    measurement = CONTENDERS[contender](workload, select_devices(device_name, 0)[0])
    if not measurement.are_weights_finite:
        raise FloatingPointError(f"{contender} reached non-finite weights on {row}")
    return measurement


def run_contender(row: str, contender: str, device_name: str, is_tiny: bool) -> Measurement | None:
    """Return the measurement, or print the contender's error and return None."""
    measure = partial(measure_contender, row, contender, device_name, is_tiny)
    try:
        if is_tiny:
            return measure()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(measure).result()
    except Exception:
        traceback.print_exc()
        return None


def print_rows(row: str, device_name: str, is_tiny: bool) -> bool:
    """Print a line for each contender, the peers first. Return whether all of them ran."""
    peers = [name for name in WORKLOADS[row].peers if name != "JAX" or not is_tiny or find_spec("jax")]
    times: dict[str, float] = {}
    for contender in (*peers, *ENGINE_CONTENDERS):
        measurement = run_contender(row, contender, device_name, is_tiny)
        if measurement is None:
            print_row(row, contender, "failed", "", "")
            continue
        times[contender], ratio = measurement.milliseconds, ""
        if contender in ENGINE_CONTENDERS and all(peer in times for peer in peers):
            ratio = f"{min(times[peer] for peer in peers) / times[contender]:.2f}"
        print_row(row, contender, f"{times[contender]:.3f}", ratio, measurement.description)
    return len(times) == len(peers) + len(ENGINE_CONTENDERS)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", choices=list(WORKLOADS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args(arguments)
    print_machine(options.device)
    print_header("row", "contender", "ms per network and step", "speed over the fastest peer", "backend")
    outcomes = [print_rows(row, options.device, options.tiny) for row in options.rows or WORKLOADS]
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
