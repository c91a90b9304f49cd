import gc
import multiprocessing
import threading
import tracemalloc
import weakref

import numpy as np
import pandas as pd
import pytest
import torch

from fracbp.config.data import DataSpec, Split, TableSpec
from fracbp.config.job import JobSpec
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.data import prepared
from fracbp.data.dataset import Dataset, LRUCache
from fracbp.data.loading import BUILT_IN, LoadedDataSpec, fit_spec_to_seed, load_dataset
from fracbp.data.prepared import get_split_indices
from fracbp.jobs.recording import build_result
from fracbp.jobs.runner import run_jobs

CPU = torch.device("cpu")


def create_loaded_spec(seed=0, standardise=True):
    x = np.random.default_rng(seed).normal(size=(40, 3))
    return LoadedDataSpec(dataset=Dataset(x, x[:, :1] * 2, list("abc"), ["y"], standardise=standardise))


def create_job(data, repeats=1):
    return JobSpec(
        data, ModelSpec(2), BuiltInOptimizerSpec(lr=0.01), TrainSpec(1), repeats=repeats, device="cpu"
    )


def test_repeats_on_a_table_with_text_keep_no_encoded_inputs(tmp_path):
    random, rows, repeats = np.random.default_rng(0), 4000, 6
    frame = pd.DataFrame({name: [f"v{code}" for code in random.integers(0, 300, rows)] for name in "abc"})
    frame.assign(y=random.normal(size=rows)).to_csv(tmp_path / "t.csv", index=False)
    spec = TableSpec(path=str(tmp_path / "t.csv"), target=("y",))
    assert len({fit_spec_to_seed(spec, seed) for seed in range(repeats)}) == repeats
    run_jobs([create_job(spec)])  # so that imports are not counted

    tracemalloc.start()
    try:
        results = run_jobs([create_job(spec, repeats)])
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    one_encoding = rows * 300 * 8
    assert len(results[0][0]) == repeats
    assert kept < one_encoding / 2


@pytest.mark.parametrize("standardise", [True, False])
def test_data_in_memory_are_freed_with_their_last_user(standardise):
    job = create_job(create_loaded_spec(standardise=standardise))
    inputs = weakref.ref(job.dataset.dataset.inputs)
    [replicates], device = run_jobs([job])
    assert build_result(job, replicates, device)["data"]["rows"] == 40
    resident = weakref.ref(prepared.prepare_split(job.dataset, Split(), torch.float32, CPU).inputs)
    del job, replicates
    gc.collect()
    assert inputs() is None and resident() is None


def test_a_data_set_is_read_once_while_a_spec_lives_and_then_freed(monkeypatch):
    reads = []

    def read(spec):
        reads.append(spec.root)
        return create_loaded_spec().dataset

    monkeypatch.setitem(BUILT_IN, "counted", read)
    specs = [DataSpec("counted", root=str(number)) for number in range(50)]
    first = weakref.ref(load_dataset(specs[0]))
    for _ in range(2):
        for spec in specs:
            assert load_dataset(spec) is load_dataset(DataSpec("counted", root=spec.root))
    assert len(reads) == 50
    del specs
    assert first() is None


def test_lru_cache_evicts_least_recently_used_values():
    cache, created = LRUCache(10, len), []
    for key in ["aaaa", "bbbb", "aaaa", "cccc", "aaaa", "bbbb", "x" * 20, "x" * 20, "bbbb"]:
        assert cache.get(key, lambda key=key: created.append(key) or key) == key
    assert created == ["aaaa", "bbbb", "cccc", "bbbb", "x" * 20, "bbbb"]


def test_loaded_specs_compare_by_content():
    assert (
        create_loaded_spec(0) == create_loaded_spec(0)
        and hash(create_loaded_spec(0)) == hash(create_loaded_spec(0))
        and repr(create_loaded_spec(0)) == repr(create_loaded_spec(0))
    )
    assert create_loaded_spec(0) != create_loaded_spec(1) and repr(create_loaded_spec(0)) != repr(
        create_loaded_spec(1)
    )
    assert create_loaded_spec(0) != create_loaded_spec(0, standardise=False)
    assert create_job(create_loaded_spec(0)).get_settings()["dataset.digest"] == create_loaded_spec(0).digest
    assert "dataset.dataset" not in create_job(create_loaded_spec(0)).get_settings()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_during_prepare_split_does_not_deadlock(monkeypatch):
    spec, building, resume = create_loaded_spec(), threading.Event(), threading.Event()

    def get_split_slowly(*arguments):
        if not building.is_set():
            building.set()
            resume.wait()
        return get_split_indices(*arguments)

    monkeypatch.setattr(prepared, "get_split_indices", get_split_slowly)
    arguments = (spec, Split(), torch.float32, CPU)
    thread = threading.Thread(target=prepared.prepare_split, args=arguments)
    thread.start()
    building.wait()
    child = multiprocessing.get_context("fork").Process(target=prepared.prepare_split, args=arguments)
    child.start()
    resume.set()
    thread.join()
    child.join(30)
    exit_code = child.exitcode
    child.kill()
    assert exit_code == 0
