import math

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from torch.utils.data import DataLoader, TensorDataset

from fracbp.bayes import evidence, posterior
from fracbp.bayes.curvature import RowSpace, WeightSpace
from fracbp.bayes.prediction import Ensemble, moderate_softmax
from tests.bayes.helpers import build_module, create_posterior


def train_fit(model, steps, restarts=1):
    fit = evidence.initialize_fit(model, restarts, np.random.default_rng(0))
    for step in range(steps):
        fit = evidence.advance_fit(fit, step)
    return fit


def converge_to_mode(fit):
    """Optimise the weights with the precisions fixed."""
    for _ in range(30):
        fit = evidence.advance_fit(fit, 0)
    return fit


def get_conditional_evidence(fit):
    return (fit.gaussian.log_likelihood + fit.gaussian.log_occam).item()


def compute_linear_evidence(model, prior, noise):
    """With the weights integrated out, each output is Gaussian."""
    x = model.inputs.T.numpy()
    signal = x / np.append([prior[0]] * (x.shape[1] - 1), prior[1]) @ x.T
    return sum(
        multivariate_normal.logpdf(y, cov=signal + np.eye(len(x)) / beta)
        for y, beta in zip(model.targets.numpy(), noise, strict=True)
    )


@pytest.mark.parametrize(("sizes", "rows"), [((4, 1), 40), ((4, 3), 40), ((30, 1), 10), ((30, 2), 10)])
def test_linear_evidence_matches_the_closed_form(sizes, rows):
    fit = train_fit(create_posterior(sizes, rows), 0)
    prior, noise = (
        torch.tensor([[2.0, 0.3]]).double(),
        torch.tensor([[7.0, 0.5, 40.0]]).double()[:, : sizes[1]],
    )
    fit = converge_to_mode(evidence.Fit(fit.posterior, fit.state._replace(prior=prior, noise=noise)))
    assert isinstance(fit.curvature, RowSpace if rows == 10 else WeightSpace)
    expected = compute_linear_evidence(fit.posterior, prior[0].numpy(), noise[0].numpy())
    assert get_conditional_evidence(fit) == pytest.approx(expected, abs=1e-8, rel=0)


def test_reestimation_maximises_the_linear_evidence_with_a_noise_for_each_output():
    model = create_posterior((3, 2), 30)
    model.targets += 1 + model.inputs[:2] * torch.tensor([[0.5], [2.0]])
    state = train_fit(model, 200).state
    best = minimize(lambda logs: -compute_linear_evidence(model, *np.split(np.exp(logs), 2)), np.zeros(4))
    np.testing.assert_allclose(torch.cat([state.prior[0], state.noise[0]]), np.exp(best.x), rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("sizes", "rows", "classes"),
    [
        ((3, 5, 1), 60, False),
        ((3, 5, 3), 60, False),
        ((3, 4, 4, 2), 60, False),
        ((4, 12, 1), 20, False),
        ((3, 5, 3), 60, True),
    ],
)
def test_evidence_and_variance_match_laplace_torch(sizes, rows, classes):
    from laplace import Laplace
    from laplace.curvature import GGNInterface  # the default backend rounds through float32
    from laplace.likelihoods import GaussianLikelihood

    model = create_posterior(sizes, rows, classes=classes)
    fit = train_fit(model, 25)
    state, x, y = fit.state, model.inputs[:-1].T, model.targets.T
    likelihood = "classification" if classes else GaussianLikelihood(sigma_noise=state.noise[0].rsqrt())
    module = build_module(model.network, state.weights[0])
    oracle = Laplace(module, likelihood, "all", "full", prior_precision=state.prior[0], backend=GGNInterface)
    oracle.fit(DataLoader(TensorDataset(x, y.argmax(1) if classes else y), batch_size=rows))
    assert get_conditional_evidence(fit) == pytest.approx(
        oracle.log_marginal_likelihood().item(), abs=1e-6, rel=0
    )

    _, covariance = fit.gaussian.covariance.compute_output_covariance(
        model.network, state.weights, model.inputs
    )
    expected = oracle.functional_variance(oracle.backend.jacobians(x)[0])
    torch.testing.assert_close(covariance[0], expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("classes", [False, True])
def test_weight_space_and_row_space_agree_in_any_chunks(classes, monkeypatch):
    model = create_posterior((5, 14, 2), 45, classes=classes, per_input=True)
    state = train_fit(model, 20, restarts=2).state
    whole = WeightSpace(model, state.weights, state.noise)
    expected = evidence.fit_gaussian(model, state, whole)
    monkeypatch.setattr(posterior, "compute_chunk_size", lambda values, device: 7)
    for space in (WeightSpace, RowSpace):
        curvature = space(model, state.weights, state.noise)
        torch.testing.assert_close(evidence.fit_gaussian(model, state, curvature)[1:], expected[1:])
        torch.testing.assert_close(
            evidence.update_weights(model, state, curvature), evidence.update_weights(model, state, whole)
        )


@pytest.mark.parametrize("activation", ["tanh", "sigmoid", "relu"])
def test_no_step_increases_the_energy(activation):
    model = create_posterior((3, 6, 2), 50, activation)
    fit, energies = train_fit(model, 0, restarts=4), []
    for _ in range(25):
        weights, _, prior, noise, _ = fit.state
        energies.append(
            model.compute_energy(weights, model.compute_misfit(weights), posterior.Precisions(prior, noise))
        )
        fit = evidence.advance_fit(fit, 0)
    assert (torch.stack(energies).diff(dim=0) <= 1e-9).all()
    assert (energies[-1] < energies[0] / 2).all()


def test_failed_restart_does_not_affect_others():
    model = create_posterior((2, 3, 1), 30)
    healthy = train_fit(model, 0, restarts=2)
    weights = healthy.state.weights.clone()
    weights[0, 0] = math.nan
    mixed = evidence.Fit(model, healthy.state._replace(weights=weights, misfit=model.compute_misfit(weights)))
    for step in range(20):
        healthy, mixed = evidence.advance_fit(healthy, step), evidence.advance_fit(mixed, step)
    assert mixed.gaussian.log_evidence[0] == -math.inf
    torch.testing.assert_close(mixed.gaussian.log_evidence[1], healthy.gaussian.log_evidence[1])


def test_moderation_is_close_to_the_average_softmax_and_ignores_a_common_shift():
    logits = torch.tensor([2.0, 0.0, -1.0]).double()
    root = torch.tensor([[1.5, 0, 0], [0.5, 1, 0], [0, -1, 1]]).double()
    draws = torch.randn(200_000, 3, generator=torch.Generator().manual_seed(0)).double()
    average = (logits + draws @ root.T).softmax(1).mean(0)
    actual = moderate_softmax(logits.view(1, 3, 1), (root @ root.T + 50).view(1, 1, 3, 3)).flatten()
    assert (actual - average).abs().max() < 0.04 < (logits.softmax(0) - average).abs().max() / 3


@pytest.mark.parametrize("freedom", [None, torch.tensor([[4.0], [10.0]])])
def test_a_mixtures_moments_are_those_of_its_density(freedom):
    model = create_posterior((2, 3, 1), 5)
    weights = train_fit(model, 0, restarts=2).state.weights
    noise, proportions = torch.tensor([[4.0], [25.0]]), torch.tensor([0.3, 0.7]).double()
    ensemble = Ensemble(model.network, weights, noise, proportions, freedom=freedom)
    [mixture] = ensemble.iterate_mixtures(model.inputs.T[:1])
    y = torch.linspace(-150, 150, 30_001, dtype=torch.float64)
    mass = mixture.compute_log_density(y[None]).exp() * (y[1] - y[0])
    assert mass.sum() == pytest.approx(1, abs=1e-6)
    assert (mass @ y).item() == pytest.approx(mixture.compute_mean().item(), abs=1e-6)
    assert (mass @ (y - mass @ y) ** 2).sqrt().item() == pytest.approx(mixture.compute_std().item(), rel=1e-4)
