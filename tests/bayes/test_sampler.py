import numpy as np
import pytest
import torch
from scipy import special, stats

from fracbp.bayes import posterior
from fracbp.bayes.hmc import (
    DEGREES_OF_FREEDOM,
    NOISE_MEAN,
    PRIOR_SHAPE,
    Sampler,
    adapt_step_size,
    diagnose_convergence,
)
from fracbp.config.job import HMCSpec
from fracbp.kernels.cpu.dense.networks import CompiledLeapfrog
from tests.bayes.helpers import create_posterior


def sample_chains(model, gibbs, iterations=700, **settings):
    """Return the weights and ln β as [quantities, chains, draws], the mean acceptance and the last state."""
    sampler = Sampler(model, HMCSpec(chains=32, leapfrog_steps=5, **settings))
    rng, draws, acceptance = np.random.default_rng(0), [], []
    chains = sampler.initialize_chains(rng)
    for step in range(iterations):
        chains, transition = sampler.sample_trajectory(chains, rng)
        chains = sampler.sample_precisions(chains, rng) if gibbs else chains
        if step < 150:
            chains = adapt_step_size(chains, transition, sampler.spec.target_acceptance, 1 - step / 150)
        else:
            draws.append(torch.cat([chains.weights, chains.noise.log()], 1))
            acceptance.append(transition.acceptance)
    return torch.stack(draws).permute(2, 1, 0).numpy(), torch.stack(acceptance).mean().item(), chains


def assert_mean(draws, expected, resolution):
    """Assert a mean within four Monte Carlo standard errors, each of which is below `resolution`."""
    error = stats.sem(draws.mean(-1), -1)  # the chains are independent
    assert np.all(error < resolution)
    assert np.all(np.abs(draws.mean((-2, -1)) - expected) < 4 * error)


@pytest.mark.parametrize(("persistence", "target"), [(0.9, 0.85), (0.0, 0.6)])
def test_a_conjugate_linear_posterior_is_recovered(persistence, target):
    model = create_posterior((3, 1), 12)
    model.inputs[1] += 2 * model.inputs[0]
    draws, acceptance, chains = sample_chains(
        model, False, 1200, persistence=persistence, target_acceptance=target
    )
    x, y, beta = model.inputs.T.numpy(), model.targets[0].numpy(), chains.noise[0].item()
    covariance = np.linalg.inv(beta * x.T @ x + np.diag(chains.prior[0, model.group_index]))
    mean, scale = covariance @ x.T @ y * beta, np.sqrt(np.diag(covariance))
    centred = (draws[:-1] - mean[:, None, None]) / scale[:, None, None]
    assert_mean(centred, 0, 0.03)
    assert_mean(centred[:, None] * centred[None], covariance / np.outer(scale, scale), 0.04)
    assert acceptance == pytest.approx(target, abs=0.06)


@pytest.mark.parametrize("noise", ["gaussian", "student"])
def test_the_hierarchical_posterior_matches_quadrature(noise):
    model = create_posterior((1, 1), 10)
    model.targets[0, 0] += 3
    x, y = model.inputs[0].numpy(), model.targets[0].numpy()
    axes = np.linspace(-3, 3, 61), np.linspace(-3, 3, 61), np.linspace(-4, 7, 34)
    slope, bias, log_beta = grid = np.stack(np.meshgrid(*axes, indexing="ij"))
    errors, scale = y - slope[..., None] * x - bias[..., None], np.exp(-log_beta / 2)[..., None]
    distributions = (
        [stats.norm] if noise == "gaussian" else [stats.t(freedom) for freedom in DEGREES_OF_FREEDOM]
    )
    density = special.logsumexp(
        [(law.logpdf(errors / scale) - np.log(scale)).sum(-1) for law in distributions], 0
    )
    # A Gaussian whose precision is Gamma, of mean 1, is Student's t.
    density += stats.t.logpdf(grid[:2], 2 * PRIOR_SHAPE).sum(0)
    density += stats.gamma.logpdf(np.exp(log_beta), PRIOR_SHAPE, scale=NOISE_MEAN / PRIOR_SHAPE) + log_beta
    mass = special.softmax(density)

    draws = sample_chains(model, True, noise=noise)[0]
    assert_mean(draws, (mass * grid).sum((1, 2, 3)), 0.03)
    assert_mean(draws**2, (mass * grid**2).sum((1, 2, 3)), 0.1)


@pytest.mark.parametrize("classes", [False, True])
def test_leapfrog_is_reversible_and_of_second_order_in_any_chunks(classes, monkeypatch):
    monkeypatch.setattr(posterior, "compute_chunk_size", lambda values, device: 7)
    model, errors = create_posterior((3, 4, 4, 2), 20, classes=classes, per_input=True), []
    for count in (20, 40):
        sampler, rng = Sampler(model, HMCSpec(leapfrog_steps=count)), np.random.default_rng(0)
        start = sampler.sample_precisions(sampler.initialize_chains(rng), rng)
        fixed = (
            sampler.compute_step_sizes(start.precisions) / count,
            start.prior[:, model.group_index],
            start.noise[:, :, None] * start.scales,
        )
        weights, momentum = (
            value.clone() for value in sampler.leapfrog(start.weights, start.momentum, *fixed)
        )
        end = start._replace(
            weights=weights, momentum=momentum, losses=torch.cat(list(model.compute_losses(weights)), 2)
        )
        errors.append(sampler.compute_hamiltonian(end) - sampler.compute_hamiltonian(start))
        torch.testing.assert_close(sampler.leapfrog(weights, -momentum, *fixed)[0], start.weights)
    torch.testing.assert_close(errors[0], 4 * errors[1], rtol=0.05, atol=0)


@pytest.mark.parametrize("classes", [False, True])
def test_compiled_trajectories_follow_torchs_in_float64_on_any_number_of_threads(classes):
    exact = create_posterior((3, 9, 4, 2), 600, classes=classes, per_input=True)
    rounded = posterior.Posterior(
        exact.network, exact.inputs.T.float(), exact.targets.T.float(), classes, True
    )
    spec, rng = HMCSpec(chains=5, leapfrog_steps=12), np.random.default_rng(0)
    sampler = Sampler(exact, spec)
    start = sampler.sample_precisions(sampler.initialize_chains(rng), rng)
    steps, noise = sampler.compute_step_sizes(start.precisions) / 10, start.noise[:, :, None] * start.scales
    arguments = start.weights, start.momentum, steps, start.prior[:, exact.group_index], noise
    integrators = [Sampler(rounded, spec, threads).leapfrog for threads in (1, 3)]
    assert all(isinstance(integrator, CompiledLeapfrog) for integrator in integrators)
    single_threaded, multi_threaded = (integrate(*arguments) for integrate in integrators)
    torch.testing.assert_close(
        single_threaded, sampler.leapfrog(*arguments), rtol=1e-4, atol=1e-4, check_dtype=False
    )
    assert all(map(torch.equal, single_threaded, multi_threaded))


def test_diagnostics_distinguish_mixed_separated_and_constant_chains():
    mixed = np.random.default_rng(0).normal(size=(4, 200))
    r_hat, effective = diagnose_convergence(
        np.stack([mixed, mixed + np.arange(4)[:, None], np.ones((4, 200))])
    )
    assert r_hat[0] < 1.02 < 1.3 < r_hat[1] < r_hat[2]
    assert effective[0] > 500 and effective[1] < 20
