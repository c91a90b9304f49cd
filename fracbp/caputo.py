"""Caputo derivatives, and the gains in the step multiplier of `fracbp.rules.Caputo`.

With φ(d) = d^(1−α) / Γ(2−α), a weight moves by w ← w − lr · g · s(w), where

    s(w) = left · φ(w − lower) + right · φ(upper − w)

and (left, right) is (1, 0) for causal, (0, 1) for anti-causal and (k, k) for non-causal.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fracbp.config.optimizer import check_rule
from fracbp.errors import require

__all__ = ["derivative"]


def compute_side_weights(alpha: Any, direction: str, blend: str) -> tuple[Any, Any]:
    """Return the weights (left, right) of the causal and anti-causal parts. `alpha` may be a tensor."""
    if direction == "causal":
        return 1.0, 0.0
    if direction == "anticausal":
        return 0.0, 1.0
    k = 1.0 if blend == "sum" else 0.5
    if blend == "unit_gain":
        k = k / _get_math_module(alpha).sin(alpha * math.pi / 2)
    return k, k


def compute_gains(alpha: Any, direction: str = "causal", blend: str = "unit_gain") -> tuple[Any, Any]:
    """Return the side weights divided by Γ(2−α): the factor of each distance's power in s."""
    left, right = compute_side_weights(alpha, direction, blend)
    math_module = _get_math_module(alpha)
    gamma = math_module.exp(math_module.lgamma(2 - alpha))
    return left / gamma, right / gamma


def _get_math_module(number: Any) -> ModuleType:
    return math if isinstance(number, int | float) else torch


def derivative(
    f: Callable[[Tensor], Tensor],
    t: Tensor | float,
    alpha: float,
    direction: str = "causal",
    lower: float = 0.0,
    upper: float | None = None,
    blend: str = "unit_gain",
    nodes: int = 64,
) -> Tensor:
    """Return the Caputo derivative of order 0 < `alpha` ≤ 1 of the elementwise `f`, at each point of `t`.

        causal       D_l f(t) =  1/Γ(1−α) ∫_lower^t f′(τ) (t−τ)^(−α) dτ
        anticausal   D_r f(t) = −1/Γ(1−α) ∫_t^upper f′(τ) (τ−t)^(−α) dτ
        noncausal    k (D_l f(t) − D_r f(t))

    `direction` selects the formula, and `blend` sets k as in `fracbp.rules.Caputo`. Autograd computes f′.
    Gauss–Jacobi quadrature with `nodes` nodes handles the kernel's singularity. The nodes are concentrated
    near the terminal, where f′ may not be smooth, as for (t − lower)^1.5.
    Example: `derivative(torch.square, 1.0, alpha=0.5)` is 2 / Γ(2.5).
    """
    check_rule(alpha, direction, blend)
    is_float_tensor = isinstance(t, Tensor) and t.is_floating_point()
    points = torch.as_tensor(t, dtype=torch.float64)
    left, right = compute_side_weights(alpha, direction, blend)
    total = torch.zeros_like(points)
    if left:
        require((points >= lower).all(), f"t has a value below lower={lower}: decrease lower")
        total = total + left * _integrate_derivative(f, points, lower, alpha, nodes)
    if right:
        require(upper is not None, f"the {direction} derivative needs an upper terminal: pass upper=")
        assert upper is not None
        require((points <= upper).all(), f"t has a value above upper={upper}: increase upper")
        sign = -1 if direction == "anticausal" else 1
        total = total + sign * right * _integrate_derivative(f, points, upper, alpha, nodes)
    return total.to(t.dtype) if is_float_tensor and isinstance(t, Tensor) else total


def _integrate_derivative(
    f: Callable[[Tensor], Tensor], t: Tensor, terminal: float, alpha: float, nodes: int
) -> Tensor:
    """Return 1/Γ(1−α) times the integral of f′(τ) |t−τ|^(−α) between `t` and `terminal`."""
    if alpha == 1:
        return _compute_gradient(f, t)
    from scipy.special import roots_jacobi  # `fracbp.optim` must not load scipy, on Python 3.12 either

    roots, weights = (torch.from_numpy(a).to(t.device) for a in roots_jacobi(nodes, -alpha, 0))
    # τ = terminal + span·u⁴ for u in [0, 1], and 1 − u⁴ = (1 − u)(1 + u)(1 + u²).
    u = (roots + 1) / 2
    weights = weights * 2 ** (alpha - 1) * 4 * u**3 * ((1 + u) * (1 + u**2)) ** -alpha
    span = t - terminal
    gradients = _compute_gradient(f, terminal + span[..., None] * u**4)
    return span.abs() ** (1 - alpha) * (gradients * weights).sum(-1) / math.gamma(1 - alpha)


def _compute_gradient(f: Callable[[Tensor], Tensor], points: Tensor) -> Tensor:
    return torch.func.grad(lambda x: f(x).sum())(points)
