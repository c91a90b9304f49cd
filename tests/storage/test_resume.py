import errno
import itertools
import json
import multiprocessing
import os
import random
import signal
import time
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch

from fracbp.engine import scheduler
from fracbp.errors import UserError
from fracbp.jobs.job import create_job_generator
from fracbp.jobs.runner import run_jobs
from fracbp.storage import checkpoint
from fracbp.storage.signals import SignalHandler, StopRequested
from tests.sweep_helpers import (
    QUICK,
    create_fixed_width_spec,
    create_mixed_specs,
    read_contents,
    read_results,
    run_saving_often,
    run_sweep,
)


def test_results_are_bit_identical_after_twenty_kills(tmp_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.sweep_helpers", "fracbp.jobs.execution", "fracbp.engine.trainer"])

    def run_process(root, seconds=None):
        parent_pipe, child_pipe = context.Pipe()
        process = context.Process(target=run_saving_often, args=(root, child_pipe))
        process.start()
        child_pipe.close()
        parent_pipe.recv()
        start = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        return process.exitcode, time.monotonic() - start

    _, duration = run_process(tmp_path / "whole")
    expected, rng, kills = read_contents(tmp_path / "whole"), random.Random(0), 0
    for attempt in itertools.count():
        root, before = tmp_path / str(attempt), kills
        while run_process(root, rng.uniform(0, duration / 2) if kills < 20 else None)[0]:
            kills += 1
            for path in root.rglob("[!.]*.json"):
                json.loads(path.read_bytes())
            for path in root.rglob("[!.]*.pt"):
                torch.load(path, weights_only=True)
        assert read_contents(root) == expected
        if kills >= 20:
            break
        if kills == before:  # the first run was timed on a busy machine
            duration /= 2


def test_repeated_stops_repeat_no_step_and_change_no_trial_group(tmp_path, engine, monkeypatch, device):
    specs = create_mixed_specs(device.type)
    run_sweep(tmp_path / "whole", specs)
    groups, advances = set(map(tuple, engine.trial_groups)), engine.advances
    engine.trial_groups, engine.advances, stops = [], 0, 0
    signals = SignalHandler()
    monkeypatch.setattr("fracbp.jobs.sweep.SignalHandler", lambda: signals)

    def stop_periodically():
        if engine.advances % 37 == 0:
            signals.received = signal.SIGUSR2

    engine.on_advance = stop_periodically
    while True:
        try:
            run_sweep(tmp_path / "parts", specs)
            break
        except StopRequested:
            signals.received, stops = None, stops + 1
    assert stops >= 5
    assert (set(map(tuple, engine.trial_groups)), engine.advances) == (groups, advances)
    assert read_contents(tmp_path / "parts") == read_contents(tmp_path / "whole")


def test_identical_trials_train_once(engine):
    run_jobs(
        [
            create_fixed_width_spec(lr="auto"),
            create_fixed_width_spec(),
            create_fixed_width_spec(),
            create_fixed_width_spec(lr="auto"),
        ]
    )
    trained = [trial for group in engine.trial_groups for trial in group]
    assert len(trained) == len(set(trained)) > 5


def test_a_full_disk_leaves_the_last_checkpoint_valid(fracbp, engine, monkeypatch, tmp_path):
    def fail_after_ten(descriptor):
        if engine.advances > 10:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ("-m", *QUICK, "seed=0,1", "train.epochs=25", "hydra.sweep.dir=sweep")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint.Checkpoint, "is_save_due", lambda self: True)
        patch.setattr(os, "fsync", fail_after_ten)
        line = fracbp(*command).line
    assert "state.pt (No space left on device)" in line
    assert "resume with fracbp -m" in line
    assert not list(tmp_path.rglob("*.partial"))
    assert fracbp(*command).code == 0
    assert engine.advances == 26  # only the eleventh was lost


@pytest.mark.parametrize("damage", ["cut", "format"])
def test_an_unusable_checkpoint_is_refused_and_kept(tmp_path, damage):
    path = tmp_path / ".checkpoint-0" / "state.pt"
    path.parent.mkdir()
    torch.save({"format": 99}, path)
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match="is damaged" if damage == "cut" else "upgrade fracbp"):
        run_sweep(tmp_path, [create_fixed_width_spec()])
    assert path.exists()


def test_running_out_of_memory_splits_the_trial_groups(engine):
    specs = [create_fixed_width_spec(lr=0.01 * step) for step in range(1, 8)]
    expected, _ = run_jobs(specs)

    def limit_group_size(max_size):
        def check_size(trials):
            if len(trials) > max_size:
                raise torch.OutOfMemoryError

        engine.on_start, engine.trial_groups = check_size, []

    limit_group_size(2)
    actual, _ = run_jobs(specs)
    assert sorted(map(len, engine.trial_groups)) == [1, 2, 2, 2]
    for [actual_replicate], [expected_replicate] in zip(actual, expected, strict=True):
        assert actual_replicate.outcome.metrics == pytest.approx(
            expected_replicate.outcome.metrics, rel=1e-3, abs=1e-5
        )
    limit_group_size(0)
    with pytest.raises(UserError, match="one network of 4 units ran out of memory"):
        run_jobs(specs)


@pytest.mark.gpu
def test_a_sweep_recovers_from_real_gpu_memory_exhaustion(tmp_path, engine):
    specs = [
        create_fixed_width_spec(hidden=2000, epochs=3, lr=1e-4 * step, device="cuda:0")
        for step in range(1, 129)
    ]
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(0) + 2**29) / total, 0)
    try:
        run_sweep(tmp_path, specs)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
    assert len(engine.trial_groups) > 2
    assert len(read_results(tmp_path)) == 128


def test_several_devices_share_the_tasks_and_keep_them_across_a_pause(monkeypatch):
    """Meta devices replace GPUs. The barrier opens only if three trial groups train concurrently."""
    devices = [torch.device("meta", index) for index in range(3)]
    barrier, started = Barrier(3, timeout=60), []

    class FakeTraining:
        def __init__(self, group, device):
            self.device, self.progress = device, 0.0
            started.append(device)

        def advance(self):
            if len(started) <= 3 and not self.progress:
                barrier.wait()
            self.progress += 0.25

        def state_dict(self):
            return {"progress": self.progress}

        def get_results(self):
            return [SimpleNamespace(device=self.device)]

    class trainer:
        start_training = FakeTraining
        estimate_seconds = get_max_threads = staticmethod(lambda trials: 1)
        group_trials = staticmethod(lambda trials, device, workers: [[trial] for trial in trials])

    monkeypatch.setattr("fracbp.engine.scheduler.trainer", trainer)
    trials = [next(create_job_generator(create_fixed_width_spec(hidden)))[0] for hidden in range(1, 8)]
    with scheduler.TrialScheduler(
        scheduler.create_training_tasks(trials, devices), devices, lambda seconds: None
    ) as trial_scheduler:
        trial_scheduler.advance(lambda: True)
        assert [each.state for each in trial_scheduler.unfinished] == [{"progress": 0.25}] * 3 + [None] * 4
        trial_scheduler.advance()
    assert len(started) == 7
    assert {trial_scheduler.outcomes[trial].device for trial in trials} == set(devices)
