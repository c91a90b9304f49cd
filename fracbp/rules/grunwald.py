"""Grünwald–Letnikov differences of the gradients over time."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fracbp.config.optimizer import check_grunwald
from fracbp.rules.base import Rule, State, Step, tunable

MAX_FITTED_LAG = 100_000  # the maximum lag to which the coefficients of `memory="full"` are fitted

# The fraction by which each running sum of `memory="full"` decays in a step.
_DECAY_RATES = (0.0, *(-np.expm1(-np.geomspace(0.3 / MAX_FITTED_LAG, 2.5, 14))).tolist(), 1.0)


@dataclass(frozen=True)
class Grunwald(Rule):
    """Computes a fractional difference of order ν of the gradients, which are 0 before the first step.

        direction = Σ cⱼ g(t − j)  for j = 0 … memory,    c₀ = 1,    cⱼ = cⱼ₋₁ (1 − (ν + 1) / j)

    At ν = 0 it is plain SGD. Below 0 it is momentum with a power-law memory, and above 0 it damps
    persistent gradients. Example: `Grunwald(order=0.3, memory="full")`.

    Args:
        order: ν, above −1 and below 1.
        memory: The number of past gradients, with one buffer each; or `full`, for all of them.
            `full` uses 16 buffers, since it approximates the coefficients by 16 decaying exponentials.
    """

    _stored_name = "fracbp.rules.grunwald.Grunwald"

    order: float = tunable(-0.5, -0.9, 0.9)
    memory: int | str = 10

    def __post_init__(self) -> None:
        check_grunwald(self.order, self.memory)

    def init(self, weights: Tensor) -> State:
        if isinstance(self.memory, str):
            return {f"sum{index}": torch.zeros_like(weights) for index in range(len(_DECAY_RATES))}
        return {f"gradient{lag}": torch.zeros_like(weights) for lag in range(1, self.memory + 1)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        if isinstance(self.memory, str):
            return self._update_full_memory(gradient, state)
        return self._update_short_memory(gradient, state, self.memory)

    def _update_short_memory(self, gradient: Tensor, state: State, memory: int) -> tuple[Tensor, State]:
        direction, coefficient, newer = gradient, 1.0, gradient
        next_state = {}
        for lag in range(1, memory + 1):
            past = state[f"gradient{lag}"]
            coefficient = coefficient * (1 - (self.order + 1) / lag)
            direction = direction + coefficient * past
            next_state[f"gradient{lag}"], newer = newer, past
        return direction, next_state

    def _update_full_memory(self, gradient: Tensor, state: State) -> tuple[Tensor, State]:
        direction, next_state = gradient, {}
        sum_weights = _fit_sum_weights(float(self.order))
        for index, (sum_weight, decay_rate) in enumerate(zip(sum_weights, _DECAY_RATES, strict=True)):
            total = state[f"sum{index}"]
            direction = direction + sum_weight * total
            # In float32, `1 - decay_rate` would lose most digits of the smallest rates.
            next_state[f"sum{index}"] = total + (gradient - decay_rate * total)
        return direction, next_state


@lru_cache(maxsize=1024)
def _fit_sum_weights(order: float) -> tuple[float, ...]:
    """Return the weight of each running sum, by least squares on the relative errors of the coefficients.

    Their partial sums are fitted too. For `order` > 0 those decay to 0, and are the response to a constant
    gradient.
    """
    if order == 0:
        return (0.0,) * len(_DECAY_RATES)
    coefficients = np.cumprod(1 - (order + 1) / np.arange(1, MAX_FITTED_LAG + 1))
    partial_sums = 1 + np.cumsum(coefficients)
    lags = np.unique(np.geomspace(1, MAX_FITTED_LAG, 300).round().astype(int))[:, None]
    decays = 1 - np.array(_DECAY_RATES)
    terms = decays ** (lags - 1)
    summed_terms = np.where(decays < 1, (1 - decays**lags) / np.maximum(_DECAY_RATES, 1e-300), lags)

    expected, expected_sums = coefficients[lags - 1], partial_sums[lags - 1]
    matrix = np.concatenate([terms / expected, summed_terms / expected_sums])
    target = np.concatenate([np.ones_like(expected), (expected_sums - 1) / expected_sums])
    scales = np.linalg.norm(matrix, axis=0)
    solution = np.linalg.lstsq(matrix / scales, target)[0][:, 0]
    return tuple((solution / scales).tolist())
