"""Shared by the tests, and importable by the processes that they start."""

import json
import re
from pathlib import Path

import numpy as np
import torch

from fracbp.config.job import JobSpec, SearchSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.jobs.sweep import PlannedJob, Sweep
from fracbp.storage import checkpoint

QUICK = ("search=none", "optimizer.lr=0.08", "train.epochs=30", "device=cpu", "report=false")
OWN_CODE = (  # of tests/api/own_code.py
    *("optimizer=custom", "optimizer._target_=own_code.Sign", "model=custom", "model._target_=own_code.net"),
    *("dataset=custom", "dataset._target_=own_code.images"),
)


def create_fixed_width_spec(hidden=4, epochs=20, device="cpu", **optimizer):
    return JobSpec(
        model=ModelSpec(hidden),
        optimizer=BuiltInOptimizerSpec(**{"lr": 0.08, **optimizer}),
        train=TrainSpec(epochs=epochs),
        device=device,
    )


def create_mixed_specs(device="cpu"):
    """Return jobs that end in different rounds: two searches, a tuned lr, mini-batches, and a duplicate."""
    search = SearchSpec(low=2, high=7, repeats=2)
    adam = BuiltInOptimizerSpec(name="caputo_adam", rule="adam", lr=0.01)
    return [
        JobSpec(
            optimizer=BuiltInOptimizerSpec(lr=0.08), train=TrainSpec(epochs=30), search=search, device=device
        ),
        JobSpec(optimizer=adam, train=TrainSpec(epochs=4, batch_size=64), search=search, device=device),
        create_fixed_width_spec(lr="auto", device=device),
        create_fixed_width_spec(device=device),
        create_fixed_width_spec(hidden=40, alpha=0.5, device=device),
        create_fixed_width_spec(device=device),
    ]


def run_sweep(root, specs):
    """Do what `fracbp -m` does after composing its jobs."""
    plans = [PlannedJob(number, (), spec) for number, spec in enumerate(specs)]
    sweep = Sweep(root, [], False)
    with sweep.lock:
        jobs = sweep.admit_jobs(plans, lambda plan, number: root / str(number))
        sweep.train_jobs_locally(jobs)
        sweep.write_summaries()
    return jobs


def run_saving_often(root, ready):
    torch.set_num_threads(2)
    checkpoint.MIN_SAVE_INTERVAL = checkpoint.MAX_SAVE_INTERVAL = 0.01
    checkpoint.WORK_PER_SAVE = 1
    ready.send(True)
    run_sweep(root, create_mixed_specs())


def read_results(root):
    return [json.loads(path.read_text()) for path in sorted(Path(root).rglob("result.json"))]


def read_contents(root):
    """Return every number that a sweep wrote, without timings, for a bitwise comparison."""
    contents_by_name = {}
    for path in sorted(root.rglob("*")):
        name = re.sub(r"(?<=tfevents)[.\d]+", ".", str(path.relative_to(root)))  # without its creation time
        assert name not in contents_by_name
        if path.suffix in (".json", ".csv"):
            contents_by_name[name] = path.read_bytes()
        elif path.name == "model.pt":
            layers = torch.load(path, weights_only=True)["layers"]
            contents_by_name[name] = [
                tensor.numpy().tobytes() for layer in layers for tensor in layer.values()
            ]
        elif path.suffix == ".npz":
            with np.load(path) as arrays:
                contents_by_name[name] = {
                    key: arrays[key].tobytes() for key in arrays if "seconds" not in key
                }
        else:
            contents_by_name[name] = None
    return contents_by_name


def take_snapshot(root):
    files = (path for path in root.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}
