"""The backends for `torch.nn.Module` models: the plain loop, and two that batch the gradients."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fracbp.config.optimizer import CustomOptimizerSpec, GradientOptimizerSpec
from fracbp.config.trial import Trial
from fracbp.data.task_data import Batch
from fracbp.engine.backends import Backend
from fracbp.engine.backends.gradients import Gradients, LoopGradients
from fracbp.engine.cost_model import get_probe
from fracbp.engine.cpu_graph import create_graph_runner
from fracbp.engine.lr_schedule import compute_lr_factor
from fracbp.engine.parameter_groups import set_optimizer_mode
from fracbp.engine.plain_loop import ClosureMode, PlainLoop, can_resume, get_capabilities
from fracbp.engine.step_norms import StepNormLoop
from fracbp.engine.trial_group import BatchSource, TrialGroup
from fracbp.engine.update import Update
from fracbp.errors import attribute_to_user_code
from fracbp.models.isolated_module import IsolatedModule
from fracbp.models.modules import ModuleGroup
from fracbp.rules import State

type GradientsFactory = Callable[[TrialGroup, ModuleGroup], Gradients]


class PlainBackend(Backend):
    """Runs the plain PyTorch loop for each network, with any optimizer and any module."""

    stored_name = "PlainBackend"
    networks: ModuleGroup

    def __init__(
        self, trial_group: TrialGroup, networks: ModuleGroup, batches: BatchSource | None = None
    ) -> None:
        self.trial_group, self.networks = trial_group, networks
        self.batches = batches or trial_group.create_batches(networks.objective)
        self.loops = list(map(self._create_loop, trial_group.trials, networks.isolated_modules))

    def run(self, start: int, stop: int) -> None:
        trial_group, schedule = self.trial_group, self.trial_group.train.schedule
        counts = torch.arange(start + 1, stop + 1, dtype=torch.float64)
        factors = {
            warmup: compute_lr_factor(
                schedule, counts, counts.new_tensor(warmup), trial_group.total_steps
            ).tolist()
            for warmup in {trial.train.warmup for trial in trial_group.trials}
        }
        for step in range(start, stop):
            for loop, trial in zip(self.loops, trial_group.trials, strict=True):
                if trial.train.warmup or schedule != "constant":  # otherwise the optimizer may set its lr
                    loop.scale_lr(factors[trial.train.warmup][step - start])
            self._step_loops(step)

    def _step_loops(self, step: int) -> None:
        trial_group, batches = self.trial_group, self.batches.list_batches(step)
        for loop, trial, split in zip(self.loops, trial_group.trials, trial_group.split_indices, strict=True):
            if trial.task is None:
                loop.take_step(batches[split])
            else:
                self._take_task_step(trial, loop, batches[split])

    def _take_task_step(self, trial: Trial, loop: PlainLoop, batch: Batch) -> None:
        """Take a step. If the loss is undefined at the current weights, set them to NaN."""

        def try_step(isolated: IsolatedModule) -> bool:
            (loop if isolated is loop.isolated else self._create_loop(trial, isolated)).take_step(batch)
            return True

        with attribute_to_user_code(f"training on {loop.isolated.objective.subject}"):
            if not loop.isolated.call_unless_diverged(try_step, default=False):
                for parameter in loop.isolated.trainable:
                    parameter.fill_(math.nan)

    def get_extra_state(self) -> dict[str, Any] | None:
        if not all(map(self._can_resume, self.trial_group.trials, self.loops)):
            return None
        return {"loops": [loop.state_dict() for loop in self.loops]}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        for loop, saved in zip(self.loops, state["loops"], strict=True):
            loop.load_state_dict(saved)

    def get_rule_states(self) -> list[State]:
        return self.get_model_rule_states(0)

    def get_model_rule_states(self, model_index: int) -> list[State]:
        """Return a copy of the state. Its rows are zero for the networks whose rules lack that state."""
        rows = list(map(_concatenate_rule_state, self.loops))
        return [
            {
                name: torch.stack([row.get(name, torch.zeros_like(entry)) for row in rows])
                for name, entry in rows[model_index].items()
            }
        ]

    def zero_rule_state(self, name: str) -> None:
        for loop in self.loops:
            for state in filter(None, loop.optimizer.state.values()):
                state[name].zero_()

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        for loop in self.loops:
            set_optimizer_mode(loop.optimizer, "eval")
        yield
        for loop in self.loops:
            set_optimizer_mode(loop.optimizer, "train")

    def _create_loop(self, trial: Trial, isolated: IsolatedModule) -> PlainLoop:
        spec, closure_mode = trial.optimizer, ClosureMode.NONE
        assert isinstance(spec, GradientOptimizerSpec)
        if isinstance(spec, CustomOptimizerSpec) and not spec.is_rule:
            closure_mode = get_capabilities(spec, get_probe(trial)).closure_mode
        if trial.reference is not None:
            return StepNormLoop(isolated, trial, self.trial_group.total_steps, closure_mode)
        return PlainLoop(isolated, spec, trial.train, self.trial_group.total_steps, closure_mode)

    def _can_resume(self, trial: Trial, loop: PlainLoop) -> bool:
        if loop.rule is not None and loop.isolated.properties.is_static:
            return True  # neither has state outside its tensors
        assert isinstance(trial.optimizer, GradientOptimizerSpec)
        fresh = self._create_loop(trial, loop.isolated.create_sibling())
        return can_resume(loop, fresh, trial.optimizer, get_probe(trial))


def _concatenate_rule_state(loop: PlainLoop) -> State:
    """Return the per-weight state, as vectors. A parameter without a step has its initial state."""
    if loop.rule is None:
        return {}
    trainable = loop.isolated.trainable
    states = [loop.optimizer.state.get(parameter) or loop.rule.init(parameter) for parameter in trainable]
    pairs = list(zip(states, trainable, strict=True))
    names = [
        name
        for name in states[0]
        if name != loop.optimizer.count_key
        and all(name in state and state[name].shape == parameter.shape for state, parameter in pairs)
    ]
    return {name: torch.cat([state[name].reshape(-1) for state in states]) for name in names}


class BatchedGradientBackend(PlainBackend):
    """Computes the gradients of all static modules together, and steps each network's own optimizer."""

    stored_name = "BatchedGradientBackend"
    gradients: Gradients

    def __init__(
        self, trial_group: TrialGroup, networks: ModuleGroup, create_gradients: GradientsFactory
    ) -> None:
        self.gradients = create_gradients(trial_group, networks)
        super().__init__(trial_group, networks, self.gradients.batches)
        self._shapes = [parameter.shape for parameter in networks.isolated_modules[0].trainable]

    def _step_loops(self, step: int) -> None:
        self.gradients.reload_weights()
        self.gradients.compute(step)
        self.gradients.clip_norms()
        # An optimizer may keep a gradient, so each step has new ones, as in the plain loop.
        parts = self.gradients.flat.clone().split([shape.numel() for shape in self._shapes], 1)
        columns = [
            part.view(len(part), *shape).unbind() for part, shape in zip(parts, self._shapes, strict=True)
        ]
        for loop, gradients in zip(self.loops, zip(*columns, strict=True), strict=True):
            for parameter, gradient in zip(loop.isolated.trainable, gradients, strict=True):
                parameter.grad = gradient
            with attribute_to_user_code("the optimizer"), torch.enable_grad():
                loop.step_optimizer()


class FlatUpdateBackend(Backend):
    """Computes the gradients of all static modules together, and applies the rule to all of them at once.

    Each parameter is a view of one [models, weights] tensor.
    """

    stored_name = "FlatUpdateBackend"
    networks: ModuleGroup
    gradients: Gradients

    def __init__(
        self,
        trial_group: TrialGroup,
        networks: ModuleGroup,
        create_gradients: GradientsFactory = LoopGradients,
        update: type[Update] = Update,
    ) -> None:
        self.networks = networks
        self.update = update(trial_group, [networks.flatten_weights()])
        self.gradients = create_gradients(trial_group, networks)
        self.graph_runner = create_graph_runner(trial_group.device, self.update.can_be_captured())

    def run(self, start: int, stop: int) -> None:
        for step in range(start, stop):
            self.update.prepare_step(step)
            self.gradients.compute(step)
            self.graph_runner(self._apply_gradients, None)

    def _apply_gradients(self, _: None) -> None:
        self.gradients.clip_norms()
        self.update.apply_gradients([self.gradients.flat])

    def get_tensors(self) -> list[Tensor]:
        return self.update.get_tensors()

    def get_extra_state(self) -> dict[str, Any] | None:
        return {"random": self.networks.get_random_states()}

    def load_extra_state(self, state: dict[str, Any]) -> None:
        self.networks.load_random_states(state["random"])

    def get_rule_states(self) -> list[State]:
        return self.update.states
