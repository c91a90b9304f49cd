"""Output functions, their losses, and the metrics of predictions. Outputs are [models, outputs, rows]."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fracbp.data.dataset import Dataset
from fracbp.data.prepared import PreparedSplit
from fracbp.errors import require


def select_head(dataset: Dataset, loss: str) -> str:
    """Return the output function. It fixes the loss: cross-entropy for `softmax`, else ½ Σ squared error."""
    if dataset.classes is not None:
        return "sigmoid" if loss == "squared" else "softmax"
    require(loss != "cross_entropy", "train.loss=cross_entropy needs classes: use train.loss=squared")
    return "linear"


def apply_head(z: Tensor, head: str) -> Tensor:
    return z.softmax(1) if head == "softmax" else z.sigmoid() if head == "sigmoid" else z


def compute_summed_loss(z: Tensor, targets: Tensor, head: str) -> Tensor:
    """Return each model's loss, summed over rows."""
    if head == "softmax":
        return -(z.log_softmax(1) * targets).sum((1, 2))
    return (apply_head(z, head) - targets).square().sum((1, 2)) / 2


def compute_mean_loss(outputs: Tensor, targets: Tensor, head: str) -> Tensor:
    """Return one module's mean loss, from its `outputs` and from `targets` [rows, outputs]."""
    z = outputs.reshape(targets.shape).T[None]
    return compute_summed_loss(z, targets.T, head)[0] / len(targets)


def compute_baseline_loss(targets: Tensor, head: str) -> Tensor:
    """Return the mean loss of the best constant prediction of `targets` [rows, outputs]."""
    if head == "softmax":
        return torch.special.entr(targets.mean(0)).sum()
    return targets.var(0, correction=0).sum() / 2


def find_convergence_step(steps: Sequence[int], losses: Sequence[float], baseline_loss: float) -> int:
    """Return the first of `steps` that leaves at most 1% of the decrease from `baseline_loss`."""
    threshold = losses[-1] + 0.01 * abs(baseline_loss - losses[-1])
    return next((step for step, loss in zip(steps, losses, strict=True) if loss <= threshold), steps[0])


class Scorer:
    """Accumulates metrics over chunks of outputs: class probabilities, or values scaled like the targets.

    Model selection minimises `error`. For one target it is the RMSE in the target's units, and for several
    the RMSE of the standardised targets. For classes it is the RMSE between the probabilities and the one-hot
    labels, which unlike accuracy has no ties on few rows.
    """

    def __init__(self, prepared: PreparedSplit, part: str) -> None:
        self.prepared, self.part = prepared, part
        self.squared_errors: Tensor | float = 0.0
        self.correct_count: Tensor | float = 0.0

    def add(self, outputs: Tensor, rows: Tensor) -> None:
        targets = self.prepared.targets[rows].T
        self.squared_errors = self.squared_errors + (outputs - targets).square_().sum(2).double()
        if self.prepared.dataset.classes is not None:
            is_correct = outputs.max(1).indices == targets.max(0).indices
            self.correct_count = self.correct_count + is_correct.sum(1)

    def compute_metrics(self) -> dict[str, Tensor]:
        """Return a value for each model, under names like `test_rmse`."""
        assert isinstance(self.squared_errors, Tensor)
        rows = self.prepared.rows[self.part]
        mse = self.squared_errors / len(rows)
        if isinstance(self.correct_count, Tensor):
            metrics = {"accuracy": self.correct_count.double() / len(rows), "error": mse.mean(1).sqrt()}
        else:
            scale = torch.as_tensor(self.prepared.target_scaling.scale, device=mse.device)
            variance = self.prepared.targets[rows].double().var(0, correction=0)
            rmse = (mse * scale**2).mean(1).sqrt()
            deviation = self.prepared.target_deviation
            standardised_mse = mse if deviation is None else mse / mse.new_tensor(deviation**2)
            metrics = {
                "r2": torch.where(variance > 0, 1 - mse / variance, math.nan).mean(1),
                "rmse": rmse,
                "error": rmse if len(scale) == 1 else standardised_mse.mean(1).sqrt(),
            }
        return {f"{self.part}_{name}": values for name, values in metrics.items()}
