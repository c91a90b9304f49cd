"""Update rules. Each is defined once, for the engine, `RuleOptimizer` and the compiled kernels."""

from fracbp.rules.base import Rule, State, Step, chain, tunable
from fracbp.rules.caputo import Caputo
from fracbp.rules.grunwald import Grunwald
from fracbp.rules.standard import Adam, Momentum, RMSprop, WeightDecay

__all__ = [
    "Adam",
    "Caputo",
    "Grunwald",
    "Momentum",
    "RMSprop",
    "Rule",
    "State",
    "Step",
    "WeightDecay",
    "chain",
    "tunable",
]
