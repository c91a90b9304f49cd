"""`RuleUpdater` against a loop that calls the rule for each parameter."""

import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch.nn import Parameter

from fracbp.errors import UserError
from fracbp.kernels import updaters
from fracbp.optim.updater import RuleUpdater
from fracbp.rules import Caputo, Momentum, Rule, Step, WeightDecay
from fracbp.rules.ablation import StepNormRecorder


@dataclass(frozen=True)
class ReservedNames(Rule):
    params: float = 0.5

    def init(self, weights):
        return {"step": torch.ones_like(weights)}

    def update(self, gradient, weights, state, step):
        return self.params * gradient * state["step"] / step.count, {"step": state["step"] + 2}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "rule", [ReservedNames(), StepNormRecorder((Caputo(0.5, terminal="zero"), Momentum()))]
)
def test_updater_matches_a_plain_loop(rule, compiled, monkeypatch):
    monkeypatch.setattr(updaters, "MIN_COMPILED_WEIGHT_COUNT", 0 if compiled else torch.inf)
    torch.manual_seed(0)
    parameters = [Parameter(torch.randn(4)), Parameter(torch.randn(2, 3)), torch.randn(2)]
    expected = [parameter.detach().clone() for parameter in parameters]
    states, counts = [rule.init(weights) for weights in expected], [0, 0]
    updater = RuleUpdater(parameters, rule, 1.0, 3)
    for lr, indices in [(0.1, [0, 1]), (0.2, [0]), (0.05, [0, 1])]:
        parameters[1].grad = None
        for index in indices:
            gradient = torch.randn_like(expected[index])
            parameters[index].grad = gradient.to_sparse() if index else gradient
            counts[index] += 1
            step = Step(torch.tensor(float(counts[index])), 3, None, None)
            direction, states[index] = rule.update(gradient, expected[index], states[index], step)
            expected[index] = expected[index] - lr * direction
        updater.param_groups[0]["lr"] = lr
        updater.step()
    torch.testing.assert_close(parameters, expected)
    expected_state = states[1] | {updater.count_key: torch.tensor(2.0)}
    torch.testing.assert_close(updater.state[parameters[1]], expected_state)


def test_parameter_groups_override_the_lr_and_the_rule():
    parameters = [Parameter(torch.ones(2)) for _ in range(3)]
    for parameter in parameters:
        parameter.grad = torch.ones(2)
    options = [{}, {"lr": 0.5}, {"rule": WeightDecay(0.0)}]
    groups = [
        {"params": iter([parameter])} | each for parameter, each in zip(parameters, options, strict=True)
    ]
    RuleUpdater(groups, WeightDecay(1.0), 0.25, None).step()
    assert [parameter[0].item() for parameter in parameters] == [0.5, 0.0, 0.75]


def test_complex_parameter_is_rejected():
    with pytest.raises(UserError, match="view_as_real"):
        RuleUpdater([Parameter(torch.ones(2, dtype=torch.complex64))], Momentum(), 0.1, None)


def test_updater_does_not_import_the_compiler():
    script = """
import sys, torch
from fracbp.optim.updater import RuleUpdater
from fracbp.rules import Adam
weights = torch.ones(3, requires_grad=True)
weights.sum().backward()
RuleUpdater([weights], Adam(), 0.1, 10).step()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
