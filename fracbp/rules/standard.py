"""The rules of ordinary optimizers: Adam, momentum, RMSprop, weight decay and gradient ascent."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fracbp.config import validation
from fracbp.rules.base import Rule, State, Step, tunable


@dataclass(frozen=True)
class Adam(Rule):
    """Adam (Kingma & Ba), as in `torch.optim.Adam`. For a gradient g at step t:

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²
        direction = m / (1 − β₁ᵗ) / (√(v / (1 − β₂ᵗ)) + eps)

    β₁ and β₂ are `beta1` and `beta2`.
    """

    _stored_name = "fracbp.rules.adam.Adam"

    beta1: float = tunable(0.9, 0.5, 0.99)
    beta2: float = tunable(0.999, 0.9, 0.9999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        validation.check_fraction("beta1", self.beta1, or_zero=True)
        validation.check_fraction("beta2", self.beta2, or_zero=True)
        validation.check_positive("eps", self.eps, or_zero=True)

    def init(self, weights: Tensor) -> State:
        return {"exp_avg": torch.zeros_like(weights), "exp_avg_sq": torch.zeros_like(weights)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        mean = self.beta1 * state["exp_avg"] + (1 - self.beta1) * gradient
        square = torch.addcmul(self.beta2 * state["exp_avg_sq"], (1 - self.beta2) * gradient, gradient)
        # A kernel computes these factors once per step. Dividing each weight is several times slower.
        mean_bias = _compute_bias_correction(self.beta1, step.count)
        root_factor = mean_bias * _compute_bias_correction(self.beta2, step.count).rsqrt()
        direction = mean / square.sqrt().mul_(root_factor).add_(self.eps * mean_bias)
        return direction, {"exp_avg": mean, "exp_avg_sq": square}


def _compute_bias_correction(beta: float | Tensor, count: Tensor) -> Tensor:
    """Return 1 − βᵗ as −expm1(t · log β), which does not cancel in float32."""
    if isinstance(beta, Tensor):
        return -torch.expm1(count * beta.log())
    return -torch.expm1(count * (math.log(beta) if beta else -math.inf))


@dataclass(frozen=True)
class Momentum(Rule):
    """Heavy-ball or Nesterov momentum, as in `torch.optim.SGD`. For a gradient g:

        b ← momentum · b + g
        direction = b, or g + momentum · b with `nesterov`

    Example: `Momentum(0.9, nesterov=True)`.
    """

    _stored_name = "fracbp.rules.momentum.Momentum"

    momentum: float = tunable(0.9, 0.5, 0.99)
    nesterov: bool = False

    def __post_init__(self) -> None:
        validation.check_fraction("momentum", self.momentum, or_zero=True)

    def init(self, weights: Tensor) -> State:
        return {"momentum_buffer": torch.zeros_like(weights)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        buffer = self.momentum * state["momentum_buffer"] + gradient
        direction = gradient + self.momentum * buffer if self.nesterov else buffer
        return direction, {"momentum_buffer": buffer}


@dataclass(frozen=True)
class RMSprop(Rule):
    """RMSprop (Tieleman & Hinton), as in `torch.optim.RMSprop`. For a gradient g:

        v ← β₂ v + (1 − β₂) g²
        direction = g / (√v + eps)

    β₂ is `beta2`, which torch calls `alpha`. Example: `chain(RMSprop(0.9), Momentum(0.5))`.
    """

    _stored_name = "fracbp.rules.rmsprop.RMSprop"

    beta2: float = tunable(0.99, 0.9, 0.9999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        validation.check_fraction("beta2", self.beta2, or_zero=True)
        validation.check_positive("eps", self.eps, or_zero=True)

    def init(self, weights: Tensor) -> State:
        return {"square_avg": torch.zeros_like(weights)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        square = self.beta2 * state["square_avg"] + (1 - self.beta2) * gradient * gradient
        return gradient / (square.sqrt() + self.eps), {"square_avg": square}


@dataclass(frozen=True)
class WeightDecay(Rule):
    """Adds a fraction of each weight to its gradient g: direction = g + weight_decay · w.

    `chain(WeightDecay(), Adam())` applies an L2 penalty, and `chain(Adam(), WeightDecay())` is AdamW.
    """

    _stored_name = "fracbp.rules.decay.WeightDecay"

    weight_decay: float = tunable(0.01, 1e-5, 0.1)

    def __post_init__(self) -> None:
        validation.check_positive("weight_decay", self.weight_decay, or_zero=True)

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        return gradient + self.weight_decay * weights, {}


@dataclass(frozen=True)
class Ascent(Rule):
    """Negates the gradient. As the first transform of a chain, it is `torch.optim`'s `maximize`."""

    _stored_name = "fracbp.rules.ascent.Ascent"

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        return -gradient, {}
