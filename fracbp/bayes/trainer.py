"""The base of both Bayesian trainers: validation, learning curves, metrics and results."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from fracbp.bayes.posterior import Network, Posterior
from fracbp.bayes.prediction import Ensemble
from fracbp.config.job import BayesSpec
from fracbp.config.trial import TrainSpec, Trial, TrialResult, compute_evaluation_steps
from fracbp.data.loading import has_random_items, load_dataset
from fracbp.data.prepared import PreparedSplit, prepare_split
from fracbp.engine.cost_model import get_dtype, get_layer_sizes
from fracbp.errors import require
from fracbp.models.losses import Scorer, compute_baseline_loss, find_convergence_step, select_head
from fracbp.models.mlp import count_dense_layer_weights, split_layers

MAX_BYTES = 4 * 2**30
Z_95 = 1.959963984540054
_RANDOM_STREAM = 5  # distinct from the random streams of splits and batches


def validate_train_spec(trial: Trial) -> None:
    """Reject the settings that apply only to gradient descent."""
    train, name = trial.train, trial.optimizer.name
    require(
        trial.model.name == "mlp",
        f"optimizer={name} supports only MLPs, not model={trial.model.label}: use model=mlp",
    )
    require(
        not has_random_items(trial.data),
        f"optimizer={name} needs fixed data, but the Dataset's items are random: "
        "remove its random transforms, or use a gradient optimizer",
    )
    for key in ("batch_size", "warmup", "patience", "averaging", "precision", "schedule", "crop", "flip"):
        value, default = getattr(train, key), getattr(TrainSpec, key)
        require(
            value == default, f"optimizer={name} cannot use train.{key}={value}: set train.{key}={default}"
        )
    for key in ("max_steps", "max_grad_norm", "label_smoothing", "param_groups"):
        require(not getattr(train, key), f"optimizer={name} cannot use train.{key}: drop it")
    require(
        select_head(load_dataset(trial.data), train.loss) != "sigmoid",
        f"optimizer={name} models classes by their cross-entropy: set train.loss=auto",
    )


def group_trials(trials: Sequence[Trial], device: torch.device, workers: int) -> list[list[Trial]]:
    """Put each trial in its own group: it is already a batch of restarts or chains."""
    return [[trial] for trial in trials]


def compute_metrics(ensemble: Ensemble, split: PreparedSplit, part: str) -> dict[str, float]:
    """Return the metrics of the predictive mean, the mean log density in target units, and the coverage."""
    scorer, rows = Scorer(split, part), split.rows[part]
    density, covered = 0.0, 0.0
    for chunk in rows.split(ensemble.chunk_size):
        [mixture], targets = ensemble.iterate_mixtures(split.inputs[chunk]), split.targets[chunk].T
        mean, std = mixture.compute_mean(), mixture.compute_std()
        scorer.add(mean[None], chunk)
        density += mixture.compute_log_density(targets).sum().item()
        if std is not None:
            covered += ((targets - mean).abs() <= Z_95 * std).sum().item()
    metrics = {name: value.item() for name, value in scorer.compute_metrics().items()}
    metrics[f"{part}_log_likelihood"] = density / len(rows) - float(np.log(split.target_scaling.scale).sum())
    if ensemble.noise is not None:
        metrics[f"{part}_coverage"] = covered / (len(rows) * split.dataset.outputs)
    return metrics


class BayesTraining(ABC):
    """One trial in training: see `fracbp.engine.scheduler.Training`."""

    kind: ClassVar[str]

    def __init__(self, trial: Trial, device: torch.device) -> None:
        assert isinstance(trial.optimizer, BayesSpec)
        self.trial, self.device, self.per_input = trial, device, trial.optimizer.relevance
        dtype = get_dtype(trial)
        # The priors assume standardised targets. The saved model converts its predictions back.
        self.split = split = prepare_split(trial.data, trial.split, dtype, device, always_scale_targets=True)
        self.network = Network(get_layer_sizes(trial), trial.model.activation)
        rows, classes = split.rows["train"], split.dataset.classes is not None
        inputs, targets = split.inputs[rows], split.targets[rows]
        self.posterior = Posterior(self.network, inputs, targets, classes, self.per_input)
        self.is_final = trial.role == "final"
        self.held_out_parts = split.list_held_out_parts(self.is_final)
        self.evaluation_steps = list(compute_evaluation_steps(trial.train.epochs, 1, 0))
        self.step = 0
        self.points: list[dict[str, float]] = []

    @abstractmethod
    def take_step(self) -> None: ...

    @abstractmethod
    def compute_loss(self) -> float:
        """Return the mean training loss over the current restarts or chains."""

    @abstractmethod
    def build_ensemble(self) -> Ensemble | None:
        """Return the predictive ensemble, or None if every restart has failed."""

    @abstractmethod
    def compute_diagnostics(self) -> dict[str, float]:
        """Return the current values of the method's own metrics."""

    @abstractmethod
    def finalize_result(self, result: TrialResult) -> None:
        """Add to `result` the metrics and notes that need the finished training."""

    @abstractmethod
    def get_state_tensors(self) -> dict[str, Tensor]:
        """Return all state that the next step depends on."""

    @abstractmethod
    def load_state_tensors(self, tensors: dict[str, Tensor]) -> None: ...

    def create_rng(self, step: int) -> np.random.Generator:
        """Seed a generator for `step`, so that checkpoints need no random state and devices agree."""
        return np.random.default_rng([self.trial.split.seed, _RANDOM_STREAM, step])

    @property
    def progress(self) -> float:
        return self.step / self.trial.train.epochs

    def advance(self) -> None:
        self.take_step()
        self.step += 1
        if self.step in self.evaluation_steps:
            point = {"train/loss": self.compute_loss()}
            self.points.append(point | (self._evaluate_point() if self.is_final else {}))

    def _evaluate_point(self) -> dict[str, float]:
        if (ensemble := self.build_ensemble()) is None:
            return {}
        point = {f"{self.kind}/{name}": value for name, value in self.compute_diagnostics().items()}
        for part in self.held_out_parts:
            metrics = compute_metrics(ensemble, self.split, part)
            point |= {name.replace("_", "/", 1): value for name, value in metrics.items()}
        return point

    @property
    def measured_steps(self) -> list[int]:
        return self.evaluation_steps[: len(self.points)]

    def get_curves(self, first: int) -> list[dict[str, list[float]]]:
        points = self.points[first:]
        tags = dict.fromkeys(tag for point in points for tag in point)
        return [{tag: [point.get(tag, math.nan) for point in points] for tag in tags}]

    def get_current_metrics(self) -> list[dict[str, list[float]]]:
        return [{"train/loss": [self.compute_loss()]}]

    def get_distributions(self, model_index: int) -> dict[str, Tensor]:
        """Return the current weights of all restarts or chains."""
        weights = self.get_state_tensors()["weights"]
        counts = count_dense_layer_weights(self.network.sizes)
        return {"weights": weights.flatten(), **split_layers(weights, counts)}

    def state_dict(self) -> dict[str, Any]:
        tensors = {name: tensor.to("cpu", copy=True) for name, tensor in self.get_state_tensors().items()}
        return {"step": self.step, "points": list(self.points), "tensors": tensors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step, self.points = state["step"], list(state["points"])
        tensors = {name: tensor.to(self.device, copy=True) for name, tensor in state["tensors"].items()}
        self.load_state_tensors(tensors)

    def get_results(self) -> list[TrialResult]:
        if (ensemble := self.build_ensemble()) is None:
            return [TrialResult("diverged", None, {})]
        metrics: dict[str, float] = {}
        for part in ("train", *self.held_out_parts):
            metrics |= compute_metrics(ensemble, self.split, part)
        losses = [point["train/loss"] for point in self.points]
        baseline_loss = compute_baseline_loss(self.posterior.targets.T, self.posterior.head).item()
        metrics["steps_to_converge"] = find_convergence_step(self.evaluation_steps, losses, baseline_loss)
        metrics |= self.compute_diagnostics()
        result = TrialResult("ok", metrics.get("validation_error"), metrics)
        if self.is_final:
            result.steps = self.evaluation_steps
            [result.curves] = self.get_curves(0)
            metrics |= self._compute_relevance(ensemble) if self.per_input else {}
        if self.trial.keep_model:
            result.model = {**self.split.describe(), "kind": self.kind, **ensemble.export_model()}
        self.finalize_result(result)
        return [result]

    def compute_noise_metrics(self, precision: Tensor | None) -> dict[str, float]:
        """Return the noise's standard deviation in target units, from `precision` [models, outputs]."""
        if precision is None or self.posterior.has_classes:
            return {}
        stds = (1 / precision).mean(0).sqrt().double().cpu().numpy() * self.split.target_scaling.scale
        names = self.split.dataset.target_names if len(stds) > 1 else ()
        per_target = {f"noise/{name}": float(std) for name, std in zip(names, stds, strict=False)}
        return {"noise": float(np.sqrt(np.mean(stds**2))), **per_target}

    def _compute_relevance(self, ensemble: Ensemble) -> dict[str, float]:
        """Return each feature's first-layer RMS weight times its standard deviation, normalised to sum 1."""
        kernel = self.network.get_layers(ensemble.weights)[0].kernel
        magnitudes = kernel.square().mean(1).sqrt().mean(0) * self.posterior.inputs[:-1].std(1)
        fractions = (magnitudes / magnitudes.sum()).nan_to_num(0).tolist()
        names = self.split.dataset.input_names
        return {f"relevance/{name}": fraction for name, fraction in zip(names, fractions, strict=True)}
