"""What tuning, searches, storage and the command do with a `Task`."""

import json
import math
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import fracbp
from fracbp import Metric, Task
from fracbp.config.builder import build_job_spec
from fracbp.engine.scheduler import get_trainer
from fracbp.errors import UserError, get_user_traceback
from fracbp.jobs.model_selection import create_final_trial
from tests.tasks import user_tasks
from tests.tasks.user_tasks import BOWL, MASKED_TOKENS, MULTI_LABEL, PINN, RAGGED, VAE

COMMON = {"device": "cpu", "report": False, "search": "none", "train.epochs": 2}
FIXED = COMMON | {"optimizer": "adam", "optimizer.lr": 0.02}


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


@pytest.mark.parametrize("maximize", [False, True])
def test_tuning_follows_the_direction_of_the_first_metric(maximize):
    def compute_score(model, batches):
        return (-1 if maximize else 1) * (model.position - 1).square().sum().sqrt()

    task = replace(BOWL, metric=Metric("score", compute_score, maximize))
    trials = fracbp.run(COMMON | {"task": task, "optimizer": "sgd", "train.epochs": 5}).trials
    tuning, final = trials[trials.role == "probe"], trials[trials.role == "final"].iloc[0]
    scores = tuning.validation_score.abs()
    assert tuning.test_score.isna().all() and len(tuning) == 10
    assert abs(final.validation_score) <= 1.05 * scores.min() < scores.median()
    assert final.validation_error == abs(final.validation_score)


def test_a_given_validation_set_keeps_its_order_and_is_never_trained_on():
    def compute_loss(model, batch):
        assert (batch[0] < 40).all()
        return (model(batch[0] / 40) - 5).square().mean()

    def check_order(model, batches):
        times = torch.cat([batch[0] for batch in batches]).flatten()
        assert times.tolist() in (list(range(40, 60)), list(range(60, 75)))
        return (model(times[:, None] / 40) - 5).abs().mean()

    data = tuple(map(TensorDataset, torch.arange(75.0)[:, None].split([40, 20, 15])))
    task = Task("series", lambda: torch.nn.Linear(1, 1), data, compute_loss, Metric("mae", check_order))
    trials = fracbp.run(COMMON | {"task": task, "train.batch_size": 8, "search.budget": 3}).trials
    assert trials.role.tolist() == ["probe"] * 3 + ["final"]
    assert trials.validation_mae.iloc[-1] in set(trials.validation_mae[:3]) and trials.hidden.isna().all()


@pytest.mark.parametrize("create_data", [lambda items: items, lambda items: random_split(items, [40, 10])])
def test_splits_are_disjoint_and_tuning_never_reads_the_test_set(create_data):
    def compute_loss(model, batch):
        model.seen[batch[0]] = 1
        return model.weight.square().sum()

    def count_overlap(model, batches):
        return sum(model.seen[batch[0]].sum() for batch in batches)

    def create_model():
        model = torch.nn.Linear(1, 1, bias=False)
        model.register_buffer("seen", torch.zeros(50))
        return model

    metrics = [Metric("overlap", count_overlap), Metric("seen", lambda model, _: model.seen.sum())]
    task = Task("indices", create_model, create_data(TensorDataset(torch.arange(50))), compute_loss, metrics)
    trials = fracbp.run(COMMON | {"task": task, "search.budget": 3, "search.repeats": 2}).trials
    tuning, final = trials[trials.role == "probe"], trials.iloc[-1]
    assert set(tuning.validation_overlap) == {0} and set(tuning.validation_seen) == {32}
    assert set(tuning.fold) == {0, 1} and (final.test_overlap, final.test_seen) == (0, 40)


def test_early_stopping_keeps_the_weights_of_the_best_epoch(tmp_path):
    task = replace(
        BOWL, metric=Metric("closeness", lambda model, _: -(model.position[0] - 1).abs(), maximize=True)
    )
    settings = {"optimizer": "sgd", "optimizer.lr": 0.05, "train.schedule": "constant", "train.warmup": 0}
    trials = fracbp.run(COMMON | settings | {"task": task, "train.epochs": 24, "train.patience": 3}).trials
    torch.manual_seed(0)
    distances = (user_tasks.Point().position[0].item() * 0.9 ** np.arange(1, 25) - 1).__abs__()
    assert trials.best_epoch[0] == distances.argmin() + 1
    assert trials.test_closeness[0] == pytest.approx(-distances.min(), rel=1e-4)


def test_the_width_search_follows_the_metric():
    metric = Metric("distance", lambda model, _: 1 + (model[0].out_features - 11) ** 2)
    settings = {"task": replace(PINN, metric=metric), "search": "trisection", "search.resolution": 0}
    assert fracbp.run(FIXED | settings | {"optimizer.lr": 1e-3, "train.epochs": 1}).jobs.hidden[0] == 11


OVERFLOWING = replace(BOWL, metric=Metric("exp", lambda model, _: math.exp(BOWL.loss(model, None))))


@pytest.mark.parametrize(("task", "lr"), [(VAE, 1e5), (OVERFLOWING, 3)], ids=["loss", "metric"])
def test_code_that_raises_at_extreme_weights_has_diverged_and_scores_as_untrained(tmp_path, task, lr):
    study = fracbp.run(COMMON | {"task": task, "optimizer": "sgd", "optimizer.lr": lr}, tmp_path)
    result = read_result(tmp_path)
    assert study.trials.status[0] == "diverged"
    assert result["metrics"]["test"] == result["replicates"][0]["untrained"]["test"]
    assert all(map(math.isfinite, result["metrics"]["test"].values()))


def test_an_error_that_the_weights_did_not_cause_is_raised():
    def compute_loss(model, batch):
        model.calls = getattr(model, "calls", 0) + model.training
        if model.calls > 30:
            raise ValueError("too many calls")
        return model.position.square().sum()

    with pytest.raises(UserError, match="the task bowl raised ValueError: too many calls"):
        fracbp.run(FIXED | {"task": replace(BOWL, loss=compute_loss), "train.epochs": 40})


def test_a_metric_cannot_change_the_training():
    def disturb_model(model, batches):
        model.train()
        user_tasks.compute_label_loss(model, batches[0]).backward()
        batches[0][0].zero_()
        model[0].weight.data.mul_(torch.rand(()))
        return 1.0

    noisy = replace(MULTI_LABEL, metric=[*MULTI_LABEL.metric, Metric("disturbance", disturb_model)])
    expected, actual = (fracbp.run(FIXED | {"task": task}).trials for task in (MULTI_LABEL, noisy))
    assert actual[expected.columns].equals(expected)


def fail_on_row_37(model, batch):
    return model(batch[0]).sum() / (1 // int(37 not in batch[0]))


LINE = Task(
    "line",
    lambda: torch.nn.Linear(1, 1),
    TensorDataset(torch.arange(200.0)[:, None]),
    lambda model, batch: model(batch[0]).square().mean(),
    settings={"dataset.test": 0},
)


@pytest.mark.parametrize(
    ("changes", "settings", "message"),
    [
        (
            {"loss": lambda model, batch: model(batch[0])},
            {},
            r"loss of the task line returns .* shape \(32, 1\)",
        ),
        ({"loss": lambda model, batch: 1.0}, {}, "loss of the task line returns a float"),
        ({"loss": lambda model, batch: model(batch[0]).sum().detach()}, {}, "task line has no gradient"),
        ({"loss": fail_on_row_37}, {}, "loss of the task line raised ZeroDivisionError"),
        ({"metric": Metric("f1", lambda *_: {"f1": 1})}, {}, "metric f1 of the task line returns a dict"),
        ({"metric": Metric("f1", lambda *_: torch.ones(3))}, {}, r"returns a Tensor of the shape \(3,\)"),
        ({"metric": Metric("f1", lambda *_: [][0])}, {}, "metric f1 of the task line raised IndexError"),
        ({"data": RAGGED.data}, {"dataset.test": None}, "line needs a collate function"),
        ({"collate": lambda items: items.missing}, {}, "collate function of the task line raised Attr"),
        (
            {"data": (torch.ones(9, 1), torch.ones(9))},
            {},
            "bare Tensor: wrap your tensors in a TensorDataset",
        ),
        ({"data": np.ones((9, 1))}, {}, "bare ndarray"),
        ({"data": DataLoader(LINE.data)}, {}, "is a DataLoader"),
        ({"data": (LINE.data, LINE.data)}, {}, "one data set twice"),
        ({"data": lambda seed: 1 / 0}, {}, "data function of the task line raised ZeroDivisionError"),
        ({"model": lambda: "linear"}, {}, "returns a str"),
        ({"settings": {"optimizer.lr": 1}}, {}, "has optimizer.lr in its settings"),
        ({}, {"dataset": "wine"}, "dataset would be ignored, as the task line has its own"),
        ({}, {"dataset.drop": ["a"]}, "dataset.drop would be ignored"),
        ({}, {"model.depth": 1}, "model.depth would be ignored"),
        ({}, {"model.hidden": 4}, "model without an integer parameter hidden"),
        ({}, {"search": "trisection"}, "model without an integer parameter hidden"),
        ({}, {"train.label_smoothing": 0.1}, "train.label_smoothing would be ignored"),
        ({}, {"protocol": "paper"}, "train.loss would be ignored"),
        ({}, {"optimizer": "evidence"}, "needs a data set with a built-in loss"),
        ({}, {"task.size": 3}, "task.size needs a function"),
        (
            {},
            {"train.param_groups": {"*.scale": {"lr_scale": 2}}},
            "selects no parameter: match names like weight",
        ),
        (
            {},
            {"train.param_groups": {"bias": {"decay": 1}}},
            "sets decay, which the optimizer noncausal lacks",
        ),
        (
            {},
            {"optimizer": torch.optim.Muon, "train.param_groups": {"bias": {"momentum": 0.5}}},
            "sets momentum",
        ),
        ({}, {"train.param_groups": {"bias": {"lr": 1}}}, "use lr_scale"),
        (
            {"data": PINN.data, "settings": {}},
            {"dataset.validation": 0.3},
            "its own validation and test sets",
        ),
        ({"data": PINN.data, "settings": {}}, {"search.repeats": 3}, "search.repeats would be ignored"),
        ({"data": None, "settings": {}}, {"train.batch_size": 4}, "train.batch_size would be ignored"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(tmp_path, changes, settings, message):
    changes = changes | ({"settings": {}} if changes.get("data") is RAGGED.data else {})
    with pytest.raises(UserError, match=message) as caught:
        fracbp.sweep(
            {"seed": [0, 1]}, COMMON | {"task": replace(LINE, **changes)} | settings, tmp_path / "sweep"
        )
    assert "\n" not in str(caught.value) and not (tmp_path / "sweep").exists()
    assert (__file__ in get_user_traceback(caught.value)) == (" raised " in message)


@pytest.mark.parametrize("other", [replace(PINN, name="wine"), {"dataset": "wine"}])
def test_two_tasks_with_one_name_are_refused(tmp_path, other):
    with pytest.raises(UserError, match="two tasks or data sets have the name wine"):
        fracbp.compare(
            {"mine": "adam"}, {"task": [replace(BOWL, name="wine"), other]}, folder=tmp_path / "sweep"
        )
    assert not (tmp_path / "sweep").exists()


def test_the_caller_overrides_the_settings_of_a_task():
    task = replace(MULTI_LABEL, settings={"train": {"epochs": 7, "max_grad_norm": 2}, "train.batch_size": 4})
    train = build_job_spec({"task": task, "train.batch_size": 9}).train
    assert (train.epochs, train.max_grad_norm, train.batch_size) == (7, 2.0, 9)


class NoisyItems(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        sys.modules[__name__].__dict__.setdefault("_reads", []).append(index)
        return torch.tensor([index / 64]) + torch.rand(1) + np.random.rand()


NOISY = replace(LINE, data=NoisyItems(), loss=lambda model, batch: (model(batch) - 3).square().mean())


def test_the_networks_of_a_seed_share_their_reads_and_keep_their_results():
    def count_reads(lrs, epochs):
        globals()["_reads"] = []
        study = fracbp.sweep({"optimizer.lr": lrs}, FIXED | {"task": NOISY, "train.epochs": epochs})
        return len(globals()["_reads"]), study.trials.train_loss.tolist()

    (short_count, _), (long_count, together) = (count_reads([0.01, 0.02, 0.03], epochs) for epochs in (2, 5))
    assert long_count - short_count == 3 * 64
    assert count_reads([0.02], 5)[1] == pytest.approx(together[1:2], rel=1e-5)


@pytest.mark.parametrize("optimizer", ["caputo_adam", torch.optim.Muon])
@pytest.mark.parametrize("task", [MASKED_TOKENS, NOISY], ids=lambda task: task.name)
def test_a_checkpoint_resumes_exactly(task, optimizer):
    settings = {"task": task, "optimizer": optimizer, "train.batch_size": 16, "train.warmup": 0}
    spec = build_job_spec(FIXED | settings | {"train.param_groups": {"*bias": {"weight_decay": 0}}})
    trials = [create_final_trial(spec, 3, spec.width, spec.optimizer)]

    def finish_training(training):
        while training.progress < 1:
            training.advance()
        return training.get_results()[0].metrics

    with torch.no_grad():
        first, second = (
            get_trainer(spec.optimizer).start_training(trials, torch.device("cpu")) for _ in range(2)
        )
        first.advance(), first.advance()
        second.load_state_dict(first.state_dict())
        assert second.step == first.step > 0
        assert finish_training(second) == finish_training(first)


def test_more_seeds_equal_one_run_and_edited_data_are_refused(tmp_path):
    datasets = MULTI_LABEL.data(0)
    settings = FIXED | {"task": replace(MULTI_LABEL, data=datasets)}
    fracbp.run(settings, tmp_path)
    grown = fracbp.run(settings | {"repeats": 2}, tmp_path).trials
    assert grown.equals(fracbp.run(settings | {"repeats": 2}).trials)
    datasets[1].tensors[1][4, 0] += 1
    with pytest.raises(UserError, match="another version of the code of"):
        fracbp.run(settings | {"repeats": 3}, tmp_path)


def test_a_spec_survives_the_way_to_a_worker():
    cloudpickle = pytest.importorskip("cloudpickle")
    spec = build_job_spec({"task": replace(MULTI_LABEL, data=MULTI_LABEL.data(0))})
    assert pickle.loads(cloudpickle.dumps(spec)).get_settings() == spec.get_settings()


STREAMING = """
import resource, sys, torch, fracbp

class Generated:
    def __len__(self):
        return int(sys.argv[1])

    def __getitem__(self, index):
        return torch.full((50_000,), index % 7 / 1e3)

compute_loss = lambda model, batch: model(batch).square().mean()
task = fracbp.Task("stream", lambda: torch.nn.Linear(50_000, 1), Generated(), compute_loss)
settings = {"task": task, "optimizer.lr": 0.1, "train.epochs": 1, "train.batch_size": 16, "report": False}
for sys.argv[1] in ("400", "4000"):
    fracbp.run(settings | {"device": "cpu"})
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def test_peak_memory_does_not_grow_with_a_streamed_data_set():
    """The larger data set has 800 MB."""
    process = subprocess.run([sys.executable, "-c", STREAMING, ""], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    small, large = map(int, process.stdout.split())
    assert large < 1.2 * small


def test_generated_items_differ_between_the_sets():
    task = replace(NOISY, data=(NoisyItems(), NoisyItems(), NoisyItems()), settings={})
    [row] = fracbp.run(FIXED | {"task": task, "train.batch_size": 64}).trials.to_dict("records")
    assert len({row["train_loss"], row["validation_loss"], row["test_loss"]}) == 3


def test_a_teacher_in_the_data_function_is_not_the_initial_model():
    def create_data(seed):
        teacher, inputs = torch.nn.Linear(3, 1), torch.randn(40, 3)
        return TensorDataset(inputs, teacher(inputs).detach())

    def compute_loss(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    task = Task("student", lambda: torch.nn.Linear(3, 1), create_data, compute_loss)
    assert fracbp.run(FIXED | {"task": task, "optimizer.lr": 1e-9}).trials.test_loss[0] > 0.01


def test_a_rising_loss_is_no_collapse_if_the_metric_improves():
    def compute_loss(model, _):  # its value rises as its gradient descends
        value = BOWL.loss(model, None)
        return value - 2 * value.detach()

    task = replace(BOWL, loss=compute_loss, metric=Metric("value", BOWL.loss))
    study = fracbp.run(COMMON | {"task": task, "optimizer": "sgd", "train.epochs": 20, "search.budget": 4})
    assert study.trials.status.iloc[-1] == "ok" and study.trials.test_value.iloc[-1] < 0.1
    assert "value" in study._repr_html_()


@pytest.mark.parametrize("repeats", [1, 3])
def test_a_loss_may_need_training_mode(repeats):
    def compute_loss(model, batch):
        assert model.training
        return MULTI_LABEL.loss(model, batch)

    expected, actual = (
        fracbp.run(FIXED | {"task": replace(MULTI_LABEL, loss=loss), "repeats": repeats}).trials
        for loss in (MULTI_LABEL.loss, compute_loss)
    )
    assert actual.test_brier.equals(expected.test_brier)


def test_a_hidden_without_an_integer_default_is_left_alone():
    def create_model(hidden=(4, 4)):
        return torch.nn.Sequential(torch.nn.Linear(1, hidden[0]), torch.nn.Linear(hidden[1], 1))

    assert fracbp.run(FIXED | {"task": replace(PINN, model=create_model)}).trials.hidden.isna().all()


class RareHessian(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        if self.count % 20 == 0:
            [weights] = self.param_groups[0]["params"]
            torch.autograd.grad(weights.grad.sum(), weights)
        with torch.no_grad():
            super().step()


def test_a_late_need_for_the_graph_names_its_remedy():
    class Declared(RareHessian):
        is_second_order = True

    settings = FIXED | {"task": BOWL, "train.epochs": 25}
    with pytest.raises(UserError, match="is_second_order = True"):
        fracbp.run(settings | {"optimizer": RareHessian})
    assert fracbp.run(settings | {"optimizer": Declared}).trials.status[0] == "ok"
