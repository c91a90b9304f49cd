"""The derivatives against closed forms and adaptive quadrature, and the multiplier against its formula."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special

from fracbp.caputo import derivative
from fracbp.config.optimizer import BLENDS, DIRECTIONS
from fracbp.errors import UserError
from fracbp.rules import Caputo, Step

ORDERS = [0.01, 1 / 9, 0.5, 8 / 9, 0.999, 1]
LOWER, UPPER = -0.5, 2.0
T = torch.linspace(LOWER + 0.01, UPPER - 0.01, 9, dtype=torch.float64)


def assert_close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), rtol=0, atol=tolerance)


def differentiate_power(distance, p, alpha):
    return math.gamma(p + 1) / math.gamma(p + 1 - alpha) * distance ** (p - alpha)


@pytest.mark.parametrize("alpha", ORDERS)
@pytest.mark.parametrize("p", [1, 1.1, 1.5, 2, 3, 4.7])
def test_powers_of_the_distance_to_the_terminal(p, alpha):
    assert_close(
        derivative(lambda t: (t - LOWER) ** p, T, alpha, "causal", LOWER),
        differentiate_power(T - LOWER, p, alpha),
    )
    actual = derivative(lambda t: (UPPER - t) ** p, T, alpha, "anticausal", LOWER, UPPER)
    assert_close(actual, differentiate_power(UPPER - T, p, alpha))


@pytest.mark.parametrize("alpha", ORDERS)
def test_square_root_whose_slope_is_infinite_at_the_terminal(alpha):
    assert_close(derivative(torch.sqrt, T - LOWER, alpha), differentiate_power(T - LOWER, 0.5, alpha))
    # Away from 0, float64 cannot represent nodes as close to the terminal.
    assert_close(
        derivative(lambda t: (t - LOWER).sqrt(), T, alpha, lower=LOWER),
        differentiate_power(T - LOWER, 0.5, alpha),
        1e-7,
    )


@pytest.mark.parametrize("alpha", ORDERS)
@pytest.mark.parametrize("blend", BLENDS)
def test_noncausal_derivative_of_a_parabola(blend, alpha):
    # t² = d² + 2·lower·d + constant in d = t − lower, and d² − 2·upper·d + constant in d = upper − t.
    causal = differentiate_power(T - LOWER, 2, alpha) + 2 * LOWER * differentiate_power(T - LOWER, 1, alpha)
    anticausal = differentiate_power(UPPER - T, 2, alpha) - 2 * UPPER * differentiate_power(
        UPPER - T, 1, alpha
    )
    k = {"unit_gain": 1 / (2 * math.sin(alpha * math.pi / 2)), "sum": 1, "mean": 0.5}[blend]
    assert_close(
        derivative(torch.square, T, alpha, "noncausal", LOWER, UPPER, blend), k * (causal - anticausal)
    )


@pytest.mark.parametrize("alpha", ORDERS[:-1])
def test_exponential(alpha):
    t = np.array([0.1, 1, 3])
    assert_close(derivative(torch.exp, torch.tensor(t), alpha), np.exp(t) * special.gammainc(1 - alpha, t))


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.floats(0.05, 0.95), st.floats(-0.4, 1.9), st.floats(0.1, 5))
def test_sine_against_adaptive_quadrature(alpha, t, omega):
    def compute_integral(start, end, singular):
        value, _ = integrate.quad(
            lambda x: omega * math.cos(omega * x), start, end, weight="alg", wvar=singular
        )
        return value / math.gamma(1 - alpha)

    expected = {
        "causal": compute_integral(LOWER, t, (0, -alpha)),
        "anticausal": -compute_integral(t, UPPER, (-alpha, 0)),
    }
    for direction, value in expected.items():
        assert_close(derivative(lambda x: (omega * x).sin(), t, alpha, direction, LOWER, UPPER), value)


def test_unit_gain_has_the_first_derivatives_phase_and_gain_omega_to_the_alpha():
    # Terminals at whole periods, where f′ = 0: the truncation error decays as distance^(−1−α).
    t, half_width = torch.tensor([0.3, 1.0], dtype=torch.float64), 20 * math.pi
    actual = derivative(lambda x: (2 * x).cos(), t, 0.6, "noncausal", -half_width, half_width, nodes=400)
    assert_close(actual, -(2**0.6) * (2 * t).sin(), 0.05)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_constant_has_no_derivative(direction):
    assert_close(derivative(lambda t: 0 * t + 4, T, 0.5, direction, LOWER, UPPER), 0 * T)


def test_derivative_is_zero_at_its_terminal_and_keeps_shape_and_dtype():
    actual = derivative(torch.exp, torch.zeros(2, 3), 0.5)
    assert (actual.shape, actual.dtype, actual.abs().max()) == ((2, 3), torch.float32, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 0}, "alpha"),
        ({"alpha": 1.5}, "alpha"),
        ({"direction": "up"}, "direction"),
        ({"blend": "half"}, "blend"),
        ({"lower": 2}, "below lower"),
        ({"direction": "anticausal"}, "pass upper"),
        ({"direction": "noncausal", "upper": 0.5}, "above upper"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises(UserError, match=message):
        derivative(torch.exp, 1.0, **{"alpha": 0.5} | options)


def compute_multiplier(rule, state):
    step = Step(torch.tensor(2.0), None, lambda: T.new_tensor(LOWER), lambda: T.new_tensor(UPPER))
    return rule.update(torch.ones_like(T), T, state, step)[0]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("alpha", ORDERS)
def test_the_multiplier_is_the_derivative_of_the_identity(alpha, direction):
    expected = derivative(lambda t: t, T, alpha, direction, LOWER, UPPER).abs()
    assert_close(compute_multiplier(Caputo(alpha, direction), {}), expected)


@pytest.mark.parametrize("alpha", [0.3, 1, 1.7])
def test_the_multiplier_from_a_point(alpha):
    assert_close(
        compute_multiplier(Caputo(alpha, terminal="zero", eps=0.01), {}),
        differentiate_power(T.abs() + 0.01, 1, alpha),
    )
    from_previous = compute_multiplier(Caputo(alpha, terminal="previous", eps=0.01), {"previous": T / 3})
    assert_close(from_previous, differentiate_power(T.abs() * 2 / 3 + 0.01, 1, alpha))
