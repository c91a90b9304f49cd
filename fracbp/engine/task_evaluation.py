"""Evaluates the networks of a `Task` by its own loss and metrics, and checks it before training."""

import math
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fracbp.caching import cache_per_call
from fracbp.config.task import TaskSpec
from fracbp.config.trial import CURVE_POINTS, Trial, TrialResult
from fracbp.data.task_data import (
    Batch,
    BatchReader,
    BatchSequence,
    copy_batch,
    has_data_function,
    split_task_data,
)
from fracbp.engine.backends import Backend
from fracbp.engine.backends.gradients import VmapGradients
from fracbp.engine.block_scores import score_jackknife_blocks
from fracbp.engine.cost_model import (
    SharedTrial,
    count_steps,
    estimate_seconds,
    get_batch_size,
    get_dtype,
    get_inspection,
    get_probe,
)
from fracbp.engine.evaluation import Evaluation, Metrics, compute_module_gradient_norm
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import UserCodeError, UserError, attribute_to_user_code, warn_once
from fracbp.models.isolated_module import IsolatedModule
from fracbp.models.modules import ModuleGroup
from fracbp.randomness import RandomStream
from fracbp.tasks.base import DEFAULT_METRIC, OBJECTIVE_METRIC, Metric

TASK_SAMPLE_ROWS = 64  # the training loss is measured on this many rows, or on one batch if that is more
TRAJECTORY_POINTS = 200
MIN_METRIC_POINTS = 4
METRIC_ROW_FRACTION = 0.15  # of the rows that training reads; a forward pass costs a third of a step
_CPU = torch.device("cpu")


def compute_mean_loss(task: TaskSpec, module: nn.Module, batches: BatchSequence) -> float:
    """Return the mean of the batches' losses, each weighted by its row count."""
    losses = torch.stack([task.definition.loss(module, batch).detach().reshape(()) for batch in batches])
    row_counts = torch.tensor(batches.list_row_counts(), dtype=torch.float64)
    return float(losses.to(row_counts) @ row_counts / row_counts.sum())


@cache_per_call
def create_loss_metric(task: TaskSpec) -> Metric:
    return Metric(DEFAULT_METRIC, partial(compute_mean_loss, task))


def list_metrics(task: TaskSpec) -> list[Metric]:
    return task.definition.metrics or [create_loss_metric(task)]


@dataclass
class _MetricProperties:
    """What a metric was observed to do."""

    needs_autograd: bool = False  # it raised without autograd, which would slow down any other
    mutates_module: bool | None = None


@cache_per_call
def _get_metric_properties(task: TaskSpec, name: str, is_loss: bool) -> _MetricProperties:
    return _MetricProperties(mutates_module=False if is_loss else None)  # `ModuleProperties` cover the loss


def compute_metric(
    task: TaskSpec, metric: Metric, isolated: IsolatedModule, batches: Sequence[Batch]
) -> float:
    """Evaluate `metric` with the global generators at the network's seed, and leave the module unchanged."""
    is_loss = metric is create_loss_metric(task)
    subject = f"the {'loss' if is_loss else f'metric {metric.name}'} of {task.subject}"
    properties = _get_metric_properties(task, metric.name, is_loss)

    def call_metric(with_autograd: bool) -> Any:
        needs_seed = not is_loss or isolated.properties.draws_random
        is_observed = is_loss or (properties.mutates_module is False and not with_autograd)
        with (
            attribute_to_user_code(subject),
            isolated.preserve_state(is_loss and isolated.loss_needs_training_mode, is_observed),
            RandomStream(isolated.seed, isolated.device).activate() if needs_seed else nullcontext(),
            torch.set_grad_enabled(with_autograd),
        ):
            before = isolated.take_snapshot() if properties.mutates_module is None else None
            value = metric.compute(isolated.module, batches)
            if before is not None:
                properties.mutates_module = bool(before.find_changes()) or before.has_moved_tensors()
            return value

    with_autograd = properties.needs_autograd
    try:
        value = call_metric(with_autograd)
    except UserCodeError as error:
        if with_autograd or not isinstance(error.__cause__, RuntimeError):
            raise
        value = call_metric(with_autograd=True)
        properties.needs_autograd = True
    is_array = isinstance(value, Tensor | np.ndarray | np.generic)
    number = value.item() if is_array and math.prod(value.shape) == 1 else value
    if not isinstance(number, Real):
        kind = (
            f"{type(value).__name__} of the shape {tuple(value.shape)}" if is_array else type(value).__name__
        )
        raise UserError(
            f"{subject} returns a {kind}: return one number, and use a Metric for each further one"
        )
    return float(number)


def _sample_batches(reader: BatchReader, batch_size: int, batch_count: int) -> BatchSequence:
    """Return up to `batch_count` whole batches of evenly spaced rows."""
    row_count = batch_size * min(batch_count, len(reader) // batch_size)
    return BatchSequence(reader, batch_size, np.arange(row_count) * len(reader) // row_count)


def has_trajectory(trial: Trial) -> bool:
    """Return whether the trial minimises a function of two variables, whose values are recorded."""
    return (
        trial.task is not None
        and trial.task.definition.data is None
        and get_inspection(trial).parameter_count == 2
    )


def _create_samples(trial_group: TrialGroup) -> list[BatchSequence]:
    """Return each split's fixed sample of training batches."""
    size = trial_group.batch_size
    return [
        _sample_batches(each["train"], size, max(1, TASK_SAMPLE_ROWS // size))
        for each in trial_group.task_readers
    ]


def _get_vmap(backend: Backend) -> VmapGradients | None:
    gradients = getattr(backend, "gradients", None)
    return gradients if isinstance(gradients, VmapGradients) else None


def _measure_models(
    trial_group: TrialGroup, backend: Backend, metric: Metric, batches: list[BatchSequence]
) -> Tensor:
    """Return `metric` of each model on its split's `batches`, or NaN if it is undefined at its weights."""
    task, values = trial_group.trials[0].task, []
    assert task is not None and isinstance(backend.networks, ModuleGroup)
    for isolated, split in zip(backend.networks.isolated_modules, trial_group.split_indices, strict=True):
        compute = partial(compute_metric, task, metric, batches=batches[split])
        values.append(isolated.call_unless_diverged(compute, default=math.nan))
    return torch.tensor(values, dtype=torch.float64, device=trial_group.device)


def measure_sample_losses(
    trial_group: TrialGroup, backend: Backend, samples: list[BatchSequence] | None = None
) -> Tensor:
    """Return each model's mean loss on its split's sample, in evaluation mode."""
    samples = samples or _create_samples(trial_group)
    if gradients := _get_vmap(backend):
        return gradients.compute_mean_losses(samples)
    task = trial_group.trials[0].task
    assert task is not None
    return _measure_models(trial_group, backend, create_loss_metric(task), samples)


class TaskEvaluation(Evaluation):
    def __init__(self, trial_group: TrialGroup, backend: Backend) -> None:
        """`backend` must hold the initial weights."""
        super().__init__(trial_group, backend)
        first, readers = trial_group.trials[0], trial_group.task_readers
        assert first.task is not None and isinstance(backend.networks, ModuleGroup)
        self.task, self.networks = first.task, backend.networks
        self.held_out = self.select_held_out(readers[0])
        self.samples = _create_samples(trial_group)
        self.batches = {
            part: [BatchSequence(each[part], trial_group.batch_size) for each in readers]
            for part in self.held_out
        }
        self.records_trajectory = self.is_final and has_trajectory(first)
        self.limit_point_count(TRAJECTORY_POINTS if self.records_trajectory else CURVE_POINTS)
        self._untrained = self.compute_scores("train")
        for part in self.held_out if self.is_final else ():
            self._untrained |= self.compute_scores(part)

    def list_curve_parts(self, step: int) -> list[str]:
        """Only the first held-out set has a curve, with as many points as cost little beside training."""
        group, train = self.trial_group, self.trial_group.train
        if step == group.total_steps or not self.held_out:
            return self.held_out
        row_ratio = train.epochs * group.training_row_count / len(group.task_readers[0][self.held_out[0]])
        epoch_stride = max(1, train.epochs // self.point_count)
        stride = math.ceil(
            train.epochs / epoch_stride / max(MIN_METRIC_POINTS, METRIC_ROW_FRACTION * row_ratio)
        )
        is_due = train.patience or step // (epoch_stride * group.steps_per_epoch) % stride == 0
        return self.held_out[:1] if is_due else []

    def compute_sample_loss(self) -> Metrics:
        metrics = {"loss": measure_sample_losses(self.trial_group, self.backend, self.samples)}
        if self.records_trajectory:
            weights = self.networks.concatenate_weights().to(torch.float64, copy=True)
            metrics |= {"trajectory_x": weights[:, 0], "trajectory_y": weights[:, -1]}
        return metrics

    def compute_scores(self, part: str) -> Metrics:
        """The loss need not apply to held-out batches, nor a metric to training batches."""
        if part == "train":
            return {"train_loss": measure_sample_losses(self.trial_group, self.backend, self.samples)}
        metrics = list_metrics(self.task)
        scores = {
            f"{part}_{metric.name}": _measure_models(
                self.trial_group, self.backend, metric, self.batches[part]
            )
            for metric in metrics
        }
        first = scores[f"{part}_{metrics[0].name}"]
        if part == "validation":
            scores[f"validation_{OBJECTIVE_METRIC}"] = -first if metrics[0].maximize else first
        return scores

    def add_block_scores(self, results: list[TrialResult]) -> None:
        if self.task.definition.data is None or has_data_function(self.task.definition):
            return  # the seeds share no rows
        key = f"test_{list_metrics(self.task)[0].name}"
        for index, result in enumerate(results):
            reader = self.trial_group.task_readers[self.trial_group.split_indices[index]]["test"]
            compute_score = partial(self._score_rows, self.networks.isolated_modules[index], reader)
            with suppress(UserError):  # the metric may be undefined on a part of the test set
                if result.status == "ok":
                    result.blocks = score_jackknife_blocks(
                        key, result.metrics[key], reader.indices, compute_score
                    )

    def _score_rows(self, isolated: IsolatedModule, reader: BatchReader, positions: np.ndarray) -> float:
        batches = BatchSequence(reader, self.trial_group.batch_size, positions)
        return compute_metric(self.task, list_metrics(self.task)[0], isolated, batches)

    def compute_baseline_losses(self) -> Tensor:
        return self._untrained["train_loss"]

    def compute_initial_losses(self) -> Tensor:
        return self._untrained["train_loss"]

    def compute_gradient_norm(self) -> Metrics:
        if gradients := _get_vmap(self.backend):
            return {"gradient": gradients.compute_norms([sample[0] for sample in self.samples])}
        norms = []
        for isolated, split in zip(
            self.networks.isolated_modules, self.trial_group.split_indices, strict=True
        ):
            compute = partial(compute_module_gradient_norm, batch=self.samples[split][0])
            with attribute_to_user_code(f"the loss of {self.task.subject}"):
                norms.append(float(isolated.call_unless_diverged(compute, default=torch.tensor(math.nan))))
        return {"gradient": torch.tensor(norms, dtype=torch.float64, device=self.trial_group.device)}

    def are_scores_defined(self, scores: dict[str, float]) -> bool:
        return all(
            math.isfinite(scores[f"{part}_{list_metrics(self.task)[0].name}"]) for part in self.held_out
        )

    def _improves_metric(self, index: int, scores: dict[str, float]) -> bool:
        """Return whether model `index` beats its untrained state by the task's own first metric."""
        if not (self.task.definition.metrics and self.held_out):
            return False
        metric, part = self.task.definition.metrics[0], self.held_out[0]
        name, split = f"{part}_{metric.name}", self.trial_group.split_indices[index]
        if self.is_final:
            untrained = float(self._untrained[name][index])
        else:
            initial = self.networks.isolated_modules[index].create_sibling()
            untrained = compute_metric(self.task, metric, initial, self.batches[part][split])
        return scores[name] > untrained if metric.maximize else scores[name] < untrained

    def complete_result(self, index: int, result: TrialResult) -> None:
        if result.status in ("underfit", "collapsed") and self._improves_metric(index, result.metrics):
            result.status = "ok"  # the loss need not fall, as a GAN's does not
        if self.is_final:
            result.untrained = {name: float(each[index]) for name, each in self._untrained.items()}
        if self.trial_group.trials[index].keep_model and result.status != "diverged":
            saved = self.networks.export_model(index)
            result.model = {"kind": "task", "task": self.task.name}
            result.model |= {key: saved[key] for key in ("hidden", "seed", "dtype", "state_dict")}


_CONTOUR_POINTS = 61


def compute_loss_surface(trial: Trial, curves: dict[str, list[float]]) -> dict[str, np.ndarray]:
    """Return the initial point of a trial that `has_trajectory`, and its loss on a grid around `curves`."""
    assert trial.task is not None
    isolated = IsolatedModule(get_probe(trial).objective, trial.split.seed, get_dtype(trial), _CPU)
    start = nn.utils.parameters_to_vector(isolated.trainable).detach().double().numpy()[[0, -1]]
    path = np.array([curves["trajectory/x"], curves["trajectory/y"]]).T
    points = np.vstack([start, path[np.abs(path - start).max(1) <= 10 * max(1, *np.abs(start))]])
    centre, radius = (points.max(0) + points.min(0)) / 2, 0.8 * max(np.ptp(points, axis=0).max(), 1)
    xs, ys = np.linspace(centre - radius, centre + radius, _CONTOUR_POINTS).T
    losses = np.full((len(ys), len(xs)), np.nan)
    with isolated.use_evaluation_mode(), isolated.random.activate():
        for row, column in np.ndindex(losses.shape):
            point = torch.tensor([xs[column], ys[row]], dtype=isolated.dtype)
            nn.utils.vector_to_parameters(point, isolated.trainable)
            with suppress(Exception):  # the point is outside the function's domain
                losses[row, column] = trial.task.definition.loss(isolated.module, None).item()
    return {"contour_start": start, "contour_x": xs, "contour_y": ys, "contour_loss": losses}


_CHECK_SECONDS = 3.0  # the estimated work, on one core, that checking one set of a task may take


def check_task(trial: Trial) -> None:
    """Raise UserError if the task's loss or a metric fails on the untrained model and real batches."""
    get_inspection(trial)
    settings = trial.data, trial.train.dtype, get_batch_size(trial), trial.split.validation
    _check_batches(SharedTrial(settings, trial))


@cache_per_call
def _check_batches(shared: SharedTrial) -> None:
    trial, task = shared.trial, shared.trial.task
    assert task is not None
    isolated, batch_size = get_probe(trial).create_module(), get_batch_size(trial)
    isolated.properties = get_inspection(trial).get_properties(isolated)
    max_count = max(
        1, int(3 * _CHECK_SECONDS * count_steps(trial) / estimate_seconds(trial))
    )  # forward passes
    readers = {
        part: BatchReader(task, rows, trial.split.seed, get_dtype(trial), _CPU)
        for part, rows in split_task_data(task, trial.split).items()
    }
    batches = BatchSequence(readers.pop("train"), batch_size)
    with isolated.preserve_state(training=True), isolated.random.activate(), torch.enable_grad():
        for index in np.unique(np.linspace(0, len(batches) - 1, min(max_count, len(batches))).round()):
            isolated.objective.compute_checked_loss(isolated.module, batches[int(index)])
    for part, reader in readers.items():
        batches = BatchSequence(reader, batch_size)
        is_whole = len(batches) <= max_count
        checked = batches if is_whole else _sample_batches(reader, batch_size, max_count)
        for metric in list_metrics(task):
            # A metric may be undefined on a part of the set, as an AUC is on one class.
            with nullcontext() if is_whole else suppress(UserCodeError):
                if math.isnan(compute_metric(task, metric, isolated, checked)) and is_whole:
                    warn_once(
                        f"{metric.name} of {task.subject} is NaN on the {part} set before training. "
                        "Check that set for missing values: a network whose first metric is NaN has diverged."
                    )


def compute_batch_metrics(task: TaskSpec, isolated: IsolatedModule, batch: Batch) -> list[float]:
    """Return each of the task's own metrics on one held-out `batch`, or NaN where that is too little."""
    values = []
    for metric in task.definition.metrics:
        values.append(math.nan)
        with suppress(UserCodeError):
            values[-1] = compute_metric(task, metric, isolated, [copy_batch(batch)])
    return values
