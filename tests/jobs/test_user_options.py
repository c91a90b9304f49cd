"""The options of user code, in checkpoints and in stored settings."""

import math
from functools import partial

import pytest
import torch

import fracbp
from fracbp.config.builder import build_job_spec
from fracbp.engine.scheduler import TrainingTask
from fracbp.errors import UserError
from fracbp.jobs.job import create_job_generator
from fracbp.storage.checkpoint import Checkpoint
from fracbp.storage.formats import compute_trial_key
from fracbp.storage.signals import SignalHandler

SMALL = {"dataset": "wine", "model.hidden": 4, "optimizer.lr": 0.5, "train.epochs": 4, "report": False}


class Clipped(torch.optim.SGD):
    def __init__(self, params, lr, clip=1e-4, nesterov=True, dtype=None, rule="plain"):
        super().__init__(params, lr, momentum=0.5, nesterov=nesterov)
        self.clip = clip

    def step(self):
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.clip)
        super().step()


def create_linear_model(shape, outputs, hidden, bias=True):
    return torch.nn.Linear(shape[0], outputs, bias)


def test_a_non_json_option_changes_the_trial_key():
    def compute_key(dtype):
        [trial] = next(
            create_job_generator(build_job_spec(SMALL | {"optimizer": partial(Clipped, dtype=dtype)}))
        )
        return compute_trial_key(trial)

    assert compute_key(torch.float16) == compute_key(torch.float16) != compute_key(torch.bfloat16)


@pytest.mark.parametrize("option", [{"clip": None}, {"nesterov": False}])
def test_an_option_that_is_turned_off_makes_another_run(tmp_path, option):
    first = SMALL | {"optimizer": partial(Clipped, rule="mine", dtype=torch.float32)}
    fracbp.run(first, tmp_path)
    fracbp.run(first, tmp_path)
    other = partial(first["optimizer"], **option)
    with pytest.raises(UserError, match=rf"optimizer.{next(iter(option))}=\(unset\), not"):
        fracbp.run(SMALL | {"optimizer": other}, tmp_path)


def test_a_run_with_an_infinite_option_can_grow(tmp_path):
    settings = SMALL | {"optimizer": partial(Clipped, clip=math.inf)}
    fracbp.run(settings, tmp_path)
    assert list(fracbp.run(settings | {"repeats": 2}, tmp_path).trials.seed) == [0, 1]


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        ({"model": partial(create_linear_model, bias=False)}, {"model": create_linear_model}, "model.bias"),
        ({"optimizer.alpha": "auto", "search.budget": 4}, {"optimizer.alpha": "auto"}, "search.budget"),
    ],
)
def test_methods_that_differ_in_an_option_or_a_budget_get_no_verdict(ours, theirs, difference):
    settings = SMALL | {"repeats": 2, "search.repeats": 1, "search.budget": 3, "twin": False}
    verdict = fracbp.compare({"ours": ours}, settings, {"theirs": theirs}).verdict
    assert verdict.outcome is None
    assert f"they differ in {difference}" in verdict.message


def test_a_gpu_checkpoint_loads_without_a_gpu(tmp_path, monkeypatch):
    [trial] = next(create_job_generator(build_job_spec(SMALL)))
    checkpoint = Checkpoint(tmp_path, SignalHandler())
    checkpoint.record_outcomes({}, [TrainingTask([trial], 1, state={"loss": torch.ones(1)})])
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        checkpoint.save()
    [resumed] = Checkpoint(tmp_path, SignalHandler()).create_tasks([trial], [torch.device("cpu")])
    assert resumed.state["loss"].device.type == "cpu"
