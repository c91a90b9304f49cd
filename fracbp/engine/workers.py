"""Worker processes for CPU training that Python's global lock would serialise in threads.

A process trains one group at a time. The thread that owns it calls it through `RemoteTraining`, so
checkpoints, signals and live curves work as they do for a group in this process.
"""

__lazy_modules__ = ["cloudpickle", "joblib.externals.loky"]

import io
import logging
import math
import os
import pickle
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from logging.handlers import BufferingHandler
from pathlib import Path
from threading import Lock, Thread
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor, process_executor
from torch import Tensor

from fracbp.config.trial import Trial, TrialResult
from fracbp.data.prepared import export_shared_data, import_shared_data
from fracbp.engine import trainer
from fracbp.engine.backends.modules import PlainBackend
from fracbp.engine.cost_model import get_dtype
from fracbp.engine.evaluation import Curves
from fracbp.engine.task_evaluation import compute_batch_metrics
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import UserError, summarize_error, warn_once
from fracbp.torch_runtime import configure_training_thread

MIN_SHARED_BYTES = 2**20  # a larger array is mapped from a file, and a smaller one is copied
MAX_SHARED_BYTES = 2**33  # of all such files
_CPU = torch.device("cpu")
_PARENT_POLL_SECONDS = 0.2


class WorkerCrashError(UserError):
    """A worker process ended while it was training."""


class SharedArrays:
    """Writes each large array once, to a file whose pages all workers share."""

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="fracbp-workers-"))
        self._paths: dict[int, tuple[object, Path]] = {}  # it holds each array, so that no id is reused
        self._byte_count, self._lock = 0, Lock()

    def write_array(self, owner: object, array: np.ndarray) -> Path:
        with self._lock:
            if id(owner) not in self._paths:
                self._byte_count += array.nbytes
                if self._byte_count > MAX_SHARED_BYTES:
                    raise MemoryError(f"its arrays exceed {MAX_SHARED_BYTES // 2**30} GiB")
                path = self.directory / f"{len(self._paths)}.npy"
                np.save(path, array, allow_pickle=False)
                self._paths[id(owner)] = owner, path
            return self._paths[id(owner)][1]


def _map_array(path: Path, is_tensor: bool) -> Any:
    array = np.asarray(np.load(path, mmap_mode="c"))  # copy on write
    return torch.from_numpy(array) if is_tensor else array


def _create_pickler(stream: io.BytesIO, shared: SharedArrays) -> pickle.Pickler:
    class SharingPickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) in (Tensor, np.ndarray, np.memmap):
                with suppress(TypeError, RuntimeError, ValueError):  # NumPy cannot hold or store it
                    array = obj.numpy() if isinstance(obj, Tensor) else obj
                    if array.nbytes >= MIN_SHARED_BYTES and all(array.strides):
                        return _map_array, (shared.write_array(obj, array), isinstance(obj, Tensor))
            return super().reducer_override(obj)

    return SharingPickler(stream)


def compute_first_steps(trial: Trial) -> Tensor:
    """Return the weights after two plain steps, and a task's metrics then, to compare two processes by."""
    trial_group = TrialGroup([trial], _CPU)
    backend = PlainBackend(trial_group, trial_group.create_modules())
    backend.run(0, min(2, trial_group.total_steps))
    weights, metrics = backend.networks.concatenate_weights()[0], []
    if trial.task is not None:
        reader = trial_group.task_readers[0].get("validation", trial_group.task_readers[0].get("test"))
        if reader is not None:
            batch = reader.read(slice(trial_group.batch_size))
            metrics = compute_batch_metrics(trial.task, backend.networks.isolated_modules[0], batch)
    return torch.cat([weights, weights.new_tensor(metrics)])


@dataclass
class _Server:
    """The state of a worker process."""

    stream: io.BytesIO = field(default_factory=io.BytesIO)
    log: BufferingHandler = field(default_factory=lambda: BufferingHandler(capacity=2**20))
    trials: Sequence[Trial] = ()
    training: Any = None

    def __post_init__(self) -> None:
        # Like the parent's pickler, it keeps its memo. So an object that is sent again keeps its identity.
        self.unpickler = pickle.Unpickler(self.stream)

    def receive_trials(self, message: bytes) -> None:
        self.stream.__init__(message)  # type: ignore[misc]
        self.training, (self.trials, shared_data) = None, self.unpickler.load()
        if shared_data is not None:
            import_shared_data(self.trials[0].data, *shared_data)

    def compute_first_steps(self, index: int) -> Tensor:
        return compute_first_steps(self.trials[index])

    def start_training(self, state: dict[str, Any] | None) -> None:
        self.training = trainer.start_training(self.trials, _CPU)
        if state is not None:
            self.training.load_state_dict(state)

    def advance(self) -> tuple[float, int, list[int]]:
        self.training.advance()
        return self.training.progress, self.training.step, self.training.measured_steps

    def call_training(self, name: str, *arguments: Any) -> Any:
        return getattr(self.training, name)(*arguments)


_server: _Server  # exists only in a worker process


def _initialize_worker(parent_id: int, shared_directory: Path) -> None:
    global _server
    _server = _Server()
    # loky's leak check replaces a process that grows by 300 MB, which would lose `_server`. Without psutil,
    # it collects garbage every second instead, which takes a quarter of the time.
    process_executor._MEMORY_LEAK_CHECK_DELAY = math.inf
    configure_training_thread(1)
    logging.getLogger("fracbp").addHandler(_server.log)

    def exit_with_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(_PARENT_POLL_SECONDS)
        shutil.rmtree(shared_directory, ignore_errors=True)
        os._exit(1)

    Thread(target=exit_with_parent, daemon=True).start()


def _serve_request(request: bytes) -> bytes:
    """Call a method of `_server`. Plain pickling keeps torch's shared-memory reductions out of it."""
    name, arguments = pickle.loads(request)
    result = getattr(_server, name)(*arguments)
    messages = [record.getMessage() for record in _server.log.buffer]
    _server.log.flush()
    return pickle.dumps((result, messages))


@contextmanager
def _block_signals() -> Iterator[None]:
    """A process that starts here inherits the mask. It must outlive a signal to report its state."""
    if os.name != "posix":
        yield
        return
    names = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, names)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


class WorkerProcess:
    """One process, which starts in the background. Only one thread at a time may use it."""

    def __init__(self, shared: SharedArrays) -> None:
        self._executor = ProcessPoolExecutor(1, env={"OMP_NUM_THREADS": "1"})
        with _block_signals():
            self.started: Future[None] = self._executor.submit(
                _initialize_worker, os.getpid(), shared.directory
            )
        self._stream = io.BytesIO()
        self._pickler = _create_pickler(self._stream, shared)

    def send_trials(self, trials: Sequence[Trial]) -> None:
        first = trials[0]
        self._stream.seek(0)
        self._stream.truncate()
        self._pickler.dump((trials, None if first.task else export_shared_data(first.data, get_dtype(first))))
        self.call("receive_trials", self._stream.getvalue())

    def call(self, name: str, *arguments: Any) -> Any:
        try:
            reply = self._executor.submit(_serve_request, pickle.dumps((name, arguments))).result()
        except BrokenProcessPool:
            raise WorkerCrashError(
                "a worker process crashed or was killed: check the memory limit, and the code of this trial"
            ) from None
        result, messages = pickle.loads(reply)
        for message in messages:
            warn_once(message)
        return result

    def kill(self) -> None:
        self._executor.shutdown(kill_workers=True)


class RemoteTraining:
    """The `fracbp.engine.scheduler.Training` of a group that `process` has received."""

    def __init__(self, process: WorkerProcess, state: dict[str, Any] | None) -> None:
        self.process, self.progress, self.step = process, 0.0, 0
        self.measured_steps: list[int] = []
        process.call("start_training", state)

    def advance(self) -> None:
        self.progress, self.step, self.measured_steps = self.process.call("advance")

    def state_dict(self) -> dict[str, Any]:
        return self.process.call("call_training", "state_dict")

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.process.call("call_training", "load_state_dict", state)

    def get_results(self) -> list[TrialResult]:
        return self.process.call("call_training", "get_results")

    def get_curves(self, first: int) -> list[Curves]:
        return self.process.call("call_training", "get_curves", first)

    def get_current_metrics(self) -> list[Curves]:
        return self.process.call("call_training", "get_current_metrics")

    def get_distributions(self, model_index: int) -> dict[str, Tensor]:
        return self.process.call("call_training", "get_distributions", model_index)


MIN_SECONDS = 2.0  # of estimated work, from which processes start: about what importing torch takes
ISOLATION_SECONDS = 60.0  # from here, the first worker also trains in a process, and no longer in its thread


class WorkerPool:
    """A context manager for the processes of one call, by worker index. None starts until work needs it."""

    def __init__(self) -> None:
        self.work_seconds = 0.0  # the estimate for all groups so far that could train in a process
        self.has_crashed = False  # then no such group trains in this process any more
        self._is_usable = True
        self._processes: dict[int, WorkerProcess] = {}
        self._shared: SharedArrays | None = None
        self._verified: set[Hashable] = set()
        self._lock = Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for index in list(self._processes):
            self.kill_process(index)
        if self._shared is not None:
            shutil.rmtree(self._shared.directory, ignore_errors=True)

    def kill_process(self, index: int) -> None:
        if process := self._processes.pop(index, None):
            process.kill()

    def wait_for_process(self, index: int, should_cancel: Callable[[], bool]) -> None:
        """Start the process of worker `index` if the work repays it. Worker 0 trains meanwhile."""
        threshold = MIN_SECONDS if index else ISOLATION_SECONDS
        if not self._is_usable or not (self.has_crashed or self.work_seconds >= threshold):
            return
        with self._lock:
            self._shared = self._shared or SharedArrays()
            if index not in self._processes and not should_cancel():
                self._processes[index] = WorkerProcess(self._shared)
        while (
            (index or self.has_crashed) and not should_cancel() and not self._processes[index].started.done()
        ):
            time.sleep(0.02)

    def start_training(
        self, index: int, trials: Sequence[Trial], state: dict[str, Any] | None
    ) -> RemoteTraining | None:
        """Start `trials` in the process of worker `index`. Return None if they must train in this one."""
        process = self._processes.get(index)
        if process is None or not process.started.done() or not self._is_usable:
            return None
        try:
            if error := process.started.exception():
                raise RuntimeError(f"a process failed to start ({summarize_error(error)})")
            process.send_trials(trials)
            self._verify_process(process, trials)
        except WorkerCrashError:
            raise
        except Exception as error:
            self._is_usable = False
            # The only UserError is that of `UserCode`, whose digest differs in the new process.
            cause = (
                "your modules differ when imported in a new process"
                if isinstance(error, UserError)
                else summarize_error(error)
            )
            warn_once(f"Training uses threads instead of worker processes: {cause}.")
            return None
        return RemoteTraining(process, state)

    def _verify_process(self, process: WorkerProcess, trials: Sequence[Trial]) -> None:
        """Raise if user code trains otherwise there, as it may after a change to a library's settings."""
        for index, trial in enumerate(trials):
            codes = filter(None, (trial.model.code, getattr(trial.optimizer, "code", None)))
            key = trial.data, trial.model.name, *(each.definition for code in codes for each in code.walk())
            if key not in self._verified:
                actual, expected = process.call("compute_first_steps", index), compute_first_steps(trial)
                if not torch.allclose(actual, expected, rtol=1e-5, atol=1e-8, equal_nan=True):
                    raise RuntimeError("its first steps differed between two processes")
                self._verified.add(key)
