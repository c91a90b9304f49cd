"""Bayesian training on Boston, side by side with laplace-torch, Pyro and NumPyro.

    python -m scripts.benchmarks.bayes [evidence] [hmc]

evidence  Test log-likelihood and training time over the first standard splits.
hmc       Effective samples of the test predictions per second, on one 13-50-1 model with Gaussian
          noise. Only the time after warm-up counts. Each NUTS chain has a core and a process to itself.

Imports are not timed, for any contender.
"""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from fracbp.bayes import hmc
from fracbp.bayes.hmc import NOISE_MEAN, PRIOR_SHAPE
from fracbp.config.data import DataSpec, Split
from fracbp.config.job import HMCSpec
from fracbp.config.loader import PACKAGE
from fracbp.config.model import ModelSpec
from fracbp.config.trial import Trial
from fracbp.data.prepared import prepare_split
from fracbp.jobs.runner import run_jobs
from scripts.benchmarks.regression import compose_job, write_splits

CPU, CORES, HIDDEN = torch.device("cpu"), 2, 50
EVIDENCE_RECIPES = ("model.hidden=4", "model.hidden=10", "search=trisection")
# Adam at 0.01 on the full batch in both. The first keeps marglik_training's defaults otherwise.
MARGLIK_RECIPES: dict[str, dict[str, Any]] = {
    "defaults": {},
    "1,000 epochs, every 20th": {"n_epochs": 1000, "marglik_frequency": 20},
}

Samples = tuple[np.ndarray, float, float]  # predictions [rows, chains, draws]; warm-up and sampling seconds


def load_arrays(data: DataSpec) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
    """Return the standardised training and test sets, and the target's scale."""
    split = prepare_split(data, Split(), torch.float32, CPU)
    x, y, train, test = split.inputs[:, :-1], split.targets, split.rows["train"], split.rows["test"]
    return x[train], y[train], x[test], y[test], split.target_scaling.scale.item()


def run_marglik(data: DataSpec, seed: int, settings: dict[str, Any]) -> tuple[float, float]:
    from laplace import marglik_training

    x, y, test_x, test_y, scale = load_arrays(data)
    torch.manual_seed(seed)
    network = torch.nn.Sequential(
        torch.nn.Linear(x.shape[1], HIDDEN), torch.nn.Tanh(), torch.nn.Linear(HIDDEN, 1)
    )
    # Indexing the whole batch at once avoids the loader's per-row collation.
    loader = DataLoader(TensorDataset(x, y), sampler=[torch.arange(len(x))], batch_size=None)
    started = time.perf_counter()
    posterior = marglik_training(network, loader, "regression", optimizer_kwargs={"lr": 0.01}, **settings)[0]
    mean, variance = posterior(test_x)
    normal = torch.distributions.Normal(mean, (variance[:, 0] + posterior.sigma_noise**2).sqrt())
    return normal.log_prob(test_y).mean().item() - np.log(scale), time.perf_counter() - started


def run_evidence(data: DataSpec, seed: int, recipe: str) -> tuple[float, float]:
    job = replace(compose_job(f"optimizer=evidence {recipe}"), dataset=data, seed=seed)
    started = time.perf_counter()
    [[replicate]], _ = run_jobs([job])
    return replicate.outcome.metrics["test_log_likelihood"], time.perf_counter() - started


def compare_evidence(splits: list[DataSpec]) -> None:
    contenders: dict[str, Callable[[DataSpec, int], tuple[float, float]]] = {
        **{f"laplace-torch, {name}": partial(run_marglik, settings=s) for name, s in MARGLIK_RECIPES.items()},
        **{f"fracbp {recipe}": partial(run_evidence, recipe=recipe) for recipe in EVIDENCE_RECIPES},
    }
    run_marglik(splits[0], 0, {"n_epochs": 1})  # loads what the library imports lazily
    print(f"{'':50}{'test log-likelihood':>20}{'s/split':>9}")
    for name, contender in contenders.items():
        scores, seconds = np.array([contender(data, seed) for seed, data in enumerate(splits)]).T
        error = scores.std(ddof=1) / np.sqrt(len(scores))
        print(f"{name:50}{scores.mean():12.3f} ± {error:.3f}{seconds.mean():9.2f}", flush=True)


def define_model(library: Any, dist: Any, ops: Any, x: Any, y: Any) -> None:
    """Define fracbp's model for Pyro or NumPyro, in the non-centred form that suits NUTS."""
    weights = {}
    for name, (shape, mean) in get_weight_groups(x.shape[1]).items():
        precision = library.sample(f"{name}_precision", dist.Gamma(PRIOR_SHAPE, PRIOR_SHAPE / mean))
        weights[name] = library.sample(name, dist.Normal(0.0, 1.0).expand(shape).to_event()) * precision**-0.5
    noise = library.sample("noise", dist.Gamma(PRIOR_SHAPE, PRIOR_SHAPE / NOISE_MEAN))
    library.sample("y", dist.Normal(compute_outputs(weights, x, ops), noise**-0.5).to_event(), obs=y)


def get_weight_groups(inputs: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """Return each weight group's shape and the prior mean of its precision."""
    hidden_layer = {"w1": ((inputs, HIDDEN), inputs), "b1": ((HIDDEN,), 1)}
    return {**hidden_layer, "w2": ((HIDDEN,), HIDDEN), "b2": ((1,), 1)}


def compute_outputs(weights: dict[str, Any], x: Any, ops: Any) -> Any:
    return ops.tanh(x @ weights["w1"] + weights["b1"]) @ weights["w2"] + weights["b2"]


def compute_predictions(samples: dict[str, Any], test_x: Tensor) -> np.ndarray:
    arrays = {name: np.asarray(values) for name, values in samples.items()}
    draws = [
        {name: arrays[name][i] / np.sqrt(arrays[f"{name}_precision"][i]) for name in get_weight_groups(1)}
        for i in range(len(arrays["noise"]))
    ]
    return np.stack([compute_outputs(draw, test_x.numpy(), np) for draw in draws], 1)[:, None]


def run_pyro_chain(data: DataSpec, warm_up: int, draws: int, seed: int) -> Samples:
    import pyro

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pyro.set_rng_seed(seed)
    x, y, test_x, *_ = load_arrays(data)
    kernel = pyro.infer.NUTS(partial(define_model, pyro, pyro.distributions, torch), jit_compile=True)
    times = [time.perf_counter()]
    mcmc = pyro.infer.MCMC(
        kernel, draws, warm_up, hook_fn=lambda *_: times.append(time.perf_counter()), disable_progbar=True
    )
    mcmc.run(x, y[:, 0])
    predictions = compute_predictions(mcmc.get_samples(), test_x)
    return predictions, times[warm_up] - times[0], times[-1] - times[warm_up]


def run_numpyro_chain(data: DataSpec, warm_up: int, draws: int, seed: int) -> Samples:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[seed]])  # XLA sizes its thread pool by this
    import jax
    import numpyro

    jax.config.update("jax_platforms", "cpu")
    x, y, test_x, *_ = load_arrays(data)
    model = partial(define_model, numpyro, numpyro.distributions, jax.numpy, x.numpy(), y[:, 0].numpy())
    kernel, started = numpyro.infer.NUTS(model), time.perf_counter()
    state = kernel.init(jax.random.PRNGKey(seed), warm_up, None, (), {})
    step = jax.jit(lambda state: kernel.sample(state, (), {}))  # compiled once, within the warm-up
    for _ in range(warm_up):
        state = step(state)
    jax.block_until_ready(state)
    sampling_start, positions = time.perf_counter(), []
    for _ in range(draws):
        positions.append((state := step(state)).z)
    jax.block_until_ready(state)
    ended = time.perf_counter()
    samples = {name: np.stack([position[name] for position in positions]) for name in state.z}
    samples = {
        name: values if name in get_weight_groups(1) else np.exp(values) for name, values in samples.items()
    }
    return compute_predictions(samples, test_x), sampling_start - started, ended - sampling_start


def run_nuts(chain: Callable[..., Samples], data: DataSpec, warm_up: int, draws: int) -> Samples:
    with ProcessPoolExecutor(CORES, get_context("spawn"), max_tasks_per_child=1) as pool:
        predictions, warm_up_seconds, sampling_seconds = zip(
            *pool.map(partial(chain, data, warm_up, draws), range(CORES)), strict=True
        )
    return np.concatenate(predictions, 1), max(warm_up_seconds), max(sampling_seconds)


def run_fracbp_chains(data: DataSpec) -> Samples:
    spec = HMCSpec(noise="gaussian")
    training = hmc.start_training([Trial(data, Split(), ModelSpec(HIDDEN, 1, "tanh"), spec, spec.train)], CPU)
    times = [time.perf_counter()]
    while training.progress < 1:
        training.advance()
        times.append(time.perf_counter())
    sampling_start = times[training.burn_in]
    return training.compute_monitored_predictions(), sampling_start - times[0], times[-1] - sampling_start


def compare_samplers(data: DataSpec, names: list[str]) -> None:
    contenders = {
        "fracbp": partial(run_fracbp_chains, data),
        "numpyro": partial(run_nuts, run_numpyro_chain, data, 300, 500),
        "pyro": partial(run_nuts, run_pyro_chain, data, 60, 50),
    }
    *_, targets, scale = load_arrays(data)
    print(f"{'':8}{'draws':>9}{'warm-up s':>11}{'sampling s':>12}{'median ESS':>12}{'ESS/s':>8}", end="")
    print(f"{'least ESS':>11}{'ESS/s':>8}{'median R-hat':>14}{'test RMSE':>11}")
    for name in names:
        predictions, warm_up_seconds, sampling_seconds = contenders[name]()
        r_hat, sample_sizes = hmc.diagnose_convergence(predictions)
        median, minimum = np.median(sample_sizes), sample_sizes.min()
        rmse = scale * np.sqrt(np.mean((predictions.mean((1, 2)) - targets[:, 0].numpy()) ** 2))
        print(
            f"{name:8}{predictions.shape[1]:3} × {predictions.shape[2]:3}{warm_up_seconds:11.1f}"
            f"{sampling_seconds:12.1f}{median:12.0f}{median / sampling_seconds:8.1f}{minimum:11.0f}"
            f"{minimum / sampling_seconds:8.2f}{np.median(r_hat):14.3f}{rmse:11.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["evidence", "hmc"])
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--samplers", nargs="+", default=["fracbp", "numpyro", "pyro"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        boston = PACKAGE / "data" / "files" / "boston.csv"
        splits: list[DataSpec] = [*write_splits(boston, args.splits, False, Path(scratch))]
        if "evidence" in args.parts:
            compare_evidence(splits)
        if "hmc" in args.parts:
            compare_samplers(splits[0], args.samplers)


if __name__ == "__main__":
    main()
