"""The evidence framework (`optimizer=evidence`): find the posterior's mode, and fit a Gaussian there.

With groups g of W_g weights, N rows, E_g = ½ Σ w² and A the Gauss–Newton Hessian:

    γ_g = W_g − α_g tr_g A⁻¹        α_g ← γ_g / (2 E_g)        β ← (N − γ) / (2 E_D)
    ln evidence = ln likelihood + [½ Σ W_g ln α_g − Σ α_g E_g − ½ ln det A]

The bracket is the log Occam factor. Each output has its own β, and its own part of γ.
The symmetry term ln H! + H ln 2 of H hidden units is omitted, because it would reward duplicate units.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.bayes.curvature import Covariance, Curvature, compute_curvature
from fracbp.bayes.posterior import Posterior, Precisions
from fracbp.bayes.prediction import Ensemble
from fracbp.bayes.trainer import MAX_BYTES, BayesTraining, group_trials, validate_train_spec  # noqa: F401
from fracbp.config.job import EvidenceSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.engine.cost_model import count_training_rows, count_weights, find_max_width, get_layer_sizes
from fracbp.errors import require

PRIOR_RANGE = (1e-4, 1e4)
NOISE_RANGE = (1e-2, 1e6)  # noise-free targets would send β to infinity
INITIAL_PRIOR, INITIAL_NOISE = 0.5, 50.0
FIRST_ESTIMATE_STEP, ESTIMATE_INTERVAL = 15, 3

# Each step tries these fractions of the Levenberg–Marquardt step, as a forward pass costs little relative to
# R Rᵀ. The best fraction multiplies the damping by the corresponding factor.
_STEP_FRACTIONS = (1.0, 0.5, 0.2, 0.0)
_DAMPING_FACTORS = (0.4, 1.5, 4.0, 10.0)
_DAMPING_RANGE = (1e-8, 1e10)
# The error bar on ln α is √(2/γ), but cannot exceed the range that α may take.
_MIN_EFFECTIVE = 4 * math.pi / math.log(PRIOR_RANGE[1] / PRIOR_RANGE[0]) ** 2


class State(NamedTuple):
    weights: Tensor  # [restarts, weights]
    misfit: Tensor  # E_D at those weights, [restarts, outputs]
    prior: Tensor  # α, [restarts, groups]
    noise: Tensor  # β, [restarts, outputs]
    damping: Tensor  # [restarts]


class Gaussian(NamedTuple):
    covariance: Covariance
    effective: Tensor  # γ_g, [restarts, groups]
    residual_dof: Tensor  # N − γ, [restarts, outputs]
    log_likelihood: Tensor
    log_occam: Tensor
    log_hyper_occam: Tensor  # from integrating out the precisions

    @property
    def log_evidence(self) -> Tensor:
        """The evidence with the precisions integrated out, comparable across widths; −∞ on failure."""
        total = self.log_likelihood + self.log_occam + self.log_hyper_occam
        return total.where(total.isfinite(), -math.inf)


@dataclass
class Fit:
    """A state, with its curvature and Gaussian approximation computed lazily and cached."""

    posterior: Posterior
    state: State

    @cached_property
    def curvature(self) -> Curvature:
        return compute_curvature(self.posterior, self.state.weights, self.state.noise)

    @cached_property
    def gaussian(self) -> Gaussian:
        return fit_gaussian(self.posterior, self.state, self.curvature)


def initialize_fit(posterior: Posterior, restarts: int, rng: np.random.Generator) -> Fit:
    network, inputs = posterior.network, posterior.inputs
    normals = rng.standard_normal((restarts, network.weight_count))
    fan_in = np.repeat(network.sizes[:-1], network.layer_weight_counts)
    weights = torch.from_numpy(normals / np.sqrt(fan_in + 1)).to(inputs)
    state = State(
        weights,
        posterior.compute_misfit(weights),
        prior=inputs.new_full((restarts, len(posterior.group_sizes)), INITIAL_PRIOR),
        noise=inputs.new_full(
            (restarts, network.output_count), 1.0 if posterior.has_classes else INITIAL_NOISE
        ),
        damping=inputs.new_full((restarts,), posterior.row_count * (0.01 if posterior.has_classes else 1.0)),
    )
    return Fit(posterior, state)


def advance_fit(fit: Fit, step: int) -> Fit:
    """Take the zero-based `step`. The weight update and the precision update share one curvature."""
    state = update_weights(fit.posterior, fit.state, fit.curvature)
    if step >= FIRST_ESTIMATE_STEP and step % ESTIMATE_INTERVAL == 0:
        state = update_precisions(fit.posterior, state, fit.gaussian)
    return Fit(fit.posterior, state)


def update_weights(posterior: Posterior, state: State, curvature: Curvature) -> State:
    """Take one Levenberg–Marquardt step, which never increases the energy."""
    weights, prior = state.weights, state.prior[:, posterior.group_index]
    newton = curvature.solve(prior + state.damping[:, None], curvature.gradient + prior * weights)
    fractions, factors = weights.new_tensor([_STEP_FRACTIONS, _DAMPING_FACTORS])
    candidates = torch.cat([(weights - fractions[:-1, None, None] * newton).flatten(0, 1), weights])
    misfit = torch.cat([posterior.compute_misfit(candidates[: -len(weights)]), state.misfit])
    precisions = Precisions(state.prior.repeat(len(fractions), 1), state.noise.repeat(len(fractions), 1))
    energies = posterior.compute_energy(candidates, misfit, precisions).nan_to_num(math.inf)
    best = energies.view(len(fractions), -1).argmin(0)
    chosen = best * len(weights) + torch.arange(len(weights), device=weights.device)
    damping = (state.damping * factors[best]).clamp(*_DAMPING_RANGE)
    return state._replace(weights=candidates[chosen], misfit=misfit[chosen], damping=damping)


def fit_gaussian(posterior: Posterior, state: State, curvature: Curvature) -> Gaussian:
    prior = state.prior[:, posterior.group_index]
    covariance, log_det = curvature.invert(prior)
    effective = posterior.sum_by_group((1 - prior * covariance.compute_weight_variances()).clamp(0, 1))
    per_output = _split_effective(posterior, state, covariance, effective)
    residual_dof = (posterior.row_count - per_output).clamp(min=_MIN_EFFECTIVE)
    counts = effective if posterior.has_classes else torch.cat([effective, residual_dof], 1)
    return Gaussian(
        covariance,
        effective,
        residual_dof,
        log_likelihood=posterior.compute_log_likelihood(state.misfit, state.noise),
        log_occam=((prior.log() - prior * state.weights.square()).sum(1) - log_det) / 2,
        log_hyper_occam=(2 / counts.clamp(min=_MIN_EFFECTIVE)).log().sum(1) / 2,
    )


def _split_effective(posterior: Posterior, state: State, covariance: Covariance, effective: Tensor) -> Tensor:
    """Return each output's part of γ: the sum of its rows' leverages, β jᵀ A⁻¹ j."""
    network = posterior.network
    if posterior.has_classes or network.output_count == 1:
        return effective.sum(1, keepdim=True)
    return state.noise * sum(
        covariance.compute_output_covariance(network, state.weights, inputs)[1].diagonal(0, 2, 3).sum(1)
        for inputs, _ in posterior.iterate_chunks(state.weights.numel() * network.output_count)
    )


def update_precisions(posterior: Posterior, state: State, gaussian: Gaussian) -> State:
    """Apply MacKay's updates. A precision that the data leave undetermined (0/0) is unchanged."""
    prior = (gaussian.effective / posterior.sum_by_group(state.weights.square())).clamp(*PRIOR_RANGE)
    state = state._replace(prior=prior.where(gaussian.effective > 1e-9, state.prior))
    if posterior.has_classes:
        return state
    noise = (gaussian.residual_dof / (2 * state.misfit)).clamp(*NOISE_RANGE)
    return state._replace(noise=noise.where(noise.isfinite(), state.noise))


# The `Trainer` interface of `fracbp.engine.scheduler`, which includes the imported `group_trials`.

MAX_MACS = 2e12  # per step: about a minute on one core, during which a run cannot be stopped or saved
_STEP_SECONDS_PER_THREAD = 1.5e-3
_MATRIX_COUNT = 4  # weights × weights in float64, held at once by each restart
_STATE_KEYS = ("weights", "misfit", "prior", "noise", "damping")  # the stored names of `State`'s fields


def _get_spec(trial: Trial) -> EvidenceSpec:
    assert isinstance(trial.optimizer, EvidenceSpec)
    return trial.optimizer


def _estimate_bytes(trial: Trial) -> int:
    return _get_spec(trial).restarts * _MATRIX_COUNT * 8 * count_weights(trial) ** 2


def _count_macs(trial: Trial) -> int:
    """Count the multiply-accumulate operations (MACs) that form the Hessians of one step."""
    small, large = sorted((count_weights(trial), count_training_rows(trial) * get_layer_sizes(trial)[-1]))
    return _get_spec(trial).restarts * small**2 * large


def check_trial(trial: Trial) -> None:
    validate_train_spec(trial)
    byte_count, weight_count = _estimate_bytes(trial), count_weights(trial)
    require(
        trial.train.dtype == "float64",
        "optimizer=evidence cannot factorise its Hessian in float32: set train.dtype=float64",
    )
    require(
        byte_count <= MAX_BYTES,
        f"optimizer=evidence would need {byte_count / 2**30:,.1f} GiB for {_get_spec(trial).restarts} "
        f"restarts of {weight_count:,} weights, over its limit of {MAX_BYTES // 2**30}: "
        "lower model.hidden or optimizer.restarts, or use optimizer=hmc or optimizer=adam",
    )
    require(
        _count_macs(trial) <= MAX_MACS,
        f"optimizer=evidence would need {_count_macs(trial):.1e} multiply-adds per step for "
        f"{count_training_rows(trial):,} samples and {weight_count:,} weights, over its limit of "
        f"{MAX_MACS:.0e}: use fewer samples, features, units or optimizer.restarts, or optimizer=adam",
    )


def get_width_limit(trial: Trial) -> int:
    return find_max_width(trial, lambda t: _estimate_bytes(t) <= MAX_BYTES and _count_macs(t) <= MAX_MACS)


def estimate_seconds(trial: Trial) -> float:
    small, large = sorted((count_weights(trial), count_training_rows(trial) * get_layer_sizes(trial)[-1]))
    per_restart = 3e-11 * small**2 * (large + small) + 2e-9 * small * large
    return trial.train.epochs * (5e-4 + _get_spec(trial).restarts * per_restart)


def get_max_threads(trial_group: Sequence[Trial]) -> int:
    """Use more threads only if the products and factorisations outweigh the cost of dispatching them."""
    trial = trial_group[0]
    return max(1, int(estimate_seconds(trial) / trial.train.epochs / _STEP_SECONDS_PER_THREAD))


def start_training(trial_group: Sequence[Trial], device: torch.device) -> "EvidenceTraining":
    [trial] = trial_group
    return EvidenceTraining(trial, device)


class EvidenceTraining(BayesTraining):
    kind = "evidence"

    def __init__(self, trial: Trial, device: torch.device) -> None:
        super().__init__(trial, device)
        self.spec = _get_spec(trial)
        self.fit = initialize_fit(self.posterior, self.spec.restarts, self.create_rng(0))

    def take_step(self) -> None:
        self.fit = advance_fit(self.fit, self.step)

    def compute_loss(self) -> float:
        return self.fit.state.misfit.sum(1).mean().item() / self.posterior.row_count

    def build_ensemble(self) -> Ensemble | None:
        state, gaussian, committee = self.fit.state, self.fit.gaussian, self.spec.committee
        evidence = gaussian.log_evidence
        if not evidence.isfinite().any():
            return None
        selected = evidence.argmax()[None] if committee == "best" else evidence.isfinite()
        factor, diagonal = gaussian.covariance
        return Ensemble(
            self.network,
            state.weights[selected],
            noise=None if self.posterior.has_classes else state.noise[selected],
            proportions=evidence[selected].softmax(0) if committee == "evidence" else None,
            covariance=Covariance(factor[selected], None if diagonal is None else diagonal[selected]),
            by_precision=committee == "precision",
        )

    def compute_diagnostics(self) -> dict[str, float]:
        """Report the most probable restart. Densities are of the targets in their original units."""
        gaussian = self.fit.gaussian
        best = int(gaussian.log_evidence.argmax())
        log_jacobian = self.posterior.row_count * float(np.log(self.split.target_scaling.scale).sum())
        likelihood = gaussian.log_likelihood[best].item() - log_jacobian
        occam = (gaussian.log_occam + gaussian.log_hyper_occam)[best].item()
        return {
            "log_evidence": likelihood + occam,
            "best_fit_log_likelihood": likelihood,
            "log_occam_factor": occam,
            "effective_parameters": gaussian.effective[best].sum().item(),
            **self.compute_noise_metrics(self.fit.state.noise[best, None]),
        }

    def finalize_result(self, result: TrialResult) -> None:
        result.score = -result.metrics["log_evidence"]
        result.metrics["weights"] = self.network.weight_count
        if failed_count := int((self.fit.gaussian.log_evidence == -math.inf).sum()):
            result.notes.append(f"{failed_count} of {self.spec.restarts} restarts failed, and are left out.")
        if self.trial.train.epochs <= FIRST_ESTIMATE_STEP:
            result.notes.append(
                f"The prior and noise precisions were never estimated: "
                f"raise train.epochs above {FIRST_ESTIMATE_STEP}."
            )

    def get_state_tensors(self) -> dict[str, Tensor]:
        return dict(zip(_STATE_KEYS, self.fit.state, strict=True))

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.fit = Fit(self.posterior, State(*(tensors[key] for key in _STATE_KEYS)))
