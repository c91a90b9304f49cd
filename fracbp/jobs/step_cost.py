"""Measures the time of a training step and the size of the optimizer's state, for a comparison's report.

The time that a trial group takes cannot compare methods: a group may hold several methods, and its time
includes compilation and evaluation. So each method's final trial takes its first steps once more, alone.

A machine's speed varies between jobs by more than optimizers' costs differ. The steps therefore alternate
with those of plain SGD on the same network, and the report compares methods by their ratio to it.
"""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from fracbp.config.optimizer import BuiltInOptimizerSpec, GradientOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.engine.backends.modules import PlainBackend
from fracbp.engine.plain_loop import PlainLoop
from fracbp.engine.trainer import get_max_threads
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import summarize_error, warn_once
from fracbp.jobs.model_selection import Replicate
from fracbp.object_graph import traverse
from fracbp.storage.tables import Arrays
from fracbp.torch_runtime import configure_training_thread, use_float32_precision

MAX_STEPS = 20
MIN_STEPS = 3
MAX_SECONDS = 0.5  # ends the measurement after `MIN_STEPS`
_REFERENCE_OPTIMIZER = BuiltInOptimizerSpec(name="sgd", alpha=1, lr=1e-12)  # too low to diverge


def measure_step_cost(replicates: Sequence[Replicate], device: torch.device) -> Arrays:
    """Return arrays for `details.npz`, from the first of `replicates` that did not fail, or else {}."""
    trial = next((each.trial for each in replicates if each.outcome.status == "ok"), None)
    if trial is None or not isinstance(trial.optimizer, GradientOptimizerSpec):
        return {}
    thread_count = torch.get_num_threads()
    try:
        with use_float32_precision(trial.train.precision, device), ThreadPoolExecutor(1) as pool:
            return pool.submit(
                _time_steps, trial, device, min(thread_count, get_max_threads([trial]))
            ).result()
    except Exception as error:  # the device may be full, or the loss undefined after a step of SGD
        warn_once(f"The report omits the cost of a step, since timing it raised {summarize_error(error)}.")
        return {}
    finally:
        torch.set_num_threads(thread_count)


def _time_steps(trial: Trial, device: torch.device, thread_count: int) -> Arrays:
    configure_training_thread(thread_count)
    reference = replace(trial, optimizer=_REFERENCE_OPTIMIZER, train=replace(trial.train, param_groups=None))
    trial_groups = [TrialGroup([each], device) for each in (trial, reference)]
    backends = [PlainBackend(each, each.create_modules()) for each in trial_groups]
    # Other processes inflate the wall-clock time, but not the CPU time of a thread that does all the work.
    uses_cpu_time = device.type == "cpu" and thread_count == 1
    clock = time.thread_time if uses_cpu_time else time.perf_counter
    resolution = time.get_clock_info("thread_time" if uses_cpu_time else "perf_counter").resolution

    def time_step(backend: PlainBackend, step: int) -> float:
        start = clock()
        backend.run(step, step + 1)
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return max(clock() - start, resolution)

    durations: list[list[float]] = []
    for step in range(min(1 + MAX_STEPS, trial_groups[0].total_steps)):
        durations.append([time_step(backend, step) for backend in backends])
        if step >= MIN_STEPS and np.sum(durations[1:]) > MAX_SECONDS:
            break
    seconds, reference_seconds = np.array(durations[1:] or durations).T  # the first step allocates the state
    return {
        "step_ratio_and_sgd_seconds": np.median([seconds / reference_seconds, reference_seconds], axis=1),
        "state_and_parameter_bytes": np.array(_count_bytes(backends[0].loops[0])),
    }


def _count_bytes(loop: PlainLoop) -> tuple[int, int]:
    """Return the sizes of the optimizer's state and of the trainable parameters."""
    module = loop.isolated.module
    model_tensors = [*module.parameters(), *module.buffers(), *(each.grad for each in module.parameters())]
    owner = loop.optimizer if loop.rule is None else loop.optimizer.state  # a class may wrap other optimizers
    reachable = traverse(owner, {id(each) for each in (module, *model_tensors)})
    state_bytes = sum(value.nbytes for _, value, _ in reachable if _is_state_tensor(value))
    return state_bytes, sum(parameter.nbytes for parameter in loop.isolated.trainable)


def _is_state_tensor(value: object) -> bool:
    """Return whether `value` counts as optimizer state. A scalar, such as a step counter, does not."""
    return isinstance(value, torch.Tensor) and value.ndim > 0 and not value.is_sparse
