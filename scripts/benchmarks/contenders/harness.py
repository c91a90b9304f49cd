"""The contenders' shared problem and result types, and step timing. It imports only NumPy."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

MEASUREMENT_SECONDS = 1.5  # of warm steps, after which the rest of a job is extrapolated
MOMENTUM = 0.9  # and Adam's β₁
SOFTNESS = 1e-3  # of the rule `own`


class Timing(NamedTuple):
    interval: int  # steps per timed interval. The weights are compared after the first interval
    run_all_steps: bool = False  # never extrapolate


class Problem(NamedTuple):
    """A `Workload` as plain arrays. Each width has a network for every seed and row of `settings`."""

    model: str
    head: str
    rule: str
    allow_tf32: bool
    timing: Timing
    steps: int
    inputs: np.ndarray
    targets: np.ndarray
    batches: np.ndarray  # [steps, 2, seeds, rows]: the rows of `inputs` and of `targets`
    settings: np.ndarray  # [optimizers, 4]: the lr, 1 − α, and the gains of the left and right powers
    initial_weights: list[list[np.ndarray]]  # for each width, each layer's weight and bias as [seeds, ...]

    @property
    def seeds(self) -> int:
        return self.batches.shape[2]

    @property
    def full_batch(self) -> bool:
        return len(self.batches) == 1


class Result(NamedTuple):
    step_seconds: float
    total_seconds: float  # the job's end by `time.time()`, from which the caller subtracts the launch time
    extrapolated: bool
    first_layers: list[np.ndarray]  # of the networks from `sample_networks`, after the first interval
    peak_bytes: int = 0


def sample_networks(seeds: int, optimizers: int) -> list[tuple[int, int]]:
    """Return the (seed, optimizer) indices of the networks whose weights are compared, at each width."""
    return sorted({(index * (seeds - 1) // 5, index * (optimizers - 1) // 5) for index in range(6)})


def time_steps(
    run_steps: Callable[[int, int], None],
    steps: int,
    timing: Timing,
    get_first_layers: Callable[[], list[np.ndarray]],
    fraction: float = 1.0,
) -> Result:
    """Time `run_steps(start, stop)`, which blocks until done and trains `fraction` of the networks."""
    interval = timing.interval
    run_steps(0, interval)
    first_done = time.time()
    layers = [np.array(layer) for layer in get_first_layers()]
    times: list[float] = []
    for start in range(interval, steps - interval + 1, interval):
        start_time = time.perf_counter()
        run_steps(start, start + interval)
        times.append(time.perf_counter() - start_time)
        if sum(times) > MEASUREMENT_SECONDS and len(times) >= 3 and not timing.run_all_steps:
            break
    step = median(times) / interval / fraction
    remaining_steps = steps - interval * (1 + len(times)) * fraction
    return Result(step, first_done + sum(times) + remaining_steps * step, remaining_steps >= interval, layers)


def read_peak_rss() -> int:
    """Read the peak RSS from Linux's /proc: `getrusage` would report the parent's peak if that is higher."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
