"""A rule's state may hold counters and masks."""

from dataclasses import dataclass, replace

import pytest
import torch

from fracbp.config.model import ModelSpec
from fracbp.engine import scheduler
from fracbp.errors import UserError
from fracbp.rules import Rule
from fracbp.rules.contract import check_contract
from fracbp.rules.factory import create_optimizer_spec
from tests.engine.reference_loop import assert_same_network
from tests.engine.stateful_modules import TwoLayers
from tests.engine.test_user_modules import CPU, create_trial
from tests.engine.test_user_optimizers import train_with_class


@dataclass(frozen=True)
class AlternateSteps(Rule):
    def init(self, weights):
        return {"is_skipped": torch.zeros_like(weights, dtype=torch.bool)}

    def update(self, gradient, weights, state, step):
        return gradient * ~state["is_skipped"], {"is_skipped": ~state["is_skipped"]}


class AlternatingSGD(torch.optim.SGD):
    is_skipped = False

    def step(self):
        if not self.is_skipped:
            super().step()
        self.is_skipped = not self.is_skipped


@dataclass(frozen=True)
class TruncatedSum(Rule):
    def init(self, weights):
        return {"total": torch.zeros_like(weights, dtype=torch.int64)}

    def update(self, gradient, weights, state, step):
        return gradient, {"total": state["total"] + gradient}


def test_a_dense_network_keeps_the_dtype_of_a_mask():
    trial = create_trial(TwoLayers, optimizer=create_optimizer_spec(AlternateSteps(), lr=0.1))
    trial = replace(trial, model=ModelSpec(4))
    assert_same_network(scheduler.train_trials([trial], [CPU])[0], train_with_class(trial, AlternatingSGD))


def test_state_that_would_be_truncated_is_refused():
    with pytest.raises(UserError, match=r"'total' as torch\.float64, and init as torch\.int64"):
        check_contract(TruncatedSum())
