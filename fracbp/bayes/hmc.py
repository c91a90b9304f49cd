"""Hamiltonian Monte Carlo (`optimizer=hmc`) on the weights, with Gibbs updates of the precisions.

An iteration is one trajectory and one Gibbs update, for a batch of chains. Short trajectories let the
precisions update often, but would cause a random walk. So the momentum is only partly refreshed between them
(Horowitz 1991), and the uniform variate of the acceptance test drifts instead of being redrawn, which
clusters the rejections that reverse the momentum (Neal 2020). Step sizes depend on the precisions
(Neal 1996).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fracbp.bayes.posterior import CPU_CHUNK_VALUES, Posterior, Precisions
from fracbp.bayes.prediction import Ensemble, compute_student_log_density
from fracbp.bayes.trainer import MAX_BYTES, BayesTraining, group_trials, validate_train_spec  # noqa: F401
from fracbp.config.job import MIN_DRAW_COUNT, HMCSpec
from fracbp.config.trial import Trial, TrialResult
from fracbp.data.loading import load_dataset
from fracbp.engine.cost_model import (
    count_training_rows,
    count_weights,
    find_max_width,
    get_dtype,
    get_layer_sizes,
)
from fracbp.engine.cuda_graph import GraphRunner
from fracbp.errors import require
from fracbp.kernels.cpu.dense.networks import CompiledLeapfrog
from fracbp.torch_runtime import use_single_thread


def is_compiled(dtype: torch.dtype, device: torch.device) -> bool:
    return device.type == "cpu" and dtype == torch.float32


def create_leapfrog(
    posterior: Posterior, chains: int, steps: int, threads: int
) -> "Leapfrog | CompiledLeapfrog":
    """Return the compiled integrator, on `threads` threads, if it applies, or else the torch integrator."""
    network, inputs = posterior.network, posterior.inputs
    if not is_compiled(inputs.dtype, inputs.device):
        return Leapfrog(posterior, chains, steps)
    head, targets = posterior.head, posterior.targets.T
    return CompiledLeapfrog(network.sizes, network.activation, head, inputs.T, targets, steps, threads)


class Leapfrog:
    """The integrator in torch operations on fixed buffers, so that a GPU trajectory is one CUDA graph."""

    def __init__(self, posterior: Posterior, chains: int, steps: int) -> None:
        self.posterior, self.count = posterior, steps
        network, like = posterior.network, posterior.inputs
        buffers = like.new_zeros(4, chains, network.weight_count)
        self.weights, self.momentum, self.steps, self.prior_steps = buffers
        self.noise = like.new_zeros(chains, network.output_count, posterior.row_count)
        self.layers = network.get_layers(self.weights)
        chunks = list(posterior.iterate_chunks(chains * max(network.sizes[1:])))
        noises = self.noise.split(chunks[0][0].shape[1], 2)
        self.chunks = [(*chunk, noise) for chunk, noise in zip(chunks, noises, strict=True)]
        self.graph_runner = GraphRunner(like.device)

    def __call__(
        self, weights: Tensor, momentum: Tensor, steps: Tensor, prior: Tensor, noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the weights and momentum at the trajectory's end. The next call overwrites them.

        `steps` and `prior` have one value per weight, and `noise` one precision per target.
        """
        self.weights.copy_(weights)
        self.momentum.copy_(momentum)
        self.steps.copy_(steps)
        torch.mul(steps, prior, out=self.prior_steps)
        self.noise.copy_(noise)
        self.graph_runner(self._run_trajectory, None)
        return self.weights, self.momentum

    def _run_trajectory(self, _: Tensor | None) -> None:
        with torch.inference_mode():
            self._update_momentum(0.5)
            for remaining in reversed(range(self.count)):
                self.weights.addcmul_(self.steps, self.momentum)
                self._update_momentum(1.0 if remaining else 0.5)

    def _update_momentum(self, fraction: float) -> None:
        network = self.posterior.network
        self.momentum.addcmul_(self.prior_steps, self.weights, value=-fraction)
        for inputs, targets, noise in self.chunks:
            outputs, hidden = network.forward(self.layers, inputs)
            delta = self.posterior.compute_delta(outputs, targets, noise)
            gradient = network.compute_gradient(self.layers, inputs, hidden, delta)
            self.momentum.addcmul_(self.steps, gradient, value=-fraction)


PRIOR_SHAPE = 0.5  # of the Gamma priors
NOISE_MEAN = 1e4  # of β's prior, which is vague: it only keeps β finite for noise-free targets
DEGREES_OF_FREEDOM = (3, 4, 6, 10, 20, 100)  # of Student's t, with a uniform prior
DIVERGENCE_THRESHOLD = 1000.0  # on the energy error, as in Stan

_INITIAL_STEP, _INITIAL_BETA = 0.1, 10.0
_DRIFT = 0.03
_JITTER = 0.2


class Chains(NamedTuple):
    """The state of all chains."""

    weights: Tensor  # [chains, weights]
    momentum: Tensor  # a standard normal for each weight
    losses: Tensor  # at `weights`, [chains, outputs, rows]
    prior: Tensor  # α, [chains, groups]
    noise: Tensor  # β, [chains, outputs]
    scales: Tensor  # λ, each target's factor on β, [chains, outputs, rows]; ones unless Student's t
    freedom: Tensor  # ν, [chains, outputs]; infinite unless Student's t
    level: Tensor  # [chains], uniform on [−1, 1]: an acceptance ratio must exceed its absolute value
    log_step: Tensor  # [chains]: the log of the factor on `compute_step_sizes`

    @property
    def precisions(self) -> Precisions:
        return Precisions(self.prior, self.noise)

    @property
    def draw(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.weights, self.noise, self.freedom


class Transition(NamedTuple):
    acceptance: Tensor  # the Metropolis probability
    diverged: Tensor


class Sampler:
    def __init__(self, posterior: Posterior, spec: HMCSpec, threads: int = 1) -> None:
        self.posterior, self.spec = posterior, spec
        self.is_student = spec.noise != "gaussian" and not posterior.has_classes
        self.leapfrog = create_leapfrog(posterior, spec.chains, spec.leapfrog_steps, threads)
        # A unit's summed input should have a scale near 1, however many inputs it has.
        means = [mean for inputs in posterior.network.sizes[:-1] for mean in (inputs, 1)]
        extra_groups = len(posterior.group_sizes) - len(means)
        self.prior_mean = posterior.inputs.new_tensor(means[:1] * extra_groups + means)
        self._prior_shapes = PRIOR_SHAPE + posterior.group_sizes.cpu().numpy() / 2

    def initialize_chains(self, rng: np.random.Generator) -> Chains:
        posterior, chains = self.posterior, self.spec.chains
        network, like = posterior.network, posterior.inputs
        weights, momentum = torch.from_numpy(rng.standard_normal((2, chains, network.weight_count))).to(like)
        prior = self.prior_mean.repeat(chains, 1)
        weights = weights * prior[:, posterior.group_index].rsqrt() / 2
        losses = torch.cat(list(posterior.compute_losses(weights)), 2)
        noise = like.new_full((chains, network.output_count), 1.0 if posterior.has_classes else _INITIAL_BETA)
        scales, freedom = torch.ones_like(losses), torch.full_like(noise, math.inf)
        level = torch.from_numpy(rng.uniform(-1, 1, chains)).to(like.device)
        log_step = torch.full_like(level, math.log(_INITIAL_STEP))
        return Chains(weights, momentum, losses, prior, noise, scales, freedom, level, log_step)

    def compute_step_sizes(self, precisions: Precisions) -> Tensor:
        """Return each weight's expected curvature to the power −½. It must not depend on the weights."""
        posterior, network = self.posterior, self.posterior.network
        prior = precisions.prior[:, posterior.group_index]
        scale = posterior.row_count * precisions.noise.mean(1) * (0.25 if posterior.has_classes else 1)
        curvature = torch.empty_like(prior)
        layers = zip(network.get_layers(curvature), network.get_layers(1 / prior), strict=True)
        for layer, variances in reversed(list(layers)):
            layer.matrix[:] = scale[:, None, None]
            scale = scale * variances.kernel.sum(1).mean(1)
        return (curvature + prior).rsqrt()

    def compute_hamiltonian(self, chains: Chains) -> Tensor:
        misfit = (chains.scales * chains.losses).sum(2, dtype=torch.float64)
        kinetic = chains.momentum.square().sum(1, dtype=torch.float64) / 2
        return self.posterior.compute_energy(chains.weights, misfit, chains.precisions) + kinetic

    def sample_trajectory(self, chains: Chains, rng: np.random.Generator) -> tuple[Chains, Transition]:
        posterior, like, persistence = self.posterior, chains.weights, self.spec.persistence
        normals = torch.from_numpy(rng.standard_normal(like.shape)).to(like)
        jitter = torch.from_numpy(rng.uniform(-_JITTER, _JITTER, len(like))).to(like.device)
        refreshed = persistence * chains.momentum + math.sqrt(1 - persistence**2) * normals
        start = chains._replace(momentum=refreshed)
        factors = (start.log_step + jitter).exp()[:, None].to(like.dtype)
        steps = self.compute_step_sizes(start.precisions) * factors
        prior, noise = start.prior[:, posterior.group_index], start.noise[:, :, None] * start.scales
        weights, momentum = self.leapfrog(start.weights, start.momentum, steps, prior, noise)
        losses = torch.cat(list(posterior.compute_losses(weights)), 2)
        end = start._replace(weights=weights, momentum=momentum, losses=losses)
        error = (self.compute_hamiltonian(end) - self.compute_hamiltonian(start)).nan_to_num(math.inf)
        ratio, level = (-error).exp(), (start.level + 1 + _DRIFT) % 2 - 1
        accepted = level.abs() < ratio
        chains = start._replace(
            weights=end.weights.where(accepted[:, None], start.weights),
            momentum=end.momentum.where(accepted[:, None], -start.momentum),
            losses=end.losses.where(accepted[:, None, None], start.losses),
            level=(level / ratio).where(accepted, level),
        )
        return chains, Transition(ratio.clamp(max=1), error > DIVERGENCE_THRESHOLD)

    def sample_precisions(self, chains: Chains, rng: np.random.Generator) -> Chains:
        """Draw each precision from its Gamma conditional."""
        posterior = self.posterior
        rates = PRIOR_SHAPE / self.prior_mean + posterior.sum_by_group(chains.weights.square()) / 2
        chains = chains._replace(prior=_sample_gamma(self._prior_shapes, rates, rng))
        if posterior.has_classes:
            return chains
        if self.is_student:
            chains = _sample_student_scales(chains, rng)
        rates = PRIOR_SHAPE / NOISE_MEAN + (chains.scales * chains.losses).sum(2)
        return chains._replace(noise=_sample_gamma(PRIOR_SHAPE + posterior.row_count / 2, rates, rng))


def _sample_gamma(shapes: np.ndarray | float, rates: Tensor, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_gamma(shapes, rates.shape)).to(rates) / rates


def _sample_student_scales(chains: Chains, rng: np.random.Generator) -> Chains:
    """Student's t is a Gaussian of precision β λ, with λ ~ Gamma(ν/2, ν/2). Draw ν free of λ, then λ."""
    squares = 2 * chains.noise[:, :, None] * chains.losses
    options = squares.new_tensor(DEGREES_OF_FREEDOM)
    densities = compute_student_log_density(squares[:, :, None], options[:, None]).sum(3).cpu().numpy()
    choices = (densities + rng.gumbel(size=densities.shape)).argmax(2)
    freedom = np.take(DEGREES_OF_FREEDOM, choices)[:, :, None]
    sampled = torch.from_numpy(freedom).to(squares)
    scales = _sample_gamma((freedom + 1) / 2, (sampled + squares) / 2, rng)
    return chains._replace(freedom=sampled[:, :, 0], scales=scales)


def adapt_step_size(chains: Chains, transition: Transition, target: float, remaining: float) -> Chains:
    """Adapt each chain's step size toward `target` acceptance. `remaining` is the warm-up fraction left.

    The posterior's curvature grows until the noise level converges, so the gain stays high until late.
    """
    gain = 0.05 + 0.4 * remaining
    return chains._replace(log_step=chains.log_step + gain * (transition.acceptance - target))


# The `Trainer` interface of `fracbp.engine.scheduler`, which includes the imported `group_trials`.

MAX_R_HAT = 1.05
MIN_EFFECTIVE_SAMPLES = 100
MONITORED_PREDICTION_COUNT = 64
# The stored names of the fields of `Chains`, and of the tensors of `Chains.draw`.
_CHAIN_KEYS = ("weights", "momentum", "losses", "prior", "noise", "trust", "freedom", "level", "log_step")
_DRAW_KEYS = ("drawn_weights", "drawn_noise", "drawn_freedom")
_VALUES_PER_THREAD = 200_000
_SECONDS_PER_THREAD = 3e-4  # of a compiled trajectory: less does not amortise waking a thread
_WORKING_COPIES = 16  # of a chain's weights, in addition to its draws

# An uncompiled step with fewer activations is mostly Python, and threads that contend for the GIL at every
# operation are slower than one thread. So such trials hold a lock for each trajectory.
_LOCK_THRESHOLD = 64_000
_step_lock = Lock()


def _get_spec(trial: Trial) -> HMCSpec:
    assert isinstance(trial.optimizer, HMCSpec)
    return trial.optimizer


def _count_burn_in(trial: Trial) -> int:
    return math.ceil(_get_spec(trial).burn_in * trial.train.epochs)


def _list_draw_steps(trial: Trial) -> list[int]:
    """Return the zero-based steps whose draws are kept."""
    sampling_steps = range(_count_burn_in(trial), trial.train.epochs)
    draws = min(len(sampling_steps), _get_spec(trial).draws)
    return [sampling_steps[(draw + 1) * len(sampling_steps) // draws - 1] for draw in range(draws)]


def _count_activations(trial: Trial) -> int:
    return _get_spec(trial).chains * count_training_rows(trial) * max(get_layer_sizes(trial)[1:])


def _estimate_bytes(trial: Trial) -> int:
    """Count the draws twice, since a checkpoint or a saved model copies them."""
    copies = 2 * min(_get_spec(trial).draws, trial.train.epochs - _count_burn_in(trial)) + _WORKING_COPIES
    return _get_spec(trial).chains * copies * count_weights(trial) * get_dtype(trial).itemsize


def check_trial(trial: Trial) -> None:
    validate_train_spec(trial)
    require(
        _get_spec(trial).noise == "auto" or load_dataset(trial.data).classes is None,
        f"optimizer.noise={_get_spec(trial).noise} would be ignored, as classes have no noise level: drop it",
    )
    require(
        trial.train.epochs - _count_burn_in(trial) >= MIN_DRAW_COUNT,
        f"train.epochs={trial.train.epochs} leaves under {MIN_DRAW_COUNT} draws after the burn-in: "
        "raise it, or lower optimizer.burn_in",
    )
    require(
        _estimate_bytes(trial) <= MAX_BYTES,
        f"optimizer=hmc would need {_estimate_bytes(trial) / 2**30:,.1f} GiB for its draws of "
        f"{count_weights(trial):,} weights, over its limit of {MAX_BYTES // 2**30}: "
        "lower model.hidden, optimizer.draws or optimizer.chains, or use optimizer=adam",
    )


def get_width_limit(trial: Trial) -> int:
    return find_max_width(trial, lambda wider: _estimate_bytes(wider) <= MAX_BYTES)


def _is_compiled_on_cpu(trial: Trial) -> bool:
    return is_compiled(get_dtype(trial), torch.device("cpu"))


def _estimate_leapfrog_seconds(trial: Trial) -> float:
    """Estimate the time of one trajectory of all chains."""
    spec = _get_spec(trial)
    per_row = 5e-11 * count_weights(trial) + 6e-10 * sum(get_layer_sizes(trial)[1:])
    overhead = 0 if _is_compiled_on_cpu(trial) else 3e-5
    return spec.leapfrog_steps * (overhead + spec.chains * count_training_rows(trial) * per_row)


def estimate_seconds(trial: Trial) -> float:
    return trial.train.epochs * (4e-4 + _estimate_leapfrog_seconds(trial))


def get_max_threads(trial_group: Sequence[Trial]) -> int:
    [trial] = trial_group
    if _is_compiled_on_cpu(trial):
        useful_threads = int(_estimate_leapfrog_seconds(trial) / _SECONDS_PER_THREAD)
        return max(1, min(_get_spec(trial).chains, useful_threads))
    return max(1, min(_count_activations(trial), CPU_CHUNK_VALUES) // _VALUES_PER_THREAD)


def start_training(trial_group: Sequence[Trial], device: torch.device) -> "HMCTraining":
    [trial] = trial_group
    return HMCTraining(trial, device)


def diagnose_convergence(predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rank-normalised split R-hat and bulk ESS of `predictions` [quantities, chains, draws]."""
    from arviz_stats.base import array_stats  # loads SciPy, and Python 3.12 ignores __lazy_modules__

    with np.errstate(all="ignore"):  # chains that never moved have no variance
        r_hat, effective = array_stats.rhat(predictions), array_stats.ess(predictions)
    return np.nan_to_num(r_hat, nan=np.inf, posinf=np.inf), np.nan_to_num(effective)


class HMCTraining(BayesTraining):
    kind = "hmc"

    def __init__(self, trial: Trial, device: torch.device) -> None:
        super().__init__(trial, device)
        self.spec = spec = _get_spec(trial)
        self.burn_in, self.draw_steps = _count_burn_in(trial), _list_draw_steps(trial)
        self.sampler = Sampler(self.posterior, spec, min(torch.get_num_threads(), get_max_threads([trial])))
        with self._limit_cpu_contention():
            self.chains = self.sampler.initialize_chains(self.create_rng(0))
        self.draw_count = 0
        self.samples = [each.new_zeros(len(self.draw_steps), *each.shape) for each in self.chains.draw]
        # The summed acceptance and the divergence count, reset at the end of the burn-in.
        self.statistics = torch.zeros(2, dtype=torch.float64, device=device)

    def _limit_cpu_contention(self) -> AbstractContextManager[Any]:
        if is_compiled(self.posterior.inputs.dtype, self.device):
            return use_single_thread()  # torch's other threads would spin on the cores that the chains need
        needs_lock = self.device.type == "cpu" and _count_activations(self.trial) < _LOCK_THRESHOLD
        return _step_lock if needs_lock else nullcontext()

    def advance(self) -> None:
        with self._limit_cpu_contention():
            super().advance()

    def take_step(self) -> None:
        rng = self.create_rng(self.step + 1)
        chains, transition = self.sampler.sample_trajectory(self.chains, rng)
        self.chains = self.sampler.sample_precisions(chains, rng)
        if self.step == self.burn_in:
            self.statistics.zero_()
        self.statistics += torch.stack([transition.acceptance.mean(), transition.diverged.sum()])
        if self.step < self.burn_in:
            remaining = 1 - self.step / self.burn_in
            self.chains = adapt_step_size(self.chains, transition, self.spec.target_acceptance, remaining)
        elif self.step == self.draw_steps[self.draw_count]:
            for draws, values in zip(self.samples, self.chains.draw, strict=True):
                draws[self.draw_count] = values
            self.draw_count += 1

    def compute_loss(self) -> float:
        return self.chains.losses.sum(1).mean().item()

    def build_ensemble(self) -> Ensemble:
        """Return the ensemble of the kept draws, or of the current chains before the first draw."""
        kept = [draws[: self.draw_count].flatten(0, 1) for draws in self.samples]
        weights, noise, freedom = kept if self.draw_count else self.chains.draw
        precision = None if self.posterior.has_classes else noise * (1 - 2 / freedom)
        return Ensemble(
            self.network, weights, precision, freedom=freedom if self.sampler.is_student else None
        )

    def compute_diagnostics(self) -> dict[str, float]:
        acceptance, divergences = self.statistics.tolist()
        ensemble = self.build_ensemble()
        return {
            "acceptance": acceptance / (self.step - self.burn_in if self.step > self.burn_in else self.step),
            "divergences": divergences,
            "step_size": self.chains.log_step.mean().exp().item(),
            **self.compute_noise_metrics(ensemble.noise),
            **({} if ensemble.freedom is None else {"degrees_of_freedom": ensemble.freedom.median().item()}),
        }

    def compute_monitored_predictions(self) -> np.ndarray:
        """Return [predictions, chains, draws], at held-out inputs if any, since those mix slowest."""
        network, rows = self.network, self.split.rows[["train", *self.held_out_parts][-1]]
        rows = rows[:: math.ceil(len(rows) * network.output_count / MONITORED_PREDICTION_COUNT)]
        inputs = self.split.inputs[rows].T.contiguous()
        draws = map(network.get_layers, self.samples[0])
        outputs = torch.stack([network.forward(layers, inputs)[0] for layers in draws])
        outputs = outputs.log_softmax(2) if self.posterior.has_classes else outputs
        return outputs.flatten(2).permute(2, 1, 0).double().cpu().numpy()

    def finalize_result(self, result: TrialResult) -> None:
        r_hat, effective = diagnose_convergence(self.compute_monitored_predictions())
        max_r_hat, min_ess = float(r_hat.max()), float(effective.min())
        result.metrics |= {
            "r_hat": max_r_hat,
            "median_r_hat": float(np.median(r_hat)),
            "effective_samples": min_ess,
            "median_effective_samples": float(np.median(effective)),
        }
        if unmixed := int(((r_hat > MAX_R_HAT) | (effective < MIN_EFFECTIVE_SAMPLES)).sum()):
            result.notes.append(
                f"The chains have not mixed on {unmixed} of {len(r_hat)} predictions: R-hat reaches "
                f"{max_r_hat:.2f} (at most {MAX_R_HAT} is good) and the effective sample size falls to "
                f"{min_ess:.0f} (at least {MIN_EFFECTIVE_SAMPLES}). The error bars are approximate: "
                "raise train.epochs."
            )
        if divergences := int(result.metrics["divergences"]):
            result.notes.append(
                f"{divergences} of {self.spec.chains * (self.step - self.burn_in)} trajectories diverged "
                "after the burn-in, which can bias the draws: raise optimizer.target_acceptance."
            )

    def get_state_tensors(self) -> dict[str, Tensor]:
        tensors = *self.chains, *(draws[: self.draw_count] for draws in self.samples), self.statistics
        return dict(zip((*_CHAIN_KEYS, *_DRAW_KEYS, "tally"), tensors, strict=True))

    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None:
        self.chains = Chains(*(tensors[key] for key in _CHAIN_KEYS))
        self.draw_count, self.statistics = len(tensors["drawn_weights"]), tensors["tally"]
        for key, draws in zip(_DRAW_KEYS, self.samples, strict=True):
            draws[: self.draw_count] = tensors[key]
