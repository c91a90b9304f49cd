"""The options, validation and fallbacks that `RuleOptimizer` adds to the `torch.optim` interface."""

import math
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
import torch

from fracbp.errors import UserError
from fracbp.kernels import updaters
from fracbp.kernels.updaters import tensor_groups
from fracbp.optim import CaputoAdam, CaputoSGD, RuleOptimizer
from fracbp.rules import Adam, Caputo, Momentum, Rule, WeightDecay, chain
from tests.kernels.sample_rules import Formula, History
from tests.optim.factories import Histories, RuleFactory
from tests.optim.helpers import (
    assert_identical,
    clone_params,
    compare_steps,
    create_params,
    run_steps,
    save_and_load,
)


@pytest.mark.parametrize(
    ("rule", "create_reference"),
    [
        (Momentum(0.8, nesterov=True), lambda params: torch.optim.SGD(params, 0.1, 0.8, nesterov=True)),
        (chain(Adam(), WeightDecay(0.2)), lambda params: torch.optim.AdamW(params, 0.1, weight_decay=0.2)),
        (chain(Caputo(0.5), Momentum(0.7)), lambda params: CaputoSGD(params, 0.1, 0.5, momentum=0.7)),
    ],
)
def test_rule_matches_its_optimizer_class_during_a_warm_up_from_zero(rule, create_reference):
    params = create_params(dtype=torch.float64)
    results = []
    for optimizer in (RuleOptimizer(clone_params(params), rule, 0.1), create_reference(params)):
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 5)
        for step in range(5):
            weights = run_steps(optimizer, [step])
            scheduler.step()
        results.append(weights)
    torch.testing.assert_close(*results, rtol=0, atol=1e-13)


def test_fields_are_options_of_plain_types():
    rule = chain(
        Caputo("1/4", np.str_("causal")), Adam(np.float32(0.5)), Formula(lambda g, w, factor: factor * g)
    )
    groups = [{"params": create_params(), "beta2": np.float64(0.9), "factor": torch.tensor(2.0)}]
    optimizer = RuleOptimizer(groups, rule, np.float64(0.1), total_steps=np.int64(7))
    (group,) = save_and_load(optimizer.state_dict())["param_groups"]
    expected = {"lr": 0.1, "total_steps": 7, "factor": 2.0, "alpha": 0.25, "direction": "causal"}
    expected |= {"caputo_eps": None, "beta1": 0.5, "beta2": 0.9, "adam_eps": 1e-8}
    assert {name: group[name] for name in expected} == expected
    assert "formula" not in group


@dataclass(frozen=True)
class RuleWithStepState(Rule):
    def init(self, weights):
        return {"step": torch.zeros_like(weights)}

    def update(self, gradient, weights, state, step):
        return gradient, state


RuleWithLrField = make_dataclass("RuleWithLrField", [("lr", float, 0.1)], bases=(Momentum,), frozen=True)


@pytest.mark.parametrize(
    ("rule", "group", "message"),
    [
        (Momentum, {}, "must be a Rule instance"),
        (Formula(lambda g, w, factor: g.norm()), {}, "one value per weight"),
        (Formula(lambda g, w, factor: g.mul_(factor)), {}, "changes gradient in place"),
        (
            Formula(lambda g, w, factor: g.mean() if factor > 1 else g),
            {"factor": 2.0},
            "one value per weight",
        ),
        (Histories(), {}, "pass total_steps"),
        (Momentum(), {"total_steps": 0}, "^total_steps=0"),
        (Momentum(), {"momentum": 1.5}, "^momentum=1.5"),
        (Momentum(), {"lr": -1}, "^lr=-1"),
        (Formula(lambda g, w, factor: g), {"formula": 1}, "^formula cannot differ"),
        (Formula(lambda g, w, factor: g), {"factor": math}, "^factor=.* cannot be saved"),
        (RuleWithStepState(), {}, "state named step"),
        (RuleWithLrField(), {}, "hyperparameter lr"),
    ],
)
def test_constructor_rejects_an_invalid_rule_or_option_in_one_line(rule, group, message):
    with pytest.raises(UserError, match=message) as error_info:
        RuleOptimizer([{"params": create_params()} | group], rule, 0.1)
    assert "\n" not in str(error_info.value)


def test_weight_range_is_computed_only_if_it_is_read(monkeypatch):
    monkeypatch.delattr(tensor_groups, "all_reduce_range")
    for rule in (Adam(), History(), Caputo(terminal="zero")):
        run_steps(RuleOptimizer(create_params(), rule, 0.1))
    run_steps(CaputoAdam(create_params(), 0.1, alpha=1))
    with pytest.raises(AttributeError, match="all_reduce_range"):
        run_steps(RuleOptimizer(create_params(), Caputo(), 0.1))


@dataclass(frozen=True)
class Bessel(Rule):
    gain: float = 0.5

    def update(self, gradient, weights, state, step):
        return self.gain * gradient * torch.special.i0e(weights), {}


def test_untraceable_rule_runs_and_logs_the_reason_once(caplog):
    params, factory = create_params(shapes=[(updaters.MIN_COMPILED_WEIGHT_COUNT,)]), RuleFactory(Bessel())
    optimizer, oracle = factory(params), factory.create_oracle(params)
    for gain in (0.5, 0.4):
        optimizer.param_groups[0]["gain"] = oracle.options[0]["gain"] = gain
        compare_steps(optimizer, oracle)
    (line,) = caplog.messages
    assert line.startswith("Bessel is not compiled, because it uses i0e")


def test_coefficients_may_be_masks_and_signed_zeros(backend):
    def formula(g, w, factor):
        factor = torch.as_tensor(factor, dtype=g.dtype)
        return torch.where((factor > 1) | (factor < -1), g, torch.copysign(g, factor * 0))

    for factor in (0.5, -0.5, 2.0):
        params, factory = create_params(backend), RuleFactory(Formula(formula, factor))
        compare_steps(factory(params), factory.create_oracle(params), range(1))


def test_a_scheduled_field_of_a_rule_that_needs_plain_floats(backend):
    params, factory = create_params(backend), RuleFactory(History())
    optimizer, oracle = factory(params), factory.create_oracle(params)
    for step in range(3):
        optimizer.param_groups[0]["order"] = oracle.options[0]["order"] = 0.4 + step / 10
        compare_steps(optimizer, oracle, [step])


def test_state_dict_of_another_rule_is_rejected_and_state_is_kept():
    optimizer, reference = (RuleOptimizer(create_params(), Adam(), 0.1) for _ in range(2))
    with pytest.raises(UserError, match="lacks beta1"):
        optimizer.load_state_dict(RuleOptimizer(create_params(), Momentum(), 0.1).state_dict())
    assert_identical(run_steps(optimizer), run_steps(reference))
