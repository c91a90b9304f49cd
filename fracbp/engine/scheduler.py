"""Trains a list of trials: partitions them into groups, and schedules those on cores or GPUs."""

import gc
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from threading import Event
from traceback import clear_frames
from typing import Any, Protocol, Self

import torch

from fracbp.bayes import evidence, hmc
from fracbp.config.job import EvidenceSpec, HMCSpec
from fracbp.config.optimizer import OptimizerSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine import trainer
from fracbp.engine.cost_model import count_steps, is_launch_bound, supports_dense_backends
from fracbp.engine.evaluation import MonitoredTraining
from fracbp.engine.workers import WorkerCrashError, WorkerPool
from fracbp.errors import UserError, warn_once
from fracbp.torch_runtime import configure_training_thread, count_useful_cores, use_float32_precision

_EAGER_GPU_STEP_SECONDS = 1e-3  # one step of a small module, without a CUDA graph
_BATCHING_SPEEDUP = 3  # of small modules that step together on a CPU


class Training(MonitoredTraining, Protocol):
    """The resumable training loop of one trial group. Only one thread at a time may use it."""

    @property
    def progress(self) -> float:
        """The completed fraction, exactly 1 when finished."""

    def advance(self) -> None:
        """Train for well under a second, and stop at a step boundary."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values from which training resumes bit for bit."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load `state` before the first step. If it is incompatible, ignore it and train from the start."""

    def get_results(self) -> list[TrialResult]:
        """Return a result for each trial, in order."""


class Trainer(Protocol):
    """The interface that the modules `engine.trainer`, `bayes.evidence` and `bayes.hmc` implement.

    In this module a `trial_group` is a list of trials, not yet a `TrialGroup` with data on a device.
    """

    def check_trial(self, trial: Trial) -> None:
        """Raise UserError if the trial cannot be trained."""

    def get_width_limit(self, trial: Trial) -> int:
        """Return the greatest width at which `trial` can be trained, which bounds a width search."""

    def estimate_seconds(self, trial: Trial) -> float:
        """Estimate the time on one CPU core, which weights progress and guides `device=auto`."""

    def group_trials(self, trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
        """Split `trials` into groups that fit `device`, enough to occupy `workers` if that is faster."""

    def get_max_threads(self, trial_group: Sequence[Trial]) -> int:
        """Return how many cores can usefully share each operation of `trial_group`."""

    def start_training(self, trial_group: Sequence[Trial], device: torch.device) -> Training: ...


def get_trainer(optimizer: OptimizerSpec) -> Trainer:
    if isinstance(optimizer, EvidenceSpec):
        return evidence
    return hmc if isinstance(optimizer, HMCSpec) else trainer


def estimate_total_seconds(trials: Sequence[Trial]) -> float:
    return sum(get_trainer(trial.optimizer).estimate_seconds(trial) for trial in trials)


def estimate_gpu_saving(trials: Sequence[Trial]) -> float:
    """Return the core seconds that a GPU would save. It trains launch-bound networks one at a time."""
    serial = [trial for trial in trials if get_trainer(trial.optimizer) is trainer and is_launch_bound(trial)]
    return estimate_total_seconds(trials) - count_useful_cores() * _EAGER_GPU_STEP_SECONDS * sum(
        map(count_steps, serial)
    )


class Worker:
    """Trains one trial group at a time, on one GPU or on a subset of the cores."""

    def __init__(self, index: int, device: torch.device) -> None:
        self.index, self.device = index, device
        self.training: Training | None = None

    def configure_thread(self, threads: int) -> None:
        configure_training_thread(threads)
        if self.device.type == "cuda" and self.device.index is not None:
            torch.cuda.set_device(self.device)

    def start_group(
        self, trial_group: Sequence[Trial], state: dict[str, Any] | None, pool: WorkerPool | None
    ) -> None:
        """Start `trial_group` in this worker's process of `pool`, if it has one, and else in this thread."""
        self.training = pool.start_training(self.index, trial_group, state) if pool else None
        if self.training is None:
            self.training = get_trainer(trial_group[0].optimizer).start_training(trial_group, self.device)
            if state is not None:
                self.training.load_state_dict(state)

    def release_group(self) -> None:
        """Drop the trial group. On a GPU, free its memory and its graphs for the next group."""
        self.training = None
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def list_worker_devices(devices: Sequence[torch.device]) -> list[torch.device]:
    """Return the device of each worker."""
    return [devices[0]] * torch.get_num_threads() if devices[0].type == "cpu" else list(devices)


ProgressCallback = Callable[[float], object]  # receives each increment of work, in estimated seconds


@dataclass(eq=False)
class TrainingTask:
    """A trial group, the thread count that fixes its rounding, and its progress."""

    trials: list[Trial]
    threads: int
    state: dict[str, Any] | None = None
    elapsed: float = 0.0
    done: float = 0.0  # the last reported `Training.progress`, from 0 to 1


MonitorCallback = Callable[[TrainingTask, Training], None]  # called after each `advance`, on its thread


def partition_trials(trials: Sequence[Trial], devices: Sequence[torch.device]) -> list[list[Trial]]:
    """Return groups that contain each distinct trial once, the longest-running first."""
    by_trainer = defaultdict(list)
    for trial in dict.fromkeys(trials):
        by_trainer[get_trainer(trial.optimizer)].append(trial)
    worker_count = len(list_worker_devices(devices))
    trial_groups = [
        trial_group
        for trainer, trainer_trials in by_trainer.items()
        for trial_group in trainer.group_trials(trainer_trials, devices[0], worker_count)
    ]
    return sorted(trial_groups, key=estimate_total_seconds, reverse=True)


def create_training_tasks(trials: Sequence[Trial], devices: Sequence[torch.device]) -> list[TrainingTask]:
    """Return a task for each group, dividing the cores among the groups that train concurrently."""
    trial_groups = partition_trials(trials, devices)
    if not trial_groups:
        return []
    available = torch.get_num_threads() // min(len(list_worker_devices(devices)), len(trial_groups))
    max_threads = max(
        get_trainer(trial_group[0].optimizer).get_max_threads(trial_group) for trial_group in trial_groups
    )
    return [TrainingTask(trial_group, max(1, min(available, max_threads))) for trial_group in trial_groups]


def train_trials(
    trials: Sequence[Trial],
    devices: Sequence[torch.device],
    progress: ProgressCallback = lambda seconds: None,
) -> list[TrialResult]:
    """Train `trials`, and return a result for each, in order."""
    tasks = create_training_tasks(trials, devices)
    with WorkerPool() as pool, TrialScheduler(tasks, devices, progress, pool=pool) as scheduler:
        scheduler.advance()
    return [scheduler.outcomes[trial] for trial in trials]


class TrialScheduler:
    """A context manager that trains `tasks`. A group that runs out of memory is halved and restarted.

    With `isolate_failures`, so is a group that raises any other error, until each failing trial is alone in
    its group. Those trials are recorded in `failures`, and the others continue.
    """

    def __init__(
        self,
        tasks: Sequence[TrainingTask],
        devices: Sequence[torch.device],
        progress: ProgressCallback,
        isolate_failures: bool = False,
        monitor_callback: MonitorCallback | None = None,
        pool: WorkerPool | None = None,
    ) -> None:
        self.unfinished = dict.fromkeys(tasks)
        self.devices, self.progress = devices, progress
        self.isolate_failures, self.monitor_callback = isolate_failures, monitor_callback
        self.outcomes: dict[Trial, TrialResult] = {}
        self.failures: dict[Trial, Exception] = {}
        self._active: dict[Worker, TrainingTask] = {}
        self._workers = [Worker(*each) for each in enumerate(list_worker_devices(devices))]
        self._pool = pool if devices[0].type == "cpu" and len(self._workers) > 1 else None
        if self._pool:
            self._pool.work_seconds += sum(map(_estimate_process_seconds, tasks))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self._active:
            worker.release_group()

    def advance(self, should_pause: Callable[[], bool] = lambda: False) -> None:
        """Train to the end, or to the first step boundary at which `should_pause()`, and save the states."""
        while self.unfinished:
            # The precision is global to the process, so tasks with different settings run in sequence.
            first_task = next(iter(self._active.values() or self.unfinished))
            precision, threads = settings = _get_process_settings(first_task)
            with use_float32_precision(precision, self.devices[0]):
                tasks = [task for task in self.unfinished if _get_process_settings(task) == settings]
                self._run_workers(tasks, threads, should_pause)
            if should_pause():
                return

    def _run_workers(self, tasks: list[TrainingTask], threads: int, should_pause: Callable[[], bool]) -> None:
        cores = torch.get_num_threads()
        threads = min(threads, cores)  # a checkpoint may come from a larger machine
        workers = self._workers[: cores // threads] if self.devices[0].type == "cpu" else self._workers
        queue = deque(task for task in tasks if task not in self._active.values())
        cancelled = Event()

        def run_worker(worker: Worker) -> None:
            worker.configure_thread(threads)
            while self._train_next(worker, queue, lambda: cancelled.is_set() or should_pause()):
                pass

        pool = ThreadPoolExecutor(len(workers))
        try:
            busy = [
                worker for index, worker in enumerate(workers) if index < len(tasks) or worker in self._active
            ]
            running = {pool.submit(run_worker, worker) for worker in busy}
            while running:  # the timeout lets signal handlers run
                finished, running = wait(running, 0.1, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
        finally:
            cancelled.set()
            pool.shutdown()
            torch.set_num_threads(cores)

    def _train_next(
        self, worker: Worker, queue: deque[TrainingTask], should_pause: Callable[[], bool]
    ) -> bool:
        """Train one task until it finishes or pauses. Return whether `worker` should take another."""
        if self._pool and worker not in self._active and any(map(_is_python_bound, list(queue)[:1])):
            self._pool.wait_for_process(worker.index, lambda: not queue or should_pause())
            if worker.index and should_pause():
                return False
        try:
            task = self._active[worker] if worker in self._active else queue.popleft()
        except IndexError:
            return False
        try:
            if not self._train_task(task, worker, should_pause):
                return False
        except Exception as error:
            self._release_worker(worker)
            if self._pool and isinstance(error, WorkerCrashError):
                self._pool.kill_process(worker.index)
                self._pool.has_crashed = True
            queue.extendleft(self._recover_task(task, error))
        del self.unfinished[task]
        return not should_pause()

    def _train_task(self, task: TrainingTask, worker: Worker, should_pause: Callable[[], bool]) -> bool:
        start_time = time.perf_counter()
        if worker not in self._active:
            self._active[worker] = task
            worker.start_group(task.trials, task.state, self._pool if _is_python_bound(task) else None)
        assert worker.training is not None
        weight = estimate_total_seconds(task.trials)
        while True:
            worker.training.advance()
            done = worker.training.progress
            self.progress(weight * (done - task.done))
            task.done = done
            if self.monitor_callback:
                self.monitor_callback(task, worker.training)
            if done == 1:
                break
            if should_pause():
                task.state = worker.training.state_dict()
                task.elapsed += time.perf_counter() - start_time
                return False
        results = worker.training.get_results()
        task.elapsed += time.perf_counter() - start_time
        for result in results:
            result.seconds = task.elapsed / len(results)
        self.outcomes.update(dict(zip(task.trials, results, strict=True)))
        self._release_worker(worker)
        return True

    def _release_worker(self, worker: Worker) -> None:
        del self._active[worker]
        worker.release_group()

    def _recover_task(self, task: TrainingTask, error: Exception) -> list[TrainingTask]:
        """Return the two halves that replace a failed task, or record or raise `error`."""
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if is_out_of_memory:
            error = _handle_out_of_memory(error, task.trials[0])
        # Alone, a task's network trains in the plain loop, which tells a fault from a divergence.
        is_resource_error = is_out_of_memory or isinstance(error, WorkerCrashError)
        spec = task.trials[0].task
        if len(task.trials) > 1 and (is_resource_error or spec or self.isolate_failures):
            if spec and not (is_resource_error or isinstance(error, UserError)):
                warn_once(
                    f"A group of networks on {spec.subject} raised {type(error).__name__}, "
                    "so each half is trained separately."
                )
            middle = len(task.trials) // 2
            parts = task.trials[:middle], task.trials[middle:]
            halves = [TrainingTask(trials, task.threads, done=task.done) for trials in parts]
            self.unfinished.update(dict.fromkeys(halves))
            return halves
        if isinstance(error, WorkerCrashError):
            trial = task.trials[0]
            error = WorkerCrashError(
                f"at seed {trial.split.seed} and lr={getattr(trial.optimizer, 'lr', None)}, {error}"
            )
        if not self.isolate_failures:
            raise error
        clear_frames(error.__traceback__)  # the frames reference the group's tensors
        self.failures[task.trials[0]] = error
        return []


def _is_python_bound(task: TrainingTask) -> bool:
    """Return whether the task trains modules on one core, so that it gains from a process of its own."""
    first = task.trials[0]
    return (
        task.threads == 1 and get_trainer(first.optimizer) is trainer and not supports_dense_backends(first)
    )


def _estimate_process_seconds(task: TrainingTask) -> float:
    seconds = estimate_total_seconds(task.trials) * (1 - task.done) if _is_python_bound(task) else 0.0
    return seconds / min(len(task.trials), _BATCHING_SPEEDUP)


def _handle_out_of_memory(error: Exception, trial: Trial) -> UserError:
    """Free the memory of the failed group, and return the error to report if it was a single trial."""
    clear_frames(error.__traceback__)
    gc.collect()
    torch.cuda.empty_cache()
    return UserError(
        f"one network{f' of {trial.model.hidden} units' * bool(trial.model.hidden)} ran out of memory: "
        "lower model.hidden or train.batch_size, or free the device"
    )


def _get_process_settings(task: TrainingTask) -> tuple[str, int]:
    return task.trials[0].train.precision, task.threads
