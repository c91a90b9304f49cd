import csv
import json
import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
from hydra.experimental.callback import Callback
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from fracbp.cli import launchers
from fracbp.storage.directory import JobEntry, lock_directory
from fracbp.storage.tables import gather_trials
from tests.sweep_helpers import (
    QUICK,
    create_fixed_width_spec,
    read_contents,
    read_results,
    run_sweep,
    take_snapshot,
)

SWEEP = ("-m", *QUICK, "hydra.sweep.dir=sweep")
ROOT = Path("sweep")


def test_each_job_is_as_if_run_alone(fracbp, engine):
    outcome = fracbp(*SWEEP, "optimizer=causal,noncausal", "optimizer.alpha=2/9,1", "repeats=2")
    assert outcome.code == 0
    assert "4 jobs finished" in outcome.out
    assert sum(map(len, engine.trial_groups)) == 8 > len(engine.trial_groups)
    assert (
        fracbp(*QUICK, "optimizer=noncausal", "optimizer.alpha=2/9", "repeats=2", "hydra.run.dir=one").code
        == 0
    )

    job, [alone] = ROOT / "2_optimizer=noncausal,alpha=2over9", read_results("one")
    [packed] = read_results(job)
    assert packed["settings"] == alone["settings"]
    assert packed["metrics"]["test"] == alone["metrics"]["test"]
    assert read_contents(job).keys() == read_contents(Path("one")).keys() - {".lock"}
    assert (job / ".hydra/config.yaml").read_text() == Path("one/.hydra/config.yaml").read_text()

    rows = list(csv.DictReader((ROOT / "trials.csv").read_text().splitlines()))
    assert [row["job"] for row in rows[4:6]] == [job.name] * 2
    assert len(rows) == 8
    assert float(rows[4]["test_r2"]) == packed["replicates"][0]["metrics"]["test"]["r2"]

    events = EventAccumulator(str(job / "tensorboard")).Reload()
    start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    columns = metadata.parse_session_start_info_plugin_data(start).hparams
    given = {key for key, value in packed["settings"].items() if value is not None}
    assert {column.removesuffix(" (text)") for column in columns} >= given


def test_a_width_search_is_the_same_bit_for_bit_alone_and_in_a_sweep_on_more_threads(fracbp):
    threads, common = torch.get_num_threads(), ("device=cpu", "report=false", "train.epochs=150")
    try:
        torch.set_num_threads(1)
        assert fracbp(*common, "hydra.run.dir=one").code == 0
        torch.set_num_threads(3)
        assert fracbp("-m", *common, "optimizer=noncausal,causal", "hydra.sweep.dir=sweep").code == 0
    finally:
        torch.set_num_threads(threads)
    job = ROOT / "0_optimizer=noncausal"
    [alone], [packed] = read_results("one"), read_results(job)
    for key in ("hidden", "lr", "search", "metrics"):
        assert packed[key] == alone[key]
    models = [torch.load(Path(directory, "model.pt"))["layers"] for directory in ("one", job)]
    torch.testing.assert_close(*models, rtol=0, atol=0)


def test_a_bad_value_anywhere_stops_everything(fracbp, engine):
    refused = fracbp(*SWEEP, "optimizer.alpha=2/9,1,3")
    assert refused.line.startswith("fracbp: job 2 (optimizer.alpha=3): optimizer.alpha=3 is out of range")
    assert "job 1 (dataset.drop=[nope])" in fracbp(*SWEEP, "dataset.drop=[],[nope]").line
    assert "1 to 100,000 jobs" in fracbp(*SWEEP, "seed=range(1000)", "model.hidden=range(1,999)").line
    assert not engine.trial_groups
    assert not ROOT.exists()


def test_a_used_directory_accepts_only_the_same_command(fracbp, engine):
    assert fracbp(*SWEEP, "seed=0,1").code == 0
    before, started = take_snapshot(ROOT), len(engine.trial_groups)
    assert "model.depth=1, not 2" in fracbp(*SWEEP, "seed=0,1", "model.depth=2").line
    assert "(1_seed=1), which is now left out" in fracbp(*SWEEP, "seed=0").line
    assert "holds a sweep" in fracbp(*QUICK, "hydra.run.dir=sweep").line
    with lock_directory(ROOT):
        assert "in use by another process" in fracbp(*SWEEP, "seed=0,1").line
    assert take_snapshot(ROOT) == before

    assert "2 jobs finished" in fracbp(*SWEEP, "seed=0,1", "device=auto").out
    assert len(engine.trial_groups) == started


@pytest.mark.parametrize("name", ["packing", "basic"])
def test_failures_are_listed_and_lose_no_other_job(fracbp, engine, name):
    def fail_on_seed_1(trials):
        if any(trial.split.seed == 1 for trial in trials):
            raise RuntimeError("planted\nfault")

    command = (*SWEEP, "seed=0,1", "optimizer.lr=0.08,1e9", f"hydra/launcher={name}")
    engine.on_start = fail_on_seed_1
    failed = fracbp(*command)
    assert "2 of 4 jobs failed" in failed.line
    assert failed.err.count("failed: RuntimeError: planted fault") == 2
    assert [result["status"] for result in read_results(ROOT)] == ["ok", "diverged"]
    assert all("Traceback" in path.read_text() for path in ROOT.glob("*/error.txt"))
    assert len((ROOT / "trials.csv").read_text().splitlines()) == 3

    engine.on_start, engine.trial_groups = lambda trials: None, []
    assert fracbp(*command).code == 0  # divergence is a result
    assert {trial.split.seed for group in engine.trial_groups for trial in group} == {1}
    assert not [*ROOT.rglob("error.txt"), *ROOT.rglob(".checkpoint*")]


@pytest.mark.parametrize(
    ("number", "extra"), [(signal.SIGINT, ()), (signal.SIGTERM, ("-m", "seed=0,1", "hydra.run.dir='a b'"))]
)
def test_a_signal_saves_and_prints_the_resume_command(fracbp, engine, number, extra):
    engine.on_advance = lambda: engine.advances == 5 and os.kill(os.getpid(), number)
    stopped = fracbp(*extra, *QUICK, "train.epochs=2500")
    assert stopped.code == 128 + number
    assert not read_results(".")
    program, *command = shlex.split(stopped.err.splitlines()[-1])
    assert program == "fracbp"
    assert "seed=0, not 7" in fracbp(*command, "seed=7").line
    assert fracbp(*command).code == 0
    assert len(read_results(".")) == 1 + bool(extra)
    assert engine.advances == 26  # the points of the curves and the positive control: none was repeated
    for events in Path().rglob("tensorboard"):
        steps = [event.step for event in EventAccumulator(str(events)).Reload().Tensors("train/loss")]
        assert steps == list(range(100, 2501, 100))


def test_settings_of_sweeps_are_refused_without_multirun(fracbp):
    assert "add -m" in fracbp("hydra/launcher=slurm").line
    assert "use hydra.run.dir" in fracbp("hydra.sweep.dir=sweep").line
    assert not list(Path("outputs").iterdir())


class Listener(Callback):
    def on_job_end(self, config, job_return, **kwargs):
        print("heard", job_return.cfg.seed, job_return.hydra_cfg.hydra.job.num, job_return.return_value)


def test_another_sweeper_gets_validation_errors_batch_by_batch(fracbp, monkeypatch):
    returns, launch = [], launchers.PackingLauncher.launch

    def spy(self, *batch, **options):
        returns.extend(batch_returns := launch(self, *batch, **options))
        return batch_returns

    monkeypatch.setattr(launchers.PackingLauncher, "launch", spy)
    stock = ("hydra/sweeper=basic", "hydra.sweeper.max_batch_size=1")
    listener = f"+hydra.callbacks.own._target_={Listener.__module__}.Listener"
    outcome = fracbp(*SWEEP, *stock, listener, "seed=5", "dataset.validation=null,0.25")
    assert outcome.code == 0
    error = read_results(ROOT)[1]["metrics"]["validation"]["error"]
    assert [each.return_value for each in returns] == [None, error]
    assert f"heard 5 0 None\nheard 5 1 {error}\n" in outcome.out
    assert outcome.out.count("jobs finished") == 1
    assert len(json.loads((ROOT / "sweep.json").read_text())["jobs"]) == 2


def test_values_in_the_sweeps_table_are_not_formulas(tmp_path):
    [job] = run_sweep(tmp_path, [create_fixed_width_spec()])
    gather_trials(tmp_path, [JobEntry(job.directory, 0, ("a=@SUM", "b=-2.5", "c=-x"))], ["a", "b", "c"])
    [row] = csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())
    assert (row["a"], row["b"], row["c"]) == ("'@SUM", "-2.5", "'-x")


def test_values_outside_ascii_need_no_quotes(fracbp):
    assert fracbp(*SWEEP, "dataset.root=données,价格").code == 0
    assert sorted(path.name for path in ROOT.glob("[01]*")) == ["0_root=données", "1_root=价格"]
    assert [result["settings"]["dataset.root"] for result in read_results(ROOT)] == ["données", "价格"]


def test_a_report_that_the_workers_wrote_is_named(fracbp, monkeypatch):
    command = (*SWEEP, "report=true", "seed=0,1")
    assert fracbp(*command).code == 0
    monkeypatch.setattr(launchers.PackingLauncher, "has_summaries", True)  # as after Slurm's last task
    assert fracbp(*command).out.endswith(f"{ROOT / 'report.html'}\n")
