"""Event files, as TensorBoard's Python reader sees them: during training, after a resume, and at the end."""

import shutil
import signal
import time
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Event

import numpy as np
import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams import (
    api_pb2,
    backend_context,
    get_experiment,
    list_session_groups,
    metadata,
)
from tensorboard.util.tensor_util import make_ndarray

import fracbp as api
from fracbp import Metric, Task
from fracbp.cli.slurm import SlurmTask
from fracbp.engine import trainer
from fracbp.jobs.sweep import PlannedJob, Sweep, get_array_file
from fracbp.monitoring import tensorboard
from fracbp.monitoring.event_file import build_hparams_columns, transliterate_text
from fracbp.rules.factory import create_optimizer_spec
from fracbp.storage.result import find_events_file, read_result
from tests.sweep_helpers import QUICK, create_fixed_width_spec

RUN = (*QUICK, "model.hidden=4", "train.epochs=100", "hydra.run.dir=run")


class Reader:
    """A reader that stays open, like TensorBoard's."""

    def __init__(self, directory, **options):
        sizes = {"tensors": 0}
        self.events = EventAccumulator(
            str(Path(directory) / "tensorboard"), sizes, {"histograms": 0}, **options
        )

    def list_tags(self):
        return self.events.Reload().Tags()["tensors"]

    def read_curve(self, tag):
        points = self.events.Tensors(tag) if tag in self.list_tags() else []
        assert all(first.step < second.step for first, second in pairwise(points))
        return {point.step: make_ndarray(point.tensor_proto)[()] for point in points}


def get_events_path(directory):
    return Path(directory) / find_events_file(Path(directory))


def read_stored_curve(directory, tag):
    with np.load(Path(directory) / "details.npz") as details:
        means = details["curves"][details["tags"].tolist().index(tag)].mean(0)
        return dict(zip(details["steps"].tolist(), means.tolist(), strict=True))


@pytest.fixture
def wait_for_flush(monkeypatch, request):
    """Observe every advance, of two steps each. Return a function that waits for the next complete flush."""
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # so that no trial group trains while a test reads
    monkeypatch.setattr(tensorboard, "MONITOR_INTERVAL", 0.0)
    monkeypatch.setattr(tensorboard, "WORK_PER_OBSERVATION", 0.0)
    monkeypatch.setattr(trainer, "_count_steps_per_advance", lambda trials, device: 2)
    written, write = Event(), tensorboard.TensorBoardMonitor._flush_jobs

    def flush_and_notify(self):
        write(self)
        written.set()
        time.sleep(0.005)

    def wait():
        for _ in range(2):  # the first may have begun earlier
            written.clear()
            assert written.wait(60)

    monkeypatch.setattr(tensorboard.TensorBoardMonitor, "_flush_jobs", flush_and_notify)
    return wait


def test_a_sweeps_curves_grow_while_it_trains(fracbp, engine, wait_for_flush):
    lengths, readers = [], []

    def read_progress():
        if engine.advances in (10, 30):
            wait_for_flush()
            readers[:] = readers or [Reader(directory) for directory in Path("sweep").glob("?_*")]
            lengths.append(max(len(reader.read_curve("train/loss")) for reader in readers))
            assert not list(Path("sweep").rglob("result.json"))

    engine.on_advance = read_progress
    run = fracbp("-m", *RUN[:-1], "optimizer.alpha=0.5,0.7", "hydra.sweep.dir=sweep")
    assert run.code == 0
    assert 0 < lengths[0] < lengths[1] < 50
    for directory in Path("sweep").glob("?_*"):
        curve, stored_curve = (
            Reader(directory).read_curve("train/loss"),
            read_stored_curve(directory, "train/loss"),
        )
        assert np.diff([0, *curve]).max() == 2  # also between the 25 points of details.npz
        assert {step: curve[step] for step in stored_curve} == stored_curve


def test_a_slurm_task_logs_each_separately_trained_seed(engine, wait_for_flush, tmp_path):
    pytest.importorskip("submitit", reason="needs the slurm extra")
    spec = replace(
        create_fixed_width_spec(epochs=4),
        optimizer=create_optimizer_spec(torch.optim.SGD, lr=0.1),
        repeats=2,
        report=False,
    )
    sweep, lengths = Sweep(tmp_path, [], False), set()
    with sweep.lock:
        jobs = sweep.admit_jobs([PlannedJob(0, (), spec)], lambda plan, number: tmp_path / "job")
    get_array_file(tmp_path).parent.mkdir()

    def read_progress():
        if engine.advances > 1:  # the first advance is observed only after this callback
            wait_for_flush()
            lengths.add(len(Reader(tmp_path / "job").read_curve("seeds/1/train_loss")))

    engine.on_advance = read_progress
    SlurmTask.from_jobs(tmp_path, jobs, max_requeues=0)()
    assert lengths >= {1, 2, 3}
    assert Reader(tmp_path / "job").read_curve("train/loss") == pytest.approx(
        read_stored_curve(tmp_path / "job", "train/loss")
    )


def test_a_search_is_logged_before_any_final_model_trains(engine, wait_for_flush, tmp_path):
    seen = {}

    def read_progress(trials):
        if trials[0].role == "final" and not seen:
            wait_for_flush()
            reader = Reader(tmp_path)
            seen.update({tag.removeprefix("search/"): reader.read_curve(tag) for tag in reader.list_tags()})

    engine.on_start = read_progress
    settings = {"search.high": 6, "train.epochs": 6, "search.repeats": 2, "repeats": 2, "report": False}
    trials = api.run(settings | {"device": "cpu"}, tmp_path).trials.query("role == 'probe' and seed == 0")
    by_candidate = trials.groupby("candidate")
    scores = by_candidate.validation_error.mean()[by_candidate.status.agg(set) == {"ok"}]
    assert len(seen["train_loss"]) >= 4
    assert seen["candidate_score"] == pytest.approx(scores.to_dict())
    for tag, column in {"learning_rate": "lr", "width": "hidden"}.items():
        values = by_candidate[column].first()
        assert seen[f"candidate_{tag}"] == pytest.approx(values.to_dict())
        best = {
            number: values[scores.loc[:number].idxmin()] for number in values.loc[scores.index[0] :].index
        }
        assert seen[f"best_{tag}"] == pytest.approx(best)
    *_, best_score = seen["best_score"].values()
    assert best_score == pytest.approx(scores.min()) and best_score > trials.validation_error.min()


def test_a_shortened_schedule_never_gives_the_best_score(tmp_path):
    settings = {"model.hidden": 3, "train.epochs": 4, "train.batch_size": 2, "search.step_fraction": 0.5}
    study = api.run(settings | {"search.repeats": 2, "device": "cpu", "report": False}, tmp_path)
    trials = study.trials.groupby("candidate").filter(lambda folds: set(folds.status) == {"ok"})
    reader, means = Reader(tmp_path), trials.groupby("candidate")[["validation_error", "fidelity"]].mean()
    short, full = (means.query(query).validation_error for query in ("fidelity < 1", "fidelity == 1"))
    assert len(short) and reader.read_curve("search/candidate_short_score") == pytest.approx(short.to_dict())
    assert reader.read_curve("search/candidate_score") == pytest.approx(full.to_dict())
    best = reader.read_curve("search/best_score")
    assert min(best) == full.index[0] and best[max(best)] == pytest.approx(full.min())


def test_a_rerun_into_a_deleted_directory_replaces_the_curves_in_an_open_reader(fracbp):
    reader = Reader("run", event_file_active_filter=lambda timestamp: True)  # --reload_multifile
    for lr, epochs in ((0.01, 100), (0.05, 50)):
        shutil.rmtree("run", ignore_errors=True)
        assert fracbp(*RUN, f"optimizer.lr={lr}", f"train.epochs={epochs}").code == 0
        assert reader.read_curve("train/loss") == read_stored_curve("run", "train/loss")


def test_the_mean_keeps_a_seed_that_stopped_early(fracbp):
    stopping = ("optimizer=adam", "optimizer.lr=0.1", "train.patience=20", "train.epochs=400", "repeats=3")
    assert fracbp(*RUN, *stopping).code == 0
    with np.load("run/details.npz") as details:
        curves = details["curves"][details["tags"].tolist().index("test/r2")]
        by_seed = pd.DataFrame(curves.T, details["steps"]).dropna(how="all")
    assert by_seed.count().nunique() > 1
    mean = Reader("run").read_curve("test/r2")
    assert mean == pytest.approx(by_seed.ffill().mean(axis=1).to_dict())
    assert mean[max(mean)] == pytest.approx(read_result(Path("run"))["metrics"]["test"]["r2"])


def test_one_epoch_has_a_curve_of_the_mean_multiplier(fracbp):
    assert fracbp(*RUN, "train.epochs=1", "train.batch_size=16").code == 0
    assert len(set(Reader("run").read_curve("step/mean_multiplier").values())) > 20


def create_regression_task(name, metric_name):
    def compute_loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    def compute_metric(model, batches):
        return float(sum(compute_loss(model, batch) for batch in batches))

    def create_model():
        return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))

    inputs = torch.linspace(-1, 1, 80).view(40, 2)
    data = torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))
    metric = Metric(metric_name, compute_metric, maximize=False)
    return Task(name=name, model=create_model, data=data, loss=compute_loss, metric=metric)


def test_each_submodule_has_a_histogram(tmp_path):
    settings = {"optimizer": "sgd", "optimizer.lr": 0.1, "train.epochs": 2, "device": "cpu", "report": False}
    weights = api.run(settings | {"task": create_regression_task("line", "sse")}, tmp_path).get_state_dict()
    for name in ("0", "2"):
        values = torch.cat([weights[f"{name}.weight"].flatten(), weights[f"{name}.bias"]])
        *_, histogram = Reader(tmp_path).read_curve(f"histograms/layers/{name}").values()
        lefts, rights, counts = histogram.T
        assert (lefts[0], rights[-1], counts.sum()) == (values.min(), values.max(), len(values))


def list_complete_jobs(directory):
    """Apply the filter of Parallel Coordinates: a job needs the first five hyperparameters and metrics."""
    multiplexer = EventMultiplexer().AddRunsFromDirectory(str(directory)).Reload()
    provider = MultiplexerDataProvider(multiplexer, str(directory))
    arguments = RequestContext(), backend_context.Context(TBContext(data_provider=provider)), ""
    experiment = get_experiment.Handler(*arguments, api_pb2.GetExperimentRequest()).run()
    request = api_pb2.ListSessionGroupsRequest(allowed_statuses=api_pb2.Status.values(), slice_size=100)
    return [
        group.name
        for group in list_session_groups.Handler(*arguments, request).run().session_groups
        if {each.name for each in experiment.hparam_infos[:5]} <= set(group.hparams)
        and {each.name.tag for each in experiment.metric_infos[:5]}
        <= {each.name.tag for each in group.metric_values}
    ]


def test_parallel_coordinates_shows_every_job_of_a_comparison(tmp_path):
    tasks = [create_regression_task("first", "sse"), create_regression_task("second", "distance")]
    methods = {"mine": {"optimizer": "noncausal", "optimizer.lr": 0.1}}
    baselines = {"SGD": {"optimizer": "sgd", "optimizer.lr": 0.1}, "Adam": torch.optim.Adam}
    settings = {"train.epochs": 2, "search.budget": 3, "search.repeats": 1, "repeats": 1, "twin": False}
    settings |= {"task": tasks, "device": "cpu", "report": False}
    study = api.compare(methods, settings, baselines=baselines, folder=tmp_path)
    assert len(list_complete_jobs(tmp_path)) == len(study.jobs) >= 6


def test_resuming_from_an_older_checkpoint_logs_no_step_twice(fracbp, engine, wait_for_flush):
    def stop_at(advances):
        def stop():  # a real signal would be handled some advances later
            if engine.advances == advances:
                signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)

        engine.on_advance = stop
        assert fracbp(*RUN).code == 128 + signal.SIGTERM

    stop_at(5)
    early_state = Path("run/.checkpoint-0/state.pt").read_bytes()
    stop_at(25)
    reader = Reader("run")
    before = reader.read_curve("train/loss")
    Path("run/.checkpoint-0/state.pt").write_bytes(early_state)  # as a kill long after a save leaves it
    with get_events_path("run").open("ab") as file:
        file.write(b"\x30\0\0\0\0\0\0\0 half a record")
    assert fracbp(*RUN).code == 0

    after = reader.read_curve("train/loss")
    assert 46 <= max(before) <= 50 and after.keys() >= read_stored_curve("run", "train/loss").keys()
    assert {step: after[step] for step in before} == before
    events = LegacyEventFileLoader(str(get_events_path("run"))).Load()
    points = [(value.tag, event.step) for event in events for value in event.summary.value]
    assert len(points) == len(set(points))


def test_curves_that_differ_from_the_result_are_replaced_in_an_open_reader(fracbp, engine, wait_for_flush):
    reader, longest = Reader("run"), [0]

    def read_progress():
        if engine.advances % 5 == 0:
            wait_for_flush()
            longest[0] = max(reader.read_curve("train/loss"), default=0)

    engine.on_advance = read_progress
    stopping = ("optimizer=adam", "optimizer.lr=0.3", "train.patience=20", "train.epochs=400", "repeats=2")
    assert fracbp(*RUN, *stopping).code == 0
    metrics = read_result(Path("run"))["metrics"]
    for tag in ("train/loss", "test/r2"):
        assert max(reader.read_curve(tag)) < longest[0]
        assert reader.read_curve(tag) == Reader("run").read_curve(tag)
    *_, last = reader.read_curve("curves/test_r2").values()
    assert last == pytest.approx(metrics["test"]["r2"])


def test_a_single_run_opens_on_curves_and_has_histograms(fracbp):
    moving = ("optimizer.alpha=0.5", "optimizer.final_alpha=1", "train.schedule=linear", "train.warmup=20")
    assert fracbp(*RUN, *moving).code == 0
    reader = Reader("run")
    groups = sorted({tag.partition("/")[0] for tag in reader.list_tags()} - {"_hparams_"})
    assert groups[:2] == ["curves", "curves-summary"]
    assert reader.read_curve("descent/order")[40] == pytest.approx(0.7)
    lrs = reader.read_curve("descent/rate")
    assert [lrs[8], lrs[20], lrs[100]] == pytest.approx([0.032, 0.08, 0.001])
    assert len(reader.read_curve("descent/gradient_norm")) == 25

    layers = torch.load("run/model.pt", weights_only=True)["layers"]
    weights = torch.cat([tensor.flatten() for layer in layers for tensor in layer.values()])
    lefts, rights, counts = reader.read_curve("histograms/weights")[100].T
    assert (lefts[0], rights[-1]) == (weights.min(), weights.max())
    assert counts.tolist() == np.histogram(weights.double(), 30)[0].tolist()
    for number, layer in enumerate(layers, 1):
        values = torch.cat([tensor.flatten() for tensor in layer.values()]).double()
        lefts, rights, counts = reader.read_curve(f"histograms/layers/{number}")[100].T
        assert (lefts[0], rights[-1], counts.sum()) == (values.min(), values.max(), len(values))
    lefts, rights, counts = reader.read_curve("histograms/multipliers")[40].T
    mean = np.average((lefts + rights) / 2, weights=counts)
    assert abs(mean - reader.read_curve("step/mean_multiplier")[40]) < (rights[0] - lefts[0]) / 2


def test_an_extended_job_has_a_new_hparams_row_and_keeps_its_histograms(fracbp):
    for repeats in (1, 2):
        assert fracbp(*RUN, f"repeats={repeats}").code == 0
    reader = Reader("run")
    assert len(reader.read_curve("histograms/weights")) == 25
    start = reader.events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    assert metadata.parse_session_start_info_plugin_data(start).hparams["repeats"].number_value == 2


def test_a_user_file_that_replaces_the_event_file_is_kept(fracbp, engine, wait_for_flush):
    def replace_event_file():
        if engine.advances == 10:
            wait_for_flush()
            Path("mine").write_text("a year's work")
            Path("mine").replace(get_events_path("run"))

    engine.on_advance = replace_event_file
    assert "would be replaced" in fracbp(*RUN).line
    assert get_events_path("run").read_text() == "a year's work"


def test_a_column_of_numbers_holds_no_text():
    def build_columns(**settings):
        named = {key.replace("_", ".", 1): value for key, value in settings.items()}
        result = {"status": "ok", "hidden": settings["model_hidden"], "lr": None, "replicates": [{}]}
        return build_hparams_columns(result | {"settings": named})

    numbers = build_columns(optimizer_lr=0.1, train_batch_size=8, model_hidden=3, search_low=2, device="cpu")
    texts = build_columns(
        optimizer_lr="auto", train_batch_size="full", model_hidden=[4, 2], search_low=None, device="auto"
    )
    assert numbers.keys() & texts.keys() == {"status", "device"}
    assert (texts["optimizer.lr (text)"], texts["model.hidden (text)"]) == ("auto", "4, 2")


def test_names_are_transliterated_for_tensorboard_filters():
    assert transliterate_text('Größe "α=½" Δλ') == "Grosse 'alpha=1/2' Deltalambda"
    assert transliterate_text("가격 价格 цена") == "가격 价格 цена"


def test_the_progress_bar_shows_the_remaining_time(fracbp, monkeypatch):
    shown = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda bar, n: shown.append(str(bar)))
    fracbp(*RUN, "optimizer.lr=auto", "train.epochs=2", "search.repeats=1")
    assert "stage 1 " in shown[0] and "%" not in shown[0] and shown[0].endswith(" left in this stage")
    assert "stage" not in shown[-1] and "%" in shown[-1] and shown[-1].endswith(" left")


def test_the_progress_bar_shows_no_total_while_a_control_is_pending(fracbp, monkeypatch):
    shown = []
    monkeypatch.setattr("tqdm.tqdm.update", lambda bar, n: shown.append(str(bar)))
    fracbp(*RUN, "optimizer.lr=0.1", "train.epochs=20", "twin=true")
    assert shown[0].endswith(" left in this stage") and shown[-1].endswith(" left")
