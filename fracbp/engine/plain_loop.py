"""The plain PyTorch loop, whose result every backend must match, and the probes of an optimizer in it."""

import inspect
import io
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from copy import deepcopy
from enum import Enum
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fracbp.caching import cache_per_call
from fracbp.config.optimizer import CustomOptimizerSpec, GradientOptimizerSpec
from fracbp.config.trial import TrainSpec
from fracbp.data.task_data import Batch
from fracbp.engine.parameter_groups import (
    MuonWithAdamW,
    create_grouped_optimizer,
    create_rule_updater,
    group_parameters,
)
from fracbp.errors import UserError, attribute_to_user_code
from fracbp.file_io import serialize_tensors
from fracbp.models.inspection import ModelProbe, check_isolation, inspect_module
from fracbp.models.isolated_module import IsolatedModule
from fracbp.object_graph import FlatState, ObjectPath, are_equal, find_differences, flatten_state
from fracbp.rules.factory import get_rule


class ClosureMode(Enum):
    """How an optimizer's `step` is called."""

    NONE = "backward(); step()"
    AFTER_BACKWARD = "backward(); step(closure), as for SAM"
    INSTEAD_OF_BACKWARD = "step(closure), as for L-BFGS"
    WITH_GRAPH = "backward(create_graph=True); step(), as for AdaHessian"


@torch.enable_grad()
def call_step(step: Callable[..., object], closure: Callable[[], Tensor], mode: ClosureMode) -> None:
    """Call `step` as `mode` prescribes. `closure` zeroes gradients, backpropagates and returns the loss."""
    if mode != ClosureMode.INSTEAD_OF_BACKWARD:
        closure()
    step() if mode in (ClosureMode.NONE, ClosureMode.WITH_GRAPH) else step(closure)


class PlainLoop:
    """One module with its own optimizer: an instance of the user's class, or a `RuleUpdater`."""

    def __init__(
        self,
        isolated: IsolatedModule,
        spec: GradientOptimizerSpec,
        train: TrainSpec,
        total_steps: int,
        closure_mode: ClosureMode = ClosureMode.NONE,
    ) -> None:
        self.isolated, self.closure_mode, self.rule = isolated, closure_mode, get_rule(spec)
        self.max_grad_norm = train.max_grad_norm
        parameters = {  # a module that is not static may unfreeze a parameter later
            name: parameter
            for name, parameter in isolated.module.named_parameters()
            if parameter.requires_grad or not isolated.properties.is_static
        }
        self.groups = groups = group_parameters(parameters, train.get_param_groups())
        self.optimizer: Any
        if self.rule is not None:
            self.optimizer = create_rule_updater(spec, groups, total_steps)
        else:
            assert isinstance(spec, CustomOptimizerSpec)
            with isolated.random.activate(), torch.enable_grad():
                self.optimizer = create_grouped_optimizer(spec, groups)
        self.initial_lrs = [group.get("lr") for group in self.optimizer.param_groups]
        # Rules and torch's classes draw no random numbers, so other threads need not wait for them. A user's
        # function that returns such a class may have registered hooks that do.
        self._may_draw_random = (
            self.rule is None
            and isinstance(spec, CustomOptimizerSpec)
            and not spec.code.definition.__module__.startswith("torch.optim.")
        )

    def scale_lr(self, factor: float) -> None:
        for group, initial_lr in zip(self.optimizer.param_groups, self.initial_lrs, strict=False):
            if initial_lr is not None:
                group["lr"] = initial_lr * factor

    def take_step(self, batch: Batch) -> None:
        call_step(self.step_optimizer, lambda: self.compute_gradients(batch), self.closure_mode)

    def compute_gradients(self, batch: Batch) -> Tensor:
        """The optimizer's closure: zero the gradients, backpropagate, clip, and return the loss."""
        (self.optimizer if self.rule is None else self.isolated.module).zero_grad()
        loss = self.isolated.backpropagate(batch, create_graph=self.closure_mode == ClosureMode.WITH_GRAPH)
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.isolated.module.parameters(), self.max_grad_norm)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the state other than the module's tensors."""
        if self.rule is None:
            optimizer_state = self.optimizer.state_dict()
        else:
            optimizer_state = [self.optimizer.state[parameter] for parameter in self._list_parameters()]
        return {"random": self.isolated.random.state, "optimizer": deepcopy(optimizer_state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.isolated.random.state = state["random"]
        if self.rule is None:
            self.optimizer.load_state_dict(deepcopy(state["optimizer"]))
            return
        for parameter, saved in zip(self._list_parameters(), state["optimizer"], strict=True):
            self.optimizer.state[parameter] = {
                name: tensor.to(parameter.device, copy=True) for name, tensor in saved.items()
            }

    def describe_state(self) -> FlatState:
        """Return everything that the module and the user's optimizer hold, saved or not."""
        module = self.isolated.module
        parameters = list(module.parameters())
        objects = [module, parameters, self.optimizer if self.rule is None else None]
        state = flatten_state(objects, self.isolated.shared_ids)
        # A `zero_grad` may keep them. They share one path, since each step may leave other parameters out.
        state["gradients",] = [None if each.grad is None else each.grad.clone() for each in parameters]
        return state

    def step_optimizer(self, *closure: Callable[[], Tensor]) -> None:
        with self.isolated.random.activate() if self._may_draw_random else nullcontext():
            try:
                self.optimizer.step(*closure)
            except RuntimeError as error:
                if "does not require grad" not in str(error) or self.closure_mode != ClosureMode.NONE:
                    raise
                raise UserError(
                    f"{type(self.optimizer).__name__}.step differentiates a gradient, which has no graph: "
                    "give the class the attribute is_second_order = True"
                ) from error

    def _list_parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]


PROBE_LR = 1e-3  # for an optimizer without a default
_STEP_COUNT = 3


class OptimizerCapabilities(NamedTuple):
    """What a `torch.optim` class needs and supports, detected by steps on the user's model and batch."""

    closure_mode: ClosureMode
    follows_schedule: bool  # changing `lr` in its parameter groups changes its steps
    accepts_gradients: bool  # a step needs nothing but each parameter's `grad`, wherever that was computed


def get_capabilities(spec: CustomOptimizerSpec, probe: ModelProbe) -> OptimizerCapabilities:
    """Raise UserError if the optimizer cannot train the model, or if its instances affect each other."""
    return _detect_capabilities(replace_lr_for_probe(spec), probe)


def replace_lr_for_probe[Spec: GradientOptimizerSpec](spec: Spec) -> Spec:
    """Return one spec for all learning rates, so that they share their probes."""
    if spec.lr is None:
        return spec
    return spec.replace_lr(get_default_lr(spec) or PROBE_LR)


def get_default_lr(spec: GradientOptimizerSpec) -> float | None:
    """Return the default `lr` of a `torch.optim` class, or of the first base that declares one."""
    if not isinstance(spec, CustomOptimizerSpec) or spec.is_rule:
        return None
    for definition in getattr(spec.code.definition, "__mro__", [spec.code.definition, object])[:-1]:
        if parameter := inspect.signature(definition).parameters.get("lr"):
            default = parameter.default
            return float(default) if isinstance(default, Real) and float(default) > 0 else None
    return None


def create_probe_loop(spec: GradientOptimizerSpec, probe: ModelProbe, closure_mode: ClosureMode) -> PlainLoop:
    isolated = probe.create_module()
    isolated.properties = inspect_module(probe).get_properties(isolated)
    return PlainLoop(isolated, spec, probe.train, 1000, closure_mode)


def train_on_probe(loop: PlainLoop, probe: ModelProbe, step_count: int) -> list[Tensor]:
    """Take steps on the probe's batch, and return a copy of the trainable parameters."""
    for _ in range(step_count):
        loop.take_step(probe.batch)
    return [parameter.detach().clone() for parameter in loop.isolated.trainable]


@cache_per_call
def _detect_capabilities(spec: CustomOptimizerSpec, probe: ModelProbe) -> OptimizerCapabilities:
    def detect_capabilities() -> tuple[OptimizerCapabilities, list[Tensor]]:
        closure_mode, initial, trained = _detect_closure_mode(spec, probe)
        scheduled = create_probe_loop(spec, probe, closure_mode)
        scheduled.scale_lr(1 / 64)
        is_unaffected = are_equal(trained, train_on_probe(scheduled, probe, _STEP_COUNT))
        # Steps that underflow or overflow are inconclusive.
        is_conclusive = not are_equal(initial, trained) and all(each.isfinite().all() for each in trained)
        accepts_gradients = closure_mode == ClosureMode.NONE and _has_plain_backward_pass(scheduled)
        follows_schedule = not (is_unaffected and is_conclusive)
        return OptimizerCapabilities(closure_mode, follows_schedule, accepts_gradients), trained

    inspect_module(probe)
    with attribute_to_user_code(f"the optimizer {spec.code.target}"):
        return check_isolation(f"optimizer={spec.code.target}", spec.code.obj, detect_capabilities)[0]


def _has_plain_backward_pass(loop: PlainLoop) -> bool:
    """Return whether the optimizer has neither a `zero_grad` of its own nor hooks on the parameters."""
    parameters = loop.isolated.trainable
    zero_grad = getattr(loop.optimizer.zero_grad, "__func__", None)
    has_hooks = any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters)
    is_dense = all(each.grad is not None and not each.grad.is_sparse for each in parameters)
    return (
        zero_grad in (torch.optim.Optimizer.zero_grad, MuonWithAdamW.zero_grad) and is_dense and not has_hooks
    )


def _detect_closure_mode(
    spec: CustomOptimizerSpec, probe: ModelProbe
) -> tuple[ClosureMode, list[Tensor], list[Tensor]]:
    """Return the closure mode, and the parameters before and after some steps in that mode.

    An optimizer gets a closure only if it raises or changes no parameter without one, and works with one.
    """

    def train_in_mode(mode: ClosureMode) -> tuple[ClosureMode, list[Tensor], list[Tensor]]:
        loop = create_probe_loop(spec, probe, mode)
        return mode, train_on_probe(loop, probe, 0), train_on_probe(loop, probe, _STEP_COUNT)

    if _differentiates_gradients(spec, probe):
        return train_in_mode(ClosureMode.WITH_GRAPH)
    loop = create_probe_loop(spec, probe, ClosureMode.NONE)
    if not inspect.signature(loop.optimizer.step).parameters:
        return train_in_mode(ClosureMode.NONE)
    try:
        plain = train_in_mode(ClosureMode.NONE)
    except Exception:
        return train_in_mode(_detect_closure_order(loop, probe))
    if not are_equal(*plain[1:]):
        return plain
    with_closure = train_in_mode(_detect_closure_order(loop, probe))
    return plain if are_equal(*with_closure[1:]) else with_closure


_GRAPH_STEP_COUNT = 11  # Sophia estimates its Hessian at every tenth step


@torch.enable_grad()
def _differentiates_gradients(spec: CustomOptimizerSpec, probe: ModelProbe) -> bool:
    """Return whether a step backpropagates through the gradients, which needs `create_graph=True`."""
    if spec.code.definition.__module__.startswith("torch.optim."):
        return False
    differentiated: list[Tensor] = []
    # The warning is about a reference cycle, which the next `zero_grad` breaks. torch gives it only once.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        loop = create_probe_loop(spec, probe, ClosureMode.WITH_GRAPH)
        if getattr(loop.optimizer, "is_second_order", False):  # timm's convention
            loop.compute_gradients(probe.batch)  # takes torch's warning
            return True
        for _ in range(_GRAPH_STEP_COUNT):
            loop.compute_gradients(probe.batch)
            for parameter in loop.isolated.trainable:
                if parameter.grad is not None and parameter.grad.requires_grad:
                    parameter.grad.register_hook(differentiated.append)
            with loop.isolated.random.activate():
                loop.optimizer.step()
            if differentiated:
                break
    return bool(differentiated)


@torch.enable_grad()
def _detect_closure_order(loop: PlainLoop, probe: ModelProbe) -> ClosureMode:
    """Return when to backpropagate. An optimizer that first calls the closure needs no earlier pass."""
    isolated, snapshots = loop.isolated, []

    def closure() -> Any:
        snapshots.append(train_on_probe(loop, probe, 0))
        return loop.compute_gradients(probe.batch)

    with isolated.random.activate():
        closure()
        loop.optimizer.step(closure)
    calls_first = len(snapshots) > 1 and are_equal(snapshots[0], snapshots[1])
    return ClosureMode.INSTEAD_OF_BACKWARD if calls_first else ClosureMode.AFTER_BACKWARD


_RESUME_STEP_COUNT = 7  # longer than Lookahead's period of five or six


def can_resume(loop: PlainLoop, fresh: PlainLoop, spec: GradientOptimizerSpec, probe: ModelProbe) -> bool:
    """Return whether `fresh`, given what a checkpoint stores of `loop`, would continue as `loop` does.

    Steps on the probe show which attributes need no saving, because each step recomputes them. Every other
    attribute of `loop` must then be restored exactly, which also covers state that changes late in training.
    """
    try:
        recomputed = _find_recomputed_paths(replace_lr_for_probe(spec), probe, loop.closure_mode)
        if recomputed is None:
            return False
        _transfer_state(loop, fresh)
    except Exception:  # `state_dict` or `load_state_dict` failed, or the state is not plain data
        return False
    return find_differences(loop.describe_state(), fresh.describe_state()) <= recomputed


@cache_per_call
def _find_recomputed_paths(
    spec: GradientOptimizerSpec, probe: ModelProbe, mode: ClosureMode
) -> set[ObjectPath] | None:
    """Return the paths that differ after loading and agree after more steps, or None if any does not."""
    original, resumed = create_probe_loop(spec, probe, mode), create_probe_loop(spec, probe, mode)
    initial = original.describe_state()
    identifiers = {  # such as the ids of hook handles, which differ between any two instances
        path for path in find_differences(initial, resumed.describe_state()) if isinstance(initial[path], int)
    }
    train_on_probe(original, probe, _RESUME_STEP_COUNT)
    _transfer_state(original, resumed)
    unsaved = _compare_states(original, resumed)
    weights = [train_on_probe(loop, probe, _RESUME_STEP_COUNT) for loop in (original, resumed)]
    return unsaved if are_equal(*weights) and _compare_states(original, resumed) <= identifiers else None


def _compare_states(original: PlainLoop, resumed: PlainLoop) -> set[ObjectPath]:
    return find_differences(original.describe_state(), resumed.describe_state())


@torch.no_grad()
def _transfer_state(source: PlainLoop, target: PlainLoop) -> None:
    """Copy what a checkpoint stores, through the same serialisation."""
    saved: dict[str, Any] = torch.load(
        io.BytesIO(serialize_tensors(source.state_dict())), map_location="cpu", weights_only=True
    )
    tensors = [
        [*loop.isolated.trainable, *loop.isolated.list_untrained_tensors()] for loop in (source, target)
    ]
    for source_tensor, target_tensor in zip(*tensors, strict=True):
        target_tensor.copy_(source_tensor.view_as(target_tensor))
    target.load_state_dict(saved)
