"""More repeats in a finished directory: only the new seeds train, and the files match a fresh run's."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fracbp.monitoring.tensorboard import LIVE_GROUPS
from fracbp.storage.manifest import FileManifest
from fracbp.storage.result import flatten_metrics, read_result
from tests.sweep_helpers import QUICK, take_snapshot

EXACT = (*QUICK, "train.dtype=float64")


def pop_trained_seeds(engine):
    seeds = {trial.split.seed for group in engine.trial_groups for trial in group}
    engine.trial_groups.clear()
    return seeds


def read_scalars(directory):
    events = EventAccumulator(str(directory / "tensorboard")).Reload()
    tags = [
        tag for tag in events.Tags()["scalars"] if not tag.startswith(LIVE_GROUPS) and "seconds" not in tag
    ]
    return {(tag, e.step): e.value for tag in tags for e in events.Scalars(tag)}


def assert_same_files(grown, fresh):
    grown, fresh = Path(grown), Path(fresh)
    assert {path.name for path in grown.iterdir()} == {path.name for path in fresh.iterdir()}
    actual, expected = read_result(grown), read_result(fresh)
    for key in ("metrics", "spread"):
        assert flatten_metrics(actual[key]) == pytest.approx(flatten_metrics(expected[key]))
    for key in ("settings", "status", "data", "device", "lr", "hidden"):
        assert actual[key] == expected[key]
    pd.testing.assert_frame_equal(pd.read_csv(grown / "trials.csv"), pd.read_csv(fresh / "trials.csv"))
    with np.load(grown / "details.npz") as first, np.load(fresh / "details.npz") as second:
        assert set(first) == set(second) and first["seconds"].shape == second["seconds"].shape
        for name in ("curves", "steps", "predicted"):
            np.testing.assert_allclose(first[name], second[name], rtol=1e-5)
    assert read_scalars(grown) == pytest.approx(read_scalars(fresh), rel=1e-5)


def test_an_extended_tuned_run_matches_a_fresh_run(fracbp, engine):
    command = (*EXACT, "optimizer.lr=auto", "search.repeats=2", "seed=5")
    assert fracbp(*command, "repeats=3", "hydra.run.dir=fresh").code == 0
    fracbp(*command, "repeats=1", "hydra.run.dir=grown")
    engine.trial_groups.clear()
    assert fracbp(*command, "repeats=3", "hydra.run.dir=grown").code == 0
    assert pop_trained_seeds(engine) == {6, 7}
    assert_same_files("grown", "fresh")

    before = take_snapshot(Path("grown"))
    rejected = fracbp(*command, "repeats=2", "hydra.run.dir=grown")
    assert "repeats=3, not 2: ask for 3 or more" in rejected.line
    assert take_snapshot(Path("grown")) == before


@pytest.fixture(scope="module")
def fresh_root(tmp_path_factory):
    return tmp_path_factory.mktemp("fresh")


@pytest.fixture
def get_fresh_run(fracbp, fresh_root):
    """Return a function from `repeats` to the directory of an uninterrupted run, which trains only once."""

    def get_directory(repeats):
        if not (directory := fresh_root / str(repeats)).exists():
            assert fracbp(*EXACT, f"repeats={repeats}", f"hydra.run.dir={directory}").code == 0
        return directory

    return get_directory


@pytest.mark.parametrize("next_repeats", [1, 3])
@pytest.mark.parametrize("last_written", [".reopened", "trials.csv", "details.npz", "result.json"])
def test_a_kill_after_any_file_loses_nothing(fracbp, get_fresh_run, monkeypatch, last_written, next_repeats):
    shutil.copytree(get_fresh_run(1), "grown")
    rename = Path.replace

    def rename_and_interrupt(path, target):
        rename(path, target)
        if target.name == last_written:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", rename_and_interrupt)
        assert fracbp(*EXACT, "repeats=3", "hydra.run.dir=grown").code
    kept = len(read_result(Path("grown"))["replicates"])
    assert kept == (3 if last_written == "result.json" else 1)

    repeats = max(kept, next_repeats)
    assert fracbp(*EXACT, f"repeats={repeats}", "hydra.run.dir=grown").code == 0
    assert_same_files("grown", get_fresh_run(repeats))


def test_an_edited_file_is_not_replaced_and_nothing_trains(fracbp, engine):
    fracbp(*QUICK, "hydra.run.dir=run")
    engine.trial_groups.clear()
    with Path("run/trials.csv").open("a") as file:
        file.write("my note\n")
    assert "trials.csv would be replaced" in fracbp(*QUICK, "repeats=2", "hydra.run.dir=run").line
    assert not engine.trial_groups and FileManifest(Path("run")).is_replaceable("result.json")


def test_a_new_label_or_side_is_recorded_and_trains_nothing(fracbp, engine):
    fracbp(*QUICK, "hydra.run.dir=run")
    before = read_result(Path("run"))
    engine.trial_groups.clear()
    assert fracbp(*QUICK, "label=mine", "side=contender", "hydra.run.dir=run").code == 0
    before["settings"] |= {"label": "mine", "side": "contender"}
    assert read_result(Path("run")) == before and not engine.trial_groups
