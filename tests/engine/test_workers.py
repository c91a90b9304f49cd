"""Worker processes. Each one imports torch, so the tests share as few as they can."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset

import fracbp
from fracbp import Metric, Task
from fracbp.caching import clear_call_caches
from fracbp.config.builder import build_job_spec
from fracbp.engine import workers
from fracbp.engine.scheduler import TrainingTask, TrialScheduler, train_trials
from fracbp.jobs.model_selection import create_final_trial
from tests.tasks.user_tasks import BOWL, MASKED_TOKENS

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture(autouse=True)
def two_threads():
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    clear_call_caches()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="module")
def pool():
    """A pool whose second worker has started."""
    with workers.WorkerPool() as started:
        started.work_seconds = workers.MIN_SECONDS
        started.wait_for_process(1, lambda: False)
        yield started


def create_trials(settings, seeds=(0,)):
    spec = build_job_spec({"optimizer.lr": 0.01, "train.epochs": 4, "search": "none"} | settings)
    return [create_final_trial(spec, seed, spec.width, spec.optimizer) for seed in seeds]


def finish_training(training):
    while training.progress < 1:
        training.advance()
    return training.get_results()


def is_running(process_id):
    status = Path(f"/proc/{process_id}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_a_process_whose_memory_grows_is_not_replaced(pool):
    def simulate_leak():
        from joblib.externals.loky import process_executor as loky

        sizes = iter(range(0, 2**50, 2**30))
        loky._USE_PSUTIL, loky._get_memory_usage = True, lambda *_, **__: next(sizes)
        return os.getpid()

    submit = pool._processes[1]._executor.submit
    process_id = submit(simulate_leak).result()
    submit(time.sleep, 1.1).result()  # loky checks once a second
    assert submit(os.getpid).result() == process_id


def test_a_process_gives_the_results_of_a_thread_and_resumes_its_checkpoint(pool):
    class LocalOptimizer(torch.optim.NAdam):  # like a notebook's class, it cannot be imported
        pass

    trials = create_trials({"task": MASKED_TOKENS, "optimizer": LocalOptimizer, "train.batch_size": 8})
    [expected] = train_trials(trials, [CPU])
    with torch.no_grad():
        remote = pool.start_training(1, trials, None)
        remote.advance(), remote.advance()
        assert remote.get_curves(0)[0]["train/loss"] == expected.curves["train/loss"][:2]
        resumed = pool.start_training(1, trials, remote.state_dict())
    resumed.advance()
    assert resumed.measured_steps == expected.steps[:3]
    assert finish_training(resumed)[0].metrics == expected.metrics


@torch.no_grad()
def test_large_tensors_are_mapped_and_not_copied(pool):
    inputs = torch.rand(2048, 256)

    def is_whole_set(batches):
        return len(batches) > 1  # on one batch, two processes must agree

    def count_mappings(model, batches):
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        ranges = [[int(end, 16) for end in line[0].split("-")] for line in lines if line[-1].endswith(".npy")]
        return is_whole_set(batches) * sum(start <= inputs.data_ptr() < stop for start, stop in ranges)

    def compute_loss(model, batch):
        return model(batch[0]).square().mean()

    metrics = [
        Metric("mapped", count_mappings),
        Metric("process", lambda _, batches: is_whole_set(batches) * os.getpid()),
    ]
    task = Task("large", lambda: torch.nn.Linear(256, 1), TensorDataset(inputs), compute_loss, metrics)
    trials = create_trials({"task": task, "train.epochs": 1, "train.batch_size": 256})
    [result] = finish_training(pool.start_training(1, trials, None))
    assert result.metrics["test_mapped"] == 1 and result.metrics["test_process"] != os.getpid()


@torch.no_grad()
def test_a_data_set_is_not_read_again(pool, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("x,y\n" + "".join(f"{index % 7},{index % 7 + index / 100}\n" for index in range(60)))
    settings = {"dataset": "table", "dataset.path": path, "dataset.target": "y", "optimizer": torch.optim.SGD}
    trials = create_trials(settings | {"model.hidden": 3})
    expected = train_trials(trials, [CPU])[0].metrics
    path.unlink()
    assert finish_training(pool.start_training(1, trials, None))[0].metrics == expected


@torch.no_grad()
@pytest.mark.parametrize("in_metric", [False, True])
def test_code_that_behaves_otherwise_in_a_process_stays_in_threads(pool, monkeypatch, caplog, in_metric):
    monkeypatch.setattr(pool, "_is_usable", True)  # restored after the test
    monkeypatch.setattr(torch, "loss_scale", 3.0, raising=False)

    def compute_scaled(model, _):
        return getattr(torch, "loss_scale", 1) * model.position.square().sum()

    task = (
        replace(BOWL, metric=Metric("scaled", compute_scaled))
        if in_metric
        else replace(BOWL, loss=compute_scaled)
    )
    assert pool.start_training(1, create_trials({"task": task}), None) is None
    assert "differed between two processes" in caplog.text


def test_a_crash_fails_its_own_trial_alone(pool, monkeypatch):
    parent = os.getpid()

    def compute_loss(model, _):
        if os.getpid() != parent and model.position.abs().max() > 1e6:
            os.kill(os.getpid(), signal.SIGKILL)
        return model.position.square().sum()

    [trial] = create_trials(
        {"task": replace(BOWL, loss=compute_loss), "optimizer": "sgd", "train.epochs": 12}
    )
    trials = [replace(trial, optimizer=trial.optimizer.replace_lr(lr)) for lr in (0.1, 20, 0.2)]
    monkeypatch.setattr(pool, "has_crashed", True)  # so that the first worker does not train in its thread
    with TrialScheduler(
        [TrainingTask([each], 1) for each in trials], [CPU], lambda _: None, True, pool=pool
    ) as scheduler:
        scheduler.advance()
    assert list(scheduler.failures) == [trials[1]] and "crashed" in str(scheduler.failures[trials[1]])
    assert [scheduler.outcomes[each].status for each in trials[::2]] == ["ok", "ok"]


@pytest.mark.parametrize(
    "settings", [{"task": BOWL, "train.epochs": 50}, {"train.epochs": 3000, "model.hidden": 100}]
)
def test_a_short_job_and_dense_kernels_start_no_process(settings, monkeypatch):
    monkeypatch.setattr(workers, "WorkerProcess", None)
    study = fracbp.run(settings | {"optimizer.lr": 1e-3, "repeats": 2, "report": False, "device": "cpu"})
    assert set(study.trials.status) == {"ok"}


SCRIPT = """
import os, pathlib, sys, time, torch, fracbp
from fracbp.engine import workers

class Point(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.position = torch.nn.Parameter(torch.rand(3) + 1)

def compute_loss(model, _):
    if "SLOW" in os.environ:
        pathlib.Path(f"process-{os.getpid()}").touch()
        time.sleep(0.02)
    return (model.position - torch.rand(3)).square().sum() * float(model.position[0] > -9)

torch.set_num_threads(2)
workers.MIN_SECONDS = 0 if "SLOW" in os.environ else 1e9
task = fracbp.Task("noisy", Point, None, compute_loss)
settings = {"task": task, "optimizer.lr": 0.002, "train.epochs": 1500, "repeats": 2, "report": False}
fracbp.run(settings | {"device": "cpu"}, sys.argv[1])
"""


def wait_until(is_done, timeout=120):
    deadline = time.monotonic() + timeout
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_parent_and_ctrl_c_saves_their_work(tmp_path, stop_signal):
    command = [sys.executable, "-c", SCRIPT, "run"]
    environment = os.environ | {"SLOW": "1", "TMPDIR": str(tmp_path)}
    process = subprocess.Popen(
        command, cwd=tmp_path, env=environment, start_new_session=True, stderr=subprocess.PIPE
    )
    wait_until(lambda: len(list(tmp_path.glob("process-*"))) == 2)
    [worker] = {int(path.name.removeprefix("process-")) for path in tmp_path.glob("process-*")} - {
        process.pid
    }
    time.sleep(1)
    (os.killpg if stop_signal == signal.SIGINT else os.kill)(
        process.pid, stop_signal
    )  # a terminal signals the group
    errors = process.communicate()[1].decode()
    wait_until(lambda: not is_running(worker) and not list(tmp_path.glob("fracbp-workers-*")))
    if stop_signal == signal.SIGINT:
        assert errors.count("Traceback") == 1
        tasks = torch.load(tmp_path / "run/.checkpoint-0/state.pt")["cohorts"]
        assert len(tasks) == 2 and all(task["state"]["step"] > 0 for task in tasks)
