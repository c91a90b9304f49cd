import math

import pytest
import torch

from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import BuiltInOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.engine import scheduler
from fracbp.engine.status import classify_status


@pytest.mark.parametrize(
    ("curve", "status"),
    [
        ([0.7, 0.4, 0.1, 0.11], "ok"),
        ([0.7, 0.4, 0.1, 0.35], "collapsed"),
        ([0.7, 0.1, math.inf], "diverged"),
        ([0.7, 0.65, 0.6, 0.55], "underfit"),
        ([0.7, 0.7, 0.7, 0.7], "underfit"),
        ([0.7, 0.5, 0.5, 0.5], "collapsed"),  # dead units
        ([0.7, 900, 90, 9], "collapsed"),  # it falls steadily only after an explosion
        ([0.7, 0.55, 0.65, 0.52], "collapsed"),
    ],
)
def test_status_against_a_baseline_loss_of_a_half(curve, status):
    assert classify_status(True, curve[-1], 0.5, curve[1:], curve) == status


@pytest.mark.parametrize("data", ["boston", "wine"])
@pytest.mark.parametrize("train", [TrainSpec(50), TrainSpec(10, 32, schedule="cosine")])
def test_the_status_tells_on_which_side_a_failed_learning_rate_lies(data, train):
    lrs = [10.0**power for power in range(-9, 4)]
    optimizers = [BuiltInOptimizerSpec(name="sgd", alpha=1, lr=lr) for lr in lrs]
    trials = [Trial(DataSpec(data), Split(0), ModelSpec(8), each, train) for each in optimizers]
    statuses = [result.status for result in scheduler.train_trials(trials, [torch.device("cpu")])]
    first_ok = statuses.index("ok")
    assert set(statuses[:first_ok]) == {"underfit"}
    assert "underfit" not in statuses[first_ok:] and statuses[-1] != "ok"
