"""Factories of the optimizers in the contract tests: the presets, and `RuleOptimizer` with each rule."""

import math
from dataclasses import dataclass, field

import torch

from fracbp import rules
from fracbp.optim import CaputoAdam, CaputoSGD, RuleOptimizer
from fracbp.rules import Adam, Caputo, Grunwald, Momentum, Rule, WeightDecay, chain
from fracbp.rules.fields import get_hyperparameters, replace_rule_fields
from tests.optim.oracles import PresetOracle, RuleOracle

TOTAL_STEPS = 10


@dataclass(frozen=True)
class Histories(Rule):
    """A user rule that reads every attribute of `step`, and whose new state is its old state, shifted."""

    order: float = 0.6
    memory: int = 2

    def init(self, weights):
        zeros = torch.zeros_like(weights)
        return {f"gradient{k}": zeros for k in range(self.memory)} | {
            "previous": weights,
            "previous2": weights,
        }

    def update(self, gradient, weights, state, step):
        gradients = [gradient, *(state[f"gradient{k}"] for k in range(self.memory))]
        direction = sum(g * self.order**k / math.gamma(k + 1) for k, g in enumerate(gradients))
        direction = direction + (state["previous2"] - weights) / (1 + step.greatest - step.least)
        shifted = {f"gradient{k}": gradients[k].detach() for k in range(self.memory)}
        return direction * (1 - step.progress / 2), shifted | {
            "previous": weights,
            "previous2": state["previous"],
        }


@dataclass(frozen=True)
class Delayed(Rule):
    """An untraceable rule: it branches on the count, and stores a mask. Its direction is its old state."""

    gain: float = 0.5

    def init(self, weights):
        return {
            "last": torch.zeros_like(weights),
            "was_positive": torch.zeros_like(weights, dtype=torch.bool),
        }

    def update(self, gradient, weights, state, step):
        direction = state["last"]
        if step.count % 2 == 1:
            direction = torch.where(state["was_positive"], gradient, self.gain * gradient)
        elif step.count > 3:
            direction = gradient * (step.greatest - weights)
        return direction, {"last": gradient, "was_positive": gradient > 0}


@dataclass(frozen=True)
class PresetFactory:
    optimizer: type
    options: dict
    other_options: dict = field(
        default_factory=lambda: {
            "terminal": "range",
            "alpha": 0.3,
            "direction": "anticausal",
            "maximize": True,
        }
    )

    def __call__(self, params, **options):
        return self.optimizer(params, **self.options | options)

    def create_oracle(self, params, options=None):
        return PresetOracle(self.optimizer.__name__, params, options or dict(self.options))


@dataclass(frozen=True)
class RuleFactory:
    rule: Rule

    @property
    def options(self):
        return {"lr": 0.05} | get_hyperparameters(self.rule)

    @property
    def other_options(self):
        return {
            name: value * 0.7
            for name, value in get_hyperparameters(self.rule).items()
            if isinstance(value, float)
        }

    def __call__(self, params, lr=0.05, **options):
        return RuleOptimizer(params, replace_rule_fields(self.rule, options), lr, total_steps=TOTAL_STEPS)

    def create_oracle(self, params, options=None):
        return RuleOracle(self.rule, TOTAL_STEPS, params, options or self.options)


def _create_preset_factory(optimizer, **options):
    return PresetFactory(optimizer, {"lr": 0.05} | options)


PRESETS = {
    "sgd": _create_preset_factory(CaputoSGD, alpha=0.4),
    "sgd-previous": _create_preset_factory(
        CaputoSGD, alpha=0.8, terminal="previous", momentum=0.9, weight_decay=0.01
    ),
    "sgd-zero": _create_preset_factory(CaputoSGD, alpha=1.3, terminal="zero", momentum=0.5, nesterov=True),
    "adam": _create_preset_factory(CaputoAdam, alpha=0.7, direction="causal", eps=0.01, weight_decay=0.01),
    "adam-previous": _create_preset_factory(CaputoAdam, alpha=1.2, terminal="previous"),
}
_BUILT_IN = [cls for cls in vars(rules).values() if isinstance(cls, type) and Rule in cls.__bases__]
FACTORIES = PRESETS | {cls.__name__: RuleFactory(cls()) for cls in _BUILT_IN}
FACTORIES |= {
    "empty-chain": RuleFactory(chain()),
    "chain": RuleFactory(chain(Caputo(0.6, eps=0.01), Momentum(0.5), Adam(), WeightDecay())),
    "variants": RuleFactory(
        chain(Caputo(0.9, terminal="previous", lag=2, final_alpha=0.7), Grunwald(0.3, "full"))
    ),
    "histories": RuleFactory(Histories()),
    "untraceable": RuleFactory(Delayed()),
}
