"""The built-in rules against torch.optim and the formulas, and the checks of a user's rule."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.special import binom

from fracbp.errors import UserError
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, RMSprop, Rule, Step, WeightDecay, chain, tunable
from fracbp.rules.analysis import _probe_elementwise, analyze_rule
from fracbp.rules.contract import _check_steps, check_contract
from fracbp.rules.fields import (
    get_float_fields,
    get_hyperparameters,
    get_rule_structure,
    replace_float_fields,
    replace_rule_fields,
)

BUILT_IN = [
    Caputo(),
    Caputo(0.5, "causal", eps=0.1),
    Caputo(1, "anticausal"),
    Caputo(1.4, terminal="zero"),
    Caputo(0.7, terminal="previous"),
    Caputo(0.7, terminal="previous", lag=3),
    Caputo(0.5, final_alpha=1),
    Grunwald(0.3, 4),
    Momentum(0.5, nesterov=True),
    Adam(),
    RMSprop(),
    WeightDecay(),
]


def create_step(weights, count=1):
    return Step(torch.tensor(count, dtype=weights.dtype), 10, weights.amin, weights.amax)


@pytest.mark.parametrize(
    ("rule", "optimizer"),
    [
        (chain(), torch.optim.SGD),
        (Momentum(0.8), partial(torch.optim.SGD, momentum=0.8)),
        (
            chain(WeightDecay(0.1), Momentum(0.8, nesterov=True)),
            partial(torch.optim.SGD, momentum=0.8, nesterov=True, weight_decay=0.1),
        ),
        (Adam(0.8, 0.9, 1e-3), partial(torch.optim.Adam, betas=(0.8, 0.9), eps=1e-3)),
        (chain(Adam(), WeightDecay(0.2)), partial(torch.optim.AdamW, weight_decay=0.2)),
        (chain(RMSprop(0.9), Momentum(0.5)), partial(torch.optim.RMSprop, alpha=0.9, momentum=0.5)),
    ],
)
def test_rule_matches_torch_optim(rule, optimizer):
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(7, generator=generator, dtype=torch.float64)
    reference = weights.clone()
    optimizer, state = optimizer([reference], lr=0.1), rule.init(weights)
    for count in range(1, 11):
        reference.grad = torch.randn(7, generator=generator, dtype=torch.float64)
        direction, state = rule.update(reference.grad, weights, state, create_step(weights, count))
        weights = weights - 0.1 * direction
        optimizer.step()
    torch.testing.assert_close(weights, reference, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    ("rule", "multiplier"),
    [
        (Caputo(0.5, "causal"), lambda w: (w + 1) ** 0.5 / math.gamma(1.5)),
        (Caputo("1/4", "anticausal", eps=0.1), lambda w: (2.1 - w) ** 0.75 / math.gamma(1.75)),
        (Caputo(0.5), lambda w: ((w + 1) ** 0.5 + (2 - w) ** 0.5) / math.sqrt(2) / math.gamma(1.5)),
        (Caputo(1, blend="sum"), lambda w: 2),
        (Caputo(1.5, terminal="zero"), lambda w: (abs(w) + 0.01) ** -0.5 / math.gamma(0.5)),
        (Caputo(0.5, terminal="previous"), lambda w: 1),
    ],
)
def test_caputo_follows_its_formula(rule, multiplier):
    weights = torch.tensor([-1, 0, 0.3, 2], dtype=torch.float64)
    direction, _ = rule.update(torch.full_like(weights, 3), weights, rule.init(weights), create_step(weights))
    assert direction.tolist() == pytest.approx([3 * multiplier(w) for w in weights.tolist()], rel=1e-12)


@pytest.mark.parametrize("rule", [Caputo(), Caputo(0.5, "causal"), Caputo(0.5, blend="sum", eps=0.1)])
def test_gradient_is_unscaled_if_all_weights_are_equal(rule):
    weights = torch.zeros(3)
    direction, _ = rule.update(torch.arange(3.0), weights, {}, create_step(weights))
    assert direction.tolist() == [0, 1, 2]


@pytest.mark.parametrize("rule", BUILT_IN, ids=repr)
def test_built_in_rules_satisfy_the_contract_and_accept_tensor_fields(rule):
    _check_steps(rule)
    assert _probe_elementwise(rule)
    assert analyze_rule(rule).accepts_tensor_fields


def compute_directions(rule, gradients, weights=None):
    weights = torch.zeros_like(gradients) if weights is None else weights
    state, actual = rule.init(weights[0]), []
    for count, (gradient, step_weights) in enumerate(zip(gradients, weights, strict=True), 1):
        direction, state = rule.update(gradient, step_weights, state, create_step(step_weights, count))
        actual.append(direction)
    return torch.stack(actual).double().numpy(), state


def compute_direct_sum(order, memory, gradients):
    lags = np.arange(memory + 1)
    return lfilter((-1.0) ** lags * binom(order, lags), 1, gradients.double().numpy(), axis=0)


@pytest.mark.parametrize("order", [-0.9, -0.3, 0, 0.5])
@pytest.mark.parametrize("memory", [7, np.int64(7)], ids=["int", "numpy"])
def test_grunwald_with_short_memory_matches_the_direct_sum(order, memory):
    gradients = torch.randn(30, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    actual, _ = compute_directions(Grunwald(order, memory), gradients)
    np.testing.assert_allclose(actual, compute_direct_sum(order, 7, gradients), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(("order", "dtype"), [(-0.9, torch.float32), (0.9, torch.float64)])
def test_the_full_memory_follows_the_sum_over_all_steps_in_sixteen_buffers(order, dtype):
    """The three gradients are noise, a constant and an impulse."""
    steps = 10_000
    noise = torch.randn(steps, generator=torch.Generator().manual_seed(0))
    gradients = torch.stack([noise, torch.ones(steps), torch.arange(steps) == 0], 1).to(dtype)
    actual, state = compute_directions(Grunwald(order, "full"), gradients)
    expected = compute_direct_sum(order, steps, gradients)
    assert np.linalg.norm(actual[:, 0] - expected[:, 0]) < 0.01 * np.linalg.norm(expected[:, 0])
    np.testing.assert_allclose(actual[:, 1:], expected[:, 1:], rtol=0.01)
    assert len(state) == 16


def test_previous_terminal_is_lag_steps_old():
    weights = torch.arange(6.0, dtype=torch.float64)[:, None] ** 2
    actual, _ = compute_directions(Caputo(0.5, terminal="previous", lag=3), torch.ones_like(weights), weights)
    expected = [1, 1, 1, *(math.sqrt(distance) / math.gamma(1.5) for distance in (9, 15, 21))]
    assert actual[:, 0] == pytest.approx(expected)


def test_scheduled_order_matches_the_constant_orders():
    weights = torch.tensor([[-1, 0.3, 2]] * 10, dtype=torch.float64)
    scheduled, _ = compute_directions(Caputo(0.2, final_alpha=1), torch.ones_like(weights), weights)
    halfway, _ = compute_directions(Caputo(0.6), torch.ones_like(weights), weights)
    assert scheduled[4] == pytest.approx(halfway[0])
    assert scheduled[9] == pytest.approx([1, 1, 1])


def test_chain_prefixes_only_ambiguous_field_names():
    rule = chain(Caputo(), chain(Adam(), Momentum()))
    assert {"alpha", "caputo_eps", "adam_eps", "momentum"} <= get_hyperparameters(rule).keys()
    changed = replace_rule_fields(rule, {"adam_eps": 0.1, "alpha": 0.5})
    assert changed == chain(Caputo(0.5), Adam(eps=0.1), Momentum())
    with pytest.raises(UserError, match="no hyperparameter beta: its hyperparameters are alpha, direction"):
        replace_rule_fields(rule, {"beta": 1})


def test_only_float_fields_may_differ_within_a_structure():
    assert (
        get_rule_structure(Caputo(1))
        == get_rule_structure(Caputo(0.5))
        != get_rule_structure(Caputo(0.5, "causal"))
    )
    rule = chain(Momentum(0), Adam())
    assert get_float_fields(rule) == [0, 0.9, 0.999, 1e-8]
    assert replace_float_fields(rule, [0.1, 0.2, 0.3, 0.4]) == chain(Momentum(0.1), Adam(0.2, 0.3, 0.4))


def create_rule(function):
    @dataclass(frozen=True)
    class CustomRule(Rule):
        size: float = tunable(0.5, 0, 1)

        def init(self, weights):
            return {"mean": torch.zeros_like(weights)}

        def update(self, gradient, weights, state, step):
            return function(self, gradient, state, step)

    return CustomRule()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, g, state, step: (g.mul_(2), state), "changes gradient in place"),
        (lambda self, g, state, step: (state["mean"].add_(g), state), r"changes state\['mean'\] in place"),
        (lambda self, g, state, step: (g + torch.randn_like(g), state), "no random numbers"),
        (lambda self, g, state, step: g, "direction and the next state"),
        (lambda self, g, state, step: (g.flatten(), state), r"has the shape \(6,\)"),
        (lambda self, g, state, step: (g, {}), "make them the same"),
        (
            lambda self, g, state, step: (g, {"mean": g.mean()}),
            r"'mean' in the shape \(\), and init in \(2, 3\)",
        ),
        (lambda self, g, state, step: (g, {"mean": 0.0}), "'mean' is not a tensor"),
    ],
)
def test_rule_that_violates_the_contract_is_rejected(function, message):
    before = torch.get_rng_state()
    with pytest.raises(UserError, match=message):
        check_contract(chain(Caputo(), create_rule(function)))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("function", "is_elementwise"),
    [
        (lambda g, step: g / g.norm(), False),
        (lambda g, step: g - g.mean(1, keepdim=True), False),
        (lambda g, step: g * (1000 / g.norm()).clamp_max(1), False),
        (lambda g, step: g.flip(0) if step.count > 50 else g, False),
        (lambda g, step: g * (g.ndim > 1), False),
        (lambda g, step: g * (g.ndim != 4), False),
        (lambda g, step: g * (g.numel() > 1000), False),
        (lambda g, step: g.dot(g) * g, False),
        (lambda g, step: g.view(-1, 32).softmax(1).view_as(g), False),
        (lambda g, step: g.tanh() * step.greatest, True),
        (lambda g, step: g if step.count > 50 else -g, True),
        (lambda g, step: g.float().exp2().sin() + torch.ones(g.shape), True),
        (lambda g, step: g.t().sign().t() * g.new_tensor(2), True),
    ],
)
def test_analysis_observes_whether_a_rule_is_elementwise(function, is_elementwise):
    rule = chain(Caputo(), create_rule(lambda self, g, state, step: (function(g, step), state)))
    check_contract(rule)
    assert analyze_rule(rule).is_elementwise == is_elementwise


def test_hyperparameters_outside_a_dataclass_are_rejected():
    class NotADataclass(Rule):
        size: float = 0.5

    with pytest.raises(UserError, match="@dataclass"):
        check_contract(NotADataclass())


def test_rule_that_needs_plain_floats_is_accepted_and_detected():
    rule = create_rule(lambda self, g, state, step: (g / math.gamma(self.size), state))
    check_contract(rule)
    assert not analyze_rule(rule).accepts_tensor_fields
