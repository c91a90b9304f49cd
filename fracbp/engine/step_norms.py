"""Measures the step norms of a `torch.optim` class, for its step-size-matched control (`twin`).

A rule's are measured by `fracbp.rules.ablation.StepNormRecorder`, on any backend.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from fracbp.config.optimizer import GradientOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.data.task_data import Batch
from fracbp.engine.plain_loop import ClosureMode, PlainLoop
from fracbp.models.isolated_module import IsolatedModule
from fracbp.rules import Step
from fracbp.rules.ablation import REFERENCE_RULES


class StepNormLoop(PlainLoop):
    """A plain loop that also runs the rule `trial.reference` on each step's gradient, without applying it."""

    def __init__(
        self, isolated: IsolatedModule, trial: Trial, total_steps: int, closure_mode: ClosureMode
    ) -> None:
        assert isinstance(trial.optimizer, GradientOptimizerSpec) and trial.reference is not None
        super().__init__(isolated, trial.optimizer, trial.train, total_steps, closure_mode)
        self._reference, self._total_steps = REFERENCE_RULES[trial.reference], total_steps
        self._parameters = [parameter for group in self.groups for parameter in group.parameters]
        weights, self._lr_factor = _concatenate_tensors(self._parameters), 1.0
        lr = trial.optimizer.lr or 1.0
        self._lrs = torch.cat(
            [
                weights.new_full((parameter.numel(),), lr * group.lr_scale)
                for group in self.groups
                for parameter in group.parameters
            ]
        )
        self._gradient: Tensor | None = None  # at the weights before the current step
        self._recording: dict[str, Any] = {
            "count": weights.new_zeros(()),
            "reference": self._reference.init(weights),
            "squared_norms": weights.new_zeros(2, dtype=torch.float64),
        }

    def scale_lr(self, factor: float) -> None:
        super().scale_lr(factor)
        self._lr_factor = factor

    def compute_gradients(self, batch: Batch) -> Tensor:
        loss = super().compute_gradients(batch)
        if self._gradient is None:  # the optimizer may call its closure again, at other weights
            self._gradient = self._copy_gradient()
        return loss

    def step_optimizer(self, *closure: Callable[[], Tensor]) -> None:
        weights, recording = _concatenate_tensors(self._parameters), self._recording
        if not closure:  # a backend may have set the gradients, and the optimizer may modify them
            self._gradient = self._copy_gradient()
        super().step_optimizer(*closure)
        gradient, self._gradient = self._gradient, None
        if gradient is None:  # the optimizer did not call its closure
            return
        step = Step(recording["count"].add_(1), self._total_steps, weights.amin, weights.amax)
        direction, recording["reference"] = self._reference.update(
            gradient, weights, recording["reference"], step
        )
        changes = _concatenate_tensors(self._parameters) - weights, self._lr_factor * self._lrs * direction
        recording["squared_norms"] += torch.stack(changes).double().square().sum(1)

    def pop_squared_norms(self) -> Tensor:
        """Return the sums of the optimizer's and the reference's squared step norms, and reset them."""
        sums = self._recording["squared_norms"].clone()
        self._recording["squared_norms"].zero_()
        return sums

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"recording": deepcopy(self._recording)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._recording = tree_map(lambda saved: saved.to(self._lrs.device, copy=True), state["recording"])

    def _copy_gradient(self) -> Tensor:
        return _concatenate_tensors(
            [
                torch.zeros_like(each) if each.grad is None else each.grad.to_dense()
                for each in self._parameters
            ]
        )


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
