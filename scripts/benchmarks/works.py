"""The workloads, as fracbp's trials and as plain arrays for the peers."""

import os
from dataclasses import dataclass, replace
from itertools import batched, product

import numpy as np
import torch
from torch import Tensor

from fracbp.caputo import compute_gains
from fracbp.config.data import DataSpec, Split
from fracbp.config.model import ModelSpec
from fracbp.config.optimizer import DIRECTIONS, BuiltInOptimizerSpec, GradientOptimizerSpec
from fracbp.config.trial import TrainSpec, Trial
from fracbp.data.dataset import Dataset
from fracbp.data.loading import LoadedDataSpec, load_dataset
from fracbp.engine.cost_model import get_objective
from fracbp.engine.trial_group import TrialGroup
from fracbp.models.isolated_module import IsolatedModule
from fracbp.rules import Rule, State, Step
from fracbp.rules.factory import create_optimizer_spec
from scripts.benchmarks.contenders.harness import MOMENTUM, SOFTNESS, Problem, Timing

CPU = torch.device("cpu")


@dataclass(frozen=True)
class SoftSign(Rule):
    """A user-defined rule. The sign function is smoothed, so that rounding cannot flip an update."""

    momentum: float = MOMENTUM
    softness: float = SOFTNESS

    def init(self, weights: Tensor) -> State:
        return {"mean": torch.zeros_like(weights)}

    def update(self, gradient: Tensor, weights: Tensor, state: State, step: Step) -> tuple[Tensor, State]:
        mean = self.momentum * state["mean"] + (1 - self.momentum) * gradient
        return mean / (mean.abs() + self.softness), {"mean": mean}


@dataclass(frozen=True)
class Workload:
    """A network for each width, seed, direction, order and learning rate."""

    dataset: str
    widths: tuple[int, ...]
    orders: tuple[float, ...]
    lrs: tuple[float, ...]
    seeds: int
    epochs: int
    batch_size: int | str
    timing: Timing
    directions: tuple[str, ...] = DIRECTIONS
    rule: str = "descent"  # `descent`, `momentum` and `adam` follow Caputo's multiplier; `own` has none
    model: str = "mlp"  # with sigmoid units and squared error; or `lenet`, with ReLU and cross-entropy
    depth: int = 1
    precision: str = "highest"
    rows: int | None = None  # the number of rows to use; None for all
    peers: tuple[str, ...] = ("jax",)  # the default for `--peers`

    def create_optimizers(self) -> list[GradientOptimizerSpec]:
        if self.rule == "own":
            return [create_optimizer_spec(SoftSign(), lr=lr) for lr in self.lrs]
        rule = "adam" if self.rule == "adam" else "sgd"
        momentum = None if self.rule == "descent" else MOMENTUM
        return [
            BuiltInOptimizerSpec(
                name=direction, rule=rule, lr=lr, alpha=alpha, direction=direction, momentum=momentum
            )
            for direction, alpha, lr in product(self.directions, self.orders, self.lrs)
        ]

    def create_trials(self) -> list[Trial]:
        """Create the trials, ordered by width, then seed, then optimizer."""
        activation, loss = ("sigmoid", "squared") if self.model == "mlp" else ("relu", "cross_entropy")
        train = TrainSpec(self.epochs, self.batch_size, loss, precision=self.precision, schedule="constant")
        data = self._create_data_spec()
        return [
            Trial(data, Split(seed), ModelSpec(width, self.depth, activation, self.model), optimizer, train)
            for width, seed, optimizer in product(self.widths, range(self.seeds), self.create_optimizers())
        ]

    def _create_data_spec(self) -> DataSpec:
        if self.dataset in RANDOM_DATASETS:
            return LoadedDataSpec(dataset=RANDOM_DATASETS[self.dataset](self.rows or 50_000))
        data = DataSpec(self.dataset, root=os.environ.get("FRACBP_DATA"))
        if self.rows is None:
            return data
        dataset = load_dataset(data)
        inputs, targets = dataset.inputs[: self.rows], dataset.targets[: self.rows]
        return LoadedDataSpec(dataset=replace(dataset, inputs=inputs, targets=targets, test_rows=0))


def create_random_table(rows: int) -> Dataset:
    random = np.random.default_rng(0)
    inputs = random.normal(size=(rows, 40))
    targets = np.tanh(inputs @ random.normal(size=(40, 8)) / 6).sum(1, keepdims=True)
    return Dataset(inputs, targets, [f"x{i}" for i in range(40)], ["y"])


def create_random_dots(rows: int) -> Dataset:
    """Create images with 5% nonzero pixels. Unlike in MNIST, these are uniformly distributed."""
    random = np.random.default_rng(0)
    inputs = (random.random((rows, 784), np.float32) < 0.05).astype(np.float32)
    labels = (inputs @ random.standard_normal((784, 10), np.float32)).argmax(1)
    names = [f"pixel{i}" for i in range(784)]
    return Dataset(inputs, labels, names, ["label"], range(10), standardise=False, input_shape=(1, 28, 28))


RANDOM_DATASETS = {"table": create_random_table, "dots": create_random_dots}


def _create_rule_variants(name: str, workload: Workload, adam_lr: float) -> dict[str, Workload]:
    """Return `workload` under each rule, with the same network count and suitable learning rates."""
    count = len(workload.directions) * len(workload.orders) * len(workload.lrs)
    timing = workload.timing._replace(run_all_steps=False)
    other = replace(workload, timing=timing)
    adam_lrs = tuple(adam_lr * lr / workload.lrs[0] for lr in workload.lrs)
    soft_sign_lrs = tuple(np.geomspace(adam_lr, 4 * adam_lr, count).tolist())
    return {
        name: workload,
        f"{name}-momentum": replace(other, rule="momentum", lrs=tuple(lr / 10 for lr in workload.lrs)),
        f"{name}-adam": replace(other, rule="adam", lrs=adam_lrs),
        f"{name}-own": replace(other, rule="own", lrs=soft_sign_lrs),
    }


_NINTHS = tuple(k / 9 for k in range(1, 10))
_THREE_ORDERS = (2 / 9, 5 / 9, 8 / 9)
_NONCAUSAL = ("noncausal",)

_BOSTON = Workload("boston", (10,), _NINTHS, (0.08,), 5, 1000, "full", Timing(100, run_all_steps=True))
_MNIST = Workload("mnist", (100,), _THREE_ORDERS, (0.5, 1, 1.5, 2), 1, 1, 100, Timing(50, run_all_steps=True))
_ONE_BOSTON = replace(_BOSTON, orders=(2 / 9,), seeds=1, directions=_NONCAUSAL)
_UNTUNED = replace(_MNIST, timing=Timing(20))
_GRID = Workload(
    "mnist", (50, 100, 150, 200), _NINTHS, (1.5, 2, 3, 4), 5, 5, 100, Timing(40), precision="high"
)
_LENETS = Workload(
    "mnist", (6,), (2 / 9, 5 / 9), (0.02, 0.05), 2, 1, 100, Timing(5), _NONCAUSAL, model="lenet", rows=7500
)
WORKLOADS = {
    **_create_rule_variants("boston", _BOSTON, 0.002),
    **_create_rule_variants("mnist", _MNIST, 0.0005),
    "one-boston": replace(_ONE_BOSTON, epochs=20_000, timing=Timing(1000, run_all_steps=True)),
    "one-mnist": replace(_MNIST, orders=(2 / 9,), lrs=(2,), directions=_NONCAUSAL, epochs=5),
    "lenets": replace(_LENETS, peers=("loop", "jax")),
    # For a GPU
    **_create_rule_variants("grid", _GRID, 0.0005),
    **_create_rule_variants("grid-batch-10", replace(_GRID, batch_size=10, epochs=1), 0.0005),
    "grid-highest": replace(_GRID, precision="highest"),
    "grid-batch-10-highest": replace(_GRID, batch_size=10, epochs=1, precision="highest"),
    "grid-tenfold": replace(_GRID, seeds=50, epochs=1),
    "128-lenets": replace(
        _LENETS,
        orders=_NINTHS[:8],
        lrs=(0.01, 0.02, 0.03, 0.05),
        seeds=4,
        rows=None,
        timing=Timing(10),
        precision="high",
        peers=("loop", "jax"),
    ),
    # Shapes that the engine was not tuned to
    "fashion-512": replace(_UNTUNED, dataset="fashion_mnist", widths=(512,), lrs=(0.25,)),
    "table": replace(
        _UNTUNED, dataset="table", widths=(64,), lrs=(0.005, 0.01, 0.02, 0.04), batch_size=256, epochs=10
    ),
    "dots": replace(_UNTUNED, dataset="dots"),
    "two-layers": replace(_UNTUNED, depth=2),
    "boston-tenfold": replace(_BOSTON, seeds=50, timing=Timing(50)),
    "mnist-tenfold": replace(_UNTUNED, seeds=10),
}


def create_problem(workload: Workload) -> Problem:
    """Precompute the scaled data, batch orders and initial weights, so that no peer spends time on them."""
    trials, optimizers = workload.create_trials(), workload.create_optimizers()
    first_trials = trials[:: len(optimizers)]  # a trial for each width and seed
    by_width = [list(chunk) for chunk in batched(first_trials, workload.seeds)]
    trial_group = TrialGroup(by_width[0], CPU)
    inputs, input_starts = trial_group.concatenate_splits("inputs")
    targets, target_starts = trial_group.concatenate_splits("targets")
    batches = _create_batch_indices(trial_group)
    return Problem(
        model=workload.model,
        head=trial_group.head,
        rule=workload.rule,
        allow_tf32=workload.precision == "high",
        timing=workload.timing,
        steps=workload.epochs if len(batches) == 1 else len(batches),
        inputs=inputs[:, :-1].contiguous().numpy(),
        targets=targets.numpy(),
        batches=batches[:, None] + np.array([input_starts, target_starts])[:, :, None],
        settings=np.array([_get_rule_settings(optimizer) for optimizer in optimizers], np.float32),
        initial_weights=[_create_initial_weights(seeds) for seeds in by_width],
    )


def _create_batch_indices(trial_group: TrialGroup) -> np.ndarray:
    """Return indices [steps, seeds, rows], dropping an epoch's short last batch. Full batches give 1 step."""
    epochs = trial_group.train.epochs if trial_group.steps_per_epoch > 1 else 1
    kept_rows = trial_group.training_row_count - trial_group.training_row_count % trial_group.batch_size
    rows = torch.cat([trial_group.get_epoch_rows(epoch)[:, :kept_rows] for epoch in range(epochs)], 1)
    return rows.unflatten(1, (-1, trial_group.batch_size)).transpose(0, 1).numpy()


def _get_rule_settings(optimizer: GradientOptimizerSpec) -> list[float]:
    if isinstance(optimizer, BuiltInOptimizerSpec):
        return [optimizer.lr, 1 - optimizer.alpha, *compute_gains(optimizer.alpha, optimizer.direction)]
    return [optimizer.lr, 0, 0, 0]


def _create_initial_weights(trials: list[Trial]) -> list[np.ndarray]:
    modules = [IsolatedModule(get_objective(trial), trial.split.seed, torch.float32, CPU) for trial in trials]
    by_parameter = zip(*(module.trainable for module in modules), strict=True)
    return [torch.stack(parameter).detach().numpy() for parameter in by_parameter]
