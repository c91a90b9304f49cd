"""Drives a trial group through its epochs, with weight averaging, early stopping and curves."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from fracbp.config.optimizer import GradientOptimizerSpec
from fracbp.config.trial import TrialResult, compute_evaluation_steps
from fracbp.engine.backends import Backend
from fracbp.engine.backends.modules import PlainBackend
from fracbp.engine.cost_model import get_layer_sizes
from fracbp.engine.evaluation import Curves, Evaluation, Metrics, TorchEvaluation, compute_multipliers
from fracbp.engine.lr_schedule import compute_lr_factor
from fracbp.engine.status import classify_status
from fracbp.engine.step_norms import StepNormLoop
from fracbp.engine.task_evaluation import TaskEvaluation
from fracbp.engine.trial_group import TrialGroup
from fracbp.errors import require
from fracbp.models.losses import find_convergence_step
from fracbp.models.mlp import count_dense_layer_weights, split_layers
from fracbp.models.modules import ModuleGroup, Networks, describe_resized_buffers, have_same_shapes
from fracbp.rules import Caputo, Grunwald, Step
from fracbp.rules.ablation import SQUARED_NORM_KEYS
from fracbp.rules.base import get_transforms
from fracbp.rules.factory import get_rule

AVERAGING_INTERVAL = 8  # steps between updates of the weight average
CONTROL_STEP_DIVISOR = 20  # the positive control is a final network that stops after 1/20 of its steps


class RunningMean:
    def __init__(self, networks: Networks, fraction: float) -> None:
        """Average the weights over about the last `fraction` of the steps, for `train.averaging`."""
        self.networks, self.fraction = networks, fraction
        self.tensors = [tensor.clone() for tensor in networks.get_tensors()]

    def add(self, step: int) -> None:
        """Update the mean with the current weights, which represent the last `AVERAGING_INTERVAL` steps."""
        self._interpolate(self.tensors, AVERAGING_INTERVAL / (self.fraction * step))

    def compute_current(self, step: int) -> list[Tensor]:
        """Return the mean including the steps since the last update, and leave the running mean unchanged."""
        if step % AVERAGING_INTERVAL == 0:
            return self.tensors
        current = [tensor.clone() for tensor in self.tensors]
        self._interpolate(current, step % AVERAGING_INTERVAL / (self.fraction * step))
        return current

    def _interpolate(self, means: list[Tensor], weight: float) -> None:
        tensors = self.networks.get_tensors()
        if not have_same_shapes(means, tensors):  # a first forward pass may create buffers
            require(weight >= 1, describe_resized_buffers("train.averaging"))
            means[:] = [tensor.clone() for tensor in tensors]
        for index, (mean, tensor) in enumerate(zip(means, tensors, strict=True)):
            if not (mean.is_floating_point() or mean.is_complex()):
                mean.copy_(tensor)
            elif index < self.networks.weight_block_count:
                mean.lerp_(tensor, min(1.0, weight))
            else:  # a buffer may be infinite, as an attention mask is
                mean.copy_(mean.lerp(tensor, min(1.0, weight)).where(mean != tensor, tensor))


class EarlyStopping:
    """Keeps each model's weights at its lowest validation error, for `train.patience`."""

    def __init__(self, networks: Networks, patience_steps: int) -> None:
        self.networks, self.patience_steps = networks, patience_steps
        self.best_tensors = [tensor.clone() for tensor in networks.get_tensors()]
        weights = self.best_tensors[0]
        self.best_error = weights.new_full((len(weights),), math.inf, dtype=torch.float64)
        self.best_step = torch.zeros_like(self.best_error, dtype=torch.int64)

    @property
    def tensors(self) -> list[Tensor]:
        return [self.best_error, self.best_step, *self.best_tensors]

    def update_best(self, step: int, error: Tensor) -> None:
        # A stopped model keeps its weights, however long the others in its group continue.
        improved = (error < self.best_error) & (step - self.best_step <= self.patience_steps)
        tensors = self.networks.get_tensors()
        if not have_same_shapes(self.best_tensors, tensors):  # a first forward pass may create buffers
            require(not self.best_step.any(), describe_resized_buffers("train.patience"))
            self.best_tensors = [tensor.clone() for tensor in tensors]
        torch.where(improved, error, self.best_error, out=self.best_error)
        self.best_step.masked_fill_(improved, step)
        for best, tensor in zip(self.best_tensors, tensors, strict=True):
            torch.where(improved[:, None], tensor, best, out=best)

    def have_stopped(self, step: int) -> Tensor:
        return step - self.best_step >= self.patience_steps


_TAGS = {
    "loss": "train/loss",
    "lower": "terminals/lower",
    "upper": "terminals/upper",
    "multiplier": "step/mean_multiplier",
    "gradient": "descent/gradient_norm",
}


def split_by_model(metrics: Metrics) -> list[dict[str, float]]:
    columns = [values.tolist() for values in metrics.values()]
    return [dict(zip(metrics, row, strict=True)) for row in zip(*columns, strict=True)]


def split_curves_by_model(points: list[Metrics]) -> list[Curves]:
    """Return each model's curves. A metric that a point lacks is NaN there."""
    missing = torch.full_like(points[0]["loss"], math.nan)
    names = dict.fromkeys(name for point in points for name in point)
    columns = [torch.stack([point.get(name, missing) for point in points], 1).tolist() for name in names]
    tags = [_TAGS.get(name, name.replace("_", "/", 1)) for name in names]
    return [dict(zip(tags, row, strict=True)) for row in zip(*columns, strict=True)]


def create_result(
    status: str,
    metrics: dict[str, float],
    curves: Curves,
    baseline_loss: float,
    steps: list[int],
    with_curves: bool,
) -> TrialResult:
    """Return the result of a model whose weights are those of the last of the evaluation `steps`."""
    losses = curves["train/loss"][: len(steps)]
    if status == "diverged":
        metrics = dict.fromkeys(metrics, math.nan)
    if status == "ok":
        metrics = metrics | {"steps_to_converge": find_convergence_step(steps, losses, baseline_loss)}
    result = TrialResult(status, metrics.get("validation_error"), metrics)
    if with_curves:
        result.steps = steps
        result.curves = {tag: values[: len(steps)] for tag, values in curves.items()}
    return result


def compute_schedule_curves(trial_group: TrialGroup, steps: Sequence[int]) -> list[Curves]:
    """Return each model's learning rate and fractional order at `steps`, from its settings alone."""
    counts = torch.tensor(steps, dtype=torch.float64, device="cpu")
    factors = {
        warmup: compute_lr_factor(
            trial_group.train.schedule, counts, counts.new_tensor(warmup), trial_group.total_steps
        ).tolist()
        for warmup in {trial.train.warmup for trial in trial_group.trials}
    }
    no_weight = counts.new_zeros(())  # the order does not depend on the weights
    step = Step(counts, trial_group.total_steps, lambda: no_weight, lambda: no_weight)
    model_curves = []
    for trial in trial_group.trials:
        assert isinstance(trial.optimizer, GradientOptimizerSpec)
        curves = {}
        if (lr := trial.optimizer.lr) is not None:
            curves["descent/rate"] = [lr * factor for factor in factors[trial.train.warmup]]
        rule = get_rule(trial.optimizer)
        for transform in () if rule is None else get_transforms(rule):
            if isinstance(transform, Caputo | Grunwald):
                order = transform.get_order(step) if isinstance(transform, Caputo) else transform.order
                orders = torch.as_tensor(order, dtype=counts.dtype, device="cpu").expand_as(counts)
                curves.setdefault("descent/order", orders.tolist())
        model_curves.append(curves)
    return model_curves


class GradientTraining:
    """The training loop of gradient optimizers, which implements `fracbp.engine.scheduler.Training`.

    `backend` takes the steps. This class adds evaluation, weight averaging, early stopping and checkpoints.
    """

    def __init__(self, trial_group: TrialGroup, backend: Backend, steps_per_advance: int) -> None:
        self.trial_group, self.backend, self.steps_per_advance = trial_group, backend, steps_per_advance
        self.networks, train = backend.networks, trial_group.train
        evaluation_class = TaskEvaluation if trial_group.trials[0].task else TorchEvaluation
        self.evaluation: Evaluation = backend.create_evaluation() or evaluation_class(trial_group, backend)
        self.evaluation_steps = compute_evaluation_steps(
            train.epochs,
            trial_group.steps_per_epoch,
            train.patience,
            self.evaluation.point_count,
            trial_group.total_steps,
        )
        self.is_final, self.held_out = self.evaluation.is_final, self.evaluation.held_out
        self.initial_losses = self.evaluation.compute_initial_losses()
        self.step = 0
        self.metric_history: list[Metrics] = []
        has_control = trial_group.trials[0].role == "final" and self.held_out
        self.control_step = math.ceil(trial_group.total_steps / CONTROL_STEP_DIVISOR) if has_control else 0
        self.control_scores: Metrics = {}
        self.weight_average = RunningMean(self.networks, train.averaging) if train.averaging else None
        patience_steps = train.patience * trial_group.steps_per_epoch
        self.early_stopping = EarlyStopping(self.networks, patience_steps) if patience_steps else None

    @property
    def progress(self) -> float:
        return self.step / self.trial_group.total_steps

    def advance(self) -> None:
        """Take up to `steps_per_advance` steps. Stop at the next evaluation step, and record its metrics."""
        next_evaluation = self.evaluation_steps[bisect_right(self.evaluation_steps, self.step)]
        stop = min(next_evaluation, self.step + self.steps_per_advance)
        if self.step < self.control_step:
            stop = min(stop, self.control_step)
        interval = AVERAGING_INTERVAL if self.weight_average else self.trial_group.total_steps
        while self.step < stop:
            start, self.step = self.step, min(stop, (self.step // interval + 1) * interval)
            self.backend.run(start, self.step)
            # Under revision 2 each measurement also updated the mean, so train.patience shortened its window.
            is_extra_update = self.trial_group.train.revision < 3 and self.step == next_evaluation
            if self.weight_average and (self.step % interval == 0 or is_extra_update):
                with self.backend.use_evaluation_weights():
                    self.weight_average.add(self.step)
        if stop == self.control_step:
            with self._use_average():  # without `use_evaluation_weights`, as in `get_current_metrics`
                self.control_scores = self.evaluation.compute_scores(self.held_out[-1])
        if stop == next_evaluation:
            self._record_metrics()

    def _get_average(self) -> list[Tensor]:
        assert self.weight_average is not None
        if self.trial_group.train.revision < 3:
            return self.weight_average.tensors
        return self.weight_average.compute_current(self.step)

    @contextmanager
    def _use_average(self) -> Iterator[None]:
        """Load the weight average for the duration of the context, if `train.averaging` is set."""
        if self.weight_average is None:
            yield
            return
        trained = [tensor.clone() for tensor in self.networks.get_tensors()]
        self.networks.load_tensors(self._get_average())
        yield
        self.networks.load_tensors(trained)

    def _record_metrics(self) -> None:
        ends_epoch = self.step % self.trial_group.steps_per_epoch == 0 or self.progress == 1
        # These metrics describe the current weights, not their average.
        step_metrics = {}
        if self.trial_group.trials[0].role == "final":
            step_metrics = self.evaluation.compute_multiplier_metrics(self.step)
            step_metrics |= self.evaluation.compute_gradient_norm()
        with self.backend.use_evaluation_weights(), self._use_average():
            point = self.evaluation.compute_sample_loss()
            if ends_epoch and (self.is_final or self.early_stopping):
                for part in self.evaluation.list_curve_parts(self.step):
                    point |= self.evaluation.compute_scores(part)
            self.metric_history.append(point | step_metrics)
            if ends_epoch and self.early_stopping:
                self.early_stopping.update_best(self.step, point["validation_error"])
                stopped = self.early_stopping.have_stopped(self.step)
                self.backend.skip_models(stopped)
                if stopped.all():
                    self.step = self.trial_group.total_steps

    @property
    def measured_steps(self) -> list[int]:
        return list(self.evaluation_steps[: len(self.metric_history)])

    def get_curves(self, first: int) -> list[Curves]:
        return self._build_curves(
            self.metric_history[first:], self.evaluation_steps[first : len(self.metric_history)]
        )

    def get_current_metrics(self) -> list[Curves]:
        # Skip `use_evaluation_weights`: a schedule-free optimizer's change of mode rounds its weights.
        with self._use_average():
            point = self.evaluation.compute_sample_loss()
        return self._build_curves([point], [self.step])

    def _build_curves(self, points: list[Metrics], steps: Sequence[int]) -> list[Curves]:
        measured = split_curves_by_model(points)
        if not self.is_final:
            return measured
        scheduled = compute_schedule_curves(self.trial_group, steps)
        return [first | second for first, second in zip(measured, scheduled, strict=True)]

    def get_distributions(self, model_index: int) -> dict[str, Tensor]:
        model_slice = slice(model_index, model_index + 1)
        rule = get_rule(self.trial_group.trials[model_index].optimizer)
        weights = self.networks.get_unpadded_weights(self.networks.get_tensors(), model_slice)
        multipliers = compute_multipliers(
            [rule], weights, self.backend, model_slice, self.step + 1, self.trial_group.total_steps
        )
        layers = split_layers(weights[0], self._count_layer_weights(model_index))
        return {"weights": weights[0], **layers} | (
            {} if multipliers is None else {"multipliers": multipliers[0]}
        )

    def _count_layer_weights(self, model_index: int) -> dict[str, int]:
        trial = self.trial_group.trials[model_index]
        if trial.model.name == "mlp":
            return count_dense_layer_weights(get_layer_sizes(trial))
        assert isinstance(self.networks, ModuleGroup)
        return self.networks.count_layer_weights(model_index)

    def state_dict(self) -> dict[str, Any]:
        extra_state = self.backend.get_extra_state()
        if extra_state is None:
            return {}
        current = *self.networks.get_tensors(), *self._get_state_tensors()
        tensors = [tensor.to("cpu", copy=True) for tensor in current]
        progress = {"step": self.step, "points": list(self.metric_history), "control": self.control_scores}
        return {"layout": self._get_state_layout(), **progress, "tensors": tensors, "other": extra_state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("layout") != self._get_state_layout():
            return  # it is empty, or from another backend or release, so training restarts
        self.step, self.control_scores = state["step"], state.get("control", {})
        self.metric_history = [
            {name: values.to(self.trial_group.device) for name, values in point.items()}
            for point in state["points"]
        ]
        count = len(self.networks.get_tensors())
        self.networks.load_tensors(state["tensors"][:count])
        for tensor, saved in zip(self._get_state_tensors(), state["tensors"][count:], strict=True):
            tensor.copy_(saved)
        self.backend.load_extra_state(state["other"])

    def _get_state_tensors(self) -> list[Tensor]:
        kept = [
            tensor
            for tracker in (self.early_stopping, self.weight_average)
            if tracker
            for tensor in tracker.tensors
        ]
        return [*self.backend.get_tensors(), *kept]

    def _get_state_layout(self) -> dict[str, Any]:
        """Return the backend's name and the shapes of its state, which a checkpoint must match."""
        shapes = [list(tensor.shape) for tensor in (*self.networks.get_tensors(), *self._get_state_tensors())]
        return {"path": self.backend.stored_name, "shapes": shapes}

    def get_results(self) -> list[TrialResult]:
        with self.backend.use_evaluation_weights():
            if self.early_stopping:
                self.networks.load_tensors(self.early_stopping.best_tensors)
            elif self.weight_average:
                self.networks.load_tensors(self._get_average())
            return self._build_results()

    def _build_results(self) -> list[TrialResult]:
        trial_group = self.trial_group
        ends = [trial_group.total_steps] * len(trial_group.trials)
        if self.early_stopping:
            ends = self.early_stopping.best_step.tolist()
        metrics, curves = split_by_model(self._compute_final_scores()), self.get_curves(0)
        finite = self.evaluation.have_finite_weights().tolist()
        baseline_losses = self.evaluation.compute_baseline_losses().tolist()
        initial_losses, results = self.initial_losses.tolist(), []
        patience_steps = self.early_stopping.patience_steps if self.early_stopping else 0
        for index, end in enumerate(ends):  # `end` is 0 if no validation error was ever finite
            steps = list(self.evaluation_steps[: max(1, bisect_right(self.evaluation_steps, end))])
            losses, baseline_loss = curves[index]["train/loss"], baseline_losses[index]
            until_stop = losses[: bisect_right(self.evaluation_steps, end + patience_steps)]
            is_finite = finite[index] and end > 0 and self.evaluation.are_scores_defined(metrics[index])
            if self.early_stopping and not self.is_final:  # a final trial might diverge before its best epoch
                is_finite = is_finite and all(map(math.isfinite, until_stop))
            status = classify_status(
                is_finite,
                metrics[index]["train_loss"],
                baseline_loss,
                losses[: len(steps)],
                [initial_losses[index], *until_stop],
            )
            result = create_result(status, metrics[index], curves[index], baseline_loss, steps, self.is_final)
            if self.early_stopping:
                result.metrics["best_epoch"] = math.ceil(end / trial_group.steps_per_epoch)
            self.evaluation.complete_result(index, result)
            results.append(result)
        if self.control_step:
            self._add_positive_controls(results, ends)
        if "test" in self.held_out:
            self.evaluation.add_block_scores(results)
        return results

    def _add_positive_controls(self, results: list[TrialResult], ends: list[int]) -> None:
        """A model whose best step is no later than `control_step` is its own positive control."""
        scores = split_by_model(self.control_scores) or [{} for _ in results]
        prefix = f"{self.held_out[-1]}_"
        for result, end, control in zip(results, ends, scores, strict=True):
            if result.status == "ok":
                final = {name: value for name, value in result.metrics.items() if name.startswith(prefix)}
                result.positive_control = control if end > self.control_step else final

    def _compute_final_scores(self) -> Metrics:
        scores = self.evaluation.compute_scores("train")
        for part in self.held_out:
            if self.is_final and not self.early_stopping:  # reuse the last point of the curves
                scores |= {
                    name: values for name, values in self.metric_history[-1].items() if name.startswith(part)
                }
            else:
                scores |= self.evaluation.compute_scores(part)
        return scores


RATIO_POINTS = 25


class StepNormTraining(GradientTraining):
    """Retrains a method's network, and records the norm of its steps relative to the plain steps.

    The trials have the role `shadow`, and the rule `StepNormRecorder` or a `reference`. Their only curve is
    `ratio`. Each ratio covers all steps since the previous evaluation, because that of one batch is noisy.
    """

    def __init__(self, trial_group: TrialGroup, backend: Backend, steps_per_advance: int) -> None:
        super().__init__(trial_group, backend, steps_per_advance)
        self.evaluation_steps = sorted(
            {round(step) for step in np.geomspace(1, trial_group.total_steps, RATIO_POINTS).tolist()}
        )

    def _record_metrics(self) -> None:
        if self.trial_group.trials[0].reference is not None:
            loops = cast("list[StepNormLoop]", cast("PlainBackend", self.backend).loops)
            actual, plain = torch.stack([loop.pop_squared_norms() for loop in loops], 1)
        else:
            with self.backend.use_evaluation_weights():
                actual, plain = map(self._pop_state_sum, SQUARED_NORM_KEYS)
        self.metric_history.append({"ratio": (actual / plain).sqrt()})

    def _pop_state_sum(self, name: str) -> Tensor:
        """Return each model's sum of the state `name` over its weights, and reset that state to zero."""
        blocks = [state[name] for state in self.backend.get_rule_states()]
        slices = [slice(index, index + 1) for index in range(len(self.trial_group.trials))]
        totals = torch.stack(
            [self.networks.get_unpadded_weights(blocks, model_slice).double().sum() for model_slice in slices]
        )
        self.backend.zero_rule_state(name)
        return totals

    def get_results(self) -> list[TrialResult]:
        model_ratios = torch.stack([point["ratio"] for point in self.metric_history], 1).tolist()
        return [
            TrialResult("ok", None, {}, list(self.evaluation_steps), {"ratio": ratios})
            for ratios in model_ratios
        ]
