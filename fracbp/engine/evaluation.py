"""Measures a trial group between steps: losses, metrics, gradient norms and step multipliers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fracbp.config.data import Split
from fracbp.config.trial import CURVE_POINTS, TrialResult
from fracbp.data.prepared import PreparedSplit
from fracbp.data.task_data import Batch
from fracbp.engine.backends import Backend
from fracbp.engine.block_scores import score_prediction_blocks
from fracbp.engine.trial_group import TrialGroup
from fracbp.engine.update import merge_rules
from fracbp.models.isolated_module import IsolatedModule
from fracbp.models.losses import Scorer, apply_head, compute_baseline_loss, compute_summed_loss
from fracbp.models.mlp import DenseNetworks, Layers, backpropagate, compute_activations
from fracbp.models.modules import SupervisedModuleGroup, TorchNetworks, find_runs
from fracbp.rules import Caputo, Rule, State, Step
from fracbp.rules.base import get_transform_state, get_transforms
from fracbp.rules.factory import get_rule
from fracbp.rules.fields import get_rule_structure

SAMPLE_ROWS = 512  # the number of training rows behind the loss curve
MODULE_SAMPLE_ROWS = 128  # the same for a model other than `mlp`, whose evaluation is not compiled
MIN_MODULE_POINTS, STEPS_PER_MODULE_POINT = 10, 30  # of such a model's curves
TUNING_POINTS = 6  # of a module's tuning trial, whose loss curve only determines its status
GRADIENT_ROWS = 128  # the number behind the gradient norm, at most one batch

Metrics = dict[str, Tensor]  # one value per model


def concatenate_metrics(parts: list[Metrics]) -> Metrics:
    """Concatenate the metrics of consecutive slices of models."""
    if len(parts) == 1:
        return parts[0]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


class Chunk(NamedTuple):
    rows: Tensor
    losses: Tensor  # [models], summed over the rows
    predictions: Tensor  # [models, outputs, rows]


class Evaluation(ABC):
    """Measures all models of a trial group at their current weights."""

    held_out: list[str]  # `validation` and `test`, where they exist and the trials may read them
    point_count = CURVE_POINTS

    def __init__(self, trial_group: TrialGroup, backend: Backend) -> None:
        self.trial_group, self.backend = trial_group, backend
        self.is_final = trial_group.trials[0].role in ("final", "twin")

    def select_held_out(self, parts: Container[str]) -> list[str]:
        visible = ("validation", "test") if self.is_final else ("validation",)
        return [part for part in visible if part in parts]

    def limit_point_count(self, final_count: int) -> None:
        if not self.trial_group.train.patience:  # early stopping depends on the evaluation steps
            self.point_count = final_count if self.is_final else TUNING_POINTS

    def list_curve_parts(self, step: int) -> list[str]:
        """Return the held-out sets to measure at the evaluation step `step`, which ends an epoch."""
        return self.held_out

    @abstractmethod
    def compute_sample_loss(self) -> Metrics:
        """Return the mean `loss` on a fixed sample of the training set."""

    @abstractmethod
    def compute_scores(self, part: str) -> Metrics:
        """Return the metrics of `part`: `train`, `validation` or `test`."""

    @abstractmethod
    def add_block_scores(self, results: list[TrialResult]) -> None:
        """Set `blocks` in each of the final models' `results`. There must be a test set."""

    @abstractmethod
    def compute_baseline_losses(self) -> Tensor:
        """Return the training loss that a model must improve on, or else it has failed."""

    def compute_initial_losses(self) -> Tensor:
        """Return each model's loss on the fixed sample. Call it before the first step."""
        return self.compute_sample_loss()["loss"]

    @abstractmethod
    def compute_gradient_norm(self) -> Metrics:
        """Return the norm of the loss's gradient on at most one batch, over all trainable weights."""

    def compute_multiplier_metrics(self, steps_taken: int) -> Metrics:
        """Return the terminals and the mean of Caputo's multiplier s at step `steps_taken + 1`."""
        return measure_multipliers(self.trial_group, self.backend, steps_taken)

    def have_finite_weights(self) -> Tensor:
        """Return whether each model's weights are finite. A buffer, such as a mask, may be infinite."""
        networks = self.backend.networks
        blocks = networks.get_tensors()[: networks.weight_block_count]
        blocks = [block.abs() if block.is_complex() else block for block in blocks]
        extremes = [extreme for block in blocks for extreme in (block.amin(1), block.amax(1))]
        return torch.stack(extremes).isfinite().all(0)

    def are_scores_defined(self, scores: dict[str, float]) -> bool:
        """Return False if a model with these final `scores` has diverged, even if its loss is finite."""
        return True

    @abstractmethod
    def complete_result(self, index: int, result: TrialResult) -> None:
        """Add to the `result` of model `index` what depends on the kind of task, such as the saved model."""


_UNRESTORABLE_NOTE = (
    "The model's predictions depend on state that its state_dict lacks, so model.pt cannot restore it, and "
    "the report shows no predictions. The scores are not affected. Keep that state in a persistent buffer."
)


class SupervisedEvaluation(Evaluation):
    """Evaluates the predictions for a data set with a built-in loss."""

    sample_rows = SAMPLE_ROWS

    def __init__(self, trial_group: TrialGroup, backend: Backend, groups: list[tuple[slice, Split]]) -> None:
        """`groups` lists the slices of models that are evaluated together, each with its split."""
        super().__init__(trial_group, backend)
        self.groups = [(model_slice, trial_group.prepared_splits[split]) for model_slice, split in groups]
        self.held_out = self.select_held_out(self.groups[0][1].rows)

    @abstractmethod
    def evaluate_chunks(self, model_slice: slice, prepared: PreparedSplit, rows: Tensor) -> Iterator[Chunk]:
        """Yield the losses and predictions of the models in `model_slice`, for chunks of `rows`."""

    def get_gradient_rows(self, prepared: PreparedSplit) -> Tensor:
        count = min(GRADIENT_ROWS, self.trial_group.batch_size)
        return prepared.rows["train"][:: self.trial_group.training_row_count // count][:count]

    def get_sample_rows(self, prepared: PreparedSplit) -> Tensor:
        return prepared.rows["train"][:: math.ceil(self.trial_group.training_row_count / self.sample_rows)]

    def compute_sample_loss(self) -> Metrics:
        def compute_metrics(model_slice: slice, prepared: PreparedSplit) -> Metrics:
            rows = self.get_sample_rows(prepared)
            total = sum(chunk.losses for chunk in self.evaluate_chunks(model_slice, prepared, rows))
            return {"loss": torch.as_tensor(total) / len(rows)}

        return self._measure_groups(compute_metrics)

    def compute_scores(self, part: str) -> Metrics:
        def compute_metrics(model_slice: slice, prepared: PreparedSplit) -> Metrics:
            scorer, total = Scorer(prepared, part), torch.zeros((), dtype=torch.float64)
            for chunk in self.evaluate_chunks(model_slice, prepared, prepared.rows[part]):
                total = total + chunk.losses.double()
                scorer.add(chunk.predictions, chunk.rows)
            return {f"{part}_loss": total / len(prepared.rows[part]), **scorer.compute_metrics()}

        return self._measure_groups(compute_metrics)

    def add_block_scores(self, results: list[TrialResult]) -> None:
        for model_slice, prepared in self.groups:
            chunks = self.evaluate_chunks(model_slice, prepared, prepared.rows["test"])
            scores = score_prediction_blocks(prepared, ((chunk.rows, chunk.predictions) for chunk in chunks))
            for result, blocks in zip(results[model_slice], scores, strict=True):
                result.blocks = blocks if result.status == "ok" else {}

    def compute_baseline_losses(self) -> Tensor:
        losses = []
        for model_slice, split in self.trial_group.split_runs:
            prepared = self.trial_group.prepared_splits[split]
            targets = prepared.targets[prepared.rows["train"]].double()
            loss = compute_baseline_loss(targets, self.trial_group.head)
            losses.append(loss.expand(model_slice.stop - model_slice.start))
        return torch.cat(losses)

    def complete_result(self, index: int, result: TrialResult) -> None:
        trial, networks = self.trial_group.trials[index], self.backend.networks
        if not trial.keep_model or result.status == "diverged":
            return
        prepared = self.trial_group.prepared_splits[trial.split]
        result.model = {**prepared.describe(), "head": self.trial_group.head, **networks.export_model(index)}
        if trial.model.name == "mlp":
            result.model |= {"depth": trial.model.depth, "bins": trial.model.bins}
        if trial.model.code is not None:
            assert isinstance(networks, SupervisedModuleGroup)
            if not networks.is_restorable(index, prepared.inputs[self.get_gradient_rows(prepared)]):
                result.model["is_restorable"] = False
                result.notes.append(_UNRESTORABLE_NOTE)

    def _measure_groups(self, compute_metrics: Callable[[slice, PreparedSplit], Metrics]) -> Metrics:
        return concatenate_metrics(
            [compute_metrics(model_slice, prepared) for model_slice, prepared in self.groups]
        )


def compute_dense_gradient_norms(
    networks: DenseNetworks, model_slice: slice, prepared: PreparedSplit, rows: Tensor, head: str
) -> Tensor:
    sizes = networks.sizes[model_slice]
    first, later = networks.weights.get_layers(model_slice, tuple(map(max, zip(*sizes, strict=True))))
    layers, inputs = Layers(first.contiguous(), later), prepared.inputs[rows]
    activations = compute_activations(layers, inputs.T[None], networks.activation)
    widths = torch.tensor(sizes, device=inputs.device)
    for layer, hidden in enumerate(activations[:-1], 1):  # mask the padding, where a sigmoid gives 1/2
        units = torch.arange(hidden.shape[1], device=inputs.device)
        hidden.mul_((units < widths[:, layer, None]).unsqueeze(2))
    targets = prepared.targets[rows].T[None, None]
    factor, later_gradients = backpropagate(layers, networks.activation, head, activations, targets)
    first_gradient = activations[0] @ inputs
    if factor is not None:
        first_gradient *= factor
    return torch.cat([first_gradient.flatten(1), *later_gradients], 1).norm(dim=1)


def compute_module_gradient_norm(isolated: IsolatedModule, batch: Batch) -> Tensor:
    """Return the gradient norm, or NaN if the module's state could not be restored after the pass."""
    if not isolated.properties.is_static and not isolated.take_snapshot().is_complete:
        return torch.tensor(math.nan, dtype=isolated.dtype, device=isolated.device)
    with isolated.preserve_state(training=True):
        isolated.backpropagate(batch)
        gradients = [weight.grad for weight in isolated.module.parameters() if weight.grad is not None]
        return torch.stack([gradient.to_dense().norm() for gradient in gradients]).norm()


_CHUNK_VALUES = {"cpu": 2**19, "cuda": 2**25}


def measure_multipliers(trial_group: TrialGroup, backend: Backend, steps_taken: int) -> Metrics:
    tensors = backend.networks.get_tensors()
    rules = [get_rule(trial.optimizer) for trial in trial_group.trials]
    keys = [
        (trial.model.hidden, rule and get_rule_structure(rule))
        for trial, rule in zip(trial_group.trials, rules, strict=True)
    ]
    chunk_size = max(1, _CHUNK_VALUES[trial_group.device.type] // sum(tensor.shape[1] for tensor in tensors))
    parts = []
    for run, _ in find_runs(keys):
        for start in range(run.start, run.stop, chunk_size):
            model_slice = slice(start, min(start + chunk_size, run.stop))
            weights = backend.networks.get_unpadded_weights(tensors, model_slice)
            multipliers = compute_multipliers(
                rules[model_slice], weights, backend, model_slice, steps_taken + 1, trial_group.total_steps
            )
            mean = weights.new_ones(len(weights)) if multipliers is None else multipliers.mean(1)
            parts.append({"lower": weights.amin(1), "upper": weights.amax(1), "multiplier": mean})
    return concatenate_metrics(parts)


def find_caputo_transform(rule: Rule | None, state: State) -> tuple[Rule | None, State]:
    """Return the Caputo transform of `rule` and its part of `state`, or `(None, {})`."""
    for index, transform in enumerate(() if rule is None else get_transforms(rule)):
        if type(transform) is Caputo:
            return transform, state if transform is rule else get_transform_state(state, index)
    return None, {}


def compute_multipliers(
    rules: list[Rule | None], weights: Tensor, backend: Backend, model_slice: slice, count: int, total: int
) -> Tensor | None:
    """Return the output of the rules' Caputo transform for a gradient of 1, or None if they have none."""
    candidates = (find_caputo_transform(rule, {})[0] for rule in rules)
    transforms = [transform for transform in candidates if transform is not None]
    if not transforms:
        return None
    rule_states = backend.get_model_rule_states(model_slice.start)
    states = [find_caputo_transform(rules[0], state)[1] for state in rule_states]
    state = {
        name: backend.networks.get_unpadded_weights([block[name] for block in states], model_slice)
        for name in (states[0] if states else ())
    }
    least, greatest = weights.aminmax(dim=1, keepdim=True)
    step = Step(weights.new_tensor(count), total, lambda: least, lambda: greatest)
    caputo = merge_rules(transforms, weights)
    multiplier, _ = caputo.update(torch.ones_like(least), weights, state, step)
    return multiplier


class TorchEvaluation(SupervisedEvaluation):
    """Evaluates networks whose outputs are computed by torch operations."""

    def __init__(self, trial_group: TrialGroup, backend: Backend) -> None:
        assert isinstance(backend.networks, TorchNetworks)
        self.networks, by_width = backend.networks, backend.networks.evaluates_by_width
        runs = find_runs(
            (trial.split, trial.model.hidden if by_width else None) for trial in trial_group.trials
        )
        super().__init__(trial_group, backend, [(model_slice, split) for model_slice, (split, _) in runs])
        if trial_group.trials[0].model.name != "mlp" and trial_group.train.revision >= 3:
            self.sample_rows = MODULE_SAMPLE_ROWS
            count = max(MIN_MODULE_POINTS, trial_group.total_steps // STEPS_PER_MODULE_POINT)
            self.limit_point_count(min(CURVE_POINTS, count))

    def evaluate_chunks(self, model_slice: slice, prepared: PreparedSplit, rows: Tensor) -> Iterator[Chunk]:
        head = self.trial_group.head
        for z, chunk in self.networks.iterate_outputs(model_slice, prepared.inputs, rows):
            yield Chunk(chunk, compute_summed_loss(z, prepared.targets[chunk].T, head), apply_head(z, head))

    def compute_gradient_norm(self) -> Metrics:
        networks, head = self.networks, self.trial_group.head

        def compute_metrics(model_slice: slice, prepared: PreparedSplit) -> Metrics:
            rows = self.get_gradient_rows(prepared)
            if isinstance(networks, DenseNetworks):
                return {"gradient": compute_dense_gradient_norms(networks, model_slice, prepared, rows, head)}
            assert isinstance(networks, SupervisedModuleGroup)
            batch = networks.objective.signature.reshape_inputs(prepared.inputs[rows]), prepared.targets[rows]
            norms = [
                compute_module_gradient_norm(isolated, batch)
                for isolated in networks.isolated_modules[model_slice]
            ]
            return {"gradient": torch.stack(norms)}

        return self._measure_groups(compute_metrics)


Curves = dict[str, list[float]]  # the values of each TensorBoard tag by step, NaN where missing


class MonitoredTraining(Protocol):
    """A read-only view of a training. Call it between calls of `advance`, on the training thread."""

    step: int

    @property
    def measured_steps(self) -> list[int]:
        """The steps at which the models have been evaluated so far."""

    def get_curves(self, first: int) -> list[Curves]:
        """Return each model's curves at `measured_steps[first:]`, which must not be empty."""

    def get_current_metrics(self) -> list[Curves]:
        """Return each model's cheapest metrics at the current step, including `train/loss`."""

    def get_distributions(self, model_index: int) -> dict[str, Tensor]:
        """Return a model's `weights`, each layer's as `layers/NAME`, and any `multipliers`, flattened."""
