"""fracbp. Its process time covers a real job, with the loading, curves and evaluation that peers skip."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch

from fracbp.config.trial import Trial
from fracbp.engine import scheduler, trainer
from fracbp.engine.cost_model import count_steps
from fracbp.engine.scheduler import Worker
from fracbp.torch_runtime import select_devices, use_float32_precision
from scripts.benchmarks.contenders.harness import Result, read_peak_rss, sample_networks, time_steps
from scripts.benchmarks.works import Workload


def measure(workload: Workload, device: str) -> Result:
    trials, devices = workload.create_trials(), select_devices(device, 0)[:1]
    scheduler.train_trials(trials, devices)
    ended = time.time()
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else read_peak_rss()
    cores = torch.get_num_threads()
    with use_float32_precision(workload.precision, devices[0]):
        result = _time_training_steps(workload, trials, devices[0])
    torch.set_num_threads(cores)
    return result._replace(total_seconds=ended, extrapolated=False, peak_bytes=peak)


def _time_training_steps(workload: Workload, trials: list[Trial], device: torch.device) -> Result:
    """Time only the steps of the engine's trial groups, on the thread count that it would use."""
    tasks = scheduler.create_training_tasks(trials, [device])
    threads = max(task.threads for task in tasks)
    workers = torch.get_num_threads() // threads if device.type == "cpu" else 1
    with ThreadPoolExecutor(
        workers, initializer=Worker(0, device).configure_thread, initargs=(threads,)
    ) as pool:
        backends = list(pool.map(lambda task: trainer.start_training(task.trials, device).backend, tasks))
        locations = {
            trial: (backend, model_index)
            for task, backend in zip(tasks, backends, strict=True)
            for model_index, trial in enumerate(task.trials)
        }

        def run_steps(start: int, stop: int) -> None:
            list(pool.map(lambda backend: backend.run(start, stop), backends))
            if device.type == "cuda":
                torch.cuda.synchronize()

        def get_first_layers() -> list[np.ndarray]:
            sample = [locations[trial] for trial in _select_checked_trials(workload, trials)]
            return [_get_first_layer(backend.networks.export_model(index)) for backend, index in sample]

        return time_steps(run_steps, count_steps(trials[0]), workload.timing, get_first_layers)


def _select_checked_trials(workload: Workload, trials: list[Trial]) -> list[Trial]:
    optimizer_count = len(workload.create_optimizers())
    return [
        trials[(width * workload.seeds + seed) * optimizer_count + optimizer]
        for width in range(len(workload.widths))
        for seed, optimizer in sample_networks(workload.seeds, optimizer_count)
    ]


def _get_first_layer(saved: dict[str, Any]) -> np.ndarray:
    weight = saved["layers"][0]["weight"] if "layers" in saved else saved["state_dict"]["0.weight"]
    return weight.numpy()
