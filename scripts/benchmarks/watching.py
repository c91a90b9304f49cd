"""Measures the CPU time of TensorBoard logging, relative to that of whole jobs."""

import threading
import time
from collections.abc import Callable
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch

import fracbp
from fracbp.engine import training
from fracbp.engine.backends.cpu_kernels import CpuKernelEvaluation
from fracbp.engine.evaluation import TorchEvaluation
from fracbp.jobs import recording
from fracbp.monitoring.tensorboard import TensorBoardMonitor

Function = Callable[..., Any]
# Each function, with the class or module in which its callers look it up.
TIMED_FUNCTIONS: list[tuple[object, Function]] = [
    (TensorBoardMonitor, TensorBoardMonitor.observe_task),
    (TensorBoardMonitor, TensorBoardMonitor.begin_round),
    (TensorBoardMonitor, TensorBoardMonitor._flush_jobs),
    (TensorBoardMonitor, TensorBoardMonitor.end_job),
    (recording, recording.write_tensorboard),
    (training, training.compute_schedule_curves),
    (TorchEvaluation, TorchEvaluation.compute_gradient_norm),
    (CpuKernelEvaluation, CpuKernelEvaluation.compute_gradient_norm),
]
COMMON = {"device": "cpu", "report": False}
SMALL = COMMON | {"model.hidden": 8}
CASES: dict[str, Callable[..., object]] = {
    "first use": partial(fracbp.run, SMALL | {"optimizer.lr": 0.01}),
    "default job": partial(fracbp.run, COMMON),
    "MNIST": partial(fracbp.run, COMMON | {"dataset": "mnist", "model.hidden": 64, "optimizer.lr": 0.05}),
    "torch.optim.Adam": partial(fracbp.run, SMALL | {"optimizer": torch.optim.Adam, "optimizer.lr": 0.01}),
    "evidence": partial(fracbp.run, COMMON | {"optimizer": "evidence", "model.hidden": 4}),
    "4 tuned jobs": partial(fracbp.sweep, {"optimizer.alpha": [0.3, 0.5, 0.7, 0.9]}, SMALL | {"repeats": 2}),
    "40 given rates": partial(fracbp.sweep, {"optimizer.lr": [n / 1000 for n in range(1, 41)]}, SMALL),
}


def wrap_with_timer(function: Function, durations: list[float], state: threading.local) -> Function:
    def call_with_timer(*arguments: Any) -> Any:
        if getattr(state, "is_timing", False):  # a nested call is already being timed
            return function(*arguments)
        state.is_timing, start_time = True, time.thread_time()
        try:
            return function(*arguments)
        finally:
            durations.append(time.thread_time() - start_time)
            state.is_timing = False

    return call_with_timer


def main() -> None:
    torch.set_num_threads(1)
    durations: list[float] = []
    state = threading.local()
    for owner, function in TIMED_FUNCTIONS:
        setattr(owner, function.__name__, wrap_with_timer(function, durations, state))
    for title, case in CASES.items():
        durations.clear()
        with TemporaryDirectory() as root:
            start_time = time.process_time()
            case(folder=root)
            total = time.process_time() - start_time
        overhead = sum(durations)
        print(f"{title}: {1000 * overhead:.0f} ms of {total:.2f} s, {overhead / total:.1%}", flush=True)


if __name__ == "__main__":
    main()
