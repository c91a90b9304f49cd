"""Times fracbp on modules against a plain AdamW loop in one process for each core.

    python -m scripts.benchmarks.modules [suite] [classes] [whole] [--networks N]

`suite` and `classes` time the tasks of `suite=small`, once both sides' processes have started. `whole` times
whole processes on four other modules. Both sides build each network, train it and score it.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from fracbp.caching import clear_call_caches
from fracbp.config.builder import build_job_spec, read_experiment_grid
from fracbp.engine.scheduler import TrialScheduler, create_training_tasks
from fracbp.engine.workers import MIN_SECONDS, WorkerPool
from fracbp.jobs.model_selection import create_final_trial
from scripts.benchmarks import module_loop
from scripts.benchmarks.markdown import print_header, print_machine, print_row

CPU = torch.device("cpu")
CLASS_ROWS = [("friedman_mlp", "NAdam"), ("signal_cnn", "RMSprop"), ("mackey_glass_lstm", "Adagrad")]


def measure_seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def train_with_fracbp(pool: WorkerPool, task: str, optimizer: Any, network_count: int) -> float:
    """Return the mean validation error."""
    clear_call_caches()
    spec = build_job_spec(
        {"task": task, "optimizer": optimizer, "optimizer.lr": module_loop.LR} | module_loop.SETTINGS
    )
    trials = [create_final_trial(spec, seed, spec.width, spec.optimizer) for seed in range(network_count)]
    with TrialScheduler(create_training_tasks(trials, [CPU]), [CPU], lambda _: None, pool=pool) as scheduler:
        scheduler.advance()
    return statistics.fmean(abs(each.metrics["validation_error"]) for each in scheduler.outcomes.values())


def compare_tasks(rows: Sequence[tuple[str, str]], network_count: int) -> None:
    cores, ratios = torch.get_num_threads(), []
    print_header("task", "optimizer", "loop, s", "fracbp, s", "ratio", "loop's score", "fracbp's score")
    with multiprocessing.get_context("spawn").Pool(cores) as peers, WorkerPool() as pool:
        pool.work_seconds = MIN_SECONDS
        for index in range(1, cores):
            pool.wait_for_process(index, lambda: False)
        train_with_fracbp(pool, "noisy_quadratic", torch.optim.SGD, 8 * cores)  # imports on both sides
        peers.map(partial(module_loop.train_network, "noisy_quadratic", "AdamW"), range(cores), 1)
        for task, name in rows:
            start = time.perf_counter()
            scores = peers.map(partial(module_loop.train_network, task, name), range(network_count), 1)
            loop_seconds, start = time.perf_counter() - start, time.perf_counter()
            score = train_with_fracbp(
                pool, task, "adamw" if name == "AdamW" else getattr(torch.optim, name), network_count
            )
            seconds = time.perf_counter() - start
            ratios.append(loop_seconds / seconds)
            values = f"{loop_seconds:.1f}", f"{seconds:.1f}", f"{ratios[-1]:.2f}"
            print_row(task, name, *values, f"{statistics.fmean(scores):.4g}", f"{score:.4g}")
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}\n")


def compare_processes(network_count: int) -> None:
    print_header("module", "loop, s", "fracbp, s", "ratio")
    for name in module_loop.OTHER_TASKS:
        command = [sys.executable, "-m", module_loop.__name__, name, str(network_count)]
        loop_seconds, seconds = (
            measure_seconds(partial(subprocess.run, [*command, side], check=True, capture_output=True))
            for side in ("loop", "fracbp")
        )
        print_row(name, f"{loop_seconds:.1f}", f"{seconds:.1f}", f"{loop_seconds / seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", choices=["suite", "classes", "whole"])
    parser.add_argument("--networks", type=int, default=24)
    arguments = parser.parse_args()
    parts = arguments.parts or ["suite", "classes", "whole"]
    print_machine("cpu")
    if "suite" in parts:
        compare_tasks(
            [(task, "AdamW") for task in read_experiment_grid({"suite": "small"})["task"]], arguments.networks
        )
    if "classes" in parts:
        compare_tasks(CLASS_ROWS, arguments.networks)
    if "whole" in parts:
        compare_processes(arguments.networks)


if __name__ == "__main__":
    main()
