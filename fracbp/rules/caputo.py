"""The Caputo rule, which scales each gradient by a fractional step multiplier."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fracbp.caputo import compute_gains
from fracbp.config import validation
from fracbp.config.optimizer import check_rule, check_variants, get_default_eps
from fracbp.rules.base import Rule, State, Step, tunable


@dataclass(frozen=True)
class Caputo(Rule):
    """Scales each gradient by a step multiplier s(w). With φ(d) = (d + eps)^(1−α) / Γ(2−α):

        terminal   direction    s(w)
        range      causal       φ(w − least)
        range      anticausal   φ(greatest − w)
        range      noncausal    k · (φ(w − least) + φ(greatest − w))
        zero                    φ(|w|)
        previous                φ(|w − w `lag` steps back|), and 1 in the first `lag` steps

    `least` and `greatest` are the minimum and maximum weight. If they are equal, s = 1.
    Example: `Caputo(alpha=0.5, direction="causal")`.

    Args:
        alpha: The order α: 0 < α ≤ 1 for `range`, else 0 < α < 2.
        direction: `noncausal`, `causal` or `anticausal`. It applies only to `range`.
        blend: k is 1 / (2 sin(απ/2)) for `unit_gain`, 1 for `sum` and 1/2 for `mean`.
        terminal: `range`, `zero` or `previous`.
        eps: Added to each distance. The default is 0 for `range`; else 1e-8, or 1e-2 where α > 1.
        lag: The age of the `previous` terminal, in steps.
        final_alpha: If given, the order changes linearly from `alpha` to `final_alpha` during training.
    """

    _stored_name = "fracbp.rules.caputo.Caputo"

    alpha: float = tunable(2 / 9, 1 / 9, 1.0)
    direction: str = "noncausal"
    blend: str = "unit_gain"
    terminal: str = "range"
    eps: float | None = None
    lag: int = 1
    final_alpha: float | None = None

    def __post_init__(self) -> None:
        for name in ("alpha", "final_alpha"):
            if isinstance(getattr(self, name), str):
                object.__setattr__(self, name, validation.parse_fraction(name, getattr(self, name)))
        check_rule(self.alpha, self.direction, self.blend, self.terminal, self.eps)
        check_variants(self.terminal, self.lag, self.final_alpha)

    def init(self, weights: Tensor) -> State:
        return {name: torch.full_like(weights, math.nan) for name in self._get_history_keys()}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        alpha = self.get_order(step)
        if self.terminal == "range":
            return self._compute_range_multiplier(weights, alpha, step).mul_(gradient), {}
        if self.terminal == "zero":
            return gradient * self._compute_multiplier(weights.abs(), alpha), {}
        keys = self._get_history_keys()
        *newer, terminal = (state[key] for key in keys)
        multiplier = torch.where(
            terminal.isnan(), 1.0, self._compute_multiplier((weights - terminal).abs(), alpha)
        )
        return gradient * multiplier, dict(zip(keys, [weights, *newer], strict=True))

    def get_order(self, step: Step) -> float | Tensor:
        if self.final_alpha is None:
            return self.alpha
        return self.alpha + (self.final_alpha - self.alpha) * step.progress.clamp_max(1)

    def _get_history_keys(self) -> list[str]:
        """Return the state keys of the weights from 1, 2, … `lag` steps ago."""
        if self.terminal != "previous":
            return []
        return ["previous", *(f"previous{lag}" for lag in range(2, self.lag + 1))]

    def _compute_range_multiplier(self, weights: Tensor, alpha: float | Tensor, step: Step) -> Tensor:
        distances = []
        if self.direction != "anticausal":
            distances.append(weights - step.least)
        if self.direction != "causal":
            distances.append(step.greatest - weights)
        if self.eps is not None:
            distances = [distance + self.eps for distance in distances]

        # If `least == greatest`, each power becomes 1 and the gains sum to 1.
        has_range = (step.greatest - step.least).sign()
        exponent = has_range * (1 - alpha)
        left, right = compute_gains(alpha, self.direction, self.blend)
        gain = right if self.direction == "anticausal" else left
        uniform_gain = 1 / len(distances)
        gain = uniform_gain + has_range * (gain - uniform_gain)
        first, *others = (_compute_power(distance, exponent) for distance in distances)
        return reduce(Tensor.add_, others, first).mul_(gain)

    def _compute_multiplier(self, distance: Tensor, alpha: float | Tensor) -> Tensor:
        eps = _compute_default_eps(alpha) if self.eps is None else self.eps
        gain, _ = compute_gains(alpha)
        return gain * _compute_power(distance + eps, 1 - alpha)


def _compute_default_eps(alpha: float | Tensor) -> float | Tensor:
    if isinstance(alpha, int | float):
        return get_default_eps(alpha, "zero")
    below, above = (torch.full_like(alpha, get_default_eps(order, "zero")) for order in (0.5, 1.5))
    return torch.where(alpha <= 1, below, above)


def _compute_power(distance: Tensor, exponent: Tensor | float) -> Tensor:
    """Raise `distance` in place, several times faster than `pow`. The clamp gives 0^0 = 1, not NaN."""
    return distance.log2_().clamp_min_(-1e30).mul_(exponent).exp2_()
